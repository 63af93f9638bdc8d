"""Maps from `(..., length, channels)` paths to paths. Chain them with `torch.nn.Sequential`.

None of them lets padding change a signature: a repeated last point stays a repeated last point, or the transform
takes one fixed length and refuses any other.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from gpsig.data.clocks import even_clock, step_clock, with_clock
from gpsig.data.ends import without_marks
from gpsig.data.padded import PaddedPaths
from gpsig.data.scaling import moments
from gpsig.runtime.options import check_integer, check_number

__all__ = ["Basepoint", "Cumulative", "Fade", "Lags", "LeadLag", "TimeGrid"]


class Basepoint(nn.Module):
    """Start every path at the origin, so that a linear lift sees its level as well as its shape.

        (x₁, x₂, …) ↦ (0, x₁, x₂, …).

    Examples:
        >>> import torch
        >>> from gpsig.transforms import Basepoint
        >>> Basepoint()(torch.tensor([[5.0], [7.0]])).tolist()
        [[0.0], [5.0], [7.0]]
    """

    def forward(self, paths: Tensor) -> Tensor:
        """Put a point of zeros in front.

        Args:
            paths: `(..., length, channels)`.

        Returns:
            `(..., length + 1, channels)`.
        """
        return _with_zeros_in_front(paths)


class LeadLag(nn.Module):
    """Pair a path with a copy that moves half a step later. The area between them measures its quadratic variation.

        (x₁, x₂, …) ↦ ((x₁, x₁), (x₂, x₁), (x₂, x₂), …).

    Examples:
        >>> import torch
        >>> from gpsig.transforms import LeadLag
        >>> LeadLag()(torch.tensor([[1.0], [2.0], [4.0]])).tolist()
        [[1.0, 1.0], [2.0, 1.0], [2.0, 2.0], [4.0, 2.0], [4.0, 4.0]]
    """

    def forward(self, paths: Tensor) -> Tensor:
        """Move the lead and the lag in turn.

        Args:
            paths: `(..., length, channels)`.

        Returns:
            `(..., 2 * length - 1, 2 * channels)`: the lead's channels, then the lag's.
        """
        doubled = paths.repeat_interleave(2, dim=-2)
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

    def forward(self, paths: Tensor) -> Tensor:
        """Append the copies.

        Args:
            paths: `(..., length, channels)`.

        Returns:
            `(..., length + max(lags), (1 + len(lags)) * channels)`: the paths' own channels, then each copy's.
        """
        length = paths.shape[-2]
        steps = torch.arange(length + max(self.lags), device=paths.device)
        delays = steps.new_tensor((0, *self.lags))
        sources = (steps[:, None] - delays).clamp(0, length - 1)
        return paths[..., sources, :].flatten(-2)

    def extra_repr(self) -> str:
        """The settings that printing the module shows."""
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
        """Refuse paths of any length but the grid's.

        Args:
            length: The paths' number of points.

        Raises:
            ValueError: If it is not the grid's.
        """
        if length != self.length:
            raise ValueError(
                f"This transform is for paths of exactly {self.length} points, got {length}. "
                "For unequal lengths, add time with pack(paths, times=...)."
            )

    def forward(self, paths: Tensor) -> Tensor:
        """Add the time.

        Args:
            paths: `(..., length, channels)`.

        Returns:
            `(..., length, 1 + channels)`.

        Raises:
            ValueError: If the paths' length is not the grid's.
        """
        self.check(paths.shape[-2])
        return with_clock(paths, even_clock(paths, self.duration), first=True)

    def extra_repr(self) -> str:
        """The settings that printing the module shows."""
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

    def forward(self, paths: Tensor) -> Tensor:
        """Append the integrals.

        Args:
            paths: `(..., length, channels)`.

        Returns:
            The paths' own channels, then an integral for each that is not time. The length is unchanged.

        Raises:
            ValueError: If the paths lack the time channel or anything to integrate, or are not `length` points long.
        """
        timed = paths if self.grid is None else self.grid(paths)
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
        return torch.cat([paths, _with_zeros_in_front(integrals)], dim=-1)


class Fade(nn.Module):
    """Forget the distant past: shrink each step by the time that is left after it. The rate is learned.

        xᵢ − xᵢ₋₁ ↦ 2^(−(T − tᵢ) / h) (xᵢ − xᵢ₋₁),

    where T is the time at the path's own end, and h the half-life. The last point stays where it is, so a lift still
    sees the present level. Time fades like any other channel.

    Args:
        half_life: Where h starts, in steps or in the units of `time_channel`: one number, or one for each channel. To
            fix it, call `requires_grad_(False)`.
        time_channel: The channel that holds time: 0 after `pack(..., times=...)` or `TimeGrid`. By default, steps are
            counted.

    Examples:
        >>> import torch
        >>> from gpsig.transforms import Fade
        >>> Fade(1)(torch.tensor([[0.0], [4.0], [8.0], [12.0]])).tolist()
        [[5.0], [6.0], [8.0], [12.0]]
    """

    def __init__(self, half_life: float | Sequence[float] | Tensor, *, time_channel: int | None = None) -> None:
        super().__init__()
        each = half_life if np.ndim(half_life) else [half_life]
        numbers = [check_number("half_life", number, above=0) for number in each]  # type: ignore[union-attr]
        self.log_half_life = nn.Parameter(torch.tensor([math.log(number) for number in numbers]))
        self.time_channel = None if time_channel is None else check_integer("time_channel", time_channel, least=0)

    @property
    def half_life(self) -> Tensor:
        """`(1,)` or `(channels,)`: the time after which a step counts half."""
        return self.log_half_life.exp()

    def forward(self, paths: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Shrink the steps.

        Args:
            paths: `(..., length, channels)`.
            lengths: `(...)`, each path's number of points, where steps are counted. By default, every repeat of a last
                point is padding. A model that has this as its `transform` passes them.

        Returns:
            The same shape.

        Raises:
            ValueError: If the paths lack the time channel, or have another number of channels than of half-lives.
        """
        self._check(paths.shape[-1])
        if self.time_channel is None:
            padded = PaddedPaths.from_repeats(paths) if lengths is None else PaddedPaths(paths, lengths)
            times = step_clock(padded)[..., None]
        else:
            times = paths[..., self.time_channel, None]
        time_left = (times[..., -1:, :] - times[..., 1:, :]).clamp_min(0)
        log_weights = -math.log(2) * time_left / self.half_life.to(paths.dtype)
        # A point moves on by what the later steps lose. Padding loses nothing, and so stays exactly as it is.
        lost = -log_weights.expm1() * paths.diff(dim=-2)
        return paths + _with_zeros_in_front(lost.flip(-2).cumsum(-2)).flip(-2)

    def extra_repr(self) -> str:
        """The settings that printing the module shows."""
        return f"time_channel={self.time_channel}"

    def _check(self, channels: int) -> None:
        if self.time_channel is not None and self.time_channel >= channels:
            raise ValueError(f"Fade needs time in channel {self.time_channel}, but the paths have {channels} channels.")
        if len(self.log_half_life) not in (1, channels):
            raise ValueError(
                f"Fade has {len(self.log_half_life)} half-lives, but the paths have {channels} channels, counting any "
                "time. Give one for all, or one for each."
            )


