"""The forward and adjoint kernels. A task is one stream for each of a program's teams.

Each program has scratch memory of its own, and takes tasks from a queue. Who takes which changes no bit of the result.
"""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from gpsig.solvers.gpu.stream.lanes import Job, Sizes, count_steps, find_lane, in_band
from gpsig.solvers.gpu.stream.lift import Gradients, pull_back
from gpsig.solvers.gpu.stream.pieces import Buffers, Room, find_piece, own_scratch, whole_band
from gpsig.solvers.gpu.stream.sweeps import Results, sweep, sweep_back

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_RUN_TIME = ["tasks", *Room._fields, *Sizes._fields]


@triton.jit
def _take_task(buffers: Buffers, tasks: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    """The next in the queue. If there is a program for each task, the queue is ignored, and need not be cleared."""
    return tl.where(tl.num_programs(0) < tasks, tl.atomic_add(buffers.queue, 1, sem="relaxed"), otherwise)


@triton.jit(do_not_specialize=_RUN_TIME)
def forward(
    job: Job,
    out: Results,
    buffers: Buffers,
    tasks: tl.int32,
    band_edges: tl.int32,
    edge_length: tl.int32,
    held: tl.int32,
    piece_steps: tl.int32,
    states: tl.int32,
    batches: tl.int32,
    n: tl.int32,
    m: tl.int32,
    x_points: tl.int32,
    y_points: tl.int32,
    team: tl.int32,
    chunk: tl.int32,
    x_ragged: tl.int32,
    y_ragged: tl.int32,
    upper: tl.int32,
    traced: tl.int32,
    start_bits: tl.int64,
    variant: tl.constexpr,
) -> None:
    sizes = Sizes(batches, n, m, x_points, y_points, team, chunk, x_ragged, y_ragged, upper, traced, start_bits)
    scratch = own_scratch(buffers, Room(band_edges, edge_length, held, piece_steps, states), sizes, variant)
    task = _take_task(buffers, tasks, tl.program_id(0))
    while tl.condition(task < tasks, disable_licm=True):
        lane = find_lane(job, sizes, task, variant)
        piece = whole_band(count_steps(job, sizes, lane))
        for band in tl.range(lane.bands, disable_licm=True):
            sweep(job, sizes, in_band(sizes, lane, band, variant), piece, scratch, out, variant)
            tl.debug_barrier()  # the next band's first lane reads what this one's last has written
        task = _take_task(buffers, tasks, tasks)


@triton.jit(do_not_specialize=_RUN_TIME)
def backward(
    job: Job,
    d_out: Results,
    d_in: Gradients,
    buffers: Buffers,
    tasks: tl.int32,
    band_edges: tl.int32,
    edge_length: tl.int32,
    held: tl.int32,
    piece_steps: tl.int32,
    states: tl.int32,
    batches: tl.int32,
    n: tl.int32,
    m: tl.int32,
    x_points: tl.int32,
    y_points: tl.int32,
    team: tl.int32,
    chunk: tl.int32,
    x_ragged: tl.int32,
    y_ragged: tl.int32,
    upper: tl.int32,
    traced: tl.int32,
    start_bits: tl.int64,
    variant: tl.constexpr,
) -> None:
    """Sweep a task's pieces in order, and then undo them from the last. One that left no trail is swept again first.

    A piece takes three passes, so that the cells' numbers and the points' never need registers together.
    """
    sizes = Sizes(batches, n, m, x_points, y_points, team, chunk, x_ragged, y_ragged, upper, traced, start_bits)
    scratch = own_scratch(buffers, Room(band_edges, edge_length, held, piece_steps, states), sizes, variant)
    task = _take_task(buffers, tasks, tl.program_id(0))
    while tl.condition(task < tasks, disable_licm=True):
        first_lane = find_lane(job, sizes, task, variant)
        steps = count_steps(job, sizes, first_lane)
        pieces = first_lane.bands * tl.cdiv(steps, piece_steps)
        for turn in tl.range(2 * pieces, disable_licm=True):
            band, piece = find_piece(scratch.room, steps, pieces, turn)
            lane = in_band(sizes, first_lane, band, variant)
            if piece.is_first_sweep | piece.leaves_trail:
                sweep(job, sizes, lane, piece, scratch, None, variant)
            if ~piece.is_first_sweep:
                sweep_back(job, sizes, lane, piece, scratch, d_out, d_in, variant)
                pull_back(job, sizes, lane, piece, scratch, d_in, variant)
            tl.debug_barrier()  # as in the forward kernel
        task = _take_task(buffers, tasks, tasks)
