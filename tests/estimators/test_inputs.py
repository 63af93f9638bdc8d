"""Every way of holding the same data gives the same answer, and bad input gets a clear error."""

import enum

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel
from numpy.testing import assert_allclose
from sklearn.exceptions import NotFittedError

from gpsig.data.paths import RaggedPaths
from gpsig.models import ExactPathGP
from tests.support.estimator_data import classifier, ramps, regressor, waves

X, Y = waves()
X = (100 * X).round()  # exact in every dtype
TEST = (100 * waves(6, seed=1)[0]).round()
Colour = enum.Enum("Colour", "RED GREEN BLUE")


@pytest.fixture(scope="module")
def fitted():
    return classifier().fit(X, Y)


def frames(paths, **extra):
    return [pd.DataFrame(path, columns=["a", "b"]).assign(**extra) for path in paths]


def with_clock(paths):
    return np.concatenate([paths, np.broadcast_to(1.7e9 + 60 * np.arange(12.0)[:, None], (len(paths), 12, 1))], 2)


FORMS = {
    "lists": (lambda x: x.tolist(), {}),
    "integers": (lambda x: x.astype(int), {}),
    "float32 tensor": (lambda x: torch.tensor(x, dtype=torch.float32, requires_grad=True), {}),
    "frames": (frames, {}),
    "long frame": (lambda x: pd.concat(dict(enumerate(frames(x)))), {}),
    "NaN padding": (lambda x: np.pad(x, ((0, 0), (0, 3), (0, 0)), constant_values=np.nan), {}),
    "channels first": (lambda x: x.swapaxes(1, 2), {"channels_first": True}),
    "list, channels first": (lambda x: [path.T for path in x], {"channels_first": True}),
    "other units": (lambda x: x * [1e-9, 1e200] + [1e-3, 0], {}),
    "constant channel": (lambda x: np.insert(x, 1, 0.1, axis=2), {}),
    "time by position": (with_clock, {"time_channel": -1}),
    "dates": (lambda x: frames(x, day=pd.date_range("2020", periods=12)), {"time_channel": "day"}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_paths_gives_the_same_probabilities(fitted, form):
    convert, options = FORMS[form]
    found = classifier(**options).fit(convert(X), Y).predict_proba(convert(TEST))
    assert_allclose(found, fitted.predict_proba(TEST), atol=1e-6)


def test_one_channel_needs_no_axis_of_its_own():
    paths, targets = ramps()
    assert_allclose(
        regressor().fit(pd.DataFrame(paths), targets).predict(paths[..., None]),
        regressor().fit(paths[..., None], targets).predict(paths),
    )


def test_columns_are_matched_by_name():
    model = classifier().fit(frames(X), Y)
    assert model.channel_names_ == ["a", "b"]
    assert_allclose(model.predict_proba([f[["b", "a"]] for f in frames(TEST)]), model.predict_proba(TEST))


def test_a_gap_is_the_line_between_its_neighbours():
    fitted = regressor().fit(X, Y)
    gappy, filled = TEST.copy(), TEST.copy()
    gappy[:, 4, 0], filled[:, 4, 0] = np.nan, (TEST[:, 3, 0] + TEST[:, 5, 0]) / 2
    (mean, std), (expected, least) = (fitted.predict(paths, return_std=True) for paths in (gappy, filled))
    assert_allclose(mean, expected)
    assert (std > least).all()


def test_further_samples_of_the_same_curve_change_nothing(fitted):
    model, even = classifier().fit(X, Y, times=np.arange(12)), np.arange(12.0)
    times = [np.sort(np.r_[even, np.random.default_rng(i).uniform(0, 11, i)]) for i in range(len(TEST))]
    paths = [np.c_[np.interp(t, even, x[:, 0]), np.interp(t, even, x[:, 1])] for t, x in zip(times, TEST, strict=True)]
    assert_allclose(model.predict_proba(paths, times=times), fitted.predict_proba(TEST), atol=1e-6)


def test_a_prediction_depends_on_no_other_path_in_any_view():
    rng = np.random.default_rng(0)
    train = [rng.normal(size=(rng.integers(30, 60), 2)).cumsum(0) for _ in range(12)]
    model = regressor(views=None).fit(train, [path[-1, 0] for path in train])
    test = [rng.normal(size=(length, 2)).cumsum(0) for length in (1, 2, 7, 45, 400)] + [np.ones((20, 2))]
    alone = np.concatenate([model.predict([path], return_std=True) for path in test], 1)
    assert np.isfinite(alone).all()
    assert_allclose(model.predict(test, return_std=True), alone, rtol=1e-7)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.filterwarnings("ignore:.*has a gap")
def test_short_paths_are_never_padded_to_a_long_one(monkeypatch, tmp_path, timed):
    padded_sizes = []
    pad = RaggedPaths.padded

    def recording(paths, length=None):
        padded_sizes.append(len(paths) * (length or paths.longest))
        return pad(paths, length)

    monkeypatch.setattr(RaggedPaths, "padded", recording)
    rng = np.random.default_rng(0)
    paths = [*rng.normal(size=(99, 8, 2)), rng.normal(size=(50_000, 2))]
    times = [np.arange(len(path)) for path in paths] if timed else None
    model = regressor(views=["outline", "coarse energy"]).fit(paths, np.arange(100), times=times)
    model.save(tmp_path / "model.pt")
    model.load(tmp_path / "model.pt").explain(paths, stretches=1, times=times)
    assert 50_000 <= max(padded_sizes) <= 100 * 50_000 / 8
    assert (tmp_path / "model.pt").stat().st_size < 2 * sum(path.nbytes + timed * 8 * len(path) for path in paths)


@pytest.mark.parametrize(
    "names",
    [
        ["b", "c", "a"],
        [0.5, -1.5, 2.25],
        [1, "one", 2.5],
        [(0, 1), (1, 0), (1, 1)],
        list(Colour),
        list(enum.IntEnum("Level", "LOW MIDDLE HIGH")),
        list(enum.StrEnum("Side", "LEFT CENTRE RIGHT")),
        list(pd.date_range("2020", periods=3).to_numpy()),
    ],
)
def test_labels_come_back_as_they_were_given(names):
    labels = [names[label] for label in Y]
    model = classifier().fit(X, labels)
    predicted = list(model.predict(X))
    assert predicted == labels
    assert isinstance(predicted[0], type(labels[0]))
    assert model.score(X, labels) == 1


@pytest.mark.parametrize("hold", [pd.Series, pd.Categorical, torch.tensor, lambda y: pd.array(y, dtype="Int64")])
def test_labels_in_any_container(fitted, hold):
    assert_allclose(classifier().fit(X, hold(Y)).predict_proba(TEST), fitted.predict_proba(TEST))


@pytest.mark.parametrize("glitch", [-9999, 1e6, 1e30])
def test_a_glitch_in_one_training_path_spoils_no_other(glitch):
    paths, labels = waves(length=40)
    paths[0, 7, 0] = glitch
    assert classifier().fit(paths, labels).score(*waves(length=40, seed=1)) == 1


@pytest.mark.parametrize("shift", [30, 100, -1e6])
def test_a_shifted_path_keeps_its_shape(shift):
    model = classifier(views=["running energy"]).fit(*waves(length=40))  # a view that is blind to the level
    paths = waves(6, length=40, seed=1)[0]
    assert_allclose(model.predict_proba(paths + shift), model.predict_proba(paths), atol=1e-6)


@pytest.mark.parametrize("factor", [1e4, 1e30])
def test_one_huge_path_flattens_no_other(factor):
    paths, change = ramps(40)
    paths[0] *= factor
    assert regressor().fit(paths, change).score(*ramps(seed=1)) > 0.85


def test_the_order_of_the_training_paths_changes_nothing(fitted):
    assert_allclose(classifier().fit(X[::-1], Y[::-1]).predict_proba(TEST), fitted.predict_proba(TEST), atol=1e-9)


def test_another_default_device_is_not_used(fitted):
    with torch.device("meta"):
        model = classifier(device="cpu").fit(X, Y)
        found = [model.predict_proba(TEST), model.explain(TEST, stretches=2), model.channel_relevance_]
    expected = [fitted.predict_proba(TEST), fitted.explain(TEST, stretches=2), fitted.channel_relevance_]
    for own, other in zip(found, expected, strict=True):
        assert_allclose(own, other)


@pytest.mark.parametrize("fit", [lambda x: classifier().fit(x, Y), lambda x: ExactPathGP(x, Y)])
def test_swapped_axes_and_constant_paths_draw_a_warning(fit):
    with pytest.warns(UserWarning, match="2 points and 12 channels.*swapped"):
        fit(X.swapaxes(1, 2))
    with pytest.warns(UserWarning, match="every channel is constant"):
        fit(0 * X + [1, 2])


def test_duplicates_add_no_confidence(fitted):
    twice = classifier().fit(np.r_[X, X], np.r_[Y, Y])
    assert_allclose(twice.predict_proba(TEST), fitted.predict_proba(TEST), atol=1e-6)


def test_equal_paths_with_different_labels_get_the_labels_frequencies():
    with pytest.warns(UserWarning, match="every channel is constant"):
        model = classifier().fit(np.ones((40, 5)), np.arange(40) < 10)
    assert_allclose(model.predict_proba(np.ones((1, 5))), [[0.75, 0.25]], atol=0.03)


@pytest.mark.parametrize("others", [3, 30])
def test_a_class_with_one_example(others):
    model = classifier(steps=2).fit(np.r_[X[:others], -2 * X[:1]], np.r_[Y[:others], 7])
    assert model.predict(-2 * X[:1] + 1) == [7]
    assert model.score(X[:others], Y[:others]) == 1


@pytest.mark.parametrize(("scale", "shift"), [(1e-12, 0), (1e200, 0), (-3, 1e6)])
def test_targets_in_any_unit(scale, shift):
    paths, targets = ramps()
    mean, std = regressor().fit(paths, targets).predict(paths[:5] + 0.1, return_std=True)
    found = regressor().fit(paths, scale * targets + shift).predict(paths[:5] + 0.1, return_std=True)
    assert_allclose([(found[0] - shift) / scale, found[1] / abs(scale)], [mean, std], atol=1e-6)


@pytest.mark.parametrize("count", [2, 12])
def test_a_constant_target_is_predicted(count):
    assert_allclose(regressor(steps=2).fit(X[:count], np.full(count, 0.3)).predict(TEST), 0.3)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m: m.fit(X, np.zeros(30)), "only one class"),
        (lambda m: m.fit(X, Y[:-1]), "30 paths but 29 labels"),
        (lambda m: regressor().fit(X[1:], Y), "29 paths but 30 targets"),
        (lambda m: regressor().fit(X, np.where(Y == 2, np.nan, Y)), "target of path 2 is missing"),
        (lambda m: m.fit(X, ["a", None, "b"] * 10), "label of path 1 is missing"),
        (lambda m: m.fit(X, np.linspace(0, 1, 30)), "SignatureGPRegressor"),
        (lambda m: m.fit(X[..., :1].swapaxes(1, 2), Y), "channels_first=True"),
        (lambda m: m.fit([X[0].T, X[1, :5].T], [0, 1]), "channels_first=True"),
        (lambda m: m.predict(TEST.swapaxes(1, 2)), "12 channels.*to have 2.*swapped"),
        (lambda m: m.predict(TEST[0]), "single path"),
        (lambda m: m.predict(np.where(TEST > 50, np.inf, TEST)), "infinite"),
        (lambda m: m.predict(TEST, times=np.arange(12)), "without times"),
        (lambda m: classifier().fit(X, Y, times=np.arange(12)).predict(X), "with times"),
        (lambda m: classifier(time_channel=2).fit(X, Y), "time_channel=2"),
        (lambda m: classifier(views=["outlines"]).fit(X, Y), "views must be"),
        (lambda m: classifier(views="outline").fit(X, Y), r"Pass views=\['outline'\]"),
        (lambda m: classifier(views=3).fit(X, Y), "views must be a list of names, got 3"),
        (lambda m: classifier(steps=-1).fit(X, Y), "steps must be"),
        (lambda m: classifier(device="abacus").fit(X, Y), "device='abacus'"),
        (lambda m: classifier(static_kernel=RBFKernel(ard_num_dims=2)).fit(X, Y), "no ard_num_dims"),
        (lambda m: m.score(X, Y.astype(str)), "such as '0', can never equal the classes, such as 0"),
        (lambda m: m.fit(X, Y, sample_weight=1 - Y), "weight of path 2 is negative"),
        (lambda m: m.fit(X, Y, sample_weight=0 * Y), "weight is zero"),
        (lambda m: m.fit(X, Y, sample_weight=Y == 1), "only one class"),
        (lambda m: m.fit(X, Y, groups=Y[1:]), "30 paths but 29 groups"),
        (lambda m: m.predict(X, covariates=Y), "trained without covariates"),
        (lambda m: classifier().fit(X, Y, covariates=X[:, 0]).predict(X), "Pass covariates="),
        (lambda m: classifier(class_weight="even").fit(X, Y), "class_weight must be"),
        (lambda m: classifier(class_weight={"1": 2}).fit(X, Y), "names '1', which is not one of"),
        (lambda m: classifier(class_weight={1: -2}).fit(X, Y), r"class_weight\[1\] must be at least 0"),
        (lambda m: regressor().fit(X, np.c_[Y, Y + np.nan]), "Output 1 is missing for every path"),
        (lambda m: classifier(static_channels=[1]).fit(X, Y), "Channel 1 changes along path 0"),
        (lambda m: classifier(static_channels=["b"]).fit(frames(X), Y), "Channel 'b' changes along path 0"),
        (lambda m: classifier(static_channels=["c"]).fit(frames(X), Y), r"names \['c'\], which are not"),
        (lambda m: classifier(static_channels=["b"]).fit(X, Y), "not tables"),
        (lambda m: classifier(static_channels=[2]).fit(X, Y), "among the 2 channels"),
        (lambda m: classifier(static_channels=[0, 1]).fit(X, Y), "no channel"),
        (lambda m: classifier(static_channels="b").fit(X, Y), "must be a list"),
        (lambda m: classifier(static_channels=["b"], time_channel=0).fit(X, Y), "all names or all positions"),
        (lambda m: classifier(static_channels=[1]).fit(X, Y, covariates=Y), "leave out covariates="),
        (lambda m: m.explain(X, stretches=0), "stretches must be"),
    ],
)
def test_bad_input_is_named_and_leaves_the_last_fit_whole(fitted, attempt, message):
    before = fitted.predict_proba(TEST)
    with pytest.raises(ValueError, match=message):
        attempt(fitted)
    assert_allclose(fitted.predict_proba(TEST), before)


def test_an_unfitted_estimator_says_so(tmp_path):
    for attempt in lambda: classifier().explain(X), lambda: regressor().save(tmp_path / "file"):
        with pytest.raises(NotFittedError):
            attempt()
