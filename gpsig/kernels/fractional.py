"""Fractional Brownian motion and its increments, fractional Gaussian noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor

from gpsig.gp.constraints import checked, register_prior, set_constrained
from gpsig.runtime.options import check_number

# A lag that is within rounding of one step counts as one step. The allowance, in steps, is kept between these.
LEAST_ALLOWANCE = 1e-7
MOST_ALLOWANCE = 1e-2
LONG_LAG = 2  # steps, past which the noise's plain formula starts to cancel


class _HurstKernel(Kernel):
    """A kernel with a learned Hurst exponent."""

    def __init__(
        self,
        hurst: float | Tensor = 0.5,
        *,
        hurst_prior: Prior | None = None,
        hurst_constraint: Interval | None = None,
        batch_shape: Sequence[int] | None = None,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        super().__init__(batch_shape=torch.Size(batch_shape or ()), active_dims=active_dims)
        constraint = hurst_constraint or Interval(0.0, 1.0)
        if (constraint.lower_bound < 0).any() or (constraint.upper_bound > 1).any():
            raise ValueError(f"hurst_constraint must lie within (0, 1), got {constraint}.")
        self.register_parameter("raw_hurst", torch.nn.Parameter(torch.zeros(self.batch_shape)))
        self.register_constraint("raw_hurst", constraint)
        if hurst_prior is not None:
            register_prior(self, "hurst_prior", hurst_prior, "hurst")
        self.hurst = hurst

    @property
    def hurst(self) -> Tensor:
        """The Hurst exponent, a tensor of shape `batch_shape`."""
        return self.raw_hurst_constraint.transform(self.raw_hurst)

    @hurst.setter
    def hurst(self, value: float | Tensor) -> None:
        set_constrained(self, "hurst", checked("hurst", value, below=1))

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Tensor:
        """The `(..., n, m)` Gram as a plain tensor or, with `diag`, the `(..., n)` values of matching points."""
        hurst = self.hurst
        dtype = torch.promote_types(x1.dtype, hurst.dtype)
        if last_dim_is_batch:
            x1 = x1.mT[..., None]
            x2 = x2.mT[..., None]
            hurst = hurst[..., None]
        if diag:
            one_by_one = self._gram(x1[..., None, :], x2[..., None, :], hurst[..., None, None, None])
            return one_by_one[..., 0, 0].to(dtype)
        return self._gram(x1, x2, hurst[..., None, None]).to(dtype)

    def _gram(self, x1: Tensor, x2: Tensor, hurst: Tensor) -> Tensor:
        """`(..., n, m)` in float64, from points `(..., n, d)` and `(..., m, d)`, and `hurst` as `(..., 1, 1)`."""
        raise NotImplementedError


class FractionalBrownianKernel(_HurstKernel):
    """The covariance of fractional Brownian motion, which starts from 0 at the origin.

        k(x, y) = (‖x‖²ᴴ + ‖y‖²ᴴ − ‖x − y‖²ᴴ) / 2.

    H = 1/2 is Brownian motion, and a smaller H is rougher. The process looks the same at every scale, so it has no
    lengthscale: wrap it in a `ScaleKernel`.

    Called on points `(..., n, d)` and `(..., m, d)`, it gives their `(..., n, m)` Gram as a lazy tensor.

    Args:
        hurst: The starting value of the learned Hurst exponent H, strictly between 0 and 1.
        hurst_prior: A prior on H.
        hurst_constraint: A narrower range for H.
        batch_shape: The shape of a batch of kernels.
        active_dims: The input dimensions that the kernel reads.

    Raises:
        ValueError: If H, or its constraint, is not between 0 and 1.

    Examples:
        Brownian motion's covariance is the earlier of two times.

        >>> import gpsig
        >>> import torch
        >>> times = torch.tensor([[1.0], [2.0], [3.0]])
        >>> gpsig.FractionalBrownianKernel(0.5)(times).to_dense().tolist()
        [[1.0, 1.0, 1.0], [1.0, 2.0, 2.0], [1.0, 2.0, 3.0]]
    """

    def _gram(self, x1: Tensor, x2: Tensor, hurst: Tensor) -> Tensor:
        x1 = x1.double()
        x2 = x2.double()
        exponent = 2 * hurst.double()
        origin = x1.new_zeros(1, x1.shape[-1])

        def variogram(a: Tensor, b: Tensor) -> Tensor:
            # A matrix product would put identical points 1e-8 apart, and a small power of that is far from 0.
            return _power(torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist"), exponent)

        return (variogram(x1, origin) + variogram(origin, x2) - variogram(x1, x2)) / 2


class FractionalNoiseKernel(_HurstKernel):
    """The covariance of fractional Gaussian noise: fractional Brownian motion's increments, scaled to variance 1.

        k(x, y) = (|τ + 1|²ᴴ − 2 |τ|²ᴴ + |τ − 1|²ᴴ) / 2,    τ = (x − y) / step.

    At whole lags H = 1/2 is white noise. Above 1/2 the noise has long memory: k falls off as τ²ᴴ⁻², too slowly to
    sum. Over several input dimensions the kernel is the product of one such factor for each.

    Called on points `(..., n, d)` and `(..., m, d)`, it gives their `(..., n, m)` Gram as a lazy tensor.

    Args:
        hurst: The starting value of the learned Hurst exponent H, strictly between 0 and 1.
        step: The span of time that each increment covers, usually the spacing of the series.
        hurst_prior: A prior on H.
        hurst_constraint: A narrower range for H.
        batch_shape: The shape of a batch of kernels.
        active_dims: The input dimensions that the kernel reads.

    Raises:
        ValueError: If H, or its constraint, is not between 0 and 1, or the step is not positive.

    Examples:
        Neighbouring values have correlation 2²ᴴ⁻¹ − 1, which is negative below H = 1/2.

        >>> import gpsig
        >>> import torch
        >>> times = torch.tensor([[0.0], [1.0]])
        >>> for hurst in (0.25, 0.75):
        ...     gram = gpsig.FractionalNoiseKernel(hurst)(times).to_dense()
        ...     print(f"{gram[0, 1]:.3f}")
        -0.293
        0.414
    """

    is_stationary = True

    def __init__(
        self,
        hurst: float | Tensor = 0.5,
        *,
        step: float = 1.0,
        hurst_prior: Prior | None = None,
        hurst_constraint: Interval | None = None,
        batch_shape: Sequence[int] | None = None,
        active_dims: Sequence[int] | None = None,
    ) -> None:
        super().__init__(
            hurst,
            hurst_prior=hurst_prior,
            hurst_constraint=hurst_constraint,
            batch_shape=batch_shape,
            active_dims=active_dims,
        )
        self.step = check_number("step", step, above=0)

    def _gram(self, x1: Tensor, x2: Tensor, hurst: Tensor) -> Tensor:
        epsilon = torch.finfo(x1.dtype).eps if x1.is_floating_point() else 0.0
        rows = x1.double()[..., :, None, :]
        columns = x2.double()[..., None, :, :]
        gram = torch.ones_like(hurst, dtype=torch.float64)
        for row_times, column_times in zip(rows.unbind(-1), columns.unbind(-1), strict=True):
            lag = (row_times - column_times).abs() / self.step
            # k has a cusp at one step: with H = 0.1, missing it by a rounding error of 1e-16 would move k by 3e-4.
            rounding = epsilon * (row_times.abs() + column_times.abs()) / self.step
            is_one_step = (lag - 1).abs() <= rounding.clamp(LEAST_ALLOWANCE, MOST_ALLOWANCE)
            gram = gram * noise_autocovariance(torch.where(is_one_step, 1.0, lag), hurst.double())
        return gram


def noise_autocovariance(lag: Tensor, hurst: Tensor | float) -> Tensor:
    """The autocovariance of fractional Gaussian noise at lags of 0 or more, accurate however long they are."""
    # Each formula gets only lags at which it is finite, since `where` passes a NaN gradient on from either side.
    short = lag.clamp_max(LONG_LAG)
    long = lag.clamp_min(LONG_LAG)
    at_short = (_power(short + 1, 2 * hurst) + _power((short - 1).abs(), 2 * hurst)) / 2 - _power(short, 2 * hurst)
    # With (1 ± 1/lag)²ᴴ = exp(even ± odd), the second difference needs no subtraction of large numbers.
    even = hurst * torch.log1p(-(long**-2))
    odd = 2 * hurst * torch.atanh(1 / long)
    at_long = long ** (2 * hurst) * (even.expm1() * odd.cosh() + 2 * (odd / 2).sinh() ** 2)
    return torch.where(lag > LONG_LAG, at_long, at_short)


def _power(base: Tensor, exponent: Tensor | float) -> Tensor:
    """`base ** exponent`, with zero gradients in place of infinite ones where the base is 0."""
    is_zero = base == 0
    return (base.masked_fill(is_zero, 1) ** exponent).masked_fill(is_zero, 0)
