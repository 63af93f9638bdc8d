"""Test problems: the cheese machines, six control problems, and two campaigns with limits. All are to be maximised.

A problem takes `(steps, 1)` paths unless it says otherwise. Most compile their equations at the first evaluation.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numba
import numpy as np
from numpy.typing import NDArray

from gpsig.bo.problem import Problem
from gpsig.bo.settings import SettingArgument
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

GRAVITY = 9.80665  # m/s²
TICKS = 120  # the least number of Runge–Kutta steps, unless a problem needs more

# How long a run takes, in its own unit of time.
DAY = 24
FED_BATCH_HOURS = 15.0
SEASON = 12.0
SWING_DURATION = 15.0  # a small swing has the period 2π
CULTURE_DAYS = 14.0
CHARGE_MINUTES = 20.0

# Each cheese's richness, speed of melting and abrasiveness.
CHEESES = {"brie": (0.8, 2, 0.6), "cheddar": (1, 1, 1), "parmesan": (1.3, 0.5, 3)}
# Each strain's fastest growth, production and death, for each day.
STRAINS = {"A": (0.8, 0.07, 0.2), "B": (0.6, 0.11, 0.2), "C": (0.7, 0.14, 0.6)}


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
    relative = portions / 5
    hill = 8 * relative**2 * np.exp(2 - 2 * relative)
    ripples = 1.5 * np.sin(np.pi * portions / 1.8) ** 2
    return hill + ripples


def cheese_schedule(steps: int = 24) -> Problem:
    """Feed the machine 0 to 2 kg of cheese an hour for a day, 12 kg in all, for the most gold.

    Melting cheese warms the machine. Cold, it wastes what it is fed, and too hot, it burns it. Power is cheap at
    night, so it also works better late in the day. The same portions in another order give other gold. The
    optimum is not known.

    With feed u, the melting m and the heat h start at 0 and follow `m' = u - m` and `h' = (m - h) / 3`. Gold is made
    at the rate `(1 - 0.4 sin(2π t / 24)) m exp(-((h - 1) / 0.7)²)`, in Euler steps of at most a quarter of an hour.

    Args:
        steps: The number of feed rates in the day.

    Examples:
        >>> from gpsig.bo.problems import cheese_schedule
        >>> gold = cheese_schedule(steps=2)
        >>> gold([0, 1]) > gold([1, 0])
        True
    """
    space = PathSpace([(0, 2)], steps, duration=DAY, total=12)
    return Problem(space, lambda path: _run_a_day(path, "cheddar")["gold"])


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
        A problem with the setting "cheese", and the outcomes "gold" and "wear".

    Examples:
        >>> from gpsig.bo.problems import cheese_factory
        >>> cheese_factory(steps=2)([0, 0], cheese="brie")
        {'gold': 0.0, 'wear': 0.0}
    """
    space = PathSpace(**cheese_schedule(steps).space.arguments(), settings={"cheese": list(CHEESES)})
    return Problem(space, _run_a_day, objectives="gold", constraints={"wear": (None, 6)})


def _run_a_day(path: NDArray, cheese: str) -> dict[str, float]:
    richness, melting_speed, abrasiveness = CHEESES[cheese]
    ticks_in_a_step = math.ceil(4 * DAY / len(path))
    dt = DAY / len(path) / ticks_in_a_step
    melting = heat = gold = wear = 0.0
    for tick, feed in enumerate(path[:, 0].repeat(ticks_in_a_step).tolist()):
        power = 1 - 0.4 * math.sin(2 * math.pi * tick * dt / DAY)
        efficiency = math.exp(-(((heat - 1) / 0.7) ** 2))
        gold += dt * power * melting * efficiency * richness
        wear += dt * abrasiveness * heat**2
        heat += dt * (melting - heat) / 3
        melting += dt * (feed - melting) * melting_speed
    return {"gold": gold, "wear": wear}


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


