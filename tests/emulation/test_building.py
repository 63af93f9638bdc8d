"""What the emulation says where it cannot be built. None of these needs a compiler."""

import sys
from types import SimpleNamespace

import pytest

from tests.emulation import building, card


def test_a_missing_compiler_is_named_with_the_cure(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(building.CannotEmulate, match=r"needs g\+\+.*apt-get install g\+\+"):
        building.load_library("g++", "", [], "")


def test_a_cuda_build_of_torch_is_refused_with_the_cure(monkeypatch, tmp_path):
    (tmp_path / "version.py").write_text("__version__ = '2.13.0+cu130'\ncuda = '13.0'\nhip = None")
    monkeypatch.setattr(card, "find_spec", lambda name: SimpleNamespace(origin=tmp_path / "__init__.py"))
    monkeypatch.delitem(sys.modules, "torch")
    with pytest.raises(building.CannotEmulate, match=r"CPU build.*make gpu.*pip install torch==2\.13\.0\+cpu"):
        card.install()


def test_it_is_too_late_for_the_card_once_torch_is_imported():
    with pytest.raises(building.CannotEmulate, match=r"before Torch.*-p tests\.emulation\.plugin"):
        card.install()
