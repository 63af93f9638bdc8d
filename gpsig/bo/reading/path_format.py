"""Paths of one known shape, such as the optimiser takes. Only that shape tells one path from several."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.bo.reading.step_times import labels_of_steps, step_order
from gpsig.data.arrays import NotNumbersError, as_pandas, is_frame
from gpsig.data.collecting import Collected, Layout, collect
from gpsig.data.ids import NO_IDS, Ids
from gpsig.data.tables import are_text, is_long
from gpsig.data.times import holds_times
from gpsig.data.typing import Numbers, PathsLike


class Batch(NamedTuple):
    """What `PathFormat.read` returns.

    Attributes:
        paths: `(n, steps, channels)`, finite, in a new float64 array.
        ids: The paths' ids.
        path_format: The format, with any names that these paths were the first to give.
    """

    paths: NDArray
    ids: Ids
    path_format: "PathFormat"


@dataclass(frozen=True)
class PathFormat:
    """The shape of every path, and the names to which tables' columns are matched.

    Attributes:
        steps: The number of values in each channel.
        channels: The number of channels.
        dt: The length of a step, with which any times in a path's index must agree.
        channel_names: The space's, or else the text columns of the first table that had a column for each channel.
        step_names: Those of the first wide table, which has a row for each path and a column for each step.
    """

    steps: int
    channels: int
    dt: float
    channel_names: list[str] | None = None
    step_names: list[str] | None = None

    def read(self, paths: Numbers | PathsLike) -> Batch:
        """Read one path or several. A gap is refused: no one knows what was applied there."""
        if self._is_clean_path(paths):
            return Batch(np.array(paths, order="C")[None], NO_IDS, self)
        container = list(paths) if isinstance(paths, Iterator) else as_pandas(paths)
        shape = _apparent_shape(container)
        if shape[:1] == (0,):
            return Batch(np.empty((0, self.steps, self.channels)), NO_IDS, self)

        several = self._as_several(container, shape)
        self._check_tables(several)
        found = self._collect(several)
        self._check_shapes(found)
        points = found.paths.padded().points.numpy(force=True).copy()
        if found.step_names is not None and are_text(found.step_names):
            several = several[found.step_names]  # a wide table, whose columns `collect` has matched by name
        for position, labels in enumerate(labels_of_steps(several, len(points))):
            points[position] = points[position, step_order(labels, self.dt, f"path {found.ids.name(position)}")]
        _refuse_gaps(points, found.ids)
        with_names = replace(
            self,
            channel_names=self.channel_names or _text_names(found.channel_names),
            step_names=self.step_names or _text_names(found.step_names),
        )
        return Batch(points, found.ids, with_names)

    def read_one(self, path: Numbers) -> NDArray:
        """Read exactly one path, as `(steps, channels)`."""
        if self._is_clean_path(path):
            return np.array(path, order="C")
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

    def _is_clean_path(self, path: object) -> bool:
        """Whether there is nothing to read. A direct solve passes such an array thousands of times."""
        return (
            type(path) is np.ndarray
            and path.dtype == np.float64
            and path.shape == (self.steps, self.channels)
            and bool(np.isfinite(path).all())
        )

    def _as_several(self, container: Any, shape: tuple[int, ...]) -> Any:
        """The container as `collect` takes it, which for a single path is inside a list."""
        if is_long(container) or len(shape) >= 3:
            return container
        if not shape:
            raise TypeError(f"A path must be an array, a table or a list of {self._expected()}, got {container!r}.")
        # A space has at least two steps, so a row for each path is never mistaken for one path's single column.
        if self.channels == 1 and shape[1:] == (self.steps,):
            _refuse_if_either_way_round(container)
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
        _refuse_shuffled_numbers(found.channel_names)
        if _must_be_matched(found.channel_names, self.channel_names):
            return collect(several, replace(layout, channel_names=self.channel_names))
        if _must_be_matched(found.step_names, self.step_names):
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
    if columns is None or not are_text(columns):
        return None
    return [str(name) for name in columns]


def _must_be_matched(columns: Sequence[Hashable] | None, known: list[str] | None) -> bool:
    return known is not None and are_text(columns) and columns != known


def _refuse_shuffled_numbers(columns: Sequence[Hashable] | None) -> None:
    if columns is None:
        return
    positions = list(range(len(columns)))
    if columns != positions and set(columns) == set(positions):
        raise ValueError(
            f"This table's columns are numbered {columns}, which is not their position. To go by their numbers, pass "
            "table.sort_index(axis=1). To go by position, pass table.to_numpy()."
        )


def _refuse_if_either_way_round(table: Any) -> None:
    """In a square table, times down the side may be the steps, or the dates on which the paths were run."""
    is_square = is_frame(table) and table.shape[0] == table.shape[1]
    if is_square and holds_times(table.index) and not holds_times(table.columns):
        raise ValueError(
            "This square table is indexed by times, so its paths may be its rows or its columns. If each row is a "
            "path, pass table.to_numpy(). If each column is, pass table.T."
        )


def _refuse_gaps(paths: NDArray, ids: Ids) -> None:
    gaps = ~np.isfinite(paths)
    if gaps.any():
        position, step, channel = np.argwhere(gaps)[0].tolist()
        raise ValueError(
            f"Path {ids.name(position)} is missing, NaN or infinite at step {step} of channel {channel}. "
            "Give the values that were applied at every step."
        )
