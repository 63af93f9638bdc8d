"""Packed rows: the flat form in which GPyTorch and BoTorch carry paths."""

from __future__ import annotations

from typing import TypeVar

import numpy as np
from torch import Tensor

from gpsig.data.clean import on_default_card
from gpsig.data.ends import with_marked_padding
from gpsig.data.paths import pad_paths
from gpsig.data.reading import read_paths
from gpsig.data.typing import PathsLike, TimesLike
from gpsig.runtime.options import check_integer

Rows = TypeVar("Rows", Tensor, np.ndarray)


def pack(paths: PathsLike, *, times: TimesLike | None = None, length: int | None = None) -> Tensor:
    """Check paths, fill their gaps, pad them to one length and flatten each into a row.

    Rows that are wholly missing at the end of a path are padding. Any other missing value is a gap, and is interpolated
    linearly between its neighbours in its own channel; before the first value or after the last, that value is held.
    Padding repeats a path's last point, which leaves its signature exactly as it was.

    Args:
        paths: An `(n, length, channels)` array, tensor or xarray; an `(n, length)` array or table for one channel; a
            DataFrame indexed by (id, time), whose paths come in order of first appearance; or a list of
            `(length, channels)` or `(length,)` arrays, lists or tables of any lengths. Tables may be from pandas,
            Polars or Arrow, and their columns are matched by name.
        times: One vector for all paths, one for each, or the name of a column, an index or a coordinate. It becomes
            channel 0. Numbers are kept, durations become seconds, and dates seconds since the path's own start.
        length: The number of points to pad to. By default, the longest path's. Given a length and no times, padding is
            marked, so that no model takes it for a path that stands still: channel 0 is raised there by under 1e-14
            of its value. Any arithmetic on the rows, or a change of their dtype, loses that mark.

    Returns:
        `(n, length * channels)` time-major rows in float64. Tensors keep their device and their gradient. All else goes
        to the CPU, or to a card that is Torch's default device.

    Raises:
        ValueError: If a path is empty or infinite, lacks a channel, or has unsorted times. The message names it.
        MemoryError: If the rows would not fit in memory.

    Examples:
        >>> import gpsig
        >>> gpsig.pack([[1, None, 3], [5, 6]], times=[0, 1, 2]).tolist()
        [[0.0, 1.0, 1.0, 2.0, 2.0, 3.0], [0.0, 5.0, 1.0, 6.0, 1.0, 6.0]]
    """
    length = None if length is None else check_integer("length", length, least=1)
    reading = read_paths(paths, times)
    ragged = on_default_card(reading.paths, paths)
    if length is not None and length < ragged.longest:
        longest = reading.ids.name(int(ragged.lengths.argmax()))
        raise ValueError(f"Path {longest} has {ragged.longest} points, more than length={length}.")
    padded = ragged.padded(length)
    needs_marks = length is not None and times is None  # times stop where the padding starts
    return (with_marked_padding(padded) if needs_marks else padded.points).flatten(1)


def unpack(rows: Rows, channels: int) -> Rows:
    """View packed rows as paths, without copying them.

    Args:
        rows: `(..., length * channels)`, a tensor or an array.
        channels: The number of channels, counting any time.

    Returns:
        `(..., length, channels)`, of the same type.

    Examples:
        >>> import gpsig
        >>> rows = gpsig.pack([[[0, 1], [2, 3], [4, 5]]])
        >>> gpsig.unpack(rows, channels=2).tolist()
        [[[0.0, 1.0], [2.0, 3.0], [4.0, 5.0]]]
    """
    length = points_in_row(rows.shape[-1], channels)
    return rows.reshape(*rows.shape[:-1], length, channels)


def points_in_row(width: int, channels: int) -> int:
    """The length of the path in a row of this width."""
    if channels < 1 or width == 0 or width % channels:
        raise ValueError(
            f"Rows of width {width} do not hold whole points of {channels} channels. "
            "Make rows with gpsig.pack, and count time as a channel."
        )
    return width // channels


def pad_rows(rows: Tensor, channels: int, width: int) -> Tensor:
    """Widen packed rows to `width` columns by repeating each path's last point."""
    if width == rows.shape[-1]:
        return rows
    return pad_paths(unpack(rows, channels), points_in_row(width, channels)).flatten(-2)
