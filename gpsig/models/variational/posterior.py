"""The variational distribution of the function at the inducing paths, and the block of a posterior that it gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from gpytorch import Module
from linear_operator.utils.errors import NotPSDError
from torch import Tensor, nn

from gpsig.gp import entries
from gpsig.gp.conditioning import Block
from gpsig.gp.correlations import correlation_of
from gpsig.gp.covariances import Deferred, deferred
from gpsig.gp.gaussian import cholesky, unwhiten, whiten
from gpsig.gp.joint import DrawingBlock, Projection
from gpsig.gp.pairs import Gram

JITTER = 1e-6  # as a fraction of the inducing paths' prior variance, since two of them may meet


class Evidence(NamedTuple):
    """What some observations say about the whitened inducing values: derivatives of their expected log-likelihood.

    Attributes:
        gradient: `(outputs, size)`.
        curvature: `(1 or outputs, size, size)`, minus the Hessian.
    """

    gradient: Tensor
    curvature: Tensor


class NaturalStep(NamedTuple):
    """The posterior after a step, and a flag for whether its precision could be factored."""

    mean: Tensor
    root: Tensor
    is_valid: Tensor


class InducingPosterior(Module):
    """`q(v) = N(mean, (R Rᵀ)⁻¹)` for each output, where `v` is the function at the inducing rows, whitened.

    `mean` and the lower-triangular `R` are ordinary parameters, so any optimiser may train them. `natural_step` is
    much the faster way.

    Args:
        rows: `(size, width)` inducing rows.
        units: `(width,)`. Rows are learned in these units, so that one learning rate suits all data.
        outputs: The number of latent functions.
        shared: Whether the outputs share `R`, as their optimum does under one signal and one Gaussian noise.
    """

    units: Tensor

    def __init__(self, rows: Tensor, units: Tensor, *, outputs: int, shared: bool) -> None:
        super().__init__()
        size = len(rows)
        self.register_buffer("units", units)
        self.raw_inducing_points = nn.Parameter(rows.detach() / units)
        self.mean = nn.Parameter(rows.new_zeros(outputs, size))
        # This holds Rᵀ, which makes R column-major, as LAPACK takes and returns it.
        self.precision_root = nn.Parameter(torch.eye(size).to(rows).repeat(1 if shared else outputs, 1, 1))

    @property
    def inducing_points(self) -> Tensor:
        """`(size, width)`: the inducing rows, as the model's `covar_module` takes them.

        Examples:
            >>> from gpsig.models import VariationalPathGP
            >>> model = VariationalPathGP([[0, 1, 2], [0, -1, -2]], [1.0, -1.0], inducing_length=3)
            >>> model.variational_strategy.inducing_points.shape  # each point has a value and a step number
            torch.Size([2, 6])
        """
        return self.raw_inducing_points * self.units

    @property
    def root(self) -> Tensor:
        """`(1 or outputs, size, size)`: `R`."""
        transposed = self.precision_root
        # Masking keeps gradients off the other triangle, which therefore stays 0.
        return (transposed.triu() if transposed.requires_grad else transposed).mT

    def covariance(self) -> Tensor:
        """`(1 or outputs, size, size)`: `(R Rᵀ)⁻¹`."""
        return torch.cholesky_inverse(self.root)

    @torch.no_grad()
    def correlation(self) -> Tensor:
        """`(outputs, outputs)`: that between the fitted functions, drawn towards 0 for one that has learned little."""
        return correlation_of(self.mean @ self.mean.T + torch.eye(len(self.mean)).to(self.mean))

    def kl_divergence(self) -> Tensor:
        """From the prior `N(0, I)`, summed over outputs. GPyTorch's `VariationalELBO` calls this."""
        size = self.mean.shape[-1]
        root = self.root
        trace = whiten(root, torch.eye(size).to(self.mean)).square().sum((-2, -1))
        log_determinant = root.diagonal(dim1=-2, dim2=-1).square().log().sum(-1)
        return (trace - size + log_determinant + self.mean.square().sum(-1)).sum() / 2

    @torch.no_grad()
    def evidence(self, projection: Tensor, mean_slope: Tensor, variance_slope: Tensor) -> Evidence:
        """The evidence of a batch of `n` paths.

        Args:
            projection: `(size, n)`.
            mean_slope: `(n, outputs)`, the derivative of their expected log-likelihood in the marginal means.
            variance_slope: `(1 or outputs, n)`, its derivative in the marginal variances.
        """
        gradient = (projection @ mean_slope).T.contiguous()
        # A variance that the outputs share has collected the slopes of them all.
        outputs_for_each_root = len(self.mean) // len(self.precision_root)
        # Outliers under a heavy-tailed likelihood have curvature of the wrong sign, which no Gaussian can hold.
        weights = (-2 * variance_slope / outputs_for_each_root).clamp_min(0)
        return Evidence(gradient, (projection * weights[:, None, :]) @ projection.T)

    @torch.no_grad()
    def natural_step(self, evidence: Evidence, rate: float) -> NaturalStep:
        """Where a natural-gradient step leads, given the whole data's evidence. Nothing moves until it is `take`n.

        The precision `P` becomes `(1 − rate) P + rate (I + curvature)`. With that `P`, the mean then moves by
        `rate P⁻¹ (gradient − mean)`. With Gaussian noise, rate 1 is the optimum.
        """
        root = self.root
        precision = torch.baddbmm(evidence.curvature, root, root.mT, beta=rate, alpha=1 - rate).mT
        precision.diagonal(dim1=-2, dim2=-1).add_(rate)
        new_root, failures = torch.linalg.cholesky_ex(precision)
        # Each root solves for a column for each output that it serves.
        columns = (evidence.gradient - self.mean).unflatten(0, (len(new_root), -1)).mT
        step = unwhiten(new_root, whiten(new_root, columns))
        return NaturalStep(self.mean.add(step.mT.flatten(0, 1), alpha=rate), new_root, (failures == 0).all())

    @torch.no_grad()
    def take(self, step: NaturalStep, *, is_valid: bool) -> None:
        """Move to the step's end. `is_valid` is the value of its own flag, which the caller has read."""
        if not is_valid:
            raise NotPSDError("The natural-gradient step lost positive definiteness. Use float64, or more noise.")
        self.mean.copy_(step.mean)
        self.precision_root.copy_(step.root.mT)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
        # The rows' default width comes from a sample of the data, so the stored one may differ.
        stored = state_dict.get(prefix + "raw_inducing_points")
        if stored is not None and len(stored) == len(self.raw_inducing_points):
            self.raw_inducing_points.data = stored.to(self.units, copy=True)
            self.units = self.units.new_ones(stored.shape[-1])
        super()._load_from_state_dict(state_dict, prefix, *args)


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
