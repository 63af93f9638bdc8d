"""The forward and adjoint kernels, which sweep each lane's grid in strips.

Only as many programs start as the card runs at once. Each has scratch memory of its own, and takes tasks from a queue:
a task is `Variant.lanes` pairs. Every pair's results have their own memory, so who takes a task changes no bit.

At each step a lane reaches point `step` of y and solves the column of cells that ends there. A cell outside the lane's
grid gets a step weight of 0 and a flat top, so it passes on its edges unchanged.
"""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from gpsig.solvers.gpu.arithmetic import ascend, descend, far_end, far_end_back, increments, times
from gpsig.solvers.gpu.interface import Gradients, Results
from gpsig.solvers.gpu.strips.lift import (
    LanePair,
    StripJob,
    StripSizes,
    count_strips,
    find_pair,
    pull_back,
    row_points,
    static_kernel,
    step_record,
)
from gpsig.solvers.gpu.tuples import load, store, zeros

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_RUN_TIME = [*StripSizes._fields, "band", "tops_size", "trail_size"]


@triton.jit
def _take_task(job: StripJob) -> tl.tensor:
    return tl.atomic_add(job.queue, 1, sem="relaxed")


@triton.jit
def _move_tops(
    tops: tl.tensor, edges: tl.tensor, sizes: StripSizes, pair: LanePair, outwards: tl.constexpr, variant: tl.constexpr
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
    edges: tl.tensor, sides: tl.tuple, sizes: StripSizes, pair: LanePair, first_row: tl.tensor, variant: tl.constexpr
) -> None:
    if sizes.has_edges != 0:
        for r in tl.static_range(variant.height):
            store(edges + _side_offset(sizes, pair, first_row + r, variant), sides[r], 1, first_row + r < pair.rows)


