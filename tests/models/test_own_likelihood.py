"""GPyTorch's own Gaussian likelihoods, whose defaults know nothing of the targets' unit."""

import numpy as np
import pytest
from gpytorch.constraints import GreaterThan
from gpytorch.kernels import RBFKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.priors import UniformPrior
from torch.testing import assert_close

from gpsig.models import ExactPathGP, VariationalPathGP

rng = np.random.default_rng(0)
PATHS = rng.normal(size=(30, 4, 2)).cumsum(1)
ENDS = PATHS[:, -1] + 0.1 * rng.normal(size=(30, 2))
KINDS = pytest.mark.parametrize("kind", [ExactPathGP, VariationalPathGP])


@KINDS
@pytest.mark.parametrize("targets", [ENDS[:, 0], ENDS], ids=["one output", "two"])
def test_the_targets_unit_changes_nothing(kind, targets):
    found = []
    for unit in 1e-4, 1e4:
        model = kind(PATHS[:25], unit * targets[:25], likelihood=GaussianLikelihood(), static_kernel=RBFKernel())
        model.fit(verbose=False, **{"steps" if kind is ExactPathGP else "epochs": 4})
        mean, variance = model.predict(PATHS[25:], observation_noise=True)
        found.append((mean / unit, variance / unit**2))
    assert_close(*found, rtol=1e-3, atol=1e-3)  # the floors differ


def test_what_the_user_has_set_is_kept():
    bounded = GaussianLikelihood(noise_constraint=GreaterThan(0.01))
    started = GaussianLikelihood().initialize(noise=0.3)
    frozen = GaussianLikelihood().requires_grad_(False)
    for likelihood in bounded, started, frozen, GaussianLikelihood(noise_prior=UniformPrior(0.5, 1.0)):
        before = likelihood.noise.item()
        ExactPathGP(PATHS, 1e-4 * ENDS[:, 0], likelihood=likelihood)
        assert likelihood.noise.item() == pytest.approx(before)
    assert bounded.noise_covar.raw_noise_constraint.lower_bound.item() == pytest.approx(0.01)


@KINDS
def test_a_state_with_gpytorchs_constraint_keeps_its_noise(kind):
    stock = GaussianLikelihood().double().initialize(noise=0.003)
    model = kind(PATHS, ENDS[:, 0], likelihood=GaussianLikelihood())
    model.load_state_dict(model.state_dict() | stock.state_dict(prefix="likelihood."))
    assert_close(model.likelihood.noise, stock.noise)
    model.load_state_dict(model.state_dict())
    assert_close(model.likelihood.noise, stock.noise)
