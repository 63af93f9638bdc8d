"""Covariance in theory and as measured."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from typing import TypeAlias

import numpy as np
import torch
from gpytorch.kernels import Kernel
from scipy import fft
from torch import Tensor

from gpsig.data.clean import like, read_series, read_vector
from gpsig.data.scaling import moments
from gpsig.data.typing import Numbers
from gpsig.kernels.tree import dense_gram
from gpsig.runtime.devices import cpu_by_default
from gpsig.runtime.memory import require_memory
from gpsig.runtime.options import check_integer, check_number
from gpsig.solvers.matern import matern_values
from gpsig.solvers.table import RBF_NU

# A GPyTorch kernel, or a function from points `(..., n, d)` and `(..., m, d)` to their Gram `(..., n, m)`.
AnyKernel: TypeAlias = Kernel | Callable[[Tensor, Tensor], Tensor]

PAIRS_AT_ONCE = 2**18  # so that a kernel's temporaries stay small


def matern_covariance_matrix(
    time_series: Numbers, length_scale: float = 1 / 3, nu: float = 3 / 2, variance: float = 1
) -> np.ndarray | Tensor:
    """The matrix whose (i, j) entry is the Matérn kernel of `r = |time_series[i] − time_series[j]|`.

    That is `variance · 2^(1 − ν) / Γ(ν) · z^ν · K_ν(z)`, with `z = √(2ν) r / length_scale` and K the modified Bessel
    function of the second kind. Given times, it is the autocovariance of the Matérn process. Given a series' values,
    it shows where the series resembles itself. Equal values give exactly `variance`. For gradients, use `MaternKernel`.

    Args:
        time_series: `(n,)` finite numbers: a list, an array, a Series or a tensor.
        length_scale: The distance over which the covariance falls.
        nu: The smoothness ν, any positive number. Smaller is rougher, and infinity is the RBF kernel.
        variance: The value on the diagonal.

    Returns:
        An `(n, n)` array, or a tensor if a tensor was given.

    Raises:
        MemoryError: If the matrix would not fit in memory.

    Examples:
        At ν = 1/2 the kernel is `exp(-r / length_scale)`:

        >>> from gpsig.processes import matern_covariance_matrix
        >>> matern_covariance_matrix([0, 1, 2], length_scale=1, nu=0.5).round(3).tolist()
        [[1.0, 0.368, 0.135], [0.368, 1.0, 0.368], [0.135, 0.368, 1.0]]
    """
    length_scale = check_number("length_scale", length_scale, above=0)
    nu = RBF_NU if nu == np.inf else check_number("nu", nu, above=0)
    variance = check_number("variance", variance, above=0)
    points = torch.from_numpy(read_vector(time_series, "time_series"))[:, None]
    needed = points.element_size() * len(points) ** 2
    job = f"The covariance matrix of {len(points):,} values"
    require_memory(needed, points.device, job, "Thin the series. `sample` needs no matrix.")

    matrix = matern_values(points, points, points.new_tensor([[length_scale]]), points.new_tensor(nu), paired=False)
    matrix *= variance
    return like(matrix.numpy(), time_series)


def autocorrelation(series: Numbers, *, max_lag: int | None = None) -> np.ndarray | Tensor:
    """The sample autocorrelation of an evenly spaced series.

    With `d = series - mean`, the value at lag k is `Σ d[t] d[t + k] / Σ d[t]²`. Taking out the mean biases the result
    downwards, noticeably so for a short series with long memory.

    Args:
        series: `(n,)` finite numbers, at least two and not all equal: a list, an array, a Series or a tensor. An index
            of times must be sorted.
        max_lag: The last lag. By default, `n - 1`.

    Returns:
        `(max_lag + 1,)` correlations, from lag 0: an array, or a tensor if a tensor was given.

    Examples:
        >>> from gpsig.processes import autocorrelation
        >>> autocorrelation([1, -1, 1, -1], max_lag=2).round(6).tolist()
        [1.0, -0.75, 0.5]
    """
    deviations = scaled_deviations(read_series(series), shortest=2)
    count = len(deviations)
    max_lag = count - 1 if max_lag is None else check_integer("max_lag", max_lag, least=0)
    if max_lag >= count:
        raise ValueError(
            f"The series is too short for max_lag={max_lag}: its {count} values have lags up to {count - 1}."
        )
    # The FFT's products wrap round. With this many zeros after the series, none that is wanted does.
    size = fft.next_fast_len(count + max_lag, real=True)
    power = np.abs(fft.rfft(deviations, size)) ** 2
    lagged_sums = fft.irfft(power, size)[: max_lag + 1]
    return like(lagged_sums / lagged_sums[0], series)


def scaled_deviations(values: np.ndarray, *, shortest: int) -> np.ndarray:
    """`(n,)` finite values with mean 0 and variance 1. A series that is too short or constant is refused."""
    if len(values) < shortest:
        raise ValueError(f"The series is too short: it has {len(values)} values, and needs at least {shortest}.")
    if values.min() == values.max():
        raise ValueError(f"The series is constant (every value is {values[0]:g}), so it has no correlations.")
    scaled = near_one(values)
    # Far from 0, subtracting one of the values is exact, where their mean would be rounded.
    offsets = torch.from_numpy(scaled - scaled[0])
    return moments(offsets).standardise(offsets).numpy()


def near_one(values: np.ndarray) -> np.ndarray:
    """The values times a power of two, which changes no digit, so that their differences cannot overflow or vanish."""
    _, exponent = np.frexp(np.abs(values).max())
    return np.ldexp(values, -exponent)


# A kernel's values at NumPy points, in float64 on the CPU


def in_float64(kernel: AnyKernel) -> AnyKernel:
    """A user's kernel, checked, as `gram` and `paired` take it. A module is copied, so that theirs stays as it is."""
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            "kernel must be a GPyTorch kernel such as MaternKernel(), or a function of two sets of points, "
            f"not {kernel!r}."
        )
    if isinstance(kernel, Kernel) and kernel.batch_shape:
        raise ValueError(f"The kernel is a batch of shape {tuple(kernel.batch_shape)}. Pass one, such as kernel[0].")
    if isinstance(kernel, torch.nn.Module):
        return deepcopy(kernel).to("cpu", torch.float64)
    return kernel


