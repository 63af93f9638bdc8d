"""Which points of x each lane holds, where it is in the stream of y, and its way to other lanes and to scratch memory.

Every tensor in the kernels has one element for each lane, or is a scalar that all of them share. A program has as many
whole teams as fit among its lanes.

A task is swept in pieces, each some consecutive steps of one band. The forward kernel sweeps each band whole. In the
backward kernel each step leaves a record in a trail, which holds only the last few pieces. Each earlier one is swept a
second time, from the edge above its band and a checkpoint of the lanes' registers. So the trail need not grow with the
paths.
"""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpsig.solvers.gpu import card
from gpsig.solvers.gpu.arithmetic import repeat
from gpsig.solvers.gpu.stream import layout
from gpsig.solvers.gpu.tuples import choose

_WARP = tl.constexpr(card.WARP)
_ENDLESS = tl.constexpr(2**30)  # the length of the path after a stream's last, so that a lane stays in it

# A program's first states are those that the two adjoint passes carry from piece to piece. Checkpoints follow.
SWEEP_BACK_STATE = tl.constexpr(0)
PULL_BACK_STATE = tl.constexpr(1)
_ADJOINT_STATES = tl.constexpr(layout.ADJOINT_STATES)
EDGE_GROUP = tl.constexpr(layout.EDGE_GROUP)


class Job(NamedTuple):
    """A tile's tensors. One that the tile lacks is a stand-in that is never read."""

    x: Any
    x_weights: Any
    x_lengths: Any
    y: Any
    y_weights: Any
    y_lengths: Any
    planes: Any  # (leaves, G, m, M, n, L)
    parameters: Any
    tables: Any
    top: Any
    side: Any


class Sizes(NamedTuple):
    batches: Any
    n: Any
    m: Any
    x_points: Any
    y_points: Any
    team: Any  # lanes to a band of x
    chunk: Any  # paths of y to a stream
    x_ragged: Any
    y_ragged: Any
    upper: Any
    traced: Any
    start_bits: Any  # k on the boundary, as the bits of a float64, since Triton would round a float to 32


class Lane(NamedTuple):
    """A lane's part in a task."""

    working: Any  # false for the lanes left over after the last whole team
    team_number: Any  # among the tile's G x chunks x n
    rank: Any  # its position in its team
    band: Any  # the part of x that its team holds, from the top
    bands: Any  # as many as the task's longest path of x needs
    batch: Any
    x_path: Any  # among the tile's G x n
    first_point: Any  # of x. The lane also has the row of cells above each of its points.
    x_length: Any  # 0 if it is not working
    first_path: Any  # of y, among the batch's m
    end_path: Any


class Cursor(NamedTuple):
    """A point of the stream. A lane that reaches it solves the column of cells that ends there."""

    path: Any
    point: Any  # negative until the stream reaches this lane
    length: Any  # of the path


@triton.jit
def find_lane(job: Job, sizes: Sizes, task: tl.tensor, variant: tl.constexpr) -> Lane:
    """The lane in the first band. Neighbouring teams meet the same paths of y, so they read the same memory."""
    lane = tl.arange(0, variant.lanes)
    teams = variant.lanes // sizes.team
    chunks = tl.cdiv(sizes.m, sizes.chunk)
    number = task * teams + lane // sizes.team
    working = (lane < teams * sizes.team) & (number < sizes.batches * chunks * sizes.n)
    number = tl.where(working, number, 0)

    i = number % sizes.n
    first_path = number // sizes.n % chunks * sizes.chunk
    end_path = tl.where(working, tl.minimum(first_path + sizes.chunk, sizes.m), 0)
    first_path = tl.maximum(first_path, (i + 1) * sizes.upper)
    batch = number // (sizes.n * chunks)
    x_path = batch * sizes.n + i
    x_length = tl.where(working, _length(job.x_lengths + x_path, working & (sizes.x_ragged != 0), sizes.x_points), 0)
    rank = lane % sizes.team
    bands = tl.cdiv(tl.max(x_length), sizes.team * variant.height)
    return Lane(working, number, rank, 0, bands, batch, x_path, rank * variant.height, x_length, first_path, end_path)


@triton.jit
def in_band(sizes: Sizes, lane: Lane, band: tl.tensor, variant: tl.constexpr) -> Lane:
    return Lane(
        lane.working,
        lane.team_number,
        lane.rank,
        band,
        lane.bands,
        lane.batch,
        lane.x_path,
        (band * sizes.team + lane.rank) * variant.height,
        lane.x_length,
        lane.first_path,
        lane.end_path,
    )


@triton.jit
def is_at_top(lane: Lane) -> tl.tensor:
    """Whether the lane holds the first point of x."""
    return lane.first_point == 0


@triton.jit
def is_at_bottom(sizes: Sizes, lane: Lane) -> tl.tensor:
    """Whether it is the last lane of the last band."""
    return (lane.rank == sizes.team - 1) & (lane.band == lane.bands - 1)


@triton.jit
def _length(pointer: tl.tensor, is_given: tl.tensor, points: tl.tensor) -> tl.tensor:
    """The clamp keeps every address in bounds, whatever the lengths hold."""
    return tl.minimum(tl.maximum(tl.load(pointer, is_given, points).to(tl.int32), 2), points)


