"""Static kernels as lifts, against GPyTorch's own evaluation of them."""

import gpytorch
import pytest
import torch
from gpytorch.kernels import (
    LinearKernel,
    MaternKernel,
    PeriodicKernel,
    PolynomialKernel,
    RBFKernel,
    RQKernel,
    ScaleKernel,
)
from sklearn.gaussian_process.kernels import RBF

import gpsig
from gpsig import signature_gram, signature_kernel
from tests.support.oracles import assert_all_close, double_series, walks, with_gradients


class Halved(RBFKernel):
    def forward(self, x1, x2, **options):
        return super().forward(x1, x2, **options) / 2


FUSED = {
    "linear": LinearKernel,
    "scaled linear": lambda: LinearKernel(ard_num_dims=3),
    "rbf": lambda: ScaleKernel(RBFKernel(ard_num_dims=3)),
    "rq": lambda: RQKernel(ard_num_dims=3),
    "matern 1/2": lambda: MaternKernel(0.5),
    "matern 3/2": lambda: MaternKernel(1.5, ard_num_dims=3),
    "matern 5/2": lambda: MaternKernel(2.5),
    "matern 0.3": lambda: gpsig.MaternKernel(0.3),
    "learned matern": lambda: gpsig.MaternKernel(1.2, learn_nu=True) + gpsig.MaternKernel(7, learn_nu=True),
    "periodic": lambda: PeriodicKernel(ard_num_dims=3),
    "active dims": lambda: ScaleKernel(RBFKernel(active_dims=[2, 0], ard_num_dims=2)) + LinearKernel(active_dims=[1]),
    "scale's active dims": lambda: ScaleKernel(RQKernel() * LinearKernel(active_dims=[1]), active_dims=[2, 0]),
    "composite": lambda: MaternKernel(1.5) * PeriodicKernel() + LinearKernel(),
    "product of sums": lambda: ScaleKernel(RBFKernel() + LinearKernel()) * (PeriodicKernel() + ScaleKernel(RQKernel())),
}
GENERIC = {
    "polynomial": lambda: PolynomialKernel(2),
    "subclass": lambda: ScaleKernel(Halved(active_dims=[0, 1])),
    "mixed": lambda: Halved() * MaternKernel(2.5) + LinearKernel(),
    "fractional": gpsig.FractionalBrownianKernel,
}


def shaken(kernel):
    for parameter in kernel.double().parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return kernel


@pytest.mark.parametrize("backend", ["torch", "cpu"])
@pytest.mark.parametrize("name", FUSED | GENERIC)
def test_values_and_every_gradient(name, backend, solved):
    kernel = shaken((FUSED | GENERIC)[name]())
    x, y = walks(3, 4, 3).requires_grad_(), walks(11, 6, 3).requires_grad_()
    inputs = x, y, *kernel.parameters()
    found = with_gradients(signature_gram(x, y, kernel, order=4, backend=backend), *inputs)
    assert_all_close(found, with_gradients(double_series(x, y, kernel, 4), *inputs))
    assert {tile.kappa is None for tile in solved} == (set() if backend == "torch" else {name in FUSED})


@pytest.mark.parametrize(("dtype", "wild"), [(torch.float64, 1e153), (torch.float32, 1e19)], ids=str)
@pytest.mark.parametrize("name", ["rbf", "matern 1/2", "matern 3/2", "matern 5/2", "matern 0.3"])
def test_a_point_far_from_all_others_counts_the_same_however_far(name, dtype, wild):
    kernel, paths = FUSED[name]().to(dtype), walks(4, 6, 3, scale=0.2).to(dtype)
    results = []
    for value in (1e4, wild):
        x = paths.clone()
        x[1, 2, 0] = value
        gram = signature_gram(x.requires_grad_(), None, kernel, order=4, normalize=True)
        results.append(with_gradients(gram, x, *kernel.parameters()))
    assert_all_close(*results, 1e-6)


@pytest.mark.parametrize("name", FUSED)
def test_float32_lanes(name, solved):
    kernel, x = shaken(FUSED[name]()), walks(19, 6, 3, scale=0.2).float().requires_grad_()
    found = with_gradients(signature_gram(x, None, kernel, order=4, normalize=True), x, *kernel.parameters())
    assert solved[-1].x.points.dtype == torch.float32
    exact = signature_gram(x.double(), None, kernel, order=4, normalize=True)
    assert_all_close(found, with_gradients(exact, x, *kernel.parameters()), 1e-4)


@pytest.mark.parametrize("name", FUSED | GENERIC)
def test_identical_points_have_finite_gradients_that_agree(name):
    kernel, x = shaken((FUSED | GENERIC)[name]()), walks(2, 4, 3)[[0, 0, 1]][:, [0, 1, 1, 2, 3]].requires_grad_()
    grams = [signature_gram(x, None, kernel, order=2, backend=backend) for backend in ("cpu", "torch")]
    assert_all_close(*(with_gradients(gram, x, *kernel.parameters()) for gram in grams))


