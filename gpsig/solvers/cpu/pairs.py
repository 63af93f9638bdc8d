"""One thread's part of a tile: loads a vector's worth of pairs, and walks the blocks of their grids.

Every array has a path or a pair in each row, and one that the tile lacks has no rows. `marks` is two tuples, as long
as a top edge and a side edge. `flat` and `gridded` are as in `sweeps`.
"""

from typing import Any, NamedTuple

import numpy as np

from gpsig.runtime.compiling import helper
from gpsig.solvers.cpu import lift
from gpsig.solvers.cpu.lanes import VECTOR_BYTES
from gpsig.solvers.cpu.layout import PATCH_COLUMNS, PATCH_ROWS, Block, Buffers, Grid, Program
from gpsig.solvers.cpu.moving import (
    as_pointers,
    as_scalars,
    copy,
    fill,
    flush_subnormals,
    gather,
    is_one_row,
    one,
    restore_float_mode,
    same,
    scatter,
    splat,
    zero,
)
from gpsig.solvers.cpu.sweeps import (
    far_end,
    far_end_back,
    first_corner,
    flat_edges,
    mirror_tops,
    read_edge,
    sweep,
    sweep_back,
    write_edge,
)

_NOTHING = -1  # in place of the first pair that is loaded


class Source(NamedTuple):
    """One side's paths, and which of them each pair takes."""

    rows: np.ndarray
    points: np.ndarray
    step_weights: np.ndarray
    lengths: np.ndarray


class Job(NamedTuple):
    """A tile's arrays."""

    x: Source
    y: Source
    batches: np.ndarray  # each pair's row of `parameters`
    slots: np.ndarray  # each pair's row of `kappa`, `top`, `side` and the results
    parameters: np.ndarray
    kappa: np.ndarray
    top: np.ndarray
    side: np.ndarray
    start: np.ndarray  # one number
    stopped: np.ndarray  # one flag, which another thread may set


class Results(NamedTuple):
    """The arrays of a `Solution`, or of its gradients."""

    values: np.ndarray
    top: np.ndarray
    side: np.ndarray
    trace: np.ndarray


@helper(forceinline=True)
def _steps(source: Source, begin: int, end: int, points: int) -> int:
    """The steps of the longest path that the pairs `begin:end` take from this side."""
    if len(source.lengths) == 0:
        return points - 1
    longest = 0
    for pair in range(begin, end):
        longest = max(longest, source.lengths[source.rows[pair]])
    return longest - 1


@helper(forceinline=True)
def _changed(rows: np.ndarray, begin: int, end: int, other: int, width: int) -> bool:
    """Whether the pairs `begin:end` take other rows than the vector of pairs that starts at `other`."""
    return other < 0 or not same(rows[begin:end], rows[other : other + width])


@helper(forceinline=True)
def _load(job: Job, buffers: Buffers, grid: Grid, begin: int, end: int, loaded: int, flat: Any) -> tuple[int, int]:
    """Load the pairs `begin:end` over those that began at `loaded`. Returns their rows and columns."""
    rows = _steps(job.x, begin, end, grid.x_points)
    columns = _steps(job.y, begin, end, grid.y_points)
    width = VECTOR_BYTES // job.start.itemsize
    if loaded < 0:
        fill(buffers.x_weights, grid.x_points, one(buffers.x))
        fill(buffers.y_weights, grid.y_points, one(buffers.x))
    if _changed(job.x.rows, begin, end, loaded, width):
        _load_x(job.x, job.x.rows[begin:end], (rows + 1) * grid.features, buffers)
        _load_weights(job.x, begin, end, rows, buffers.x_weights)
    if _changed(job.y.rows, begin, end, loaded, width):
        gather(job.y.points, job.y.rows[begin:end], 0, (columns + 1) * grid.features, buffers.y)
        _load_weights(job.y, begin, end, columns, buffers.y_weights)
    if _changed(job.batches, begin, end, loaded, width):
        gather(job.parameters, job.batches[begin:end], 0, job.parameters.shape[1], buffers.parameters)
    if len(job.top):
        gather(job.top, job.slots[begin:end], 0, job.top.shape[1], buffers.tops)
        gather(job.side, job.slots[begin:end], 0, job.side.shape[1], buffers.sides)
    else:
        fill(buffers.tops, columns * len(flat[0]), zero(buffers.x))
        for i in range(rows):
            write_edge(buffers.sides + i * len(flat[1]), flat[1])
    return rows, columns


