"""The public likelihoods' methods, against values worked out by hand."""

import math

import pytest
import torch
from gpytorch.distributions import MultivariateNormal
from torch.distributions import Normal

from gpsig.models import MulticlassLikelihood, ScaledGaussianLikelihood


def test_scaled_gaussian_noise():
    assert ScaledGaussianLikelihood(torch.tensor([10.0, 20.0])).covariance.round().tolist() == [[5, 0], [0, 20]]
    likelihood = ScaledGaussianLikelihood(torch.tensor([10.0]))
    function = MultivariateNormal(torch.zeros(2), torch.eye(2))
    assert likelihood.marginal(function).variance.tolist() == pytest.approx([6, 6], abs=1e-4)
    assert likelihood.expected_log_prob(torch.arange(2), function).tolist() == pytest.approx([-1.82, -1.92], abs=0.005)
    assert likelihood.log_marginal(torch.zeros(2), function)[0].item() == pytest.approx(-math.log(12 * math.pi) / 2)
    likelihood.noise = 0.25
    assert likelihood.variance.item() == pytest.approx(25)


def test_a_softmax_is_less_sure_where_the_functions_are():
    likelihood = MulticlassLikelihood(2)
    assert likelihood.forward(torch.tensor([[3.0, 3.0]])).probs.tolist() == [[0.5, 0.5]]
    leaning = Normal(torch.tensor([2.0, 0.0]), torch.tensor([[0.01], [5.0]]))
    assert likelihood.marginal(leaning).probs[:, 0].tolist() == pytest.approx([0.9, 0.6], abs=0.05)
    even = Normal(torch.zeros(2), torch.tensor([[0.01], [1.0]]))
    labels = torch.tensor([1, 1])
    assert likelihood.log_marginal(labels, even).exp().tolist() == pytest.approx([0.5, 0.5], abs=0.005)
    assert likelihood.expected_log_prob(labels, even).tolist() == pytest.approx([-0.7, -0.9], abs=0.05)
