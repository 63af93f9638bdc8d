import importlib
import json
import runpy

import numpy as np
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.optim.closures import get_loss_closure_with_grads
from gpytorch.mlls import ExactMarginalLogLikelihood

from tests.support.folders import ROOT

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(ROOT / "examples" / "cheese_to_gold.py"))


@pytest.fixture
def optimisation(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("optimisation")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("stock", [0.4, 3.0, 12.8, 20.0])
def test_the_cheese_runs_out_and_is_never_overspent(example, stock, device):
    amounts, _, _ = example["spend_the_stock"](stock, device)
    assert (amounts >= 0.5).all() and -1e-12 <= stock - amounts.sum() < 0.5


@pytest.mark.parametrize("device", DEVICES)
def test_the_example_draws_its_pictures(example, tmp_path, device):
    example["main"](["--device", device, "--output", str(tmp_path), "--trials", "9", "--runs", "1"])
    assert {file.name for file in tmp_path.iterdir()} == {
        f"cheese_{act}.png" for act in ("amounts", "schedule", "factory")
    }


def test_the_baselines_quick_loss_is_botorchs_own(optimisation):
    model = SingleTaskGP(torch.rand(12, 5, dtype=torch.float64), torch.randn(12, 1, dtype=torch.float64))
    for parameter in model.parameters():
        parameter.data += torch.rand_like(parameter)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    loss, gradients = get_loss_closure_with_grads(mll, dict(mll.named_parameters()))()
    quick_loss, quick_gradients = importlib.import_module("optimisation_rivals").quick_loss(model)()
    torch.testing.assert_close(quick_loss, loss)
    torch.testing.assert_close(torch.cat(quick_gradients), torch.cat([part.flatten() for part in gradients]))


def test_every_method_begins_with_the_same_trials(optimisation, tmp_path, monkeypatch):
    monkeypatch.setattr(optimisation, "EVALUATIONS", 11)
    optimisation.main(["--problems", "catalyst_mixing", "--seeds", "0", "--output", str(tmp_path)])
    first = {
        method: np.ravel(json.loads((tmp_path / f"regret-catalyst_mixing-{method}-0.json").read_text()))[:10]
        for method in optimisation.METHODS
    }
    np.testing.assert_allclose([first["flat"], first["sobol"]], [first["gpsig"]] * 2)
    np.testing.assert_allclose(first["cobyqa"], first["knots"])
    assert np.corrcoef(first["knots"], first["gpsig"])[0, 1] > 0.9


def test_the_benchmarks_hypervolume_counts_only_feasible_trials(optimisation):
    goals = optimisation.Goals(["a", "b"], {"a": (1, None), "b": (0, None), "c": (None, 0)})
    assert optimisation.merit(goals, np.array([[2, 3, 0], [4, 1, 0], [9, 9, 1], [0, 9, 0.0]])) == 1 * 3 + 2 * 1
