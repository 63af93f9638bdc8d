"""Making probabilities and standard deviations honest, from predictions for paths that were left out."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.functional import cross_entropy

from gpsig.data.relatives import Relatives
from gpsig.models.priors import penalty

# The softmax: priors and bounds for the log of the factor on the indicators, and for that on the log frequencies.
LOG_SHARPNESS_MEAN = 2.0
LOG_SHARPNESS_STD = math.sqrt(2)
LOG_SHARPNESS_BOUNDS = (-5, 5)
FREQUENCY_WEIGHT_STD = 1.0
FREQUENCY_WEIGHT_BOUNDS = (-3, 1)
MISLABELLED_PATHS = 0.5  # the label smoothing, counted in paths
IMAGINED_PATHS = 2  # added to the count, as in Laplace's rule of succession
TOLERANCE = 1e-10

# The intervals.
COVERAGE = 0.9
NORMAL_QUANTILE = 1.6448536269514722  # within so many standard deviations lies `COVERAGE` of a normal distribution
LEAST_WIDENING = 0.1
LEARNED_PARAMETERS = 20  # about; the kernel has seen the left-out targets, so their errors are a little too small
PARAMETERS_FITTING_RUNS = 8  # of those, about how many can follow a whole run of relatives' errors
STRATUM_PATHS = 10  # the fewest that can set a factor of their own
STRATUM_SPAN = 3  # the ratio of standard deviations that one factor serves


class Softmax(NamedTuple):
    """The logits are `sharpness * predicted indicators + frequency_weight * log(frequencies) + shifts`."""

    sharpness: float
    frequency_weight: float


def fit_softmax(indicators: Tensor, classes: Tensor, weights: Tensor, frequencies: Tensor, shifts: Tensor) -> Softmax:
    """The softmax with the least log-loss.

    Args:
        indicators: `(n, classes)`, as predicted for left-out paths.
        classes: `(n,)`, the position of each one's true class.
        weights: `(n,)`, 1 for a usual path.
        frequencies: `(classes,)`, among the training paths.
        shifts: `(classes,)`, fixed terms in the logits.
    """
    log_frequencies = frequencies.log()
    # Smoothing the labels keeps the sharpness finite when every left-out path is right.
    smoothing = MISLABELLED_PATHS / (len(classes) + IMAGINED_PATHS)

    def loss(point: np.ndarray) -> float:
        log_sharpness, frequency_weight = indicators.new_tensor(point)
        logits = log_sharpness.exp() * indicators + frequency_weight * log_frequencies + shifts
        return float(
            weights @ cross_entropy(logits, classes, reduction="none", label_smoothing=smoothing)
            + penalty(log_sharpness, mean=LOG_SHARPNESS_MEAN, std=LOG_SHARPNESS_STD)
            + penalty(frequency_weight, mean=0, std=FREQUENCY_WEIGHT_STD)
        )

    start = [LOG_SHARPNESS_MEAN, 0.0]
    bounds = [LOG_SHARPNESS_BOUNDS, FREQUENCY_WEIGHT_BOUNDS]
    log_sharpness, frequency_weight = minimize(loss, start, jac="3-point", bounds=bounds, tol=TOLERANCE).x
    return Softmax(math.exp(log_sharpness), float(frequency_weight))


class Widening(NamedTuple):
    """The factor on one output's standard deviations, as a piecewise linear function of their logarithms.

    Attributes:
        knots: `(k,)` logarithms, in increasing order.
        factors: `(k,)`, at those.
    """

    knots: Tensor
    factors: Tensor

    @classmethod
    def learn(cls, errors: Tensor, stds: Tensor, weights: Tensor, relatives: Relatives | None) -> Widening:
        """The factors under which intervals hold `COVERAGE` of the targets in each of the `strata`.

        Args:
            errors: `(n,)`, those for held-out paths.
            stds: `(n,)`, as the GP predicts them, with NaN where there is no target.
            weights: `(n,)`, those paths' weights.
            relatives: Among those paths.
        """
        knots, factors = [], []
        for members in reversed(strata(stds)):
            own_relatives = None if relatives is None else relatives[members]
            factor = _covering_factor(errors[members] / stds[members], weights[members], own_relatives)
            quartiles = stds[members].log().quantile(stds.new_tensor([0.25, 0.75])).tolist() if len(members) else [0.0]
            knots += quartiles
            factors += [factor] * len(quartiles)
        return cls(stds.new_tensor(knots), stds.new_tensor(factors))

    def apply(self, stds: Tensor) -> Tensor:
        """The calibrated standard deviations, from the GP's own."""
        return stds * torch.from_numpy(np.interp(stds.log().numpy(), self.knots.numpy(), self.factors.numpy()))


def strata(stds: Tensor) -> list[Tensor]:
    """The positions of paths, in sets of like standard deviations, the greatest first. NaN is in none.

    Paths that are trivial to predict, such as nearly idle ones, must not set the scale for the others. Most data is
    one stratum. Any last few paths, too few for another, are left out.
    """
    left = (~stds.isnan()).nonzero()[:, 0]
    if len(left) < STRATUM_PATHS:
        return [left]
    found = []
    while len(left) >= STRATUM_PATHS:
        is_member = stds[left] >= stds[left].topk(STRATUM_PATHS).values[-1] / STRATUM_SPAN
        found.append(left[is_member])
        left = left[~is_member]
    return found


def _covering_factor(errors: Tensor, weights: Tensor, relatives: Relatives | None) -> float:
    """The one under which intervals hold `COVERAGE` of these errors, which are in predicted standard deviations."""
    count = len(errors)
    sizes, order = errors.abs().sort()
    # As in conformal prediction, the new path counts too.
    rank = int((weights[order].cumsum(0) / weights.mean() < COVERAGE * (count + 1)).sum())
    factor = max(LEAST_WIDENING, float(sizes[rank]) / NORMAL_QUANTILE) if rank < count else 1.0  # too few to tell
    parameters = LEARNED_PARAMETERS + PARAMETERS_FITTING_RUNS * (design_effect(errors, relatives) - 1)
    return factor * math.sqrt(1 + parameters / max(1, count))


def design_effect(errors: Tensor, relatives: Relatives | None) -> float:
    """How many of these errors are worth one independent error, judged by how alike relatives' are."""
    if relatives is None or not errors.any():
        return 1.0
    sequence, before_relatives = relatives.in_sequence()
    errors = errors[sequence]
    so_far = errors.cumsum(0) - errors
    of_earlier_relatives = so_far - so_far[before_relatives]
    return max(1.0, 1 + 2 * float(errors @ of_earlier_relatives / errors.square().sum()))
