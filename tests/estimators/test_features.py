"""Nyström features of paths."""

import pickle

import numpy as np
import pytest
import torch
from gpytorch.kernels import RBFKernel
from numpy.testing import assert_allclose
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score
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
