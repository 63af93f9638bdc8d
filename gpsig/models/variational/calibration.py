"""Honest intervals and probabilities for a variational model, from its own paths held out with any relatives."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.distributions import Normal
from torch.nn.functional import cross_entropy

from gpsig.data.gaps import filled
from gpsig.data.paths import RaggedPaths
from gpsig.data.relatives import Fold, Relatives, are_windows, find_relatives
from gpsig.gp.inducing import NormalEquations, Projected, some_folds
from gpsig.gp.likelihoods.classes import POINTS_AT_ONCE
from gpsig.models.variational.inducing import Projections, row_groups
from gpsig.models.variational.targets import class_probabilities
from gpsig.runtime.distributed import on_first_process

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP


FIRST_SEARCHED = 4096  # paths; if none of these is related, the rest are not searched
MOST_SEARCHED = 2**22  # points, which bounds the search's memory
MOST_FOLDS = 512  # enough for the errors' mean square to be within a few per cent

# The logarithm of the factor on a classifier's latent functions.
PRIOR_STD = 1.0
BOUNDS = (-2.0, 2.0)
TOLERANCE = 0.02

MISLABELLED_PATHS = 0.2  # the label smoothing, which keeps the factor small when every held-out path is right
LEAST_PROBABILITY = 1e-30
LEAST_CURVATURE = 1e-9
SCORED_AT_ONCE = 256


@torch.no_grad()
def held_out_errors(model: VariationalPathGP, relatives: Relatives | None) -> Tensor:
    """`(n, outputs)` errors in standard deviations, of the paths that `relatives` describes, or else of all.

    Each is predicted without its fold. They are NaN for missing targets, and outside `some_folds`.
    """
    projections = Projections(model)

    def project(positions: Tensor) -> Iterator[Projected]:
        for chosen, rows in row_groups(model, positions):
            targets = model._standardised(model._with_output_axis(model.train_targets[chosen]))
            residuals = targets - model._prior_mean(rows)
            if isinstance(model.likelihood, FixedNoiseGaussianLikelihood):
                noise = model.likelihood.noise[chosen] / model.target_scale**2
            else:
                noise = model._standardised_noise()
            yield Projected.of(chosen, projections.of(chosen, rows), residuals, model._signal(), noise)

    equations = NormalEquations.of(project(torch.arange(len(model.train_targets), device="cpu")))
    return equations.leave_out(project, *_folds_of(model, relatives)).standardised


def _folds_of(model: VariationalPathGP, relatives: Relatives | None) -> tuple[list[Fold], int]:
    """Those to hold out, and the number of first paths that they are drawn from."""
    count = len(model.train_targets) if relatives is None else len(relatives)
    return some_folds(relatives, count, MOST_FOLDS), count


def search_relatives(model: VariationalPathGP) -> Relatives | None:
    """Those among the training paths or, if these are very many, among the first of them."""
    paths = model._training.paths

    def first(count: int) -> RaggedPaths:
        return filled(model._format.unmarked(model._training[:count].map(Tensor.cpu)).paths, timed=model.schema.timed)

    def among_first(count: int) -> Relatives | None:
        outcomes = {"targets" if model.classes is None else "classes": model.train_targets[:count].cpu()}
        return find_relatives(first(count), **outcomes)

    most = int(torch.searchsorted(paths.starts, MOST_SEARCHED))
    if model.groups is not None:
        given = Relatives.of_first_groups(model.groups, len(paths))
        return given and replace(given, are_windows=are_windows(first(min(most, FIRST_SEARCHED))))
    if most > FIRST_SEARCHED and among_first(FIRST_SEARCHED) is None:
        return None
    return among_first(most)


@torch.no_grad()
def sharpen(model: VariationalPathGP, projections: Projections) -> None:
    """Multiply a classifier's posterior mean by the factor under which held-out labels are likeliest.

    A normal posterior stays wide where classes do not overlap, so its probabilities are less sure than they could be.
    """
    model.variational_strategy.mean.mul_(on_first_process(lambda: _likeliest_factor(model, projections)))


def _likeliest_factor(model: VariationalPathGP, projections: Projections) -> float:
    positions, *moments = _held_out_latents(model, projections)
    parts = [model.train_targets[positions], *(each.to(model.target_scale) for each in moments)]
    smoothing = MISLABELLED_PATHS / len(positions)

    def loss(log_factor: float) -> float:
        total = (log_factor / PRIOR_STD) ** 2 / 2
        for labels, prior_means, shifts, variances in zip(*(part.split(SCORED_AT_ONCE) for part in parts), strict=True):
            latent = _normal(prior_means + math.exp(log_factor) * shifts, variances)
            probabilities = class_probabilities(model.likelihood, latent, points=POINTS_AT_ONCE)
            logits = probabilities.clamp_min(LEAST_PROBABILITY).log()
            total += float(cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing))
        return total

    return math.exp(minimize_scalar(loss, bounds=BOUNDS, options={"xatol": TOLERANCE}).x)


def _held_out_latents(model: VariationalPathGP, projections: Projections) -> tuple[Tensor, ...]:
    """Some training paths' positions, and their latents' prior means, shifts and variances without their folds.

    Near the posterior, each label acts as an observation with Gaussian noise, which can be taken out again.
    """
    count = len(model.train_targets)
    prior_means = model.target_scale.new_empty(count, 1, dtype=torch.float64)
    residuals = prior_means.new_empty(count, model.num_outputs)
    noise = torch.empty_like(residuals)
    inducing = model._inducing_block()
    for chosen, rows in row_groups(model, torch.arange(count, device="cpu")):
        prior_mean = model._prior_mean(rows)
        shift, variance = inducing.marginals(*projections.of(chosen, rows))
        mean = (prior_mean + shift).requires_grad_()
        variance = variance.T.requires_grad_()
        with torch.enable_grad():
            terms = model.likelihood.expected_log_prob(model.train_targets[chosen], _normal(mean, variance))
            mean_slope, variance_slope = torch.autograd.grad(terms.sum(), (mean, variance))
        prior_means[chosen] = prior_mean.double()
        noise[chosen] = 1 / (-2 * variance_slope.double()).clamp_min(LEAST_CURVATURE)
        residuals[chosen] = mean - prior_means[chosen] + mean_slope * noise[chosen]

    def project(positions: Tensor) -> Iterator[Projected]:
        for chosen, rows in row_groups(model, positions):
            yield Projected.of(chosen, projections.of(chosen, rows), residuals[chosen], None, noise[chosen].T)

    # The steps end only near their fixed point, and solving afresh from there could overshoot it by far.
    curvature, _ = NormalEquations.of(project(torch.arange(count, device="cpu")))
    present = model.variational_strategy.mean.double()[..., None]
    equations = NormalEquations(curvature, present + curvature @ present)
    errors, variances = equations.leave_out(project, *_folds_of(model, model.relatives))
    scored = errors[:, 0].isfinite().nonzero()[:, 0]
    without_noise = (variances[scored] - noise[scored]).clamp_min(0)
    return scored, prior_means[scored], residuals[scored] - errors[scored], without_noise


def _normal(mean: Tensor, variance: Tensor) -> Normal:
    """From `(n, outputs)` moments, as a likelihood takes them."""
    return Normal(mean.squeeze(1), variance.squeeze(1).sqrt(), validate_args=False)
