"""Views of local patterns: how strongly a series responds to random filters, and to shapes cut from the data.

Averaging a long series down loses its oscillations and its brief events. These responses are taken at full resolution,
on several time scales, and only then pooled. They run on the CPU, and have no gradient.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from gpsig.data.paths import RaggedPaths
from gpsig.data.scaling import WILD_FRACTION
from gpsig.runtime.compiling import compiled
from gpsig.views import loops
from gpsig.views.loops import CLOSENESS, COUNTS, ENERGY, GROUP_SIZE, PEAKS, TAPS, WINS, Banks, Series

BANKS = 8  # time scales, from one step to a typical series' whole length
GROUPS = 5  # of patterns in a bank, each of which reads the same channels
PATTERNS = GROUPS * GROUP_SIZE
THRESHOLDS = 3  # for each filter's counts
CHANNELS_IN_BANK = 16  # at most
CHANNELS_IN_PATTERN = 8  # at most
LEVEL_SPACING = 4  # every so many of the filters for peaks sees the level
SNIPPETS_IN_DILATION = 8  # at most; closer ones would see nearly the same

# The snippets from which a bank takes its scales, its thresholds and its shapes.
SAMPLED_SERIES = 64
SNIPPETS_IN_SERIES = 4
LEAST_SPREAD = 1e-3  # of a filter's responses
FLAT_FRACTION = 0.1  # of the snippets' mean variance, below which one counts as flat
COMPRESSION_OFFSET = 0.01  # keeps the slope of a logarithm or a root finite at 0


class PatternView(NamedTuple):
    """What is kept of the responses: how often they exceed thresholds, their mean size or their maximum.

    For shapes it is the best match, or how often each is the closest of its group.
    """

    statistic: int
    of_slopes: bool = False  # as in `Series`
    of_shape: bool = False  # likewise
    windows: int = 1  # the equal parts of a series that are pooled apart

    @property
    def numbers(self) -> int:
        """How many there are for each bank."""
        return self.windows * PATTERNS * (THRESHOLDS if self.statistic == COUNTS else 1)


_STATISTICS = {
    "counts": PatternView(COUNTS),
    "slope counts": PatternView(COUNTS, of_slopes=True),
    "energy": PatternView(ENERGY),
    "slope energy": PatternView(ENERGY, of_slopes=True),
    "peaks": PatternView(PEAKS),
    "closeness": PatternView(CLOSENESS),
    "wins": PatternView(WINS),
}
PATTERN_VIEWS = (
    {f"running {name}": view for name, view in _STATISTICS.items()}
    | {f"shape {name}": view._replace(of_shape=True) for name, view in _STATISTICS.items()}
    | {f"coarse {name}": _STATISTICS[name]._replace(windows=4) for name in ("peaks", "energy", "slope energy", "wins")}
    | {f"fine {name}": _STATISTICS[name]._replace(windows=12) for name in ("peaks", "energy")}
)


class Patterns(nn.Module):
    """Makes one of `PATTERN_VIEWS`, for series of so many channels. Its buffers are the fields of `Banks`."""

    def __init__(self, name: str, channels: int) -> None:
        super().__init__()
        self.view = PATTERN_VIEWS[name]
        read = min(channels, CHANNELS_IN_BANK)
        for field in ("dilations", "blurs", "strides"):
            self.register_buffer(field, torch.ones(BANKS, dtype=torch.int64))
        self.register_buffer("channels", torch.zeros(BANKS, read, dtype=torch.int64))
        self.register_buffer("flat_variances", torch.ones(BANKS, read, dtype=torch.float64))
        self.register_buffer("filters", torch.zeros(BANKS, read, TAPS + 1, PATTERNS, dtype=torch.float64))
        self.register_buffer("offsets", torch.zeros(BANKS, PATTERNS, dtype=torch.float64))
        self.register_buffer("thresholds", torch.zeros(BANKS, THRESHOLDS, PATTERNS, dtype=torch.float64))

    def draw(self, series: RaggedPaths, generator: np.random.Generator) -> None:
        """Choose patterns that suit these training series."""
        banks = self._banks()
        widest = max(1.0, (int(series.lengths.median()) - 1) / (TAPS - 1))
        banks.dilations[:] = np.geomspace(1, widest, BANKS).round()
        # Blurring every other scale removes noise there, and the rest still see fine detail at long range.
        banks.blurs[1::2] = (banks.dilations[1::2] // 2).clip(min=1)
        # Data with a period often has an even one, which an even stride would always meet in the same phases.
        banks.strides[:] = np.maximum(banks.blurs // 2, banks.dilations // SNIPPETS_IN_DILATION) | 1
        banks.channels[:] = generator.random((BANKS, series.channels)).argsort()[:, :CHANNELS_IN_BANK]

        snippets = self._sample_snippets(series, banks, generator)
        is_read = _draw_channels(banks.channels.shape[1], generator)
        if self.view.statistic in (CLOSENESS, WINS):
            _set_shapes(banks, snippets, is_read)
        else:
            _draw_filters(banks, snippets, is_read, generator, see_level=self.view.statistic == PEAKS)
        for buffer, values in zip(self.buffers(), banks, strict=True):
            buffer.copy_(torch.from_numpy(values))

    def forward(self, series: RaggedPaths) -> Tensor:
        """`(n, BANKS, numbers)`, for series on the CPU."""
        view = self.view
        banks = self._banks()
        shape = (len(series), BANKS, view.windows, view.numbers // view.windows)
        pooled = np.full(shape, -np.inf if view.statistic in (PEAKS, CLOSENESS) else 0.0)
        compiled(loops.pool)(self._seen(series, banks), banks, view.statistic, np.empty((4, PATTERNS)), pooled)
        # These statistics are skewed.
        if view.statistic == ENERGY:
            pooled = np.log(pooled + COMPRESSION_OFFSET)
        elif view.statistic in (CLOSENESS, WINS):
            pooled = np.sqrt(abs(pooled) + COMPRESSION_OFFSET)
        return torch.from_numpy(pooled).flatten(2)

    def _banks(self) -> Banks:
        arrays = (buffer.numpy(force=True) for buffer in self._buffers.values() if buffer is not None)
        return Banks(*(each if each.dtype.kind == "i" else each.astype(np.float64, copy=False) for each in arrays))

    def _seen(self, series: RaggedPaths, banks: Banks) -> Series:
        margin = int((TAPS // 2 * banks.dilations + banks.blurs).max())
        totals = np.empty((series.channels, series.longest + 2 * margin + 1))
        points, starts, lengths = (part.contiguous().numpy() for part in (series.points, series.starts, series.lengths))
        return Series(points, starts, lengths, self.view.of_shape, self.view.of_slopes, margin, totals)

    def _sample_snippets(self, series: RaggedPaths, banks: Banks, generator: np.random.Generator) -> np.ndarray:
        """`(BANKS, count, read, TAPS)`, in random order."""
        sample = series[torch.from_numpy(np.resize(generator.permutation(len(series)), SAMPLED_SERIES))]
        fractions = generator.random((BANKS, SAMPLED_SERIES, SNIPPETS_IN_SERIES))
        centres = (fractions * sample.lengths.numpy()[:, None]).astype(np.int64)
        snippets = np.empty((*centres.shape, banks.channels.shape[1], TAPS))
        compiled(loops.cut_snippets)(self._seen(sample, banks), banks, centres, snippets)
        return generator.permutation(snippets.reshape(BANKS, -1, *snippets.shape[3:]), axis=1)


def _draw_channels(read: int, generator: np.random.Generator) -> np.ndarray:
    """`(BANKS, read, PATTERNS)`: whether each pattern reads each channel. Most read few."""
    counts = ((min(read, CHANNELS_IN_PATTERN) + 1) ** generator.random((BANKS, 1, GROUPS))).astype(np.int64)
    ranks = generator.random((BANKS, read, GROUPS)).argsort(1)
    return np.tile(ranks < counts, GROUP_SIZE)


def _draw_filters(
    banks: Banks, snippets: np.ndarray, is_read: np.ndarray, generator: np.random.Generator, *, see_level: bool
) -> None:
    """Each is one filter in time, applied to a mixture of channels, and scaled to give responses of unit spread."""
    in_time = generator.normal(size=(BANKS, 1, TAPS, PATTERNS))
    in_time -= in_time.mean(2, keepdims=True)
    if see_level:
        in_time[..., ::LEVEL_SPACING] += generator.normal(size=(BANKS, 1, 1, PATTERNS // LEVEL_SPACING))
    filters = in_time * (generator.normal(size=is_read.shape) * is_read)[:, :, None]
    count = snippets.shape[1]
    responses = np.sort(snippets.reshape(BANKS, count, -1) @ filters.reshape(BANKS, -1, PATTERNS), axis=1)
    spreads = np.sqrt(_usual_mean((responses - responses[:, [count // 2]]) ** 2))[:, None] + LEAST_SPREAD
    banks.filters[:, :, :TAPS] = filters / spreads[:, None]

    # A threshold is a random quantile from each equal part of the responses.
    fractions = (np.arange(THRESHOLDS)[:, None] + generator.random(banks.thresholds.shape)) / THRESHOLDS
    banks.thresholds[:] = np.take_along_axis(responses, (fractions * count).astype(np.int64), 1) / spreads


def _set_shapes(banks: Banks, snippets: np.ndarray, is_read: np.ndarray) -> None:
    """The first snippets become the shapes. A response is −(a − b)² = 2ab − a² − b², averaged over what is read."""
    centred = snippets - snippets.mean(-1, keepdims=True)
    variances = (centred**2).mean(-1)
    banks.flat_variances[:] = FLAT_FRACTION * _usual_mean(variances) + LEAST_SPREAD**2
    shapes = centred[:, :PATTERNS] / np.sqrt(variances[:, :PATTERNS] + banks.flat_variances[:, None])[..., None]
    shapes = np.moveaxis(shapes, 1, -1)
    weights = is_read / is_read.sum(1, keepdims=True) / TAPS
    banks.filters[:, :, :TAPS] = 2 * shapes * weights[:, :, None]
    banks.filters[:, :, TAPS] = -weights
    banks.offsets[:] = -((shapes**2).sum(2) * weights).sum(1)


def _usual_mean(sizes: np.ndarray) -> np.ndarray:
    """The mean along the second axis, in which the few greatest count no more than the next, since they may be wild."""
    ordered = np.sort(sizes, axis=1)
    return np.minimum(ordered, ordered[:, [int((1 - WILD_FRACTION) * sizes.shape[1])]]).mean(1)
