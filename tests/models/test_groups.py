"""The exact model on paths that are not independent."""

import numpy as np
import pytest
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch.testing import assert_close

from gpsig.models import ExactPathGP

RNG = np.random.default_rng(0)
PATHS = RNG.normal(size=(18, 5, 2)).cumsum(1)
ENDS = PATHS[:, -1] + RNG.normal(size=(18, 2))
GAPS = np.where(np.arange(36).reshape(18, 2) % 7 == 0, np.nan, ENDS)
GROUPS = np.array(list("abacabbcddadeabcfa"))
KINDS = {
    "one output": lambda: ExactPathGP(PATHS, ENDS[:, 0], groups=GROUPS),
    "missing targets": lambda: ExactPathGP(PATHS, GAPS, groups=GROUPS),
    "known noise": lambda: ExactPathGP(
        PATHS, ENDS[:, 0], groups=GROUPS, likelihood=FixedNoiseGaussianLikelihood(torch.linspace(0.5, 2, 18).double())
    ),
    "conditioned": lambda: ExactPathGP(PATHS[:16], GAPS[:16], groups=GROUPS[:16]).condition_on_observations(
        PATHS[16:], GAPS[16:], noise=[[0.5, 0.2]]
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_group_is_left_out_whole(kind):
    model = KINDS[kind]().fit(steps=3, verbose=False)
    mean, variance = model.leave_one_out()
    in_group = torch.tensor(GROUPS == "b")

    # The joint prior of the observations, conditioned by hand on the other groups.
    outputs = model.num_outputs
    prior = model.forward(model.train_inputs[0])
    if kind == "conditioned":
        noise = [model.likelihood.covariance] * 16 + [torch.tensor([0.5, 0.2]).double().diag()] * 2
        by_path = torch.arange(36).view(2, 18).T.flatten()
        covariance = prior.covariance_matrix[by_path][:, by_path] + torch.block_diag(*noise)
    else:
        by_path = torch.arange(18 * outputs).view(outputs, 18).T.flatten()
        covariance = model.likelihood(prior).covariance_matrix[by_path][:, by_path]
    residuals = (model.train_targets - prior.mean).flatten()
    held = in_group.repeat_interleave(outputs) & ~residuals.isnan()
    known = ~in_group.repeat_interleave(outputs) & ~residuals.isnan()
    gain = torch.linalg.solve(covariance[known][:, known], covariance[known][:, held]).T
    assert_close(mean.flatten()[held], prior.mean.flatten()[held] + gain @ residuals[known])
    assert_close(variance.flatten()[held], (covariance[held][:, held] - gain @ covariance[known][:, held]).diagonal())


def test_outputs_taken_a_few_at_a_time_give_the_same_fit(monkeypatch):
    at_once = KINDS["missing targets"]().fit(steps=4, verbose=False).predict(PATHS)
    monkeypatch.setattr("gpsig.models.held_out.ENTRIES_AT_ONCE", 1)
    assert_close(KINDS["missing targets"]().fit(steps=4, verbose=False).predict(PATHS), at_once)


def test_a_group_for_each_path_is_the_plain_model():
    plain, alone = (ExactPathGP(PATHS, GAPS, groups=each).fit(steps=3, verbose=False) for each in (None, range(18)))
    assert_close(alone.predict(PATHS), plain.predict(PATHS), rtol=0, atol=0)


def test_groups_go_with_the_paths_that_they_were_given_for():
    model = KINDS["one output"]()
    model.set_train_data(model.train_inputs[0][:9], model.train_targets[:9], strict=False)
    assert model.groups is None
    assert model.leave_one_out()[0].shape == (9,)
