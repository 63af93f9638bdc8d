"""A first split of several outputs' covariance into signal and noise, under the starting kernel.

Outputs that are taken for independent count their shared noise many times over. The kernel then bends to fit that noise
before the correlations have been learned, and does not bend back. So a first fit starts them from the data.
"""

import math

import torch
from torch import Tensor

from gpsig.gp import kronecker
from gpsig.gp.correlations import correlation_of
from gpsig.gp.likelihoods.noise import STARTING_NOISE, CorrelatedGaussianLikelihood
from gpsig.models.base import PathGP

SAMPLE = 256  # paths
MOST_MISSING = 1024  # targets in the sample, since the work grows with their square
ITERATIONS = 20
LEAST_SHARE = 1e-4  # of an output's variance, that its signal and its noise each start with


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
    """Set the model's signals and noises, given a sample's Gram and its `(n, outputs)` standardised residuals."""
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