@cpu_by_default
@torch.no_grad()
def gram(kernel: AnyKernel, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`(n, m)`: the covariances of points `(n, d)` with points `(m, d)`."""
    rows = torch.tensor(x)
    others = torch.tensor(y)
    values = dense_gram(kernel, rows, others) if isinstance(kernel, Kernel) else torch.as_tensor(kernel(rows, others))
    return _checked(values, (len(x), len(y)))


@cpu_by_default
@torch.no_grad()
def paired(kernel: AnyKernel, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`(n,)`: the covariance of each of the `(n, d)` points `x` with its partner in `y`."""
    x_blocks = torch.tensor(x).split(PAIRS_AT_ONCE)
    y_blocks = torch.tensor(y).split(PAIRS_AT_ONCE)
    values = [_paired_block(kernel, rows, others) for rows, others in zip(x_blocks, y_blocks, strict=True)]
    return _checked(torch.cat(values), (len(x),))


def _paired_block(kernel: AnyKernel, rows: Tensor, others: Tensor) -> Tensor:
    if isinstance(kernel, Kernel):
        return dense_gram(kernel, rows, others, diag=True)
    # A function has no diagonal mode, so each pair is a batch member with a 1 x 1 Gram.
    return torch.as_tensor(kernel(rows[:, None], others[:, None])).flatten()


def _checked(values: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape != shape:
        raise ValueError(
            f"The kernel must give one number for each pair of points: {shape}, not {tuple(values.shape)}."
        )
    if not values.isfinite().all():
        raise ValueError("The kernel is not finite at these points. Check its hyperparameters and the points' scale.")
    return values.double().numpy()
