"""The exact model on paths that are not independent."""

import numpy as np
import pytest
import torch
from gpytorch.constraints import Interval
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from numpy.lib.stride_tricks import sliding_window_view
from scipy.signal import lfilter
from torch.testing import assert_close

from gpsig.gp.held_out import EFFECTIVE_PARAMETERS
from gpsig.models import ExactPathGP
from tests.support.path_data import LONE_SIGNATURE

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
    prior = model.forward(model.train_inputs[0].clone())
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
    monkeypatch.setattr("gpsig.gp.held_out.ENTRIES_AT_ONCE", 1)
    assert_close(KINDS["missing targets"]().fit(steps=4, verbose=False).predict(PATHS), at_once)


def test_a_group_for_each_path_is_the_plain_model():
    plain, alone = (ExactPathGP(PATHS, GAPS, groups=each).fit(steps=3, verbose=False) for each in (None, range(18)))
    assert_close(alone.predict(PATHS), plain.predict(PATHS), rtol=0, atol=0)


def test_groups_go_with_the_paths_that_they_were_given_for():
    model = KINDS["one output"]()
    model.set_train_data(model.train_inputs[0][:9], model.train_targets[:9], strict=False)
    assert model.groups is None
    assert model.leave_one_out()[0].shape == (9,)


def coverage(model, paths, targets):
    mean, variance = model.predict(paths, observation_noise=True)
    return (abs(mean.numpy() - targets) < 1.645 * variance.sqrt().numpy()).mean()


def autoregressive(rng, count, length):
    return lfilter([1], [1, -0.9], rng.normal(size=(count, length + 100)))[:, 100:]


def test_windows_forecast_new_series_as_well_as_the_last_value_and_honestly():
    found = []
    for rng in map(np.random.default_rng, range(3)):
        windows, new = sliding_window_view(autoregressive(rng, 1, 215)[0], 16), autoregressive(rng, 400, 16)
        model = ExactPathGP(windows[:, :10], windows[:, [10, 15]]).fit(steps=25, verbose=False)
        errors = model.predict(new[:, :10])[0].numpy() - new[:, [10, 15]]
        gain = np.linalg.norm(errors) / np.linalg.norm(new[:, [9]] - new[:, [10, 15]])
        found.append([gain, coverage(model, new[:, :10], new[:, [10, 15]])])
    gain, covered = np.mean(found, 0)
    assert gain < 1
    assert 0.85 < covered < 0.95


@pytest.mark.parametrize("options", [{}, LONE_SIGNATURE])
def test_jittered_copies_do_not_pass_for_a_noiseless_target(options):
    rng = np.random.default_rng(1)
    paths = rng.normal(size=(440, 6, 2)).cumsum(1)
    targets = paths[:, -1, 0] + rng.normal(0, 1.5, 440)
    copies = paths[:40].repeat(3, 0) + rng.normal(0, 0.02, (120, 6, 2))
    model = ExactPathGP(copies, targets[:40].repeat(3), **options).fit(verbose=False)
    assert model.predict(paths[40:], observation_noise=True)[1].median() > 2  # the noise is 2.25
    if options:  # in a sum of views, a rough part may hold the noise that copies share
        assert model.likelihood.variance.item() > 1
    assert coverage(model, paths[40:], targets[40:]) > 0.82


def test_prefixes_of_seven_batches_give_honest_intervals():
    covered = []
    for seed in range(4):
        batches = np.random.default_rng(seed).normal(size=(207, 24)).cumsum(1)
        prefixes = [batch[:length] for batch in batches[:7] for length in range(10, 20)]
        model = ExactPathGP(prefixes, batches[:7, -1].repeat(10)).fit(verbose=False)
        covered.append(coverage(model, batches[7:, :15], batches[7:, -1]))
    assert np.mean(covered) > 0.75


def test_a_grid_of_onsets_and_rates_is_fitted_as_independent_paths():
    rng = np.random.default_rng(3)
    onset, rate = rng.permutation([(onset, rate) for onset in range(8, 32) for rate in (0.3, 0.6, 1.2)]).T
    paths = 1 / (1 + np.exp(-(np.arange(40) - onset[:, None]) * rate[:, None]))
    targets = np.sin(onset / 3) + 2 * rate + rng.normal(0, 0.05, 72)
    plain, alone = (ExactPathGP(paths, targets, groups=each).fit(steps=2, verbose=False) for each in (None, range(72)))
    assert_close(plain.predict(paths), alone.predict(paths))


def test_widening_keeps_the_means_and_does_not_pile_up(monkeypatch):
    wide = KINDS["missing targets"]().fit(steps=30, verbose=False)
    monkeypatch.setattr("gpsig.models.exact.training.widen", lambda *arguments: None)
    plain = KINDS["missing targets"]().fit(steps=30, verbose=False)
    monkeypatch.undo()
    mean, variance = wide.predict(PATHS[:, :4], observation_noise=True)
    plain_mean, plain_variance = plain.predict(PATHS[:, :4], observation_noise=True)
    assert_close(mean, plain_mean)
    assert (variance > plain_variance).all()
    again = wide.fit(steps=1, verbose=False).fit(steps=1, verbose=False).predict(PATHS[:, :4], observation_noise=True)
    assert (again[1] / variance).max() < 1 + EFFECTIVE_PARAMETERS / 18


def test_widening_respects_bounded_and_frozen_parameters():
    likelihood = GaussianLikelihood(noise_constraint=Interval(1e-3, 0.1))
    model = ExactPathGP(PATHS, ENDS[:, 0], groups=GROUPS, likelihood=likelihood, **LONE_SIGNATURE)
    before = model.covar_module.outputscale.item()
    model.covar_module.raw_outputscale.requires_grad_(False)
    model.fit(steps=5, verbose=False)
    assert model.covar_module.outputscale.item() == before
    assert 0.09 < model.likelihood.noise.item() < 0.1


WINDOWS = sliding_window_view(autoregressive(np.random.default_rng(0), 1, 41)[0], 12)


def test_a_model_of_windows_is_saved_whole_and_ignores_padding(tmp_path):
    covariates = np.arange(30)[:, None] % 3 * 1.0
    model = ExactPathGP(WINDOWS[:, :11], WINDOWS[:, 11], covariates=covariates).fit(steps=3, verbose=False)
    model.save(tmp_path / "model.pt")
    together = ExactPathGP.load(tmp_path / "model.pt").predict([WINDOWS[0, :5], WINDOWS[1]], covariates=covariates[:2])
    assert_close(together[0][:1], model.predict([WINDOWS[0, :5]], covariates=covariates[:1])[0])


def test_a_stored_state_decides_whether_there_is_a_term_for_windows(monkeypatch):
    with_term = ExactPathGP(WINDOWS[:, :11], WINDOWS[:, 11]).fit(steps=3, verbose=False)
    monkeypatch.setattr("gpsig.models.defaults.are_windows", lambda paths: False)
    without = ExactPathGP(WINDOWS[:, :11], WINDOWS[:, 11]).fit(steps=3, verbose=False)
    model = ExactPathGP(WINDOWS[:, :11], WINDOWS[:, 11])
    for stored in (with_term, without):
        model.load_state_dict(stored.state_dict())
        assert_close(model.predict(WINDOWS), stored.predict(WINDOWS))
