"""Sizes and allocates the buffers that the compiled sweeps work in."""

import itertools
import math
import threading
from functools import lru_cache

import numpy as np
from torch import Tensor

from gpsig.solvers.cpu.lanes import VECTOR_BYTES
from gpsig.solvers.cpu.layout import PATCH_COLUMNS, PATCH_ROWS, Buffers, Grid

_PAGE = 4096  # bytes
_WIDEST_NUMBER = 8

# Each calling thread keeps its memory between calls, as fresh pages cost more than a small job.
_kept = threading.local()


@lru_cache(64)
def sizes(grid: Grid, top: int, side: int, gridded: bool, parameters: int, leaves: int, backward: bool) -> Buffers:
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


def allocate(sizes: Buffers, tables: Tensor | None, threads: int) -> list[Buffers]:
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
