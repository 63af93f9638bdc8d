"""The refusals that come before any solving: of shapes that do not fit, of results too large, and of bad points."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from gpsig.data.paths import RaggedPaths
from gpsig.runtime.devices import read_once
from gpsig.runtime.memory import require_memory
from gpsig.runtime.postponing import passes

BYTES_FOR_EACH_VALUE = 32  # a result is made through about four float64 copies


def result_shape(x: Sequence[int], y: Sequence[int], kernel_batch: Sequence[int], *, paired: bool) -> torch.Size:
    """The shape of the Gram, or of the paired values, from two shapes `(..., n, length, channels)`."""
    if x[-1] != y[-1]:
        raise ValueError(
            f"x has {x[-1]} channels and y has {y[-1]}, but they must have the same. Paths are "
            "(..., length, channels): swap the last two axes if yours are (..., channels, length)."
        )
    try:
        if paired:
            return torch.Size(np.broadcast_shapes(x[:-2], y[:-2], (*kernel_batch, 1)))
        return torch.Size([*np.broadcast_shapes(x[:-3], y[:-3], kernel_batch), x[-3], y[-3]])
    except ValueError:
        raise ValueError(
            f"The batches of x {tuple(x)}, y {tuple(y)} and the static kernel {tuple(kernel_batch)} do not "
            "broadcast. Give them equal sizes, or 1. For every path against every other, use signature_gram."
        ) from None


def common_device(x: Tensor, y: Tensor) -> torch.device:
    """The device that holds both sets of points."""
    if x.device != y.device:
        raise ValueError(f"x is on {x.device} and y on {y.device}. Move them to one device.")
    return x.device


def column_outside(active_dims: Tensor, width: int) -> int | None:
    """The last of a kernel's `active_dims` that so many columns lack, if any.

    This check cannot be postponed: on a card, using such an index ends the process's use of the device.
    """
    return max((column for column in read_once(active_dims) if not -width <= column < width), default=None)


def require_room_for_result(shape: torch.Size, device: torch.device) -> None:
    """Raise `MemoryError` if a result of this shape cannot be made."""
    require_memory(
        BYTES_FOR_EACH_VALUE * shape.numel(),
        device,
        f"A kernel matrix of shape {tuple(shape)}",
        "Use fewer paths, ask for blocks of rows, or for a GP use VariationalPathGP, which never forms it.",
    )


def check_finite(points: Tensor, name: str, positions: Tensor | None = None) -> None:
    """Raise `ValueError` at the first NaN or infinity in the `(..., n, length, channels)` set of this `name`.

    `positions` are each path's in the user's list, and broadcast to `(..., n)`. By default they are its index.
    """
    index = _first_not_finite(points)
    if index is None:
        return
    *path, point, channel = index
    if positions is not None:
        path = [int(positions.expand(points.shape[:-2])[tuple(path)])]
    elif len(path) > 1 and points.shape[-3] == 1:  # paired paths are sets of one
        path.pop()
    subject = f"Path {', '.join(map(str, path))} of {name}" if path else name
    raise _not_finite(points[index], subject, point, channel)


def check_ragged_finite(paths: RaggedPaths, name: str) -> None:
    """As `check_finite`, with no padding."""
    index = _first_not_finite(paths.points)
    if index is None:
        return
    row, channel = index
    path, point = paths.locate(row)
    raise _not_finite(paths.points[index], f"Path {path} of {name}", point, channel)


def _first_not_finite(points: Tensor) -> tuple[int, ...] | None:
    # The sum is the quick test, but it can overflow where every point is finite.
    if passes(points.detach().sum(), lambda total: math.isfinite(*total)) or points.isfinite().all():
        return None
    return tuple((~points.isfinite()).nonzero()[0].tolist())


def _not_finite(value: Tensor, subject: str, point: int, channel: int) -> ValueError:
    if value.isnan():
        cure = "gpsig.pack fills gaps and replaces NaN padding, and gpsig.unpack turns its rows back into paths."
        return ValueError(f"{subject} has a NaN at point {point}, channel {channel}. {cure}")
    return ValueError(f"{subject} is infinite at point {point}, channel {channel}. Remove or replace that value.")
