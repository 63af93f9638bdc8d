"""What the estimators learn from simulated data whose truth is known, and what that costs."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.signal import lfilter
from scipy.special import expit
from sklearn.metrics import log_loss

from gpsig import SignatureGPClassifier, plots
from gpsig.models import ExactPathGP
from gpsig.views.table import MODEL_VIEWS, REGRESSOR_VIEWS
from tests.support.estimator_data import classifier, ramps, regressor, through_inducing, waves


def bumps(count, seed):
    """Noise in three channels. Class 1 has a bump in the fourth sixth of channel 1."""
    paths, labels = np.random.default_rng(seed).normal(size=(count, 24, 3)), np.arange(count) % 2
    paths[:, 12:16, 1] += 5 * labels[:, None]
    return paths, labels


@pytest.fixture(scope="module")
def bump_finder():
    return classifier(views=["outline", "profile", "coarse energy"], steps=12).fit(*bumps(40, seed=0))


def test_the_defaults_tell_long_series_apart_by_pitch_and_by_a_shape_anywhere():
    rng, steps, labels = np.random.default_rng(0), np.arange(1100), np.arange(60) % 3
    paths = lfilter([1], [1, -0.7], rng.normal(size=(60, 1100)))
    paths += np.sin(np.where(labels == 1, 1.3, 1.1)[:, None] * steps + rng.uniform(0, 6, (60, 1)))
    for path in np.flatnonzero(labels == 2):
        start = rng.integers(1050)
        paths[path, start : start + 40] += np.linspace(0, 10, 40)
    assert SignatureGPClassifier(random_state=0).fit(paths[:30], labels[:30]).score(paths[30:], labels[30:]) >= 0.9


def test_probabilities_are_near_the_true_ones():
    paths, change = ramps(1500, noise=0)
    truth = expit(3 * change - 1.5)
    labels = np.random.default_rng(1).random(1500) < truth
    found = classifier().fit(paths[:600], labels[:600]).predict_proba(paths[600:])[:, 1]
    assert abs(found.mean() - truth[600:].mean()) < 0.04
    assert np.abs(found - truth[600:]).mean() < 0.08
    assert log_loss(labels[600:], found) < log_loss(labels[600:], truth[600:]) + 0.05


@pytest.mark.parametrize("most_exact", [8000, 200])
def test_intervals_hold_their_share_whether_exact_or_variational(monkeypatch, most_exact):
    through_inducing(monkeypatch, most_exact, 96)
    paths, targets = ramps(2000, noise=0.3)
    model = regressor().fit(paths[:1200], targets[:1200])
    mean, std = model.predict(paths[1200:], return_std=True)
    assert np.sqrt(np.mean((mean - targets[1200:]) ** 2)) < 0.35
    assert 0.85 < np.mean(np.abs(mean - targets[1200:]) < 1.645 * std) < 0.95


def test_each_of_several_targets_keeps_its_units():
    paths, change = ramps(100, noise=0.02)
    targets = np.c_[change, 1e6 * paths.mean(1)]
    model = regressor().fit(paths[:70], targets[:70])
    mean, std = model.predict(paths[70:], return_std=True)
    assert (np.abs(mean - targets[70:]).mean(0) < 0.2 * targets.std(0)).all()
    assert 1e4 < std[0, 1] / std[0, 0] < 1e7
    assert model.explain(paths[:2], stretches=3).shape == (2, 3, 2)


@pytest.mark.parametrize("views", [MODEL_VIEWS, REGRESSOR_VIEWS, ["path"], ["ending", "fine peaks"]])
@pytest.mark.parametrize("kind", ["plain", "ragged", "times", "covariates", "outputs", "groups"])
def test_given_the_same_views_the_regressor_is_the_exact_model(views, kind):
    rng = np.random.default_rng(0)
    paths = list(rng.normal(size=(24, 30, 2)).cumsum(1))
    targets = np.array([path[-1] for path in paths])
    targets[::5, 1] = np.nan
    targets = targets if kind == "outputs" else targets[:, 0]
    if kind == "ragged":
        paths = [path[: 4 + position] for position, path in enumerate(paths)]
    beside = {
        "times": {"times": np.r_[0, rng.uniform(1, 2, 29).cumsum()]},
        "covariates": {"covariates": rng.choice(["a", "b"], 24)},
    }.get(kind, {})
    groups = np.arange(24) // 2 if kind == "groups" else None
    if views == ["path"] and kind == "covariates":  # whose running totals are taken before, or after, averaging down
        paths = [path[:24] for path in paths]
    model = ExactPathGP(paths, targets, views=views, groups=groups, **beside).fit(steps=2, verbose=False)
    estimator = regressor(views=views, steps=2).fit(paths, targets, groups=groups, **beside)
    new = [-path for path in paths]
    mean, variance = model.predict(new, observation_noise=True, **beside)
    assert_allclose(estimator.predict(new, return_std=True, **beside), [mean, variance.sqrt()], rtol=1e-7, atol=1e-9)
    assert_allclose(estimator.explain(new, stretches=2, **beside), model.explain(new, stretches=2, **beside), atol=1e-7)
    assert_allclose(estimator.channel_relevance_, model.channel_relevance, atol=1e-7)
    assert estimator.view_weights_ == pytest.approx(model.view_weights)


def test_a_variational_fit_joins_no_process_group(monkeypatch):
    through_inducing(monkeypatch, 50, 32)
    # A group that is only claimed: any call that communicates would raise.
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert regressor().fit(*ramps(100)).score(*ramps(seed=1)) > 0.9


def test_a_rare_class_reaches_the_inducing_paths(monkeypatch):
    through_inducing(monkeypatch, 50, 32)
    paths, labels = waves(400, noise=0.1)
    paths[-2:], labels[-2:] = -paths[:6:3], 3
    model = classifier().fit(paths, labels)
    assert model.predict(-paths[6:7]) == [3]
    assert model.score(*waves(seed=1, noise=0.1)) == 1


def test_hundreds_of_channels():
    paths, labels = waves(12, length=100, channels=600, noise=0.01)
    assert classifier(views=None).fit(paths, labels).score(paths, labels) == 1


def test_the_seed_decides_everything_and_global_generators_are_left_alone():
    paths, labels = waves()
    state = torch.get_rng_state()
    with torch.no_grad():
        first, again, other = (
            classifier(steps=2, random_state=s).fit(paths, labels).predict_proba(-paths) for s in (1, 1, 2)
        )
    assert (first == again).all() and (first != other).any()
    assert torch.equal(state, torch.get_rng_state())


def test_relevance_finds_the_channel_and_explanations_the_stretch(bump_finder):
    assert bump_finder.channel_relevance_.sum() == pytest.approx(1)
    assert bump_finder.channel_relevance_[1] > 0.7
    effects = bump_finder.explain(bumps(20, seed=1)[0], stretches=6)
    assert (effects.argmax(1) == 3).all()


def test_plots_show_the_estimators_own_numbers(bump_finder):
    paths, labels = bumps(20, seed=1)
    figure, axes = plt.subplots(3)
    assert plots.plot_relevance(bump_finder, names=["a", "$^$", "c"], ax=axes[0]) is axes[0]
    assert axes[0].get_yticklabels()[0].get_text() == "$^$"
    assert axes[0].patches[0].get_width() == bump_finder.channel_relevance_[1]
    assert plots.plot_explanation(bump_finder, paths[1], stretches=6, ax=axes[1]) is axes[1]
    assert np.argmin([patch.get_facecolor()[2] for patch in axes[1].patches]) == 3
    assert plots.plot_reliability(bump_finder, paths, np.r_[1 - labels[:5], labels[5:]], bins=1, ax=axes[2]) is axes[2]
    assert_allclose(axes[2].containers[0][0].get_xydata(), [[bump_finder.predict_proba(paths).max(1).mean(), 0.75]])
    figure.canvas.draw()
    plt.close(figure)


def test_a_progress_bar_only_when_asked(capsys):
    classifier().fit(*waves())
    assert capsys.readouterr() == ("", "")
    classifier(verbose=True, steps=1).fit(*waves())
    assert "100%" in capsys.readouterr().err


@pytest.mark.cuda
@pytest.mark.parametrize("most_exact", [8000, 50])
def test_a_gpu_gives_the_cpus_answers_and_its_files_open_on_either(monkeypatch, tmp_path, most_exact):
    through_inducing(monkeypatch, most_exact, 48)
    (paths, labels), test = waves(90), waves(seed=1)[0]
    on_gpu = classifier(views=None, steps=2, device="cuda").fit(torch.tensor(paths).cuda(), labels)
    expected = on_gpu.predict_proba(test)
    assert_allclose(classifier(views=None, steps=2).fit(paths, labels).predict_proba(test), expected, atol=1e-3)
    on_gpu.save(tmp_path / "model.pt")
    for device in "cpu", "cuda":
        loaded = SignatureGPClassifier.load(tmp_path / "model.pt", device=device)
        assert_allclose(loaded.predict_proba(test), expected, atol=1e-6)


@pytest.mark.cuda
def test_the_regressor_on_a_gpu():
    paths, targets = ramps()
    on_cpu, on_gpu = (regressor(device=device).fit(paths, targets) for device in ("cpu", "cuda"))
    assert_allclose(on_gpu.predict(-paths, return_std=True), on_cpu.predict(-paths, return_std=True), atol=1e-4)
    assert_allclose(on_gpu.explain(paths[:2]), on_cpu.explain(paths[:2]), atol=1e-4)


def test_hundreds_of_classes_with_two_paths_each(monkeypatch):
    monkeypatch.setattr("gpsig.models.exact.training.MOST_PATHS", 100)
    rng = np.random.default_rng(0)
    shapes = rng.normal(size=(200, 6, 2)).cumsum(1)
    paths = rng.normal(np.tile(shapes, (2, 1, 1)), 0.1)
    fitted = SignatureGPClassifier(views=["profile"], random_state=0).fit(paths, np.arange(400) % 200)
    assert fitted.score(rng.normal(shapes, 0.1), np.arange(200)) > 0.95
