"""Standardising: the centre and the scale of columns of numbers in any unit."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.data.gaps import is_gap
from gpsig.data.paths import RaggedPaths

ROUNDING = 1e-14  # a column whose spread is under this fraction of its size is constant

# A value is wild if it lies this many widths beyond the range that all but a fraction of the paths keep to.
WILD_DISTANCE = 3
WILD_FRACTION = 0.05
FEWEST_PATHS_TO_JUDGE = 5


class Moments(NamedTuple):
    """What `moments` returns, with an entry for each column."""

    mean: Tensor
    spread: Tensor  # the standard deviation, or exactly 0 for a column that is constant up to rounding

    @property
    def scale(self) -> Tensor:
        """A divisor that is never 0: the spread or, for a constant column, its own size, or else 1."""
        size = self.mean.abs().where(self.mean != 0, 1.0)
        return self.spread.where(self.spread > 0, size)

    def standardise(self, values: Tensor) -> Tensor:
        """`(..., columns)` values less the mean, over the scale."""
        return (values - self.mean) / self.scale


def moments(values: Tensor) -> Moments:
    """The moments of `(n, ...)` values along their first axis, even where their squares would overflow."""
    values = values.detach()
    size = values.abs().amax(0)
    # Dividing by a power of two changes no digit.
    unit = torch.ldexp(torch.ones_like(size), torch.frexp(size).exponent - 1)
    spread, mean = torch.std_mean(values / unit, dim=0, correction=0)
    spread = spread * unit
    return Moments(mean * unit, spread.where(spread > ROUNDING * size, 0.0))


def moments_of_known(columns: Tensor) -> Moments:
    """The moments of `(n, columns)` values, of which NaN are missing."""
    if not columns.isnan().any():
        return moments(columns)
    means, spreads = zip(*(moments(column[~column.isnan()]) for column in columns.T), strict=True)
    return Moments(torch.stack(means), torch.stack(spreads))


def without_wild_reach(values: Tensor, least_reach: float = WILD_DISTANCE) -> Tensor:
    """`(n, ...)` values, with any that lies far beyond the range of nearly all the others brought back towards that.

    A value may lie `least_reach` beyond it even if the range has no width.
    """
    if len(values) < FEWEST_PATHS_TO_JUDGE:
        return values
    low, high = _usual_range(values, values)
    reach = WILD_DISTANCE * (high - low) + least_reach
    return values.clamp(low - reach, high + reach)


def evenly_spaced(count: int, most: int) -> Tensor:
    """The positions, on the CPU, of at most `most` of `count` paths, from all over."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64, device="cpu").round().long()


def moments_without_wild_values(points: Tensor, owners: Tensor | None = None) -> Moments:
    """The moments of `(all points, channels)`, without gaps, or values far beyond the range of nearly all the paths.

    That range is set by paths and not by points, so a spike that most paths have is within it. `owners` numbers each
    point's path, and skips no number. By default each point is a path.
    """
    points = points.detach()
    if owners is None:
        owners = torch.arange(len(points), device=points.device)
    gaps = is_gap(points)
    if gaps.any():
        each = [_of_measured(column, owners, ~own) for column, own in zip(points.T, gaps.T, strict=True)]
        return Moments(*map(torch.cat, zip(*each, strict=True)))
    found = moments(points)
    count = int(owners.max()) + 1
    if count < FEWEST_PATHS_TO_JUDGE:
        return found
    index = owners[:, None].expand_as(points)
    for_each_path = points.new_empty(count, points.shape[1])
    lowest = for_each_path.scatter_reduce(0, index, points, "amin", include_self=False)
    highest = for_each_path.scatter_reduce(0, index, points, "amax", include_self=False)
    low, high = _usual_range(lowest, highest)
    # A range with no width says nothing about what is far.
    reach = torch.where(high - low > ROUNDING * high.abs(), WILD_DISTANCE * (high - low), torch.inf)
    is_wild = (points < low - reach) | (points > high + reach)
    for channel in is_wild.any(0).nonzero().flatten().tolist():
        found.mean[channel], found.spread[channel] = moments(points[~is_wild[:, channel], channel])
    return found


def moments_of_channels(chunks: Iterable[Tensor]) -> Moments:
    """Likewise for sets of `(n, length, channels)` paths. A point that is repeated, as in padding, counts once."""
    paths = RaggedPaths.concatenate([RaggedPaths.from_block(chunk) for chunk in chunks])
    is_new = paths.increments().any(-1)
    is_new[paths.starts] = True
    return moments_without_wild_values(paths.points[is_new], paths.owners()[is_new])


def _usual_range(lowest: Tensor, highest: Tensor) -> tuple[Tensor, Tensor]:
    """The range that all but a few paths keep to, from each one's own `(n, ...)` extremes."""
    counted = 1 + max(1, int(WILD_FRACTION * len(lowest)))
    return lowest.topk(counted, 0, largest=False).values[-1], highest.topk(counted, 0).values[-1]


def _of_measured(column: Tensor, owners: Tensor, is_measured: Tensor) -> Moments:
    if not is_measured.any():
        return moments(column.new_zeros(1, 1))
    return moments_without_wild_values(column[is_measured, None], owners[is_measured].unique(return_inverse=True)[1])
