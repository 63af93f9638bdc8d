"""A cheap objective with its space and its goals, and its best plans, found with no model."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from botorch.optim.parameter_constraints import make_scipy_linear_constraints
from numpy.typing import NDArray
from scipy.optimize import minimize

from gpsig.bo.domain import Domain
from gpsig.bo.goals import Constraints, Goals, Objectives
from gpsig.bo.plans import Plan, Trial
from gpsig.bo.search import linear_constraints
from gpsig.bo.space import PathSpace
from gpsig.data.typing import Numbers
from gpsig.runtime.devices import cpu_by_default
from gpsig.runtime.options import check_integer

CANDIDATES_FOR_EACH_START = 16
FAILURE_DEPTH = 100  # a failed plan counts as this many ranges of the candidates' values below their best
MARGIN = 1e-7  # of an outcome's range: SLSQP ends on a limit only to within its tolerance, so it aims inside
SLSQP_OPTIONS = {"ftol": 1e-11, "maxiter": 1000}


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
        """The objective's value, or the dict of outcomes, for one path. It need not keep the space's limits.

        Args:
            path: `(steps, channels)`, in any form that `PathSpace.check` takes.
            **settings: A value for each of the space's settings.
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
        best = self._best_trial(goals, starts)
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
        first, second = goals.objectives
        if goals.objectives[first] != "max":
            raise ValueError(f"The front is traced along a first objective that is maximised. Negate {first!r}.")
        limits = {name: goals.constraints.get(name, (None, None)) for name in goals.names}
        least, most = limits[first]

        def best(name: str, least_first: float | None) -> Trial:
            own_goals = Goals({name: goals.objectives[name]}, limits | {first: (least_first, most)})
            return self._best_trial(own_goals, starts)

        top = best(first, least)
        bottom = best(second, least)
        levels = np.linspace(top.outcomes[first], bottom.outcomes[first], points)[1:-1]
        return [top, *(best(second, level) for level in levels), bottom]

    def _best_trial(self, goals: Goals, starts: int) -> Trial:
        """The best feasible end of `starts` climbs for each combination of discrete settings."""
        starts = check_integer("starts", starts, least=1)
        space = self.space
        if space.limits.has_resolution or space.limits.has_few_changes:
            raise ValueError("A direct solve follows gradients, which a space with a resolution or few changes lacks.")
        settings = space.setting_codes
        ranges = zip(settings.low, settings.high, settings.step, strict=True)
        levels = [np.arange(low, high + 1, step) if step else [np.nan] for low, high, step in ranges]
        ends = []
        for fixed in itertools.product(*levels):
            domain = Domain(space.limits, settings, fixed=np.array(fixed, dtype=float), points=space.steps)
            ends += _climbs(self.objective, space, domain, goals, starts)
        results = np.array([list(end.outcomes.values()) for end in ends])
        is_feasible = goals.are_met(results)
        if not is_feasible.any():
            raise ValueError(f"No climb met the limits: {goals.complaint(results)}. Try more starts.")
        return ends[np.where(is_feasible, goals.merits(results)[:, 0], -np.inf).argmax()]


def _climbs(objective: Callable[..., Any], space: PathSpace, domain: Domain, goals: Goals, starts: int) -> list[Trial]:
    """The ends of climbs by SLSQP, each from one of the best of some smooth plans."""
    settings = space.setting_codes
    path_width = space.steps * space.channels

    def trial(path: NDArray, codes: NDArray) -> Trial:
        values = settings.values(codes)
        result = objective(path, **values)
        outcomes = {name: float(result[name] if goals.is_named else result) for name in goals.names}
        return Trial(path, values, outcomes)

    # The loss and the limits are differenced at the same points.
    @lru_cache(maxsize=2 * len(domain.lower))
    def cached_results(row_bytes: bytes) -> NDArray:
        row = np.frombuffer(row_bytes)
        path = space.bounds[:, 0] + space.limits.width * row[:path_width].reshape(space.steps, space.channels)
        return np.array(list(trial(path, settings.from_unit(row[path_width:])).outcomes.values()))

    def results(row: NDArray) -> NDArray:
        return cached_results(row.tobytes())

    candidates = domain.repair(domain.smooth_rows(CANDIDATES_FOR_EACH_START * starts, seed=0)).numpy()
    first_results = np.array([results(row) for row in candidates])
    ranges = np.array([np.ptp(values[np.isfinite(values)]) or 1.0 for values in first_results.T])
    # SLSQP cannot back away from an infinite value.
    failure_value = np.nanmax(goals.merits(first_results)) - FAILURE_DEPTH * ranges[0]
    is_limit = np.isfinite([goals.low, goals.high])

    def loss(row: NDArray) -> float:
        return -np.fmax(goals.merits(results(row)[None])[0, 0], failure_value) / ranges[0]

    def room(row: NDArray) -> NDArray:
        return (np.array([results(row) - goals.low, goals.high - results(row)]) / ranges)[is_limit] - MARGIN

    bounds = list(zip(domain.lower.tolist(), domain.upper.tolist(), strict=True))
    constraints: list[Any] = make_scipy_linear_constraints(
        torch.Size([1, 1, len(bounds)]), *linear_constraints(domain.region)
    )
    if is_limit.any():
        constraints.append({"type": "ineq", "fun": room})

    ends = []
    for start in candidates[np.argsort(-goals.merits(first_results)[:, 0])[:starts]]:
        climb = minimize(loss, start, method="SLSQP", bounds=bounds, constraints=constraints, options=SLSQP_OPTIONS)
        (path,), (codes,) = domain.write(torch.from_numpy(climb.x)[None])
        ends.append(trial(path, codes))
    return ends
