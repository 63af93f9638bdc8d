"""Test problems: the cheese machines, six control problems, and two campaigns with limits. All are to be maximised."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from gpsig.bo.problem import Problem
from gpsig.bo.settings import SettingArgument
from gpsig.bo.simulators import battery, culture, machine, oscillators, reactors, wire
from gpsig.bo.space import PathSpace
from gpsig.data.arrays import as_array
from gpsig.data.clean import read_vector
from gpsig.data.typing import Numbers

__all__ = [
    "Problem",
    "batch_reactor",
    "brachistochrone",
    "catalyst_mixing",
    "cell_culture",
    "cheese_factory",
    "cheese_machine",
    "cheese_schedule",
    "descent_time",
    "fast_charge",
    "fishery",
    "park_ramirez",
    "swing",
]

WIRE_SPAN = 10  # m
WIRE_DROP = 5
WIRE_DEEPEST = 10

HILL_TOP_CHEESE = 5  # kg
HILL_TOP_GOLD = 8
RIPPLE_PERIOD = 1.8  # kg
RIPPLE_GOLD = 1.5

MOST_WEAR = 6


def cheese_machine(cheese: Numbers) -> NDArray:
    """The gold from one portion of cheese: a broad hill, with ripples that make false summits.

    From c kg it makes `8 (c / 5)² exp(2 - 2 c / 5) + 1.5 sin²(π c / 1.8)`.

    Args:
        cheese: Portions of 0 to 10 kg, in any shape.

    Returns:
        The gold from each, in the same shape.

    Examples:
        >>> from gpsig.bo.problems import cheese_machine
        >>> cheese_machine([0, 4.5, 10]).round(2).tolist()
        [0.0, 9.41, 5.79]
    """
    portions = as_array(cheese, "cheese")
    relative = portions / HILL_TOP_CHEESE
    hill = HILL_TOP_GOLD * relative**2 * np.exp(2 - 2 * relative)
    ripples = RIPPLE_GOLD * np.sin(np.pi * portions / RIPPLE_PERIOD) ** 2
    return hill + ripples


def cheese_schedule(steps: int = 24) -> Problem:
    """Feed the machine 0 to 2 kg of cheese an hour for a day, 12 kg in all, for the most gold.

    Melting cheese warms the machine. Cold, it wastes what it is fed, and too hot, it burns it. Power is cheap at
    night, so it also works better late in the day. The same portions in another order give other gold.

    With feed u, the melting m and the heat h start at 0 and follow `m' = u - m` and `h' = (m - h) / 3`. Gold is made
    at the rate `(1 - 0.4 sin(2π t / 24)) m exp(-((h - 1) / 0.7)²)`, in Euler steps of at most a quarter of an hour.

    Args:
        steps: The number of feed rates in the day.

    Returns:
        A problem on `(steps, 1)` paths. Its optimum is not known.

    Examples:
        >>> from gpsig.bo.problems import cheese_schedule
        >>> gold = cheese_schedule(steps=2)
        >>> gold([0, 1]) > gold([1, 0])
        True
    """
    space = PathSpace([(0, 2)], steps, duration=machine.DAY, total=12)
    return Problem(space, lambda path: machine.run_a_day(path, "cheddar")["gold"])


def cheese_factory(steps: int = 24) -> Problem:
    """The day of `cheese_schedule`, with a choice of cheeses, and with the machine's wear at most 6.

    The machine wears at the rate `a h²`. Each cheese has its own richness, which multiplies the gold, its own speed of
    melting s, so that `m' = s (u - m)`, and its own abrasiveness a:

    | Cheese | Richness | s | a |
    |---|---|---|---|
    | brie | 0.8 | 2 | 0.6 |
    | cheddar | 1 | 1 | 1 |
    | parmesan | 1.3 | 0.5 | 3 |

    Args:
        steps: The number of feed rates in the day.

    Returns:
        A problem on `(steps, 1)` paths and the setting "cheese", with the outcomes "gold" and "wear".

    Examples:
        >>> from gpsig.bo.problems import cheese_factory
        >>> cheese_factory(steps=2)([0, 0], cheese="brie")
        {'gold': 0.0, 'wear': 0.0}
    """
    space = PathSpace(**cheese_schedule(steps).space.arguments(), settings={"cheese": list(machine.CHEESES)})
    return Problem(space, machine.run_a_day, objectives="gold", constraints={"wear": (None, MOST_WEAR)})


def batch_reactor(steps: int = 30) -> Problem:
    """Choose the temperature T, 298 to 398 K, for the most B in the reaction A → B → C. The optimum is 0.6108.

    From `a = 1` and `b = 0`, the concentrations follow `a' = -k₁ a²` and `b' = k₁ a² - k₂ b`, where
    `k₁ = 4000 exp(-2500 / T)` and `k₂ = 620000 exp(-5000 / T)`. The value is b at time 1.

    Args:
        steps: The number of temperatures.

    Returns:
        A problem on `(steps, 1)` paths. Its first evaluation compiles the simulator.

    Examples:
        >>> from gpsig.bo.problems import batch_reactor
        >>> problem = batch_reactor(steps=10)
        >>> problem.space, problem.optimum
        (PathSpace(bounds=[[298.0, 398.0]], steps=10, duration=1.0), 0.6108)
    """
    space = PathSpace([(298, 398)], steps, duration=reactors.BATCH_DURATION)
    return Problem(space, reactors.batch_yield, optimum=0.6108)


def catalyst_mixing(steps: int = 30) -> Problem:
    """Blend two catalysts along a tube for the most C in A ⇌ B → C. The optimum, 0.04806, is bang-singular-bang.

    With a fraction u of the first catalyst, and from `a = 1` and `b = 0`, the concentrations follow
    `a' = u (10 b - a)` and `b' = u (a - 10 b) - (1 - u) b`. The value is `1 - a - b` at length 1.

    Args:
        steps: The number of blends.

    Returns:
        A problem on `(steps, 1)` paths. Its first evaluation compiles the simulator.

    Examples:
        >>> from gpsig.bo.problems import catalyst_mixing
        >>> problem = catalyst_mixing(steps=10)
        >>> problem.space, problem.optimum
        (PathSpace(bounds=[[0.0, 1.0]], steps=10, duration=1.0), 0.04806)
    """
    space = PathSpace([(0, 1)], steps, duration=reactors.TUBE_LENGTH)
    return Problem(space, reactors.tube_yield, optimum=0.04806)


def park_ramirez(steps: int = 30) -> Problem:
    """Feed yeast 0 to 2 litres an hour for 15 hours, for the most secreted protein. The optimum is about 32.7.

    This is Park and Ramirez's fed-batch reactor. The concentrations of secreted protein s, all protein p, cells x and
    glucose g, and the volume v, start at 0, 0, 1, 5 and 1. With feed u they follow

        s' = 4.75 μ / (0.12 + μ) (p - s) - s u / v
        p' = g exp(-5 g) / (0.1 + g) x - p u / v
        x' = μ x - x u / v
        g' = -7.3 μ x + (20 - g) u / v
        v' = u

    where `μ = 21.87 g / ((g + 0.4) (g + 62.5))`. The value is `s v` at the end. The integrator's fixed step is good to
    1e-4 of the value near the optimum, and to 0.005 on abrupt feeds.

    Args:
        steps: The number of feed rates.

    Returns:
        A problem on `(steps, 1)` paths. Its first evaluation compiles the simulator.

    Examples:
        >>> from gpsig.bo.problems import park_ramirez
        >>> problem = park_ramirez(steps=5)
        >>> problem.space.times.tolist(), problem.optimum
        ([0.0, 3.0, 6.0, 9.0, 12.0], 32.7)
    """
    space = PathSpace([(0, 2)], steps, duration=reactors.FED_BATCH_DURATION)
    return Problem(space, reactors.fed_batch_yield, optimum=32.7)


def descent_time(x: Numbers, y: Numbers) -> float:
    """The time for a bead to slide from rest at height 0 along straight wires through the points `(x, y)`.

    At height y its speed is `√(-2 g y)`. Each wire takes its length over the mean of the speeds at its two ends.

    Args:
        x: `(n,)` horizontal positions, in metres.
        y: `(n,)` heights, in metres.

    Returns:
        The time in seconds, or infinity if the bead stops on the way.

    Examples:
        >>> from gpsig.bo.problems import descent_time
        >>> round(descent_time([0, 10], [0, -5]), 3)  # a ramp
        2.258
        >>> round(descent_time([0, 2, 10], [0, -4, -5]), 3)  # a longer way, but steep at first
        1.869
    """
    positions = read_vector(x, "x")
    heights = read_vector(y, "y")
    if len(positions) != len(heights):
        raise ValueError(f"x has {len(positions)} positions, but y has {len(heights)} heights. Give one for each.")
    return wire.descent_time(positions, heights)


def brachistochrone(steps: int = 30) -> Problem:
    """Choose evenly spaced heights of a wire from (0, 0) to (10, −5). The value is minus the `descent_time`.

    The best wire is a cycloid, with the value −1.8016. One on which the bead stops gives minus infinity, which counts
    as a failed trial.

    Args:
        steps: The number of heights, both ends included.

    Returns:
        A problem on `(steps, 1)` paths.

    Examples:
        >>> from gpsig.bo.problems import brachistochrone
        >>> problem = brachistochrone(steps=3)
        >>> round(problem([0, -2.5, -5]), 3), problem([0, 0, -5])
        (-2.258, -inf)
    """
    space = PathSpace([(-WIRE_DEEPEST, 0)], steps, duration=WIRE_SPAN, start=0, end=-WIRE_DROP)
    x = np.linspace(0, WIRE_SPAN, space.steps)

    def minus_time(path: NDArray) -> float:
        return -wire.descent_time(x, path[:, 0])

    return Problem(space, minus_time, optimum=-1.8016)


def fishery(steps: int = 30) -> Problem:
    """Fish with an effort of 0 to 1, so as to bring prey and predators to their balance. The optimum is −1.344.

    This is the Lotka–Volterra fishing problem. From `x = 0.5` and `y = 0.7`, the stocks follow `x' = x (1 - y - 0.4 u)`
    and `y' = y (x - 1 - 0.2 u)`. The value is minus the integral of `(x - 1)² + (y - 1)²` up to time 12. The best
    effort switches from none to full, and then tails off.

    Args:
        steps: The number of efforts.

    Returns:
        A problem on `(steps, 1)` paths. Its first evaluation compiles the simulator.

    Examples:
        >>> from gpsig.bo.problems import fishery
        >>> problem = fishery(steps=10)
        >>> problem.space, problem.optimum
        (PathSpace(bounds=[[0.0, 1.0]], steps=10, duration=12.0), -1.344)
    """
    space = PathSpace([(0, 1)], steps, duration=oscillators.SEASON)
    return Problem(space, oscillators.fishery_balance, optimum=-1.344)


def swing(steps: int = 30) -> Problem:
    """Push a swing with a force of −0.2 to 0.2, for the most energy. The best push flips from side to side four times.

    From rest, the angle follows `θ'' = u - sin θ - 0.1 θ'`. The value is `θ'² / 2 + 1 - cos θ` at time 15.

    Args:
        steps: The number of pushes.

    Returns:
        A problem on `(steps, 1)` paths. Its first evaluation compiles the simulator.

    Examples:
        >>> from gpsig.bo.problems import swing
        >>> swing(steps=10).space
        PathSpace(bounds=[[-0.2, 0.2]], steps=10, duration=15.0)
    """
    bounds = [(-oscillators.STRONGEST_PUSH, oscillators.STRONGEST_PUSH)]
    return Problem(PathSpace(bounds, steps, duration=oscillators.SWING_DURATION), oscillators.swing_energy)


def cell_culture(steps: int = 14) -> Problem:
    """Feed a culture sugar and amino acids for 14 days, for the most titre with an impurity of at most 0.2.

    Each feed is 0 to 8 a day, and they share a budget of 60. The settings are the strain and the inoculum. Cells x,
    sugar s, amino acids a, waste w, product p and debris d start at the inoculum, 4, 2, 0, 0 and 0. With feeds u and v,

        x' = (μ - δ) x                             μ = μ₀ F N (1 - P)        F = s / (s + 2)
        s' = u - (μ + 0.3 F + O) x                 π = π₀ F N / (1 + 3 μ)    N = a / (a + 1)
        a' = v - (0.5 μ + 3 π + B) x               δ = δ₀ (P + (1 - F)⁴)     P = w² / (w² + 64)
        w' = (O + B) x - 0.2 w                                               O = 0.4 s / (s + 15)
        p' = π x                                                             B = 0.3 a / (a + 8)
        d' = 0.1 δ x + 0.002 s p

    (μ₀, π₀, δ₀) is (0.8, 0.07, 0.2) for strain A, (0.6, 0.11, 0.2) for B and (0.7, 0.14, 0.6) for C. The titre is p at
    the end, and the impurity `d / (p + d)`. The model is made up, and fitted to no real culture.

    Args:
        steps: The number of rates in each feed.

    Returns:
        A problem on `(steps, 2)` paths and the settings "strain" and "inoculum", with the outcomes "titre" and
        "impurity". Its first evaluation compiles the simulator.

    Examples:
        >>> from gpsig.bo.problems import cell_culture
        >>> problem = cell_culture()
        >>> problem.space.settings, problem.constraints
        ({'strain': ['A', 'B', 'C'], 'inoculum': (0.2, 1.0)}, {'impurity': (None, 0.2)})
    """
    settings: dict[str, SettingArgument] = {"strain": list(culture.STRAINS), "inoculum": (0.2, 1)}
    space = PathSpace([(0, 8), (0, 8)], steps, duration=culture.DAYS, shared_total={(0, 1): 60}, settings=settings)
    return Problem(space, culture.harvest, objectives="titre", constraints={"impurity": (None, 0.2)})


def fast_charge(steps: int = 20) -> Problem:
    """Charge a battery at 0 to 4 C for 20 minutes, for both charge and health, without passing 38 °C.

    The settings are the first temperature, "preheat", of 15 to 35 °C, and the speed f of a fan, from 0 to 3. With
    current u and `S = exp((25 - T) / 25)`, the charge c, its backlog at the surface b, the temperature T and the
    health h start at 0.1, 0, the preheat and 0, and follow

        c' = (u (1 - c⁸) - 0.04 f) / 60
        b' = 0.02 u - b / (3 S)
        T' = 0.6 u² S - 0.03 (1 + f) (T - 15)
        h' = -u log(1 + exp(10 (c + b + 0.15 u S - 1))) / 10 - 0.01 (c + b) / S²

    A cold cell loses health by plating, and a hot one by ageing. Only a charge of at least 0.5 and a health of at
    least −2 count, and the hypervolume is measured from there. The model is made up, and fitted to no real cell.

    Args:
        steps: The number of currents.

    Returns:
        A problem on `(steps, 1)` paths and the settings "preheat" and "fan", with the outcomes "charge", "health" and
        "temperature", which is the highest on the way. Its first evaluation compiles the simulator.

    Examples:
        >>> from gpsig.bo.problems import fast_charge
        >>> problem = fast_charge()
        >>> problem.space.settings, problem.objectives
        ({'preheat': (15.0, 35.0), 'fan': range(0, 4)}, ['charge', 'health'])
    """
    space = PathSpace([(0, 4)], steps, duration=battery.MINUTES, settings={"preheat": (15, 35), "fan": range(4)})
    limits = {"charge": (0.5, None), "health": (-2, None), "temperature": (None, 38)}
    return Problem(space, battery.charge_up, objectives=["charge", "health"], constraints=limits)
