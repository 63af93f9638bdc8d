"""Ask for paths, run them, tell the results."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import EllipsisType
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from gpsig.bo import requests, telling
from gpsig.bo.goals import Constraints, Goals, Objectives
from gpsig.bo.model import OutcomeModel, predict
from gpsig.bo.plans import Plan, PlansLike, Prediction, Trial, as_plans, read_plans
from gpsig.bo.saving import OPTION_KEYS, Files
from gpsig.bo.space import PathSpace
from gpsig.bo.strategy import Strategy
from gpsig.bo.tables import RecordsLike
from gpsig.bo.trials import CANCELLED, PENDING, Entry, Trials, read_note_names
from gpsig.data.typing import Numbers
from gpsig.runtime.devices import cpu_by_default, read_device
from gpsig.runtime.options import check_integer, check_number
from gpsig.storage.files import FileName


class Optimizer:
    """Bayesian optimisation over a `PathSpace`, for experiments that you run yourself.

    The first trials are smooth random paths. Each later one has the most expected improvement, under a GP of the
    results that allows for noise and for an effect of each round, among the plans that are likely to keep the limits.
    What it proposes depends only on the seed and the trials, so a loaded optimizer goes on as the saved one would.

    Args:
        space: The allowed paths and settings.
        objectives: The name of the outcome to maximise, a list of several, or a dict that gives each "max", "min" or a
            value to hit. By default a result is one number, which is maximised.
        constraints: `(low, high)` limits on outcomes, by name, with None for an open side. An outcome with
            `(None, None)` is only recorded and predicted. An objective may have limits too.
        confidence: The least chance with which a plan keeps each limit. By default a recommendation needs 0.9, and
            proposals take a risk only where they promise much more than safe plans.
        notes: The names of your own columns, such as a batch id. They are kept with each trial, and not modelled.
        seed: Fixes every random choice. Global random states are left alone.
        first_trials: How many smooth random paths come before the model is used. Earlier data counts towards them.
        device: A GPU scores more candidates, and takes over the model once the trials are many.

    Examples:
        >>> from gpsig.bo import Optimizer, PathSpace
        >>> space = PathSpace([(0, 1)], steps=8, settings={"strain": ["A", "B"]})
        >>> optimizer = Optimizer(space, objectives="titre", constraints={"impurity": (None, 0.35)})
        >>> plans = optimizer.ask(5)
        >>> optimizer.tell(plans[:3], [{"titre": 3.1, "impurity": 0.4}, {"titre": 27, "impurity": 0.3}, None])
        >>> optimizer
        Optimizer(3 trials, 1 feasible, 1 failed, 2 pending)
        >>> optimizer.correct(1, {"titre": 2.7})
        >>> optimizer.cancel(plans[3])
        >>> optimizer.remove(2)
        >>> optimizer.best_value, optimizer.to_frame()["status"].to_dict()
        (2.7, {0: 'done', 1: 'done', 3: 'cancelled', 4: 'pending'})
    """

    @cpu_by_default
    def __init__(
        self,
        space: PathSpace,
        *,
        objectives: Objectives = None,
        constraints: Constraints = None,
        confidence: float | None = None,
        notes: Sequence[str] = (),
        seed: int = 0,
        first_trials: int = 10,
        device: str | torch.device = "cpu",
    ) -> None:
        if not isinstance(space, PathSpace):
            raise TypeError(f"space must be a PathSpace, such as PathSpace([(0, 1)], steps=30), got {space!r}.")
        self.space = space
        self.confidence = None if confidence is None else _chance("confidence", confidence)
        self.seed = check_integer("seed", seed, least=0)
        self.first_trials = check_integer("first_trials", first_trials, least=0)
        self.device = read_device(device)  # a missing device is found before the first trials are run
        goals = Goals(objectives, constraints)
        self._trials = Trials(space, goals, read_note_names(notes, space, goals), space.path_format)
        self._strategy = Strategy(space, goals, self.device)
        self._files = Files()

    # Asking and telling

    @cpu_by_default
    def ask(
        self,
        q: int | None = None,
        *,
        among: PlansLike | None = None,
        prefix: Numbers | None = None,
        settings: RecordsLike | None = None,
        replaces: PlansLike | None = None,
        trial: int | None = None,
    ) -> NDArray | Plan | list[Plan]:
        """Propose a round of plans that satisfy the space's limits. Each is a pending trial until told or cancelled.

        No trial is proposed again while the search finds anything else. There is a warning if a plan is less likely to
        keep the limits on the outcomes than is asked, or is random because the model cannot be fitted.

        Args:
            q: How many plans to run side by side. Each takes those already pending into account.
            among: The only plans that may be chosen, in any form that `tell` takes.
            prefix: `(steps so far, channels)`: what a half-run batch has had. The proposal begins with it, and goes on
                within what is left of the limits. The batch keeps its number.
            settings: Fixes some or all of the settings. A `prefix` needs them all, as its batch is running with them.
            replaces: The pending proposal that the half-run batch was following, or `[]` for none. By default it is
                the one that begins with `prefix`. If none of those pending does, there is a warning.
            trial: That proposal's number, in place of `replaces`.

        Returns:
            One `(steps, channels)` path, or `(q, steps, channels)` if `q` is given. If the space has settings, one
            `Plan` or a list of `q`.

        Raises:
            ValueError: If no way to go on from `prefix` keeps the limits, if several pending proposals begin with it
                and `replaces` does not say which is meant, or if a setting is not of the space.

        Examples:
            Three of the four litres are gone after two steps:

            >>> from gpsig.bo import Optimizer, PathSpace
            >>> path = Optimizer(PathSpace([(0, 2)], steps=6, total=4)).ask(prefix=[2, 1])
            >>> print(path[:2, 0], path.sum() <= 4)
            [2. 1.] True
        """
        count = 1 if q is None else check_integer("q", q, least=1)
        trials = self._trials
        request = requests.read_request(trials, prefix, settings, among)
        replaced, doubt = requests.find_replaced(trials, request.domain, replaces, trial, settings)
        _warn(doubt)
        no_results = np.full(len(trials.goals.names), np.nan)
        label = trials.next_round
        doubts = []
        for _ in range(count):
            others = trials.without([replaced])
            path, codes, doubt = self._strategy.propose(others, request, self.seed, self.first_trials, self.confidence)
            doubts.append(doubt)
            new = Entry(trials.next_number, PENDING, path, codes, no_results, label, {})
            entry = new if replaced is None else trials.entries[replaced]._replace(path=path, codes=codes)
            trials = trials.with_entries([entry])
            replaced = None

        breach = trials.breach(path, codes) if request.domain.has_prefix else None
        if breach is not None:
            _warn(f"This prefix breaks a limit: {breach}. The rest keeps them all, but the trial may not be the best.")
        _warn(next(filter(None, doubts), None))
        self._trials = trials
        proposals = self.pending[-count:]
        return proposals[0] if q is None else proposals

    @cpu_by_default
    def tell(
        self,
        paths: PlansLike | RecordsLike | FileName,
        values: Numbers | RecordsLike | EllipsisType | None = ...,
        *,
        settings: RecordsLike | None = None,
        notes: RecordsLike | None = None,
        trial: int | Iterable[int] | None = None,
        repeats: bool | None = None,
    ) -> None:
        """Record results: of proposals, in any order, or of earlier experiments. A call that raises changes nothing.

        A row with a number is that trial, and fills its gaps. A row with none answers the nearest pending proposal
        that is within 5 % of each range and budget, or else completes a finished trial of the very same plan. Any other
        is a new trial. One that is outside the space informs the model, with a warning, but is never the best.

        Args:
            paths: A table like `to_frame`'s or its CSV file, which needs no other argument, and in which a blank result
                is still pending. Known trials need only their numbers under "trial", not their plans. Or else the
                paths as they were run, with no value missing. One is `(steps, channels)`: a list, an array, a tensor
                or a table. Several are `(n, steps, channels)`, a list of paths, or a table indexed by (id, time). With
                one channel, `(steps,)` and `(n, steps)` will do. Also a `Plan`, or a list of plans.
            values: One number for each path. A Series is matched by id if the paths have ids. `None`, NaN, NA, a
                masked value or minus infinity marks a failed trial, which later proposals keep away from.
                Named outcomes are a dict, a list of dicts, a dict of columns or a table, and any may be missing.
                The settings, the notes, "trial", "round" and "status" may be among them.
            settings: Those of bare paths, given like named outcomes. One dict holds for all the paths.
            notes: Likewise.
            trial: The number of each path's trial.
            repeats: Whether a plan that is already recorded was run again. True makes every row a new trial. False is
                for a sheet that was told before: only what is new is recorded, and a blank result is still pending. By
                default, a row that has no number and only restates a trial is refused. If results have no names, it is
                a new trial, with a warning.

        Raises:
            ValueError: If a path has another shape, a gap, text or other times than the steps', if the values are not
                numbers below infinity, if a name is unknown, or if a row contradicts its own trial.

        Examples:
            An assay that comes late:

            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 2)], 2), objectives="titre", constraints={"impurity": (0, 0.35)})
            >>> optimizer.tell([1, 2], {"titre": 3.1})
            >>> optimizer.tell({"trial": 0, "impurity": 0.3})
            >>> optimizer
            Optimizer(1 trials, 1 feasible, 0 failed, 0 pending)
        """
        if not (repeats is None or isinstance(repeats, bool)):
            raise TypeError(f"repeats must be True, False or None, got {repeats!r}.")
        before = self._trials
        numbers = None if trial is None else [{before.column("trial"): each} for each in _listed(trial)]
        beside = {"settings": settings, "notes": notes, "trial numbers": numbers}
        trials, doubt = telling.told(before, paths, values, beside, repeats)
        _warn(doubt)
        _warn(telling.describe_outside(trials, before))
        self._trials = trials

    @cpu_by_default
    def correct(self, trial: int, values: Numbers | RecordsLike | None) -> None:
        """Change a trial's results, its notes or its round. To change its plan, `remove` it and `tell` it again.

        Args:
            trial: Its number in `to_frame`.
            values: Its result, or a dict of what changes. None erases an entry, or by itself marks a failure.

        Raises:
            ValueError: If there is no such trial, or if `tell` would refuse the values.
        """
        self._trials = telling.with_correction(self._trials, self._trials.entry(trial), values)

    @cpu_by_default
    def remove(self, trials: int | Iterable[int]) -> None:
        """Erase trials. The others keep their numbers, and no proposal gets these again.

        Args:
            trials: One number in `to_frame`, or several.

        Raises:
            ValueError: If one is no trial's number. None is then erased.
        """
        removed = {self._trials.entry(number).number for number in _listed(trials)}
        rest = self._trials.without(removed)
        self._trials = replace(rest, removed=rest.removed | removed)

    @cpu_by_default
    def cancel(
        self,
        paths: PlansLike | None = None,
        *,
        settings: RecordsLike | None = None,
        trial: int | Iterable[int] | None = None,
    ) -> None:
        """Withdraw pending proposals that will not be run. They stay in the table.

        Args:
            paths: One proposal or several, in any form that `tell` takes.
            settings: Their settings, if they are bare paths.
            trial: Their numbers, in place of `paths`.

        Raises:
            ValueError: If one of them is not pending. None is then withdrawn.
        """
        entries = requests.find_pending(self._trials, paths, settings, None if trial is None else _listed(trial))
        self._trials = self._trials.with_entries(entry._replace(status=CANCELLED) for entry in entries)

    # What the trials show

    @property
    def objectives(self) -> list[str] | dict[str, str | float] | None:
        """Their names or, unless all are maximised, a dict of their aims. None if a result is one unnamed number."""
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
        return self._trials.finished.paths.copy()

    @property
    def numbers(self) -> NDArray:
        """`(n,)`: the number of each of `paths`."""
        return self._trials.finished.numbers.copy()

    @property
    def values(self) -> NDArray:
        """`(n,)`: the objective at each of `paths`, or NaN where it is missing. Several give `(n, objectives)`."""
        values = self._trials.finished.results[:, self._trials.goals.is_objective]
        return values[:, 0] if values.shape[1] == 1 else values

    @property
    def feasible(self) -> NDArray:
        """`(n,)`: whether each trial is in the space, lacks no objective or limited outcome, and keeps every limit."""
        return self._trials.finished.feasible.copy()

    @property
    def failed(self) -> NDArray:
        """`(n,)`: whether each trial gave no outcome at all."""
        return self._trials.finished.failed.copy()

    @property
    def pending(self) -> NDArray | list[Plan]:
        """A copy of the proposals that are neither told nor cancelled: `(m, steps, channels)`, or a list of `Plan`s."""
        return as_plans(self._trials.pending.paths, self._trials.pending.codes, self.space.setting_codes)

    @property
    def pending_numbers(self) -> NDArray:
        """`(m,)`: the number of each of `pending`."""
        return self._trials.pending.numbers.copy()

    @property
    def best_value(self) -> float:
        """The best measured objective of a feasible trial. With none, or several objectives, a ValueError says why."""
        return self._trials.finished.best().outcomes[self._trials.goals.names[0]]

    @property
    def best_path(self) -> NDArray:
        """`(steps, channels)`: the path that gave `best_value`. Under noise, `recommend` is less fooled by luck."""
        return self._trials.finished.best().path

    @property
    def best_settings(self) -> dict[str, Any]:
        """The settings that gave `best_value`, by name."""
        return self._trials.finished.best().settings

    @property
    def pareto(self) -> list[Trial]:
        """The feasible trials that no other beats in every objective, from the best in the first one on.

        With one objective that is the best trial. With no feasible trial it is empty.
        """
        return self._trials.finished.pareto()

    @property
    @cpu_by_default
    def model(self) -> OutcomeModel:
        """A copy of the fitted model, for BoTorch. It raises a ValueError, as `predict` does, if there is none yet."""
        return OutcomeModel(self.space, self._trials.path_format, self._strategy.of_every_outcome(self._trials))

    @cpu_by_default
    def recommend(self, *, settings: RecordsLike | None = None) -> NDArray | Plan:
        """Choose the plan that the model, weighing all the results, expects to be best, of those that keep the limits.

        It must keep each limit on the outcomes with the optimizer's `confidence`, by default 0.9. It is a feasible
        trial, moved into the space if it strayed. If no trial is so safe, or `settings` are given, the space is
        searched.

        Args:
            settings: Fixes some or all of the settings.

        Returns:
            A `(steps, channels)` path or, with settings, a `Plan`.

        Raises:
            ValueError: If no trial is feasible yet, if no plan is safe enough, or if there are several objectives.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=2))
            >>> optimizer.tell([[0.8, 0.8]] * 6, [1.0, 1.1, 0.9, 1.2, 0.8, 1.0])
            >>> optimizer.tell([[0.2, 0.2]] * 6, [0.0, 0.1, 1.3, 0.2, -0.1, 0.0])  # lucky once
            >>> optimizer.best_path.tolist(), optimizer.recommend().tolist()
            ([[0.2], [0.2]], [[0.8], [0.8]])
        """
        domain = requests.read_domain(self._trials, None, settings)
        path, codes = self._strategy.recommend(self._trials, domain, self.seed, self.confidence)
        return as_plans(path[None], codes[None], self.space.setting_codes)[0]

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
            observation_noise: Whether it is for a measurement in a new round, and not for the outcome without noise.

        Returns:
            The `(median, low, high)` of each plan. Named outcomes give a dict of those.

        Raises:
            ValueError: If an outcome has not yet had two different values.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=2), objectives="titre")
            >>> paths = optimizer.space.sample(20)
            >>> optimizer.tell(paths, {"titre": 20 * paths.sum((1, 2))})
            >>> optimizer.predict([0.4, 0.6])["titre"].median.round().tolist()
            [20.0]
        """
        level = _chance("level", level)
        plans = read_plans(paths, settings, self._trials.path_format, self.space.setting_codes)
        rows = self._strategy.whole.read(*plans)
        beliefs = self._strategy.of_every_outcome(self._trials)
        predictions = {name: predict(belief, rows, level, observation_noise) for name, belief in beliefs.items()}
        return predictions if self._trials.goals.is_named else next(iter(predictions.values()))

    def to_frame(self) -> pd.DataFrame:
        """Make a table of the whole campaign. `tell` takes it back, also from a CSV file.

        Returns:
            A row for each trial, indexed by its number. The columns are "round", "status" ("pending", "done", "failed"
            or "cancelled"), the notes, the settings, the outcomes, "feasible", and then the path: `path[0]`, `path[1]`
            and so on. Channels go by their names, or else `path0`, `path1`. Several that have names add a column
            "channel order", so that the table is read right however it is sorted.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=2), notes=["batch"])
            >>> optimizer.tell(optimizer.ask(2)[0], 3.1, notes={"batch": "B7"})
            >>> optimizer.to_frame()[["round", "status", "batch", "value"]].loc[0].to_dict()
            {'round': 0, 'status': 'done', 'batch': 'B7', 'value': 3.1}
        """
        return self._trials.by_number.to_frame()

    def __repr__(self) -> str:
        done = self._trials.finished
        feasible = f", {done.feasible.sum()} feasible" if done.goals.is_limited.any() else ""
        return f"Optimizer({len(done)} trials{feasible}, {done.failed.sum()} failed, {len(self.pending)} pending)"

    # Files

    @cpu_by_default
    def save(self, file: FileName) -> None:
        """Write the space, the goals, the options and every trial, pending ones included.

        Args:
            file: Where to write. `~` is the home folder. An earlier file stays whole until the new one is complete.

        Raises:
            FileExistsError: If the file is of another kind, or holds trials that this optimizer has not read.
            OSError: If the file cannot be written.
        """
        self._files.save(file, {key: getattr(self, key) for key in OPTION_KEYS}, self._trials)

    @classmethod
    @cpu_by_default
    def load(cls, file: FileName, *, device: str | torch.device = "cpu") -> Self:
        """Read a file that `save` wrote, in this or an earlier release. No code in it is run.

        Args:
            file: The file.
            device: As in `Optimizer`.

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
        options, trials = files.load(file)
        optimizer = cls(trials.space, **trials.goals.arguments(), **options, device=device)
        optimizer._trials = trials
        optimizer._files = files
        return optimizer


def _listed(numbers: int | Iterable[int]) -> list[int]:
    return list(numbers) if isinstance(numbers, Iterable) else [numbers]


def _chance(name: str, value: object) -> float:
    chance = check_number(name, value, above=0)
    if chance >= 1:
        raise ValueError(f"{name} must be below 1, such as 0.9, got {value!r}.")
    return chance


def _warn(message: str | None) -> None:
    """Warn at the line that called a public method, which has `cpu_by_default` around it."""
    if message is not None:
        warnings.warn(message, stacklevel=4)
