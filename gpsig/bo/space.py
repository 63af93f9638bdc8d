"""The set of schedules that an experiment allows, and the checks of the arguments that describe it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from gpsig.bo.domain import Domain
from gpsig.bo.limits import Direction, Limits, find_breach, find_conflict
from gpsig.bo.path_format import PathFormat, labels_of_one, step_order
from gpsig.bo.plans import Plan, Trial, as_plans, is_plan
from gpsig.bo.settings import SettingArgument, SettingCodes
from gpsig.bo.tables import RecordsLike
from gpsig.data.arrays import as_array, as_pandas, is_pandas
from gpsig.data.tables import are_text, match_channels
from gpsig.data.typing import Numbers, SupportsArray
from gpsig.runtime.devices import cpu_by_default
from gpsig.runtime.options import check_integer, check_number

# One number for all channels, or a number or None for each.
PerChannel: TypeAlias = float | Decimal | Sequence[float | Decimal | None] | SupportsArray | None
SharedTotal: TypeAlias = Mapping[Any, float]  # each key is a tuple of channels, by position or by name

LIMIT_NAMES = ("total", "min_total", "rate", "start", "end", "resolution", "changes")
MOST_STEPS = 100_000
MOST_CHANNELS = 32


class PathSpace:
    """Schedules of shape `(steps, channels)`, each value held for `dt = duration / steps`, and any settings.

    Each limit takes a number, or a list with a number or `None` for each channel. A masked entry or NA is as `None`.
    If the channels have names, a Series of limits and the columns of every table of a path are matched to them.

    Args:
        bounds: One `(low, high)` pair for each channel, for at most 32 channels. Either side may be a list with a
            value for each step.
        steps: The number of values in each channel, from 2 to 100,000.
        duration: The length of the schedule in your unit of time. By default each step lasts 1, so that `total`
            limits the plain sum and `rate` the change from one step to the next.
        total: The budget: `path.sum(0) * dt <= total`. With several channels it must be a list.
        min_total: `path.sum(0) * dt >= min_total`. Set it equal to `total` to spend the budget exactly.
        rate: `abs(path[i + 1] - path[i]) <= rate * dt`.
        start: The first value.
        end: The last value.
        shared_total: Budgets that channels share. `{(0, 1): 260}` asks for `path[:, [0, 1]].sum() * dt <= 260`.
        monotone: "up" for a channel that never falls, and "down" for one that never rises.
        resolution: Every value is a whole multiple of this.
        changes: The most times that a channel changes its value, as for a recipe of a few set points.
        settings: Choices that hold for a whole trial, by name: a `(low, high)` tuple for a real number, or
            `(low, high, "log")` for one on a log scale, a `range` for an integer, or a list of categories.
        channel_names: A name for each channel. By default, those of the rows of `bounds`, if it is such a table.

    Attributes:
        bounds: `(channels, 2)`: the least and the most that each channel may be at any step.
        channels: The number of channels.
        total: `(channels,)`, with NaN where there is no limit. So are `min_total`, `rate`, `start`, `end`,
            `resolution` and `changes`.
        settings: As given, and empty if there are none. So is `shared_total`. The other arguments are kept too.

    Raises:
        ValueError: If no path satisfies all the limits. The message names the conflict.

    Examples:
        A feed of up to 2 litres an hour for a day, with 20 litres in all, and a temperature that starts at 295 K:

        >>> from gpsig.bo import PathSpace
        >>> space = PathSpace([(0, 2), (290, 320)], steps=12, duration=24, total=[20, None], start=[None, 295])
        >>> path = space.sample(1)[0]
        >>> print(path.shape, path[:, 0].sum() * space.dt <= 20, path[0, 1])
        (12, 2) True 295.0
    """

    @cpu_by_default
    def __init__(
        self,
        bounds: Numbers,
        steps: int = 30,
        *,
        duration: float | None = None,
        total: PerChannel = None,
        min_total: PerChannel = None,
        rate: PerChannel = None,
        start: PerChannel = None,
        end: PerChannel = None,
        shared_total: SharedTotal | None = None,
        monotone: Direction | Sequence[Direction] = None,
        resolution: PerChannel = None,
        changes: PerChannel = None,
        settings: Mapping[str, SettingArgument] | None = None,
        channel_names: Sequence[str] | None = None,
    ) -> None:
        self.steps = check_integer("steps", steps, least=2, most=MOST_STEPS)
        self.duration = check_number("duration", self.steps if duration is None else duration, above=0)
        low, high = _read_bounds(bounds, self.steps, self.dt)
        self.bounds = np.column_stack([low.min(0), high.max(0)])
        self.channels = len(self.bounds)
        names = _read_channel_names(channel_names, bounds, self.channels)
        self.channel_names = names
        self.total = _read_budget("total", total, self.channels, names)
        self.min_total = _read_budget("min_total", min_total, self.channels, names)
        self.rate = _read_limit("rate", rate, self.channels, names)
        self.start = _read_limit("start", start, self.channels, names)
        self.end = _read_limit("end", end, self.channels, names)
        self.resolution = _read_limit("resolution", resolution, self.channels, names)
        self.changes = _read_limit("changes", changes, self.channels, names)
        if ((self.changes < 0) | (self.changes % 1 > 0)).any():
            raise ValueError(f"changes must be a whole number of at least 0, or None for no limit, got {changes!r}.")
        self.shared_total = _read_shared_total(shared_total, self.channels, names)
        self.monotone = _read_directions(monotone, self.channels)
        self.setting_codes = SettingCodes(settings)
        self.settings = dict(self.setting_codes.arguments)

        self.path_format = PathFormat(self.steps, self.channels, self.dt, names)
        by_channel = {name: getattr(self, name) for name in LIMIT_NAMES} | {"before": np.full(self.channels, np.nan)}
        self.limits = Limits(
            self.bounds, low, high, self.dt, monotone=self.monotone, shared_total=self.shared_total, **by_channel
        )
        conflict = find_conflict(self.limits, names)
        if conflict is not None:
            raise ValueError(f"The space is empty: {conflict}.")

    @property
    def dt(self) -> float:
        """How long each value is held: `duration / steps`."""
        return self.duration / self.steps

    @property
    def times(self) -> NDArray:
        """`(steps,)`: the time at which each step begins, from 0 to `duration - dt`."""
        return np.arange(self.steps) * self.dt

    @cpu_by_default
    def sample(self, count: int, *, seed: int = 0) -> NDArray | list[Plan]:
        """Draw smooth, well spread paths of this space. They are an `Optimizer`'s first trials under the same seed.

        Args:
            count: The number of paths. A larger count extends the same sequence.
            seed: Chooses the sequence.

        Returns:
            `(count, steps, channels)` or, if the space has settings, a list of `Plan`s.

        Examples:
            >>> from gpsig.bo import PathSpace
            >>> paths = PathSpace([(0, 1)], steps=5, total=2, min_total=2).sample(3)
            >>> paths.sum(axis=(1, 2)).round(6).tolist()
            [2.0, 2.0, 2.0]
        """
        count = check_integer("count", count, least=1)
        seed = check_integer("seed", seed, least=0)
        domain = Domain(self.limits, self.setting_codes, points=self.steps)
        return as_plans(*domain.write(domain.smooth_rows(count, seed=seed)), self.setting_codes)

    def contains(self, path: Numbers | Plan | Trial, settings: RecordsLike | None = None) -> bool:
        """Say whether a path satisfies every limit, to within 1e-5 of each channel's range, as float32 data needs.

        Args:
            path: One path, in any form that `check` takes, or a `Plan`.
            settings: Its settings. Without them, only the path is judged.

        Examples:
            >>> from gpsig.bo import PathSpace
            >>> space = PathSpace([(0, 1)], steps=3, rate=0.5)
            >>> space.contains([0, 0.5, 1]), space.contains([0, 0, 1])
            (True, False)
        """
        given: Any = path
        if is_plan(given):
            return self.contains(given[0], given[1])
        if settings is not None and self.setting_codes.breach(self.setting_codes.read(settings, 1)[0]):
            return False
        return find_breach(self.limits, self.channel_names, self.check(given)) is None

    def check(self, path: Numbers) -> NDArray:
        """Read one path as a new `(steps, channels)` array in float64. It need not keep the limits: see `contains`.

        Args:
            path: `(steps, channels)` numbers in a list, an array, a tensor or a table, whose columns are taken in
                their order unless the channels have names. With one channel, `(steps,)` will do.

        Raises:
            ValueError: If the path has another shape, a missing or infinite value, text, or an index of times that are
                not those of the steps.
        """
        return self.path_format.read_one(path)

    def to_unit(self, paths: NDArray) -> Tensor:
        """Make a float64 tensor in which each channel's bounds become 0 and 1: `(paths - low) / (high - low)`.

        Args:
            paths: A `(..., steps, channels)` array, such as `check` and `sample` return.
        """
        return self.limits.to_unit(paths)

    @cpu_by_default
    def from_unit(self, paths: Tensor) -> NDArray:
        """Undo `to_unit`, giving a float64 array, and move any path that breaks a limit into the space.

        Args:
            paths: A `(..., steps, channels)` tensor.

        Examples:
            >>> from gpsig.bo import PathSpace
            >>> space = PathSpace([(300, 400)], steps=2)
            >>> unit = space.to_unit(space.check([375, 450]))
            >>> unit.tolist(), space.from_unit(unit).tolist()
            ([[0.75], [1.5]], [[375.0], [400.0]])
        """
        return self.limits.from_unit(paths)

    def arguments(self) -> dict[str, Any]:
        """Give the plain values from which `PathSpace(**arguments)` makes it again, without any unused limit.

        Examples:
            >>> from gpsig.bo import PathSpace
            >>> PathSpace([(0, 1)], steps=4, total=2).arguments()
            {'bounds': [[0.0, 1.0]], 'steps': 4, 'duration': 4.0, 'total': [2.0]}
        """
        sides = zip(self.limits.low.T, self.limits.high.T, strict=True)
        arguments: dict[str, Any] = {
            "bounds": [[_plain_bound(low), _plain_bound(high)] for low, high in sides],
            "steps": self.steps,
            "duration": self.duration,
        }
        for name in LIMIT_NAMES:
            limit = getattr(self, name)
            if not np.isnan(limit).all():
                arguments[name] = [None if np.isnan(entry) else entry for entry in limit.tolist()]
        if self.shared_total:
            arguments["shared_total"] = dict(self.shared_total)
        if any(self.monotone):
            arguments["monotone"] = list(self.monotone)
        if self.settings:
            arguments["settings"] = dict(self.settings)
        if self.channel_names:
            arguments["channel_names"] = list(self.channel_names)
        return arguments

    def __repr__(self) -> str:
        keywords = [f"{name}={value}" for name, value in self.arguments().items()]
        return f"PathSpace({', '.join(keywords)})"


def _plain_bound(by_step: NDArray) -> float | list[float]:
    return by_step[0].item() if np.ptp(by_step) == 0 else by_step.tolist()


def _read_bounds(bounds: Numbers, steps: int, dt: float) -> tuple[NDArray, NDArray]:
    """Each channel's finite low and high value at each step, as two `(steps, channels)` arrays."""
    # A list of pairs is read side by side, since a number beside a list of them makes no array.
    is_list = isinstance(bounds, list | tuple) and len(bounds) > 0
    pairs: Any = bounds
    if not (is_list and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs)):
        pairs = as_array(bounds, "bounds")
    if isinstance(pairs, np.ndarray) and (pairs.ndim not in (2, 3) or pairs.shape[1] != 2 or len(pairs) == 0):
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


