"""What is asked of a trial's outcomes: which to maximise, and which to keep within limits."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.data.arrays import as_array
from gpsig.data.containers import is_frame
from gpsig.data.ids import Ids
from gpsig.data.records import holds_names, read_records, refuse_unknown
from gpsig.runtime.options import check_number

Objectives: TypeAlias = str | Sequence[str] | None
Constraints: TypeAlias = Mapping[str, tuple[float | None, float | None]] | None

UNNAMED = "value"
RECORDING_CURE = "To record an outcome with no limit, give it (None, None) in constraints."


class Goals:
    """The outcomes, with the objectives first. Arrays of results are `(n, outcomes)`, with NaN for a missing one.

    Attributes:
        is_named: Whether the user named the outcomes. Otherwise there is one.
        objectives: The objectives' names.
        constraints: The limits by name, with None for an open side.
        names: Every outcome's name.
        low: `(outcomes,)`: the lower limits, with minus infinity for none.
        high: The upper limits.
    """

    def __init__(self, objectives: Objectives = None, constraints: Constraints = None) -> None:
        self.is_named = objectives is not None
        self.objectives = _read_objectives(UNNAMED if objectives is None else objectives)
        self.constraints = _read_constraints({} if constraints is None else constraints)
        if self.constraints and not self.is_named:
            raise ValueError('With constraints, name the outcome to maximise too, as in objectives="titre".')
        self.names = list(dict.fromkeys([*self.objectives, *self.constraints]))
        limits = np.array([self.constraints.get(name, (None, None)) for name in self.names], dtype=float)
        self.low = np.fmax(limits[:, 0], -np.inf)
        self.high = np.fmin(limits[:, 1], np.inf)
        self.is_limited = np.isfinite(limits).any(1)
        self.is_objective = np.arange(len(self.names)) < len(self.objectives)

    def arguments(self) -> dict[str, Any]:
        """The keywords that make these goals again."""
        return {"objectives": list(self.objectives) if self.is_named else None, "constraints": dict(self.constraints)}

    def are_complete(self, results: NDArray) -> NDArray:
        """`(n,)`: whether each trial has every objective and every limited outcome."""
        return ~np.isnan(results[:, self.is_objective | self.is_limited]).any(1)

    def are_met(self, results: NDArray) -> NDArray:
        """`(n,)`: whether each trial is complete, and keeps every limit."""
        return self.are_complete(results) & ~((results < self.low) | (results > self.high)).any(1)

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

    def read(self, values: Any, count: int, ids: Ids) -> NDArray:
        """The results of `count` trials, in their paths' order."""
        if not self.is_named and holds_names(values, []):
            raise ValueError('These results have names. Say which to maximise, as in objectives="titre".')
        if len(self.names) == 1 and not (self.is_named and holds_names(values, self.names)):
            results = _read_numbers(values, ids)[:, None]
        else:
            results = self._read_by_name(values, ids)
        ids.check_count(count, len(results), "values")
        for row, column in np.argwhere(np.isposinf(results)):
            raise ValueError(
                f"The {self.names[column]} of path {ids.name(int(row))} is +inf, which no model can follow. "
                "For a failed trial, give NaN or None."
            )
        return np.where(np.isfinite(results), results, np.nan)

    def _read_by_name(self, values: Any, ids: Ids) -> NDArray:
        if isinstance(values, list | tuple):
            values = [None if _is_failure(entry) else entry for entry in values]
        records = read_records(None if _is_failure(values) else values, self.names, ids, "outcomes")
        results = np.full((len(records), len(self.names)), np.nan)
        for row, record in enumerate(records):
            refuse_unknown(list(record), self.names, "outcome", RECORDING_CURE)
            for name, value in record.items():
                number = as_array(value, f"The outcome {name!r}")
                if number.size != 1:
                    raise ValueError(f"The outcome {name!r} must be one number for each path, got {value!r}.")
                results[row, self.names.index(str(name))] = number.item()
        return results


def _is_failure(value: object) -> bool:
    """A bare NaN, NA, masked value or minus infinity marks a failure, as None does."""
    if value is pd.NA or value is np.ma.masked:
        return True
    return isinstance(value, float | np.floating) and (math.isnan(value) or value == -math.inf)


def _read_numbers(values: Any, ids: Ids) -> NDArray:
    aligned = ids.align(values, "values")
    results = as_array(aligned, "values")
    # One row of an array will do, but the columns of a table would be different outcomes.
    has_several_outcomes = results.shape[1] > 1 if is_frame(aligned) else results.squeeze().ndim > 1
    if has_several_outcomes:
        raise ValueError(
            f"The result of a path must be one number, but values has shape {results.shape}. "
            "For several outcomes, name them in objectives and constraints."
        )
    return results.ravel()


def _read_objectives(objectives: object) -> list[str]:
    names = list(objectives) if isinstance(objectives, list | tuple) else [objectives]
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise ValueError(f"objectives must be an outcome's name, or a list of distinct names, got {objectives!r}.")
    return [str(name) for name in names]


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
