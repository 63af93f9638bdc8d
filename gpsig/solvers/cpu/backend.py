"""Hands tiles to the compiled sweeps, with the threads that their work is worth and the buffers that they need."""

import itertools
import math
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpsig.runtime.compiling import compiled
from gpsig.runtime.threads import run_tasks
from gpsig.solvers.cpu import sweeps
from gpsig.solvers.cpu.lanes import VECTOR_BYTES
from gpsig.solvers.cpu.layout import BLOCK, PATCH_COLUMNS, PATCH_ROWS, Buffers, Program, Source, TileArrays, TileSizes
from gpsig.solvers.planning import divide
from gpsig.solvers.tile import (
    X_AXIS,
    Y_AXIS,
    Backend,
    Leaf,
    Operands,
    Solution,
    Tile,
    TilePaths,
    differentiable,
    mirror,
)

# How many of a tensor's leading dimensions tell its batches, its paths or its pairs apart.
_BY_BATCH = 1
_BY_PATH = 2
_BY_PAIR = 3

_NO_ROWS = {size: np.empty((0, 0), f"f{size}") for size in (4, 8)}  # by the bytes in a number
_PAIR_BYTES = 48  # a pair's value, its gradient and its positions; the buffers belong to threads, not to pairs

# Work is counted in cells of one vector at order 4, about 10 ns each.
_BACKWARD_COST = 3  # in forward passes
_WORTH_A_THREAD = 10_000
_BRIEF = 3_000_000  # so little that Ctrl-C can wait for it
_WAVEFRONT_STEP = 30_000  # Python's time between two anti-diagonals
_LOADING_CELLS = 30  # loading a vector of pairs takes as long as so many cells
_BLOCK_MARGIN = 16  # moving a block's points and edges takes as long as so many more rows and columns

# A cell's instructions: for each order and number in a top edge, for each leaf and feature, and in
# the cell that is the unit of work.
_SERIES_INSTRUCTIONS = 2
_LEAF_INSTRUCTIONS = 20
_FEATURE_INSTRUCTIONS = 2
_UNIT_INSTRUCTIONS = 60

_SEGMENT_NUMBERS = 2**16  # steps times features, which bounds a thread's buffers
_SHORTEST_SEGMENT = 32
_LONGEST_SEGMENT = 1024
_SHORT_GRID = 256  # steps; a wavefront never speeds up a grid with no more to a side
_SHORTER_SEGMENTS = (512, 384, 256, 192, 128)
_MOST_SEGMENTS = 64  # along a grid's shorter side, which bounds the checkpoints

_PAGE = 4096  # bytes
_WIDEST_NUMBER = 8

# Each calling thread keeps its memory between calls, as fresh pages cost more than a small job.
_kept = threading.local()


def _forward(tile: Tile) -> Solution:
    job = _job(tile)
    values = np.zeros(tile.values_shape, job.start.dtype)
    top, side = (None if edge is None else np.zeros(edge.shape, values.dtype) for edge in (tile.top, tile.side))
    trace = np.zeros((*tile.shape, tile.steps[0]), values.dtype) if tile.traced else None
    results = Solution(*(_matrix(part, _BY_PAIR, job.start) for part in (values, top, side, trace)))
    _run(sweeps.forward, tile, job, [(results,)] * _count_threads(tile))
    if tile.upper:
        values = values + values.swapaxes(X_AXIS, Y_AXIS)
    return Solution(*map(_as_tensor, (values, top, side, trace)))


