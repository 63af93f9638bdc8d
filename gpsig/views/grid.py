"""The even grid onto which paths with times of their own are brought, for the views that need a series."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpsig.data.padded import PaddedPaths
from gpsig.data.plausibility import longest_believable_wait
from gpsig.data.ragged import RaggedPaths
from gpsig.data.resampling import at_times

USUAL_GROWTH = 4  # long waits are shortened until the training paths have at most so many points for each sample
MOST_GROWTH = 16  # the grid gives any path at most this many times its own, or the mean, number of points


@dataclass(frozen=True)
class Grid:
    """What the training paths' times fix. A *wait* is the time from one sample to the next.

    Attributes:
        spacing: The time between two points of the grid.
        long_wait: Beyond this, a wait grows only as its logarithm.
        mean_length: The mean number of samples in a path.
    """

    spacing: float
    long_wait: float
    mean_length: float

    @classmethod
    def learn(cls, timed: RaggedPaths) -> Grid:
        """From paths whose channel 0 is the time."""
        waits = timed.with_points(timed.points[:, :1]).increments()
        waits = waits[waits > 0]
        mean_length = float(timed.lengths.double().mean())
        if len(waits) == 0:
            return cls(1.0, 1.0, mean_length)
        spacing = float(waits.median())
        grid = cls(spacing, longest_believable_wait(timed), mean_length)
        affordable = USUAL_GROWTH * len(timed.points) * spacing
        while grid.long_wait > spacing and grid._shortened(waits).sum() > affordable:
            grid = replace(grid, long_wait=max(spacing, grid.long_wait / 2))
        return grid

    def resample(self, timed: RaggedPaths) -> RaggedPaths:
        """The other channels of paths whose channel 0 is the time, at even steps from each one's start to its end."""
        chunks = timed.chunks()
        return chunks.join_paths([self._resample_chunk(chunk) for chunk in chunks])

    def _resample_chunk(self, timed: PaddedPaths) -> RaggedPaths:
        clock = pad(self._shortened(timed.points[..., 0].diff(dim=1)).cumsum(1), (1, 0))
        durations = clock[:, -1:]
        steps, step, times = self._ticks(clock, timed.lengths)
        values = timed.points[..., 1:]
        points = at_times(values, clock, times)

        # The line through the points misses what happens between them. Each takes the mean of that over its own step.
        edges = torch.cat([times - step / 2, durations], dim=1).clamp(min=0).minimum(durations)
        edges = edges.where(torch.arange(edges.shape[1]) <= steps, durations)
        missed = _integrals(values, clock, edges) - _integrals(points, times, edges)
        widths = edges.diff(dim=1)[..., None]
        points = points + missed / widths.where(widths > 0, 1.0)
        return RaggedPaths.from_padded(PaddedPaths(points, steps[:, 0] + 1))

    def _shortened(self, waits: Tensor) -> Tensor:
        return waits.where(waits <= self.long_wait, self.long_wait * (1 + (waits / self.long_wait).log()))

    def _ticks(self, clock: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each path's `(n, 1)` number of steps, their size, and its `(n, points)` times. It keeps both its ends."""
        durations = clock[:, -1:]
        least = (lengths > 1).double()[:, None]
        most = MOST_GROWTH * lengths.double().clamp(min=self.mean_length)[:, None]
        steps = (durations / self.spacing).round().clamp(least, most).long()
        step = durations / steps.clamp(min=1)
        return steps, step, (torch.arange(int(steps.max()) + 1) * step).minimum(durations)


def _integrals(points: Tensor, clock: Tensor, edges: Tensor) -> Tensor:
    """`(n, bins, channels)`: the area under the lines through points at `clock`, between `(n, bins + 1)` edges."""
    areas = (points[:, 1:] + points[:, :-1]) / 2 * clock.diff(dim=1)[..., None]
    so_far = pad(areas.cumsum(1), (0, 0, 1, 0))
    before = torch.searchsorted(clock.contiguous(), edges, right=True) - 1
    path = torch.arange(len(points))[:, None]
    heights = (points[path, before] + at_times(points, clock, edges)) / 2
    return (so_far[path, before] + heights * (edges - clock[path, before])[..., None]).diff(dim=1)
