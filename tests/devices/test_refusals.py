"""Bad input gets the CPU's error on a card, and extreme input that the CPU accepts gets its answer."""

import re

import pytest
import torch
from gpytorch import kernels

import gpsig
from gpsig.errors import NumericalError
from gpsig.models import ExactPathGP, VariationalPathGP
from tests.devices.problems import KINDS, PATHS, PROBLEMS, TARGETS, on
from tests.support.oracles import cauchy

pytestmark = pytest.mark.cuda

each_device = pytest.mark.parametrize("device", ["cpu", "cuda"])


def rbf(paths):
    return kernels.RBFKernel().to(paths)


def kernel_on(paths, kind=gpsig.SignatureKernel, **options):
    return kind(kernels.RBFKernel(), channels=2, **options).to(paths)


def model_on(paths, kind):
    return PROBLEMS["plain"].model(kind).to(paths.device)


def posterior_variance(paths, kind):
    return model_on(paths, kind).posterior(paths.flatten(1)).variance


CALLS = {
    "linear gram": lambda x: gpsig.signature_gram(x, order=4),
    "normalised gram": lambda x: gpsig.signature_gram(x[:1], x, rbf(x), order=2, normalize=True),
    "gram at no order": lambda x: gpsig.signature_gram(x, None, rbf(x)),
    "unfused gram": lambda x: gpsig.signature_gram(x, None, cauchy, order=2),
    "matern gram": lambda x: gpsig.signature_gram(x, None, gpsig.MaternKernel(1.2).to(x), order=2),
    "ragged pairs": lambda x: gpsig.signature_kernel([x[0, :3], *x[1:]], x.flip(0), rbf(x), order=2),
    "levels": lambda x: gpsig.signature_levels(x, None, rbf(x), order=1),
    "grid": lambda x: gpsig.signature_grid(x, x, rbf(x), order=2),
    "mmd": lambda x: gpsig.signature_mmd(x[:2], x[2:], rbf(x), order=2),
    "kernel": lambda x: kernel_on(x)(x.flatten(1)).to_dense(),
    "diagonal": lambda x: kernel_on(x)(x.flatten(1), diag=True),
    "truncated diagonal": lambda x: kernel_on(x, gpsig.TruncatedSignatureKernel)(x.flatten(1), diag=True),
    "matern on points": lambda x: gpsig.MaternKernel(1.2).to(x)(x[1]).to_dense(),
    "exact prediction": lambda x: model_on(x, "exact").predict(x)[1],
    "exact posterior": lambda x: posterior_variance(x, "exact"),
    "variational posterior": lambda x: posterior_variance(x, "variational"),
    "prior variance": lambda x: model_on(x, "exact").forward(x.flatten(1)).variance,
}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e300, 1e20])
@pytest.mark.parametrize("name", CALLS)
def test_an_extreme_point_gets_the_cpus_answer_or_its_error(name, value):
    paths = torch.tensor(PATHS[:4])
    paths[1, 3, 0] = value
    try:
        expected = CALLS[name](paths)
    except (ValueError, NumericalError) as error:
        with pytest.raises(type(error), match=re.escape(str(error))):
            CALLS[name](paths.cuda())
    else:
        torch.testing.assert_close(CALLS[name](paths.cuda()).cpu(), expected, equal_nan=True)


@pytest.mark.quick
@each_device
def test_a_diagonal_that_is_never_solved_still_refuses_a_nan(device):
    paths = on(device, PATHS[:4])
    paths[1, 3, 0] = torch.nan
    with pytest.raises(ValueError, match="Path 1 of x has a NaN at point 3, channel 0"):
        CALLS["diagonal"](paths)


@pytest.mark.quick
@each_device
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("code", [7, -1, 0.5, torch.nan, torch.inf])
def test_a_bad_code_of_a_category(code, kind, device):
    problem = PROBLEMS["covariates"]
    model = problem.model(kind).to(device)
    rows = model.pack(**problem.first(3))
    rows[1, -1] = code
    for method in (model.predict, model.posterior):
        with pytest.raises(ValueError, match=r"Column 15 of these rows is a category.*from 0 to 2"):
            method(rows)


@pytest.mark.quick
@each_device
@pytest.mark.parametrize("channel", [2, -3])
def test_a_static_kernel_that_reads_a_missing_channel(channel, device):
    """On a real card, the index itself would end the process's use of CUDA."""
    lift = kernels.RBFKernel(active_dims=[0, 1]).to(device)
    paths = on(device, PATHS[:3])
    assert gpsig.signature_gram(paths, None, lift, order=2).shape == (3, 3)
    lift.active_dims[1] = channel
    with pytest.raises(ValueError, match=rf"active_dims=\[0, {channel}\], but the paths have 2 channels"):
        gpsig.signature_gram(paths, None, lift, order=2)


@pytest.mark.quick
@each_device
def test_a_path_kernel_that_reads_a_missing_column(device):
    rows = on(device, PATHS[:3]).flatten(1)
    with pytest.raises(ValueError, match="active_dims reaches column 15, but rows are 14 wide"):
        kernel_on(rows, active_dims=range(16))(rows)


def without_a_slope_at_zero(u, v):
    return (-(u[..., None, :] - v[..., None, :, :]).square().sum(-1).sqrt()).exp()


@pytest.mark.quick
@each_device
def test_a_static_kernel_with_no_gradient(device):
    paths = on(device, PATHS[:3]).requires_grad_()
    gram = gpsig.signature_gram(paths, None, without_a_slope_at_zero, order=2)
    with pytest.raises(NumericalError, match="gradient through the static kernel is not finite"):
        gram.sum().backward()


@each_device
def test_a_fit_names_a_static_kernel_with_no_gradient(device):
    model = VariationalPathGP(on(device, PATHS), TARGETS, static_kernel=without_a_slope_at_zero, inducing=4)
    with pytest.raises(NumericalError, match="gradient through the static kernel is not finite"):
        model.fit(epochs=1, verbose=False)


@each_device
def test_a_fit_names_a_static_kernel_that_reads_a_missing_channel(device):
    kernel = gpsig.SignatureKernel(kernels.RBFKernel(active_dims=[5]), channels=2)
    with pytest.raises(ValueError, match=r"active_dims=\[5\], but the paths have 2 channels"):
        ExactPathGP(on(device, PATHS), TARGETS, covar_module=kernel).fit(steps=1, verbose=False)
