"""The Hurst exponent by maximum likelihood, and the tests of whether a series fits the model."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.polynomial import legendre
from scipy import fft
from scipy.optimize import minimize_scalar
from scipy.special import chdtrc
from scipy.stats import t as student_t

from gpsig.data.clean import read_series
from gpsig.data.typing import Numbers
from gpsig.kernels.fractional import noise_autocovariance
from gpsig.processes.covariance import near_one, scaled_deviations
from gpsig.runtime.compiling import compiled, helper

Kind: TypeAlias = Literal["noise", "motion"]
# Minus the log-likelihood of H, less a constant, with the variance at its best value.
Cost: TypeAlias = Callable[[float], float]

LOWEST_HURST = 0.001
HIGHEST_HURST = 0.999
HURST_TOLERANCE = 1e-5
END_OF_RANGE = 2 * LOWEST_HURST  # an estimate this near to 0 or 1 would have gone further

SHORTEST = 16
EXACT_LIMIT = 4096  # the exact likelihood takes quadratic time
CURVATURE_STEP = LOWEST_HURST / 2  # so that H stays between 0 and 1
SMOOTHEST_MIMIC = 0.35  # noise with a slow pattern passes for a motion, but only for one as rough as this
DECISIVE_LEAD = math.log(50)  # the log-likelihood by which motion must beat noise
ROUGHEST_MOTION = 0.05  # when the kind is unknown: as H falls to 0, motion turns into white noise
LINE_ROUNDING = 16  # units in the last place by which a straight line's increments may differ

# For an estimate at either end of H's range, by kind.
CURES_IF_SMOOTH = {"motion": "Remove its trend, or difference it", "noise": "Try kind='motion'"}
CURES_IF_ROUGH = {"motion": "Try kind='noise'", "noise": "It may have been differenced once too often"}

# The tests of the fit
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


class _HurstAndError(NamedTuple):
    hurst: float
    standard_error: float


class HurstEstimate(_HurstAndError):
    """What `estimate_hurst` returns: the pair `(hurst, standard_error)`, which also knows the model it belongs to.

    Attributes:
        hurst: The most likely H, between 0 and 1.
        standard_error: Its standard error, or infinity if the likelihood has no peak.
        kind: `"noise"` or `"motion"`.

    Examples:
        >>> import numpy as np
        >>> from gpsig.processes import estimate_hurst
        >>> estimate = estimate_hurst(np.random.default_rng(0).normal(size=500))
        >>> hurst, standard_error = estimate
        >>> estimate.kind, abs(hurst - 0.5) < 3 * standard_error
        ('noise', True)
    """

    kind: Kind

    def __repr__(self) -> str:
        return f"HurstEstimate(hurst={self.hurst:.4f}, standard_error={self.standard_error:.4f}, kind={self.kind!r})"


def estimate_hurst(series: Numbers, *, kind: Kind | None = None, check: bool = True) -> HurstEstimate:
    """Estimate the Hurst exponent H of an evenly spaced series by likelihood.

    Fractional Gaussian noise has the autocorrelation `(|k + 1|²ᴴ − 2|k|²ᴴ + |k − 1|²ᴴ) / 2` at lag k. Its mean, or
    the drift of the motion, and its variance are unknown. Up to 4,096 values the likelihood is exact, and restricted
    so that the unknown mean does not bias H. Beyond that it is the debiased Whittle approximation. The standard error
    comes from the likelihood's curvature. Both hold only if the model is right, so a series with a spike, a cycle,
    a trend, or another roughness at other scales is refused.

    Args:
        series: `(n,)` finite numbers, at least 16 and not all equal: a list, an array, a Series or a tensor. An index
            of times must be sorted.
        kind: `"noise"` for a stationary series, modelled as fractional Gaussian noise, or `"motion"` for a path whose
            increments are such noise. By default the series is noise unless motion is 50 times as likely, with a
            warning if motion is ahead by less. Say which if you know: a short, rough motion looks like noise.
        check: Test the model's fit. Without the test, any series gets the likeliest H, which may mean nothing.

    Returns:
        `(hurst, standard_error)`, with the model that was used as `.kind`.

    Raises:
        ValueError: If the series is too short, has a missing value, is constant or a straight line, or does not fit
            the model. The message says what was found.

    Examples:
        >>> import numpy as np
        >>> from gpsig import FractionalBrownianKernel
        >>> from gpsig.processes import estimate_hurst, sample
        >>> path = sample(FractionalBrownianKernel(0.3), np.arange(1000), seed=0)
        >>> estimate = estimate_hurst(path)
        >>> estimate.kind, round(estimate.hurst, 1), round(estimate.standard_error, 2)
        ('motion', 0.3, 0.02)
    """
    if kind not in ("noise", "motion", None):
        raise ValueError(f"kind must be 'noise', 'motion' or None, got {kind!r}.")
    values = read_series(series)
    deviations = scaled_deviations(values, shortest=SHORTEST)
    is_kind_given = kind is not None
    if kind is None:
        kind = _likelier_kind(_exact_part(deviations))
    if kind == "motion":
        _refuse_straight_line(values)
        increments = np.diff(deviations)
        noise = increments - increments.mean()
    else:
        noise = deviations

    cost = _exact_cost(noise, unknown_mean=True) if len(noise) <= EXACT_LIMIT else _whittle_cost(noise)
    fit = _fit_hurst(cost)
    if check:
        if kind == "motion" and not is_kind_given and fit.hurst < SMOOTHEST_MIMIC:
            _refuse(_pattern_in_noise(_exact_part(deviations)), "noise")
        # A very rough motion that was taken for noise seems to have a trend.
        _refuse(_find_misfit(noise, fit), kind, may_be_motion=kind == "noise" and not is_kind_given)
    if fit.is_at_end:
        warnings.warn(
            f"As fractional {kind}, the series is likeliest at the end of H's range, so the standard error means "
            f"little. {(CURES_IF_SMOOTH if fit.is_too_smooth else CURES_IF_ROUGH)[kind]}.",
            stacklevel=2,
        )
    estimate = HurstEstimate(fit.hurst, _standard_error(cost, fit))
    estimate.kind = kind
    return estimate


def _exact_part(values: np.ndarray) -> np.ndarray:
    """As much of the series as the exact likelihood can take. It must not be constant, so it has the first move."""
    first_move = np.flatnonzero(np.diff(values))[0]
    latest_start = max(0, len(values) - EXACT_LIMIT)
    start = min(first_move, latest_start)
    return values[start : start + EXACT_LIMIT]


def _likelier_kind(part: np.ndarray) -> Kind:
    # Both costs are of the density of the differences, so they can be compared.
    noise = _fit_hurst(_exact_cost(part - part.mean(), unknown_mean=True))
    motion = _fit_hurst(_exact_cost(np.diff(part), unknown_mean=False), lowest=ROUGHEST_MOTION)
    lead_of_motion = noise.cost - motion.cost
    if lead_of_motion > DECISIVE_LEAD:
        return "motion"
    if lead_of_motion > 0:
        warnings.warn(
            f"The series could be fractional noise with H = {noise.hurst:.2f} or fractional Brownian motion with "
            f"H = {motion.hurst:.2f}, and is read as noise. Pass kind='noise' or kind='motion'.",
            stacklevel=3,
        )
    return "noise"


def _pattern_in_noise(part: np.ndarray) -> Misfit | None:
    """A cycle or a trend with which noise is far likelier than motion with a drift."""
    increments = np.diff(part)
    with_drift = _exact_cost(increments, unknown_mean=False, patterns=[np.ones_like(increments)])
    motion = _fit_hurst(with_drift, ROUGHEST_MOTION)
    return _find_pattern(part, _fit_hurst(_exact_cost(part, unknown_mean=True)), motion.cost)


def _refuse(misfit: Misfit | None, kind: Kind, may_be_motion: bool = False) -> None:
    if misfit is not None:
        other_kind = "If it is a path, pass kind='motion'. " if may_be_motion else ""
        raise ValueError(
            f"The series is not fractional {kind}, and H would mislead: it has {misfit.finding}. "
            f"{other_kind}To fit it as it is, pass check=False."
        )


def _refuse_straight_line(values: np.ndarray) -> None:
    """Rounding is in proportion to the values as they were given, and not to their deviations."""
    scaled = near_one(values)
    last_place = np.spacing(np.abs(scaled).max())
    if np.ptp(np.diff(scaled)) <= LINE_ROUNDING * last_place:
        raise ValueError("The series is a straight line: its increments are constant, so it has no roughness.")


def _standard_error(cost: Cost, fit: HurstFit) -> float:
    below = cost(fit.hurst - CURVATURE_STEP)
    above = cost(fit.hurst + CURVATURE_STEP)
    curvature = (below - 2 * fit.cost + above) / CURVATURE_STEP**2
    return 1 / math.sqrt(curvature) if curvature > 0 else math.inf


# The likelihood of a series as fractional Gaussian noise, exact and approximate, as a function of H


class HurstFit(NamedTuple):
    """The likeliest H, and its cost."""

    hurst: float
    cost: float

    @property
    def is_too_smooth(self) -> bool:
        return self.hurst >= 1 - END_OF_RANGE

    @property
    def is_at_end(self) -> bool:
        return self.is_too_smooth or self.hurst <= END_OF_RANGE


def _fit_hurst(cost: Cost, lowest: float = LOWEST_HURST) -> HurstFit:
    """The least cost for H from `lowest` up."""
    best = minimize_scalar(cost, bounds=(lowest, HIGHEST_HURST), method="bounded", options={"xatol": HURST_TOLERANCE})
    return HurstFit(float(best.x), float(best.fun))


def _exact_cost(values: np.ndarray, *, unknown_mean: bool, patterns: Sequence[np.ndarray] = ()) -> Cost:
    """The Gaussian likelihood: restricted to what no mean can change if that is unknown, and else about 0.

    The likeliest multiple of each of the `(n,)` `patterns` is taken out first.
    """
    degrees_of_freedom = len(values) - 1 if unknown_mean else len(values)

    def cost(hurst: float) -> float:
        autocovariance = _autocovariance(len(values), hurst)
        white, white_ones, log_determinant = _whiten(values, autocovariance)
        regressors = [_whiten(pattern, autocovariance)[0] for pattern in patterns]
        if unknown_mean:
            regressors.append(white_ones)
            log_determinant += math.log(white_ones @ white_ones)
        if regressors:
            design = np.stack(regressors, axis=1)
            white -= design @ np.linalg.lstsq(design, white)[0]
        squares = max(white @ white, np.finfo(float).tiny)  # the patterns may leave nothing
        return (log_determinant + degrees_of_freedom * math.log(squares)) / 2

    return cost


def _whittle_cost(values: np.ndarray, *, short_memory: bool = False) -> Cost:
    """The debiased Whittle likelihood, which compares the periodogram with its exact expectation at this length.

    With `short_memory`, the noise drives the likeliest autoregression of order 1.
    """
    count = len(values)
    periodogram = np.abs(fft.rfft(values)[1:]) ** 2  # leaving out frequency 0 removes the mean

    def cost(hurst: float) -> float:
        expected = _expected_periodogram(count, hurst, count)[1:]
        ratios = periodogram / expected
        best_variance = ratios.mean()
        if short_memory:
            lag_one = np.average(np.cos(2 * np.pi * fft.rfftfreq(count)[1:]), weights=ratios)
            best_variance *= max(1 - lag_one**2, np.finfo(float).eps)
        return float(np.log(expected).sum() + len(expected) * np.log(best_variance))

    return cost


def _expected_periodogram(count: int, hurst: float, size: int) -> np.ndarray:
    """That of `count` values of variance 1, padded with zeros to `size`, from frequency 0 up."""
    overlap = 1 - np.arange(count) / count
    one_sided = fft.rfft(overlap * _autocovariance(count, hurst), size).real
    return 2 * one_sided - 1  # each lag counts twice but lag 0, whose autocovariance is 1


def _autocovariance(count: int, hurst: float) -> np.ndarray:
    lags = torch.arange(count, dtype=torch.float64, device="cpu")
    return noise_autocovariance(lags, float(hurst)).numpy()


def _whiten(values: np.ndarray, autocovariance: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """`(n,)` values and a constant 1, each times the inverse of the Cholesky factor; and the log-determinant.

    The covariance is that at lags 0 to n - 1. This takes quadratic time and linear memory.
    """
    white, white_ones, forward, backward = np.empty((4, len(values)))
    log_determinant = compiled(_durbin_levinson)(values, autocovariance, white, white_ones, forward, backward)
    return white, white_ones, log_determinant


def _durbin_levinson(
    values: np.ndarray,
    autocovariance: np.ndarray,
    white: np.ndarray,
    white_ones: np.ndarray,
    forward: np.ndarray,
    backward: np.ndarray,
) -> float:
    """Fill `white` and `white_ones`, and return the log-determinant.

    `forward` and `backward` are room for the weights that predict a value from those before it. They are kept both
    ways round, so that every loop runs forwards.
    """
    count = len(values)
    from_lag_one = autocovariance[1:]
    error_variance = autocovariance[0]
    error_of_one = 1.0
    log_determinant = 0.0
    for t in range(count):
        oldest_first = forward[count - t :]
        newest_first = backward[:t]
        white[t] = (values[t] - _dot(oldest_first, values)) / math.sqrt(error_variance)
        white_ones[t] = error_of_one / math.sqrt(error_variance)
        log_determinant += math.log(error_variance)
        if t + 1 < count:
            partial_correlation = (from_lag_one[t] - _dot(oldest_first, from_lag_one)) / error_variance
            for j in range(t):
                weight = oldest_first[j]
                mirrored = newest_first[j]
                oldest_first[j] = weight - partial_correlation * mirrored
                newest_first[j] = mirrored - partial_correlation * weight
            forward[count - t - 1] = partial_correlation
            backward[t] = partial_correlation
            error_variance *= 1 - partial_correlation**2
            error_of_one *= 1 - partial_correlation
    return log_determinant


@helper(fastmath={"contract", "reassoc"})
def _dot(weights: np.ndarray, values: np.ndarray) -> float:
    """The sum of the weights times as many of the leading values."""
    total = 0.0
    for j in range(len(weights)):
        total += weights[j] * values[j]
    return total


# What fractional noise does not have: a spike, a cycle, a trend, or another roughness at other scales. Each is a
# likelihood-ratio test against the fitted noise. A series of increments stands for its motion.


class Misfit(NamedTuple):
    """Something in a series that the model lacks."""

    finding: str  # what it is, and the cure
    log_p: float  # the logarithm of the chance that the model alone shows as much


def _find_misfit(noise: np.ndarray, fit: HurstFit) -> Misfit | None:
    """The plainest sign that `(n,)` values are not the fractional noise that was fitted to them, if there is one."""
    if spike := _spike(noise):
        return spike
    if len(noise) <= MOST_BLOCKS:
        found = _find_pattern(noise, fit, fit.cost)
    else:
        # In block means, a quick cycle would pass for a slower one.
        found = _quick_cycle(noise, fit.hurst) or _pattern_in_blocks(noise)
    # A fit at the end of H's range misses at every scale, and has a warning of its own.
    if found is not None or fit.is_at_end:
        return found
    return _uneven_scales(noise, fit.hurst) or _short_memory(noise)


def _find_pattern(noise: np.ndarray, fit: HurstFit, rival_cost: float, block: int = 1) -> Misfit | None:
    """A cycle or a trend with which noise, that alone has this `fit`, is far likelier than a model of `rival_cost`.

    That cost is of the density of the values' differences, as `_exact_cost` gives it. The values are few enough for
    that, and each stands for `block` of the series'.
    """
    count = len(noise)
    turns, peak, background = _highest_peak(noise, fit.hurst, FEWEST_TURNS, FINE_PADDING)
    trials = TRIALS_FOR_EACH_VALUE * count
    found = []
    if peak > math.log(count):  # as high as chance often takes it
        angles = 2 * np.pi * turns * np.arange(count) / count
        with_cycle = _fit_hurst(_exact_cost(noise, unknown_mean=True, patterns=[np.cos(angles), np.sin(angles)]))
        if turns >= SLOW_TURNS or not with_cycle.is_too_smooth:
            log_p = _log_p((rival_cost - with_cycle.cost) / background, 2, count) + math.log(trials)
            found.append(Misfit(_cycle(block * count / turns), log_p))

    for degree in TREND_DEGREES:
        polynomials = legendre.legvander(np.linspace(-1, 1, count), degree).T[1:]
        cost = _exact_cost(noise, unknown_mean=True, patterns=list(polynomials))
        if _log_p(fit.cost - cost(fit.hurst), degree, count) < math.log(WORTH_A_FIT):
            with_trend = _fit_hurst(cost)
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
    fit = _fit_hurst(_exact_cost(means, unknown_mean=True))
    return _find_pattern(means, fit, fit.cost, block)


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
    ratios = np.abs(fft.rfft(noise - noise.mean(), size)) ** 2 / _expected_periodogram(len(noise), hurst, size)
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
    plain = _fit_hurst(_whittle_cost(noise))
    with_memory = _fit_hurst(_whittle_cost(noise, short_memory=True))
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
