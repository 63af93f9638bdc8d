"""The variance at which a classifier's latent functions start under one signature kernel, and their prior's mode.

Training moves it only slowly. A large one suits classes that can be told apart, but fits chance patterns in those that
cannot. So it is large only where a quick regression on a sample finds a signal in the labels.
"""

import math

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from gpsig.kernels.tree import dense_gram
from gpsig.models.inputs.rows import Inputs, joined
from gpsig.models.variational.inducing import shortened

VARIANCE_WITH_SIGNAL = 40.0  # the logits of distinct classes span many units
VARIANCE_WITHOUT_SIGNAL = 1.0

SAMPLE = 256  # paths
MOST_CLASSES = 32  # in the sample, so that each has several paths
SIGNAL_TO_NOISE = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)  # the ratios of variances that are tried
LEAST_EVIDENCE = 3.0  # the log likelihood ratio that counts as a signal; chance gives it about once in a hundred


@torch.no_grad()
def starting_logit_variance(training: Inputs, labels: Tensor, features: nn.Module, kernel: Kernel) -> float:
    """For paths with `(n,)` class positions, whose `features` the `kernel` compares."""
    labels = labels.cpu()
    chosen = balanced_sample(labels, SAMPLE)
    sample = training[chosen]
    rows = joined(shortened(sample.paths, features, length=None), sample.covariates)
    has_signal = evidence_of_signal(dense_gram(kernel, rows).cpu().double(), labels[chosen]) > LEAST_EVIDENCE
    return VARIANCE_WITH_SIGNAL if has_signal else VARIANCE_WITHOUT_SIGNAL


def evidence_of_signal(gram: Tensor, labels: Tensor) -> float:
    """The log likelihood ratio of a GP regression on the classes' indicators, against a constant plus noise."""
    indicators = (labels[:, None] == labels.unique()).to(gram)
    count, classes = indicators.shape
    if classes == 1:
        return 0.0
    # Centring takes the constant out of both models, and one degree of freedom from each axis.
    centring = torch.eye(count).to(gram) - 1 / count
    eigenvalues, eigenvectors = torch.linalg.eigh(centring @ gram @ centring)
    squares = (eigenvectors.T @ centring @ indicators).square().sum(1)
    variances = 1 + gram.new_tensor(SIGNAL_TO_NOISE)[:, None] * eigenvalues.clamp_min(0)
    # The noise takes its likeliest value under each ratio.
    noise_left = (squares / variances).sum(1) / squares.sum()
    return float((-(classes - 1) / 2 * (variances.log().sum(1) + (count - 1) * noise_left.log())).max())


def balanced_sample(labels: Tensor, most: int) -> Tensor:
    """The positions of about as many paths of each class, from all over, since data often comes sorted."""
    classes, counts = labels.unique(return_counts=True)
    commonest = classes[counts.argsort(descending=True, stable=True)[:MOST_CLASSES]]
    members = [(labels == label).nonzero()[:, 0] for label in commonest]
    return torch.cat([each[:: math.ceil(len(each) * len(members) / most)] for each in members])
