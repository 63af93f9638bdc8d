"""From the trials so far to the next plan: models, an acquisition function and a search."""

import numpy as np
import torch
from botorch.exceptions.errors import OptimizationGradientError
from linear_operator.utils.errors import NanError, NotPSDError
from numpy.typing import NDArray
from torch import Tensor

from gpsig.bo import acquisition
from gpsig.bo.belief import AnalyticModel, Belief
from gpsig.bo.domain import Domain
from gpsig.bo.goals import Goals
from gpsig.bo.learning import Beliefs
from gpsig.bo.search import RESTARTS, Acquisition, are_repeats, best_candidates, best_row, restart_candidates
from gpsig.bo.trials import Trials

FIT_ERRORS = (NanError, NotPSDError, OptimizationGradientError, torch.linalg.LinAlgError)

CARD_CANDIDATES = 16  # times as many as the CPU scores; they are one large job, which a card is always given
# The part of an objective's standard deviation that the expected improvement counts. Among so many dimensions, the
# whole of it would spend most trials on exploring.
STD_FACTOR = 0.5
CAUTIOUS_STD_FACTOR = 0.1
CAUTIOUS_LIMIT_POWER = 4  # on each limit's chance, so that a small risk of breaking it outweighs a large gain
SPARE_DRAWS = 16  # random rows among which a new one is looked for, since a small space repeats itself


