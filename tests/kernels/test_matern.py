import math
import pickle
import unittest

import gpytorch
import mpmath
import numpy as np
import pytest
import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior
from gpytorch.test.base_kernel_test_case import BaseKernelTestCase
from sklearn.gaussian_process.kernels import RBF, Matern

from gpsig.kernels import MaternKernel, signature_gram
from gpsig.kernels.matern import keep_nu_above_half
from gpsig.processes import matern_covariance_matrix
from gpsig.solvers import matern as matern_values
from gpsig.solvers.cpu import matern as matern_cpu
from gpsig.solvers.table import matern_table
from tests.support.oracles import assert_all_close, walks, with_gradients

DISTANCES = [1e-100, 1e-25, 1e-19, 1e-12, 1e-7, 1e-3, 0.3, 1.0, 2.83, 4.0, 5.657, 12.0, 40.0, 1e4]


def double(nu, lengthscale=1.0, **options):
    kernel = MaternKernel(nu, **options).double()
    kernel.nu, kernel.lengthscale = nu, lengthscale
    return kernel


@mpmath.workdps(30)
def bessel_form(r, nu):
    """k, dk/dr and dk/dν."""

    def profile(nu, order):
        z = mpmath.sqrt(2 * nu) * r
        return 2 ** (1 - nu) / mpmath.gamma(nu) * z**nu * mpmath.besselk(order, z)

    nu, h = mpmath.mpf(nu), mpmath.mpf(1e-12)
    d_nu = (profile(nu + h, nu + h) - profile(nu - h, nu - h)) / (2 * h)
    return float(profile(nu, nu)), float(-mpmath.sqrt(2 * nu) * profile(nu, nu - 1)), float(d_nu)


class TestGPyTorchContract(unittest.TestCase, BaseKernelTestCase):
    def create_kernel_no_ard(self, **options):
        return MaternKernel(0.8, learn_nu=True, **options)

    def create_kernel_ard(self, num_dims, **options):
        return MaternKernel(0.8, ard_num_dims=num_dims, **options)


@pytest.mark.parametrize("nu", [0.05, 0.2, 0.5, 0.95, 1.2, 4.99, 5.01, 17.3, 200.1])
def test_values_and_gradients_match_mpmath(nu):
    exact = np.array([bessel_form(r, nu) for r in DISTANCES])
    for diag, first in [(True, 0), (False, 0), (False, 2)]:  # from 2 on, every distance is in the table
        k, d_r, d_nu = exact[first:].T
        r = torch.tensor(DISTANCES[first:], dtype=torch.float64)[:, None, None].requires_grad_()
        kernel = double(nu, learn_nu=True, batch_shape=[len(r)])
        values = kernel.forward(r, torch.zeros_like(r), diag=diag).flatten()
        values.sum().backward()
        np.testing.assert_allclose(values.detach(), k, rtol=0, atol=1e-12)
        np.testing.assert_allclose(r.grad.flatten(), d_r, rtol=1e-12, atol=1e-12)
        np.testing.assert_allclose(kernel.raw_nu.grad / nu, d_nu, rtol=0, atol=1e-12)
        d_lengthscale = kernel.raw_lengthscale.grad / kernel.raw_lengthscale.detach().sigmoid()
        np.testing.assert_allclose(d_lengthscale.flatten(), -d_r * DISTANCES[first:], rtol=0, atol=1e-12)


@pytest.mark.parametrize("nu", [0.05, 1.0, 2.0, 3.7, 9.0])
def test_ard_matrix_matches_scikit_learn(nu):
    x, y, scales = torch.randn(60, 3).double(), torch.randn(50, 3).double(), [0.3, 1.0, 4.0]
    gram = double(nu, scales, ard_num_dims=3)(x, y).to_dense().detach()
    np.testing.assert_allclose(gram, Matern(scales, nu=nu)(x.numpy(), y.numpy()), rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:The last_dim_is_batch")
@pytest.mark.parametrize("call", [{}, {"diag": True}, {"last_dim_is_batch": True}])
@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5])
def test_loads_the_state_of_gpytorchs_kernel_and_agrees(nu, call):
    options = {"ard_num_dims": 2, "batch_shape": torch.Size([3]), "active_dims": (0, 2)}
    theirs, ours = gpytorch.kernels.MaternKernel(nu, **options).double(), MaternKernel(nu, **options).double()
    theirs.lengthscale = torch.rand(3, 1, 2).double() + 0.5
    ours.load_state_dict(theirs.state_dict())
    x, y = torch.randn(2, 3, 5, 4).double()
    torch.testing.assert_close(ours(x, y, **call).to_dense(), theirs(x, y, **call).to_dense(), rtol=0, atol=1e-11)


