"""Comparisons of the Triton kernels with the Torch reference, for the interpreter and for a real card alike."""

import runpy
import sys
from contextlib import ExitStack, contextmanager, redirect_stdout
from functools import cache
from io import StringIO
from typing import NamedTuple
from unittest.mock import patch

import torch
from gpytorch import kernels

import gpsig
from gpsig.solvers import reference
from gpsig.solvers.gpu import backend, card
from gpsig.solvers.gpu.stream import backend as stream
from gpsig.solvers.gpu.strips import backend as strips
from gpsig.solvers.matern.table import matern_table
from gpsig.solvers.profiles import tile_gram
from gpsig.solvers.tile import Leaf, Lift, Profile, Tile, TilePaths
from tests.support.folders import ROOT
from tests.support.oracles import polyline

MAPPINGS = {"thread": strips.BACKEND, "stream": stream.BACKEND}


class Case(NamedTuple):
    mapping: str  # a key of MAPPINGS
    shape: tuple[int, int, int] = (1, 2, 2)
    points: tuple[int, int] = (3, 3)
    order: int = 2
    leaves: tuple[tuple[Profile, int], ...] = ((Profile.GAUSSIAN, 2),)  # each with its number of features
    terms: tuple[tuple[int, ...], ...] = ((0,),)
    options: str = ""
    lanes: int = 32  # fewer, in the interpreter, bring a warp's boundaries within reach of a small grid
    dtype: torch.dtype = torch.float64
    scale: float = 1.5  # of the points
    chunk: int = 1  # paths of y to a stream
    depth: int | None = None


@cache
def _watch():
    from tests.solvers.gpu.interpreter import Watch

    return Watch()


@contextmanager
def running(device, mapping, lanes=32, segment=None, chunk=1):
    """Force a mapping and the length of its streams, and have Torch fill every new buffer with NaN."""
    chosen = MAPPINGS[mapping]._replace(segment=lambda tile: segment) if segment else MAPPINGS[mapping]
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with ExitStack() as patches:
        patches.callback(torch.use_deterministic_algorithms, False)
        patches.enter_context(patch.object(backend, "BACKEND", chosen))
        patches.enter_context(patch.object(stream, "_chunk", lambda tile, team: chunk))
        if device == "cpu":
            _watch()
            patches.enter_context(patch.object(card, "WARP", lanes))
            patches.enter_context(patch.object(stream, "LANES", (lanes, *stream.LANES[1:])))
        assert torch.empty(1, device=device).isnan()
        yield


def make_tile(case, device):
    """A tile, and the tensors that its gradients are taken in."""
    options, (batches, n, m), inputs = case.options.split(), case.shape, []

    def random(*shape, scale=1.0):
        inputs.append((scale * torch.rand(shape, dtype=case.dtype)).to(device).requires_grad_())
        return inputs[-1]

    def paths(count, length):
        points, lengths = random(batches, count, length, stops[-1], scale=case.scale / stops[-1] ** 0.5), None
        if "apart" in options:  # in two clusters, far from each other and from the origin
            points = points + 1e4 * (1 + torch.arange(count, device=device) % 2)[:, None, None]
        if "ragged" in options:
            lengths = (length - torch.arange(batches * count, device=device) * 3 % (length - 1)).view(batches, count)
            points = points.take_along_dim(
                torch.arange(length, device=device).minimum(lengths[..., None] - 1)[..., None], 2
            )
        step_weights = (
            torch.randn(batches, count, length - 1, dtype=case.dtype).to(device) if "weights" in options else None
        )
        return TilePaths(points, step_weights, lengths)

    stops = torch.tensor([width for _, width in case.leaves]).cumsum(0).tolist()
    leaves = tuple(Leaf(kind, stop - width, stop) for (kind, width), stop in zip(case.leaves, stops, strict=True))
    weights, shapes = 0.5 + random(batches, len(case.terms)), 0.3 + random(batches, len(leaves), scale=2)
    choices = torch.arange(shapes.numel(), device=device).view_as(shapes)
    tables = matern_table(shapes.flatten()) if any(leaf.profile == Profile.TABLE for leaf in leaves) else None
    lift = Lift(leaves, case.terms, torch.cat([weights, torch.stack([shapes, choices], -1).flatten(1)], 1), tables)
    x = paths(n, case.points[0])
    y = x if "same" in options else paths(m, case.points[1])
    start = 2.0**-900 if "low" in options else 1.0
    tile = Tile(x, y, lift, case.order, "upper" in options, start, "traced" in options)
    tile = tile._replace(depth=case.depth, gridded="gridded" in options)
    if "edges" in options:
        rows, columns = tile.steps
        tile = tile._replace(
            top=random(*case.shape, columns, tile.top_size), side=random(*case.shape, rows, tile.side_size)
        )
    return tile._replace(kappa=tile_gram(tile)) if "given" in options else tile, inputs


