"""Tables: their columns, matched by name to those of an earlier table, and their rows, grouped into paths."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpsig.data.arrays import is_frame, is_pandas
from gpsig.data.ids import Ids, holds_ids
from gpsig.data.times import as_seconds, holds_times

if TYPE_CHECKING:
    import pandas as pd

NAMES_SHOWN = 8  # in a message
NUMBER_TYPES = ("integer", "floating", "mixed-integer-float", "decimal")  # as pandas infers them


def are_text(names: Sequence[Hashable] | None) -> bool:
    """Whether there are names and all are text, which is what scikit-learn counts as feature names."""
    return names is not None and all(isinstance(name, str) for name in names)


def match_channels(own: Sequence[Hashable], expected: Sequence[Hashable], name: str) -> list[int]:
    """The position in `own` of each expected column. Both must hold the same names, once each."""
    if len(set(own)) < len(own) or set(own) != set(expected):
        raise ValueError(f"{name} has the columns {list(own)}; expected each of {list(expected)} once.")
    position_of = {column: position for position, column in enumerate(own)}
    return [position_of[column] for column in expected]


def in_channel_order(table: pd.DataFrame, expected: Sequence[Hashable] | None, name: str) -> pd.DataFrame:
    """A table that has a column for each channel, with those in the `expected` order, if there is one."""
    own = table.columns.tolist()
    positions = match_channels(own, own if expected is None else expected, name)
    return table if positions == sorted(positions) else table.iloc[:, positions]


def in_step_order(table: pd.DataFrame, expected: Sequence[Hashable] | None) -> pd.DataFrame:
    """A wide table, which has a column for each step, with those in the `expected` order, if there is one.

    Shorter paths may lack the last columns. Other numbers or dates as columns are those of other steps, and are
    taken as they stand.
    """
    own = table.columns.tolist()
    if sum(len(table.columns.unique(level)) > 1 for level in range(table.columns.nlevels)) > 1:
        raise ValueError(
            "This table's columns have several levels, such as a channel and a time. Move the time into the index "
            "with table.stack(), which makes a table indexed by (id, time)."
        )
    if expected is None or own == list(expected[: len(own)]):
        return table
    leading = expected[: len(own)]
    if set(own) == set(leading):
        return in_channel_order(table, leading, "This table")
    if are_text(expected) and are_text(own):
        unknown = table.columns.difference(expected, sort=False).tolist()[:NAMES_SHOWN]
        absent = [name for name in expected if name not in table.columns][:NAMES_SHOWN]
        fault = f"has the columns {unknown}, which the earlier one lacked" if unknown else f"lacks the columns {absent}"
        raise ValueError(
            f"This table {fault}. Columns are matched by name, so pass the same ones. "
            "To match by position, as for longer paths, pass table.to_numpy()."
        )
    return table


def check_step_order(steps: pd.Index) -> None:
    """Refuse a wide table or an array whose steps are labelled by times or numbers that are out of order."""
    levels = [steps.unique(level) for level in range(steps.nlevels)]
    has_order = all(len(own) == 1 or holds_times(own) or own.inferred_type in NUMBER_TYPES for own in levels)
    if has_order and not steps.is_monotonic_increasing:
        raise ValueError(
            "The steps of these paths are labelled by unsorted times or numbers. Sort them, as sort_index(axis=1) "
            "does. If the paths do run in this order, pass .to_numpy()."
        )


# Long tables, which have a row for each point and are indexed by (id, time)


class Grouping(NamedTuple):
    """Which rows make which path."""

    ids: Ids  # in order of first appearance
    owners: np.ndarray  # (rows,), the position of each row's path
    time_level: int  # the level of the index that is not the id


def is_long(data: Any) -> bool:
    """Whether this is a DataFrame, or a Series of single values, whose index has several levels."""
    if not is_pandas(data) or data.index.nlevels == 1:
        return False
    return is_frame(data) or len(data) == 0 or np.ndim(data.iloc[0]) == 0


def group_rows(index: pd.MultiIndex, time_name: str | None) -> Grouping:
    """The time is the level called `time_name`, or else the second. The rest of the index is the id."""
    if time_name is not None and time_name in index.names:
        time_level = index.names.index(time_name)
    elif index.nlevels == 2:
        time_level = 1
    else:
        raise ValueError(
            f"This table's index has the levels {list(index.names)}, and gpsig cannot tell which make the id. Index it "
            "by (id, time), or name the time's level with times= (for an estimator, time_channel=)."
        )
    id_index = index.droplevel(time_level)
    unidentified = np.any(np.delete(index.codes, time_level, axis=0) < 0, axis=0)
    if unidentified.any():
        raise ValueError(f"Row {unidentified.argmax()} of this table has no id. Give it one, or drop it.")
    owners, distinct = id_index.factorize()
    return Grouping(Ids(distinct.tolist(), holds_ids(id_index), "long"), owners, time_level)


def check_row_order(times: pd.Index, owners: np.ndarray, name: Callable[[int], str]) -> None:
    """Refuse a path whose rows its time level puts out of order. The rows are grouped by `owners` already."""
    times = without_text(times)
    first_known = np.full(len(times), times.notna().argmax())
    ranks = as_seconds(times, "The time level of this table's index", first_known).values.numpy()
    unsorted = ~(ranks[1:] >= ranks[:-1]) & (owners[1:] == owners[:-1])
    if unsorted.any():
        raise ValueError(
            f"{name(owners[unsorted.argmax()])} has unsorted times in its index. "
            "Sort the rows with sort_index(), and drop any whose time is missing."
        )


def without_text(times: pd.Index) -> pd.Index:
    """The time level of an index. Text has the order of times only as ordered categories or as ISO dates."""
    import pandas as pd

    if isinstance(times, pd.CategoricalIndex) and times.ordered:
        return pd.Index(times.codes)
    if pd.api.types.infer_dtype(np.asarray(times)) == "string":
        try:
            return pd.to_datetime(np.asarray(times), format="ISO8601", utc=True).rename(times.name)
        except ValueError:
            raise ValueError(
                f"The second level of this table's index should be the time, but is text, such as {times[0]!r}. "
                "Convert it with pd.to_datetime or pd.to_numeric. If it is the id, pass table.swaplevel()."
            ) from None
    return times
