"""Axes to draw on."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable

# Several axes: an array of any shape, as `plt.subplots` gives, or a list.
Panels: TypeAlias = np.ndarray | Sequence[Axes]

PANEL_WIDTH = 3.2  # inches
PANEL_HEIGHT = 2.5
COLOUR_BAR_BOX = (1.04, 0, 0.05, 1)  # left, bottom, width and height, as fractions of its panel


def one_axes(ax: Axes | None) -> Axes:
    """The axes that were given, or else a new figure's."""
    if ax is None:
        _, ax = plt.subplots(layout="constrained")
    return ax


def many_axes(ax: Panels | None, count: int, columns: int) -> tuple[Panels, list[Axes]]:
    """What to return to the caller, and `count` axes to draw on: those given, or a new grid's, row by row."""
    if ax is None:
        rows = math.ceil(count / columns)
        size = (PANEL_WIDTH * columns, PANEL_HEIGHT * rows)
        _, ax = plt.subplots(rows, columns, figsize=size, layout="constrained", squeeze=False)
        for spare in ax.flat[count:]:
            spare.set_axis_off()
    panels = np.asarray(ax, dtype=object).ravel().tolist()
    if len(panels) < count:
        raise ValueError(
            f"This picture has {count} panels, but ax holds {len(panels)}. Pass an array of axes, or None."
        )
    return ax, panels[:count]


def add_colour_bar(ax: Axes, colours: ScalarMappable, label: str = "") -> None:
    """Put a colour bar beside a panel, taking no room from it."""
    ax.figure.colorbar(colours, cax=ax.inset_axes(COLOUR_BAR_BOX), label=label)
