import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.priors import GammaPrior
from scipy import stats

from gpsig.gp.priors import LogPrior, log_normal, penalty


def test_a_penalty_is_a_normal_prior():
    values, prior = torch.randn(6, 2, dtype=torch.float64), stats.norm(0.5, 3)
    assert penalty(values, mean=0.5, std=3) == pytest.approx((prior.logpdf(0.5) - prior.logpdf(values)).sum())


def test_a_parameter_starts_at_its_priors_mode():
    kernel = RBFKernel(**log_normal("lengthscale", mode=2.0, std=0.7))
    assert kernel.lengthscale.item() == pytest.approx(2)
    assert kernel.lengthscale_prior.log_prob(torch.tensor([1.99, 2.0, 2.01])).argmax() == 1


def test_a_prior_that_has_been_moved_still_takes_a_stored_state():
    source, target = (RBFKernel(**log_normal("lengthscale", mode=mode, std=0.7)).double() for mode in (2, 9))
    target.load_state_dict(source.state_dict())
    expected = stats.lognorm(0.7, scale=2 * np.exp(0.7**2)).logpdf(3)
    assert target.lengthscale_prior.log_prob(torch.tensor(3.0)).item() == pytest.approx(expected)


def test_the_log_prior_of_a_model_is_scipys():
    inner = ScaleKernel(
        RBFKernel(ard_num_dims=2, **log_normal("lengthscale", mode=2.0, std=0.5)),
        **log_normal("outputscale", mode=0.25, std=1.5, floor=0.125),
    )
    kernel = ScaleKernel(inner, outputscale_prior=GammaPrior(2.0, 4.0)).double()
    log_prior = LogPrior(kernel)
    inner.base_kernel.lengthscale, inner.outputscale, kernel.outputscale = torch.tensor([1.0, 5.0]), 0.75, 1.5
    expected = (
        stats.lognorm(0.5, scale=2 * np.exp(0.5**2)).logpdf([1, 5]).sum()
        + stats.lognorm(1.5, scale=0.25 * np.exp(1.5**2)).logpdf(0.75)
        + stats.gamma(2, scale=1 / 4).logpdf(1.5)
    )
    assert log_prior.add_to(torch.tensor(7.0).double(), -2).item() == pytest.approx(7 - 2 * expected)
