"""The simulator of a bead on a wire. `gpsig.bo.problems` gives its equations."""

import math

import numpy as np
from numpy.typing import NDArray

GRAVITY = 9.80665  # m/s²


def descent_time(x: NDArray, y: NDArray) -> float:
    """The seconds from rest at height 0 along straight wires through these points, or infinity if the bead stops."""
    speeds = np.sqrt(-2 * GRAVITY * y.clip(max=0))
    mean_speeds = (speeds[1:] + speeds[:-1]) / 2
    if (y > 0).any() or not mean_speeds.all():
        return math.inf
    lengths = np.hypot(np.diff(x), np.diff(y))
    return float((lengths / mean_speeds).sum())
