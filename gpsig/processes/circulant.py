"""Exact draws on an even grid, by embedding the covariance in a circulant matrix that the FFT diagonalises.

The matrix is symmetric, so half of its first row (lags 0 to m) and m + 1 of its 2 m eigenvalues describe it.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from scipy import fft, special
from scipy.sparse.linalg import LinearOperator, cg

from gpsig.errors import NumericalError
from gpsig.kernels.fractional import noise_autocovariance

Autocovariance: TypeAlias = Callable[[np.ndarray], np.ndarray]  # of lags that are counted in steps

KERNEL_ROUNDING = 1e-12  # the accuracy of the Matérn table
NUMBERS_AT_ONCE = 2**22  # draws are made a few at a time
FADE_REACH = 6  # erfc(x) / 2 is 1 to rounding at minus this, and 0 at plus this
PROBED_LAGS = 256

# For fractional Brownian motion
LONGEST_EMBEDDING = 4  # times the grid's length
SMALLEST_EIGENVALUE = 1e-14  # as a fraction of the largest, in the preconditioner
CG_TOLERANCE = 1e-10
CG_ITERATIONS = 200
FAR_FROM_ZERO = 2.0  # beyond this, two neighbouring powers nearly cancel


def embed(autocovariance: Autocovariance, count: int, longest: int) -> np.ndarray | None:
    """The eigenvalues of a positive circulant matrix whose corner is the covariance of `count` grid points.

    The embedding is doubled until it is positive. The result is None if that takes lags beyond `longest`.
    """
    last_lag = fft.next_fast_len(max(count - 1, 1), real=True)
    row = autocovariance(np.arange(last_lag + 1, dtype=float))
    eigenvalues = _positive_eigenvalues(row)
    if eigenvalues is None and _persists(autocovariance, longest, variance=row[0]):
        return None
    while eigenvalues is None and 2 * last_lag <= longest:
        new_lags = np.arange(last_lag + 1, 2 * last_lag + 1, dtype=float)
        row = np.concatenate([row, autocovariance(new_lags)])
        last_lag *= 2
        eigenvalues = _positive_eigenvalues(row)
        if eigenvalues is None:
            eigenvalues = _positive_eigenvalues(_faded(row, count))
    return eigenvalues


def draw(eigenvalues: np.ndarray, count: int, draws: int, rng: np.random.Generator) -> np.ndarray:
    """`(draws, count)` values whose covariance is the corner of the embedding."""
    size = 2 * (len(eigenvalues) - 1)
    amplitudes = np.sqrt(eigenvalues * (size / 2))
    amplitudes[[0, -1]] *= np.sqrt(2)  # these two frequencies have no imaginary part
    values = np.empty((draws, count))
    draws_at_once = max(1, NUMBERS_AT_ONCE // size)
    for first in range(0, draws, draws_at_once):
        block = values[first : first + draws_at_once]
        # Each two real numbers make one complex one.
        spectrum = rng.standard_normal((len(block), 2 * len(amplitudes))).view(np.complex128)
        spectrum *= amplitudes
        block[:] = fft.irfft(spectrum, size, overwrite_x=True)[:, :count]
    return values


def _positive_eigenvalues(row: np.ndarray) -> np.ndarray | None:
    """The eigenvalues, or None if any is negative by more than rounding."""
    eigenvalues = fft.dct(row, type=1)
    # Setting the negative eigenvalues to 0 moves no covariance by more than this.
    largest_change = -np.minimum(eigenvalues, 0).sum() / (len(row) - 1)
    rounding = KERNEL_ROUNDING * row[0] + np.finfo(float).eps * np.linalg.norm(row)
    return np.maximum(eigenvalues, 0) if largest_change <= rounding else None


def _faded(row: np.ndarray, count: int) -> np.ndarray:
    """Lags beyond the grid are ours to choose. Fading them out spares a heavy tail its kink at the far end."""
    fade = special.erfc(np.linspace(-FADE_REACH, FADE_REACH, len(row) - count)) / 2
    return np.concatenate([row[:count], row[count:] * fade])


def _persists(autocovariance: Autocovariance, lag: int, variance: float) -> bool:
    """Whether the covariance is still large near `lag`, as a periodic one is, so that enlarging is of no use."""
    lags = np.geomspace(lag / 2, lag, PROBED_LAGS).round()
    return bool(np.abs(autocovariance(lags)).max() > variance / 2)


# Fractional Brownian motion, from its increments, which are stationary


def draw_motion(hurst: float, start: float, count: int, draws: int, rng: np.random.Generator) -> np.ndarray:
    """`(draws, count)` values of fractional Brownian motion at the times `start`, `start + 1`, and so on."""

    def autocovariance(lags: np.ndarray) -> np.ndarray:
        return noise_autocovariance(torch.from_numpy(lags), hurst).numpy()

    steps = count - 1
    eigenvalues = embed(autocovariance, steps, longest=LONGEST_EMBEDDING * count)
    if eigenvalues is None:  # in exact arithmetic the smallest embedding is always positive
        raise NumericalError(f"hurst={hurst} is too close to 0 or 1 to simulate at {count:,} times.")
    increments = draw(eigenvalues, steps, draws, rng)
    since_start = np.concatenate([np.zeros((draws, 1)), increments.cumsum(axis=1)], axis=1)

    # The motion is 0 at time 0. If the grid misses that time, its first value is drawn given the increments.
    if start.is_integer() and -count < start <= 0:
        position_of_zero = -int(start)
        return since_start - since_start[:, [position_of_zero]]
    weights, variance = _first_value_given_increments(hurst, start, steps, eigenvalues)
    expected_first = increments @ weights[:, None]
    return since_start + expected_first + np.sqrt(variance) * rng.standard_normal((draws, 1))


def _first_value_given_increments(
    hurst: float, start: float, steps: int, eigenvalues: np.ndarray
) -> tuple[np.ndarray, float]:
    """The regression of the value at `start` on the increments after it, and the variance that this leaves."""
    lags = np.arange(steps, dtype=float)
    exponent = 2 * hurst
    with_first_value = (_power_step(start + lags, exponent) - _power_step(lags, exponent)) / 2

    # The corner of the embedding's inverse is nearly the inverse of its corner, so few iterations are needed.
    covariance = _corner(eigenvalues, steps)
    preconditioner = _corner(1 / np.maximum(eigenvalues, SMALLEST_EIGENVALUE * eigenvalues.max()), steps)
    weights, failed = cg(covariance, with_first_value, rtol=CG_TOLERANCE, maxiter=CG_ITERATIONS, M=preconditioner)
    if failed:
        raise NumericalError(f"hurst={hurst} is too close to 0 or 1 for a grid that misses 0. Start the times at 0.")
    variance = abs(start) ** exponent - weights @ with_first_value
    return weights, max(variance, 0.0)


def _corner(eigenvalues: np.ndarray, count: int) -> LinearOperator:
    """The first `count` rows and columns of the circulant matrix that has these eigenvalues."""
    size = 2 * (len(eigenvalues) - 1)

    def multiply(vector: np.ndarray) -> np.ndarray:
        return fft.irfft(eigenvalues * fft.rfft(vector, size), size)[:count]

    return LinearOperator((count, count), multiply, dtype=float)


def _power_step(times: np.ndarray, exponent: float) -> np.ndarray:
    """|t + 1|ᵃ − |t|ᵃ, without cancellation."""
    is_far = np.abs(times) > FAR_FROM_ZERO
    far_times = np.where(is_far, times, FAR_FROM_ZERO)  # the stand-in keeps the unused logarithms finite
    far = np.abs(far_times) ** exponent * np.expm1(exponent * np.log1p(1 / far_times))
    near = np.abs(times + 1) ** exponent - np.abs(times) ** exponent
    return np.where(is_far, far, near)
