"""Jobs of a real size, against the CPU back end. Under emulation, only the host's part of them is tested."""

from copy import deepcopy

import pytest
import torch
from gpytorch import kernels

import gpsig

pytestmark = pytest.mark.cuda

SHAPES = {
    "a pair to a thread": (300, 33, 3),
    "long streams": (100, 24, 3),
    "teams of several warps": (12, 200, 3),
    "the largest team": (3, 1024, 2),
    "a wavefront": (2, 1500, 3),
    "planes, in several tiles": (200, 100, 32),
    "1345 channels": (6, 20, 1345),
}


def gram_and_gradients(shape, device, *, symmetric=False, dtype=torch.float64, order=4):
    torch.manual_seed(0)
    x, y = (torch.randn(2, *shape, dtype=torch.float64).cumsum(2) / (shape[1] * shape[2]) ** 0.5).to(device, dtype)
    weights = torch.randn(len(x), len(y), dtype=torch.float64).to(x)
    lift = kernels.ScaleKernel(kernels.RBFKernel()).to(device, dtype)
    gram = gpsig.signature_gram(x.requires_grad_(), None if symmetric else y, lift, order=order, normalize=True)
    assert (gram.device, gram.dtype) == (x.device, dtype)
    return [part.cpu().double() for part in (gram, *torch.autograd.grad(gram, [x, *lift.parameters()], weights))]


def assert_close(results, expected, tolerance):
    for got, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("name", SHAPES)
def test_the_card_agrees_with_the_cpu(name, symmetric):
    assert_close(*(gram_and_gradients(SHAPES[name], device, symmetric=symmetric) for device in ("cuda", "cpu")), 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_pde_solution_keeps_its_promised_accuracy(dtype):
    gram = gram_and_gradients((20, 16, 3), "cuda", dtype=dtype, order=None)[0]
    expected = gram_and_gradients((20, 16, 3), "cpu", order=None)[0]
    assert (gram - expected).abs().max() < (1e-4 if dtype == torch.float32 else 1e-6)


@pytest.mark.parametrize("name", SHAPES)
def test_gradients_repeat_exactly(name):
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (gram_and_gradients(SHAPES[name], "cuda") for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))


@pytest.mark.real_card("the pretend one does not count its memory")
def test_memory_is_far_below_a_grid_for_each_pair():
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    gram_and_gradients((1024, 64, 4), "cuda")
    assert torch.cuda.max_memory_allocated() - before < 1024**2 * 64**2 * 8 / 8


def test_a_card_that_is_not_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert_close(*(gram_and_gradients((12, 20, 3), device) for device in ("cuda:1", "cuda:0")), 1e-12)


def test_a_gp_trains_as_it_does_on_the_cpu():
    paths = torch.randn(50, 12, 2, dtype=torch.float64).cumsum(1) / 4
    targets = paths[:, -1, 0] - paths[:, 0, 0]
    on_cpu = gpsig.models.ExactPathGP(paths[:40], targets[:40])
    on_card = deepcopy(on_cpu).cuda()
    ours, expected = (
        [part.cpu() for part in model.fit(steps=5, verbose=False).predict(paths[40:].to(device))]
        for model, device in ((on_card, "cuda"), (on_cpu, "cpu"))
    )
    assert_close(ours, expected, 1e-6)
