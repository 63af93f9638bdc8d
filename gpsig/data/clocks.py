"""Time as a channel. Without one, a signature sees neither a path's pace nor a stretch that it retraces."""

import torch
from torch import Tensor

from gpsig.data.padded import PaddedPaths


def with_clock(points: Tensor, clock: Tensor, *, first: bool) -> Tensor:
    """`(..., channels)` points with their times as a new first or last channel. `clock` broadcasts to `(...)`."""
    channel = clock.to(points).expand(points.shape[:-1])[..., None]
    return torch.cat([channel, points] if first else [points, channel], dim=-1)


def step_clock(paths: PaddedPaths) -> Tensor:
    """Each point's step number, as a clock that stops where the padding starts. It broadcasts to `(..., n, length)`."""
    if paths.own_lengths is None:
        return paths.steps()
    return paths.steps().minimum(paths.own_lengths[..., None] - 1)
