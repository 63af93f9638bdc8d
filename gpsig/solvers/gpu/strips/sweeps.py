"""A strip swept forwards, and its adjoint swept back.

At each step a lane reaches point `step` of y and solves the column of cells that ends there. A cell
outside the lane's grid gets a step weight of 0 and a flat top, so it passes on its edges unchanged.
"""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from gpsig.solvers.gpu.arithmetic import ascend, descend, increments, times
from gpsig.solvers.gpu.strips.lanes import Job, Pair, Sizes, step_record
from gpsig.solvers.gpu.strips.lift import row_points, static_kernel
from gpsig.solvers.gpu.tuples import load, store, zeros


@triton.jit
def _column(pair: Pair, step: tl.tensor) -> tl.tuple:
    column = step - 1
    return column, (column < pair.columns) & (column >= 0)


@triton.jit
def _top_offset(column: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    return column.to(tl.int64) * (variant.top_size * variant.lanes)


@triton.jit
def _row_weights(pair: Pair, first_row: tl.tensor, variant: tl.constexpr) -> tl.tuple:
    x_weights = ()
    for r in tl.static_range(variant.height):
        x_weights += (tl.load(pair.x_weights + (first_row + r) * variant.lanes, first_row + r < pair.rows, 0),)
    return x_weights


@triton.jit
def side_offset(sizes: Sizes, pair: Pair, row: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    return (pair.slot * sizes.x_steps + row) * variant.side_size


@triton.jit
def _entering_sides(job: Job, sizes: Sizes, pair: Pair, first_row: tl.tensor, variant: tl.constexpr) -> tl.tuple:
    sides = ()
    for r in tl.static_range(variant.height):
        given = first_row + r < pair.rows * sizes.has_edges
        side = job.side + side_offset(sizes, pair, first_row + r, variant)
        corner = tl.where(given, tl.load(side, given, 0), tl.load(job.start))
        sides += ((corner,) + load(side + 1, variant.side_size - 1, 1, given),)  # noqa: RUF005
    return sides


@triton.jit
def sweep(
    job: Job,
    sizes: Sizes,
    pair: Pair,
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
def _recall(pair: Pair, above: tl.tensor, trail: tl.tensor, step: tl.tensor, variant: tl.constexpr) -> tl.tuple:
    """A step's increments and the top edge that entered it."""
    record = step_record(trail, step, variant)
    column, inside = _column(pair, step)
    top = load(above + _top_offset(column, variant), variant.top_size, variant.lanes, inside)
    return load(record, variant.height, variant.lanes), top


@triton.jit
def _recall_sides(pair: Pair, above: tl.tensor, trail: tl.tensor, step: tl.tensor, variant: tl.constexpr) -> tl.tuple:
    kept = step_record(trail, step - step % 2, variant) - variant.sides_size * variant.lanes
    sides = ()
    for r in tl.static_range(variant.height):
        sides += (load(kept + r * variant.side_size * variant.lanes, variant.side_size, variant.lanes),)
    if step % 2 == 1:
        a, top = _recall(pair, above, trail, step - 1, variant)
        sides = descend(a, top, sides)[1]
    return sides


@triton.jit
def sweep_back(
    pair: Pair,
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
