"""The forward and adjoint kernels. A task is one stream for each of a program's teams.

Each program has scratch memory of its own, and takes tasks from a queue. Who takes which changes no bit of the result.

A cell outside a pair's grid gets an increment of 0, so it passes its top edge on unchanged. The edge under the last row
therefore reaches the last lane of the last band, whatever the length of x.

The backward pass needs the edges that entered each cell. Only those between lanes are kept. Side edges are recovered
from the edges that left, except where those are so large that digits would be lost: there they are kept too.
"""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from gpsig.solvers.gpu.arithmetic import (
    advance,
    descend,
    far_end,
    far_end_back,
    minus,
    recover,
    repeat,
    retreat,
    sum_of_squares,
    times,
)
from gpsig.solvers.gpu.interface import Gradients, Results
from gpsig.solvers.gpu.stream.lanes import (
    EDGE_GROUP,
    SWEEP_BACK_STATE,
    Cursor,
    Job,
    Lane,
    LaunchMemory,
    Piece,
    Room,
    Scratch,
    Sizes,
    band_edge,
    checkpoint,
    count_steps,
    cursor_at,
    edge_entry,
    ends_a_step,
    find_lane,
    find_piece,
    from_above,
    from_below,
    has_row,
    in_band,
    is_at_bottom,
    is_at_top,
    is_last,
    is_live,
    next_cursor,
    own_scratch,
    pair_number,
    previous_cursor,
    trail_mark,
    trail_record,
    whole_band,
    y_path_number,
)
from gpsig.solvers.gpu.stream.lift import fetch, load_parameters, load_x, pull_back, static_kernel
from gpsig.solvers.gpu.tuples import choose, load, load_or, restore_or, save, store, zeros

# Triton would otherwise compile again whenever one of these became 1 or a multiple of 16.
_RUN_TIME = ["tasks", *Room._fields, *Sizes._fields]

# Side edges are recovered from edges of up to this size, in units of the boundary's value. It scales their rounding.
_RECOVERABLE_64 = tl.constexpr(4096.0)
_RECOVERABLE_32 = tl.constexpr(16.0)


