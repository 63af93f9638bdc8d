"""Normal distributions that solve no kernel entry until it is read, and use Cholesky under any global setting."""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, Self, TypeAlias

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator.operators import (
    BlockDiagLinearOperator,
    DenseLinearOperator,
    DiagLinearOperator,
    LinearOperator,
    RootLinearOperator,
    TriangularLinearOperator,
)
from torch import Tensor

from gpsig.data.typing import Index
from gpsig.gp import entries, kronecker
from gpsig.gp.gaussian import cholesky, log_marginal_likelihood
from gpsig.runtime.hosting import eager

Deferred: TypeAlias = Callable[[], Tensor]  # a tensor that is computed only if it is asked for
# From a shape `(count, ..., n)` to that many `(count, ..., n, outputs)` draws of mean 0.
Draw: TypeAlias = Callable[[torch.Size], Tensor]

MOST_FACTORED = 1024  # entries; the draws at more than these are made part by part, if that can be done

ONE_SAMPLE = torch.Size()


def deferred(compute: Deferred) -> Deferred:
    """`compute`, to be run at most once, with gradients on or off as they are at this call."""
    with_gradients = torch.is_grad_enabled()

    @cache
    def run() -> Tensor:
        with torch.set_grad_enabled(with_gradients):
            return compute()

    return eager(run)


class DeferredCovariance(DenseLinearOperator):
    """The covariance of outputs at `(..., n)` paths, held for outputs that are divided by an `(outputs,)` scale.

    Factoring it in those units keeps jitter in proportion, whatever the targets' own. `unscaled` computes it, in the
    layout of the subclass, and `diagonal` computes its `(..., 1 or outputs, n)` diagonal alone.
    """

    def __new__(cls, unscaled: Deferred | Tensor | None = None, *others: object) -> Any:
        # Inherited methods build their results as `self.__class__(tensor)`.
        if isinstance(unscaled, Tensor) and not others:
            return DenseLinearOperator(unscaled)
        return super().__new__(cls)

    def __init__(self, unscaled: Deferred, diagonal: Deferred, scale: Tensor, paths_shape: torch.Size) -> None:
        # No closure here may hold self: a cycle would keep n² numbers alive until the garbage collector runs.
        matrix = deferred(unscaled)
        self.unscaled = matrix
        self.unscaled_diagonal = deferred(diagonal)
        self.unscaled_root = deferred(lambda: cholesky(matrix()))
        self.scale = scale
        self.paths_shape = paths_shape
        # The parent's constructor would set these, but it needs the finished matrix.
        self._differentiable_kwargs: dict[str, Tensor] = {}
        self._nondifferentiable_kwargs: dict[str, object] = {}

    @classmethod
    def of_values(cls, unscaled: Tensor, diagonal: Tensor, scale: Tensor, paths_shape: torch.Size) -> Self:
        return cls(lambda: unscaled, lambda: diagonal, scale, paths_shape)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        # A copy holds the numbers, and not the kernel and the training set that would give them.
        return self.of_values, (self.unscaled(), self.unscaled_diagonal(), self.scale, self.paths_shape)

    @property
    def outputs(self) -> int:
        return len(self.scale)

    @cached_property
    def tensor(self) -> Tensor:
        # Whether there is a gradient was settled when `unscaled` was deferred, not by whoever reads this first.
        with torch.enable_grad():
            return self._laid_out(self.unscaled(), is_root=False)

    @property
    def dtype(self) -> torch.dtype:
        return self.scale.dtype

    @property
    def device(self) -> torch.device:
        return self.scale.device

    def variances(self) -> Tensor:
        """`(..., n, outputs)`."""
        return (self.unscaled_diagonal().mT * self.scale**2).expand(*self.paths_shape, -1)

    def plus_noise(self, noise: Tensor) -> "DeferredCovariance":
        """Add `(..., 1 or outputs, 1 or n)` variances, in the units of `unscaled`."""
        raise NotImplementedError

    def of_outputs(self, chosen: list[int]) -> "DeferredCovariance":
        """The covariance of some of the outputs, with still no kernel entry solved."""
        raise NotImplementedError

    def log_density(self, residuals: Tensor) -> Tensor:
        """That of `(..., n, outputs)` residuals in the units of `unscaled`, less `log(2π) / 2` for each."""
        raise NotImplementedError

    def evaluate_kernel(self) -> Self:
        return self

    @property
    def _args(self) -> tuple[Tensor]:
        return (self.tensor,)

    def _choose_root_method(self) -> str:
        return "cholesky"

    def _laid_out(self, matrix: Tensor, *, is_root: bool) -> Tensor:
        """`unscaled` or its factor, in this operator's units and shape."""
        raise NotImplementedError

    def _diagonal_of(self, chosen: list[int]) -> Tensor:
        diagonal = self.unscaled_diagonal()
        return diagonal if diagonal.shape[-2] == 1 else diagonal[..., chosen, :]


