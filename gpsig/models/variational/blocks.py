"""The inducing rows, as the first block of a posterior."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpsig.gp import entries
from gpsig.gp.conditioning import Block
from gpsig.gp.covariances import Deferred, deferred
from gpsig.gp.gaussian import cholesky, whiten
from gpsig.gp.joint import DrawingBlock, Projection
from gpsig.gp.pairs import Gram

JITTER = 1e-6  # as a fraction of the inducing paths' prior variance, since two of them may meet


@dataclass(kw_only=True)
class InducingBlock(Block):
    """A block whose `white_residual` is the mean of the whitened inducing values.

    Attributes:
        precision_root: `(1 or outputs, size, size)`, the factor `R` of their precision.
    """

    precision_root: Tensor

    def covariance_root(self, projection: Tensor) -> Tensor:
        """`B = R⁻¹ projection`, so that `BᵀB` is the covariance of `projectionᵀ v`.

        Args:
            projection: `(..., size, n)`.

        Returns:
            `(..., 1 or outputs, size, n)`.
        """
        side_by_side = projection.movedim(-2, 0)
        solved = whiten(self.precision_root, side_by_side.flatten(1))
        return solved.unflatten(-1, side_by_side.shape[1:]).movedim((0, 1), (-3, -2))


def inducing_block(gram: Gram, rows: Tensor, mean: Tensor, precision_root: Tensor) -> InducingBlock:
    """The block of `(size, width)` rows, whose whitened values have an `(outputs, size)` mean."""
    matrix = gram(rows)
    prior_variance = matrix.diagonal()
    root = cholesky(matrix + (JITTER * prior_variance).diag_embed())

    @deferred
    def explained_root() -> Tensor:
        # This is read only for outputs that share one Gaussian noise, and so one covariance.
        eigenvalues, eigenvectors = torch.linalg.eigh(torch.cholesky_inverse(precision_root[0]))
        return (1 - eigenvalues).clamp_min(0).sqrt()[:, None] * eigenvectors.T

    return InducingBlock(
        rows, root, mean.T.clone(), prior_variance, explained_root=explained_root, precision_root=precision_root
    )


class JointInducingBlock(DrawingBlock):
    """The inducing rows of outputs whose signals have the covariance `signal`.

    Each output's posterior is its own. What they leave uncertain is correlated as their signals are.
    """

    def __init__(self, block: InducingBlock, signal: Tensor) -> None:
        self.rows = block.rows
        self._block = block
        self._signal = signal

    def project(self, gram: Tensor, earlier: list[Projection]) -> Projection:
        white = whiten(self._block.root, gram)
        uncertain = self._block.covariance_root(white)
        variances = self._signal.diagonal()
        shift = white.mT @ self._block.white_residual * variances.sqrt()
        explained = (white.square().sum(-2)[..., None] - uncertain.square().sum(-2).mT) * variances
        return Projection(shift, explained, (white, uncertain))

    def explained(self, left: Projection, right: Projection) -> Tensor:
        left_white, left_uncertain = left.factors
        right_white, right_uncertain = right.factors
        still_uncertain = torch.einsum("...aip,...biq->...paqb", left_uncertain, right_uncertain)
        if_certain = entries.with_outputs(left_white.mT @ right_white, self._signal)
        return if_certain - entries.flattened(still_uncertain * self._signal[:, None, :])

    def draw(self, gram: Deferred, projection: Projection, shape: torch.Size) -> Tensor:
        white, uncertain = projection.factors
        left_open = entries.spread_over_paths(gram() - white.mT @ white, entries.draw_within_paths(self._signal, shape))
        at_inducing = entries.draw_within_paths(self._signal, torch.Size([*shape[:-1], len(self.rows)]))
        return left_open + torch.einsum("...aip,...ia->...pa", uncertain, at_inducing)
