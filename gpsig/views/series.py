"""Paths as evenly spaced series, and the view of their power at each frequency. All is on the CPU, with no gradient."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpsig.data.paths import PaddedPaths, RaggedPaths
from gpsig.data.plausibility import longest_believable_wait
from gpsig.data.resampling import at_times, bin_means
from gpsig.views.curves import Curves

USUAL_GROWTH = 4  # long waits are shortened until the training paths have at most so many points for each sample
MOST_GROWTH = 16  # the grid gives any path at most this many times its own, or the mean, number of points

SPECTRUM = "spectrum"
BANDS = 64
TAPER_SLOPE = 10  # the taper rises over the first tenth of a series, and falls over the last
LEAST_POWER = 1e-6


@dataclass(frozen=True)
class EvenGrid:
    """The grid onto which paths with times of their own are brought. The training paths' times fix it.

    A *wait* is the time from one sample to the next.
    """

    spacing: float  # the time between two points of the grid
    long_wait: float  # beyond this, a wait grows only as its logarithm
    mean_length: float  # the mean number of samples in a path

    @classmethod
    def learn(cls, timed: RaggedPaths) -> EvenGrid:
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
        # Each path keeps both its ends, and so has a step of its own.
        least = (timed.lengths > 1).double()[:, None]
        most = MOST_GROWTH * timed.lengths.double().clamp(min=self.mean_length)[:, None]
        steps = (durations / self.spacing).round().clamp(least, most).long()
        step = durations / steps.clamp(min=1)
        times = (torch.arange(int(steps.max()) + 1) * step).minimum(durations)
        values = timed.points[..., 1:]
        points = at_times(values, clock, times)

        # The line through the points misses what happens between them. Each takes the mean of that over its own step.
        edges = torch.cat([times - step / 2, durations], dim=1).clamp(min=0).minimum(durations)
        edges = edges.where(torch.arange(edges.shape[1]) <= steps, durations)
        missed = (Curves(values, clock).integral(edges) - Curves(points, times).integral(edges)).diff(dim=1)
        widths = edges.diff(dim=1)[..., None]
        points = points + missed / widths.where(widths > 0, 1.0)
        return RaggedPaths.from_padded(PaddedPaths(points, steps[:, 0] + 1))

    def _shortened(self, waits: Tensor) -> Tensor:
        return waits.where(waits <= self.long_wait, self.long_wait * (1 + (waits / self.long_wait).log()))


def spectrum(series: PaddedPaths, typical_length: int) -> Tensor:
    """`(n, BANDS, channels)`: the log power, in bands that widen with frequency."""
    power = _power(series, frequencies=typical_length)
    # The lowest bands hold two frequencies each. A quadratic term spreads the other frequencies over the higher ones.
    fractions = torch.linspace(0, 1, BANDS + 1, dtype=power.dtype)
    linear_span = min(2 * BANDS, typical_length)
    edges = fractions * linear_span + fractions**2 * (typical_length - linear_span)
    return (bin_means(power, edges.expand(len(series), -1)).clamp(min=0) + LEAST_POWER).log()


def _power(series: PaddedPaths, frequencies: int) -> Tensor:
    """`(n, frequencies, channels)`: the periodogram without frequency 0, averaged over pieces of the series."""
    lengths = series.lengths[:, None, None]
    progress = (series.steps()[:, None] + 0.5) / lengths
    taper = (TAPER_SLOPE * torch.minimum(progress, 1 - progress)).clamp(0, 1)  # it is 0 in the padding
    level = (series.points * (progress < 1)).sum(1, keepdim=True) / lengths
    tapered = (series.points - level) * taper
    piece_length = 2 * frequencies
    missing = -tapered.shape[1] % piece_length
    pieces = pad(tapered, (0, 0, 0, missing)).unflatten(1, (-1, piece_length))
    amplitudes = torch.fft.rfft(pieces, dim=2)[:, :, 1:]
    return (amplitudes.real.square() + amplitudes.imag.square()).sum(1) / lengths
