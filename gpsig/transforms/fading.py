"""Learned forgetting."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpsig.data.clocks import step_clock
from gpsig.data.ends import with_plain_padding
from gpsig.data.padded import PaddedPaths
from gpsig.data.typing import PathsLike
from gpsig.runtime.options import check_integer, check_number
from gpsig.runtime.postponing import passes
from gpsig.transforms.extending import read_points, with_zeros_in_front


class Fade(nn.Module):
    """Forget the distant past: shrink each step by the time that is left after it. The rate is learned.

        xᵢ − xᵢ₋₁ ↦ 2^(−(T − tᵢ) / h) (xᵢ − xᵢ₋₁),

    where T is the time at the path's own end, and h the half-life. The last point stays where it is, so a lift still
    sees the present level. Time fades like any other channel.

    Args:
        half_life: Where h starts, in steps or in the units of `time_channel`: one number, or one for each channel. To
            fix it, call `requires_grad_(False)`.
        time_channel: The channel that holds time: 0 after `pack(..., times=...)` or `TimeGrid`. It must never fall.
            By default, steps are counted.

    Examples:
        >>> import torch
        >>> from gpsig.transforms import Fade
        >>> Fade(1)(torch.tensor([[0.0], [4.0], [8.0], [12.0]])).tolist()
        [[5.0], [6.0], [8.0], [12.0]]
    """

    def __init__(self, half_life: float | Sequence[float] | Tensor, *, time_channel: int | None = None) -> None:
        super().__init__()
        self.log_half_life = nn.Parameter(torch.tensor(_logarithms(half_life)))
        self.time_channel = None if time_channel is None else check_integer("time_channel", time_channel, least=0)

    @property
    def half_life(self) -> Tensor:
        """`(1,)` or `(channels,)`: the time after which a step counts half. It can be set."""
        return self.log_half_life.exp()

    @half_life.setter
    def half_life(self, value: float | Sequence[float] | Tensor) -> None:
        logarithms = _logarithms(value)
        count = len(self.log_half_life)
        if len(logarithms) not in (1, count):
            raise ValueError(
                f"Got {len(logarithms)} half-lives for a Fade that has {count}. Give one, or make a Fade of these."
            )
        with torch.no_grad():
            self.log_half_life.copy_(self.log_half_life.new_tensor(logarithms))

    def forward(self, paths: PathsLike, lengths: Tensor | None = None) -> Tensor:
        """Shrink the steps. The shape stays.

        Args:
            paths: `(..., length, channels)`.
            lengths: `(...)`, each path's number of points, where steps are counted. By default, every repeat of a last
                point is padding. A model with a step clock passes them.
        """
        points = read_points(paths)
        self._check_channels(points.shape[-1])
        if self.time_channel is None:
            if lengths is None:
                lengths = PaddedPaths.from_repeats(with_plain_padding(points)).own_lengths
            times = step_clock(PaddedPaths(points, lengths))[..., None]
        else:
            times = points[..., self.time_channel, None]
            self._check_times(times.detach())
        time_left = times[..., -1:, :] - times[..., 1:, :]
        log_weights = -math.log(2) * time_left / self.half_life.to(points.dtype)
        # A point moves on by what the later steps lose. Padding loses nothing, and so stays exactly as it is.
        lost = -log_weights.expm1() * points.diff(dim=-2)
        return points + with_zeros_in_front(lost.flip(-2).cumsum(-2)).flip(-2)

    def extra_repr(self) -> str:
        return f"time_channel={self.time_channel}"

    def _check_channels(self, channels: int) -> None:
        if self.time_channel is not None and self.time_channel >= channels:
            raise ValueError(f"Fade needs time in channel {self.time_channel}, but the paths have {channels} channels.")
        if len(self.log_half_life) not in (1, channels):
            raise ValueError(
                f"Fade has {len(self.log_half_life)} half-lives, but the paths have {channels} channels, counting any "
                "time. Give one for all, or one for each."
            )

    def _check_times(self, times: Tensor) -> None:
        changes = times.diff(dim=-2)
        if not passes((changes < 0).any(), lambda falls: not any(falls)):
            raise ValueError(
                f"Fade takes channel {self.time_channel} for time, but that falls by {-float(changes.min()):g} in one "
                "step. Give the paths times, which become channel 0, or leave out time_channel= to count steps. An "
                "optimiser that moves paths must hold their times fixed."
            )


def _logarithms(half_life: float | Sequence[float] | Tensor) -> list[float]:
    given: Any = half_life.tolist() if isinstance(half_life, Tensor) else half_life
    each = given if np.ndim(given) else [given]
    if len(each) == 0:
        raise ValueError("half_life is empty. Give one number, or one for each channel.")
    return [math.log(check_number("half_life", number, above=0)) for number in each]
