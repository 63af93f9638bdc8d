"""Paths padded to one length. Padding repeats a path's last point, which leaves its signature exactly as it was."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class PaddedPaths:
    """Paths side by side in one tensor."""

    points: Tensor  # (..., n, length, channels)
    own_lengths: Tensor | None = None  # (..., n), the points before each path's padding; None if no path is padded

    @classmethod
    def from_repeats(cls, points: Tensor) -> PaddedPaths:
        """Paths whose lengths were not kept, as in packed rows. Every repeat of a last point counts as padding."""
        length = points.shape[-2]
        if length == 1:
            return cls(points)
        values = points.detach()
        # On a device, reading this answer would make the host wait.
        if values.is_cpu and (values[..., -1, :] != values[..., -2, :]).any(-1).all():
            return cls(points)
        moved = (values[..., 1:, :] != values[..., :-1, :]).any(-1)
        last_move = (moved * torch.arange(1, length, device=points.device)).amax(-1)
        return cls(points, last_move + 1)

    def __len__(self) -> int:
        return self.points.shape[-3]

    def __getitem__(self, index: slice | Tensor) -> PaddedPaths:
        """Some of `(n, length, channels)` paths, with no more padding than they need."""
        if self.own_lengths is None:
            return PaddedPaths(self.points[index])
        lengths = self.own_lengths[index]
        return PaddedPaths(self.points[index, : int(lengths.max())], lengths)

    @property
    def channels(self) -> int:
        return self.points.shape[-1]

    @property
    def lengths(self) -> Tensor:
        """`(..., n)`: each path's number of points before its padding."""
        if self.own_lengths is not None:
            return self.own_lengths
        return torch.full(self.points.shape[:-2], self.points.shape[-2], device=self.points.device)

    def steps(self) -> Tensor:
        """`(length,)`: 0, 1, 2 and so on, in the points' dtype."""
        return torch.arange(self.points.shape[-2], dtype=self.points.dtype, device=self.points.device)

    def with_points(self, points: Tensor) -> PaddedPaths:
        """Paths of the same lengths through other points."""
        return PaddedPaths(points, self.own_lengths)

    def to(self, device: torch.device) -> PaddedPaths:
        lengths = None if self.own_lengths is None else self.own_lengths.to(device)
        return PaddedPaths(self.points.to(device), lengths)


def pad_paths(paths: Tensor, length: int) -> Tensor:
    """Lengthen `(..., L, C)` paths to `length` points by repeating the last."""
    extra = length - paths.shape[-2]
    if extra < 0:
        raise ValueError(f"Cannot pad paths of {paths.shape[-2]} points to {length}.")
    if extra == 0:
        return paths
    padding = paths[..., -1:, :].expand(*paths.shape[:-2], extra, -1)
    return torch.cat([paths, padding], dim=-2)
