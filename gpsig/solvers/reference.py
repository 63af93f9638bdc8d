"""The scheme in plain Torch, for any device. Autograd supplies its gradients.

c[n, m] is k's derivative at a cell's first corner, n times along the row and m times down the
column. The PDE gives c[n, m] = a c[n - 1, m - 1]; the edges that enter give c[n, 0] and c[0, m].
With a depth, each has a leading axis of levels, and the product with `a` raises them by one.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpsig.solvers.edges import Slots, side_slots, top_slots
from gpsig.solvers.tile import Backend, Solution, Tile, mirror

_SEGMENT = 256
_NUMBERS_WITHOUT_GRADIENTS = 3  # for each cell: the static kernel, its differences and its double differences


def _taylor(derivatives: Sequence[Tensor], first: int = 0) -> Tensor:
    """One step along an edge, from its derivatives of order `first` and up."""
    return torch.stack([value / math.factorial(n) for n, value in enumerate(derivatives, first)]).sum(0)


def _solve_row(
    a: Tensor, top: Sequence[Tensor], side: Sequence[Tensor], times: Callable[[Tensor, Tensor], Tensor]
) -> tuple[list[Tensor], list[Tensor]]:
    """A row of cells: the edges that leave below, and the side edges from the first that enters to the last."""
    lines = []  # lines[m][n] is c[n, m] of every cell in the row
    sides = []
    along = list(top)  # c[1:, m]
    for entering in side:
        # c[0, m] changes from one cell to the next by terms that line m - 1 fixes: a prefix sum.
        running = torch.cat([entering[..., None], _taylor(along, 1)], -1).cumsum(-1)
        line = [running[..., :-1], *along]
        lines.append(line)
        sides.append(running)
        along = [times(a, value) for value in line[:-1]]
    below = [_taylor([line[n] for line in lines]) for n in range(1, len(side))]
    return below, sides


def boundary(tile: Tile, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """The top and side edges of a grid's boundary, on which k is constant."""
    points = tile.x.points
    side = points.new_zeros(*tile.shape, rows, tile.side_size)
    side[..., 0] = tile.start
    return points.new_zeros(*tile.shape, columns, tile.top_size), side


def solve(tile: Tile) -> Solution:
    """Solve a tile that has its `kappa`, a row of cells at a time."""
    assert tile.kappa is not None
    a = tile.kappa.diff(dim=-2).diff(dim=-1)
    if tile.x.step_weights is not None:
        a = a * tile.x.step_weights[:, :, None, :, None]
    if tile.y.step_weights is not None:
        a = a * tile.y.step_weights[:, None, :, None, :]
    if tile.top is None or tile.side is None:
        tops, sides = boundary(tile, *tile.steps)
    else:
        tops, sides = tile.top, tile.side

    times = torch.mul if tile.depth is None else _raise_levels
    layouts = (top_slots(tile.order, tile.depth), side_slots(tile.order, tile.depth))
    if tile.depth is not None:
        tops, sides = map(_by_level, (tops, sides), layouts)

    top = list(tops.unbind(-1))
    rights = []
    trace = []
    corners = []
    for i, (row, side) in enumerate(zip(a.unbind(-2), sides.unbind(-2), strict=True)):
        top, row_sides = _solve_row(row, top, side.unbind(-1), times)
        right = [derivative[..., -1] for derivative in row_sides]
        rights.append(torch.stack(right, -1))
        if tile.traced:
            trace.append(row_sides[0][..., i].detach())
        if tile.gridded:
            corners.append(_taylor(row_sides)[..., 1:])

    values = torch.stack(corners, -2) if tile.gridded else _taylor(right)
    if tile.upper:
        values = values.triu(1)
    if tile.depth is not None:
        values = values.movedim(0, -1)
    solution = Solution(mirror(values) if tile.upper else values, trace=torch.stack(trace, -1) if tile.traced else None)
    if tile.top is None:
        return solution
    tops = torch.stack(top, -1)
    sides = torch.stack(rights, -2)
    if tile.depth is not None:
        tops, sides = map(_as_stored, (tops, sides), layouts)
    return solution._replace(top=tops, side=sides)


def _raise_levels(a: Tensor, by_level: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(by_level[:1]), a * by_level[:-1]])


def _by_level(edges: Tensor, slots: Slots) -> Tensor:
    """Stored edges `(..., numbers)` as `(levels, ..., derivatives)`."""
    first, last = slots[0], slots[-1]
    spread = edges.new_zeros(last.level + 1, *edges.shape[:-1], last.derivative - first.derivative + 1)
    for (derivative, level), number in zip(slots, edges.unbind(-1), strict=True):
        spread[level, ..., derivative - first.derivative] = number
    return spread


def _as_stored(by_level: Tensor, slots: Slots) -> Tensor:
    """Undo `_by_level`."""
    return torch.stack([by_level[level, ..., derivative - slots[0].derivative] for derivative, level in slots], -1)


def _workspace(tile: Tile, rows: int, columns: int) -> int:
    """Bytes for each pair. Autograd keeps every c[n, m] of every cell."""
    kept_for_each_cell = (
        tile.corner_size * (tile.order + 2) ** 2 if torch.is_grad_enabled() else _NUMBERS_WITHOUT_GRADIENTS
    )
    return (rows + 1) * (columns + 1) * kept_for_each_cell * tile.x.points.element_size()


BACKEND = Backend(solve, lambda tile: _SEGMENT, _workspace, fuses=False)