def assert_same(results, expected, inputs, tolerance=1e-10):
    """Results, and the gradients of a random sum of them, agree relative to their size."""
    weights = [torch.randn_like(part) for part in expected]
    ours, theirs = (
        [*parts, *torch.autograd.grad(parts, inputs, weights, retain_graph=True, materialize_grads=True)]
        for parts in (results, expected)
    )
    for got, wanted in zip(ours, theirs, strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=tolerance * wanted.abs().max().item())


def check_tile(device, case):
    with running(device, case.mapping, case.lanes, chunk=case.chunk):
        tile, inputs = make_tile(case, device)
        solutions = backend.BACKEND.solve(tile), reference.solve(tile._replace(kappa=tile_gram(tile)))
        solved = torch.ones(tile.shape, device=device).triu(1 if tile.upper else -tile.shape[1])[..., None, None]
        results, expected = (
            [values / tile.start, *(edge * solved for edge in edges if edge is not None)]
            for values, *edges, _ in solutions
        )
        assert_same(results, expected, inputs, 1e-10 if case.dtype == torch.float64 else 1e-4)
        if tile.traced:
            trace, expected = (solution.trace / tile.start for solution in solutions)
            if tile.x.lengths is not None:
                expected = expected * (torch.arange(tile.steps[0], device=device) < tile.x.lengths[..., None, None] - 1)
            torch.testing.assert_close(trace, expected, rtol=1e-10, atol=0)


def check_growing_edges(device, corners, dtype):
    """Under the linear lift, k grows by many orders of magnitude along a row, and may fall again."""
    with running(device, "stream"):
        x = polyline(0, corners[1], steps=5).to(device, dtype)[None, None].requires_grad_()
        y = polyline(*corners, steps=4).to(device, dtype)[None, None].requires_grad_()
        lift = Lift((Leaf(Profile.INNER, 0, 1),), ((0,),), x.new_tensor([[1, 0, 0]]))
        tile = Tile(TilePaths(x), TilePaths(y), lift, order=4)
        ours = backend.BACKEND.solve(tile).values
        theirs = reference.solve(tile._replace(kappa=tile_gram(tile))).values
        assert_same([ours], [theirs], [x, y], 1e-10 if dtype == torch.float64 else 1e-4)


def _cauchy(u, v):
    return 1 / (1 + (u[..., None, :] - v[..., None, :, :]).square().sum(-1))


def check_gram(device, mapping, lift, lengths, order, segment=None):
    """The whole route from `signature_gram`, on a list of paths."""
    with running(device, mapping, segment=segment):
        kernel = _cauchy if lift == "function" else kernels.ScaleKernel(kernels.RBFKernel(ard_num_dims=2)).to(device)
        paths = [(0.5 * torch.rand(length, 2, dtype=torch.float64)).to(device).requires_grad_() for length in lengths]
        inputs = paths if lift == "function" else [*paths, *kernel.double().parameters()]
        ours, theirs = (
            gpsig.signature_gram(paths, static_kernel=kernel, order=order, normalize=True, backend=name)
            for name in ("triton", "torch")
        )
        assert_same([ours], [theirs], inputs)
        assert device != "cpu" or _watch().launches


def benchmark(arguments):
    """What the GPU benchmark prints in the interpreter."""
    _watch()
    folder = ROOT / "benchmarks"
    with patch.object(sys, "path", [str(folder), *sys.path]), redirect_stdout(StringIO()) as output:
        runpy.run_path(str(folder / "gpu.py"))["main"](["--device=cpu", *arguments])
    return output.getvalue()