def batch_reactor(steps: int = 30) -> Problem:
    """Choose the temperature T, 298 to 398 K, for the most B in the reaction A → B → C. The optimum is 0.6108.

    From `a = 1` and `b = 0`, the concentrations follow `a' = -k₁ a²` and `b' = k₁ a² - k₂ b`, where
    `k₁ = 4000 exp(-2500 / T)` and `k₂ = 620000 exp(-5000 / T)`. The value is b at time 1.

    Args:
        steps: The number of temperatures.

    Examples:
        >>> from gpsig.bo.problems import batch_reactor
        >>> batch_reactor(steps=10).space
        PathSpace(bounds=[[298.0, 398.0]], steps=10, duration=1.0)
    """
    return Problem(PathSpace([(298, 398)], steps, duration=1), _batch_yield, optimum=0.6108)


def _batch_yield(path: NDArray) -> float:
    _, b = trajectory(_batch_rates, np.array([1.0, 0.0]), path[:, 0], 1.0, TICKS)[-1]
    return b


@numba.njit
def _batch_rates(state: NDArray, temperature: float) -> NDArray:
    a, b = state
    formation = 4000 * math.exp(-2500 / temperature) * a**2
    decay = 620_000 * math.exp(-5000 / temperature) * b
    return np.array([-formation, formation - decay])


def catalyst_mixing(steps: int = 30) -> Problem:
    """Blend two catalysts along a tube for the most C in A ⇌ B → C. The optimum, 0.04806, is bang-singular-bang.

    With a fraction u of the first catalyst, and from `a = 1` and `b = 0`, the concentrations follow
    `a' = u (10 b - a)` and `b' = u (a - 10 b) - (1 - u) b`. The value is `1 - a - b` at length 1.

    Args:
        steps: The number of blends.

    Examples:
        >>> from gpsig.bo.problems import catalyst_mixing
        >>> catalyst_mixing(steps=10).space
        PathSpace(bounds=[[0.0, 1.0]], steps=10, duration=1.0)
    """
    return Problem(PathSpace([(0, 1)], steps, duration=1), _tube_yield, optimum=0.04806)


def _tube_yield(path: NDArray) -> float:
    a_and_b = trajectory(_tube_rates, np.array([1.0, 0.0]), path[:, 0], 1.0, TICKS)[-1]
    return 1 - a_and_b.sum()


