"""Exact conditioning as a block Cholesky factorisation: one block for the training set, one for each later batch.

With `L` the factor of the observed rows' noisy Gram, a query `x` has `projection = L⁻¹ K(observed, x)`, mean
`projectionᵀ L⁻¹ residual` and covariance `K(x, x) - projectionᵀ projection`. Blocks keep their own batch shapes,
so that fantasies neither copy nor solve the training set again. Any outputs share the factor; `joint` is for those
that do not.
"""

from dataclasses import dataclass, field
from functools import cached_property

from torch import Tensor

from gpsig.data.relatives import Relatives
from gpsig.gp import gaussian, held_out
from gpsig.gp.covariances import Covariance, Deferred
from gpsig.gp.pairs import Pairs


@dataclass
class Block:
    """Some observed rows, and their part of the factorisation."""

    rows: Tensor  # (..., n, width)
    root: Tensor  # (..., n, n), their diagonal block of L
    white_residual: Tensor  # (..., n, outputs), their part of L⁻¹ residual
    prior_variance: Tensor  # (..., n), the diagonal of their noiseless Gram
    projections: list[Tensor] = field(default_factory=list)  # on each earlier block
    # Only for inducing rows, whose whitened values are not observed but have a covariance S. It computes G with
    # GᵀG = I - S, the part of their prior variance that the data has explained.
    explained_root: Deferred | None = None

    def gram_columns(self, positions: list[int]) -> Tensor:
        """Columns of a first block's noiseless Gram, read back from its factor."""
        columns = self.root @ self.root[positions].T
        columns[positions, range(len(positions))] = self.prior_variance[positions]
        return columns

    def leave_one_out(self, relatives: Relatives | None = None) -> gaussian.LeaveOneOut:
        """Each row of a first block, as the rows unrelated to it predict it."""
        return held_out.leave_out(self.root, self.white_residual, relatives)


class Query:
    """The posterior of standardised outputs at `q` rows, from a `(..., q, 1)` prior mean and the observed blocks."""

    def __init__(self, pairs: Pairs, blocks: list[Block], prior_mean: Tensor) -> None:
        self.pairs = pairs
        self.mean = prior_mean  # (..., q, outputs)
        self.projections: list[Tensor] = []  # on each block
        for block in blocks:
            cross_covariance = pairs.against(block.rows)
            if self.projections:
                cross_covariance = cross_covariance - _inner_product(block.projections, self.projections)
            projection = gaussian.whiten(block.root, cross_covariance)
            self.mean = self.mean + projection.mT @ block.white_residual
            if block.explained_root is not None:
                projection = block.explained_root() @ projection
            self.projections.append(projection)

    @cached_property
    def covariance(self) -> Tensor:
        """`(..., q, q)`."""
        if not self.projections:  # subtracting 0 would copy the Gram
            return self.pairs.within
        return self.pairs.within - _inner_product(self.projections, self.projections)

    def variance(self) -> Tensor:
        """`(..., q)`, with no pair of these rows solved."""
        explained = sum(projection.square().sum(-2) for projection in self.projections)
        return self.pairs.diagonal() - explained

    def scaled_covariance(self, scale: Tensor) -> Covariance:
        """That of outputs whose units are `scale` times these."""
        shape = self.mean.shape[:-1]
        return Covariance(lambda: self.covariance[..., None, :, :], lambda: self.variance()[..., None, :], scale, shape)

    def observe(self, targets: Tensor, noise: Tensor) -> Block:
        """The block that adds these rows, with `(..., q, outputs)` targets and `(..., 1 or q)` noise variances."""
        rows = self.pairs.rows
        noise = noise.expand(*noise.shape[:-1], rows.shape[-2])
        root = gaussian.cholesky(self.covariance + noise.diag_embed())
        # A view of the diagonal would keep the whole matrix alive.
        prior_variance = self.pairs.within.diagonal(dim1=-2, dim2=-1).clone()
        return Block(rows, root, gaussian.whiten(root, targets - self.mean), prior_variance, self.projections)


def _inner_product(left: list[Tensor], right: list[Tensor]) -> Tensor | int:
    """`leftᵀ right`, for matrices that are held as one block of rows after another."""
    return sum(left_block.mT @ right_block for left_block, right_block in zip(left, right, strict=True))
