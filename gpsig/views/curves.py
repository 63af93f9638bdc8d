"""Views of a path as a curve in time, which is straight between its points.

Each is a few numbers for each channel. It is differentiable Torch code, takes time in proportion to the length, and
does not change if the path is padded.
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpsig.data.padded import pad_paths

PROFILE_WINDOWS = 96
SLOPE_WINDOWS = 32
QUARTERS = 4
QUANTILE_BINS = 6
END_SPANS = 6
ROUGHNESS_SPANS = 4
LEAST_SPREAD = 0.01  # of a standardised channel; it keeps the logarithm of a constant finite and smooth


class Pace(NamedTuple):
    """The time scales of the training paths, as scalars."""

    step: Tensor  # the usual time between two points
    duration: Tensor  # that of a usual path

    def spans(self, count: int, *, share: float) -> Tensor:
        """Lengths of time in equal ratios, from one step to this share of the usual duration."""
        ratio = (share * self.duration / self.step).clamp_min(1)
        return self.step * ratio ** torch.linspace(0, 1, count, dtype=ratio.dtype, device=ratio.device)


class Curves:
    """Paths of `(..., length, channels)` values, at `(..., length)` times that never fall."""

    def __init__(self, values: Tensor, times: Tensor) -> None:
        length = max(2, values.shape[-2])
        self.values = pad_paths(values, length)
        self.times = pad_paths((times - times[..., :1])[..., None], length)[..., 0]
        self.duration = self.times[..., -1:]

    @cached_property
    def shares(self) -> Tensor:
        """`(..., length, 1)`: each point's share of the time. A path that takes no time is its last point."""
        waits = self.times.diff(dim=-1)
        halves = (pad(waits, (1, 0)) + pad(waits, (0, 1))) / 2
        halves = halves + pad(self.duration == 0, (halves.shape[-1] - 1, 0))
        return (halves / halves.sum(-1, keepdim=True))[..., None]

    @cached_property
    def profile(self) -> Tensor:
        """`(..., PROFILE_WINDOWS, channels)`: the means over equal parts of each path."""
        edges = self.duration * _fractions(PROFILE_WINDOWS, like=self.times)
        takes_time = self.duration[..., None] > 0
        width = self.duration[..., None].where(takes_time, 1) / PROFILE_WINDOWS
        return (self.integral(edges).diff(dim=-2) / width).where(takes_time, self.values[..., -1:, :])

    @cached_property
    def areas(self) -> Tensor:
        """`(..., length, channels)`: the integral up to each point."""
        return pad(torch.cumulative_trapezoid(self.values, self.times[..., None], dim=-2), (0, 0, 1, 0))

    def integral(self, until: Tensor) -> Tensor:
        """`(..., count, channels)`: from the start to `(..., count)` times. Beyond its ends a curve stands still."""
        inside = until.clamp_min(0).minimum(self.duration)
        before, fraction = _locate(self.times, inside)
        start, end, area = (
            part.take_along_dim(index[..., None], -2)
            for part, index in ((self.values, before), (self.values, before + 1), (self.areas, before))
        )
        value = start.lerp(end, fraction[..., None])
        elapsed = inside - self.times.take_along_dim(before, -1)
        return area + elapsed[..., None] * (start + value) / 2 + (until - inside)[..., None] * value


def profile(curves: Curves, pace: Pace) -> Tensor:
    return curves.profile


def slopes(curves: Curves, pace: Pace) -> Tensor:
    return _merged(curves.profile, SLOPE_WINDOWS).diff(dim=-2)


def quarters(curves: Curves, pace: Pace) -> Tensor:
    return _merged(curves.profile, QUARTERS)


def start(curves: Curves, pace: Pace) -> Tensor:
    """The first value, and the means over ever longer stretches after it."""
    spans = pace.spans(END_SPANS - 1, share=1 / 2)
    totals = curves.integral(spans.expand(*curves.times.shape[:-1], -1))
    return torch.cat([curves.values[..., :1, :], totals / spans[:, None]], -2)


