"""The algebra of a Gaussian process: factors, the marginal likelihood and leave-one-out.

The models, the estimators and the optimiser each build their own objective from these and from `priors`.
Throughout, `K` is the covariance of the observations, noise included, and `root` its lower Cholesky factor.
"""

from typing import Any, NamedTuple

import torch
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from gpsig.runtime.postponing import is_postponing, passes

JITTER_TRIES = 6  # each adds ten times as much to the diagonal as the last


def cholesky(matrix: Tensor) -> Tensor:
    """The lower factor, with as much jitter as rounding calls for."""
    if not is_postponing():
        return psd_safe_cholesky(matrix, max_tries=JITTER_TRIES)
    root, failures = torch.linalg.cholesky_ex(matrix)
    passes(failures == 0, all)
    return root


def whiten(root: Tensor, columns: Tensor) -> Tensor:
    """`root⁻¹ columns`. One `root` serves a whole batch without being copied for each member."""
    if root.ndim == 2 and columns.ndim > 2:
        side_by_side = columns.movedim(-2, 0)
        return whiten(root, side_by_side.flatten(1)).reshape(side_by_side.shape).movedim(0, -2)
    return torch.linalg.solve_triangular(root, columns, upper=False)


def unwhiten(root: Tensor, white: Tensor) -> Tensor:
    """`root⁻ᵀ white`, which turns whitened residuals into `K⁻¹ residuals`."""
    return torch.linalg.solve_triangular(root.mT, white, upper=True)


def log_marginal_likelihood(covariance: Tensor, residuals: Tensor, root: Tensor) -> Tensor:
    """The `(...)` log density of `(..., n, m)` independent columns of residuals, less `n m log(2π) / 2`.

    Gradients flow to the `(..., n, n)` covariance in closed form, and not through its factor `root`.
    """
    return _LogDensity.apply(covariance, residuals, root.detach())


class LeaveOneOut(NamedTuple):
    """Each observation as all the others predict it."""

    errors: Tensor  # (..., n, m), the observation less its predicted mean
    variance: Tensor  # (..., n, 1 or m), the predicted variance, noise included

    @property
    def standardised(self) -> Tensor:
        """The errors in standard deviations."""
        return self.errors / self.variance.sqrt()


def leave_one_out(root: Tensor, white_residuals: Tensor) -> LeaveOneOut:
    """In closed form, from `whiten(root, residuals)`: the error is `[K⁻¹ residuals]ᵢ / [K⁻¹]ᵢᵢ`."""
    variance = 1 / torch.cholesky_inverse(root).diagonal(dim1=-2, dim2=-1)[..., None]
    return LeaveOneOut(unwhiten(root, white_residuals) * variance, variance)


def likeliest_constant_mean(root: Tensor, observations: Tensor) -> Tensor:
    """The constant mean that maximises the marginal likelihood of `(n,)` observations."""
    white, white_ones = whiten(root, torch.stack([observations, torch.ones_like(observations)], 1)).T
    return (white @ white_ones) / (white_ones @ white_ones)


def _inverse(root: Tensor) -> Tensor:
    """`K⁻¹`. On a card, `cholesky_inverse` does these two solves, and then makes the host wait for their status."""
    if root.is_cpu:
        return torch.cholesky_inverse(root)
    return unwhiten(root, whiten(root, torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)))


class _LogDensity(torch.autograd.Function):
    """The gradient in `K` is `(α αᵀ - m K⁻¹) / 2` with `α = K⁻¹ residuals`.

    That is a fraction of the work and the memory of differentiating through the factorisation.
    """

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, residuals: Tensor, root: Tensor) -> Tensor:
        white = whiten(root, residuals)
        ctx.save_for_backward(root, white, covariance, residuals)
        half_log_determinant = root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        return torch.add(white.square().sum((-2, -1)) / -2, half_log_determinant, alpha=-white.shape[-1])

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, Tensor, None]:
        root, white, covariance, residuals = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which the saved factor cannot carry
            root = cholesky(covariance)
            white = whiten(root, residuals)
        weights = unwhiten(root, white)
        slope = slope[..., None, None]
        if not ctx.needs_input_grad[0]:
            return None, -slope * weights, None
        gradient = (weights @ weights.mT).sub_(_inverse(root).mT, alpha=white.shape[-1])
        gradient = gradient * (slope / 2) if torch.is_grad_enabled() else gradient.mul_(slope / 2)
        return gradient, -slope * weights, None
