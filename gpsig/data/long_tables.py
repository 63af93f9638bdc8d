"""Tables with a row for each point, indexed by (id, time)."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpsig.data.containers import is_frame, is_pandas
from gpsig.data.ids import Ids, holds_ids
from gpsig.data.times import as_seconds

if TYPE_CHECKING:
    import pandas as pd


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
    ranks = _comparable(times)
    unsorted = ~(ranks[1:] >= ranks[:-1]) & (owners[1:] == owners[:-1])
    if unsorted.any():
        raise ValueError(
            f"{name(owners[unsorted.argmax()])} has unsorted times in its index. "
            "Sort the rows with sort_index(), and drop any whose time is missing."
        )


def _comparable(times: pd.Index) -> np.ndarray:
    """Numbers in the order of the times. Text has such an order only as ordered categories or as ISO dates."""
    import pandas as pd

    if isinstance(times, pd.CategoricalIndex) and times.ordered:
        return times.codes
    if pd.api.types.infer_dtype(np.asarray(times)) == "string":
        try:
            times = pd.to_datetime(np.asarray(times), format="ISO8601", utc=True)
        except ValueError:
            raise ValueError(
                f"The second level of this table's index should be the time, but is text, such as {times[0]!r}. "
                "Convert it with pd.to_datetime or pd.to_numeric. If it is the id, pass table.swaplevel()."
            ) from None
    first_known = np.full(len(times), times.notna().argmax())
    return as_seconds(times, "The time level of this table's index", first_known).values.numpy()
