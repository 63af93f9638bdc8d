"""The set of schedules that an experiment allows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpsig.bo import faults
from gpsig.bo.arguments import (
    Direction,
    SharedTotal,
    read_bounds,
    read_budget,
    read_channel_names,
    read_directions,
    read_shared_total,
)
from gpsig.bo.domain import Domain
from gpsig.bo.limits import Limits
from gpsig.bo.plans import Plan, Trial, as_plans, is_plan
from gpsig.bo.reading.path_format import PathFormat
from gpsig.bo.reading.per_channel import PerChannel, read_limit
from gpsig.bo.reading.records import RecordsLike
from gpsig.bo.settings import SettingArgument, Settings
from gpsig.data.typing import Numbers
from gpsig.runtime.devices import cpu_by_default
from gpsig.runtime.options import check_integer, check_number

LIMIT_NAMES = ("total", "min_total", "rate", "start", "end", "resolution", "changes")
MOST_STEPS = 100_000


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
        steps: The number of values in each channel.
        duration: The length of the schedule.
        total: `(channels,)`, with NaN where there is no limit. So are `min_total`, `rate`, `start`, `end`,
            `resolution` and `changes`.
        settings: As given, and empty if there are none. So is `shared_total`.
        channel_names: The channels' names, or None if they have none.

    Raises:
        ValueError: If no path satisfies all the limits. The message names the conflict.

    Examples:
        A feed of up to 2 litres an hour for a day, with 20 litres in all, and a temperature that starts at 295 K:

        >>> from gpsig.bo import PathSpace
        >>> space = PathSpace([(0, 2), (290, 320)], steps=12, duration=24, total=[20, None], start=[None, 295])
        >>> path = space.sample(1)[0]
        >>> print(path.shape, path[:, 0].sum() * space.dt <= 20, path[0, 1])
        (12, 2) True 295.0

        Two pumps that take whole units from one tank, and a choice of strain:

        >>> space = PathSpace([(0, 9)] * 2, 6, shared_total={(0, 1): 20}, resolution=1, settings={"strain": ["A", "B"]})
        >>> path, settings = space.sample(1)[0]
        >>> print(path.sum() <= 20, (path % 1).max(), list(settings))
        True 0.0 ['strain']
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
        low, high = read_bounds(bounds, self.steps, self.dt)
        self.bounds = np.column_stack([low.min(0), high.max(0)])
        self.channels = len(self.bounds)
        names = read_channel_names(channel_names, bounds, self.channels)
        self.channel_names = names
        self.total = read_budget("total", total, self.channels, names)
        self.min_total = read_budget("min_total", min_total, self.channels, names)
        self.rate = read_limit("rate", rate, self.channels, names)
        self.start = read_limit("start", start, self.channels, names)
        self.end = read_limit("end", end, self.channels, names)
        self.resolution = read_limit("resolution", resolution, self.channels, names)
        self.changes = read_limit("changes", changes, self.channels, names)
        if ((self.changes < 0) | (self.changes % 1 > 0)).any():
            raise ValueError(f"changes must be a whole number of at least 0, or None for no limit, got {changes!r}.")
        self.shared_total = read_shared_total(shared_total, self.channels, names)
        self.monotone = read_directions(monotone, self.channels)
        self.setting_codes = Settings(settings)
        self.settings = self.setting_codes.arguments()

        self.path_format = PathFormat(self.steps, self.channels, self.dt, names)
        by_channel = {name: getattr(self, name) for name in LIMIT_NAMES} | {"before": np.full(self.channels, np.nan)}
        self.limits = Limits(
            self.bounds, low, high, self.dt, monotone=self.monotone, shared_total=self.shared_total, **by_channel
        )
        conflict = faults.conflict(self.limits, names)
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

        Returns:
            Whether it is in the space.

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
        return faults.breach(self.limits, self.channel_names, self.check(given)) is None

    def check(self, path: Numbers) -> NDArray:
        """Read one path of this space's shape. It need not keep the limits: `contains` tests those.

        Args:
            path: `(steps, channels)` numbers in a list, an array, a tensor or a table, whose columns are taken in
                their order unless the channels have names. With one channel, `(steps,)` will do.

        Returns:
            A new `(steps, channels)` array in float64.

        Raises:
            ValueError: If the path has another shape, a missing or infinite value, text, or an index of times that are
                not those of the steps.

        Examples:
            >>> from gpsig.bo import PathSpace
            >>> PathSpace([(0, 1)], steps=3).check([0, 1, 2]).tolist()
            [[0.0], [1.0], [2.0]]
        """
        return self.path_format.read_one(path)

    def to_unit(self, paths: NDArray) -> Tensor:
        """Scale each channel so that its bounds become 0 and 1: `(paths - low) / (high - low)`.

        Args:
            paths: A `(..., steps, channels)` array, such as `check` and `sample` return.

        Returns:
            A float64 tensor of the same shape.

        Examples:
            >>> from gpsig.bo import PathSpace
            >>> space = PathSpace([(300, 400)], steps=2)
            >>> space.to_unit(space.check([300, 375])).tolist()
            [[0.0], [0.75]]
        """
        return self.limits.to_unit(paths)

    @cpu_by_default
    def from_unit(self, paths: Tensor) -> NDArray:
        """Undo `to_unit`, and move any path that breaks a limit into the space.

        Args:
            paths: A `(..., steps, channels)` tensor.

        Returns:
            A float64 array of the same shape.

        Examples:
            >>> import torch
            >>> from gpsig.bo import PathSpace
            >>> PathSpace([(300, 400)], steps=2).from_unit(torch.tensor([[0.75], [1.5]])).tolist()
            [[375.0], [400.0]]
        """
        return self.limits.from_unit(paths)

    def arguments(self) -> dict[str, Any]:
        """Describe the space in plain values.

        Returns:
            The keywords from which `PathSpace(**arguments)` makes it again. A limit that no channel has is left out.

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
