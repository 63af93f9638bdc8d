"""The units of a model's outputs, and the Gaussian likelihood that goes with them."""

from typing import NamedTuple

import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from torch import Tensor

from gpsig.data.scaling import moments_of_known
from gpsig.gp.likelihoods.noise import CorrelatedGaussianLikelihood, ScaledGaussianLikelihood, suit_to_targets

GAUSSIAN_LIKELIHOODS = (GaussianLikelihood, FixedNoiseGaussianLikelihood)


class Units(NamedTuple):
    """An output is `centre + scale * f`, where `f` is what the mean and the kernel describe.

    Attributes:
        centre: `(outputs,)`.
        scale: `(outputs,)`.
        outputs_are_alike: Whether every `f` has the same prior and is observed on every path, independently.
    """

    centre: Tensor
    scale: Tensor
    outputs_are_alike: bool = True


def units_of(targets: Tensor, standardize: bool) -> Units:
    """The units that standardise `(n,)` or `(n, outputs)` targets, or else those that leave them as they are."""
    columns = targets.reshape(len(targets), -1)
    if not standardize:
        outputs = columns.shape[1]
        return Units(columns.new_zeros(outputs), columns.new_ones(outputs))
    found = moments_of_known(columns)
    return Units(found.mean, found.scale)


def gaussian_outputs(targets: Tensor, likelihood: object, standardize: bool) -> tuple[Likelihood, Units]:
    """The likelihood for real targets with Gaussian noise, and their units."""
    units = units_of(targets, standardize)
    if not isinstance(likelihood, GaussianLikelihood | FixedNoiseGaussianLikelihood | None):
        raise ValueError(f"Exact inference needs a Gaussian likelihood, not {likelihood!r}. Use VariationalPathGP.")
    variance = units.scale.detach().square().mean()
    if likelihood is not None:
        suit_to_targets(likelihood, variance)
    if len(units.scale) == 1:
        return ScaledGaussianLikelihood(units.scale) if likelihood is None else likelihood, units
    if likelihood is None:
        return CorrelatedGaussianLikelihood(units.scale), units._replace(outputs_are_alike=False)
    if type(likelihood) is not GaussianLikelihood or likelihood.noise.numel() != 1:
        raise ValueError(
            "For several outputs, a likelihood of your own must be a plain GaussianLikelihood, whose noise they share. "
            "Leave it out to learn a noise for each, or put one model for each output in BoTorch's ModelListGP."
        )
    shared = ScaledGaussianLikelihood(torch.ones_like(units.scale))
    shared.noise_covar = likelihood.noise_covar
    # This noise is in the targets' units, so the outputs can share a Cholesky factor only if they share a scale.
    common_scale = units.scale.square().mean().sqrt()
    return shared, Units(units.centre, common_scale.expand_as(units.scale).clone(), not targets.isnan().any())


def without_lone_output_axis(targets: Tensor) -> Tensor:
    """`(n, 1)` targets as `(n,)`, which is how GPyTorch holds a single output. Any others are left as they are."""
    return targets.squeeze(1) if targets.ndim == 2 else targets
