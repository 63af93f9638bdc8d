"""What one search may choose, as flat rows: a unit path on a grid, and then the settings' unit codes."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.quasirandom import SobolEngine

from gpsig.bo.candidates import MODES, nearby_codes, nearby_paths, smooth_paths
from gpsig.bo.grid import Grid
from gpsig.bo.limits import Limits
from gpsig.bo.set_points import in_stretches
from gpsig.bo.settings import Settings


class Domain:
    """The plans of a space, or those of them that begin with a prefix and have some settings fixed.

    Args:
        limits: Those of the whole path.
        settings: The space's settings.
        prefix: `(known steps, channels)`. A row holds only the steps that follow.
        fixed: `(settings,)` codes, with NaN for each that is free.
        points: The most points in a row's path. By default, as many as a search can afford.

    Attributes:
        region: The limits on a row's path.
        lower: `(width,)`: the least value in each column of a row.
        upper: The greatest.
        held_columns: Those that a climb must leave as they are.
        has_prefix: Whether any step is known.
        has_few_changes: Whether a channel may change only so many times.
        is_whole: Whether there is no prefix and no fixed setting.
    """

    def __init__(
        self,
        limits: Limits,
        settings: Settings,
        *,
        prefix: NDArray | None = None,
        fixed: NDArray | None = None,
        points: int | None = None,
    ) -> None:
        self.settings = settings
        self._prefix = np.empty((0, len(limits.bounds))) if prefix is None else prefix
        self.has_prefix = len(self._prefix) > 0
        self._fixed = np.full(len(settings), np.nan) if fixed is None else fixed
        self._whole_grid = Grid(limits, points)
        self._grid = Grid(limits.after(self._prefix), points) if self.has_prefix else self._whole_grid
        self.region = self._grid.region
        self.has_few_changes = not np.isnan(limits.changes).all()
        self._path_width = self.region.lower.numel()

        is_free = np.isnan(self._fixed)
        self.is_whole = not self.has_prefix and bool(is_free.all())
        self.lower = self._joined(self.region.lower, settings.to_unit(np.where(is_free, settings.low, self._fixed)))
        self.upper = self._joined(self.region.upper, settings.to_unit(np.where(is_free, settings.high, self._fixed)))
        self.held_columns = (self._path_width + np.flatnonzero(settings.is_held)).tolist()
        if self.has_prefix:
            to_points = self._whole_grid.to_points
            self._prefix_points = to_points[:, : len(self._prefix)] @ limits.to_unit(self._prefix)
            self._rest_to_points = to_points[:, len(self._prefix) :] @ self._grid.to_steps

    @property
    def unit_resolution(self) -> Tensor:
        """`(width,)`: the distance between the values that each column of the path may take, or 0."""
        limits = self._grid.limits
        by_channel = torch.from_numpy(np.nan_to_num(limits.resolution / limits.width))
        return self._joined(by_channel.expand_as(self.region.lower), np.zeros(len(self.settings)))

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """The `(..., points, channels)` unit paths and the `(..., settings)` unit codes of `(..., width)` rows."""
        return rows[..., : self._path_width].unflatten(-1, self.region.lower.shape), rows[..., self._path_width :]

    def read(self, paths: NDArray, codes: NDArray) -> Tensor:
        """The rows of whole `(n, steps, channels)` paths, less as many steps as the prefix has, and their codes."""
        return self._joined(self._grid.read(paths[:, len(self._prefix) :]), self.settings.to_unit(codes))

    def write(self, rows: Tensor) -> tuple[NDArray, NDArray]:
        """The whole paths and the codes of the allowed plans that `(n, width)` rows stand for."""
        paths, unit_codes = self.split(rows.cpu())
        prefixes = np.broadcast_to(self._prefix, (len(rows), *self._prefix.shape))
        codes = np.where(np.isnan(self._fixed), self.settings.from_unit(unit_codes.numpy()), self._fixed)
        return np.concatenate([prefixes, self._grid.write(paths)], axis=1), codes

    def as_whole(self, rows: Tensor) -> Tensor:
        """The same plans as rows of the whole space, which is how the models see them. Gradients flow back."""
        if not self.has_prefix:
            return rows
        paths, unit_codes = self.split(rows)
        return self._joined(self._prefix_points.to(rows) + self._rest_to_points.to(rows) @ paths, unit_codes)

    def repair(self, rows: Tensor, *, exactly: bool = False) -> Tensor:
        """Move `(n, width)` rows to allowed plans. Few changes, or a coarse grid's units, hold only `exactly`."""
        paths, unit_codes = self.split(rows.clamp(self.lower, self.upper))
        limits = self._grid.limits
        has_resolution = not np.isnan(limits.resolution).all()
        if self.has_few_changes and not exactly:
            before = limits.to_unit(limits.before).numpy()
            paths = torch.from_numpy(in_stretches(self.region.repair(paths).numpy(), limits.changes, before))
        elif self.has_few_changes or (has_resolution and (exactly or not self._grid.is_coarse)):
            paths = self._grid.read(self._grid.write(paths))
        else:
            paths = self.region.repair(paths)
        codes = self.settings.from_unit(unit_codes.numpy())
        return self._joined(paths, self.settings.to_unit(codes)).clamp(self.lower, self.upper)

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
        paths = smooth_paths(self.region, draws[:, :path_dimensions])
        return self._joined(paths, self.settings.spread(draws[:, path_dimensions:].numpy()))

    def nearby_rows(self, centres: Tensor, count: int, *, seed: int) -> Tensor:
        """Random variations on each of some rows in turn. They are still to be repaired."""
        generator = torch.Generator().manual_seed(seed)
        paths, unit_codes = self.split(centres[torch.arange(count) % len(centres)])
        return self._joined(
            nearby_paths(paths, self.region.span, generator), nearby_codes(self.settings, unit_codes, generator)
        )

    @staticmethod
    def _joined(paths: Tensor, unit_codes: NDArray | Tensor) -> Tensor:
        return torch.cat([paths.flatten(-2), torch.as_tensor(unit_codes, device=paths.device)], -1)
