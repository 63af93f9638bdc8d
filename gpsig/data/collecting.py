"""The points of paths, and whatever labels them, out of each layout in which users hold them.

There are three: a block with an axis for paths, a long table, and a list. Nothing is filled or trimmed here.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpsig.data.arrays import as_numbers, as_pandas, coordinates, is_data_array, is_frame, is_pandas, on_one_device
from gpsig.data.ids import LONG_TABLE_HINT, NO_IDS, Ids
from gpsig.data.paths import RaggedPaths
from gpsig.data.tables import (
    check_row_order,
    check_step_order,
    group_rows,
    in_channel_order,
    in_step_order,
    is_long,
    match_channels,
    without_text,
)
from gpsig.data.times import Times, as_seconds, check_even, check_index_order, join_times, read_times

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Layout:
    """What the caller knows about the container before it is opened."""

    time_name: str | None = None  # the column, index or dimension that holds the time
    timed: bool = False  # whether the points have times from anywhere; if not, an index of times must be in order
    channels_first: bool = False  # whether each path is (channels, length)
    channel_names: Sequence[Hashable] | None = None  # the order for named channels; by default, the first path's
    step_names: Sequence[Hashable] | None = None  # the order for a wide table's columns; by default, its own


class Collected(NamedTuple):
    """The contents of a container."""

    paths: RaggedPaths  # in float64, with NaN wherever a value is missing
    ids: Ids
    channel_names: list[Hashable] | None = None
    step_names: list[Hashable] | None = None  # the columns, if it was a wide table
    times: Times | None = None  # every point's, if the layout named where they are
    rows_have_times: bool = False  # those came from each path's own table, so a row with no value is no padding


def collect(paths: Any, layout: Layout) -> Collected:
    """Open a container of one or more paths."""
    paths = as_pandas(paths)
    if is_long(paths):
        return _from_long_table(paths, layout)
    if is_frame(paths):
        return _from_wide_table(paths, layout)
    if is_data_array(paths):
        return _from_data_array(paths, layout)
    if hasattr(paths, "__array__") and not isinstance(paths, Tensor) and not is_pandas(paths):
        paths = np.asanyarray(paths)
    if isinstance(paths, Tensor) or (isinstance(paths, np.ndarray) and (paths.dtype != object or paths.ndim != 1)):
        if layout.time_name is not None:
            raise _no_such_time(layout.time_name)
        points = as_numbers(paths, "paths")
        return Collected(_from_block(points.mT if layout.channels_first and points.ndim == 3 else points), NO_IDS)
    if hasattr(paths, "ngroups"):
        raise TypeError("paths is a groupby, whose items hold keys too. Pass [path for _, path in grouped].")
    if isinstance(paths, str | Mapping) or not isinstance(paths, Iterable) or hasattr(paths, "toarray"):
        cure = " Call .toarray() on sparse data." if hasattr(paths, "toarray") else ""
        raise TypeError(f"paths must be an array, a table or a list of paths, not a {type(paths).__name__}.{cure}")
    each = [as_pandas(path) for path in paths]
    return _from_list(each, ids_of(paths if is_pandas(paths) else each, layout.time_name), layout)


def ids_of(paths: Any, time_name: str | None = None) -> Ids:
    """The ids that `collect` would find, for paths that something else will read."""
    paths = as_pandas(paths)
    if is_long(paths):
        return group_rows(paths.index, time_name).ids
    if is_pandas(paths):
        return Ids.from_index(paths.index, "wide" if is_frame(paths) else None)
    if is_data_array(paths):
        return Ids.from_index(coordinates(_in_path_order(paths, time_name, channels_first=False), 0))
    return _ids_in_list(paths, time_name) if isinstance(paths, list | tuple) else NO_IDS


# Blocks


def _from_wide_table(table: pd.DataFrame, layout: Layout) -> Collected:
    if layout.time_name is not None and layout.time_name != table.columns.name:
        raise _no_such_time(layout.time_name)
    table = in_step_order(table, layout.step_names)
    paths = _from_block(as_numbers(table, "paths", hint=LONG_TABLE_HINT))
    ids = ids_of(table)
    times = _times_of_steps(table.columns, paths, ids, layout)
    return Collected(paths, ids, step_names=table.columns.tolist(), times=times)


def _from_data_array(array: Any, layout: Layout) -> Collected:
    if layout.time_name is not None and layout.time_name not in array.indexes:
        raise _no_such_time(layout.time_name)
    array = _in_path_order(array, layout.time_name, layout.channels_first)
    paths = _from_block(as_numbers(array.to_numpy(), "paths"))
    ids = Ids.from_index(coordinates(array, 0))
    labels = coordinates(array, 2)
    names = None
    if labels is not None:
        names = labels.tolist() if layout.channel_names is None else list(layout.channel_names)
        paths = paths.with_points(paths.points[:, match_channels(labels.tolist(), names, "This array")])
    return Collected(paths, ids, names, times=_times_of_steps(coordinates(array, 1), paths, ids, layout))


def _in_path_order(array: Any, time_name: str | None, channels_first: bool) -> Any:
    """A DataArray as (paths, steps, channels)."""
    if array.ndim != 3:
        return array
    step_dimension = time_name if time_name in array.dims else array.dims[2 if channels_first else 1]
    path_dimension, channel_dimension = (name for name in array.dims if name != step_dimension)
    return array.transpose(path_dimension, step_dimension, channel_dimension)


def _from_block(points: Tensor) -> RaggedPaths:
    if points.ndim not in (2, 3):
        raise ValueError(
            f"paths has shape {tuple(points.shape)}; expected (n, length, channels), or (n, length) for one channel. "
            "Put a single path in a list."
        )
    _require_paths(len(points))
    _require_points(points, "Path 0")
    return RaggedPaths.from_block(points if points.ndim == 3 else points[..., None])


def _times_of_steps(steps: pd.Index | None, paths: RaggedPaths, ids: Ids, layout: Layout) -> Times | None:
    """The labels along a block's steps as times, if the layout names them."""
    if layout.time_name is not None:
        return read_times(steps, paths, ids)
    if steps is not None and not layout.timed:
        check_step_order(steps)
        check_even([steps])
    return None


