"""The estimators on disk: round trips, and the stored sample of each version."""

import datetime as dt
import enum
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import LinearKernel, PeriodicKernel, RBFKernel, ScaleKernel
from numpy.testing import assert_allclose
from sklearn.base import clone

from gpsig import MaternKernel, SignatureGPClassifier, SignatureGPRegressor
from gpsig.storage.migrations import current_version
from tests.support.estimator_data import classifier, ramps, regressor, through_inducing, waves
from tests.support.folders import STORED
from tests.support.stored_estimators import SAMPLES, predictions

pytestmark = pytest.mark.usefixtures("hasty")

# What `tests.support.stored_estimators` printed as it wrote each file. Release 0.1.0 wrote those of version 1.
EXPECTED = {
    ("dated_classifier", 1): [[0.9971536062, 0.0011530506, 0.0016933432], [0.0008414335, 0.9797713324, 0.0193872341]],
    ("variational_regressor", 1): [[0.2350312704, 1.6497261217], [2.0272228525, 1.9559301101]],
    ("dated_classifier", 2): [[0.9979016872, 0.0009042333, 0.0011940795], [2.49818e-05, 0.9995442269, 0.0004307913]],
    ("variational_regressor", 2): [[0.5404380748, 1.6632096457], [3.2637462472, 3.1672560708]],
    ("window_regressor", 2): [[-1.1639639088, -1.936152961], [2.2166348106, 2.1535674225]],
    ("dated_classifier", 3): [[0.9938410508, 0.0004136954, 0.0057452538], [3.11463e-05, 0.9982245618, 0.0017442919]],
    ("variational_regressor", 3): [[-0.1048996712, 1.4285770654], [1.8401100156, 1.7338731067]],
    ("window_regressor", 3): [[-1.1522516193, -1.9217093867], [1.1842054579, 1.1442892253]],
}
REFITTED = "computed other views.*fitted again"


def inverse_multiquadric(u, v):
    return (1 + (u[..., :, None, :] - v[..., None, :, :]).square().sum(-1)).rsqrt()


@pytest.mark.parametrize(
    "lift",
    [
        None,
        LinearKernel(),
        MaternKernel(1.2, learn_nu=True),
        ScaleKernel(RBFKernel(lengthscale_constraint=Interval(0.5, 4))) * PeriodicKernel() + LinearKernel(),
    ],
    ids=["default", "linear", "learned Matern", "composite"],
)
def test_a_saved_regressor_predicts_as_before_and_the_users_kernel_is_untouched(tmp_path, lift):
    paths, targets = ramps(20)
    before = None if lift is None else [value.clone() for value in lift.parameters()]
    model = regressor(static_kernel=lift, steps=2).fit(paths, targets)
    assert lift is None or all(map(torch.equal, before, lift.parameters()))
    assert model.score(*ramps(seed=1)) > 0.6
    model.save(tmp_path / "model.pt")
    loaded = SignatureGPRegressor.load(tmp_path / "model.pt")
    assert_allclose(loaded.predict(-paths, return_std=True), model.predict(-paths, return_std=True), atol=1e-8)
    assert type(clone(loaded).static_kernel) is type(lift)


def test_a_kernel_passed_to_load_must_have_the_saved_ones_parameters(tmp_path):
    regressor(static_kernel=inverse_multiquadric).fit(*ramps(12, length=5)).save(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="built in the same way"):
        SignatureGPRegressor.load(tmp_path / "model.pt", static_kernel=RBFKernel())


def test_a_function_as_the_lift_is_passed_again_to_load(tmp_path):
    paths, targets = ramps(12, length=5)
    model = regressor(static_kernel=inverse_multiquadric, steps=1).fit(paths, targets)
    model.save(tmp_path / "model.pt")
    with pytest.raises(ValueError, match="Pass static_kernel"):
        SignatureGPRegressor.load(tmp_path / "model.pt")
    loaded = SignatureGPRegressor.load(tmp_path / "model.pt", static_kernel=inverse_multiquadric)
    assert_allclose(loaded.predict(-paths), model.predict(-paths))


