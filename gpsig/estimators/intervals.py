"""A regressor's readout: means in the targets' units, and standard deviations that are calibrated on held-out paths."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from gpsig.data.ragged import RaggedPaths
from gpsig.data.relatives import Relatives
from gpsig.data.scaling import Moments, moments_of_known
from gpsig.estimators.familiarity import Familiarity
from gpsig.estimators.mixture import Noises
from gpsig.estimators.readout import Prediction
from gpsig.estimators.strata import find_strata
from gpsig.estimators.training import Outcome
from gpsig.estimators.training_set import TrainingSet
from gpsig.gp.held_out import design_effect

LEAST_RELATIVE_SPREAD = 1e-12  # of a target's size, so that a constant one is predicted with all but certainty

COVERAGE = 0.9
NORMAL_QUANTILE = 1.6448536269514722  # within so many standard deviations lies `COVERAGE` of a normal distribution
LEAST_WIDENING = 0.1
LEARNED_PARAMETERS = 20  # about; the kernel has seen the left-out targets, so their errors are a little too small
PARAMETERS_FITTING_RUNS = 8  # of those, about how many can follow a whole run of relatives' errors


@dataclass(frozen=True)
class Intervals:
    """The `Readout` of real targets.

    Attributes:
        moments: Of each output.
        factors: `(basis, outputs)`, on the GP's standard deviations at the paths nearest to each of its basis.
    """

    moments: Moments
    factors: Tensor

    @staticmethod
    def outputs(data: TrainingSet) -> Tensor:
        return _moments_with_spread(data.targets).standardise(data.targets)

    @classmethod
    def calibrate(cls, data: TrainingSet, series: RaggedPaths, outcome: Outcome) -> tuple[Self, Familiarity]:
        held_out = outcome.held_out
        mean, variance = held_out.latent
        errors = cls.outputs(data)[held_out.positions] - mean
        strata = find_strata(errors, held_out.likeness, held_out.relatives)
        relative_errors = errors / _stds_with_noise(variance, outcome.fitted.prior.noises)
        weights = data.capped_weights()[held_out.positions]
        each_output = [
            _factors(own_errors, own_strata, weights, held_out.relatives)
            for own_errors, own_strata in zip(relative_errors.T, strata.T, strict=True)
        ]
        factors = torch.stack(each_output, dim=1)[held_out.nearest]
        known_variance = variance.masked_fill(errors.isnan(), torch.nan)
        familiarity = Familiarity.learn(known_variance, strata, outcome.variance, series.lengths)
        return cls(_moments_with_spread(data.targets), factors), familiarity

    def means(self, prediction: Prediction) -> Tensor:
        """`(n, outputs)`, in the targets' units."""
        return self.moments.mean + self.moments.scale * prediction.estimate.mean

    def stds(self, prediction: Prediction, noises: Noises) -> Tensor:
        """`(n, outputs)`: those of new observations, rising to at least the targets' own as trust falls."""
        (mean, variance, nearest), trust = prediction
        calibrated = (_stds_with_noise(variance, noises) * self.factors[nearest]).square()
        # With nothing known, the error is that from a standardised target, of variance 1, to the prediction.
        uninformed = calibrated.maximum(1 + mean.square())
        return uninformed.lerp(calibrated, trust).sqrt() * self.moments.scale

    def effect(self, whole: Tensor, changed: Tensor) -> Tensor:
        return (whole - changed) * self.moments.scale

    def to_stored(self) -> dict[str, Any]:
        return {"mean": self.moments.mean, "scale": self.moments.scale, "factors": self.factors}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return cls(Moments(stored["mean"], stored["scale"]), stored["factors"])


def _factors(errors: Tensor, strata: Tensor, weights: Tensor, relatives: Relatives | None) -> Tensor:
    """`(n,)`: the factor of each held-out path's stratum, from one output's errors in predicted standard deviations."""
    factors = torch.empty_like(errors)
    is_known = ~errors.isnan()
    for stratum in strata.unique():
        members = is_known & (strata == stratum)
        # Easier paths pull little on the kernel, so they do not thin out its optimism about harder ones.
        as_hard = is_known & (strata <= stratum)
        optimism = _optimism(errors[as_hard], None if relatives is None else relatives[as_hard])
        factors[strata == stratum] = _covering_factor(errors[members], weights[members]) * optimism
    return factors


def _covering_factor(errors: Tensor, weights: Tensor) -> float:
    """The one under which intervals hold `COVERAGE` of these errors, or 1 if they are too few to tell."""
    count = len(errors)
    sizes, order = errors.abs().sort()
    # As in conformal prediction, the new path counts too.
    rank = int((weights[order].cumsum(0) / weights.mean() < COVERAGE * (count + 1)).sum())
    return max(LEAST_WIDENING, float(sizes[rank]) / NORMAL_QUANTILE) if rank < count else 1.0


def _optimism(errors: Tensor, relatives: Relatives | None) -> float:
    """How many times larger new errors will be than these, whose targets the kernel has seen."""
    parameters = LEARNED_PARAMETERS + PARAMETERS_FITTING_RUNS * (design_effect(errors[:, None], relatives) - 1)
    return math.sqrt(1 + parameters / max(1, len(errors)))


def _moments_with_spread(targets: Tensor) -> Moments:
    """The moments of the known `(n, outputs)` targets, with a spread that is above 0 even for a constant one."""
    mean, spread = moments_of_known(targets)
    least = (LEAST_RELATIVE_SPREAD * targets.nan_to_num().abs().amax(0)).clamp(min=torch.finfo(targets.dtype).tiny)
    return Moments(mean, spread.maximum(least))


def _stds_with_noise(variance: Tensor, noises: Noises) -> Tensor:
    """The standard deviations of new observations, from the GP's own variance, in standardised units."""
    return ((variance + noises.ratios.cpu()) * noises.scales.cpu()).sqrt()
