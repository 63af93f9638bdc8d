"""A posterior that goes through the function's values at a few inducing rows.

With Gaussian noise, the best one is that of a linear regression on the paths' projections onto those values. Its normal
equations are sums over paths, so they take one pass, and a fold is held out by subtracting its own.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.data.relatives import Fold, Relatives
from gpsig.data.scaling import evenly_spaced
from gpsig.gp import entries
from gpsig.gp.conditioning import Block, Gram
from gpsig.gp.covariances import Deferred, deferred
from gpsig.gp.gaussian import LeaveOneOut, cholesky, unwhiten, whiten
from gpsig.gp.joint import Projection

JITTER = 1e-6  # as a fraction of the inducing paths' prior variance, since two of them may meet

# What is held out to calibrate the posterior.
HELD_OUT_PATHS = 2000
HELD_OUT_ONE_IN = 16  # of independent paths, at a time
LARGEST_FOLD = 1024  # of those


@dataclass(kw_only=True)
class InducingBlock(Block):
    """A block whose `white_residual` is the mean of the whitened inducing values."""

    precision_root: Tensor  # (1 or outputs, size, size), the factor R of their precision

    def covariance_root(self, projection: Tensor) -> Tensor:
        """`(..., 1 or outputs, size, n)`: `B = R⁻¹ projection`, so that `BᵀB` is the covariance of `projectionᵀ v`."""
        side_by_side = projection.movedim(-2, 0)
        solved = whiten(self.precision_root, side_by_side.flatten(1))
        return solved.unflatten(-1, side_by_side.shape[1:]).movedim((0, 1), (-3, -2))

    def marginals(self, projection: Tensor, left_open: Tensor) -> tuple[Tensor, Tensor]:
        """From `project_rows`: the `(n, outputs)` shift of the prior mean, and the `(1 or outputs, n)` variance."""
        return projection.mT @ self.white_residual, left_open + self.covariance_root(projection).square().sum(-2)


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


def pivots(gram: Tensor, count: int) -> Tensor:
    """The positions, on the CPU, of `count` rows that leave little of a Gram's variance unexplained.

    This is Cholesky's method with random pivots: each row is drawn in proportion to its variance given the earlier
    ones. Always taking the greatest would spend them on outliers. The draws are the same on every call.
    """
    gram = gram.cpu().double()
    generator = torch.Generator().manual_seed(0)
    # The floor lets copies be drawn once nothing else is left.
    floor = JITTER * gram.diagonal().mean()
    residual = gram.diagonal().clone()
    factor = gram.new_zeros(count, len(gram))
    chosen = torch.zeros(count, dtype=torch.int64, device="cpu")
    for step in range(count):
        weights = residual.clamp_min(floor).index_fill(0, chosen[:step], 0)
        pivot = torch.multinomial(weights, 1, generator=generator)[0]
        column = gram[pivot] - factor[:step, pivot] @ factor[:step]
        factor[step] = column / weights[pivot].sqrt()
        residual -= factor[step].square()
        chosen[step] = pivot
    return chosen


def project_rows(inducing: Block, gram: Gram, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The `(size, n)` projection of rows on the whitened inducing values, and the `(n,)` variance that it leaves."""
    projection = whiten(inducing.root, gram(inducing.rows, rows))
    return projection, gram(rows, diag=True) - projection.square().sum(0)


def some_folds(relatives: Relatives | None, count: int, most: int) -> list[Fold]:
    """At `most` so many folds from all over, which score about `HELD_OUT_PATHS` of `count` paths."""
    if relatives is None:
        parts = max(HELD_OUT_ONE_IN, math.ceil(count / LARGEST_FOLD))
        relatives = Relatives.from_groups(torch.arange(count, device="cpu") % parts)
    folds = relatives.folds()
    wanted = min(most, math.ceil(len(folds) * HELD_OUT_PATHS / count))
    return [folds[position] for position in evenly_spaced(len(folds), wanted).tolist()]


class JointInducingBlock:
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


class Projected(NamedTuple):
    """`n` observed paths in float64, with each output in units of its signal's standard deviation."""

    positions: Tensor  # (n,), among all the observed paths
    projection: Tensor  # (inducing, n)
    left_open: Tensor  # (n,), the prior variance that the inducing values do not explain
    residuals: Tensor  # (outputs, n), the targets less their prior mean
    noise: Tensor  # (1 or outputs, n) variances, which are infinite for missing targets
    units: Tensor  # (1 or outputs, 1), those standard deviations

    @classmethod
    def of(
        cls,
        positions: Tensor,
        projected: tuple[Tensor, Tensor],
        residuals: Tensor,
        signal: Tensor | None,
        noise: Tensor,
    ) -> Projected:
        """From `project_rows` and `(n, outputs)` residuals. Signal and noise are as in `fit.log_likelihood`.

        Without a signal, the noise may also be `(outputs, n)`.
        """
        projection = projected[0].double()
        left_open = projected[1].double().clamp_min(0)
        residuals = residuals.T.double()
        if signal is None:
            noise = torch.atleast_2d(noise.double()).expand(-1, len(positions))
            return cls(positions, projection, left_open, residuals, noise, residuals.new_ones(1, 1))
        units = signal.diagonal()[:, None].double().sqrt()
        noise = (noise.diagonal(dim1=-2, dim2=-1).T / units**2).where(~residuals.isnan(), torch.inf)
        return cls(positions, projection, left_open, residuals / units, noise, units)


class NormalEquations(NamedTuple):
    """What observations say about the whitened inducing values."""

    curvature: Tensor  # (1 or outputs, size, size)
    gradient: Tensor  # (outputs, size, 1), at 0

    @classmethod
    def of(cls, parts: Iterable[Projected]) -> NormalEquations:
        curvature = gradient = torch.zeros((), device="cpu")
        for part in parts:
            weighted = part.projection / part.noise[:, None, :]
            curvature = curvature + weighted @ part.projection.T
            gradient = gradient + weighted @ part.residuals.nan_to_num()[..., None]
        return cls(curvature, gradient)

    def solved(self) -> tuple[Tensor, Tensor]:
        """The posterior's `(outputs, size)` mean and the root of its precision, as `inducing_block` takes them."""
        root = cholesky(self.curvature + torch.eye(self.curvature.shape[-1]).to(self.curvature))
        return unwhiten(root, whiten(root, self.gradient))[..., 0], root

    def leave_out(
        self, project: Callable[[Tensor], Iterable[Projected]], folds: Sequence[Fold], count: int
    ) -> LeaveOneOut:
        """Each of the first `count` paths as the others predict it without its fold, or NaN if no fold scores it.

        `project` gives the paths at some positions, a few at a time.
        """
        errors, variances = self.gradient.new_full((2, len(self.gradient), count), torch.nan)
        for removed, scored in folds:
            own = NormalEquations.of(project(removed))
            mean, root = NormalEquations(self.curvature - own.curvature, self.gradient - own.gradient).solved()
            for part in project(removed[scored]):
                uncertain = whiten(root, part.projection.expand(len(root), -1, -1)).square().sum(-2)
                errors[:, part.positions] = (part.residuals - mean @ part.projection) * part.units
                variances[:, part.positions] = (part.left_open + uncertain + part.noise) * part.units**2
        return LeaveOneOut(errors.T, variances.T)
