"""Honest intervals for a variational model of related paths, whose bound takes their shared noise for signal."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor

from gpsig.data.relatives import Relatives, find_relatives
from gpsig.gp.inducing import InducingBlock, NormalEquations, Projected
from gpsig.models.calibration import widen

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
    project = partial(_projected, model, model._inducing_block())
    count = len(model.train_targets)
    folds = relatives.folds()
    equations = NormalEquations.of(project(torch.arange(count, device="cpu")))
    errors, variance = equations.leave_out(project, folds[:: math.ceil(len(folds) / MOST_FOLDS)], len(relatives))
    return errors / variance.sqrt()


def _relatives(model: VariationalPathGP) -> Relatives | None:
    """Those among the training paths or, if these are very many, among the first of them."""
    paths = model._training.paths
    if model.groups is not None:
        return Relatives.of_first_groups(model.groups, len(paths))

    def among_first(count: int) -> Relatives | None:
        unmarked = model._format.unmarked(model._training[:count].map(Tensor.cpu)).paths
        return find_relatives(unmarked, model.train_targets[:count])

    most = int(torch.searchsorted(paths.starts, MOST_SEARCHED))
    if most > FIRST_SEARCHED and among_first(FIRST_SEARCHED) is None:
        return None
    return among_first(most)


def _projected(model: VariationalPathGP, inducing: InducingBlock, positions: Tensor) -> Iterator[Projected]:
    """The training paths at these positions, in bounded memory."""
    training = model._training
    full_length = training.paths.longest if model._reads_fixed_columns() else None
    for some in positions.split(PATHS_AT_ONCE):
        for within in training.paths[some].chunks().positions:
            chosen = some[within]
            rows = training[chosen].rows(full_length)
            residuals = model._standardised(model._with_output_axis(model.train_targets[chosen])) - model._prior_mean(
                rows
            )
            if isinstance(model.likelihood, FixedNoiseGaussianLikelihood):
                noise = model.likelihood.noise[chosen] / model.target_scale**2
            else:
                noise = model._standardised_noise()
            yield Projected.of(chosen, inducing, model._gram, model._embedded(rows), residuals, model._signal(), noise)