class StepClock(nn.Module):
    """Append the step number, so that the other channels keep their positions. It stops where padding starts.

    Examples:
        >>> import torch
        >>> from gpsig.transforms import StepClock
        >>> StepClock()(torch.tensor([[5.0], [7.0], [7.0]])).tolist()
        [[5.0, 0.0], [7.0, 1.0], [7.0, 1.0]]
    """

    def forward(self, paths: Tensor) -> Tensor:
        """Add the clock.

        Args:
            paths: `(..., length, channels)`. Every repeat of a last point counts as padding.

        Returns:
            `(..., length, channels + 1)`.
        """
        clock = step_clock(PaddedPaths.from_repeats(paths))
        return with_clock(paths, clock, first=False)


class ChannelScaler(nn.Module):
    """Standardise each channel as a whole. Scaling each column of a packed row would bend its path.

        x ↦ (x − centre) / scale.

    Args:
        centre: `(channels,)`, kept as a buffer.
        scale: `(channels,)`, likewise.

    Examples:
        >>> import torch
        >>> from gpsig.transforms import ChannelScaler
        >>> paths = torch.tensor([[[10.0], [30.0], [30.0]]])
        >>> ChannelScaler.of(paths)(paths).tolist()
        [[[-1.0], [1.0], [1.0]]]
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, centre: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)

    @classmethod
    def of(cls, paths: Tensor) -> ChannelScaler:
        """The scaler that gives the points of these paths mean 0 and standard deviation 1.

        Args:
            paths: `(n, length, channels)`. A point that is repeated, as in padding, counts once.

        Returns:
            The scaler. A constant channel is divided by its own size.
        """
        moved = paths.diff(dim=-2).any(-1)
        is_new = nn.functional.pad(moved, (1, 0), value=True)
        found = moments(paths[is_new])
        return cls(found.mean, found.scale)

    def forward(self, paths: Tensor) -> Tensor:
        """Standardise the paths.

        Args:
            paths: `(..., length, channels)`.

        Returns:
            The same shape.
        """
        return (paths - self.centre) / self.scale


class Features(nn.Sequential):
    """What a model's default kernel compares: any transform of the user's, any `StepClock`, and a `ChannelScaler`.

    Its paths may have their true ends marked, as `data.ends` describes, and the clock then runs on to those.

    Attributes:
        removes_marks: Whether the marks must come off, since a transform or a lift might see them.
        clock_stops_early: Whether the clock stops at a path's last change all the same, as in states from 0.1.0.
    """

    removes_marks = False
    clock_stops_early = False

    def forward(self, paths: Tensor) -> Tensor:  # type: ignore[override]
        if not (self.removes_marks or self.clock_stops_early):
            return super().forward(paths)
        given = without_marks(paths)
        points = given.points
        for part in self:
            if isinstance(part, StepClock) and not self.clock_stops_early:
                points = with_clock(points, step_clock(self._with_true_lengths(points, given)), first=False)
            elif isinstance(part, Fade):
                points = part(points, given.lengths)
            else:
                points = part(points)
        return points

    def _with_true_lengths(self, transformed: Tensor, given: PaddedPaths) -> PaddedPaths:
        if transformed.shape[-2] == given.points.shape[-2]:
            return given.with_points(transformed)
        # What the transform does to lengths shows on paths that never stand still.
        with torch.no_grad():
            moving = self[0](given.points + step_clock(given)[..., None] * (1 + given.points.abs()))
        lengths = [PaddedPaths.from_repeats(points).lengths for points in (transformed, moving)]
        return PaddedPaths(transformed, torch.maximum(*lengths))


def _with_zeros_in_front(paths: Tensor) -> Tensor:
    return nn.functional.pad(paths, (0, 0, 1, 0))
