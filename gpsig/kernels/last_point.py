"""A linear kernel on where paths end."""

from typing import Any

from gpytorch.kernels import Kernel
from torch import Tensor


class LastPointKernel(Kernel):
    """The mean over channels of the product of two paths' standardised last points. Padding does not change it.

    Args:
        centre: `(channels,)`, subtracted from a last point.
        scale: `(channels,)`, by which it is then divided.
        covariates: The number of columns that follow the path in a row.
    """

    normalize = False
    reads_whole_paths = True
    centre: Tensor
    scale: Tensor

    def __init__(self, centre: Tensor, scale: Tensor, covariates: int) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)
        self.covariates = covariates

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        """`(..., n, m)` values for rows of any widths, or with `diag` `(..., n)`."""
        first = self._last_points(x1)
        second = self._last_points(x2)
        products = (first * second).sum(-1) if diag else first @ second.mT
        return products / len(self.scale)

    def _last_points(self, rows: Tensor) -> Tensor:
        end = rows.shape[-1] - self.covariates
        return (rows[..., end - len(self.scale) : end] - self.centre) / self.scale
