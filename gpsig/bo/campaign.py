"""What the trials so far show: the best of them, the model's predictions, and a table."""

from __future__ import annotations

from typing import Any

import pandas as pd
import torch
from numpy.typing import NDArray

from gpsig.bo import tables
from gpsig.bo.belief import Belief
from gpsig.bo.domain import Domain
from gpsig.bo.learning import can_be_modelled
from gpsig.bo.model import OutcomeModel, predict
from gpsig.bo.plans import Plan, PlansLike, Prediction, Trial, as_plans, read_plans
from gpsig.bo.strategy import Strategy
from gpsig.bo.trials import Trials
from gpsig.data.records import RecordsLike
from gpsig.runtime.devices import cpu_by_default
from gpsig.runtime.options import check_number

CPU = torch.device("cpu")


class Campaign:
    """The half of `Optimizer` that only reads its trials.

    Args:
        trials: Those so far. Later ones must have the same space and goals.
        device: As in `Optimizer`.
    """

    def __init__(self, trials: Trials, device: torch.device) -> None:
        self.space = trials.space
        self._trials = trials
        self._whole = Domain(self.space.limits, self.space.setting_codes)
        self._start_models(device)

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
    def failed(self) -> NDArray:
        """`(n,)`: whether each trial gave no outcome at all."""
        return self._trials.failed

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
            position = trials.best_position(self._cautious.expected_ranks(trials))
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
            >>> paths = optimizer.space.sample(20)
            >>> optimizer.tell(paths, {"titre": 20 * paths.sum((1, 2))})
            >>> optimizer.predict([0.4, 0.6])["titre"].median.round().tolist()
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
            A row for each trial, indexed by its number. The columns are its settings, its outcomes, "feasible", and
            then its path: `path[0]`, `path[1]` and so on. Channels go by their names, or else `path0`, `path1`. Several
            that have names add a column "channel order", so that the table is read right however it is sorted.

        Examples:
            >>> from gpsig.bo import Optimizer, PathSpace
            >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=2, settings={"strain": ["A", "B"]}))
            >>> optimizer.tell([0.5, 1], 3.1, settings={"strain": "B"})
            >>> optimizer.to_frame().to_dict("records")
            [{'strain': 'B', 'value': 3.1, 'feasible': True, 'path[0]': 0.5, 'path[1]': 1.0}]
        """
        return tables.to_table(self._trials)

    def __repr__(self) -> str:
        trials = self._trials
        feasible = f", {trials.feasible.sum()} feasible" if trials.goals.is_limited.any() else ""
        return f"Optimizer({len(trials)} trials{feasible}, {trials.failed.sum()} failed, {len(trials.pending)} pending)"

    def _start_models(self, device: torch.device) -> None:
        """Each is fitted when it is first needed."""
        self._bold = Strategy(self._whole, self._trials.goals, device, cautious=False)
        self._cautious = Strategy(self._whole, self._trials.goals, device, cautious=True)

    def _beliefs(self) -> dict[str, Belief]:
        beliefs = {}
        for outcome, name in enumerate(self._trials.goals.names):
            belief = self._cautious.beliefs.of_outcome(self._trials, outcome, CPU)
            if belief is None:
                raise ValueError(f"{name!r} has no model until two of its values differ. `tell` more results first.")
            beliefs[name] = belief
        return beliefs
