"""In words: why no path keeps some limits, and which of them one path breaks."""

from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from gpsig.bo.limits import TOLERANCE, Limits
from gpsig.bo.rounding import rounded_down, rounded_up
from gpsig.bo.set_points import nearest_allowed


def conflict(limits: Limits, channel_names: Sequence[str] | None, *, tolerance: float = 0.0) -> str | None:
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
    if not np.isnan(limits.changes).all() and nearest_allowed(limits, lowest) is None:
        return "the other limits cannot be kept with so few changes"
    return None


def breach(limits: Limits, channel_names: Sequence[str] | None, path: NDArray) -> str | None:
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
