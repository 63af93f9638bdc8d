"""Pictures of an optimisation: its progress, its recommended schedule and its Pareto front."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from gpsig.plots.axes import Panels, many_axes, one_axes

if TYPE_CHECKING:
    from gpsig.bo import Optimizer, Plan, Prediction, Trial
    from gpsig.data.typing import Numbers

UNNAMED = "value"
LEVEL = 0.9  # of the recommendation's interval
MARK_HEIGHT = 0.02  # of the axes: trials that have no value are marked along the bottom
SCHEDULE_SIZE = (6.4, 1.2, 1.8)  # inches: the width, the height of the titles, and that of each channel


def plot_progress(optimizer: Optimizer, *, objective: str | None = None, ax: Axes | None = None) -> Axes:
    """Draw each trial's objective by its number, the best feasible one so far, and the recommendation's interval.

    Args:
        optimizer: An optimizer with some trials, such as `maximize` returns.
        objective: Which one to draw, if there are several.
        ax: The axes to draw on and return. By default, a new figure's.

    Examples:
        >>> from gpsig.bo import Optimizer, PathSpace
        >>> from gpsig.plots import plot_progress
        >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=4))
        >>> optimizer.tell(optimizer.ask(3), [2, 1, 3])
        >>> plot_progress(optimizer).lines[0].get_ydata().tolist()
        [2.0, 2.0, 3.0]
    """
    from gpsig.bo.goals import Goals  # only now, since the other plots need no BoTorch

    names = list(optimizer.objectives or [UNNAMED])
    name = names[0] if objective is None and len(names) == 1 else objective
    if name not in names:
        raise ValueError(f"objective must be one of {names}, got {objective!r}.")
    order = optimizer.numbers.argsort()
    numbers, values = optimizer.numbers[order], _objective(optimizer, name)[order]
    feasible, failed = optimizer.feasible[order], optimizer.failed[order]
    goals = Goals(optimizer.objectives)
    merits = goals.merits(optimizer.values.reshape(len(order), len(names)))[order, names.index(name)]
    poor_side = 1 - MARK_HEIGHT if goals.objectives[name] == "min" else MARK_HEIGHT

    ax = one_axes(ax)
    records = np.fmax.accumulate(np.where(feasible, merits, np.nan))
    best_so_far = pd.Series(values).where(feasible & (merits == records)).ffill().to_numpy()
    ax.plot(numbers, best_so_far, drawstyle="steps-post", color="C1", label="best measured so far")
    _draw_trials(ax, numbers, values, feasible)
    _mark_along(ax, poor_side, numbers[failed], "x", "C3", "failed")
    _mark_along(ax, poor_side, numbers[np.isnan(values) & ~failed], "^", "0.5", f"no {name} yet")
    with suppress(ValueError):  # there may be no recommendation yet
        median, low, high = _predictions(optimizer, optimizer.recommend())[name]
        ax.axhline(median[0], color="C2", linestyle="--", label="expected of the recommendation")
        ax.axhspan(low[0], high[0], color="C2", alpha=0.15, linewidth=0, zorder=0)
    ax.set(xlabel="trial", ylabel=name)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.legend()
    return ax


def plot_schedule(
    optimizer: Optimizer, plan: Plan | Trial | Numbers | None = None, *, ax: Panels | None = None
) -> Panels:
    """Draw the recommended plan between its bounds, with a panel for each channel, under the outcomes expected of it.

    Args:
        optimizer: An optimizer. Without `plan`, it needs a feasible trial. While it can recommend none, the best
            measured one is drawn.
        plan: Something else to draw: a proposal, a bare path, or a trial. With several objectives, choose one from
            `optimizer.pareto`.
        ax: The axes to draw on and return, one for each channel. By default, a new figure's.

    Examples:
        >>> from gpsig.bo import Optimizer, PathSpace
        >>> from gpsig.plots import plot_schedule
        >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=4))
        >>> optimizer.tell(optimizer.ask(3), [2, 1, 3])
        >>> plot_schedule(optimizer, optimizer.pareto[0])[0].get_title()
        'value 3'
    """
    path, title = _recommended(optimizer) if plan is None else _path_and_title(optimizer, plan)
    space = optimizer.space
    if ax is None:
        width, titles, each = SCHEDULE_SIZE
        size = (width, titles + each * space.channels)
        ax = plt.subplots(space.channels, figsize=size, sharex=True, layout="constrained", squeeze=False)[1][:, 0]
    ax, panels = many_axes(ax, space.channels, columns=1)

    edges = np.append(space.times, space.duration)
    names = optimizer.channel_names or [f"channel {channel}" for channel in range(space.channels)]
    for channel, (panel, name) in enumerate(zip(panels, names, strict=True)):
        low = space.limits.low[:, channel]
        panel.stairs(space.limits.high[:, channel], edges, baseline=low, fill=True, color="0.93")
        panel.stairs(path[:, channel], edges, baseline=None, linewidth=2, color="C0")
        panel.use_sticky_edges = False
        panel.set(ylabel=name, xlim=(0, space.duration))
    panels[0].set_title(title)
    panels[-1].set_xlabel("time")
    return ax


def plot_pareto(optimizer: Optimizer, *, objectives: tuple[str, str] | None = None, ax: Axes | None = None) -> Axes:
    """Draw the trials by two objectives, and mark the Pareto set.

    Args:
        optimizer: An optimizer with several objectives.
        objectives: The two to draw, if there are more.
        ax: The axes to draw on and return. By default, a new figure's.

    Examples:
        >>> from gpsig.bo import Optimizer, PathSpace
        >>> from gpsig.plots import plot_pareto
        >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=4), objectives=["speed", "life"])
        >>> optimizer.tell(optimizer.ask(3), {"speed": [1, 2, 3], "life": [5, 1, 2]})
        >>> plot_pareto(optimizer).lines[0].get_xydata().tolist()
        [[3.0, 2.0], [1.0, 5.0]]
    """
    known = list(optimizer.objectives or [UNNAMED])
    names = list(known if objectives is None else objectives)
    if len(names) != 2 or not set(names) <= set(known):
        raise ValueError(f"A front is drawn for two of the objectives {known}, got {names}.")

    ax = one_axes(ax)
    front = [[trial.outcomes[name] for trial in optimizer.pareto] for name in names]
    # With more objectives, the set's shadow on two of them is no staircase.
    style = "o-" if len(known) == 2 else "o"
    drawstyle = "steps-post" if names == known else "steps-pre"
    ax.plot(*front, style, drawstyle=drawstyle, color="C1", label="Pareto set")
    _draw_trials(ax, _objective(optimizer, names[0]), _objective(optimizer, names[1]), optimizer.feasible)
    ax.set(xlabel=names[0], ylabel=names[1])
    ax.legend()
    return ax


def _recommended(optimizer: Optimizer) -> tuple[np.ndarray, str]:
    _ = optimizer.best_value  # which says why, if there is no one best trial
    try:
        plan = optimizer.recommend()
    except ValueError:
        path, title = _path_and_title(optimizer, optimizer.pareto[0])
        return path, f"Best measured, with no recommendation yet\n{title}"
    path, settings = _path_and_title(optimizer, plan)
    title = "Recommended"
    with suppress(ValueError):  # an outcome may have no model yet
        medians = {name: float(own.median[0]) for name, own in _predictions(optimizer, plan).items()}
        title += f", expecting {_in_words(medians)}"
    return path, f"{title}\n{settings}".strip()


def _predictions(optimizer: Optimizer, plan: Any) -> dict[str, Prediction]:
    predictions = optimizer.predict(plan, level=LEVEL)
    return predictions if isinstance(predictions, dict) else {UNNAMED: predictions}


def _path_and_title(optimizer: Optimizer, plan: Any) -> tuple[np.ndarray, str]:
    """The title has a line for any outcomes, and one for any settings."""
    from gpsig.bo.plans import Trial, is_plan  # only now, since the other plots need no BoTorch

    path, settings = plan[:2] if is_plan(plan) else (plan, {})
    outcomes = plan.outcomes if isinstance(plan, Trial) else {}
    path_format = replace(optimizer.space.path_format, channel_names=optimizer.channel_names)
    return path_format.read_one(path), "\n".join(_in_words(values) for values in (outcomes, settings) if values)


def _objective(optimizer: Optimizer, name: str) -> np.ndarray:
    values = optimizer.values
    return values if values.ndim == 1 else values[:, list(optimizer.objectives or []).index(name)]


def _draw_trials(ax: Axes, x: np.ndarray, y: np.ndarray, is_feasible: np.ndarray) -> None:
    ax.scatter(x[is_feasible], y[is_feasible], s=16, color="C0", label="feasible")
    is_other = ~is_feasible & ~np.isnan(x + y)
    if is_other.any():
        ax.scatter(x[is_other], y[is_other], s=16, facecolors="none", edgecolors="0.5", label="not feasible")


def _mark_along(ax: Axes, height: float, numbers: np.ndarray, marker: str, color: str, label: str) -> None:
    if len(numbers):
        heights = np.full(len(numbers), height)
        ax.plot(numbers, heights, marker, color=color, transform=ax.get_xaxis_transform(), label=label)


def _in_words(values: Mapping[str, object]) -> str:
    return ", ".join(
        f"{name} {value:.4g}" if isinstance(value, float) else f"{name} {value}" for name, value in values.items()
    )
