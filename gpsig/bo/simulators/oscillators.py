"""The compiled simulators of two systems that oscillate. `gpsig.bo.problems` gives their equations."""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from gpsig.bo.simulators.integrator import trajectory

TICKS = 120

SEASON = 12.0
FIRST_PREY = 0.5
FIRST_PREDATORS = 0.7
PREY_CATCH = 0.4
PREDATOR_CATCH = 0.2

SWING_DURATION = 15.0  # a small swing has the period 2π
SWING_FRICTION = 0.1
STRONGEST_PUSH = 0.2


def fishery_balance(path: NDArray) -> float:
    """Minus the integrated square of both stocks' distance from 1, under `(steps, 1)` fishing efforts."""
    first_state = np.array([FIRST_PREY, FIRST_PREDATORS, 0.0])
    _, _, imbalance = trajectory(_fishery_rates, first_state, path[:, 0], SEASON, TICKS)[-1]
    return -imbalance


def swing_energy(path: NDArray) -> float:
    """The energy that `(steps, 1)` pushes leave in a swing that started at rest."""
    angle, speed = trajectory(_swing_rates, np.zeros(2), path[:, 0], SWING_DURATION, TICKS)[-1]
    return speed**2 / 2 + 1 - math.cos(angle)


@numba.njit
def _fishery_rates(state: NDArray, effort: float) -> NDArray:
    prey, predators, _ = state
    return np.array(
        [
            prey * (1 - predators - PREY_CATCH * effort),
            predators * (prey - 1 - PREDATOR_CATCH * effort),
            (prey - 1) ** 2 + (predators - 1) ** 2,
        ]
    )


@numba.njit
def _swing_rates(state: NDArray, push: float) -> NDArray:
    angle, speed = state
    return np.array([speed, push - math.sin(angle) - SWING_FRICTION * speed])
