"""Files that are written whole or not at all, carry a version, and run no code when read."""

import io
import os
import pickle
import stat
import uuid
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch.utils.serialization import config as serialization

from gpsig.storage.migrations import MIGRATIONS, current_version
from gpsig.storage.plain import from_plain, to_plain

FileName: TypeAlias = str | os.PathLike[str]

# What the zip reader and Torch's raise on bytes that they cannot follow.
_UNREADABLE = (
    *(zipfile.BadZipFile, zlib.error, pickle.UnpicklingError),
    *(RuntimeError, EOFError, OSError, LookupError, ValueError, OverflowError),
)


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
    draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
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