@pytest.mark.parametrize("nu", [1e3, 1e6, 1e12, 1e300])
def test_tends_to_rbf(nu):
    r = torch.linspace(0, 8, 200).double()
    gap = double(nu)(r, r[:1]).to_dense().flatten() - torch.exp(-(r**2) / 2)
    assert gap.abs().max() < 0.24 / nu + 1e-12


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("nu", [0.05, 0.5, 1.2, 200])
def test_identical_points_give_one_and_no_gradient(nu, dtype):
    kernel = MaternKernel(nu, learn_nu=True).to(dtype)
    x = (1e3 * torch.randn(40, 3, dtype=dtype)).repeat(2, 1).requires_grad_()
    values = torch.cat([kernel(x).to_dense().diagonal(40), kernel(x, diag=True)])
    assert values.dtype == dtype and (values == 1).all()
    assert all((g == 0).all() for g in torch.autograd.grad(values.sum(), [x, *kernel.parameters()]))


def test_large_offsets_and_integers_lose_nothing():
    kernel, steps = double(0.3, 3.0), torch.arange(30)
    assert torch.equal(kernel(steps + 1_700_000_000).to_dense(), kernel(steps.double()).to_dense())


@pytest.mark.parametrize("diag", [False, True])
def test_second_derivatives_are_refused_rather_than_wrong(diag):
    kernel, y = double(3.0), torch.randn(2, 1).double()
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.functional.hessian(lambda x: kernel(x, y, diag=diag).to_dense().sum(), y + 1)


def test_nan_points_give_nan():
    x = torch.tensor([0.0, math.nan, 1.0])
    assert MaternKernel()(x, x[:1]).to_dense().isnan().flatten().tolist() == [False, True, False]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_torch_route_in_blocks_matches_the_compiled_one(device, monkeypatch):
    monkeypatch.setattr(matern_values, "_MOST_DIFFERENCES", 100)
    monkeypatch.setattr(matern_cpu, "_count_threads", lambda points: 3)
    shapes = [(7, 3), (4, 1, 5, 3), (2, 1, 3), (2,)]
    inputs = [(torch.rand(shape).double() + 0.2).requires_grad_() for shape in shapes]
    inputs[3].data[1] = 8.0
    pull = torch.randn(4, 2, 7, 5).double()
    compiled = matern_values.matern_values(*inputs, paired=False)
    moved = [tensor.to(device) for tensor in inputs]
    portable = matern_values.torch_gram(*moved, matern_table(moved[3])).cpu()
    torch.testing.assert_close(portable, compiled, rtol=0, atol=1e-13)
    gradients = [torch.autograd.grad(gram, inputs, pull) for gram in (portable, compiled)]
    torch.testing.assert_close(*gradients, rtol=1e-10, atol=1e-12)


def test_other_devices_are_never_read_from_the_host():
    kernel = MaternKernel(learn_nu=True, batch_shape=[2]).to("meta")  # reading a meta tensor raises
    x = torch.empty(5, 3, device="meta")
    assert kernel.forward(x, x).shape == (2, 5, 5)


def test_table_built_in_inference_mode_can_be_trained_with():
    kernel, x = MaternKernel(0.777, learn_nu=True), torch.randn(4, 1)
    with torch.inference_mode():
        kernel(x).to_dense()
    kernel(x).to_dense().sum().backward()
    assert kernel.raw_nu.grad != 0


def test_botorch_learns_the_order_of_a_sample():
    from botorch import fit_gpytorch_mll
    from botorch.models import SingleTaskGP

    x = torch.linspace(0, 1, 250).double()[:, None]
    y = torch.linalg.cholesky(torch.tensor(Matern(0.1, nu=0.8)(x.numpy()))) @ torch.randn(250, 1).double()
    kernel = MaternKernel(2.5, learn_nu=True, nu_prior=LogNormalPrior(0, 2))
    model = SingleTaskGP(x, y, torch.full_like(y, 1e-5), covar_module=ScaleKernel(kernel))
    fit_gpytorch_mll(gpytorch.ExactMarginalLogLikelihood(model.likelihood, model))
    assert kernel.nu.item() == pytest.approx(0.8, abs=0.15)
    assert pickle.loads(pickle.dumps(kernel)).nu == kernel.nu


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("learn_nu", [False, True])
def test_botorchs_pathwise_features_have_this_covariance(learn_nu):
    from botorch.sampling.pathwise import gen_kernel_features

    x = torch.linspace(0, 2, 10).double()[:, None]
    features = gen_kernel_features(double(0.3, learn_nu=learn_nu), num_inputs=1, num_outputs=40_000)(x)
    np.testing.assert_allclose((features @ features.T).detach(), Matern(nu=0.3)(x.numpy()), atol=0.02)


