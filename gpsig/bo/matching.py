"""Which proposal a path that was run stands for. People round what they are asked to run."""

import numpy as np
from numpy.typing import NDArray

SAME_TRIAL = 0.051  # of a range: values this near are the same, however they came to differ
FLOAT32_ROUNDING = 2e-7  # relative
# The units that people round to, as parts of the largest power of ten in a range. Finer ones are within SAME_TRIAL.
ROUND_UNITS = (5, 2.5, 2, 1, 0.5, 0.25, 0.2, 0.1)
COARSEST_CUT = 0.25  # of a range: up to this unit, rounding all up or all down is recognised too


def are_equal(told: NDArray, known: NDArray) -> NDArray:
    """Value by value, to within what float32 or a CSV file loses."""
    return np.isclose(told, known, rtol=FLOAT32_ROUNDING, atol=0)


def are_alike(run: NDArray, proposals: NDArray, width: NDArray, *, must_be_rounded: bool) -> NDArray:
    """`(m, columns)`: whether each column of a run may stand for a proposal's. Both are `(m or 1, steps, columns)`."""
    is_alike = are_equal(run, proposals).all(1) | _are_rounded(run, proposals, width)
    is_near = (np.abs(proposals - run) <= SAME_TRIAL * width).all(1)
    return is_alike if must_be_rounded else is_alike | is_near


def _are_rounded(run: NDArray, proposals: NDArray, width: NDArray) -> NDArray:
    """`(m, columns)`: whether each column is what rounding a proposal's to some round unit gives."""
    units = np.multiply.outer(ROUND_UNITS, 10 ** np.floor(np.log10(width)))[:, None, None]
    changes = (run - proposals) / units
    is_whole = np.isclose(run / units, np.rint(run / units), rtol=FLOAT32_ROUNDING, atol=FLOAT32_ROUNDING).all(-2)
    is_nearest = (np.abs(changes) <= 0.5 + FLOAT32_ROUNDING).all(-2) & (units <= width).all(-2)
    is_cut = (np.abs(changes) < 1).all(-2) & (units <= COARSEST_CUT * width).all(-2)
    is_one_way = (changes <= 0).all(-2) | (changes >= 0).all(-2)
    return (is_whole & (is_nearest | (is_cut & is_one_way))).any(0)
