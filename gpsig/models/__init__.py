"""Gaussian processes on paths: GPyTorch models that BoTorch accepts."""

from gpsig.models.correlations import OutputCovariance
from gpsig.models.exact.model import ExactPathGP
from gpsig.models.likelihoods.classes import MulticlassLikelihood
from gpsig.models.likelihoods.noise import CorrelatedGaussianLikelihood, ScaledGaussianLikelihood
from gpsig.models.variational.model import VariationalPathGP

__all__ = [
    "CorrelatedGaussianLikelihood",
    "ExactPathGP",
    "MulticlassLikelihood",
    "OutputCovariance",
    "ScaledGaussianLikelihood",
    "VariationalPathGP",
]
