"""Input with no gaps and no times: the paths of `signature_kernel` and `signature_gram`, and the series of processes.

Unlike `read_paths`, `read_clean` keeps batch dimensions and float32, and hands a tensor on without reading or copying.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpsig.data.arrays import (
    as_array,
    as_numbers,
    as_pandas,
    coordinates,
    is_data_array,
    is_float32,
    is_frame,
    is_pandas,
    on_one_device,
)
from gpsig.data.paths import RaggedPaths
from gpsig.data.tables import in_channel_order, is_long, match_channels
from gpsig.data.times import check_index_order
from gpsig.data.typing import Numbers
from gpsig.runtime.devices import default_card

PACK_FIRST = "For long tables, gaps and dates, pass gpsig.unpack(gpsig.pack(paths), channels)."


class CleanPaths(NamedTuple):
    """What `read_clean` returns."""

    paths: Tensor | RaggedPaths  # (..., length, channels) or, if they came in a list, ragged
    channel_names: list[Hashable] | None


def holds_tensors(paths: object) -> bool:
    """Whether this is a tensor, or a list with one in it."""
    members = paths if isinstance(paths, list | tuple) else [paths]
    return any(isinstance(member, Tensor) for member in members)


def on_default_card(paths: RaggedPaths, given: object) -> RaggedPaths:
    """Paths that have been read, on any `default_card` unless they were `given` as tensors."""
    return paths if holds_tensors(given) else paths.with_points(paths.points.to(device=default_card()))


def read_clean(paths: Any, name: str, *, paired: bool, channel_names: Sequence[Hashable] | None = None) -> CleanPaths:
    """Read `(..., n, length, channels)` or a list of n paths, whose values are not checked. Errors call it `name`.

    If `paired`, one path alone will do, as an array or a list of points. Tables follow the order of `channel_names`.
    """
    paths = as_pandas(paths)
    if _is_list_of_paths(paths, paired):
        return _read_list(list(paths), name, channel_names)
    points, names = _read_block(paths, name, channel_names)
    if points.ndim < (2 if paired else 3):
        raise _too_few_axes(points, name, "(..., length, channels)" if paired else "(..., n, length, channels)")
    _require_points(points, name)
    return CleanPaths(points, names)


def _is_list_of_paths(paths: Any, paired: bool) -> bool:
    is_vector_of_objects = getattr(paths, "ndim", None) == 1 and paths.dtype == object
    if not (isinstance(paths, list | tuple) or is_vector_of_objects):
        return False
    return not paired or len(paths) == 0 or _dimensions(next(iter(paths))) == 2


def _dimensions(values: Any) -> int:
    if isinstance(values, list | tuple) and values:
        return 1 + _dimensions(values[0])
    return getattr(as_pandas(values), "ndim", 0)


def _read_list(paths: list[Any], name: str, channel_names: Sequence[Hashable] | None) -> CleanPaths:
    if not paths:
        raise ValueError(f"{name} is an empty list. Give at least one path.")
    names = None if channel_names is None else list(channel_names)
    each: list[Tensor] = []
    for position, path in enumerate(paths):
        own_name = f"Path {position} of {name}"
        points, own_names = _read_block(as_pandas(path), own_name, names)
        names = names or own_names
        if points.ndim < 2:
            raise _too_few_axes(points, own_name, "(length, channels)")
        _require_points(points, own_name)
        channels = (each[0] if each else points).shape[-1]
        if points.ndim != 2 or points.shape[1] != channels:
            raise ValueError(
                f"{own_name} has shape {tuple(points.shape)}, but each must be (length, {channels}): "
                "the same channels as the first, along the last axis."
            )
        each.append(points)
    return CleanPaths(RaggedPaths.from_list(on_one_device(each)), names)


def _read_block(data: Any, name: str, expected: Sequence[Hashable] | None) -> tuple[Tensor, list[Hashable] | None]:
    """Numbers in float32 if they came in that or in half precision, and otherwise in float64; and channels' names."""
    if isinstance(data, Tensor) and data.is_floating_point():
        return (data if data.dtype in (torch.float32, torch.float64) else data.float()), None
    if type(data) is np.ndarray and data.dtype == np.float32:  # spared a copy in float64
        return torch.from_numpy(np.array(data, order="C")), None
    if is_long(data):
        raise ValueError(f"{name} is a table of several paths. {PACK_FIRST}")
    if is_pandas(data):
        check_index_order(data.index, name)
    names = None
    if is_frame(data):
        data = in_channel_order(data, expected, name)
        names = data.columns.tolist()
    elif is_data_array(data) and (labels := coordinates(data, -1)) is not None:
        names = labels.tolist() if expected is None else list(expected)
        data = np.asarray(data)[..., match_channels(labels.tolist(), names, name)]
    points = as_numbers(data, name, hint=PACK_FIRST)
    return (points.float() if is_float32(data) else points), names


def _require_points(points: Tensor, name: str) -> None:
    if 0 in points.shape[-2:]:
        raise ValueError(f"{name} is empty, with shape {tuple(points.shape)}. A path needs a point and a channel.")


def _too_few_axes(points: Tensor, name: str, expected: str) -> ValueError:
    return ValueError(
        f"{name} has shape {tuple(points.shape)}, not {expected}. "
        "For one channel, add an axis: [..., None]. For packed rows, call gpsig.unpack."
    )


# One series, or one set of points; and results in the form that it came in


def read_points(points: Numbers, name: str) -> np.ndarray:
    """`(n,)` or `(n, d)` finite numbers, as an `(n, d)` array. Dates are refused, as a kernel's unit is unknown."""
    array = as_array(points, name)
    if array.ndim not in (1, 2) or array.size == 0:
        raise ValueError(f"{name} must be a sequence of at least one value, got shape {array.shape}.")
    array = array.reshape(len(array), -1)
    finite = np.isfinite(array).all(axis=1)
    if not finite.all():
        raise ValueError(f"{name} is not finite at position {finite.argmin()}. Fill or drop the missing values.")
    return array


def read_vector(values: Numbers, name: str) -> np.ndarray:
    """Finite numbers in any order, as an `(n,)` array."""
    points = read_points(values, name)
    if points.shape[1] != 1:
        raise ValueError(f"{name} must be one-dimensional, got shape {points.shape}. Pass one series at a time.")
    return points[:, 0]


def read_series(series: Numbers, name: str = "series") -> np.ndarray:
    """As `read_vector`, for values whose order matters: an index of times must be sorted."""
    table = as_pandas(series)
    if is_pandas(table):
        if table.index.nlevels > 1 and len(table.index.unique(0)) > 1:
            raise ValueError(f"{name} has an index of several levels, as a table of several series does. Select one.")
        check_index_order(table.index.get_level_values(-1), name)
    return read_vector(table, name)


def precision(values: Numbers) -> float:
    """The relative rounding error of the numbers as they were given."""
    return float(np.finfo(np.float32 if is_float32(values) else np.float64).eps)


def like(result: np.ndarray, given: Any) -> Any:
    """`result` as a tensor on the same device if a tensor was given, and in float32 if that was."""
    if is_float32(given):
        result = result.astype(np.float32)
    return torch.from_numpy(result).to(given.device) if isinstance(given, Tensor) else result
