"""The view of a series' power at each frequency. It runs on the CPU, and has no gradient."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpsig.data.padded import PaddedPaths
from gpsig.data.resampling import bin_means

SPECTRUM = "spectrum"
BANDS = 64
TAPER_SLOPE = 10  # the taper rises over the first tenth of a series, and falls over the last
LEAST_POWER = 1e-6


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
