"""A model's outputs: their units and Gaussian likelihood, later observations, and how several go together."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, Likelihood
from torch import Tensor

from gpsig.data.arrays import as_numbers
from gpsig.data.ids import Ids
from gpsig.data.relatives import Relatives
from gpsig.data.scaling import moments_of_known
from gpsig.data.targets import align_targets, check_finite_targets
from gpsig.data.typing import Numbers
from gpsig.gp import kronecker
from gpsig.gp.correlations import Correlation, correlation_of
from gpsig.gp.likelihoods.noise import (
    STARTING_NOISE,
    CorrelatedGaussianLikelihood,
    ScaledGaussianLikelihood,
    suit_to_targets,
)
from gpsig.runtime.autograd import frozen

if TYPE_CHECKING:
    from gpsig.models.base import PathGP


GAUSSIAN_LIKELIHOODS = (GaussianLikelihood, FixedNoiseGaussianLikelihood)

# The first split into signal and noise.
SAMPLE = 256  # paths
MOST_MISSING = 1024  # targets in the sample, since the work grows with their square
ITERATIONS = 20
LEAST_SHARE = 1e-4  # of an output's variance, that its signal and its noise each start with

LEAST_PATHS = 8  # for each output, from which the search takes in the correlations
IMAGINED_PATHS = 0.5  # for each output, with uncorrelated errors; they keep the estimate positive definite


class Units(NamedTuple):
    """An output is `centre + scale * f`, where `f` is what the mean and the kernel describe."""

    centre: Tensor  # (outputs,)
    scale: Tensor  # (outputs,)
    outputs_are_alike: bool = True  # whether every f has the same prior and is observed on every path, independently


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


def read_new_targets(model: PathGP, given: Numbers, rows: Tensor, ids: Ids) -> Tensor:
    """`(..., q, outputs)`: those of observations that a model is told after it was made."""
    table, _ = align_targets(given, ids, model.target_names)
    values = as_numbers(table, "Y").to(rows)
    targets = values[:, None] if values.ndim == 1 else values
    expected = (rows.shape[-2], model.num_outputs)
    if targets.shape[-2:] != expected:
        raise ValueError(f"Y must end in shape {expected}, for the paths and outputs, got {tuple(values.shape)}.")
    check_finite_targets(targets, ids, allow_missing=model.output_covariance is not None)
    return targets


def read_new_noise(model: PathGP, given: Numbers, rows: Tensor, ids: Ids) -> Tensor:
    """`(..., q, outputs)`: their noise variances."""
    if model.num_outputs > 1 and model.output_covariance is None:
        raise ValueError(
            "These outputs share the noise of the likelihood that the model was given, so they take no other. "
            "Make the model without likelihood=."
        )
    table, _ = align_targets(given, ids, model.target_names, what="variances")
    values = as_numbers(table, "noise").to(rows)
    noise = values.reshape(-1, 1) if values.ndim < 2 and (model.num_outputs == 1 or values.ndim == 0) else values
    expected = (rows.shape[-2], model.num_outputs)
    if noise.shape[-2:] not in (expected, (1, model.num_outputs), (1, 1)):
        raise ValueError(f"noise must end in shape {expected}, like Y, got {tuple(values.shape)}.")
    is_invalid = ~(noise.isfinite() & (noise >= 0))
    if is_invalid.any():
        name = ids.name(int(is_invalid.nonzero()[0, -2]))
        raise ValueError(f"The noise of path {name} is missing, infinite or negative. Give a variance.")
    return noise.expand(*noise.shape[:-2], *expected)


def needs_splitting(model: PathGP) -> bool:
    """Whether the outputs' signals and noises are all to be learned, and are still as the model was made."""
    likelihood = model.likelihood
    if model.output_covariance is None or not isinstance(likelihood, CorrelatedGaussianLikelihood):
        return False
    signal = model.output_covariance
    learned = (signal.raw_variance, likelihood.raw_noise, likelihood.coupling.raw_entries)
    from_zero = (signal.raw_variance, signal.coupling.raw_entries, likelihood.coupling.raw_entries)
    has_first_noise = torch.allclose(likelihood.noise, likelihood.noise.new_tensor(STARTING_NOISE))
    return has_first_noise and all(each.requires_grad for each in learned) and not any(map(torch.any, from_zero))


