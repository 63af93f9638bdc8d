"""The record of an optimisation: finished, failed and pending trials."""

from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
import torch
from botorch.utils.multi_objective.pareto import is_non_dominated
from numpy.typing import NDArray
from scipy.stats import rankdata

from gpsig.bo import faults
from gpsig.bo.goals import Goals
from gpsig.bo.matching import are_alike, are_equal
from gpsig.bo.plans import PlansLike, Trial, read_plans
from gpsig.bo.space import PathSpace
from gpsig.data.path_format import PathFormat
from gpsig.data.records import RecordsLike

PlanArrays: TypeAlias = tuple[NDArray, NDArray]  # (n, steps, channels) paths, and their (n, settings) codes

FEWEST_LEADERS = 3


@dataclass(frozen=True)
class Trials:
    """Trials, from the first told to the last. A change makes a new record, so one that fails leaves no trace.

    Attributes:
        space: The allowed plans.
        goals: The outcomes, and what is asked of them.
        path_format: How the paths that are told are read.
        paths: `(n, steps, channels)`.
        codes: `(n, settings)`.
        results: `(n, outcomes)`, with NaN for a missing one.
        in_space: `(n,)`: whether each trial keeps the space's limits.
        was_asked: `(n,)`: whether each answered a proposal.
        pending: `(m, steps, channels)`: proposals that await their result.
        pending_codes: `(m, settings)`.
        cancelled_count: How many proposals were withdrawn.
    """

    space: PathSpace
    goals: Goals
    path_format: PathFormat
    paths: NDArray
    codes: NDArray
    results: NDArray
    in_space: NDArray
    was_asked: NDArray
    pending: NDArray
    pending_codes: NDArray
    cancelled_count: int

    @classmethod
    def empty(cls, space: PathSpace, goals: Goals) -> Self:
        """The record before the first trial."""
        no_paths = np.empty((0, space.steps, space.channels))
        no_codes = np.empty((0, len(space.settings)))
        return cls(
            space=space,
            goals=goals,
            path_format=space.path_format,
            paths=no_paths,
            codes=no_codes,
            results=np.empty((0, len(goals.names))),
            in_space=np.empty(0, dtype=bool),
            was_asked=np.empty(0, dtype=bool),
            pending=no_paths,
            pending_codes=no_codes,
            cancelled_count=0,
        )

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, position: int) -> Trial:
        settings = self.space.setting_codes.values(self.codes[position])
        outcomes = dict(zip(self.goals.names, self.results[position].tolist(), strict=True))
        return Trial(self.paths[position].copy(), settings, outcomes)

    @property
    def failed(self) -> NDArray:
        """`(n,)`: whether each trial gave no outcome at all."""
        return np.isnan(self.results).all(1)

    @property
    def lost(self) -> NDArray:
        """`(n,)`: whether each trial failed, or was asked for and lacks an outcome. Earlier data may lack any."""
        return self.failed | (self.was_asked & ~self.goals.are_complete(self.results))

    @property
    def feasible(self) -> NDArray:
        """`(n,)`: whether each trial is in the space and meets the goals, and so may be reported as the best."""
        return self.in_space & self.goals.are_met(self.results)

    def best_position(self, scores: NDArray | None = None) -> int:
        """The position of the feasible trial that has the highest of `(n,)` scores, or by default of the objective."""
        if len(self.goals.objectives) > 1:
            raise ValueError(f"No one trial is the best at all of {self.goals.objectives}. Choose from `pareto`.")
        positions = np.flatnonzero(self.feasible)
        if len(positions) == 0:
            raise ValueError(self.why_none_is_feasible())
        scores = self.results[:, 0] if scores is None else scores
        return int(positions[scores[positions].argmax()])

    def pareto_positions(self) -> NDArray:
        """Those of the feasible trials that no other beats, by falling first objective."""
        positions = np.flatnonzero(self.feasible)
        objectives = self.results[positions][:, self.goals.is_objective]
        is_unbeaten = is_non_dominated(torch.from_numpy(objectives)).numpy()
        return positions[is_unbeaten][np.argsort(-objectives[is_unbeaten, 0], kind="stable")]

    def leaders(self) -> NDArray:
        """The Pareto set's positions. If those are few, the trials that break the limits least, or score best, join."""
        is_beaten = np.ones(len(self), dtype=bool)
        is_beaten[self.pareto_positions()] = False
        excess = np.maximum(self.goals.low - self.results, self.results - self.goals.high).clip(0)
        excess_ranks = rankdata(np.nan_to_num(excess, nan=np.inf), method="min", axis=0)[:, self.goals.is_limited]
        first_objective = np.nan_to_num(self.results[:, 0], nan=-np.inf)
        ranking = np.lexsort([-first_objective, excess_ranks.sum(1), is_beaten])  # the last key counts most
        return ranking[: max(FEWEST_LEADERS, np.count_nonzero(~is_beaten))]

    def why_none_is_feasible(self) -> str:
        """A sentence for an error or a warning."""
        candidates = self.in_space & ~self.failed
        if not candidates.any():
            return "No trial inside the space has succeeded yet. `tell` a result first."
        return f"No trial meets the limits yet: {self.goals.complaint(self.results[candidates])}."

    def breach(self, path: NDArray, codes: NDArray) -> str | None:
        """The first limit of the space that a plan breaks, in words, or None if it keeps them all."""
        in_path = faults.breach(self.space.limits, self.path_format.channel_names, path)
        return in_path or self.space.setting_codes.breach(codes)

    def with_proposal(self, path: NDArray, codes: NDArray) -> Self:
        """The record with one more pending plan."""
        return replace(
            self,
            pending=np.concatenate([self.pending, path[None]]),
            pending_codes=np.concatenate([self.pending_codes, codes[None]]),
        )

    def with_trials(self, paths: NDArray, codes: NDArray, results: NDArray) -> Self:
        """The record with these new trials, and without the proposals that they answer."""
        trials = self
        in_space = np.zeros(len(codes), dtype=bool)
        was_asked = np.zeros(len(codes), dtype=bool)
        for row, (path, own_codes) in enumerate(zip(paths, codes, strict=True)):
            answered = trials.answered_by(path, own_codes)
            if len(answered) and are_equal(path, trials.pending[answered[0]]).all():
                # float32 can cost a narrow range far from 0 more than the limits tolerate.
                path = trials.pending[answered[0]]
            in_space[row] = self.breach(path, own_codes) is None
            was_asked[row] = len(answered) > 0
            trials = trials._without(answered)
        return replace(
            trials,
            paths=np.concatenate([self.paths, paths]),
            codes=np.concatenate([self.codes, codes]),
            results=np.concatenate([self.results, results]),
            in_space=np.concatenate([self.in_space, in_space]),
            was_asked=np.concatenate([self.was_asked, was_asked]),
        )

    def without_trials(self, positions: list[int]) -> Self:
        """The record without these trials. They count as withdrawn, so that no random path is drawn twice."""
        is_kept = ~np.isin(np.arange(len(self)), positions)
        return replace(
            self,
            paths=self.paths[is_kept],
            codes=self.codes[is_kept],
            results=self.results[is_kept],
            in_space=self.in_space[is_kept],
            was_asked=self.was_asked[is_kept],
            cancelled_count=self.cancelled_count + int(np.count_nonzero(~is_kept)),
        )

    def without_proposals(self, plans: PlansLike, settings: RecordsLike | None) -> Self:
        """The record with these pending plans withdrawn."""
        batch, codes = read_plans(plans, settings, self.path_format, self.space.setting_codes)
        trials = self
        for position, (path, own_codes) in enumerate(zip(batch.paths, codes, strict=True)):
            matches = trials._matches(path, own_codes)
            if len(matches) == 0:
                raise ValueError(f"Path {batch.ids.name(position)} is not pending. `pending` lists the paths that are.")
            trials = trials._without(matches[:1])
        return trials

    def without_running(self, prefix: NDArray, codes: NDArray) -> Self:
        """The record without any proposal that a run with this start follows. An exact fit comes before a near one."""
        matches = self._matches(prefix, codes)
        exact = matches[self._distances(prefix, codes)[matches] == 0]
        matches = exact if len(exact) else matches
        if len(np.unique(self.pending[matches], axis=0)) > 1:
            raise ValueError(
                f"The pending proposals {sorted(matches.tolist())} all begin like this prefix. Say which one the batch "
                "was following with replaces=plan, or pass replaces=[] for none."
            )
        return self._without(matches[:1])

    def runs_of(self, path: NDArray, codes: NDArray) -> NDArray:
        """The positions of the trials that ran this very plan."""
        return np.flatnonzero(are_equal(path, self.paths).all((1, 2)) & are_equal(codes, self.codes).all(1))

    def runs_like(self, path: NDArray, codes: NDArray, *, among: NDArray) -> NDArray:
        """Those of some trials that this plan may stand for, or that may stand for it."""
        told = (path[None], codes[None])
        recorded = (self.paths[among], self.codes[among])
        return among[self._stand_for(told, recorded) | self._stand_for(recorded, told)]

    def is_pending(self, path: NDArray, codes: NDArray) -> bool:
        """Whether this very plan is pending."""
        return bool((self._distances(path, codes) == 0).any())

    def answered_by(self, path: NDArray, codes: NDArray) -> NDArray:
        """The position of the proposal that a new trial of this plan answers, in an array that may be empty."""
        # A repeat of an old trial does not answer a proposal that merely lies close to it.
        return self._matches(path, codes, must_be_rounded=len(self.runs_of(path, codes)) > 0)[:1]

    def _without(self, proposals: NDArray) -> Self:
        return replace(
            self,
            pending=np.delete(self.pending, proposals, axis=0),
            pending_codes=np.delete(self.pending_codes, proposals, axis=0),
        )

    def _matches(self, path: NDArray, codes: NDArray, *, must_be_rounded: bool = False) -> NDArray:
        """The proposals that a path, or its start, may stand for, from the nearest on."""
        proposals = (self.pending[:, : len(path)], self.pending_codes)
        positions = np.flatnonzero(
            self._stand_for((path[None], codes[None]), proposals, must_be_rounded=must_be_rounded)
        )
        return positions[self._distances(path, codes)[positions].argsort(kind="stable")]

    def _stand_for(self, runs: PlanArrays, proposals: PlanArrays, *, must_be_rounded: bool = False) -> NDArray:
        """`(m,)`: whether each run may stand for its proposal. One side has m plans, and the other has one."""
        run_paths, run_codes = runs
        paths, codes = proposals
        settings = self.space.setting_codes
        alike_channels = are_alike(run_paths, paths, self.space.limits.width, must_be_rounded=must_be_rounded)
        alike_numbers = are_alike(run_codes[:, None], codes[:, None], settings.width, must_be_rounded=must_be_rounded)
        alike_settings = np.where(settings.is_category, run_codes == codes, alike_numbers)
        return np.logical_and(alike_channels.all(1), alike_settings.all(1))

    def _distances(self, path: NDArray, codes: NDArray) -> NDArray:
        """`(m,)`: each proposal's largest difference, as a part of the range."""
        in_path = np.abs(self.pending[:, : len(path)] - path) / self.space.limits.width
        in_settings = np.abs(self.pending_codes - codes) / self.space.setting_codes.width
        return np.maximum(in_path.max(axis=(1, 2)), in_settings.max(axis=1, initial=0))
