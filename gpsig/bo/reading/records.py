"""Named values that come with each path, such as a trial's settings or its outcomes."""

from collections.abc import Hashable, Mapping, Sequence
from difflib import get_close_matches
from itertools import combinations
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from torch import Tensor

from gpsig.data.arrays import as_pandas, is_frame, is_pandas
from gpsig.data.ids import Ids, holds_ids
from gpsig.data.typing import SupportsArray

# One dict, a list with one for each path, a dict of columns, or a table with a row for each path.
RecordsLike: TypeAlias = Mapping[str, object] | Sequence[Mapping[str, object] | None] | SupportsArray

Record: TypeAlias = dict[Any, Any]  # one path's values, by name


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
    """A dict for each row that `data` has, in the paths' order. None, or a failure's mark, is a row with no values.

    Args:
        data: Anything in `RecordsLike`, or one row of a table.
        names: The names that are expected. Others are passed on.
        ids: The paths' ids, by which pandas objects are matched.
        noun: What errors call the data, in the plural.
        count: The number of rows that there must be. One dict, or None, then holds for them all.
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


def check_one_order(given: Mapping[str, Any], names: Sequence[str], ids: Ids) -> None:
    """Refuse tables and columns whose indexes disagree, where the paths have no ids that would put them in order.

    Args:
        given: Anything in `RecordsLike`, under what errors call it, in the plural.
        names: The names that are expected. A Series that is labelled by them is one row.
        ids: The paths' ids.
    """
    indexes = {}
    for noun, data in given.items():
        parts = (
            {repr(name): part for name, part in data.items()} if isinstance(data, Mapping) else {f"the {noun}": data}
        )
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


def _rows_of_columns(columns: Mapping[Hashable, Any], ids: Ids, noun: str) -> list[Record]:
    """A dict of single values is one row. Beside longer columns, a single value holds for every row."""
    check_one_order({noun: columns}, [], ids)
    entries = {name: _entries(ids.align(column, noun)) for name, column in columns.items()}
    lengths = {name: len(column) for name, column in entries.items() if isinstance(column, list)}
    if len(set(lengths.values())) > 1:
        raise ValueError(f"The {noun} differ in length: {lengths}. Give one of each for every path.")
    return [
        {name: column[row] if name in lengths else column for name, column in entries.items()}
        for row in range(max(lengths.values(), default=1))
    ]


def _entries(column: Any) -> Any:
    """A column as a list, or a single value as it is. A tuple is a single value, since it can be a label."""
    return column.tolist() if isinstance(column, np.ndarray | Tensor | pd.Series) else column
