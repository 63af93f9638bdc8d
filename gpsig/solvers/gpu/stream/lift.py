"""The static kernel between a lane's points of x and one point of y, and its gradients.

Narrow paths are compared here, with x in registers. Wide ones were compared by a matrix product, into planes.
"""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from gpsig.solvers.gpu.arithmetic import combine, combine_back, compare, compare_back, minus, plus, repeat
from gpsig.solvers.gpu.interface import Gradients
from gpsig.solvers.gpu.profiles import INNER, profile
from gpsig.solvers.gpu.stream.lanes import (
    PULL_BACK_STATE,
    Cursor,
    Job,
    Lane,
    Piece,
    Scratch,
    Sizes,
    checkpoint,
    cursor_at,
    from_below,
    is_live,
    pair_number,
    previous_cursor,
    trail_record,
    y_path_number,
)
from gpsig.solvers.gpu.tuples import load, restore_or, save, store, zeros


@triton.jit
def load_parameters(job: Job, lane: Lane, variant: tl.constexpr) -> tl.tuple:
    return load(job.parameters + lane.batch * variant.parameters, variant.parameters, 1)


@triton.jit
def load_x(job: Job, sizes: Sizes, lane: Lane, variant: tl.constexpr) -> tl.tuple:
    """The features of each of the lane's points, if the kernel compares points itself."""
    points = ()
    if variant.features > 0:
        first = job.x + (lane.x_path.to(tl.int64) * sizes.x_points + lane.first_point) * variant.features
        for r in tl.static_range(variant.height):
            points += (load(first + r * variant.features, variant.features, 1, lane.first_point + r < lane.x_length),)
    return points


@triton.jit
def fetch(job: Job, sizes: Sizes, lane: Lane, cursor: Cursor, variant: tl.constexpr) -> tl.tuple:
    """What a step reads from memory: y's point, or each leaf's entries of its plane, end to end."""
    if variant.features > 0:
        point = y_path_number(sizes, lane, cursor) * sizes.y_points + cursor.point
        numbers = load(job.y + point * variant.features, variant.features, 1, is_live(cursor))
    else:
        numbers = ()
        for leaf in tl.static_range(variant.leaves):
            first = job.planes + _plane_offset(sizes, lane, cursor, leaf)
            for r in tl.static_range(variant.height):
                numbers += (tl.load(first + r, is_live(cursor) & (lane.first_point + r < lane.x_length), 0),)
    return numbers


@triton.jit
def static_kernel(job: Job, xs: tl.tuple, fetched: tl.tuple, parameters: tl.tuple, variant: tl.constexpr) -> tl.tuple:
    return combine(variant.terms, parameters, _evaluate_leaves(job, xs, fetched, parameters, variant))


@triton.jit
def pull_back(
    job: Job, sizes: Sizes, lane: Lane, piece: Piece, scratch: Scratch, d_in: Gradients, variant: tl.constexpr
) -> None:
    """Turn the gradients that the adjoint sweep left in the trail into those of the points and the parameters."""
    parameters = load_parameters(job, lane, variant)
    xs = load_x(job, sizes, lane, variant)
    carried = checkpoint(scratch, PULL_BACK_STATE, variant)
    d_y = zeros(carried, variant.features)
    state = (zeros(carried, variant.parameters), zeros(carried, variant.height), d_y) + repeat(d_y, len(xs))  # noqa: RUF005
    state = restore_or(carried, state, variant.lanes, ~piece.ends_band)
    d_parameters, d_later_changes, d_y, d_xs = state[0], state[1], state[2], state[3:]
    has_band_below = lane.band < lane.bands - 1

    cursor = cursor_at(job, sizes, lane, piece.stop - 1)
    fetched = fetch(job, sizes, lane, cursor, variant)
    d_changes = _load_d_changes(scratch, piece, piece.stop - 1, cursor, variant)
    for step in tl.range(piece.stop - 1, piece.start - 1, -1, disable_licm=True):
        # The next step's loads start now, so that their latency passes during this one's arithmetic.
        following = previous_cursor(job, sizes, lane, cursor)
        next_fetched = fetch(job, sizes, lane, following, variant)
        next_d_changes = _load_d_changes(scratch, piece, step - 1, following, variant)

        d_kappa = minus(d_changes, d_later_changes)
        leaves = _evaluate_leaves(job, xs, fetched, parameters, variant)
        pulls, d_parameters = combine_back(variant.terms, parameters, leaves, d_kappa, d_parameters)
        if variant.features > 0:
            # y's gradient is summed on its way up the team, and joins that of the bands below at the top.
            own = d_in.y + (pair_number(sizes, lane, cursor) * sizes.y_points + cursor.point) * variant.features
            is_whole = is_live(cursor) & (lane.rank == 0)
            so_far = load(own, variant.features, 1, is_whole & has_band_below)
            d_xs, d_y = _pull_points(pulls, xs, fetched, d_xs, from_below(d_y, sizes, lane, variant), variant)
            store(own, plus(so_far, d_y), 1, is_whole)
        else:
            _store_pulls(d_in.planes, pulls, sizes, lane, cursor, variant)
        cursor = following
        fetched = next_fetched
        d_later_changes = d_changes
        d_changes = next_d_changes

    if piece.start > 0:
        save(carried, (d_parameters, d_later_changes, d_y) + d_xs, variant.lanes, None)  # noqa: RUF005
    else:
        _store_band_gradients(d_in, d_parameters, d_xs, sizes, lane, variant)