# Long tables


def _from_long_table(table: pd.DataFrame | pd.Series, layout: Layout) -> Collected:
    if layout.channels_first:
        raise ValueError("A table indexed by (id, time) has a column for each channel. Pass channels_first=False.")
    ids, owners, time_level = group_rows(table.index, layout.time_name)
    _require_paths(len(table))
    if (np.diff(owners) < 0).any():
        by_path = np.argsort(owners, kind="stable")
        table = table.iloc[by_path]
        owners = owners[by_path]
    if not layout.timed:
        labels = table.index.get_level_values(time_level)
        check_row_order(labels, owners, lambda path: f"Path {ids.name(path)}")
        check_even([without_text(labels)], owners)

    _refuse_tags(table)
    first_path = f"Path {ids.name(0)}"
    points, names, own_times = _open_table(table, layout, layout.channel_names, first_path, "This table")
    paths = RaggedPaths(points, torch.from_numpy(np.bincount(owners)))
    if own_times is None:
        return Collected(paths, ids, names)
    times = as_seconds(own_times, f"The time of path {ids.name(0)}", origins=paths.starts.numpy()[owners])
    return Collected(paths, ids, names, times=times, rows_have_times=True)


def _open_table(
    table: pd.DataFrame | pd.Series, layout: Layout, expected: Sequence[Hashable] | None, path: str, subject: str
) -> tuple[Tensor, list[Hashable] | None, Any]:
    """A table with a row for each point: its `(rows, channels)` numbers, its channels' names, and any named times."""
    name = layout.time_name
    times = None
    if name is not None and is_frame(table) and name in table.columns:
        times = table[name]
        table = table.drop(columns=name)
    elif name is not None and name in table.index.names:
        times = table.index.get_level_values(name)
    elif name is not None:
        raise _no_time_in_path(path, name)
    names = None
    if is_frame(table):
        table = in_channel_order(table, expected, path)
        names = table.columns.tolist()
    return _as_path(as_numbers(table, subject), path), names, times


# Lists


