"""The covariance between two plans."""

from typing import Any

import torch
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from numpy.typing import NDArray
from torch import Tensor, nn

from gpsig.bo.features import ScheduleFeatures, typical_lengthscales
from gpsig.gp.priors import on_log_scale
from gpsig.kernels.signature import SignatureKernel

ORDER = 2
KNOTS = 5


class PlanKernel(Kernel):
    """On the rows of a `Domain`: `(a signature(x, y) + b outline(x, y)) settings(x, y)`.

    The outline is an RBF kernel on each channel's mean around a few knots. It learns from few trials when in a run the
    controls matter, and leaves order and detail to the signature kernel. The settings have an RBF kernel in which two
    categories differ by 1 or by 0. Each knot and each setting has a lengthscale of its own.
    """

    is_category: Tensor
    to_knots: Tensor

    def __init__(self, points: int, channels: int, is_category: NDArray) -> None:
        super().__init__()
        lift = RBFKernel(ard_num_dims=len(typical_lengthscales(channels)), lengthscale_constraint=on_log_scale())
        scaled_lift = ScaleKernel(lift, outputscale_constraint=on_log_scale())
        self.signature = SignatureKernel(scaled_lift, channels=channels, order=ORDER, transform=ScheduleFeatures())
        self.register_buffer("is_category", torch.tensor(is_category))
        self.register_buffer("to_knots", torch.kron(_knot_weights(points), torch.eye(channels)))
        self.log_variances = nn.Parameter(torch.zeros(2))
        self.log_knot_lengthscales = nn.Parameter(torch.zeros(self.to_knots.shape[1]))
        self.log_setting_lengthscales = nn.Parameter(torch.zeros(len(is_category)))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        variances = self.log_variances.exp()
        if diag and x1 is x2:
            return variances.sum().expand(x1.shape[:-1])

        def differences(first: Tensor, second: Tensor) -> Tensor:
            return first - second if diag else first[..., :, None, :] - second[..., None, :, :]

        path_width = len(self.to_knots)
        paths = x1[..., :path_width]
        other_paths = paths if x1 is x2 else x2[..., :path_width]
        signature = self.signature.forward(paths, other_paths, diag=diag).to_dense()
        outline = _rbf(differences(paths @ self.to_knots, other_paths @ self.to_knots), self.log_knot_lengthscales)
        covariance = variances[0] * signature + variances[1] * outline
        if len(self.is_category) == 0:
            return covariance
        in_settings = differences(x1[..., path_width:], x2[..., path_width:])
        return covariance * _rbf(in_settings.where(~self.is_category, in_settings != 0), self.log_setting_lengthscales)


def _knot_weights(points: int) -> Tensor:
    """`(points, knots)`: each column is a triangle that reaches to the next knots, and sums to 1."""
    knots = min(points, KNOTS)
    distances = torch.linspace(0, knots - 1, points, dtype=torch.float64)[:, None] - torch.arange(knots)
    triangles = (1 - distances.abs()).clamp(min=0)
    return triangles / triangles.sum(0)


def _rbf(differences: Tensor, log_lengthscales: Tensor) -> Tensor:
    return torch.exp(differences.square() @ (-0.5 * (-2 * log_lengthscales).exp()))
