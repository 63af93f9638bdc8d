"""What the models expect of a plan, and what a trial of it is worth.

The outcomes' models are independent, so the expected feasible improvement is a product: of the expected improvement,
in the objective or in the hypervolume, and of each limit's chance of being kept. Each factor is taken as a logarithm.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.acquisition.multi_objective.analytic import ExpectedHypervolumeImprovement
from botorch.models.model import Model
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from botorch.utils.multi_objective.pareto import is_non_dominated
from botorch.utils.probability.utils import log_prob_normal_in
from numpy.typing import NDArray
from torch import Tensor
from torch.special import log_ndtr

from gpsig.bo.belief import Belief, Forecast
from gpsig.bo.domain import Domain
from gpsig.bo.search import Acquisition, Scores
from gpsig.bo.trials import Trials

# The part of an objective's standard deviation that the expected improvement counts. Among so many dimensions, the
# whole of it would spend most trials on exploring.
STD_FACTOR = 0.5
BOLDNESS = 0.7  # it grows as this power of the plans that run together, or a round would crowd around one
FINAL_STD_FACTOR = 0.1  # for a plan that is to do well, and not to teach
SMOOTHNESS = 3  # the log prior that a jump across a whole range costs
FADING_TRIALS = 20  # from here on, that falls with the square of the trials
# With no least chance of keeping a limit, that chance counts to this power. Most proposals then keep it, and a risk is
# taken only once safe plans promise little. A least chance can trap the search around a poor plan that is safe.
CAUTION = 5
SAFE_CHANCE = 0.8  # of the trials that a proposal then has to beat
BARRIER = 4.0  # the steepness with which a climb is kept from plans that are not safe enough

FAILURE_DEVIATIONS = 2  # a failed plan is taken to score this many standard deviations below its prediction
BELIEVED_NOISE = 1e-6  # the variance with which a pending plan is taken to score as predicted
LEAST_VARIANCE = 1e-12

MOST_PARTITIONED = 3  # objectives; the volume's partition grows exponentially with them
LEAST_VOLUME = 1e-100  # nearer to 0, the gradient of its logarithm could overflow
REFERENCE_MARGIN = 0.1  # with no limit, the reference point is this part of the front's extent below its worst
RAY_POINTS = 16

Improvement = Callable[[Forecast], Tensor]  # from `(m, objectives)` moments of merits to `(m,)` logarithms


class Outlook:
    """The models of some finished trials, read for their goals. Rows are those of the `whole` space.

    Args:
        beliefs: Those of the objectives and the limited outcomes, by position, as far as they have any yet.
        success: That of not failing, if a trial has.

    Attributes:
        rows: The trials'.
    """

    def __init__(
        self, trials: Trials, whole: Domain, beliefs: dict[int, Belief], success: Belief | None, device: torch.device
    ) -> None:
        self.rows = whole.read(trials.paths, trials.codes).to(device)
        self._trials = trials
        self._goals = trials.goals
        self._whole = whole
        self._beliefs = beliefs
        self._limited = {outcome: belief for outcome, belief in beliefs.items() if self._goals.is_limited[outcome]}
        self._success = success
        # Each one's low limit, high limit and target, as scores.
        marks = torch.from_numpy(np.stack([self._goals.low, self._goals.high, self._goals.target], 1))
        self._marks = {
            outcome: belief.warp.scores(marks[outcome]).where(marks[outcome].isfinite(), marks[outcome]).tolist()
            for outcome, belief in beliefs.items()
        }

    @cached_property
    def expected_results(self) -> NDArray:
        """The trials' results without their noise."""
        results = self._trials.results.copy()
        for outcome, belief in self._beliefs.items():
            expected = belief.warp.undo(belief.moments(self.rows).mean).cpu().numpy()
            results[:, outcome] = np.where(np.isnan(results[:, outcome]), np.nan, expected)
        return results

    def leaders(self, domain: Domain) -> Tensor:
        """The most promising trials, as rows of a domain."""
        positions = self._trials.leaders(self.expected_results)
        return domain.read(self._trials.paths[positions], self._trials.codes[positions])

    def chances(self, rows: Tensor) -> Tensor:
        """`(m,)`: each row's least chance of keeping a limit."""
        each = [self._log_chance(outcome, belief.moments(rows)) for outcome, belief in self._limited.items()]
        return torch.stack([rows.new_zeros(len(rows)), *each]).amin(0).exp()

    def acquisition(
        self, domain: Domain, pending: Tensor, least: float | None, seed: int, is_final: bool
    ) -> Acquisition | None:
        """What a trial of each row is worth, and whether it has any `least` chances, or None if no model can steer."""
        goals = self._goals
        results = self._trials.results
        has_broken_limit = ((results < goals.low) | (results > goals.high)).any(0)
        # An outcome that has always had the same forbidden value shows no way to an allowed one.
        if not self._beliefs or any(outcome not in self._beliefs for outcome in np.flatnonzero(has_broken_limit)):
            return None
        pending = pending.to(self.rows)
        objectives = {
            outcome: self._hopeful(outcome, pending) for outcome in self._beliefs if goals.is_objective[outcome]
        }
        baseline = self._baseline(domain, pending, least or SAFE_CHANCE)
        if len(baseline) and not objectives:
            return None
        improvement = self._improvement(objectives, baseline, seed) if objectives else None
        std_factor = FINAL_STD_FACTOR if is_final else STD_FACTOR * (1 + len(pending)) ** BOLDNESS
        log_prior = _log_smoothness_prior(
            self._whole, domain.as_whole(self.leaders(domain)).to(self.rows), len(results)
        )
        limited = self._limited
        if len(baseline) == 0:  # then nothing else keeps a round's plans apart
            limited = {outcome: _believing(belief, pending) for outcome, belief in limited.items()}

        def score(given: Tensor) -> Scores:
            rows = given.to(self.rows)
            total = log_prior(rows)
            risks = torch.full_like(total, -math.inf)
            if improvement is not None:
                mean, variance = self._merits(objectives, rows)
                total = total + improvement(Forecast(mean, std_factor**2 * variance))
            for outcome, belief in limited.items():
                log_chance = self._log_chance(outcome, belief.moments(rows))
                if least is None:
                    total = total + CAUTION * log_chance
                    continue
                shortfall = (math.log(least) - log_chance) / (1 - least)
                total = total + log_chance - (BARRIER * shortfall).clamp_min(0) ** 2
                risks = risks.maximum(shortfall)
            if self._success is not None:
                # Its noise absorbs failures that come by chance, so only those with a pattern steer the search.
                mean, variance = self._success.moments(rows)
                halfway = (self._success.scores.min() + self._success.scores.max()) / 2
                total = total + log_ndtr((mean - halfway) / (variance + LEAST_VARIANCE).sqrt())
            return Scores(total.to(given.device), risks.to(given.device))

        return score

    def _hopeful(self, outcome: int, pending: Tensor) -> Belief:
        """An objective's belief, whose uncertainty no longer draws the search to failed or pending plans."""
        belief = self._beliefs[outcome]
        failed = self.rows[self._trials.failed]
        if len(failed) and np.isnan(self._goals.target[outcome]):
            sign = int(self._goals.sign[outcome])
            mean, variance = belief.moments(failed)
            merits = (sign * mean).clamp(max=(sign * belief.scores).max()) - FAILURE_DEVIATIONS * variance.sqrt()
            belief = belief.told(failed, sign * merits, belief.noise)
        awaited = self.rows[np.isnan(self._trials.results[:, outcome])]
        return _believing(belief, torch.cat([awaited, pending]))

    def _baseline(self, domain: Domain, pending: Tensor, least: float) -> Tensor:
        """The safe rows that a proposal has to beat. Trials that the domain cannot reach are moved into it."""
        trials = self._trials
        rows = self.rows[trials.in_space & ~trials.failed]
        if not domain.is_whole or len(rows) == 0:
            rows = domain.as_whole(domain.repair(domain.read(trials.paths, trials.codes))).to(self.rows)
        rows = torch.cat([rows, pending])
        return rows[self.chances(rows) >= least]

    def _log_chance(self, outcome: int, moments: Forecast) -> Tensor:
        low, high, _ = self._marks[outcome]
        std = (moments.variance + LEAST_VARIANCE).sqrt()
        if math.isinf(low) or math.isinf(high):
            return log_ndtr((high - moments.mean if math.isinf(low) else moments.mean - low) / std)
        return log_prob_normal_in((low - moments.mean) / std, (high - moments.mean) / std)

    def _merits(self, objectives: dict[int, Belief], rows: Tensor) -> Forecast:
        """`(m, objectives)`, the higher the better."""
        each = []
        for outcome, belief in objectives.items():
            mean, variance = belief.moments(rows)
            target = self._marks[outcome][2]
            sign = int(self._goals.sign[outcome])
            each.append(Forecast(sign * mean, variance) if math.isnan(target) else _closeness(mean - target, variance))
        return Forecast(*(torch.stack(parts, 1) for parts in zip(*each, strict=True)))

    def _improvement(self, objectives: dict[int, Belief], baseline: Tensor, seed: int) -> Improvement:
        floors = []
        for outcome in objectives:
            low, high, target = self._marks[outcome]
            floors.append(-math.inf if not math.isnan(target) else low if self._goals.sign[outcome] > 0 else -high)
        if len(baseline) == 0:  # any safe plan would be a gain, but a good one more so
            return log_improvement(self._merits(objectives, self.rows).mean.amin(0, keepdim=True), floors, seed)
        return log_improvement(self._merits(objectives, baseline).mean, floors, seed)


