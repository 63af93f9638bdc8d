"""The estimators' conditioning beside the textbook's formulae in NumPy."""

import numpy as np
import torch
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

from gpsig.data.relatives import Relatives
from gpsig.estimators.observations import LEAST_NOISE, Observations
from gpsig.estimators.posterior import InducingEvidence, Posterior
from gpsig.gp.gaussian import whiten

RNG = np.random.default_rng(0)
GRAM = rbf_kernel(RNG.normal(size=(15, 3)))  # of 12 training points and 3 others
VALUES = RNG.normal(size=(12, 3))
VALUES[[2, 7], 1] = np.nan
WEIGHTS = RNG.uniform(0.5, 3, 12)
NOISES = torch.tensor([0.1, 0.1, 0.5], dtype=torch.float64)
GROUPS = np.arange(12) // 3
OBSERVED = Observations(
    torch.tensor(VALUES), torch.tensor(WEIGHTS), False, torch.zeros(12, 0), Relatives.from_groups(torch.tensor(GROUPS))
)
TRAINING, ACROSS = torch.tensor(GRAM[:12, :12]), torch.tensor(GRAM[:12, 12:])


def textbook(gram, output, at, is_used=True):
    """The mean and the variance at some points, each of which has a prior variance of 1."""
    known = np.flatnonzero(is_used & ~np.isnan(VALUES[:, output]))
    noisy = gram[np.ix_(known, known)] + np.diag(NOISES[output].item() / WEIGHTS[known] + LEAST_NOISE)
    across = gram[np.ix_(known, at)]
    gains = np.linalg.solve(noisy, across)
    return gains.T @ VALUES[known, output], 1 - (gains * across).sum(0)


def test_each_output_has_its_own_noise_and_its_own_known_paths():
    mean, variance = Posterior.exact(TRAINING, OBSERVED, NOISES).predict(ACROSS, torch.tensor(1))
    for output in range(3):
        assert_allclose([mean[:, output], variance[:, output]], textbook(GRAM, output, [12, 13, 14]))


def test_a_path_is_predicted_without_its_group():
    found = np.stack(Posterior.exact(TRAINING, OBSERVED, NOISES).leave_out(OBSERVED, NOISES))
    assert (np.isnan(found) == np.isnan(VALUES)).all()
    for path, output in np.argwhere(~np.isnan(VALUES)):
        assert_allclose(found[:, [path], output], textbook(GRAM, output, [path], GROUPS[path] != GROUPS))


def test_inducing_paths_give_the_posterior_under_nystroms_gram():
    evidence = InducingEvidence(TRAINING[:5, :5], OBSERVED.observed_alike(NOISES), NOISES)
    for batch in slice(7), slice(7, None):
        evidence.add(whiten(evidence.root, TRAINING[:5, batch]), OBSERVED[batch])
    mean, variance = evidence.posterior().predict(ACROSS[:5], torch.tensor(1))
    nystrom = GRAM[:, :5] @ np.linalg.solve(GRAM[:5, :5] + LEAST_NOISE * np.eye(5), GRAM[:5])
    for output in range(3):
        assert_allclose([mean[:, output], variance[:, output]], textbook(nystrom, output, [12, 13, 14]))
