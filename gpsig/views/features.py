"""The short path that each view makes of a series, before it is standardised."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.data.padded import PaddedPaths
from gpsig.views.patterns import Bank
from gpsig.views.pooling import Pooled, Statistic, pool
from gpsig.views.table import VIEWS, View, windows_needed

BANDS = 8  # at most, in one view; there must be one for each time scale of the patterns


class Features(NamedTuple):
    """One view of some series.

    Attributes:
        path: `(n, points, features)`.
        channels: `(features, k)`, the series' channels behind each feature.
        bands: `(features,)`. Features of one band, such as a lag or a time scale, have one learned scale.
    """

    path: Tensor
    channels: Tensor
    bands: Tensor


def compute_features(
    series: PaddedPaths, names: Sequence[str], banks: Sequence[Bank], typical_length: int
) -> dict[str, Features]:
    """The named views of `series`, as it is. Their sizes depend only on the typical length and on the channels."""
    needed = windows_needed(names)
    pools = [pool(bank, series, needed) for bank in banks] if needed else []
    features = {}
    for name in names:
        view = VIEWS[name]
        if isinstance(view.source, Pooled):
            each_bank = [statistics[view.source] for statistics in pools]
            features[name] = _from_patterns(view, view.source.statistic, each_bank, banks)
        else:
            features[name] = _from_summary(view.source(series, typical_length))
    return features


def _from_summary(summary: Tensor) -> Features:
    """From `(n, points, parts, channels)`. Neighbouring parts are in one band."""
    parts, channels = summary.shape[2:]
    band_of_part = torch.arange(parts) * min(parts, BANDS) // parts
    return Features(
        path=summary.flatten(2),
        channels=torch.arange(channels).repeat(parts)[:, None],
        bands=band_of_part.repeat_interleave(channels),
    )


def _from_patterns(view: View, statistic: Statistic, each_bank: list[Tensor], banks: Sequence[Bank]) -> Features:
    """From each bank's `(n, windows, features)` statistic. A bank is a band."""
    features_in_bank = each_bank[0].shape[2]
    features_of_pattern = features_in_bank // len(banks[0].pattern_channels)
    channels = torch.cat([bank.pattern_channels.repeat(features_of_pattern, 1) for bank in banks])
    bands = torch.arange(len(banks)).repeat_interleave(features_in_bank)

    kept = slice(None, None, view.thinning)
    path = _merge_windows(torch.cat(each_bank, dim=2)[..., kept], view, statistic)
    if view.compress is not None:
        path = view.compress(path)
    return Features(path, channels[kept], bands[kept])


def _merge_windows(pooled: Tensor, view: View, statistic: Statistic) -> Tensor:
    """From `(n, a multiple of the view's windows, features)` to a point for each of the view's own."""
    grouped = pooled.unflatten(1, (view.windows, -1))
    if statistic is Statistic.MAXIMUM:
        maxima = grouped.amax(2)
        return maxima.cummax(1).values if view.running else maxima
    means = grouped.mean(2)
    windows_so_far = torch.arange(1, view.windows + 1)[:, None]
    return means.cumsum(1) / windows_so_far if view.running else means
