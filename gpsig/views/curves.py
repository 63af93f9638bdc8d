"""Views of a path as a curve in time, which is straight between its points.

Each is a few numbers for each channel. It is differentiable Torch code, takes time in proportion to the length, and
does not change if the path is padded.
"""

from collections.abc import Callable
from enum import IntEnum
from functools import cache, cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpsig.data.paths import pad_paths

LAST_POINT = "last point"
PROFILE_WINDOWS = 96
COARSE_WINDOWS = 32
TOTALS = 8
QUARTERS = 4
QUANTILE_BINS = 6
SPANS = 5
LEAST_SHARE = 1e-4  # of the time, under a root

# Of a standardised channel. They keep the logarithm of a constant finite and smooth.
LEAST_SPREAD = 0.01
LEAST_SIZE = 1e-5  # for the one view that tells the sizes of very small paths apart


def spans_between(step: Tensor, duration: Tensor) -> Tensor:
    """`(SPANS,)` lengths of time in equal ratios, from the usual step to half the usual duration."""
    ratio = (duration / step / 2).clamp_min(1)
    return step * ratio ** _fractions(SPANS - 1, like=ratio)


def with_ties_spread(times: Tensor, lengths: Tensor, step: Tensor) -> Tensor:
    """`(n, length)` times, with those that are tied spread towards the next, but over no more than the usual `step`.

    A coarse clock gives many samples one time, and the curve would pass through all but two of them in no time. Those
    two are a jump, as when a set point changes, so a pair stays as it is.
    """
    knots = times.detach().contiguous()
    last = times.shape[1] - 1
    first = torch.searchsorted(knots, knots)
    stop = torch.searchsorted(knots, knots, right=True)
    tied = (stop.minimum(lengths[:, None]) - first).clamp_min(2)
    place = torch.arange(last + 1, device=times.device).minimum(lengths[:, None] - 1) - first
    wait = (times.gather(1, stop.clamp_max(last)) - times).where(stop <= last, step).minimum(step)
    return times + wait * (place * (tied - 2)) / (tied * (tied - 1))


