"""Hands tiles to the streaming kernels. Nothing here makes the host wait for the device."""

import struct
from typing import NamedTuple

import torch
from torch import Tensor
from triton import cdiv

from gpsig.solvers.autograd import differentiable
from gpsig.solvers.gpu import card
from gpsig.solvers.gpu.card import aligned
from gpsig.solvers.gpu.stream import kernels
from gpsig.solvers.gpu.stream.lanes import Job, Sizes
from gpsig.solvers.gpu.stream.lift import Gradients
from gpsig.solvers.gpu.stream.planes import make_planes, pull_points
from gpsig.solvers.gpu.stream.sweeps import Results
from gpsig.solvers.gpu.stream.variant import Variant, make_variant
from gpsig.solvers.tile import Backend, Inputs, Leaf, Profile, Solution, Tile, mirror

# The sizes of a program. In the first, lanes pass numbers by shuffles, and in the others through shared memory.
LANES = (32, 128, 256)
_MOST_IN_REGISTERS = 8  # features; wider paths go through planes
_TALLEST = 4  # points of x to a lane
_LANE_BYTES = 160  # for the numbers that `_height` counts
_WAVES = 4  # streams are short enough to give each resident thread so many, so that the last ones end together
_STREAM_IN_TEAMS = 12  # a stream of this many points for each lane of a team loses little in filling the pipeline

# A static kernel that is given is a plane of "inner products" with weight 1.
_GIVEN_LEAVES = (Leaf(Profile.INNER, 0, 0),)
_GIVEN_TERMS = ((0,),)


class _Launch(NamedTuple):
    """How a tile is spread over programs."""

    variant: Variant
    sizes: Sizes
    chunks: int  # streams for each path of x
    tasks: int


def _forward(tile: Tile) -> Solution:
    launch = _plan(tile)
    like = tile.x.points
    values = like.new_zeros(tile.values_shape) if tile.upper else like.new_empty(tile.values_shape)
    top, side = _edge_buffers(tile)
    trace = like.new_zeros(*tile.shape, tile.steps[0]) if tile.traced else None
    solution = Solution(values, top, side, trace)
    out = Results(*(values if part is None else part for part in solution))
    job = _job(tile, launch.variant)
    lanes = launch.variant.lanes.value
    card.launch(kernels.forward, launch.tasks, like, job, out, *launch.sizes, launch.variant, lanes=lanes)
    return solution


def _backward(tile: Tile, gradient: Solution) -> Inputs:
    launch = _plan(tile)
    variant, sizes, chunks, _ = launch
    like = tile.x.points
    job = _job(tile, variant)
    d_values = aligned(mirror(gradient.values) if tile.upper else gradient.values)
    d_top, d_side = (d_values if edge is None else aligned(edge) for edge in (gradient.top, gradient.side))

    # The kernel writes nothing for the pairs and the points that it skips.
    skips = tile.upper or tile.x.lengths is not None or tile.y.lengths is not None
    d_x = d_y = pulls = None
    if variant.features.value:
        d_x = like.new_empty(sizes.batches, chunks, *like.shape[1:])
        d_y = (like.new_zeros if skips else like.new_empty)(*tile.shape, *tile.y.points.shape[2:])
    else:
        pulls = torch.zeros_like(job.planes) if skips else job.planes
    d_parameters = like.new_empty(sizes.batches, chunks * sizes.n * sizes.team, variant.parameters.value)
    own = Gradients(d_x, d_y, pulls, d_parameters, *_edge_buffers(tile))
    d_in = Gradients(*(d_values if part is None else part for part in own))
    _run_backward(launch, like, job, Results(d_values, d_top, d_side, d_values), d_in)

    if tile.kappa is not None:
        return Inputs(None, None, None, own.top, own.side, own.planes.permute(0, 3, 1, 4, 2))
    d_x, d_y = (_summed(own.x), _summed(own.y)) if pulls is None else pull_points(tile, pulls)
    return Inputs(d_x, d_y, d_parameters.sum(1), own.top, own.side, None)


def _summed(shares: Tensor) -> Tensor:
    """The sum down axis 1, with no launch for a lone share."""
    return shares[:, 0] if shares.shape[1] == 1 else shares.sum(1)


def _run_backward(launch: _Launch, like: Tensor, job: Job, d_out: Results, d_in: Gradients) -> None:
    variant, sizes, _, tasks = launch
    lanes = variant.lanes.value
    most_steps = sizes.chunk * sizes.y_points + sizes.team - 1
    trail_size = most_steps * variant.record_size.value * lanes
    programs = card.count_programs(like, tasks, lanes, trail_size * like.element_size())
    queue = like.new_zeros(1, dtype=torch.int32)
    trails = like.new_empty(programs, trail_size)
    marks = like.new_empty(programs, most_steps * lanes, dtype=torch.int8)
    arguments = (job, d_out, d_in, queue, trails, marks, tasks, most_steps, *sizes, variant)
    card.launch(kernels.backward, programs, like, *arguments, lanes=lanes)


def _plan(tile: Tile) -> _Launch:
    batches, n, m = tile.shape
    x_points = tile.x.points.shape[2]
    y_points = tile.y.points.shape[2]
    height = _height(tile, edged=tile.top is not None)
    team = cdiv(x_points, height)
    lanes = next(lanes for lanes in LANES if lanes >= team)
    variant = make_variant(
        tile.lift.leaves if tile.kappa is None else _GIVEN_LEAVES,
        tile.lift.terms if tile.kappa is None else _GIVEN_TERMS,
        top_size=tile.top_size,
        side_size=tile.side_size,
        gridded=tile.gridded,
        height=height,
        lanes=lanes,
        edged=tile.top is not None,
        weighted=tile.x.step_weights is not None or tile.y.step_weights is not None,
        from_planes=_needs_planes(tile),
    )

    chunk = _chunk(tile, team)
    chunks = cdiv(m, chunk)
    flags = (tile.x.lengths is not None, tile.y.lengths is not None, tile.upper, tile.traced)
    (start_bits,) = struct.unpack("q", struct.pack("d", tile.start))
    sizes = Sizes._make([batches, n, m, x_points, y_points, team, chunk, *map(int, flags), start_bits])
    return _Launch(variant, sizes, chunks, cdiv(batches * chunks * n, lanes // team))


def _chunk(tile: Tile, team: int) -> int:
    """How many paths of y make a stream."""
    like = tile.x.points
    still_fills_card = tile.pairs * team // (_WAVES * card.resident_threads(like.device, like.dtype))
    long_enough = cdiv(_STREAM_IN_TEAMS * team, tile.y.points.shape[2])
    return max(1, min(tile.shape[2], still_fills_card, long_enough))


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
        planes = len(tile.lift.leaves) * (2 if tile.needs_gradients else 1)
        plane_bytes = planes * (rows + 1) * (columns + 1) * torch.float64.itemsize
    elif tile.needs_gradients:
        numbers += (rows + columns + 2) * like.shape[-1]
    return (numbers * like.element_size() + plane_bytes) * (2 if tile.upper else 1)


def _capacity(tile: Tile, dtype: torch.dtype) -> int:
    points = min(tile.steps[0], _segment(tile)) + 1
    return card.resident_threads(tile.x.points.device, dtype) // cdiv(points, _height(tile))


BACKEND = Backend(differentiable(_forward, _backward), _segment, _workspace, fuses=True, capacity=_capacity)
