"""Which pair each lane has, the static kernel between its strip's points and one point of y, and the gradients.

A program is one warp. Every tensor in the kernels has one element for each lane, and the lanes' numbers alternate in
memory, so that loads coalesce.
"""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpsig.solvers.gpu.arithmetic import combine, combine_back, compare, compare_back, increments_back, repeat
from gpsig.solvers.gpu.interface import Gradients
from gpsig.solvers.gpu.profiles import INNER, profile
from gpsig.solvers.gpu.tuples import accumulate, load, store, zeros

_CHUNK = tl.constexpr(4)  # features that are in registers at once


class StripJob(NamedTuple):
    """A tile's tensors. One that the tile lacks is a stand-in that is never read."""

    x: Any  # points and step weights have `Variant.lanes` paths interleaved
    x_weights: Any
    x_lengths: Any
    y: Any
    y_weights: Any
    y_lengths: Any
    parameters: Any
    tables: Any
    top: Any
    side: Any
    start: Any  # a tensor, since Triton would round a float to 32 bits
    queue: Any  # the number of the next task


class StripSizes(NamedTuple):
    pairs: Any
    n: Any
    m: Any
    x_steps: Any
    y_steps: Any
    upper: Any
    has_edges: Any
    traced: Any


class LanePair(NamedTuple):
    """Each lane's pair. A lane without one has -1 rows and columns, which masks all that it would write."""

    slot: Any  # its position among the tile's G x n x m
    rows: Any
    columns: Any
    most_rows: Any  # of any lane
    most_columns: Any
    x: Any
    y: Any
    x_weights: Any
    y_weights: Any
    parameters: Any


