"""A space's limits on paths scaled to the unit interval, and the map that enforces them."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

BISECTIONS = 55  # these narrow a shift between -1 and 1 to less than float64's rounding
LEAST_SPAN = 1e-4
OVERSPEND = 1.5  # random paths would spend up to so many times a budget, so a third of them spend it all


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
