"""A few gradient steps through the solver, which adjust the scales of the views that carry most weight."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.estimators.covariate_kernel import CovariateKernel
from gpsig.estimators.kernel import SumOfViews, ViewKernel, extended
from gpsig.estimators.mixture import best_mixture, mixture_loss, with_unit_variance
from gpsig.estimators.observations import Observations
from gpsig.gp.priors import penalty
from gpsig.views.rows import Rows

TUNING_PATHS = 512
BATCH_SIZE = 256  # of those, in one step
TUNED_VIEWS = 6

# Adam's settings. There are few steps, so they are long and soon forget.
LEARNING_RATE = 0.2
BETAS = (0.7, 0.95)
EPSILON = 1e-4

# Priors on the raw parameters, which are mostly logarithms, around their starting values.
PARAMETER_STD = 1.0
LOG_BAND_STD = 0.7
LOG_CHANNEL_SCALE = 0.15


class _Prior(NamedTuple):
    parameter: Tensor
    mean: Tensor
    std: float


def tuned_grams(
    kernel: SumOfViews,
    rows: Rows,
    observations: Observations,
    covariates: CovariateKernel | None,
    steps: int,
    generator: torch.Generator,
    after_step: Callable[[], object],
) -> dict[str, Tensor]:
    """Take `steps` gradient steps on the kernel's scales and lifts, and return each view's Gram matrix after them.

    Args:
        kernel: It is changed in place, except for its weights.
        rows: Of some training series, in random order.
        observations: Of those series.
        covariates: The covariates' kernel, as it starts.
        steps: The number of steps.
        generator: Draws the batches.
        after_step: Reports progress.
    """
    if steps == 0:
        return _solve_grams(kernel, rows, len(observations), known={})
    count = min(len(observations), TUNING_PATHS)
    parts = kernel.by_name
    names = list(parts)
    first_grams = _solve_grams(kernel, rows, count, known={})
    mixture = best_mixture(with_unit_variance(list(first_grams.values())), observations[:count], covariates)
    ranking = mixture.log_weights.argsort(descending=True)
    tuned = [names[position] for position in ranking[:TUNED_VIEWS].tolist()]

    vector = mixture.to_vector().requires_grad_()
    priors = _priors(parts[name] for name in tuned)
    parameters = [*(prior.parameter for prior in priors), kernel.log_channels, vector]
    optimizer = torch.optim.Adam(parameters, lr=LEARNING_RATE, betas=BETAS, eps=EPSILON)
    for _ in range(steps):
        batch = torch.randperm(count, generator=generator)[:BATCH_SIZE].to(vector.device)
        grams = [
            parts[name](rows[name][batch]) if name in tuned else first_grams[name][batch[:, None], batch]
            for name in names
        ]
        batch_loss = mixture_loss(with_unit_variance(grams), mixture.at(vector), observations[batch])
        loss = batch_loss * count / len(batch) + _penalty(priors, kernel.log_channels, observations)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        after_step()
    optimizer.zero_grad()

    # The channels' scales are every view's.
    unchanged = [] if kernel.log_channels.any() else [name for name in names if name not in tuned]
    return _solve_grams(kernel, rows, len(observations), known={name: first_grams[name] for name in unchanged})


def _solve_grams(kernel: SumOfViews, rows: Rows, count: int, *, known: dict[str, Tensor]) -> dict[str, Tensor]:
    """Each view's Gram matrix of its first `count` rows, given some views' for fewer."""

    def solve(name: str, first: slice, second: slice | None) -> Tensor:
        return kernel.parts[name](rows[name][first], None if second is None else rows[name][second])

    nothing = kernel.weights.new_empty(0, 0)
    return {name: extended(known.get(name, nothing), count, partial(solve, name)) for name in kernel.by_name}


def _priors(parts: Iterable[ViewKernel]) -> list[_Prior]:
    """A prior for each parameter that belongs to only one of these views, centred on its present value."""
    priors = []
    for part in parts:
        for parameter in part.parameters():
            if parameter is not part.log_channels:
                std = LOG_BAND_STD if parameter is part.log_bands else PARAMETER_STD
                priors.append(_Prior(parameter, parameter.detach().clone(), std))
    return priors


def _penalty(priors: list[_Prior], log_channels: Tensor, observations: Observations) -> Tensor:
    # Channels are many and easily overfitted. Their prior is Cauchy's: narrow, with tails that let a few go far.
    total = math.sqrt(observations.independent) * (log_channels / LOG_CHANNEL_SCALE).square().log1p().sum()
    for prior in priors:
        total = total + penalty(prior.parameter, mean=prior.mean, std=prior.std)
    return total
