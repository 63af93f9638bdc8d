"""The last step of a default kernel's features: from a path to its views. It is not public."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, fields
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from gpsig.data.clocks import step_clock, with_clock
from gpsig.data.padded import PaddedPaths
from gpsig.data.ragged import RaggedPaths
from gpsig.data.scaling import evenly_spaced, without_wild_reach
from gpsig.runtime.constants import indices
from gpsig.runtime.devices import cpu_by_default, read_once
from gpsig.runtime.memo import Memo
from gpsig.transforms.features import Thinning
from gpsig.views import curves
from gpsig.views.curves import CURVE_VIEWS, Curves
from gpsig.views.grid import Grid
from gpsig.views.patterns import Patterns
from gpsig.views.spectrum import SPECTRUM, spectrum
from gpsig.views.table import Family, families_of, points_in_header

# A number that varies less than this is faded out, not magnified: its changes are as likely to be rounding.
FAINT_SPREAD = 1e-3  # of a standardised channel
FAINT_VARIANCE = 0.01  # of the median in its view
TAME_DEVIATIONS = 8.0  # beyond so many, a number levels off towards twice as many
SCALING_PATHS = 512  # from which the numbers are standardised
_LARGEST = 1e100  # of a standardised value; products of two must not overflow
_TINY = 1e-24  # under a root, which would have no slope at 0
_NUMBERS_AT_ONCE = 2**15  # of the paths


class Describing(nn.Module):
    """Makes each standardised path into a *description*, which is a path too, and so travels wherever one can.

    Its first points are a header that holds numbers: how far the path falls short of the shortest in training, how
    far each view lies beyond the range that is followed, and then each `Family` of views, with a spread of about 1
    among the training paths. The path follows, averaged down.

    Args:
        names: The views'.
        channels: Those of the paths, with any time.
        time_channel: Its position. Without one, the step number is the time.
        timed: Whether that time is the user's own, and so may be uneven.
        length: The most points that the path keeps, or None for all.
    """

    spans: Tensor
    shortest: Tensor
    longest: Tensor
    typical_length: Tensor
    owners: Tensor
    grid_settings: Tensor
    centres: Tensor
    gains: Tensor

    def __init__(
        self, names: Sequence[str], channels: int, time_channel: int | None, timed: bool, length: int | None
    ) -> None:
        super().__init__()
        self.names = list(names)
        self.channels = channels
        self.time_channel = time_channel
        self.timed = timed
        self.length = length
        self.value_channels = max(1, channels - (time_channel is not None))
        self.families = families_of(names, self.value_channels)
        self.header = points_in_header(self.families, channels)
        self.patterns = nn.ModuleList(Patterns(name, self.value_channels) for name in self.families[1].names)
        self.thinning = nn.Identity() if length is None else Thinning(length)
        self._reads_series = SPECTRUM in names or len(self.patterns) > 0
        self._memo = Memo()

        width = sum(family.width for family in self.families)
        self.register_buffer("spans", torch.ones(curves.SPANS, dtype=torch.float64))
        self.register_buffer("shortest", torch.zeros((), dtype=torch.float64))
        self.register_buffer("longest", torch.tensor(2))
        self.register_buffer("typical_length", torch.tensor(1))
        self.register_buffer("grid_settings", torch.ones(len(fields(Grid)), dtype=torch.float64))
        self.register_buffer("centres", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("gains", torch.ones(width, dtype=torch.float64))
        self.register_buffer("owners", _owners(self.families), persistent=False)
        self.register_load_state_dict_pre_hook(_forget)

    @property
    def grid(self) -> Grid | None:
        """That onto which uneven times are brought, if any view needs an even series."""
        return Grid(*self.grid_settings.tolist()) if self.timed and self._reads_series else None

    @torch.no_grad()
    def learn(self, paths: RaggedPaths, seed: int) -> Describing:
        """Take the scales from training paths, and draw the patterns."""
        self.to(paths.points.device)
        chunks = paths.chunks(most_numbers=_NUMBERS_AT_ONCE)
        clocks = [self._curves(chunk.points).times for chunk in chunks]
        waits = torch.cat([times.diff().flatten() for times in clocks])
        durations = torch.cat([times[:, -1] for times in clocks])
        if (waits > 0).any():
            self.spans = curves.spans_between(waits[waits > 0].median(), durations.median())
        self.shortest = durations.min()
        self.longest.fill_(max(2, paths.longest))
        if self._reads_series:
            self._learn_series(paths, np.random.default_rng(seed))

        sample = paths[evenly_spaced(len(paths), SCALING_PATHS)].chunks(most_numbers=_NUMBERS_AT_ONCE)
        numbers = without_wild_reach(sample.join([self._read(chunk.points)[:, 1:] for chunk in sample]))
        variances, self.centres = torch.var_mean(numbers, dim=0, correction=0)
        self.gains = variances.sqrt() / (variances + FAINT_VARIANCE * self._view_medians(variances) + FAINT_SPREAD**2)
        return self

    def forward(self, paths: Tensor) -> Tensor:
        """From `(..., length, channels)` to `(..., header + at most self.length, channels)`."""
        is_differentiated = paths.requires_grad and torch.is_grad_enabled()
        if is_differentiated and self._reads_series:
            raise ValueError(
                "The spectrum and the views of patterns have no gradient in the path. Leave them out of views, or "
                "give paths that need no gradient, and no transform that learns."
            )
        # A GP's training paths come again with each call. On a card, comparing them would make the host wait.
        if is_differentiated or not paths.is_cpu or paths.shape[:-2].numel() == 1:
            return self._described(paths)
        return self._memo.recall(
            paths.dtype, torch.is_inference_mode_enabled(), (paths,), lambda: self._described(paths)
        )

    def extra_repr(self) -> str:
        return ", ".join(self.names)

    def _described(self, paths: Tensor) -> Tensor:
        at_once = max(1, _NUMBERS_AT_ONCE // paths.shape[-2:].numel())
        headers = []
        for chunk in paths.reshape(-1, *paths.shape[-2:]).split(at_once):
            shortfall, numbers = self._read(chunk).tensor_split([1], dim=1)
            headers.append(torch.cat([shortfall, *self._tamed((numbers - self.centres) * self.gains)], 1).to(paths))
        header = torch.cat(headers)
        header = pad(header, (0, self.header * self.channels - header.shape[1]))
        return torch.cat([header.view(*paths.shape[:-2], self.header, self.channels), self._outlines(paths)], -2)

    def _tamed(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each view's excess, and the values as they level off far from 0.

        So a wild value makes no wild prediction. But a model has seldom seen an excess, which makes it unsure.
        """
        excess = (values.abs() / TAME_DEVIATIONS).clamp_min(1)
        counts = indices([size * family.groups for family in self.families for size in family.sizes], like=values)
        squares = values.new_zeros(len(values), len(counts)).index_add(1, self.owners, excess.log().square())
        return TAME_DEVIATIONS * (squares / counts + _TINY).sqrt(), values / excess * (2 - 1 / excess)

    def _outlines(self, paths: Tensor) -> Tensor:
        """Uneven times give way to even ones, so that it does not matter how densely a curve was logged."""
        if not self.timed or self.length is None:
            return self.thinning(paths)
        length = min(self.length, *read_once(self.longest))
        points = paths.double().clamp(-_LARGEST, _LARGEST)
        return Curves(points, points[..., self.time_channel]).outline(length).to(paths)

    def _read(self, paths: Tensor) -> Tensor:
        """The header of `(n, length, channels)` paths, with its numbers not yet standardised."""
        of_channels, _ = self.families
        lines = self._curves(paths)
        step = lines.spans[0]
        parts = [((self.shortest + step) / (lines.duration + step)).log().clamp_min(0)]
        views = [CURVE_VIEWS[name].read(lines) for name in of_channels.names if name != SPECTRUM]
        patterns: list[Tensor] = []
        if self._reads_series:
            power, patterns = self._read_series(paths)
            views += [each.to(paths.device) for each in power]
        if views:
            # Channel c is in group c mod groups.
            filled = pad(torch.cat(views, 1), (0, -self.value_channels % of_channels.groups))
            parts.append(filled.unflatten(2, (-1, of_channels.groups)).movedim(-1, 1).flatten(1))
        if patterns:
            parts.append(torch.cat(patterns, 2).flatten(1).to(paths.device))
        return torch.cat(parts, 1)

    def _curves(self, paths: Tensor) -> Curves:
        return Curves(*self._values_and_times(paths), self.spans.double())

    def _values_and_times(self, paths: Tensor) -> tuple[Tensor, Tensor]:
        # Means are differences of running totals, which would leave float32 few digits.
        paths = paths.double().clamp(-_LARGEST, _LARGEST)
        if self.time_channel is None:
            return paths, step_clock(PaddedPaths.from_repeats(paths)).expand(paths.shape[:-1])
        before, times, after = paths.tensor_split([self.time_channel, self.time_channel + 1], dim=-1)
        return torch.cat([before, after], -1) if self.channels > 1 else times, times[..., 0]

    def _view_medians(self, values: Tensor) -> Tensor:
        """For each of a header's numbers, the median of the values of its view."""
        views = range(int(self.owners.max()) + 1)
        return torch.stack([values[self.owners == view].quantile(0.5) for view in views])[self.owners]

    # The views of an even series, which are made on the CPU

    def _time_first(self, paths: Tensor) -> RaggedPaths:
        paths = paths.cpu()
        points = with_clock(*self._values_and_times(paths), first=True)
        return RaggedPaths.from_padded(PaddedPaths.from_repeats(paths).with_points(points))

    def _series(self, timed: RaggedPaths) -> RaggedPaths:
        grid = self.grid
        return timed.with_points(timed.points[:, 1:].contiguous()) if grid is None else grid.resample(timed)

    @cpu_by_default
    def _learn_series(self, paths: RaggedPaths, generator: np.random.Generator) -> None:
        chunks = paths.chunks()
        timed = chunks.join_paths([self._time_first(chunk.points) for chunk in chunks])
        if self.timed:
            self.grid_settings.copy_(torch.tensor(astuple(Grid.learn(timed)), dtype=torch.float64))
        series = self._series(timed)
        self.typical_length.copy_(series.lengths.median())
        for patterns in self.patterns:
            patterns.draw(series, generator)  # type: ignore[operator]

    @cpu_by_default
    def _read_series(self, paths: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The spectrum, if it is among the views, and each view of patterns."""
        series = self._series(self._time_first(paths.detach()))
        power = [spectrum(series.padded(), int(self.typical_length))] if SPECTRUM in self.names else []
        return power, [patterns(series) for patterns in self.patterns]


def _owners(families: Sequence[Family]) -> Tensor:
    """For each number of the families, its view's position among all the views."""
    positions = count()
    in_group = [
        [view for size, view in zip(each.sizes, positions, strict=False) for _ in range(size)] for each in families
    ]
    return torch.tensor(
        [view for family, views in zip(families, in_group, strict=True) for view in views * family.groups]
    )


def _forget(describing: Describing, *others: object) -> None:
    describing._memo.clear()
