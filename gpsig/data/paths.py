"""The two forms in which a set of paths is held: padded to one length, or end to end.

Padding repeats a path's last point, which leaves its signature exactly as it was.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gpsig.runtime.memory import require_memory

MOST_PADDING = 2  # a group of paths may grow to this many times its size by being padded
FREE_PADDING = 2**20  # or to this many numbers, below which another group would cost more than it saves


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


@dataclass(frozen=True)
class RaggedPaths:
    """Paths one after another in one tensor, so that they take memory in proportion to their points."""

    points: Tensor  # (all points, channels), on any device
    lengths: Tensor  # (n,), each at least 1; on the CPU, so that reading them never waits for a device

    @classmethod
    def from_block(cls, points: Tensor) -> RaggedPaths:
        """`(n, length, channels)` paths with all their points."""
        count, length, _ = points.shape
        return cls(points.flatten(0, 1), torch.full((count,), length, device="cpu"))

    @classmethod
    def from_padded(cls, paths: PaddedPaths) -> RaggedPaths:
        """`(n, length, channels)` paths without their padding."""
        if paths.own_lengths is None:
            return cls.from_block(paths.points)
        is_own = paths.steps() < paths.own_lengths[:, None]
        return cls(paths.points[is_own], paths.own_lengths.cpu())

    @classmethod
    def from_list(cls, paths: Sequence[Tensor]) -> RaggedPaths:
        """From a `(length, channels)` tensor for each path."""
        return cls(torch.cat(list(paths)), torch.tensor([len(path) for path in paths], device="cpu"))

    @classmethod
    def concatenate(cls, parts: Sequence[RaggedPaths]) -> RaggedPaths:
        """The paths of all the parts, in turn."""
        return cls(torch.cat([part.points for part in parts]), torch.cat([part.lengths for part in parts]))

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: slice | Tensor) -> RaggedPaths:
        """The paths in a slice, or at positions that a CPU tensor gives."""
        lengths = self.lengths[index]
        if self.equally_long:
            return RaggedPaths(self._as_block()[index].flatten(0, 1), lengths)
        return self.prefixes(lengths, index)

    @property
    def channels(self) -> int:
        return self.points.shape[-1]

    @cached_property
    def longest(self) -> int:
        """The number of points in the longest path."""
        return int(self.lengths.max())

    @property
    def equally_long(self) -> bool:
        return len(self) * self.longest == len(self.points)

    @cached_property
    def starts(self) -> Tensor:
        """`(n,)`, on the CPU: where each path's first point is in `points`."""
        return self.lengths.cumsum(0) - self.lengths

    @property
    def ends(self) -> Tensor:
        """`(n,)`, on the CPU: where each path's last point is in `points`."""
        return self.starts + self.lengths - 1

    def owners(self) -> Tensor:
        """`(all points,)`, on the points' device: the path that each point belongs to."""
        return torch.repeat_interleave(self.lengths).to(self.points.device)

    def steps(self) -> Tensor:
        """`(all points,)`, on the points' device: each point's position within its own path."""
        steps = torch.arange(len(self.points), device="cpu") - self.starts.repeat_interleave(self.lengths)
        return steps.to(self.points.device)

    def increments(self) -> Tensor:
        """`(all points, channels)`: the change from the point before, and 0 at each path's first point."""
        changes = self.points.diff(dim=0, prepend=self.points[:1])
        return changes.index_fill(0, self.starts.to(changes.device), 0)

    def sums(self, values: Tensor) -> Tensor:
        """`(n, ...)`: each path's sum of `(all points, ...)` values. True counts as 1."""
        values = values.long() if values.dtype == torch.bool else values
        return values.new_zeros(len(self), *values.shape[1:]).index_add_(0, self.owners().to(values.device), values)

    def arrays(self) -> list[np.ndarray]:
        """Each path as a new array, whose bytes are the same if its values are."""
        return np.split(self.points.numpy(force=True) + 0.0, self.starts[1:].numpy())  # -0.0 has other bytes

    def own_order(self, timed: bool) -> Tensor:
        """`(n,)` positions in an order that the values decide, and not their units, their times or their own order."""
        values = self.points.detach()[:, int(timed) :].cpu()
        landmarks = values[torch.stack([self.ends, self.starts + self.lengths // 2, self.starts], dim=1)]
        ties = np.add.reduceat(values.numpy(), self.starts.numpy())
        return torch.from_numpy(np.lexsort([*ties.T, self.lengths.numpy(), *landmarks.flatten(1).T.numpy()]))

    def locate(self, point: int) -> tuple[int, int]:
        """The path that holds `points[point]`, and the point's position within it."""
        path = int(torch.searchsorted(self.starts, point, right=True)) - 1
        return path, point - int(self.starts[path])

    def prefixes(self, lengths: Tensor, positions: Tensor | slice | None = None) -> RaggedPaths:
        """The first so many points of each path, or of those at some positions, which may repeat."""
        starts = self.starts if positions is None else self.starts[positions]
        shifts = starts - (lengths.cumsum(0) - lengths)
        sources = torch.arange(int(lengths.sum()), device="cpu") + shifts.repeat_interleave(lengths)
        return RaggedPaths(self.points[sources], lengths)

    def with_points(self, points: Tensor) -> RaggedPaths:
        """Paths of the same lengths through other points."""
        return RaggedPaths(points, self.lengths)

    def padded(self, length: int | None = None) -> PaddedPaths:
        """The paths padded to `length` points, which is at least the longest's, and by default just that."""
        length = self.longest if length is None else length
        if len(self) * length == len(self.points):
            return PaddedPaths(self._as_block())
        device = self.points.device
        bytes_for_each_point = self.channels * self.points.element_size() + torch.int64.itemsize
        require_memory(
            len(self) * length * bytes_for_each_point,
            device,
            f"Padding {len(self):,} paths to {length:,} points each",
            f"Thin the longest paths (the one at position {int(self.lengths.argmax())} has {self.longest:,} points), "
            "or use VariationalPathGP or an estimator, which pad a few paths at a time.",
        )
        starts, ends, lengths = torch.stack([self.starts, self.ends, self.lengths]).to(device, non_blocking=True)
        sources = (starts[:, None] + torch.arange(length, device=device)).clamp_max_(ends[:, None])
        return PaddedPaths(self.points[sources], lengths)

    def chunks(self, *, most_paths: int | None = None, most_numbers: int | None = None) -> Chunks:
        """The paths in padded parts that together take little more memory than their points.

        Paths that are cheap to pad as they stand keep their order and all get one length. A part has at most
        `most_paths`, and at most `most_numbers` with its padding, unless one path alone has more.
        """
        parts = []
        for group in self._groups():
            length = int(self.lengths[group].max())
            count = min(len(group), most_paths or len(group))
            if most_numbers is not None:
                count = max(1, min(count, most_numbers // (length * self.channels)))
            parts += [(positions, length) for positions in group.split(count)]
        return Chunks(self, parts)

    def _groups(self) -> list[Tensor]:
        """The positions of the paths in each of a few groups that are cheap to pad, in increasing order."""
        lengths, remaining = self.lengths.sort(descending=True, stable=True)
        groups = []
        while len(remaining):
            padded_points = lengths[0] * torch.arange(1, len(lengths) + 1, device="cpu")
            allowed_points = (MOST_PADDING * lengths.cumsum(0)).clamp_min(FREE_PADDING // self.channels)
            count = int((padded_points <= allowed_points).nonzero()[-1]) + 1
            groups.append(remaining[:count].sort().values)
            lengths = lengths[count:]
            remaining = remaining[count:]
        return groups

    def _as_block(self) -> Tensor:
        return self.points.unflatten(0, (len(self), self.longest))


class Chunks:
    """What `RaggedPaths.chunks` returns. Iterating pads one part at a time."""

    def __init__(self, paths: RaggedPaths, parts: Sequence[tuple[Tensor, int]]) -> None:
        self._paths = paths
        self._lengths = [length for _, length in parts]
        self.positions = [positions for positions, _ in parts]  # for each part, where its paths are among all

    def __len__(self) -> int:
        return len(self.positions)

    def __iter__(self) -> Iterator[PaddedPaths]:
        for positions, length in zip(self.positions, self._lengths, strict=True):
            part = self._paths if len(self) == 1 else self._paths[positions]
            yield part.padded(length)

    def join(self, results: Sequence[Tensor], axis: int = 0) -> Tensor:
        """One result for each part, with an entry for each path along `axis`, as one in the paths' own order."""
        if len(self) == 1:
            return results[0]
        joined = torch.cat(list(results), axis)
        return joined.index_select(axis, self._ranks().to(joined.device))

    def join_paths(self, results: Sequence[RaggedPaths]) -> RaggedPaths:
        """New paths for each part, as one set in the paths' own order."""
        return results[0] if len(self) == 1 else RaggedPaths.concatenate(results)[self._ranks()]

    def _ranks(self) -> Tensor:
        return torch.cat(self.positions).argsort()


# Time as a channel. Without one, a signature sees neither a path's pace nor a stretch that it retraces


def with_clock(points: Tensor, clock: Tensor, *, first: bool) -> Tensor:
    """`(..., channels)` points with their times as a new first or last channel. `clock` broadcasts to `(...)`."""
    channel = clock.to(points).expand(points.shape[:-1])[..., None]
    return torch.cat([channel, points] if first else [points, channel], dim=-1)


def step_clock(paths: PaddedPaths) -> Tensor:
    """Each point's step number, as a clock that stops where the padding starts. It broadcasts to `(..., n, length)`."""
    if paths.own_lengths is None:
        return paths.steps()
    return paths.steps().minimum(paths.own_lengths[..., None] - 1)
