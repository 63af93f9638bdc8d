"""The types of what users pass."""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from types import EllipsisType
from typing import Any, Protocol, TypeAlias

from numpy.typing import ArrayLike
from torch import Tensor


class SupportsArray(Protocol):
    """An array, a tensor, or a pandas, Polars, Arrow or xarray object."""

    def __array__(self) -> Any: ...


# An array of numbers in any container. None is a missing value.
Numbers: TypeAlias = ArrayLike | SupportsArray | Sequence["Numbers | Decimal | None"]
# Several paths: one array or table of them all, or an array or a table for each.
PathsLike: TypeAlias = SupportsArray | Iterable[Numbers]
# One vector of numbers, dates or durations for all paths, one for each, or the name of a column or an index.
TimesLike: TypeAlias = str | SupportsArray | Iterable[object]
# One hashable label for each path.
LabelsLike: TypeAlias = SupportsArray | Iterable[object]
# Fixed facts about each path: `(n, k)` or `(n,)` numbers and labels, or a mapping from names to columns.
CovariatesLike: TypeAlias = SupportsArray | Mapping[Any, Any] | Iterable[object]
# What picks some members along one axis of a tensor.
Index: TypeAlias = int | slice | Tensor | list[int] | EllipsisType | None
