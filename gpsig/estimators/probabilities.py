"""From classes to a GP's outputs, and from its predictions to probabilities that are calibrated on held-out paths."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg import helmert
from scipy.optimize import minimize
from torch import Tensor
from torch.nn.functional import cross_entropy, one_hot

from gpsig.estimators.fitted import FittedGP, HeldOut
from gpsig.estimators.training_set import TrainingSet
from gpsig.gp.priors import penalty

MOST_HEAVY = 256  # paths, the heaviest, that also calibrate as paths that have been seen
USUAL_QUANTILE = 0.9  # of the held-out paths' variances, beyond which a path is unfamiliar

# The softmax: priors and bounds for the log of the factor on the indicators, and for that on the log frequencies.
LOG_SHARPNESS_MEAN = 2.0
LOG_SHARPNESS_STD = math.sqrt(2)
LOG_SHARPNESS_BOUNDS = (-5, 5)
FREQUENCY_WEIGHT_STD = 1.0
FREQUENCY_WEIGHT_BOUNDS = (-3, 1)
MISLABELLED_PATHS = 0.5  # the label smoothing, counted in paths
IMAGINED_PATHS = 2  # added to the count, as in Laplace's rule of succession
TOLERANCE = 1e-10


def class_outputs(data: TrainingSet) -> Tensor:
    """`(n, classes - 1)`: the classes' standardised indicators, without the one direction in which they never vary."""
    frequencies, basis = _frequencies_and_basis(data)
    return (one_hot(data.targets) - frequencies) @ torch.linalg.pinv(basis)


class Probabilities(NamedTuple):
    """A softmax of `the GP's means @ factors + offsets`, which fades to the classes' shares for unfamiliar paths."""

    factors: Tensor  # (classes - 1, classes)
    offsets: Tensor  # (classes,)
    shares: Tensor  # (classes,), of the training paths' weight
    usual_variance: float  # the GP's variance at a usual path that it has not seen is below this

    @classmethod
    def calibrate(cls, data: TrainingSet, gp: FittedGP, held_out: HeldOut) -> Probabilities:
        """Those with the least log-loss on the held-out paths."""
        # A class's only example or only group is bound to be wrong when held out, which says nothing about later paths.
        is_fair = data.groups_in_each_class()[data.targets[held_out.positions]] > 1
        positions, means, variances = (part[is_fair] for part in held_out)
        classes = data.targets[positions]
        # What is usual for any class, even a rare one, is usual.
        each_class = [float(variances[classes == each].quantile(USUAL_QUANTILE)) for each in classes.unique()]
        usual_variance = max(each_class, default=float(held_out.variances.max()))

        # A path that came very many times will come again, and the GP will then have seen it.
        capped = data.capped_weights()
        weights = capped[positions]
        excess, heavy = (data.weights - capped).topk(min(MOST_HEAVY, int((data.weights > capped).sum())))
        if len(heavy):
            means = torch.cat([means, gp.means(data.inputs[heavy])])
            classes = torch.cat([classes, data.targets[heavy]])
            weights = torch.cat([weights, excess * len(held_out.positions) / len(data)])

        frequencies, basis = _frequencies_and_basis(data)
        shares = data.targets.bincount(data.weights) / data.weights.sum()
        shifts = (shares / frequencies).log()  # Bayes' rule, from the classes as the GP saw them to the weighted ones
        indicators = means @ basis + frequencies
        sharpness, frequency_weight = _fit_softmax(indicators, classes, weights / capped.mean(), frequencies, shifts)
        offsets = sharpness * frequencies + frequency_weight * frequencies.log() + shifts
        return cls(sharpness * basis, offsets, shares, usual_variance)

    def logarithms(self, means: Tensor, variances: Tensor) -> Tensor:
        """`(n, classes)`, from the GP's `(n, classes - 1)` means and `(n, 1)` variances."""
        familiarity = (self.usual_variance / variances).clamp_max(1).square()
        return torch.lerp(self.shares.log(), self._logits(means), familiarity).log_softmax(1)

    def effects(self, whole: Tensor, changed: Tensor) -> Tensor:
        """`(n, stretches)`: the log-odds that each path's predicted class loses, from the GP's means."""
        logits = self._logits(whole)[:, None]
        is_predicted = one_hot(logits.argmax(-1), logits.shape[-1]).bool()
        return _log_odds(logits, is_predicted) - _log_odds(self._logits(changed), is_predicted)

    def _logits(self, means: Tensor) -> Tensor:
        return means @ self.factors + self.offsets


def _fit_softmax(
    indicators: Tensor, classes: Tensor, weights: Tensor, frequencies: Tensor, shifts: Tensor
) -> tuple[float, float]:
    """The a and the b for which `softmax(a indicators + b log frequencies + shifts)` has the least log-loss.

    `indicators` are `(n, classes)`, as predicted for left-out paths of these true `classes`. A usual weight is 1.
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
    return math.exp(log_sharpness), float(frequency_weight)


def _frequencies_and_basis(data: TrainingSet) -> tuple[Tensor, Tensor]:
    """The classes' frequencies as the GP sees them, and the `(classes - 1, classes)` indicators of each output."""
    totals = data.targets.bincount(data.relative_weights())
    frequencies = totals / totals.sum()
    scale = ((frequencies * (1 - frequencies)).sum() / (len(totals) - 1)).sqrt()
    return frequencies, scale * torch.from_numpy(helmert(len(totals)))


def _log_odds(logits: Tensor, is_chosen: Tensor) -> Tensor:
    """Those of one class, along the last axis, against all the others."""
    return logits.where(is_chosen, 0).sum(-1) - logits.masked_fill(is_chosen, -torch.inf).logsumexp(-1)
