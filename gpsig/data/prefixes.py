"""Paths as they were seen while they were still running."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpsig.data.paths import RaggedPaths
from gpsig.data.reading import PathData, completed
from gpsig.data.schema import TIME_FORMS
from gpsig.data.times import as_seconds, holds_times
from gpsig.runtime.options import check_integer

ROUNDING = 1e-4  # of the usual interval: a point that is only this much later is on time
NEARLY_ALL = 0.85  # of the training paths


@dataclass(frozen=True)
class Horizon:
    """The time up to which paths are seen."""

    time: float  # the latest time, or step number, of a point that is kept
    least_end: float = -torch.inf  # the time that a path must reach, to be like the training paths

    @classmethod
    def learn(cls, time: object, training: PathData, allow_unknown: bool) -> tuple[Horizon, PathData]:
        """The horizon for a user's `time`, and the training paths up to it."""
        intervals = _intervals(training)
        usual_interval = float(intervals.median()) if len(intervals) else 0.0
        latest = _read_time(time, training.dated) + ROUNDING * usual_interval
        seen = cls(latest).cut(training, allow_unknown)
        intervals = _intervals(seen)
        leeway = float(intervals.max()) / 2 if len(intervals) else ROUNDING * usual_interval
        ends = _clock(seen)[seen.paths.ends]
        has_arrived = ends >= ends.max() - leeway
        # A few aborted runs do not teach what a short path means.
        known_ends = ends[has_arrived] if has_arrived.double().mean() >= NEARLY_ALL else ends
        return cls(latest, float(known_ends.min()) - leeway), seen

    def cut(self, reading: PathData, allow_unknown: bool) -> PathData:
        """The paths up to the horizon. Gaps are filled again, so that no later value shows through."""
        paths = reading.paths
        is_seen = _clock(reading) <= self.time
        lengths = paths.sums(is_seen).cpu()
        if not lengths.all():
            late = reading.ids.name(int(lengths.argmin()))
            raise ValueError(f"Path {late} starts after the time that until was given. Give a later time.")
        points = paths.points if reading.gaps is None else paths.points.masked_fill(reading.gaps, torch.nan)
        try:
            seen = completed(replace(reading, paths=RaggedPaths(points[is_seen], lengths)), allow_unknown=allow_unknown)
        except ValueError as error:
            raise ValueError(f"Only the points up to the time that until was given count here. {error}") from None
        own = seen.without_marked_padding()
        ends = _clock(own)[own.paths.ends]
        if ends.min() < self.least_end:
            end = f"{float(ends.min()):g}"
            where = {None: f"step {end}, counting from 0", False: f"time {end}", True: f"{end} seconds"}[seen.dated]
            raise ValueError(
                f"Path {seen.ids.name(int(ends.argmin()))} has reached only {where}, and this model has learned "
                "from paths that went further. Call the full model's until with that time."
            )
        return seen


def gap_positions(reading: PathData) -> Tensor | None:
    """`(count, 3)`, on the CPU: the path, the step and the channel of each value that was filled in, if any was."""
    if reading.gaps is None:
        return None
    point, channel = reading.gaps.nonzero(as_tuple=True)
    return torch.stack([reading.paths.owners()[point], reading.paths.steps()[point], channel], dim=1).cpu()


def with_gaps(reading: PathData, positions: Tensor | None) -> PathData:
    """Undo `gap_positions`, for paths that may since have lost a last stretch in which they stood still."""
    if positions is None:
        return reading
    paths = reading.paths
    path, step, channel = positions[positions[:, 1] < paths.lengths[positions[:, 0]]].T
    gaps = torch.zeros_like(paths.points, dtype=torch.bool)
    gaps[paths.starts[path] + step, channel] = True
    return replace(reading, gaps=gaps)


def _clock(reading: PathData) -> Tensor:
    """`(all points,)`: the times, or else the step numbers."""
    return reading.paths.steps().double() if reading.dated is None else reading.paths.points.detach()[:, 0].double()


def _intervals(reading: PathData) -> Tensor:
    increments = reading.paths.with_points(_clock(reading)[:, None]).increments()
    return increments[increments > 0]


def _read_time(time: object, dated: bool | None) -> float:
    import pandas as pd

    if dated is None:
        return check_integer("Without times=, the time is a step number, which", time, least=0)
    if holds_times(pd.Index([time])) and not isinstance(pd.Index([time]), pd.TimedeltaIndex):
        raise ValueError(f"Give the time since a path's start as a duration, such as pd.Timedelta('2h'), not {time!r}.")
    seconds, is_duration = as_seconds([time], "The time")
    if is_duration != dated:
        expected = "a duration, such as pd.Timedelta('2h')" if dated else "a plain number"
        raise ValueError(f"The paths' times are {TIME_FORMS[dated]}, so the time must be {expected}, not {time!r}.")
    if seconds.shape != (1,) or seconds.isnan():
        raise ValueError(f"Expected one time, got {time!r}.")
    return float(seconds)
