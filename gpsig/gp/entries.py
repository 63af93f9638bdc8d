"""Matrices with a row and a column for each entry: one output of one path. A path's entries lie side by side."""

import torch
from torch import Tensor

from gpsig.gp import gaussian
from gpsig.runtime.memory import require_memory

COPIES = 5  # of such a matrix, that making and factoring it hold at once


def with_outputs(gram: Tensor, signal: Tensor) -> Tensor:
    """The Kronecker product of a `(..., n, q)` Gram and the `(outputs, outputs)` covariance of the outputs."""
    require_memory(
        COPIES * gram.numel() * signal.numel() * gram.element_size(),
        gram.device,
        f"The joint covariance of {len(signal)} correlated outputs at {gram.shape[-1]:,} paths",
        "Take fewer paths at a time. Means and variances alone do not need it.",
    )
    return flattened(gram[..., :, None, :, None] * signal[:, None, :])


def flattened(matrix: Tensor) -> Tensor:
    """`(..., n, outputs, q, outputs)` as `(..., n * outputs, q * outputs)`."""
    return matrix.flatten(-2).flatten(-3, -2)


def block_diagonal(noise: Tensor, count: int) -> Tensor:
    """The covariance of noise that is `(..., 1 or count, outputs, outputs)` within paths, and 0 between them."""
    identity = torch.eye(count, dtype=noise.dtype, device=noise.device)
    return flattened(identity[:, None, :, None] * noise[..., :, :, None, :])


def noisy_covariance(gram: Tensor, signal: Tensor, noise: Tensor) -> Tensor:
    """`K ⊗ B` plus the `block_diagonal` of the noise."""
    return with_outputs(gram, signal) + block_diagonal(noise, gram.shape[-1])


def draw_within_paths(covariance: Tensor, shape: torch.Size) -> Tensor:
    """`(*shape, outputs)` independent draws, whose covariance `(..., outputs, outputs)` broadcasts against `shape`."""
    white = torch.randn(*shape, covariance.shape[-1], dtype=covariance.dtype, device=covariance.device)
    return torch.einsum("...ab,...b->...a", gaussian.cholesky(covariance), white)


def spread_over_paths(covariance: Tensor, draws: Tensor) -> Tensor:
    """From `(..., n, outputs)` draws that are independent between paths, to those with a `(..., n, n)` covariance."""
    return torch.einsum("...pq,...qa->...pa", gaussian.cholesky(covariance), draws)


def observed(values: Tensor) -> Tensor:
    """Which of `(..., size)` values are not NaN. If the whole batch agrees, just `(size,)`: it can share a factor."""
    is_observed = ~values.isnan()
    first = is_observed[(0,) * (values.ndim - 1)]
    return first if bool((is_observed == first).all()) else is_observed


def without_missing(matrix: Tensor, is_observed: Tensor) -> Tensor:
    """`matrix`, with the identity's rows and columns for missing entries. With residuals of 0, those have no effect."""
    identity = torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
    return matrix.where(is_observed[..., :, None] & is_observed[..., None, :], identity)


def log_density(covariance: Tensor, residuals: Tensor) -> Tensor:
    """`gaussian.log_marginal_likelihood` of `(..., n, outputs)` residuals, of which NaN are missing."""
    flat = residuals.flatten(-2)
    is_observed = observed(flat)
    covariance = without_missing(covariance, is_observed)
    root = gaussian.cholesky(covariance.detach())
    return gaussian.log_marginal_likelihood(covariance, flat.where(is_observed, 0)[..., None], root)


def leave_one_out(precision: Tensor, weights: Tensor, is_observed: Tensor) -> gaussian.LeaveOneOut:
    """All the outputs of each path, as the other paths predict them. Missing entries get NaN.

    `precision` is `(..., n, outputs, outputs)`, each path's diagonal block of `K⁻¹`. `weights`, which are
    `K⁻¹ residuals`, and `is_observed` are `(..., n, outputs)`.
    """
    covariance = torch.linalg.inv(without_missing(precision, is_observed))
    errors = (covariance @ weights[..., None])[..., 0]
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    return gaussian.LeaveOneOut(errors.where(is_observed, torch.nan), variance.where(is_observed, torch.nan))
