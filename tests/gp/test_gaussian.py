import math

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch.testing import assert_close

from gpsig.gp import gaussian

RNG = np.random.default_rng(0)
FACTOR = torch.tensor(RNG.normal(size=(6, 9)))
COVARIANCE, RESIDUALS = FACTOR @ FACTOR.T, torch.tensor(RNG.normal(size=(6, 2)))
ROOT = gaussian.cholesky(COVARIANCE)


def test_the_marginal_likelihood_and_its_gradients():
    def density(factor, residuals):
        covariance = factor @ factor.T
        return gaussian.log_marginal_likelihood(covariance, residuals, gaussian.cholesky(covariance))

    expected = stats.multivariate_normal(cov=COVARIANCE).logpdf(RESIDUALS.T).sum()
    assert density(FACTOR, RESIDUALS) - 6 * math.log(2 * math.pi) == pytest.approx(expected)
    assert torch.autograd.gradcheck(density, (FACTOR.clone().requires_grad_(), RESIDUALS.clone().requires_grad_()))


@pytest.mark.parametrize("left_out", [0, 4])
def test_leave_one_out_is_conditioning_on_the_rest(left_out):
    errors, variance = gaussian.leave_one_out(ROOT, gaussian.whiten(ROOT, RESIDUALS))
    rest = torch.arange(6) != left_out
    weights = torch.linalg.solve(COVARIANCE[rest][:, rest], COVARIANCE[rest, left_out])
    assert_close(errors[left_out], RESIDUALS[left_out] - weights @ RESIDUALS[rest])
    assert_close(variance[left_out, 0], COVARIANCE[left_out, left_out] - weights @ COVARIANCE[rest, left_out])


def test_the_likeliest_mean_is_where_scipy_finds_it():
    normal = stats.multivariate_normal(cov=COVARIANCE)
    best = optimize.minimize_scalar(lambda mean: -normal.logpdf(RESIDUALS[:, 0].numpy() - mean)).x
    assert gaussian.likeliest_constant_mean(ROOT, RESIDUALS[:, 0]) == pytest.approx(best, abs=1e-6)
