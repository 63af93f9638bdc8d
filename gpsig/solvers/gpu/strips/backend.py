"""Hands tiles with a fused lift to the strips' kernels. Nothing here makes the host wait for the device."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from triton import cdiv

from gpsig.solvers.gpu import card
from gpsig.solvers.gpu.card import aligned
from gpsig.solvers.gpu.interface import Gradients, Variant, as_results, make_variant, results_gradients
from gpsig.solvers.gpu.strips import kernels
from gpsig.solvers.gpu.strips.lift import StripJob, StripSizes
from gpsig.solvers.tile import Backend, Operands, Profile, Solution, Tile, TilePaths, differentiable, mirror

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
    scratch = like.new_empty(programs, tops_size)
    _launch(kernels.forward, programs, tile, variant, as_results(solution), scratch, tops_size)
    return solution._replace(values=mirror(values)) if tile.upper else solution


def _backward(tile: Tile, gradient: Solution) -> Operands:
    variant = _variant(tile)
    like = tile.x.points
    d_out = results_gradients(tile, gradient)

    # Pairs have paths and parameters in common. Each gets gradients of its own, interleaved as its points are.
    together = variant.lanes.value
    groups = cdiv(math.prod(tile.shape), together)
    d_x, d_y = (like.new_zeros(groups, *paths.points.shape[2:], together) for paths in (tile.x, tile.y))
    d_parameters = like.new_zeros(*tile.shape, variant.parameters.value)
    d_top, d_side = (None if edge is None else like.new_zeros(edge.shape) for edge in (tile.top, tile.side))
    own = Gradients(d_x, d_y, None, d_parameters, d_top, d_side)
    d_in = Gradients(*(d_out.corners if part is None else part for part in own))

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
    return Operands(d_x, d_y, own.parameters.sum((1, 2)), own.top, own.side, None)


def _launch(kernel: Any, programs: int, tile: Tile, variant: Variant, *arguments: Any) -> None:
    _, n, m = tile.shape
    sizes = StripSizes(tile.pairs, n, m, *tile.steps, int(tile.upper), int(tile.top is not None), int(tile.traced))
    card.launch(kernel, programs, tile.x.points, _job(tile, variant), *arguments, *sizes, variant)


def _job(tile: Tile, variant: Variant) -> StripJob:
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
    return StripJob._make([*x, *y, *given, start, like.new_zeros(1, dtype=torch.int64)])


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
    """How many programs should take tasks from the queue, if each has so many numbers of scratch."""
    like = tile.x.points
    lanes = variant.lanes.value
    affordable = card.scratch_budget(like.device) // (scratch_size * like.element_size())
    return max(1, min(cdiv(tile.pairs, lanes), card.resident_threads(like.device, like.dtype) // lanes, affordable))


def _workspace(tile: Tile, rows: int, columns: int) -> int:
    like = tile.x.points
    numbers = 4 * tile.corner_size
    if tile.needs_gradients:
        numbers += (rows + columns + 2 + max(rows, columns)) * like.shape[-1] + tile.lift.parameters.shape[1]
    return numbers * like.element_size() * (2 if tile.upper else 1)


BACKEND = Backend(differentiable(_forward, _backward), lambda tile: _SEGMENT, _workspace, fuses=True)
