"""One thread's part of a tile: loads a vector's worth of pairs, and sweeps their grids in blocks, forwards and back.

`marks` is two tuples, as long as a top edge and a side edge, and `flat` is those edges of the grid's boundary. Their
lengths carry the order and the depth into the compiled code. `gridded` is True or None, so that the compiler leaves out
what it guards.
"""

from typing import Any

import numpy as np

from gpsig.runtime.compiling import helper
from gpsig.solvers import edges
from gpsig.solvers.cell import Edge
from gpsig.solvers.cpu import lift
from gpsig.solvers.cpu.lanes import (
    VECTOR_BYTES,
    Memory,
    Vector,
    as_pointers,
    as_scalars,
    copy,
    fill,
    flush_subnormals,
    gather,
    is_one_row,
    lanewise,
    one,
    restore_float_mode,
    same,
    scatter,
    splat,
    zero,
)
from gpsig.solvers.cpu.layout import (
    PATCH_COLUMNS,
    PATCH_ROWS,
    Buffers,
    CellBlock,
    Program,
    Source,
    TileArrays,
    TileSizes,
)

Flat = tuple[Edge, Edge]

_NOTHING = -1  # in place of the first pair that is loaded


def _corner_size(flat: Flat) -> int:
    top, side = flat
    return len(side) - len(top)


@lanewise
def _flat_edges(start: Vector, marks: tuple[Edge, Edge]) -> Flat:
    top, side = ((start.new(0),) * len(each) for each in marks)
    return top, (start, *side[1:])


@lanewise
def _read_edge(source: Memory, like: Edge) -> Edge:
    return source.read(len(like))


@lanewise
def _write_edge(target: Memory, edge: Edge) -> None:
    target.write(edge)


@lanewise
def _first_corner(side: Edge, flat: Flat) -> Edge:
    return side[: _corner_size(flat)]


@lanewise
def _far_end(side: Edge, flat: Flat) -> Edge:
    """k at the lower end of a side edge."""
    return edges.far_end(side, _corner_size(flat))


@lanewise
def _far_end_back(d_value: Memory, d_side: Edge, flat: Flat) -> Edge:
    """`d_side` plus the gradient that `_far_end` hands back."""
    return edges.far_end_back(d_value.read(_corner_size(flat)), d_side)


@lanewise
def _past_top(corner: Edge, top: Memory, flat: Flat) -> Edge:
    """k at the right end of a top edge."""
    from_zero = (*(number.new(0) for number in corner), *top.read(len(flat[0])))
    return tuple(number + rise for number, rise in zip(corner, edges.far_end(from_zero, len(corner)), strict=True))


@lanewise
def _advance(a: Vector, above: Memory, below: Memory, side: Edge, flat: Flat) -> Edge:
    top, side = edges.advance(a, above.read(len(flat[0])), side)
    below.write(top)
    return side


@lanewise
def _advance_side(a: Vector, above: Memory, side: Edge, flat: Flat) -> Edge:
    return edges.advance(a, above.read(len(flat[0])), side)[1]


@lanewise
def _retreat(a: Vector, above: Memory, left: Memory, d_top: Memory, d_side: Edge, flat: Flat) -> tuple[Vector, Edge]:
    top_size, side_size = map(len, flat)
    d_a, d_above, d_side = edges.retreat(a, above.read(top_size), left.read(side_size), d_top.read(top_size), d_side)
    d_top.write(d_above)
    return d_a, d_side


@helper
def _mirror_tops(buffers: Buffers, block: CellBlock, corner: Any, flat: Any) -> None:
    """Give a block on the diagonal of a symmetric grid its sides, from its tops and k at its first `corner`."""
    top_size = len(flat[0])
    for i in range(block.row, block.row + block.rows):
        top = buffers.tops + i * top_size
        side = buffers.sides + i * len(flat[1])
        _write_edge(side, corner)
        copy(top, side + len(corner), top_size)
        corner = _past_top(corner, top, flat)


@helper
def _sweep(
    buffers: Buffers,
    block: CellBlock,
    kappa: Any,
    factor: Any,
    tops: Any,
    tops_stride: int,
    traced: bool,
    flat: Any,
    gridded: Any,
) -> None:
    """Carry `tops` down a block, and `buffers.sides` across it, under the static kernel `factor * kappa`.

    The tops that leave a row are written `tops_stride` after those that entered it, so 0 writes over them.
    """
    top_size = len(flat[0])
    side_size = len(flat[1])
    y_weights = buffers.y_weights + block.column
    for i in range(block.rows):
        above = kappa + i * block.stride
        below = kappa + (i + 1) * block.stride
        edge = buffers.sides + (block.row + i) * side_size
        side = _read_edge(edge, flat[1])
        scale = factor * buffers.x_weights[block.row + i]
        rise = below[0] - above[0]  # a cell's increment is the difference of the rises on its two sides
        if traced:
            corner = _first_corner(side, flat)
            for j in range(i):
                corner = _past_top(corner, tops + j * top_size, flat)
            buffers.trace[block.row + i] = corner[0]
        for j in range(block.columns):
            left_rise = rise
            rise = below[j + 1] - above[j + 1]
            a = (rise - left_rise) * (scale * y_weights[j])
            side = _advance(a, tops + j * top_size, tops + (tops_stride + j * top_size), side, flat)
            if gridded is not None:
                _write_edge(buffers.value + (i * block.stride + j), _far_end(side, flat))
        _write_edge(edge, side)
        tops = tops + tops_stride