@pytest.mark.parametrize("value", [0, -1.0, math.nan, -math.inf])
@pytest.mark.parametrize("learn_nu", [False, True])
def test_refuses_values_that_are_not_positive(value, learn_nu):
    with pytest.raises(ValueError, match="nu must be positive"):
        MaternKernel(value, learn_nu=learn_nu)
    with pytest.raises(ValueError, match="lengthscale must be positive"):
        MaternKernel(learn_nu=learn_nu).lengthscale = value


def test_infinite_nu_is_the_rbf_kernel():
    from botorch.sampling.pathwise.features import gen_kernel_features

    ours = MaternKernel(math.inf, lengthscale=0.8).double()
    rbf = RBFKernel().double().initialize(raw_lengthscale=ours.raw_lengthscale.data)
    x = walks(3, 5, 2)
    for use in (
        lambda kernel: kernel(x[0], x[1]).to_dense(),
        lambda kernel: kernel(x[0], x[1], diag=True),
        lambda kernel: signature_gram(x, None, kernel),
    ):
        assert_all_close(*(with_gradients(use(kernel), kernel.raw_lengthscale) for kernel in (ours, rbf)))
    features = gen_kernel_features(ours, num_inputs=2, num_outputs=40_000)(x[0])
    assert_all_close([features @ features.T], [rbf(x[0]).to_dense()], 0.02)
    times = np.linspace(0, 3, 7)
    np.testing.assert_allclose(matern_covariance_matrix(times, 0.8, math.inf), RBF(0.8)(times[:, None]), atol=1e-12)

    with pytest.raises(ValueError, match="learn_nu=False"):
        MaternKernel(math.inf, learn_nu=True)
    with pytest.raises(ValueError, match="lengthscale must be positive and finite"):
        MaternKernel(lengthscale=math.inf)


def test_refuses_options_that_would_do_nothing():
    with pytest.raises(TypeError, match="length_scale"):
        MaternKernel(length_scale=2)
    with pytest.raises(ValueError, match="learn_nu=True"):
        MaternKernel(nu_prior=LogNormalPrior(0, 1))
    with pytest.raises(ValueError, match="ard_num_dims"):
        MaternKernel(lengthscale=[1, 2])


@pytest.mark.parametrize("constraint", [None, GreaterThan(0.1), Interval(0.1, 3)])
@pytest.mark.parametrize("start", [0.5, 1.2])
def test_nu_kept_above_half_keeps_its_value_and_still_learns(start, constraint):
    kernel, fixed = MaternKernel(start, learn_nu=True, nu_constraint=constraint), MaternKernel(0.2)
    for _ in range(2):
        keep_nu_above_half(ScaleKernel(kernel * RBFKernel() + fixed))
    assert kernel.nu.item() == pytest.approx(start, rel=1e-6) and fixed.nu == 0.2
    for target, reached in [(2.0, 2.0), (0.1, 0.5)]:
        optimizer = torch.optim.Adam(kernel.parameters(), lr=0.03)
        for _ in range(100):
            optimizer.zero_grad()
            (kernel.nu.log() - math.log(target)).square().backward()
            optimizer.step()
            assert kernel.nu >= 0.5
        assert kernel.nu.item() == pytest.approx(reached, rel=0.05)


def test_botorch_draws_nu_again_until_it_is_above_half():
    from botorch.optim.utils import sample_all_priors

    kernel = MaternKernel(learn_nu=True, nu_prior=LogNormalPrior(-1.5, 1.0))
    keep_nu_above_half(kernel)
    for _ in range(10):
        sample_all_priors(kernel)
        assert kernel.nu >= 0.5


def test_a_learned_nu_below_half_is_refused_as_a_lift():
    with pytest.raises(ValueError, match="learn_nu=False"):
        keep_nu_above_half(ScaleKernel(MaternKernel(0.3, learn_nu=True)))
