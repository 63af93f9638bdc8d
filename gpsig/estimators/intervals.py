"""A regressor's readout: means in the targets' units, and standard deviations that are calibrated on held-out paths."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from gpsig.data.ragged import RaggedPaths
from gpsig.data.relatives import Relatives
from gpsig.data.scaling import Moments, moments_of_known
from gpsig.estimators.familiarity import Familiarity
from gpsig.estimators.mixture import Noises, design_effect
from gpsig.estimators.readout import Prediction
from gpsig.estimators.training import Outcome
from gpsig.estimators.training_set import TrainingSet

LEAST_RELATIVE_SPREAD = 1e-12  # of a target's size, so that a constant one is predicted with all but certainty

COVERAGE = 0.9
NORMAL_QUANTILE = 1.6448536269514722  # within so many standard deviations lies `COVERAGE` of a normal distribution
LEAST_WIDENING = 0.1
LEARNED_PARAMETERS = 20  # about; the kernel has seen the left-out targets, so their errors are a little too small
PARAMETERS_FITTING_RUNS = 8  # of those, about how many can follow a whole run of relatives' errors
STRATUM_PATHS = 10  # the fewest that can set a factor of their own
STRATUM_SPAN = 3  # the ratio of standard deviations that one factor serves


@dataclass(frozen=True)
class Intervals:
    """The `Readout` of real targets.

    Attributes:
        moments: Of each output.
        widenings: Of each output.
    """

    moments: Moments
    widenings: list[Widening]

    @staticmethod
    def outputs(data: TrainingSet) -> Tensor:
        return _moments_with_spread(data.targets).standardise(data.targets)

    @classmethod
    def calibrate(cls, data: TrainingSet, series: RaggedPaths, outcome: Outcome) -> tuple[Self, Familiarity]:
        mean, variance = outcome.latent
        errors = cls.outputs(data)[outcome.held_out] - mean
        stds = _stds_with_noise(variance, outcome.fitted.prior.noises).masked_fill(errors.isnan(), torch.nan)
        weights = data.capped_weights()[outcome.held_out]
        widenings = []
        usual_variance = torch.full_like(variance, torch.nan)
        for output, (own_errors, own_stds) in enumerate(zip(errors.T, stds.T, strict=True)):
            widenings.append(Widening.learn(own_errors, own_stds, weights, outcome.relatives))
            # The hardest stratum is familiar, however many easy paths there are.
            hardest = _strata(own_stds)[0]
            usual_variance[hardest, output] = variance[hardest, output]
        one_kind = torch.zeros_like(outcome.held_out)
        familiarity = Familiarity.learn(usual_variance, one_kind, outcome.variance, series.lengths)
        return cls(_moments_with_spread(data.targets), widenings), familiarity

    def means(self, prediction: Prediction) -> Tensor:
        """`(n, outputs)`, in the targets' units."""
        return self.moments.mean + self.moments.scale * prediction.latent.mean

    def stds(self, prediction: Prediction, noises: Noises) -> Tensor:
        """`(n, outputs)`: those of new observations, rising to at least the targets' own as trust falls."""
        latent, trust = prediction
        own_stds = _stds_with_noise(latent.variance, noises)
        widened = [widening.apply(own) for widening, own in zip(self.widenings, own_stds.T, strict=True)]
        calibrated = torch.stack(widened, dim=1).square()
        # With nothing known, the error is that from a standardised target, of variance 1, to the prediction.
        uninformed = calibrated.maximum(1 + latent.mean.square())
        return uninformed.lerp(calibrated, trust).sqrt() * self.moments.scale

    def effect(self, whole: Tensor, changed: Tensor) -> Tensor:
        return (whole - changed) * self.moments.scale

    def to_stored(self) -> dict[str, Any]:
        widenings = [own._asdict() for own in self.widenings]
        return {"mean": self.moments.mean, "scale": self.moments.scale, "widening": widenings}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        return cls(Moments(stored["mean"], stored["scale"]), [Widening(**own) for own in stored["widening"]])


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
        """The factors under which intervals hold `COVERAGE` of the targets in each of the `_strata`.

        Args:
            errors: `(n,)`, those for held-out paths.
            stds: `(n,)`, as the GP predicts them, with NaN where there is no target.
            weights: `(n,)`, those paths' weights.
            relatives: Among those paths.
        """
        knots, factors = [], []
        for members in reversed(_strata(stds)):
            own_relatives = None if relatives is None else relatives[members]
            factor = _covering_factor(errors[members] / stds[members], weights[members], own_relatives)
            # A factor holds between its stratum's quartiles. With no held-out target, any knots serve.
            logs = stds[members].log() if len(members) else stds.new_zeros(1)
            knots += logs.quantile(stds.new_tensor([0.25, 0.75])).tolist()
            factors += [factor, factor]
        return cls(stds.new_tensor(knots), stds.new_tensor(factors))

    def apply(self, stds: Tensor) -> Tensor:
        """The calibrated standard deviations, from the GP's own."""
        return stds * torch.from_numpy(np.interp(stds.log().numpy(), self.knots.numpy(), self.factors.numpy()))


def _strata(stds: Tensor) -> list[Tensor]:
    """The positions of paths, in sets of like standard deviations, the greatest first. NaN is in none.

    Paths that are trivial to predict, such as nearly idle ones, must not set the scale for the others. Most data is
    one stratum. Any last few paths, too few for another, are left out.
    """
    left = (~stds.isnan()).nonzero()[:, 0]
    if len(left) < STRATUM_PATHS:
        return [left]
    found = []
    while len(left) >= STRATUM_PATHS:
        greatest = stds[left].topk(STRATUM_PATHS).values
        is_member = stds[left] >= greatest.min() / STRATUM_SPAN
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


def _moments_with_spread(targets: Tensor) -> Moments:
    """The moments of the known `(n, outputs)` targets, with a spread that is above 0 even for a constant one."""
    mean, spread = moments_of_known(targets)
    least = (LEAST_RELATIVE_SPREAD * targets.nan_to_num().abs().amax(0)).clamp(min=torch.finfo(targets.dtype).tiny)
    return Moments(mean, spread.maximum(least))


def _stds_with_noise(variance: Tensor, noises: Noises) -> Tensor:
    """The standard deviations of new observations, from the GP's own variance, in standardised units."""
    return ((variance + noises.ratios.cpu()) * noises.scales.cpu()).sqrt()
