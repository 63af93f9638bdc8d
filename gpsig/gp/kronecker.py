"""Correlated outputs on one Gram, for the price of its eigendecomposition.

The observations of `n` paths have the covariance `C = K ⊗ B + I ⊗ Σ`, where `B` and `Σ` are the covariances between
the outputs' signals and between their noises. Let `K = Q Λ Qᵀ`, and let `T` give `Tᵀ Σ T = I` and `Tᵀ B T = D`, a
diagonal. In the basis `Q ⊗ T`, which is called rotated here, `C⁻¹` is diagonal: `1 / (λᵢ dⱼ + 1)`.

Leaving out the missing entries `M` takes a term of rank `|M|` from it: `C⁻¹[:, M] (C⁻¹[M, M])⁻¹ C⁻¹[M, :]`.
"""

from typing import Any

import torch
from torch import Tensor

from gpsig.errors import NumericalError
from gpsig.gp import entries
from gpsig.gp.gaussian import LeaveOneOut, cholesky, unwhiten, whiten
from gpsig.runtime.memory import require_memory

CORRECTION_COPIES = 5  # of the correction for missing entries, that a training step holds at once
LEAST_PATH_VALUE = 1e-13  # of the largest


class Eigensystem:
    """`C⁻¹` for the entries of `(n, outputs)` residuals that are not NaN. It is in float64, and carries no gradient.

    Attributes:
        path_values, path_vectors: `Λ` and `Q`.
        output_values, output_vectors: `D` and `T`.
        inverse: `(n, outputs)`, the diagonal of the rotated `C⁻¹`, were nothing missing.
        correction: `(missing, n, outputs)` rotated vectors, whose outer products are taken from that.
        weights: `(n, outputs)`, the rotated `C⁻¹ residuals`.
    """

    @torch.no_grad()
    def __init__(self, gram: Tensor, signal: Tensor, noise: Tensor, residuals: Tensor) -> None:
        if not (gram.sum() + signal.sum() + noise.sum()).isfinite():
            raise NumericalError("The kernel or the noise is not finite. Rescale the paths or the kernel.")
        path_values, self.path_vectors = torch.linalg.eigh(gram.double())
        noise_root = cholesky(noise.double())
        signal_to_noise = whiten(noise_root, whiten(noise_root, signal.double()).T)
        output_values, rotation = torch.linalg.eigh(signal_to_noise)
        # A smaller eigenvalue is rounding, which outputs with next to no noise would take for certain knowledge.
        self.path_values = path_values.clamp_min(LEAST_PATH_VALUE * path_values[-1].abs())
        self.output_values = output_values.clamp_min(0)
        self.output_vectors = unwhiten(noise_root, rotation)
        self.inverse = 1 / (self.path_values[:, None] * self.output_values + 1)

        self.is_observed = ~residuals.isnan()
        self.correction, self._missing_root = self._correction()
        rotated = self.path_vectors.T @ residuals.double().where(self.is_observed, 0) @ self.output_vectors
        overlaps = torch.einsum("cij,ij->c", self.correction, rotated)
        self.weights = self.inverse * rotated - torch.einsum("cij,c->ij", self.correction, overlaps)

        of_all_entries = 2 * len(gram) * noise_root.diagonal().log().sum() - self.inverse.log().sum()
        self.log_determinant = of_all_entries + 2 * self._missing_root.diagonal().log().sum()

    def unrotated(self, vector: Tensor) -> Tensor:
        """From rotated `(n, outputs)` weights to those of each path and output."""
        return self.path_vectors @ vector @ self.output_vectors.T

    def precision(self, groups: Tensor) -> Tensor:
        """`(count, size * outputs, size * outputs)`: the blocks of `C⁻¹` for `(count, size)` positions of paths."""
        paths = self.path_vectors[groups]
        outputs = self.output_vectors
        for_each_direction = torch.stack([(paths * inverse) @ paths.mT for inverse in self.inverse.T], -1)
        whole = torch.einsum("gstj,abj->gsatb", for_each_direction, outputs[:, None] * outputs)
        correction = (torch.einsum("gsi,cij->gcsj", paths, self.correction) @ outputs.T).flatten(-2)
        return entries.flattened(whole) - correction.mT @ correction

    def leave_out(self, folds: Tensor) -> LeaveOneOut:
        """The `(count, size, outputs)` entries of `(count, size)` paths, each fold as all other paths predict it.

        With nothing missing, each direction of `T` is a GP of its own, so no matrix is larger than `size × size`.
        Missing entries outside a fold are left out with it, by way of their Schur complement.
        """
        paths = self.path_vectors[folds]
        gap_paths, gap_outputs = (~self.is_observed).nonzero().T
        is_outside = (gap_paths != folds[..., None]).all(-2)
        at_gaps = self.path_vectors[gap_paths].T
        weights = (paths @ self.weights).unbind(-1)
        errors, variances, spreads = [], [], []
        schur = self._missing_root @ self._missing_root.T
        for inverse, weight, loading in zip(self.inverse.T, weights, self.output_vectors[gap_outputs].T, strict=True):
            scaled = paths * inverse
            covariance = torch.linalg.inv(scaled @ paths.mT)
            with_gaps = (scaled @ at_gaps) * loading * is_outside[:, None]
            errors.append((covariance @ weight[..., None])[..., 0])
            variances.append(covariance.diagonal(dim1=-2, dim2=-1))
            spreads.append(covariance @ with_gaps)
            schur = schur - with_gaps.mT @ spreads[-1]

        # `(count, missing, size, outputs)` vectors, whose outer products the missing entries add to the covariance.
        side_by_side = torch.stack(spreads, -1).transpose(1, 2)
        root = cholesky(entries.without_missing(schur, is_outside))
        spread = whiten(root, side_by_side.flatten(-2)).reshape(side_by_side.shape)
        overlaps = torch.einsum("gcsj,gsj->gc", spread, torch.stack(weights, -1))
        to_outputs = torch.linalg.inv(self.output_vectors)
        error = (torch.stack(errors, -1) + torch.einsum("gcsj,gc->gsj", spread, overlaps)) @ to_outputs
        variance = torch.stack(variances, -1) @ to_outputs.square() + (spread @ to_outputs).square().sum(1)
        return LeaveOneOut(*(part.where(self.is_observed[folds], torch.nan) for part in (error, variance)))

    def _correction(self) -> tuple[Tensor, Tensor]:
        """The correction's vectors, and the factor of `C⁻¹[M, M]`."""
        paths, outputs = (~self.is_observed).nonzero().T
        require_memory(
            CORRECTION_COPIES * len(paths) * self.inverse.numel() * self.inverse.element_size(),
            self.inverse.device,
            f"An exact GP on {len(self.inverse):,} paths with {len(paths):,} missing targets",
            "Use VariationalPathGP, or one model for each output.",
        )
        unit_vectors = (self.path_vectors[paths, :, None] * self.output_vectors[outputs, None, :]).flatten(1)
        columns = unit_vectors * self.inverse.flatten()
        root = cholesky(columns @ unit_vectors.T)
        return whiten(root, columns).unflatten(1, self.inverse.shape), root


