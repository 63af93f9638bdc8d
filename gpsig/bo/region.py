"""The maps that move a path into a space's limits.

Those that are convex make a `Region`. Two are not: values in whole units, and few changes of set point.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import sparse
from scipy.optimize import Bounds, LinearConstraint, milp
from torch import Tensor

if TYPE_CHECKING:
    from gpsig.bo.limits import Limits

BISECTIONS = 55  # these narrow a shift between -1 and 1 to less than float64's rounding
LEAST_SPAN = 1e-4
OVERSPEND = 1.5  # random paths would spend up to so many times a budget, so a third of them spend it all
PARTS = 2**24  # of a unit. Values are counted in these, so that equal fractions are exactly equal.
NEARLY_WHOLE = 1e-9  # of a unit: 0.3 / 0.1 is 3, though float64 makes it a little less


@dataclass(frozen=True)
class Region:
    """A convex set of paths `(steps, channels)` with values in [0, 1]."""

    lower: Tensor  # the lowest path that the bounds, end points, rate and direction allow
    upper: Tensor
    max_rise: Tensor  # (channels,): from one step to the next; 1 is no limit
    max_fall: Tensor
    min_mean: Tensor  # (channels,): 0 is no limit
    max_mean: Tensor  # 1 is no limit
    shared: tuple[tuple[Tensor, float], ...]  # each (weights, most) asks for `path.mean(0) @ weights <= most`

    @property
    def steps(self) -> int:
        return self.lower.shape[0]

    @property
    def channels(self) -> int:
        return self.lower.shape[1]

    @cached_property
    def span(self) -> Tensor:
        """`(channels,)`: the part of each range, from its bottom, over which a path's mean is worth varying."""
        return (OVERSPEND * self._allowed(torch.ones_like(self.max_mean))).clamp(LEAST_SPAN, 1)

    def repair(self, paths: Tensor) -> Tensor:
        """Move paths `(..., steps, channels)` into the region. Those inside stay where they are."""
        lower = self.lower.to(paths)
        upper = self.upper.to(paths)
        paths = paths.clamp(lower, upper)

        if (self.max_rise < 1).any() or (self.max_fall < 1).any():
            # The nearest paths below and above that keep to the rate both lie between `lower` and `upper`.
            rise = self.max_rise.to(paths)
            fall = self.max_fall.to(paths)
            paths = (slow_path_below(paths, rise, fall) + slow_path_above(paths, rise, fall)) / 2

        mean = paths.mean(-2, keepdim=True)
        allowed_mean = self._allowed(mean)
        breaks_budget = allowed_mean != mean
        if breaks_budget.any():
            paths = torch.where(breaks_budget, _shifted(paths, allowed_mean, lower, upper), paths)
        return paths

    def _allowed(self, mean: Tensor) -> Tensor:
        """Means that keep every budget. Channels that overspend a shared one each give up the same part of theirs."""
        allowed = mean.clamp(self.min_mean.to(mean), self.max_mean.to(mean))
        least = self.lower.mean(0).maximum(self.min_mean).to(mean)
        for weights, most in self.shared:
            weights = weights.to(mean)
            spare = (allowed - least).clamp(min=0).where(weights > 0, 0)
            excess = (allowed * weights).sum(-1, keepdim=True) - most
            part = (excess / (spare * weights).sum(-1, keepdim=True)).clamp(max=1).where(excess > 0, 0)
            allowed = allowed - part * spare
        return allowed


def slow_path_below(paths: Tensor, rise: Tensor, fall: Tensor) -> Tensor:
    """The highest path under `paths` that rises by at most `rise` in a step, and falls by at most `fall`."""
    # Doubling the distance rounds each value only a few times, where a running minimum would round it at every step.
    distance = 1
    while distance < paths.shape[-2]:
        from_left = torch.cat([paths[..., :distance, :], paths[..., :-distance, :] + distance * rise], -2)
        from_right = torch.cat([paths[..., distance:, :] + distance * fall, paths[..., -distance:, :]], -2)
        paths = paths.minimum(from_left).minimum(from_right)
        distance *= 2
    return paths


def slow_path_above(paths: Tensor, rise: Tensor, fall: Tensor) -> Tensor:
    """The lowest such path over `paths`."""
    return -slow_path_below(-paths, rise=fall, fall=rise)


