"""Local patterns at one time scale: how strongly a series responds to random filters and to shapes from the data.

Thinning a long series loses its oscillations and its short events. These responses are taken at full resolution,
and only then pooled over a few windows, which gives short paths that keep both.

A pattern is compared with *snippets* of a series: `TAPS` points, evenly spaced.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpsig.data.padded import PaddedPaths

TAPS = 9


class Patterns(IntEnum):
    """The four sets of patterns in a bank. The first three are positions in `Bank.filters`."""

    VALUES = 0  # filters whose weights sum to zero, which makes them blind to a series' level
    SLOPES = 1  # the same, applied to the series' slopes
    LEVELS = 2  # filters of which some do see the level
    SHAPES = 3  # snippets of the training series, without their level and their size


@dataclass(frozen=True)
class Bank:
    """The patterns of one time scale.

    Attributes:
        dilation: The steps between two taps.
        blur: The steps that each tap averages.
        stride: The steps between two snippets.
        channels: The series' channels that the bank reads. The tensors below count only these.
        pattern_channels: `(patterns, k)`, the series' channels that each pattern reads, with repeats.
        filters: `(3, channels * TAPS, patterns)`, scaled to give responses of unit spread.
        thresholds: `(3, thresholds, patterns)`, quantiles of those responses.
        flat_variance: `(channels, 1)`. A snippet with less variance than this counts as flat.
        shapes: `(channels * TAPS, patterns)`.
        channel_weights: `(channels, patterns)`, each channel's weight in the distance to a shape.
    """

    dilation: int
    blur: int
    stride: int
    channels: Tensor
    pattern_channels: Tensor
    filters: Tensor
    thresholds: Tensor
    flat_variance: Tensor
    shapes: Tensor
    channel_weights: Tensor

    def snippets(self, series: PaddedPaths) -> Tensor:
        """`(n, snippets, channels, TAPS)`, centred on every `stride`-th point of series that have the bank's channels.

        The snippets overlap in memory, so they take no more than the series do.
        """
        span = self.dilation * (TAPS - 1) + 1
        return blurred(series, self.dilation, self.blur).unfold(1, span, self.stride)[..., :: self.dilation]

    def respond(self, snippets: Tensor, patterns: Patterns) -> Tensor:
        """`(n, snippets, patterns)`: each filter's output, or minus the mean squared distance to each shape."""
        if patterns is not Patterns.SHAPES:
            return snippets.flatten(2) @ self.filters[patterns]
        # -(a - b)² = 2ab - a² - b², and the first two terms are one matrix product.
        own_shapes = as_shapes(snippets, self.flat_variance)
        weights = self.channel_weights / TAPS
        weighted_shapes = self.shapes * weights.repeat_interleave(TAPS, dim=0)
        terms = torch.cat([2 * own_shapes.flatten(2), -own_shapes.square().sum(3)], dim=2)
        factors = torch.cat([weighted_shapes, weights])
        return (terms @ factors).sub_((weighted_shapes * self.shapes).sum(0))


def blurred(series: PaddedPaths, dilation: int, blur: int) -> Tensor:
    """A moving average over `blur` steps, extended at both ends so that a snippet can be centred on every point."""
    reach = dilation * (TAPS // 2)
    margins = (reach + blur // 2, reach + (blur - 1) // 2)
    extended = pad(series.points.mT, margins, "replicate").mT
    if blur == 1:
        return extended
    integral = pad(extended.cumsum(1), (0, 0, 1, 0))
    return (integral[:, blur:] - integral[:, :-blur]) / blur


def as_shapes(snippets: Tensor, flat_variance: Tensor) -> Tensor:
    """`(..., channels, TAPS)` snippets without their level and their size. Flat ones stay flat."""
    centred = snippets - snippets.mean(-1, keepdim=True)
    variance = centred.square().mean(-1, keepdim=True)
    return centred * (variance + flat_variance).rsqrt()
