"""Normal distributions over one output or several, on the operators of `covariances`."""

import math

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import BlockDiagLinearOperator, LinearOperator, RootLinearOperator
from torch import Tensor

from gpsig.data.typing import Index
from gpsig.gp.covariances import DeferredCovariance, JointCovariance

ONE_SAMPLE = torch.Size()


class _ByCholesky(MultivariateNormal):
    """What the two distributions below share."""

    @property
    def scaled_covariance(self) -> DeferredCovariance | None:
        """The covariance, or None once slicing or arithmetic has put an ordinary operator in its place."""
        operator = self.lazy_covariance_matrix
        if isinstance(operator, BlockDiagLinearOperator):
            operator = operator.base_linear_op
        return operator if isinstance(operator, DeferredCovariance) else None

    @property
    def variance(self) -> Tensor:
        covariance = self.scaled_covariance
        if covariance is None:
            return super().variance
        # GPyTorch's own floor is absolute, so it would swamp targets in small units.
        floor = torch.finfo(covariance.dtype).eps * covariance.scale**2
        variances = covariance.variances().maximum(floor)
        return variances.squeeze(-1) if covariance.outputs == 1 else variances

    def log_prob(self, value: Tensor) -> Tensor:
        covariance = self.scaled_covariance
        if covariance is None:
            return self._ordinary_log_prob(value - self.mean)
        residuals = value - self.mean
        if covariance.outputs == 1:
            residuals = residuals[..., None]
        constants = (covariance.scale * math.sqrt(2 * math.pi)).log().where(~residuals.isnan(), 0)
        return covariance.log_density(residuals / covariance.scale) - constants.sum((-2, -1))

    def rsample(self, sample_shape: torch.Size = ONE_SAMPLE, base_samples: Tensor | None = None) -> Tensor:
        operator = self.lazy_covariance_matrix
        if isinstance(operator, DeferredCovariance | RootLinearOperator):
            return super().rsample(sample_shape, base_samples)
        return type(self)(self.mean, RootLinearOperator(operator.cholesky())).rsample(sample_shape, base_samples)

    def _ordinary_log_prob(self, residuals: Tensor) -> Tensor:
        root = self.lazy_covariance_matrix.cholesky().to_dense()
        centred = torch.distributions.MultivariateNormal(
            torch.zeros_like(self.loc), scale_tril=root, validate_args=False
        )
        return centred.log_prob(residuals)


class CholeskyNormal(_ByCholesky):
    """One output at `n` paths."""


class CholeskyMultitaskNormal(_ByCholesky, MultitaskMultivariateNormal):
    """Several outputs at `n` paths. The covariance holds one output after another."""

    def __init__(
        self,
        mean: Tensor,
        covariance_matrix: Tensor | LinearOperator,
        validate_args: bool = False,
        interleaved: bool = False,
    ) -> None:
        # Inherited arithmetic rebuilds a distribution without saying how its covariance is laid out, so the default
        # for `interleaved` must be the layout used here.
        super().__init__(mean, covariance_matrix, validate_args, interleaved)

    def of_outputs(self, chosen: list[int]) -> MultivariateNormal:
        """The distribution of some of the outputs, with still no kernel entry solved."""
        covariance = self.scaled_covariance
        assert covariance is not None
        return normal(self.mean[..., chosen], covariance.of_outputs(chosen))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> MultivariateNormal:
        """The distribution of `mean[index]`. GPyTorch's own takes the wrong entries for some slices of this layout."""
        *batch_index, paths, outputs = _for_every_axis(index, self.mean.ndim)
        count, width = self.event_shape
        positions = torch.arange(count * width, device=self.loc.device).view(width, count).T[paths, outputs]
        mean = self.mean[tuple(batch_index)][..., paths, outputs]
        covariance = self.lazy_covariance_matrix
        if batch_index:
            covariance = covariance[tuple(batch_index)]
        chosen = positions.t().flatten()
        covariance = covariance[..., chosen, :][..., chosen]
        if positions.ndim == 2:
            return CholeskyMultitaskNormal(mean, covariance)
        return CholeskyNormal(mean if positions.ndim else mean[..., None], covariance)

    def _ordinary_log_prob(self, residuals: Tensor) -> Tensor:
        return super()._ordinary_log_prob(residuals.mT.flatten(-2))


def normal(mean: Tensor, covariance: DeferredCovariance) -> MultivariateNormal:
    """The distribution with this `(..., n, outputs)` mean. It has no output axis if there is only one output."""
    return with_covariance(mean[..., 0] if covariance.outputs == 1 else mean, covariance)


def with_covariance(mean: Tensor, covariance: DeferredCovariance) -> MultivariateNormal:
    """The distribution with this covariance, and a `mean` that has no output axis if there is only one output."""
    if covariance.outputs == 1:
        return CholeskyNormal(mean, covariance)
    if isinstance(covariance, JointCovariance):
        return CholeskyMultitaskNormal(mean, covariance)
    return CholeskyMultitaskNormal(mean, BlockDiagLinearOperator(covariance))


def _for_every_axis(index: Index | tuple[Index, ...], axes: int) -> list[Index]:
    """An index with whole slices in place of its ellipsis, and for the last axes if it leaves those out."""
    parts = list(index) if isinstance(index, tuple) else [index]
    ellipsis = next((position for position, part in enumerate(parts) if part is ...), len(parts))
    before = parts[:ellipsis]
    after = parts[ellipsis + 1 :]
    if len(before) + len(after) > axes:
        raise IndexError(f"The distribution's mean has {axes} axes, but the index is {index}.")
    return [*before, *[slice(None)] * (axes - len(before) - len(after)), *after]