@helper
def _sweep_back(
    buffers: Buffers, block: CellBlock, kappa: Any, factor: Any, sides: Any, flat: Any, gridded: Any
) -> Any:
    """Carry `buffers.d_tops` up a block and `buffers.d_sides` back across it, from the cells' `buffers.block_tops`.

    Leaves the gradient of `factor * kappa` in `buffers.d_kappa`, and returns that of `factor`.
    """
    top_size = len(flat[0])
    side_size = len(flat[1])
    record_size = side_size + 1  # a cell's increment without the factor, then the side that enters it
    y_weights = buffers.y_weights + block.column
    d_factor = zero(kappa)
    d_tops = buffers.d_tops + block.column * top_size
    # The last row of points starts at zero, and the rows that only fill up patches stay so.
    fill(buffers.d_kappa + block.rows * block.stride, (block.height - block.rows) * block.stride, zero(kappa))
    for i in range(block.rows - 1, -1, -1):
        # Left to right, to record what enters each cell of the row.
        above = kappa + i * block.stride
        below = kappa + (i + 1) * block.stride
        tops = buffers.block_tops + i * block.columns * top_size
        x_weight = buffers.x_weights[block.row + i]
        side = _read_edge(sides + i * side_size, flat[1])
        rise = below[0] - above[0]
        for j in range(block.columns):
            left_rise = rise
            rise = below[j + 1] - above[j + 1]
            record = buffers.row_sides + j * record_size
            difference = (rise - left_rise) * (x_weight * y_weights[j])
            record[0] = difference
            _write_edge(record + 1, side)
            side = _advance_side(difference * factor, tops + j * top_size, side, flat)

        # Right to left, for the gradients.
        d_above = buffers.d_kappa + i * block.stride
        d_below = buffers.d_kappa + (i + 1) * block.stride
        edge = buffers.d_sides + (block.row + i) * side_size
        d_side = _read_edge(edge, flat[1])
        d_right = zero(kappa)  # of the double difference in the cell to the right
        d_above[block.stride - 1] = d_right  # a column that may only fill up a patch
        for j in range(block.columns - 1, -1, -1):
            record = buffers.row_sides + j * record_size
            if gridded is not None:
                d_side = _far_end_back(buffers.value + (i * block.stride + j), d_side, flat)
            d_a, d_side = _retreat(
                record[0] * factor, tops + j * top_size, record + 1, d_tops + j * top_size, d_side, flat
            )
            d_factor = d_factor + d_a * record[0]
            d_difference = d_a * (x_weight * y_weights[j])
            d_fall = d_right - d_difference  # of above - below, on the cell's right side
            d_right = d_difference
            d_above[j + 1] = d_fall
            d_below[j + 1] = d_below[j + 1] - d_fall
        d_above[0] = d_right
        d_below[0] = d_below[0] - d_right
        _write_edge(edge, d_side)
    return d_factor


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
def _load(
    job: TileArrays, buffers: Buffers, grid: TileSizes, begin: int, end: int, loaded: int, flat: Any
) -> tuple[int, int]:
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
            _write_edge(buffers.sides + i * len(flat[1]), flat[1])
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
def _block(grid: TileSizes, row: int, column: int, grid_rows: int, grid_columns: int, shares_x: bool) -> CellBlock:
    """The block whose first cell is at `row` and `column`."""
    rows = min(grid.block_rows, grid_rows - row)
    columns = min(grid.block_columns, grid_columns - column)
    stride = (columns // PATCH_COLUMNS + 1) * PATCH_COLUMNS
    height = (rows // PATCH_ROWS + 1) * PATCH_ROWS
    return CellBlock(row, column, rows, columns, stride, height, shares_x)


@helper(forceinline=True)
def _static_kernel(
    buffers: Buffers,
    grid: TileSizes,
    program: Program,
    block: CellBlock,
    kappa: np.ndarray,
    slots: np.ndarray,
    slopes: Any,
) -> tuple[Any, Any]:
    """The static kernel on a block, as a plane and a factor on it: evaluated, or else copied from `kappa`."""
    if not grid.given:
        return lift.evaluate(buffers, grid, program, block, slopes)
    for i in range(block.rows + 1):
        first = (block.row + i) * grid.y_points + block.column
        gather(kappa, slots, first, block.columns + 1, buffers.kappa + i * block.stride)
    return buffers.kappa, one(buffers.kappa)


def forward(
    job: TileArrays,
    grid: TileSizes,
    program: Program,
    marks: tuple[tuple[int, ...], tuple[int, ...]],
    gridded: bool | None,
    out: Any,
    addresses: Buffers,
    thread: int,
    threads: int,
) -> None:
    """Solve every `threads`-th vector of pairs, from number `thread`, into `out`, the arrays of a `Solution`."""
    buffers = as_pointers(addresses, job.start)
    width = VECTOR_BYTES // job.start.itemsize
    top_size = len(marks[0])
    side_size = len(marks[1])
    flat = _flat_edges(splat(buffers.x, job.start[0]), marks)
    float_mode = flush_subnormals(buffers.x)
    loaded = _NOTHING
    for begin in range(thread * width, len(job.slots), threads * width):
        end = min(begin + width, len(job.slots))
        slots = job.slots[begin:end]
        rows, columns = _load(job, buffers, grid, begin, end, loaded, flat)
        loaded = begin
        shares_x = is_one_row(job.x.rows[begin:end], job.x.points)

        corner = _first_corner(flat[1], flat)  # k at the last corner of the latest block
        for column in range(0, columns, grid.block_columns):
            # A symmetric grid needs no block below its diagonal. The one on it starts where the last column's ended.
            diagonal_corner = corner
            for row in range(0, column + 1 if grid.mirrored else rows, grid.block_rows):
                block = _block(grid, row, column, rows, columns, shares_x)
                if grid.mirrored and row == column:
                    _mirror_tops(buffers, block, diagonal_corner, flat)
                kappa, factor = _static_kernel(buffers, grid, program, block, job.kappa, slots, None)
                traced = grid.traced and row == column
                _sweep(buffers, block, kappa, factor, buffers.tops + column * top_size, 0, traced, flat, gridded)
                corner = _far_end(_read_edge(buffers.sides + (row + block.rows - 1) * side_size, flat[1]), flat)
                if gridded is not None:
                    for i in range(block.rows):
                        first = (row + i) * columns + column
                        scatter(buffers.value + i * block.stride, out.values, slots, first, block.columns)
            if job.stopped[0]:
                return restore_float_mode(buffers.x, float_mode)

        if gridded is None:
            _write_edge(buffers.value, corner)
            scatter(buffers.value, out.values, slots, 0, len(corner))
        if len(out.top):
            scatter(buffers.tops, out.top, slots, 0, out.top.shape[1])
            scatter(buffers.sides, out.side, slots, 0, out.side.shape[1])
        if grid.traced:
            scatter(buffers.trace, out.trace, slots, 0, rows)
    return restore_float_mode(buffers.x, float_mode)


@helper
def _load_gradients(d_out: Any, buffers: Buffers, slots: np.ndarray, rows: int, columns: int, flat: Any) -> None:
    top_size = len(flat[0])
    side_size = len(flat[1])
    if len(d_out.top):
        gather(d_out.top, slots, 0, columns * top_size, buffers.d_tops)
        gather(d_out.side, slots, 0, rows * side_size, buffers.d_sides)
    else:
        fill(buffers.d_tops, columns * top_size, zero(buffers.x))
        fill(buffers.d_sides, rows * side_size, zero(buffers.x))


def backward(
    job: TileArrays,
    grid: TileSizes,
    program: Program,
    marks: tuple[tuple[int, ...], tuple[int, ...]],
    gridded: bool | None,
    d_out: Any,
    d_in: Any,
    addresses: Buffers,
    thread: int,
    threads: int,
) -> None:
    """Add the gradients of the pairs that `forward` gives this thread to `d_in`, the arrays of `tile.Operands`."""
    buffers = as_pointers(addresses, job.start)
    width = VECTOR_BYTES // job.start.itemsize
    top_size = len(marks[0])
    side_size = len(marks[1])
    flat = _flat_edges(splat(buffers.x, job.start[0]), marks)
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
            _write_edge(d_last_side, _far_end_back(buffers.value, _read_edge(d_last_side, flat[1]), flat))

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
            _sweep(buffers, block, kappa, factor, tops, tops_size if going_back else 0, False, flat, None)
            if going_back:
                if gridded is not None:
                    for i in range(block.rows):
                        first = (block.row + i) * columns + block.column
                        gather(d_out.values, slots, first, block.columns, buffers.value + i * block.stride)
                d_factor = _sweep_back(buffers, block, kappa, factor, saved_sides, flat, gridded)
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
