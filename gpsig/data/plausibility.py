"""Warnings about training paths that are valid, but are probably not what was meant."""

import math
import warnings

from gpsig.data.paths import RaggedPaths
from gpsig.data.reading import PathData

LONGEST_WAIT = 4  # between two points, in upper quartiles of the paths' durations

# Paths look transposed if they have at most so many points, and both so many channels and so many for each point.
FEW_POINTS = 32
MANY_CHANNELS = 8
MANY_CHANNELS_FOR_EACH_POINT = 3


def longest_believable_wait(timed: RaggedPaths) -> float:
    """The longest wait between two points that is unlikely to be a wrong timestamp. Channel 0 is the time."""
    clock = timed.points[:, 0].detach()
    durations = clock[timed.ends] - clock[timed.starts]
    durations = durations[durations > 0]
    if len(durations) == 0:
        return math.inf
    return LONGEST_WAIT * float(durations.quantile(0.75, interpolation="lower"))


def warn_of_long_waits(reading: PathData, longest: float, consequence: str) -> None:
    """Name the first path that waits more than `longest` between two points."""
    clock = reading.paths.with_points(reading.paths.points[:, :1].detach())
    too_late = (clock.increments() > longest).nonzero()
    if len(too_late):
        path, point = clock.locate(int(too_late[0, 0]))
        warnings.warn(
            f"Path {reading.ids.name(path)} has a gap after point {point - 1} that is far longer than a usual training "
            f"path. Check its times. {consequence}",
            stacklevel=2,
        )


def warn_of_swapped_axes(reading: PathData, cure: str) -> None:
    """Warn if unlabelled paths have far more channels than points."""
    if reading.dated is not None or reading.column_names is not None:
        return
    length = reading.paths.longest
    channels = reading.paths.channels
    if length <= FEW_POINTS and channels >= max(MANY_CHANNELS, MANY_CHANNELS_FOR_EACH_POINT * length):
        warnings.warn(
            f"These paths have {length} points and {channels} channels, so the last two axes look swapped. {cure}",
            stacklevel=2,
        )


def warn_of_identical_paths(reading: PathData) -> None:
    """Warn if nothing but their starting times tells the paths apart."""
    if len(reading.paths) == 1 or not reading.paths.equally_long:
        return
    points = reading.paths.padded().points.detach()
    if reading.dated is not None:
        points = points.clone()
        points[..., 0] -= points[:, :1, 0].clone()
    if (points == points[0]).all():
        warnings.warn(
            "All the training paths are the same, as when every channel is constant, so nothing can be learned "
            "from them. Check which columns were passed.",
            stacklevel=2,
        )
