"""The likelihood of a series as fractional Gaussian noise, exact and approximate, as a function of H."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from scipy import fft
from scipy.optimize import minimize_scalar

from gpsig.kernels.fractional import noise_autocovariance
from gpsig.runtime.compiling import compiled, helper

# Minus the log-likelihood of H, less a constant, with the variance at its best value.
Cost: TypeAlias = Callable[[float], float]

LOWEST_HURST = 0.001
HIGHEST_HURST = 0.999
HURST_TOLERANCE = 1e-5
END_OF_RANGE = 2 * LOWEST_HURST  # an estimate this near to 0 or 1 would have gone further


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


def fit_hurst(cost: Cost, lowest: float = LOWEST_HURST) -> HurstFit:
    """The least cost for H from `lowest` up."""
    best = minimize_scalar(cost, bounds=(lowest, HIGHEST_HURST), method="bounded", options={"xatol": HURST_TOLERANCE})
    return HurstFit(float(best.x), float(best.fun))


def exact_cost(values: np.ndarray, *, unknown_mean: bool, patterns: Sequence[np.ndarray] = ()) -> Cost:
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


def whittle_cost(values: np.ndarray, *, short_memory: bool = False) -> Cost:
    """The debiased Whittle likelihood, which compares the periodogram with its exact expectation at this length.

    With `short_memory`, the noise drives the likeliest autoregression of order 1.
    """
    count = len(values)
    periodogram = np.abs(fft.rfft(values)[1:]) ** 2  # leaving out frequency 0 removes the mean

    def cost(hurst: float) -> float:
        expected = expected_periodogram(count, hurst, count)[1:]
        ratios = periodogram / expected
        best_variance = ratios.mean()
        if short_memory:
            lag_one = np.average(np.cos(2 * np.pi * fft.rfftfreq(count)[1:]), weights=ratios)
            best_variance *= max(1 - lag_one**2, np.finfo(float).eps)
        return float(np.log(expected).sum() + len(expected) * np.log(best_variance))

    return cost


def expected_periodogram(count: int, hurst: float, size: int) -> np.ndarray:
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