def log_improvement(means: Tensor, floors: list[float], seed: int = 0) -> Improvement:
    """Improvement over `(n, objectives)` posterior means, which noise does not inflate as it does the best results.

    With several objectives, it is the growth of the volume under their front and above any floors. The closed form is
    exact for one plan at a time, and BoTorch's sampled forms would compile C++ code on their first use.
    """
    model = _Given(len(floors))
    if len(floors) == 1:
        expected = LogExpectedImprovement(model, best_f=means.max())
        return lambda moments: expected(torch.cat(moments, 1)[:, None])
    front = means[is_non_dominated(means)]
    worst, best = front.aminmax(dim=0)
    reference = means.new_tensor(floors)
    reference = reference.where(reference.isfinite(), worst - REFERENCE_MARGIN * (best - worst).clamp(min=1))
    if len(floors) > MOST_PARTITIONED:
        return _log_improvement_along_ray(front, reference, seed)
    volume = ExpectedHypervolumeImprovement(model, reference.tolist(), FastNondominatedPartitioning(reference, front))  # type: ignore[arg-type]
    return lambda moments: volume(torch.cat(moments, 1)[:, None]).clamp(min=LEAST_VOLUME).log()


def _log_improvement_along_ray(front: Tensor, reference: Tensor, seed: int) -> Improvement:
    """How far the front is expected to move along one random ray from the reference point. All rays make its volume."""
    direction = front.new_tensor(np.abs(np.random.default_rng(seed).normal(size=len(reference))))
    direction = direction / direction.norm()
    reach = ((front - reference) / direction).amin(1).max()
    steps = torch.logspace(-3, 1, RAY_POINTS).to(front)  # scores have a spread of 1
    points = reference + (reach + steps[:, None]) * direction

    def improvement(moments: Forecast) -> Tensor:
        deviations = (moments.mean[:, None] - points) / (moments.variance[:, None] + LEAST_VARIANCE).sqrt()
        return (log_ndtr(deviations).sum(-1) + steps.log()).logsumexp(1)

    return improvement


