"""Paths of one known shape, such as the optimiser takes. Only that shape tells one path from several."""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.data.arrays import NotNumbersError, as_pandas, coordinates, is_data_array, is_frame, is_pandas
from gpsig.data.collecting import Collected, Layout, collect
from gpsig.data.ids import NO_IDS, Ids, holds_ids
from gpsig.data.tables import are_text, check_row_order, group_rows, is_long
from gpsig.data.times import as_seconds, holds_times
from gpsig.data.typing import Numbers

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


class ParsedPaths(NamedTuple):
    paths: NDArray  # (n, steps, channels), finite, in a new float64 array
    ids: Ids
    path_format: "PathFormat"  # with any names that these paths were the first to give


@dataclass(frozen=True)
class PathFormat:
    """The shape of every path, and the names to which tables' columns are matched."""

    steps: int
    channels: int
    dt: float  # any times in a path's index must agree with it
    channel_names: list[str] | None = None  # the space's, or else those of the first table with text columns
    step_names: list[str] | None = None  # those of the first wide table, which has a column for each step

    def read(self, paths: Any) -> ParsedPaths:
        """Read one path or several. A gap is refused: no one knows what was applied there."""
        is_one_array = type(paths) is np.ndarray and paths.shape == (self.steps, self.channels)
        if is_one_array and paths.dtype == np.float64 and np.isfinite(paths).all():  # a direct solve passes thousands
            return ParsedPaths(np.array(paths, order="C")[None], NO_IDS, self)
        container = list(paths) if isinstance(paths, Iterator) else as_pandas(paths)
        shape = _apparent_shape(container)
        if shape[:1] == (0,):
            return ParsedPaths(np.empty((0, self.steps, self.channels)), NO_IDS, self)

        several = self._as_several(container, shape)
        self._check_tables(several)
        found = self._collect(several)
        self._check_shapes(found)
        points = found.paths.padded().points.numpy(force=True).copy()
        if are_text(found.step_names):
            several = several[found.step_names]  # a wide table, whose columns `collect` has matched by name
        for position, labels in enumerate(_labels_of_steps(several, len(points))):
            points[position] = points[position, step_order(labels, self.dt, f"path {found.ids.name(position)}")]
        for position, step, channel in np.argwhere(~np.isfinite(points)).tolist():
            raise ValueError(
                f"Path {found.ids.name(position)} is missing, NaN or infinite at step {step} of channel {channel}. "
                "Give the values that were applied at every step."
            )
        with_names = replace(
            self,
            channel_names=self.channel_names or _text_names(found.channel_names),
            step_names=self.step_names or _text_names(found.step_names),
        )
        return ParsedPaths(points, found.ids, with_names)

    def read_one(self, path: Numbers) -> NDArray:
        """Read exactly one path, as `(steps, channels)`."""
        paths = self.read(path).paths
        if len(paths) != 1:
            raise ValueError(f"Expected one path of {self._expected()}, got {len(paths)} paths. Pass one at a time.")
        return paths[0]

    def read_start(self, path: Numbers) -> NDArray:
        """Read the first steps of one path, as `(known steps, channels)`. There may be none, but not all."""
        container = as_pandas(path)
        shape = _apparent_shape(container)
        if shape[:1] == (0,):
            return np.empty((0, self.channels))
        if len(shape) not in (1, 2) or (shape[1:] or (1,)) != (self.channels,) or shape[0] >= self.steps:
            raise ValueError(
                f"The start of a path must be (steps so far, {self.channels}), with fewer than {self.steps} steps, "
                f"got shape {shape}."
            )
        return replace(self, steps=shape[0], step_names=None).read([container]).paths[0]

    def _as_several(self, container: Any, shape: tuple[int, ...]) -> Any:
        """The container as `collect` takes it, which for a single path is inside a list."""
        if is_long(container) or len(shape) >= 3:
            return container
        if not shape:
            raise TypeError(f"A path must be an array, a table or a list of {self._expected()}, got {container!r}.")
        # A space has at least two steps, so a row for each path is never mistaken for one path's single column.
        if self.channels == 1 and shape[1:] == (self.steps,):
            is_square = is_frame(container) and shape[0] == self.steps
            if is_square and holds_times(container.index) and not holds_times(container.columns):
                raise ValueError(
                    "This square table is indexed by times, so its paths may be its rows or its columns. If each row "
                    "is a path, pass table.to_numpy(). If each column is, pass table.T."
                )
            if isinstance(container, list | tuple):
                return [self._in_step_order(path) for path in container]
            return container
        if isinstance(container, list | tuple) and all(isinstance(row, pd.Series) for row in container):
            return [pd.DataFrame(container)]  # a table matches the rows' labels
        return [self._in_step_order(container)]

    def _in_step_order(self, path: Any) -> Any:
        """A Series that is labelled by the steps' names, as a row of a wide table is, follows their order."""
        if self.step_names and isinstance(path, pd.Series) and set(path.index) == set(self.step_names):
            return path.loc[self.step_names]
        return path

    def _collect(self, several: Any) -> Collected:
        """Text columns are matched to the known names. Any others are taken by position, as an array's are."""
        layout = Layout(timed=True)  # `read` puts the steps in order
        try:
            found = collect(several, layout)
        except NotNumbersError as error:
            if error.column is None:
                raise
            # The general advice is to name the times, which paths of one known shape have only in their index.
            raise NotNumbersError(
                f"The column {error.column!r} of these paths holds text, dates or other things that are not numbers. "
                "If it is the id or the time, move it to the index with set_index. If not, use pd.to_numeric."
            ) from None
        columns = found.channel_names or []
        positions = list(range(len(columns)))
        if columns != positions and set(columns) == set(positions):
            raise ValueError(
                f"This table's columns are numbered {columns}, which is not their position. To go by their numbers, "
                "pass table.sort_index(axis=1). To go by position, pass table.to_numpy()."
            )
        if self.channel_names and _text_names(found.channel_names) not in (None, self.channel_names):
            return collect(several, replace(layout, channel_names=self.channel_names))
        if self.step_names and _text_names(found.step_names) not in (None, self.step_names):
            return collect(several, replace(layout, step_names=self.step_names))
        return found

    def _check_tables(self, several: Any) -> None:
        """Refuse a table with a row for each step whose index or columns hold more than a path's do."""
        if is_long(several):
            tables = [several]
        else:
            tables = list(map(as_pandas, several)) if isinstance(several, list | tuple) else []
        for table in tables:
            if is_long(table) and table.index.nlevels > 2:
                raise ValueError(
                    f"This table's index has the levels {list(table.index.names)}, but must be (id, time). Join those "
                    "that make the id into one, or drop the others with droplevel."
                )
            if is_frame(table) and table.shape[1] > self.channels and are_text(table.columns):
                raise ValueError(
                    f"A path must have {self._expected()}, but this table has the columns {table.columns.tolist()}. "
                    f"Keep one for each channel. {self._indexing_cure(table)}".rstrip()
                )

    def _indexing_cure(self, table: pd.DataFrame) -> str:
        """How to index a log that is as a CSV file gave it, in its own columns' names where those are clear."""
        if is_long(table):
            return ""
        others = [name for name in table.columns.unique() if self.channel_names and name not in self.channel_names]
        ids = [name for name in others if (table[[name]].astype(str).value_counts() == self.steps).all()]
        times = [name for name in others if name not in ids]
        are_clear = len(others) == 2 and len(ids) == 1
        columns = ids + times if are_clear else "[id_column, time_column]"
        if_wide = f" If it has a row for each path, keep {self.steps} columns." if self.channels == 1 else ""
        return (
            f"If it has a row for each step of several paths, pass table.set_index({columns}). "
            f"If it is one path, make its time the index.{if_wide}"
        )

    def _check_shapes(self, found: Collected) -> None:
        for position, length in enumerate(found.paths.lengths.tolist()):
            shape = (length, found.paths.channels)
            if shape == (self.steps, self.channels):
                continue
            complaint = f"Path {found.ids.name(position)} must have {self._expected()}, got {shape}."
            if length != self.steps and found.paths.channels == self.channels:
                complaint += f" Give one row for each step of {self.dt:g}."
            if length > self.steps and found.paths.channels == self.channels:
                complaint += (
                    " Resample a finer log first: for one path that is indexed by its time, "
                    f"log.groupby(log.index // {self.dt:g} * {self.dt:g}).mean(), or with dates, log.resample."
                )
            raise ValueError(complaint)

    def _expected(self) -> str:
        return f"(steps, channels) = ({self.steps}, {self.channels})"


def _apparent_shape(container: Any) -> tuple[int, ...]:
    """The shape that the container has if all its entries are like the first."""
    container = as_pandas(container)
    is_vector_of_objects = getattr(container, "ndim", 0) == 1 and container.dtype == object
    if not (isinstance(container, list | tuple) or is_vector_of_objects):
        return tuple(np.shape(container))
    if len(container) == 0:
        return (0,)
    return (len(container), *_apparent_shape(next(iter(container))))


def _text_names(columns: Sequence[Hashable] | None) -> list[str] | None:
    return [str(name) for name in columns] if columns is not None and are_text(columns) else None


# The labels along a path order its values, or else contradict the steps.


def _labels_of_steps(paths: Any, count: int) -> list[pd.Index | None]:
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
    """What puts values with these labels in the order of their steps. Errors call the values `subject`.

    Labels are step numbers, or the times at which the steps begin or end. Others, such as names, change nothing.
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