class Covariance(DeferredCovariance):
    """Independent outputs. `unscaled` is `(..., 1 or outputs, n, n)`, so they may share a factor.

    The operator is `(..., outputs, n, n)`, with no output axis if there is only one.
    """

    def plus_noise(self, noise: Tensor) -> "Covariance":
        noise = noise.expand(*noise.shape[:-1], self.paths_shape[-1])
        return Covariance(
            lambda: self.unscaled() + noise.diag_embed(),
            lambda: self.unscaled_diagonal() + noise,
            self.scale,
            self.paths_shape,
        )

    def of_outputs(self, chosen: list[int]) -> "Covariance":
        def unscaled() -> Tensor:
            matrices = self.unscaled()
            return matrices if matrices.shape[-3] == 1 else matrices[..., chosen, :, :]

        return Covariance(unscaled, lambda: self._diagonal_of(chosen), self.scale[chosen], self.paths_shape)

    def log_density(self, residuals: Tensor) -> Tensor:
        matrix = self.unscaled()
        root = self.unscaled_root()
        outputs_share_matrix = root.shape[-3] == 1
        if outputs_share_matrix:
            return log_marginal_likelihood(matrix.squeeze(-3), residuals, root.squeeze(-3))
        return log_marginal_likelihood(matrix, residuals.mT[..., None], root).sum(-1)

    def __add__(self, other: Tensor | LinearOperator | float) -> LinearOperator:
        if isinstance(other, DiagLinearOperator) and self.outputs == 1 and other.shape == self.shape:
            return self.plus_noise(other.diagonal()[..., None, :] / self.scale**2)
        return super().__add__(other)

    def _size(self) -> torch.Size:
        *batch, count = self.paths_shape
        output_axis = [] if self.outputs == 1 else [self.outputs]
        return torch.Size([*batch, *output_axis, count, count])

    def _diagonal(self) -> Tensor:
        variances = self.variances()
        return variances[..., 0] if self.outputs == 1 else variances.mT

    def _cholesky(self, upper: bool = False) -> TriangularLinearOperator:
        root = self._laid_out(self.unscaled_root(), is_root=True)
        return TriangularLinearOperator(root.mT if upper else root, upper=upper)

    def _laid_out(self, matrix: Tensor, *, is_root: bool) -> Tensor:
        scaled = matrix * self.scale[:, None, None] ** (1 if is_root else 2)
        if self.outputs == 1:
            scaled = scaled.squeeze(-3)
        return scaled.expand(self.shape)


