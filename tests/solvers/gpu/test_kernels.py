"""The Triton kernels against the Torch reference, tile by tile, in layouts that are forced on them."""

import random
import re
import runpy
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from gpytorch import kernels

import gpsig
from gpsig.solvers import reference
from gpsig.solvers.profiles import tile_gram
from gpsig.solvers.tile import Leaf, Lift, Profile, Tile, TilePaths
from tests.support.folders import ROOT
from tests.support.marks import quick_among
from tests.support.oracles import cauchy, polyline

pytest.importorskip("triton")
from gpsig.solvers.gpu import backend
from gpsig.solvers.gpu.stream import backend as stream
from gpsig.solvers.gpu.stream import layout
from tests.solvers.gpu.cases import MAPPINGS, Case, make_tile

pytestmark = [pytest.mark.cuda, pytest.mark.ptx, pytest.mark.usefixtures("poisoned")]

MATERNS = ((Profile.MATERN_12, 1), (Profile.MATERN_32, 2), (Profile.MATERN_52, 1))
MIXED = ((Profile.INNER, 5), (Profile.RATIONAL, 2), (Profile.TABLE, 1))
RBF = ((Profile.GAUSSIAN, 4),)
WIDE_RBF = ((Profile.GAUSSIAN, 9),)
WIDE_MIXED = ((Profile.INNER, 3), (Profile.MATERN_12, 5), (Profile.RATIONAL, 2), (Profile.TABLE, 2))

# With one leaf, a strip has 4 rows up to order 4.
CASES = {
    "a warp of pairs and one more": Case("thread", (1, 3, 11), (6, 4), 4, ((Profile.GAUSSIAN, 4),), options="ragged"),
    "a single cell": Case("thread", (1, 1, 1), (2, 2), 1),
    "two bands of strips and a row more": Case("thread", (3, 1, 1), (26, 3), 1, options="ragged weights"),
    "an odd triangle, in several programs": Case("thread", (2, 9, 9), (2, 2), 1, options="upper same"),
    "an even triangle of blocks": Case("thread", (2, 4, 4), (6, 3), options="upper edges weights"),
    "a trace from a low start": Case("thread", (5, 1, 1), (6, 6), options="same ragged traced low"),
    "a given static kernel": Case("stream", (2, 2, 3), (7, 4), options="given ragged weights"),
    "coincident points": Case("thread", leaves=MATERNS, terms=((0, 1), (2,)), options="same"),
    "sums and products": Case("thread", (2, 2, 2), (4, 3), leaves=MIXED, terms=((0, 1), (0, 2, 2), (1,))),
    "many features": Case("thread", order=1, leaves=((Profile.GAUSSIAN, 13),)),
    "the highest order": Case("thread", points=(3, 2), order=12),
    "float32": Case("thread", leaves=MIXED, terms=((0, 1), (2,)), options="same", dtype=torch.float32),
    "a single cell in a stream": Case("stream", (1, 1, 1), (2, 2), 1),
    "teams of three, and two lanes over": Case("stream", (1, 11, 3), (10, 4), 4, RBF, options="ragged", chunk=2),
    "a stream shorter than its team": Case("stream", (2, 1, 3), (22, 2), options="weights", chunk=3),
    "a team that fills a warp": Case("stream", (1, 1, 1), (128, 2), 1),
    "a team of several warps": Case("stream", (1, 4, 1), (139, 3), 1),
    "a streamed triangle, in several programs": Case(
        "stream", (2, 9, 9), (3, 3), 1, options="upper same ragged", chunk=2
    ),
    "streamed blocks": Case("stream", (1, 3, 3), (6, 3), options="upper edges weights", chunk=3),
    "streamed traces from a low start": Case("stream", (5, 1, 1), (7, 7), options="same ragged traced low"),
    "given blocks": Case("stream", (2, 1, 2), (5, 3), 1, options="given edges", chunk=2),
    "streamed coincident points": Case("stream", leaves=MATERNS, terms=((0, 1), (2,)), options="same", chunk=2),
    "streamed sums and products": Case("stream", (2, 2, 2), (4, 3), leaves=MIXED, terms=((0, 1), (0, 2, 2), (1,))),
    "a stream at the highest order": Case("stream", points=(3, 2), order=12),
    "a stream in float32": Case("stream", leaves=MIXED, terms=((0, 1), (2,)), options="same", dtype=torch.float32),
    "wide paths": Case("stream", (2, 2, 3), (5, 3), 4, WIDE_RBF, chunk=2),
    "a wide, ragged triangle": Case("stream", (1, 7, 7), (5, 5), 1, WIDE_RBF, options="upper same ragged", chunk=3),
    "wide paths far apart": Case("stream", (1, 2, 2), (5, 3), leaves=WIDE_RBF, options="apart"),
    "wide and rough": Case("stream", leaves=WIDE_MIXED, terms=((0, 1), (2, 3)), options="same"),
    "wide in float32": Case("stream", leaves=WIDE_MIXED, terms=((0, 1), (2, 3)), options="same", dtype=torch.float32),
    "levels of a ragged triangle": Case("thread", (1, 3, 3), (4, 4), 1, options="upper same ragged", depth=3),
    "levels of blocks": Case("thread", (1, 1, 2), (4, 3), 2, options="edges", depth=3),
    "streamed levels of a triangle": Case("stream", (1, 3, 3), (4, 4), 1, options="upper same ragged", depth=3),
    "streamed levels of given blocks": Case("stream", (1, 1, 2), (4, 3), 2, options="given edges", depth=3, chunk=2),
    "every corner": Case("stream", (2, 1, 2), (7, 3), options="gridded weights", chunk=2),
    "every corner of blocks": Case("stream", (2, 1, 1), (6, 3), 1, options="gridded edges"),
}


