"""A posterior through inducing rows, beside the textbook's formulae under Nyström's Gram."""

import numpy as np
import torch
from numpy.testing import assert_allclose
from sklearn.metrics.pairwise import rbf_kernel

from gpsig.data.relatives import Relatives
from gpsig.gp.inducing import JITTER, JointInducingBlock, NormalEquations, Projected, inducing_block, project_rows

RNG = np.random.default_rng(0)
GRAM = rbf_kernel(RNG.normal(size=(15, 3)))  # of 12 training points, of which 5 are inducing, and 3 others
NYSTROM = GRAM[:, :5] @ np.linalg.solve(GRAM[:5, :5] + JITTER * np.eye(5), GRAM[:5])
VALUES = RNG.normal(size=(12, 3))
VALUES[[2, 7], 1] = np.nan
SIGNALS, NOISES = np.array([1.0, 2.0, 0.5]), np.array([0.1, 0.1, 0.5])
GROUPS = np.arange(12) // 3


def gram(rows, others=None, *, diag=False):
    values = torch.tensor(GRAM)[rows[:, None], rows if others is None else others]
    return values.diagonal() if diag else values


def project(positions):
    block = inducing_block(gram, torch.arange(5), torch.zeros(3, 5), None)
    for some in positions.split(2):
        signal, noise = torch.tensor(SIGNALS).diag(), torch.tensor(NOISES).diag()[None]
        yield Projected.of(some, project_rows(block, gram, some), torch.tensor(VALUES)[some], signal, noise)


def textbook(output, at, is_used=True):
    known = np.flatnonzero(is_used & ~np.isnan(VALUES[:, output]))
    prior = SIGNALS[output] * NYSTROM
    across = prior[np.ix_(known, at)]
    gains = np.linalg.solve(prior[np.ix_(known, known)] + NOISES[output] * np.eye(len(known)), across)
    return gains.T @ VALUES[known, output], SIGNALS[output] - (gains * across).sum(0)


def test_each_output_has_its_own_noise_and_its_own_known_paths():
    block = inducing_block(gram, torch.arange(5), *NormalEquations.of(project(torch.arange(12))).solved())
    found = JointInducingBlock(block, torch.tensor(SIGNALS).diag()).project(torch.tensor(GRAM[:5, 12:]), [])
    for output in range(3):
        variance = SIGNALS[output] - found.explained[:, output]
        assert_allclose([found.shift[:, output], variance], textbook(output, [12, 13, 14]))


def test_a_path_is_predicted_without_its_group():
    folds = Relatives.from_groups(torch.tensor(GROUPS)).folds()
    errors, variances = NormalEquations.of(project(torch.arange(12))).leave_out(project, folds, 12)
    assert (errors.isnan().numpy() == np.isnan(VALUES)).all()
    for path, output in np.argwhere(~np.isnan(VALUES)):
        found = [VALUES[path, output] - errors[path, output], variances[path, output] - NOISES[output]]
        assert_allclose(found, np.ravel(textbook(output, [path], GROUPS[path] != GROUPS)))
