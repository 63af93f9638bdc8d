"""The forward and adjoint sweeps over one block of cells.

`flat` is the top edge and the side edge of the grid's boundary. Their lengths carry the order and the depth into the
compiled code. `gridded` is True or None, so that the compiler leaves out what it guards.
"""

from typing import Any

from gpsig.runtime.compiling import helper
from gpsig.solvers import edges
from gpsig.solvers.cell import Edge
from gpsig.solvers.cpu.lanes import Memory, Vector, lanewise
from gpsig.solvers.cpu.layout import Block, Buffers
from gpsig.solvers.cpu.moving import copy, fill, zero

Flat = tuple[Edge, Edge]


def _corner_size(flat: Flat) -> int:
    top, side = flat
    return len(side) - len(top)


@lanewise
def flat_edges(start: Vector, marks: tuple[Edge, Edge]) -> Flat:
    top, side = ((start.new(0),) * len(each) for each in marks)
    return top, (start, *side[1:])


@lanewise
def read_edge(source: Memory, like: Edge) -> Edge:
    return source.read(len(like))


@lanewise
def write_edge(target: Memory, edge: Edge) -> None:
    target.write(edge)


@lanewise
def first_corner(side: Edge, flat: Flat) -> Edge:
    return side[: _corner_size(flat)]


@lanewise
def far_end(side: Edge, flat: Flat) -> Edge:
    """k at the lower end of a side edge."""
    return edges.far_end(side, _corner_size(flat))


@lanewise
def far_end_back(d_value: Memory, d_side: Edge, flat: Flat) -> Edge:
    """`d_side` plus the gradient that `far_end` hands back."""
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
def mirror_tops(buffers: Buffers, block: Block, corner: Any, flat: Any) -> None:
    """Give a block on the diagonal of a symmetric grid its sides, from its tops and k at its first `corner`."""
    top_size = len(flat[0])
    for i in range(block.row, block.row + block.rows):
        top = buffers.tops + i * top_size
        side = buffers.sides + i * len(flat[1])
        write_edge(side, corner)
        copy(top, side + len(corner), top_size)
        corner = _past_top(corner, top, flat)


@helper
def sweep(
    buffers: Buffers,
    block: Block,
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
        side = read_edge(edge, flat[1])
        scale = factor * buffers.x_weights[block.row + i]
        rise = below[0] - above[0]  # a cell's increment is the difference of the rises on its two sides
        if traced:
            corner = first_corner(side, flat)
            for j in range(i):
                corner = _past_top(corner, tops + j * top_size, flat)
            buffers.trace[block.row + i] = corner[0]
        for j in range(block.columns):
            left_rise = rise
            rise = below[j + 1] - above[j + 1]
            a = (rise - left_rise) * (scale * y_weights[j])
            side = _advance(a, tops + j * top_size, tops + (tops_stride + j * top_size), side, flat)
            if gridded is not None:
                write_edge(buffers.value + (i * block.stride + j), far_end(side, flat))
        write_edge(edge, side)
        tops = tops + tops_stride


@helper
def sweep_back(buffers: Buffers, block: Block, kappa: Any, factor: Any, sides: Any, flat: Any, gridded: Any) -> Any:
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
        side = read_edge(sides + i * side_size, flat[1])
        rise = below[0] - above[0]
        for j in range(block.columns):
            left_rise = rise
            rise = below[j + 1] - above[j + 1]
            record = buffers.row_sides + j * record_size
            difference = (rise - left_rise) * (x_weight * y_weights[j])
            record[0] = difference
            write_edge(record + 1, side)
            side = _advance_side(difference * factor, tops + j * top_size, side, flat)

        # Right to left, for the gradients.
        d_above = buffers.d_kappa + i * block.stride
        d_below = buffers.d_kappa + (i + 1) * block.stride
        edge = buffers.d_sides + (block.row + i) * side_size
        d_side = read_edge(edge, flat[1])
        d_right = zero(kappa)  # of the double difference in the cell to the right
        d_above[block.stride - 1] = d_right  # a column that may only fill up a patch
        for j in range(block.columns - 1, -1, -1):
            record = buffers.row_sides + j * record_size
            if gridded is not None:
                d_side = far_end_back(buffers.value + (i * block.stride + j), d_side, flat)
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
        write_edge(edge, d_side)
    return d_factor
