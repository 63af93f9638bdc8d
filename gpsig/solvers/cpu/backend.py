"""Hands tiles to the compiled sweeps."""

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpsig.runtime.compiling import compiled
from gpsig.runtime.threads import run_tasks
from gpsig.solvers.autograd import differentiable
from gpsig.solvers.cpu import costs, pairs, scratch
from gpsig.solvers.cpu.lanes import VECTOR_BYTES
from gpsig.solvers.cpu.layout import BLOCK, PATCH_COLUMNS, PATCH_ROWS, Grid, Program
from gpsig.solvers.planning import divide
from gpsig.solvers.tile import X_AXIS, Y_AXIS, Backend, Inputs, Leaf, Solution, Tile, TilePaths, mirror

# How many of a tensor's leading dimensions tell its batches, its paths or its pairs apart.
_BY_BATCH = 1
_BY_PATH = 2
_BY_PAIR = 3

_NO_ROWS = {size: np.empty((0, 0), f"f{size}") for size in (4, 8)}  # by the bytes in a number
_PAIR_BYTES = 48  # a pair's value, its gradient and its positions; the buffers belong to threads, not to pairs


def _forward(tile: Tile) -> Solution:
    job = _job(tile)
    values = np.zeros(tile.values_shape, job.start.dtype)
    trace_shape = (*tile.shape, tile.steps[0]) if tile.traced else None
    shapes = (_shape_of(tile.top), _shape_of(tile.side), trace_shape)
    rest = [None if shape is None else np.zeros(shape, values.dtype) for shape in shapes]
    results = pairs.Results(*(_matrix(part, _BY_PAIR, job.start) for part in (values, *rest)))
    _run(pairs.forward, tile, job, [(results,)] * costs.count_threads(tile))
    if tile.upper:
        values = values + values.swapaxes(X_AXIS, Y_AXIS)
    return Solution(*map(_as_tensor, (values, *rest)))


def _backward(tile: Tile, gradient: Solution) -> Inputs:
    job = _job(tile)
    like = job.start
    d_values = mirror(gradient.values) if tile.upper else gradient.values
    d_out = pairs.Results(*(_matrix(part, _BY_PAIR, like) for part in (d_values, gradient.top, gradient.side, None)))

    # Edges and a given static kernel belong to one pair, so all threads can write to the same gradients.
    d_own = [None if part is None else np.zeros(part.shape, like.dtype) for part in (tile.top, tile.side, tile.kappa)]
    d_own_matrices = [_matrix(part, _BY_PAIR, like) for part in d_own]
    # Pairs have paths and parameters in common, so each thread sums those gradients apart.
    threads = costs.count_threads(tile, costs.BACKWARD_COST)
    common = (tile.x.points, tile.y.points, tile.lift.parameters)
    d_x, d_y, d_parameters = (np.zeros((threads, *part.shape), like.dtype) for part in common)

    arguments = []
    for thread in range(threads):
        d_in = Inputs(
            _matrix(d_x[thread], _BY_PATH, like),
            _matrix(d_y[thread], _BY_PATH, like),
            _matrix(d_parameters[thread], _BY_BATCH, like),
            *d_own_matrices,
        )
        arguments.append((d_out, d_in))
    _run(pairs.backward, tile, job, arguments)

    if tile.kappa is not None:
        return Inputs(None, None, None, *map(_as_tensor, d_own))
    # The threads' sums are added first to last, so that a result repeats exactly.
    d_common = [sum(part[1:], start=part[0]) for part in (d_x, d_y, d_parameters)]
    return Inputs(*map(_as_tensor, (*d_common, *d_own)))


def _run(function: Callable[..., None], tile: Tile, job: pairs.Job, arguments: list[tuple[Any, ...]]) -> None:
    """Run `pairs.forward` or `pairs.backward`, on one thread for each set of further `arguments`."""
    threads = len(arguments)
    grid = _grid(tile)
    program = _program(tile.lift.leaves if tile.kappa is None else (), tile.lift.terms)
    # A copy, because the compiled code needs the tables aligned.
    tables = None if tile.lift.tables is None else tile.lift.tables.to(tile.x.points.dtype, copy=True).contiguous()
    scheme = (tile.top_size, tile.side_size, tile.gridded)
    sizes = scratch.sizes(grid, *scheme, job.parameters.shape[1], len(program.leaves), function is pairs.backward)
    addresses = scratch.allocate(sizes, tables, threads)

    kernel = compiled(function, job.start.dtype, *scheme)
    # A tuple's length is part of its type, and None has a type of its own. So the compiler knows the scheme.
    marks = ((0,) * tile.top_size, (0,) * tile.side_size)
    call = partial(kernel, job, grid, program, marks, tile.gridded or None)
    if not kernel.dispatcher.overloads:
        # Compile on this thread, where Ctrl-C arrives, by starting past the last pair.
        call(*arguments[0], addresses[0], len(job.slots), 1)
    tasks = [partial(call, *arguments[thread], addresses[thread], thread, threads) for thread in range(threads)]
    run_tasks(tasks, costs.is_brief(tile), job.stopped)


def _matrix(numbers: Tensor | np.ndarray | None, leading: int, like: Tensor | np.ndarray) -> Any:
    """A NumPy matrix, with the first `leading` dimensions down its rows. None gives no rows."""
    if numbers is None:
        return _NO_ROWS[like.itemsize]
    if isinstance(numbers, Tensor):
        numbers = np.ascontiguousarray(numbers.numpy(force=True))
    return numbers.reshape(math.prod(numbers.shape[:leading]), -1)


def _shape_of(tensor: Tensor | None) -> tuple[int, ...] | None:
    return None if tensor is None else tensor.shape


def _as_tensor(array: np.ndarray | None) -> Any:
    return None if array is None else torch.from_numpy(array)


def _job(tile: Tile) -> pairs.Job:
    like = tile.x.points
    batches, x_rows, y_rows, slots = _list_pairs(*tile.shape, tile.upper, VECTOR_BYTES // like.element_size())

    def source(paths: TilePaths, rows: np.ndarray) -> pairs.Source:
        points = _matrix(paths.points if tile.kappa is None else None, _BY_PATH, like)
        step_weights = _matrix(paths.step_weights, _BY_PATH, like)
        lengths = np.empty(0, np.int64) if paths.lengths is None else paths.lengths.numpy().ravel()
        return pairs.Source(rows, points, step_weights, lengths)

    parameters = _matrix(tile.lift.parameters, _BY_BATCH, like)
    return pairs.Job(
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


def _grid(tile: Tile) -> Grid:
    x_steps, y_steps = tile.steps
    # A sum or product has several planes to keep in cache.
    most_rows = BLOCK if len(tile.lift.leaves) == 1 else BLOCK // 2
    _, rows = divide(x_steps, most_rows)
    # A trace runs down the diagonals of square blocks.
    _, columns = divide(y_steps, most_rows if tile.traced else BLOCK)
    given = tile.kappa is not None
    return Grid(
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


BACKEND = Backend(
    solve=differentiable(_forward, _backward),
    segment=costs.segment,
    workspace=lambda tile, rows, columns: _PAIR_BYTES * tile.corner_size,
    fuses=True,
    capacity=lambda tile, dtype: VECTOR_BYTES // dtype.itemsize,
)
