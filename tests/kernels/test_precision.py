"""Autocast and TF32 are for the user's networks. The kernel keeps float32's digits under both."""

from contextlib import contextmanager

import pytest
import torch
from gpytorch.kernels import LinearKernel, PolynomialKernel, RBFKernel
from torch.utils._python_dispatch import TorchDispatchMode

from gpsig import SignatureKernel, pack, signature_gram
from tests.support.oracles import assert_all_close, walks, with_gradients

CHANNELS = 32
MIXING = torch.eye(CHANNELS).roll(1, 0) * 0.9  # a float32 tensor that no cast of a module reaches

LIFTS = {
    "none": lambda: None,
    "fused": lambda: RBFKernel() + LinearKernel(),
    "unfused module": lambda: PolynomialKernel(2),
    "float32 function": lambda: lambda u, v: (u @ MIXING) @ (v @ MIXING).mT,
    "function that narrows": lambda: lambda u, v: torch.einsum("...ic,...jc->...ij", u.float(), v.float()),
}


class CoarseProducts(TorchDispatchMode):
    """TF32 for a machine without it: a float32 matrix product sees its operands rounded."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket.__name__ in ("mm", "bmm", "addmm", "baddbmm") and args[0].dtype == torch.float32:
            args = [each.bfloat16().float() for each in args]
        return func(*args, **(kwargs or {}))


@contextmanager
def coarse_products():
    with CoarseProducts():
        assert (torch.full((1, 1), 1.001) @ torch.ones(1, 1)).item() == 1
        yield


each_setting = pytest.mark.parametrize(
    "setting", [lambda: torch.autocast("cpu"), coarse_products], ids=["autocast", "tf32"]
)


@each_setting
@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("lift", LIFTS.values(), ids=LIFTS)
def test_values_and_gradients_keep_their_digits(setting, backend, lift):
    x = walks(3, 6, CHANNELS, scale=0.15).float().requires_grad_()
    static = lift()
    expected = with_gradients(signature_gram(x, None, static, order=4, backend=backend), x)
    with setting():
        found = with_gradients(signature_gram(x, None, static, order=4, backend=backend), x)
    assert found[0].dtype == torch.float32
    assert_all_close(found, expected, 1e-5)


@each_setting
def test_a_kernels_own_transform_keeps_its_digits(setting):
    projection = torch.nn.Linear(CHANNELS, 3)
    kernel = SignatureKernel(RBFKernel(), channels=CHANNELS, transform=projection)
    rows = pack(walks(3, 6, CHANNELS)).float()
    expected = with_gradients(kernel(rows).to_dense(), projection.weight)
    with setting():
        assert_all_close(with_gradients(kernel(rows).to_dense(), projection.weight), expected, 1e-5)


def test_rows_from_a_network_under_autocast_are_solved_in_float32():
    kernel = SignatureKernel(RBFKernel(), channels=2)
    with torch.autocast("cpu"):
        rows = torch.nn.Linear(5, 8)(torch.randn(4, 5))
        found = [kernel(rows).to_dense(), kernel(rows, diag=True)]
    assert rows.dtype == torch.bfloat16 and all(each.dtype == torch.float32 for each in found)
    assert_all_close(found, [kernel(rows.double()).to_dense(), torch.ones(4)], 1e-5)


@pytest.fixture
def tf32():
    """`monkeypatch` cannot restore this setting, which is not a plain attribute."""
    matmul = torch.backends.cuda.matmul
    before = matmul.allow_tf32
    matmul.allow_tf32 = True
    yield
    matmul.allow_tf32 = before


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_on_a_card(backend, tf32):
    x = walks(3, 40, CHANNELS, scale=0.15).requires_grad_()
    expected = with_gradients(signature_gram(x, order=4), x)
    with torch.autocast("cuda"):
        found = with_gradients(signature_gram(x.float().cuda(), order=4, backend=backend).cpu(), x)
    assert_all_close(found, expected, 1e-4)
