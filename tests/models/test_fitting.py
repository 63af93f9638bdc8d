"""The exact model's search, beside Torch's Rprop on GPyTorch's marginal likelihood."""

from copy import deepcopy

import numpy as np
import pytest
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.mlls import ExactMarginalLogLikelihood
from torch.testing import assert_close

from gpsig.gp.fit import Search
from gpsig.models import ExactPathGP
from gpsig.transforms import Lags
from tests.support.oracles import walks
from tests.support.path_data import LONE_SIGNATURE

MODELS = {
    "one output": lambda paths, ends: ExactPathGP(paths, ends[:, 0], **LONE_SIGNATURE),
    "two outputs": lambda paths, ends: ExactPathGP(paths, ends * torch.tensor([1, 100]), transform=Lags(1)),
    "fixed noise": lambda paths, ends: ExactPathGP(
        paths,
        ends[:, 0],
        likelihood=FixedNoiseGaussianLikelihood(torch.rand(len(ends)), learn_additional_noise=True),
        **LONE_SIGNATURE,
    ),
    "a learned transform": lambda paths, ends: ExactPathGP(paths, ends[:, 0], transform=torch.nn.Linear(2, 2)),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_search_takes_torchs_steps_on_gpytorchs_objective(name, capsys):
    paths = [walks(length, 2) for length in range(4, 24)]
    model = MODELS[name](paths, torch.stack([path[-1] for path in paths]))
    model.fit(steps=1, calibrate=False, verbose=False)  # which starts the signals and noises of several outputs
    twin = deepcopy(model).train()
    mll = ExactMarginalLogLikelihood(twin.likelihood, twin)
    rprop = torch.optim.Rprop(twin.parameters(), lr=0.1, step_sizes=(1e-5, 0.5))
    visited = {}
    for _ in range(12):
        rprop.zero_grad()
        loss = -mll(twin(*twin.train_inputs), twin.train_targets)
        loss.backward()
        visited[loss.item()] = deepcopy(twin.state_dict())
        if name == "a learned transform":  # an RBF lift is blind to its bias, whose slope is only rounding
            twin.covar_module.base_kernel.transform[0].bias.grad = None
        rprop.step()

    addresses = [parameter.data_ptr() for parameter in model.parameters()]
    model.fit(steps=12, calibrate=False)
    kept = [key for key in model.state_dict() if not key.endswith("bias")]
    assert_close(*([state[key] for key in kept] for state in (model.state_dict(), visited[min(visited)])))
    assert f"loss={min(visited):.4f}" in capsys.readouterr().err
    assert addresses == [parameter.data_ptr() for parameter in model.parameters()]


@pytest.mark.parametrize("outputscale", [8.0, 300.0], ids=["past the screen", "past float64's first range"])
def test_a_postponed_check_that_fails_changes_no_result(outputscale, monkeypatch):
    paths = torch.linspace(0, 30, 200).double()[:, None] * (1 + torch.rand(6, 1, 1))
    model = ExactPathGP(paths, paths[:, -1, 0], add_time=False)
    lift = model.covar_module.base_kernel.static_kernel
    lift.outputscale, lift.base_kernel.lengthscale = outputscale, 0.2
    careful = deepcopy(model)
    model.fit(steps=3, verbose=False)
    monkeypatch.setattr(
        "gpsig.runtime.postponing.StepRunner.__init__", lambda self, **_: setattr(self, "postpone", False)
    )
    assert_close(model.state_dict(), careful.fit(steps=3, verbose=False).state_dict(), rtol=0, atol=0)


def test_a_search_outlasts_a_slow_return_from_an_overshoot():
    losses = [0.0, *np.linspace(2, -1, 19)]
    given = iter(losses)
    value = torch.nn.Parameter(torch.zeros(()))
    Search(lambda: value + 0, lambda _: next(given), [value], distributed=False).run(len(losses), 0.1, verbose=False)
    assert next(given, None) is None and value.item() > 1