@triton.jit
def _load_d_changes(scratch: Scratch, piece: Piece, step: tl.tensor, cursor: Cursor, variant: tl.constexpr) -> tl.tuple:
    first = trail_record(scratch, piece, step, variant) + variant.top_size * variant.lanes
    return load(first, variant.height, variant.lanes, is_live(cursor) & (step >= piece.start))


@triton.jit
def _store_band_gradients(
    d_in: Gradients, d_parameters: tl.tuple, d_xs: tl.tuple, sizes: Sizes, lane: Lane, variant: tl.constexpr
) -> None:
    team_number = lane.team_number.to(tl.int64)
    own = d_in.parameters + (team_number * sizes.team + lane.rank) * variant.parameters
    so_far = load(own, variant.parameters, 1, lane.working & (lane.band < lane.bands - 1))
    store(own, plus(so_far, d_parameters), 1, lane.working)
    for r in tl.static_range(len(d_xs)):
        point = lane.first_point + r
        own = d_in.x + (team_number * sizes.x_points + point) * variant.features
        store(own, d_xs[r], 1, lane.working & (point < sizes.x_points))


@triton.jit
def _plane_offset(sizes: Sizes, lane: Lane, cursor: Cursor, leaf: tl.constexpr) -> tl.tensor:
    y_path = y_path_number(sizes, lane, cursor) + leaf * sizes.batches.to(tl.int64) * sizes.m
    x_path = lane.x_path - lane.batch * sizes.n
    return ((y_path * sizes.y_points + cursor.point) * sizes.n + x_path) * sizes.x_points + lane.first_point


@triton.jit
def _evaluate_leaves(
    job: Job, xs: tl.tuple, fetched: tl.tuple, parameters: tl.tuple, variant: tl.constexpr
) -> tl.tuple:
    """For each leaf and each of the lane's points, what `profile` gives."""
    leaves = ()
    for leaf in tl.static_range(variant.leaves):
        totals = _totals(xs, fetched, parameters[0], leaf, variant)
        shape = parameters[variant.parameters - 2 * (variant.leaves - leaf)]
        choice = parameters[variant.parameters - 2 * (variant.leaves - leaf) + 1]
        rows = ()
        for r in tl.static_range(variant.height):
            rows += (profile(variant.profiles[leaf], totals[r], shape, choice, job.tables),)
        leaves += (rows,)
    return leaves


@triton.jit
def _totals(xs: tl.tuple, fetched: tl.tuple, like: tl.tensor, leaf: tl.constexpr, variant: tl.constexpr) -> tl.tuple:
    """One leaf's inner product, or squared distance, for each of the lane's points."""
    inner: tl.constexpr = variant.profiles[leaf] == INNER
    if variant.features > 0:
        y = _features((fetched,), leaf, variant)[0]
        totals = compare(inner, repeat(tl.zeros_like(like), variant.height), _features(xs, leaf, variant), y)
    else:
        totals = ()
        for r in tl.static_range(variant.height):
            total = fetched[leaf * variant.height + r].to(like.dtype)
            totals += (total if inner else tl.where(total < 0, 0, total),)  # a product can round to below 0
    return totals


@triton.jit
def _features(points: tl.tuple, leaf: tl.constexpr, variant: tl.constexpr) -> tl.tuple:
    """One leaf's part of each of some points."""
    parts = ()
    for r in tl.static_range(len(points)):
        parts += (points[r][variant.bounds[2 * leaf] : variant.bounds[2 * leaf + 1]],)
    return parts


@triton.jit
def _pull_points(
    pulls: tl.tuple, xs: tl.tuple, y: tl.tuple, d_xs: tl.tuple, d_y: tl.tuple, variant: tl.constexpr
) -> tl.tuple:
    """`d_xs` and `d_y` with one step's gradients added."""
    new_d_xs = repeat((), variant.height)
    new_d_y = ()
    for leaf in tl.static_range(variant.leaves):
        d_rows, d_column = compare_back(
            variant.profiles[leaf] == INNER,
            pulls[leaf * variant.height : (leaf + 1) * variant.height],
            _features(xs, leaf, variant),
            _features((y,), leaf, variant)[0],
            _features(d_xs, leaf, variant),
            _features((d_y,), leaf, variant)[0],
        )
        new_d_xs = _joined(new_d_xs, d_rows)
        new_d_y += d_column
    return new_d_xs, new_d_y


@triton.jit
def _joined(firsts: tl.tuple, seconds: tl.tuple) -> tl.tuple:
    rows = ()
    for r in tl.static_range(len(seconds)):
        rows += (firsts[r] + seconds[r],)
    return rows


@triton.jit
def _store_pulls(
    planes: tl.tensor, pulls: tl.tuple, sizes: Sizes, lane: Lane, cursor: Cursor, variant: tl.constexpr
) -> None:
    for leaf in tl.static_range(variant.leaves):
        first = planes + _plane_offset(sizes, lane, cursor, leaf)
        for r in tl.static_range(variant.height):
            in_grid = is_live(cursor) & (lane.first_point + r < lane.x_length)
            tl.store(first + r, pulls[leaf * variant.height + r], in_grid)
