"""The estimators inside scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import config_context
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpsig import MaternKernel, SignatureGPClassifier, SignatureGPRegressor
from tests.support.estimator_data import classifier, ramps, regressor, waves

pytestmark = pytest.mark.usefixtures("hasty")

INAPPLICABLE = {
    "check_n_features_in_after_fitting": "A row of another width is a path of another length.",
    "check_classifiers_train": "It expects a transposed table to be refused, but that holds two long paths.",
}


@parametrize_with_checks(
    [classifier(views=["profile"]), regressor(views=["profile"])], expected_failed_checks=lambda _: INAPPLICABLE
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@parametrize_with_checks(
    [SignatureGPClassifier(), SignatureGPRegressor(steps=1)], expected_failed_checks=lambda _: INAPPLICABLE
)
def test_scikit_learns_checks_on_the_default_views(monkeypatch, estimator, check):
    check(estimator)


def test_a_search_hands_weights_groups_and_covariates_to_each_fold():
    paths, change = ramps(60)
    site = np.array(["north", "south"] * 30)
    targets = change + 3 * (site == "south")
    groups = np.arange(60) // 4
    with config_context(enable_metadata_routing=True):
        model = regressor().set_fit_request(sample_weight=True, groups=True, covariates=True)
        model.set_score_request(sample_weight=False, covariates=True)
        params = {"sample_weight": 1 + groups % 2, "groups": groups, "covariates": site}
        assert cross_val_score(model, paths, targets, cv=GroupKFold(2), params=params).min() > 0.75


@pytest.mark.parametrize("column", [list, np.array, pd.Series])
def test_a_dict_of_covariates_under_cross_validation_names_a_cure_that_works(column):
    paths, change = ramps(20)
    facts = {"dose": column(change)}
    with config_context(enable_metadata_routing=True):
        model = regressor(views=["profile"]).set_fit_request(covariates=True).set_score_request(covariates=True)
        with pytest.raises(ValueError, match=r"pass pd\.DataFrame\(covariates\)"):
            cross_val_score(model, paths, change, cv=2, params={"covariates": facts}, error_score="raise")
        assert cross_val_score(model, paths, change, cv=2, params={"covariates": pd.DataFrame(facts)}).min() > 0.5


def test_a_grid_search_over_a_pipeline_of_ragged_paths():
    paths, labels = waves(36)
    ragged = [path[: 12 - i % 2] for i, path in enumerate(paths)]
    pipeline = make_pipeline(FunctionTransformer(lambda paths: [np.tanh(path) for path in paths]), classifier())
    grid = {"signaturegpclassifier__static_kernel": [None, MaternKernel(1.5)]}
    search = GridSearchCV(pipeline, grid, cv=2, scoring="neg_log_loss", error_score="raise").fit(ragged, labels)
    assert len(set(search.cv_results_["mean_test_score"])) == 2
    assert (search.predict(ragged) == labels).all()


WIDE = pd.DataFrame(ramps(length=12)[0], columns=[f"t{step}" for step in range(12)])
RISE = WIDE["t11"] - WIDE["t2"]


def test_a_wide_tables_columns_are_matched_by_name(tmp_path):
    model = regressor().fit(WIDE, RISE)
    model.save(tmp_path / "model.pt")
    expected = model.predict(WIDE.to_numpy())
    for copy in model, SignatureGPRegressor.load(tmp_path / "model.pt"):
        assert copy.feature_names_in_.tolist() == list(WIDE)
        assert copy.n_features_in_ == 12
        assert_allclose(copy.predict(WIDE[sorted(WIDE)]), expected)
        with pytest.raises(ValueError, match=r"lacks the columns \['t3'\]"):
            copy.predict(WIDE.drop(columns="t3"))
        with pytest.raises(ValueError, match=r"has the columns \['y'\]"):
            copy.predict(WIDE.assign(y=RISE))


def test_a_fit_to_an_array_forgets_the_feature_names():
    model = regressor().fit(WIDE, RISE).fit(WIDE.to_numpy(), RISE)
    assert not hasattr(model, "feature_names_in_")


def test_leftover_row_numbers_never_reorder():
    with pytest.raises(ValueError, match="mere row numbers"):
        regressor().fit(WIDE, RISE.set_axis(RISE.index[::-1]))
    renumbered = RISE.set_axis(3 * RISE.index[::-1])
    assert_allclose(regressor().fit(WIDE, renumbered).predict(WIDE), regressor().fit(WIDE, RISE).predict(WIDE))


def test_the_columns_of_several_targets_must_keep_their_order():
    targets = pd.DataFrame({"rise": RISE, "end": WIDE["t11"]})
    model = regressor().fit(WIDE, targets)
    assert model.score(WIDE, targets) == pytest.approx(r2_score(targets, model.predict(WIDE)))
    with pytest.raises(ValueError, match=r"Pass targets\[\['rise', 'end'\]\]"):
        model.score(WIDE, targets[["end", "rise"]])


def test_cross_validating_a_long_table_names_a_cure_that_works():
    paths, labels = waves()
    table = pd.concat(dict(enumerate(map(pd.DataFrame, paths))), names=["id", "t"])
    groups = table.index.get_level_values("id")
    with pytest.raises(ValueError, match=r"path for _, path in table.groupby\(level=0\)"):
        cross_val_score(classifier(), table, labels[groups], groups=groups, cv=GroupKFold(2), error_score="raise")
    scores = cross_val_score(classifier(), [path for _, path in table.groupby(level=0)], labels, cv=2)
    assert_allclose(scores, cross_val_score(classifier(), paths, labels, cv=2))


def test_a_text_column_is_named():
    with pytest.raises(ValueError, match=r"in column 'site'\. Drop that column"):
        cross_val_score(regressor(), WIDE.assign(site="north"), RISE, cv=2, error_score="raise")
