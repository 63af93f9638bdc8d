"""Files that are written whole or not at all, carry a version, and run no code when read."""

import datetime as dt
import io
import ipaddress
import os
import pickle
import stat
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple, TypeAlias
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr
from torch.utils.serialization import config as serialization

from gpsig.storage.migrations import MIGRATIONS, current_version

FileName: TypeAlias = str | os.PathLike[str]

# What the zip reader and Torch's raise on bytes that they cannot follow.
_UNREADABLE = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError),
    *(RuntimeError, EOFError, OSError, LookupError, ValueError, OverflowError),
)

TAG = "gpsig.type"


def locate(file: FileName) -> Path:
    """The file that a name stands for: `~` is the home folder, and links are followed."""
    if os.fspath(file).endswith(("/", os.sep)):
        raise IsADirectoryError(f"{file} names a folder. Add the name of a file.")
    return Path(file).expanduser().resolve()


def save(file: FileName, content: dict[str, Any], *, kind: str) -> None:
    """Write whatever `to_plain` takes, in the current version of the format that `MIGRATIONS` calls `kind`.

    Missing folders are made. Any earlier file stays as it was until the new one is complete, and passes on its
    permissions.
    """
    stored = {"format": f"gpsig.{kind}", "version": current_version(kind), "content": to_plain(content)}
    # Torch would report a full disk as a RuntimeError, so it only fills a buffer.
    buffer = io.BytesIO()
    with serialization.patch("save.compute_crc32", True):  # type: ignore[attr-defined]  # Torch adds it at run time
        torch.save(stored, buffer)
    _replace(locate(file), buffer.getbuffer())


def load(file: FileName, *, kind: str) -> dict[str, Any]:
    """Read what `save` wrote, in this or any earlier version of the format. Tensors arrive on the CPU."""
    buffer = io.BytesIO(locate(file).read_bytes())
    try:
        with zipfile.ZipFile(buffer) as archive:
            # Torch writes checksums but never reads them. None covers a member's attributes, and Torch leaves one
            # that is marked as a folder unread.
            if archive.testzip() is not None or any(member.external_attr for member in archive.infolist()):
                raise zipfile.BadZipFile
        buffer.seek(0)
        stored = torch.load(buffer, map_location="cpu", weights_only=True, mmap=False)
    except _UNREADABLE as error:
        raise ValueError(f"{file} is damaged, or is not a gpsig {kind} file. Restore it from a copy.") from error
    if not isinstance(stored, dict) or stored.keys() != {"format", "version", "content"}:
        raise ValueError(f"{file} is not a gpsig {kind} file.")
    if stored["format"] != f"gpsig.{kind}":
        raise ValueError(f"{file} holds a {stored['format']}, not a gpsig.{kind}.")
    if stored["version"] not in range(1, current_version(kind) + 1):
        raise ValueError(
            f"{file} has version {stored['version']} of the {kind} format, and this gpsig reads up to version "
            f"{current_version(kind)}. Upgrade gpsig."
        )
    content = from_plain(stored["content"])
    for migrate in MIGRATIONS[kind][stored["version"] - 1 :]:
        content = migrate(content)
    return content


def _replace(file: Path, data: memoryview) -> None:
    """Write a draft beside `file`, and rename it once it is safely on disk."""
    file.parent.mkdir(parents=True, exist_ok=True)
    earlier = file.stat() if file.exists() else None
    draft = file.with_name(f".{uuid4().hex}.tmp")
    # Nobody else may open the draft of a file that could be private.
    draft.touch(0o666 if earlier is None else 0o600, exist_ok=False)
    try:
        with draft.open("wb") as stream:
            stream.write(data)
            stream.flush()
            os.fsync(stream.fileno())
        if earlier is not None:
            _copy_access(earlier, draft)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _copy_access(earlier: os.stat_result, draft: Path) -> None:
    """Give `draft` the earlier file's permissions and, as far as this user may, its group and its owner."""
    mode = stat.S_IMODE(earlier.st_mode)
    if hasattr(os, "chown"):
        with suppress(OSError):
            os.chown(draft, -1, earlier.st_gid)
            os.chown(draft, earlier.st_uid, -1)
    if draft.stat().st_gid != earlier.st_gid:
        mode &= ~stat.S_IRWXG  # those rights were meant for another group
    draft.chmod(mode)


# Labels, names and arrays as the plain values that Torch reads back without running code. Anything but a number, a
# text, a tensor or a container of those becomes `{TAG: the name of its type, "parts": [...]}`. A file can name only the
# types in `CODECS`.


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
    *(PurePosixPath, PureWindowsPath),
)

CODECS: dict[type, Codec] = {
    **{kind: Codec(kind.__name__, lambda value: [str(value)], kind) for kind in _SPELLED_OUT},
    type(Path()): Codec("Path", lambda path: [path.as_posix()], Path),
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
