"""Tables with a row for each path and a column, such as `feed[3]`, for each of its values."""

import json
import re
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.bo.reading.path_format import Batch, PathFormat
from gpsig.data.arrays import as_array, as_pandas, is_frame
from gpsig.data.ids import Ids

STEP_COLUMN = re.compile(r"(.*)\[(\d+)\]")
CHANNEL_ORDER = "channel order"  # a column that lists the channels' names in JSON, since columns get sorted


def to_step_columns(paths: NDArray, path_format: PathFormat) -> pd.DataFrame:
    """The table of `(n, steps, channels)` paths, one channel after another."""
    labels = path_format.channel_names or _unnamed_channels(path_format.channels)
    columns = _column_names(labels, path_format.steps)
    table = pd.DataFrame(paths.transpose(0, 2, 1).reshape(len(paths), len(columns)), columns=columns)
    if path_format.channel_names and path_format.channels > 1:
        table.insert(0, CHANNEL_ORDER, json.dumps(labels, ensure_ascii=False))
    return table


def is_step(column: Hashable) -> re.Match[str] | None:
    """Whether a column is named like a path's value. The match has its channel and its step."""
    return STEP_COLUMN.fullmatch(column) if isinstance(column, str) else None


def has_step_columns(data: object, path_format: PathFormat) -> bool:
    """Whether this is such a table. One path's channels may have names such as `valve[0]`, but they are fewer."""
    return len(_matches(as_pandas(data))) > path_format.channels


def other_columns(table: pd.DataFrame) -> list[Hashable]:
    """The columns of a table that are not of its paths."""
    return [column for column in table if column != CHANNEL_ORDER and not is_step(column)]


def from_step_columns(table: pd.DataFrame, path_format: PathFormat) -> Batch:
    """The paths in such a table, whose index holds their ids."""
    found = sorted(match[0] for match in _matches(table))
    labels = _channel_labels(table)
    if len(labels) != path_format.channels or found != sorted(_column_names(labels, path_format.steps)):
        raise ValueError(
            f"The table must have columns for steps 0 to {path_format.steps - 1} of {path_format.channels} channels, "
            f"but it has {len(found)} such columns, of {labels}."
        )
    labels = _in_channel_order(labels, table, path_format)
    columns = _column_names(labels, path_format.steps)
    values = as_array(table[columns], "The table of paths")
    ids = Ids.from_index(table.index, "wide")
    for row, column in np.argwhere(~np.isfinite(values)):
        raise ValueError(f"Path {ids.name(row)} has no finite {columns[column]}. Give the value that was applied.")
    paths = values.reshape(len(table), path_format.channels, path_format.steps).transpose(0, 2, 1)
    if labels == _unnamed_channels(path_format.channels):
        batch = path_format.read(paths)
    else:
        points = pd.MultiIndex.from_product([range(len(table)), range(path_format.steps)])
        batch = path_format.read(pd.DataFrame(paths.reshape(-1, path_format.channels), points, labels))
    return batch._replace(ids=ids)


def _in_channel_order(labels: list[str], table: pd.DataFrame, path_format: PathFormat) -> list[str]:
    """The order of the table's columns says nothing. Known names are matched later, by `PathFormat.read`."""
    for known in (path_format.channel_names, _unnamed_channels(path_format.channels)):
        if known is not None and set(labels) == set(known):
            return known
    if path_format.channel_names or len(labels) == 1 or len(table) == 0:
        return labels
    notes = table[CHANNEL_ORDER].unique() if CHANNEL_ORDER in table else []
    with suppress(ValueError, TypeError):  # a note that is absent, damaged or not the same in every row
        (order,) = map(json.loads, notes)
        if sorted(order) == sorted(labels):
            return list(order)
    raise ValueError(
        f"Nothing says which of {labels} is which channel of the space. Name the channels in the order of the bounds "
        f"with PathSpace(..., channel_names=[...]), or keep the column {CHANNEL_ORDER!r} as `to_frame` wrote it."
    )


def _channel_labels(table: Any) -> list[str]:
    return list(dict.fromkeys(match[1] for match in _matches(table)))


def _matches(table: Any) -> list[re.Match[str]]:
    return [match for match in map(is_step, table.columns) if match] if is_frame(table) else []


def _unnamed_channels(channels: int) -> list[str]:
    return ["path"] if channels == 1 else [f"path{channel}" for channel in range(channels)]


def _column_names(labels: list[str], steps: int) -> list[str]:
    return [f"{label}[{step}]" for label in labels for step in range(steps)]
