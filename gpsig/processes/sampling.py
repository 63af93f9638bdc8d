"""Draws from a Gaussian process, by the fastest exact method for each term of its kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from gpsig.data.series import like, precision, read_points
from gpsig.data.typing import Numbers
from gpsig.kernels import FractionalBrownianKernel
from gpsig.kernels.tree import Branch, Operation, leaves, reads_every_column
from gpsig.processes import cholesky, circulant
from gpsig.processes.grids import Grid, find_grid
from gpsig.processes.kernel_values import AnyKernel, in_float64, paired
from gpsig.processes.motion import draw_motion
from gpsig.runtime.memory import require_memory
from gpsig.runtime.options import check_integer

BYTES_FOR_EACH_VALUE = 32  # four float64 copies of the draws are alive at once

# How long an embedding may grow, as a multiple of the grid: while a Cholesky factor could take over, and when not.
LONGEST_WITH_FALLBACK = 64
LONGEST_WITHOUT_FALLBACK = 4
AFFORDABLE_LAG = 2**25  # with no fallback, it may always grow this far

STATIONARITY_POINTS = 10_000  # the most at which a kernel's claim to be stationary is tested
STATIONARITY_TOLERANCE = 1e-6  # of the variance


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
    grid = find_grid(points, precision(times))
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
    kernel: AnyKernel, points: np.ndarray, grid: Grid | None, draws: int, rng: np.random.Generator
) -> np.ndarray:
    """`(draws, n)` values, by the first method that applies."""
    if grid is not None and type(kernel) is FractionalBrownianKernel:
        return _draw_motion_on_grid(kernel.hurst.item(), points[:, 0], grid, draws, rng)
    if grid is not None and _is_stationary(kernel, points):
        eigenvalues = _embed_on_grid(kernel, grid)
        if eigenvalues is not None:
            return circulant.draw(eigenvalues, grid.size, draws, rng)[:, grid.positions]
    root = cholesky.square_root(kernel, points)
    return rng.standard_normal((draws, len(root))) @ root


def _draw_motion_on_grid(
    hurst: float, times: np.ndarray, grid: Grid, draws: int, rng: np.random.Generator
) -> np.ndarray:
    # If 0 is among the times, counting the steps to it gives a whole number, where dividing might not.
    positions_of_zero = grid.positions[times == 0]
    start = float(-positions_of_zero[0] if len(positions_of_zero) else times[0] / grid.step)
    on_unit_steps = draw_motion(hurst, start, grid.size, draws, rng)
    return grid.step**hurst * on_unit_steps[:, grid.positions]  # the motion is self-similar


def _embed_on_grid(kernel: AnyKernel, grid: Grid) -> np.ndarray | None:
    def autocovariance(lags: np.ndarray) -> np.ndarray:
        return paired(kernel, np.zeros((len(lags), 1)), grid.step * lags[:, None])

    if len(grid.positions) <= cholesky.DENSE_LIMIT:
        longest = LONGEST_WITH_FALLBACK * grid.size
    else:
        longest = max(AFFORDABLE_LAG, LONGEST_WITHOUT_FALLBACK * grid.size)
    return circulant.embed(autocovariance, grid.size, longest)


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
