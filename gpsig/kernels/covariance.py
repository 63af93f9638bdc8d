"""From padded paths to their signature kernel: the route that the functions and the kernel class share."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpsig.data.paths import PaddedPaths, pad_paths
from gpsig.errors import NumericalError
from gpsig.kernels.checks import check_finite, common_device, require_room_for_result, result_shape
from gpsig.kernels.lifts import StaticKernel, check_static_kernel, read_lift
from gpsig.runtime.memo import Memo
from gpsig.runtime.options import check_integer
from gpsig.runtime.postponing import passes
from gpsig.runtime.precision import without_autocast
from gpsig.solvers.accuracy import Solved, solve_accurately
from gpsig.solvers.backends import choose_backend
from gpsig.solvers.conditioning import SolveOptions
from gpsig.solvers.levels import solve_levels
from gpsig.solvers.tile import TILE_AXES, Tile, TilePaths

HIGHEST_ORDER = 12
HIGHEST_DEPTH = 12
# Finding the paths' padding, and sorting them by length, takes as long as solving about so many cells.
PADDING_SEARCH_ON_CPU = 2**13
PADDING_SEARCH_ON_DEVICE = 2**26

FEWEST_POINTS = 2  # in a tile's path, so that every pair has a cell
SIDE_NAMES = ("x", "y")

# The two sides.
X = 0
Y = 1


class KernelSpec(NamedTuple):
    """Which signature kernel to compute, and how. The first four are as in `signature_kernel`."""

    static_kernel: StaticKernel | None
    order: int | None
    normalize: bool
    backend: str | None = None
    memo: Memo | None = None  # keeps what is learned about x from one call to the next
    depth: int | None = None  # keeps the levels up to this one apart, as in `signature_levels`, on a new first axis
    fade_hidden: bool = False  # whether normalised levels take a path that rounding hides as constant, or refuse it

    @property
    def level_axes(self) -> tuple[int, ...]:
        """What comes before a result's other axes."""
        return () if self.depth is None else (self.depth + 1,)

    @property
    def kernel_batch(self) -> torch.Size:
        """The static kernel's batch shape."""
        return torch.Size(getattr(self.static_kernel, "batch_shape", ()))


def check_order(order: int) -> int:
    """`order` as an int, if the solvers take it."""
    return check_integer("order", order, least=1, most=HIGHEST_ORDER)


def check_depth(depth: int) -> int:
    """`depth` as an int, if the solvers take it."""
    return check_integer("depth", depth, least=1, most=HIGHEST_DEPTH)


def worth_finding_padding(x: Tensor, y: Tensor, *, paired: bool) -> bool:
    """Whether paths `(..., length, channels)` make so many cells that skipping their padding may pay."""
    x_points = x.numel() // x.shape[-1]
    y_points = y.numel() // y.shape[-1]
    cells = max(x_points * y.shape[-2], y_points * x.shape[-2]) if paired else x_points * y_points
    own_cells = x_points * x.shape[-2] + y_points * y.shape[-2]  # of the accuracy checks
    return cells + own_cells > (PADDING_SEARCH_ON_CPU if x.is_cpu else PADDING_SEARCH_ON_DEVICE)


