"""The results of trials: a number for each path, or several by name."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpsig.bo.reading.records import Record
from gpsig.data.arrays import as_array, is_frame
from gpsig.data.ids import Ids


def read_results(records: list[Record], names: Sequence[str], ids: Ids) -> NDArray:
    """`(n, outcomes)`, with NaN for a missing one."""
    results = np.full((len(records), len(names)), np.nan)
    for row, record in enumerate(records):
        for column, name in enumerate(names):
            number = as_array(record.get(name, np.nan), f"The outcome {name!r}{ids.of_path(row, len(records))}")
            if number.size != 1:
                raise ValueError(f"The outcome {name!r} must be one number for each path, got {record[name]!r}.")
            if number.item() == np.inf:
                raise ValueError(
                    f"The {name} of path {ids.name(row)} is +inf, which no model can follow. "
                    "For a failed trial, give NaN or None."
                )
            results[row, column] = number.item()
    return np.where(np.isfinite(results), results, np.nan)


def numbered_records(values: Any, name: str, ids: Ids) -> list[Record]:
    """Bare numbers, in their paths' order, as records of the one outcome."""
    aligned = ids.align(values, "values")
    results = as_array(aligned, "values")
    # One row of an array will do, but the columns of a table would be different outcomes.
    has_several_outcomes = results.shape[1] > 1 if is_frame(aligned) else results.squeeze().ndim > 1
    if has_several_outcomes:
        raise ValueError(
            f"The result of a path must be one number, but values has shape {results.shape}. "
            "For several outcomes, name them in objectives and constraints."
        )
    return [{name: value} for value in results.ravel().tolist()]
