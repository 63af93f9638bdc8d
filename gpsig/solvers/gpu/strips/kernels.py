"""The forward and adjoint kernels.

Only as many programs start as the card runs at once. Each has scratch memory of its own, and takes tasks from a
queue: a task is `Variant.lanes` pairs. Every pair's results have their own memory, so who takes a task changes no bit.
"""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from gpsig.solvers.gpu.arithmetic import far_end, far_end_back
from gpsig.solvers.gpu.strips.lanes import Gradients, Job, Pair, Results, Sizes, count_strips, find_pair
from gpsig.solvers.gpu.strips.lift import pull_back
from gpsig.solvers.gpu.strips.sweeps import side_offset, sweep, sweep_back
from gpsig.solvers.gpu.tuples import load, store

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_RUN_TIME = [*Sizes._fields, "band", "tops_size", "trail_size"]


@triton.jit
def _take_task(job: Job) -> tl.tensor:
    return tl.atomic_add(job.queue, 1, sem="relaxed")


@triton.jit
def _move_tops(
    tops: tl.tensor, edges: tl.tensor, sizes: Sizes, pair: Pair, outwards: tl.constexpr, variant: tl.constexpr
) -> None:
    """Copy top edges from a tile's `edges` to the scratch `tops`, or back. A tile without edges gives flat ones."""
    own = edges + pair.slot * sizes.y_steps * variant.top_size
    for step in range(pair.most_columns):
        column = tl.cast(step, tl.int64)
        inside = column < pair.columns
        in_tile = own + column * variant.top_size
        in_scratch = tops + column * (variant.top_size * variant.lanes)
        if outwards:
            store(in_tile, load(in_scratch, variant.top_size, variant.lanes, inside), 1, inside)
        else:
            store(
                in_scratch,
                load(in_tile, variant.top_size, 1, column < pair.columns * sizes.has_edges),
                variant.lanes,
                inside,
            )
    tl.debug_barrier()


@triton.jit
def _store_sides(
    edges: tl.tensor, sides: tl.tuple, sizes: Sizes, pair: Pair, first_row: tl.tensor, variant: tl.constexpr
) -> None:
    if sizes.has_edges != 0:
        for r in tl.static_range(variant.height):
            store(edges + side_offset(sizes, pair, first_row + r, variant), sides[r], 1, first_row + r < pair.rows)


@triton.jit(do_not_specialize=_RUN_TIME)
def forward(
    job: Job,
    out: Results,
    scratch: tl.tensor,
    tops_size: tl.int64,
    pairs: tl.int64,
    n: tl.int64,
    m: tl.int64,
    x_steps: tl.int32,
    y_steps: tl.int32,
    upper: tl.int32,
    has_edges: tl.int32,
    traced: tl.int32,
    variant: tl.constexpr,
) -> None:
    sizes = Sizes(pairs, n, m, x_steps, y_steps, upper, has_edges, traced)
    tops = scratch + tl.program_id(0).to(tl.int64) * tops_size + tl.arange(0, variant.lanes)
    task = _take_task(job)
    while tl.condition(task * variant.lanes < pairs, disable_licm=True):
        pair = find_pair(job, sizes, task, variant)
        _move_tops(tops, job.top, sizes, pair, False, variant)
        for index in tl.range(count_strips(pair, variant), disable_licm=True):
            first_row = index * variant.height
            sides = sweep(
                job, sizes, pair, first_row, tops, tops, out.trace + pair.slot * x_steps, None, False, variant
            )
            _store_sides(out.side, sides, sizes, pair, first_row, variant)
            for r in tl.static_range(variant.height):
                value = far_end(sides[r], variant.corner_size)
                store(out.corners + pair.slot * variant.corner_size, value, 1, first_row + r == pair.rows - 1)
        if has_edges != 0:
            _move_tops(tops, out.top, sizes, pair, True, variant)
        task = _take_task(job)


@triton.jit
def _checkpoint(index: tl.tensor, band: tl.tensor) -> tl.tensor:
    """Which row of scratch holds the tops above a strip. Row 0 is their gradients."""
    return tl.where(index % band == 0, band + index // band, index % band).to(tl.int64)


@triton.jit
def _leaving_gradients(
    d_out: Results, sizes: Sizes, pair: Pair, first_row: tl.tensor, variant: tl.constexpr
) -> tl.tuple:
    d_sides = ()
    for r in tl.static_range(variant.height):
        row = first_row + r
        given = row < pair.rows * sizes.has_edges
        d_side = load(d_out.side + side_offset(sizes, pair, row, variant), variant.side_size, 1, given)
        d_value = load(d_out.corners + pair.slot * variant.corner_size, variant.corner_size, 1, row == pair.rows - 1)
        d_sides += (far_end_back(d_value, d_side),)
    return d_sides


@triton.jit(do_not_specialize=_RUN_TIME)
def backward(
    job: Job,
    d_out: Results,
    d_in: Gradients,
    checkpoints: tl.tensor,
    trails: tl.tensor,
    band: tl.int32,
    tops_size: tl.int64,
    trail_size: tl.int64,
    pairs: tl.int64,
    n: tl.int64,
    m: tl.int64,
    x_steps: tl.int32,
    y_steps: tl.int32,
    upper: tl.int32,
    has_edges: tl.int32,
    traced: tl.int32,
    variant: tl.constexpr,
) -> None:
    """Strips are undone from the last up, in at most `band` bands of `band` strips.

    A first pass saves the tops above each band. On entering a band, a second saves those above each of its strips.
    """
    sizes = Sizes(pairs, n, m, x_steps, y_steps, upper, has_edges, traced)
    program = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, variant.lanes)
    d_tops = checkpoints + program * (2 * band) * tops_size + lane
    trail = trails + program * trail_size + lane
    task = _take_task(job)
    while tl.condition(task * variant.lanes < pairs, disable_licm=True):
        pair = find_pair(job, sizes, task, variant)
        _move_tops(d_tops + band.to(tl.int64) * tops_size, job.top, sizes, pair, False, variant)
        _move_tops(d_tops, d_out.top, sizes, pair, False, variant)
        strips = count_strips(pair, variant)
        for done in tl.range(strips, disable_licm=True):
            index = strips - 1 - done
            known = tl.where(done == 0, 0, tl.where((index + 1) % band == 0, index + 1 - band, index))
            for again in tl.range(known, index + 1, disable_licm=True):
                source = d_tops + _checkpoint(again, band) * tops_size
                target = d_tops + _checkpoint(again + 1, band) * tops_size
                earlier = again * variant.height
                sweep(job, sizes, pair, earlier, source, target, None, trail, again == index, variant)

            first_row = index * variant.height
            above = d_tops + _checkpoint(index, band) * tops_size
            d_sides = _leaving_gradients(d_out, sizes, pair, first_row, variant)
            d_sides = sweep_back(pair, first_row, above, trail, d_tops, d_sides, variant)
            _store_sides(d_in.side, d_sides, sizes, pair, first_row, variant)
            pull_back(job, sizes, pair, first_row, trail, d_in, variant)
        if has_edges != 0:
            _move_tops(d_tops, d_in.top, sizes, pair, True, variant)
        task = _take_task(job)
