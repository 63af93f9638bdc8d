"""The best plans for an objective that is cheap enough to evaluate thousands of times, found with no model."""

import itertools
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from botorch.optim.parameter_constraints import make_scipy_linear_constraints
from numpy.typing import NDArray
from scipy.optimize import minimize

from gpsig.bo.domain import Domain
from gpsig.bo.goals import Goals
from gpsig.bo.plans import Trial
from gpsig.bo.search import linear_constraints
from gpsig.bo.space import PathSpace

CANDIDATES_FOR_EACH_START = 16
FAILURE_DEPTH = 100  # a failed plan counts as this many ranges of the candidates' values below their best
MARGIN = 1e-7  # of an outcome's range: SLSQP ends on a limit only to within its tolerance, so it aims inside
SLSQP_OPTIONS = {"ftol": 1e-11, "maxiter": 1000}


def best_trial(objective: Callable[..., Any], space: PathSpace, goals: Goals, starts: int) -> Trial:
    """The feasible end, of `starts` climbs for each combination of discrete settings, with the best first outcome."""
    if not np.isnan([space.resolution, space.changes]).all():
        raise ValueError("A direct solve follows gradients, which a space with a resolution or few changes lacks.")
    settings = space.setting_codes
    levels = [np.arange(own.low, own.high + 1, own.step) if own.step else [np.nan] for own in settings]
    ends = []
    for fixed in itertools.product(*levels):
        domain = Domain(space.limits, settings, fixed=np.array(fixed, dtype=float), points=space.steps)
        ends += _climbs(objective, space, domain, goals, starts)
    results = np.array([list(end.outcomes.values()) for end in ends])
    is_feasible = goals.are_met(results)
    if not is_feasible.any():
        raise ValueError(f"No climb met the limits: {goals.complaint(results)}. Try more starts.")
    return ends[np.where(is_feasible, goals.merits(results)[:, 0], -np.inf).argmax()]


def front(objective: Callable[..., Any], space: PathSpace, goals: Goals, points: int, starts: int) -> list[Trial]:
    """The ends of the Pareto front of two objectives, and the best second one at even levels of the first between."""
    first, second = goals.objectives
    if goals.objectives[first] != "max":
        raise ValueError(f"The front is traced along a first objective that is maximised. Negate {first!r}.")
    limits = {name: goals.constraints.get(name, (None, None)) for name in goals.names}

    def best(name: str, least_first: float | None) -> Trial:
        own_goals = Goals({name: goals.objectives[name]}, limits | {first: (least_first, limits[first][1])})
        return best_trial(objective, space, own_goals, starts)

    top = best(first, limits[first][0])
    bottom = best(second, limits[first][0])
    levels = np.linspace(top.outcomes[first], bottom.outcomes[first], points)[1:-1]
    return [top, *(best(second, level) for level in levels), bottom]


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
