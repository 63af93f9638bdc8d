"""Ask for paths, run them, tell the results."""

import warnings
from dataclasses import replace
from types import EllipsisType
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpsig.bo import tables
from gpsig.bo.belief import Belief
from gpsig.bo.domain import Domain
from gpsig.bo.goals import Constraints, Goals, Objectives
from gpsig.bo.learning import can_be_modelled
from gpsig.bo.limits import TOLERANCE
from gpsig.bo.model import OutcomeModel, predict
from gpsig.bo.plans import Plan, PlansLike, Prediction, Trial, as_plans, holds_plans, read_plans
from gpsig.bo.saving import Files, Run
from gpsig.bo.space import PathSpace
from gpsig.bo.strategy import FIT_ERRORS, Strategy
from gpsig.bo.trials import Trials
from gpsig.data.records import RecordsLike
from gpsig.data.typing import Numbers
from gpsig.runtime.devices import cpu_by_default
from gpsig.runtime.options import check_integer, check_number, read_device
from gpsig.runtime.storage import FileName

CPU = torch.device("cpu")


class Optimizer:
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
        self.space = space
        self.seed = check_integer("seed", seed, least=0)
        self.first_trials = check_integer("first_trials", first_trials, least=0)
        self.device = read_device(device)  # a missing device is found before the first trials are run
        goals = Goals(objectives, constraints)
        tables.check_names(space, goals)
        self._trials = Trials.empty(space, goals)
        self._whole = Domain(space.limits, space.setting_codes)
        self._strategy = Strategy(self._whole, goals, self.device)
        self._files = Files()

    @property
    def objectives(self) -> list[str] | None:
        """The names of the outcomes that are maximised, or None if a result is one unnamed number."""
        return self._trials.goals.arguments()["objectives"]

    @property
    def constraints(self) -> dict[str, tuple[float | None, float | None]]:
        """A copy of the limits on the outcomes."""
        return self._trials.goals.arguments()["constraints"]

    @property
    def channel_names(self) -> list[str] | None:
        """The space's names for its channels, or else the text columns of the first table told, or else None."""
        return self._trials.path_format.channel_names

    @property
    def paths(self) -> NDArray:
        """`(n, steps, channels)`: a copy of the finished trials, from the first told to the last."""
        return self._trials.paths.copy()

    @property
    def values(self) -> NDArray:
        """`(n,)`: the objective at each of `paths`, or NaN where it is missing. Several give `(n, objectives)`."""
        values = self._trials.results[:, self._trials.goals.is_objective]
        return values[:, 0] if values.shape[1] == 1 else values

    @property
    def feasible(self) -> NDArray:
        """`(n,)`: whether each trial is in the space, lacks no objective or limited outcome, and keeps every limit."""
        return self._trials.feasible

    @property
    def pending(self) -> NDArray | list[Plan]:
        """A copy of the proposals that are neither told nor cancelled: `(m, steps, channels)`, or a list of `Plan`s."""
        return as_plans(self._trials.pending, self._trials.pending_codes, self.space.setting_codes)

    @property
    def best_value(self) -> float:
        """The highest objective of a feasible trial.

        Raises:
            ValueError: If there is no feasible trial yet, saying why, or if there are several objectives.
        """
        return float(self._trials.results[self._trials.best_position(), 0])

    @property
    def best_path(self) -> NDArray:
        """`(steps, channels)`: the path that gave `best_value`. Under noise, `recommend` is less fooled by luck."""
        return self._trials[self._trials.best_position()].path

    @property
    def best_settings(self) -> dict[str, Any]:
        """The settings that gave `best_value`, by name."""
        return self._trials[self._trials.best_position()].settings

    @property
    def pareto(self) -> list[Trial]:
        """The feasible trials that no other beats in every objective, from the highest first objective down.

        With one objective that is the best trial. With no feasible trial it is empty.
        """
        return [self._trials[position] for position in self._trials.pareto_positions()]

    @property
    @cpu_by_default
    def model(self) -> OutcomeModel:
        """A copy of the fitted model of the outcomes, for BoTorch.

        Raises:
            ValueError: If an outcome has not yet had two different values.
        """
        return OutcomeModel(self.space, self._trials.path_format, self._beliefs())

    @cpu_by_default
    def recommend(self) -> NDArray | Plan:
        """Choose the tried plan that the model, weighing all the results, expects to be best.

        Returns:
            The feasible trial that has the highest posterior mean: its `(steps, channels)` path or, with settings, its
            `Plan`. One that the model expects to break a limit, if run again, comes after all others.

        Raises:
            ValueError: If there is no feasible trial yet, or if there are several objectives.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=2))
            >>> optimizer.tell([[0.8, 0.8]] * 6, [1.0, 1.1, 0.9, 1.2, 0.8, 1.0])
            >>> optimizer.tell([[0.2, 0.2]] * 6, [0.0, 0.1, 1.3, 0.2, -0.1, 0.0])  # lucky once
            >>> optimizer.best_path.tolist(), optimizer.recommend().tolist()
            ([[0.2], [0.2]], [[0.8], [0.8]])
        """
        trials = self._trials
        position = trials.best_position()
        if can_be_modelled(trials.results[:, 0]):
            position = trials.best_position(self._strategy.expected_ranks(trials))
        return as_plans(trials.paths[[position]], trials.codes[[position]], self.space.setting_codes)[0]

    @cpu_by_default
    def predict(
        self,
        paths: PlansLike,
        settings: RecordsLike | None = None,
        *,
        level: float = 0.95,
        observation_noise: bool = False,
    ) -> Prediction | dict[str, Prediction]:
        """Predict the outcomes of any plans, tried or not.

        Args:
            paths: One plan or several, in any form that `tell` takes. A table's outcomes are passed over.
            settings: Their settings, if they are bare paths.
            level: The chance that an interval holds the outcome.
            observation_noise: Whether the interval is for a new measurement, and not for the outcome without noise.

        Returns:
            The `(median, low, high)` of each plan. Named outcomes give a dict of those.

        Raises:
            ValueError: If an outcome has not yet had two different values.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=2), objectives="titre")
            >>> optimizer.tell([[0, 0], [0, 1], [1, 1]], {"titre": [10, 20, 30]})
            >>> optimizer.predict([0, 1])["titre"].median.round().tolist()
            [20.0]
        """
        if check_number("level", level, above=0) >= 1:
            raise ValueError(f"level must be below 1, such as 0.95, got {level!r}.")
        batch, codes = read_plans(paths, settings, self._trials.path_format, self.space.setting_codes)
        rows = self._whole.read(batch.paths, codes)
        predictions = {name: predict(own, rows, level, observation_noise) for name, own in self._beliefs().items()}
        return predictions if self._trials.goals.is_named else next(iter(predictions.values()))

    def to_frame(self) -> pd.DataFrame:
        """Make a table of the finished trials. `tell` takes it back, also after a trip through a CSV file.

        Returns:
            A row for each trial. The columns are its settings, its outcomes, "feasible", and then its path: `path[0]`,
            `path[1]` and so on. Channels go by their names, or else `path0`, `path1`. Several that have names add a
            column "channel order", so that the table is read right however its columns are sorted.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=2, settings={"strain": ["A", "B"]}))
            >>> optimizer.tell([0.5, 1], 3.1, settings={"strain": "B"})
            >>> optimizer.to_frame().to_dict("records")
            [{'strain': 'B', 'value': 3.1, 'feasible': True, 'path[0]': 0.5, 'path[1]': 1.0}]
        """
        return tables.to_table(self._trials)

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
            start, fixed = self._read_what_is_fixed(prefix, settings)
            domain = Domain(self.space.limits, self.space.setting_codes, prefix=start, fixed=fixed)
            if replaces is not None:
                trials = trials.without_proposals(replaces, None if holds_plans(replaces) else settings)
            elif len(start) and len(trials.pending):
                trials = trials.without_running(start, fixed)
                if len(trials.pending) == len(self._trials.pending):
                    _warn(
                        "No pending proposal has this prefix and these settings, so none is replaced. If the batch "
                        "strayed from one, `cancel` that. Pass replaces=plan to name it, or replaces=[] for none."
                    )
        for _ in range(count):
            (path,), (codes,) = domain.write(self._propose(trials, domain)[None])
            trials = trials.with_proposal(path, codes)

        if prefix is not None and not self.space.limits.contain(trials.pending[-1]):
            _warn("This prefix breaks a limit of the space. The rest keeps them, but the trial cannot be the best.")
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
    ) -> None:
        """Record results: of proposals, in any order, or of earlier experiments.

        A plan answers the nearest pending proposal that it rounds, or that is within 5 % of each range in every value.
        One outside the space informs the model, with a warning, but is never the best. A call that raises changes
        nothing.

        Tables are matched to the channels by name, also after `save` and `load`. If the space has no names, the first
        table with text columns fixes them, and must have them in the order of the space's bounds.

        Args:
            paths: The paths as they were run, with no value missing. One is `(steps, channels)`: a list, an array, a
                tensor or a table. Several are `(n, steps, channels)`, a list of paths, or a table indexed by
                (id, time). With one channel, `(steps,)` and `(n, steps)` will do. Also a `Plan`, a list of plans, or a
                table like `to_frame`'s, which needs no other argument.
            values: One number for each path. A Series is matched by id if the paths have ids. `None`, NaN, NA, a
                masked value or minus infinity marks a failed trial, which later proposals keep away from.
                Named outcomes are a dict, a list of dicts, a dict of columns or a table, and any may be missing.
            settings: Those of bare paths, given like named outcomes. One dict holds for all the paths.

        Raises:
            ValueError: If a path has another shape, a gap, text or unsorted times, if its columns are not the known
                ones, if the values are not numbers below infinity, or if an outcome or a setting is unknown.

        Examples:
            >>> import pandas as pd
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 2), (290, 320)], steps=2))
            >>> optimizer.tell(pd.DataFrame({"feed": [0, 1], "heat": [295, 300]}), 2.7)
            >>> optimizer.tell(pd.DataFrame({"heat": [310, 305], "feed": [2, 1]}), 3.1)
            >>> optimizer.best_path.tolist()
            [[2.0, 310.0], [1.0, 305.0]]
        """
        if values is not ...:
            tables.refuse_own_outcomes(self._trials, paths)
            trials = self._trials.with_results(paths, values, settings)
        elif settings is None:
            trials = tables.with_table(self._trials, paths)
        else:
            raise TypeError("Give the paths' results too, or None for a failure.")
        newly_told = slice(len(self._trials), None)
        outside_count = np.count_nonzero(~trials.in_space[newly_told])
        if outside_count:
            _warn(
                f"{outside_count} of the paths told lie outside {self.space}. "
                "The model learns from them, but they are never reported as the best."
            )
        self._trials = trials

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

    def __repr__(self) -> str:
        trials = self._trials
        feasible = f", {trials.feasible.sum()} feasible" if trials.goals.is_limited.any() else ""
        return f"Optimizer({len(trials)} trials{feasible}, {trials.failed.sum()} failed, {len(trials.pending)} pending)"

    def _read_what_is_fixed(self, prefix: Numbers | None, settings: RecordsLike | None) -> tuple[NDArray, NDArray]:
        """The `(known steps, channels)` start of the path, and the settings' codes, with NaN for each free one."""
        start = self._trials.path_format.read_start([] if prefix is None else prefix)
        (fixed,) = self.space.setting_codes.read(settings, 1, allow_missing=True)
        self.space.setting_codes.refuse_outside(fixed)
        left_out = [name for name, code in zip(self.space.settings, fixed, strict=True) if np.isnan(code)]
        if len(start) and left_out:
            raise ValueError(
                f"A running batch's settings cannot be chosen anew. Say what {left_out} it is running with, as in "
                "settings=plan.settings."
            )
        conflict = self.space.limits.after(start).conflict(tolerance=TOLERANCE)
        if conflict is not None:
            raise ValueError(
                "No path can go on from this prefix. With what is left of the budgets, and with the next step's bounds "
                f"narrowed by any rate or direction: {conflict}."
            )
        return start, fixed

    def _beliefs(self) -> dict[str, Belief]:
        beliefs = {}
        for outcome, name in enumerate(self._trials.goals.names):
            belief = self._strategy.beliefs.of_outcome(self._trials, outcome, CPU)
            if belief is None:
                raise ValueError(f"{name!r} has no model until two of its values differ. `tell` more results first.")
            beliefs[name] = belief
        return beliefs

    def _propose(self, trials: Trials, domain: Domain) -> Tensor:
        """The next row of the domain."""
        started_count = len(trials) + len(trials.pending)
        # Counting the cancelled proposals too gives each one a random draw of its own.
        draw = started_count + trials.cancelled_count
        if started_count >= self.first_trials:
            seed = int(np.random.SeedSequence([self.seed, draw]).generate_state(1)[0])
            try:
                # BoTorch warns of jitter and of climbs that stop short. Neither spoils a proposal.
                with warnings.catch_warnings(record=True, action="ignore"), torch.enable_grad():
                    row = self._strategy.propose(trials, domain, seed)
                if row is not None:
                    return row
            except FIT_ERRORS as error:
                _warn(f"The model failed, so this proposal is a random path: {error}", depth=2)
        return self._strategy.draw(trials, domain, seed=self.seed, skip=draw)


def _warn(message: str, depth: int = 1) -> None:
    """Warn at the line that called a public method, from `depth` methods down. Each has `cpu_by_default` around it."""
    warnings.warn(message, stacklevel=depth + 3)
