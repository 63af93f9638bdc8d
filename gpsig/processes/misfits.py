"""Looks for what fractional noise does not have: a spike, a cycle, a trend, or another roughness at other scales.

Each is a likelihood-ratio test against the fitted noise. A series of increments stands for its motion.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.polynomial import legendre
from scipy import fft
from scipy.special import chdtrc
from scipy.stats import t as student_t

from gpsig.processes.noise_likelihoods import HurstFit, exact_cost, expected_periodogram, fit_hurst, whittle_cost

FALSE_ALARM = 1e-5  # the level of each test
WORTH_A_FIT = 1e-2  # H is fitted again beside a trend only if the trend reaches this level at the old H
MOST_BLOCKS = 1024  # a longer series is searched for slow patterns in block means, which are the same noise
TREND_DEGREES = (1, 3)

FEWEST_TURNS = 2  # a slower cycle is a trend
SLOW_TURNS = 4  # a series that is too smooth for the model mimics a trend, or a cycle of fewer turns
QUICK_TURNS = 128  # from here on, a long series' own periodogram is searched
FINE_PADDING = 8  # frequencies tried for each Fourier frequency
COARSE_PADDING = 2
TRIALS_FOR_EACH_VALUE = 2  # a search of all frequencies is like so many independent tests
NEIGHBOURS = 32  # Fourier frequencies on each side, above which a cycle must stand out

LOWEST_BAND = 8  # Fourier frequencies
TOLERATED_FACTOR = 1.25  # by which a band's power may miss the model's, however long the series
TOLERATED_SHIFT = 0.05  # likewise in H, when short memory is allowed for
UNEVEN_SCALES = (
    "another roughness at short scales than at long ones, as short memory, an irregular cycle, smoothing or "
    "measurement noise gives. For the long scales' H, take block means of noise, or every k-th value of a motion"
)


class Misfit(NamedTuple):
    """Something in a series that the model lacks."""

    finding: str  # what it is, and the cure
    log_p: float  # the logarithm of the chance that the model alone shows as much


def find_misfit(noise: np.ndarray, fit: HurstFit) -> Misfit | None:
    """The plainest sign that `(n,)` values are not the fractional noise that was fitted to them, if there is one."""
    if spike := _spike(noise):
        return spike
    if len(noise) <= MOST_BLOCKS:
        found = find_pattern(noise, fit, fit.cost)
    else:
        # In block means, a quick cycle would pass for a slower one.
        found = _quick_cycle(noise, fit.hurst) or _pattern_in_blocks(noise)
    # A fit at the end of H's range misses at every scale, and has a warning of its own.
    if found is not None or fit.is_at_end:
        return found
    return _uneven_scales(noise, fit.hurst) or _short_memory(noise)


def find_pattern(noise: np.ndarray, fit: HurstFit, rival_cost: float, block: int = 1) -> Misfit | None:
    """A cycle or a trend with which noise, that alone has this `fit`, is far likelier than a model of `rival_cost`.

    That cost is of the density of the values' differences, as `exact_cost` gives it. The values are few enough for
    that, and each stands for `block` of the series'.
    """
    count = len(noise)
    turns, peak, background = _highest_peak(noise, fit.hurst, FEWEST_TURNS, FINE_PADDING)
    trials = TRIALS_FOR_EACH_VALUE * count
    found = []
    if peak > math.log(count):  # as high as chance often takes it
        angles = 2 * np.pi * turns * np.arange(count) / count
        with_cycle = fit_hurst(exact_cost(noise, unknown_mean=True, patterns=[np.cos(angles), np.sin(angles)]))
        if turns >= SLOW_TURNS or not with_cycle.is_too_smooth:
            log_p = _log_p((rival_cost - with_cycle.cost) / background, 2, count) + math.log(trials)
            found.append(Misfit(_cycle(block * count / turns), log_p))

    for degree in TREND_DEGREES:
        polynomials = legendre.legvander(np.linspace(-1, 1, count), degree).T[1:]
        cost = exact_cost(noise, unknown_mean=True, patterns=list(polynomials))
        if _log_p(fit.cost - cost(fit.hurst), degree, count) < math.log(WORTH_A_FIT):
            with_trend = fit_hurst(cost)
            if not with_trend.is_too_smooth:
                finding = "a trend. Subtract a fitted line or curve from the series first"
                found.append(Misfit(finding, _log_p(rival_cost - with_trend.cost, degree, count)))
    return _plainest(found)


def _spike(noise: np.ndarray) -> Misfit | None:
    """One value, or one point of a motion, whose removal would change the correlation of neighbours, and so H."""
    position = int(np.abs(noise - np.median(noise)).argmax())
    is_near = np.abs(np.arange(len(noise)) - position) <= 1
    others = noise[~is_near]
    if others.min() == others.max():
        return None
    ratio = abs(noise[position] - others.mean()) / others.std(ddof=1)
    log_p = math.log(2 * len(noise)) + student_t.logsf(ratio, len(others) - 1)
    without = np.where(is_near, others.mean(), noise)
    with_it, without_it = (np.corrcoef(each[1:], each[:-1])[0, 1] for each in (noise, without))
    if abs(with_it - without_it) < TOLERATED_SHIFT:
        return None
    return _plainest([Misfit(f"a spike near position {position}. Replace it, as by its neighbours' mean", log_p)])


def _pattern_in_blocks(noise: np.ndarray) -> Misfit | None:
    block = math.ceil(len(noise) / MOST_BLOCKS)
    means = noise[: len(noise) // block * block].reshape(-1, block).mean(axis=1)
    if means.min() == means.max():
        return None
    fit = fit_hurst(exact_cost(means, unknown_mean=True))
    return find_pattern(means, fit, fit.cost, block)


def _quick_cycle(noise: np.ndarray, hurst: float) -> Misfit | None:
    turns, peak, background = _highest_peak(noise, hurst, QUICK_TURNS, COARSE_PADDING)
    height = peak / background
    # Each ratio is exponential, but the one at a period of 2 is a single normal number, squared.
    is_last = turns > len(noise) / 2 - 1
    log_p = -height / 2 if is_last else math.log(len(noise)) - height
    return _plainest([Misfit(_cycle(len(noise) / turns), log_p)])


def _highest_peak(noise: np.ndarray, hurst: float, fewest_turns: int, padding: int) -> tuple[float, float, float]:
    """The turns of the cycle that most exceeds the model's power, by what factor, and its neighbours' factor."""
    ratios = _power_ratios(noise, hurst, padding)
    first = fewest_turns * padding
    position = first + int(ratios[first:].argmax())
    reach = NEIGHBOURS * padding
    neighbours = ratios[max(padding, position - reach) : position + reach]
    background = np.median(neighbours) / math.log(2)  # the mean of an exponential, unmoved by the peak
    return position / padding, ratios[position], max(1, background)


def _power_ratios(noise: np.ndarray, hurst: float, padding: int) -> np.ndarray:
    """The periodogram over its expectation, from frequency 0 up, scaled to a mean of 1."""
    size = padding * len(noise)
    ratios = np.abs(fft.rfft(noise - noise.mean(), size)) ** 2 / expected_periodogram(len(noise), hurst, size)
    return ratios / ratios[padding:].mean()


def _uneven_scales(noise: np.ndarray, hurst: float) -> Misfit | None:
    """Compare the power in each octave with the model's."""
    ratios = _power_ratios(noise, hurst, 1)[1 : (len(noise) + 1) // 2]
    octaves = int(math.log2(len(ratios) / LOWEST_BAND))
    if octaves < 1:
        return None
    edges = [len(ratios) >> octave for octave in range(octaves, 0, -1)]
    bands = np.split(ratios, [*edges, len(ratios) * 3 // 4])  # the top octave has half of the data, so it is halved
    powers = np.array([band.mean() for band in bands]).clip(np.finfo(float).tiny)
    excess = powers / powers.clip(1 / TOLERATED_FACTOR, TOLERATED_FACTOR)
    gain = np.dot([len(band) for band in bands], excess - 1 - np.log(excess))
    return _plainest([Misfit(UNEVEN_SCALES, _log_p(gain, len(bands) - 2, len(noise)))])


def _short_memory(noise: np.ndarray) -> Misfit | None:
    """Whether an autoregression explains what H was given the credit for. Octaves show that only in a long series."""
    plain = fit_hurst(whittle_cost(noise))
    with_memory = fit_hurst(whittle_cost(noise, short_memory=True))
    if abs(with_memory.hurst - plain.hurst) < TOLERATED_SHIFT:
        return None
    return _plainest([Misfit(UNEVEN_SCALES, _log_p(plain.cost - with_memory.cost, 1, len(noise)))])


def _log_p(gain: float, terms: int, count: int) -> float:
    """The log-chance that `terms` idle terms gain so much log-likelihood on `count` values."""
    # A short series gains more than χ² says. It has paid for its mean, its variance and H, as well as for the terms.
    statistic = 2 * max(gain, 0) * (count - terms - 3) / count
    chance = chdtrc(terms, statistic)
    return math.log(chance) if chance > 0 else -statistic / 2


def _cycle(period: float) -> str:
    return (
        f"a cycle with a period of about {period:.3g} values. Subtract it from the series first: a fitted sine, or "
        "each season's mean"
    )


def _plainest(found: list[Misfit]) -> Misfit | None:
    significant = [misfit for misfit in found if misfit.log_p < math.log(FALSE_ALARM)]
    return min(significant, key=lambda misfit: misfit.log_p, default=None)
