"""Draws from a Gaussian process, by the fastest exact method for each term of its kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from gpsig.data.clean import like, precision, read_points
from gpsig.data.typing import Numbers
from gpsig.kernels import FractionalBrownianKernel
from gpsig.kernels.tree import Branch, Operation, leaves, reads_every_column
from gpsig.processes import circulant
from gpsig.processes.covariance import AnyKernel, gram, in_float64, paired
from gpsig.runtime.memory import require_memory
from gpsig.runtime.options import check_integer

BYTES_FOR_EACH_VALUE = 32  # four float64 copies of the draws are alive at once

# How long an embedding may grow, as a multiple of the grid: while a Cholesky factor could take over, and when not.
LONGEST_WITH_FALLBACK = 64
LONGEST_WITHOUT_FALLBACK = 4
AFFORDABLE_LAG = 2**25  # with no fallback, it may always grow this far

STATIONARITY_POINTS = 10_000  # the most at which a kernel's claim to be stationary is tested
STATIONARITY_TOLERANCE = 1e-6  # of the variance

FEWEST_TIMES = 3  # that make a grid
SPARSEST = 8  # a grid may have this many points for each time that is on it
# As fractions of a step: the least and the most that is put down to rounding, and how far a running sum may drift.
LEAST_ROUNDING = 1e-9
MOST_ROUNDING = 0.25
MOST_DRIFT = 1e-4

DENSE_LIMIT = 10_000  # the most points whose whole covariance is factorised
DENSE_COPIES = 4  # matrices of that size that are alive at once
LOW_RANK = 200  # for more points, the covariance must have a lower rank than this
PROBE_POINTS = 5 * LOW_RANK  # about this many show whether it may
EXPLAINED = 1e-13  # a point is explained once this fraction of its variance is left
INDEFINITE = 1e-5  # far more than rounding, even in kernels whose distances come from a matrix product


def sample(
    kernel: AnyKernel, times: Numbers, *, n_samples: int | None = None, seed: int | np.random.Generator | None = None
) -> np.ndarray | Tensor:
    """Draw from the zero-mean Gaussian process that has this kernel, exactly up to rounding.

    Each draw is normal with the covariance `K[i, j] = kernel(times[i], times[j])`. On an even grid, with or without
    gaps, stationary kernels and fractional Brownian motion use circulant embedding and the FFT. Anything else uses a
    pivoted Cholesky factor with no jitter, for up to 10,000 distinct times, or for any number if the kernel has low
    rank, as linear and periodic ones do. Each term of a sum takes its own route.

    Args:
        kernel: A GPyTorch kernel, or a function from tensors `(..., n, d)` and `(..., m, d)` to their Gram.
        times: `(n,)` numbers in any order, or `(n, d)` points, such as packed paths for a `SignatureKernel`.
        n_samples: The number of independent draws. By default there is one, with no leading axis.
        seed: An integer or a NumPy generator. By default every call differs.

    Returns:
        `(n,)` or `(n_samples, n)` values: an array, or a tensor if `times` is one. They are float32 if `times` is.

    Raises:
        ValueError: If the kernel is not positive semi-definite, or no exact method can take so many times.
        MemoryError: If the draws would not fit in memory.

    Examples:
        Brownian motion is 0 at time 0, and its variance at time t is t:

        >>> from gpsig import FractionalBrownianKernel
        >>> from gpsig.processes import sample
        >>> draws = sample(FractionalBrownianKernel(0.5), [0, 1, 2, 3], n_samples=5000, seed=0)
        >>> draws.shape, draws.var(axis=0).round().tolist()
        ((5000, 4), [0.0, 1.0, 2.0, 3.0])
    """
    draws = 1 if n_samples is None else check_integer("n_samples", n_samples, least=1)
    kernel = in_float64(kernel)
    given = read_points(times, "times")
    rng = np.random.default_rng(seed)
    job = f"Drawing {draws:,} samples at {len(given):,} times"
    require_memory(BYTES_FOR_EACH_VALUE * draws * len(given), torch.device("cpu"), job, "Draw fewer at once.")

    points, positions = _distinct(given)
    grid = _find_lattice(points, precision(times))
    values = np.zeros((draws, len(points)))
    for weight, term in _terms(kernel):
        values += math.sqrt(weight) * _draw_term(term, points, grid, draws, rng)
    values = values[:, positions]
    return like(values[0] if n_samples is None else values, times)


def _distinct(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct `(n, d)` points, sorted, and the position among those of each one that was given."""
    # NumPy sorts plain numbers much faster than rows of one number.
    axis = 0 if points.shape[1] > 1 else None
    distinct, positions = np.unique(points, axis=axis, return_inverse=True)
    return distinct.reshape(len(distinct), -1), positions.ravel()


