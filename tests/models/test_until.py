"""Models of paths that are still running."""

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.means import LinearMean
from torch.testing import assert_close

from gpsig import pack
from gpsig.models import ExactPathGP
from gpsig.transforms import Lags, TimeGrid

rng = np.random.default_rng(0)
PATHS = rng.normal(size=(30, 8, 2)).cumsum(1)
Y = PATHS[:, -1, 0]
QUICK = {"steps": 3, "verbose": False}


def test_it_is_the_model_of_the_cut_paths():
    paths = [path[:length].round() for path, length in zip(PATHS, rng.integers(2, 9, 30), strict=True)]
    facts = rng.choice(["A", "B"], 30)
    targets = pd.DataFrame(PATHS[:, -1], columns=["u", "v"])
    model = ExactPathGP(paths, targets, covariates=facts, transform=Lags(1)).fit(**QUICK)
    before = model.predict(paths, covariates=facts)
    early = model.until(4, **QUICK)
    cut = [path[:5] for path in paths]
    expected = (
        ExactPathGP(cut, targets, covariates=facts, transform=Lags(1)).fit(**QUICK).predict(cut, covariates=facts)
    )
    assert_close(early.predict(cut, covariates=facts), expected)
    assert_close(early.predict(paths, covariates=facts), expected)
    assert_close(early(early.pack(paths, covariates=facts)).mean, expected[0])
    assert_close(model.predict(paths, covariates=facts), before)


def test_no_later_value_shows_through_a_gap():
    paths = PATHS.copy()
    paths[:, [1, 3, 4, 5], 1] = np.nan
    early = ExactPathGP(paths, Y).until(4, **QUICK)
    expected = ExactPathGP(paths[:, :5], Y).fit(**QUICK).predict(paths[:3, :5])
    assert_close(early.predict(paths[:3]), expected)
    assert_close(early.until(3, **QUICK).train_inputs[0], ExactPathGP(paths[:, :4], Y).train_inputs[0])


def test_times_and_dates():
    hours = 0.1 * np.arange(8)
    expected = ExactPathGP(PATHS[:, :4], Y, times=hours[:4]).fit(**QUICK).predict(PATHS[:3, :4], times=hours[:4])
    early = ExactPathGP(PATHS, Y, times=hours).until(0.3, **QUICK)
    assert_close(early.predict(PATHS[:3], times=hours), expected)
    assert_close(early(pack(PATHS[:3], times=hours)).mean, expected[0])
    dates = pd.date_range("2020", periods=8, freq="6min")
    dated = ExactPathGP(PATHS, Y, times=dates)
    assert_close(dated.until(pd.Timedelta("20min"), **QUICK).predict(PATHS[:3], times=dates), expected)
    for time in 1200, dates[3]:
        with pytest.raises(ValueError, match="duration"):
            dated.until(time)


def test_the_rest_of_a_random_walk_is_its_noise():
    paths = rng.normal(size=(600, 10)).cumsum(1)
    known = FixedNoiseGaussianLikelihood(torch.full((120,), 1e-4))
    for likelihood in None, known:
        early = ExactPathGP(paths[:120], paths[:120, -1], likelihood=likelihood).until(5, steps=25, verbose=False)
        mean, variance = early.predict(paths[120:], observation_noise=True)
        assert variance.median().item() == pytest.approx(4, rel=0.35)
        assert np.mean((mean.numpy() - paths[120:, 5]) ** 2) < 0.8


def test_what_is_refused():
    model = ExactPathGP(PATHS, Y)
    with pytest.raises(ValueError, match="Path 0 has reached only step 3, counting from 0"):
        model.until(4, **QUICK).predict(PATHS[:1, :4])
    for time in -1, 2.5:
        with pytest.raises(ValueError, match="step number"):
            model.until(time)
    with pytest.raises(ValueError, match="Path 0 starts after"):
        ExactPathGP(PATHS, Y, times=np.arange(5, 13)).until(2)
    late = PATHS.copy()
    late[7, :4, 1] = np.nan
    with pytest.raises(ValueError, match="Path 7 has no value in channel 1"):
        ExactPathGP(late, Y, depth=2).until(3)
    for options in {"transform": TimeGrid(8)}, {"mean_module": LinearMean(16)}:
        with pytest.raises(ValueError, match="Cut the paths yourself"):
            ExactPathGP(PATHS, Y, **options).until(3)


def test_an_aborted_run_does_not_let_an_early_path_through():
    hours = [np.arange(2.0), *[np.arange(8.0)] * 29]
    early = ExactPathGP([PATHS[0, :2], *PATHS[1:]], Y, times=hours).until(5, **QUICK)
    with pytest.raises(ValueError, match="has reached only time 3"):
        early.predict(PATHS[:1, :4], times=np.arange(4))
    assert early.train()(*early.train_inputs).mean.shape == (30,)


def test_a_cut_model_cannot_see_further():
    early = ExactPathGP(PATHS, Y).until(4, **QUICK)
    with pytest.raises(ValueError, match="Call until on the full model"):
        early.until(5)
    assert_close(early.until(2, **QUICK).train_inputs[0], pack(PATHS[:, :3]))
