"""Paths read at other points than their own."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpsig.data.paths import PaddedPaths, RaggedPaths


def interpolate(points: Tensor, positions: Tensor) -> Tensor:
    """`(n, count, channels)`: `(n, length, channels)` points at fractional positions. Beyond its ends, a path is held.

    The positions are `(n, count)`, or `(n, count, channels)` to read each channel at its own.
    """
    last = points.shape[1] - 1
    positions = positions.clamp(0, last)
    before = positions.long()
    after = (before + 1).clamp(max=last)
    if positions.ndim == 3:
        return points.gather(1, before).lerp(points.gather(1, after), positions - before)
    path = torch.arange(len(points), device=points.device)[:, None]
    return points[path, before].lerp(points[path, after], (positions - before)[..., None])


def resample(paths: PaddedPaths, count: int) -> Tensor:
    """`(n, count, channels)`: points spread evenly from each path's first to its last."""
    fractions = torch.linspace(0, 1, count, dtype=paths.points.dtype, device=paths.points.device)
    return interpolate(paths.points, (paths.lengths[:, None] - 1) * fractions)


def stretch(paths: RaggedPaths, lengths: Tensor) -> RaggedPaths:
    """As `resample`, but to `(n,)` `lengths` that may differ."""
    owners = torch.repeat_interleave(lengths)
    steps = RaggedPaths(owners[:, None], lengths).steps()
    stride = (paths.lengths - 1).double() / (lengths - 1).clamp(min=1)
    positions = (steps * stride[owners]).minimum(paths.lengths[owners] - 1) + paths.starts[owners]
    return RaggedPaths(interpolate(paths.points[None], positions[None].to(paths.points.device))[0], lengths)


def at_times(points: Tensor, clock: Tensor, times: Tensor) -> Tensor:
    """Read `(n, length, channels)` points, whose times are `(n, length)` `clock`, at `(n, count)` other `times`."""
    before = (torch.searchsorted(clock.contiguous(), times, right=True) - 1).clamp(min=0)
    after = (before + 1).clamp(max=clock.shape[1] - 1)
    start = clock.gather(1, before)
    span = clock.gather(1, after) - start
    return interpolate(points, before + (times - start) / span.where(span > 0, 1.0))


def bin_means(points: Tensor, edges: Tensor) -> Tensor:
    """`(n, count, channels)` means between fractional `(n, count + 1)` `edges`. Point i covers i to i + 1."""
    integral = pad(points.cumsum(1), (0, 0, 1, 0))
    return interpolate(integral, edges).diff(dim=1) / edges.diff(dim=1)[..., None]


def window_means(paths: PaddedPaths, count: int) -> Tensor:
    """`(n, count, channels)`: the mean over each of `count` equal parts of every path, which does not alias."""
    windows = torch.arange(count + 1, dtype=paths.points.dtype, device=paths.points.device)
    return bin_means(paths.points, windows * paths.lengths[:, None] / count)
