"""Rounding a channel to whole units without breaking its limits.

Rounding down, and then up again wherever the fraction passes some threshold, keeps every bound and rate that is itself
whole. Lowering the threshold raises one step after another, so it can also give any sum in between.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from gpsig.bo.region import slow_path_below

PARTS = 2**24  # of a unit. Values are counted in these, so that equal fractions are exactly equal.
NEARLY_WHOLE = 1e-9  # of a unit: 0.3 / 0.1 is 3, though float64 makes it a little less


def units_within(amount: NDArray, unit: NDArray) -> NDArray:
    """The most whole units that do not exceed `amount`."""
    units = amount / unit
    return np.floor(units + NEARLY_WHOLE + 4 * np.spacing(np.abs(np.nan_to_num(units))))


def rounded_down(amount: NDArray, unit: NDArray) -> NDArray:
    """The highest multiple of `unit` up to `amount`. Where the unit is NaN, the amount is kept."""
    return np.where(np.isnan(unit), amount, np.minimum(amount, units_within(amount, unit) * unit))


def rounded_up(amount: NDArray, unit: NDArray) -> NDArray:
    """The lowest multiple of `unit` from `amount` on."""
    return 0 - rounded_down(-amount, unit)  # a bare minus would turn 0 into -0


def round_to_sums(values: NDArray, sums: NDArray, *, rise: float, fall: float) -> NDArray:
    """Round each value up or down, so that the paths have given sums.

    Args:
        values: `(n, steps)`, in units. They keep their limits, to rounding error.
        sums: `(n,)` whole numbers.
        rise: The largest rise in a step: whole, or infinite.
        fall: The largest fall.
    """
    parts = torch.from_numpy(np.rint(values * PARTS))[..., None]
    parts = slow_path_below(parts, parts.new_tensor(rise * PARTS), parts.new_tensor(fall * PARTS))
    whole, fraction = np.divmod(parts[..., 0].numpy(), PARTS)
    # Of two neighbours with one fraction the lower goes up first, and of equal ones that which may be the higher.
    steps = np.broadcast_to(np.arange(values.shape[1]), values.shape)
    turn = np.lexsort([-steps if fall == 0 else steps, whole, -fraction]).argsort()
    goes_up = (turn < (sums - whole.sum(1))[:, None]) & (fraction > 0)
    return whole + goes_up
