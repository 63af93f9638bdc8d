"""Checks of the arguments of a space: its bounds, names, budgets and directions."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from gpsig.bo.reading.per_channel import PerChannel, read_limit, row_names
from gpsig.bo.reading.step_times import labels_of_one, step_order
from gpsig.data.arrays import as_array
from gpsig.data.tables import are_text
from gpsig.data.typing import Numbers
from gpsig.runtime.options import check_integer, check_number

Direction: TypeAlias = Literal["up", "down"] | None
SharedTotal: TypeAlias = Mapping[Any, float]  # each key is a tuple of channels, by position or by name

MOST_CHANNELS = 32


def read_bounds(bounds: Numbers, steps: int, dt: float) -> tuple[NDArray, NDArray]:
    """Each channel's finite low and high value at each step, as two `(steps, channels)` arrays."""
    pairs: Any = bounds if _is_list_of_pairs(bounds) else as_array(bounds, "bounds")
    if not isinstance(pairs, list | tuple) and (pairs.ndim not in (2, 3) or pairs.shape[1] != 2 or len(pairs) == 0):
        raise ValueError(
            "bounds must be one (low, high) pair for each channel, like [(0, 1)]. Either side may be a list with a "
            f"value for each step. Got {bounds!r}."
        )
    if len(pairs) > MOST_CHANNELS:
        raise ValueError(
            f"A space has at most {MOST_CHANNELS} channels, but bounds has {len(pairs)} pairs. "
            "Give one pair for each channel, not for each step."
        )
    low = np.column_stack([_read_side(pair[0], steps, dt, channel) for channel, pair in enumerate(pairs)])
    high = np.column_stack([_read_side(pair[1], steps, dt, channel) for channel, pair in enumerate(pairs)])
    faults = {"be finite, with none missing": ~(np.isfinite(low) & np.isfinite(high)), "have low <= high": low > high}
    for rule, is_broken in faults.items():
        if is_broken.any():
            step, channel = np.argwhere(is_broken)[0]
            where = f"in channel {channel}" if is_broken[:, channel].all() else f"at step {step} of channel {channel}"
            raise ValueError(f"bounds must {rule}, got ({low[step, channel]:g}, {high[step, channel]:g}) {where}.")
    return low, high


def read_channel_names(given: Sequence[str] | None, bounds: Numbers, channels: int) -> list[str] | None:
    """The names that were given, or else those of the rows of `bounds`, if there are any."""
    of_bounds = row_names(bounds)
    if given is None and of_bounds is None:
        return None
    source: Any = of_bounds if given is None else given
    names = list(source) if np.ndim(source) == 1 else []
    if not are_text(names) or len(names) != channels or len(set(names)) < channels:
        subject = "The index of bounds" if given is None else "channel_names"
        raise ValueError(f"{subject} must list a distinct name for each of {channels} channels, got {source!r}.")
    if of_bounds is not None and names != of_bounds:
        raise ValueError(f"channel_names is {names}, but the rows of bounds are {of_bounds}. Give the names once.")
    return [str(name) for name in names]


def read_budget(name: str, budget: PerChannel, channels: int, channel_names: list[str] | None) -> NDArray:
    """As `read_limit`, but one number for several channels is refused: it may be meant for them all together."""
    limits = read_limit(name, budget, channels, channel_names)
    is_one_number = np.ndim(as_array(budget, name)) == 0 and not np.isnan(limits).all()
    if channels > 1 and is_one_number:
        raise ValueError(
            f"Channels do not share a budget through {name}. Give it as a list: a number or None for each. "
            "For a budget that they share, use shared_total."
        )
    return limits


def read_shared_total(
    shared_total: SharedTotal | None, channels: int, channel_names: list[str] | None
) -> dict[tuple[int, ...], float]:
    """Each budget under the sorted positions of the channels that share it."""
    if shared_total is None:
        return {}
    if not isinstance(shared_total, Mapping) or not all(isinstance(group, tuple) and group for group in shared_total):
        raise ValueError(
            f"shared_total must map a tuple of channels to their budget, like {{(0, 1): 260}}, got {shared_total!r}."
        )
    position_of: dict[object, int] = {name: position for position, name in enumerate(channel_names or [])}
    budgets = {}
    for group, budget in shared_total.items():
        positions = [
            check_integer("A channel in shared_total", position_of.get(channel, channel), least=0, most=channels - 1)
            for channel in group
        ]
        key = tuple(sorted(positions))
        if len(set(key)) < len(key) or key in budgets:
            raise ValueError(f"shared_total repeats a channel or a group in {group}. Name each once.")
        budgets[key] = check_number(f"shared_total[{group}]", budget)
    return budgets


def read_directions(monotone: Direction | Sequence[Direction], channels: int) -> list[Direction]:
    """Each channel's direction, or None if it may go either way."""
    directions = list(monotone) if isinstance(monotone, list | tuple | np.ndarray) else [monotone] * channels
    if len(directions) != channels or not all(direction in ("up", "down", None) for direction in directions):
        raise ValueError(
            f'monotone must be "up", "down" or None, or a list with one of those for each of {channels} channels, '
            f"got {monotone!r}."
        )
    return [None if direction is None else "up" if direction == "up" else "down" for direction in directions]


def _is_list_of_pairs(bounds: object) -> bool:
    """Such a list is read side by side, since a number beside a list of them makes no array."""
    if not isinstance(bounds, list | tuple) or len(bounds) == 0:
        return False
    return all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in bounds)


def _read_side(side: Numbers, steps: int, dt: float, channel: int) -> NDArray:
    values = as_array(side, "bounds")
    if values.shape not in ((), (steps,)):
        raise ValueError(
            f"A bound must be a number, or one for each of {steps} steps, but one of channel {channel} has shape "
            f"{values.shape}."
        )
    return np.full(steps, values)[step_order(labels_of_one(side), dt, f"a bound of channel {channel}")]
