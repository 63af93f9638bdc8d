"""Hands tiles with a fused lift to the strips' kernels. Nothing here makes the host wait for the device."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from gpsig.solvers.autograd import differentiable
from gpsig.solvers.gpu import card
from gpsig.solvers.gpu.card import aligned
from gpsig.solvers.gpu.strips import kernels
from gpsig.solvers.gpu.strips.lanes import Gradients, Job, Results, Sizes
from gpsig.solvers.gpu.strips.variant import Variant, make_variant
from gpsig.solvers.tile import Backend, Inputs, Profile, Solution, Tile, TilePaths, mirror

_SEGMENT = 256
_STRIP_BYTES = 160
_TALLEST_STRIP = 4  # rows


def _forward(tile: Tile) -> Solution:
    variant = _variant(tile)
    like = tile.x.points
    top, side = (None if edge is None else like.new_zeros(edge.shape) for edge in (tile.top, tile.side))
    values = like.new_zeros(tile.values_shape)
    trace = like.new_zeros(*tile.shape, tile.steps[0]) if tile.traced else None
    solution = Solution(values, top, side, trace)
    tops_size = _tops_size(tile, variant)
    programs = _programs(tile, variant, tops_size)
    out = Results(*(values if part is None else part for part in solution))
    _launch(kernels.forward, programs, tile, variant, out, like.new_empty(programs, tops_size), tops_size)
    return solution._replace(values=mirror(values)) if tile.upper else solution


def _backward(tile: Tile, gradient: Solution) -> Inputs:
    variant = _variant(tile)
    like = tile.x.points
    d_values = aligned(mirror(gradient.values) if tile.upper else gradient.values)
    d_top, d_side = (d_values if edge is None else aligned(edge) for edge in (gradient.top, gradient.side))
    d_out = Results(d_values, d_top, d_side, d_values)

    # Pairs have paths and parameters in common. Each gets gradients of its own, so that their sum repeats exactly.
    together = variant.lanes.value
    groups = cdiv(math.prod(tile.shape), together)
    shapes = [
        *((groups, *paths.points.shape[2:], together) for paths in (tile.x, tile.y)),
        (*tile.shape, variant.parameters.value),
        *(None if edge is None else edge.shape for edge in (tile.top, tile.side)),
    ]
    own = Gradients(*(None if shape is None else like.new_zeros(shape) for shape in shapes))
    d_in = Gradients(*(d_values if part is None else part for part in own))

    strips = cdiv(tile.steps[0], variant.height.value)
    band = math.isqrt(strips - 1) + 1  # the square root, rounded up
    tops_size = _tops_size(tile, variant)
    double_steps = cdiv(tile.steps[1] + 1, 2)
    trail_size = double_steps * (variant.sides_size.value + 2 * variant.step_size.value) * variant.lanes.value
    programs = _programs(tile, variant, 2 * band * tops_size + trail_size)
    scratch = like.new_empty(programs, 2 * band, tops_size), like.new_empty(programs, trail_size)
    _launch(kernels.backward, programs, tile, variant, d_out, d_in, *scratch, band, tops_size, trail_size)
    del scratch

    d_x = _separated(own.x, tile).sum(2)
    d_y = _separated(own.y, tile).sum(1)
    return Inputs(d_x, d_y, own.parameters.sum((1, 2)), own.top, own.side, None)


def _launch(kernel: Any, programs: int, tile: Tile, variant: Variant, *arguments: Any) -> None:
    _, n, m = tile.shape
    sizes = Sizes(tile.pairs, n, m, *tile.steps, int(tile.upper), int(tile.top is not None), int(tile.traced))
    card.launch(kernel, programs, tile.x.points, _job(tile, variant), *arguments, *sizes, variant)


def _job(tile: Tile, variant: Variant) -> Job:
    like = tile.x.points
    start = like.new_full((1,), tile.start)

    def side(paths: TilePaths) -> tuple[Tensor, Tensor, Tensor]:
        *count, length, _ = paths.points.shape
        step_weights = like.new_ones(*count, length - 1) if paths.step_weights is None else paths.step_weights
        lengths = aligned(paths.true_lengths.clamp(2, length).int())  # the clamp keeps every address in bounds
        points = _interleaved(paths.points, variant)
        return points, _interleaved(step_weights, variant), lengths

    x = side(tile.x)
    y = x if all(ours is theirs for ours, theirs in zip(tile.x, tile.y, strict=True)) else side(tile.y)
    optional = (tile.lift.parameters, tile.lift.tables, tile.top, tile.side)
    given = (start if part is None else aligned(part.to(like.dtype)) for part in optional)
    return Job._make([*x, *y, *given, start, like.new_zeros(1, dtype=torch.int64)])


def _interleaved(part: Tensor, variant: Variant) -> Tensor:
    """From `(G, n, ...)` to `(groups, numbers, paths in a group)`."""
    rows = part.detach().flatten(0, 1).flatten(1)
    together = variant.lanes.value
    spare = -len(rows) % together
    if spare:
        rows = pad(rows, (0, 0, 0, spare))
    return aligned(rows.unflatten(0, (-1, together)).mT)


def _separated(interleaved: Tensor, tile: Tile) -> Tensor:
    """From `(groups, L, F, pairs in a group)` to `(G, n, m, L, F)`."""
    return interleaved.movedim(-1, 1).flatten(0, 1)[: math.prod(tile.shape)].unflatten(0, tile.shape)


def _variant(tile: Tile) -> Variant:
    return make_variant(tile.lift.leaves, tile.lift.terms, tile.top_size, tile.side_size, _height(tile), card.WARP)


def _height(tile: Tile) -> int:
    """A taller strip moves less memory for each cell, until its numbers no longer fit a thread's registers.

    The counts of numbers are set by what compiles without spills.
    """
    lift = sum(2 if leaf.profile == Profile.TABLE else 1 for leaf in tile.lift.leaves)
    each_row = (max(tile.side_size - 1, tile.order * tile.top_size // 4) + lift) * tile.x.points.element_size()
    return max(1, min(_TALLEST_STRIP, _STRIP_BYTES // each_row))


def _tops_size(tile: Tile, variant: Variant) -> int:
    return tile.steps[1] * tile.top_size * variant.lanes.value


def _programs(tile: Tile, variant: Variant, scratch_size: int) -> int:
    like = tile.x.points
    tasks = cdiv(tile.pairs, variant.lanes.value)
    return card.count_programs(like, tasks, variant.lanes.value, scratch_size * like.element_size())


def _workspace(tile: Tile, rows: int, columns: int) -> int:
    like = tile.x.points
    numbers = 4 * tile.corner_size
    if tile.needs_gradients:
        numbers += (rows + columns + 2 + max(rows, columns)) * like.shape[-1] + tile.lift.parameters.shape[1]
    return numbers * like.element_size() * (2 if tile.upper else 1)


BACKEND = Backend(differentiable(_forward, _backward), lambda tile: _SEGMENT, _workspace, fuses=True)
