"""Static kernels as data, and back."""

import pytest
import torch
from gpytorch import kernels
from gpytorch.constraints import Interval
from torch.testing import assert_close

from gpsig import MaternKernel
from gpsig.storage.files import from_plain, to_plain
from gpsig.storage.migrations import with_recipe
from gpsig.storage.recipes import restore_kernel, store_kernel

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
        kernels.RBFKernel(ard_num_dims=2) + kernels.ScaleKernel(kernels.RBFKernel(active_dims=[0])),
    ],
    ids=["constrained", "composite", "any smoothness", "shared term", "by channel"],
)
def test_a_rebuilt_kernel_has_the_same_values(kernel):
    kernel = kernel.double()
    for position, parameter in enumerate(kernel.parameters()):
        parameter.data += 0.3 * (position + 1)
    twin = restore_kernel(from_plain(to_plain(store_kernel(kernel))))
    assert_close(twin(POINTS).to_dense(), kernel(POINTS).to_dense(), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("kernel", [torch.cdist, kernels.LinearKernel() + OwnKernel()], ids=["function", "subclass"])
def test_the_users_own_code_is_not_stored(kernel):
    assert store_kernel(kernel) is None


def test_a_description_from_an_earlier_file_gives_its_kernel():
    def node(name, *children, **options):
        return {"name": name, "children": list(children), "options": options, "values": {}}

    description = node("sum", node("scale", node("half-integer matern", nu=0.5)), node("linear"))
    values = {
        "kernels.0.raw_outputscale": 3.0,
        "kernels.0.base_kernel.raw_lengthscale": 2.0,
        "kernels.1.raw_variance": 5.0,
    }
    description["values"] = {name: torch.tensor(value) for name, value in values.items()}
    expected = 3 * (-torch.cdist(POINTS, POINTS) / 2).exp() + 5 * POINTS @ POINTS.T
    assert_close(restore_kernel(with_recipe(description))(POINTS).to_dense(), expected)
