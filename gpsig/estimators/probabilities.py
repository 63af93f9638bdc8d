"""A classifier's readout: a softmax that is calibrated on held-out paths."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from gpsig.data.ragged import RaggedPaths
from gpsig.estimators.familiarity import Familiarity
from gpsig.estimators.readout import Prediction
from gpsig.estimators.training import Outcome
from gpsig.estimators.training_set import TrainingSet
from gpsig.gp.priors import penalty

MOST_HEAVY = 256  # paths, the heaviest, that also calibrate as paths that have been seen

# The softmax: priors and bounds for the log of the factor on the indicators, and for that on the log frequencies.
LOG_SHARPNESS_MEAN = 2.0
LOG_SHARPNESS_STD = math.sqrt(2)
LOG_SHARPNESS_BOUNDS = (-5, 5)
FREQUENCY_WEIGHT_STD = 1.0
FREQUENCY_WEIGHT_BOUNDS = (-3, 1)
MISLABELLED_PATHS = 0.5  # the label smoothing, counted in paths
IMAGINED_PATHS = 2  # added to the count, as in Laplace's rule of succession
TOLERANCE = 1e-10


@dataclass(frozen=True)
class Probabilities:
    """The `Readout` whose logits are `factor * the GP's mean + offsets`.

    Attributes:
        factor: One for all classes.
        offsets: `(classes,)`.
        shares: `(classes,)`, of the training paths' weight. They are the probabilities for an unfamiliar path.
    """

    factor: float
    offsets: Tensor
    shares: Tensor

    @staticmethod
    def outputs(data: TrainingSet) -> Tensor:
        frequencies, scale = _frequencies_and_scale(data)
        return (one_hot(data.targets) - frequencies) / scale

    @classmethod
    def calibrate(cls, data: TrainingSet, series: RaggedPaths, outcome: Outcome) -> tuple[Self, Familiarity]:
        # A class's only example or only group is bound to be wrong when held out, which says nothing about later paths.
        positions = outcome.held_out.positions
        is_fair = data.groups_in_each_class()[data.targets[positions]] > 1
        means, variances = (part[is_fair] for part in outcome.held_out.latent)
        classes = data.targets[positions[is_fair]]
        familiarity = Familiarity.learn(variances, classes[:, None], outcome.variance, series.lengths)

        # A path that came very many times will come again, and the GP will then have seen it.
        capped = data.capped_weights()
        weights = capped[positions[is_fair]]
        heavy_count = min(MOST_HEAVY, int((data.weights > capped).sum()))
        excess, heavy = (data.weights - capped).topk(heavy_count)
        if len(heavy):
            means = torch.cat([means, outcome.fitted.predict(series[heavy], data.covariates[heavy]).mean])
            classes = torch.cat([classes, data.targets[heavy]])
            weights = torch.cat([weights, excess * len(positions) / len(data)])

        frequencies, scale = _frequencies_and_scale(data)
        shares = data.targets.bincount(data.weights) / data.weights.sum()
        shifts = (shares / frequencies).log()  # Bayes' rule, from the classes as the GP saw them to the weighted ones
        softmax = fit_softmax(means * scale + frequencies, classes, weights / capped.mean(), frequencies, shifts)
        offsets = softmax.sharpness * frequencies + softmax.frequency_weight * frequencies.log() + shifts
        return cls(softmax.sharpness * scale, offsets, shares), familiarity

    def logarithms(self, prediction: Prediction) -> Tensor:
        """`(n, classes)`: those of the calibrated probabilities, mixed with the classes' shares as trust falls."""
        estimate, trust = prediction
        calibrated = self._logits(estimate.mean).log_softmax(1)
        return torch.logaddexp(trust.log() + calibrated, (1 - trust).log() + self.shares.log())

    def effect(self, whole: Tensor, changed: Tensor) -> Tensor:
        logits = self._logits(whole)
        is_predicted = one_hot(logits.argmax(1), logits.shape[1]).bool()
        return _log_odds(logits, is_predicted) - _log_odds(self._logits(changed), is_predicted)

    def to_stored(self) -> dict[str, Any]:
        return {"factor": self.factor, "offsets": self.offsets, "shares": self.shares}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return cls(**stored)

    def _logits(self, mean: Tensor) -> Tensor:
        return self.factor * mean + self.offsets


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


def _frequencies_and_scale(data: TrainingSet) -> tuple[Tensor, float]:
    """The classes' frequencies as the GP sees them, and one scale for all indicators, to keep their sum constant."""
    totals = data.targets.bincount(data.relative_weights())
    frequencies = totals / totals.sum()
    return frequencies, float((frequencies * (1 - frequencies)).mean().sqrt())


def _log_odds(logits: Tensor, is_chosen: Tensor) -> Tensor:
    """`(n,)`: the log-odds of one class in each row against all the others."""
    return logits[is_chosen] - logits.masked_fill(is_chosen, -torch.inf).logsumexp(1)
