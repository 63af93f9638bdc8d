"""From the trials so far to the next plan, or to the one to recommend: models, an acquisition function and a search."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from botorch.exceptions.errors import OptimizationGradientError
from linear_operator.utils.errors import NanError, NotPSDError
from numpy.typing import NDArray
from torch import Tensor

from gpsig.bo.acquisition import Outlook
from gpsig.bo.belief import Belief
from gpsig.bo.domain import Domain
from gpsig.bo.goals import Goals
from gpsig.bo.learning import Beliefs
from gpsig.bo.requests import Request
from gpsig.bo.search import RESTARTS, are_repeats, best_candidates, best_row, restart_candidates
from gpsig.bo.space import PathSpace
from gpsig.bo.trials import Trials
from gpsig.runtime.hosting import process_settings

FIT_ERRORS = (NanError, NotPSDError, OptimizationGradientError, torch.linalg.LinAlgError)

# The least chance of keeping each limit, by default, for a recommendation and for a running batch.
FINAL_CONFIDENCE = 0.9

CARD_CANDIDATES = 16  # times as many as the CPU scores; they are one large job, which a card is always given
SPARE_DRAWS = 16  # random rows among which a new one is looked for, since a small space repeats itself
CPU = torch.device("cpu")


class Strategy:
    """Chooses plans for one space and one set of goals. It keeps its models between calls.

    Attributes:
        whole: The domain of all the plans, whose rows the models take.
    """

    def __init__(self, space: PathSpace, goals: Goals, device: torch.device) -> None:
        self.whole = Domain(space.limits, space.setting_codes)
        self._beliefs = Beliefs(self.whole, goals, device)
        self._device = device
        self._candidate_multiple = CARD_CANDIDATES if device.type == "cuda" else 1

    def propose(
        self, trials: Trials, request: Request, seed: int, first_trials: int, confidence: float | None
    ) -> tuple[NDArray, NDArray, str | None]:
        """The path and the codes that add most to the finished and the pending trials, and a warning if one is due."""
        domain = request.domain
        pool = None if request.pool is None else domain.read(*request.pool)
        started = trials.only(sorted([*trials.finished.entries, *trials.pending.entries]))
        tried = self.whole.read(started.paths, started.codes)
        row = doubt = None
        if len(started) >= max(1, first_trials):
            own_seed = int(np.random.SeedSequence([seed, trials.next_number]).generate_state(1)[0])
            least = confidence or (FINAL_CONFIDENCE if domain.has_prefix else None)
            try:
                row = self._search(trials, domain, pool, tried, own_seed, least, is_final=domain.has_prefix)
                doubt = self._doubt(trials, domain, row, least, is_asked=confidence is not None)
            except FIT_ERRORS as error:
                doubt = f"The model failed, so this proposal is a random path: {error}"
        if row is None:
            row = _draw(domain, pool, tried, seed=seed, skip=trials.next_number)
        if request.pool is None or pool is None:
            paths, codes = domain.write(row[None])
        else:
            paths, codes = (part[(pool == row).all(1).numpy()] for part in request.pool)
        return paths[0], codes[0], doubt

    def recommend(self, trials: Trials, domain: Domain, seed: int, confidence: float | None) -> tuple[NDArray, NDArray]:
        """As `Optimizer.recommend`."""
        least = confidence or FINAL_CONFIDENCE
        finished = trials.finished.by_number
        finished.best()  # which says why, if there is no one best trial
        outlook = self._outlook(finished, CPU)
        is_safe = finished.feasible & (outlook.chances(outlook.rows) >= least).numpy()
        if domain.is_whole and is_safe.any():
            position = np.where(is_safe, finished.goals.merits(outlook.expected_results)[:, 0], -np.inf).argmax()
            return finished.inside(finished.paths[position], finished.codes[position])
        row = self._search(finished, domain, None, outlook.rows[:0], seed, least, is_final=True)
        if row is None:
            raise ValueError("The objective has no model until two of its values differ. `tell` more results first.")
        chance = float(outlook.chances(row[None]))
        if chance < least:
            raise ValueError(
                f"No plan is known to keep each limit with a chance of {least:g}: the best has {chance:.3f}. Run "
                "more trials, or lower the optimizer's `confidence`."
            )
        (path,), (codes,) = domain.write(row[None])
        return path, codes

    def of_every_outcome(self, trials: Trials) -> dict[str, Belief]:
        """The models by name, on the CPU."""
        beliefs = {}
        for outcome, name in enumerate(trials.goals.names):
            belief = self._beliefs.of_outcome(trials.finished.by_number, outcome, CPU)
            if belief is None:
                raise ValueError(f"{name!r} has no model until two of its values differ. `tell` more results first.")
            beliefs[name] = belief
        return beliefs

    def _outlook(self, finished: Trials, device: torch.device) -> Outlook:
        goals = finished.goals
        outcomes = np.flatnonzero(goals.is_objective | goals.is_limited).tolist()
        with _quietly():
            beliefs = {outcome: self._beliefs.of_outcome(finished, outcome, device) for outcome in outcomes}
            success = self._beliefs.of_success(finished, device)
        known = {outcome: belief for outcome, belief in beliefs.items() if belief is not None}
        return Outlook(finished, self.whole, known, success, device)

    def _search(
        self,
        trials: Trials,
        domain: Domain,
        pool: Tensor | None,
        tried: Tensor,
        seed: int,
        least: float | None,
        is_final: bool,
    ) -> Tensor | None:
        """The best row of the domain or of the pool, if the models can tell."""
        finished = trials.finished.by_number
        waiting = trials.only(() if is_final else sorted(trials.pending.entries))
        pending = self.whole.read(waiting.paths, waiting.codes)
        outlook = self._outlook(finished, self._beliefs.working_device(finished))
        with _quietly():
            function = outlook.acquisition(domain, pending, least, seed, is_final)
            if function is None:
                return None
            if pool is not None:
                # Under noise a recipe is worth running again, but not twice at once.
                is_new = ~are_repeats(pool, tried)
                return best_candidates(function, domain, pool, tried if is_new.any() else pending, 1)[0]
            candidates = restart_candidates(
                domain, outlook.leaders(domain), seed=seed, multiple=self._candidate_multiple
            )
            if self._candidate_multiple > 1:
                on_card = self._outlook(finished, self._device).acquisition(domain, pending, least, seed, is_final)
                candidates = best_candidates(on_card or function, domain, candidates, tried, RESTARTS)
            return best_row(function, domain, candidates, tried, seed=seed)

    def _doubt(
        self, trials: Trials, domain: Domain, row: Tensor | None, least: float | None, is_asked: bool
    ) -> str | None:
        finished = trials.finished.by_number
        if len(finished) and trials.goals.is_limited.any() and not finished.feasible.any():
            return f"{finished.why_none_is_feasible()} This proposal looks for a feasible trial."
        if row is None or least is None:
            return None
        chance = float(self._outlook(finished, CPU).chances(domain.as_whole(row[None])))
        if chance >= (least if is_asked else 0.5):
            return None
        subject = (
            "This batch will probably break a limit" if domain.has_prefix and chance < 0.5 else "No plan is so safe"
        )
        return f"{subject}: this one keeps each limit on its outcomes with a chance of {chance:.2f}, not {least:g}."


def _draw(domain: Domain, pool: Tensor | None, tried: Tensor, *, seed: int, skip: int) -> Tensor:
    """Row `skip` of the domain's Sobol sequence or the pool's nearest to it, or else the next that is not tried."""
    rows = domain.smooth_rows(SPARE_DRAWS, seed=seed, skip=skip)
    if pool is not None:
        rows = pool[(pool - rows[0]).norm(dim=1).argsort(stable=True)]
    for row in rows.split(1):
        if not are_repeats(domain.as_whole(domain.repair(row, exactly=True)), tried):
            return row[0]
    return rows[0]


@contextmanager
def _quietly() -> Iterator[None]:
    """BoTorch warns of jitter and of climbs that stop short, which spoil no plan. It changes the filters too."""
    with process_settings, warnings.catch_warnings(record=True, action="ignore"), torch.enable_grad():
        yield
