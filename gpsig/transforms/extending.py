"""The transforms that give a path more points or more channels, and how every public transform reads its paths."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from gpsig.data.clean import read_clean
from gpsig.data.clocks import with_clock
from gpsig.data.typing import PathsLike
from gpsig.runtime.options import check_integer, check_number


class Basepoint(nn.Module):
    """Start every path at the origin, so that a linear lift sees its level as well as its shape.

        (x₁, x₂, …) ↦ (0, x₁, x₂, …).

    Examples:
        >>> import torch
        >>> from gpsig.transforms import Basepoint
        >>> Basepoint()(torch.tensor([[5.0], [7.0]])).tolist()
        [[0.0], [5.0], [7.0]]
    """

    def forward(self, paths: PathsLike) -> Tensor:
        """From `(..., length, channels)` to `(..., length + 1, channels)`."""
        return with_zeros_in_front(read_points(paths))


class LeadLag(nn.Module):
    """Pair a path with a copy that moves half a step later. The area between them measures its quadratic variation.

        (x₁, x₂, …) ↦ ((x₁, x₁), (x₂, x₁), (x₂, x₂), …).

    Examples:
        >>> import torch
        >>> from gpsig.transforms import LeadLag
        >>> LeadLag()(torch.tensor([[1.0], [2.0], [4.0]])).tolist()
        [[1.0, 1.0], [2.0, 1.0], [2.0, 2.0], [4.0, 2.0], [4.0, 4.0]]
    """

    def forward(self, paths: PathsLike) -> Tensor:
        """From `(..., length, channels)` to `(..., 2 * length - 1, 2 * channels)`: the lead's, then the lag's."""
        points = read_points(paths)
        doubled = points.repeat_interleave(2, dim=-2)
        lead = doubled[..., 1:, :]
        lag = doubled[..., :-1, :]
        return torch.cat([lead, lag], dim=-1)


class Lags(nn.Module):
    """Append delayed copies of the channels, so that each point carries its recent past.

        x[t] ↦ (x[t], x[t − a], x[t − b], …)    for delays a, b, ….

    Each copy waits at the first point until it starts. The path grows by the largest delay, which lets every copy reach
    the last point.

    Args:
        lags: The delays in steps, or a count: `3` means `(1, 2, 3)`.

    Examples:
        >>> import torch
        >>> from gpsig.transforms import Lags
        >>> Lags(1)(torch.tensor([[1.0], [2.0], [4.0]])).tolist()
        [[1.0, 1.0], [2.0, 1.0], [4.0, 2.0], [4.0, 4.0]]
    """

    def __init__(self, lags: int | Sequence[int] = 1) -> None:
        super().__init__()
        if isinstance(lags, Iterable):
            self.lags = tuple(check_integer("Each of lags", lag, least=1) for lag in lags)
        else:
            count = check_integer("lags", lags, least=1)
            self.lags = tuple(range(1, count + 1))
        if not self.lags:
            raise ValueError("lags is empty. Give at least one delay, as in Lags([1]).")

    def forward(self, paths: PathsLike) -> Tensor:
        """From `(..., length, channels)` to `(..., length + max(lags), (1 + len(lags)) * channels)`, copy by copy."""
        points = read_points(paths)
        length = points.shape[-2]
        steps = torch.arange(length + max(self.lags), device=points.device)
        delays = steps.new_tensor((0, *self.lags))
        sources = (steps[:, None] - delays).clamp(0, length - 1)
        return points[..., sources, :].flatten(-2)

    def extra_repr(self) -> str:
        return f"lags={self.lags}"


class TimeGrid(nn.Module):
    """Put evenly spaced time in front as channel 0, for paths that all have one length.

        xᵢ ↦ (duration · i / (length − 1), xᵢ),    i = 0, …, length − 1.

    Paths of unequal length get their time from `pack(paths, times=...)`, because this clock would run on through
    their padding.

    Args:
        length: The number of points of every path.
        duration: The time at the last point. The first is at 0.

    Examples:
        >>> import torch
        >>> from gpsig.transforms import TimeGrid
        >>> TimeGrid(3)(torch.tensor([[1.0], [2.0], [4.0]])).tolist()
        [[0.0, 1.0], [0.5, 2.0], [1.0, 4.0]]
    """

    def __init__(self, length: int, *, duration: float = 1.0) -> None:
        super().__init__()
        self.length = check_integer("length", length, least=1)
        self.duration = check_number("duration", duration, above=0)

    def check(self, length: int) -> None:
        """Raise a ValueError for paths of any length but the grid's.

        Args:
            length: The paths' number of points.
        """
        if length != self.length:
            raise ValueError(
                f"This transform is for paths of exactly {self.length} points, got {length}. "
                "For unequal lengths, add time with pack(paths, times=...)."
            )

    def forward(self, paths: PathsLike) -> Tensor:
        """From `(..., length, channels)` to `(..., length, 1 + channels)`. Any other length is refused."""
        points = read_points(paths)
        self.check(points.shape[-2])
        clock = torch.linspace(0, self.duration, self.length, dtype=points.dtype, device=points.device)
        return with_clock(points, clock, first=True)

    def extra_repr(self) -> str:
        return f"length={self.length}, duration={self.duration}"


class Cumulative(nn.Module):
    """Append the running integral over time, by the trapezoid rule, of every channel but time.

        x(t) ↦ (x(t), ∫₀ᵗ x(s) ds).

    Give one of `time_channel` and `length`.

    Args:
        time_channel: The channel that holds time: 0 after `pack(..., times=...)` or `TimeGrid`.
        length: For paths without time, the number of evenly spaced points that every one of them has.
        duration: The time that those `length` points span.

    Examples:
        >>> import torch
        >>> from gpsig.transforms import Cumulative
        >>> time_and_rate = torch.tensor([[0.0, 2.0], [1.0, 2.0], [3.0, 4.0]])
        >>> Cumulative(time_channel=0)(time_and_rate)[:, -1].tolist()
        [0.0, 2.0, 8.0]
    """

    def __init__(self, *, time_channel: int | None = None, length: int | None = None, duration: float = 1.0) -> None:
        super().__init__()
        if (time_channel is None) == (length is None):
            raise ValueError(
                "Give Cumulative either time_channel= (0 after pack(..., times=...) or TimeGrid) or length=. "
                "A plain running sum would count padding."
            )
        self.time_channel = 0 if time_channel is None else time_channel
        self.grid = None if length is None else TimeGrid(length, duration=duration)

    def forward(self, paths: PathsLike) -> Tensor:
        """`(..., length, channels)` paths with their own channels, then an integral for each that is not time."""
        points = read_points(paths)
        timed = points if self.grid is None else self.grid(points)
        channels = timed.shape[-1]
        if channels < 2 or not -channels <= self.time_channel < channels:
            raise ValueError(
                f"Cumulative needs time in channel {self.time_channel} and another channel to integrate, "
                f"but the paths have {channels}."
            )
        position = self.time_channel % channels
        times = timed[..., position, None]
        values = torch.cat([timed[..., :position], timed[..., position + 1 :]], dim=-1)
        integrals = torch.cumulative_trapezoid(values, times, dim=-2)
        return torch.cat([points, with_zeros_in_front(integrals)], dim=-1)


def adds_time(transform: object) -> bool:
    """Whether a transform holds a `TimeGrid` whose time reaches its output. `Cumulative` keeps its own to itself."""
    parts = list(transform.modules()) if isinstance(transform, nn.Module) else []
    hidden = [part.grid for part in parts if isinstance(part, Cumulative)]
    return any(isinstance(part, TimeGrid) and part not in hidden for part in parts)


def read_points(paths: PathsLike) -> Tensor:
    """A transform's input as a `(..., length, channels)` tensor. A tensor of floats is handed on as it is."""
    found = read_clean(paths, "paths", paired=True).paths
    if isinstance(found, Tensor):
        return found
    if not found.equally_long:
        raise ValueError(
            f"These paths have from {int(found.lengths.min())} to {found.longest} points, and a transform takes one "
            "length. Call it on each path, or give it to a model as transform=."
        )
    return found.padded().points


def with_zeros_in_front(points: Tensor) -> Tensor:
    """`(..., length + 1, channels)`."""
    return nn.functional.pad(points, (0, 0, 1, 0))
