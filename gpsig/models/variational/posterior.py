"""The variational distribution of the function at the inducing paths."""

from __future__ import annotations

from typing import NamedTuple

import torch
from gpytorch import Module
from linear_operator.utils.errors import NotPSDError
from torch import Tensor, nn

from gpsig.gp.correlations import correlation_of
from gpsig.gp.gaussian import unwhiten, whiten
from gpsig.runtime.memory import require_memory

COPIES = 7  # of the roots, or of some paths' projections for each of them, that a fit holds at once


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
            >>> model = VariationalPathGP([[0, 1, 2], [0, -1, -2]], [1.0, -1.0], views=["path"], inducing_length=3)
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

    @torch.no_grad()
    def forget(self) -> None:
        """Go back to the prior."""
        self.mean.zero_()
        self.precision_root.zero_().diagonal(dim1=-2, dim2=-1).fill_(1)

    def place(self, rows: Tensor, units: Tensor) -> None:
        """Take as many other inducing rows, of any width."""
        self.units = units
        self.raw_inducing_points.data = rows / units

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
        # The rows' default width comes from a sample of the data, so the stored one may differ.
        stored = state_dict.get(prefix + "raw_inducing_points")
        if stored is not None and len(stored) == len(self.raw_inducing_points):
            self.place(stored.to(self.units), self.units.new_ones(stored.shape[-1]))
        super()._load_from_state_dict(state_dict, prefix, *args)


def require_room(size: int, roots: int, like: Tensor, paths: int = 0) -> None:
    """Refuse a posterior with so many inducing rows and roots if it would not fit, with so many paths at once."""
    require_memory(
        COPIES * roots * size * max(size, paths) * like.element_size(),
        like.device,
        f"A posterior at {size:,} inducing paths for each of {roots:,} classes or outputs",
        "Lower inducing=. For many classes, SignatureGPClassifier needs far less.",
    )
