import runpy

import numpy as np
import pytest

from tests.support.folders import ROOT


def test_the_pictures_of_the_ideas(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["ideas", f"--output={tmp_path}"])
    example = runpy.run_path(str(ROOT / "examples/ideas.py"), run_name="__main__")
    assert len(list(tmp_path.glob("ideas_*.png"))) == 3
    assert example["signed_area"](np.array([[0, 0], [1, 0], [1, 1]])) == pytest.approx(0.5)
