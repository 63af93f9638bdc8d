"""Decides how to solve a tile within bounded memory. Nothing here solves one: `tiling` carries the plans out."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.runtime.memory import require_memory
from gpsig.solvers.tile import BATCH_AXIS, X_AXIS, Y_AXIS, Backend, Tile, TilePaths

_CUDA_BUDGET = 2**31  # bytes
_CUDA_BUDGETS_IN_A_CARD = 16  # a small card gets less
_HOST_BUDGET = 2**26
_LONGEST_UNFUSED = 256  # steps to a block's side when Torch evaluates the static kernel
_SMALL_GRID = 2**20  # cells; a pair with no more always fits
_TEMPORARIES_PER_LEAF = 6  # tensors of a grid's size that Torch makes to evaluate one leaf
_LIVE_EDGE_COPIES = 3  # a block's edges as they enter, as they leave, and joined for the next anti-diagonal

# Lengths are uneven if the shortest, plus the slack, is under this fraction of the longest.
_UNEVEN_FRACTION = 0.75
_UNEVEN_SLACK = 16
_SMALL_TILES_PER_BUDGET = 8  # a tile that fits the budget more often than this costs less to pad than to split


class TilePlan(NamedTuple):
    """What to do with a tile next. The parts of a split tile each get a plan of their own."""

    split_axis: int | None  # the axis to halve the tile along, or None to solve it as it is
    block_steps: int | None  # the most steps to a side of a wavefront's blocks, or None to solve each grid whole
    fused: bool  # whether the back end evaluates the static kernel; otherwise Torch does, and hands it over


def plan_tile(tile: Tile, backend: Backend) -> TilePlan:
    """Whether to split the tile, and whether to solve its grids in blocks."""
    fused = backend.fuses and tile.lift.fusable
    block_steps = _longest_block(tile, backend)
    in_blocks = max(tile.steps) > block_steps
    needed = bytes_needed(tile, backend, block_steps)
    budget = tile_budget(tile.x.points.device)

    axis = None
    # A fused back end skips padding. A wavefront and Torch work through it, so short paths go apart from long ones.
    if in_blocks or (not fused and needed >= budget // _SMALL_TILES_PER_BUDGET):
        axis = _uneven_axis(tile)
    if axis is None and needed > budget and tile.pairs > 1:
        axis = _axis_to_shrink(tile)
    return TilePlan(axis, block_steps if in_blocks else None, fused)


def require_room(job: Tile, backend: Backend) -> None:
    """Refuse a job whose smallest tile, a single pair, cannot fit in memory."""
    rows, columns = job.steps
    if rows * columns <= _SMALL_GRID:
        return
    backend = backend.for_job(job)
    x = TilePaths(job.x.points[:1, :1])
    y = TilePaths(job.y.points[:1, :1])
    pair = job._replace(x=x, y=y, upper=False)
    require_memory(
        bytes_needed(pair, backend, _longest_block(pair, backend)),
        x.points.device,
        f"A pair of paths of {rows + 1:,} and {columns + 1:,} points",
        "Thin the paths, or call under torch.no_grad() if you need no gradient.",
    )


def pairs_at_once(tile: Tile, backend: Backend, dtype: torch.dtype) -> int:
    """How many pairs like the tile's the back end solves in the time of one."""
    longest_diagonal, _ = divide(min(tile.steps), _longest_block(tile, backend))
    return backend.capacity(tile, dtype) // longest_diagonal


def tile_budget(device: torch.device) -> int:
    """The bytes that a tile of more than one pair may take."""
    if device.type != "cuda":
        return _HOST_BUDGET
    return min(_CUDA_BUDGET, torch.cuda.get_device_properties(device).total_memory // _CUDA_BUDGETS_IN_A_CARD)


def _longest_block(tile: Tile, backend: Backend) -> int:
    """The most steps to a side of a grid that is solved in one piece."""
    steps = backend.segment(tile)
    return steps if tile.lift.fusable else min(steps, _LONGEST_UNFUSED)


def divide(steps: int, longest: int) -> tuple[int, int]:
    """The number and size of the fewest equal segments, none over `longest`, that cover `steps`."""
    count = (steps + longest - 1) // longest
    size = (steps + count - 1) // count
    return count, size


def bytes_needed(tile: Tile, backend: Backend, block_steps: int) -> int:
    """An estimate of the most memory that the tile takes, in blocks of at most `block_steps` steps to a side."""
    x_steps, y_steps = tile.steps
    down, rows = divide(x_steps, block_steps)
    across, columns = divide(y_steps, block_steps)
    number_bytes = tile.x.points.element_size()

    block_bytes = backend.workspace(tile, rows, columns)
    if not (backend.fuses and tile.lift.fusable):
        features = tile.x.points.shape[-1]
        temporaries = _TEMPORARIES_PER_LEAF * len(tile.lift.leaves) + features
        block_bytes += (rows + 1) * (columns + 1) * temporaries * number_bytes
    if down * across == 1:
        return tile.pairs * block_bytes

    edge_bytes = (rows + columns) * tile.side_size * number_bytes
    longest_diagonal = min(down, across)
    pair_bytes = longest_diagonal * (block_bytes + _LIVE_EDGE_COPIES * edge_bytes)
    if torch.is_grad_enabled():  # every block's edges are kept for the backward pass
        pair_bytes += down * across * edge_bytes
    return tile.pairs * pair_bytes


def lengths_by_axis(tile: Tile) -> dict[int, Tensor]:
    """For each axis along which lengths may differ, a length for each of its positions."""
    sides = {axis: paths.lengths for axis, paths in ((X_AXIS, tile.x), (Y_AXIS, tile.y)) if paths.lengths is not None}
    by_axis = {axis: lengths.amax(0) for axis, lengths in sides.items() if lengths.shape[1] > 1}
    if sides and tile.shape[BATCH_AXIS] > 1:
        longest_of_each_side = [lengths.amax(1) for lengths in sides.values()]
        by_axis[BATCH_AXIS] = torch.stack(longest_of_each_side).sum(0)
    return by_axis


def _uneven_axis(tile: Tile) -> int | None:
    if not tile.x.points.is_cpu:  # reading lengths would make the host wait for the device
        return None
    for axis, lengths in lengths_by_axis(tile).items():
        if lengths.min() + _UNEVEN_SLACK < _UNEVEN_FRACTION * lengths.max():
            return axis
    return None


def _axis_to_shrink(tile: Tile) -> int:
    """Batches go first, as they have no paths in common. After them, the side with more paths."""
    batches, n, m = tile.shape
    if batches > 1:
        return BATCH_AXIS
    return X_AXIS if n >= m else Y_AXIS
