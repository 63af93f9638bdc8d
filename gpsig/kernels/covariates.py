"""A kernel on rows that hold a packed path, and after it some covariates."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from gpsig.kernels.base import PathKernel


class PathAndCovariateKernel(Kernel):
    """A mixture of a normalised path kernel s, a kernel r on the covariates, and their product. Its diagonal is 1.

        k = w₁ s r + w₂ s + w₃ r,    r(u, v) = exp(−Σⱼ dⱼ² / 2ℓⱼ²).

    For a number, dⱼ is the difference over `scale`. For a category it is √2 between different codes, as between their
    indicator vectors. The weights are a softmax of `raw_weights`.

    Args:
        path_kernel: s. The paths may have any length.
        scale: `(k,)`, the covariates' units.
        categorical: The positions among the covariates of those that are categories.
        **lengthscale_options: GPyTorch's `lengthscale_prior` and `lengthscale_constraint`.
    """

    has_lengthscale = True
    normalize = True
    scale: Tensor

    def __init__(
        self, path_kernel: PathKernel, scale: Tensor, categorical: Sequence[int], **lengthscale_options: Any
    ) -> None:
        super().__init__(ard_num_dims=len(scale), **lengthscale_options)
        self.ard_num_dims = None  # which GPyTorch would check against the whole row's width
        self.path_kernel = path_kernel
        self.categorical = list(categorical)
        self.numeric = [column for column in range(len(scale)) if column not in categorical]
        self.register_buffer("scale", scale.clone())
        self.register_parameter("raw_weights", torch.nn.Parameter(torch.zeros(3)))

    @property
    def weights(self) -> Tensor:
        """`(3,)`: those of the product, of the path alone, and of the covariates alone."""
        return self.raw_weights.softmax(0)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        count = len(self.scale)
        paths = x1[..., :-count]
        other_paths = paths if x2 is x1 else x2[..., :-count]
        on_paths = to_dense(self.path_kernel.forward(paths, other_paths, diag=diag))
        on_covariates = self._on_covariates(x1[..., -count:], x2[..., -count:], diag)
        of_product, of_path, of_covariates = self.weights
        return on_paths * (of_product * on_covariates + of_path) + of_covariates * on_covariates

    def _on_covariates(self, first: Tensor, second: Tensor, diag: bool) -> Tensor:
        lengthscales = self.lengthscale[0]
        exponents = []
        if self.numeric:
            units = (self.scale * lengthscales)[self.numeric]
            numbers = (first[..., self.numeric] / units, second[..., self.numeric] / units)
            exponents.append(self.covar_dist(*numbers, diag=diag, square_dist=True) / 2)
        if not diag:
            first = first[..., :, None, :]
            second = second[..., None, :, :]
        for column in self.categorical:
            exponents.append((first[..., column] != second[..., column]) / lengthscales[column] ** 2)
        return (-sum(exponents[1:], start=exponents[0])).exp()