class _Given(Model):
    """Hands BoTorch's analytic acquisition functions the means and then the variances that they are called with."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self._outputs = outputs

    @property
    def num_outputs(self) -> int:
        return self._outputs

    def posterior(self, X: Tensor, posterior_transform: None = None) -> Forecast:  # type: ignore[override]
        return Forecast(*X.chunk(2, -1))


def _closeness(mean: Tensor, variance: Tensor) -> Forecast:
    """Those of minus the size of a normal miss."""
    std = (variance + LEAST_VARIANCE).sqrt()
    size = std * math.sqrt(2 / math.pi) * (-((mean / std) ** 2) / 2).exp() + mean * (mean / std / math.sqrt(2)).erf()
    return Forecast(-size, (mean**2 + variance - size**2).clamp_min(0))


def _believing(belief: Belief, rows: Tensor) -> Belief:
    """Conditioned on the predicted score at each row, which leaves the mean as it is and the variance there at 0."""
    return belief.told(rows, belief.moments(rows).mean, BELIEVED_NOISE) if len(rows) else belief


def _log_smoothness_prior(domain: Domain, leaders: Tensor, trial_count: int) -> Callable[[Tensor], Tensor]:
    """A prior belief that the best plan differs smoothly from one of the `leaders`. It fades as the trials grow.

    The model is least sure of jagged changes, so they draw the search, but they are too many for a few trials to learn.
    """
    weight = SMOOTHNESS * min(1, FADING_TRIALS / trial_count) ** 2 * (not domain.has_few_changes)
    leading_changes = domain.split(leaders)[0].diff(dim=-2)

    def log_prior(rows: Tensor) -> Tensor:
        differences = domain.split(rows)[0].diff(dim=-2)[:, None] - leading_changes
        return -weight * differences.square().sum((-2, -1)).amin(-1)

    return log_prior