@triton.jit(do_not_specialize=_RUN_TIME)
def forward(
    job: StripJob,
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
    sizes = StripSizes(pairs, n, m, x_steps, y_steps, upper, has_edges, traced)
    tops = scratch + tl.program_id(0).to(tl.int64) * tops_size + tl.arange(0, variant.lanes)
    task = _take_task(job)
    while tl.condition(task * variant.lanes < pairs, disable_licm=True):
        pair = find_pair(job, sizes, task, variant)
        _move_tops(tops, job.top, sizes, pair, False, variant)
        for index in tl.range(count_strips(pair, variant), disable_licm=True):
            first_row = index * variant.height
            sides = _sweep(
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
    d_out: Results, sizes: StripSizes, pair: LanePair, first_row: tl.tensor, variant: tl.constexpr
) -> tl.tuple:
    d_sides = ()
    for r in tl.static_range(variant.height):
        row = first_row + r
        given = row < pair.rows * sizes.has_edges
        d_side = load(d_out.side + _side_offset(sizes, pair, row, variant), variant.side_size, 1, given)
        d_value = load(d_out.corners + pair.slot * variant.corner_size, variant.corner_size, 1, row == pair.rows - 1)
        d_sides += (far_end_back(d_value, d_side),)
    return d_sides


@triton.jit(do_not_specialize=_RUN_TIME)
def backward(
    job: StripJob,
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
    sizes = StripSizes(pairs, n, m, x_steps, y_steps, upper, has_edges, traced)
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
                _sweep(job, sizes, pair, earlier, source, target, None, trail, again == index, variant)

            first_row = index * variant.height
            above = d_tops + _checkpoint(index, band) * tops_size
            d_sides = _leaving_gradients(d_out, sizes, pair, first_row, variant)
            d_sides = _sweep_back(pair, first_row, above, trail, d_tops, d_sides, variant)
            _store_sides(d_in.side, d_sides, sizes, pair, first_row, variant)
            pull_back(job, sizes, pair, first_row, trail, d_in, variant)
        if has_edges != 0:
            _move_tops(d_tops, d_in.top, sizes, pair, True, variant)
        task = _take_task(job)


@triton.jit
def _column(pair: LanePair, step: tl.tensor) -> tl.tuple:
    column = step - 1
    return column, (column < pair.columns) & (column >= 0)


@triton.jit
def _top_offset(column: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    return column.to(tl.int64) * (variant.top_size * variant.lanes)


@triton.jit
def _row_weights(pair: LanePair, first_row: tl.tensor, variant: tl.constexpr) -> tl.tuple:
    x_weights = ()
    for r in tl.static_range(variant.height):
        x_weights += (tl.load(pair.x_weights + (first_row + r) * variant.lanes, first_row + r < pair.rows, 0),)
    return x_weights


@triton.jit
def _side_offset(sizes: StripSizes, pair: LanePair, row: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    return (pair.slot * sizes.x_steps + row) * variant.side_size


@triton.jit
def _entering_sides(
    job: StripJob, sizes: StripSizes, pair: LanePair, first_row: tl.tensor, variant: tl.constexpr
) -> tl.tuple:
    sides = ()
    for r in tl.static_range(variant.height):
        given = first_row + r < pair.rows * sizes.has_edges
        side = job.side + _side_offset(sizes, pair, first_row + r, variant)
        corner = tl.where(given, tl.load(side, given, 0), tl.load(job.start))
        sides += ((corner,) + load(side + 1, variant.side_size - 1, 1, given),)  # noqa: RUF005
    return sides


@triton.jit
def _sweep(
    job: StripJob,
    sizes: StripSizes,
    pair: LanePair,
    first_row: tl.tensor,
    above: tl.tensor,
    below: tl.tensor,
    trace: tl.tensor,
    trail: tl.tensor,
    keep: tl.tensor,
    variant: tl.constexpr,
) -> tl.tuple:
    """Carry the top edges `above` the strip to `below` it, or `keep` a trail. Returns the sides that leave."""
    xs = row_points(pair, first_row, variant)
    x_weights = _row_weights(pair, first_row, variant)
    sides = _entering_sides(job, sizes, pair, first_row, variant)
    old = zeros(above, variant.height + 1)
    for step in range(pair.most_columns + 1):
        column, inside = _column(pair, step)
        offset = _top_offset(column, variant)
        top = load(above + offset, variant.top_size, variant.lanes, inside)
        y_weight = tl.load(pair.y_weights + column * variant.lanes, inside, 0)
        new = static_kernel(job, pair, xs, column + 1, variant)
        a = times(increments(old, new), x_weights, y_weight)
        old = new
        if trail is not None:
            if keep:
                _keep(step_record(trail, step, variant), step, a, sides, variant)
        elif sizes.traced != 0:
            for r in tl.static_range(variant.height):
                tl.store(trace + column, sides[r][0], inside & (column < pair.rows) & (column == first_row + r))
        top, sides = descend(a, top, sides)
        store(below + offset, top, variant.lanes, inside & (keep == 0))
    tl.debug_barrier()
    return sides


@triton.jit
def _keep(record: tl.tensor, step: tl.tensor, a: tl.tuple, sides: tl.tuple, variant: tl.constexpr) -> None:
    store(record, a, variant.lanes)
    if step % 2 == 0:  # memory is slower than solving every other column again
        for r in tl.static_range(variant.height):
            store(record + (r * variant.side_size - variant.sides_size) * variant.lanes, sides[r], variant.lanes)


@triton.jit
def _recall(pair: LanePair, above: tl.tensor, trail: tl.tensor, step: tl.tensor, variant: tl.constexpr) -> tl.tuple:
    """A step's increments and the top edge that entered it."""
    record = step_record(trail, step, variant)
    column, inside = _column(pair, step)
    top = load(above + _top_offset(column, variant), variant.top_size, variant.lanes, inside)
    return load(record, variant.height, variant.lanes), top


@triton.jit
def _recall_sides(
    pair: LanePair, above: tl.tensor, trail: tl.tensor, step: tl.tensor, variant: tl.constexpr
) -> tl.tuple:
    kept = step_record(trail, step - step % 2, variant) - variant.sides_size * variant.lanes
    sides = ()
    for r in tl.static_range(variant.height):
        sides += (load(kept + r * variant.side_size * variant.lanes, variant.side_size, variant.lanes),)
    if step % 2 == 1:
        a, top = _recall(pair, above, trail, step - 1, variant)
        sides = descend(a, top, sides)[1]
    return sides


@triton.jit
def _sweep_back(
    pair: LanePair,
    first_row: tl.tensor,
    above: tl.tensor,
    trail: tl.tensor,
    d_tops: tl.tensor,
    d_sides: tl.tuple,
    variant: tl.constexpr,
) -> tl.tuple:
    """Carry `d_tops` up through a kept strip, and return the gradients of the sides that entered it.

    In the trail, the gradients of the static kernel's double differences take the place of the increments.
    """
    x_weights = _row_weights(pair, first_row, variant)
    for remaining in range(pair.most_columns + 1):
        step = pair.most_columns - remaining
        column, inside = _column(pair, step)
        d_edge = d_tops + _top_offset(column, variant)
        d_top = load(d_edge, variant.top_size, variant.lanes, inside)
        y_weight = tl.load(pair.y_weights + column * variant.lanes, inside, 0)
        a, top = _recall(pair, above, trail, step, variant)
        d_a, d_top, d_sides = ascend(a, top, _recall_sides(pair, above, trail, step, variant), d_top, d_sides)
        store(d_edge, d_top, variant.lanes, inside)
        store(step_record(trail, step, variant), times(d_a, x_weights, y_weight), variant.lanes)
    tl.debug_barrier()
    return d_sides
