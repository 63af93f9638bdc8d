"""What the host spends on a Gram and on a training step. Below a few thousand paths, that is most of their time."""

from importlib import import_module

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel

import gpsig
from gpsig.models import ExactPathGP, VariationalPathGP
from tests.support.costs import each_step
from tests.support.path_data import LONE_SIGNATURE

PATHS = np.random.default_rng(0).normal(size=(256, 32, 4)).cumsum(1)
AREAS = np.trapezoid(PATHS[..., 0], PATHS[..., 1])


def grams(device):
    x, y = torch.tensor(PATHS[:64] / 6).to(device).split(32)
    lift = RBFKernel().to(x)
    return torch.no_grad()(lambda count: [gpsig.signature_gram(x, y, lift, order=4) for _ in range(count)])


def exact_steps(device):
    model = ExactPathGP(PATHS[:80], AREAS[:80], **LONE_SIGNATURE)
    assert model.relatives is None  # which a mock card holds no values to find
    model.to(device)
    return lambda count: model.fit(steps=count, calibrate=False, verbose=False)


def variational_steps(device):
    model = VariationalPathGP(PATHS, AREAS > 0, likelihood="bernoulli", inducing=32, **LONE_SIGNATURE).to(device)
    return lambda count: model.fit(epochs=count, batch_size=256, verbose=False)


@pytest.mark.parametrize(("job", "operations"), [(grams, 30), (exact_steps, 150), (variational_steps, 300)])
def test_operations_on_the_cpu(job, operations):
    assert 0 < each_step(job("cpu"))["operations"] <= operations


# A card also solves each path backwards, and sums the teams' gradients.
# An epoch's positions are uploaded once, and here each step is a whole epoch.
@pytest.mark.parametrize(
    ("job", "operations", "launches", "waits"),
    [(grams, 30, 1, 1), (exact_steps, 150, 4, 1), (variational_steps, 325, 8, 2)],
)
def test_operations_launches_and_waits_on_a_mock_card(job, operations, launches, waits, mock_card, monkeypatch):
    monkeypatch.setattr(import_module("torch.optim.adam"), "_device_dtype_check_for_fused", lambda parameter: None)
    costs = each_step(job("meta"), mock_card)
    assert costs["operations"] <= operations
    assert (costs["launches"], costs["waits"]) == (launches, waits)
