"""Tables with a row for each path and a column, such as `feed[3]`, for each of its values."""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.data.arrays import as_array
from gpsig.data.containers import as_pandas, is_frame
from gpsig.data.path_format import PathFormat

STEP_COLUMN = re.compile(r"(.*)\[(\d+)\]")


def to_step_columns(paths: NDArray, path_format: PathFormat) -> pd.DataFrame:
    """The table of `(n, steps, channels)` paths, one channel after another."""
    labels = path_format.channel_names or _unnamed_channels(path_format.channels)
    columns = _column_names(labels, path_format.steps)
    return pd.DataFrame(paths.transpose(0, 2, 1).reshape(len(paths), len(columns)), columns=columns)


def split_step_columns(data: object, path_format: PathFormat) -> tuple[NDArray | pd.DataFrame, pd.DataFrame]:
    """The paths in a table, as `PathFormat.read` takes them, and its other columns."""
    table = as_pandas(data)
    matches = map(_match, table.columns) if is_frame(table) else []
    found = [match for match in matches if match]
    if not found:
        raise TypeError(
            "Give the paths' results too, or None for a failure. "
            "Only a table like `to_frame`'s, with columns such as 'path[0]', can be told by itself."
        )
    labels = list(dict.fromkeys(match[1] for match in found))
    unnamed = _unnamed_channels(path_format.channels)
    if set(labels) == set(unnamed):
        labels = unnamed
    columns = _column_names(labels, path_format.steps)
    if len(labels) != path_format.channels or sorted(columns) != sorted(match[0] for match in found):
        raise ValueError(
            f"The table must have columns for steps 0 to {path_format.steps - 1} of {path_format.channels} channels, "
            f"but it has {len(found)} such columns, of {labels}."
        )
    values = as_array(table[columns], "The table of paths")
    paths = values.reshape(len(table), path_format.channels, path_format.steps).transpose(0, 2, 1)
    others = table.drop(columns=columns).reset_index(drop=True)
    if labels == unnamed:
        return np.ascontiguousarray(paths), others
    points = pd.MultiIndex.from_product([range(len(table)), range(path_format.steps)])
    return pd.DataFrame(paths.reshape(-1, path_format.channels), points, labels), others


def _match(column: Hashable) -> re.Match[str] | None:
    return STEP_COLUMN.fullmatch(column) if isinstance(column, str) else None


def _unnamed_channels(channels: int) -> list[str]:
    return ["path"] if channels == 1 else [f"path{channel}" for channel in range(channels)]


def _column_names(labels: list[str], steps: int) -> list[str]:
    return [f"{label}[{step}]" for label in labels for step in range(steps)]
