"""The public transforms, and how each of them reads its paths."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from gpsig.data.clean import read_clean
from gpsig.data.ends import with_plain_padding
from gpsig.data.paths import PaddedPaths, step_clock, with_clock
from gpsig.data.scaling import moments_of_channels
from gpsig.data.typing import PathsLike
from gpsig.runtime.options import check_integer, check_number
from gpsig.runtime.postponing import passes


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
        return _with_zeros_in_front(_read_points(paths))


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
        points = _read_points(paths)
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
        points = _read_points(paths)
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
        points = _read_points(paths)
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
        points = _read_points(paths)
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
        return torch.cat([points, _with_zeros_in_front(integrals)], dim=-1)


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
        points = _read_points(paths)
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
        return points + _with_zeros_in_front(lost.flip(-2).cumsum(-2)).flip(-2)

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


class Standardize(nn.Module):
    """Give each channel mean 0 and standard deviation 1, for a network that would saturate on the data's own units.

        x ↦ (x − centre) / scale.

    It learns both when a model or `default_kernel` is made with it in `transform`, from the training paths as they
    reach it. It learns only once, so that a second model cannot change the first: make a new one for other data.

    Attributes:
        centre: `(channels,)`, a buffer. It is empty until it has been learned.
        scale: Likewise.

    Examples:
        >>> import gpsig, torch
        >>> from gpsig.transforms import Standardize
        >>> network = torch.nn.Sequential(Standardize(), torch.nn.Linear(1, 4), torch.nn.Tanh())
        >>> kernel = gpsig.default_kernel([[1010, 1030], [1030, 1010]], transform=network)
        >>> network[0].centre.tolist(), network[0].scale.tolist()
        ([1020.0], [10.0])
    """

    centre: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.empty(0))
        self.register_buffer("scale", torch.empty(0))
        self.register_load_state_dict_pre_hook(_make_room)

    def forward(self, paths: PathsLike) -> Tensor:
        """Standardise `(..., length, channels)` paths. It must have learned, from as many channels."""
        points = _read_points(paths)
        if len(self.centre) == 0:
            raise _NotLearnedError(self, points)
        if points.shape[-1] != len(self.centre):
            raise ValueError(
                f"This Standardize has learned from paths of {len(self.centre)} channels, but these have "
                f"{points.shape[-1]}. Make a new one for other data."
            )
        return (points - self.centre.to(points)) / self.scale.to(points)


def adds_time(transform: object) -> bool:
    """Whether a transform holds a `TimeGrid` whose time reaches its output. `Cumulative` keeps its own to itself."""
    parts = list(transform.modules()) if isinstance(transform, nn.Module) else []
    hidden = [part.grid for part in parts if isinstance(part, Cumulative)]
    return any(isinstance(part, TimeGrid) and part not in hidden for part in parts)


@torch.no_grad()
def learn_units(transform: Callable[[Tensor], Tensor], chunks: Sequence[Tensor]) -> None:
    """Teach each new `Standardize` in a transform from what reaches it of these `(n, length, channels)` paths."""
    parts = transform.modules() if isinstance(transform, nn.Module) else ()
    # Each pass gets as far as the first that has not learned, wherever a module of the user's calls it.
    for _ in [part for part in parts if isinstance(part, Standardize) and len(part.centre) == 0]:
        stops = []
        for chunk in chunks:
            try:
                transform(chunk)
            except _NotLearnedError as stop:
                stops.append((stop.module, stop.points))
        if stops:
            module = stops[0][0]
            reached = [points.reshape(-1, *points.shape[-2:]) for own, points in stops if own is module]
            found = moments_of_channels(reached)
            module.centre, module.scale = found.mean, found.scale


class _NotLearnedError(ValueError):
    def __init__(self, module: Standardize, points: Tensor) -> None:
        super().__init__(
            "This Standardize has not learned its centre and scale yet. Pass the transform that holds it to a model, "
            "or to gpsig.default_kernel(training_paths, transform=...), before you use it anywhere else."
        )
        self.module = module
        self.points = points

    def __reduce__(self) -> tuple[type[ValueError], tuple[object, ...]]:
        """A worker process hands on just the message."""
        return ValueError, self.args


def _make_room(module: Standardize, state: dict[str, Tensor], prefix: str, *others: object) -> None:
    """The hook before `load_state_dict`, by which one that has not learned takes a stored centre and scale."""
    stored = state.get(prefix + "centre")
    if stored is not None and len(module.centre) == 0:
        module.centre, module.scale = (torch.empty_like(stored, device=module.centre.device) for _ in range(2))


def _read_points(paths: PathsLike) -> Tensor:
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


def _with_zeros_in_front(points: Tensor) -> Tensor:
    """`(..., length + 1, channels)`."""
    return nn.functional.pad(points, (0, 0, 1, 0))


def _logarithms(half_life: float | Sequence[float] | Tensor) -> list[float]:
    given: Any = half_life.tolist() if isinstance(half_life, Tensor) else half_life
    each = given if np.ndim(given) else [given]
    if len(each) == 0:
        raise ValueError("half_life is empty. Give one number, or one for each channel.")
    return [math.log(check_number("half_life", number, above=0)) for number in each]
