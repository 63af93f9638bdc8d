"""The compiled simulator of a cell culture with two feeds. `gpsig.bo.problems` gives its equations."""

from typing import NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from gpsig.bo.simulators.integrator import trajectory

DAYS = 14.0
TICKS = 280
FIRST_SUGAR = 4.0
FIRST_AMINO_ACIDS = 2.0


class Strain(NamedTuple):
    """A cell line's rates, for each day.

    Attributes:
        growth: Its fastest growth.
        production: Its fastest making of product.
        death: Its death when starved or poisoned.
    """

    growth: float
    production: float
    death: float


STRAINS = {"A": Strain(0.8, 0.07, 0.2), "B": Strain(0.6, 0.11, 0.2), "C": Strain(0.7, 0.14, 0.6)}


def harvest(path: NDArray, strain: str, inoculum: float) -> dict[str, float]:
    """The titre and the impurity that `(steps, 2)` feeds of sugar and of amino acids leave."""
    controls = np.column_stack([path, np.tile(STRAINS[strain], (len(path), 1))])
    first_state = np.array([inoculum, FIRST_SUGAR, FIRST_AMINO_ACIDS, 0.0, 0.0, 0.0])
    *_, product, debris = trajectory(_rates, first_state, controls, DAYS, TICKS)[-1]
    return {"titre": float(product), "impurity": float(debris / (product + debris))}


@numba.njit
def _rates(state: NDArray, control: NDArray) -> NDArray:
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