@triton.jit
def _y_length(job: Job, sizes: Sizes, lane: Lane, path: tl.tensor) -> tl.tensor:
    in_stream = path < lane.end_path
    length = _length(job.y_lengths + (lane.batch * sizes.m + path), in_stream & (sizes.y_ragged != 0), sizes.y_points)
    return tl.where(in_stream, length, _ENDLESS)


@triton.jit
def count_steps(job: Job, sizes: Sizes, lane: Lane) -> tl.tensor:
    """The steps that the program needs for its longest stream to reach the end of the team."""
    points = tl.zeros_like(lane.rank)
    for offset in range(sizes.chunk):
        length = _y_length(job, sizes, lane, lane.first_path + offset)
        points += tl.where(length == _ENDLESS, 0, length)
    longest = tl.max(points)
    return tl.where(longest > 0, longest + sizes.team - 1, 0)


@triton.jit
def cursor_at(job: Job, sizes: Sizes, lane: Lane, step: tl.tensor) -> Cursor:
    path = lane.first_path
    point = step - lane.rank
    length = _y_length(job, sizes, lane, path)
    for _ in range(tl.minimum(step, sizes.chunk)):
        is_past = point >= length
        point -= tl.where(is_past, length, 0)
        path += is_past.to(tl.int32)
        length = _y_length(job, sizes, lane, path)
    return Cursor(path, point, length)


@triton.jit
def next_cursor(job: Job, sizes: Sizes, lane: Lane, cursor: Cursor) -> Cursor:
    ends = is_last(cursor)
    path = cursor.path + ends.to(tl.int32)
    return Cursor(path, tl.where(ends, 0, cursor.point + 1), _y_length(job, sizes, lane, path))


@triton.jit
def previous_cursor(job: Job, sizes: Sizes, lane: Lane, cursor: Cursor) -> Cursor:
    begins = (cursor.point == 0) & (cursor.path > lane.first_path)
    path = cursor.path - begins.to(tl.int32)
    length = _y_length(job, sizes, lane, path)
    return Cursor(path, tl.where(begins, length, cursor.point) - 1, length)


@triton.jit
def is_last(cursor: Cursor) -> tl.tensor:
    """Whether this is a path's last point."""
    return cursor.point == cursor.length - 1


@triton.jit
def is_live(cursor: Cursor) -> tl.tensor:
    """Whether this is a point of the stream, and neither before its start nor past its end."""
    return (cursor.point >= 0) & (cursor.length != _ENDLESS)


@triton.jit
def ends_a_step(cursor: Cursor) -> tl.tensor:
    """Whether a column of cells ends here, as none does at a path's first point."""
    return (cursor.point > 0) & (cursor.length != _ENDLESS)


@triton.jit
def has_row(lane: Lane, r: tl.constexpr) -> tl.tensor:
    """Whether there are cells above the lane's r-th point. There are none above the first of x, nor past its last."""
    return (lane.first_point + r > 0) & (lane.first_point + r < lane.x_length)


@triton.jit
def pair_number(sizes: Sizes, lane: Lane, cursor: Cursor) -> tl.tensor:
    """The position of the lane's present pair among the tile's G x n x m."""
    return lane.x_path.to(tl.int64) * sizes.m + cursor.path


@triton.jit
def y_path_number(sizes: Sizes, lane: Lane, cursor: Cursor) -> tl.tensor:
    """The position of the cursor's path among the tile's G x m."""
    return (lane.batch * sizes.m + cursor.path).to(tl.int64)


@triton.jit
def from_above(numbers: tl.tuple, lane: Lane, variant: tl.constexpr) -> tl.tuple:
    """The numbers of the lane before this one. A team's first lane gets zeros."""
    return _from_neighbour(numbers, -1, lane.rank == 0, variant)


@triton.jit
def from_below(numbers: tl.tuple, sizes: Sizes, lane: Lane, variant: tl.constexpr) -> tl.tuple:
    """The numbers of the lane after this one. A team's last lane gets zeros."""
    return _from_neighbour(numbers, 1, lane.rank == sizes.team - 1, variant)


@triton.jit
def _from_neighbour(numbers: tl.tuple, offset: tl.constexpr, has_none: tl.tensor, variant: tl.constexpr) -> tl.tuple:
    neighbour = (tl.arange(0, variant.lanes) + offset) & (variant.lanes - 1)
    if variant.lanes == _WARP:
        received = ()
        for k in tl.static_range(len(numbers)):
            received += (tl.gather(numbers[k], neighbour, 0),)
    else:
        # Between warps a gather takes two barriers, whatever its size.
        sources = ()
        for k in tl.static_range(len(numbers)):
            sources += (neighbour + k * variant.lanes,)
        received = _split(tl.gather(_concatenated(numbers), _concatenated(sources), 0), len(numbers), variant.lanes)
    return choose(has_none, repeat(tl.zeros_like(numbers[0]), len(numbers)), received)


