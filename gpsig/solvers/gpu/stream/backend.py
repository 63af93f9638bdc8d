"""Hands tiles to the streaming kernels. Nothing here makes the host wait for the device."""

import struct
from functools import partial
from typing import Any

import torch
from torch import Tensor
from triton import cdiv

from gpsig.solvers.gpu import card
from gpsig.solvers.gpu.card import aligned
from gpsig.solvers.gpu.interface import Gradients, Variant, as_results, make_variant, results_gradients
from gpsig.solvers.gpu.stream import kernels
from gpsig.solvers.gpu.stream.lanes import Job, LaunchMemory, Room, Sizes
from gpsig.solvers.gpu.stream.layout import LANES, StreamLayout, Work, choose_layout
from gpsig.solvers.gpu.stream.planes import make_planes, pull_points
from gpsig.solvers.tile import Backend, Leaf, Operands, Profile, Solution, Tile, differentiable

_MOST_IN_REGISTERS = 8  # features; wider paths go through planes
_TALLEST = 4  # points of x to a lane
_LANE_BYTES = 160  # for the numbers that `_height` counts

# A static kernel that is given is a plane of "inner products" with weight 1.
_GIVEN_LEAVES = (Leaf(Profile.INNER, 0, 0),)
_GIVEN_TERMS = ((0,),)


def _forward(tile: Tile) -> Solution:
    variant, layout = plan(tile, backward=False)
    like = tile.x.points
    values = like.new_zeros(tile.values_shape) if tile.upper else like.new_empty(tile.values_shape)
    top, side = _edge_buffers(tile)
    trace = like.new_zeros(*tile.shape, tile.steps[0]) if tile.traced else None
    solution = Solution(values, top, side, trace)
    _launch(kernels.forward, tile, variant, layout, _job(tile, variant), as_results(solution))
    return solution


def _backward(tile: Tile, gradient: Solution) -> Operands:
    variant, layout = plan(tile, backward=True)
    batches, n, m = tile.shape
    chunks = cdiv(m, layout.chunk)
    like = tile.x.points
    job = _job(tile, variant)
    d_out = results_gradients(tile, gradient)

    # The kernel writes nothing for the pairs and the points that it skips.
    allocate = like.new_zeros if _skips(tile) else like.new_empty
    d_x = d_y = pulls = None
    if variant.features.value:
        d_x = allocate(batches, chunks, *like.shape[1:])
        d_y = allocate(*tile.shape, *tile.y.points.shape[2:])
    else:
        pulls = torch.zeros_like(job.planes) if _skips(tile) else job.planes
    d_parameters = allocate(batches, chunks * n * layout.team, variant.parameters.value)
    own = Gradients(d_x, d_y, pulls, d_parameters, *_edge_buffers(tile))
    d_in = Gradients(*(d_out.corners if part is None else part for part in own))
    _launch(kernels.backward, tile, variant, layout, job, d_out, d_in)

    if tile.kappa is not None:
        return Operands(None, None, None, own.top, own.side, own.planes.permute(0, 3, 1, 4, 2))
    d_x, d_y = (_summed(own.x), _summed(own.y)) if pulls is None else pull_points(tile, pulls)
    return Operands(d_x, d_y, d_parameters.sum(1), own.top, own.side, None)


def _summed(shares: Tensor) -> Tensor:
    """The sum down axis 1, with no launch for a lone share."""
    return shares[:, 0] if shares.shape[1] == 1 else shares.sum(1)


def plan(tile: Tile, *, backward: bool) -> tuple[Variant, StreamLayout]:
    """The kernel for one pass over a tile, and how that is spread over the card."""
    like = tile.x.points
    height = _height(tile, edged=tile.top is not None)
    variant_with = partial(
        make_variant,
        tile.lift.leaves if tile.kappa is None else _GIVEN_LEAVES,
        tile.lift.terms if tile.kappa is None else _GIVEN_TERMS,
        top_size=tile.top_size,
        side_size=tile.side_size,
        gridded=tile.gridded,
        height=height,
        edged=tile.top is not None,
        weighted=tile.x.step_weights is not None or tile.y.step_weights is not None,
        from_planes=_needs_planes(tile),
    )
    smallest = variant_with(lanes=LANES[0])
    work = Work(
        backward=backward,
        shape=tile.shape,
        pairs=tile.pairs,
        x_lanes=cdiv(like.shape[2], height),
        y_points=tile.y.points.shape[2],
        edge_bytes=(tile.top_size + 1) * like.element_size(),
        step_bytes=smallest.record_size.value * like.element_size() + 1,  # with its mark
        state_bytes=smallest.state_size.value * like.element_size(),
        threads=card.resident_threads(like.device, like.dtype),
        budget=card.scratch_budget(like.device),
    )
    layout = choose_layout(work)
    return variant_with(lanes=layout.lanes), layout


