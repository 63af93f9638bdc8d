"""The norms from which a path's condition is estimated, and the screen that passes most paths at once."""

import pytest
import torch
from gpytorch.kernels import LinearKernel, RBFKernel

from gpsig import signature_gram, signature_kernel
from gpsig.data.paths import pad_paths
from gpsig.kernels.lifts import read_lift
from gpsig.solvers import accuracy, conditioning, reference
from gpsig.solvers.conditioning import Arithmetic, against_themselves, find_norms, judge, pass_screen, rounding_errors
from gpsig.solvers.cpu import backend as cpu
from gpsig.solvers.tile import Tile, TilePaths
from tests.support.oracles import assert_all_close, polyline, walks, with_gradients

LIFTS = {"one leaf": lambda: RBFKernel().double(), "two leaves": lambda: (RBFKernel() + LinearKernel()).double()}


@pytest.fixture(params=[1, 2], ids=["as on the CPU", "as on a card"])
def solves(request, monkeypatch):
    for module in (conditioning, accuracy):
        monkeypatch.setattr(module, "solves_for_each_path", lambda device: request.param)
    return request.param


def own_tile(points, static_kernel, lengths=None):
    lift, (features,), _ = read_lift(static_kernel, [points])
    paths = TilePaths(features[None], None, None if lengths is None else torch.tensor([lengths]))
    job = Tile(paths, paths, lift._replace(parameters=lift.parameters[None]), order=2)
    return against_themselves([paths], job)


@pytest.mark.parametrize("lengths", [(70, 70), (70, 41)])
@pytest.mark.parametrize("lift", LIFTS)
@torch.no_grad()
def test_norms_are_those_of_each_prefix_and_suffix(lift, lengths, solves):
    """The grids have several blocks, of which the CPU solves only those on and above the diagonal."""
    kernel = LIFTS[lift]()
    paths = [walks(length, 2) for length in lengths]
    own = own_tile(torch.stack([pad_paths(path, 70) for path in paths]), kernel, None if lengths[1] == 70 else lengths)
    norms, _ = find_norms(own, cpu.BACKEND)
    assert (norms.suffixes is not None) == (solves == 2)

    def square(piece):
        return signature_kernel(piece, piece.clone(), kernel, order=2, backend="torch")

    for number, path in enumerate(paths):
        assert_all_close([norms.squares[number, 0, 0]], [square(path)])
        for point in (1, 17, 33, 39, len(path) - 2):
            assert_all_close([norms.prefixes[number, 0, 0, point]], [square(path[: point + 1])])
            if norms.suffixes is not None:
                assert_all_close([norms.suffixes[number, 0, 0, point]], [square(path[point:])])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_the_screen_passes_no_path_that_would_be_refused(dtype, solves):
    arithmetic = Arithmetic(torch.float64, dtype, torch.float64)
    outcomes = set()
    for reach in (0.1, 1, 2, 3, 5, 8, 12, 40):
        points = torch.stack([polyline(0, reach, end, steps=60) for end in (0, reach / 2, 2 * reach)])
        norms, _ = find_norms(own_tile(points, None).to(dtype), reference.BACKEND)
        screened = pass_screen([norms], arithmetic, 1e-4)
        verdict, _ = judge(norms, 1e-4 / rounding_errors(norms.own, arithmetic), reference.BACKEND)
        outcomes.add((screened, bool(verdict.safe.all())))
    assert {(True, True), (False, False)} <= outcomes and (True, False) not in outcomes


@pytest.mark.parametrize("normalize", [False, True])
def test_a_small_job_shares_one_launch_with_its_checks(normalize, solves, solved, monkeypatch):
    monkeypatch.setattr(cpu, "BACKEND", cpu.BACKEND._replace(capacity=lambda tile, dtype: 20))
    x, y, kernel = walks(2, 9, 2).requires_grad_(), walks(3, 9, 2).requires_grad_(), RBFKernel().double()
    ours, expected = (
        with_gradients(signature_gram(x, y, kernel, order=2, normalize=normalize, backend=name), x, y)
        for name in ("cpu", "torch")
    )
    assert_all_close(ours, expected)
    assert [tile.pairs for tile in solved] == [6 + 5 * solves]


@pytest.mark.parametrize("capacity", [1, 12, 100], ids=["apart", "checks together", "all together"])
@pytest.mark.parametrize("order", [2, None])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("lengths", [[5, 5], [5, 3]], ids=["even", "ragged"])
def test_a_card_pads_the_shorter_side_with_no_effect(lengths, normalize, order, capacity, monkeypatch):
    x = [walks(length, 2, scale=2).requires_grad_() for length in lengths]
    y, kernel = walks(3, 9, 2, scale=2).requires_grad_(), RBFKernel().double()

    def solved():
        return with_gradients(signature_gram(x, y, kernel, order=order, normalize=normalize, backend="torch"), *x, y)

    expected = solved()
    monkeypatch.setattr(reference, "BACKEND", reference.BACKEND._replace(capacity=lambda tile, dtype: capacity))
    monkeypatch.setattr(accuracy, "_launches_cost_more_than_padding", lambda device: True)
    for module in (conditioning, accuracy):
        monkeypatch.setattr(module, "solves_for_each_path", lambda device: 2)
    assert_all_close(solved(), expected, 1e-10 if order else 1e-6)
