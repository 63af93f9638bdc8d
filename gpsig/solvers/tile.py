"""What every back end takes and returns.

A tile is G batches of n x m pairs of paths. The paths have L and M points of F features, so a pair
is a grid of (L - 1) x (M - 1) cells, with x down the rows. N is the order. With a depth, an edge has
more numbers than N or N + 1: see `edges`.
"""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpsig.runtime.autograd import first_order_only
from gpsig.solvers.edges import side_slots, top_slots

# The axes of a tile's shape, (G, n, m).
BATCH_AXIS = 0
X_AXIS = 1
Y_AXIS = 2
TILE_AXES = (BATCH_AXIS, X_AXIS, Y_AXIS)


class Profile(IntEnum):
    """A function of s, the squared distance between two points' features, with r = √s."""

    INNER = 0  # the features' inner product, in place of any distance
    GAUSSIAN = 1  # exp(-s)
    RATIONAL = 2  # (1 + s) ** -shape
    MATERN_12 = 3  # exp(-r)
    MATERN_32 = 4  # (1 + r) exp(-r)
    MATERN_52 = 5  # (1 + r + s / 3) exp(-r)
    TABLE = 6  # read from `Lift.tables[choice]`, which was built for `shape`
    CUSTOM = 7  # `Leaf.function(u, v, choice)`, which only Torch can run


class Leaf(NamedTuple):
    """A profile of the features `start:stop`."""

    profile: Profile
    start: int
    stop: int
    function: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None


class Lift(NamedTuple):
    """A static kernel as a weighted sum of products of leaves."""

    leaves: tuple[Leaf, ...]
    terms: tuple[tuple[int, ...], ...]  # the leaves that each product multiplies
    parameters: Tensor  # (G, terms + 2 * leaves): each term's weight, then each leaf's shape and choice
    tables: Tensor | None = None  # (choices, PLANES, PIECES, TERMS), see `table`

    @property
    def fusable(self) -> bool:
        """Whether compiled code can evaluate it."""
        return all(leaf.function is None for leaf in self.leaves)

    def repeated(self, count: int) -> "Lift":
        """The lift with each batch's parameters `count` times in a row."""
        batches, columns = self.parameters.shape
        parameters = self.parameters.unsqueeze(1).expand(batches, count, columns).reshape(-1, columns)
        return Lift(self.leaves, self.terms, parameters, self.tables)

    def scaled(self, factor: float) -> "Lift":
        """The static kernel times `factor`."""
        weights, rest = self.parameters.tensor_split([len(self.terms)], 1)
        return self._replace(parameters=torch.cat([weights * factor, rest], 1))

    def shape_and_choice(self, leaf: int) -> tuple[Tensor, Tensor]:
        column = len(self.terms) + 2 * leaf
        return self.parameters[:, column], self.parameters[:, column + 1].detach().long()


class TilePaths(NamedTuple):
    """One side of a tile."""

    points: Tensor  # (G, n, L, F), with L >= 2
    step_weights: Tensor | None = None  # (G, n, L - 1): a factor on each step's increment
    lengths: Tensor | None = None  # (G, n), at least 2: later points are repeats that may be skipped

    @property
    def true_lengths(self) -> Tensor:
        if self.lengths is not None:
            return self.lengths
        batches, n, length, _ = self.points.shape
        return self.points.new_full((batches, n), length, dtype=torch.long)

    def map(self, function: Callable[[Tensor], Tensor]) -> "TilePaths":
        """The paths with `function` applied to each tensor that they have."""
        points = function(self.points)
        step_weights = None if self.step_weights is None else function(self.step_weights)
        lengths = None if self.lengths is None else function(self.lengths)
        return TilePaths(points, step_weights, lengths)