# Each is solved in many layouts, which need no more compiling.
KINDS = {
    "plain": Case("stream", order=4, leaves=RBF),
    "blocks": Case("stream", options="edges weights"),
    "wide": Case("stream", order=4, leaves=WIDE_RBF),
    "levels": Case("stream", order=1, depth=3),
    "every corner": Case("stream", options="gridded weights"),
}


@contextmanager
def running(case, segment=None):
    """Force a mapping and its layout."""

    def choose_layout(work):
        team = case.team or work.x_lanes
        lanes = next(lanes for lanes in layout.LANES if lanes >= team)
        work = work._replace(threads=2 * lanes)  # so that programs take several tasks each
        if case.trail and work.backward:
            work = work._replace(budget=work.threads * case.trail * work.step_bytes)
        return layout.lay_out(work, lanes, team, case.chunk)

    chosen = MAPPINGS[case.mapping]
    if segment:
        chosen = chosen._replace(segment=lambda tile: segment)
    with patch.object(backend, "BACKEND", chosen), patch.object(stream, "choose_layout", choose_layout):
        yield


def assert_same(results, expected, inputs, tolerance=1e-10):
    """Results, and the gradients of a random sum of them, agree relative to their size."""
    weights = [torch.randn_like(part) for part in expected]
    ours, theirs = (
        [*parts, *torch.autograd.grad(parts, inputs, weights, retain_graph=True, materialize_grads=True)]
        for parts in (results, expected)
    )
    for got, wanted in zip(ours, theirs, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


def check_tile(case):
    with running(case):
        tile, inputs = make_tile(case, "cuda")
        solutions = backend.BACKEND.solve(tile), reference.solve(tile._replace(kappa=tile_gram(tile)))
        solved = torch.ones(tile.shape, device="cuda").triu(1 if tile.upper else -tile.shape[1])[..., None, None]
        results, expected = (
            [values / tile.start, *(edge * solved for edge in edges if edge is not None)]
            for values, *edges, _ in solutions
        )
        assert_same(results, expected, inputs, 1e-10 if case.dtype == torch.float64 else 1e-4)
    if tile.traced:
        trace, expected = (solution.trace / tile.start for solution in solutions)
        if tile.x.lengths is not None:
            expected = expected * (torch.arange(tile.steps[0], device="cuda") < tile.x.lengths[..., None, None] - 1)
        torch.testing.assert_close(trace, expected, rtol=1e-10, atol=0)


@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients_match_the_reference(name):
    check_tile(CASES[name])


@pytest.mark.parametrize("kind", quick_among(KINDS, ["plain"]))
def test_any_bands_streams_and_trail_give_the_same(kind):
    draw = random.Random(0)
    for _ in range(25):
        case = KINDS[kind]
        shape = (draw.randint(1, 2), draw.randint(2, 7), draw.randint(2, 5))
        points = (draw.randint(2, 30), draw.randint(2, 12))
        extras = [draw.choice(["", "ragged"]), draw.choice(["", "low"])] if not case.options else []
        if "gridded" not in case.options and draw.random() < 0.4:
            shape, points = (shape[0], shape[1], shape[1]), (points[0], points[0])
            extras.append("upper same")
        case = case._replace(shape=shape, points=points, options=" ".join([case.options, *extras]))
        check_tile(case._replace(team=draw.randint(1, 5), chunk=draw.randint(1, 3), trail=draw.choice([2, 9, 40, 200])))


@pytest.mark.quick
@pytest.mark.parametrize(("team", "trail"), [(33, 20), (50, 200), (129, 50)])
def test_bands_of_several_warps(team, trail):
    check_tile(Case("stream", (1, 4, 2), (530, 5), 4, RBF, options="ragged", scale=0.3, team=team, trail=trail))


def test_a_trace_across_bands():
    check_tile(Case("stream", (5, 1, 1), (23, 23), options="same ragged traced", team=2))


@pytest.mark.parametrize(
    ("mapping", "lift", "lengths", "order", "segment"),
    [
        ("thread", "rbf", (4, 1, 3), 2, None),
        ("stream", "rbf", (4, 1, 3), 2, None),
        ("stream", "function", (2, 2), None, None),
        ("thread", "rbf", (5, 4), 1, 2),
        ("stream", "rbf", (5, 4), 1, 2),
    ],
)
def test_a_normalised_gram_of_ragged_paths(mapping, lift, lengths, order, segment):
    kernel = cauchy if lift == "function" else kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2)).cuda().double()
    paths = [(0.5 * torch.rand(length, 2, dtype=torch.float64)).cuda().requires_grad_() for length in lengths]
    inputs = paths if lift == "function" else [*paths, *kernel.parameters()]
    with running(Case(mapping), segment):
        ours, theirs = (
            gpsig.signature_gram(paths, static_kernel=kernel, order=order, normalize=True, backend=name)
            for name in ("triton", "torch")
        )
        assert_same([ours], [theirs], inputs)