@triton.jit
def _concatenated(vectors: tl.tuple) -> tl.tensor:
    """Vectors end to end, with repeats after them up to a power of two. No number leaves its thread."""
    if len(vectors) == 1:
        whole = vectors[0]
    else:
        half: tl.constexpr = triton.next_power_of_2(len(vectors)) // 2
        halves = tl.join(_concatenated(vectors[:half]), _concatenated((vectors + vectors)[half : 2 * half]))
        whole = tl.ravel(tl.trans(halves))
    return whole


@triton.jit
def _split(whole: tl.tensor, count: tl.constexpr, size: tl.constexpr) -> tl.tuple:
    """The first `count` of the vectors of this size that `_concatenated` joined."""
    if whole.numel == size:
        vectors = (whole,)
    else:
        first, second = tl.split(tl.trans(tl.reshape(whole, (2, whole.numel // 2))))
        vectors = (_split(first, count, size) + _split(second, count, size))[:count]
    return vectors


class LaunchMemory(NamedTuple):
    """The memory of a launch. All but the queue have a row for each program."""

    queue: Any  # the next task
    edges: Any  # between bands
    trails: Any
    marks: Any  # whether a record has side edges
    states: Any


class Room(NamedTuple):
    """The sizes of a program's scratch, as in `layout.StreamLayout`."""

    band_edges: Any
    edge_length: Any
    held: Any
    piece_steps: Any
    states: Any


class Scratch(NamedTuple):
    """One program's part of the `LaunchMemory`."""

    edges: Any
    trail: Any
    marks: Any
    states: Any
    room: Room
    teams: Any


class Piece(NamedTuple):
    start: Any  # its first step
    stop: Any
    ends_band: Any
    is_first_sweep: Any  # false on the way back
    leaves_trail: Any  # whether it is to be swept now, with records
    first_record: Any  # in the trail
    checkpoint: Any  # the state from which it starts, unless it starts a band


@triton.jit
def own_scratch(buffers: LaunchMemory, room: Room, sizes: Sizes, variant: tl.constexpr) -> Scratch:
    program = tl.program_id(0).to(tl.int64)
    first_step = program * room.held * room.piece_steps
    return Scratch(
        buffers.edges + program * room.band_edges * room.edge_length * (variant.top_size + 1),
        buffers.trails + first_step * (variant.record_size * variant.lanes),
        buffers.marks + first_step * variant.lanes,
        buffers.states + program * room.states * (variant.state_size * variant.lanes),
        room,
        variant.lanes // sizes.team,
    )


@triton.jit
def whole_band(steps: tl.tensor) -> Piece:
    return Piece(0, steps, True, True, False, 0, 0)


@triton.jit
def find_piece(room: Room, steps: tl.tensor, pieces: tl.tensor, turn: tl.tensor) -> tl.tuple:
    """The band and the piece of this turn. Turns count up through the pieces, and then down again."""
    is_first_sweep = turn < pieces
    number = tl.minimum(turn, 2 * pieces - 1 - turn)
    in_each_band = tl.cdiv(steps, room.piece_steps)
    band = number // in_each_band
    start = number % in_each_band * room.piece_steps
    stop = tl.minimum(start + room.piece_steps, steps)
    place = number - tl.maximum(pieces - room.held, 0)  # negative for those that the trail does not hold at first
    leaves_trail = is_first_sweep == (place >= 0)
    first_record = tl.maximum(place, 0) * room.piece_steps
    checkpoint = _ADJOINT_STATES + number - band - 1
    return band, Piece(start, stop, stop == steps, is_first_sweep, leaves_trail, first_record, checkpoint)


@triton.jit
def trail_record(scratch: Scratch, piece: Piece, step: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """Each lane's record of a step. Its numbers lie `lanes` apart."""
    record = (piece.first_record + step - piece.start).to(tl.int64)
    return scratch.trail + record * (variant.record_size * variant.lanes) + tl.arange(0, variant.lanes)


@triton.jit
def trail_mark(scratch: Scratch, piece: Piece, step: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    return scratch.marks + ((piece.first_record + step - piece.start) * variant.lanes + tl.arange(0, variant.lanes))


@triton.jit
def checkpoint(scratch: Scratch, number: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """Each lane's room for one state. Its numbers lie `lanes` apart."""
    return scratch.states + (number * (variant.state_size * variant.lanes) + tl.arange(0, variant.lanes))


@triton.jit
def band_edge(scratch: Scratch, band: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """The edge under this band."""
    number = band % tl.maximum(scratch.room.band_edges, 1)
    return scratch.edges + number.to(tl.int64) * scratch.room.edge_length * (variant.top_size + 1)


@triton.jit
def edge_entry(scratch: Scratch, sizes: Sizes, lane: Lane, step: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """Where each lane's point of the stream is in a `band_edge`. Its numbers lie `EDGE_GROUP` apart.

    Teams take entries in turn, and the numbers of a group of entries alternate, so that the teams' loads coalesce.
    """
    entry = (step - lane.rank) * scratch.teams + tl.arange(0, variant.lanes) // sizes.team
    return entry + (entry & -EDGE_GROUP) * variant.top_size
