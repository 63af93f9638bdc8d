"""The compiled integrator of the test problems."""

import math
from collections.abc import Callable

import numba
import numpy as np
from numpy.typing import NDArray


@numba.njit
def trajectory(
    rates: Callable[..., NDArray], first_state: NDArray, controls: NDArray, duration: float, least_ticks: int
) -> NDArray:
    """Solve `state' = rates(state, control)` by classical Runge–Kutta, with no tick that straddles a change of control.

    `rates` is a compiled function. Each row of `controls` is held for an equal part of the `duration`. The result is
    the state after each tick, as `(ticks, variables)`.
    """
    ticks_in_a_step = math.ceil(least_ticks / len(controls))
    ticks = ticks_in_a_step * len(controls)
    dt = duration / ticks
    states = np.empty((ticks, len(first_state)))
    state = first_state
    for tick in range(ticks):
        control = controls[tick // ticks_in_a_step]
        k1 = rates(state, control)
        k2 = rates(state + dt / 2 * k1, control)
        k3 = rates(state + dt / 2 * k2, control)
        k4 = rates(state + dt * k3, control)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        for variable, value in enumerate(state):  # assigning the row at once takes seconds longer to compile
            states[tick, variable] = value
    return states
