"""Paths with weights, for a GP whose paths all have the same noise.

A path of weight w has the noise σ² / w. Multiplied by √w, its target has the noise σ², and so do all the others. Its
mean and its kernel values are then multiplied by √w too, which is the last column of its row.
"""

from typing import Any

from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean
from torch import Tensor

from gpsig.kernels.tree import dense_gram


class WeightedKernel(Kernel):
    """`√w √w' k(x, x')`, for a `kernel` on all but the last column."""

    normalize = False
    reads_whole_paths = True

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        values = dense_gram(self.kernel, x1[..., :-1], None if x2 is x1 else x2[..., :-1], diag=diag)
        return values * x1[..., -1] * x2[..., -1] if diag else values * x1[..., -1:] * x2[..., -1:].mT


class WeightedMean(ConstantMean):
    """`√w` times a constant."""

    def forward(self, rows: Tensor) -> Tensor:
        return super().forward(rows) * rows[..., -1]
