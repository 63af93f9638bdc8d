"""The options that a model was made with, kept so that it can be saved, made again, or checked against a checkpoint."""

from dataclasses import dataclass

from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import Mean
from torch import nn

from gpsig.kernels.lifts import StaticKernel


@dataclass(frozen=True)
class ModelOptions:
    """The options that both models have, as the user gave them. Their names are part of the stored format."""

    static_kernel: StaticKernel | None = None
    transform: nn.Module | None = None
    add_time: bool | None = None
    order: int = 2
    covar_module: Kernel | None = None
    mean_module: Mean | None = None
    likelihood: Likelihood | str | None = None
    standardize: bool = True
    depth: int | None = None
