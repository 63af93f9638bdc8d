"""Making probabilities and standard deviations honest, from predictions for paths that were left out."""

import math
from typing import NamedTuple

import numpy as np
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


def fit_widening(errors: Tensor, weights: Tensor, relatives: Relatives | None) -> float:
    """The factor on the standard deviations under which intervals hold `COVERAGE` of the targets.

    Args:
        errors: `(n,)`, those for held-out paths, in predicted standard deviations.
        weights: `(n,)`, those paths' weights.
        relatives: Among those paths.
    """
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