class Strategy:
    """Proposes plans for one space and one set of goals. Each call's trials must extend those of the last.

    A `cautious` strategy is for answers that must hold, and for a running batch, which should above all end well. It
    allows for more noise, explores less and takes less risk with the limits.

    Attributes:
        beliefs: The models, which are kept between calls.
    """

    def __init__(self, whole: Domain, goals: Goals, device: torch.device, *, cautious: bool) -> None:
        self.beliefs = Beliefs(whole, goals, device, cautious)
        self._std_factor = CAUTIOUS_STD_FACTOR if cautious else STD_FACTOR
        self._limit_power = CAUTIOUS_LIMIT_POWER if cautious else 1
        self._whole = whole
        self._goals = goals
        self._device = device
        self._candidate_multiple = CARD_CANDIDATES if device.type == "cuda" else 1

    def propose(self, trials: Trials, domain: Domain, seed: int) -> Tensor | None:
        """The row of `domain` that adds most to the finished and the pending trials, if the models can tell."""
        function = self._acquisition(trials, domain, self.beliefs.working_device(trials))
        if function is None:
            return None
        tried = self._tried(trials)
        centres = _leading_rows(trials, domain)
        candidates = restart_candidates(domain, centres, seed=seed, multiple=self._candidate_multiple)
        if self._candidate_multiple > 1:
            on_card = self._acquisition(trials, domain, self._device) or function
            candidates = best_candidates(on_card, domain, candidates, tried, RESTARTS)
        return best_row(function, domain, candidates, tried, seed=seed)

    def draw(self, trials: Trials, domain: Domain, *, seed: int, skip: int) -> Tensor:
        """Row `skip` of the domain's Sobol sequence or, if that has been tried, one of the next that has not."""
        rows = domain.smooth_rows(SPARE_DRAWS, seed=seed, skip=skip)
        tried = self._tried(trials)
        for row in rows.split(1):
            if not are_repeats(domain.as_whole(domain.repair(row, exactly=True)), tried):
                return row[0]
        return rows[0]

    def expected_ranks(self, trials: Trials) -> NDArray:
        """`(n,)`: higher for a higher predicted objective, and lowest where a limit is predicted to break."""
        device = self.beliefs.working_device(trials)
        beliefs = self._beliefs(trials, device)
        rows = self._whole.read(trials.paths, trials.codes).to(device)
        ranks = beliefs[0].moments(rows).mean.argsort().argsort()
        return ranks.where(self._seem_feasible(beliefs, rows), ranks - len(rows)).cpu().numpy()

    def expects_feasible(self, trials: Trials, row: Tensor) -> bool:
        """Whether a `(1, width)` row of the whole space is predicted to keep the limits on the outcomes."""
        device = self.beliefs.working_device(trials)
        return bool(self._seem_feasible(self._beliefs(trials, device), row.to(device)))

    def _tried(self, trials: Trials) -> Tensor:
        finished = self._whole.read(trials.paths, trials.codes)
        return torch.cat([finished, self._whole.read(trials.pending, trials.pending_codes)])

    def _acquisition(self, trials: Trials, domain: Domain, device: torch.device) -> Acquisition | None:
        """The log of the acquisition function, with its models on `device`, or None if no model can steer."""
        goals = self._goals
        beliefs = self._beliefs(trials, device)
        has_broken_limit = ((trials.results < goals.low) | (trials.results > goals.high)).any(0)
        # An outcome that has always had the same forbidden value shows no way to an allowed one.
        if not beliefs or any(outcome not in beliefs for outcome in np.flatnonzero(has_broken_limit)):
            return None
        rows = self._whole.read(trials.paths, trials.codes).to(device)
        for outcome, belief in beliefs.items():
            if goals.is_objective[outcome]:
                is_failure = trials.lost & np.isnan(trials.results[:, outcome])
                beliefs[outcome] = acquisition.with_failures(belief, rows[is_failure])
        baseline = self._baseline(trials, domain, beliefs, device)
        pending = self._whole.read(trials.pending, trials.pending_codes).to(device)
        if len(pending):
            beliefs = {outcome: acquisition.with_pending(belief, pending) for outcome, belief in beliefs.items()}
            baseline = torch.cat([baseline, pending[self._seem_feasible(beliefs, pending)]])

        factors = self._outcome_factors(beliefs, baseline)
        if not factors:
            return None
        success = self.beliefs.of_success(trials, device)
        if success is not None:
            factors.append(acquisition.log_chance_of_success(success))
        leaders = domain.as_whole(_leading_rows(trials, domain)).to(device)
        factors.append(acquisition.log_smoothness_prior(self._whole, leaders, len(trials)))
        return lambda rows: torch.stack([factor(rows.to(device)) for factor in factors]).sum(0).to(rows.device)

    def _outcome_factors(self, beliefs: dict[int, Belief], baseline: Tensor) -> list[Acquisition]:
        """The improvement over `baseline`, and each limit's chance. There are none if no objective has a model."""
        factors = []
        objectives = {}
        if len(baseline):  # with nothing feasible to improve on, the search is only for a plan that keeps the limits
            objectives = {outcome: belief for outcome, belief in beliefs.items() if self._goals.is_objective[outcome]}
            if not objectives:
                return []
            factors.append(self._log_improvement(objectives, baseline))
        for outcome, belief in beliefs.items():
            low, high = self._score_limits(outcome, belief)
            if outcome in objectives:
                low = None  # an improvement is above it already
            if low is not None or high is not None:
                factors.append(acquisition.log_chance_within(belief, low, high, self._limit_power))
        return factors

    def _beliefs(self, trials: Trials, device: torch.device) -> dict[int, Belief]:
        """The models of the objectives and the limited outcomes, by position, as far as they have any yet."""
        outcomes = np.flatnonzero(self._goals.is_objective | self._goals.is_limited).tolist()
        beliefs = {outcome: self.beliefs.of_outcome(trials, outcome, device) for outcome in outcomes}
        return {outcome: belief for outcome, belief in beliefs.items() if belief is not None}

    def _baseline(self, trials: Trials, domain: Domain, beliefs: dict[int, Belief], device: torch.device) -> Tensor:
        """The rows that a proposal has to beat.

        Only a trial that could be reported sets the bar, and only if the domain can reach it. Otherwise the trials
        are moved into the domain, and the models judge them there.
        """
        rows = domain.read(trials.paths, trials.codes)
        if domain.is_whole and trials.feasible.any():
            return rows[trials.feasible].to(device)
        moved = domain.as_whole(domain.repair(rows)).to(device)
        return moved[self._seem_feasible(beliefs, moved)]

    def _seem_feasible(self, beliefs: dict[int, Belief], rows: Tensor) -> Tensor:
        """`(n,)`: whether the predicted outcomes keep every limit."""
        keeps_limits = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
        for outcome, belief in beliefs.items():
            if self._goals.is_limited[outcome]:
                values = belief.warp.undo(belief.moments(rows).mean)
                keeps_limits &= (values >= self._goals.low[outcome]) & (values <= self._goals.high[outcome])
        return keeps_limits

    def _log_improvement(self, objectives: dict[int, Belief], baseline: Tensor) -> Acquisition:
        means = torch.stack([belief.moments(baseline).mean for belief in objectives.values()], 1)
        floors = [self._score_limits(outcome, belief)[0] for outcome, belief in objectives.items()]
        return acquisition.log_improvement(AnalyticModel(list(objectives.values()), self._std_factor), means, floors)

    def _score_limits(self, outcome: int, belief: Belief) -> tuple[float | None, float | None]:
        limits = torch.tensor([self._goals.low[outcome], self._goals.high[outcome]])
        low, high = belief.warp.scores(limits).tolist()
        return low if limits[0].isfinite() else None, high if limits[1].isfinite() else None


def _leading_rows(trials: Trials, domain: Domain) -> Tensor:
    leaders = trials.leaders()
    return domain.read(trials.paths[leaders], trials.codes[leaders])