@pytest.mark.parametrize(
    ("corners", "dtype"),
    [((0, 25), torch.float64), ((0, 5, 0), torch.float64), ((0, -9, 4), torch.float64), ((0, 10), torch.float32)],
    ids=["a steep line", "a retraced line", "a hump of either sign", "float32"],
)
def test_side_edges_that_grow_are_not_recovered(corners, dtype):
    """Under the linear lift, k grows by many orders of magnitude along a row, and may fall again."""
    x = polyline(0, corners[1], steps=5).to("cuda", dtype)[None, None].requires_grad_()
    y = polyline(*corners, steps=4).to("cuda", dtype)[None, None].requires_grad_()
    lift = Lift((Leaf(Profile.INNER, 0, 1),), ((0,),), x.new_tensor([[1, 0, 0]]))
    tile = Tile(TilePaths(x), TilePaths(y), lift, order=4)
    with running(Case("stream")):
        ours = backend.BACKEND.solve(tile).values
        theirs = reference.solve(tile._replace(kappa=tile_gram(tile))).values
        assert_same([ours], [theirs], [x, y], 1e-10 if dtype == torch.float64 else 1e-4)


def test_the_benchmark_runs(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    runpy.run_path(str(ROOT / "benchmarks/gpu.py"))["main"](["--toy", "--repeats=0"])
    lines = capsys.readouterr().out.splitlines()
    figures = [re.split("value|gradients", line)[1].split() for line in lines if "float64" in line]
    assert len(figures) == 4 and all(float(row[3]) < 1e-10 for row in figures)
