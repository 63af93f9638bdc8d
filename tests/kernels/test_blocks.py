"""Lists whose lengths are too unequal to be padded together."""

import numpy as np
import pytest
import torch
from gpytorch.kernels import LinearKernel, RBFKernel, ScaleKernel

from gpsig import NumericalError, signature_gram, signature_kernel
from gpsig.data.paths import RaggedPaths, pad_paths
from tests.support.oracles import assert_all_close, walks, with_gradients

X_LENGTHS = [3, 2, 90, 1, 3, 2, 18, 2, 18, 2, 2, 18]
Y_LENGTHS = [60, 2, 2, 3, 1, 2, 2, 3, 2, 12, 2, 2]


@pytest.fixture
def small_blocks(monkeypatch):
    """Let even these few points be worth grouping."""
    monkeypatch.setattr("gpsig.data.paths.FREE_PADDING", 0)
    monkeypatch.setattr("gpsig.kernels.blocks.FREE_PADDING", 0)
    assert len(RaggedPaths.from_list(ragged(X_LENGTHS)).chunks()) == 3


def ragged(lengths):
    return [walks(length, 2).requires_grad_() for length in lengths]


def stacked(paths):
    if not isinstance(paths, list):
        return paths
    longest = max(len(path) for path in paths)
    return torch.stack([pad_paths(path, longest) for path in paths])


def lift(*batch):
    rbf = RBFKernel(batch_shape=torch.Size(batch))
    rbf.lengthscale = 0.5 + torch.rand(*batch, 1, 1)
    return (ScaleKernel(rbf) + LinearKernel()).double()


def assert_as_if_padded(function, x, y, kernel, **options):
    inputs = [*kernel.parameters()]
    for paths in (x, y):
        inputs += paths if isinstance(paths, list) else [] if paths is None else [paths]
    found = function(x, y, kernel, order=2, **options)
    expected = function(stacked(x), stacked(y), kernel, order=2, **options)
    assert_all_close(with_gradients(found, *inputs), with_gradients(expected, *inputs))
    return found


OTHERS = {
    "list": lambda: ragged(Y_LENGTHS),
    "list of one": lambda: ragged([5]),
    "array": lambda: walks(12, 4, 2).requires_grad_(),
    "batched array": lambda: walks(2, 1, 12, 4, 2).requires_grad_(),
    "batch of single paths": lambda: walks(2, 1, 1, 4, 2).requires_grad_(),
}


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("batch", [(), (3,)])
def test_the_symmetric_gram_is_exactly_symmetric(small_blocks, batch, normalize):
    gram = assert_as_if_padded(signature_gram, ragged(X_LENGTHS), None, lift(*batch), normalize=normalize)
    assert torch.equal(gram, gram.mT)


def test_the_symmetric_gram_solves_each_pair_once(small_blocks, solved):
    signature_gram(ragged(X_LENGTHS), order=2)
    assert sum(tile.pairs for tile in solved if not tile.traced) == 12 * 11 / 2


@pytest.mark.parametrize("other", OTHERS)
@pytest.mark.parametrize(
    ("function", "batch"),
    [
        (signature_gram, ()),
        (signature_gram, (3,)),
        (signature_kernel, ()),
        (signature_kernel, (3, 1)),
        (signature_kernel, (12,)),
    ],
)
def test_a_list_against_anything_on_either_side(small_blocks, function, batch, other):
    x, y = ragged(X_LENGTHS), OTHERS[other]()
    assert_as_if_padded(function, x, y, lift(*batch))
    assert_as_if_padded(function, y, x, lift(*batch))


def test_a_list_pairs_with_itself_a_single_path_or_a_padded_array(small_blocks):
    x = ragged(X_LENGTHS)
    assert_as_if_padded(signature_kernel, x, x, lift())
    assert_as_if_padded(signature_kernel, x, walks(4, 2).requires_grad_(), lift())
    padded = stacked(ragged(Y_LENGTHS)).detach()
    assert_all_close([signature_kernel(x, padded, order=2)], [signature_kernel(stacked(x), padded, order=2)])


def test_memory_follows_the_points(solved):
    paths = [*walks(1000, 3, 2).numpy(), walks(1500, 2).numpy()]
    signature_gram(paths, paths[:2], order=1)
    signature_kernel(paths, paths[::-1], order=1)
    largest = max(side.points.numel() for tile in solved for side in (tile.x, tile.y))
    assert largest <= 2**20 < 1001 * 1500 * 2


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda bad, good: signature_gram(bad, None, LinearKernel(batch_shape=torch.Size([2])), order=4), "x"),
        (lambda bad, good: signature_gram(good, bad, order=4), "y"),
        (lambda bad, good: signature_kernel(bad, good, order=4), "x"),
        (lambda bad, good: signature_kernel(walks(2, 12, 4, 2), bad, order=4), "y"),
    ],
)
@pytest.mark.parametrize(
    ("value", "error", "fault"),
    [(np.nan, ValueError, "has a NaN at point 1, channel 0"), (1e200, NumericalError, "is too large")],
)
def test_errors_name_the_position_in_the_list(request, in_blocks, call, name, value, error, fault):
    if in_blocks:
        request.getfixturevalue("small_blocks")
    bad = ragged(X_LENGTHS)
    bad[10].data[1, 0] = value
    with pytest.raises(error, match=f"Path 10 of {name} {fault}"):
        call(bad, ragged(Y_LENGTHS))


def test_refusals_come_before_any_solving(small_blocks, solved, monkeypatch):
    x = ragged(X_LENGTHS)
    with pytest.raises(ValueError, match="do not broadcast"):
        signature_kernel(x, ragged([2, 3]))
    with pytest.raises(ValueError, match="x has 2 channels and y has 3"):
        signature_gram(x, walks(2, 4, 3))
    with pytest.raises(ValueError, match="Path 2 of x is infinite at point 0"):
        signature_gram([path / 0 if len(path) == 90 else path for path in x])
    monkeypatch.setattr("gpsig.runtime.memory.ALWAYS_FITS", 0)
    monkeypatch.setattr("gpsig.runtime.memory.free_memory", lambda device: 32 * 12 * 12 - 1)
    with pytest.raises(MemoryError, match=r"shape \(12, 12\)"):
        signature_gram(x)
    assert not solved