def covariance(
    x: PaddedPaths,
    y: PaddedPaths | None,
    spec: KernelSpec,
    *,
    paired: bool,
    positions: Sequence[Tensor | None] = (None, None),
) -> Tensor:
    """The Gram `(..., n, m)` of two sets of paths, or their `paired` values `(..., n)`.

    A y of None is x itself, at half the cost. Points past a path's own length get no gradient. `positions` tell errors
    where each path of x and of y is in the user's list, and broadcast to `(..., n)` and `(..., m)`.
    """
    sides = [x] if y is None else [x, y]
    y_points = sides[-1].points
    dtype = max(x.points.dtype, y_points.dtype, key=lambda dtype: dtype.itemsize)
    device = common_device(x.points, y_points)
    check_static_kernel(spec.static_kernel)
    order = None if spec.order is None else check_order(spec.order)
    backend = choose_backend(spec.backend, device)
    shape = result_shape(x.points.shape, y_points.shape, spec.kernel_batch, paired=paired)
    whole_shape = torch.Size([*spec.level_axes, *shape])
    if shape.numel() == 0:
        return torch.zeros(whole_shape, dtype=dtype, device=device)
    require_room_for_result(whole_shape, device)

    with without_autocast(device):
        folded = FoldedPaths(sides, spec.static_kernel, paired, positions)
        options = SolveOptions(
            backend, order, dtype, folded.precision, spec.normalize, spec.memo, folded.name_path, paired
        )
        try:
            if spec.depth is not None:
                levels = _levels(folded, options, spec.depth, spec.fade_hidden)
                return levels.expand(*shape, -1).movedim(-1, 0)
            solved = solve_accurately(folded.lift, folded.x, folded.y, options)
        except NumericalError:
            folded.check_points()  # a point that is not finite is always refused, so it is looked for only now
            raise
    values = folded.unfold(_final_values(solved, options, symmetric=y is None, fused=folded.lift.fusable))
    return values if values.shape == shape else values.expand(shape).contiguous()


def _levels(folded: FoldedPaths, options: SolveOptions, depth: int, fade_hidden: bool) -> Tensor:
    """`(..., depth + 1)`. They are solved in the widest dtype, since one level may be far smaller than its terms."""
    x, y = folded.x, folded.y
    order = min(options.order or depth, depth)  # no level has more factors than the depth
    job = Tile(x, y or x, folded.lift, order, upper=y is None, depth=depth)
    levels = solve_levels(job, options, fade_hidden=fade_hidden).to(options.dtype)
    # An infinite point of x may give no NaN, since a static kernel can be 0 there.
    figures = [levels, x.points, job.y.points]
    if not passes(torch.stack([part.detach().abs().amax() for part in figures]).isfinite(), all):
        raise NumericalError(
            f"The levels are not finite in {options.dtype}. Check the static kernel's code and parameters, "
            "rescale the paths, or lower the depth."
        )
    return folded.unfold(levels)


def _final_values(solved: Solved, options: SolveOptions, *, symmetric: bool, fused: bool) -> Tensor:
    """`(G, n, m)`: the kernel on the job's pairs, in the result's dtype."""
    values, x_squares, y_squares, start = solved
    if options.normalize:
        values = _Normalize.apply(values, x_squares, None if symmetric else y_squares)
    elif symmetric:
        values = values.diagonal_scatter(x_squares, 0, 1, 2)

    may_overflow = not options.normalize and (start != 1 or values.dtype != options.dtype)
    if may_overflow:
        values = values / start
    values = values.to(options.dtype)
    if may_overflow and not passes(values.isfinite().all(), all):
        raise NumericalError(
            f"The kernel overflows {options.dtype}. Pass normalize=True, which stays in range, or rescale the paths."
        )
    if not (may_overflow or fused) and not passes(values.isfinite().all(), all):
        raise NumericalError("The static kernel gave a NaN or an infinity. Check its code.")
    return values


