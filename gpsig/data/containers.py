"""Labelled containers from any library, as pandas objects, so that one set of rules reads them all.

pandas and narwhals are imported only when a table is met, since arrays and lists need neither.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

if TYPE_CHECKING:
    import pandas as pd

STORED_ROW_LABELS = "__index_level_0__"  # the column in which pandas writes an unnamed index to Parquet and Arrow


def is_frame(data: object) -> bool:
    """Whether this is a pandas DataFrame."""
    return _is_instance(data, "pandas", "DataFrame")


def is_pandas(data: object) -> bool:
    """Whether this is a pandas DataFrame or Series."""
    return is_frame(data) or _is_instance(data, "pandas", "Series")


def is_data_array(data: object) -> bool:
    """Whether this is an xarray DataArray."""
    return _is_instance(data, "xarray", "DataArray")


def as_pandas(data: Any) -> Any:
    """A table or a labelled vector as a DataFrame or a Series. Anything else is returned as it is."""
    if isinstance(data, Tensor | np.ndarray | list | tuple) or np.isscalar(data) or is_pandas(data):
        return data
    if is_data_array(data):
        return _from_data_array(data)
    if _is_instance(data, "xarray", "Dataset"):
        # A column for each variable, indexed by the variables' dimensions in their own order.
        dimensions = dimensions_of(data) or []
        table = data[list(data.data_vars)].reset_coords(drop=True).to_dataframe(dim_order=dimensions)
        return table.rename_axis([name if name in data.indexes else None for name in dimensions])
    if _is_instance(data, "pyarrow", "Table") and data.schema.pandas_metadata:
        return data.to_pandas()  # which knows the columns that were pandas' index
    return _from_other_library(data)


def dimensions_of(data: Any) -> list[Hashable] | None:
    """The names of the axes of an xarray object, or None for anything else."""
    if _is_instance(data, "xarray", "Dataset"):
        return list(max((variable.dims for variable in data.data_vars.values()), key=len, default=()))
    return list(data.dims) if is_data_array(data) else None


def in_dimension_order(data: Any, expected: Sequence[Hashable] | None) -> Any:
    """An xarray object with its axes in an earlier one's order. An axis with a new name stands for the absent one."""
    own = dimensions_of(data)
    if own is None or expected is None or len(own) != len(expected):
        return data
    renamed = iter([name for name in own if name not in expected])
    return data.transpose(*(name if name in own else next(renamed) for name in expected), ...)


def coordinates(array: Any, axis: int) -> pd.Index | None:
    """The labels along one axis of a DataArray, if it has any."""
    return array.indexes.get(array.dims[axis])


def _is_instance(data: object, library: str, name: str) -> bool:
    """An object cannot come from a library that nobody has imported."""
    return isinstance(data, getattr(sys.modules.get(library), name, ()))


def _from_data_array(array: Any) -> Any:
    """xarray's own conversion would make ids of the positions along a dimension with no coordinates."""
    import pandas as pd

    if array.ndim == 1:
        return pd.Series(array.to_numpy(), index=coordinates(array, 0))
    if array.ndim == 2:
        return pd.DataFrame(array.to_numpy(), index=coordinates(array, 0), columns=coordinates(array, 1))
    return array


def _from_other_library(data: Any) -> Any:
    """Polars, Arrow and whatever else narwhals knows."""
    import narwhals as nw

    table = nw.from_native(data, allow_series=True, pass_through=True)
    if isinstance(table, nw.LazyFrame):
        table = table.collect()
    if not isinstance(table, nw.DataFrame | nw.Series):
        return data

    import pandas as pd

    def to_series(column: nw.Series[Any]) -> pd.Series:
        # `to_pandas` would need Arrow, and `to_numpy` loses the nulls of other dtypes.
        if column.dtype.is_numeric() or column.dtype.is_temporal():
            return pd.Series(column.to_numpy())
        return pd.Series(column.to_list())

    if isinstance(table, nw.Series):
        return to_series(table)
    frame = pd.DataFrame({column.name: to_series(column) for column in table.iter_columns()})
    return frame.set_index(STORED_ROW_LABELS).rename_axis(None) if STORED_ROW_LABELS in frame else frame
