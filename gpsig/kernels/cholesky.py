"""Keeps a stock GPyTorch model on Cholesky factors, however many paths it has.

Above 800 points GPyTorch turns to conjugate gradients and Lanczos, which stop long before a Gram of paths is solved: a
variance can be ten times too large. That Gram is dense and costs far more than its factor, so they save nothing.

The outermost kernel decides how a model is solved, and GPyTorch's wrappers do not ask their members. No public hook
reaches the matrix that a wrapper returns, so two methods of `Kernel` itself are wrapped, at the end of this file. A
kernel that holds no path kernel gets from them just what GPyTorch gives.
"""

import sys
from functools import wraps
from typing import Any, TypeAlias

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import InducingPointKernel, Kernel, ScaleKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import (
    AddedDiagLinearOperator,
    CholLinearOperator,
    ConstantDiagLinearOperator,
    DenseLinearOperator,
    DiagLinearOperator,
    KroneckerProductDiagLinearOperator,
    KroneckerProductLinearOperator,
    MatmulLinearOperator,
    ZeroLinearOperator,
)
from torch import Tensor

from gpsig.runtime.hosting import process_settings

Operand: TypeAlias = Tensor | LinearOperator | float

_STOCK_CALL = Kernel.__call__
_STOCK_STRATEGY = Kernel.prediction_strategy


class CholeskyGram(DenseLinearOperator):
    """A dense matrix that is solved by Cholesky, as are its sums and products with other kernels and with noise.

    The marginal likelihood asks no kernel how to solve, but it does ask the matrix.
    """

    def __add__(self, other: Operand) -> LinearOperator:
        return self if isinstance(other, ZeroLinearOperator) else CholeskyGram(self.tensor + _values(other))

    def mul(self, other: Operand) -> LinearOperator:
        return other if isinstance(other, ZeroLinearOperator) else CholeskyGram(self.tensor * _values(other))

    # Python tries a subclass's own reflected method first, so a plain dense matrix on the left gives one too.
    def __radd__(self, other: Operand) -> LinearOperator:
        return self + other

    def __rmul__(self, other: Operand) -> LinearOperator:
        return self.mul(other)

    def solve(self, right_tensor: Tensor, left_tensor: Tensor | None = None) -> Tensor:
        return CholLinearOperator(self.cholesky()).solve(right_tensor, left_tensor)

    def inv_quad_logdet(self, *args: Any, **options: Any) -> tuple[Tensor | None, Tensor | None]:
        return CholLinearOperator(self.cholesky()).inv_quad_logdet(*args, **options)

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return super().root_decomposition(method=method or "cholesky")

    def root_inv_decomposition(
        self, initial_vectors: Tensor | None = None, test_vectors: Tensor | None = None, method: str | None = None
    ) -> LinearOperator:
        return super().root_inv_decomposition(initial_vectors, test_vectors, method or "cholesky")


class KroneckerGram(KroneckerProductLinearOperator):
    """A multitask Gram. It keeps its factors, which BoTorch reads, and which solve it exactly under diagonal noise."""

    def __add__(self, other: Operand) -> LinearOperator:
        if isinstance(other, ConstantDiagLinearOperator | KroneckerProductDiagLinearOperator):
            return super().__add__(other)
        return CholeskyGram(self.to_dense()) + other


class LazyGram(LazyEvaluatedKernelTensor):
    """The Gram of a path kernel, or of a kernel that holds one, before it is solved."""

    @property
    def dtype(self) -> torch.dtype:
        """That of the values, which follow the rows. GPyTorch's follows the parameters, and there may be none."""
        return torch.promote_types(working_dtype(self.x1.dtype), working_dtype(self.x2.dtype))

    def __add__(self, other: Operand) -> LinearOperator:
        if isinstance(other, LazyEvaluatedKernelTensor):  # a model's `forward` adds two kernels' Grams
            return self.evaluate_kernel() + other
        return NoisyLazyGram(self, other) if isinstance(other, DiagLinearOperator) else super().__add__(other)

    def __radd__(self, other: Operand) -> LinearOperator:
        return self + other

    def mul(self, other: Operand) -> LinearOperator:
        return self.evaluate_kernel().mul(other)

    def __rmul__(self, other: Operand) -> LinearOperator:
        return self.mul(other)

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return self.evaluate_kernel().root_decomposition(method)

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        return self.evaluate_kernel().zero_mean_mvn_samples(num_samples)  # a wrapper may widen the rows' dtype


