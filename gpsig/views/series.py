"""Operations on series, which are paths whose points are evenly spaced in time."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpsig.data.clocks import step_clock
from gpsig.data.padded import PaddedPaths
from gpsig.data.ragged import Chunks, RaggedPaths
from gpsig.data.resampling import interpolate
from gpsig.data.scaling import WILD_FRACTION

PATHS_IN_CHUNK = 512
NUMBERS_IN_CHUNK = 2**21
LEAST_SPREAD = 1e-8  # of a channel's standard deviation, or of the series' own level; less is taken for rounding

WILD_REACH = 4  # a series is wild if it reaches so many times further than all but `WILD_FRACTION` of the others


def in_chunks(series: RaggedPaths) -> Chunks:
    """The series in padded parts, each small enough for all its features to be held at once."""
    return series.chunks(most_paths=PATHS_IN_CHUNK, most_numbers=NUMBERS_IN_CHUNK)


def slopes(series: PaddedPaths) -> PaddedPaths:
    """The change from the point before, which for the first point is the change to the second."""
    changes = pad(series.points.diff(dim=1), (0, 0, 0, 1))
    before = torch.broadcast_to(step_clock(series) - 1, series.points.shape[:2])
    return series.with_points(interpolate(changes, before))


def level_and_spread(series: PaddedPaths) -> tuple[Tensor, Tensor]:
    """Each series' own mean and standard deviation, both `(n, 1, channels)`. The second is never 0."""
    lengths = series.lengths[:, None, None]
    weights = (series.steps()[:, None] < lengths).double() / lengths
    level = (series.points * weights).sum(1, keepdim=True)
    variance = ((series.points - level).square() * weights).sum(1, keepdim=True)
    return level, (variance + LEAST_SPREAD**2 * (1 + level.square())).sqrt()


def shapes_of(series: PaddedPaths) -> PaddedPaths:
    """Each channel of each series without its own level and spread, so that small series show as clearly as large."""
    level, spread = level_and_spread(series)
    return series.with_points((series.points - level) / spread)


def are_usual(series: RaggedPaths) -> Tensor:
    """`(n,)`: false for the few series that are so much larger than the rest that they must not set a scale."""
    reach = torch.segment_reduce(series.points.abs().amax(1), "max", lengths=series.lengths)
    ignored = max(1, int(WILD_FRACTION * len(series)))
    if len(series) <= 2 * ignored:
        return torch.ones(len(series), dtype=torch.bool)
    return reach <= WILD_REACH * reach.kthvalue(len(series) - ignored).values.clamp(min=1)