class Curves:
    """Paths of `(..., length, channels)` values, at `(..., length)` times that never fall.

    Moving means are taken over the `spans` from `spans_between`. A curve's values are summarised at its own points or,
    so that it does not matter how densely it was logged, at so many equally spaced `probes`. `gaps` is True for each
    value that was not measured.
    """

    def __init__(
        self,
        values: Tensor,
        times: Tensor,
        spans: Tensor | None = None,
        probes: int | None = None,
        gaps: Tensor | None = None,
    ) -> None:
        length = max(2, values.shape[-2])
        self.values = pad_paths(values, length)
        self.times = pad_paths((times - times[..., :1])[..., None], length)[..., 0]
        self.duration = self.times[..., -1:]
        self.spans = times.new_ones(1) if spans is None else spans
        self.gaps = None if gaps is None else pad_paths(gaps, length)
        self._probes = probes

    @cached_property
    def probed(self) -> "Curves":
        """The curves at the times at which their values are summarised."""
        if self._probes is None:
            return self
        times = self.duration * _fractions(self._probes - 1, like=self.times)
        return Curves(self._at(times)[2], times)

    @cached_property
    def shares(self) -> Tensor:
        """`(..., length, 1)`: each point's share of the time. A path that takes no time is its last point."""
        waits = self.times.diff(dim=-1)
        halves = (pad(waits, (1, 0)) + pad(waits, (0, 1))) / 2
        halves = halves + pad(self.duration == 0, (halves.shape[-1] - 1, 0))
        return (halves / halves.sum(-1, keepdim=True))[..., None]

    @cached_property
    def level(self) -> Tensor:
        """`(..., 1, channels)`: the mean over time."""
        return self.shares.mT @ self.values

    @cached_property
    def profile(self) -> Tensor:
        """`(..., PROFILE_WINDOWS, channels)`: the means over equal parts of each path."""
        return self.means(_fractions(PROFILE_WINDOWS, like=self.times))

    @cached_property
    def coarse_profile(self) -> Tensor:
        return _merged(self.profile, COARSE_WINDOWS)

    @cached_property
    def moving_means(self) -> tuple[Tensor, Tensor]:
        """Each `(..., probes, spans, channels)`: the mean over each span before each probe, and that after it."""
        times = self.probed.times
        reaches = torch.cat([-self.spans, self.spans])
        totals = self.integral((times[..., None] + reaches).flatten(-2)).unflatten(-2, (-1, len(reaches)))
        so_far = self._areas if self._probes is None else self.integral(times)
        before, after = ((totals - so_far[..., None, :]) / reaches[:, None]).chunk(2, -2)
        return before, after

    def means(self, edges: Tensor) -> Tensor:
        """`(..., count, channels)`: those between `(count + 1,)` edges, which are fractions of each path's duration."""
        takes_time = self.duration[..., None] > 0
        widths = self.duration[..., None].where(takes_time, 1) * edges.diff()[:, None]
        return (self.integral(self.duration * edges).diff(dim=-2) / widths).where(takes_time, self.values[..., -1:, :])

    def outline(self, count: int) -> Tensor:
        """`(..., count, channels)`: points at equal times, whose lines have the curve's mean around each of them.

        A curve that is straight between those times stays as it is, and a denser one is averaged down.
        """
        middles = (_fractions(count - 1, like=self.times) - 1 / (2 * (count - 1))).clamp_min(0)
        return _from_means(count, self.times.device).to(self.values) @ self.means(pad(middles, (0, 1), value=1))

    @cached_property
    def _areas(self) -> Tensor:
        """`(..., length, channels)`: the integral up to each point."""
        return pad(torch.cumulative_trapezoid(self.values, self.times[..., None], dim=-2), (0, 0, 1, 0))

    def integral(self, until: Tensor) -> Tensor:
        """`(..., count, channels)`: from the start to `(..., count)` times. Beyond its ends a curve stands still."""
        inside = until.clamp_min(0).minimum(self.duration)
        index, start, value = self._at(inside)
        half_elapsed = ((inside - self.times.gather(-1, index[..., 0])) / 2)[..., None]
        beyond = (until - inside)[..., None]
        return self._areas.gather(-2, index).addcmul(half_elapsed, start).addcmul(half_elapsed + beyond, value)

    def _at(self, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each `(..., count, channels)`: the step of the point before each time, its value, and the curve's value."""
        before, fraction = _locate(self.times, times)
        index = before[..., None].expand(*before.shape, self.values.shape[-1])
        start = self.values.gather(-2, index)
        return index, start, start.lerp(self.values[..., 1:, :].gather(-2, index), fraction[..., None])


def shape(curves: Curves) -> Tensor:
    """The profile without its own level and spread."""
    centred = curves.coarse_profile - curves.level
    return centred * (centred.square().mean(-2, keepdim=True) + LEAST_SPREAD**2).rsqrt()


def totals(curves: Curves) -> Tensor:
    """The integral up to a few equally spaced times."""
    width = curves.duration / (TOTALS * curves.spans[-1])
    return _merged(curves.coarse_profile, TOTALS).cumsum(-2) * width[..., None]


def start(curves: Curves) -> Tensor:
    """The first value, and the means over ever longer stretches after it."""
    return torch.cat([curves.values[..., :1, :], curves.moving_means[1][..., 0, :, :]], -2)


def ending(curves: Curves) -> Tensor:
    """The last value, and the means over ever longer stretches before it."""
    return torch.cat([last_point(curves), curves.moving_means[0][..., -1, :, :]], -2)


def last_point(curves: Curves) -> Tensor:
    return curves.values[..., -1:, :]


def quantiles(curves: Curves) -> Tensor:
    """The least value, the greatest, and the mean in each band between two quantiles."""
    values, order = curves.probed.values.mT.sort(dim=-1)
    shares = curves.probed.shares.mT.expand_as(values).gather(-1, order)
    share_below = pad(shares.cumsum(-1), (1, 0))
    total_below = pad((shares * values).cumsum(-1), (1, 0))
    before, fraction = _locate(share_below, _fractions(QUANTILE_BINS, like=values).expand(*values.shape[:-1], -1))
    totals = total_below.gather(-1, before).lerp(total_below.gather(-1, before + 1), fraction)
    least, greatest = (extreme(-2, keepdim=True) for extreme in (curves.values.amin, curves.values.amax))
    return torch.cat([least, totals.diff(dim=-1).mT * QUANTILE_BINS, greatest], -2)


def peaks(curves: Curves) -> Tensor:
    """The greatest and the least mean over a stretch, for ever longer stretches."""
    before, _ = curves.moving_means
    return torch.cat([before.amax(-3), before.amin(-3)], -2)


def roughness(curves: Curves) -> Tensor:
    """As logarithms: the spread, and the usual change from one stretch to the next, for ever longer stretches."""
    before, after = curves.moving_means
    deviations = torch.cat([(curves.probed.values - curves.level)[..., None, :], after - before], -2)
    sizes = (deviations.square() + LEAST_SPREAD**2).sqrt()
    return (curves.probed.shares.mT @ sizes.flatten(-2)).view(*sizes.shape[:-3], *sizes.shape[-2:]).log()


def size(curves: Curves) -> Tensor:
    """As logarithms: the level, the spread, the range and the duration."""
    variance = curves.probed.shares.mT @ (curves.probed.values - curves.level).square()
    extent = curves.values.amax(-2, keepdim=True) - curves.values.amin(-2, keepdim=True)
    sizes = (torch.cat([variance, extent.square()], -2) + LEAST_SIZE**2).log() / 2
    return torch.cat([curves.level.asinh(), sizes, duration(curves)], -2)


def duration(curves: Curves) -> Tensor:
    """As a logarithm, for each channel alike."""
    return (curves.duration / curves.spans[0]).log1p()[..., None].expand_as(last_point(curves))


def sampling(curves: Curves) -> Tensor:
    """When a channel was measured: if ever, how early and how late, and in what share of the time and of each quarter.

    Each is 0 for a path with no gaps, however densely it was logged.
    """
    if curves.gaps is None:
        return last_point(curves).new_zeros(*curves.values.shape[:-2], 4 + QUARTERS, curves.values.shape[-1])
    known = Curves((~curves.gaps).to(curves.values), curves.times)
    progress = (curves.times / curves.duration.where(curves.duration > 0, 1))[..., None]
    reaches = [(each * known.values).amax(-2, keepdim=True) for each in (1, 1 - progress, progress)]
    reaches[2] = reaches[2].where(curves.duration[..., None] > 0, reaches[0])
    shares = torch.cat([known.level, known.means(_fractions(QUARTERS, like=progress))], -2)
    return torch.cat([*reaches, torch.lerp(shares, shares.new_ones(()), LEAST_SHARE).sqrt()], -2) - 1


class Place(IntEnum):
    """Which of a channel's values a view rests on."""

    ALL = 0
    FIRST = 1
    LAST = 2
    NONE = 3


class CurveView(NamedTuple):
    """A way to make `(..., numbers, channels)` from curves."""

    read: Callable[[Curves], Tensor]
    numbers: int  # for each channel
    place: Place = Place.ALL  # they are as unknown as the values there


CURVE_VIEWS = {
    "profile": CurveView(lambda curves: curves.profile, PROFILE_WINDOWS),
    "slopes": CurveView(lambda curves: curves.coarse_profile.diff(dim=-2), COARSE_WINDOWS - 1),
    "bends": CurveView(lambda curves: curves.coarse_profile.diff(n=2, dim=-2), COARSE_WINDOWS - 2),
    "shape": CurveView(shape, COARSE_WINDOWS),
    "totals": CurveView(totals, TOTALS),
    "quarters": CurveView(lambda curves: _merged(curves.coarse_profile, QUARTERS), QUARTERS),
    "start": CurveView(start, 1 + SPANS, Place.FIRST),
    "ending": CurveView(ending, 1 + SPANS, Place.LAST),
    LAST_POINT: CurveView(last_point, 1, Place.LAST),
    "quantiles": CurveView(quantiles, QUANTILE_BINS + 2),
    "peaks": CurveView(peaks, 2 * SPANS),
    "roughness": CurveView(roughness, 1 + SPANS),
    "size": CurveView(size, 4),
    "duration": CurveView(duration, 1, Place.NONE),
    "sampling": CurveView(sampling, 4 + QUARTERS, Place.NONE),
}


def _fractions(parts: int, *, like: Tensor) -> Tensor:
    return torch.linspace(0, 1, parts + 1, dtype=like.dtype, device=like.device)


@cache
@torch.inference_mode(False)
def _from_means(count: int, device: torch.device) -> Tensor:
    """The matrix from the means around so many equally spaced points to the points."""
    beside = torch.ones(count - 1, dtype=torch.float64, device="cpu")
    weights = beside.diag(1) + beside.diag(-1)
    weights += 3 * weights.sum(1).diag()
    return (weights / weights.sum(1, keepdim=True)).inverse().to(device)


def _merged(windows: Tensor, count: int) -> Tensor:
    return windows.unflatten(-2, (count, -1)).mean(-2)


def _locate(knots: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
    """For each place, the last knot before it that has a successor, and how far it lies towards that."""
    found = torch.searchsorted(knots.detach().contiguous(), places.detach().contiguous(), right=True)
    before = (found - 1).clamp(0, knots.shape[-1] - 2)
    first = knots.gather(-1, before)
    width = knots[..., 1:].gather(-1, before) - first
    has_width = width > 0
    return before, torch.where(has_width, (places - first) / width.where(has_width, 1), 1)
