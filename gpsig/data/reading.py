"""The one way from paths as users hold them to finite points: collect, time, trim, check and fill."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.data.clocks import with_clock
from gpsig.data.collecting import Collected, Layout, collect
from gpsig.data.gaps import fill_gaps, lengths_to_last, observed_lengths, refuse_first, truncated
from gpsig.data.ids import Ids
from gpsig.data.ragged import RaggedPaths
from gpsig.data.times import Times, read_times
from gpsig.data.typing import PathsLike, TimesLike


class Reading(NamedTuple):
    """What `read_paths` returns.

    Attributes:
        paths: Finite, in float64. Any time is channel 0.
        ids: The paths' ids.
        column_names: The tables' columns, less a time that was taken by name. None if the channels had no names.
        step_names: A wide table's columns.
        dated: Whether the times were dates or durations, and not plain numbers. None if there were no times.
        gaps: `(all points, channels)`, True for each value that was filled in. None if no value was missing.
    """

    paths: RaggedPaths
    ids: Ids
    column_names: list[Hashable] | None = None
    step_names: list[Hashable] | None = None
    dated: bool | None = None
    gaps: Tensor | None = None


def read_paths(
    paths: PathsLike,
    times: TimesLike | None = None,
    *,
    time_position: int | None = None,
    channels_first: bool = False,
    column_names: Sequence[Hashable] | None = None,
    step_names: Sequence[Hashable] | None = None,
    static_positions: Sequence[int] = (),
) -> Reading:
    """Read anything that `gpsig.pack` takes, in memory that is in proportion to its points.

    Args:
        paths: The paths.
        times: Their times, or the name under which the paths hold them.
        time_position: In place of `times`, the channel that holds them.
        channels_first: Whether each path is `(channels, length)`.
        column_names: Those of earlier paths, whose order tables are to follow.
        step_names: Those of an earlier wide table, likewise.
        static_positions: Channels that hold a constant, which may run on through a path's padding.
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
    reading = Reading(found.paths.with_points(points), found.ids, found.channel_names, found.step_names, dated)
    return completed(reading)._replace(column_names=column_names)


def completed(reading: Reading) -> Reading:
    """Paths in which NaN stands for what is missing, without their padding and with their gaps filled."""
    paths = reading.paths
    is_timed = reading.dated is not None
    values = paths.with_points(paths.points[:, int(is_timed) :])
    is_complete = bool(values.points.isfinite().all())
    names = reading.column_names
    lengths = paths.lengths if is_complete else observed_lengths(values, reading.ids, names)
    if not torch.equal(lengths, paths.lengths):
        paths = truncated(paths, lengths)
    if is_timed:
        _check_clock(paths, reading.ids)
    if is_complete:
        return reading._replace(paths=paths, gaps=None)
    filled = fill_gaps(paths, paths.points[:, 0] if is_timed else paths.steps().double())
    return reading._replace(paths=filled, gaps=paths.points.isnan())


def _with_blank_padding(paths: RaggedPaths, static: Sequence[int], time_position: int | None) -> RaggedPaths:
    """The paths with NaN in their static channels, after the last value of any other channel but the time."""

    def is_among(positions: Sequence[int | None]) -> Tensor:
        """Positions may count from the end. Those out of range are refused later."""
        count = paths.channels
        return torch.tensor([channel in positions or channel - count in positions for channel in range(count)])

    is_static = is_among(static)
    measured = paths.points[:, ~is_among([*static, time_position])]
    lengths = lengths_to_last(paths, ~measured.isnan().all(1))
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
    times = Times(found.paths.points[:, position], dated=False)
    return found._replace(
        paths=found.paths.with_points(found.paths.points[:, others]), channel_names=names, times=times
    )


def _check_clock(paths: RaggedPaths, ids: Ids) -> None:
    clock = paths.with_points(paths.points[:, :1].detach())
    refuse_first(~clock.points.isfinite(), paths, ids, "has a missing or infinite time at point {}. Drop that point.")
    next_is_earlier = clock.increments().roll(-1, 0) < 0
    refuse_first(
        next_is_earlier, paths, ids, "has unsorted times: they decrease after point {}. Sort the path by time."
    )