def _launch(kernel: Any, tile: Tile, variant: Variant, layout: StreamLayout, *tensors: tuple[Tensor, ...]) -> None:
    like = tile.x.points
    lanes, programs = layout.lanes, layout.programs
    trail_steps = layout.held * layout.piece_steps
    buffers = LaunchMemory(
        queue=(like.new_zeros if programs < layout.tasks else like.new_empty)(1, dtype=torch.int32),
        edges=like.new_empty(programs, layout.band_edges, layout.edge_length, tile.top_size + 1),
        trails=like.new_empty(programs, trail_steps, variant.record_size.value, lanes),
        marks=like.new_empty(programs, trail_steps, lanes, dtype=torch.int8),
        states=like.new_empty(programs, layout.states, variant.state_size.value, lanes),
    )
    room = Room(layout.band_edges, layout.edge_length, layout.held, layout.piece_steps, layout.states)
    flags = (tile.x.lengths is not None, tile.y.lengths is not None, tile.upper, tile.traced)
    (start_bits,) = struct.unpack("q", struct.pack("d", tile.start))
    points = (like.shape[2], tile.y.points.shape[2])
    sizes = Sizes._make([*tile.shape, *points, layout.team, layout.chunk, *map(int, flags), start_bits])
    card.launch(kernel, programs, like, *tensors, buffers, layout.tasks, *room, *sizes, variant, lanes=lanes)


def _job(tile: Tile, variant: Variant) -> Job:
    like = aligned(tile.x.points)
    no_lengths = like.new_empty(1, dtype=torch.int64)
    sides = []
    for paths in (tile.x, tile.y):
        points = aligned(paths.points) if variant.features.value else like
        weights = paths.step_weights
        if weights is None:
            weights = torch.ones_like(paths.points[:, :, 1:, 0]) if variant.weighted.value else like
        sides += [points, aligned(weights), no_lengths if paths.lengths is None else aligned(paths.lengths)]

    parameters = tile.lift.parameters
    planes = like
    if tile.kappa is not None:
        # Always a copy, since the backward pass writes over it.
        planes = tile.kappa.permute(0, 2, 4, 1, 3).clone(memory_format=torch.contiguous_format)
        parameters = like.new_ones(len(like), variant.parameters.value)
    elif not variant.features.value:
        planes = make_planes(tile)
    optional = (parameters, tile.lift.tables, tile.top, tile.side)
    return Job._make([*sides, planes, *(like if part is None else aligned(part.to(like.dtype)) for part in optional)])


def _edge_buffers(tile: Tile) -> tuple[Tensor | None, Tensor | None]:
    """Room for a top and a side edge like the tile's, if it has any."""
    if tile.top is None or tile.side is None:
        return None, None
    allocate = tile.top.new_zeros if tile.upper else tile.top.new_empty
    return allocate(tile.top.shape), allocate(tile.side.shape)


def _skips(tile: Tile) -> bool:
    return tile.upper or tile.x.lengths is not None or tile.y.lengths is not None


def _needs_planes(tile: Tile) -> bool:
    return tile.kappa is not None or not tile.lift.fusable or tile.x.points.shape[-1] > _MOST_IN_REGISTERS


def _height(tile: Tile, *, edged: bool = False) -> int:
    """More points to a lane mean fewer edges to pass and to keep, until their numbers no longer fit its registers.

    The counts of numbers are set by what compiles without spills.
    """
    for_edges = max(tile.side_size, tile.order * tile.top_size // 4) + (edged or tile.gridded)
    for_lift = 0
    if tile.lift.fusable:
        for_lift = sum(4 if leaf.profile == Profile.TABLE else 2 for leaf in tile.lift.leaves)
    for_features = 0 if _needs_planes(tile) else tile.x.points.shape[-1] - 1
    each_point = max(for_edges, for_lift, for_features) * tile.x.points.element_size()
    return max(1, min(_TALLEST, _LANE_BYTES // each_point))


def _segment(tile: Tile) -> int:
    """A grid that the largest program holds is solved whole. Smaller blocks spread a longer one more widely."""
    whole = LANES[-1] * _height(tile) - 1
    return whole if max(tile.steps) <= whole else LANES[-2] * _height(tile, edged=True) - 1


def _workspace(tile: Tile, rows: int, columns: int) -> int:
    like = tile.x.points
    numbers = 2 * tile.corner_size
    plane_bytes = 0
    if tile.needs_gradients:
        numbers += cdiv(rows + 1, _height(tile)) * tile.lift.parameters.shape[1]
    if _needs_planes(tile):
        planes = len(tile.lift.leaves) * (2 if tile.needs_gradients and _skips(tile) else 1)
        plane_bytes = planes * (rows + 1) * (columns + 1) * torch.float64.itemsize
    elif tile.needs_gradients:
        numbers += (rows + columns + 2) * like.shape[-1]
    return (numbers * like.element_size() + plane_bytes) * (2 if tile.upper else 1)


def _capacity(tile: Tile, dtype: torch.dtype) -> int:
    points = min(tile.steps[0], _segment(tile)) + 1
    return card.resident_threads(tile.x.points.device, dtype) // cdiv(points, _height(tile))


BACKEND = Backend(differentiable(_forward, _backward), _segment, _workspace, fuses=True, capacity=_capacity)
