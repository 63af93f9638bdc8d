"""The results of trials: a number for each path, or several by name."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.data.arrays import as_array
from gpsig.data.containers import is_frame
from gpsig.data.ids import Ids
from gpsig.data.records import OTHER_COLUMNS, holds_names, read_records, refuse_unknown

RECORDING_CURE = f"To record an outcome with no limit, give it (None, None) in constraints. {OTHER_COLUMNS}"


def read_results(values: Any, names: Sequence[str], count: int, ids: Ids, *, is_named: bool) -> NDArray:
    """`(count, outcomes)` results in their paths' order, with NaN for a missing one.

    Args:
        values: Numbers, or anything in `RecordsLike`.
        names: The outcomes.
        count: The number of paths.
        ids: Their ids.
        is_named: Whether the user knows the outcomes by these names. Otherwise there is one.
    """
    if not is_named and holds_names(values, []):
        raise ValueError('These results have names. Say which to maximise, as in objectives="titre".')
    if len(names) > 1 or (is_named and holds_names(values, names)):
        results = _read_by_name(values, names, ids)
    else:
        results = _read_numbers(values, ids)[:, None]
    ids.check_count(count, len(results), "values")
    if np.isposinf(results).any():
        row, column = np.argwhere(np.isposinf(results))[0].tolist()
        raise ValueError(
            f"The {names[column]} of path {ids.name(row)} is +inf, which no model can follow. "
            "For a failed trial, give NaN or None."
        )
    return np.where(np.isfinite(results), results, np.nan)


def _read_by_name(values: Any, names: Sequence[str], ids: Ids) -> NDArray:
    if isinstance(values, list | tuple):
        values = [None if _is_failure(entry) else entry for entry in values]
    records = read_records(None if _is_failure(values) else values, names, ids, "outcomes")
    results = np.full((len(records), len(names)), np.nan)
    for row, record in enumerate(records):
        refuse_unknown(list(record), names, "outcome", RECORDING_CURE)
        for name, value in record.items():
            number = as_array(value, f"The outcome {name!r}{ids.of_path(row, len(records))}")
            if number.size != 1:
                raise ValueError(f"The outcome {name!r} must be one number for each path, got {value!r}.")
            results[row, names.index(str(name))] = number.item()
    return results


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


def _is_failure(value: object) -> bool:
    """A bare NaN, NA, masked value or minus infinity marks a failure, as None does."""
    if value is pd.NA or value is np.ma.masked:
        return True
    return isinstance(value, float | np.floating) and (math.isnan(value) or value == -math.inf)
