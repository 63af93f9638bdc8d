"""The way to the Triton back end: its choice, its refusals, and how often the host waits for the device."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from gpytorch import kernels

import gpsig
from gpsig.solvers import backends, reference
from tests.support.costs import Costs
from tests.support.oracles import cauchy
from tests.support.waits import waits_of

CUDA = torch.device("cuda")


LIFTS = {
    "linear": lambda: None,
    "rbf": lambda: kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=3)),
    "composite": lambda: kernels.RQKernel(active_dims=[0, 2]) * kernels.PeriodicKernel() + kernels.LinearKernel(),
    "matern": lambda: gpsig.MaternKernel(1.2, learn_nu=True),
    "function": lambda: cauchy,
}


def waits(lift, rows_learn, symmetric):
    """A function's values can be anything, so they get a second check, and so does each side's gradient."""
    if lift != "function":
        return 1
    return 2 + rows_learn * (1 if symmetric else 2)


def training_step(lift, device, length, rows_learn):
    """A call that takes the gradients of a symmetric and of a plain Gram's sum."""
    kernel = gpsig.SignatureKernel(LIFTS[lift](), channels=3).double().to(device)
    rows = gpsig.pack(torch.randn(5, length, 3).cumsum(1) / length).to(device).requires_grad_(rows_learn)
    learned = [tensor for tensor in (rows, *kernel.parameters()) if tensor.requires_grad]

    def step(symmetric):
        total = kernel(rows, None if symmetric else rows[:2]).to_dense().square().sum()
        return torch.autograd.grad(total, learned) if learned else ()

    return step


@pytest.mark.parametrize(("length", "rows_learn"), [(6, False), (1500, True)])
@pytest.mark.parametrize("lift", LIFTS)
def test_a_step_on_a_mock_card_waits_only_for_its_check(mock_card, lift, length, rows_learn):
    step = training_step(lift, "meta", length, rows_learn)
    with Costs():
        step(symmetric=True)  # constants go to the card once
    for symmetric in (True, False):
        with Costs() as costs:
            step(symmetric)
        assert costs.seen["waits"] == waits(lift, rows_learn, symmetric)


@pytest.mark.parametrize(
    ("function", "shape", "launched"),
    [
        (gpsig.signature_gram, (1024, 64, 4), ["stream", "strips"]),
        (gpsig.signature_gram, (64, 64, 4), ["stream", "stream"]),
        (gpsig.signature_gram, (3, 512, 4), ["stream"]),
        (gpsig.signature_kernel, (50, 256, 8), ["stream"]),
        (gpsig.signature_kernel, (2000, 256, 8), ["stream", "stream"]),
    ],
)
@torch.no_grad()
def test_the_checks_take_one_launch_which_a_small_job_shares(mock_card, function, shape, launched):
    x, y = torch.empty(2, *shape, dtype=torch.float64, device="meta")
    with Costs():
        function(x, y, kernels.RBFKernel().to(x), order=4)
    assert [kernel.module.split(".")[-2] for kernel in mock_card] == launched


def test_the_mapping_is_chosen_for_the_whole_job(mock_card):
    """The tiles of a large job are small, and each of them alone would be streamed."""
    x, y = torch.empty(2, 300, 250, 16, dtype=torch.float64, device="meta", requires_grad=True)
    with Costs():
        gpsig.signature_gram(x, y, kernels.RBFKernel().to(x), order=4)
    tiles = [kernel.module.split(".")[-2] for kernel in mock_card if kernel.__name__ == "forward"][1:]
    assert len(tiles) > 300**2 / (128 * 132) and set(tiles) == {"strips"}


@pytest.mark.cuda
@pytest.mark.parametrize(("length", "rows_learn"), [(6, False), (1500, True)])
@pytest.mark.parametrize("lift", LIFTS)
def test_a_step_waits_only_for_its_check(lift, length, rows_learn):
    step = training_step(lift, CUDA, length, rows_learn)
    for symmetric in (True, False):
        step(symmetric)
        found = waits_of(partial(step, symmetric))
        assert len(found) == waits(lift, rows_learn, symmetric), found


def test_cuda_gets_triton_and_other_devices_the_reference():
    pytest.importorskip("triton")
    from gpsig.solvers.gpu.backend import BACKEND

    assert backends.choose_backend(None, CUDA) is BACKEND
    assert backends.choose_backend(None, torch.device("mps")) is reference.BACKEND


@pytest.fixture
def amd(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "6.4")
    backends._fastest.cache_clear()
    yield
    backends._fastest.cache_clear()


def test_an_amd_card_gets_the_reference_and_is_told_once(amd):
    with pytest.warns(UserWarning, match="AMD.*Torch reference") as caught:
        chosen = [backends.choose_backend(None, CUDA) for _ in range(3)]
    assert chosen == [reference.BACKEND] * 3 and len(caught) == 1
    with pytest.raises(ValueError, match=r"NVIDIA card.*backend=None"):
        backends.choose_backend("triton", CUDA)


def test_cpu_paths_are_refused_with_the_cure():
    pytest.importorskip("triton")
    with pytest.raises(ValueError, match=r"CUDA device, not on cpu.*\.cuda\(\)"):
        gpsig.signature_gram(torch.rand(2, 3, 2), backend="triton")


WITHOUT_TRITON = """
import sys
sys.modules["triton"] = None
import torch, gpsig
from gpsig.solvers import backends, reference
assert backends.choose_backend(None, torch.device("cuda")) is reference.BACKEND
assert gpsig.signature_gram(torch.zeros(2, 3, 2), backend="torch").eq(1).all()
gpsig.signature_gram(torch.zeros(2, 3, 2), backend="triton")
"""


def test_without_triton_cuda_gets_the_reference_and_asking_says_what_to_install():
    errors = subprocess.run([sys.executable, "-c", WITHOUT_TRITON], capture_output=True, text=True).stderr
    assert errors.count("Triton is not installed") == 1
    assert errors.splitlines()[-1].startswith(
        "ImportError: backend='triton' needs Triton and a CUDA device: pip install"
    )