@triton.jit
def _take_task(buffers: LaunchMemory, tasks: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    """The next in the queue. If there is a program for each task, the queue is ignored, and need not be cleared."""
    return tl.where(tl.num_programs(0) < tasks, tl.atomic_add(buffers.queue, 1, sem="relaxed"), otherwise)


@triton.jit(do_not_specialize=_RUN_TIME)
def forward(
    job: Job,
    out: Results,
    buffers: LaunchMemory,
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
            _sweep(job, sizes, in_band(sizes, lane, band, variant), piece, scratch, out, variant)
            tl.debug_barrier()  # the next band's first lane reads what this one's last has written
        task = _take_task(buffers, tasks, tasks)


@triton.jit(do_not_specialize=_RUN_TIME)
def backward(
    job: Job,
    d_out: Results,
    d_in: Gradients,
    buffers: LaunchMemory,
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
                _sweep(job, sizes, lane, piece, scratch, None, variant)
            if ~piece.is_first_sweep:
                _sweep_back(job, sizes, lane, piece, scratch, d_out, d_in, variant)
                pull_back(job, sizes, lane, piece, scratch, d_in, variant)
            tl.debug_barrier()  # as in the forward kernel
        task = _take_task(buffers, tasks, tasks)


@triton.jit
def _sweep(
    job: Job, sizes: Sizes, lane: Lane, piece: Piece, scratch: Scratch, out: Results, variant: tl.constexpr
) -> None:
    """Write the results `out` or, without those, what the backward pass needs."""
    parameters = load_parameters(job, lane, variant)
    xs = load_x(job, sizes, lane, variant)
    x_weights = _x_weights(job, sizes, lane, variant)
    zero = tl.zeros_like(parameters[0])
    start = sizes.start_bits.to(tl.float64, bitcast=True).to(zero.dtype)
    flat_side = (zero + start,) + repeat(zero, variant.side_size - 1)  # noqa: RUF005
    recoverable = start * (_RECOVERABLE_64 if zero.dtype == tl.float64 else _RECOVERABLE_32)

    sides = repeat(flat_side, variant.height)
    old_kappa = repeat(zero, variant.height)
    # The edge under the lane's rows, then the static kernel's change along it.
    passed = repeat(zero, variant.top_size + 1)
    if out is None:
        state = sides + (old_kappa, passed)  # noqa: RUF005
        state = restore_or(checkpoint(scratch, piece.checkpoint, variant), state, variant.lanes, piece.start > 0)
        sides, old_kappa, passed = state[: variant.height], state[variant.height], state[variant.height + 1]
    from_band_above = band_edge(scratch, lane.band - 1, variant)
    to_band_below = band_edge(scratch, lane.band, variant)
    receives = (lane.rank == 0) & (lane.band > 0)
    sends = (lane.rank == sizes.team - 1) & (lane.band < lane.bands - 1) & piece.is_first_sweep
    cursor = cursor_at(job, sizes, lane, piece.start)
    fetched = fetch(job, sizes, lane, cursor, variant)
    for step in tl.range(piece.start, piece.stop, disable_licm=True):
        # The next step's loads start now, so that their latency passes during this one's arithmetic.
        following = next_cursor(job, sizes, lane, cursor)
        next_fetched = fetch(job, sizes, lane, following, variant)

        passed = from_above(passed, lane, variant)
        entry = edge_entry(scratch, sizes, lane, step, variant)
        passed = load_or(from_band_above + entry, passed, EDGE_GROUP, receives & is_live(cursor))
        top = passed[: variant.top_size]
        if variant.edged:
            given_top = job.top + _top_offset(sizes, lane, cursor, variant)
            top = load_or(given_top, top, 1, ends_a_step(cursor) & is_at_top(lane))
        kappa = static_kernel(job, xs, fetched, parameters, variant)
        changes = minus(kappa, old_kappa)
        increments = minus(changes, passed[variant.top_size :] + changes[: variant.height - 1])
        increments = _inside_grid(increments, x_weights, job, sizes, lane, cursor, variant)
        below, rights = descend(increments, top, sides)
        passed = below + changes[variant.height - 1 :]
        store(to_band_below + entry, passed, EDGE_GROUP, sends & is_live(cursor))

        if out is not None:
            _store_results(out, sides, below, rights, sizes, lane, cursor, variant)
        elif piece.leaves_trail:
            # The square of a low start is 0, and then every side is kept.
            is_large = sum_of_squares(rights) >= recoverable * recoverable
            keeps_sides = is_large | is_last(cursor) | (step == piece.stop - 1)
            record = trail_record(scratch, piece, step, variant)
            _keep(record, trail_mark(scratch, piece, step, variant), top, increments, sides, keeps_sides, variant)
        sides = _sides_for_next_step(job, rights, flat_side, sizes, lane, cursor, variant)
        old_kappa = kappa
        cursor = following
        fetched = next_fetched
    if out is None:
        state = sides + (old_kappa, passed)  # noqa: RUF005
        save(checkpoint(scratch, piece.checkpoint + 1, variant), state, variant.lanes, ~piece.ends_band)


@triton.jit
def _sweep_back(
    job: Job,
    sizes: Sizes,
    lane: Lane,
    piece: Piece,
    scratch: Scratch,
    d_out: Results,
    d_in: Gradients,
    variant: tl.constexpr,
) -> None:
    """Undo `_sweep`. The gradients of the static kernel's changes along y replace the trail's increments."""
    x_weights = _x_weights(job, sizes, lane, variant)
    carried = checkpoint(scratch, SWEEP_BACK_STATE, variant)
    sides = repeat(zeros(carried, variant.side_size), variant.height)
    # `passed` holds the gradients of the edge above the lane's rows, and of its first increment.
    state = sides + (zeros(carried, variant.top_size + 1),)  # noqa: RUF005
    state = restore_or(carried, state, variant.lanes, ~piece.ends_band)
    d_sides, passed = state[: variant.height], state[variant.height]
    # Gradients go up between bands in the place of the edges that came down, which are not needed again.
    from_band_below = band_edge(scratch, lane.band, variant)
    to_band_above = band_edge(scratch, lane.band - 1, variant)
    receives = (lane.rank == sizes.team - 1) & (lane.band < lane.bands - 1)
    sends = (lane.rank == 0) & (lane.band > 0)

    cursor = cursor_at(job, sizes, lane, piece.stop)
    kept_size: tl.constexpr = variant.top_size + variant.height
    kept = load(trail_record(scratch, piece, piece.stop - 1, variant), kept_size, variant.lanes)
    for step in tl.range(piece.stop - 1, piece.start - 1, -1, disable_licm=True):
        record = trail_record(scratch, piece, step, variant)
        earlier = trail_record(scratch, piece, tl.maximum(step - 1, piece.start), variant)
        kept_earlier = load(earlier, kept_size, variant.lanes)
        cursor = previous_cursor(job, sizes, lane, cursor)
        passed = from_below(passed, sizes, lane, variant)
        entry = edge_entry(scratch, sizes, lane, step, variant)
        passed = load_or(from_band_below + entry, passed, EDGE_GROUP, receives & is_live(cursor))
        increments = kept[variant.top_size :]
        has_sides = tl.load(trail_mark(scratch, piece, step, variant)) != 0
        tops, sides = _entering_edges(kept[: variant.top_size], increments, sides, record, has_sides, variant)

        d_sides = _seeded(d_out, d_sides, sizes, lane, cursor, variant)
        d_top = passed[: variant.top_size]
        if variant.edged:
            d_given_top = d_out.top + _top_offset(sizes, lane, cursor, variant)
            d_top = load_or(d_given_top, d_top, 1, ends_a_step(cursor) & is_at_bottom(sizes, lane))
        d_increments, d_top, d_sides = _ascend(increments, tops, sides, d_top, d_sides)
        if variant.edged:
            store(d_in.top + _top_offset(sizes, lane, cursor, variant), d_top, 1, ends_a_step(cursor) & is_at_top(lane))
            _store_sides(d_in.side, d_sides, is_live(cursor) & (cursor.point == 0), sizes, lane, cursor, variant)

        d_increments = _inside_grid(d_increments, x_weights, job, sizes, lane, cursor, variant)
        d_changes = minus(d_increments, d_increments[1:] + passed[variant.top_size :])
        store(record + variant.top_size * variant.lanes, d_changes, variant.lanes)
        passed = d_top + d_increments[:1]
        store(to_band_above + entry, passed, EDGE_GROUP, sends & is_live(cursor))
        kept = kept_earlier
    save(carried, d_sides + (passed,), variant.lanes, piece.start > 0)  # noqa: RUF005


@triton.jit
def _x_weights(job: Job, sizes: Sizes, lane: Lane, variant: tl.constexpr) -> tl.tuple:
    weights = ()
    if variant.weighted:
        first = job.x_weights + lane.x_path.to(tl.int64) * (sizes.x_points - 1) + (lane.first_point - 1)
        for r in tl.static_range(variant.height):
            weights += (tl.load(first + r, has_row(lane, r), 0),)
    return weights


@triton.jit
def _inside_grid(
    cells: tl.tuple, x_weights: tl.tuple, job: Job, sizes: Sizes, lane: Lane, cursor: Cursor, variant: tl.constexpr
) -> tl.tuple:
    """A number for each of the lane's cells, times its two steps' weights, or 0 if there is no such cell."""
    if variant.weighted:
        step = y_path_number(sizes, lane, cursor) * (sizes.y_points - 1) + (cursor.point - 1)
        cells = times(cells, x_weights, tl.load(job.y_weights + step, ends_a_step(cursor), 0))
    inside = ()
    for r in tl.static_range(variant.height):
        inside += (tl.where(ends_a_step(cursor) & has_row(lane, r), cells[r], 0),)
    return inside


@triton.jit
def _top_offset(sizes: Sizes, lane: Lane, cursor: Cursor, variant: tl.constexpr) -> tl.tensor:
    return (pair_number(sizes, lane, cursor) * (sizes.y_points - 1) + (cursor.point - 1)) * variant.top_size


@triton.jit
def _side_offset(sizes: Sizes, lane: Lane, cursor: Cursor, r: tl.constexpr, variant: tl.constexpr) -> tl.tensor:
    first_row = pair_number(sizes, lane, cursor) * (sizes.x_points - 1) + (lane.first_point - 1)
    return (first_row + r) * variant.side_size


@triton.jit
def _sides_for_next_step(
    job: Job, rights: tl.tuple, flat_side: tl.tuple, sizes: Sizes, lane: Lane, cursor: Cursor, variant: tl.constexpr
) -> tl.tuple:
    """The edges that left on the right or, at a path's first point, the left edge of its grid."""
    sides = ()
    for r in tl.static_range(variant.height):
        side = choose(cursor.point > 0, rights[r], flat_side)
        if variant.edged:
            is_given = is_live(cursor) & (cursor.point == 0) & has_row(lane, r)
            side = load_or(job.side + _side_offset(sizes, lane, cursor, r, variant), side, 1, is_given)
        sides += (side,)
    return sides


@triton.jit
def _store_sides(
    edges: tl.tensor, sides: tl.tuple, mask: tl.tensor, sizes: Sizes, lane: Lane, cursor: Cursor, variant: tl.constexpr
) -> None:
    for r in tl.static_range(variant.height):
        store(edges + _side_offset(sizes, lane, cursor, r, variant), sides[r], 1, mask & has_row(lane, r))


@triton.jit
def _holds_value(sizes: Sizes, lane: Lane, cursor: Cursor, r: tl.constexpr, variant: tl.constexpr) -> tl.tensor:
    """Whether one of the results is at the far end of the side edge that leaves the lane's r-th row.

    Below the grid, k is as on its last row, provided that the left edge is flat. So the very last row serves.
    """
    if variant.gridded:
        holds_value = ends_a_step(cursor) & has_row(lane, r)
    elif variant.edged:
        holds_value = is_last(cursor) & (lane.first_point + r == lane.x_length - 1)
    else:
        holds_value = is_last(cursor) & is_at_bottom(sizes, lane) & (r == variant.height - 1)
    return holds_value


@triton.jit
def _value_offset(sizes: Sizes, lane: Lane, cursor: Cursor, r: tl.constexpr, variant: tl.constexpr) -> tl.tensor:
    if variant.gridded:
        row = pair_number(sizes, lane, cursor) * (sizes.x_points - 1) + (lane.first_point + r - 1)
        offset = row * (sizes.y_points - 1) + (cursor.point - 1)
    else:
        offset = pair_number(sizes, lane, cursor) * variant.corner_size
    return offset


@triton.jit
def _mirrored_pair_number(sizes: Sizes, lane: Lane, cursor: Cursor) -> tl.tensor:
    return y_path_number(sizes, lane, cursor) * sizes.n + (lane.x_path - lane.batch * sizes.n)


@triton.jit
def _store_results(
    out: Results,
    lefts: tl.tuple,
    below: tl.tuple,
    rights: tl.tuple,
    sizes: Sizes,
    lane: Lane,
    cursor: Cursor,
    variant: tl.constexpr,
) -> None:
    for r in tl.static_range(0 if variant.edged or variant.gridded else variant.height - 1, variant.height):
        value = far_end(rights[r], variant.corner_size)
        holds_value = _holds_value(sizes, lane, cursor, r, variant)
        store(out.corners + _value_offset(sizes, lane, cursor, r, variant), value, 1, holds_value)
        mirror_image = out.corners + _mirrored_pair_number(sizes, lane, cursor) * variant.corner_size
        store(mirror_image, value, 1, holds_value & (sizes.upper != 0))
    if variant.edged:
        leaves_grid = ends_a_step(cursor) & is_at_bottom(sizes, lane)
        store(out.top + _top_offset(sizes, lane, cursor, variant), below, 1, leaves_grid)
        _store_sides(out.side, rights, is_last(cursor), sizes, lane, cursor, variant)
    if sizes.traced != 0:
        corner = out.trace + pair_number(sizes, lane, cursor) * (sizes.x_points - 1) + (cursor.point - 1)
        for r in tl.static_range(variant.height):
            on_diagonal = is_live(cursor) & has_row(lane, r) & (cursor.point == lane.first_point + r)
            tl.store(corner, lefts[r][0], on_diagonal)


@triton.jit
def _seeded(
    d_out: Results, d_sides: tl.tuple, sizes: Sizes, lane: Lane, cursor: Cursor, variant: tl.constexpr
) -> tl.tuple:
    """The gradients of the edges that leave on the right. At a path's last point they come from the results'."""
    seeded = ()
    for r in tl.static_range(variant.height):
        d_side = choose(is_last(cursor), repeat(tl.zeros_like(d_sides[r][0]), variant.side_size), d_sides[r])
        if variant.edged:
            is_given = is_last(cursor) & has_row(lane, r)
            d_side = load_or(d_out.side + _side_offset(sizes, lane, cursor, r, variant), d_side, 1, is_given)
        if (variant.edged or variant.gridded) or r == variant.height - 1:
            holds_value = _holds_value(sizes, lane, cursor, r, variant)
            d_value = d_out.corners + _value_offset(sizes, lane, cursor, r, variant)
            d_side = far_end_back(load(d_value, variant.corner_size, 1, holds_value), d_side)
        seeded += (d_side,)
    return seeded


@triton.jit
def _kept_side(record: tl.tensor, r: tl.constexpr, variant: tl.constexpr) -> tl.tensor:
    return record + (variant.top_size + variant.height + r * variant.side_size) * variant.lanes


@triton.jit
def _keep(
    record: tl.tensor,
    mark: tl.tensor,
    top: tl.tuple,
    increments: tl.tuple,
    sides: tl.tuple,
    keeps_sides: tl.tensor,
    variant: tl.constexpr,
) -> None:
    store(record, top + increments, variant.lanes)
    tl.store(mark, keeps_sides.to(tl.int8))
    for r in tl.static_range(variant.height):
        store(_kept_side(record, r, variant), sides[r], variant.lanes, keeps_sides)


@triton.jit
def _entering_edges(
    top: tl.tuple, increments: tl.tuple, rights: tl.tuple, record: tl.tensor, is_kept: tl.tensor, variant: tl.constexpr
) -> tl.tuple:
    """The top edge and the side edge that entered each of the lane's cells."""
    tops = ()
    sides = ()
    for r in tl.static_range(variant.height):
        side = load_or(_kept_side(record, r, variant), recover(increments[r], top, rights[r]), variant.lanes, is_kept)
        tops += (top,)
        sides += (side,)
        top = advance(increments[r], top, side)[0]
    return tops, sides


@triton.jit
def _ascend(increments: tl.tuple, tops: tl.tuple, sides: tl.tuple, d_top: tl.tuple, d_rights: tl.tuple) -> tl.tuple:
    """The gradients of a column's increments, of its top edge and of its left edges."""
    d_increments = ()
    d_lefts = ()
    for r in tl.static_range(len(increments) - 1, -1, -1):
        d_increment, d_top, d_left = retreat(increments[r], tops[r], sides[r], d_top, d_rights[r])
        d_increments = (d_increment,) + d_increments  # noqa: RUF005
        d_lefts = (d_left,) + d_lefts  # noqa: RUF005
    return d_increments, d_top, d_lefts
