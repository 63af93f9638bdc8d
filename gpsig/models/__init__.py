"""Gaussian processes on paths: GPyTorch models that BoTorch accepts."""

from botorch.sampling.pathwise.posterior_samplers import DrawMatheronPaths

from gpsig.gp.correlations import OutputCovariance
from gpsig.gp.likelihoods.classes import MulticlassLikelihood
from gpsig.gp.likelihoods.noise import CorrelatedGaussianLikelihood, ScaledGaussianLikelihood
from gpsig.models.exact.model import ExactPathGP
from gpsig.models.hosts import draw_from_posterior
from gpsig.models.running import RunningPathGP
from gpsig.models.variational.model import VariationalPathGP

DrawMatheronPaths.register((ExactPathGP, VariationalPathGP))(draw_from_posterior)

__all__ = [
    "CorrelatedGaussianLikelihood",
    "ExactPathGP",
    "MulticlassLikelihood",
    "OutputCovariance",
    "RunningPathGP",
    "ScaledGaussianLikelihood",
    "VariationalPathGP",
]