class NoisyLazyGram(AddedDiagLinearOperator):
    """A `LazyGram` plus noise. It stays lazy, so that its variances need no other entry."""

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return self.evaluate_kernel().root_decomposition(method)


class CholeskyStrategy(DefaultPredictionStrategy):
    """An `ExactGP`'s predictions from one Cholesky factor, which is kept."""

    def __init__(self, train_inputs: Any, train_prior_dist: MultivariateNormal, *args: Any, **options: Any) -> None:
        if "root" not in options:  # a fantasy comes with its factors
            gram = CholeskyGram(train_prior_dist.lazy_covariance_matrix.to_dense())
            train_prior_dist = type(train_prior_dist)(train_prior_dist.mean, gram)
        super().__init__(train_inputs, train_prior_dist, *args, **options)

    @property
    def mean_cache(self) -> Tensor:
        if settings.observation_nan_policy.value() != "mask":
            return super().mean_cache
        with process_settings, settings.max_cholesky_size(sys.maxsize):  # a masked matrix asks no Gram how to solve
            return super().mean_cache

    def get_fantasy_strategy(self, *args: Any, **options: Any) -> "CholeskyStrategy":
        with process_settings, settings.max_cholesky_size(sys.maxsize):  # nor does one with rows joined to it
            return super().get_fantasy_strategy(*args, **options)

    def exact_predictive_covar(self, test_test_covar: Operand, test_train_covar: LinearOperator) -> LinearOperator:
        # This is GPyTorch's fast_pred_var, which is exact with a Cholesky factor. Otherwise it solves for each call.
        if settings.skip_posterior_variances.on():
            return super().exact_predictive_covar(test_test_covar, test_train_covar)
        explained = test_train_covar @ self.covar_cache
        if isinstance(test_test_covar, Tensor):
            return DenseLinearOperator(test_test_covar - explained @ explained.mT)
        return test_test_covar + MatmulLinearOperator(explained, -explained.mT)


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of the kernel on rows of this one: float64 for integers, and float32 for half precision."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else torch.float64


def _values(operand: Operand) -> Tensor | float:
    return to_dense(operand) if isinstance(operand, LinearOperator) else operand


def _holds_path_kernel(kernel: Kernel) -> bool:
    """Whether it is or holds one. Under inducing points the Gram has a low rank, which GPyTorch solves exactly."""
    while isinstance(kernel, ScaleKernel):  # which keeps its member's rank and its strategy
        kernel = kernel.base_kernel
    if isinstance(kernel, InducingPointKernel):
        return False
    return any(getattr(type(part), "prediction_strategy", None) is CholeskyStrategy for part in kernel.modules())


@wraps(_STOCK_CALL)
def _call(self: Kernel, *args: Any, **options: Any) -> LinearOperator | Tensor:
    result = _STOCK_CALL(self, *args, **options)
    if isinstance(result, Tensor | CholeskyGram) or not _holds_path_kernel(self):
        return result
    if isinstance(result, LazyEvaluatedKernelTensor):
        return LazyGram(result.x1, result.x2, result.kernel, result.last_dim_is_batch, **result.params)
    if isinstance(result, KroneckerProductLinearOperator):
        return KroneckerGram(*(CholeskyGram(factor.to_dense()) for factor in result.linear_ops))
    return CholeskyGram(result.to_dense())


@wraps(_STOCK_STRATEGY)
def _prediction_strategy(self: Kernel, *args: Any, **options: Any) -> DefaultPredictionStrategy:
    return CholeskyStrategy(*args, **options) if _holds_path_kernel(self) else _STOCK_STRATEGY(self, *args, **options)


Kernel.__call__ = _call
Kernel.prediction_strategy = _prediction_strategy
