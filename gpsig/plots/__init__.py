"""Pictures, drawn with Matplotlib. Each function takes an `ax` and returns it; without one it makes a figure."""

from gpsig.plots.gallery import gallery_kernels, plot_gallery, plot_signature_gallery
from gpsig.plots.models import (
    plot_effects,
    plot_explanation,
    plot_predictions,
    plot_relevance,
    plot_reliability,
    plot_running,
)
from gpsig.plots.optimisation import plot_pareto, plot_progress, plot_schedule
from gpsig.plots.processes import plot_autocorrelation, plot_covariance, plot_process, plot_samples

__all__ = [
    "gallery_kernels",
    "plot_autocorrelation",
    "plot_covariance",
    "plot_effects",
    "plot_explanation",
    "plot_gallery",
    "plot_pareto",
    "plot_predictions",
    "plot_process",
    "plot_progress",
    "plot_relevance",
    "plot_reliability",
    "plot_running",
    "plot_samples",
    "plot_schedule",
    "plot_signature_gallery",
]
