"""The kernel of every pair of prefixes, against closed forms, whole solves and pySigLib."""

import math

import numpy as np
import pytest
import torch
from gpytorch.kernels import PolynomialKernel, RBFKernel
from scipy.special import i0, j0

from gpsig import NumericalError, signature_grid, signature_kernel
from gpsig.solvers import reference, verifying
from gpsig.solvers.cpu import backend as cpu
from tests.support.oracles import assert_all_close, double_series, polyline, walks, with_gradients


def assert_each_close(found, expected, tolerance):
    assert (np.abs(found - expected) <= tolerance * np.maximum(1, np.abs(expected))).all()


def on_a_line(x, y):
    """In one channel, only the ends count."""
    products = np.outer(x - x[0], y - y[0])
    return np.where(products > 0, i0(2 * np.abs(products) ** 0.5), j0(2 * np.abs(products) ** 0.5))


@pytest.mark.parametrize("backend", ["cpu", "torch"])
@pytest.mark.parametrize("lift", [RBFKernel(), PolynomialKernel(2)], ids=["fused", "unfused"])
@pytest.mark.parametrize("cut", [False, True], ids=["whole", "in chunks and blocks"])
def test_values_and_gradients_are_each_prefixs_own(monkeypatch, backend, lift, cut):
    if cut:
        monkeypatch.setattr(verifying, "tile_budget", lambda device: 1)
        for module in (cpu, reference):
            monkeypatch.setattr(module, "BACKEND", module.BACKEND._replace(segment=lambda tile: 3))
    x, y = walks(2, 1, 6, 2, scale=0.6).requires_grad_(), walks(3, 5, 2, scale=0.6).requires_grad_()
    expected = torch.ones(2, 3, 6, 5, dtype=torch.float64)
    for i, j in np.ndindex(5, 4):
        expected[..., i + 1, j + 1] = double_series(x[:, 0, : i + 2], y[:, : j + 2], lift.double(), 2)
    found = signature_grid(x, y, lift, order=2, backend=backend)
    assert_all_close(*(with_gradients(grid, x, y, *lift.parameters()) for grid in (found, expected)))


def test_grids_of_several_blocks_in_full_vectors():
    x, y = walks(17, 70, 2).requires_grad_(), walks(17, 67, 2).requires_grad_()
    assert_all_close(*(with_gradients(signature_grid(x, y, order=2, backend=name), x, y) for name in ("cpu", "torch")))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-6), (np.float32, 1e-4)])
def test_the_pde_solution_on_long_steps_and_through_zeros(dtype, tolerance):
    x = np.array([[0, 3, 1, 4, -2], [0, 0.25, 0.5, 0.25, 0], [0, 10, 20, 50, 60]])
    y = np.array([[0, -2, 2, 3], [0, 0.5, -0.5, 1], [0, -0.25, -0.5, -1]])
    found = signature_grid(x[..., None].astype(dtype), y[..., None].astype(dtype), backend="torch")
    assert found.dtype == dtype
    assert_each_close(found, np.stack(list(map(on_a_line, x, y))), tolerance)


def test_the_pde_solution_has_the_gradients_of_its_last_corner():
    x, y = (walks(3, length, 2, scale=2).requires_grad_() for length in (5, 4))
    found = with_gradients(signature_grid(x, y)[:, 3, -1], x, y)
    assert_all_close(found, with_gradients(signature_kernel(x[:, :4], y), x, y), 1e-6)


def test_a_list_repeats_its_last_rows_and_columns():
    x, y = [walks(length, 2) for length in (4, 1)], [walks(length, 2) for length in (2, 5)]
    found = signature_grid(x, y, order=2)
    assert found.shape == (2, 4, 5)
    assert_all_close([found[0, -1, 1:], found[1]], [signature_kernel(x[0], y[0], order=2).expand(4), torch.ones(4, 5)])
    assert signature_grid(x[1], y[1], order=2).tolist() == [[1] * 5]
    assert signature_grid(torch.ones(0, 3, 2), y[0]).shape == (0, 3, 2)


def test_it_is_pysiglibs_grid():
    pysiglib = pytest.importorskip("pysiglib")
    x, y = walks(2, 6, 2), walks(2, 4, 2)
    theirs = pysiglib.sig_kernel(x, y, dyadic_order=7, return_grid=True)
    assert_all_close([signature_grid(x, y)], [theirs[:, :: 2**7, :: 2**7]], 1e-5)


def test_a_prefix_that_is_lost_in_rounding_is_refused_though_its_path_is_not():
    path = polyline(0, 20, 0, 20, steps=60)
    with pytest.raises(NumericalError, match="prefixes of pair 1 is lost in rounding"):
        signature_grid(torch.stack([path / 20, path]), path, order=8)


def test_refusals():
    with pytest.raises(MemoryError, match=r"A grid of shape \(1000, 100000, 100000\) needs 160,000.0 GB"):
        signature_grid(torch.zeros(1000, 1, 1).double().expand(-1, 100_000, 1), torch.zeros(100_000, 1))
    with pytest.raises(NumericalError, match=r"not finite in torch\.float64"):
        signature_grid(polyline(0, 1e4), polyline(0, 1e4))
    with pytest.raises(NumericalError, match=r"not finite in torch\.float32"):
        signature_grid(polyline(0, 1e12).float(), polyline(0, 1e12).float(), order=2, backend="torch")
    with pytest.raises(ValueError, match="Path 1 of y has a NaN at point 0"):
        signature_grid(walks(2, 3, 1), [[[0], [1]], [[math.nan], [1]]])
