"""Tables indexed by (id, time): targets follow their ids, and slips in the times are survived or named."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import cross_val_score

from gpsig import SignatureGPClassifier, mmd_test, pack, plots
from gpsig.estimators.inspection import as_seen
from gpsig.models import ExactPathGP, VariationalPathGP
from tests.support.estimator_data import classifier, regressor, waves

PATHS, Y = waves()
IDS = [f"p{i}" for i in range(30)]
START = pd.Timestamp("2024-01-01")
TABLE = pd.concat(
    pd.DataFrame(path, columns=["a", "b"]).assign(id=name, when=START + pd.to_timedelta(np.arange(12), unit="h"))
    for name, path in zip(IDS, PATHS, strict=True)
).reset_index(drop=True)
SHUFFLED = pd.Series(Y, IDS).sample(frac=1, random_state=0)
NAMES = SHUFFLED.map({0: "one", 1: "two", 2: "three"})


def indexed(table=TABLE, **changed):
    return table.assign(**changed).set_index(["id", "when"])


X, IN_HOURS = indexed(), indexed(when=np.tile(np.arange(12), 30))
FRAMES = [X.loc[[name]] for name in IDS]


@pytest.fixture(scope="module")
def fitted():
    return classifier(time_channel="when").fit(X, NAMES)


@pytest.mark.parametrize("paths", [X, X["a"]], ids=["table", "column"])
def test_labels_follow_their_ids(paths):
    model = classifier().fit(paths, SHUFFLED)
    assert_allclose(model.predict_proba(paths), classifier().fit(paths, Y).predict_proba(paths))
    assert model.score(paths, SHUFFLED) == 1
    assert model.score(paths, SHUFFLED.clip(upper=1), sample_weight=SHUFFLED < 2) == 1


@pytest.mark.parametrize("paths", [FRAMES, pd.DataFrame(PATHS[..., 0], IDS)], ids=["list", "wide table"])
@pytest.mark.parametrize("make", [classifier, regressor])
def test_what_scikit_learn_would_pair_by_position_must_have_its_ids_in_order(paths, make):
    model = make().fit(paths, SHUFFLED.loc[IDS])
    assert_allclose(model.predict(paths), make().fit(paths, Y).predict(paths))
    attempts = [
        lambda: model.fit(paths, SHUFFLED),
        lambda: model.score(paths, SHUFFLED),
        lambda: model.score(paths, Y, sample_weight=SHUFFLED),
    ]
    for attempt in attempts:
        with pytest.raises(ValueError, match=r"another order.*\.loc\[ids\].*to_numpy"):
            attempt()


def test_targets_follow_their_ids_in_the_regressor_and_the_models():
    model = regressor().fit(X, SHUFFLED.to_frame())
    assert_allclose(model.predict(X)[:, 0], regressor().fit(X, Y).predict(X))
    assert model.score(X, SHUFFLED) == model.score(X, Y)
    exact = ExactPathGP(X.loc[IDS[:20]], SHUFFLED)
    assert exact.train_targets.tolist() == Y[:20].tolist()
    assert exact.condition_on_observations(X.loc[IDS[20:]], SHUFFLED).train_targets.tolist() == Y.tolist()
    for likelihood in "gaussian", "multiclass":
        assert VariationalPathGP(X, SHUFFLED, likelihood=likelihood, inducing=4).train_targets.tolist() == Y.tolist()


def test_row_numbers_are_positions_unless_they_could_be_the_ids():
    assert ExactPathGP(X, pd.Series(Y)).train_targets.tolist() == Y.tolist()
    backwards = indexed(id=np.repeat(np.arange(30)[::-1], 12))
    with pytest.raises(ValueError, match=r"rename_axis.*to_numpy"):
        ExactPathGP(backwards, pd.Series(Y))
    assert ExactPathGP(backwards, pd.Series(Y).rename_axis("id")).train_targets.tolist() == Y[::-1].tolist()


def test_a_list_of_frames_can_be_cross_validated():
    assert cross_val_score(classifier(time_channel="when"), FRAMES, NAMES.loc[IDS], cv=2).min() > 0.9


def test_columns_are_matched_by_name_when_the_time_is_given_by_position():
    frames = [pd.DataFrame({"t": np.arange(12), "a": path[:, 0], "b": path[:, 1]}) for path in PATHS]
    model = classifier(time_channel=0).fit(frames, Y)
    assert model.channel_names_ == ["a", "b"]
    assert_allclose(model.predict_proba([frame[["t", "b", "a"]] for frame in frames]), model.predict_proba(frames))


@pytest.mark.parametrize("wrong", [pd.Timestamp(0), pd.Timestamp("2023-01-01"), pd.Timestamp("2023-12-01")])
def test_one_wrong_timestamp_is_named_and_spoils_no_other_path(wrong):
    paths = indexed(when=TABLE["when"].mask(TABLE.index == 48, wrong))
    with pytest.warns(UserWarning, match="Path 'p4' has a gap after point 0"):
        model = classifier(time_channel="when").fit(paths, Y)
    assert_allclose(np.diff(as_seen(model, FRAMES[0], None).times), 3600)
    assert model.n_features_in_ == 12
    assert model.score(X.drop("p4", level="id"), SHUFFLED) == 1
    with pytest.warns(UserWarning, match="Path 'p4' has a gap"):
        ExactPathGP(paths, Y, times="when")


@pytest.mark.parametrize(("train", "test"), [(X, IN_HOURS), (IN_HOURS, X)])
def test_dates_and_numbers_are_not_mixed(tmp_path, train, test):
    estimator = classifier(time_channel="when").fit(train, Y)
    estimator.save(tmp_path / "file")
    exact = ExactPathGP(train, Y, times="when")
    copies = SignatureGPClassifier.load(tmp_path / "file"), pickle.loads(pickle.dumps(exact))
    for model in estimator, exact, *copies, VariationalPathGP(train, Y, times="when", inducing=4):
        with pytest.raises(ValueError, match="units cannot be matched"):
            model.predict(test)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda m: m.fit(X, NAMES.drop("p4")), "no entry for path 'p4'"),
        (lambda m: m.fit(X, pd.concat([NAMES, NAMES])), "repeats an id"),
        (lambda m: m.fit(X, NAMES.mask(NAMES.index == "p4")), "label of path 'p4' is missing"),
        (lambda m: ExactPathGP(X, SHUFFLED.mask(NAMES.index == "p4")), "target of path 'p4' is missing"),
        (lambda m: pack(indexed(b=TABLE["b"].mask(TABLE["id"] == "p4"))), "Path 'p4' has no value in channel 'b'"),
        (lambda m: m.predict(X[::-1]), "Path 'p29' has unsorted times"),
        (lambda m: classifier().fit(X[::-1], Y), "Path 'p29' has unsorted times"),
        (lambda m: pack([X.loc["p2"][::-1]]), "Path 0 has unsorted times"),
        (lambda m: m.predict([FRAMES[0], IN_HOURS.loc[["p1"]]]), "'p0' has dates.*'p1' has plain numbers"),
        (lambda m: m.fit(TABLE, Y), "set_index"),
        (lambda m: classifier().fit(TABLE, Y), "set_index"),
        (lambda m: classifier().fit(TABLE[["a", "b"]], Y), "set_index"),
        (lambda m: m.predict(X.loc["p2"]), "single path in a list"),
        (lambda m: m.predict(indexed(when=TABLE["when"].astype(str))), "time of path 'p0' is text.*pd.to_datetime"),
        (lambda m: VariationalPathGP(X, NAMES), 'likelihood="multiclass"'),
        (lambda m: regressor().fit(X, list(NAMES)), "SignatureGPClassifier"),
        (lambda m: plots.plot_explanation(m, X), "holds 30 ids"),
        (lambda m: plots.plot_reliability(regressor(), X, Y), "needs a classifier"),
    ],
)
def test_errors_name_the_id_and_the_cure(fitted, attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt(fitted)


def test_plots_take_tables_and_name_the_prediction_and_the_unit(fitted):
    probability = fitted.predict_proba(X)[2].max()
    for path in X.loc[["p2"]], X.loc["p2"]:
        ax = plots.plot_explanation(fitted, path, stretches=2)
        assert ax.get_title() == f"Predicted three, with probability {probability:.2f}"
        assert ax.get_xlabel() == "hours since the start"
        assert_allclose(ax.lines[0].get_xdata(), np.arange(12))
    assert plots.plot_reliability(fitted, X, NAMES, bins=1).containers[0][0].get_ydata() == [1]
    model = regressor().fit(X, Y)
    title = plots.plot_explanation(model, FRAMES[2], stretches=2).get_title()
    assert float(title.split()[1].rstrip(",")) == pytest.approx(model.predict(X)[2], rel=1e-5)


def test_a_streamed_batchs_targets_follow_their_ids():
    shuffled, ordered = (
        VariationalPathGP(X, Y, inducing=4).fit_posterior([(X, y)], verbose=False) for y in (SHUFFLED, Y)
    )
    assert_allclose(shuffled.predict(X)[0], ordered.predict(X)[0])


def test_the_two_sample_test_refuses_dates_against_numbers():
    with pytest.raises(ValueError, match=r"In y: .*cannot be matched"):
        mmd_test(X, IN_HOURS, times="when")
