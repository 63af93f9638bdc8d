"""Tables with a row for each path and a column, such as `feed[3]`, for each value, as a spreadsheet leaves them."""

import json
import os
import re
from collections.abc import Hashable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.bo.reading.path_format import ParsedPaths, PathFormat
from gpsig.bo.reading.records import is_blank
from gpsig.data.arrays import as_array
from gpsig.data.containers import as_pandas, is_frame
from gpsig.data.ids import Ids

STEP_COLUMN = re.compile(r"(.*)\[(\d+)\]")
CHANNEL_ORDER = "channel order"  # a column that lists the channels' names in JSON, since columns get sorted
OTHER_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}
NO_NUMBER = ("nan", "na", "n/a", "#n/a")


# Files and their cells


def read_sheet(source: Any, numbers: Sequence[str]) -> pd.DataFrame:
    """The table without stray spaces in its names, or empty rows, and with numbers in the path's and these columns."""
    table = _read_file(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else as_pandas(source)
    _refuse_other_separator(table.columns)
    table = table.rename(columns=lambda name: name.strip() if isinstance(name, str) else name)
    if not table.columns.is_unique:
        raise ValueError(f"The table repeats the column {table.columns[table.columns.duplicated()][0]!r}. Keep one.")
    is_empty = table.map(is_blank)
    is_spare = is_empty.all() & table.columns.astype(str).str.startswith("Unnamed: ")
    table = table.loc[~is_empty.all(axis=1), ~is_spare]
    holds_text = [name for name in table if table[name].dtype.kind == "O" and (name in numbers or _is_step(name))]
    return table.assign(**{name: [_number(cell, name) for cell in table[name]] for name in holds_text})


def _read_file(file: Path) -> pd.DataFrame:
    try:
        _refuse_other_separator(pd.read_csv(file, nrows=0).columns)
        # As text, a label such as "NA" or "007" stays as it was written.
        return pd.read_csv(file, dtype=str, keep_default_na=False, skipinitialspace=True, index_col=False)
    except (UnicodeDecodeError, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise ValueError(f"{file} cannot be read: {str(error).strip()}. Save it as a CSV file in UTF-8.") from None


def _refuse_other_separator(columns: pd.Index) -> None:
    """The whole header then lies in one name."""
    for separator, word in OTHER_SEPARATORS.items():
        if len(columns) == 1 and separator in str(columns[0]):
            raise ValueError(
                f"This table's columns are separated by {word}, not commas. Read it with pd.read_csv(file, "
                f"sep={separator!r}), adding decimal=',' if its numbers have commas, and tell that."
            )


def _number(cell: Any, column: str) -> Any:
    if not isinstance(cell, str):
        return cell
    if cell.strip().lower() in ("", *NO_NUMBER):
        return float("nan")
    try:
        return float(cell)
    except ValueError:
        raise ValueError(
            f"The column {column!r} holds {cell!r}. Give a number with a point for its decimals, or leave it blank."
        ) from None


# The paths' columns


def to_step_columns(paths: NDArray, path_format: PathFormat) -> pd.DataFrame:
    """The table of `(n, steps, channels)` paths, one channel after another."""
    labels = path_format.channel_names or _unnamed_channels(path_format.channels)
    columns = _column_names(labels, path_format.steps)
    table = pd.DataFrame(paths.transpose(0, 2, 1).reshape(len(paths), len(columns)), columns=columns)
    if path_format.channel_names and path_format.channels > 1:
        table.insert(0, CHANNEL_ORDER, json.dumps(labels, ensure_ascii=False))
    return table


def has_step_columns(data: object, path_format: PathFormat) -> bool:
    """Whether this is such a table. One path's channels may have names such as `valve[0]`, but they are fewer."""
    return len(_matches(as_pandas(data))) > path_format.channels


def other_columns(table: pd.DataFrame) -> list[Hashable]:
    """The columns of a table that are not of its paths."""
    return [column for column in table if column != CHANNEL_ORDER and not _is_step(column)]


def from_step_columns(table: pd.DataFrame, path_format: PathFormat) -> ParsedPaths:
    """The paths in such a table, whose index holds their ids."""
    matches = _matches(table)
    found = sorted(match[0] for match in matches)
    labels = list(dict.fromkeys(match[1] for match in matches))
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
        parsed = path_format.read(paths)
    else:
        points = pd.MultiIndex.from_product([range(len(table)), range(path_format.steps)])
        parsed = path_format.read(pd.DataFrame(paths.reshape(-1, path_format.channels), points, labels))
    return parsed._replace(ids=ids)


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


def _is_step(column: Hashable) -> re.Match[str] | None:
    """Whether a column is named like a path's value. The match has its channel and its step."""
    return STEP_COLUMN.fullmatch(column) if isinstance(column, str) else None


def _matches(table: Any) -> list[re.Match[str]]:
    return [match for match in map(_is_step, table.columns) if match] if is_frame(table) else []


def _unnamed_channels(channels: int) -> list[str]:
    return ["path"] if channels == 1 else [f"path{channel}" for channel in range(channels)]


def _column_names(labels: list[str], steps: int) -> list[str]:
    return [f"{label}[{step}]" for label in labels for step in range(steps)]
