"""The kernel level by level, against signatures that are written out."""

import math
import pickle
from functools import partial

import numpy as np
import pytest
import torch
from gpytorch.kernels import LinearKernel, PolynomialKernel, RBFKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior

import gpsig
import gpsig.data.paths
from gpsig import NumericalError, TruncatedSignatureKernel, signature_gram, signature_levels
from gpsig.kernels import blocks
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.solvers import edges, planning, reference
from gpsig.solvers.cpu import backend as cpu
from tests.support import oracles
from tests.support.oracles import assert_all_close, polyline, walks, with_gradients

FAST = {"depth": 4, "order": 1}


def explicit(x, y, order, depth):
    sizes = [x[0].shape[-1] ** level for level in range(depth + 1)]
    x, y = (torch.stack([oracles.signature_levels(path, order, depth) for path in paths]) for paths in (x, y))
    return torch.stack([u @ v.T for u, v in zip(x.split(sizes, 1), y.split(sizes, 1), strict=True)], -1)


@pytest.mark.parametrize(
    ("backend", "order", "depth"),
    [("cpu", 1, 4), ("cpu", None, 4), ("torch", 1, 1), ("torch", 2, 5), ("torch", 9, 3), ("torch", None, 4)],
)
def test_values_and_gradients_are_those_of_explicit_signatures(backend, order, depth):
    x = [walks(length, 3, scale=1.5).requires_grad_() for length in (9, 2, 5)]
    y = walks(2, 6, 3, scale=1.5).requires_grad_()
    found = signature_levels(x, y, depth=depth, order=order, backend=backend)
    expected = explicit(x, y, order or depth, depth)
    assert_all_close(with_gradients(found, *x, y), with_gradients(expected, *x, y))


@pytest.mark.parametrize(("order", "depth"), [(1, 1), (2, 2), (2, 5), (3, 4), (6, 6)])
def test_the_cells_adjoint_and_inverse_level_by_level(order, depth):
    top_size = len(edges.top_slots(order, depth))
    numbers = torch.randn(2 * top_size + depth + 2, dtype=torch.float64, requires_grad=True)
    a, *rest = numbers.unbind()
    top, side = rest[:top_size], rest[top_size:]
    seeds = torch.randn(len(rest), dtype=torch.float64)
    below, right = edges.advance(a, top, side)
    d_a, d_top, d_side = edges.retreat(a, top, side, seeds[:top_size].unbind(), seeds[top_size:].unbind())
    expected = torch.autograd.grad(torch.stack([*below, *right]) @ seeds, numbers)
    assert_all_close([torch.stack([d_a, *d_top, *d_side])], expected, 1e-13)
    assert_all_close([torch.stack(edges.recover(a, top, right))], [torch.stack(side)], 1e-11)


def test_the_levels_add_up_to_the_kernel():
    x, lift = walks(4, 5, 2), RBFKernel().double()  # four steps have four levels at order 1
    assert_all_close([signature_levels(x, None, lift, **FAST).sum(-1)], [signature_gram(x, None, lift, order=1)], 1e-13)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("lift", [RBFKernel() + LinearKernel(), PolynomialKernel(2)], ids=["fused", "unfused"])
def test_tiles_blocks_and_groups_change_nothing(monkeypatch, backend, lift):
    x = [walks(length, 2).requires_grad_() for length in (7, 2, 1, 11)]

    def run(y, backend):
        levels = signature_levels(x, y, lift.double(), normalize=True, backend=backend, **FAST)
        return with_gradients(levels, *x, *lift.parameters())

    expected = run([path + 0 for path in x], "torch")
    monkeypatch.setattr(planning, "tile_budget", lambda device: 200)
    for module in (gpsig.data.paths, blocks):
        monkeypatch.setattr(module, "FREE_PADDING", 1)
    for module in (cpu, reference):
        monkeypatch.setattr(module, "BACKEND", module.BACKEND._replace(segment=lambda tile: 4))
    assert_all_close(run(None, backend), expected)


