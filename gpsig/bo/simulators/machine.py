"""The simulator of the machine that makes gold from cheese. `gpsig.bo.problems` gives its equations."""

import math
from typing import NamedTuple

from numpy.typing import NDArray

DAY = 24  # hours
TICKS_IN_A_DAY = 96  # the least number of Euler steps
POWER_SWING = 0.4
BEST_HEAT = 1
HEAT_TOLERANCE = 0.7
HEAT_LAG = 3  # hours


class Cheese(NamedTuple):
    """What a cheese does in the machine, each as a multiple of what cheddar does."""

    richness: float
    melting_speed: float
    abrasiveness: float


CHEESES = {"brie": Cheese(0.8, 2, 0.6), "cheddar": Cheese(1, 1, 1), "parmesan": Cheese(1.3, 0.5, 3)}


def run_a_day(path: NDArray, cheese: str) -> dict[str, float]:
    """The gold and the wear that `(steps, 1)` feeds of one cheese leave."""
    richness, melting_speed, abrasiveness = CHEESES[cheese]
    ticks_in_a_step = math.ceil(TICKS_IN_A_DAY / len(path))
    dt = DAY / len(path) / ticks_in_a_step
    melting = 0.0
    heat = 0.0
    gold = 0.0
    wear = 0.0
    for tick, feed in enumerate(path[:, 0].repeat(ticks_in_a_step).tolist()):
        power = 1 - POWER_SWING * math.sin(2 * math.pi * tick * dt / DAY)
        efficiency = math.exp(-(((heat - BEST_HEAT) / HEAT_TOLERANCE) ** 2))
        gold += dt * power * melting * efficiency * richness
        wear += dt * abrasiveness * heat**2
        heat += dt * (melting - heat) / HEAT_LAG
        melting += dt * (feed - melting) * melting_speed
    return {"gold": gold, "wear": wear}
