"""Folds any batch axes into a tile's three, which are G batches of n x m pairs, and unfolds the result."""

import math
from collections.abc import Sequence

from torch import Tensor

from gpsig.solvers.tile import TILE_AXES

# The two sides.
X = 0
Y = 1


class BatchLayout:
    """Where each batch axis goes.

    An axis that both sides have is part of G. One that only x has joins x's n paths, and likewise for y, so that
    broadcasting copies no path.

    Args:
        x_shape: `(..., n)`, the shape of x before its length and its channels.
        y_shape: `(..., m)`, likewise.
    """

    def __init__(self, x_shape: Sequence[int], y_shape: Sequence[int]) -> None:
        self.rank = max(len(x_shape), len(y_shape)) - 1  # the number of batch axes
        x_shape = _with_leading_ones(x_shape, self.rank + 1)
        y_shape = _with_leading_ones(y_shape, self.rank + 1)
        self.shapes = (x_shape, y_shape)
        axes = range(self.rank)
        self.shared_axes = [axis for axis in axes if x_shape[axis] == y_shape[axis]]
        self.x_axes = [axis for axis in axes if x_shape[axis] > y_shape[axis]]
        self.y_axes = [axis for axis in axes if x_shape[axis] < y_shape[axis]]
        self.batches = math.prod(x_shape[axis] for axis in self.shared_axes)

    def fold(self, tensor: Tensor, side: int, *, trailing: int = 0) -> Tensor:
        """A tensor with an entry for each path of side `X` or `Y`, as `(G, paths)` and then its `trailing` axes."""
        entry_shape = tensor.shape[tensor.ndim - trailing :]
        permutation = [*self.shared_axes, *self.x_axes, *self.y_axes]
        if permutation != sorted(permutation):
            tensor = tensor.reshape(*self.shapes[side], *entry_shape).movedim(permutation, list(range(self.rank)))
        return tensor.reshape(self.batches, -1, *entry_shape)

    def fold_parameters(self, parameters: Tensor) -> Tensor:
        """A lift's `(..., count)` parameters as `(G, count)`. Both sides have every axis of the kernel's batch."""
        shared_shape = [min(self.shapes[X][axis], self.shapes[Y][axis]) for axis in range(self.rank)]
        return parameters.expand(*shared_shape, -1).reshape(self.batches, -1)

    def unfold(self, values: Tensor) -> Tensor:
        """A tile's values as `(..., n, m)`, and then each pair's own axes."""
        x_sizes = [self.shapes[X][axis] for axis in (*self.shared_axes, *self.x_axes, -1)]
        y_sizes = [self.shapes[Y][axis] for axis in (*self.y_axes, -1)]
        row_axis = self.rank
        column_axis = self.rank + 1
        destinations = [*self.shared_axes, *self.x_axes, row_axis, *self.y_axes, column_axis]
        own_sizes = values.shape[len(TILE_AXES) :]
        return values.reshape(*x_sizes, *y_sizes, *own_sizes).movedim(list(range(len(destinations))), destinations)


def _with_leading_ones(shape: Sequence[int], size: int) -> tuple[int, ...]:
    return (1,) * (size - len(shape)) + tuple(shape)