def _read_side(side: Numbers, steps: int, dt: float, channel: int) -> NDArray:
    values = as_array(side, "bounds")
    if values.shape not in ((), (steps,)):
        raise ValueError(
            f"A bound must be a number, or one for each of {steps} steps, but one of channel {channel} has shape "
            f"{values.shape}."
        )
    return np.full(steps, values)[step_order(labels_of_one(side), dt, f"a bound of channel {channel}")]


def _read_channel_names(given: Sequence[str] | None, bounds: Numbers, channels: int) -> list[str] | None:
    """The names that were given, or else those of the rows of `bounds`, if there are any."""
    of_bounds = _row_names(bounds)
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


def _row_names(data: object) -> list[str] | None:
    """The text that labels the rows of a table or a Series, if there is any."""
    table = as_pandas(data)
    return table.index.tolist() if is_pandas(table) and are_text(table.index) else None


def _read_limit(name: str, limit: PerChannel, channels: int, channel_names: list[str] | None) -> NDArray:
    """`(channels,)` numbers, with NaN where there is no limit.

    None, NA and a masked entry all say that there is none. NaN is refused, since a sum that went wrong gives it too.
    """
    if limit is None:
        return np.full(channels, np.nan)
    numbers = as_array(limit, name)
    if numbers.ndim > 1:
        raise ValueError(f"{name} must be a number, or a list with one for each channel, got shape {numbers.shape}.")
    if numbers.ndim == 1 and len(numbers) != channels:
        raise ValueError(f"{name} has {len(numbers)} entries for {channels} channels. Give one, or None, for each.")

    given: Any = limit
    entries = [given] if numbers.ndim == 0 else given
    for entry, number in zip(entries, numbers.ravel(), strict=True):
        is_left_out = entry is None or entry is pd.NA or np.ma.is_masked(entry)
        if not np.isfinite(number) and not is_left_out:
            raise ValueError(f"{name} must be finite, or None for no limit, got {limit!r}.")

    own_names = _row_names(limit)
    if own_names is not None and channel_names is not None:
        return numbers[match_channels(own_names, channel_names, name)]
    return np.full(channels, numbers)


def _read_budget(name: str, budget: PerChannel, channels: int, channel_names: list[str] | None) -> NDArray:
    """As `_read_limit`, but one number for several channels is refused: it may be meant for them all together."""
    limits = _read_limit(name, budget, channels, channel_names)
    is_one_number = np.ndim(as_array(budget, name)) == 0 and not np.isnan(limits).all()
    if channels > 1 and is_one_number:
        raise ValueError(
            f"Channels do not share a budget through {name}. Give it as a list: a number or None for each. "
            "For a budget that they share, use shared_total."
        )
    return limits


def _read_shared_total(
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


def _read_directions(monotone: Direction | Sequence[Direction], channels: int) -> list[Direction]:
    """Each channel's direction, or None if it may go either way."""
    directions = list(monotone) if isinstance(monotone, list | tuple | np.ndarray) else [monotone] * channels
    if len(directions) != channels or not all(direction in ("up", "down", None) for direction in directions):
        raise ValueError(
            f'monotone must be "up", "down" or None, or a list with one of those for each of {channels} channels, '
            f"got {monotone!r}."
        )
    return [None if direction is None else "up" if direction == "up" else "down" for direction in directions]