def _terms(kernel: AnyKernel) -> Iterator[tuple[float, AnyKernel]]:
    """The kernel as a weighted sum. Independent draws of its terms add up to a draw of the whole."""

    def is_sum_or_scale(branch: Branch) -> bool:
        return branch.operation is not Operation.PRODUCT and reads_every_column(branch)

    for term, branches in leaves(kernel, opens=is_sum_or_scale):
        scales = [branch.kernel.outputscale.item() for branch in branches if branch.operation is Operation.SCALE]
        yield math.prod(scales), term


def _draw_term(
    kernel: AnyKernel, points: np.ndarray, grid: _Lattice | None, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """`(draws, n)` values, by the first method that applies."""
    if grid is not None and type(kernel) is FractionalBrownianKernel:
        hurst = kernel.hurst.item()
        # If 0 is among the times, counting the steps to it gives a whole number, where dividing might not.
        positions_of_zero = grid.positions[points[:, 0] == 0]
        start = float(-positions_of_zero[0] if len(positions_of_zero) else points[0, 0] / grid.step)
        on_unit_steps = circulant.draw_motion(hurst, start, grid.size, draws, rng)
        return grid.step**hurst * on_unit_steps[:, grid.positions]  # the motion is self-similar
    if grid is not None and _is_stationary(kernel, points):
        eigenvalues = _embed_on_grid(kernel, grid)
        if eigenvalues is not None:
            return circulant.draw(eigenvalues, grid.size, draws, rng)[:, grid.positions]
    root = _square_root(kernel, points)
    return rng.standard_normal((draws, len(root))) @ root


# Times on an even grid, for the FFT


class _Lattice(NamedTuple):
    """An even grid that starts at the first time and ends at the last. It may have points at which there is no time."""

    step: float
    positions: np.ndarray  # for each time, the number of steps from the first

    @property
    def size(self) -> int:
        """The number of points on the grid."""
        return int(self.positions[-1]) + 1


def _find_lattice(points: np.ndarray, epsilon: float) -> _Lattice | None:
    """The even grid that sorted, distinct `(n, d)` points lie on, up to their relative rounding error `epsilon`."""
    if points.shape[1] > 1 or len(points) < FEWEST_TIMES:
        return None
    times = points[:, 0]
    elapsed = times - times[0]
    gaps = np.diff(times)
    if elapsed[-1] > SPARSEST * len(times) * gaps.min():
        return None

    steps_in_gap = np.rint(gaps / gaps.min()).astype(int)
    positions = np.concatenate([[0], steps_in_gap.cumsum()])
    step = float(elapsed[-1] / positions[-1])
    errors = elapsed - step * positions

    rounding = np.clip(2 * epsilon * np.abs(times).max(), LEAST_ROUNDING * step, MOST_ROUNDING * step)
    gaps_are_even = np.abs(np.diff(errors)).max() <= 2 * rounding
    # Times made by a running sum are each a rounding error from the last, and so drift a little further.
    stays_on_grid = np.abs(errors).max() <= max(rounding, MOST_DRIFT * step)
    return _Lattice(step, positions) if gaps_are_even and stays_on_grid else None


def _is_stationary(kernel: AnyKernel, points: np.ndarray) -> bool:
    """GPyTorch says so of every kernel that has a lengthscale, so also check that shifting pairs changes nothing."""
    if not getattr(kernel, "is_stationary", False):
        return False
    tested = points[:: 1 + len(points) // STATIONARITY_POINTS]
    # Each point is paired with itself, with its mirror image, and with its neighbour.
    partners = [tested, tested[::-1], np.roll(tested, 1)]
    x = np.tile(tested, (len(partners), 1))
    y = np.concatenate(partners)
    shifted_to_zero = paired(kernel, np.zeros_like(x), np.abs(y - x))
    variance = shifted_to_zero[0]
    return np.allclose(paired(kernel, x, y), shifted_to_zero, rtol=0, atol=STATIONARITY_TOLERANCE * variance)


def _embed_on_grid(kernel: AnyKernel, grid: _Lattice) -> np.ndarray | None:
    def autocovariance(lags: np.ndarray) -> np.ndarray:
        return paired(kernel, np.zeros((len(lags), 1)), grid.step * lags[:, None])

    if len(grid.positions) <= DENSE_LIMIT:
        longest = LONGEST_WITH_FALLBACK * grid.size
    else:
        longest = max(AFFORDABLE_LAG, LONGEST_WITHOUT_FALLBACK * grid.size)
    return circulant.embed(autocovariance, grid.size, longest)


# Square roots of any covariance. Pivoting copes with singular matrices, so no jitter is added


def _square_root(kernel: AnyKernel, points: np.ndarray) -> np.ndarray:
    """A `(rank, n)` matrix R such that RᵀR is the covariance of the `(n, d)` points."""
    count = len(points)
    if count <= DENSE_LIMIT:
        _require_rows(DENSE_COPIES * count, count)
        return _dense_root(gram(kernel, points, points))

    probe = points[:: count // PROBE_POINTS]
    probe_rank = len(_dense_root(gram(kernel, probe, probe)))
    if probe_rank < LOW_RANK:
        _require_rows(LOW_RANK, count)
        root = _low_rank_root(kernel, points)
        if root is not None:
            return root
    raise ValueError(
        f"Cannot sample this kernel exactly at {count:,} times: the limit without the FFT is {DENSE_LIMIT:,}. The FFT "
        "needs evenly spaced times, and fractional Brownian motion or a stationary kernel that dies away within "
        "some 30 million steps. Use fewer times, an even grid or a shorter lengthscale."
    )


def _dense_root(covariance: np.ndarray) -> np.ndarray:
    # Factorising the correlation holds each point to its own variance, however much larger another's is.
    scales = _scales(covariance.diagonal())
    correlation = covariance / scales / scales[:, None]
    factor, pivots, rank, _ = dpstrf(correlation, tol=EXPLAINED)
    permutation = pivots - 1  # LAPACK counts from 1
    root = np.triu(factor[:rank])

    unpivoted = permutation[rank:]
    explained = root[:, rank:].T @ root[:, rank:]
    _check_explained(correlation[np.ix_(unpivoted, unpivoted)] - explained)
    return root[:, np.argsort(permutation)] * scales


def _low_rank_root(kernel: AnyKernel, points: np.ndarray) -> np.ndarray | None:
    """The same factorisation, from only the rows of the covariance that it pivots on. None if the rank is not low."""
    variances = paired(kernel, points, points)
    scales = _scales(variances)
    unexplained = variances / scales**2
    root = np.empty((LOW_RANK, len(points)))
    tolerance = EXPLAINED
    for rank in range(LOW_RANK):
        pivot = unexplained.argmax()
        if unexplained[pivot] <= tolerance:
            _check_explained(unexplained)
            return root[:rank] * scales
        correlations = gram(kernel, points[[pivot]], points)[0] / (scales[pivot] * scales)
        explained = root[:rank, pivot] @ root[:rank]
        root[rank] = (correlations - explained) / np.sqrt(unexplained[pivot])
        unexplained -= root[rank] ** 2
        # A negative variance shows how large the kernel's rounding is.
        tolerance = max(tolerance, -2 * unexplained.min())
    return None


def _scales(variances: np.ndarray) -> np.ndarray:
    """Standard deviations that can be divided by."""
    return np.sqrt(np.where(variances == 0, 1.0, np.abs(variances)))


def _check_explained(residual: np.ndarray) -> None:
    if np.abs(residual).max(initial=0) > INDEFINITE:
        raise ValueError("The kernel is not positive semi-definite at these times, so no process has it as covariance.")


def _require_rows(rows: int, count: int) -> None:
    """Refuse a job whose float64 rows, each with a number for `count` points, would not fit in memory."""
    needed = torch.float64.itemsize * rows * count
    require_memory(needed, torch.device("cpu"), f"Sampling at {count:,} times without the FFT", "Use fewer times.")