class Tile(NamedTuple):
    """Pairs to solve. With `top` and `side` they are blocks of larger grids, and lengths are None."""

    x: TilePaths
    y: TilePaths
    lift: Lift
    order: int
    upper: bool = False  # solve only the pairs i < j; their values are mirrored, and the rest is 0
    start: float = 1.0  # k on the grid's boundary; every result is proportional to it
    traced: bool = False  # also return k down the grid's diagonal; needs x and y of equal lengths
    mirrored: bool = False  # each pair is a path and itself, so a back end may solve only half of its grid
    top: Tensor | None = None  # (G, n, m, M - 1, N): derivatives 1..N along the top of each first-row cell
    side: Tensor | None = None  # (G, n, m, L - 1, N + 1): derivatives 0..N down the left of each first-column cell
    kappa: Tensor | None = None  # (G, n, m, L, M): the static kernel, given in place of the lift
    depth: int | None = None  # keep the levels 0 to `depth` apart, and drop the rest; at least the order; no trace
    gridded: bool = False  # return k at every cell's last corner; needs no `lengths`, `upper`, `mirrored` or `depth`

    @property
    def top_size(self) -> int:
        """The numbers in one cell's top edge."""
        return len(top_slots(self.order, self.depth))

    @property
    def side_size(self) -> int:
        return len(side_slots(self.order, self.depth))

    @property
    def corner_size(self) -> int:
        """The numbers that k has at one point."""
        return 1 if self.depth is None else self.depth + 1

    @property
    def values_shape(self) -> tuple[int, ...]:
        """That of its solution's values: `(G, n, m)`, and then a grid of `(L - 1, M - 1)` or `depth + 1` levels."""
        if self.gridded:
            return (*self.shape, *self.steps)
        return self.shape if self.depth is None else (*self.shape, self.corner_size)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.x.points.shape[0], self.x.points.shape[1], self.y.points.shape[1]

    @property
    def steps(self) -> tuple[int, int]:
        return self.x.points.shape[2] - 1, self.y.points.shape[2] - 1

    @property
    def pairs(self) -> int:
        batches, n, m = self.shape
        return batches * (n * (n - 1) // 2 if self.upper else n * m)

    @property
    def needs_gradients(self) -> bool:
        """Whether a backward pass may follow. An unfused lift may have parameters that the tile does not show."""
        own = (self.x.points, self.y.points, self.lift.parameters)
        return torch.is_grad_enabled() and (not self.lift.fusable or any(part.requires_grad for part in own))

    def to(self, dtype: torch.dtype) -> "Tile":
        """The tile with its points and its parameters in `dtype`."""
        if self.x.points.dtype == self.y.points.dtype == self.lift.parameters.dtype == dtype:
            return self
        x = self.x._replace(points=self.x.points.to(dtype))
        y = x if self.y is self.x else self.y._replace(points=self.y.points.to(dtype))
        return self._replace(x=x, y=y, lift=self.lift._replace(parameters=self.lift.parameters.to(dtype)))


def mirror(upper: Tensor) -> Tensor:
    """The values of an `upper` tile's pairs, or their gradients, plus their mirror images."""
    return upper + upper.transpose(X_AXIS, Y_AXIS)


class Solution(NamedTuple):
    """A solved tile. Edges are returned only if the tile had them."""

    values: Tensor  # k at the grid's last corner, or at every cell's: see `Tile.values_shape`
    top: Tensor | None = None  # the edges that leave the last row
    side: Tensor | None = None  # the edges that leave the last column
    trace: Tensor | None = None  # (G, n, m, L - 1): k at corner (i, i); past a path's length, 0 or its last value


class Operands(NamedTuple):
    """The differentiable parts of a tile, or their gradients."""

    x: Tensor | None
    y: Tensor | None
    parameters: Tensor | None
    top: Tensor | None
    side: Tensor | None
    kappa: Tensor | None


Solver = Callable[[Tile], Solution]
Adjoint = Callable[[Tile, Solution], Operands]  # from a tile and its solution's gradients to its operands' gradients


class Backend(NamedTuple):
    """A way to solve tiles, with what the planner must know to size them."""

    solve: Solver  # differentiable
    segment: Callable[[Tile], int]  # the most steps a side should have; longer grids go on a wavefront
    workspace: Callable[[Tile, int, int], int]  # bytes for each pair of so many rows and columns
    fuses: bool  # whether it evaluates lifts itself, and keeps nothing but the tile for the backward pass
    # How many pairs, or blocks of pairs, like the tile's it solves in the time of one, in this dtype.
    capacity: Callable[[Tile, torch.dtype], int] = lambda tile, dtype: 1
    delegate: Callable[[Tile], "Backend"] | None = None  # another back end for a whole job, chosen before it is tiled

    def for_job(self, job: Tile) -> "Backend":
        return self if self.delegate is None else self.delegate(job)


def differentiable(forward: Solver, backward: Adjoint) -> Solver:
    """A solver that runs `forward`, and takes its gradients from `backward`."""

    def solve(tile: Tile) -> Solution:
        operands = Operands(tile.x.points, tile.y.points, tile.lift.parameters, tile.top, tile.side, tile.kappa)
        if not (torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in operands)):
            return forward(tile)
        # The tile goes without its tensors, so that a checkpoint around this call can free them.
        bare_tile = _with_operands(tile, (None,) * len(operands))
        return Solution(*_Solve.apply(forward, backward, bare_tile, *operands))

    return solve


def _with_operands(tile: Tile, operands: tuple[Any, ...]) -> Tile:
    x, y, parameters, top, side, kappa = operands
    return tile._replace(
        x=tile.x._replace(points=x),
        y=tile.y._replace(points=y),
        lift=tile.lift._replace(parameters=parameters),
        top=top,
        side=side,
        kappa=kappa,
    )


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, forward: Solver, backward: Adjoint, bare_tile: Tile, *operands: Any
    ) -> tuple[Tensor | None, ...]:
        ctx.adjoint = backward
        ctx.bare_tile = bare_tile
        # An edge that is not used needs zeros for its gradient. A trace does not.
        ctx.set_materialize_grads(Operands(*operands).top is not None)
        ctx.save_for_backward(*operands)
        solution = forward(_with_operands(bare_tile, operands))
        if solution.trace is not None:
            ctx.mark_non_differentiable(solution.trace)
        return tuple(solution)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        if gradients[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        tile = _with_operands(ctx.bare_tile, ctx.saved_tensors)
        return None, None, None, *ctx.adjoint(tile, Solution(*gradients))
