"""Honest intervals for a variational model of related paths, whose bound takes their shared noise for signal.

With Gaussian noise, the best posterior is that of a linear regression on the paths' projections onto the inducing
values. Its normal equations are sums over paths, so a fold is held out by subtracting its own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor

from gpsig.data.ends import without_marks
from gpsig.data.ragged import RaggedPaths
from gpsig.data.relatives import Relatives, find_relatives
from gpsig.gp.gaussian import cholesky, whiten
from gpsig.models.variational.posterior import InducingBlock
from gpsig.models.widening import widen

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP

FIRST_SEARCHED = 4096  # paths; if none of these is related, the rest are not searched
MOST_SEARCHED = 2**22  # points, which bounds the search's memory
MOST_FOLDS = 512  # enough for the errors' mean square to be within a few per cent
PATHS_AT_ONCE = 1024


def allow_for_relatives(model: VariationalPathGP) -> None:
    """Raise the learned variances if the model's own paths are related. Its posterior must then be solved again."""
    relatives = _relatives(model)
    if relatives is not None:
        widen(model, held_out_errors(model, relatives), relatives)


@torch.no_grad()
def held_out_errors(model: VariationalPathGP, relatives: Relatives) -> Tensor:
    """The errors of the first paths, as many as `relatives` describes, each predicted without its relatives.

    Returns:
        `(n, outputs)`, in standard deviations. They are NaN for missing targets, and in folds beyond `MOST_FOLDS`.
    """
    inducing = model._inducing_block()
    curvature, gradient = _normal_equations(model, inducing, torch.arange(len(model.train_targets), device="cpu"))
    precision = curvature + torch.eye(len(inducing.rows)).to(curvature)
    errors = gradient.new_full((model.num_outputs, len(relatives)), torch.nan)
    folds = relatives.folds()
    for removed, scored in folds[:: math.ceil(len(folds) / MOST_FOLDS)]:
        own_curvature, own_gradient = _normal_equations(model, inducing, removed)
        root = cholesky(precision - own_curvature)
        white_mean = whiten(root, gradient - own_gradient)
        for part in _parts(model, inducing, removed[scored]):
            white = whiten(root, part.projection.expand(len(root), -1, -1))
            variance = part.left_open + white.square().sum(-2) + part.noise
            errors[:, part.positions] = (part.residuals - (white * white_mean).sum(-2)) / variance.sqrt()
    return errors.T


def _relatives(model: VariationalPathGP) -> Relatives | None:
    """Those among the training paths or, if these are very many, among the first of them."""
    paths = model._training.paths
    if model.groups is not None:
        return Relatives.of_first_groups(model.groups, len(paths))

    def among_first(count: int) -> Relatives | None:
        chunks = paths[:count].chunks()
        unmarked = chunks.join_paths([RaggedPaths.from_padded(without_marks(part.points.cpu())) for part in chunks])
        return find_relatives(unmarked, model.train_targets[:count])

    most = int(torch.searchsorted(paths.starts, MOST_SEARCHED))
    if most > FIRST_SEARCHED and among_first(FIRST_SEARCHED) is None:
        return None
    return among_first(most)


class _Part(NamedTuple):
    """`n` training paths in float64, with each output in units of its signal's standard deviation.

    Attributes:
        positions: `(n,)`.
        projection: `(inducing, n)`.
        left_open: `(n,)`, the prior variance that the inducing values do not explain.
        residuals: `(outputs, n)`, the targets less their prior mean.
        noise: `(1 or outputs, n)` variances, which are infinite for missing targets.
    """

    positions: Tensor
    projection: Tensor
    left_open: Tensor
    residuals: Tensor
    noise: Tensor


def _parts(model: VariationalPathGP, inducing: InducingBlock, positions: Tensor) -> Iterator[_Part]:
    """The training paths at these positions, in bounded memory."""
    signal = model._signal()
    training = model._training
    full_length = training.paths.longest if model._reads_fixed_columns() else None
    for some in positions.split(PATHS_AT_ONCE):
        for within in training.paths[some].chunks().positions:
            chosen = some[within]
            rows = training[chosen].rows(full_length)
            embedded = model._embedded(rows)
            projection = whiten(inducing.root, model._gram(inducing.rows, embedded)).double()
            left_open = (model._gram(embedded, diag=True) - projection.square().sum(0)).clamp_min(0)
            targets = model._standardised(model._with_output_axis(model.train_targets[chosen]))
            residuals = (targets - model._prior_mean(rows)).T.double()
            if signal is not None:
                variances = signal.diagonal()[:, None]
                noise = model._standardised_noise()[0].diagonal()[:, None] / variances
                noise = noise.where(~residuals.isnan(), torch.inf)
                residuals = residuals / variances.sqrt()
            elif isinstance(model.likelihood, FixedNoiseGaussianLikelihood):
                noise = model.likelihood.noise[None, chosen] / model.target_scale**2
            else:
                noise = model._standardised_noise().expand(1, len(chosen))
            yield _Part(chosen, projection, left_open, residuals, noise.double())


def _normal_equations(model: VariationalPathGP, inducing: InducingBlock, positions: Tensor) -> tuple[Tensor, Tensor]:
    """The `(1 or outputs, size, size)` curvature and `(outputs, size, 1)` gradient that these paths give at 0."""
    curvature = gradient = torch.zeros((), device="cpu")
    for part in _parts(model, inducing, positions):
        weighted = part.projection / part.noise[:, None, :]
        curvature = curvature + weighted @ part.projection.T
        gradient = gradient + weighted @ part.residuals.nan_to_num()[..., None]
    return curvature, gradient
