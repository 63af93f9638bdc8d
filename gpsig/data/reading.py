"""The one way from paths as users hold them to finite points: collect, time, trim, check and fill.

Rows of missing values at a path's end are padding, unless a table gives each its own time. Any others are gaps.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from gpsig.data.collecting import Collected, Layout, collect
from gpsig.data.ends import has_plain_padding, lengths_before_marked_padding
from gpsig.data.gaps import GAP, filled
from gpsig.data.ids import Ids
from gpsig.data.paths import RaggedPaths, with_clock
from gpsig.data.targets import Targets, read_groups, read_labels, read_targets, read_weights
from gpsig.data.times import Times, read_times
from gpsig.data.typing import LabelsLike, Numbers, PathsLike, TimesLike


@dataclass(frozen=True)
class PathData:
    """Paths that have been read. The methods read what else comes with them, in their order."""

    paths: RaggedPaths  # finite, in float64, and without any static channels; any time is channel 0
    ids: Ids
    column_names: list[Hashable] | None = None  # the tables' columns, less a time that was taken by name
    step_names: list[Hashable] | None = None  # a wide table's columns
    dated: bool | None = None  # whether the times were dates or durations, and not plain numbers; None without times
    gaps: Tensor | None = None  # (all points, channels), True for each value that was filled in; None if none was
    covariates: Tensor | None = None  # (n, k) in float64, with categories as their codes, and GAP for missing ones
    scikit_learn: bool = False  # as in `Schema`

    def __len__(self) -> int:
        return len(self.paths)

    def with_open_gaps(self) -> "PathData":
        """With `GAP` in place of each value that was filled in."""
        if self.gaps is None:
            return self
        return replace(self, paths=self.paths.with_points(self.paths.points.masked_fill(self.gaps, GAP)))

    def without_marked_padding(self) -> "PathData":
        """The paths as they were before `pack` padded any of them to a given length."""
        if has_plain_padding(self.paths):
            return self
        lengths = lengths_before_marked_padding(self.paths)
        gaps = None if self.gaps is None else self.paths.with_points(self.gaps).prefixes(lengths).points
        return replace(self, paths=self.paths.prefixes(lengths), gaps=gaps)

    def targets(self, targets: Numbers, names: list[Hashable] | None = None, *, allow_missing: bool = True) -> Targets:
        """The arguments are as in `read_targets`."""
        found = read_targets(
            targets, len(self), self.ids, names=names, allow_missing=allow_missing, scikit_learn=self.scikit_learn
        )
        return found._replace(values=found.values.detach().cpu()) if self.scikit_learn else found

    def labels(self, labels: LabelsLike) -> np.ndarray:
        return read_labels(labels, len(self), self.ids, scikit_learn=self.scikit_learn)

    def weights(self, weights: Numbers | None) -> np.ndarray:
        """By default all are 1."""
        if weights is None:
            return np.ones(len(self))
        return read_weights(weights, len(self), self.ids, scikit_learn=self.scikit_learn)

    def groups(self, groups: LabelsLike | None) -> Tensor | None:
        """`(n,)` integers from 0, if there are groups."""
        return None if groups is None else read_groups(groups, len(self), self.ids, scikit_learn=self.scikit_learn)


def read_paths(
    paths: PathsLike,
    times: TimesLike | None = None,
    *,
    time_position: int | None = None,
    channels_first: bool = False,
    column_names: Sequence[Hashable] | None = None,
    step_names: Sequence[Hashable] | None = None,
    static_positions: Sequence[int] = (),
    allow_unknown: bool = False,
) -> PathData:
    """Read anything that `gpsig.pack` takes, in memory that is in proportion to its points.

    Args:
        time_position: In place of `times`, the channel that holds them.
        column_names: Those of earlier paths, whose order tables are to follow. Likewise `step_names`, for a wide table.
        static_positions: Channels that hold a constant, which may run on through a path's padding.
        allow_unknown: Whether a path may have no value at all in some channels.
    """
    time_name = times if isinstance(times, str) else None
    timed = times is not None or time_position is not None
    found = collect(paths, Layout(time_name, timed, channels_first, column_names, step_names))
    column_names = found.channel_names
    if static_positions:
        found = found._replace(paths=_with_blank_padding(found.paths, static_positions, time_position))
    if time_position is not None:
        found = _take_time_channel(found, time_position)
    elif times is not None and time_name is None:
        found = found._replace(times=read_times(times, found.paths, found.ids, found.step_names))
    points = found.paths.points
    if found.times is not None:
        points = with_clock(points, found.times.values, first=True)
    dated = None if found.times is None else found.times.dated
    reading = PathData(found.paths.with_points(points), found.ids, found.channel_names, found.step_names, dated)
    reading = completed(reading, allow_unknown=allow_unknown, rows_have_times=found.rows_have_times)
    return replace(reading, column_names=column_names)


def completed(reading: PathData, *, allow_unknown: bool, rows_have_times: bool = False) -> PathData:
    """Paths in which NaN stands for what is missing, without their padding and with their gaps filled."""
    paths = reading.paths
    is_timed = reading.dated is not None
    values = paths.with_points(paths.points[:, int(is_timed) :])
    is_complete = bool(values.points.isfinite().all())
    if not is_complete:
        _check_values(values, reading.ids, reading.column_names, allow_unknown)
        counted = paths if rows_have_times else values
        paths = paths.prefixes(_lengths_to_last(paths, ~counted.points.isnan().all(1)))
    if is_timed:
        _check_clock(paths, reading.ids)
    if is_complete:
        return replace(reading, paths=paths, gaps=None)
    gaps = paths.points.isnan()
    return replace(reading, paths=filled(paths, timed=is_timed, gaps=gaps), gaps=gaps)


def _with_blank_padding(paths: RaggedPaths, static: Sequence[int], time_position: int | None) -> RaggedPaths:
    """The paths with NaN in their static channels, after the last value of any other channel but the time."""

    def is_among(positions: Sequence[int | None]) -> Tensor:
        """Positions may count from the end. Those out of range are refused later."""
        count = paths.channels
        return torch.tensor([channel in positions or channel - count in positions for channel in range(count)])

    is_static = is_among(static)
    measured = paths.points[:, ~is_among([*static, time_position])]
    lengths = _lengths_to_last(paths, ~measured.isnan().all(1))
    own_length = lengths.to(paths.points.device)[paths.owners()]
    # A path with no such value stays as it is, so that the error names the channel that it lacks.
    is_padding = (paths.steps() >= own_length) & (own_length > 0)
    return paths.with_points(paths.points.masked_fill(is_padding[:, None] & is_static.to(is_padding), torch.nan))


def _take_time_channel(found: Collected, position: int) -> Collected:
    count = found.paths.channels
    if count < 2 or not -count <= position < count:
        raise ValueError(f"time_channel={position} must be one of at least two channels, but there are {count}.")
    others = [channel for channel in range(count) if channel != position % count]
    names = None if found.channel_names is None else [found.channel_names[channel] for channel in others]
    paths = found.paths.with_points(found.paths.points[:, others])
    return found._replace(paths=paths, channel_names=names, times=Times(found.paths.points[:, position], dated=False))


def _check_clock(paths: RaggedPaths, ids: Ids) -> None:
    clock = paths.with_points(paths.points[:, :1].detach())
    _refuse_first(~clock.points.isfinite(), paths, ids, "has a missing or infinite time at point {}. Drop that point.")
    falls_next = clock.increments().roll(-1, 0) < 0
    _refuse_first(falls_next, paths, ids, "has unsorted times: they decrease after point {}. Sort the path by time.")


def _refuse_first(faults: Tensor, paths: RaggedPaths, ids: Ids, complaint: str) -> None:
    """Raise about the first true entry of `faults`, a mask over all points. `complaint` takes the point's position."""
    if faults.any():
        path, point = paths.locate(int(faults.nonzero()[0, 0]))
        raise ValueError(f"Path {ids.name(path)} {complaint.format(point)}")


