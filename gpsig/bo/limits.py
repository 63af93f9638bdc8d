"""The limits on a path, in the user's units, and the paths that they allow."""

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
from gpsig.bo.set_points import nearest_allowed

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
        total: `(channels,)`, as are `min_total`, `rate`, `start`, `end`, `resolution` and `changes`.
        before: The values before the first step, from which a move is one of the `changes`.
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
    changes: NDArray
    before: NDArray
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
        return replace(
            self,
            low=low,
            high=high,
            total=self.total - spent,
            min_total=self.min_total - spent,
            start=np.full_like(self.start, np.nan),
            changes=(self.changes - self.count_changes(set_points)).clip(0),
            before=set_points[-1],
            shared_total={group: budget - spent[list(group)].sum() for group, budget in self.shared_total.items()},
        )

    def count_changes(self, path: NDArray) -> NDArray:
        """`(channels,)`: how often each changes its value."""
        return (np.abs(np.diff(path, axis=0)) > TOLERANCE * self.width).sum(0)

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
        if not np.isnan(self.changes).all():
            return np.reshape(
                [nearest_allowed(self, path) for path in values.reshape(-1, *self.low.shape)], values.shape
            )
        if np.isnan(self.resolution).all():
            return values
        return self._in_whole_units(values.reshape(-1, *self.low.shape)).reshape(values.shape)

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
            shared.append(SharedBudget(torch.from_numpy(shares * self.width / joint_width), float(most)))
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
    def _rounding(self) -> NDArray:
        return ROUNDING * np.abs(self.bounds).max(1)

    @cached_property
    def max_change(self) -> NDArray:
        """`(channels,)`: the largest change in a step, in whole units. It is infinite where there is no rate."""
        return np.fmin(rounded_down(self.rate * self.dt, self.resolution), np.inf)

    @cached_property
    def max_rise(self) -> NDArray:
        return np.where([direction == "down" for direction in self.monotone], 0, self.max_change)

    @cached_property
    def max_fall(self) -> NDArray:
        return np.where([direction == "up" for direction in self.monotone], 0, self.max_change)

    @cached_property
    def max_sum(self) -> NDArray:
        """`(channels,)`: the most that each channel's values may add up to, in whole units."""
        return rounded_down(self.total / self.dt, self.resolution)

    @cached_property
    def min_sum(self) -> NDArray:
        return rounded_up(self.min_total / self.dt, self.resolution)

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

    def _in_whole_units(self, paths: NDArray) -> NDArray:
        """Round `(n, steps, channels)` paths that keep every limit but the resolution."""
        unit = self.resolution
        # Each channel first takes no more than it had, and then what else it wants of what is left.
        sums = np.fmax(rounded_down(paths.sum(1), unit), self.min_sum)
        paths = paths.copy()
        for channel in np.flatnonzero(~np.isnan(unit)):
            values = paths[..., channel] / unit[channel]
            most = np.full(len(paths), self.max_sum[channel])
            for group, budget in self.shared_total.items():
                if channel in group:
                    most = np.fmin(most, budget / self.dt - sums[:, list(group)].sum(1) + sums[:, channel])
            # Under a budget, rounding keeps what is spent. Otherwise each value goes to the nearest.
            has_budget = not np.isnan(most).all() or not np.isnan(self.min_sum[channel])
            wanted = np.rint(values.sum(1)) if has_budget else np.rint(values).sum(1)
            allowed = np.fmin(wanted, units_within(most, unit[channel]))
            allowed = np.fmax(allowed, np.rint(self.min_sum[channel] / unit[channel]))
            rise, fall = np.rint(np.array([self.max_rise[channel], self.max_fall[channel]]) / unit[channel])
            paths[..., channel] = round_to_sums(values, allowed, rise=rise, fall=fall) * unit[channel]
            sums[:, channel] = paths[..., channel].sum(1)
        return np.clip(paths, *self.pinned_bounds)
