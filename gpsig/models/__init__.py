"""Gaussian processes on paths: GPyTorch models that BoTorch accepts."""

from gpsig.gp.correlations import OutputCovariance
from gpsig.gp.likelihoods.classes import MulticlassLikelihood
from gpsig.gp.likelihoods.noise import CorrelatedGaussianLikelihood, ScaledGaussianLikelihood
from gpsig.models import pathwise  # noqa: F401  # which registers itself with BoTorch
from gpsig.models.exact.model import ExactPathGP
from gpsig.models.running.model import RunningPathGP
from gpsig.models.variational.model import VariationalPathGP

__all__ = [
    "CorrelatedGaussianLikelihood",
    "ExactPathGP",
    "MulticlassLikelihood",
    "OutputCovariance",
    "RunningPathGP",
    "ScaledGaussianLikelihood",
    "VariationalPathGP",
]
