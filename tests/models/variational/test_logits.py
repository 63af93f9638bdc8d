"""A classifier is as sure as its labels allow."""

import numpy as np
import pytest
import torch
from scipy.linalg import null_space
from scipy.stats import multivariate_normal
from sklearn.metrics import log_loss

from gpsig.models import VariationalPathGP
from gpsig.models.variational.start import SIGNAL_TO_NOISE, evidence_of_signal
from tests.support.path_data import LONE_SIGNATURE, walks

PATHS, TARGETS = walks(400)


def test_the_evidence_is_a_likelihood_ratio():
    points = np.linspace(0, 3, 15)
    gram, labels = np.exp(-((points[:, None] - points) ** 2)), np.arange(15) // 5
    paths, classes = null_space(np.ones((1, 15))), null_space(np.ones((1, 3)))
    contrasts = paths.T @ np.eye(3)[labels] @ classes

    def log_likelihood(ratio):
        covariance = ratio * paths.T @ gram @ paths + np.eye(14)
        noise = (contrasts * np.linalg.solve(covariance, contrasts)).mean()
        return multivariate_normal(cov=noise * covariance).logpdf(contrasts.T).sum()

    expected = max(map(log_likelihood, SIGNAL_TO_NOISE)) - log_likelihood(0)
    assert evidence_of_signal(torch.tensor(gram), torch.tensor(labels)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("likelihood", "classes", "options"), [("bernoulli", 2, {}), ("multiclass", 3, LONE_SIGNATURE)]
)
def test_labels_drawn_by_chance_get_even_odds(likelihood, classes, options):
    labels = np.random.default_rng(1).integers(classes, size=400)
    model = VariationalPathGP(PATHS[:100], labels[:100], likelihood=likelihood, inducing=32, **options).fit(
        verbose=False
    )
    assert log_loss(labels[100:], model.predict_proba(PATHS[100:])) < np.log(classes) + 0.04


@pytest.mark.parametrize("threshold", [0, 1.5], ids=["even classes", "a rare class"])
def test_classes_that_differ_start_with_wide_logits(threshold):
    model = VariationalPathGP(PATHS, TARGETS[:, 0] > threshold, likelihood="bernoulli", inducing=4, **LONE_SIGNATURE)
    assert model.covar_module.outputscale.item() == pytest.approx(40)


@pytest.mark.parametrize("views", [["path"], None])
def test_a_sample_that_holds_one_class_can_start_a_model(views):
    model = VariationalPathGP(PATHS[:5], ["a"] * 5, likelihood="bernoulli", classes=["a", "b"], views=views)
    assert model.fit(epochs=1, lr=1e-9, verbose=False).covar_module.outputscale.item() == pytest.approx(1)