@pytest.mark.parametrize(
    "names", [np.array(["x", "yy", "z"]), np.arange(3).astype("M8[ns]"), np.array([1, "a", 2], object)]
)
@pytest.mark.parametrize("most_exact", [8000, 20])
def test_a_saved_classifier_keeps_all_that_it_learned(monkeypatch, tmp_path, most_exact, names):
    through_inducing(monkeypatch, most_exact, 16)
    paths, labels = waves()
    paths = [pd.DataFrame(path, columns=["a", "b"]).assign(t=np.arange(12) ** 1.5) for path in paths]
    model = classifier(random_state=np.int64(3)).fit(paths, names[labels], times="t")
    model.save(tmp_path / "model.pt")
    loaded = SignatureGPClassifier.load(tmp_path / "model.pt")
    assert loaded.get_params() == model.get_params() and vars(loaded).keys() == vars(model).keys()
    assert loaded.classes_.dtype == names.dtype and (loaded.classes_ == model.classes_).all()
    assert_allclose(loaded.predict_proba(paths), model.predict_proba(paths), atol=1e-8)
    assert_allclose(loaded.explain(paths[:1], stretches=2), model.explain(paths[:1], stretches=2), atol=1e-8)


def test_the_earliest_samples_are_fitted_again_and_give_like_answers():
    paths, classes = waves(3, seed=1)
    with pytest.warns(UserWarning, match=REFITTED):
        probabilities = SignatureGPClassifier.load(STORED / "classifier.pt").predict_proba(paths)
    assert (probabilities.diagonal() > 0.6).all()
    with pytest.warns(UserWarning, match=REFITTED):
        mean, std = SignatureGPRegressor.load(STORED / "regressor.pt").predict(paths, return_std=True)
    assert (abs(mean - classes) < 2 * std).all() and (np.diff(mean) > 0).all()
    with pytest.raises(ValueError, match=r"holds a gpsig\.regressor"):
        SignatureGPClassifier.load(STORED / "regressor.pt")


@pytest.mark.parametrize(
    "names",
    [
        np.array(["x", "yy", "z"], np.dtypes.StringDType()),
        np.array([b"x", b"yy", b"z"]),
        pd.cut([0, 1, 2], 3),
        pd.period_range("2020", periods=3, freq="M"),
        pd.date_range("2020", periods=3, tz="Europe/Berlin"),
        [dt.date(2020, 1, day) for day in (1, 2, 3)],
        [Decimal("0.1"), Decimal("0.2"), Decimal(3)],
        [("a", 1), ("a", pd.NA), ("b", pd.NaT)],
    ],
    ids=["varying text", "bytes", "intervals", "periods", "zoned times", "dates", "decimals", "tuples"],
)
def test_labels_survive_saving(tmp_path, names):
    paths, classes = waves(12)
    labels = [names[position] for position in classes] if isinstance(names, list) else names[classes]
    classifier(views=["profile"]).fit(paths, labels).save(tmp_path / "model.pt")
    assert list(SignatureGPClassifier.load(tmp_path / "model.pt").predict(paths)) == list(labels)


@pytest.mark.parametrize("most_exact", [8000, 20])
def test_weights_covariates_and_missing_targets_survive_saving(monkeypatch, tmp_path, most_exact):
    through_inducing(monkeypatch, most_exact, 16)
    paths, change = ramps(30)
    table = pd.DataFrame(paths).add_prefix("t").assign(site=list("abc") * 10, dose=np.arange(30))
    targets = np.c_[np.where(np.arange(30) % 4, change, np.nan), paths[:, 3]]
    weights, groups = 1 + np.arange(30) % 3, np.arange(30) // 2
    model = regressor(static_channels=["site", "dose"]).fit(table, targets, weights, groups=groups)
    model.save(tmp_path / "model.pt")
    loaded = SignatureGPRegressor.load(tmp_path / "model.pt")
    assert_allclose(loaded.predict(table, return_std=True), model.predict(table, return_std=True), atol=1e-8)