def _backward(tile: Tile, gradient: Solution) -> Operands:
    job = _job(tile)
    like = job.start
    d_values = mirror(gradient.values) if tile.upper else gradient.values
    d_out = Solution(*(_matrix(part, _BY_PAIR, like) for part in (d_values, gradient.top, gradient.side, None)))

    # Edges and a given static kernel belong to one pair, so all threads can write to the same gradients.
    d_own = [None if part is None else np.zeros(part.shape, like.dtype) for part in (tile.top, tile.side, tile.kappa)]
    d_own_matrices = [_matrix(part, _BY_PAIR, like) for part in d_own]
    # Pairs have paths and parameters in common, so each thread sums those gradients apart.
    threads = _count_threads(tile, _BACKWARD_COST)
    common = (tile.x.points, tile.y.points, tile.lift.parameters)
    d_x, d_y, d_parameters = (np.zeros((threads, *part.shape), like.dtype) for part in common)

    arguments = []
    for thread in range(threads):
        d_in = Operands(
            _matrix(d_x[thread], _BY_PATH, like),
            _matrix(d_y[thread], _BY_PATH, like),
            _matrix(d_parameters[thread], _BY_BATCH, like),
            *d_own_matrices,
        )
        arguments.append((d_out, d_in))
    _run(sweeps.backward, tile, job, arguments)

    if tile.kappa is not None:
        return Operands(None, None, None, *map(_as_tensor, d_own))
    # The threads' sums are added first to last, so that a result repeats exactly.
    d_common = [sum(part[1:], start=part[0]) for part in (d_x, d_y, d_parameters)]
    return Operands(*map(_as_tensor, (*d_common, *d_own)))


def _run(function: Callable[..., None], tile: Tile, job: TileArrays, arguments: list[tuple[Any, ...]]) -> None:
    """Run `sweeps.forward` or `sweeps.backward`, on one thread for each set of further `arguments`."""
    threads = len(arguments)
    grid = _grid(tile)
    program = _program(tile.lift.leaves if tile.kappa is None else (), tile.lift.terms)
    # A copy, because the compiled code needs the tables aligned.
    tables = None if tile.lift.tables is None else tile.lift.tables.to(tile.x.points.dtype, copy=True).contiguous()
    scheme = (tile.top_size, tile.side_size, tile.gridded)
    sizes = _buffer_sizes(grid, *scheme, job.parameters.shape[1], len(program.leaves), function is sweeps.backward)
    addresses = _allocate(sizes, tables, threads)

    kernel = compiled(function, job.start.dtype, *scheme)
    # A tuple's length is part of its type, and None has a type of its own. So the compiler knows the scheme.
    marks = ((0,) * tile.top_size, (0,) * tile.side_size)
    call = partial(kernel, job, grid, program, marks, tile.gridded or None)
    if not kernel.dispatcher.overloads:
        # Compile on this thread, where Ctrl-C arrives, by starting past the last pair.
        call(*arguments[0], addresses[0], len(job.slots), 1)
    tasks = [partial(call, *arguments[thread], addresses[thread], thread, threads) for thread in range(threads)]
    run_tasks(tasks, _work(tile) < _BRIEF, job.stopped)


def _matrix(numbers: Tensor | np.ndarray | None, leading: int, like: Tensor | np.ndarray) -> Any:
    """A NumPy matrix, with the first `leading` dimensions down its rows. None gives no rows."""
    if numbers is None:
        return _NO_ROWS[like.itemsize]
    if isinstance(numbers, Tensor):
        numbers = np.ascontiguousarray(numbers.numpy(force=True))
    return numbers.reshape(math.prod(numbers.shape[:leading]), -1)


def _as_tensor(array: np.ndarray | None) -> Any:
    return None if array is None else torch.from_numpy(array)


