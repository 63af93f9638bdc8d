import datetime as dt
import enum
import ipaddress
import os
import pathlib
import signal
import sys
import uuid
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
import torch

from gpsig.storage import files
from gpsig.storage.migrations import MIGRATIONS

on_unix = pytest.mark.skipif(sys.platform == "win32", reason="needs Unix permissions and limits")
BERLIN = ZoneInfo("Europe/Berlin")


@pytest.fixture(autouse=True)
def sample_format(monkeypatch):
    monkeypatch.setitem(MIGRATIONS, "sample", [])


@pytest.fixture
def file(tmp_path):
    files.save(tmp_path / "file", {"x": 1}, kind="sample")
    return tmp_path / "file"


def test_round_trip(tmp_path):
    file = tmp_path / "new" / "folder.pt"
    files.save(file, {"x": torch.arange(3), "more": [None, "é", (1.5, True)]}, kind="sample")
    content = files.load(file, kind="sample")
    assert content["x"].tolist() == [0, 1, 2] and content["more"] == [None, "é", (1.5, True)]


@pytest.mark.parametrize(
    "label",
    [
        *(b"\x00\xff", 1 + 2j, 10**30, Decimal("1.10"), Fraction(1, 3), uuid.UUID(int=7), range(1, 9, 2)),
        *(frozenset({1, "a"}), ("a", (np.int8(1), dt.date(2020, 2, 29))), ipaddress.ip_address("::1")),
        *(pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/a"), dt.time(1, 2, 3, 4), dt.timedelta(-1, 2, 3)),
        *(dt.datetime(2024, 10, 27, 2, 30, tzinfo=BERLIN, fold=1), dt.datetime(2024, 1, 1, tzinfo=dt.UTC)),
        *(np.str_("é"), np.float32(0.1), np.bool_(True), np.datetime64("2020-01"), np.timedelta64(3, "ns")),
        *(pd.Timestamp("2024-01-01 00:00:00.000000001"), pd.Timestamp("2024-07-01", tz=BERLIN), pd.Timedelta(5)),
        (pd.NA, pd.NaT),
        *(pd.Period("2020Q1", "Q-MAR"), pd.Interval(0.5, 2, "left"), pd.Interval(*pd.date_range("2020", periods=2))),
    ],
    ids=lambda label: type(label).__name__,
)
def test_labels_come_back_equal_and_of_their_own_type(file, label):
    files.save(file, {"labels": np.fromiter([label], dtype=object)}, kind="sample")
    (found,) = files.load(file, kind="sample")["labels"]
    assert found == label and hash(found) == hash(label) and type(found) is type(label)
    assert str(found) == str(label)


@pytest.mark.parametrize("dtype", ["U2", "S2", "T", ">i2", "float16", "M8[D]", "m8[ns]", "O", [("a", "i1")]], ids=str)
def test_arrays_keep_their_dtype(file, dtype):
    array = np.arange(6).astype(dtype).reshape(2, 3).T
    files.save(file, {"array": array}, kind="sample")
    np.testing.assert_array_equal(files.load(file, kind="sample")["array"], array, strict=True)


def test_a_users_own_class_is_refused_and_the_earlier_file_kept(file):
    with pytest.raises(TypeError, match="reading a Colour back would run its code"):
        files.save(file, {"x": [enum.Enum("Colour", "RED").RED]}, kind="sample")
    assert files.load(file, kind="sample") == {"x": 1}


@on_unix
def test_a_full_disk_is_an_os_error_and_the_earlier_file_is_kept(file):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError):
            files.save(file, {"x": torch.ones(2**20)}, kind="sample")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert files.load(file, kind="sample") == {"x": 1}
    assert list(file.parent.iterdir()) == [file]


@on_unix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_permissions_are_kept_and_the_draft_is_private(file, mode, monkeypatch):
    file.chmod(mode)
    while_written = []
    monkeypatch.setattr(os, "fsync", lambda descriptor: while_written.append(os.fstat(descriptor).st_mode & 0o777))
    files.save(file, {"x": 2}, kind="sample")
    assert file.stat().st_mode & 0o777 == mode and while_written == [0o600]


@on_unix
def test_the_home_folder_and_links_are_followed(file, monkeypatch):
    monkeypatch.setenv("HOME", str(file.parent))
    (file.parent / "link").symlink_to(file)
    files.save("~/link", {"x": 2}, kind="sample")
    assert files.load("~/file", kind="sample") == {"x": 2}


def test_earlier_versions_are_migrated_in_turn_and_later_ones_named(file, monkeypatch):
    steps = [lambda old: {"y": old["x"] + 1}, lambda old: {"z": old["y"] * 10}]
    monkeypatch.setitem(MIGRATIONS, "sample", steps)
    assert files.load(file, kind="sample") == {"z": 20}
    files.save(file, {"z": 5}, kind="sample")
    assert files.load(file, kind="sample") == {"z": 5}
    steps.pop()
    with pytest.raises(ValueError, match=r"version 3 .* reads up to version 2"):
        files.load(file, kind="sample")


def test_foreign_files(file):
    with pytest.raises(ValueError, match=r"holds a gpsig\.sample, not a gpsig\.optimizer"):
        files.load(file, kind="optimizer")
    for data in (file.read_bytes()[:-50], b"", b"a,b\n1,2\n", b"hello"):
        file.write_bytes(data)
        with pytest.raises(ValueError, match="not a gpsig sample"):
            files.load(file, kind="sample")
    for foreign in (torch.ones(2), {"format": "gpsig.sample", "version": 1, "content": {"x": np.ones(2)}}):
        torch.save(foreign, file)
        with pytest.raises(ValueError, match="not a gpsig sample"):
            files.load(file, kind="sample")


@pytest.mark.parametrize("damage", [0x01, 0x10, 0xFF])
def test_damage_to_any_byte_is_refused_or_harmless(file, damage):
    files.save(file, {"x": torch.arange(1.0, 9.0), "name": "sample"}, kind="sample")
    whole, refusals = file.read_bytes(), 0
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= damage
        file.write_bytes(damaged)
        try:
            content = files.load(file, kind="sample")
        except ValueError as error:
            refusals += "is damaged" in str(error)
        else:
            assert content["x"].tolist() == list(range(1, 9)) and content["name"] == "sample"
    assert refusals > len(whole) / 3


def test_the_name_of_a_folder_is_refused(tmp_path):
    with pytest.raises(IsADirectoryError, match="Add the name of a file"):
        files.save(f"{tmp_path}/new/", {}, kind="optimizer")
    assert not list(tmp_path.iterdir())
