"""Honest intervals for a variational model, from its own paths held out with any relatives."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor

from gpsig.data.gaps import filled
from gpsig.data.paths import RaggedPaths
from gpsig.data.relatives import Fold, Relatives, are_windows, find_relatives
from gpsig.gp.inducing import NormalEquations, Projected, some_folds
from gpsig.models.variational.projections import Projections, row_groups

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP

FIRST_SEARCHED = 4096  # paths; if none of these is related, the rest are not searched
MOST_SEARCHED = 2**22  # points, which bounds the search's memory
MOST_FOLDS = 512  # enough for the errors' mean square to be within a few per cent


@torch.no_grad()
def held_out_errors(model: VariationalPathGP, relatives: Relatives | None) -> Tensor:
    """The errors of the paths that `relatives` describes, or else of all, each predicted without its fold.

    Returns:
        `(n, outputs)`, in standard deviations. They are NaN for missing targets, and outside `some_folds`.
    """
    project = partial(_projected, model, Projections(model))
    equations = NormalEquations.of(project(torch.arange(len(model.train_targets), device="cpu")))
    errors, variance = equations.leave_out(project, *folds_of(model, relatives))
    return errors / variance.sqrt()


def folds_of(model: VariationalPathGP, relatives: Relatives | None) -> tuple[list[Fold], int]:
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


def _projected(model: VariationalPathGP, projections: Projections, positions: Tensor) -> Iterator[Projected]:
    """The training paths at these positions, in bounded memory."""
    for chosen, rows in row_groups(model, positions):
        targets = model._standardised(model._with_output_axis(model.train_targets[chosen]))
        residuals = targets - model._prior_mean(rows)
        if isinstance(model.likelihood, FixedNoiseGaussianLikelihood):
            noise = model.likelihood.noise[chosen] / model.target_scale**2
        else:
            noise = model._standardised_noise()
        yield Projected.of(chosen, projections.of(chosen, rows), residuals, model._signal(), noise)
