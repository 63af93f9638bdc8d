"""From paths that have been read to series: standardised, and evenly spaced in time."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from gpsig.data.clocks import with_clock
from gpsig.data.ragged import RaggedPaths
from gpsig.data.scaling import Moments, moments_without_wild_values
from gpsig.views.grid import Grid

LARGEST_VALUE = 1e100  # in standard deviations: as far from the data as infinity is, but its square stays finite


@dataclass(frozen=True)
class Preparation:
    """What the training paths fix about how any path becomes a series.

    Attributes:
        moments: Of each channel other than time. A few wild values have no part in them, and are kept as they are.
        grid: None if the paths have no times.
    """

    moments: Moments
    grid: Grid | None

    @classmethod
    def learn(cls, paths: RaggedPaths, *, timed: bool) -> Preparation:
        """From the training paths, whose channel 0 is the time if they are `timed`."""
        values = paths.points[:, 1:] if timed else paths.points
        return cls(moments_without_wild_values(values, paths.owners()), Grid.learn(paths) if timed else None)

    @property
    def channels(self) -> int:
        """The number of the paths' channels, without time."""
        return len(self.moments.mean)

    @property
    def kept_channels(self) -> Tensor:
        """The positions of the channels that the series have: those that varied in training, or else the first."""
        varying = self.moments.spread.nonzero()[:, 0]
        return varying if len(varying) else torch.tensor([0])

    def series(self, paths: RaggedPaths) -> RaggedPaths:
        """The series of these paths, with the `kept_channels` and no time."""
        if self.grid is None:
            return paths.with_points(self._standardised(paths.points))
        values = self._standardised(paths.points[:, 1:])
        return self.grid.resample(paths.with_points(with_clock(values, paths.points[:, 0], first=True)))

    def _standardised(self, values: Tensor) -> Tensor:
        if not self.moments.spread.any():
            return values.new_zeros(len(values), 1)
        kept = self.kept_channels
        kept_moments = Moments(self.moments.mean[kept], self.moments.spread[kept])
        return kept_moments.standardise(values[:, kept]).clamp_(-LARGEST_VALUE, LARGEST_VALUE)