def test_paths_of_several_blocks():
    x = walks(3, 70, 2).requires_grad_()
    assert_all_close(with_gradients(signature_levels(x, **FAST), x), with_gradients(explicit(x, x, 1, 4), x))


def test_batches_broadcast():
    x, y = walks(2, 1, 3, 5, 2), walks(4, 2, 6, 2)
    lift = RBFKernel(batch_shape=torch.Size([4])).double().initialize(lengthscale=torch.rand(4, 1, 1) + 0.5)
    found = signature_levels(x, y, lift, **FAST)
    assert found.shape == (2, 4, 3, 2, 5)
    assert_all_close([found[1, 2]], [signature_levels(x[1, 0], y[2], lift[2], **FAST)])
    assert signature_levels(x[:, :, :0], y, **FAST).shape == (2, 4, 0, 2, 5)


@pytest.mark.parametrize("kernel_class", [gpsig.SignatureKernel, TruncatedSignatureKernel])
@pytest.mark.parametrize("make", [RBFKernel, partial(PolynomialKernel, 2)], ids=["fused", "unfused"])
def test_a_lifts_batch_shape_may_be_a_list(kernel_class, make):
    lifts = [make(batch_shape=[2]).double(), make().double()]
    next(lifts[0].parameters()).data[0] += 1
    rows = gpsig.pack(walks(3, 5, 2))
    batch, alone = (kernel_class(lift, channels=2, order=1)(rows) for lift in lifts)
    assert_all_close([batch[1].to_dense(), batch.to_dense()[1]], [alone.to_dense()] * 2)


def test_normalising_gives_cosines_at_any_amplitude():
    x = walks(4, 9, 3)
    plain = signature_levels(x, None, RBFKernel().double(), **FAST)
    found = [
        signature_levels(
            x, None, ScaleKernel(RBFKernel()).double().initialize(outputscale=size), normalize=True, **FAST
        )
        for size in (1e-6, 1e6)
    ]
    assert_all_close(found, [cosines(plain)] * 2, 1e-10)
    assert_all_close(found[:1], found[1:], 1e-12)


@pytest.mark.parametrize("lift", [None, RBFKernel()], ids=["linear", "rbf"])
def test_levels_that_vanish_are_alike_and_have_gradients(lift):
    loop = polyline((0.1, 0.2), (1, 0.3), (0.7, 1), (0.1, 0.2), steps=3)
    paths = [loop, 0.3 * loop.flip(0), polyline((0, 0), (0.7, 0.9), (0, 0), steps=7), loop[:1], loop[:5]]
    levels = signature_levels([path.requires_grad_() for path in paths], None, lift, normalize=True)
    assert_all_close([levels[:4, :4, 1], levels[2, 3]], [torch.ones(4, 4), torch.ones(5)], 1e-12)
    assert levels[:4, 4, 1].abs().max() == 0
    assert torch.linalg.eigvalsh(levels.movedim(-1, 0)).min() > -1e-12
    assert all(gradient.isfinite().all() for gradient in with_gradients(levels, *paths))


def linear(u, v):
    """The linear kernel, in a form that gpsig cannot recognise."""
    return u @ v.mT


def cosines(levels):
    roots = levels.diagonal().T.sqrt()
    return levels / (roots[:, None] * roots)


@pytest.mark.parametrize(("lift", "error"), [(None, 1e-12), (LinearKernel(), 1e-12), (linear, 1e-2)])
def test_on_a_line_each_normalised_level_is_a_sign(lift, error):
    x = walks(100, 30, 1)
    rises = x[:, -1, 0] - x[:, 0, 0]
    expected = (rises[:, None] * rises).sign()[..., None] ** torch.arange(5)
    found = signature_levels(x, None, lift, normalize=True)
    is_clear = rises.abs() > (0.1 * (x - x[:, :1]).abs().amax((1, 2)) if lift is linear else 0)
    assert (found - expected)[is_clear][:, is_clear].abs().max() < error


