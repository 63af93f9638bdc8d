"""Forecasts from overlapping windows of one series, tested on other series."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from sklearn.linear_model import LinearRegression
from sklearn.metrics import root_mean_squared_error as rmse

from tests.support.estimator_data import classifier, coverage, ramps, regressor, through_inducing

WINDOW = 12
VIEWS = ["ending", "profile", "size"]


def autoregressions(seed, coefficient=0.9):
    """`(201, 160)`: independent series with innovations of variance 1."""
    return lfilter([1], [1, -coefficient], np.random.default_rng(seed).normal(size=(201, 200)))[:, 40:]


def split(series, ahead=1):
    """The first series' windows and their targets, then one window of each other series and its target."""
    train = sliding_window_view(series[0], WINDOW + ahead)
    return train[:, :WINDOW], train[:, -1], series[1:, :WINDOW], series[1:, WINDOW + ahead - 1]


@pytest.mark.parametrize("ahead", [1, 10])
def test_forecasts_are_as_good_as_the_last_value_and_their_intervals_hold(ahead):
    ratios, coverages = [], []
    for seed in range(4):
        paths, targets, new, truth = split(autoregressions(seed), ahead)
        model = regressor(views=VIEWS).fit(paths, targets)
        ratios.append(rmse(truth, model.predict(new)) / rmse(truth, new[:, -1]))
        coverages.append(coverage(model, new, truth))
    assert np.mean(ratios) < 1.08
    assert max(ratios) < 1.2
    assert 0.85 < np.mean(coverages) < 0.95


def test_a_random_walk_is_forecast_about_as_well_as_by_least_squares_on_the_last_value():
    """From one short walk, that slope comes out below 1, so neither is as good as repeating the value."""
    ratios = []
    for seed in range(3):
        paths, targets, new, truth = split(autoregressions(seed, coefficient=1))
        linear = LinearRegression().fit(paths[:, -1:], targets).predict(new[:, -1:])
        ratios.append(rmse(truth, regressor(views=VIEWS).fit(paths, targets).predict(new)) / rmse(truth, linear))
    assert np.mean(ratios) < 1.08
    assert max(ratios) < 1.2


def test_the_default_views_and_gradient_steps_forecast_as_well(monkeypatch):
    paths, targets, new, truth = split(autoregressions(0))
    model = regressor(views=None, steps=2).fit(paths[:80], targets[:80])
    assert rmse(truth, model.predict(new)) < 1.08 * rmse(truth, new[:, -1])


def test_the_views_still_learn_what_no_line_can():
    series = np.random.default_rng(0).uniform(0.1, 0.9, (201, 150))
    for step in range(1, 150):
        series[:, step] = 3.9 * series[:, step - 1] * (1 - series[:, step - 1])
    paths, targets, new, truth = split(series)
    linear = LinearRegression().fit(paths, targets).predict(new)
    assert rmse(truth, regressor(views=VIEWS).fit(paths, targets).predict(new)) < 0.25 * rmse(truth, linear)


@pytest.mark.parametrize("most_exact", [8000, 100])
def test_a_forecast_follows_a_trend_in_one_of_several_channels_and_survives_saving(monkeypatch, tmp_path, most_exact):
    through_inducing(monkeypatch, most_exact, 64)
    series = autoregressions(0)[:3].T
    series[:, 0] = (0.5 + np.random.default_rng(1).normal(size=160)).cumsum()
    paths, targets = sliding_window_view(series[:-1], (WINDOW, 3))[:, 0], series[WINDOW:, 0]
    dose = np.arange(len(paths))[:, None] % 3
    model = regressor(views=VIEWS).fit(paths[:120], targets[:120], covariates=dose[:120])
    mean, std = model.predict(paths[120:], return_std=True, covariates=dose[120:])
    assert rmse(targets[120:], mean) < 1.1 * rmse(targets[120:], paths[120:, -1, 0])
    assert_allclose(std, 1, rtol=0.5)
    assert model.view_weights_["last point"] > 0.9
    model.save(tmp_path / "model.pt")
    loaded = model.load(tmp_path / "model.pt")
    assert_allclose(loaded.predict(paths[120:], return_std=True, covariates=dose[120:]), (mean, std), atol=1e-6)


def test_a_classifier_is_nearly_as_accurate_as_the_best_rule():
    shortfalls = []
    for seed in range(3):
        paths, targets, new, truth = split(autoregressions(seed))
        accuracy = classifier(views=VIEWS).fit(paths, targets > 0).score(new, truth > 0)
        shortfalls.append(np.mean((new[:, -1] > 0) == (truth > 0)) - accuracy)
    assert np.mean(shortfalls) < 0.02


def test_wild_values_in_another_channel_leave_the_forecast_alone():
    series = autoregressions(0)[:2].T
    series[[40, 90], 1] = 1e30
    paths, targets = sliding_window_view(series[:-1], (WINDOW, 2))[:, 0], series[WINDOW:, 0]
    predicted = regressor(views=VIEWS).fit(paths[:110], targets[:110]).predict(paths[110:])
    assert rmse(targets[110:], predicted) < 1.1 * rmse(targets[110:], paths[110:, -1, 0])


def test_windows_are_shown_and_get_the_line_if_their_ending_is_seen():
    paths, targets, _, _ = split(autoregressions(0)[:, :60])
    in_stretches = regressor(views=["ending"]).fit(paths, targets, groups=np.arange(48) // 12)
    assert in_stretches.relatives_.are_windows
    assert in_stretches.view_weights_["last point"] > 0.9
    blind = regressor(views=["shape outline"]).fit(paths, targets)
    assert blind.relatives_.kind == "windows"
    assert list(blind.view_weights_) == ["shape"]
    assert regressor(views=["ending"]).fit(*ramps()).relatives_ is None
