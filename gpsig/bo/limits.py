"""The limits on a path, in the user's units: the paths that they allow, and words for any conflict or breach."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpsig.bo.region import (
    Region,
    in_whole_units,
    nearest_allowed,
    rounded_down,
    rounded_up,
    slow_path_above,
    slow_path_below,
)

Direction: TypeAlias = Literal["up", "down"] | None

ROUNDING = 16 * np.finfo(float).eps  # of a channel's largest value: what scaling a value and back can cost
TOLERANCE = 1e-5  # of a channel's range: a path that was stored in float32 still keeps its limits


@dataclass
class Limits:
    """The arguments of `PathSpace` that bear on the path. An absent limit is NaN, which fails no comparison."""

    bounds: NDArray  # (channels, 2): the values that become 0 and 1 in a unit path
    low: NDArray  # (steps, channels), as is `high`
    high: NDArray
    dt: float
    total: NDArray  # (channels,), as are the arrays below
    min_total: NDArray
    rate: NDArray
    start: NDArray
    end: NDArray
    resolution: NDArray
    changes: NDArray
    before: NDArray  # the values before the first step, from which a move is one of the `changes`
    monotone: list[Direction]
    shared_total: dict[tuple[int, ...], float]

    def __post_init__(self) -> None:
        self.steps = len(self.low)
        self.has_few_changes = not np.isnan(self.changes).all()
        self.has_resolution = not np.isnan(self.resolution).all()
        least, most = self.bounds.T
        self.width = np.where(most > least, most - least, 1.0)
        self._rounding = ROUNDING * np.abs(self.bounds).max(1)
        # In whole units: the largest move in a step, which is infinite with no rate, and what the values may add up to.
        with np.errstate(divide="ignore", invalid="ignore"):  # `find_conflict` reports a resolution of 0
            self.max_change = np.fmin(rounded_down(self.rate * self.dt, self.resolution), np.inf)
            self.max_sum = rounded_down(self.total / self.dt, self.resolution)
            self.min_sum = rounded_up(self.min_total / self.dt, self.resolution)
        self.max_rise = np.where([direction == "down" for direction in self.monotone], 0, self.max_change)
        self.max_fall = np.where([direction == "up" for direction in self.monotone], 0, self.max_change)

    def slack(self, tolerance: float) -> NDArray:
        """`(channels,)`: by how much a value may pass a limit, given a tolerance as a part of each channel's range."""
        return self._rounding * self.steps + tolerance * self.width

    def after(self, prefix: NDArray) -> Self:
        """What is left of the limits for the steps that follow `(known steps, channels)` values."""
        if len(prefix) == 0:
            return self
        low = self.low[len(prefix) :].copy()
        high = self.high[len(prefix) :].copy()
        low[0] = np.maximum(low[0], prefix[-1] - self.max_fall)
        high[0] = np.minimum(high[0], prefix[-1] + self.max_rise)
        spent = prefix.sum(0) * self.dt
        set_points = np.where(np.isnan(self.resolution), prefix, np.rint(prefix / self.resolution) * self.resolution)
        changes_made = (np.abs(np.diff(set_points, axis=0)) > TOLERANCE * self.width).sum(0)
        return replace(
            self,
            low=low,
            high=high,
            total=self.total - spent,
            min_total=self.min_total - spent,
            start=np.full_like(self.start, np.nan),
            changes=(self.changes - changes_made).clip(0),
            before=set_points[-1],
            shared_total={group: budget - spent[list(group)].sum() for group, budget in self.shared_total.items()},
        )

    def distances(self, paths: NDArray, others: NDArray) -> NDArray:
        """The greatest difference in any value, as a part of its range, or in spending, as a part of any budget."""
        differences = paths - others
        means = np.abs(differences.sum(-2)) / self.steps / self.region.span.numpy()
        return (np.maximum(np.abs(differences).max(-2), means) / self.width).max(-1)

    def to_unit(self, paths: NDArray) -> Tensor:
        """`(..., steps, channels)` paths, scaled so that `bounds` become 0 and 1."""
        return torch.from_numpy((paths - self.bounds[:, 0]) / self.width)

    def from_unit(self, paths: Tensor) -> NDArray:
        """Undo `to_unit`, and move any path that breaks a limit to one that keeps them all."""
        unit = self.region.repair(paths.detach().cpu().double()).numpy()
        values = np.clip(self.bounds[:, 0] + unit * self.width, *self.envelopes)
        stacked = values.reshape(-1, *self.low.shape)
        if self.has_few_changes:
            return np.reshape([nearest_allowed(self, path) for path in stacked], values.shape)
        return in_whole_units(self, stacked).reshape(values.shape) if self.has_resolution else values

    @cached_property
    def region(self) -> Region:
        """The limits in unit scale, drawn in by a hair so that rounding cannot overspend or break the rate."""
        origin = self.bounds[:, 0]
        lowest, highest = self.envelopes
        max_mean = (self.max_sum / self.steps - origin - self._rounding) / self.width
        min_mean = (self.min_sum / self.steps - origin + self._rounding) / self.width
        shared = []
        for group, budget in self.shared_total.items():
            shares = np.isin(np.arange(len(origin)), group)
            joint_width = self.width @ shares
            most = (budget / self.dt / self.steps - (origin + self._rounding) @ shares) / joint_width
            shared.append((torch.from_numpy(shares * self.width / joint_width), float(most)))
        return Region(
            lower=self.to_unit(lowest),
            upper=self.to_unit(highest),
            max_rise=torch.from_numpy(((self.max_rise - self._rounding) / self.width).clip(0, 1)),
            max_fall=torch.from_numpy(((self.max_fall - self._rounding) / self.width).clip(0, 1)),
            min_mean=torch.from_numpy(np.fmax(min_mean, 0)),
            max_mean=torch.from_numpy(np.fmin(max_mean, 1)),
            shared=tuple(shared),
        )

    @cached_property
    def pinned_bounds(self) -> tuple[NDArray, NDArray]:
        """The bounds, in whole units, and closed on any fixed end."""
        low = rounded_up(self.low, self.resolution)
        high = rounded_down(self.high, self.resolution)
        for step, value in ((0, self.start), (-1, self.end)):
            low[step] = np.where(np.isnan(value), low[step], value)
            high[step] = np.where(np.isnan(value), high[step], value)
        return low, high

    @cached_property
    def reach(self) -> tuple[NDArray, NDArray]:
        """The least and the most that each step can be, given all the others' bounds. They cross in a conflict."""
        low, high = map(torch.from_numpy, self.pinned_bounds)
        rise = torch.from_numpy((self.max_rise - self._rounding).clip(0))
        fall = torch.from_numpy((self.max_fall - self._rounding).clip(0))
        return slow_path_above(low, rise, fall).numpy(), slow_path_below(high, rise, fall).numpy()

    @cached_property
    def envelopes(self) -> tuple[NDArray, NDArray]:
        """The lowest and the highest path that keep every limit but the budgets."""
        least, most = self.reach
        lowest = np.minimum(least, self.pinned_bounds[1])
        return lowest, np.maximum(lowest, most)


