"""Paths with their covariates, and the rows that are made of them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpsig.data.ids import NO_IDS, Ids
from gpsig.data.paths import Chunks, RaggedPaths, pad_paths

PATHS_AT_ONCE = 1024


@dataclass(frozen=True)
class Inputs:
    """Paths with what goes with them, before they are padded.

    Attributes:
        paths: With their ends marked, if the model has a step clock.
        covariates: `(n, k)`, or None.
        ids: The paths' ids.
    """

    paths: RaggedPaths
    covariates: Tensor | None = None
    ids: Ids = NO_IDS

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, positions: Tensor | slice) -> Inputs:
        return Inputs(self.paths[positions], None if self.covariates is None else self.covariates[positions])

    def rows(self, length: int | None = None) -> Tensor:
        """`(n, width)`, with the paths padded to `length` points, or to the longest."""
        return joined(self.paths.padded(length).points, self.covariates)

    def row_groups(self, chunks: Chunks) -> Iterator[Tensor]:
        """The rows of each of some chunks of these paths."""
        for positions, chunk in zip(chunks.positions, chunks, strict=True):
            yield joined(chunk.points, None if self.covariates is None else self.covariates[positions])

    def described(self, features: Callable[[Tensor], Tensor]) -> Tensor:
        """`(n, width)`: the rows of what `features` makes of the paths. None is padded to a far longer one first."""
        chunks = self.paths.chunks(most_paths=PATHS_AT_ONCE)
        parts = [features(chunk.points) for chunk in chunks]
        length = max(part.shape[-2] for part in parts)
        return joined(chunks.join([pad_paths(part, length) for part in parts]), self.covariates)

    def map(self, function: Callable[[Tensor], Tensor]) -> Inputs:
        """With `function` applied to the points and to the covariates."""
        covariates = None if self.covariates is None else function(self.covariates)
        return Inputs(self.paths.with_points(function(self.paths.points)), covariates, self.ids)


def joined(points: Tensor, covariates: Tensor | None) -> Tensor:
    """The rows of `(..., n, length, channels)` paths and their `(..., n, k)` covariates."""
    rows = points.flatten(-2)
    return rows if covariates is None else torch.cat([rows, covariates.to(rows)], dim=-1)
