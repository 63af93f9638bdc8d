"""The limits on a path, in the user's units: what they allow, and where they conflict."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpsig.bo.arguments import Direction
from gpsig.bo.region import Region, SharedBudget, slow_path_above, slow_path_below
from gpsig.bo.rounding import round_to_sums, rounded_down, rounded_up, units_within

ROUNDING = 16 * np.finfo(float).eps  # of a channel's largest value: what scaling a value and back can cost
TOLERANCE = 1e-5  # of a channel's range: a path that was stored in float32 still keeps its limits


@dataclass(frozen=True)
class Limits:
    """The arguments of `PathSpace` that bear on the path. An absent limit is NaN, which fails no comparison.

    Attributes:
        bounds: `(channels, 2)`: the values that become 0 and 1 in a unit path.
        low: `(steps, channels)`: the lower bound at each step.
        high: The upper bound.
        dt: How long each value is held.
        total: `(channels,)`, as are `min_total`, `rate`, `start`, `end` and `resolution`.
    """

    bounds: NDArray
    low: NDArray
    high: NDArray
    dt: float
    total: NDArray
    min_total: NDArray
    rate: NDArray
    start: NDArray
    end: NDArray
    resolution: NDArray
    monotone: list[Direction]
    shared_total: dict[tuple[int, ...], float]

    @property
    def steps(self) -> int:
        return len(self.low)

    @cached_property
    def width(self) -> NDArray:
        """`(channels,)`: each channel's range, or 1 if it has none."""
        low, high = self.bounds.T
        return np.where(high > low, high - low, 1.0)

    def conflict(self, *, tolerance: float = 0.0) -> str | None:
        """Why no path keeps the limits to within this part of each channel's range, or None if one does."""
        slack = self._rounding * self.steps + tolerance * self.width
        for channel in range(len(self.bounds)):
            conflict = self._conflict_in_options(channel, slack[channel]) or self._conflict_in(channel, slack[channel])
            if conflict is not None:
                return f"in channel {channel}, {conflict}"
        lowest, _ = self._envelopes
        least_spent = np.fmax(lowest.sum(0), self._min_sum) * self.dt
        for group, budget in self.shared_total.items():
            needed = least_spent[list(group)].sum()
            if needed > budget + slack[list(group)].sum() * self.steps * self.dt:
                return f"shared_total[{group}]={budget:g}, but those channels use at least {needed:.6g}"
        return None

    def contain(self, path: NDArray) -> bool:
        """Whether a `(steps, channels)` path keeps every limit, to within `TOLERANCE`."""
        slack = self._rounding * self.steps + TOLERANCE * self.width
        lowest, highest = self._envelopes
        changes = np.diff(path, axis=0)
        least_spent = (path - slack).sum(0) * self.dt
        most_spent = (path + slack).sum(0) * self.dt
        breaks_a_limit = (
            (path < lowest - slack).any()
            or (path > highest + slack).any()
            or (changes > self._max_rise + slack).any()
            or (-changes > self._max_fall + slack).any()
            or (least_spent > self.total).any()
            or (most_spent < self.min_total).any()
            or (np.abs(path - np.rint(path / self.resolution) * self.resolution) > slack).any()
            or any(least_spent[list(group)].sum() > budget for group, budget in self.shared_total.items())
        )
        return not breaks_a_limit

    def after(self, prefix: NDArray) -> Self:
        """What is left of the limits for the steps that follow `(known steps, channels)` values."""
        if len(prefix) == 0:
            return self
        low = self.low[len(prefix) :].copy()
        high = self.high[len(prefix) :].copy()
        low[0] = np.maximum(low[0], prefix[-1] - self._max_fall)
        high[0] = np.minimum(high[0], prefix[-1] + self._max_rise)
        spent = prefix.sum(0) * self.dt
        return replace(
            self,
            low=low,
            high=high,
            total=self.total - spent,
            min_total=self.min_total - spent,
            start=np.full_like(self.start, np.nan),
            shared_total={group: budget - spent[list(group)].sum() for group, budget in self.shared_total.items()},
        )

    def to_unit(self, paths: NDArray) -> Tensor:
        """`(..., steps, channels)` paths, scaled so that `bounds` become 0 and 1."""
        return torch.from_numpy((paths - self.bounds[:, 0]) / self.width)

    def from_unit(self, paths: Tensor) -> NDArray:
        """Undo `to_unit`, and move any path that breaks a limit to one that keeps them all."""
        unit = self.region.repair(paths.detach().cpu().double()).numpy()
        values = np.clip(self.bounds[:, 0] + unit * self.width, *self._envelopes)
        if np.isnan(self.resolution).all():
            return values
        return self._in_whole_units(values.reshape(-1, *self.low.shape)).reshape(values.shape)

    @cached_property
    def region(self) -> Region:
        """The limits in unit scale, drawn in by a hair so that rounding cannot overspend or break the rate."""
        origin = self.bounds[:, 0]
        lowest, highest = self._envelopes
        max_mean = (self._max_sum / self.steps - origin - self._rounding) / self.width
        min_mean = (self._min_sum / self.steps - origin + self._rounding) / self.width
        shared = []
        for group, budget in self.shared_total.items():
            shares = np.isin(np.arange(len(origin)), group)
            joint_width = self.width @ shares
            most = (budget / self.dt / self.steps - (origin + self._rounding) @ shares) / joint_width
            shared.append(SharedBudget(torch.from_numpy(shares * self.width / joint_width), float(most)))
        return Region(
            lower=self.to_unit(lowest),
            upper=self.to_unit(highest),
            max_rise=torch.from_numpy(((self._max_rise - self._rounding) / self.width).clip(0, 1)),
            max_fall=torch.from_numpy(((self._max_fall - self._rounding) / self.width).clip(0, 1)),
            min_mean=torch.from_numpy(np.fmax(min_mean, 0)),
            max_mean=torch.from_numpy(np.fmin(max_mean, 1)),
            shared=tuple(shared),
        )

    @cached_property
    def _rounding(self) -> NDArray:
        return ROUNDING * np.abs(self.bounds).max(1)

    @cached_property
    def _max_change(self) -> NDArray:
        return np.fmin(rounded_down(self.rate * self.dt, self.resolution), np.inf)

    @cached_property
    def _max_rise(self) -> NDArray:
        return np.where([direction == "down" for direction in self.monotone], 0, self._max_change)

    @cached_property
    def _max_fall(self) -> NDArray:
        return np.where([direction == "up" for direction in self.monotone], 0, self._max_change)

    @cached_property
    def _max_sum(self) -> NDArray:
        return rounded_down(self.total / self.dt, self.resolution)

    @cached_property
    def _min_sum(self) -> NDArray:
        return rounded_up(self.min_total / self.dt, self.resolution)

    @cached_property
    def _pinned_bounds(self) -> tuple[NDArray, NDArray]:
        """The bounds, in whole units, and closed on any fixed end."""
        low = rounded_up(self.low, self.resolution)
        high = rounded_down(self.high, self.resolution)
        for step, value in ((0, self.start), (-1, self.end)):
            low[step] = np.where(np.isnan(value), low[step], value)
            high[step] = np.where(np.isnan(value), high[step], value)
        return low, high

    @cached_property
    def _reach(self) -> tuple[NDArray, NDArray]:
        """The least and the most that each step can be, given all the others' bounds. They cross in a conflict."""
        low, high = map(torch.from_numpy, self._pinned_bounds)
        rise = torch.from_numpy((self._max_rise - self._rounding).clip(0))
        fall = torch.from_numpy((self._max_fall - self._rounding).clip(0))
        return slow_path_above(low, rise, fall).numpy(), slow_path_below(high, rise, fall).numpy()

    @cached_property
    def _envelopes(self) -> tuple[NDArray, NDArray]:
        """The lowest and the highest path that keep every limit but the budgets."""
        least, most = self._reach
        lowest = np.minimum(least, self._pinned_bounds[1])
        return lowest, np.maximum(lowest, most)

    def _conflict_in_options(self, channel: int, slack: float) -> str | None:
        """A conflict that one or two of a channel's options show by themselves."""
        rate = self.rate[channel]
        unit = self.resolution[channel]
        if rate < 0:
            return f"rate={rate:g} is negative; it limits the size of a change in either direction"
        if unit <= 0:
            return f"resolution={unit:g} is not above 0; for no resolution give None"
        if unit > 0 and self._max_change[channel] == 0:
            return f"rate={rate:g} allows a change of {rate * self.dt:g} in a step, which is under resolution={unit:g}"
        for name, step, value in (("start", 0, self.start[channel]), ("end", -1, self.end[channel])):
            low = self.low[step, channel]
            high = self.high[step, channel]
            if value < low - slack or value > high + slack:
                return f"{name}={value:g} is outside the bounds ({low:g}, {high:g})"
            if rounded_up(value, unit) > rounded_down(value, unit):
                return f"{name}={value:g} is no multiple of resolution={unit:g}"
        distance = abs(self.end[channel] - self.start[channel])
        time = (self.steps - 1) * self.dt
        if distance > rate * time + slack:
            return f"going from start to end needs a rate of {distance / time:.6g}"
        if self.min_total[channel] > self.total[channel]:
            return f"min_total={self.min_total[channel]:g} is above total={self.total[channel]:g}"
        return None

    def _conflict_in(self, channel: int, slack: float) -> str | None:
        """A conflict that shows only along a channel's path."""
        unit = self.resolution[channel]
        least, most = (side[:, channel] for side in self._reach)
        step = int((least - most).argmax())
        if least[step] > most[step] + 2 * slack:
            options = {"start": self.start, "end": self.end, "rate": self.rate, "resolution": self.resolution}
            given = [f"{name}={limit[channel]:g}" for name, limit in options.items() if not np.isnan(limit[channel])]
            if self.monotone[channel]:
                given.append(f"monotone={self.monotone[channel]!r}")
            return (
                f"the bounds with {' and '.join(given)} ask for a value that is at least {least[step]:.6g} and at "
                f"most {most[step]:.6g}"
            )

        lowest, highest = (side[:, channel].sum() for side in self._envelopes)
        sum_slack = slack * self.steps
        if lowest > self.total[channel] / self.dt + sum_slack:
            return f"total={self.total[channel]:g}, but the lowest path uses {lowest * self.dt:.6g}"
        if highest < self.min_total[channel] / self.dt - sum_slack:
            return f"min_total is above the highest path's {highest * self.dt:.6g}"
        if self._min_sum[channel] > self._max_sum[channel] + sum_slack:
            return f"no path in multiples of resolution={unit:g} uses between min_total and total"
        return None

    def _in_whole_units(self, paths: NDArray) -> NDArray:
        """Round `(n, steps, channels)` paths that keep every limit but the resolution."""
        unit = self.resolution
        # Each channel first takes no more than it had, and then what else it wants of what is left.
        sums = np.fmax(rounded_down(paths.sum(1), unit), self._min_sum)
        paths = paths.copy()
        for channel in np.flatnonzero(~np.isnan(unit)):
            values = paths[..., channel] / unit[channel]
            most = np.full(len(paths), self._max_sum[channel])
            for group, budget in self.shared_total.items():
                if channel in group:
                    most = np.fmin(most, budget / self.dt - sums[:, list(group)].sum(1) + sums[:, channel])
            # Under a budget, rounding keeps what is spent. Otherwise each value goes to the nearest.
            has_budget = not np.isnan(most).all() or not np.isnan(self._min_sum[channel])
            wanted = np.rint(values.sum(1)) if has_budget else np.rint(values).sum(1)
            allowed = np.fmin(wanted, units_within(most, unit[channel]))
            allowed = np.fmax(allowed, np.rint(self._min_sum[channel] / unit[channel]))
            rise, fall = np.rint(np.array([self._max_rise[channel], self._max_fall[channel]]) / unit[channel])
            paths[..., channel] = round_to_sums(values, allowed, rise=rise, fall=fall) * unit[channel]
            sums[:, channel] = paths[..., channel].sum(1)
        return np.clip(paths, *self._pinned_bounds)