def sample_positions(targets: Tensor) -> Tensor:
    """Those of a few of the paths with `(n, outputs)` targets, from all over, since data often comes sorted."""
    stride = max(len(targets) / SAMPLE, int(targets.isnan().sum()) / MOST_MISSING)
    return torch.arange(0, len(targets), math.ceil(stride), device="cpu")


def split_outputs(model: PathGP, gram: Tensor, residuals: Tensor) -> None:
    """Set the model's signals and noises, given a sample's Gram and its `(n, outputs)` standardised residuals.

    Outputs that are taken for independent count their shared noise many times over. The kernel would bend to fit that
    noise before the correlations had been learned, and would not bend back.
    """
    gram = gram.detach().double()
    residuals = residuals.detach().double()
    count, outputs = residuals.shape
    # Outputs that have not been standardised may have any size.
    sizes = residuals.square().nanmean(0)
    sizes = sizes.where(sizes > 0, 1.0)
    residuals = residuals / sizes.sqrt()
    prior_variance = gram.diagonal().mean()
    if not prior_variance > 0:
        return
    identity = torch.eye(outputs).to(gram)
    signal = identity / (2 * prior_variance)
    noise = identity / 2

    # Expectation maximisation, in which a covariance C with the gradient G moves by 2 C G C / n.
    for _ in range(ITERATIONS):
        with torch.enable_grad():
            covariances = (signal.requires_grad_(), noise.requires_grad_())
            gradients = torch.autograd.grad(kronecker.log_density(gram, *covariances, residuals), covariances)
        with torch.no_grad():
            signal, noise = (_stepped(*pair, count) for pair in zip(covariances, gradients, strict=True))
            # One imagined path keeps the noise positive definite, even with fewer paths than outputs.
            noise = (count * noise + STARTING_NOISE * identity) / (count + 1)

    assert model.output_covariance is not None
    signal = signal + LEAST_SHARE * identity / prior_variance
    model.output_covariance.variance = signal.diagonal() * sizes
    model.output_covariance.correlation = correlation_of(signal)
    model.likelihood.noise = (noise.diagonal() * sizes).clamp_min(LEAST_SHARE).to(model.target_scale)
    model.likelihood.correlation = correlation_of(noise)


def _stepped(covariance: Tensor, gradient: Tensor, count: int) -> Tensor:
    step = covariance @ gradient @ covariance / count
    return covariance + step + step.T


def has_too_few_paths(model: PathGP, relatives: Relatives | None) -> bool:
    """Whether the model has correlations to learn, and targets that are too few or too related to search for them.

    The marginal likelihood would find mixtures of the outputs whose noise happens to look like signal, and the
    intervals would be too narrow. So the outputs are fitted as if independent, and then correlated as their errors are.
    """
    is_scarce = len(model.train_targets) < LEAST_PATHS * model.num_outputs
    return bool(_learned_correlations(model)) and (is_scarce or relatives is not None)


@contextmanager
def uncorrelated(model: PathGP) -> Iterator[None]:
    """Set the learned correlations to 0, and hold them there."""
    correlations = _learned_correlations(model)
    for correlation in correlations:
        correlation.matrix = torch.eye(model.num_outputs)
    with frozen(correlation.raw_entries for correlation in correlations):
        yield


def correlate_like(model: PathGP, errors: Tensor) -> None:
    """Set the learned correlations to that of `(n, outputs)` errors of about unit size, of which NaN are missing."""
    errors = errors.nan_to_num()
    count, outputs = errors.shape
    identity = torch.eye(outputs).to(errors)
    # An output that is constant has no error at all.
    found = correlation_of(errors.T @ errors + torch.finfo(errors.dtype).eps * identity)
    imagined = IMAGINED_PATHS * outputs
    for correlation in _learned_correlations(model):
        correlation.matrix = torch.lerp(found, identity, imagined / (count + imagined))


def _learned_correlations(model: PathGP) -> list[Correlation]:
    return [part for part in model.modules() if isinstance(part, Correlation) and part.raw_entries.requires_grad]
