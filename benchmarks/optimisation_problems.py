"""The problems of `optimisation.py`: gpsig's own, and three more from the literature on optimal control."""

import numba
import numpy as np

from gpsig.bo import PathSpace, problems
from gpsig.bo.problems import trajectory


def controlled(rates, start, space, ticks, score):
    compiled = numba.njit(rates)
    return problems.Problem(
        space, lambda path: score(trajectory(compiled, np.array(start), path, space.duration, ticks)[-1])
    )


def lee_ramirez():
    """Protein from bacteria that are fed glucose and an inducer (Lee and Ramirez 1994; Tholudur and Ramirez 1997)."""

    def rates(state, feeds):
        volume, cells, glucose, _, inducer, shock, recovery = state
        inflow = feeds[0] + feeds[1]
        saturation = glucose / (14.35 + glucose * (1 + glucose / 111.5))
        growth = cells * saturation * (shock + recovery / (1 + inducer / 0.22))
        production = cells * saturation * 0.233 * (inducer + 0.0005) / (inducer + 0.022)
        adaptation = 0.09 * inducer / (inducer + 0.034)
        made = np.array([growth, 100 * feeds[0] / volume - growth / 0.51, production, 4 * feeds[1] / volume])
        net = made - inflow / volume * state[1:5]
        return np.array([inflow, net[0], net[1], net[2], net[3], -adaptation * shock, adaptation * (1 - recovery)])

    space = PathSpace([(0, 1), (0, 1)], 20, duration=10)
    return controlled(rates, [1, 0.1, 40, 0, 0, 1, 0], space, 200, lambda end: end[0] * end[3])


def luus_cstr():
    """The cost of cooling a stirred tank (Luus, Iterative Dynamic Programming). It has two optima."""

    def rates(state, coolant):
        warmth, excess = state[0], state[1]
        reaction = (excess + 0.5) * np.exp(25 * warmth / (warmth + 2))
        cost = warmth**2 + excess**2 + 0.1 * coolant[0] ** 2
        return np.array([reaction - (coolant[0] + 2) * (warmth + 0.25), 0.5 - excess - reaction, cost])

    return controlled(rates, [0.09, 0.09, 0], PathSpace([(0, 5)], 26, duration=0.78), 260, lambda end: -end[2])


def van_der_pol():
    """The cost of bringing an oscillator to rest (Balsa-Canto and others 2002)."""

    def rates(state, force):
        position, speed = state[0], state[1]
        cost = position**2 + speed**2 + force[0] ** 2
        return np.array([speed, force[0] - position + speed * (1 - position**2), cost])

    return controlled(rates, [1.0, 0, 0], PathSpace([(-0.3, 1)], 30, duration=5), 120, lambda end: -end[2])


OWN = (
    "batch_reactor",
    "catalyst_mixing",
    "park_ramirez",
    "brachistochrone",
    "fishery",
    "swing",
    "cell_culture",
    "fast_charge",
)
PROBLEMS = {name: getattr(problems, name) for name in OWN} | {
    make.__name__: make for make in (lee_ramirez, luus_cstr, van_der_pol)
}