def test_on_a_line_padding_gets_no_gradient():
    x = [walks(length, 1).requires_grad_() for length in (5, 2, 7)]
    assert_all_close(with_gradients(signature_levels(x), *x), with_gradients(explicit(x, x, 4, 4), *x))


def test_levels_that_rounding_blurs_are_still_a_covariance():
    x = walks(80, 12, 1)
    x = torch.cat([x, x[:20].repeat(4, 1, 1), -x[:20]])
    levels = signature_levels(x, None, linear, depth=7, normalize=True, backend="torch")
    assert torch.linalg.eigvalsh(levels.movedim(-1, 0)).min() > -1e-11
    assert levels.abs().max() < 1 + 1e-14


def test_many_loops_that_are_undone_leave_nothing():
    angles = torch.linspace(0, 120, 200, dtype=torch.float64)
    loops = torch.stack([angles.cos(), angles.sin()], -1) * (1 + torch.rand(3, 1, 2))
    levels = signature_levels(torch.cat([loops, loops.flip(1)], 1), loops[:, :1], normalize=True)
    assert_all_close([levels], [torch.ones(3, 3, 5)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("lift", [None, RBFKernel(), linear], ids=["linear", "rbf", "unfused"])
@pytest.mark.parametrize("height", [0.0, 3.0])
def test_a_constant_path_has_no_gradient(dtype, lift, height):
    still = torch.full((1, 5, 2), height, dtype=dtype, requires_grad=True)
    signature_levels(still, walks(4, 5, 2).to(dtype), lift, normalize=True, **FAST).sum().backward()
    assert (still.grad == 0).all()


def test_normalised_gradients_are_those_of_explicit_cosines():
    x = walks(4, 7, 2).requires_grad_()
    found = signature_levels(x, normalize=True, **FAST)
    assert_all_close(with_gradients(found, x), with_gradients(cosines(explicit(x, x, 1, 4)), x), 1e-9)


@pytest.mark.parametrize(
    ("lift", "scale", "offset"), [(RBFKernel(), 1e-4, 0), (linear, 1, 1e3), (None, 1e-15, 0), (None, 1, 1e7)]
)
def test_small_moves_are_right_while_floating_point_allows(lift, scale, offset):
    x = walks(4, 9, 2, scale=2)
    found = signature_levels(scale * x + offset, None, lift, normalize=True, **FAST)
    assert_all_close([found], [cosines(explicit(x, x, 1, 4))], 1e-4)


@pytest.mark.parametrize(
    ("lift", "scale", "offset"), [(RBFKernel(), 1e-7, 0), (RBFKernel(), 1e-12, 0), (linear, 1, 1e7)]
)
def test_the_function_refuses_a_path_that_rounding_hides(lift, scale, offset):
    with pytest.raises(NumericalError, match=r"moves too little .* standardise"):
        signature_levels(scale * walks(4, 9, 2) + offset, None, lift, normalize=True, **FAST)


def test_the_kernel_fades_as_its_lengthscale_grows():
    rows, lift = gpsig.pack(walks(12, 9, 2)), RBFKernel().double()
    kernel = TruncatedSignatureKernel(lift, channels=2).double()
    for lengthscale in np.geomspace(1e4, 1e10, 13):
        lift.lengthscale = float(lengthscale)
        gram = kernel(rows).to_dense()
        assert torch.linalg.eigvalsh(gram).min() > -1e-12
        assert torch.autograd.grad(gram.sum(), lift.raw_lengthscale)[0].abs() * lengthscale < 10 * gram.numel()
    assert_all_close([gram], [torch.ones(12, 12)])


def test_float32_and_arrays():
    x = walks(3, 6, 2).float()
    found = signature_levels(x.numpy(), **FAST)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, explicit(x.double(), x.double(), 1, 4), rtol=1e-6)


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("count", [1, 3])
def test_refusals(normalize, count):
    x = walks(count, 6, 2)
    with pytest.raises(NumericalError, match="levels are not finite"):
        signature_levels(1e45 * x, normalize=normalize, **FAST)
    x[0, 2, 1] = math.inf
    with pytest.raises(ValueError, match="Path 0 of y is infinite at point 2"):
        signature_levels(walks(2, 4, 2), x, RBFKernel(), normalize=normalize, **FAST)
    with pytest.raises(ValueError, match="depth must be an integer from 1 to 12, got None"):
        signature_levels(x, depth=None)


def test_the_kernel_is_the_weighted_mean_of_its_levels():
    x, y = walks(3, 6, 2), walks(3, 8, 2)
    kernel = TruncatedSignatureKernel(RBFKernel(), channels=2, batch_shape=[2], weights_prior=LogNormalPrior(0, 1))
    weights = torch.rand(2, 5, dtype=torch.float64)
    kernel.double().weights = weights
    kernel = pickle.loads(pickle.dumps(kernel))
    levels = signature_levels(x, y, kernel.static_kernel, normalize=True, **FAST)
    expected = (levels @ weights.T / weights.sum(1)).movedim(-1, 0)
    rows, others = gpsig.pack(x), gpsig.pack(y)
    found = [kernel(rows, others).to_dense(), kernel(rows, others, diag=True), kernel[1](rows, others).to_dense()]
    assert_all_close(found, [expected, expected.diagonal(0, 1, 2), expected[1]])
    assert_all_close([kernel(rows).to_dense().diagonal(0, 1, 2)], [kernel(rows, diag=True)])
    with pytest.raises(ValueError, match="one for each of levels 0 to 4"):
        kernel.weights = [1, 2]


@pytest.mark.parametrize("own_kernel", [False, True], ids=["depth", "covar_module"])
@pytest.mark.parametrize(("model_class", "effort"), [(ExactPathGP, {"steps": 30}), (VariationalPathGP, {"epochs": 40})])
def test_a_model_learns_which_level_matters_and_is_stored(model_class, effort, own_kernel, tmp_path):
    paths = [walks(length, 2) for length in torch.randint(5, 10, (100,)).tolist()]
    second = torch.stack([oracles.signature_levels(path, 1, 2)[3:] for path in paths])
    turns = (second[:, 1] - second[:, 2]) / second.norm(dim=1)
    options = {"static_kernel": LinearKernel(), "add_time": False, **FAST}
    if own_kernel:
        options = {"covar_module": ScaleKernel(TruncatedSignatureKernel(None, channels=2))}
    if model_class is VariationalPathGP:
        options["inducing"] = 30
    model = model_class(paths[:80], turns[:80], **options).fit(verbose=False, **effort)
    mean, _ = model.predict(paths[80:])
    assert (mean - turns[80:]).std() < 0.1 * turns.std()
    assert model.covar_module.base_kernel.weights[1:].argmax() == 1  # level 0 does what the mean does

    model.save(tmp_path / "model.pt")
    longer = [torch.cat([path, path[-1:].expand(9, -1)]) for path in paths[80:]]
    assert_all_close([model_class.load(tmp_path / "model.pt").predict(longer)[0]], [mean], 1e-8)


def test_the_default_kernel_takes_a_depth():
    kernel = gpsig.default_kernel(walks(5, 4, 2), depth=3).base_kernel
    assert kernel.weights.tolist() == pytest.approx([1] * 4) and type(kernel.static_kernel) is RBFKernel
    assert kernel.static_kernel.lengthscale.tolist() == [pytest.approx([3**0.5 / 2] * 3)]
    model = ExactPathGP(walks(5, 4, 2), torch.rand(5), covariates=torch.rand(5, 1), **FAST).fit(steps=1, verbose=False)
    assert not any(isinstance(part, gpsig.SignatureKernel) for part in model.modules())
    with pytest.raises(ValueError, match="depth would be ignored"):
        ExactPathGP(walks(5, 4, 2), torch.rand(5), covar_module=kernel, depth=3)
