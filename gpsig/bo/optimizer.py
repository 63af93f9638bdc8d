"""Ask for paths, run them, tell the results."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace
from types import EllipsisType
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpsig.bo import tables, telling
from gpsig.bo.campaign import Campaign
from gpsig.bo.domain import Domain
from gpsig.bo.goals import Constraints, Goals, Objectives
from gpsig.bo.plans import Plan, PlansLike, holds_plans
from gpsig.bo.running import read_what_is_fixed
from gpsig.bo.saving import Files, Run
from gpsig.bo.space import PathSpace
from gpsig.bo.strategy import FIT_ERRORS
from gpsig.bo.trials import Trials
from gpsig.data.records import RecordsLike
from gpsig.data.typing import Numbers
from gpsig.runtime.devices import cpu_by_default, read_device
from gpsig.runtime.hosting import process_settings
from gpsig.runtime.options import check_integer
from gpsig.storage.files import FileName


class Optimizer(Campaign):
    """Bayesian optimisation over a `PathSpace`, for experiments that you run yourself. It maximises.

    The first trials are smooth random paths. Each later one maximises the expected improvement
    `E[max(f(path) - best, 0)]` under a signature GP of the results, times the chance of keeping each limit, and the
    chance of success once a trial has failed. With several objectives, the improvement is that of the hypervolume.
    What it proposes depends only on the seed and the trials, so a loaded optimizer goes on as the saved one would.

    Args:
        space: The allowed paths and settings.
        objectives: The name of the outcome to maximise, or a list of several. By default a result is one number.
        constraints: `(low, high)` limits on outcomes, by name, with None for an open side. An outcome with
            `(None, None)` is only recorded and predicted. An objective may have limits too.
        seed: Fixes every random choice. Global random states are left alone.
        first_trials: How many smooth random paths come before the model is used. Earlier data counts towards them.
        device: A card scores more candidates, and takes over the model once the trials are many.

    Examples:
        >>> from gpsig.bo import Optimizer, PathSpace
        >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=8))
        >>> paths = optimizer.ask(3)
        >>> optimizer.tell(paths[:2], [3.1, None])
        >>> optimizer
        Optimizer(2 trials, 1 failed, 1 pending)
        >>> optimizer.best_value
        3.1

        With settings, and a limit on a second outcome:

        >>> space = PathSpace([(0, 1)], steps=8, settings={"strain": ["A", "B"]})
        >>> optimizer = Optimizer(space, objectives="titre", constraints={"impurity": (None, 0.35)})
        >>> optimizer.tell(optimizer.ask(2), [{"titre": 3.1, "impurity": 0.4}, {"titre": 2.7, "impurity": 0.3}])
        >>> optimizer.best_value
        2.7
    """

    @cpu_by_default
    def __init__(
        self,
        space: PathSpace,
        *,
        objectives: Objectives = None,
        constraints: Constraints = None,
        seed: int = 0,
        first_trials: int = 10,
        device: str | torch.device = "cpu",
    ) -> None:
        if not isinstance(space, PathSpace):
            raise TypeError(f"space must be a PathSpace, such as PathSpace([(0, 1)], steps=30), got {space!r}.")
        self.seed = check_integer("seed", seed, least=0)
        self.first_trials = check_integer("first_trials", first_trials, least=0)
        self.device = read_device(device)  # a missing device is found before the first trials are run
        goals = Goals(objectives, constraints)
        tables.check_names(space, goals)
        super().__init__(Trials.empty(space, goals), self.device)
        self._files = Files()

    @cpu_by_default
    def ask(
        self,
        q: int | None = None,
        *,
        prefix: Numbers | None = None,
        settings: RecordsLike | None = None,
        replaces: PlansLike | None = None,
    ) -> NDArray | Plan | list[Plan]:
        """Propose plans that satisfy the space's limits. They are pending until told or cancelled.

        No trial is proposed again while the search finds anything else. While no trial meets the limits on the
        outcomes, a proposal looks for one, with a warning. If the model cannot be fitted, it is random, with a warning.

        Args:
            q: How many plans to run side by side. Each takes those already pending into account.
            prefix: `(steps so far, channels)`: what a half-run batch has had. The proposal begins with it, and goes on
                within what is left of the limits.
            settings: Fixes some or all of the settings. A `prefix` needs them all, as its batch is running with them.
            replaces: The pending proposal that the half-run batch was following, which is withdrawn, or `[]` for none.
                By default it is the one that begins with `prefix`. If none of those pending does, there is a warning.

        Returns:
            One `(steps, channels)` path, or `(q, steps, channels)` if `q` is given. If the space has settings, one
            `Plan` or a list of `q`.

        Raises:
            ValueError: If no way to go on from `prefix` keeps the limits, if several pending proposals begin with it
                and `replaces` does not say which is meant, or if a setting is not of the space.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 2), (290, 320)], steps=12))
            >>> optimizer.ask().shape, optimizer.ask(4).shape, len(optimizer.pending)
            ((12, 2), (4, 12, 2), 5)

            Three of the four litres are gone after two steps:

            >>> path = Optimizer(PathSpace([(0, 2)], steps=6, total=4)).ask(prefix=[2, 1])
            >>> print(path[:2, 0], path.sum() <= 4)
            [2. 1.] True
        """
        count = 1 if q is None else check_integer("q", q, least=1)
        trials = self._trials
        domain = self._whole
        if replaces is not None and prefix is None:
            raise ValueError("replaces goes with a prefix. To withdraw a proposal that has not begun, `cancel` it.")
        if prefix is not None or settings is not None:
            start, fixed = read_what_is_fixed(trials, prefix, settings)
            domain = Domain(self.space.limits, self.space.setting_codes, prefix=start, fixed=fixed)
            trials = self._without_replaced(start, fixed, replaces, settings)
        for _ in range(count):
            (path,), (codes,) = domain.write(self._propose(trials, domain)[None])
            trials = trials.with_proposal(path, codes)

        breach = trials.breach(path, codes) if domain.has_prefix else None
        if breach is not None:
            _warn(f"This prefix breaks a limit: {breach}. The rest keeps them all, but the trial cannot be the best.")
        if len(trials) >= max(self.first_trials, 1) and trials.goals.is_limited.any() and not trials.feasible.any():
            _warn(f"{trials.why_none_is_feasible()} This proposal looks for a feasible trial.")
        self._trials = trials
        proposals = self.pending[-count:]
        return proposals[0] if q is None else proposals

    @cpu_by_default
    def tell(
        self,
        paths: PlansLike,
        values: Numbers | RecordsLike | EllipsisType | None = ...,
        *,
        settings: RecordsLike | None = None,
        repeats: bool | None = None,
    ) -> None:
        """Record results: of proposals, in any order, or of earlier experiments.

        A plan answers the nearest pending proposal that it rounds, or that is within 5 % of each range in every value.
        One outside the space informs the model, with a warning, but is never the best. A call that raises changes
        nothing.

        For an outcome that comes late, tell the same plan again with it, as it was proposed or as it was run. Outcomes
        that add to those of an earlier trial of that plan, and contradict none, complete that trial. A row of
        `to_frame` that has a trial's number and plan is that trial, and can only fill its gaps.

        Tables are matched to the channels by name, also after `save` and `load`. If the space has no names, the first
        table with text columns fixes them, and must have them in the order of the space's bounds. Times in a
        path's index put its rows in order, and must be those of the steps.

        Args:
            paths: The paths as they were run, with no value missing. One is `(steps, channels)`: a list, an array, a
                tensor or a table. Several are `(n, steps, channels)`, a list of paths, or a table indexed by
                (id, time). With one channel, `(steps,)` and `(n, steps)` will do. Also a `Plan`, a list of plans, or a
                table like `to_frame`'s, which needs no other argument.
            values: One number for each path. A Series is matched by id if the paths have ids. `None`, NaN, NA, a
                masked value or minus infinity marks a failed trial, which later proposals keep away from.
                Named outcomes are a dict, a list of dicts, a dict of columns or a table, and any may be missing.
                The settings may be among them.
            settings: Those of bare paths, given like named outcomes. One dict holds for all the paths.
            repeats: Whether a plan that is already recorded was run again. True makes every row a new trial. False is
                for a sheet that was told before: only new rows and outcomes are recorded. By default, a row that only
                restates a trial, and answers no proposal, is refused. If results have no names, it is a new trial,
                with a warning.

        Raises:
            ValueError: If a path has another shape, a gap, text or other times than the steps', if its columns are not
                the known ones, if the values are not numbers below infinity, if an outcome or a setting is unknown, if
                a late outcome could belong to several trials, or if a row restates or contradicts its own trial.

        Examples:
            >>> import pandas as pd
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 2), (290, 320)], steps=2))
            >>> optimizer.tell(pd.DataFrame({"feed": [0, 1], "heat": [295, 300]}), 2.7)
            >>> optimizer.tell(pd.DataFrame({"heat": [310, 305], "feed": [2, 1]}), 3.1)
            >>> optimizer.best_path.tolist()
            [[2.0, 310.0], [1.0, 305.0]]

            An assay that comes late:

            >>> optimizer = Optimizer(PathSpace([(0, 2)], 2), objectives="titre", constraints={"impurity": (0, 0.35)})
            >>> optimizer.tell([1, 2], {"titre": 3.1})
            >>> optimizer.tell([1, 2], {"impurity": 0.3})
            >>> optimizer
            Optimizer(1 trials, 1 feasible, 0 failed, 0 pending)
        """
        if not (repeats is None or isinstance(repeats, bool)):
            raise TypeError(f"repeats must be True, False or None, got {repeats!r}.")
        if values is not ...:
            tables.refuse_own_outcomes(self._trials, paths)
        elif settings is None:
            values = tables.outcomes_in(self._trials, paths)
        else:
            raise TypeError("Give the paths' results too, or None for a failure.")
        trials, doubt = telling.with_results(self._trials, paths, values, settings, repeats)
        if doubt:
            _warn(doubt)
        first_new = len(self._trials)
        outside = first_new + np.flatnonzero(~trials.in_space[first_new:])
        if len(outside):
            _warn(_describe_outside(trials, outside))
        self._trials = trials

    @cpu_by_default
    def correct(self, trial: int, values: Numbers | RecordsLike | None) -> None:
        """Change the results of a recorded trial. To change its plan, `remove` it and `tell` it again.

        Args:
            trial: Its number in `to_frame`.
            values: Its result, or a dict of the outcomes that change. None erases one, or by itself marks a failure.

        Raises:
            ValueError: If there is no such trial, or if `tell` would refuse the values.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=8), objectives="titre")
            >>> optimizer.tell(optimizer.ask(2), {"titre": [32.2, 4.1]})
            >>> optimizer.correct(0, {"titre": 3.22})
            >>> optimizer.best_value
            4.1
        """
        self._trials = telling.with_correction(self._trials, self._position(trial), values)

    @cpu_by_default
    def remove(self, trials: int | Iterable[int]) -> None:
        """Erase recorded trials. Later ones move up, and so get new numbers. Pending proposals stay.

        Args:
            trials: One number in `to_frame`, or several.

        Raises:
            ValueError: If one is no trial's number. None is then erased.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=8))
            >>> optimizer.tell(optimizer.ask(3), [1, 2, 3])
            >>> optimizer.remove(1)
            >>> optimizer.values.tolist()
            [1.0, 3.0]
        """
        numbers = trials if isinstance(trials, Iterable) else [trials]
        self._trials = self._trials.without_trials([self._position(number) for number in numbers])
        # The fitted models know the trials by their positions.
        self._start_models(self.device)

    @cpu_by_default
    def cancel(self, paths: PlansLike, *, settings: RecordsLike | None = None) -> None:
        """Withdraw pending proposals that will not be run.

        Args:
            paths: One proposal or several, in any form that `tell` takes.
            settings: Their settings, if they are bare paths.

        Raises:
            ValueError: If one of them is not pending. None is then withdrawn.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=8))
            >>> optimizer.cancel(optimizer.ask(3)[1:])
            >>> len(optimizer.pending)
            1
        """
        trials = self._trials.without_proposals(paths, settings)
        withdrawn_count = len(self._trials.pending) - len(trials.pending)
        self._trials = replace(trials, cancelled_count=trials.cancelled_count + withdrawn_count)

    @cpu_by_default
    def save(self, file: FileName) -> None:
        """Write the space, the goals, the options and every trial, pending ones included.

        Args:
            file: Where to write. `~` is the home folder. An earlier file stays whole until the new one is complete.

        Raises:
            FileExistsError: If another writer has changed the file's trials since this optimizer read or wrote it.
            OSError: If the file cannot be written.

        Examples:
            >>> import os, tempfile
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     Optimizer(PathSpace([(0, 1)], steps=8)).save(f"{folder}/campaign.pt")
            ...     os.listdir(folder)
            ['campaign.pt']
        """
        self._files.save(file, Run(self.seed, self.first_trials, self._trials))

    @classmethod
    @cpu_by_default
    def load(cls, file: FileName, *, device: str | torch.device = "cpu") -> Self:
        """Read a file that `save` wrote, in this or an earlier release. No code in it is run.

        Args:
            file: The file.
            device: A card scores more candidates, and takes over the model once the trials are many.

        Returns:
            An optimizer that goes on as the saved one would have.

        Raises:
            ValueError: If the file is damaged, is not an optimizer's, or comes from a newer gpsig.

        Examples:
            >>> import tempfile
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=8))
            >>> optimizer.tell(optimizer.ask(2)[0], 1.5)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     optimizer.save(f"{folder}/campaign.pt")
            ...     Optimizer.load(f"{folder}/campaign.pt")
            Optimizer(1 trials, 0 failed, 1 pending)
        """
        files = Files()
        seed, first_trials, trials = files.load(file)
        optimizer = cls(trials.space, **trials.goals.arguments(), seed=seed, first_trials=first_trials, device=device)
        optimizer._trials = trials
        optimizer._files = files
        return optimizer

    def _position(self, number: int) -> int:
        position = check_integer("A trial's number", number, least=0)
        if position >= len(self._trials):
            raise ValueError(f"There is no trial {position}. `to_frame` numbers the {len(self._trials)} trials from 0.")
        return position

    def _without_replaced(
        self, start: NDArray, fixed: NDArray, replaces: PlansLike | None, settings: RecordsLike | None
    ) -> Trials:
        """The trials without the proposal that a batch with this start and these settings was following."""
        if replaces is not None:
            return self._trials.without_proposals(replaces, None if holds_plans(replaces) else settings)
        if len(start) == 0 or len(self._trials.pending) == 0:
            return self._trials
        trials = self._trials.without_running(start, fixed)
        if len(trials.pending) == len(self._trials.pending):
            _warn(
                "No pending proposal has this prefix and these settings, so none is replaced. If the batch strayed "
                "from one, `cancel` that. Pass replaces=plan to name it, or replaces=[] for none.",
                depth=2,
            )
        return trials

    def _propose(self, trials: Trials, domain: Domain) -> Tensor:
        """The next row of the domain."""
        strategy = self._cautious if domain.has_prefix else self._bold
        started_count = len(trials) + len(trials.pending)
        # Counting the cancelled proposals too gives each one a random draw of its own.
        draw = started_count + trials.cancelled_count
        if started_count >= self.first_trials:
            seed = int(np.random.SeedSequence([self.seed, draw]).generate_state(1)[0])
            try:
                # BoTorch warns of jitter and of climbs that stop short. Neither spoils a proposal.
                with process_settings, warnings.catch_warnings(record=True, action="ignore"), torch.enable_grad():
                    row = strategy.propose(trials, domain, seed)
                if row is not None:
                    if domain.has_prefix:
                        self._warn_if_unlikely(trials, domain.as_whole(row[None]))
                    return row
            except FIT_ERRORS as error:
                _warn(f"The model failed, so this proposal is a random path: {error}", depth=2)
        return strategy.draw(trials, domain, seed=self.seed, skip=draw)

    def _warn_if_unlikely(self, trials: Trials, row: Tensor) -> None:
        """Of a running batch's best plan. While no trial is feasible, `ask` has a warning of its own."""
        if trials.feasible.any() and not self._cautious.expects_feasible(trials, row):
            _warn(
                "This batch will probably break a limit on its outcomes. This plan is its best chance of keeping them.",
                depth=3,
            )


def _describe_outside(trials: Trials, positions: NDArray) -> str:
    first = positions[0]
    breach = trials.breach(trials.paths[first], trials.codes[first])
    if len(positions) == 1:
        return f"Trial {first} lies outside the space: {breach}. The model learns from it, but it is never the best."
    return (
        f"{len(positions)} of these trials lie outside the space. The first is trial {first}: {breach}. "
        "The model learns from them, but they are never the best."
    )


def _warn(message: str, depth: int = 1) -> None:
    """Warn at the line that called a public method, from `depth` methods down. Each has `cpu_by_default` around it."""
    warnings.warn(message, stacklevel=depth + 3)
