"""Every sample counts, related paths do not vouch for each other, and confidence falls with distance."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.support.estimator_data import classifier, coverage, ramps, regressor, through_inducing, tones, waves


def test_a_path_that_came_hundreds_of_times_is_evidence():
    rng = np.random.default_rng(0)
    busy = rng.poisson(0.4, (120, 20))
    paths, labels = np.r_[np.zeros((300, 20)), busy[:80]], np.r_[np.zeros(300), np.arange(80) % 2]
    model = classifier(views=None).fit(paths, labels)
    assert model.predict_proba(paths[:1])[0, 0] > 0.9
    assert model.predict_proba(busy[80:])[:, 0].mean() == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("times", [np.arange(60) // 20, np.arange(60) // 20 * 3600 + np.arange(60) % 20])
def test_tied_and_bursty_times_keep_a_pitch(times):
    paths, pitch = tones(80, 60)
    model = classifier(views=None).fit(paths[:30], pitch[:30] > 0.6, times=times)
    assert model.score(paths[30:], pitch[30:] > 0.6, times=times) > 0.85


def test_a_spike_in_every_path_keeps_its_height():
    rng = np.random.default_rng(0)
    paths, height = rng.normal(0, 0.01, (80, 200)), rng.uniform(1, 10, 80)
    paths[np.arange(80), rng.integers(200, size=80)] += height
    assert regressor(views=["quantiles", "size"]).fit(paths[:50], height[:50]).score(paths[50:], height[50:]) > 0.99


def test_both_shape_and_size_are_seen_across_six_decades():
    paths, pitch = tones(160, 40)
    decades = np.random.default_rng(1).uniform(-4, 2, 160)
    paths *= 10 ** decades[:, None]
    labels = (pitch > 0.6) + 2 * (decades > -1)
    assert classifier(views=None).fit(paths[:80], labels[:80]).score(paths[80:], labels[80:]) > 0.8


def test_jittered_copies_leave_the_intervals_honest():
    paths, change = ramps(330, noise=0.5)
    copies = paths[:30].repeat(3, axis=0) + np.random.default_rng(1).normal(0, 0.002, (90, 10))
    assert coverage(regressor().fit(copies, change[:30].repeat(3)), paths[30:], change[30:]) > 0.82


@pytest.mark.parametrize("most_exact", [8000, 100])
def test_groups_calibrate_for_a_new_group(monkeypatch, most_exact):
    through_inducing(monkeypatch, most_exact, 96)
    rng = np.random.default_rng(0)
    groups = np.arange(800) // 8
    # A patient's recordings are alike, and their target has nothing to do with them.
    paths = rng.normal(size=(100, 12))[groups] + rng.normal(0, 0.6, (800, 12))
    targets = rng.normal(size=100)[groups] + rng.normal(0, 0.05, 800)
    model = regressor(views=["profile"]).fit(paths[:320], targets[:320], groups=groups[:320])
    assert coverage(model, paths[320:], targets[320:]) > 0.82
    assert model.score(paths[320:], targets[320:]) > -0.3


def test_paths_like_none_in_training_get_the_classes_shares_and_the_targets_spread():
    paths, pitch = tones(100, 30)
    strange = np.r_[np.zeros((1, 30)), 100 * np.random.default_rng(1).normal(size=(4, 30)).cumsum(1)]
    is_high = pitch > 0.68
    model = classifier(views=None).fit(paths[:50], is_high[:50])
    assert_allclose(model.predict_proba(strange)[:, 1], is_high[:50].mean(), atol=0.1)
    assert model.predict_proba(paths[50:]).max(1).mean() > 0.85
    model = regressor(views=None).fit(paths[:50], pitch[:50])
    assert model.predict(strange, return_std=True)[1].min() > 0.9 * pitch[:50].std()
    assert model.predict(paths[50:], return_std=True)[1].mean() < 0.3 * pitch.std()


def test_half_finished_paths_get_little_confidence_and_longer_ones_keep_it():
    paths, pitch = tones(70, 120)
    model = classifier(views=["spectrum", "shape energy"]).fit(paths[:40, :60], pitch[:40] > np.median(pitch[:40]))
    assert model.predict_proba(paths[40:, :30]).max() < 0.7
    assert model.predict_proba(paths[40:]).max(1).mean() > 0.85


@pytest.mark.parametrize(("count", "decades"), [(140, (-3, -3)), (500, (-3, -3)), (140, (-4, -1))])
def test_nearly_idle_paths_do_not_set_the_intervals_of_active_ones(tmp_path, count, decades):
    rng = np.random.default_rng(1)
    active, pitch = tones(260, 30)
    targets = pitch + rng.normal(0, 0.1, 260)
    idle = rng.normal(size=(count + 100, 30)) * 10 ** rng.uniform(*decades, (count + 100, 1))
    model = regressor(views=["profile", "spectrum", "size"])
    model.fit(np.r_[active[:60], idle[:count]], np.r_[targets[:60], np.zeros(count)]).save(tmp_path / "model.pt")
    model = model.load(tmp_path / "model.pt")
    assert coverage(model, active[60:], targets[60:]) > 0.85
    assert np.median(model.predict(active[60:], return_std=True)[1]) < 0.2
    assert coverage(model, idle[count:], 0) > 0.8
    assert np.median(model.predict(idle[count:], return_std=True)[1]) < 0.01


@pytest.mark.parametrize("most_exact", [8000, 100])
def test_where_the_noise_differs_between_paths_each_outputs_intervals_hold_overall(monkeypatch, most_exact):
    through_inducing(monkeypatch, most_exact, 64)
    rng = np.random.default_rng(0)
    is_high = np.arange(1600) % 3 == 0
    paths = rng.normal(size=(1600, 6)) + 5 * is_high[:, None]
    targets = np.where(np.c_[is_high, ~is_high], 1, 0.1) * rng.normal(size=(1600, 2))
    gappy = np.where(rng.random((600, 2)) < 0.2, np.nan, targets[:600])
    model = regressor(views=["profile"]).fit(paths[:600], gappy)
    assert_allclose(coverage(model, paths[600:], targets[600:]), 0.9, atol=0.07)


def test_an_output_from_one_path_or_one_group_is_refused():
    paths, change = ramps(20)
    with pytest.raises(ValueError, match="Output 1 is known for only 1 sample"):
        regressor().fit(paths, np.c_[change, np.where(np.arange(20) == 3, change, np.nan)])
    with pytest.raises(ValueError, match="y is known for only 1 sample"):
        regressor().fit(paths, change, sample_weight=np.arange(20) == 3)
    with pytest.raises(ValueError, match="Output 0 is known in only one group"):
        regressor().fit(paths, np.c_[np.where(np.arange(20) < 5, change, np.nan), change], groups=np.arange(20) // 5)


def test_classes_that_are_single_groups_are_refused_or_left_out_of_the_calibration():
    paths, labels = waves(90)
    with pytest.raises(ValueError, match=r"classes \[0, 1, 2\] lies in a single group"):
        classifier().fit(paths, labels, groups=labels)
    groups = np.where(labels == 0, -1, np.arange(90) // 6)
    model = classifier().fit(paths[:60], labels[:60], groups=groups[:60])
    assert model.predict_proba(paths[60:])[np.arange(30), labels[60:]].mean() > 0.85
