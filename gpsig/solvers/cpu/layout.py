"""What the compiled sweeps are handed: a tile's arrays and sizes, its lift's structure, and one thread's buffers.

A plane holds one vector for each pair of a block's points.
"""

from typing import Any, NamedTuple

import numpy as np

BLOCK = 64  # the most steps to a side of the blocks that a grid is swept in, so that one stays in cache
# A patch is the points whose distances are summed in registers together.
PATCH_ROWS = 4
PATCH_COLUMNS = 2
FEATURE_RUN = 32  # features whose gradients are summed together, so that a patch's stay in the first-level cache


class Source(NamedTuple):
    """One side's paths, and which of them each pair takes."""

    rows: np.ndarray
    points: np.ndarray
    step_weights: np.ndarray
    lengths: np.ndarray


class TileArrays(NamedTuple):
    """Every array has a path or a pair in each row, and one that the tile lacks has no rows."""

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


class TileSizes(NamedTuple):
    """Sizes that hold for a whole tile."""

    x_points: int
    y_points: int
    features: int
    block_rows: int
    block_columns: int
    plane: int  # vectors from one leaf's values to the next's
    traced: int
    mirrored: int
    given: int  # whether the static kernel comes from the tile's `kappa`


class Buffers(NamedTuple):
    """A thread's buffers: first their sizes in vectors, then their addresses, then pointers."""

    x: Any
    shared_x: Any  # in place of x, as single numbers, while every lane has the same path
    y: Any
    x_weights: Any  # of the steps
    y_weights: Any
    parameters: Any
    tops: Any
    sides: Any
    value: Any  # k at the last corner or, if the tile is gridded, a plane of k at each cell's
    trace: Any
    leaves: Any  # a plane of values for each leaf, on the current block's points
    kappa: Any  # a plane of the whole static kernel
    # The rest serves the backward pass.
    slopes: Any = 0  # for each leaf, a plane of minus its derivative in the squared distance
    shape_slopes: Any = 0  # and a plane of its derivative in its shape
    saved_tops: Any = 0  # the edges that enter each block
    saved_sides: Any = 0
    block_tops: Any = 0  # the edges that enter each cell of the current block
    row_sides: Any = 0  # for each cell of the current row, its increment and the side that enters it
    d_kappa: Any = 0
    d_leaf: Any = 0
    d_tops: Any = 0
    d_sides: Any = 0
    d_x: Any = 0
    d_y: Any = 0
    d_parameters: Any = 0
    tables: Any = 0  # the lift's tables, the same for all threads


class Program(NamedTuple):
    """A lift's structure, which the compiled code interprets a plane at a time."""

    leaves: Any  # (leaves, 3): profile, start, stop
    terms: Any  # (terms, 1 + leaves): the number of factors, then their leaves


class CellBlock(NamedTuple):
    """The cells of rows `row : row + rows` and columns `column : column + columns`."""

    row: int
    column: int
    rows: int
    columns: int
    stride: int  # a plane's width and height: the block's points, rounded up to whole patches
    height: int
    shares_x: bool
