"""Tables' columns, matched by name to those of an earlier table."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

from gpsig.data.times import holds_times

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
