"""The fast way in, for `signature_kernel` and `signature_gram`: paths with no gaps and no times.

Unlike `read_paths` it keeps batch dimensions and float32, and hands a tensor on without reading or copying it.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpsig.data.arrays import as_numbers, is_float32, on_one_device
from gpsig.data.columns import in_channel_order, match_channels
from gpsig.data.containers import as_pandas, coordinates, is_data_array, is_frame, is_pandas
from gpsig.data.long_tables import is_long
from gpsig.data.ragged import RaggedPaths
from gpsig.data.times import check_index_order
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
