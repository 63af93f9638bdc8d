"""Named values that come with each path, and the table that has a column, such as `feed[3]`, for each of its steps."""

import json
import os
import re
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import combinations
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from gpsig.bo.path_format import ParsedPaths, PathFormat
from gpsig.data.arrays import as_array, as_pandas, is_frame, is_pandas
from gpsig.data.ids import Ids, holds_ids
from gpsig.data.typing import SupportsArray

# One dict, a list with one for each path, a dict of columns, or a table with a row for each path.
RecordsLike: TypeAlias = Mapping[str, object] | Sequence[Mapping[str, object] | None] | SupportsArray

Record: TypeAlias = dict[Any, Any]  # one path's values, by name

STEP_COLUMN = re.compile(r"(.*)\[(\d+)\]")
CHANNEL_ORDER = "channel order"  # a column that lists the channels' names in JSON, since columns get sorted
OTHER_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}
NO_NUMBER = ("nan", "na", "n/a", "#n/a")


# Named values, such as settings and results


def is_blank(value: object) -> bool:
    """Whether it is None, NaN, NA, masked or an empty text."""
    return not value.strip() if isinstance(value, str) else value is np.ma.masked or pd.isna(value) is True


def holds_names(data: object, names: Sequence[str]) -> bool:
    """Whether values are labelled by name. A Series is only if it has one of `names`: other text may be ids."""
    data = as_pandas(data)
    if isinstance(data, pd.Series) and data.index.isin(names).any():
        return True
    if isinstance(data, list | tuple | pd.Series):
        return any(isinstance(entry, Mapping) or holds_names(entry, names) for entry in data)
    return isinstance(data, Mapping) or (is_frame(data) and len(names) > 0)


def read_records(data: Any, names: Sequence[str], ids: Ids, noun: str, *, count: int | None = None) -> list[Record]:
    """A dict for each row of anything in `RecordsLike`, in the order of the paths. Errors call the data `noun`.

    None, or a failure's mark, is a row with no values. Names besides the expected `names` are passed on. With `count`,
    there must be so many rows, and one dict, or None, holds for them all.
    """
    records = _records(data, names, ids, noun)
    if count is not None:
        records *= count if len(records) == 1 and isinstance(data, Mapping | None) else 1
        ids.check_count(count, len(records), noun)
    return records


def _records(data: Any, names: Sequence[str], ids: Ids, noun: str) -> list[Record]:
    data = as_pandas(data)
    if isinstance(data, Mapping):
        return _rows_of_columns(data, ids, noun)
    if is_frame(data):
        if not data.columns.is_unique:
            raise ValueError(f"The table of {noun} repeats a column: {data.columns.tolist()}. Keep one of each.")
        return ids.align(data, noun).to_dict("records")
    if isinstance(data, pd.Series) and data.index.isin(names).any():
        return [data.to_dict()]
    rows = ids.align(data, noun) if isinstance(data, list | tuple | pd.Series) else [data]
    rows = [None if is_blank(row) or (isinstance(row, float | np.floating) and row == -np.inf) else row for row in rows]
    if not all(row is None or isinstance(row, Mapping | pd.Series) for row in rows):
        raise ValueError(
            f"The {noun} must be given by name: a dict with the keys {list(names)}, a list of those, or a table."
        )
    return [{} if row is None else dict(row) for row in rows]


def _rows_of_columns(columns: Mapping[Hashable, Any], ids: Ids, noun: str) -> list[Record]:
    """A dict of single values is one row. Beside longer columns, a single value holds for every row."""
    check_one_order({noun: columns}, [], ids)
    entries = {}
    for name, column in columns.items():
        column = ids.align(column, noun)
        # A tuple is a single value, since it can be a label.
        entries[name] = column.tolist() if isinstance(column, np.ndarray | Tensor | pd.Series) else column
    lengths = {name: len(column) for name, column in entries.items() if isinstance(column, list)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The {noun} differ in length: {lengths}. Give one of each for every path.")
    return [
        {name: column[row] if name in lengths else column for name, column in entries.items()}
        for row in range(max(lengths.values(), default=1))
    ]


def check_one_order(given: Mapping[str, Any], names: Sequence[str], ids: Ids) -> None:
    """Refuse tables and columns whose indexes disagree, where the paths have no ids that would put them in order.

    `given` has each under what errors call it. A Series that is labelled by `names` is one row, and so has no order.
    """
    indexes = {}
    for noun, data in given.items():
        parts = {f"the {noun}": data}
        if isinstance(data, Mapping):
            parts = {repr(name): part for name, part in data.items()}
        for label, part in parts.items():
            part = as_pandas(part)
            if is_frame(part) or (is_pandas(part) and not part.index.isin(names).any()):
                indexes[label] = ids.align(part, noun).index
    for (first, own), (second, other) in combinations(indexes.items(), 2):
        are_ids = holds_ids(own) and holds_ids(other)
        are_related = not set(own).isdisjoint(other) if are_ids else set(own) == set(other)
        if are_related and len(own) == len(other) and own.tolist() != other.tolist():
            raise ValueError(
                f"The indexes of {first} and {second} differ in their ids or their order, and the paths have no ids "
                "to match them to. Put each in the paths' order with .loc[ids], or give the paths ids. "
                "To match by position, drop the indexes with .reset_index(drop=True)."
            )


def refuse_unknown(given: Sequence[Hashable], known: Sequence[str], noun: str, cure: str = "") -> None:
    """Raise if a name is not a known one, and say which known one it is most like."""
    for name in given:
        if name not in known:
            alike = get_close_matches(str(name), known, n=1)
            guess = f"Did you mean {alike[0]!r}? " if alike else ""
            raise ValueError(f"Unknown {noun} {name!r}. The {noun}s are {list(known)}. {guess}{cure}".rstrip())


# Files and their cells


def read_sheet(source: Any) -> pd.DataFrame:
    """The table without stray spaces in its names, and without empty rows."""
    table = _read_file(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else as_pandas(source)
    _refuse_other_separator(table.columns)
    table = table.rename(columns=lambda name: name.strip() if isinstance(name, str) else name)
    if not table.columns.is_unique:
        raise ValueError(f"The table repeats the column {table.columns[table.columns.duplicated()][0]!r}. Keep one.")
    is_empty = table.map(is_blank)
    is_spare = is_empty.all() & table.columns.astype(str).str.startswith("Unnamed: ")
    return table.loc[~is_empty.all(axis=1), ~is_spare]


def with_numbers(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """The table with numbers for the text in these columns, and in its paths'."""
    ids = Ids.from_index(table.index, "wide")
    columns = {
        name: [_number(cell, name, ids.name(row)) for row, cell in enumerate(table[name])]
        for name in table
        if table[name].dtype.kind == "O" and (name in names or _is_step(name))
    }
    return table.assign(**columns)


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


def _number(cell: Any, column: str, path: str) -> Any:
    if not isinstance(cell, str):
        return cell
    if cell.strip().lower() in ("", *NO_NUMBER):
        return float("nan")
    try:
        return float(cell)
    except ValueError:
        raise ValueError(
            f"The column {column!r} holds {cell!r} for path {path}. Give a number with a point for its decimals, or "
            "leave it blank."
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