@numba.njit
def _tube_rates(state: NDArray, blend: float) -> NDArray:
    a, b = state
    a_to_b = blend * (a - 10 * b)
    b_to_c = (1 - blend) * b
    return np.array([-a_to_b, a_to_b - b_to_c])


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

    Examples:
        >>> from gpsig.bo.problems import park_ramirez
        >>> park_ramirez(steps=5).space.times.tolist()
        [0.0, 3.0, 6.0, 9.0, 12.0]
    """
    return Problem(PathSpace([(0, 2)], steps, duration=FED_BATCH_HOURS), _fed_batch_yield, optimum=32.7)


def _fed_batch_yield(path: NDArray) -> float:
    first_state = np.array([0.0, 0.0, 1.0, 5.0, 1.0])
    ticks = 600  # the equations are stiff when the glucose runs out
    secreted, *_, volume = trajectory(_fed_batch_rates, first_state, path[:, 0], FED_BATCH_HOURS, ticks)[-1]
    return secreted * volume


@numba.njit
def _fed_batch_rates(state: NDArray, feed: float) -> NDArray:
    secreted, protein, cells, glucose, volume = state
    growth = 21.87 * glucose / ((glucose + 0.4) * (glucose + 62.5))
    expression = glucose * math.exp(-5 * glucose) / (0.1 + glucose)
    secretion = 4.75 * growth / (0.12 + growth)
    dilution = feed / volume
    return np.array(
        [
            secretion * (protein - secreted) - dilution * secreted,
            expression * cells - dilution * protein,
            (growth - dilution) * cells,
            -7.3 * growth * cells + dilution * (20 - glucose),
            feed,
        ]
    )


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
    return _descent_time(positions, heights)


def _descent_time(x: NDArray, y: NDArray) -> float:
    speeds = np.sqrt(-2 * GRAVITY * y.clip(max=0))
    mean_speeds = (speeds[1:] + speeds[:-1]) / 2
    if (y > 0).any() or not mean_speeds.all():
        return math.inf
    lengths = np.hypot(np.diff(x), np.diff(y))
    return float((lengths / mean_speeds).sum())


def brachistochrone(steps: int = 30) -> Problem:
    """Choose evenly spaced heights of a wire from (0, 0) to (10, −5). The value is minus the `descent_time`.

    The best wire is a cycloid, with the value −1.8016. One on which the bead stops gives minus infinity, which counts
    as a failed trial.

    Args:
        steps: The number of heights, both ends included.

    Examples:
        >>> from gpsig.bo.problems import brachistochrone
        >>> problem = brachistochrone(steps=3)
        >>> round(problem([0, -2.5, -5]), 3), problem([0, 0, -5])
        (-2.258, -inf)
    """
    space = PathSpace([(-10, 0)], steps, duration=10, start=0, end=-5)
    x = np.linspace(0, space.duration, space.steps)
    return Problem(space, lambda path: -_descent_time(x, path[:, 0]), optimum=-1.8016)


def fishery(steps: int = 30) -> Problem:
    """Fish with an effort of 0 to 1, so as to bring prey and predators to their balance. The optimum is −1.344.

    This is the Lotka–Volterra fishing problem. From `x = 0.5` and `y = 0.7`, the stocks follow `x' = x (1 - y - 0.4 u)`
    and `y' = y (x - 1 - 0.2 u)`. The value is minus the integral of `(x - 1)² + (y - 1)²` up to time 12. The best
    effort switches from none to full, and then tails off.

    Args:
        steps: The number of efforts.

    Examples:
        >>> from gpsig.bo.problems import fishery
        >>> fishery(steps=10).space
        PathSpace(bounds=[[0.0, 1.0]], steps=10, duration=12.0)
    """
    return Problem(PathSpace([(0, 1)], steps, duration=SEASON), _fishery_balance, optimum=-1.344)


def _fishery_balance(path: NDArray) -> float:
    _, _, imbalance = trajectory(_fishery_rates, np.array([0.5, 0.7, 0.0]), path[:, 0], SEASON, TICKS)[-1]
    return -imbalance


@numba.njit
def _fishery_rates(state: NDArray, effort: float) -> NDArray:
    prey, predators, _ = state
    prey_growth = prey * (1 - predators - 0.4 * effort)
    predator_growth = predators * (prey - 1 - 0.2 * effort)
    return np.array([prey_growth, predator_growth, (prey - 1) ** 2 + (predators - 1) ** 2])


def swing(steps: int = 30) -> Problem:
    """Push a swing with a force of −0.2 to 0.2, for the most energy. The best push flips from side to side four times.

    From rest, the angle follows `θ'' = u - sin θ - 0.1 θ'`. The value is `θ'² / 2 + 1 - cos θ` at time 15.

    Args:
        steps: The number of pushes.

    Examples:
        >>> from gpsig.bo.problems import swing
        >>> swing(steps=10).space
        PathSpace(bounds=[[-0.2, 0.2]], steps=10, duration=15.0)
    """
    return Problem(PathSpace([(-0.2, 0.2)], steps, duration=SWING_DURATION), _swing_energy)


def _swing_energy(path: NDArray) -> float:
    angle, speed = trajectory(_swing_rates, np.zeros(2), path[:, 0], SWING_DURATION, TICKS)[-1]
    return speed**2 / 2 + 1 - math.cos(angle)


@numba.njit
def _swing_rates(state: NDArray, push: float) -> NDArray:
    angle, speed = state
    return np.array([speed, push - math.sin(angle) - 0.1 * speed])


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
        "impurity".

    Examples:
        >>> from gpsig.bo.problems import cell_culture
        >>> problem = cell_culture()
        >>> problem.space.settings, problem.constraints
        ({'strain': ['A', 'B', 'C'], 'inoculum': (0.2, 1.0)}, {'impurity': (None, 0.2)})
    """
    settings: dict[str, SettingArgument] = {"strain": list(STRAINS), "inoculum": (0.2, 1)}
    space = PathSpace([(0, 8), (0, 8)], steps, duration=CULTURE_DAYS, shared_total={(0, 1): 60}, settings=settings)
    return Problem(space, _harvest, objectives="titre", constraints={"impurity": (None, 0.2)})


