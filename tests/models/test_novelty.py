"""P-values for unusual paths, and effects by channel and phase."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpsig import SignatureGPRegressor
from gpsig.models import ExactPathGP, VariationalPathGP


def batches(count, rng):
    """Two sensors of one load, and a third of something else."""
    load = rng.normal(size=(count, 1)) + rng.normal(size=(count, 30)).cumsum(1) / 5
    other = rng.normal(size=(count, 30)).cumsum(1)
    return np.stack([load, 50 + 10 * load, other], -1) + rng.normal(size=(count, 30, 3)) * [0.05, 0.5, 0.1]


@pytest.mark.parametrize("count", [40, 150])
def test_about_one_usual_path_in_twenty_falls_under_five_per_cent(count):
    rng = np.random.default_rng(count)
    values = np.concatenate(
        [
            ExactPathGP(batches(count, rng), np.arange(count), views=["start"]).novelty(batches(100, rng))
            for _ in range(12)
        ]
    )
    assert np.mean(values < 0.05) == pytest.approx(0.05, abs=0.035)
    assert np.mean(values < 0.5) == pytest.approx(0.5, abs=0.12)


@pytest.mark.parametrize("kind", [ExactPathGP, VariationalPathGP, SignatureGPRegressor])
@pytest.mark.parametrize("fault", ["held", "missing", "drifting"])
def test_a_faulty_sensor_is_named_though_the_target_does_not_need_it(kind, fault):
    paths = batches(100, np.random.default_rng(0))
    training, faulty = paths[:60], paths[60:]
    drift = np.linspace(0, 15, 20)  # of little more than the sensor's usual spread
    faulty[:, 10:, 1] = {"held": faulty[:, 9:10, 1], "missing": np.nan, "drifting": faulty[:, 10:, 1] + drift}[fault]
    if kind is SignatureGPRegressor:
        model = kind(views=["ending"], steps=0).fit(training, training[:, -1, 2])
    else:
        model = kind(training, training[:, -1, 2], views=["ending"])
    by_channel = np.asarray(model.novelty(faulty, by_channel=True))
    assert_allclose(model.novelty(faulty), by_channel.min(1))
    assert np.mean(by_channel.min(1) < 0.05) > 0.9
    # Of two sensors that disagree, either may be the one that drifts.
    assert np.mean(np.isin(by_channel.argmin(1), [0, 1] if fault == "drifting" else [1])) > 0.9


def test_copies_do_not_make_usual_paths_novel():
    rng = np.random.default_rng(0)
    paths = batches(40, rng).repeat(3, axis=0)
    assert (
        ExactPathGP(paths, paths[:, -1, 0], views=["start"]).novelty(batches(200, rng)) < 0.05
    ).double().mean() < 0.15


def test_two_paths_are_too_few():
    with pytest.raises(ValueError, match="at least three"):
        ExactPathGP([[0, 1], [0, 2]], [1, 2]).novelty([[0, 3]])


def test_effects_find_the_channel_and_the_phase_in_which_running_warm_matters():
    rng = np.random.default_rng(0)
    paths = rng.normal(size=(60, 1, 2)) + rng.normal(size=(60, 24, 2)).cumsum(1) / 7
    model = ExactPathGP(paths, paths[:, 8:12, 1].mean(1), views=["profile", "quantiles"]).fit(verbose=False)
    warm = paths.mean(0)[None] + 1.5
    expected = np.zeros((1, 6, 2))
    expected[0, 2, 1] = 1.5
    assert_allclose(model.explain(warm, by_channel=True), expected, atol=0.15)
    difference = model.predict(warm)[0] - model.predict(warm - 1.5)[0]
    assert_allclose(model.explain(warm).sum(1), difference, atol=0.01)


def test_a_training_path_is_compared_with_the_others():
    paths = np.random.default_rng(0).normal(50, 1, (100, 20, 3))
    paths[7, 10:, 1] = -999
    values = ExactPathGP(paths, paths[:, 0, 0], covariates=paths[:, 1, 0]).novelty(paths, by_channel=True).cpu()
    assert values[7, 1] < 1e-6 and values[7].argmin() == 1
    ranks = np.sort(values.amin(1).numpy())
    np.testing.assert_allclose(ranks[1:], np.arange(2, 101) / 100, rtol=1e-6)
