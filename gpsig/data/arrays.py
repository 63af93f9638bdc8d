"""Real numbers out of any rectangular container.

Labelled containers from any library become pandas objects, so that one set of rules reads them all. pandas and narwhals
are imported only when a table is met, since arrays and lists need neither.
"""

from __future__ import annotations

import datetime as dt
import sys
from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

if TYPE_CHECKING:
    import pandas as pd

REAL_KINDS = "biuf"  # NumPy's letters for booleans, integers and floats
_TEXT_TYPES = (str, bytes)
_TIME_TYPES = (dt.date, dt.time, dt.timedelta, np.datetime64, np.timedelta64)

# Errors are raised as sentences that lack their subject, which `as_numbers` supplies.
_RAGGED = "is not a rectangular array of real numbers: its rows differ in length."
_DATES = "holds dates or durations, not real numbers. Convert them to numbers in a unit that suits."
_COMPLEX = "is complex. Complex data not supported: give the real and imaginary parts as two columns of real numbers."

STORED_ROW_LABELS = "__index_level_0__"  # the column in which pandas writes an unnamed index to Parquet and Arrow


class NotNumbersError(TypeError, ValueError):
    """A container does not hold real numbers. NumPy and scikit-learn raise either parent for that."""

    text: str | None = None  # a piece of text that it holds, if that is the fault
    column: Hashable | None = None  # the one at fault, if it is a table


def as_numbers(data: Any, name: str, *, hint: str = "") -> Tensor:
    """`data` in float64, with NaN for whatever is missing or masked. Text is never parsed.

    A tensor keeps its device and its gradient, and anything else is copied. Errors begin with `name` and end in `hint`.
    """
    try:
        return _to_tensor(data)
    except NotNumbersError as error:
        error.args = (f"{name} {error} {hint}".rstrip(),)
        raise


def as_array(data: Any, name: str, *, hint: str = "") -> np.ndarray:
    """As `as_numbers`, but always a new NumPy array."""
    numbers = as_numbers(data, name, hint=hint)
    return numbers.numpy(force=True).copy() if isinstance(data, Tensor) else numbers.numpy(force=True)


def as_objects(array: np.ndarray) -> np.ndarray:
    """A new array of Python objects, with None wherever `array` is masked."""
    objects = np.array(array, dtype=object)
    objects[np.ma.getmaskarray(array)] = None
    return objects


def is_float32(data: Any) -> bool:
    """Whether all the numbers in this array, table or list of those are float32."""
    if isinstance(data, list | tuple):
        return len(data) > 0 and all(map(is_float32, data))
    data = as_pandas(data)
    dtypes = data.dtypes if is_frame(data) else [getattr(data, "dtype", None)]
    return all(str(dtype).lower().endswith("float32") for dtype in dtypes)


def on_one_device(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The tensors on the first accelerator that holds any of them, so that arrays follow tensors."""
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
    return list(tensors) if device is None else [tensor.to(device) for tensor in tensors]


def first_occurrences(keys: Iterable[Hashable]) -> np.ndarray:
    """For each key, the position of the first that equals it."""
    first_of: dict[Hashable, int] = {}
    return np.array([first_of.setdefault(key, position) for position, key in enumerate(keys)], dtype=np.int64)


def _to_tensor(data: Any) -> Tensor:
    if isinstance(data, Tensor):
        if data.is_complex():
            raise NotNumbersError(_COMPLEX)
        return data.double()
    if isinstance(data, list | tuple) and _holds_containers(data):
        tensors = [_to_tensor(item) for item in data]
        if len({tensor.shape for tensor in tensors}) > 1:
            raise NotNumbersError(_RAGGED)
        return torch.stack(on_one_device(tensors))
    data = as_pandas(data)
    if is_pandas(data):
        return torch.from_numpy(_pandas_floats(data))
    try:
        array = np.asanyarray(data)
    except ValueError as error:
        raise NotNumbersError(_RAGGED) from error
    return torch.from_numpy(_array_floats(array))


def _holds_containers(items: Sequence[Any]) -> bool:
    """Whether NumPy, given this list, would lose a mask, a gradient or a table's missing values."""
    shaped = [kind for kind in set(map(type, items)) if hasattr(kind, "shape")]
    return any(kind is not np.ndarray and not issubclass(kind, np.generic) for kind in shaped)


def _pandas_floats(data: pd.DataFrame | pd.Series) -> np.ndarray:
    dtypes = data.dtypes if is_frame(data) else [data.dtype]
    if all(dtype.kind in REAL_KINDS for dtype in dtypes):
        return np.array(data.to_numpy(dtype=np.float64, na_value=np.nan), order="C")
    if not is_frame(data):
        return _array_floats(np.asarray(data))
    return np.column_stack([_column_floats(column, name) for name, column in data.items()])


def _column_floats(column: pd.Series, name: Hashable) -> np.ndarray:
    try:
        return _pandas_floats(column)
    except NotNumbersError as error:
        error.column = name
        as_time = f"name it where times are taken: times={name!r}, or for an estimator time_channel={name!r}"
        first = column.dropna().iloc[0] if column.notna().any() else None
        if error.text is not None:
            complaint = (
                f"has text, such as {error.text!r}, in column {name!r}. Drop that column, or make numbers of it with "
                f"pd.to_numeric or pd.get_dummies. If it is the time, convert it with pd.to_datetime and {as_time}."
            )
        elif first is not None and np.ndim(first) > 0:
            complaint = f"has whole series in the cells of column {name!r}. Pass a list of (length, channels) paths."
        else:
            complaint = (
                f"has {column.dtype} values, not real numbers, in column {name!r}. "
                f"Drop that column, or convert it to numbers. If it is the time, you can also {as_time}."
            )
        error.args = (complaint,)
        raise


def _array_floats(array: np.ndarray) -> np.ndarray:
    values = np.ma.getdata(array, subok=False)
    kind = array.dtype.kind
    if kind == "c":
        raise NotNumbersError(_COMPLEX)
    if kind in "mM":
        raise NotNumbersError(_DATES)
    if kind == "V":
        raise NotNumbersError("holds records, not real numbers. Make a DataFrame of it.")
    if kind not in REAL_KINDS:
        return _object_floats(as_objects(array))
    floats = values.astype(np.float64, order="C")
    if np.ma.is_masked(array):
        floats[np.ma.getmaskarray(array)] = np.nan
    return floats


def _object_floats(objects: np.ndarray) -> np.ndarray:
    """NumPy would parse text, count a date's ticks and drop an imaginary part, so those are looked for first."""
    import pandas as pd

    objects[pd.isna(objects)] = None
    kinds = set(map(type, objects.flat))
    if any(issubclass(kind, _TEXT_TYPES) for kind in kinds):
        text = str(next(value for value in objects.flat if isinstance(value, _TEXT_TYPES)))
        error = NotNumbersError(
            f"is not made of real numbers: it holds text, such as {text!r}. Drop it, or use pd.to_numeric."
        )
        error.text = text
        raise error
    if any(issubclass(kind, (*_TIME_TYPES, pd.Period)) for kind in kinds):
        raise NotNumbersError(_DATES)
    if any(issubclass(kind, complex | np.complexfloating) for kind in kinds):
        raise NotNumbersError(_COMPLEX)
    try:
        return objects.astype(np.float64, order="C")
    except (TypeError, ValueError, OverflowError) as cause:
        raise NotNumbersError(f"is not a rectangular array of real numbers: {cause}.") from cause


# Labelled containers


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
