"""What is asked of a trial's outcomes: the aim of each objective, and the limits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpsig.runtime.options import check_number

Objectives: TypeAlias = str | Sequence[str] | Mapping[str, str | float] | None
Constraints: TypeAlias = Mapping[str, tuple[float | None, float | None]] | None

UNNAMED = "value"


class Goals:
    """The outcomes, with the objectives first. Arrays of results are `(n, outcomes)`, with NaN for a missing one.

    `objectives` gives each "max", "min" or a target. Unless the user named the outcomes, there is one.
    """

    def __init__(self, objectives: Objectives = None, constraints: Constraints = None) -> None:
        self.is_named = objectives is not None
        self.objectives = _read_objectives(UNNAMED if objectives is None else objectives)
        self.constraints = _read_constraints({} if constraints is None else constraints)
        if self.constraints and not self.is_named:
            raise ValueError('With constraints, name the outcome to maximise too, as in objectives="titre".')
        self.names = list(dict.fromkeys([*self.objectives, *self.constraints]))
        limits = np.array([self.constraints.get(name, (None, None)) for name in self.names], dtype=float)
        self.low = np.fmax(limits[:, 0], -np.inf)  # (outcomes,), as are the arrays below
        self.high = np.fmin(limits[:, 1], np.inf)
        self.is_limited = np.isfinite(limits).any(1)
        self.is_objective = np.arange(len(self.names)) < len(self.objectives)
        aims = [self.objectives.get(name) for name in self.names]
        is_only_capped = ~self.is_objective & np.isinf(self.low) & np.isfinite(self.high)
        self.sign = np.where(is_only_capped | [aim == "min" for aim in aims], -1, 1)  # -1 where low is good
        self.target = np.array([aim if isinstance(aim, float) else np.nan for aim in aims])

    def arguments(self) -> dict[str, Any]:
        """The keywords that make these goals again."""
        objectives = list(self.objectives) if set(self.objectives.values()) == {"max"} else dict(self.objectives)
        return {"objectives": objectives if self.is_named else None, "constraints": dict(self.constraints)}

    def merits(self, results: NDArray) -> NDArray:
        """`(n, objectives)`: the higher the better, whatever is asked of each."""
        merits = np.where(np.isnan(self.target), self.sign * results, -np.abs(results - self.target))
        return merits[:, self.is_objective]

    def are_met(self, results: NDArray) -> NDArray:
        """`(n,)`: whether each trial has every objective and every limited outcome, and keeps every limit."""
        is_complete = ~np.isnan(results[:, self.is_objective | self.is_limited]).any(1)
        return is_complete & ~((results < self.low) | (results > self.high)).any(1)

    def complaint(self, results: NDArray) -> str:
        """Why none of these trials meets the goals, outcome by outcome."""
        faults = []
        for name, values, low, high in zip(self.names, results.T, self.low, self.high, strict=True):
            measured = values[~np.isnan(values)]
            misses = np.maximum(low - measured, measured - high)
            if len(measured) == 0 and self.constraints.get(name) != (None, None):
                faults.append(f"{name!r} has never been measured")
            elif len(measured) > 0 and misses.min() > 0:
                faults.append(f"the nearest {name!r} to {self.constraints[name]} is {measured[misses.argmin()]:.6g}")
        return ", and ".join(faults) or f"none has all of {self.names} within {self.constraints} at once"


def _read_objectives(objectives: object) -> dict[str, str | float]:
    names = list(objectives) if isinstance(objectives, list | tuple | Mapping) else [objectives]
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(
            "objectives must be an outcome's name, a list of distinct names, or a dict such as "
            f"{{'titre': 'max', 'impurity': 'min', 'pH': 7.0}}, got {objectives!r}."
        )
    aims = {str(name): objectives[name] if isinstance(objectives, Mapping) else "max" for name in names}
    for name, aim in aims.items():
        if aim not in ("max", "min"):
            aims[name] = check_number(f"Unless it is 'max' or 'min', the aim for {name!r}", aim)
    return aims


def _read_constraints(constraints: object) -> dict[str, tuple[float | None, float | None]]:
    if not isinstance(constraints, Mapping) or not all(isinstance(name, str) for name in constraints):
        raise ValueError(f'constraints must be a dict like {{"impurity": (None, 0.35)}}, got {constraints!r}.')
    limits = {}
    for name, pair in constraints.items():
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ValueError(f"The limits of {name!r} must be (low, high), with None for an open side, got {pair!r}.")
        low = None if pair[0] in (None, -math.inf) else check_number(f"The lower limit of {name!r}", pair[0])
        high = None if pair[1] in (None, math.inf) else check_number(f"The upper limit of {name!r}", pair[1])
        if low is not None and high is not None and low >= high:
            raise ValueError(f"The limits of {name!r} conflict: low={low:g} must be below high={high:g}.")
        limits[name] = (low, high)
    return limits