def test_class_weights_survive_saving(tmp_path):
    paths, classes = waves(12)
    days = [dt.date(2020, 1, 1 + position) for position in classes]
    classifier(class_weight={days[0]: 3}).fit(paths, days).save(tmp_path / "model.pt")
    assert SignatureGPClassifier.load(tmp_path / "model.pt").class_weight == {days[0]: 3}


def test_labels_of_the_users_own_class_are_refused_and_no_file_is_left(tmp_path):
    colours = list(enum.Enum("Colour", "RED GREEN BLUE"))
    model = classifier(views=["profile"]).fit(waves(12)[0], colours * 4)
    with pytest.raises(TypeError, match=r"Cannot save <Colour\.RED"):
        model.save(tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", SAMPLES)
def test_the_latest_samples_predict_as_they_did_when_written(name):
    """If this fails, a view or the kernel has changed, and stored models and estimators need a migration."""
    sample = SAMPLES[name]
    model = type(sample.estimator).load(STORED / f"{name}_v3.pt")
    assert_allclose(predictions(model, sample), EXPECTED[name, 3], atol=1e-8)


@pytest.mark.parametrize("name", SAMPLES)
def test_a_second_version_file_is_fitted_again_to_all_its_data_with_its_own_options(name):
    sample = SAMPLES[name]
    with pytest.warns(UserWarning, match=f"{REFITTED} to its 15 training"):
        model = type(sample.estimator).load(STORED / f"{name}_v2.pt")
    assert type(model.static_kernel) is type(sample.estimator.static_kernel)
    found = predictions(model, sample)
    if name == "dated_classifier":
        assert_allclose(found, EXPECTED[name, 2], atol=0.15)
    else:
        mean, std = EXPECTED[name, 2]
        assert (abs(found[0] - mean) < std).all()


def test_a_first_version_file_gives_back_its_training_data():
    sample = SAMPLES["variational_regressor"]
    with pytest.warns(UserWarning, match=f"{REFITTED} to the 6 inducing paths"):
        model = SignatureGPRegressor.load(
            STORED / "variational_regressor_v1.pt", static_kernel=sample.estimator.static_kernel
        )
    for position in range(6):
        held = model._data[torch.tensor([position])]
        (original,) = [n for n, path in enumerate(sample.paths) if np.allclose(path[:7], held.paths.points[:7])]
        assert_allclose(held.paths.points, sample.paths[original])
        assert held.targets.item() == pytest.approx(sample.y[original])


def test_a_migrated_file_keeps_its_answers_its_labels_its_columns_and_its_unit_of_time():
    with pytest.warns(UserWarning, match=f"{REFITTED} to its 15 training paths"):
        model = SignatureGPClassifier.load(STORED / "dated_classifier_v1.pt")
    assert_allclose(predictions(model, SAMPLES["dated_classifier"]), EXPECTED["dated_classifier", 1], atol=0.15)
    assert model.classes_.tolist() == [dt.date(2020, 1, day) for day in (1, 2, 3)]
    assert model.channel_names_ == ["a", "b"]
    with pytest.raises(ValueError, match="units cannot be matched"):
        model.predict([pd.DataFrame({"a": [0, 1], "b": [1, 0], "when": [0, 1]})])


def test_a_first_version_file_asks_for_a_kernel_whose_terms_share_parameters():
    with pytest.raises(ValueError, match="Pass static_kernel"):
        SignatureGPRegressor.load(STORED / "variational_regressor_v1.pt")


@pytest.mark.parametrize("name", SAMPLES)
def test_the_format_has_the_keys_of_its_latest_sample(tmp_path, name):
    """If this fails, the format has changed: add a migration and a sample."""
    sample = SAMPLES[name]
    latest = STORED / f"{name}_v{current_version('classifier')}.pt"
    type(sample.estimator).load(latest).save(tmp_path / "again.pt")
    assert keys(torch.load(tmp_path / "again.pt")) == keys(torch.load(latest))


def keys(value):
    if isinstance(value, dict):
        return {key: keys(item) for key, item in value.items()}
    return [keys(item) for item in value] if isinstance(value, list) else None
