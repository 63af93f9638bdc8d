import pytest
import torch
from gpytorch.kernels import LinearKernel, PeriodicKernel, RBFKernel, ScaleKernel

from gpsig import SignatureKernel, pack, signature_gram
from gpsig.kernels.tree import dense_gram, takes_any_width
from tests.support.oracles import assert_all_close, walks, with_gradients


def signature(static_kernel, **options):
    return SignatureKernel(static_kernel, channels=2, order=2, **options)


def test_sums_products_and_scales_take_rows_of_two_widths():
    rbf, x, y = RBFKernel(), walks(3, 4, 2), walks(3, 7, 2)
    kernel = (ScaleKernel(signature(rbf) * signature(None)) + signature(None)).double()
    lifted, linear = (signature_gram(x, y, lift, order=2, normalize=True) for lift in (rbf, None))
    expected = kernel.kernels[0].outputscale * lifted * linear + linear
    assert_all_close([dense_gram(kernel, pack(x), pack(y), diag=True)], [expected.diag()])
    found = dense_gram(kernel, pack(x), pack(y))
    assert_all_close(with_gradients(found, *kernel.parameters()), with_gradients(expected, *kernel.parameters()))
    assert takes_any_width(kernel)


def test_a_product_stays_exact_where_gpytorch_would_take_roots():
    first, second = (RBFKernel() + LinearKernel()).double(), (PeriodicKernel() + LinearKernel()).double()
    points = torch.randn(900, 1, dtype=torch.float64)
    assert_all_close([dense_gram(first * second, points)], [first(points).to_dense() * second(points).to_dense()])


@pytest.mark.parametrize("fixed", [RBFKernel(), ScaleKernel(signature(None, active_dims=range(4)))])
def test_a_kernel_on_fixed_columns_needs_one_width(fixed):
    kernel, rows = (signature(None) + fixed).double(), pack(walks(3, 4, 2))
    assert not takes_any_width(kernel)
    assert_all_close([dense_gram(kernel, rows)], [kernel(rows).to_dense()])
    with pytest.raises(ValueError, match="needs rows of width 8, but got 6"):
        dense_gram(kernel, rows, rows[:, :6])
