"""The compiled simulators of three chemical reactors. `gpsig.bo.problems` gives their equations."""

import math

import numba
import numpy as np
from numpy.typing import NDArray

from gpsig.bo.simulators.integrator import trajectory

# Runge–Kutta takes at least this many steps in a run. The fed-batch reactor is stiff when its glucose runs out.
TICKS = 120
FED_BATCH_TICKS = 600

BATCH_DURATION = 1.0
# Each of the batch reactor's rate constants is `factor * exp(-activation / temperature)`, in kelvin.
FORMATION_FACTOR = 4000
FORMATION_ACTIVATION = 2500
DECAY_FACTOR = 620_000
DECAY_ACTIVATION = 5000

TUBE_LENGTH = 1.0
REVERSE_RATE = 10  # of B → A, where A → B and B → C both have rate 1

FED_BATCH_DURATION = 15.0  # hours
GROWTH_RATE = 21.87
GROWTH_SATURATION = 0.4
GROWTH_INHIBITION = 62.5
EXPRESSION_SATURATION = 0.1
EXPRESSION_REPRESSION = 5
SECRETION_RATE = 4.75
SECRETION_SATURATION = 0.12
GLUCOSE_PER_CELL_MASS = 7.3
GLUCOSE_IN_FEED = 20
FIRST_GLUCOSE = 5.0


def batch_yield(path: NDArray) -> float:
    """The concentration of B that `(steps, 1)` temperatures leave in the batch reactor."""
    pure_a = np.array([1.0, 0.0])
    a_and_b = trajectory(_batch_rates, pure_a, path[:, 0], BATCH_DURATION, TICKS)[-1]
    return a_and_b[1]


def tube_yield(path: NDArray) -> float:
    """The concentration of C at the end of a tube that is packed with `(steps, 1)` blends of two catalysts."""
    pure_a = np.array([1.0, 0.0])
    a_and_b = trajectory(_tube_rates, pure_a, path[:, 0], TUBE_LENGTH, TICKS)[-1]
    return 1 - a_and_b.sum()


def fed_batch_yield(path: NDArray) -> float:
    """The amount of protein that the fed-batch reactor has secreted after `(steps, 1)` feed rates."""
    first_state = np.array([0.0, 0.0, 1.0, FIRST_GLUCOSE, 1.0])
    state = trajectory(_fed_batch_rates, first_state, path[:, 0], FED_BATCH_DURATION, FED_BATCH_TICKS)[-1]
    secreted = state[0]
    volume = state[-1]
    return secreted * volume


@numba.njit
def _batch_rates(state: NDArray, temperature: float) -> NDArray:
    a, b = state
    formation = FORMATION_FACTOR * math.exp(-FORMATION_ACTIVATION / temperature) * a**2
    decay = DECAY_FACTOR * math.exp(-DECAY_ACTIVATION / temperature) * b
    return np.array([-formation, formation - decay])


@numba.njit
def _tube_rates(state: NDArray, blend: float) -> NDArray:
    a, b = state
    a_to_b = blend * (a - REVERSE_RATE * b)
    b_to_c = (1 - blend) * b
    return np.array([-a_to_b, a_to_b - b_to_c])


@numba.njit
def _fed_batch_rates(state: NDArray, feed: float) -> NDArray:
    secreted, protein, cells, glucose, volume = state
    growth = GROWTH_RATE * glucose / ((glucose + GROWTH_SATURATION) * (glucose + GROWTH_INHIBITION))
    expression = glucose * math.exp(-EXPRESSION_REPRESSION * glucose) / (EXPRESSION_SATURATION + glucose)
    secretion = SECRETION_RATE * growth / (SECRETION_SATURATION + growth)
    dilution = feed / volume
    return np.array(
        [
            secretion * (protein - secreted) - dilution * secreted,
            expression * cells - dilution * protein,
            (growth - dilution) * cells,
            -GLUCOSE_PER_CELL_MASS * growth * cells + dilution * (GLUCOSE_IN_FEED - glucose),
            feed,
        ]
    )
