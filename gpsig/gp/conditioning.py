"""Exact conditioning as a block Cholesky factorisation: one block for the training set, one for each later batch.

With `L` the factor of the observed rows' noisy Gram, a query `x` has `projection = L⁻¹ K(observed, x)`, mean
`projectionᵀ L⁻¹ residual` and covariance `K(x, x) - projectionᵀ projection`. Blocks keep their own batch shapes,
so that fantasies neither copy nor solve the training set again. Any outputs share the factor; `joint` is for those
that do not.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor

from gpsig.data.relatives import Relatives
from gpsig.gp import gaussian, held_out
from gpsig.gp.covariances import Covariance, Deferred
from gpsig.runtime.autograd import first_order_only

MOST_SLOPES = 2**24  # numbers kept for the gradient in repeated rows; beyond that, they are solved as any others are


class Gram(Protocol):
    """A kernel's values between two sets of rows, or within one."""

    def __call__(self, rows: Tensor, others: Tensor | None = None, *, diag: bool = False) -> Tensor: ...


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


class SolvedRows:
    """Constant `(n, width)` rows under a constant kernel, whose Gram's columns `read_columns` gives unsolved."""

    def __init__(self, gram: Gram, rows: Tensor, read_columns: Callable[[list[int]], Tensor]) -> None:
        self.gram = gram
        self.rows = rows
        self.read_columns = read_columns
        self._last_slopes: tuple[list[int], Tensor] | None = None

    def find_leading(self, rows: Tensor) -> list[int]:
        """The positions here of the first of `(..., q, width)` rows, as far as their whole batch repeats rows here."""
        if rows.shape[-1] != self.rows.shape[-1] or rows.numel() == 0:
            return []
        batch = rows.detach().reshape(-1, *rows.shape[-2:])
        positions = []
        for row in batch[0].cpu().numpy():
            position = self._positions_by_hash.get(hash(row.tobytes()))
            if position is None:
                break
            positions.append(position)
        too_many_slopes = rows.requires_grad and len(positions) * self.rows.numel() > MOST_SLOPES
        if not positions or too_many_slopes:
            return []
        # Hashes can collide, and only the batch's first member has been looked at so far.
        is_same = (batch[:, : len(positions)] == self.rows[positions]).all(-1).all(0)
        same_from_start = int(is_same.cumprod(0).sum())
        return positions[:same_from_start]

    @torch.enable_grad()
    def slopes(self, positions: list[int]) -> Tensor:
        """`(n, count, width)`: the gradient of each entry of the Gram's columns at `positions`, in its column's row."""
        if self._last_slopes is None or self._last_slopes[0] != positions:
            for_each_row = self.rows[positions].detach().repeat(len(self.rows), 1, 1).requires_grad_()
            values = self.gram(self.rows.detach()[:, None], for_each_row)
            self._last_slopes = (positions, torch.autograd.grad(values.sum(), for_each_row)[0])
        return self._last_slopes[1]

    @cached_property
    def _positions_by_hash(self) -> dict[int, int]:
        rows = self.rows.detach().cpu().numpy()
        return {hash(row.tobytes()): position for position, row in enumerate(rows)}


class Pairs:
    """The kernel between `(..., q, width)` rows and others. Their pairs with each other are solved only on request.

    Leading rows that repeat `solved` ones have their values read back. BoTorch's noisy acquisition functions put
    training rows in front of every candidate, and ask for a gradient in them all.
    """

    def __init__(self, gram: Gram, rows: Tensor, solved: SolvedRows | None = None) -> None:
        self.gram = gram
        self.rows = rows
        self._solved = solved
        self._positions = [] if solved is None else solved.find_leading(rows)
        self._new_rows = rows[..., len(self._positions) :, :] if self._positions else rows

    def against(self, others: Tensor) -> Tensor:
        """`(..., n, q)`, for `(..., n, width)` rows."""
        if self._solved is None or others is not self._solved.rows or not self._positions:
            return self.gram(others, self.rows)
        if self._new_rows.numel() == 0:
            return self._known_columns
        return torch.cat([self._known_columns, self.gram(others, self._new_rows)], dim=-1)

    @cached_property
    def within(self) -> Tensor:
        """`(..., q, q)`."""
        if not self._positions:
            return self.gram(self.rows)
        known = self._known_columns[..., self._positions, :]
        # Each entry has had a gradient only in its column's row. Its mirror image has that in the other.
        known = known + (known - known.detach()).mT
        if self._new_rows.numel() == 0:
            return known
        known_with_new = self.gram(self.rows[..., : len(self._positions), :], self._new_rows)
        upper = torch.cat([known, known_with_new], dim=-1)
        lower = torch.cat([known_with_new.mT, self.gram(self._new_rows)], dim=-1)
        return torch.cat([upper, lower], dim=-2)

    def diagonal(self) -> Tensor:
        """`(..., q)`."""
        return self.gram(self.rows, diag=True)

    @cached_property
    def _known_columns(self) -> Tensor:
        return _KnownColumns.apply(self.rows[..., : len(self._positions), :], self._solved, self._positions)


class _KnownColumns(torch.autograd.Function):
    """Columns of a solved Gram, as a function of rows that repeat its own."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, solved: SolvedRows, positions: list[int]) -> Tensor:
        ctx.save_for_backward(rows)  # which lets a second derivative be refused
        ctx.solved = solved
        ctx.positions = positions
        return solved.read_columns(positions).expand(*rows.shape[:-2], -1, -1)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return torch.einsum("...nc,ncw->...cw", gradient, ctx.solved.slopes(ctx.positions)), None, None
