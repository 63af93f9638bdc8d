"""One huge value, such as a file's code for a gap, leaves a card with the CPU's answer or the CPU's error."""

from itertools import product

import pytest
import torch
from gpytorch import kernels

import gpsig
from tests.support.oracles import assert_all_close, walks

pytest.importorskip("triton")
from gpsig.solvers.gpu import backend
from tests.emulation import emulator

pytestmark = [pytest.mark.cuda, pytest.mark.ptx]

NETCDF_FILL = 9.969209968386869e36
LIFTS = {
    "rbf": kernels.RBFKernel,
    "rational": kernels.RQKernel,
    "smooth": lambda: kernels.MaternKernel(2.5),
    "rough": lambda: kernels.MaternKernel(0.5),
    "tabulated": lambda: gpsig.MaternKernel(1.2),
    "linear": kernels.LinearKernel,
}
ROUTES = {"narrow": (3, 10**9), "wide": (12, 10**9), "a pair to a thread": (3, 0)}  # channels, and `_MANY_PAIRS`
CASES = [
    pytest.param(*case, marks=[pytest.mark.quick] if case == ("rbf", "wide", torch.float64) else [])
    for case in product(LIFTS, ROUTES, (torch.float64, torch.float32))
]


def outcome(lift, channels, dtype, wild, symmetric, device):
    """A Gram and its gradients, or the error."""
    torch.manual_seed(0)
    x, y = (walks(count, 9, channels, scale=0.15) for count in (6, 5))
    x[2, 4, 1] = y[1, 0, 1] = wild
    x = x.to(device, dtype).requires_grad_()
    kernel = LIFTS[lift]().to(x)
    try:
        gram = gpsig.signature_gram(x, None if symmetric else y.to(x), kernel, order=4, normalize=True)
        weights = torch.randn(gram.shape, dtype=gram.dtype).to(device)
        return [part.cpu() for part in (gram, *torch.autograd.grad(gram, [x, *kernel.parameters()], weights))]
    except (ArithmeticError, RuntimeError, ValueError) as error:
        return repr(error)


@pytest.mark.parametrize(("lift", "route", "dtype"), CASES, ids=str)
def test_a_card_gives_the_cpus_answer_or_its_error(lift, route, dtype, monkeypatch):
    channels, many_pairs = ROUTES[route]
    monkeypatch.setattr(backend, "_MANY_PAIRS", many_pairs)
    monkeypatch.setattr(emulator.settings, "ignored", ("uninitialised read",))  # NaN may be meant here
    largest = torch.finfo(dtype).max
    for wild in (1e3, -1e12, 1e20, NETCDF_FILL, largest**0.6, largest):
        for symmetric in (False, True):
            found, expected = (outcome(lift, channels, dtype, wild, symmetric, device) for device in ("cuda", "cpu"))
            if isinstance(expected, str):
                assert found == expected
            else:
                assert_all_close(found, expected, 1e-10 if dtype == torch.float64 else 1e-4)
