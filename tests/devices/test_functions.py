"""The functions, kernels, transforms and processes."""

import numpy as np
import pytest
import torch
from gpytorch import kernels

import gpsig
from gpsig import processes, transforms
from tests.devices.problems import PATHS, RAGGED, TIMES, on
from tests.support.marks import quick_among

pytestmark = pytest.mark.cuda

FUNCTIONS = {
    "mmd": lambda x, y, lift: gpsig.signature_mmd(x, y, lift, order=2),
    "ragged mmd": lambda x, y, lift: gpsig.signature_mmd([x[0, :3], *x[1:]], [y[0], y[1, :4]], lift, normalize=True),
    "score": lambda x, y, lift: gpsig.signature_score(x, y[0], lift, order=2),
    "large paths": lambda x, y, lift: gpsig.signature_gram(x * 3, y * 3),
    "beside an array": lambda x, y, lift: gpsig.signature_kernel(x, PATHS[:6], lift, order=2),
    "levels": lambda x, y, lift: gpsig.signature_levels(x, y, lift, order=1),
    "grid": lambda x, y, lift: gpsig.signature_grid(x, y, lift, order=4),
}
TRANSFORMS = {
    "basepoint": transforms.Basepoint,
    "lead lag": transforms.LeadLag,
    "lags": lambda: transforms.Lags(2),
    "time grid": lambda: transforms.TimeGrid(7),
    "cumulative": lambda: transforms.Cumulative(length=7),
    "fade": lambda: transforms.Fade(2.0),
}
LIFTS = {
    "composite": lambda: kernels.RQKernel(active_dims=[0, 2]) * kernels.PeriodicKernel() + kernels.LinearKernel(),
    "cosine": kernels.CosineKernel,
    "batch": lambda: kernels.RBFKernel(batch_shape=torch.Size([2])),
}
KERNELS_ON_POINTS = {
    "matern": lambda: gpsig.MaternKernel(0.8, learn_nu=True),
    "fractional motion": lambda: gpsig.FractionalBrownianKernel(0.3),
    "fractional noise": lambda: gpsig.FractionalNoiseKernel(0.7),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_and_its_gradient(name, assert_same_on_the_card):
    def use(device):
        x, y = on(device, [PATHS[:6], PATHS[6:12]])
        values = FUNCTIONS[name](x.requires_grad_(), y, kernels.RBFKernel().to(x))
        assert values.device.type == device
        return [values, *torch.autograd.grad(values.sum(), x)]

    assert_same_on_the_card(use)


def test_arrays_are_solved_on_the_cpu_wherever_the_static_kernel_is(assert_same_on_the_card):
    def use(device):
        lifts = [kernels.ScaleKernel(kernels.RBFKernel()), kernels.PolynomialKernel(2), gpsig.MaternKernel(1.2)]
        lifts += [LIFTS["composite"](), kernels.CosineKernel()]
        paths = np.concatenate([PATHS[:3], PATHS[3:6]], -1)
        return [gpsig.signature_gram(paths, static_kernel=lift.to(device), order=2) for lift in lifts]

    assert_same_on_the_card(use)


def test_the_two_sample_test(assert_same_on_the_card):
    def use(device):
        x, y = on(device, [RAGGED[:10], RAGGED[10:20]])
        results = [
            gpsig.mmd_test(x, y),
            gpsig.mmd_test(x, y, static_kernel=kernels.RBFKernel().to(device)),
            gpsig.mmd_test(*on(device, [PATHS[:9], PATHS[9:]]), times=on(device, np.arange(7.0))),
        ]
        return [result.statistic for result in results]

    assert_same_on_the_card(use)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform(name, assert_same_on_the_card):
    assert_same_on_the_card(lambda device: [TRANSFORMS[name]().to(device, torch.float64)(on(device, PATHS[:5]))])


@pytest.mark.parametrize("name", [*LIFTS, "truncated", "default"])
def test_a_kernel_on_packed_rows(name, assert_same_on_the_card):
    def use(device):
        paths, times = on(device, [RAGGED[:5], TIMES[:5]])
        rows = gpsig.pack(paths, times=times)
        if name == "default":
            kernel = gpsig.default_kernel(paths, times=times)
        elif name == "truncated":
            kernel = gpsig.TruncatedSignatureKernel(None, channels=3)
        else:
            kernel = gpsig.SignatureKernel(LIFTS[name](), channels=3, order=2)
        kernel.to(rows)
        grams = [kernel(rows).to_dense(), kernel(rows, diag=True), kernel(rows[:2], rows).to_dense()]
        return [*grams, *gpsig.unpack(rows, 3)]

    assert_same_on_the_card(use)


@pytest.mark.parametrize("name", KERNELS_ON_POINTS)
def test_a_kernel_on_points_and_its_gradients(name, assert_same_on_the_card):
    def use(device):
        points = on(device, abs(PATHS[0, :, :1]))
        kernel = KERNELS_ON_POINTS[name]().to(points)
        gram = kernel(points).to_dense()
        return [gram, *torch.autograd.grad(gram.sum(), list(kernel.parameters()))]

    assert_same_on_the_card(use)


@pytest.mark.parametrize("is_even", [True, False], ids=["even times", "uneven"])
@pytest.mark.parametrize("name", quick_among(KERNELS_ON_POINTS, ["fractional motion"]))
def test_a_process_is_sampled(name, is_even, assert_same_on_the_card):
    times = np.linspace(0.1, 1, 20) ** (1 if is_even else 2)
    assert_same_on_the_card(
        lambda device: [processes.sample(KERNELS_ON_POINTS[name]().to(device), on(device, times), seed=0)]
    )


def test_hursts_exponent_is_estimated(assert_same_on_the_card):
    series = np.random.default_rng(0).normal(size=200)
    assert_same_on_the_card(lambda device: [processes.estimate_hurst(on(device, series)).hurst])
