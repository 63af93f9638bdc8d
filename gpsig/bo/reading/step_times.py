"""The labels along a path whose steps are at known, even times: they order its values, or else contradict the steps."""

from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.data.arrays import as_pandas, coordinates, is_data_array, is_frame, is_pandas
from gpsig.data.ids import holds_ids
from gpsig.data.tables import check_row_order, group_rows, is_long
from gpsig.data.times import as_seconds, holds_times

STEP = "step"  # the name of an index that counts the steps, whatever their length
LEEWAY = 0.1  # of a step: for rounded times, a logger's delay, summer time, and months of unequal length
DAY = 86_400  # seconds
# In seconds. The length of a step is a bare number, so dates may keep to it in any of these.
TIME_UNITS = (1e-3, 1, 60, 3600, DAY, 7 * DAY, 365.25 * DAY / 12, 365.25 * DAY)
TEXT_READERS = (
    pd.to_numeric,
    partial(pd.to_datetime, format="ISO8601", utc=True),
    pd.to_timedelta,
    lambda labels: pd.to_timedelta(labels + ":00"),  # "08:30"
)


def labels_of_steps(paths: Any, count: int) -> list[pd.Index | None]:
    """The labels along each of `count` paths, or None where one has none, in a container that `collect` has read."""
    if is_long(paths):
        return _labels_in_long_table(paths)
    if is_frame(paths):
        return [paths.columns.get_level_values(-1)] * count
    if is_data_array(paths):
        return [coordinates(paths, 1)] * count
    if isinstance(paths, list | tuple | pd.Series) or getattr(paths, "ndim", None) == 1:
        return [labels_of_one(path) for path in paths]
    return [None] * count


def labels_of_one(path: Any) -> pd.Index | None:
    """The labels of one path's rows, if it has any."""
    path = as_pandas(path)
    if is_long(path):
        return _labels_in_long_table(path)[0]
    return path.index if is_pandas(path) else None


def step_order(labels: pd.Index | None, dt: float, subject: str) -> NDArray | slice:
    """What puts values with these labels in the order of their steps.

    Args:
        labels: Times or step numbers. Any others, such as names, leave the values as they are.
        dt: The length of a step. Times may be those at which the steps begin, or those at which they end.
        subject: What errors call the values.

    Raises:
        ValueError: If the times are not those of the steps, or if their order may as well be that of
            shuffled row numbers, or of a clock that passes midnight.
    """
    times = None if labels is None else _as_times(labels)
    if labels is None or times is None:
        return slice(None)
    numbers = as_seconds(times, f"The index of {subject}", np.full(len(times), times.notna().argmax())).values.numpy()
    order = numbers.argsort()
    numbers = numbers[order]
    steps = np.arange(len(numbers))

    is_rotated = len(steps) > 2 and order[0] > 0 and (order == np.roll(steps, -order[0])).all()
    if is_rotated and times.dtype.kind != "M":
        raise ValueError(
            f"The labels of {subject} start again at {times[order[0]]}, as a clock does at midnight. If the rows are "
            "in the order in which they were run, pass .to_numpy(). If not, sort them with sort_index()."
        )
    if holds_times(times):
        if any(_are_at(numbers - numbers[0], steps, dt * unit) for unit in TIME_UNITS):
            return order
        raise _off_the_steps(times[order], f"{dt:g} seconds, minutes, hours, days or weeks apart", subject)

    are_consecutive = times.dtype.kind in "iu" and (np.diff(numbers) == 1).all()
    if are_consecutive and not holds_ids(labels) and (order != steps).any():
        raise ValueError(
            f"The steps of {subject} are numbered out of order, and unnamed integers may be row numbers that sorting "
            "left behind. To go by the numbers, sort them with sort_index(). To go by position, pass .to_numpy()."
        )
    count_the_steps = are_consecutive and labels.name in (None, STEP)
    if count_the_steps or _are_at(numbers, steps, dt) or _are_at(numbers, steps + 1, dt):
        return order
    raise _off_the_steps(times[order], f"at 0, {dt:g}, {2 * dt:g} and so on", subject)


def _labels_in_long_table(table: pd.DataFrame | pd.Series) -> list[pd.Index | None]:
    ids, owners, time_level = group_rows(table.index, None)
    by_path = owners.argsort(kind="stable")
    labels = table.index.get_level_values(time_level)[by_path]
    if _as_times(labels) is None:  # which may mean that the levels are the wrong way round
        check_row_order(labels, owners[by_path], lambda path: f"Path {ids.name(path)}")
    ends = np.bincount(owners).cumsum()
    return [labels[start:end] for start, end in zip([0, *ends[:-1]], ends, strict=True)]


def _as_times(labels: pd.Index) -> pd.Index | None:
    """Labels as numbers, dates or durations, which a CSV file may have turned into text. None if they are not those."""
    if labels.dtype.kind == "O":  # such as categories
        labels = pd.Index(labels.tolist())
    if isinstance(labels, pd.IntervalIndex):
        return labels.left
    if labels.inferred_type == "string":
        for read in TEXT_READERS:
            with suppress(ValueError):
                return read(labels)
    return labels if holds_times(labels) or labels.dtype.kind in "iuf" else None


def _are_at(times: NDArray, steps: NDArray, dt: float) -> bool:
    return bool((np.abs(times / dt - steps) <= LEEWAY).all())


def _off_the_steps(times: pd.Index, expected: str, subject: str) -> ValueError:
    shown = [str(time) for time in times]
    if len(shown) > 6:
        shown[4:-1] = ["..."]
    return ValueError(
        f"The times of {subject} are {', '.join(shown)}, but the space's steps are {expected}. Give one value for each "
        "step, resampled if need be, and check the space's steps and duration. If these labels count the steps, name "
        f"them {STEP!r}. If they mean nothing, pass .to_numpy()."
    )