def _shifted(paths: Tensor, mean: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """Raise or lower each channel, within `lower` and `upper`, until it has this mean. No step grows steeper."""
    shift = torch.zeros_like(mean)
    for bisection in range(1, BISECTIONS + 1):
        excess = (paths + shift).clamp(lower, upper).mean(-2, keepdim=True) - mean
        shift -= excess.sign() / 2**bisection
    return (paths + shift).clamp(lower, upper)


# Whole units


def rounded_down(amount: NDArray, unit: NDArray) -> NDArray:
    """The highest multiple of `unit` up to `amount`. Where the unit is NaN, the amount is kept."""
    return np.where(np.isnan(unit), amount, np.minimum(amount, _units_within(amount, unit) * unit))


def rounded_up(amount: NDArray, unit: NDArray) -> NDArray:
    """The lowest multiple of `unit` from `amount` on."""
    return 0 - rounded_down(-amount, unit)  # a bare minus would turn 0 into -0


def in_whole_units(limits: Limits, paths: NDArray) -> NDArray:
    """Round `(n, steps, channels)` paths that keep every limit but the resolution."""
    unit = limits.resolution
    # Each channel first takes no more than it had, and then what else it wants of what is left.
    sums = np.fmax(rounded_down(paths.sum(1), unit), limits.min_sum)
    paths = paths.copy()
    for channel in np.flatnonzero(~np.isnan(unit)):
        values = paths[..., channel] / unit[channel]
        most = np.full(len(paths), limits.max_sum[channel])
        for group, budget in limits.shared_total.items():
            if channel in group:
                most = np.fmin(most, budget / limits.dt - sums[:, list(group)].sum(1) + sums[:, channel])
        # Under a budget, rounding keeps what is spent. Otherwise each value goes to the nearest.
        has_budget = not np.isnan(most).all() or not np.isnan(limits.min_sum[channel])
        wanted = np.rint(values.sum(1)) if has_budget else np.rint(values).sum(1)
        allowed = np.fmin(wanted, _units_within(most, unit[channel]))
        allowed = np.fmax(allowed, np.rint(limits.min_sum[channel] / unit[channel]))
        rise, fall = np.rint(np.array([limits.max_rise[channel], limits.max_fall[channel]]) / unit[channel])
        paths[..., channel] = _round_to_sums(values, allowed, rise=rise, fall=fall) * unit[channel]
        sums[:, channel] = paths[..., channel].sum(1)
    return np.clip(paths, *limits.pinned_bounds)


def _units_within(amount: NDArray, unit: NDArray) -> NDArray:
    """The most whole units that do not exceed `amount`."""
    units = amount / unit
    return np.floor(units + NEARLY_WHOLE + 4 * np.spacing(np.abs(np.nan_to_num(units))))


def _round_to_sums(values: NDArray, sums: NDArray, *, rise: float, fall: float) -> NDArray:
    """Round `(n, steps)` values in units, which keep their limits to rounding error, so that they have whole `sums`.

    Rounding down, and then up again wherever the fraction passes some threshold, keeps every bound and rate that is
    itself whole. Lowering the threshold raises one step after another, so it can also give any sum in between.
    """
    parts = torch.from_numpy(np.rint(values * PARTS))[..., None]
    parts = slow_path_below(parts, parts.new_tensor(rise * PARTS), parts.new_tensor(fall * PARTS))
    whole, fraction = np.divmod(parts[..., 0].numpy(), PARTS)
    # Of two neighbours with one fraction the lower goes up first, and of equal ones that which may be the higher.
    steps = np.broadcast_to(np.arange(values.shape[1]), values.shape)
    turn = np.lexsort([-steps if fall == 0 else steps, whole, -fraction]).argsort()
    goes_up = (turn < (sums - whole.sum(1))[:, None]) & (fraction > 0)
    return whole + goes_up


# Few changes


def in_stretches(paths: NDArray, changes: NDArray, before: NDArray) -> NDArray:
    """Like `(n, steps, channels)` paths, but with at most so many changes in each channel, by binary segmentation.

    Each stretch has its mean. `changes` is NaN for no limit. `before` is NaN too, or the value before the first step.
    """
    paths = paths.copy()
    for channel in np.flatnonzero(~np.isnan(changes)):
        values = paths[..., channel]
        is_held = not np.isnan(before[channel])
        if is_held:
            values = np.insert(values, 0, before[channel], axis=1)
        stretches = _stretches(values, int(changes[channel]))
        means = _means(values, stretches)
        paths[..., channel] = np.where(stretches == 0, before[channel], means)[:, 1:] if is_held else means
    return paths


def _stretches(values: NDArray, changes: int) -> NDArray:
    """`(n, steps)`: the stretch of each step, from 0. Each cut is where it most lowers the squared error."""
    steps = np.arange(values.shape[1])
    stretches = np.zeros(values.shape, dtype=int)
    for _ in range(min(changes, len(steps) - 1)):
        excess = (values - _means(values, stretches)).cumsum(1)  # which is 0 again at the end of each stretch
        middles = _means(np.broadcast_to(steps, values.shape), stretches)
        firsts = np.maximum.accumulate(steps * (np.diff(stretches, prepend=0) > 0), axis=1)
        left = steps - firsts + 1
        right = np.rint(2 * (middles - firsts)) + 1 - left
        gains = np.where(right > 0, excess**2 * (1 / left + 1 / right.clip(1)), -1)
        stretches += steps > gains.argmax(1)[:, None]
    return stretches


def _means(values: NDArray, stretches: NDArray) -> NDArray:
    owners = stretches + values.shape[1] * np.arange(len(values))[:, None]
    return (np.bincount(owners.ravel(), values.ravel()) / np.bincount(owners.ravel()).clip(1))[owners]


def nearest_allowed(limits: Limits, path: NDArray) -> NDArray | None:
    """A `(steps, channels)` path near this one that keeps all the limits, or None if none does.

    It changes where this one does, if that can be done.
    """
    wanted = in_stretches(path[None], limits.changes, limits.before)[0]
    may_change = (np.diff(wanted, axis=0, prepend=limits.before[None]) != 0) | np.isnan(limits.changes)
    found = _solved(limits, wanted, may_change)
    return _solved(limits, wanted, None) if found is None else found


def _solved(limits: Limits, wanted: NDArray, may_change: NDArray | None) -> NDArray | None:
    """By a mixed-integer linear program, whose variables are the values, their misses, and whether each is a change."""
    steps, channels = wanted.shape
    is_whole = ~np.isnan(limits.resolution)
    unit = np.where(is_whole, limits.resolution, limits.width)
    is_first = np.arange(steps)[:, None] == 0
    has_last = ~(is_first & np.isnan(limits.before))  # a value before it, that is

    def flat(values: NDArray | float) -> NDArray:
        return np.broadcast_to(values, wanted.shape).ravel()

    # Each of these matrices picks one kind of variable.
    value, miss, change = (sparse.eye_array(wanted.size, 3 * wanted.size, k=kind * wanted.size) for kind in range(3))
    move = value - sparse.eye_array(wanted.size, k=-channels) @ value
    sums = sparse.kron(np.ones((1, steps)), sparse.eye_array(channels), format="csr")
    last = flat(np.where(is_first, np.nan_to_num(limits.before), 0) / unit)
    reach = sparse.diags_array(flat((limits.width + np.abs(np.nan_to_num(limits.before - wanted[0]))) / unit))
    free = flat(np.where(has_last, 0, np.inf))
    max_fall = flat(np.where(is_first, np.inf, limits.max_fall / unit))
    max_rise = flat(np.where(is_first, np.inf, limits.max_rise / unit))
    count = sums @ sparse.diags_array(flat(has_last) * 1.0) @ change
    rules = [
        LinearConstraint(value + miss, lb=flat(wanted / unit)),
        LinearConstraint(value - miss, ub=flat(wanted / unit)),
        LinearConstraint(move + reach @ change, lb=last - free),
        LinearConstraint(move - reach @ change, ub=last + free),
        LinearConstraint(move, -max_fall, max_rise),
        LinearConstraint(count, ub=np.fmin(limits.changes, np.inf)),
        LinearConstraint(sums @ value, np.fmax(limits.min_sum / unit, -np.inf), np.fmin(limits.max_sum / unit, np.inf)),
    ]
    for group, budget in limits.shared_total.items():
        shares = flat(np.isin(np.arange(channels), group) * unit)
        rules.append(LinearConstraint(shares @ value, ub=budget / limits.dt))

    lowest, highest = (flat(side / unit) for side in limits.envelopes)
    least_changes, most_changes = (flat(0), flat(1)) if may_change is None else (flat(may_change),) * 2
    result = milp(
        # With the changes free, any solution will do: the nearest could take very long to find.
        np.r_[flat(0), flat(unit / limits.width * (may_change is not None)), flat(0)],
        integrality=np.r_[flat(is_whole), flat(0), flat(1)],
        bounds=Bounds(np.r_[lowest, flat(0), least_changes], np.r_[highest, flat(np.inf), most_changes]),
        constraints=rules,
        options={"mip_rel_gap": 0.1},
    )
    if result.x is None:
        return None
    values, _, is_change = result.x.reshape(3, steps, channels)
    whole_values = np.clip(np.rint(values) * unit, *limits.pinned_bounds)
    values = np.where(is_whole, whole_values, np.clip(values * unit, *limits.envelopes))
    # The solver's tolerance must not make a change.
    starts = np.maximum.accumulate(np.arange(1, steps + 1)[:, None] * ((is_change > 0.5) | ~has_last), axis=0)
    return np.take_along_axis(np.vstack([limits.before, values]), starts, axis=0)
