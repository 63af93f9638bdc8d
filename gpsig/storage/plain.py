"""Labels, names and arrays as the plain values that Torch reads back without running code.

Anything but a number, a text, a tensor or a container of those becomes `{TAG: the name of its type, "parts": [...]}`.
A file can name only the types in `CODECS`.
"""

import datetime as dt
import ipaddress
import pathlib
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

TAG = "gpsig.type"


class Codec(NamedTuple):
    """How to take values of one type apart, and put them together again."""

    name: str
    to_parts: Callable[[Any], list[Any]]
    from_parts: Callable[..., Any]


def to_plain(value: Any) -> Any:
    """`value` with every part that Torch could not safely read replaced by a tagged one."""
    kind = type(value)
    if value is None or kind in (bool, int, float, str) or isinstance(value, torch.Tensor):
        return value
    if kind in (list, tuple):
        return kind(map(to_plain, value))
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    codec = CODECS.get(np.generic if isinstance(value, np.generic) else kind)
    if codec is None:
        raise TypeError(
            f"Cannot save {value!r}: reading a {kind.__name__} back would run its code. "
            "Use numbers, text, dates or tuples of those in its place."
        )
    return {TAG: codec.name, "parts": to_plain(codec.to_parts(value))}


def from_plain(value: Any) -> Any:
    """Undo `to_plain`."""
    if type(value) in (list, tuple):
        return type(value)(map(from_plain, value))
    if not isinstance(value, dict):
        return value
    if TAG not in value:
        return {key: from_plain(item) for key, item in value.items()}
    return _CODECS_BY_NAME[value[TAG]].from_parts(*from_plain(value["parts"]))


def _array_parts(array: np.ndarray) -> list[Any]:
    """The dtype, the shape, and the contents: as a list if the array holds only references to them."""
    if array.dtype.kind in "OT":
        return [array.dtype.kind, array.shape, array.ravel().tolist()]
    contents = np.frombuffer(array.tobytes(), np.uint8)
    return [dtype_to_descr(array.dtype), array.shape, torch.from_numpy(contents.copy())]


def _array(dtype: Any, shape: tuple[int, ...], contents: list[Any] | torch.Tensor) -> np.ndarray:
    if isinstance(contents, list):
        return np.fromiter(contents, dtype=object).astype(dtype).reshape(shape)
    return contents.numpy().view(descr_to_dtype(dtype)).reshape(shape)


def _zone(moment: dt.datetime | dt.time) -> dt.tzinfo | None:
    """A time zone that can be stored. One from another library is stored as its offset, which keeps equality."""
    if isinstance(moment.tzinfo, ZoneInfo) and moment.tzinfo.key:
        return moment.tzinfo
    offset = moment.utcoffset()
    return None if offset is None else dt.timezone(offset)


def _moment_codec(kind: type[dt.datetime] | type[dt.time]) -> Codec:
    return Codec(
        kind.__name__,
        lambda moment: [moment.replace(tzinfo=None).isoformat(), _zone(moment), moment.fold],
        lambda text, zone, fold: kind.fromisoformat(text).replace(tzinfo=zone, fold=fold),
    )


def _timestamp(instant: np.datetime64, zone: dt.tzinfo | None) -> pd.Timestamp:
    return pd.Timestamp(instant) if zone is None else pd.Timestamp(instant, tz="UTC").tz_convert(zone)


# These are made again by calling the type on their own text.
_SPELLED_OUT = (
    *(complex, Decimal, Fraction, UUID, ipaddress.IPv4Address, ipaddress.IPv6Address),
    *(pathlib.PurePosixPath, pathlib.PureWindowsPath),
)

CODECS: dict[type, Codec] = {
    **{kind: Codec(kind.__name__, lambda value: [str(value)], kind) for kind in _SPELLED_OUT},
    type(pathlib.Path()): Codec("Path", lambda path: [path.as_posix()], pathlib.Path),
    bytes: Codec("bytes", lambda value: [value.hex()], bytes.fromhex),
    frozenset: Codec("frozenset", lambda members: [list(members)], frozenset),
    range: Codec("range", lambda value: [value.start, value.stop, value.step], range),
    dt.date: Codec("date", lambda date: [date.isoformat()], dt.date.fromisoformat),
    dt.time: _moment_codec(dt.time),
    dt.datetime: _moment_codec(dt.datetime),
    dt.timedelta: Codec("timedelta", lambda span: [span.days, span.seconds, span.microseconds], dt.timedelta),
    dt.timezone: Codec("timezone", lambda zone: [zone.utcoffset(None)], dt.timezone),
    ZoneInfo: Codec("ZoneInfo", lambda zone: [zone.key], ZoneInfo),
    np.ndarray: Codec("ndarray", _array_parts, _array),
    np.generic: Codec("NumPy scalar", lambda scalar: [np.asarray(scalar)], lambda array: array[()]),
    type(pd.NA): Codec("NA", lambda _: [], lambda: pd.NA),
    type(pd.NaT): Codec("NaT", lambda _: [], lambda: pd.NaT),
    pd.Timestamp: Codec("Timestamp", lambda stamp: [stamp.to_datetime64(), _zone(stamp)], _timestamp),
    pd.Timedelta: Codec("Timedelta", lambda span: [span.to_timedelta64()], pd.Timedelta),
    pd.Interval: Codec("Interval", lambda interval: [interval.left, interval.right, interval.closed], pd.Interval),
    pd.Period: Codec(
        "Period",
        lambda period: [period.ordinal, period.freqstr],
        lambda ordinal, frequency: pd.Period(ordinal=ordinal, freq=frequency),
    ),
}
_CODECS_BY_NAME = {codec.name: codec for codec in CODECS.values()}