def ending(curves: Curves, pace: Pace) -> Tensor:
    """The last value, and the means over ever longer stretches before it."""
    spans = pace.spans(END_SPANS - 1, share=1 / 2)
    totals = curves.areas[..., -1:, :] - curves.integral(curves.duration - spans)
    return torch.cat([last_point(curves, pace), totals / spans[:, None]], -2)


def last_point(curves: Curves, pace: Pace) -> Tensor:
    return curves.values[..., -1:, :]


def quantiles(curves: Curves, pace: Pace) -> Tensor:
    """The least value, the greatest, and the mean in each band between two quantiles."""
    values, order = curves.values.mT.sort(dim=-1)
    shares = curves.shares.mT.expand_as(values).take_along_dim(order, -1)
    share_below = pad(shares.cumsum(-1), (1, 0))
    total_below = pad((shares * values).cumsum(-1), (1, 0))
    before, fraction = _locate(share_below, _fractions(QUANTILE_BINS, like=values).expand(*values.shape[:-1], -1))
    totals = total_below.take_along_dim(before, -1).lerp(total_below.take_along_dim(before + 1, -1), fraction)
    return torch.cat([values[..., :1], totals.diff(dim=-1) * QUANTILE_BINS, values[..., -1:]], -1).mT


def roughness(curves: Curves, pace: Pace) -> Tensor:
    """As logarithms: the spread, and the usual change from one stretch to the next, for ever longer stretches."""
    level = (curves.shares * curves.values).sum(-2, keepdim=True)
    deviations = [curves.values - level]
    for span in pace.spans(ROUGHNESS_SPANS, share=1 / 4):
        before, after = curves.integral(torch.cat([curves.times - span, curves.times + span], -1)).chunk(2, -2)
        deviations.append((before + after - 2 * curves.areas) / span)
    sizes = [(curves.shares * (each.square() + LEAST_SPREAD**2).sqrt()).sum(-2) for each in deviations]
    return torch.stack(sizes, -2).log()


def duration(curves: Curves, pace: Pace) -> Tensor:
    """As a logarithm, for each channel alike."""
    return (curves.duration / pace.step).log1p()[..., None].expand_as(last_point(curves, pace))


class CurveView(NamedTuple):
    """A way to make `(..., numbers, channels)` from curves.

    Attributes:
        read: Makes them.
        numbers: How many there are for each channel.
    """

    read: Callable[[Curves, Pace], Tensor]
    numbers: int


CURVE_VIEWS = {
    "profile": CurveView(profile, PROFILE_WINDOWS),
    "slopes": CurveView(slopes, SLOPE_WINDOWS - 1),
    "quarters": CurveView(quarters, QUARTERS),
    "start": CurveView(start, END_SPANS),
    "ending": CurveView(ending, END_SPANS),
    "last point": CurveView(last_point, 1),
    "quantiles": CurveView(quantiles, QUANTILE_BINS + 2),
    "roughness": CurveView(roughness, 1 + ROUGHNESS_SPANS),
    "duration": CurveView(duration, 1),
}


def _fractions(parts: int, *, like: Tensor) -> Tensor:
    return torch.linspace(0, 1, parts + 1, dtype=like.dtype, device=like.device)


def _merged(windows: Tensor, count: int) -> Tensor:
    return windows.unflatten(-2, (count, -1)).mean(-2)


def _locate(knots: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """For each place, the last knot before it that has a successor, and how far it lies towards that."""
    found = torch.searchsorted(knots.detach().contiguous(), places.detach().contiguous(), right=True)
    before = (found - 1).clamp(0, knots.shape[-1] - 2)
    first = knots.take_along_dim(before, -1)
    width = knots.take_along_dim(before + 1, -1) - first
    return before, torch.where(width > 0, (places - first) / width.where(width > 0, 1), 1)
