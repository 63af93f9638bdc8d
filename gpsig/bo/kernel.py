"""The covariance between two plans."""

from typing import Any

import torch
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from numpy.typing import NDArray
from torch import Tensor, nn

from gpsig.bo.features import ScheduleFeatures, typical_lengthscales
from gpsig.kernels.signature import SignatureKernel
from gpsig.models.priors import on_log_scale

ORDER = 2


class PlanKernel(Kernel):
    """On the rows of a `Domain`: the signature kernel of the paths, times `exp(-d² / 2)` for their settings.

    `d²` sums each setting's squared difference over its squared lengthscale. Two categories differ by 1 or by 0.
    """

    is_category: Tensor

    def __init__(self, channels: int, is_category: NDArray) -> None:
        super().__init__()
        lift = RBFKernel(ard_num_dims=len(typical_lengthscales(channels)), lengthscale_constraint=on_log_scale())
        scaled_lift = ScaleKernel(lift, outputscale_constraint=on_log_scale())
        self.signature = SignatureKernel(scaled_lift, channels=channels, order=ORDER, transform=ScheduleFeatures())
        self.log_setting_lengthscales = nn.Parameter(torch.zeros(len(is_category)))
        self.register_buffer("is_category", torch.tensor(is_category))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if diag and x1 is x2:
            return x1.new_ones(x1.shape[:-1])
        path_width = x1.shape[-1] - len(self.is_category)
        paths = x1[..., :path_width]
        other_paths = paths if x1 is x2 else x2[..., :path_width]
        covariance = self.signature.forward(paths, other_paths, diag=diag).to_dense()
        if len(self.is_category) == 0:
            return covariance

        codes = x1[..., path_width:]
        other_codes = x2[..., path_width:]
        differences = codes - other_codes if diag else codes[..., :, None, :] - other_codes[..., None, :, :]
        differences = differences.where(~self.is_category, differences != 0)
        return covariance * torch.exp(-(differences / self.log_setting_lengthscales.exp()).square().sum(-1) / 2)
