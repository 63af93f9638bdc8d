"""The points that the model and the search work on."""

from dataclasses import replace
from functools import cached_property

import torch
from numpy.typing import NDArray
from torch import Tensor

from gpsig.bo.limits import Limits
from gpsig.bo.region import Region
from gpsig.data.paths import PaddedPaths
from gpsig.data.resampling import resample

# The kernel's cost is quadratic in points, and SLSQP's cubic in values; a few hundred trials resolve no more.
MOST_POINTS = 64
MOST_VALUES = 256


class Grid:
    """A path's own steps or, where those are more than `points`, that many points joined by straight lines.

    Attributes:
        limits: Those of the steps.
        region: The same limits on unit paths `(points, channels)`.
        to_steps: `(steps, points)`: the matrix that joins the points.
        to_points: `(points, steps)`: the one that finds the nearest points, by least squares.
    """

    def __init__(self, limits: Limits, points: int | None = None) -> None:
        self.limits = limits
        points = min(limits.steps, points or min(MOST_POINTS, MOST_VALUES // len(limits.bounds)))
        self.is_coarse = points < limits.steps
        self.region = _coarsened(limits.region, points) if self.is_coarse else limits.region
        self._points = points

    @cached_property
    def to_steps(self) -> Tensor:
        identity = torch.eye(self._points, dtype=torch.float64)
        return _resampled(identity, self.limits.steps) if self.is_coarse else identity

    @cached_property
    def to_points(self) -> Tensor:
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
