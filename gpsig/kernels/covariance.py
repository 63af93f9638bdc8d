"""From padded paths to their signature kernel: the route that the functions and the kernel class share."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.data.paths import PaddedPaths
from gpsig.errors import NumericalError
from gpsig.kernels.checks import common_device, require_room_for_result, result_shape
from gpsig.kernels.lifts import StaticKernel, check_static_kernel
from gpsig.kernels.normalizing import normalize
from gpsig.kernels.problem import Problem
from gpsig.runtime.memo import Memo
from gpsig.runtime.options import check_integer
from gpsig.runtime.postponing import passes
from gpsig.runtime.precision import without_autocast
from gpsig.solvers.accuracy import Request, Solved, solve_accurately
from gpsig.solvers.backends import choose_backend
from gpsig.solvers.levels import solve_levels
from gpsig.solvers.tile import Backend, Tile

HIGHEST_ORDER = 12
HIGHEST_DEPTH = 12
# Finding the paths' padding, and sorting them by length, takes as long as solving about so many cells.
PADDING_SEARCH_ON_CPU = 2**13
PADDING_SEARCH_ON_DEVICE = 2**26


class Settings(NamedTuple):
    """Which signature kernel to compute, and how. All but these three are as in `signature_kernel`.

    Attributes:
        memo: Keeps what is learned about x from one call to the next.
        depth: Keeps the levels up to this one apart, as in `signature_levels`, on a new first axis.
        fade_hidden: Whether normalised levels take a path that rounding hides as constant, and do not refuse it.
    """

    static_kernel: StaticKernel | None
    order: int | None
    normalize: bool
    backend: str | None = None
    memo: Memo | None = None
    depth: int | None = None
    fade_hidden: bool = False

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
    settings: Settings,
    *,
    paired: bool,
    positions: Sequence[Tensor | None] = (None, None),
) -> Tensor:
    """The signature kernel between two sets of paths. Points past a path's own length get no gradient.

    Args:
        x: `(..., n, length, channels)`.
        y: `(..., m, length, channels)`, of any length. None means x itself, at half the cost.
        settings: The kernel.
        paired: Whether to take each path of x only with the matching path of y.
        positions: For x and for y, where each path is in the user's list, for errors to say. They broadcast to
            `(..., n)` and `(..., m)`.

    Returns:
        The Gram `(..., n, m)`, or the paired values `(..., n)`. With a depth, one for each level.
    """
    sides = [x] if y is None else [x, y]
    y_points = sides[-1].points
    dtype = max(x.points.dtype, y_points.dtype, key=lambda dtype: dtype.itemsize)
    device = common_device(x.points, y_points)
    check_static_kernel(settings.static_kernel)
    order = None if settings.order is None else check_order(settings.order)
    backend = choose_backend(settings.backend, device)
    shape = result_shape(x.points.shape, y_points.shape, settings.kernel_batch, paired=paired)
    whole_shape = torch.Size([*settings.level_axes, *shape])
    if shape.numel() == 0:
        return torch.zeros(whole_shape, dtype=dtype, device=device)
    require_room_for_result(whole_shape, device)

    with without_autocast(device):
        problem = Problem(sides, settings.static_kernel, paired, positions)
        if settings.depth is not None:
            levels = _levels(problem, order, settings.depth, settings, backend, dtype)
            return levels.expand(*shape, -1).movedim(-1, 0)
        request = Request(
            backend, order, dtype, problem.precision, settings.normalize, settings.memo, problem.name_path, paired
        )
        try:
            solved = solve_accurately(problem.lift, problem.x, problem.y, request)
        except NumericalError:
            problem.check_points()  # a point that is not finite is always refused, so it is looked for only now
            raise
    values = problem.unfold(_final_values(solved, request, symmetric=y is None, fused=problem.lift.fusable))
    return values if values.shape == shape else values.expand(shape).contiguous()


def _levels(
    problem: Problem, order: int | None, depth: int, settings: Settings, backend: Backend, dtype: torch.dtype
) -> Tensor:
    """`(..., depth + 1)`. They are solved in the widest dtype, since one level may be far smaller than its terms."""
    x, y = problem.x, problem.y
    order = min(order or depth, depth)  # no level has more factors than the depth
    job = Tile(x, y or x, problem.lift, order, upper=y is None, depth=depth)
    try:
        levels = solve_levels(
            job, backend, problem.precision, normalize=settings.normalize, fade_hidden=settings.fade_hidden
        ).to(dtype)
    except NumericalError:
        problem.check_points()
        raise
    # An infinite point of x may give no NaN, since a static kernel can be 0 there.
    figures = [levels, x.points, job.y.points]
    if not passes(torch.stack([part.detach().abs().amax() for part in figures]).isfinite(), all):
        problem.check_points()
        raise NumericalError(
            f"The levels are not finite in {dtype}. Check the static kernel's code and parameters, rescale the paths, "
            "or lower the depth."
        )
    return problem.unfold(levels)


def _final_values(solved: Solved, request: Request, *, symmetric: bool, fused: bool) -> Tensor:
    """`(G, n, m)`: the kernel on the job's pairs, in the result's dtype."""
    values, x_squares, y_squares, start = solved
    if request.normalize:
        values = normalize(values, x_squares, None if symmetric else y_squares)
    elif symmetric:
        values = values.diagonal_scatter(x_squares, 0, 1, 2)

    may_overflow = not request.normalize and (start != 1 or values.dtype != request.dtype)
    if may_overflow:
        values = values / start
    values = values.to(request.dtype)
    if (may_overflow or not fused) and not passes(values.isfinite().all(), all):
        if may_overflow:
            raise NumericalError(
                f"The kernel overflows {request.dtype}. Pass normalize=True, which stays in range, "
                "or rescale the paths."
            )
        raise NumericalError("The static kernel gave a NaN or an infinity. Check its code.")
    return values
