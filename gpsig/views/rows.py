"""The standardised views of series, as the kernel takes them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch
from torch import Tensor

from gpsig.data.padded import PaddedPaths
from gpsig.data.ragged import RaggedPaths
from gpsig.data.scaling import moments
from gpsig.views.drawing import draw_banks
from gpsig.views.features import Features, compute_features
from gpsig.views.patterns import Bank
from gpsig.views.series import are_usual, in_chunks, shapes_of
from gpsig.views.table import VIEWS, View, windows_needed

# A feature that hardly varies must not be blown up, so each variance is raised by these.
MEDIAN_VARIANCE_FRACTION = 0.01
LEAST_VARIANCE = 1e-12
LINEAR_RANGE = 10  # standard deviations; beyond them a feature grows only as a logarithm

# For each view, a row for each series: `(n, 1 + points, features + 1)` paths from the origin, with time last.
Rows: TypeAlias = dict[str, Tensor]


@dataclass(frozen=True)
class FittedView:
    """How one view's features become its part of `Rows`.

    Attributes:
        centre: `(points, features + 1)`, subtracted first.
        spread: `(points, features)`, the features' standard deviations.
        gain: `(points, features + 1)`, which gives the path the size that the view's `Geometry` asks for.
        channels: As in `Features`.
        bands: As in `Features`.
    """

    centre: Tensor
    spread: Tensor
    gain: Tensor
    channels: Tensor
    bands: Tensor

    @classmethod
    def learn(cls, view: View, features: Features, durations: Tensor) -> FittedView:
        """From the features of a sample of series, and their `(n,)` lengths over the typical one."""
        _, points, width = features.path.shape
        # A running statistic settles as it goes, so each of its points has moments of its own.
        parts = (features.path, _clock(durations, points))
        found, of_clock = (moments(part if view.running else part.flatten(0, 1)) for part in parts)
        centre = torch.cat([found.mean, of_clock.mean], dim=-1)
        variance = found.spread.square()
        spread = (variance + MEDIAN_VARIANCE_FRACTION * variance.median() + LEAST_VARIANCE).sqrt()

        gain = centre.new_full((points, width + 1), view.geometry.radius / width**0.5)
        if view.running:  # so that the path moves out steadily, as a cumulative sum does
            gain *= torch.arange(1, points + 1)[:, None] / points
        gain[:, -1] = view.geometry.duration
        return cls(centre.expand(points, -1), spread.expand(points, -1), gain, features.channels, features.bands)

    def rows(self, path: Tensor, durations: Tensor) -> Tensor:
        """From `Features.path` and the durations that `learn` takes."""
        count, points, width = path.shape
        scaled = (path - self.centre[:, :-1]).div_(LINEAR_RANGE * self.spread)
        # One wild feature must not make a path unlike every other. This is asinh, of which Torch's is slow.
        size = scaled.abs()
        compressed = size.add_(scaled.square().add_(1).sqrt_()).log_().copysign_(scaled)
        rows = path.new_zeros(count, 1 + points, width + 1)
        torch.mul(compressed, LINEAR_RANGE * self.gain[:, :-1], out=rows[:, 1:, :-1])
        rows[:, 1:, -1:] = (_clock(durations, points) - self.centre[:, -1:]) * self.gain[:, -1:]
        return rows


@dataclass(frozen=True)
class Views:
    """All that is needed to make rows of series.

    Attributes:
        by_name: The views in use.
        banks: The patterns that the views of the series as they are draw on.
        shape_banks: Those for the views of their shapes.
        typical_length: The median length of the training series.
    """

    by_name: dict[str, FittedView]
    banks: list[Bank]
    shape_banks: list[Bank]
    typical_length: int

    @classmethod
    def learn(
        cls, sample: RaggedPaths, names: Sequence[str], patterns: int, stride: int, generator: torch.Generator
    ) -> tuple[Views, Rows]:
        """The named views, standardised on `sample`, and its rows. The other arguments go to `draw_banks`."""
        is_usual = are_usual(sample)
        usual = sample[is_usual.nonzero()[:, 0]]
        banks: list[Bank] = []
        shape_banks: list[Bank] = []
        if windows_needed(_named(names, of_shape=False)):
            banks = draw_banks(usual, patterns, stride, generator)
        if windows_needed(_named(names, of_shape=True)):
            shape_banks = draw_banks(_shapes(usual), patterns, stride, generator)
        views = cls({}, banks, shape_banks, int(sample.lengths.median()))

        durations = sample.lengths.double() / views.typical_length
        chunks = in_chunks(sample)
        each_chunk = [views._features(chunk, names) for chunk in chunks]
        rows = {}
        for name in names:
            path = chunks.join([features[name].path for features in each_chunk])
            usual_features = each_chunk[0][name]._replace(path=path[is_usual])
            views.by_name[name] = FittedView.learn(VIEWS[name], usual_features, durations[is_usual])
            rows[name] = views.by_name[name].rows(path, durations)
        return views, rows

    def only(self, names: Sequence[str]) -> Views:
        """Some of the views, in this order."""
        return replace(self, by_name={name: self.by_name[name] for name in names})

    def rows(self, series: RaggedPaths) -> Rows:
        """Every view of each series."""
        chunks = in_chunks(series)
        each_chunk = [self.rows_of_chunk(chunk) for chunk in chunks]
        return {name: chunks.join([rows.pop(name) for rows in each_chunk]) for name in self.by_name}

    def rows_of_chunk(self, series: PaddedPaths) -> Rows:
        """As `rows`, for one part of what `in_chunks` gives."""
        features = self._features(series, list(self.by_name))
        durations = series.lengths.double() / self.typical_length
        return {name: view.rows(features[name].path, durations) for name, view in self.by_name.items()}

    def _features(self, series: PaddedPaths, names: Sequence[str]) -> dict[str, Features]:
        series = series[:]  # without the padding that only other series needed
        plain = compute_features(series, _named(names, of_shape=False), self.banks, self.typical_length)
        shape = compute_features(shapes_of(series), _named(names, of_shape=True), self.shape_banks, self.typical_length)
        return plain | shape


def _named(names: Sequence[str], *, of_shape: bool) -> list[str]:
    return [name for name in names if VIEWS[name].of_shape == of_shape]


def _shapes(series: RaggedPaths) -> RaggedPaths:
    chunks = in_chunks(series)
    return chunks.join_paths([RaggedPaths.from_padded(shapes_of(chunk)) for chunk in chunks])


def _clock(durations: Tensor, points: int) -> Tensor:
    """`(n, points, 1)` times that rise evenly, to 1 for a typical series. A very long one ends only a little later."""
    ends = (1 + durations).log2()
    return (ends[:, None] * torch.arange(1, points + 1) / points)[..., None]