def find_conflict(limits: Limits, channel_names: Sequence[str] | None, *, tolerance: float = 0.0) -> str | None:
    """Why no path keeps the limits to within this part of each channel's range, or None if one does."""
    slack = limits.slack(tolerance)
    for channel, own_slack in enumerate(slack):
        fault = _conflict_in_options(limits, channel, own_slack) or _conflict_along_path(limits, channel, own_slack)
        if fault is not None:
            return _in_channel(channel, channel_names, fault)
    lowest, _ = limits.envelopes
    least_spent = np.fmax(lowest.sum(0), limits.min_sum) * limits.dt
    for group, budget in limits.shared_total.items():
        needed = least_spent[list(group)].sum()
        if needed > budget + slack[list(group)].sum() * limits.steps * limits.dt:
            return f"shared_total[{group}]={budget:g}, but those channels use at least {needed:.6g}"
    if limits.has_few_changes and nearest_allowed(limits, lowest) is None:
        return "the other limits cannot be kept with so few changes"
    return None


def find_breach(limits: Limits, channel_names: Sequence[str] | None, path: NDArray) -> str | None:
    """The first limit that a `(steps, channels)` path breaks by more than `TOLERANCE`, or None if it keeps them all."""
    slack = limits.slack(TOLERANCE)
    for channel, values in enumerate(path.T):
        fault = next(_breaches(limits, channel, values, slack[channel]), None)
        if fault is not None:
            return _in_channel(channel, channel_names, fault)
    for group, budget in limits.shared_total.items():
        if (path - slack)[:, list(group)].sum() * limits.dt > budget:
            spent = path[:, list(group)].sum() * limits.dt
            return f"shared_total[{group}]={budget:g}, but those channels use {spent:.6g}"
    return None


def _in_channel(channel: int, channel_names: Sequence[str] | None, fault: str) -> str:
    name = channel_names[channel] if channel_names else channel
    return f"in channel {name!r}, {fault}"