def _ids_in_list(paths: Sequence[Any], time_name: str | None) -> Ids:
    """Ids, if every path is a piece of a long table."""
    each = []
    for position, path in enumerate(paths):
        own = group_rows(path.index, time_name).ids if is_long(path) else NO_IDS
        if own.values is not None and len(own.values) > 1:
            raise ValueError(
                f"Expected one path, but the table at position {position} holds {len(own.values)} ids. "
                "Select one with table.loc[[id]], or pass a table of several paths without a list around it."
            )
        each.append(own)
    values = [own.values[0] for own in each if own.values]
    return Ids(values, all(own.certain for own in each)) if len(values) == len(paths) else NO_IDS


def _from_list(paths: list[Any], ids: Ids, layout: Layout) -> Collected:
    _require_paths(len(paths))
    names: list[Hashable] | None = None
    each_points = []
    each_times = []
    indexes = []
    for position, path in enumerate(paths):
        name = f"Path {ids.name(position)}"
        if is_pandas(path):
            table = path.T if layout.channels_first else path
            if not layout.timed:
                _check_order_of_one(table, name)
                indexes.append(table.index.get_level_values(-1))
            points, own_names, times = _open_table(table, layout, names or layout.channel_names, name, name)
            names = names or own_names
            each_times.append(times)
        elif layout.time_name is not None:
            raise _no_time_in_path(name, layout.time_name)
        else:
            points = as_numbers(path, name)
            points = _as_path(points.mT if layout.channels_first and points.ndim == 2 else points, name)
        each_points.append(points)
    _require_equal_channels(each_points, ids)
    ragged = RaggedPaths.from_list(on_one_device(each_points))
    check_even(indexes)
    if layout.time_name is None:
        return Collected(ragged, ids, names)
    times = join_times(each_times, ragged.lengths.tolist(), ids)
    return Collected(ragged, ids, names, times=times, rows_have_times=True)


def _check_order_of_one(table: pd.DataFrame | pd.Series, name: str) -> None:
    if is_long(table) and len(table):
        check_row_order(table.index.get_level_values(-1), np.zeros(len(table), int), lambda _: name)
    else:
        check_index_order(table.index, name)


def _as_path(points: Tensor, name: str) -> Tensor:
    """One path as `(length, channels)`."""
    if points.ndim not in (1, 2):
        raise ValueError(
            f"{name} has shape {tuple(points.shape)}; expected (length, channels) or (length,). "
            "Put a single path in a list."
        )
    _require_points(points, name)
    return points if points.ndim == 2 else points[:, None]


# Refusals


def _refuse_tags(table: pd.DataFrame | pd.Series) -> None:
    """A historian's export has a row for each reading, and a column of text that says which quantity that is."""
    if not is_frame(table) or table.shape[1] != 2:
        return
    is_text = [table[name].dropna().map(type).eq(str).all() for name in table.columns if table[name].dtype.kind == "O"]
    if is_text == [True]:
        tag, value = sorted(table.columns, key=lambda name: table[name].dtype.kind != "O")
        raise ValueError(
            f"This table's column {tag!r} holds text. If it names the quantity in {value!r}, give each quantity a "
            f"column with table.pivot(columns={tag!r}, values={value!r}). Otherwise drop it, or turn it into numbers."
        )


def _require_paths(count: int) -> None:
    if count == 0:
        raise ValueError("There are no paths. Pass at least one.")


def _require_points(points: Tensor, name: str) -> None:
    if points.numel() == 0:
        raise ValueError(f"{name} is empty. Every path needs a point and a channel.")


def _require_equal_channels(paths: list[Tensor], ids: Ids) -> None:
    length, channels = paths[0].shape
    for position, path in enumerate(paths):
        if path.shape[1] != channels:
            fault = f"Path {ids.name(position)} has {path.shape[1]} channels, but path {ids.name(0)} has {channels}."
            cure = " These look like (channels, length): transpose each, or use an estimator's channels_first=True."
            raise ValueError(fault + cure if all(len(other) == length for other in paths) else fault)


def _no_such_time(name: str) -> ValueError:
    return ValueError(
        f"The time is called {name!r}, so paths must be a table indexed by (id, time), a list with one table for each "
        f"path, or an xarray with that coordinate. Index a long table with table.set_index([id_column, {name!r}])"
        ".sort_index() or, in Polars, split it with table.partition_by(id_column, include_key=False). "
        "Put a single path in a list."
    )


def _no_time_in_path(path: str, name: str) -> ValueError:
    return ValueError(f"{path} has no column or index called {name!r} to take the times from.")
