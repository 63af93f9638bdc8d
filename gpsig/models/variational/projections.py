"""The model's own paths as its inducing values see them, while the kernel stays as it is."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gpsig.gp.inducing import InducingBlock, project_rows
from gpsig.runtime.postponing import checking_at_once

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP

PATHS_AT_ONCE = 1024
MOST_KEPT = 2**25  # numbers


class Projections:
    """Projects the training paths once if that takes little memory, and otherwise whenever they are asked for.

    Nothing is computed before the first request, and the kernel and the inducing paths must not change after it.
    """

    def __init__(self, model: VariationalPathGP) -> None:
        self._model = model

    def of(self, positions: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """As `project_rows`, for the training paths that are at these positions and make these rows."""
        if self._kept is None:
            return self._computed(rows)
        projections, left_open = self._kept
        return projections[positions].T, left_open[positions]

    @cached_property
    @torch.no_grad()
    @checking_at_once()
    def _inducing(self) -> InducingBlock:
        return self._model._inducing_block()

    @cached_property
    @checking_at_once()  # a step that is run again would not compute them again
    def _kept(self) -> tuple[Tensor, Tensor] | None:
        model = self._model
        count = len(model.train_targets)
        size = len(self._inducing.rows)
        if count * size > MOST_KEPT:
            return None
        projections = model.target_scale.new_empty(count, size)
        left_open = model.target_scale.new_empty(count)
        for chosen, rows in row_groups(model, torch.arange(count, device="cpu")):
            projection, left_open[chosen] = self._computed(rows)
            projections[chosen] = projection.T
        return projections, left_open

    @torch.no_grad()
    def _computed(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return project_rows(self._inducing, self._model._gram, self._model._embedded(rows))


def row_groups(model: VariationalPathGP, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Some of these positions at a time, with the rows of the training paths there."""
    training = model._training
    full_length = training.paths.longest if model._reads_fixed_columns() else None
    for some in positions.split(PATHS_AT_ONCE):
        for within in training.paths[some].chunks().positions:
            chosen = some[within]
            yield chosen, training[chosen].rows(full_length)
