"""What comes with the paths: weights, covariates, and several targets of which some are missing."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.metrics import r2_score
from sklearn.utils.class_weight import compute_sample_weight

from gpsig import plots
from tests.support.estimator_data import classifier, coverage, ramps, regressor, through_inducing, waves


def test_class_weights_move_the_probabilities_by_bayes_rule():
    paths, change = ramps(700, noise=0)
    labels = np.random.default_rng(1).random(700) < expit(2 * change - 3)
    weight = (1 - labels[:400].mean()) / labels[:400].mean()
    found = classifier(class_weight="balanced").fit(paths[:400], labels[:400]).predict_proba(paths[400:])[:, 1]
    errors = found - expit(2 * change[400:] - 3 + np.log(weight))
    assert abs(errors.mean()) < 0.05 and abs(errors).mean() < 0.12


@pytest.mark.parametrize("class_weight", ["balanced", {0: 5}, {0: 1, 1: 2, 2: 3, 7: 4}])
def test_class_weights_are_scikit_learns_sample_weights(class_weight):
    paths, labels = waves(20, noise=1)
    weighted = classifier().fit(paths, labels, 1e30 * compute_sample_weight(class_weight, labels))
    found = classifier(class_weight=class_weight).fit(paths, labels).predict_proba(-paths)
    assert_allclose(found, weighted.predict_proba(-paths), atol=1e-5)


@pytest.mark.parametrize("by_class", [True, False])
def test_a_class_of_no_weight_keeps_its_column(tmp_path, by_class):
    paths, labels = waves(18)
    model = classifier(class_weight={1: 0} if by_class else None).fit(paths, labels, None if by_class else labels != 1)
    model.save(tmp_path / "model.pt")
    without = classifier().fit(paths[labels != 1], labels[labels != 1])
    for copy in model, model.load(tmp_path / "model.pt"):
        assert copy.classes_.tolist() == [0, 1, 2]
        assert_allclose(copy.predict_proba(paths), np.insert(without.predict_proba(paths), 1, 0, axis=1), atol=1e-6)
        assert (copy.predict(paths) == without.predict(paths)).all()
    assert_allclose(model.explain(paths[:2], stretches=2), without.explain(paths[:2], stretches=2), atol=1e-5)


def test_a_weight_counts_as_so_many_copies():
    paths, change = ramps()
    counts = np.arange(40) % 4
    weighted = regressor().fit(paths, change, counts)
    repeated = regressor().fit(paths.repeat(counts, axis=0), change.repeat(counts))
    assert_allclose(weighted.predict(-paths, return_std=True), repeated.predict(-paths, return_std=True), atol=1e-6)


def test_light_paths_hardly_count():
    paths, change = ramps(80)
    is_wrong = np.arange(80) % 2 == 0
    model = regressor().fit(paths, np.where(is_wrong, -change, change), np.where(is_wrong, 1e-6, 1))
    assert model.score(*ramps(seed=1)) > 0.9


@pytest.mark.parametrize("most_exact", [8000, 100])
def test_each_output_has_its_own_noise_and_may_be_missing(monkeypatch, most_exact):
    through_inducing(monkeypatch, most_exact, 128)
    paths, change = ramps(600, noise=0)
    rng = np.random.default_rng(1)
    truth = np.c_[change, change]
    targets = truth + [0.02, 1] * rng.normal(size=(600, 2))
    gappy = np.where(rng.random((600, 2)) < 0.3, np.nan, targets)
    model = regressor(views=["profile"]).fit(paths[:300], gappy[:300])
    mean, std = model.predict(paths[300:], return_std=True)
    assert (np.median(abs(mean - truth[300:]), axis=0) < [0.05, 0.25]).all()
    assert np.median(std[:, 0]) < 0.08 and 0.8 < np.median(std[:, 1]) < 1.4
    assert_allclose(coverage(model, paths[300:], targets[300:]), 0.9, atol=0.08)
    is_known = ~np.isnan(gappy[300:])
    each = [r2_score(gappy[300:][known, j], mean[known, j]) for j, known in enumerate(is_known.T)]
    assert model.score(paths[300:], gappy[300:]) == pytest.approx(np.mean(each))


PATHS, CHANGE = ramps(160)
FACTS = pd.DataFrame({"strain": ["a", "b"] * 80, "dose": np.random.default_rng(1).uniform(0, 1e3, 160)})
TARGETS = np.where(FACTS["strain"] == "a", CHANGE, -CHANGE) + FACTS["dose"].to_numpy() / 300


def test_covariates_act_on_their_own_and_on_what_a_path_means():
    model = regressor(steps=2).fit(PATHS[:110], TARGETS[:110], covariates=FACTS[:110])
    assert model.score(PATHS[110:], TARGETS[110:], covariates=FACTS[110:][["dose", "strain"]]) > 0.9
    assert model.view_weights_["covariates"] > 0.3
    ax = plots.plot_explanation(model, PATHS[0], covariates=FACTS.iloc[[0]], stretches=2, ax=Figure().subplots())
    assert f"{model.predict(PATHS[:1], covariates=FACTS[:1])[0]:.6g}" in ax.get_title()


def test_a_covariate_alone_can_tell_classes_apart():
    paths = waves(160)[0]
    model = classifier().fit(paths[:40], FACTS["dose"][:40].to_numpy() > 500, covariates=FACTS[:40])
    assert model.score(paths[40:], FACTS["dose"][40:].to_numpy() > 500, covariates=FACTS[40:]) > 0.85
    assert model.channel_relevance_.sum() == pytest.approx(1)


FEW, FEW_FACTS = PATHS[:20], FACTS[:20]
FRAMES = [pd.DataFrame({"x": path}).assign(**facts) for path, (_, facts) in zip(FEW, FEW_FACTS.iterrows(), strict=True)]
DOSES = np.broadcast_to(FEW_FACTS[["dose"]].to_numpy(), FEW.shape)
CLOCK = np.broadcast_to(np.arange(10.0), FEW.shape)
BOTH = {"static_channels": ["strain", "dose"]}
LAYOUTS = {
    "frames": (FRAMES, BOTH),
    "series of frames": (pd.Series(np.fromiter(FRAMES, dtype=object), index=list("abcdefghijklmnopqrst")), BOTH),
    "long table": (pd.concat(dict(zip(range(20, 0, -1), FRAMES, strict=True))), BOTH),
    "wide table": (pd.DataFrame(FEW).add_prefix("t").join(FEW_FACTS), BOTH),
    "wide array": (np.c_[DOSES[:, 0], FEW], {"static_channels": [0]}),
    "block": (np.stack([FEW, DOSES], 2), {"static_channels": [-1]}),
    "only the first point": (np.stack([FEW, np.where(CLOCK == 0, DOSES, np.nan)], 2), {"static_channels": [1]}),
    "timed, channels first": (
        np.stack([DOSES, FEW, CLOCK], 1),
        {"static_channels": [0], "time_channel": 2, "channels_first": True},
    ),
    "frames by position": ([frame[["dose", "x"]] for frame in FRAMES], {"static_channels": [0]}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_static_channels_are_covariates(layout):
    paths, options = LAYOUTS[layout]
    facts = FEW_FACTS if options is BOTH else FEW_FACTS[["dose"]]
    expected = regressor().fit(FEW, TARGETS[:20], covariates=facts).predict(FEW, covariates=facts)
    model = regressor(**options).fit(paths, TARGETS[:20])
    assert_allclose(model.predict(paths), expected, atol=1e-6)
    assert model.channel_names_ in (None, ["x"])


@pytest.mark.parametrize("clock", [None, "runs on", "is padded"])
@pytest.mark.parametrize("position", [1, -1])
def test_a_static_channel_does_not_hide_padding(clock, position):
    lengths = 5 + np.arange(20) % 6
    is_padding = lengths[:, None] <= CLOCK
    channels = [np.where(is_padding, np.nan, FEW), DOSES]
    options = {"static_channels": [position]}
    if clock:
        channels.insert(0, np.where(is_padding & (clock == "is padded"), np.nan, CLOCK))
        options = {"static_channels": [position + (position > 0)], "time_channel": 0}
    padded = np.stack(channels, 2)
    cut = [path[:length] for path, length in zip(padded, lengths, strict=True)]
    expected = regressor(**options).fit(cut, TARGETS[:20]).predict(cut)
    assert_allclose(regressor(**options).fit(padded, TARGETS[:20]).predict(padded), expected, atol=1e-6)
