"""Estimates a tile's running time, to choose its threads and its wavefront's blocks.

Work is counted in cells of one vector at order 4, about 10 ns each.
"""

import math

import torch

from gpsig.solvers.cpu.lanes import VECTOR_BYTES
from gpsig.solvers.planning import divide
from gpsig.solvers.tile import Tile

BACKWARD_COST = 3  # in forward passes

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


def count_threads(tile: Tile, passes: int = 1) -> int:
    """How many threads are worth using for the work of so many forward `passes`."""
    worthwhile = int(passes * _work(tile) / _WORTH_A_THREAD)
    return max(1, min(torch.get_num_threads(), _vectors(tile), worthwhile))


def is_brief(tile: Tile) -> bool:
    return _work(tile) < _BRIEF


def segment(tile: Tile) -> int:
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
