"""Conditioning for outputs that have a signal and a noise of their own, may be correlated, and may be missing.

As in `conditioning`, each block of observations explains a part of the prior covariance, here `K ⊗ B`. The training set
is one `EigenBlock`. Later batches are `EntryBlock`s, which take any noise and any batch shape.
"""

from functools import cached_property, partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gpsig.data.relatives import Relatives
from gpsig.gp import entries, held_out
from gpsig.gp.conditioning import Pairs
from gpsig.gp.covariances import Deferred, JointCovariance, deferred
from gpsig.gp.gaussian import LeaveOneOut, cholesky, unwhiten, whiten
from gpsig.gp.kronecker import Eigensystem


class Projection(NamedTuple):
    """What a block says about `q` rows."""

    shift: Tensor  # (..., q, outputs), which it adds to their mean
    explained: Tensor  # (..., q, outputs), which it takes from their variance
    factors: tuple[Tensor, ...]  # of the covariance that it explains, in a form of the block's own


class JointBlock(Protocol):
    """Some observed or inducing rows.

    A first block may also have `draw(gram, projection, shape)`, a `Draw` that needs no matrix larger than a Gram.
    """

    rows: Tensor

    def project(self, gram: Tensor, earlier: list[Projection]) -> Projection:
        """For rows that have this `(..., n, q)` Gram with the block's, and these projections on earlier blocks."""

    def explained(self, left: Projection, right: Projection) -> Tensor:
        """What the block takes from the covariance between the entries of two sets of rows."""


class JointQuery:
    """As `conditioning.Query`, for outputs whose signals have the `(outputs, outputs)` covariance `B`."""

    def __init__(self, pairs: Pairs, blocks: list[JointBlock], prior_mean: Tensor, signal: Tensor) -> None:
        self.pairs = pairs
        self.blocks = list(blocks)
        self.signal = signal
        self.mean = prior_mean.expand(*prior_mean.shape[:-1], len(signal))
        self.projections: list[Projection] = []
        for block in blocks:
            projection = block.project(pairs.against(block.rows), self.projections)
            self.mean = self.mean + projection.shift
            self.projections.append(projection)

    @cached_property
    def covariance(self) -> Tensor:
        """`(..., q * outputs, q * outputs)`."""
        return self.covariance_with(self.pairs.within, self.projections)

    def covariance_with(self, gram: Tensor, projections: list[Projection]) -> Tensor:
        """Between these rows and others, given the Gram between the two, and the others' projections."""
        covariance = entries.with_outputs(gram, self.signal)
        for block, left, right in zip(self.blocks, self.projections, projections, strict=True):
            covariance = covariance - block.explained(left, right)
        return covariance

    def variance(self) -> Tensor:
        """`(..., q, outputs)`, with no pair of these rows solved."""
        prior_variance = self.pairs.diagonal()[..., None] * self.signal.diagonal()
        return prior_variance - sum(projection.explained for projection in self.projections)

    def scaled_covariance(self, scale: Tensor) -> JointCovariance:
        """That of outputs whose units are `scale` times these."""
        gram = deferred(lambda: self.pairs.within)
        first, *later = self.blocks
        draw = None
        if not later and hasattr(first, "draw"):
            draw = partial(first.draw, gram, self.projections[0])
        return JointCovariance(lambda: self.covariance, lambda: self.variance().mT, scale, self.mean.shape[:-1], draw)

    def observe(self, targets: Tensor, noise: Tensor) -> "EigenBlock | EntryBlock":
        """The block that adds these rows. The `(..., q, outputs)` targets and the noise are as in `log_likelihood`."""
        residuals = targets - self.mean
        is_one_plain_set = not self.blocks and residuals.ndim == 2 and noise.shape[:-2] == (1,)
        if is_one_plain_set and not torch.is_grad_enabled():
            system = Eigensystem(self.pairs.within, self.signal, noise[0], residuals)
            return EigenBlock(self.pairs.rows, system, self.signal)
        return EntryBlock(self, residuals, noise)


