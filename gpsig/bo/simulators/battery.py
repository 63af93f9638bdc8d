"""The compiled simulator of a battery that is being charged. `gpsig.bo.problems` gives its equations."""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from gpsig.bo.simulators.integrator import trajectory

MINUTES = 20.0
TICKS = 120
FIRST_CHARGE = 0.1  # of the capacity
AIR_TEMPERATURE = 15.0  # °C


def charge_up(path: NDArray, preheat: float, fan: int) -> dict[str, float]:
    """The charge and the health that `(steps, 1)` currents leave, and the highest temperature on the way."""
    controls = np.column_stack([path, np.full(len(path), fan)])
    first_state = np.array([FIRST_CHARGE, 0.0, preheat, 0.0])
    states = trajectory(_rates, first_state, controls, MINUTES, TICKS)
    charge, _, _, wear = states[-1]
    temperatures = states[:, 2]
    return {"charge": float(charge), "health": float(-wear), "temperature": float(max(preheat, temperatures.max()))}


@numba.njit
def _rates(state: NDArray, control: NDArray) -> NDArray:
    charge, backlog, temperature, _ = state
    current, fan = control
    sluggishness = math.exp((25 - temperature) / 25)
    surface = charge + backlog
    plating = math.log1p(math.exp(10 * (surface + 0.15 * current * sluggishness - 1))) / 10
    return np.array(
        [
            (current * (1 - charge**8) - 0.04 * fan) / 60,
            0.02 * current - backlog / (3 * sluggishness),
            0.6 * current**2 * sluggishness - 0.03 * (1 + fan) * (temperature - AIR_TEMPERATURE),
            current * plating + 0.01 * surface / sluggishness**2,
        ]
    )
