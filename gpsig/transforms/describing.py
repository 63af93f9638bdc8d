"""The last step of a default kernel's features: from a path to its views. It is not public."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple, fields
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from gpsig.data.gaps import GAP, is_gap, may_have
from gpsig.data.paths import PaddedPaths, RaggedPaths, step_clock, with_clock
from gpsig.data.scaling import evenly_spaced, without_wild_reach
from gpsig.runtime.devices import cpu_by_default, indices, read_once
from gpsig.runtime.memo import Memo
from gpsig.transforms.features import Thinning
from gpsig.views import curves
from gpsig.views.curves import CURVE_VIEWS, QUARTERS, Curves, Place, with_ties_spread
from gpsig.views.patterns import Patterns
from gpsig.views.series import SPECTRUM, EvenGrid, spectrum
from gpsig.views.table import Family, families_of, header_widths, points_in_header
from gpsig.views.unknown import UsualCourse

# A number that varies less than this is faded out, not magnified: its changes are as likely to be rounding.
FAINT_SPREAD = 1e-3  # of a standardised channel
FAINT_VARIANCE = 0.01  # of the median in its view
TAME_DEVIATIONS = 8.0  # beyond so many, a number levels off towards twice as many
LEAST_PROBES = 48  # of a curve with uneven times; as many as a usual path has points, if that is more
SCALING_PATHS = 512  # from which the numbers are standardised
_LARGEST = 1e100  # of a standardised value; products of two must not overflow
_TINY = 1e-24  # under a root, which would have no slope at 0
_NUMBERS_AT_ONCE = 2**15  # of the paths


class Seen(NamedTuple):
    """Standardised paths, ready for their views to be read."""

    points: Tensor  # (n, length, channels), with their gaps filled and their tied times spread
    curves: Curves  # of the channels other than the time
    unknown: Tensor | None  # (n, places + quarters, those channels), the share of each that any gaps leave open


class Describing(nn.Module):
    """Makes each standardised path into a *description*, which is a path too, and so travels wherever one can.

    Its first points are a header that holds numbers: how far the path falls short of the shortest in training, how
    far each view lies beyond the range that is followed, how much of each its gaps leave unknown, and then each
    `Family` of views, with a spread of about 1 among the training paths. The path follows, filled, and averaged down
    to any `length`.

    `channels` counts any time. Without a `time_channel`, the step number is the time. If `timed`, the time is the
    user's own, and so may be uneven.
    """

    spans: Tensor
    shortest: Tensor
    longest: Tensor
    typical_length: Tensor
    probes: Tensor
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
        self.course = UsualCourse(self.value_channels)
        self.thinning = nn.Identity() if length is None else Thinning(length)
        self._reads_series = SPECTRUM in names or len(self.patterns) > 0
        self._memo = Memo()

        width = sum(family.width for family in self.families)
        self.register_buffer("spans", torch.ones(curves.SPANS, dtype=torch.float64))
        self.register_buffer("shortest", torch.zeros((), dtype=torch.float64))
        self.register_buffer("longest", torch.tensor(2))
        self.register_buffer("typical_length", torch.tensor(1))
        self.register_buffer("probes", torch.tensor(LEAST_PROBES))
        self.register_buffer("grid_settings", torch.ones(len(fields(EvenGrid)), dtype=torch.float64))
        self.register_buffer("centres", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("gains", torch.ones(width, dtype=torch.float64))
        self.register_buffer("owners", _owners(self.families), persistent=False)
        self.register_load_state_dict_pre_hook(_forget)

    @property
    def grid(self) -> EvenGrid | None:
        """That onto which uneven times are brought, if any view needs an even series."""
        return EvenGrid(*self.grid_settings.tolist()) if self.timed and self._reads_series else None

    @torch.no_grad()
    def learn(self, paths: RaggedPaths, seed: int) -> Describing:
        """Take the scales from training paths, and draw the patterns."""
        self.to(paths.points.device)
        chunks = paths.chunks(most_numbers=_NUMBERS_AT_ONCE)
        clocks = [self._values_and_times(chunk.points)[1] for chunk in chunks]
        waits = torch.cat([times.diff().flatten() for times in clocks])
        if (waits > 0).any():
            duration = torch.cat([times[:, -1] for times in clocks]).median()
            self.spans = curves.spans_between(waits[waits > 0].median(), duration)
        self.shortest = torch.cat([self._spread(chunk.points)[1][:, -1] for chunk in chunks]).min()
        self.longest.fill_(max(2, paths.longest))
        self.probes.fill_(max(LEAST_PROBES, int(paths.lengths.median())))

        sample = paths[evenly_spaced(len(paths), SCALING_PATHS)].chunks(most_numbers=_NUMBERS_AT_ONCE)
        spread = (self._spread(chunk.points) for chunk in sample)
        self.course.learn(torch.cat([UsualCourse.sample(values, is_gap(values), times) for values, times in spread]))
        if self._reads_series:
            self._learn_series(paths, np.random.default_rng(seed))

        read = [self._numbers(self.see(chunk.points)) for chunk in sample]
        numbers, is_known = (torch.cat(parts) for parts in zip(*read, strict=True))
        counts = is_known.sum(0).clamp_min(1)
        numbers = without_wild_reach(numbers.where(is_known, (numbers * is_known).sum(0) / counts))
        self.centres = (numbers * is_known).sum(0) / counts
        variances = ((numbers - self.centres) * is_known).square().sum(0) / counts
        self.gains = variances.sqrt() / (variances + FAINT_VARIANCE * self._view_medians(variances) + FAINT_SPREAD**2)
        return self

    def see(self, paths: Tensor) -> Seen:
        """For `(n, length, channels)` paths."""
        values, times = self._spread(paths)
        gaps = is_gap(values)
        unknown = None
        if may_have(gaps):
            values, open_shares = self.course(values, gaps, times)
            shares = Curves(open_shares, times)
            places = torch.cat([shares.level, open_shares[:, :1], open_shares[:, -1:]], 1)
            unknown = torch.cat([pad(places, (0, 0, 0, 1)), CURVE_VIEWS["quarters"].read(shares)], 1)
        points = values
        if self.time_channel is not None and self.channels > 1:
            clock = paths[:, :1, self.time_channel, None].double() + times[..., None]
            points = torch.cat([values[..., : self.time_channel], clock, values[..., self.time_channel :]], -1)
        probes = read_once(self.probes)[0] if self.timed else None
        lines = Curves(values, times, self.spans.double(), probes, None if unknown is None else gaps)
        return Seen(points, lines, unknown)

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

    def with_and_without(self, paths: Tensor, quarters: Tensor) -> tuple[Tensor, Tensor]:
        """The descriptions of `(n, length, channels)` paths, whole and with one of their quarters not measured."""
        times = self._values_and_times(paths)[1]
        progress = (times / times[:, -1:].clamp_min(_TINY)).round(decimals=6)  # or rounding would decide at the edges
        quarter_of = (QUARTERS * progress).long().clamp_max(QUARTERS - 1)
        is_value = indices([channel != self.time_channel for channel in range(self.channels)], like=paths).bool()
        is_lost = (quarter_of == quarters[:, None])[..., None] & is_value
        return self._described(paths), self._described(paths.masked_fill(is_lost, GAP))

    def extra_repr(self) -> str:
        return ", ".join(self.names)

    def _described(self, paths: Tensor) -> Tensor:
        at_once = max(1, _NUMBERS_AT_ONCE // paths.shape[-2:].numel())
        described = []
        for chunk in paths.reshape(-1, *paths.shape[-2:]).split(at_once):
            seen = self.see(chunk)
            numbers, is_known = self._numbers(seen)
            excess, numbers = self._tamed((numbers - self.centres) * self.gains * is_known)
            step = seen.curves.spans[0]
            shortfall = ((self.shortest + step) / (seen.curves.duration + step)).log().clamp_min(0)
            header = torch.cat([shortfall, excess, self._unknown(seen), numbers], 1)
            header = pad(header, (0, self.header * self.channels - header.shape[1]))
            described.append(torch.cat([header.unflatten(1, (-1, self.channels)), self._outlines(seen)], 1))
        return torch.cat(described).to(paths).view(*paths.shape[:-2], *described[0].shape[1:])

    def _tamed(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Each view's excess, and the values as they level off far from 0.

        So a wild value makes no wild prediction. But a model has seldom seen an excess, which makes it unsure.
        """
        excess = (values.abs() / TAME_DEVIATIONS).clamp_min(1)
        counts = indices([size * family.groups for family in self.families for size in family.sizes], like=values)
        squares = values.new_zeros(len(values), len(counts)).index_add(1, self.owners, excess.log().square())
        return TAME_DEVIATIONS * (squares / counts + _TINY).sqrt(), values / excess * (2 - 1 / excess)

    def _outlines(self, seen: Seen) -> Tensor:
        """Uneven times give way to even ones, so that it does not matter how densely a curve was logged."""
        if not self.timed or self.length is None:
            return self.thinning(seen.points)
        length = min(self.length, *read_once(self.longest))
        return Curves(seen.points, seen.points[..., self.time_channel]).outline(length)

    def _numbers(self, seen: Seen) -> tuple[Tensor, Tensor]:
        """The views' `(n, width)` numbers, not yet standardised, and whether each comes from a measured channel."""
        of_channels, _ = self.families
        lines = seen.curves
        views = [CURVE_VIEWS[name].read(lines) for name in of_channels.names if name != SPECTRUM]
        patterns: list[Tensor] = []
        if self._reads_series:
            power, patterns = self._read_series(seen)
            views += [each.to(lines.values.device) for each in power]
        parts = [self._in_groups(torch.cat(views, 1)).flatten(1)] if views else []
        if patterns:
            parts.append(torch.cat(patterns, 2).flatten(1).to(lines.values.device))
        numbers = torch.cat(parts, 1)
        if lines.gaps is None or not views:
            return numbers, torch.ones_like(numbers, dtype=torch.bool)
        is_absent = lines.gaps.all(1, keepdim=True)
        lacks = [
            (is_absent & (_place(name) != Place.NONE)).expand_as(view)
            for name, view in zip(of_channels.names, views, strict=True)
        ]
        lacking = self._in_groups(torch.cat(lacks, 1)).flatten(1)
        return numbers, ~pad(lacking, (0, numbers.shape[1] - lacking.shape[1]))

    def _unknown(self, seen: Seen) -> Tensor:
        """The share that is unknown of the whole path, of each view of each group, and of each quarter of each."""
        of_channels, _ = self.families
        if seen.unknown is None:
            return seen.points.new_zeros(len(seen.points), sum(header_widths(self.families)[1:3]))
        whole = seen.unknown[:, Place.ALL].mean(1, keepdim=True)
        by_view = seen.unknown[:, indices([int(_place(name)) for name in of_channels.names], like=whole).long()]
        by_group = self._in_groups(torch.cat([by_view, seen.unknown[:, len(Place) :]], 1)).mean(-1).mT.flatten(1)
        return torch.cat([whole, by_group], 1)

    def _in_groups(self, values: Tensor) -> Tensor:
        """From `(n, count, channels)` to `(n, groups, count, channels in a group)`. Channel c is in c mod groups."""
        groups = self.families[0].groups
        return pad(values, (0, -self.value_channels % groups)).unflatten(2, (-1, groups)).movedim(-1, 1)

    def _spread(self, paths: Tensor) -> tuple[Tensor, Tensor]:
        values, times = self._values_and_times(paths)
        if self.timed:
            times = with_ties_spread(times, PaddedPaths.from_repeats(paths).lengths, self.spans[0].double())
        return values, times

    def _values_and_times(self, paths: Tensor) -> tuple[Tensor, Tensor]:
        """The times count from each path's start."""
        # Means are differences of running totals, which would leave float32 few digits.
        paths = paths.double().clamp(-_LARGEST, _LARGEST)
        if self.time_channel is None:
            return paths, step_clock(PaddedPaths.from_repeats(paths)).expand(paths.shape[:-1])
        before, times, after = paths.tensor_split([self.time_channel, self.time_channel + 1], dim=-1)
        return torch.cat([before, after], -1) if self.channels > 1 else times, (times - times[:, :1])[..., 0]

    def _view_medians(self, values: Tensor) -> Tensor:
        """For each of a header's numbers, the median of the values of its view."""
        views = range(int(self.owners.max()) + 1)
        return torch.stack([values[self.owners == view].quantile(0.5) for view in views])[self.owners]

    # The views of an even series, which are made on the CPU

    def _time_first(self, seen: Seen) -> RaggedPaths:
        points = with_clock(seen.curves.values, seen.curves.times, first=True).detach().cpu()
        return RaggedPaths.from_padded(PaddedPaths.from_repeats(points))

    def _series(self, timed: RaggedPaths) -> RaggedPaths:
        grid = self.grid
        return timed.with_points(timed.points[:, 1:].contiguous()) if grid is None else grid.resample(timed)

    @cpu_by_default
    def _learn_series(self, paths: RaggedPaths, generator: np.random.Generator) -> None:
        chunks = paths.chunks(most_numbers=_NUMBERS_AT_ONCE)
        timed = chunks.join_paths([self._time_first(self.see(chunk.points)) for chunk in chunks])
        if self.timed:
            self.grid_settings.copy_(torch.tensor(astuple(EvenGrid.learn(timed)), dtype=torch.float64))
        series = self._series(timed)
        self.typical_length.copy_(series.lengths.median())
        for patterns in self.patterns:
            patterns.draw(series, generator)  # type: ignore[operator]

    @cpu_by_default
    def _read_series(self, seen: Seen) -> tuple[list[Tensor], list[Tensor]]:
        """The spectrum, if it is among the views, and each view of patterns."""
        series = self._series(self._time_first(seen))
        power = [spectrum(series.padded(), int(self.typical_length))] if SPECTRUM in self.names else []
        return power, [patterns(series) for patterns in self.patterns]


def _place(name: str) -> Place:
    return CURVE_VIEWS[name].place if name in CURVE_VIEWS else Place.ALL


def _owners(families: Sequence[Family]) -> Tensor:
    """For each number of the families, its view's position among all the views."""
    owners: list[int] = []
    first = 0
    for family in families:
        in_group = [view for view, size in enumerate(family.sizes, first) for _ in range(size)]
        owners += in_group * family.groups
        first += len(family.sizes)
    return torch.tensor(owners)


def _forget(describing: Describing, *others: object) -> None:
    describing._memo.clear()
