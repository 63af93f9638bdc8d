"""A cache of compiled code that is damaged or cannot be written."""

import errno
import os

import numba
import pytest

from gpsig.runtime.compiling import Compiled


def double(number):
    return 2 * number


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("files", ["*.nbi", "*.nbc"])
@pytest.mark.parametrize("share", [0, 0.5])
def test_a_truncated_cache_is_made_again(files, share, tmp_path):
    Compiled(double)(1)
    (file,) = tmp_path.rglob(files)
    os.truncate(file, int(share * file.stat().st_size))
    later = [Compiled(double) for _ in range(3)]
    assert [each(2) for each in later] == [4, 4, 4]
    assert later[-1].dispatcher.stats.cache_hits


def test_a_full_disk(monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", fail)
    assert Compiled(double)(2) == 4
