"""Nyström features of paths."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import RBFKernel
from numpy.testing import assert_allclose
from pandas.testing import assert_frame_equal
from sklearn import clone, config_context
from sklearn.cluster import KMeans
from sklearn.linear_model import RidgeCV
from sklearn.metrics import adjusted_rand_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpsig import SignatureFeatures, signature_levels
from gpsig.estimators import features as module
from tests.support.oracles import walks

INAPPLICABLE = dict.fromkeys(
    ["check_n_features_in_after_fitting", "check_transformer_general"],
    "A row of another width is a path of another length.",
)


@parametrize_with_checks([SignatureFeatures(8)], expected_failed_checks=lambda _: INAPPLICABLE)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


def test_inner_products_with_a_landmark_are_the_kernel():
    paths, later = walks(12, 6, 2).numpy(), walks(5, 9, 2).numpy()
    transformer = SignatureFeatures(7, lengthscale=0.5, random_state=0).fit(paths)

    def timed(paths):
        return np.dstack([paths, np.tile(np.arange(paths.shape[1]), (len(paths), 1))])

    mean, std = timed(paths).mean((0, 1)), timed(paths).std((0, 1))
    landmarks = paths[transformer.component_indices_]
    lift = RBFKernel().double().initialize(lengthscale=0.5 * 3**0.5)
    sides = [(timed(each) - mean) / std for each in (later, landmarks)]
    expected = signature_levels(*sides, lift, depth=4, order=1, normalize=True).mean(-1)
    assert_allclose(transformer.transform(later) @ transformer.transform(landmarks).T, expected, atol=1e-6)


@pytest.mark.parametrize("options", [{}, {"depth": None, "order": 2, "static_kernel": RBFKernel()}])
def test_a_paths_features_are_its_own(monkeypatch, options):
    paths = [walks(length, 2).numpy() for length in (3, 40, 1, 8, 9, 200, 5)]
    transformer = SignatureFeatures(length=8, random_state=0, **options)
    together = transformer.fit_transform(paths)
    assert together.shape == (7, 7) and len(transformer.get_feature_names_out()) == 7
    assert_allclose(np.square(together).sum(1), 1, atol=1e-6)
    monkeypatch.setattr(module, "PAIRS_AT_ONCE", 14)
    transformer = pickle.loads(pickle.dumps(transformer))
    assert_allclose(transformer.transform(paths), together, atol=1e-8)
    assert_allclose(np.vstack([transformer.transform([path]) for path in paths]), together, atol=1e-8)


@pytest.mark.parametrize("lengths", [(3, 4, 5), (1, 1, 1)])
@pytest.mark.parametrize("levels", [["id", "t"], ["t", "id"], ["site", "id", "t"]])
def test_a_long_table_gives_a_table_with_a_row_for_each_id(lengths, levels):
    paths = [walks(length, 1).numpy() for length in lengths]
    frames = {name: pd.DataFrame({"x": path[:, 0]}) for name, path in zip("cab", paths, strict=True)}
    rows = pd.concat(frames, names=["id", "t"]).assign(site="north").reset_index()
    table = rows.sort_values("t", kind="stable").set_index(levels)[["x"]]
    ids = rows.drop_duplicates("id").set_index([level for level in levels if level != "t"]).index
    transformer = SignatureFeatures(time_channel="t", random_state=0)
    features = clone(transformer).fit_transform(table)
    assert type(features) is np.ndarray
    assert_allclose(features, SignatureFeatures(random_state=0).fit_transform(paths, times=list(map(range, lengths))))
    expected = pd.DataFrame(features, ids, [f"signaturefeatures{number}" for number in range(3)])

    assert_frame_equal(clone(transformer).set_output(transform="pandas").fit_transform(table), expected)
    with config_context(transform_output="pandas"):
        assert_frame_equal(transformer.fit(table).transform(table), expected)
    in_polars = transformer.set_output(transform="polars").transform(table)
    assert in_polars.columns == list(expected)
    assert_allclose(in_polars.to_numpy(), features)


def test_a_wide_table_keeps_its_index():
    table = pd.DataFrame(walks(3, 4, 1)[..., 0].numpy(), index=list("cab"))
    assert SignatureFeatures().set_output(transform="pandas").fit_transform(table).index.equals(table.index)


def test_long_paths_cost_no_more_cells(solved):
    SignatureFeatures(4, length=10).fit_transform(walks(6, 5000, 2))
    assert max(max(tile.steps) for tile in solved) == 9


def test_clusters_and_novelty():
    times = torch.linspace(0, 6, 20, dtype=torch.float64)[:, None]
    shapes = torch.stack([times.sin(), times.cos(), (3 * times).sin()])
    kinds = np.arange(60) % 2
    transformer = SignatureFeatures(16, random_state=0)
    features = transformer.fit_transform(shapes[kinds] + walks(60, 20, 1, scale=0.2))
    assert adjusted_rand_score(kinds, KMeans(2, random_state=0).fit_predict(features)) == 1
    familiar, _, novel = 1 - np.square(transformer.transform(shapes)).sum(1)
    assert novel > 10 * familiar > 0


@pytest.mark.parametrize(
    ("options", "message"),
    [({"n_components": 0}, "n_components"), ({"length": 1}, "length"), ({"lengthscale": 0}, "lengthscale")],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=f"{message} must be"):
        SignatureFeatures(**options).fit(walks(3, 4, 2))


@pytest.mark.parametrize("is_long", [True, False])
def test_a_pipeline_refuses_targets_that_it_would_pair_with_other_paths(is_long):
    ids = pd.Index([f"B{number}" for number in range(20)], name="batch")
    wide = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 5)).cumsum(1), index=ids)
    table = wide.stack().to_frame("level") if is_long else wide
    ends = wide[4].sort_index()  # B0, B1, B10, as groupby leaves them
    pipeline = make_pipeline(SignatureFeatures(16, random_state=0), RidgeCV())
    for fit in pipeline.fit, pipeline[0].fit:
        with pytest.raises(ValueError, match=r"targets\.loc\[ids\]"):
            fit(table, ends)
    with pytest.raises(ValueError, match="no entry for path 'B0'"):
        pipeline.fit(table, ends.rename({"B0": "A0"}))
    in_order = ends.loc[table.index.unique(level=0)]
    for targets in in_order, in_order.to_numpy():
        assert pipeline.fit(table, targets).score(table, wide[4]) > 0.9