def test_a_plain_function_passes_gradients_to_what_it_closes_over():
    raw = torch.tensor(0.3, dtype=torch.float64, requires_grad=True)
    x, width = walks(4, 5, 2).requires_grad_(), raw.exp()

    def cauchy(u, v):
        return 1 / (1 + (u[..., :, None, :] - v[..., None, :, :]).square().sum(-1) / width)

    found = with_gradients(signature_gram(x, None, cauchy, order=4), x, width)
    assert_all_close(found, with_gradients(double_series(x, x, cauchy, 4), x, width))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("as_kernel", [False, True])
def test_a_float32_network_serves_paths_of_either_dtype(dtype, as_kernel):
    class Deep(gpytorch.kernels.Kernel):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.Tanh())

        def forward(self, u, v, **_):
            return self.net(u) @ self.net(v).mT

    deep, x = Deep(), walks(4, 5, 2).to(dtype)
    found = signature_gram(x, None, deep if as_kernel else lambda u, v: deep.forward(u, v), order=4)
    expected = signature_gram(deep.net(x.float()), order=4)
    assert_all_close(*(with_gradients(gram, *deep.parameters()) for gram in (found, expected)), 1e-4)
    assert found.dtype == dtype


@pytest.mark.parametrize(
    "make",
    [
        lambda **batch: ScaleKernel(RQKernel(**batch) + LinearKernel()),
        lambda **batch: ScaleKernel(PeriodicKernel(), **batch),
        lambda **batch: gpsig.MaternKernel(1.2, learn_nu=True, **batch),
        lambda **batch: Halved(**batch) + RBFKernel(),
    ],
)
def test_a_batch_of_static_kernels_is_each_of_its_members(make):
    batched, x, y = shaken(make(batch_shape=torch.Size([3]))), walks(2, 1, 4, 5, 2), walks(6, 3, 2)
    gram = signature_gram(x, y, batched, order=2)
    assert gram.shape == (2, 3, 4, 6)
    for b in range(3):
        member = make().double()
        for own, source in zip(member.parameters(), batched.parameters(), strict=True):
            own.data = source.data[b] if source.ndim > own.ndim else source.data
        assert_all_close([gram[:, b]], [signature_gram(x[:, 0], y, member, order=2)])
        assert_all_close([signature_kernel(x[0, 0, 0], y[0], batched, order=2)[b]], [gram[0, b, 0, 0]])


def test_a_lift_with_no_gradient_at_identical_points_is_named_and_the_cure_works():
    def rooted(u, v):
        return torch.exp(-(u[..., :, None, :] - v[..., None, :, :]).square().sum(-1).sqrt())

    x = walks(3, 4, 2).requires_grad_()
    with pytest.raises(gpsig.NumericalError, match=r"torch\.cdist"):
        signature_gram(x, None, rooted, order=2).sum().backward()
    lifts = (lambda u, v: torch.exp(-torch.cdist(u, v))), MaternKernel(0.5).double().initialize(lengthscale=1.0)
    assert_all_close(*(with_gradients(signature_gram(x, None, lift, order=2), x) for lift in lifts), 1e-6)


def test_products_stay_exact_where_gpytorch_would_take_roots():
    first, second = (RBFKernel() + LinearKernel()).double(), (PeriodicKernel() + LinearKernel()).double()
    x = walks(150, 6, 1)  # 900 points
    expected = double_series(x, x, lambda u, v: first(u, v).to_dense() * second(u, v).to_dense(), 2)
    assert_all_close([signature_gram(x, None, first * second, order=2)], [expected])


def test_gpytorchs_periodic_lengthscale_is_the_textbooks_squared():
    kernel = PeriodicKernel().double().initialize(period_length=1.0, lengthscale=2.0**2)
    step = torch.tensor([[0.0], [0.25]], dtype=torch.float64)
    a = signature_kernel(step, step, kernel, order=1).item() - 1
    assert 1 - a / 2 == pytest.approx(0.7788, abs=1e-4)


@pytest.mark.parametrize(
    ("lift", "error", "message"),
    [
        (RBFKernel, TypeError, r"such as RBFKernel\(\)"),
        (RBF(), TypeError, "GPyTorch kernel"),
        (lambda u, v: (u @ v.mT).numpy(), TypeError, "written in Torch"),
        ("rbf", TypeError, "GPyTorch kernel"),
        (RBFKernel(ard_num_dims=10), ValueError, "Use ard_num_dims=2"),
        (RBFKernel(active_dims=[2]), ValueError, "have 2 channels"),
        (lambda u, v: (u * v).sum(-1), ValueError, r"to their Gram \(..., L, M\)"),
        (lambda u, v: -9 * u @ v.mT, gpsig.NumericalError, "positive semi-definite"),
        (lambda u, v: (u @ v.mT - 99).sqrt(), gpsig.NumericalError, "not finite at a point of path 0"),
    ],
)
def test_a_bad_lift_is_refused(lift, error, message):
    with pytest.raises(error, match=message):
        signature_gram(walks(3, 5, 2), None, lift, order=2)