@triton.jit
def find_pair(job: StripJob, sizes: StripSizes, task: tl.tensor, variant: tl.constexpr) -> LanePair:
    lane = tl.arange(0, variant.lanes)
    number = task * variant.lanes + lane
    live = number < sizes.pairs
    number = tl.minimum(number, sizes.pairs - 1)
    n = sizes.n.to(tl.int64)
    m = sizes.m.to(tl.int64)
    each = tl.where(sizes.upper != 0, n * (n - 1) // 2, n * m)
    batch = number // each
    i = number % each // m
    j = number % each % m
    if sizes.upper != 0:  # rows i and n - 2 - i of the triangle have n pairs between them
        folded = j >= n - 1 - i
        i, j = tl.where(folded, n - 2 - i, i), tl.where(folded, j, i + 1 + j)
    x_path = batch * n + i
    y_path = batch * m + j
    rows = tl.where(live, tl.load(job.x_lengths + x_path) - 1, -1)
    columns = tl.where(live, tl.load(job.y_lengths + y_path) - 1, -1)
    return LanePair(
        x_path * m + j,
        rows,
        columns,
        tl.max(rows),
        tl.max(columns),
        _interleaved(job.x, x_path, sizes.x_steps + 1, variant.features, variant),
        _interleaved(job.y, y_path, sizes.y_steps + 1, variant.features, variant),
        _interleaved(job.x_weights, x_path, sizes.x_steps, 1, variant),
        _interleaved(job.y_weights, y_path, sizes.y_steps, 1, variant),
        job.parameters + batch * variant.parameters,
    )


@triton.jit
def _interleaved(
    base: tl.tensor, index: tl.tensor, count: tl.tensor, width: tl.constexpr, variant: tl.constexpr
) -> tl.tensor:
    """The first number of the `index`-th of many arrays `(count, width)`. Its next is `variant.lanes` further on."""
    return base + index // variant.lanes * count * (width * variant.lanes) + index % variant.lanes


@triton.jit
def count_strips(pair: LanePair, variant: tl.constexpr) -> tl.tensor:
    return (pair.most_rows - 1) // variant.height + 1


@triton.jit
def step_record(trail: tl.tensor, step: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """Where a step's numbers are kept. Each even step's are preceded by the sides that entered it."""
    size: tl.constexpr = variant.sides_size + 2 * variant.step_size
    return (
        trail
        + (tl.cast(step // 2, tl.int64) * size + variant.sides_size + step % 2 * variant.step_size) * variant.lanes
    )


@triton.jit
def _clamp(index: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Past either end of a path, its end point repeats."""
    return tl.maximum(tl.minimum(index, last), 0).to(tl.int64)


@triton.jit
def row_points(pair: LanePair, first_row: tl.tensor, variant: tl.constexpr) -> tl.tuple:
    """Pointers to the strip's points of x."""
    pointers = ()
    for r in tl.static_range(variant.height + 1):
        row = _clamp(first_row + r, pair.rows)
        pointers += (pair.x + row * (variant.features * variant.lanes),)
    return pointers


@triton.jit
def static_kernel(job: StripJob, pair: LanePair, xs: tl.tuple, point: tl.tensor, variant: tl.constexpr) -> tl.tuple:
    parameters = load(pair.parameters, variant.parameters, 1)
    return combine(variant.terms, parameters, _evaluate_leaves(job, pair, xs, point, parameters, variant))


@triton.jit
def _evaluate_leaves(
    job: StripJob, pair: LanePair, xs: tl.tuple, point: tl.tensor, parameters: tl.tuple, variant: tl.constexpr
) -> tl.tuple:
    y = pair.y + _clamp(point, pair.columns) * (variant.features * variant.lanes)
    leaves = ()
    for leaf in tl.static_range(variant.leaves):
        totals = _compare_points(xs, y, leaf, variant)
        shape = parameters[variant.parameters - 2 * (variant.leaves - leaf)]
        choice = parameters[variant.parameters - 2 * (variant.leaves - leaf) + 1]
        rows = ()
        for r in tl.static_range(variant.height + 1):
            rows += (profile(variant.profiles[leaf], totals[r], shape, choice, job.tables),)
        leaves += (rows,)
    return leaves


@triton.jit
def _compare_points(xs: tl.tuple, y: tl.tensor, leaf: tl.constexpr, variant: tl.constexpr) -> tl.tuple:
    inner: tl.constexpr = variant.profiles[leaf] == INNER
    start: tl.constexpr = variant.bounds[2 * leaf]
    stop: tl.constexpr = variant.bounds[2 * leaf + 1]
    rest: tl.constexpr = (stop - start) % _CHUNK.value
    totals = zeros(y, variant.height + 1)
    if stop - start >= _CHUNK:
        for feature in range(start, stop - rest, _CHUNK):
            x_chunks = _load_rows(xs, feature, _CHUNK, variant)
            totals = compare(inner, totals, x_chunks, load(y + feature * variant.lanes, _CHUNK, variant.lanes))
    if rest > 0:
        x_rests = _load_rows(xs, stop - rest, rest, variant)
        totals = compare(inner, totals, x_rests, load(y + (stop - rest) * variant.lanes, rest, variant.lanes))
    return totals


@triton.jit
def _load_rows(xs: tl.tuple, feature: tl.tensor, count: tl.constexpr, variant: tl.constexpr) -> tl.tuple:
    rows = ()
    for r in tl.static_range(variant.height + 1):
        rows += (load(xs[r] + feature * variant.lanes, count, variant.lanes),)
    return rows


@triton.jit
def pull_back(
    job: StripJob,
    sizes: StripSizes,
    pair: LanePair,
    first_row: tl.tensor,
    trail: tl.tensor,
    d_in: Gradients,
    variant: tl.constexpr,
) -> None:
    """Add a strip to the gradients of the pair's points and parameters, from the adjoint sweep's trail."""
    xs = row_points(pair, first_row, variant)
    d_parameters = zeros(trail, variant.parameters)
    d_left = zeros(trail, variant.height)
    # Each step's record becomes the pulls on its column of points, which every chunk of features then reads.
    for step in range(pair.most_columns + 1):
        following = tl.full(trail.shape, 1, tl.int32) + step < pair.most_columns + 1
        d_right = load(step_record(trail, step + 1, variant), variant.height, variant.lanes, following)
        parameters = load(pair.parameters, variant.parameters, 1)
        leaves = _evaluate_leaves(job, pair, xs, step, parameters, variant)
        d_kappa = increments_back(d_left, d_right)
        d_left = d_right
        pulls, d_parameters = combine_back(variant.terms, parameters, leaves, d_kappa, d_parameters)
        store(step_record(trail, step, variant), pulls, variant.lanes)
    accumulate(d_in.parameters + pair.slot * variant.parameters, d_parameters, 1, pair.rows > 0)

    d_x = _interleaved(d_in.x, pair.slot, sizes.x_steps + 1, variant.features, variant)
    d_y = _interleaved(d_in.y, pair.slot, sizes.y_steps + 1, variant.features, variant)
    for leaf in tl.static_range(variant.leaves):
        _pull_leaf(pair, first_row, xs, trail, d_x, d_y, leaf, variant)


@triton.jit
def _pull_leaf(
    pair: LanePair,
    first_row: tl.tensor,
    xs: tl.tuple,
    trail: tl.tensor,
    d_x: tl.tensor,
    d_y: tl.tensor,
    leaf: tl.constexpr,
    variant: tl.constexpr,
) -> None:
    inner: tl.constexpr = variant.profiles[leaf] == INNER
    start: tl.constexpr = variant.bounds[2 * leaf]
    stop: tl.constexpr = variant.bounds[2 * leaf + 1]
    rest: tl.constexpr = (stop - start) % _CHUNK.value
    pulls = trail + leaf * (variant.height + 1) * variant.lanes
    if stop - start >= _CHUNK:
        for feature in range(start, stop - rest, _CHUNK):
            _pull_chunk(pair, first_row, xs, pulls, d_x, d_y, feature, _CHUNK, inner, variant)
    if rest > 0:
        _pull_chunk(pair, first_row, xs, pulls, d_x, d_y, stop - rest, rest, inner, variant)


@triton.jit
def _pull_chunk(
    pair: LanePair,
    first_row: tl.tensor,
    xs: tl.tuple,
    pulls: tl.tensor,
    d_x: tl.tensor,
    d_y: tl.tensor,
    feature: tl.tensor,
    count: tl.constexpr,
    inner: tl.constexpr,
    variant: tl.constexpr,
) -> None:
    x_chunks = _load_rows(xs, feature, count, variant)
    d_column = zeros(d_x, count)
    d_rows = repeat(d_column, variant.height + 1)
    for step in range(pair.most_columns + 1):
        inside = step <= pair.columns
        offset = (_clamp(step, pair.columns) * variant.features + feature) * variant.lanes
        d_column = load(d_y + offset, count, variant.lanes, inside)
        pull = load(step_record(pulls, step, variant), variant.height + 1, variant.lanes)
        y = load(pair.y + offset, count, variant.lanes)
        d_rows, d_column = compare_back(inner, pull, x_chunks, y, d_rows, d_column)
        store(d_y + offset, d_column, variant.lanes, inside)
    for r in tl.static_range(variant.height + 1):
        if r == variant.height:
            tl.debug_barrier()  # keeps the compiler from holding all the rows' loads at once
        row = d_x + ((first_row + r).to(tl.int64) * variant.features + feature) * variant.lanes
        accumulate(row, d_rows[r], variant.lanes, first_row + r <= pair.rows)