def _breaches(limits: Limits, channel: int, values: NDArray, slack: float) -> Iterator[str]:
    low = limits.low[:, channel]
    high = limits.high[:, channel]
    for step in np.flatnonzero((values < low - slack) | (values > high + slack)):
        yield f"step {step} is {values[step]:.6g}, outside the bounds ({low[step]:g}, {high[step]:g})"
    for name, value, wanted in (("start", values[0], limits.start[channel]), ("end", values[-1], limits.end[channel])):
        if abs(value - wanted) > slack:
            yield f"{name}={wanted:g}, but the path {name}s at {value:.6g}"
    unit = limits.resolution[channel]
    for step in np.flatnonzero(np.abs(values - np.rint(values / unit) * unit) > slack):
        yield f"step {step} is {values[step]:.6g}, which is no multiple of resolution={unit:g}"

    changes = np.diff(values)
    for step in np.flatnonzero(np.abs(changes) > limits.max_change[channel] + slack):
        rate = abs(changes[step]) / limits.dt
        yield f"rate={limits.rate[channel]:g}, but the change after step {step} has a rate of {rate:.6g}"
    is_wrong_way = (changes > limits.max_rise[channel] + slack) | (-changes > limits.max_fall[channel] + slack)
    for step in np.flatnonzero(is_wrong_way):
        yield f"monotone={limits.monotone[channel]!r}, but the change after step {step} is {changes[step]:+.6g}"

    count = np.count_nonzero(np.abs(changes) > slack)
    if count > limits.changes[channel]:
        yield f"changes={limits.changes[channel]:g}, but the path changes {count} times"

    spent = values.sum() * limits.dt
    spent_slack = slack * limits.steps * limits.dt
    if spent > limits.total[channel] + spent_slack:
        yield f"total={limits.total[channel]:g}, but the path uses {spent:.6g}"
    if spent < limits.min_total[channel] - spent_slack:
        yield f"min_total={limits.min_total[channel]:g}, but the path uses {spent:.6g}"


def _conflict_in_options(limits: Limits, channel: int, slack: float) -> str | None:
    """A conflict that one or two of a channel's options show by themselves."""
    rate = limits.rate[channel]
    unit = limits.resolution[channel]
    if rate < 0:
        return f"rate={rate:g} is negative; it limits the size of a change in either direction"
    if unit <= 0:
        return f"resolution={unit:g} is not above 0; for no resolution give None"
    if unit > 0 and limits.max_change[channel] == 0:
        return f"rate={rate:g} allows a change of {rate * limits.dt:g} in a step, which is under resolution={unit:g}"
    for name, step, value in (("start", 0, limits.start[channel]), ("end", -1, limits.end[channel])):
        low = limits.low[step, channel]
        high = limits.high[step, channel]
        if value < low - slack or value > high + slack:
            return f"{name}={value:g} is outside the bounds ({low:g}, {high:g})"
        if rounded_up(value, unit) > rounded_down(value, unit):
            return f"{name}={value:g} is no multiple of resolution={unit:g}"
    distance = abs(limits.end[channel] - limits.start[channel])
    time = (limits.steps - 1) * limits.dt
    if distance > rate * time + slack:
        return f"going from start to end needs a rate of {distance / time:.6g}"
    if limits.min_total[channel] > limits.total[channel]:
        return f"min_total={limits.min_total[channel]:g} is above total={limits.total[channel]:g}"
    return None


def _conflict_along_path(limits: Limits, channel: int, slack: float) -> str | None:
    """A conflict that shows only along a channel's path."""
    unit = limits.resolution[channel]
    least, most = (side[:, channel] for side in limits.reach)
    step = int((least - most).argmax())
    if least[step] > most[step] + 2 * slack:
        options = {"start": limits.start, "end": limits.end, "rate": limits.rate, "resolution": limits.resolution}
        given = [f"{name}={limit[channel]:g}" for name, limit in options.items() if not np.isnan(limit[channel])]
        if limits.monotone[channel]:
            given.append(f"monotone={limits.monotone[channel]!r}")
        return (
            f"the bounds with {' and '.join(given)} ask for a value that is at least {least[step]:.6g} and at "
            f"most {most[step]:.6g}"
        )

    lowest, highest = (side[:, channel].sum() for side in limits.envelopes)
    sum_slack = slack * limits.steps
    if lowest > limits.total[channel] / limits.dt + sum_slack:
        return f"total={limits.total[channel]:g}, but the lowest path uses {lowest * limits.dt:.6g}"
    if highest < limits.min_total[channel] / limits.dt - sum_slack:
        return f"min_total is above the highest path's {highest * limits.dt:.6g}"
    if limits.min_sum[channel] > limits.max_sum[channel] + sum_slack:
        return f"no path in multiples of resolution={unit:g} uses between min_total and total"
    return None