def _check_values(paths: RaggedPaths, ids: Ids, channel_names: Sequence[Hashable] | None, allow_unknown: bool) -> None:
    """Refuse paths that cannot be filled."""
    infinite = paths.points.isinf()
    _refuse_first(infinite, paths, ids, "is infinite at point {}. Replace the value, with NaN if it is missing.")
    counts = paths.sums(~paths.points.isnan())
    for path in (counts == 0).all(1).nonzero()[:1, 0].tolist():
        raise ValueError(f"Path {ids.name(path)} is empty: all its values are missing. Drop it.")
    if not (allow_unknown or counts.all()):
        path, channel = (counts == 0).nonzero()[0].tolist()
        name = repr(channel_names[channel]) if channel_names else channel
        raise ValueError(
            f"Path {ids.name(path)} has no value in channel {name}. Fill that channel, or drop the path. The models "
            "and the estimators take such a path as it is, with their default kernel and no transform."
        )


def _lengths_to_last(paths: RaggedPaths, is_present: Tensor) -> Tensor:
    """`(n,)`: each path's length up to the last true entry of a mask over all points, or 0 if it has none."""
    lengths_so_far = (paths.steps() + 1) * is_present
    return lengths_so_far.new_zeros(len(paths)).scatter_reduce_(0, paths.owners(), lengths_so_far, "amax").cpu()
