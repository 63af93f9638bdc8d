"""Keeps a stock GPyTorch model on Cholesky factors, however many paths it has.

Above 800 points GPyTorch turns to conjugate gradients and Lanczos, which stop long before a Gram of paths is solved: a
variance can be ten times too large. That Gram is dense and costs far more than its factor, so they save nothing.
"""

import sys
from typing import Any, TypeAlias

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel
from gpytorch.lazy import LazyEvaluatedKernelTensor
from gpytorch.models.exact_prediction_strategies import DefaultPredictionStrategy
from linear_operator import LinearOperator, to_dense
from linear_operator.operators import CholLinearOperator, DenseLinearOperator, MatmulLinearOperator, ZeroLinearOperator
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from gpsig.runtime.hosting import process_settings

Operand: TypeAlias = Tensor | LinearOperator | float


class Gram(DenseLinearOperator):
    """A dense matrix that is solved by Cholesky, as are its sums and products with other kernels and with noise.

    The marginal likelihood asks no kernel how to solve, but it does ask the matrix.
    """

    def __add__(self, other: Operand) -> LinearOperator:
        return self if isinstance(other, ZeroLinearOperator) else Gram(self.tensor + _values(other))

    def mul(self, other: Operand) -> LinearOperator:
        return other if isinstance(other, ZeroLinearOperator) else Gram(self.tensor * _values(other))

    # Python tries a subclass's own reflected method first, so a plain dense matrix on the left gives a Gram too.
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


class LazyGram(LazyEvaluatedKernelTensor):
    """A path kernel's Gram before it is solved."""

    @property
    def dtype(self) -> torch.dtype:
        """That of the values, which follow the rows. GPyTorch's follows the parameters, and there may be none."""
        return torch.promote_types(working_dtype(self.x1.dtype), working_dtype(self.x2.dtype))

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        return self.evaluate_kernel().root_decomposition(method)


class CholeskyStrategy(DefaultPredictionStrategy):
    """An `ExactGP`'s predictions from one Cholesky factor, which is kept."""

    def __init__(self, train_inputs: Any, train_prior_dist: MultivariateNormal, *args: Any, **options: Any) -> None:
        if "root" not in options:  # a fantasy comes with its factors
            gram = Gram(train_prior_dist.lazy_covariance_matrix.to_dense())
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


def _pass_strategy_up(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """Give a sum or a product its members' `CholeskyStrategy`, as `ScaleKernel` takes its child's."""
    if child is None or not isinstance(parent, AdditiveKernel | ProductKernel):
        return
    has_own_strategy = type(parent).prediction_strategy is not Kernel.prediction_strategy
    is_wanted = any(getattr(member, "prediction_strategy", None) is CholeskyStrategy for member in child.modules())
    if is_wanted and not has_own_strategy:
        parent.prediction_strategy = CholeskyStrategy


# `RBFKernel() * kernel` calls nothing of `kernel`, and neither does the product ask it for a strategy. This hook of
# Torch's is the one public place where the two are seen together. It leaves every other module as it is.
register_module_module_registration_hook(_pass_strategy_up)