@helper(forceinline=True)
def _load_x(source: Source, rows: np.ndarray, count: int, buffers: Buffers) -> None:
    """A path that all lanes share is kept once, so that it takes a fraction of the cache."""
    if not is_one_row(rows, source.points):
        gather(source.points, rows, 0, count, buffers.x)
    elif count:
        copy(source.points[rows[0]], as_scalars(buffers.shared_x), count)


@helper(forceinline=True)
def _load_weights(source: Source, begin: int, end: int, steps: int, weights: Any) -> None:
    if len(source.step_weights):
        gather(source.step_weights, source.rows[begin:end], 0, steps, weights)


@helper
def _block(grid: Grid, row: int, column: int, grid_rows: int, grid_columns: int, shares_x: bool) -> Block:
    """The block whose first cell is at `row` and `column`."""
    rows = min(grid.block_rows, grid_rows - row)
    columns = min(grid.block_columns, grid_columns - column)
    stride = (columns // PATCH_COLUMNS + 1) * PATCH_COLUMNS
    height = (rows // PATCH_ROWS + 1) * PATCH_ROWS
    return Block(row, column, rows, columns, stride, height, shares_x)


@helper(forceinline=True)
def _static_kernel(
    buffers: Buffers, grid: Grid, program: Program, block: Block, kappa: np.ndarray, slots: np.ndarray, slopes: Any
) -> tuple[Any, Any]:
    """The static kernel on a block, as a plane and a factor on it: evaluated, or else copied from `kappa`."""
    if not grid.given:
        return lift.evaluate(buffers, grid, program, block, slopes)
    for i in range(block.rows + 1):
        first = (block.row + i) * grid.y_points + block.column
        gather(kappa, slots, first, block.columns + 1, buffers.kappa + i * block.stride)
    return buffers.kappa, one(buffers.kappa)


def forward(
    job: Job,
    grid: Grid,
    program: Program,
    marks: tuple[tuple[int, ...], tuple[int, ...]],
    gridded: bool | None,
    out: Results,
    addresses: Buffers,
    thread: int,
    threads: int,
) -> None:
    """Solve every `threads`-th vector of pairs, from number `thread`."""
    buffers = as_pointers(addresses, job.start)
    width = VECTOR_BYTES // job.start.itemsize
    top_size = len(marks[0])
    side_size = len(marks[1])
    flat = flat_edges(splat(buffers.x, job.start[0]), marks)
    float_mode = flush_subnormals(buffers.x)
    loaded = _NOTHING
    for begin in range(thread * width, len(job.slots), threads * width):
        end = min(begin + width, len(job.slots))
        slots = job.slots[begin:end]
        rows, columns = _load(job, buffers, grid, begin, end, loaded, flat)
        loaded = begin
        shares_x = is_one_row(job.x.rows[begin:end], job.x.points)

        corner = first_corner(flat[1], flat)  # k at the last corner of the latest block
        for column in range(0, columns, grid.block_columns):
            # A symmetric grid needs no block below its diagonal. The one on it starts where the last column's ended.
            diagonal_corner = corner
            for row in range(0, column + 1 if grid.mirrored else rows, grid.block_rows):
                block = _block(grid, row, column, rows, columns, shares_x)
                if grid.mirrored and row == column:
                    mirror_tops(buffers, block, diagonal_corner, flat)
                kappa, factor = _static_kernel(buffers, grid, program, block, job.kappa, slots, None)
                traced = grid.traced and row == column
                sweep(buffers, block, kappa, factor, buffers.tops + column * top_size, 0, traced, flat, gridded)
                corner = far_end(read_edge(buffers.sides + (row + block.rows - 1) * side_size, flat[1]), flat)
                if gridded is not None:
                    for i in range(block.rows):
                        first = (row + i) * columns + column
                        scatter(buffers.value + i * block.stride, out.values, slots, first, block.columns)
            if job.stopped[0]:
                return restore_float_mode(buffers.x, float_mode)

        if gridded is None:
            write_edge(buffers.value, corner)
            scatter(buffers.value, out.values, slots, 0, len(corner))
        if len(out.top):
            scatter(buffers.tops, out.top, slots, 0, out.top.shape[1])
            scatter(buffers.sides, out.side, slots, 0, out.side.shape[1])
        if grid.traced:
            scatter(buffers.trace, out.trace, slots, 0, rows)
    return restore_float_mode(buffers.x, float_mode)


@helper
def _load_gradients(d_out: Results, buffers: Buffers, slots: np.ndarray, rows: int, columns: int, flat: Any) -> None:
    top_size = len(flat[0])
    side_size = len(flat[1])
    if len(d_out.top):
        gather(d_out.top, slots, 0, columns * top_size, buffers.d_tops)
        gather(d_out.side, slots, 0, rows * side_size, buffers.d_sides)
    else:
        fill(buffers.d_tops, columns * top_size, zero(buffers.x))
        fill(buffers.d_sides, rows * side_size, zero(buffers.x))


def backward(
    job: Job,
    grid: Grid,
    program: Program,
    marks: tuple[tuple[int, ...], tuple[int, ...]],
    gridded: bool | None,
    d_out: Results,
    d_in: Any,
    addresses: Buffers,
    thread: int,
    threads: int,
) -> None:
    """Add the gradients of the pairs that `forward` gives this thread to `d_in`, the arrays of `tile.Inputs`."""
    buffers = as_pointers(addresses, job.start)
    width = VECTOR_BYTES // job.start.itemsize
    top_size = len(marks[0])
    side_size = len(marks[1])
    flat = flat_edges(splat(buffers.x, job.start[0]), marks)
    float_mode = flush_subnormals(buffers.x)
    loaded = _NOTHING
    for begin in range(thread * width, len(job.slots), threads * width):
        end = min(begin + width, len(job.slots))
        slots = job.slots[begin:end]
        rows, columns = _load(job, buffers, grid, begin, end, loaded, flat)
        loaded = begin
        shares_x = is_one_row(job.x.rows[begin:end], job.x.points)
        _load_gradients(d_out, buffers, slots, rows, columns, flat)
        if gridded is None:
            gather(d_out.values, slots, 0, d_out.values.shape[1], buffers.value)
            d_last_side = buffers.d_sides + (rows - 1) * side_size
            write_edge(d_last_side, far_end_back(buffers.value, read_edge(d_last_side, flat[1]), flat))

        # Go forwards to save the edges that enter each block, then backwards, solving each block again. The turn at
        # the last block does both. One loop serves the two directions, so that the sweep is compiled in only once.
        down = (rows - 1) // grid.block_rows + 1
        across = (columns - 1) // grid.block_columns + 1
        last_block = down * across - 1
        for turn in range(2 * last_block + 1):
            going_back = turn >= last_block
            number = 2 * last_block - turn if going_back else turn
            block_column, block_row = divmod(number, down)
            row = block_row * grid.block_rows
            block = _block(grid, row, block_column * grid.block_columns, rows, columns, shares_x)

            tops = buffers.tops + block.column * top_size
            sides = buffers.sides + block.row * side_size
            saved_tops = buffers.saved_tops + (block_row * columns + block.column) * top_size
            saved_sides = buffers.saved_sides + (block_column * rows + block.row) * side_size
            tops_size = block.columns * top_size
            sides_size = block.rows * side_size
            if turn <= last_block:
                copy(tops, saved_tops, tops_size)
                copy(sides, saved_sides, sides_size)
            if going_back:
                tops = buffers.block_tops
                copy(saved_tops, tops, tops_size)
                copy(saved_sides, sides, sides_size)

            kappa, factor = _static_kernel(buffers, grid, program, block, job.kappa, slots, buffers.slopes)
            sweep(buffers, block, kappa, factor, tops, tops_size if going_back else 0, False, flat, None)
            if going_back:
                if gridded is not None:
                    for i in range(block.rows):
                        first = (block.row + i) * columns + block.column
                        gather(d_out.values, slots, first, block.columns, buffers.value + i * block.stride)
                d_factor = sweep_back(buffers, block, kappa, factor, saved_sides, flat, gridded)
                if grid.given:
                    for i in range(block.rows + 1):
                        first = (block.row + i) * grid.y_points + block.column
                        scatter(buffers.d_kappa + i * block.stride, d_in.kappa, slots, first, block.columns + 1)
                else:
                    lift.pull_back(buffers, grid, program, block, d_factor)
            if job.stopped[0]:
                return restore_float_mode(buffers.x, float_mode)

        # Gradients go on adding up in the buffers for as long as the same paths and parameters stay loaded.
        following = begin + threads * width
        if _changed(job.x.rows, begin, end, following, width):
            scatter(buffers.d_x, d_in.x, job.x.rows[begin:end], 0, (rows + 1) * grid.features)
        if _changed(job.y.rows, begin, end, following, width):
            scatter(buffers.d_y, d_in.y, job.y.rows[begin:end], 0, (columns + 1) * grid.features)
        if _changed(job.batches, begin, end, following, width):
            scatter(buffers.d_parameters, d_in.parameters, job.batches[begin:end], 0, d_in.parameters.shape[1])
        if len(job.top):
            scatter(buffers.d_tops, d_in.top, slots, 0, columns * top_size)
            scatter(buffers.d_sides, d_in.side, slots, 0, rows * side_size)
    return restore_float_mode(buffers.x, float_mode)
