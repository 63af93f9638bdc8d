"""Real numbers out of any rectangular container."""

from __future__ import annotations

import datetime as dt
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from gpsig.data.containers import as_pandas, is_frame, is_pandas

if TYPE_CHECKING:
    import pandas as pd

REAL_KINDS = "biuf"  # NumPy's letters for booleans, integers and floats
_TEXT_TYPES = (str, bytes)
_TIME_TYPES = (dt.date, dt.time, dt.timedelta, np.datetime64, np.timedelta64)

# Errors are raised as sentences that lack their subject, which `as_numbers` supplies.
_RAGGED = "is not a rectangular array of real numbers: its rows differ in length."
_DATES = "holds dates or durations, not real numbers. Convert them to numbers in a unit that suits."
_COMPLEX = "is complex. Complex data not supported: give the real and imaginary parts as two columns of real numbers."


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