class EigenBlock:
    """A training set whose paths all have the same noise."""

    def __init__(self, rows: Tensor, system: Eigensystem, signal: Tensor) -> None:
        self.rows = rows
        self.system = system
        self._loadings = signal.double() @ system.output_vectors  # of each output on each rotated direction

    def project(self, gram: Tensor, earlier: list[Projection]) -> Projection:
        system = self.system
        rotated = gram.double().mT @ system.path_vectors
        shift = rotated @ system.weights @ self._loadings.T
        # This is what the missing entries would have explained.
        lost = torch.einsum("...qi,cij->...cqj", rotated, system.correction) @ self._loadings.T
        explained = rotated.square() @ system.inverse @ self._loadings.square().T - lost.square().sum(-3)
        return Projection(shift.to(gram.dtype), explained.to(gram.dtype), (rotated, lost.flatten(-2)))

    def explained(self, left: Projection, right: Projection) -> Tensor:
        left_rotated, left_lost = left.factors
        right_rotated, right_lost = right.factors
        for_each_direction = [(left_rotated * inverse) @ right_rotated.mT for inverse in self.system.inverse.T]
        products = self._loadings[:, None] * self._loadings
        whole = torch.einsum("...pqj,abj->...paqb", torch.stack(for_each_direction, -1), products)
        return (entries.flattened(whole) - left_lost.mT @ right_lost).to(self.rows.dtype)

    def draw(self, gram: Deferred, projection: Projection, shape: torch.Size) -> Tensor:
        system = self.system
        rotated, lost = projection.factors
        # Each rotated direction is a GP of its own, with a signal of `value` times its noise.
        directions = []
        for value, inverse in zip(system.output_values, system.inverse.T, strict=True):
            covariance = gram().double() - (rotated * value * inverse) @ rotated.mT
            white = torch.randn(*shape, 1, dtype=rotated.dtype, device=rotated.device)
            directions.append(value.sqrt() * entries.spread_over_paths(covariance, white))
        values = torch.cat(directions, -1) @ torch.linalg.inv(system.output_vectors)
        for_missing = torch.randn(*shape[:-1], lost.shape[-2], dtype=lost.dtype, device=lost.device)
        from_missing = torch.einsum("...c,...ce->...e", for_missing, lost)
        return (values + from_missing.view_as(values)).to(self.rows.dtype)

    def gram_columns(self, positions: list[int]) -> Tensor:
        """Columns of the Gram, read back from its eigenvectors."""
        vectors = self.system.path_vectors
        return (vectors @ (vectors[positions] * self.system.path_values).T).to(self.rows.dtype)

    def leave_one_out(self, relatives: Relatives | None = None) -> LeaveOneOut:
        """Each row, as the rows unrelated to it predict it."""
        system = self.system
        outputs = len(system.output_values)
        largest_fold = 0 if relatives is None else max(len(fold.removed) for fold in relatives.folds())
        # One way factors a matrix over the missing entries for each fold, and the other one over the fold's entries.
        if relatives is not None and len(system.correction) < largest_fold * outputs:
            found = held_out.fold_by_fold(system.leave_out, relatives, outputs, self.rows.device)
        else:
            weights = system.unrotated(system.weights)
            found = held_out.leave_out_entries(system.precision, weights, system.is_observed, relatives)
        return LeaveOneOut(*(part.to(self.rows.dtype) for part in found))


class EntryBlock:
    """Observations with a Cholesky factor over all their entries, given the earlier blocks."""

    def __init__(self, query: JointQuery, residuals: Tensor, noise: Tensor) -> None:
        self.rows = query.pairs.rows
        self._query = query
        self._shape = residuals.shape[-2:]
        flat = residuals.flatten(-2)
        self._is_observed = entries.observed(flat)
        covariance = query.covariance + entries.block_diagonal(noise, self._shape[0])
        self._root = cholesky(entries.without_missing(covariance, self._is_observed))
        self._white_residual = whiten(self._root, flat.where(self._is_observed, 0)[..., None])

    def project(self, gram: Tensor, earlier: list[Projection]) -> Projection:
        cross_covariance = self._query.covariance_with(gram, earlier)
        white = whiten(self._root, cross_covariance.where(self._is_observed[..., None], 0))
        by_path = (gram.shape[-1], self._shape[1])
        shift = (white.mT @ self._white_residual)[..., 0].unflatten(-1, by_path)
        return Projection(shift, white.square().sum(-2).unflatten(-1, by_path), (white,))

    def explained(self, left: Projection, right: Projection) -> Tensor:
        return left.factors[0].mT @ right.factors[0]

    def leave_one_out(self, relatives: Relatives | None = None) -> LeaveOneOut:
        """Each row of a first block, as the rows unrelated to it predict it."""
        inverse = torch.cholesky_inverse(self._root)
        positions = torch.arange(self._shape.numel(), device=inverse.device).view(self._shape)

        def precision(paths: Tensor) -> Tensor:
            chosen = positions[paths].flatten(-2)
            return inverse[..., chosen[:, :, None], chosen[:, None, :]]

        weights = unwhiten(self._root, self._white_residual)[..., 0].unflatten(-1, self._shape)
        return held_out.leave_out_entries(precision, weights, self._is_observed.unflatten(-1, self._shape), relatives)
