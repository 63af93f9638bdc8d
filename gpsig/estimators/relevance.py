"""What predictions owe to each channel, found by letting pairs of series swap it."""

import torch
from torch import Tensor

from gpsig.data.ragged import RaggedPaths
from gpsig.data.resampling import stretch
from gpsig.estimators.fitted import Fitted

LEAST_PATHS = 3  # one pair, and one path to predict it from
MOST_CONTEXT = 384  # training paths behind the predictions that measure relevance

MOST_PAIRS = 32
PATHS_FOR_EACH_PAIR = 6  # so that two thirds of the paths are left to predict from
PREDICTIONS = 2048  # over all channels; more channels mean fewer pairs
LEAST_PAIRS = 4  # however many channels there are

PATHS_AT_ONCE = 256
NUMBERS_AT_ONCE = 2**22
LEAST_CHANGE = 1e-30  # so that channels that all change nothing are equally relevant


def channel_relevance(fitted: Fitted) -> Tensor:
    """`(channels,)`: each one's share of the squared change in predictions when pairs of series swap it."""
    series = fitted.series
    channels = series.channels
    if channels == 1 or len(series) < LEAST_PATHS:
        return torch.full((channels,), 1 / channels, dtype=torch.float64)

    pairs = _count_pairs(len(series), channels)
    first_probe = len(series) - 2 * pairs
    # The pairs are left out of the GP that predicts them, which would otherwise recognise them by their noise.
    context = _conditioned_on_first(fitted, min(MOST_CONTEXT, first_probe))
    # Partners are alike in length, so that stretching one to the other's changes little.
    positions = first_probe + series.lengths[first_probe:].argsort(stable=True)
    probes = series[positions]
    covariates = fitted.observations.covariates[positions]
    partner_positions = torch.arange(len(probes)).reshape(pairs, 2).flip(1).flatten()
    partners = stretch(probes[partner_positions], probes.lengths)

    unchanged = context.predict(probes, covariates).mean
    channels_at_once = max(1, min(PATHS_AT_ONCE // len(probes), NUMBERS_AT_ONCE // probes.points.numel()))
    each_group = []
    for group in torch.arange(channels).split(channels_at_once):
        changed = context.predict(_with_each_swapped(probes, partners, group), covariates.repeat(len(group), 1)).mean
        differences = changed.unflatten(0, (len(group), len(probes))) - unchanged
        each_group.append(differences.square().sum((1, 2)))
    changes = torch.cat(each_group) + LEAST_CHANGE
    return changes / changes.sum()


def _count_pairs(paths: int, channels: int) -> int:
    affordable = max(LEAST_PAIRS, PREDICTIONS // channels // 2)
    return max(1, min(paths // PATHS_FOR_EACH_PAIR, MOST_PAIRS, affordable))


def _conditioned_on_first(fitted: Fitted, count: int) -> Fitted:
    """An exact GP with the same kernel, which knows only the first `count` series."""
    first = slice(count)
    return Fitted.exact(fitted.prior, fitted.series[first], fitted.inputs.part(first), fitted.observations[first])


def _with_each_swapped(probes: RaggedPaths, partners: RaggedPaths, channels: Tensor) -> RaggedPaths:
    """A copy of all the probes for each of `channels`, in which that channel is the partner's."""
    is_swapped = torch.arange(probes.channels) == channels[:, None, None]
    points = torch.where(is_swapped, partners.points, probes.points)
    return RaggedPaths(points.flatten(0, 1), probes.lengths.repeat(len(channels)))
