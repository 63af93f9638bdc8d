"""Static kernels as data, and back."""

import pytest
import torch
from gpytorch import kernels
from gpytorch.constraints import Interval
from torch.testing import assert_close

from gpsig import MaternKernel
from gpsig.storage.descriptions import describe, rebuild

POINTS = torch.linspace(-1, 2, 12, dtype=torch.float64).reshape(6, 2)
SHARED = kernels.RBFKernel()


class OwnKernel(kernels.RBFKernel):
    """A subclass, which may compute anything."""


@pytest.mark.parametrize(
    "kernel",
    [
        kernels.ScaleKernel(kernels.RQKernel(lengthscale_constraint=Interval(2, 5))),
        kernels.PeriodicKernel() * kernels.MaternKernel(1.5) + kernels.LinearKernel(),
        MaternKernel(1.2, learn_nu=True) + MaternKernel(0.7),
        SHARED + SHARED * kernels.LinearKernel(),
    ],
    ids=["constrained", "composite", "any smoothness", "shared term"],
)
def test_a_rebuilt_kernel_has_the_same_values(kernel):
    kernel = kernel.double()
    for position, parameter in enumerate(kernel.parameters()):
        parameter.data += 0.3 * (position + 1)
    assert_close(rebuild(describe(kernel))(POINTS).to_dense(), kernel(POINTS).to_dense(), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize(
    "kernel",
    [
        torch.cdist,
        kernels.LinearKernel() + OwnKernel(),
        kernels.RBFKernel(ard_num_dims=2),
        kernels.ScaleKernel(kernels.RBFKernel(active_dims=[0])),
        kernels.RBFKernel(batch_shape=torch.Size([2])),
    ],
    ids=["function", "subclass", "ARD", "active_dims", "batch"],
)
def test_what_a_description_would_lose_has_none(kernel):
    assert describe(kernel) is None