class JointCovariance(DeferredCovariance):
    """Correlated outputs. `unscaled` is a matrix of `entries`, and `draw` samples it without forming it.

    The operator is `(..., outputs * n, outputs * n)`, one output after another, like that of independent outputs.
    """

    def __init__(
        self, unscaled: Deferred, diagonal: Deferred, scale: Tensor, paths_shape: torch.Size, draw: Draw | None = None
    ) -> None:
        super().__init__(unscaled, diagonal, scale, paths_shape)
        self.draw = draw

    def plus_noise(self, noise: Tensor) -> "JointCovariance":
        for_each_output = noise.mT.expand(*noise.mT.shape[:-1], self.outputs)
        return self.plus_correlated_noise(for_each_output.diag_embed())

    def plus_correlated_noise(self, noise: Tensor) -> "JointCovariance":
        """Add noise whose covariance within each path is `(..., 1 or n, outputs, outputs)`, unscaled."""
        draw = self.draw
        return JointCovariance(
            lambda: self.unscaled() + entries.block_diagonal(noise, self.paths_shape[-1]),
            lambda: self.unscaled_diagonal() + noise.diagonal(dim1=-2, dim2=-1).mT,
            self.scale,
            self.paths_shape,
            None if draw is None else lambda shape: draw(shape) + entries.draw_within_paths(noise, shape),
        )

    def of_outputs(self, chosen: list[int]) -> DeferredCovariance:
        def unscaled() -> Tensor:
            matrix = entries.flattened(self._by_path(self.unscaled())[..., chosen, :, :][..., chosen])
            return matrix[..., None, :, :] if len(chosen) == 1 else matrix

        parts = (unscaled, lambda: self._diagonal_of(chosen), self.scale[chosen], self.paths_shape)
        if len(chosen) == 1:
            return Covariance(*parts)
        draw = self.draw
        return JointCovariance(*parts, None if draw is None else lambda shape: draw(shape)[..., chosen])

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        if self.draw is None or self.shape[-1] <= MOST_FACTORED:
            return super().zero_mean_mvn_samples(num_samples)
        return (self.draw(torch.Size([num_samples, *self.paths_shape])) * self.scale).mT.flatten(-2)

    def log_density(self, residuals: Tensor) -> Tensor:
        return entries.log_density(self.unscaled(), residuals)

    def root_decomposition(self, method: str | None = None) -> RootLinearOperator:
        # Factored path by path, the draws at the first paths do not depend on those after them. BoTorch needs that.
        return RootLinearOperator(self._laid_out(self.unscaled_root(), is_root=True))

    def _size(self) -> torch.Size:
        *batch, count = self.paths_shape
        return torch.Size([*batch, self.outputs * count, self.outputs * count])

    def _diagonal(self) -> Tensor:
        return self.variances().mT.flatten(-2)

    def _laid_out(self, matrix: Tensor, *, is_root: bool) -> Tensor:
        scaled = self._by_path(matrix) * self.scale[:, None, None]
        if not is_root:
            scaled = scaled * self.scale
        return entries.flattened(scaled.transpose(-4, -3).mT).expand(self.shape)

    def _by_path(self, matrix: Tensor) -> Tensor:
        """`(..., n, outputs, n, outputs)`."""
        sizes = (self.paths_shape[-1], self.outputs)
        return matrix.unflatten(-1, sizes).unflatten(-3, sizes)


class KroneckerCovariance(JointCovariance):
    """The prior of correlated outputs, `K ⊗ B + I ⊗ Σ`, whose density needs only the eigendecomposition of `K`.

    `gram` computes the `(..., n, n)` matrix `K`. The signal `B` and any noise `Σ` are `(outputs, outputs)`.
    """

    def __init__(
        self,
        gram: Deferred,
        gram_diagonal: Deferred,
        signal: Tensor,
        noise: Tensor | None,
        scale: Tensor,
        paths_shape: torch.Size,
    ) -> None:
        gram = deferred(gram)
        added = torch.zeros_like(signal) if noise is None else noise

        def draw(shape: torch.Size) -> Tensor:
            values = entries.spread_over_paths(gram(), entries.draw_within_paths(signal, shape))
            return values if noise is None else values + entries.draw_within_paths(noise, shape)

        super().__init__(
            lambda: entries.noisy_covariance(gram(), signal, added[None]),
            lambda: gram_diagonal()[..., None, :] * signal.diagonal()[:, None] + added.diagonal()[:, None],
            scale,
            paths_shape,
            draw,
        )
        self._parts = (gram, gram_diagonal, signal, noise)

    @classmethod
    def of_factors(
        cls, gram: Tensor, signal: Tensor, noise: Tensor | None, scale: Tensor, paths_shape: torch.Size
    ) -> Self:
        return cls(lambda: gram, lambda: gram.diagonal(dim1=-2, dim2=-1), signal, noise, scale, paths_shape)

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[object, ...]]:
        gram, _, signal, noise = self._parts
        return self.of_factors, (gram(), signal, noise, self.scale, self.paths_shape)

    def plus_correlated_noise(self, noise: Tensor) -> JointCovariance:
        if noise.shape[:-2] != (1,):
            return super().plus_correlated_noise(noise)
        gram, gram_diagonal, signal, earlier = self._parts
        total = noise[0] if earlier is None else earlier + noise[0]
        return KroneckerCovariance(gram, gram_diagonal, signal, total, self.scale, self.paths_shape)

    def log_density(self, residuals: Tensor) -> Tensor:
        gram, _, signal, noise = self._parts
        if noise is None or residuals.ndim > 2:
            return super().log_density(residuals)
        return kronecker.log_density(gram(), signal, noise, residuals)


class CholeskyNormal(MultivariateNormal):
    """One output at `n` paths, and the base of the distribution of several."""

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


class CholeskyMultitaskNormal(CholeskyNormal, MultitaskMultivariateNormal):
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