def log_density(gram: Tensor, signal: Tensor, noise: Tensor, residuals: Tensor) -> Tensor:
    """That of the observed residuals, less `log(2π) / 2` for each. The arguments are those of `Eigensystem`."""
    return _KroneckerLogDensity.apply(gram, signal, noise, residuals)


class _KroneckerLogDensity(torch.autograd.Function):
    """The gradient in `C` is `(α αᵀ - C⁻¹) / 2`, with `α = C⁻¹ residuals`, summed over what each argument multiplies.

    Differentiating through the eigenvectors would fail wherever two eigenvalues meet, as they do at the start.
    """

    @staticmethod
    def forward(ctx: Any, gram: Tensor, signal: Tensor, noise: Tensor, residuals: Tensor) -> Tensor:
        system = Eigensystem(gram, signal, noise, residuals)
        ctx.system = system
        ctx.save_for_backward(gram, signal, noise, residuals)
        squares = (system.weights.square() / system.inverse).sum()
        return (-(squares + system.log_determinant) / 2).to(gram.dtype)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor, ...]:
        if torch.is_grad_enabled():
            return _differentiable_gradients(slope, *ctx.saved_tensors)
        system = ctx.system
        # The correction's vectors enter the gradient just as α does.
        vectors = torch.cat([system.weights[None], system.correction])

        def gradient(basis: Tensor, vectors: Tensor, inverse: Tensor, other_values: Tensor) -> Tensor:
            """In the factor along the vectors' middle axis, given the eigenvalues of the other factor."""
            side_by_side = (vectors * other_values.sqrt()).transpose(0, 1).flatten(1)
            rotated = side_by_side @ side_by_side.T
            rotated.diagonal().sub_(inverse @ other_values)
            return basis @ rotated @ basis.T / 2

        in_outputs = (system.output_vectors, vectors.mT, system.inverse.T)
        gradients = (
            gradient(system.path_vectors, vectors, system.inverse, system.output_values),
            gradient(*in_outputs, system.path_values),
            gradient(*in_outputs, torch.ones_like(system.path_values)),
            -system.unrotated(system.weights).where(system.is_observed, 0),
        )
        return tuple((slope * each).to(slope.dtype) for each in gradients)


def _differentiable_gradients(slope: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """For a second derivative, from the matrix over all the entries."""
    gram, signal, noise, residuals = variables = [each.view_as(each).requires_grad_() for each in inputs]
    covariance = entries.noisy_covariance(gram, signal, noise[None])
    return torch.autograd.grad(entries.log_density(covariance, residuals), variables, slope, create_graph=True)
