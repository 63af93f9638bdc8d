"""Tiles for the Triton kernels, with every option that a tile has."""

from typing import NamedTuple

import torch

from gpsig.solvers.gpu.stream import backend as stream
from gpsig.solvers.gpu.strips import backend as strips
from gpsig.solvers.profiles import tile_gram
from gpsig.solvers.table import matern_table
from gpsig.solvers.tile import Leaf, Lift, Profile, Tile, TilePaths

MAPPINGS = {"thread": strips.BACKEND, "stream": stream.BACKEND}


class Case(NamedTuple):
    mapping: str  # a key of MAPPINGS
    shape: tuple[int, int, int] = (1, 2, 2)
    points: tuple[int, int] = (3, 3)
    order: int = 2
    leaves: tuple[tuple[Profile, int], ...] = ((Profile.GAUSSIAN, 2),)  # each with its number of features
    terms: tuple[tuple[int, ...], ...] = ((0,),)
    options: str = ""
    dtype: torch.dtype = torch.float64
    scale: float = 1.5  # of the points
    depth: int | None = None
    # The stream's layout, which a small job would otherwise never meet.
    chunk: int = 1  # paths of y to a stream
    team: int | None = None  # lanes to a band of x; by default, x is one band
    trail: int | None = None  # steps that the backward pass has room for; by default, all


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
