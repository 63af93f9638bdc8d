"""The pictures for a report show the models' own numbers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from gpsig import SignatureGPClassifier, SignatureGPRegressor, plots
from gpsig.models import ExactPathGP, RunningPathGP

PATHS = np.random.default_rng(0).normal(size=(50, 8, 2)).cumsum(1)
ENDS = pd.DataFrame(PATHS[:, -1], columns=["a", "b"])


@pytest.mark.parametrize("estimator", [False, True])
def test_predicted_against_measured_marks_the_misses(estimator):
    if estimator:
        model = SignatureGPRegressor(views=["ending"]).fit(PATHS[:40], ENDS[:40])
    else:
        model = ExactPathGP(PATHS[:40], ENDS[:40], views=["ending"]).fit(verbose=False)
    measured = ENDS[40:].copy()
    measured.iloc[:2, 1] = [np.nan, 50]
    ax = plots.plot_predictions(model, PATHS[40:], measured, output=1)
    inside, outside = (bars[0].get_xydata() for bars in ax.containers)
    assert_allclose(inside, PATHS[42:, -1, [1, 1]], atol=0.02)
    assert_allclose(outside, [[50, PATHS[41, -1, 1]]], atol=0.02)
    assert "8 of 9 inside" in ax.get_title()


def test_a_classifier_is_sent_to_its_own_plot():
    classifier = SignatureGPClassifier(views=["ending"], steps=0).fit(PATHS, ENDS["a"] > 0)
    with pytest.raises(ValueError, match="plot_reliability"):
        plots.plot_predictions(classifier, PATHS, ENDS["a"] > 0)
    assert plots.plot_effects(classifier, PATHS[0]).images[0].norm.vmax >= 2


def test_a_small_effect_looks_small():
    model = ExactPathGP(PATHS, ENDS["a"], views=["ending"]).fit(verbose=False)
    usual = PATHS.mean(0) + 0.05
    (image,) = plots.plot_effects(model, usual, stretches=4).images
    assert_allclose(image.get_array(), model.explain([usual], stretches=4, by_channel=True)[0].T)
    assert image.norm.vmax == pytest.approx(ENDS["a"].std(ddof=0))


def test_a_running_path_is_drawn_in_its_own_time_and_shaded_from_its_fault():
    when = pd.date_range("2025", periods=8, freq="h", name="when")
    logs = [pd.DataFrame(path, when, ["flow", "pH"]) for path in PATHS]
    model = RunningPathGP(logs[1:], ENDS["a"][1:].to_numpy(), times="when", views=["ending"], prefixes=100)
    logs[0].iloc[5:, 1] += 100
    ax = plots.plot_running(model, logs[0], truth=1.5)
    assert_allclose(ax.lines[0].get_xydata().T, [np.arange(8), model.predict(logs[:1])[0][0]])
    (shade,) = ax.patches
    assert (shade.get_x(), shade.get_width(), shade.get_label()) == (4.5, 2.5, "alarm: pH")
    assert ax.get_xlabel() == "hours since the start"
    with pytest.raises(ValueError, match="truth has 3 values"):
        plots.plot_running(model, logs[0], truth=[1, 2, 3])
    with pytest.raises(ValueError, match="use plot_running"):
        plots.plot_effects(model, logs[0])
    with pytest.raises(ValueError, match="needs a RunningPathGP"):
        plots.plot_running(ExactPathGP(PATHS, ENDS["a"]), PATHS[0])


def test_one_outputs_targets_are_not_scored_against_anothers_predictions():
    paths = np.random.default_rng(0).normal(size=(10, 4, 2))
    model = ExactPathGP(paths, paths[:, -1], views=["ending"])
    with pytest.raises(ValueError, match="2 outputs"):
        plots.plot_predictions(model, paths, paths[:, -1, 1])
    assert sum(bar.get_width() for bar in plots.plot_relevance(model).patches) == pytest.approx(1)
