"""Covariates that come among the paths: columns of a wide table, or channels that never change along a path."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpsig.data.containers import as_pandas, is_frame, is_pandas
from gpsig.data.long_tables import group_rows, is_long
from gpsig.data.reading import PathData


def check_static_channels(static_channels: object, time_channel: object) -> list[str] | list[int]:
    """The option as a list of names or a list of positions, which is empty if there are none."""
    if static_channels is None:
        return []
    if isinstance(static_channels, str) or not isinstance(static_channels, Iterable):
        raise ValueError(f"static_channels must be a list. Pass static_channels=[{static_channels!r}].")
    given = list(dict.fromkeys(static_channels))
    with_time = given if time_channel is None or not given else [*given, time_channel]
    if all(isinstance(each, str) for each in with_time):
        return [str(name) for name in given]
    if all(isinstance(each, Integral) and not isinstance(each, bool) for each in with_time):
        return [int(position) for position in given]
    raise ValueError(f"static_channels, and any time_channel, must be all names or all positions, got {with_time}.")


def split_columns(paths: Any, static: Sequence[str] | Sequence[int], time_name: str | None) -> tuple[Any, Any]:
    """Before paths are read: the container without its static columns, and those, with a row for each path.

    They may hold text. Channels that are given by position stay for `split_channels`, and the second result is None.
    """
    paths = as_pandas(paths)
    if isinstance(static[0], str):
        return _split_by_name(paths, [str(name) for name in static], time_name)
    if getattr(paths, "ndim", None) != 2 or is_long(paths):
        return paths, None
    chosen = _positions(static, paths.shape[1], "columns")
    others = [position for position in range(paths.shape[1]) if position not in chosen]
    cells = paths.iloc if is_frame(paths) else paths
    return cells[:, others], cells[:, chosen]


def split_channels(
    reading: PathData, static: Sequence[str] | Sequence[int], time_position: int | None
) -> tuple[PathData, Tensor]:
    """Paths without the channels at these positions among the user's own, and those channels' `(n, k)` values."""
    paths = reading.paths
    # The reading has any time in front, whether or not it was one of the user's channels.
    clocks = 0 if reading.dated is None else 1
    in_reading = list(range(clocks, paths.channels))  # where each of the user's channels is
    if time_position is not None:
        in_reading.insert(time_position % paths.channels, 0)
    chosen = [in_reading[position] for position in _positions(static, len(in_reading), "channels")]
    if time_position is not None and 0 in chosen:
        raise ValueError(f"Channel {time_position} is both the time_channel and among the static_channels.")
    others = [channel for channel in range(paths.channels) if channel not in chosen]
    if len(others) == clocks:
        raise ValueError("static_channels leaves the paths no channel but their time. Name fewer.")

    changes = paths.with_points(paths.points[:, chosen]).increments().nonzero()
    if len(changes):
        point, column = changes[0].tolist()
        raise _not_static(static[column], reading.ids.name(paths.locate(point)[0]))
    values = paths.points[paths.starts][:, chosen]
    gaps = reading.gaps
    if gaps is not None:
        counts = torch.zeros_like(values).index_add(0, paths.owners(), (~gaps[:, chosen]).to(values))
        values = values.where(counts > 0, torch.nan)
        gaps = gaps[:, others]
    return replace(reading, paths=paths.with_points(paths.points[:, others]), gaps=gaps), values


def _positions(static: Sequence[Any], count: int, noun: str) -> list[int]:
    if not all(-count <= position < count for position in static):
        raise ValueError(f"static_channels={list(static)} must be among the {count} {noun} that there are.")
    return [position % count for position in static]


def _split_by_name(paths: Any, names: list[str], time_name: str | None) -> tuple[Any, pd.DataFrame]:
    if is_frame(paths):
        rest, columns = _taken(paths, names)
        if not is_long(paths):
            return rest, columns
        ids, owners, _ = group_rows(paths.index, time_name)
        return rest, _one_row_each(columns, owners, ids.name).set_axis(pd.Index(ids.values, tupleize_cols=False))
    tables = [as_pandas(path) for path in paths] if isinstance(paths, Iterable) else []
    if not tables or not all(map(is_frame, tables)):
        raise ValueError(f"static_channels={names} names columns, but the paths are not tables. Give positions.")
    rests, columns = zip(*(_taken(table, names) for table in tables), strict=True)
    owners = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    values = _one_row_each(pd.concat(columns), owners, str)
    by_position = {name: column.array for name, column in values.items()}
    if not is_pandas(paths):
        return list(rests), by_position
    return pd.Series(np.fromiter(rests, dtype=object), index=paths.index), values.set_axis(paths.index)


def _taken(table: pd.DataFrame, names: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    absent = [name for name in names if name not in table.columns]
    if absent:
        raise ValueError(f"static_channels names {absent}, which are not among the table's columns.")
    return table.drop(columns=names), table[names]


def _one_row_each(columns: pd.DataFrame, owners: np.ndarray, name_path: Callable[[int], str]) -> pd.DataFrame:
    """Each path's one value in each column. It may be missing from any of the path's other rows."""
    by_path = columns.groupby(owners)
    changes = np.argwhere(by_path.nunique().to_numpy() > 1)
    if len(changes):
        path, column = changes[0].tolist()
        raise _not_static(columns.columns[column], name_path(path))
    return by_path.first()


def _not_static(channel: object, path: str) -> ValueError:
    return ValueError(f"Channel {channel!r} changes along path {path}. Leave it out of static_channels.")
