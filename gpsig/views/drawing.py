"""Drawing banks of random patterns that suit the training series."""

import numpy as np
import torch
from torch import Tensor

from gpsig.data.ragged import RaggedPaths
from gpsig.views.loops import GROUP_SIZE
from gpsig.views.patterns import TAPS, Bank, Patterns, as_shapes, blurred
from gpsig.views.series import slopes

TIME_SCALES = 8  # at most
CHANNELS_IN_BANK = 32  # at most
CHANNELS_IN_PATTERN = 8  # at most
SAMPLED_SNIPPETS = 1024  # from which a bank takes its thresholds and its shapes
FILTER_SETS = 3  # all of `Patterns` but the shapes
THRESHOLDS = 3  # for each filter
LEVEL_SPACING = 4  # every so many of the `LEVELS` filters sees the level
LEAST_SPREAD = 1e-6  # of a filter's responses
FLAT_FRACTION = 0.1  # of the snippets' mean variance, below which one counts as flat
LEAST_FLAT_VARIANCE = 1e-9


def draw_banks(series: RaggedPaths, patterns: int, stride: int, generator: torch.Generator) -> list[Bank]:
    """A bank for each of a few time scales, from one step to a typical series' whole length.

    Args:
        series: A sample of the training series.
        patterns: About how many patterns of each set to draw, over all banks.
        stride: The least number of steps between two snippets.
        generator: The source of all randomness.
    """
    typical_length = int(series.lengths.median())
    widest = max(1.0, (typical_length - 1) / (TAPS - 1))
    dilations = sorted({round(widest ** (scale / (TIME_SCALES - 1))) for scale in range(TIME_SCALES)})
    groups = max(1, patterns // len(dilations) // GROUP_SIZE)
    banks = []
    for scale, dilation in enumerate(dilations):
        # Blurring every other scale removes noise there, and the rest still see fine detail at long range.
        blur = max(1, dilation // 2) if scale % 2 else 1
        banks.append(_draw_bank(series, dilation, blur, max(stride, blur // 2), groups, generator))
    return banks


def _draw_bank(
    series: RaggedPaths, dilation: int, blur: int, stride: int, groups: int, generator: torch.Generator
) -> Bank:
    patterns = groups * GROUP_SIZE
    channels = _uniform(generator, series.channels).argsort()[:CHANNELS_IN_BANK]
    pattern_channels = _draw_pattern_channels(len(channels), groups, generator)
    reads_channel = torch.zeros(patterns, len(channels), dtype=torch.float64).scatter_(1, pattern_channels, 1.0).T

    series = series.with_points(series.points[:, channels])
    value_snippets, slope_snippets = _draw_snippets(series, dilation, blur, generator)
    filters = _draw_filters(reads_channel, generator)
    responses = torch.stack([value_snippets, slope_snippets, value_snippets]).flatten(2) @ filters
    spread = (responses - responses.mean(1, keepdim=True)).square().mean(1, keepdim=True).sqrt() + LEAST_SPREAD

    flat_variance = FLAT_FRACTION * value_snippets.var(2).mean(0)[:, None] + LEAST_FLAT_VARIANCE
    return Bank(
        dilation=dilation,
        blur=blur,
        stride=stride,
        channels=channels,
        pattern_channels=channels[pattern_channels],
        filters=filters / spread,
        thresholds=_draw_thresholds(responses / spread, generator),
        flat_variance=flat_variance,
        shapes=as_shapes(value_snippets[:patterns], flat_variance).flatten(1).T,
        channel_weights=reads_channel / reads_channel.sum(0),
    )


def _draw_pattern_channels(channels: int, groups: int, generator: torch.Generator) -> Tensor:
    """`(patterns, CHANNELS_IN_PATTERN)`, with repeats. The patterns of a group read the same channels."""
    most = min(channels, CHANNELS_IN_PATTERN)
    counts = ((most + 1) ** _uniform(generator, groups, 1)).long()  # log-uniform, so most groups read few
    permutations = _uniform(generator, groups, channels).argsort(1)
    group_channels = permutations.gather(1, torch.arange(CHANNELS_IN_PATTERN) % counts)
    return group_channels.repeat(GROUP_SIZE, 1)


def _draw_snippets(series: RaggedPaths, dilation: int, blur: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """`(SAMPLED_SNIPPETS, channels, TAPS)` snippets of the values, and of the slopes at the same steps."""
    owners = (_uniform(generator, SAMPLED_SNIPPETS) * len(series)).long()
    centres = (_uniform(generator, SAMPLED_SNIPPETS) * series.lengths[owners]).long()
    taps = centres[:, None] + dilation * torch.arange(TAPS)  # `blurred` starts half a snippet early
    value_snippets = series.points.new_empty(SAMPLED_SNIPPETS, TAPS, series.channels)
    slope_snippets = torch.empty_like(value_snippets)
    chunks = series.chunks()
    for positions, chunk in zip(chunks.positions, chunks, strict=True):
        is_here = torch.isin(owners, positions)
        owners_in_chunk = torch.searchsorted(positions, owners[is_here])[:, None]
        value_snippets[is_here] = blurred(chunk, dilation, blur)[owners_in_chunk, taps[is_here]]
        slope_snippets[is_here] = blurred(slopes(chunk), dilation, blur)[owners_in_chunk, taps[is_here]]
    return value_snippets.mT, slope_snippets.mT


def _draw_filters(reads_channel: Tensor, generator: torch.Generator) -> Tensor:
    """`(FILTER_SETS, channels * TAPS, patterns)`. Each is one filter in time, applied to a mixture of channels."""
    channels, patterns = reads_channel.shape
    in_time = _normal(generator, FILTER_SETS, 1, TAPS, patterns)
    in_time -= in_time.mean(2, keepdim=True)
    in_time[Patterns.LEVELS, ..., ::LEVEL_SPACING] += _normal(generator, patterns // LEVEL_SPACING)
    mixture = _normal(generator, FILTER_SETS, channels, patterns) * reads_channel
    return (in_time * mixture[:, :, None]).flatten(1, 2)


def _draw_thresholds(responses: Tensor, generator: torch.Generator) -> Tensor:
    """`(FILTER_SETS, THRESHOLDS, patterns)`: a random quantile from each equal part of the sorted responses."""
    offsets = _uniform(generator, FILTER_SETS, THRESHOLDS, responses.shape[2])
    fractions = (torch.arange(THRESHOLDS)[:, None] + offsets) / THRESHOLDS
    ranks = (fractions * SAMPLED_SNIPPETS).long()
    ordered = np.sort(responses.mT.contiguous().numpy())  # many times faster than Torch's
    return torch.from_numpy(ordered).mT.gather(1, ranks)


def _uniform(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.rand(shape, generator=generator, dtype=torch.float64)


def _normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float64)
