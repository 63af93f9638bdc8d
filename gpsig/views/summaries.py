"""The features that are computed from a series directly: its outline, its spectrum, its size and the like.

Each function takes series and a typical training series' length, and returns `(n, points, parts, channels)`. The
parts are lags, windows, frequency bands or quantiles. The sizes depend only on the typical length and the channels.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpsig.data.padded import PaddedPaths
from gpsig.data.resampling import bin_means, interpolate, window_means
from gpsig.views.series import level_and_spread, slopes

MOST_NUMBERS = 4096  # in one view of one series: more channels mean fewer points

MOST_OUTLINE_WINDOWS = 24
LEAST_OUTLINE_WINDOWS = 4
SEVERAL_CHANNELS = 8  # from here on, an outline has 3 lags in place of 5
MANY_CHANNELS = 64  # and from here on, 1

MOST_PROFILE_WINDOWS = 96
PROFILE_DISCOUNT = 4  # a profile is one step for the solver, so it may hold this many times `MOST_NUMBERS`

MOST_FREQUENCY_BANDS = 128
TAPER_SLOPE = 10  # the taper rises over the first tenth of a series, and falls over the last
LEAST_POWER = 1e-6

QUANTILES = 8  # from the least value to the greatest
MOST_DIFFERENCES = 2
SPLITS = (1, 2, 4)  # the whole series, its halves and its quarters
MOST_CHANNELS_TO_SPLIT = 24

LAST_STEPS = 4  # in the ending


def outline(series: PaddedPaths, typical_length: int) -> Tensor:
    """Window means, each with its neighbours as lags."""
    return _with_lags(_outline_means(series, typical_length))


def outline_slopes(series: PaddedPaths, typical_length: int) -> Tensor:
    """The differences between the outline's window means, each with its neighbours as lags."""
    return _with_lags(_outline_means(series, typical_length).diff(dim=1))


def profile(series: PaddedPaths, typical_length: int) -> Tensor:
    """The whole series as one point, for data in which timing is exact."""
    wanted = min(typical_length, MOST_PROFILE_WINDOWS)
    windows = _affordable(wanted, numbers_each=series.channels // PROFILE_DISCOUNT + 1)
    return window_means(series, windows)[:, None]


def spectrum(series: PaddedPaths, typical_length: int) -> Tensor:
    """One point: the log power in bands that widen with frequency."""
    power = _power(series, frequencies=typical_length)
    wanted = min(typical_length // 2, MOST_FREQUENCY_BANDS)
    bands = min(typical_length, _affordable(wanted, numbers_each=series.channels))
    # The lowest bands hold two frequencies each. A quadratic term spreads the other frequencies over the higher ones.
    fractions = torch.arange(bands + 1).to(power) / bands
    linear_span = min(2 * bands, typical_length)
    edges = fractions * linear_span + fractions**2 * (typical_length - linear_span)
    band_power = bin_means(power, edges.expand(len(series), -1))
    return (band_power.clamp(min=0) + LEAST_POWER).log()[:, None]


def quantiles(series: PaddedPaths, typical_length: int) -> Tensor:
    """One point: quantiles of the values and of their differences, over the whole series and over parts of it."""
    levels = _affordable(1 + MOST_DIFFERENCES, numbers_each=QUANTILES * series.channels, least=1)
    splits = SPLITS if series.channels <= MOST_CHANNELS_TO_SPLIT else (1,)
    found = []
    for differences in range(levels):
        if differences > 0:
            series = slopes(series)
        for parts in splits:
            found += [_quantiles_of_part(series, part, parts) for part in range(parts)]
    return torch.cat(found, dim=1)[:, None]


def size(series: PaddedPaths, typical_length: int) -> Tensor:
    """One point: the level, the extremes, the spread of the values and of the slopes, and the length, as logarithms."""
    level, spread = level_and_spread(series)
    _, slope_spread = level_and_spread(slopes(series))
    least, greatest = series.points.aminmax(dim=1, keepdim=True)
    length = (series.lengths.double() / typical_length)[:, None, None].expand_as(level)
    signed = torch.cat([level, least, greatest], dim=1).asinh()
    positive = torch.cat([spread, slope_spread, length], dim=1).log()
    return torch.cat([signed, positive], dim=1)[:, None]


def ending(series: PaddedPaths, typical_length: int) -> Tensor:
    """One point: the last few values, from which a forecast starts."""
    steps_back = torch.arange(1, LAST_STEPS + 1, dtype=torch.float64)
    return interpolate(series.points, series.lengths[:, None] - steps_back)[:, None]


def _affordable(wanted: int, *, numbers_each: int, least: int = 2) -> int:
    """How many of the `wanted` items fit in a view."""
    return max(least, min(wanted, MOST_NUMBERS // numbers_each))


def _count_lags(channels: int) -> int:
    if channels < SEVERAL_CHANNELS:
        return 5
    return 3 if channels < MANY_CHANNELS else 1


def _outline_means(series: PaddedPaths, typical_length: int) -> Tensor:
    wanted = min(typical_length, MOST_OUTLINE_WINDOWS)
    numbers_each = _count_lags(series.channels) * series.channels
    return window_means(series, _affordable(wanted, numbers_each=numbers_each, least=LEAST_OUTLINE_WINDOWS))


def _with_lags(path: Tensor) -> Tensor:
    """`(n, points, lags, channels)`: each point between its neighbours. The first and the last point are held."""
    _, points, channels = path.shape
    lags = _count_lags(channels)
    neighbours = torch.arange(points)[:, None] + torch.arange(lags) - lags // 2
    return path[:, neighbours.clamp(0, points - 1)]


def _power(series: PaddedPaths, frequencies: int) -> Tensor:
    """`(n, frequencies, channels)`: the periodogram without frequency 0, averaged over pieces of the series."""
    lengths = series.lengths[:, None, None]
    progress = (series.steps()[:, None] + 0.5) / lengths
    taper = (TAPER_SLOPE * torch.minimum(progress, 1 - progress)).clamp(0, 1)  # it is 0 in the padding
    tapered = (series.points - window_means(series, 1)) * taper
    piece_length = 2 * frequencies
    missing = -tapered.shape[1] % piece_length
    pieces = pad(tapered, (0, 0, 0, missing)).unflatten(1, (-1, piece_length))
    amplitudes = torch.fft.rfft(pieces, dim=2)[:, :, 1:]
    return (amplitudes.real.square() + amplitudes.imag.square()).sum(1) / lengths


def _quantiles_of_part(series: PaddedPaths, part: int, parts: int) -> Tensor:
    """`(n, QUANTILES, channels)`, of one of `parts` equal parts of each series."""
    starts = series.lengths * part // parts
    ends = (series.lengths * (part + 1) + parts - 1) // parts  # rounded up, so that no part is empty
    counts = (ends - starts)[:, None]
    offsets = torch.arange(int(counts.max()))
    steps = starts[:, None] + torch.minimum(offsets, counts - 1)
    values = series.points[torch.arange(len(series))[:, None], steps]
    # Padding takes the greatest value, so that sorting leaves it at the end.
    values = torch.where((offsets < counts)[..., None], values, values.amax(1, keepdim=True))
    ranks = torch.arange(QUANTILES).to(values) * (counts - 1) / (QUANTILES - 1)
    return interpolate(values.sort(1).values, ranks)
