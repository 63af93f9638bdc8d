"""The one factor on a classifier's latent functions, which is set by its own paths held out with any relatives.

A normal posterior stays wide where classes do not overlap, so its probabilities are far less sure than they could be.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.distributions import Normal
from torch.nn.functional import cross_entropy

from gpsig.gp.inducing import NormalEquations, Projected
from gpsig.gp.likelihoods.classes import POINTS_AT_ONCE
from gpsig.models.variational.projections import Projections, row_groups
from gpsig.models.variational.related import folds_of
from gpsig.models.variational.targets import class_probabilities
from gpsig.runtime.distributed import on_first_process

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP

# Of the factor's logarithm.
PRIOR_STD = 1.0
BOUNDS = (-2.0, 2.0)
TOLERANCE = 0.02

MISLABELLED_PATHS = 0.2  # the label smoothing, which keeps the factor small when every held-out path is right
LEAST_PROBABILITY = 1e-30
LEAST_CURVATURE = 1e-9
PATHS_AT_ONCE = 256


class HeldOut(NamedTuple):
    """The latent functions at `n` training paths, each as the others predict them without its fold.

    Attributes:
        positions: `(n,)`.
        prior_means: `(n, 1)`.
        shifts: `(n, outputs)`, from those to the posterior's means.
        variances: `(n, outputs)`.
    """

    positions: Tensor
    prior_means: Tensor
    shifts: Tensor
    variances: Tensor


@torch.no_grad()
def sharpen(model: VariationalPathGP, projections: Projections) -> None:
    """Multiply the posterior's mean by the factor under which held-out labels are likeliest."""
    factor = on_first_process(lambda: _likeliest_factor(model, held_out_latents(model, projections)))
    model.variational_strategy.mean.mul_(factor)


def _likeliest_factor(model: VariationalPathGP, held_out: HeldOut) -> float:
    positions, *moments = held_out
    parts = [model.train_targets[positions], *(each.to(model.target_scale) for each in moments)]
    smoothing = MISLABELLED_PATHS / len(positions)

    def loss(log_factor: float) -> float:
        total = (log_factor / PRIOR_STD) ** 2 / 2
        for labels, prior_means, shifts, variances in zip(*(part.split(PATHS_AT_ONCE) for part in parts), strict=True):
            latent = _normal(prior_means + math.exp(log_factor) * shifts, variances)
            logits = (
                class_probabilities(model.likelihood, latent, points=POINTS_AT_ONCE).clamp_min(LEAST_PROBABILITY).log()
            )
            total += float(cross_entropy(logits, labels, reduction="sum", label_smoothing=smoothing))
        return total

    return math.exp(minimize_scalar(loss, bounds=BOUNDS, options={"xatol": TOLERANCE}).x)


@torch.no_grad()
def held_out_latents(model: VariationalPathGP, projections: Projections) -> HeldOut:
    """Near the posterior, each label acts as an observation with Gaussian noise, which can be taken out again."""
    count = len(model.train_targets)
    prior_means = model.target_scale.new_empty(count, 1, dtype=torch.float64)
    residuals = prior_means.new_empty(count, model.num_outputs)
    noise = torch.empty_like(residuals)
    inducing = model._inducing_block()
    for chosen, rows in row_groups(model, torch.arange(count, device="cpu")):
        marginals = model._marginals(rows, inducing, model._gram, projected=projections.of(chosen, rows))
        mean = marginals.mean.detach().requires_grad_()
        variance = marginals.variance().T.detach().requires_grad_()
        with torch.enable_grad():
            terms = model.likelihood.expected_log_prob(model.train_targets[chosen], _normal(mean, variance))
            mean_slope, variance_slope = torch.autograd.grad(terms.sum(), (mean, variance))
        prior_means[chosen] = model._prior_mean(rows).double()
        noise[chosen] = 1 / (-2 * variance_slope.double()).clamp_min(LEAST_CURVATURE)
        residuals[chosen] = mean - prior_means[chosen] + mean_slope * noise[chosen]

    def project(positions: Tensor) -> Iterator[Projected]:
        for chosen, rows in row_groups(model, positions):
            part = Projected.of(chosen, projections.of(chosen, rows), residuals[chosen], None, noise[chosen, 0])
            yield part._replace(noise=noise[chosen].T)

    # The steps end only near their fixed point, and solving afresh from there could overshoot it by far.
    curvature, _ = NormalEquations.of(project(torch.arange(count, device="cpu")))
    present = model.variational_strategy.mean.double()[..., None]
    equations = NormalEquations(curvature, present + curvature @ present)
    errors, variances = equations.leave_out(project, *folds_of(model, model.relatives))
    scored = errors[:, 0].isfinite().nonzero()[:, 0]
    without_noise = (variances[scored] - noise[scored]).clamp_min(0)
    return HeldOut(scored, prior_means[scored], residuals[scored] - errors[scored], without_noise)


def _normal(mean: Tensor, variance: Tensor) -> Normal:
    """From `(n, outputs)` moments, as a likelihood takes them."""
    return Normal(mean.squeeze(1), variance.squeeze(1).sqrt(), validate_args=False)
