"""The ids that an index gives to paths: for naming a path in a message, and for matching other data to paths."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from gpsig.data.arrays import as_pandas, is_pandas

if TYPE_CHECKING:
    import pandas as pd

LONG_TABLE_HINT = (
    "If this table has a row for each point, pass table.set_index([id_column, time_column]).sort_index(), "
    "or a list with one table for each path, as Polars' table.partition_by(id_column, include_key=False) makes."
)
SPLITTING_HINT = (
    "scikit-learn splits a table by rows, which would cut these paths apart. To cross-validate, pass a list with one "
    "table for each id, [path for _, path in table.groupby(level=0)], and one target for each in that order."
)


def holds_ids(index: pd.Index) -> bool:
    """Whether an index is named or is not of integers. Any other may be row numbers left by sorting or filtering."""
    return index.name is not None or index.dtype.kind not in "iu"


@dataclass(frozen=True)
class Ids:
    """How the paths of one call are known."""

    values: list[Hashable] | None = None  # an id for each path, or None if they have only positions
    certain: bool = True  # False for unnamed integers, which may be mere row numbers: nothing is reordered by those
    table: Literal["long", "wide"] | None = None  # if they came as one, with a row for each point or for each path

    @classmethod
    def from_index(cls, index: pd.Index | None, table: Literal["wide"] | None = None) -> Ids:
        """From an index with an entry for each path."""
        return cls(table=table) if index is None else cls(index.tolist(), holds_ids(index), table)

    def name(self, position: int) -> str:
        """What follows the word "path" in a message."""
        are_row_numbers = not self.certain and self.table != "long"
        if self.values is None or are_row_numbers or position >= len(self.values):
            return str(position)
        own = self.values[position]
        return repr(own) if isinstance(own, str) else f"with id {own}"

    def of_path(self, position: int, count: int) -> str:
        """Words to put after something that one of `count` paths has. A lone path with no id needs none."""
        return "" if count == 1 and self.values is None else f" of path {self.name(position)}"

    def align(self, data: Any, noun: str, *, scikit_learn: bool = False) -> Any:
        """Data with an entry for each path, in the paths' order. It is reordered only if both sides have ids.

        It is refused if matching by id and by position differ and either may be meant, as when `scikit_learn`, which
        goes by position, may pair the same data with these paths. Errors call it `noun`, in the plural.
        """
        data = as_pandas(data)
        if self.values is None or not is_pandas(data):
            return data
        labels = data.index.tolist()
        if labels == self.values:
            return data
        position_of = {label: position for position, label in enumerate(labels)}
        absent = [position for position, own in enumerate(self.values) if own not in position_of]
        by_position = f"To match by position, pass {noun}.to_numpy()."
        if not (self.certain and holds_ids(data.index)):
            if absent or len(position_of) < len(labels):
                return data
            raise ValueError(
                f"The index of the {noun} holds the paths' own, but not in their order, and unnamed integers may be "
                f"mere row numbers. To match by id, put the {noun} in the paths' order with {noun}.loc[ids], or name "
                f"both indexes with rename_axis('id'). {by_position}"
            )
        if absent and self.table == "long" and data.index.nlevels > 1 and len(labels) > len(self.values):
            self.check_count(len(self.values), len(labels), noun)
        if absent or len(position_of) < len(labels):
            fault = f"has no entry for path {self.name(absent[0])}" if absent else "repeats an id"
            cure = "Give one entry for each id."
            if scikit_learn and absent:
                cure += f" scikit-learn splits by position, so before it does, put them in order: {noun}.loc[ids]."
            raise ValueError(f"The index of the {noun} {fault}. {cure} {by_position}")
        # scikit-learn cannot pair the rows of a long table with these, nor two sides that differ in count.
        if scikit_learn and self.table != "long" and len(labels) == len(self.values):
            raise ValueError(
                f"The {noun} have the paths' ids in another order, and scikit-learn's splitters and scorers would "
                f"pair them by position. To match by id, put them in the paths' order: {noun}.loc[ids]. {by_position}"
            )
        return data.iloc[[position_of[own] for own in self.values]]

    def check_order(self, data: Any, noun: str) -> None:
        """Refuse data that something else will pair with the paths by position, if its ids would pair it otherwise."""
        data = as_pandas(data)
        if self.align(data, noun, scikit_learn=True) is not data:
            raise ValueError(
                f"The {noun} do not have the paths' ids in the paths' order, and a pipeline's next step would pair "
                f"them by position. To match by id, pass {noun}.loc[ids], where a long table's ids are "
                f"table.index.unique(level=0). To match by position, pass {noun}.to_numpy()."
            )

    def check_count(self, paths: int, entries: int, noun: str) -> None:
        """Refuse anything but one entry for each path."""
        if entries == paths:
            return
        complaint = f"There are {paths} paths but {entries} {noun}. Give one for each path."
        if self.table == "long" and entries > paths:
            complaint += f" If you have one for each row, pass {noun}.groupby(level=0).first(). {SPLITTING_HINT}"
        elif self.table == "wide" and entries < paths:
            complaint += f" {LONG_TABLE_HINT}"
        raise ValueError(complaint)


NO_IDS = Ids()