def _job(tile: Tile) -> TileArrays:
    like = tile.x.points
    batches, x_rows, y_rows, slots = _list_pairs(*tile.shape, tile.upper, VECTOR_BYTES // like.element_size())

    def source(paths: TilePaths, rows: np.ndarray) -> Source:
        points = _matrix(paths.points if tile.kappa is None else None, _BY_PATH, like)
        step_weights = _matrix(paths.step_weights, _BY_PATH, like)
        lengths = np.empty(0, np.int64) if paths.lengths is None else paths.lengths.numpy().ravel()
        return Source(rows, points, step_weights, lengths)

    parameters = _matrix(tile.lift.parameters, _BY_BATCH, like)
    return TileArrays(
        x=source(tile.x, x_rows),
        y=source(tile.y, y_rows),
        batches=batches,
        slots=slots,
        parameters=parameters,
        kappa=_matrix(tile.kappa, _BY_PAIR, like),
        top=_matrix(tile.top, _BY_PAIR, like),
        side=_matrix(tile.side, _BY_PAIR, like),
        start=np.full(1, tile.start, parameters.dtype),
        stopped=np.zeros(1, bool),
    )


@lru_cache(8)
def _list_pairs(batches: int, n: int, m: int, upper: bool, width: int) -> tuple[np.ndarray, ...]:
    """Each pair's batch, x path, y path and slot, which is its flat position in `(G, n, m)`.

    A group of `width` paths of y fills a vector, and stays loaded while the paths of x go by.
    """
    width = min(width, m)
    groups = math.ceil(m / width)
    batch, group, i, lane = (part.astype(np.int32) for part in np.ogrid[:batches, :groups, :n, :width])
    j = group * width + lane
    slots = (batch * n + i) * m + j
    wanted = (j < m) & (i < j) if upper else j < m
    wanted = np.broadcast_to(wanted, slots.shape)

    # Full vectors come first. The pairs left over are packed together after them.
    is_full = np.all(wanted, axis=-1)
    slots = np.concatenate([slots[is_full].ravel(), slots[wanted & ~is_full[..., None]]])
    x_rows = slots // m
    pair_batches = x_rows // n
    y_rows = pair_batches * m + slots % m
    return pair_batches, x_rows, y_rows, slots


def _grid(tile: Tile) -> TileSizes:
    x_steps, y_steps = tile.steps
    # A sum or product has several planes to keep in cache.
    most_rows = BLOCK if len(tile.lift.leaves) == 1 else BLOCK // 2
    _, rows = divide(x_steps, most_rows)
    # A trace runs down the diagonals of square blocks.
    _, columns = divide(y_steps, most_rows if tile.traced else BLOCK)
    given = tile.kappa is not None
    return TileSizes(
        x_points=x_steps + 1,
        y_points=y_steps + 1,
        features=0 if given else tile.x.points.shape[-1],
        block_rows=rows,
        block_columns=columns,
        plane=(rows + PATCH_ROWS) * (columns + PATCH_COLUMNS),
        traced=int(tile.traced),
        mirrored=int(tile.mirrored),
        given=int(given),
    )


@lru_cache(64)
def _program(leaves: tuple[Leaf, ...], terms: tuple[tuple[int, ...], ...]) -> Program:
    leaf_rows = [(leaf.profile, leaf.start, leaf.stop) for leaf in leaves]
    term_rows = np.zeros((len(terms), 1 + max(map(len, terms))), np.int64)
    for row, term in zip(term_rows, terms, strict=True):
        row[: 1 + len(term)] = (len(term), *term)
    return Program(np.array(leaf_rows, np.int64).reshape(-1, 3), term_rows)


def _count_threads(tile: Tile, passes: int = 1) -> int:
    """How many threads are worth using for the work of so many forward `passes`."""
    worthwhile = int(passes * _work(tile) / _WORTH_A_THREAD)
    return max(1, min(torch.get_num_threads(), _vectors(tile), worthwhile))


def _segment(tile: Tile) -> int:
    """Steps to a block's side: enough to keep Python's time small, few enough to give every lane a block."""
    features = tile.x.points.shape[-1]
    longest = max(_SHORTEST_SEGMENT, min(_LONGEST_SEGMENT, _SEGMENT_NUMBERS // features))
    if max(tile.steps) <= min(longest, _SHORT_GRID):
        return longest
    shortest = min(tile.steps) // _MOST_SEGMENTS
    shorter = [steps for steps in _SHORTER_SEGMENTS if shortest <= steps < longest]
    return min([longest, *shorter], key=lambda steps: _wavefront_time(tile, steps))


def _wavefront_time(tile: Tile, block_steps: int) -> float:
    x_steps, y_steps = tile.steps
    down, rows = divide(x_steps, block_steps)
    across, columns = divide(y_steps, block_steps)
    diagonals = down + across - 1
    blocks_per_diagonal = tile.pairs * down * across / diagonals
    lanes = torch.get_num_threads() * VECTOR_BYTES // tile.x.points.element_size()
    rounds = diagonals * math.ceil(blocks_per_diagonal / lanes)
    cells = rounds * (rows + _BLOCK_MARGIN) * (columns + _BLOCK_MARGIN)
    return cells * _cell_cost(tile) + (diagonals - 1) * _WAVEFRONT_STEP


def _work(tile: Tile) -> float:
    return _vectors(tile) * (math.prod(tile.steps) + _LOADING_CELLS) * _cell_cost(tile)


def _vectors(tile: Tile) -> int:
    return math.ceil(tile.pairs * tile.x.points.element_size() / VECTOR_BYTES)


def _cell_cost(tile: Tile) -> float:
    instructions = (
        _SERIES_INSTRUCTIONS * tile.order * tile.top_size
        + _LEAF_INSTRUCTIONS * len(tile.lift.leaves)
        + _FEATURE_INSTRUCTIONS * tile.x.points.shape[-1]
    )
    return instructions / _UNIT_INSTRUCTIONS


@lru_cache(64)
def _buffer_sizes(
    grid: TileSizes, top: int, side: int, gridded: bool, parameters: int, leaves: int, backward: bool
) -> Buffers:
    """The size of each buffer, in vectors, for edges of `top` and `side` numbers."""
    forward = Buffers(
        x=(grid.x_points + PATCH_ROWS) * grid.features,
        shared_x=math.ceil((grid.x_points + PATCH_ROWS) * grid.features * _WIDEST_NUMBER / VECTOR_BYTES),
        y=(grid.y_points + PATCH_COLUMNS) * grid.features,
        x_weights=grid.x_points,
        y_weights=grid.y_points,
        parameters=parameters,
        tops=grid.y_points * top,
        sides=grid.x_points * side,
        value=grid.plane if gridded else side - top,
        trace=grid.x_points,
        leaves=leaves * grid.plane,
        kappa=0 if leaves == 1 else grid.plane,  # a lone leaf's own plane serves
    )
    if not backward:
        return forward
    blocks_down = math.ceil((grid.x_points - 1) / grid.block_rows)
    blocks_across = math.ceil((grid.y_points - 1) / grid.block_columns)
    return forward._replace(
        slopes=forward.leaves,
        shape_slopes=forward.leaves,
        saved_tops=blocks_down * forward.tops,
        saved_sides=blocks_across * forward.sides,
        block_tops=(grid.block_rows + 1) * grid.block_columns * top,
        row_sides=grid.block_columns * (side + 1),
        d_kappa=grid.plane,
        d_leaf=forward.kappa,
        d_tops=forward.tops,
        d_sides=forward.sides,
        d_x=forward.x,
        d_y=forward.y,
        d_parameters=parameters,
    )


@lru_cache(64)
def _starts(sizes: Buffers) -> Buffers:
    """Each buffer's offset in bytes. The last field is the tables, which lie elsewhere, and holds the total."""
    return Buffers._make(VECTOR_BYTES * end for end in itertools.accumulate(sizes[:-1], initial=0))


def _allocate(sizes: Buffers, tables: Tensor | None, threads: int) -> list[Buffers]:
    """The addresses of each thread's buffers. They hold until the calling thread allocates again."""
    starts = _starts(sizes)
    *offsets, total = starts
    stride = (math.ceil(total / _PAGE) + 1) * _PAGE  # a spare page keeps threads off each other's cache lines

    needed = threads * stride + _PAGE  # with room to start on a page
    if len(getattr(_kept, "bytes", ())) < needed:
        _kept.bytes = np.empty(needed, np.uint8)
    address = _kept.bytes.ctypes.data
    to_next_page = -address % _PAGE
    memory = _kept.bytes[to_next_page : to_next_page + threads * stride].reshape(threads, stride)
    memory[:, : starts.x_weights] = 0  # x and y, because patches read a little past the last point
    memory[:, starts.d_x : total] = 0  # the gradients that are sums

    tables_address = 0 if tables is None else tables.data_ptr()
    addresses = []
    for thread in range(threads):
        base = address + to_next_page + thread * stride
        own = [base + offset for offset in offsets]
        addresses.append(Buffers._make([*own, tables_address]))
    return addresses


BACKEND = Backend(
    solve=differentiable(_forward, _backward),
    segment=_segment,
    workspace=lambda tile, rows, columns: _PAIR_BYTES * tile.corner_size,
    fuses=True,
    capacity=lambda tile, dtype: VECTOR_BYTES // dtype.itemsize,
)