def _harvest(path: NDArray, strain: str, inoculum: float) -> dict[str, float]:
    controls = np.column_stack([path, np.tile(STRAINS[strain], (len(path), 1))])
    first_state = np.array([inoculum, 4.0, 2.0, 0.0, 0.0, 0.0])
    *_, product, debris = trajectory(_culture_rates, first_state, controls, CULTURE_DAYS, least_ticks=280)[-1]
    return {"titre": float(product), "impurity": float(debris / (product + debris))}


@numba.njit
def _culture_rates(state: NDArray, control: NDArray) -> NDArray:
    cells, sugar, amino_acids, waste, product, _ = state
    sugar_feed, amino_feed, fastest_growth, fastest_production, fastest_death = control
    fed = sugar / (sugar + 2)
    nourished = amino_acids / (amino_acids + 1)
    poisoned = waste**2 / (waste**2 + 64)
    growth = fastest_growth * fed * nourished * (1 - poisoned)
    production = fastest_production * fed * nourished / (1 + 3 * growth)
    death = fastest_death * (poisoned + (1 - fed) ** 4)
    overflow = 0.4 * sugar / (sugar + 15)
    breakdown = 0.3 * amino_acids / (amino_acids + 8)
    return np.array(
        [
            (growth - death) * cells,
            sugar_feed - (growth + 0.3 * fed + overflow) * cells,
            amino_feed - (0.5 * growth + 3 * production + breakdown) * cells,
            (overflow + breakdown) * cells - 0.2 * waste,
            production * cells,
            0.1 * death * cells + 0.002 * sugar * product,
        ]
    )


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
        A problem with the settings "preheat" and "fan", and the outcomes "charge", "health" and "temperature", which
        is the highest on the way.

    Examples:
        >>> from gpsig.bo.problems import fast_charge
        >>> problem = fast_charge()
        >>> problem.space.settings, problem.objectives
        ({'preheat': (15.0, 35.0), 'fan': range(0, 4)}, ['charge', 'health'])
    """
    space = PathSpace([(0, 4)], steps, duration=CHARGE_MINUTES, settings={"preheat": (15, 35), "fan": range(4)})
    limits = {"charge": (0.5, None), "health": (-2, None), "temperature": (None, 38)}
    return Problem(space, _charge_up, objectives=["charge", "health"], constraints=limits)


def _charge_up(path: NDArray, preheat: float, fan: int) -> dict[str, float]:
    controls = np.column_stack([path, np.full(len(path), fan)])
    states = trajectory(_battery_rates, np.array([0.1, 0.0, preheat, 0.0]), controls, CHARGE_MINUTES, TICKS)
    charge, _, _, wear = states[-1]
    temperatures = states[:, 2]
    return {"charge": float(charge), "health": float(-wear), "temperature": float(max(preheat, temperatures.max()))}


@numba.njit
def _battery_rates(state: NDArray, control: NDArray) -> NDArray:
    charge, backlog, temperature, _ = state
    current, fan = control
    sluggishness = math.exp((25 - temperature) / 25)
    surface = charge + backlog
    plating = math.log1p(math.exp(10 * (surface + 0.15 * current * sluggishness - 1))) / 10
    return np.array(
        [
            (current * (1 - charge**8) - 0.04 * fan) / 60,
            0.02 * current - backlog / (3 * sluggishness),
            0.6 * current**2 * sluggishness - 0.03 * (1 + fan) * (temperature - 15),
            current * plating + 0.01 * surface / sluggishness**2,
        ]
    )