class FoldedPaths:
    """One or two sets of paths, lifted and folded into the shapes that the solvers take."""

    def __init__(
        self,
        sides: list[PaddedPaths],
        static_kernel: StaticKernel | None,
        paired: bool,
        positions: Sequence[Tensor | None] = (None, None),
    ) -> None:
        self._sides = sides
        self._paired = paired
        self._positions = positions
        widest = torch.float32 if sides[0].points.is_mps else torch.float64
        sides = [_without_expansions(paths) for paths in sides]
        lift, features, self.precision = read_lift(static_kernel, [paths.points.to(widest) for paths in sides])
        self._set_shapes = [points.shape[:-2] for points in features]

        # Paired paths are n batches, each of one path against one.
        shapes = [(*shape, 1) if paired else shape for shape in self._set_shapes]
        parameters = lift.parameters.unsqueeze(-2) if paired else lift.parameters
        self._layout = _BatchLayout(shapes[0], shapes[-1])
        self.lift = lift._replace(parameters=self._layout.fold_parameters(parameters))
        self.x = self._fold(features[X], sides[X].own_lengths, X)
        self.y = None if len(sides) == 1 else self._fold(features[Y], sides[Y].own_lengths, Y)

    def unfold(self, values: Tensor) -> Tensor:
        """A tile's values as `(..., n, m)`, or `(..., n)` if they are paired, and then each pair's own axes."""
        first_own_axis = len(TILE_AXES) - values.ndim
        values = self._layout.unfold(values)
        return values.squeeze((first_own_axis - 2, first_own_axis - 1)) if self._paired else values

    def check_points(self) -> None:
        """Raise `ValueError` at the first NaN or infinity in the paths."""
        for side, paths in enumerate(self._sides):
            check_finite(paths.points, SIDE_NAMES[side], self._positions[side])

    def name_path(self, side_name: str, flat_position: int) -> str:
        """What a refusal calls one of the tile's paths."""
        side = SIDE_NAMES.index(side_name)
        positions = self._positions[side]
        if positions is None:
            return str(flat_position)
        folded = self._layout.fold(positions.expand(self._set_shapes[side]), side)
        return str(int(folded.flatten()[flat_position]))

    def _fold(self, features: Tensor, lengths: Tensor | None, side: int) -> TilePaths:
        features = pad_paths(features, max(FEWEST_POINTS, features.shape[-2]))
        if lengths is not None:
            lengths = lengths.clamp_min(FEWEST_POINTS).expand(features.shape[:-2])
            lengths = self._layout.fold(lengths, side)
        return TilePaths(self._layout.fold(features, side, trailing=2), lengths=lengths)


def _without_expansions(paths: PaddedPaths) -> PaddedPaths:
    """Keep one of any batches that `expand` made, unless each needs its own gradient."""
    strides = paths.points.stride()[:-3]
    if paths.points.requires_grad or 0 not in strides:
        return paths
    index = tuple(slice(None) if stride else slice(1) for stride in strides)
    lengths = None if paths.own_lengths is None else paths.own_lengths[index]
    return PaddedPaths(paths.points[index], lengths)


class _BatchLayout:
    """Folds any batch axes into a tile's three, which are G batches of n x m pairs, and unfolds the result.

    The shapes are `(..., n)` and `(..., m)`. An axis that both sides have is part of G. One that only x has joins x's n
    paths, and likewise for y, so that broadcasting copies no path.
    """

    def __init__(self, x_shape: Sequence[int], y_shape: Sequence[int]) -> None:
        size = max(len(x_shape), len(y_shape))
        self.rank = size - 1  # the number of batch axes
        x_shape, y_shape = ((1,) * (size - len(shape)) + tuple(shape) for shape in (x_shape, y_shape))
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


class _Normalize(torch.autograd.Function):
    """`(G, n, m)` values over the roots of their paths' values against themselves, `(G, n)` and `(G, m)`.

    With no `y_squares` the values are x's own, with zeros on the diagonal, and the result has ones there. The backward
    pass takes half as many operations as autograd's. It reads only the inputs, so that it can be differentiated in
    turn.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, x_squares: Tensor, y_squares: Tensor | None) -> Tensor:
        ctx.save_for_backward(values, x_squares, y_squares)
        normalized = values / _divisors(x_squares, y_squares)
        if y_squares is None:
            normalized.diagonal(0, 1, 2).fill_(1)
        return normalized

    @staticmethod
    def backward(ctx: Any, d_normalized: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        values, x_squares, y_squares = ctx.saved_tensors
        d_values = d_normalized / _divisors(x_squares, y_squares)
        # A value falls by half of any relative rise in either square.
        d_log_squares = d_values * values * -0.5
        if y_squares is None:
            return d_values, (d_log_squares.sum(2) + d_log_squares.sum(1)) / x_squares, None
        return d_values, d_log_squares.sum(2) / x_squares, d_log_squares.sum(1) / y_squares


def _divisors(x_squares: Tensor, y_squares: Tensor | None) -> Tensor:
    x_roots = x_squares.sqrt()
    y_roots = x_roots if y_squares is None else y_squares.sqrt()
    return x_roots.unsqueeze(2) * y_roots.unsqueeze(1)
