"""What one search may choose, as flat rows, and random ones: the first trials, and the search's starting points."""

import math
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpsig.bo.limits import Limits
from gpsig.bo.region import Region, in_stretches
from gpsig.bo.settings import SettingCodes
from gpsig.data.paths import PaddedPaths
from gpsig.data.resampling import interpolate, resample

# The kernel's cost is quadratic in points, and SLSQP's cubic in values; a few hundred trials resolve no more.
MOST_POINTS = 64
MOST_VALUES = 256

MODES = 8  # a smooth path is a constant plus cosines, this many in all
COSINE_STD = 0.25  # of the slowest cosine's height
SOBOL_MARGIN = 1e-6  # keeps a draw off 0 and 1, whose normal quantiles are infinite

# A variation's size and a bump's width are each log-uniform, from the largest down by the given factor.
LARGEST_SIZE = 0.3
SIZE_FACTOR = 30
WIDEST_BUMP = 0.3
WIDTH_FACTOR = 10
BUMP_HEIGHT = 3  # times the size, since a bump moves only part of the path

REDRAWN_SETTINGS = 0.2  # the chance that a variation draws a setting anew


class Grid:
    """A path's own steps or, where those are more than `points`, that many points joined by straight lines.

    `limits` are those of the steps, and `region` holds the same on unit paths `(points, channels)`.
    """

    def __init__(self, limits: Limits, points: int | None = None) -> None:
        self.limits = limits
        points = min(limits.steps, points or min(MOST_POINTS, MOST_VALUES // len(limits.bounds)))
        self.is_coarse = points < limits.steps
        self.region = _coarsened(limits.region, points) if self.is_coarse else limits.region

    @cached_property
    def to_steps(self) -> Tensor:
        """`(steps, points)`: the matrix that joins the points."""
        identity = torch.eye(self.region.steps, dtype=torch.float64)
        return _resampled(identity, self.limits.steps) if self.is_coarse else identity

    @cached_property
    def to_points(self) -> Tensor:
        """`(points, steps)`: the one that finds the nearest points, by least squares."""
        return torch.linalg.pinv(self.to_steps) if self.is_coarse else self.to_steps

    def read(self, paths: NDArray) -> Tensor:
        """The unit paths on the grid that are nearest to these."""
        unit_paths = self.limits.to_unit(paths)
        return self.to_points @ unit_paths if self.is_coarse else unit_paths

    def write(self, paths: Tensor) -> NDArray:
        """The paths, within every limit, that unit paths on the grid stand for."""
        return self.limits.from_unit(self.to_steps @ paths.cpu() if self.is_coarse else paths)


def _coarsened(region: Region, points: int) -> Region:
    steps_between_points = (region.steps - 1) / (points - 1)
    return replace(
        region,
        lower=_resampled(region.lower, points),
        upper=_resampled(region.upper, points),
        max_rise=(region.max_rise * steps_between_points).clamp(max=1),
        max_fall=(region.max_fall * steps_between_points).clamp(max=1),
    )


def _resampled(path: Tensor, points: int) -> Tensor:
    return resample(PaddedPaths(path[None]), points)[0]


class Domain:
    """The plans of a space, or those that begin with a `(known steps, channels)` prefix and have some settings fixed.

    A row holds the rest of the path as a unit path in `region`, and then the settings' unit codes. The path has at most
    `points` points: by default, as many as a search can afford. `fixed` has NaN for each setting that is free.
    """

    def __init__(
        self,
        limits: Limits,
        settings: SettingCodes,
        *,
        prefix: NDArray | None = None,
        fixed: NDArray | None = None,
        points: int | None = None,
    ) -> None:
        self.settings = settings
        self.prefix = np.empty((0, len(limits.bounds))) if prefix is None else prefix
        self.has_prefix = len(self.prefix) > 0
        self.fixed = np.full(len(settings), np.nan) if fixed is None else fixed
        whole_grid = Grid(limits, points)
        self._grid = Grid(limits.after(self.prefix), points) if self.has_prefix else whole_grid
        self.region = self._grid.region
        self.has_few_changes = limits.has_few_changes
        self._path_width = self.region.lower.numel()

        is_free = np.isnan(self.fixed)
        self.is_whole = not self.has_prefix and bool(is_free.all())
        self.lower = _joined(self.region.lower, settings.to_unit(np.where(is_free, settings.low, self.fixed)))
        self.upper = _joined(self.region.upper, settings.to_unit(np.where(is_free, settings.high, self.fixed)))
        self.held_columns = (self._path_width + np.flatnonzero(settings.is_held)).tolist()  # no climb moves these
        if self.has_prefix:
            to_points = whole_grid.to_points
            self._prefix_points = to_points[:, : len(self.prefix)] @ limits.to_unit(self.prefix)
            self._rest_to_points = to_points[:, len(self.prefix) :] @ self._grid.to_steps

    @property
    def unit_resolution(self) -> Tensor:
        """`(width,)`: the distance between the values that each column of the path may take, or 0."""
        limits = self._grid.limits
        by_channel = torch.from_numpy(np.nan_to_num(limits.resolution / limits.width))
        return _joined(by_channel.expand_as(self.region.lower), np.zeros(len(self.settings)))

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The `(..., points, channels)` unit paths and the `(..., settings)` unit codes of `(..., width)` rows."""
        return rows[..., : self._path_width].unflatten(-1, self.region.lower.shape), rows[..., self._path_width :]

    def read(self, paths: NDArray, codes: NDArray) -> Tensor:
        """The rows of whole `(n, steps, channels)` paths, less as many steps as the prefix has, and their codes."""
        return _joined(self._grid.read(paths[:, len(self.prefix) :]), self.settings.to_unit(codes))

    def write(self, rows: Tensor) -> tuple[NDArray, NDArray]:
        """The whole paths and the codes of the allowed plans that `(n, width)` rows stand for."""
        paths, unit_codes = self.split(rows.cpu())
        prefixes = np.broadcast_to(self.prefix, (len(rows), *self.prefix.shape))
        codes = np.where(np.isnan(self.fixed), self.settings.from_unit(unit_codes.numpy()), self.fixed)
        return np.concatenate([prefixes, self._grid.write(paths)], axis=1), codes

    def as_whole(self, rows: Tensor) -> Tensor:
        """The same plans as rows of the whole space, which is how the models see them. Gradients flow back."""
        if not self.has_prefix:
            return rows
        paths, unit_codes = self.split(rows)
        return _joined(self._prefix_points.to(rows) + self._rest_to_points.to(rows) @ paths, unit_codes)

    def repair(self, rows: Tensor, *, exactly: bool = False) -> Tensor:
        """Move `(n, width)` rows to allowed plans. Few changes, or a coarse grid's units, hold only `exactly`."""
        paths, unit_codes = self.split(rows.clamp(self.lower, self.upper))
        limits = self._grid.limits
        if self.has_few_changes and not exactly:
            before = limits.to_unit(limits.before).numpy()
            paths = torch.from_numpy(in_stretches(self.region.repair(paths).numpy(), limits.changes, before))
        elif self.has_few_changes or (limits.has_resolution and (exactly or not self._grid.is_coarse)):
            paths = self._grid.read(self._grid.write(paths))
        else:
            paths = self.region.repair(paths)
        codes = self.settings.from_unit(unit_codes.numpy())
        return _joined(paths, self.settings.to_unit(codes)).clamp(self.lower, self.upper)

    def held_steps(self, row: Tensor) -> Tensor:
        """The columns of a row that repeat the step before, in the channels that may change only a few times."""
        path, _ = self.split(row)
        is_held = (path.diff(dim=0) == 0) & torch.from_numpy(~np.isnan(self._grid.limits.changes))
        return is_held.flatten().nonzero()[:, 0] + self.region.channels

    def smooth_rows(self, count: int, *, seed: int, skip: int = 0) -> Tensor:
        """Rows `skip` to `skip + count` of a Sobol sequence. A seed gives the same curves on any grid."""
        path_dimensions = MODES * self.region.channels
        sobol = SobolEngine(path_dimensions + len(self.settings), scramble=True, seed=seed)
        draws = sobol.draw(skip + count, dtype=torch.float64)[skip:]
        paths = _smooth_paths(self.region, draws[:, :path_dimensions])
        return _joined(paths, self.settings.spread(draws[:, path_dimensions:].numpy()))

    def nearby_rows(self, centres: Tensor, count: int, *, seed: int) -> Tensor:
        """Random variations on each of some rows in turn. They are still to be repaired."""
        generator = torch.Generator().manual_seed(seed)
        paths, unit_codes = self.split(centres[torch.arange(count) % len(centres)])
        paths = nearby_paths(paths, self.region.span, generator)
        chances, draws = torch.rand((2, *unit_codes.shape), generator=generator, dtype=torch.float64)
        redrawn = torch.from_numpy(self.settings.spread(draws.numpy()))
        return _joined(paths, unit_codes.where(chances > REDRAWN_SETTINGS, redrawn))


def _joined(paths: Tensor, unit_codes: NDArray | Tensor) -> Tensor:
    return torch.cat([paths.flatten(-2), torch.as_tensor(unit_codes, device=paths.device)], -1)


def _smooth_paths(region: Region, draws: Tensor) -> Tensor:
    """A smooth path of the region for each of `(count, MODES * channels)` draws that are uniform in [0, 1)."""
    draws = draws.reshape(len(draws), MODES, region.channels)
    heights = COSINE_STD * torch.special.ndtri(draws.clamp(SOBOL_MARGIN, 1 - SOBOL_MARGIN))
    heights[:, 0] = draws[:, 0]  # the constant is uniform over the whole span
    paths = _cosines(region.steps) @ heights * region.span

    # Repairing a path that runs the wrong way would flatten it.
    rising = paths.sort(dim=1).values
    paths = paths.where(region.max_fall >= region.max_rise, rising)
    paths = paths.where(region.max_rise >= region.max_fall, rising.flip(1))

    # A path leans towards a fixed end, rather than jump to it.
    times = _times(region.steps)
    for step, nearness in ((0, 1 - times), (-1, times)):
        is_fixed = region.lower[step] == region.upper[step]
        miss = region.lower[step] - paths[:, step, None]
        paths = paths + nearness * is_fixed * miss
    return region.repair(paths)


def nearby_paths(paths: Tensor, span: Tensor, generator: torch.Generator) -> Tensor:
    """A variation on each path: a third drift smoothly, a third gain one bump, a third run early or late."""
    count, steps, channels = paths.shape

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float64)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    times = _times(steps)
    size = LARGEST_SIZE * SIZE_FACTOR ** -uniform(count, 1, 1)

    drift = size * (_cosines(steps) @ normal(count, MODES, channels))

    peak_time = uniform(count, 1, channels)
    width = WIDEST_BUMP * WIDTH_FACTOR ** -uniform(count, 1, channels)
    height = BUMP_HEIGHT * size * normal(count, 1, channels)
    bump = height * torch.exp(-0.5 * ((times - peak_time) / width) ** 2)

    warped_times = times + drift / 2
    retimed = interpolate(paths, warped_times * (steps - 1))

    variations = torch.stack([paths + span * drift, paths + span * bump, retimed])
    kinds = (len(variations) * uniform(count)).long()
    return variations[kinds, torch.arange(count)]


def _times(steps: int) -> Tensor:
    """`(steps, 1)`, from 0 to 1."""
    return torch.linspace(0, 1, steps, dtype=torch.float64)[:, None]


def _cosines(steps: int) -> Tensor:
    """`(steps, MODES)`: a constant, then cosines whose heights fall as Brownian motion's do."""
    frequency = torch.arange(MODES, dtype=torch.float64)
    return torch.cos(math.pi * _times(steps) * frequency) / frequency.clamp(min=1)
