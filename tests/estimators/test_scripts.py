"""The estimators' examples and their benchmark, run as a user runs them."""

import re
import runpy

import numpy as np
import pytest

from tests.support.estimator_data import ramps, waves
from tests.support.folders import ROOT


@pytest.fixture
def run(monkeypatch, capsys, plain_layout):
    def run(script, *arguments):
        monkeypatch.syspath_prepend((ROOT / script).parent)
        monkeypatch.setattr("sys.argv", [script, *map(str, arguments)])
        runpy.run_path(str(ROOT / script), run_name="__main__")
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(("name", "error", "most"), [("classification", "log-loss", 0.3), ("regression", "RMSE", 0.7)])
def test_example_learns_and_draws(run, tmp_path, name, error, most):
    printed = run(f"examples/{name}.py", "--output", tmp_path)
    assert float(re.search(rf"{error} ([\d.]+)", printed)[1]) < most
    assert (tmp_path / f"{name}.png").exists()


def test_the_benchmark_prints_a_table_for_each_task(run, tmp_path):
    for name, (x, y), extra in ("Waves", waves(), {"classes": np.arange(3)}), ("Ramps", ramps(), {}):
        np.savez(tmp_path / name, train_x=x[:21], train_y=y[:21], test_x=x[21:], test_y=y[21:], **extra)
    printed = run("benchmarks/accuracy.py", tmp_path, "--no-minirocket")
    assert "| Waves | 1.000 |" in printed
    assert float(re.search(r"\| Ramps \| ([\d.]+)", printed)[1]) < 0.5


def test_the_benchmark_of_the_views_has_a_row_for_each(run, monkeypatch, tmp_path):
    paths, labels = waves(16)
    np.savez(tmp_path / "Waves", train_x=paths, train_y=labels, classes=np.arange(3))
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("simulated.PROBLEMS", [lambda rng: waves(16, noise=0.1)])
    monkeypatch.setattr("gpsig.views.table.CLASSIFIER_VIEWS", ("path", "profile", "shape energy"))
    monkeypatch.setattr("gpsig.estimators.base.SCALE_STEPS", 1)
    printed = run("benchmarks/views.py", tmp_path, "--each")
    for label in "default", "without the signature part", "only patterns", "without profile":
        assert float(re.search(rf"^{label} \| ([\d.]+)", printed, re.M)[1]) > 0.8
