"""A cheap objective with its space and its goals."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from gpsig.bo import direct
from gpsig.bo.goals import Constraints, Goals, Objectives
from gpsig.bo.plans import Plan, Trial
from gpsig.bo.space import PathSpace
from gpsig.data.typing import Numbers
from gpsig.runtime.devices import cpu_by_default
from gpsig.runtime.options import check_integer


@dataclass(frozen=True)
class Problem:
    """An objective with its space. It is called as the objective is, so `maximize(problem, problem.space)` works.

    Attributes:
        space: The allowed paths and settings.
        objective: The function of a `(steps, channels)` array and, by keyword, any settings.
        optimum: The best value over continuous time, where it is known. A path of few steps falls a little short.
        objectives: As in `maximize`, if the function returns a dict.
        constraints: Likewise. With the objectives, they name every outcome.

    Examples:
        >>> from gpsig.bo import PathSpace, problems
        >>> problem = problems.Problem(PathSpace([(0, 1)], steps=3), lambda path: path.sum())
        >>> problem([0, 0.5, 1])
        1.5
    """

    space: PathSpace
    objective: Callable[..., float | dict[str, float]]
    optimum: float | None = None
    objectives: Objectives = None
    constraints: Constraints = None

    def __call__(self, path: Numbers, **settings: object) -> Any:
        """Evaluate one path, which need not keep the space's limits.

        Args:
            path: `(steps, channels)`, in any form that `PathSpace.check` takes.
            **settings: A value for each of the space's settings.

        Returns:
            The objective's value, or the dict of outcomes.

        Examples:
            >>> from gpsig.bo import PathSpace, problems
            >>> problems.Problem(PathSpace([(0, 1)], steps=2), lambda path: path.max())([0.5, 3])
            3.0
        """
        self.space.setting_codes.read(settings, 1)
        result: Any = self.objective(self.space.check(path), **settings)
        return float(result) if self.objectives is None else result

    @cpu_by_default
    def solve(self, *, starts: int = 4) -> tuple[NDArray | Plan, float]:
        """Find the best feasible plan by SLSQP, with thousands of evaluations. It is the yardstick for regret.

        Args:
            starts: The number of climbs, each from another smooth path, for each combination of discrete settings.

        Returns:
            The best `(steps, channels)` path or, with settings, `Plan` that was found, and its value.

        Raises:
            ValueError: If none was feasible, if the space has a resolution, or if there are several objectives.

        Examples:
            >>> from gpsig.bo import PathSpace, problems
            >>> space = PathSpace([(0, 1)], steps=3, total=1.5)
            >>> path, value = problems.Problem(space, lambda path: path[:, 0] @ [1, 2, 4]).solve(starts=1)
            >>> path[:, 0].round(6).tolist(), round(value, 6)
            ([0.0, 0.5, 1.0], 5.0)
        """
        goals = Goals(self.objectives, self.constraints)
        if len(goals.objectives) > 1:
            raise ValueError(f"No one plan is the best at all of {list(goals.objectives)}. Use solve_front.")
        best = direct.best_trial(self.objective, self.space, goals, check_integer("starts", starts, least=1))
        return Plan(best.path, best.settings) if best.settings else best.path, best.outcomes[goals.names[0]]

    @cpu_by_default
    def solve_front(self, points: int = 20, *, starts: int = 1) -> list[Trial]:
        """Trace the Pareto front of two objectives: maximise the second, with the first above each of some levels.

        Args:
            points: The number of levels, evenly spaced along the first objective.
            starts: As in `solve`.

        Returns:
            A trial for each level, from the highest first objective down.

        Raises:
            ValueError: If no plan was feasible, if the space has a resolution, or if there are not two objectives.

        Examples:
            >>> from gpsig.bo import PathSpace, problems
            >>> def both(path):
            ...     return {"early": path[0, 0], "late": path[1, 0]}
            >>> problem = problems.Problem(PathSpace([(0, 1)], 2, total=1), both, objectives=["early", "late"])
            >>> [round(trial.outcomes["late"], 3) for trial in problem.solve_front(3)]
            [0.0, 0.5, 1.0]
        """
        goals = Goals(self.objectives, self.constraints)
        if len(goals.objectives) != 2:
            raise ValueError(f"solve_front needs two objectives, but there are {len(goals.objectives)}.")
        points = check_integer("points", points, least=2)
        return direct.front(self.objective, self.space, goals, points, check_integer("starts", starts, least=1))
