"""Solves a job level by level, and normalises each level by itself."""

import math

import torch
from torch import Tensor

from gpsig.solvers.conditioning import against_themselves
from gpsig.solvers.planning import require_room
from gpsig.solvers.profiles import pointwise
from gpsig.solvers.tile import X_AXIS, Y_AXIS, Backend, Tile, TilePaths
from gpsig.solvers.tiling import solve

# A level counts as vanishing once its square is under this part of a straight path's that goes as far.
_VANISHING = 1e-6
# The static kernel's rounding hides a small path. These parts of its values are added to the squared reach, in one of a
# level's factors and in all of them. They go by the dtype in which it is evaluated.
_HIDDEN_ONCE = {torch.float64: 1e-3, torch.float32: 10.0}
_HIDDEN_ALWAYS = {torch.float64: 1e-8, torch.float32: 1e-4}


def solve_levels(job: Tile, backend: Backend, lift_precision: torch.dtype, *, normalize: bool) -> Tensor:
    """`(G, n, m, depth + 1)`: the levels of every pair. Those of an `upper` job include the diagonal."""
    require_room(job, backend)
    values = solve(job, backend).values
    if not normalize:
        return _with_diagonal(values, _squares(job.x, job, backend)) if job.upper else values

    x_scales, x_spares = _scales_and_spares(job.x, job, backend, lift_precision)
    y_scales, y_spares = (x_scales, x_spares) if job.upper else _scales_and_spares(job.y, job, backend, lift_precision)
    values = torch.addcmul(_outer(x_spares, y_spares), values, _outer(x_scales, y_scales))
    # Multiplying by 0 passes on a NaN, which a lone path has no other pair to show.
    return _with_diagonal(values, 1 + 0 * x_spares / x_scales) if job.upper else values


def _squares(paths: TilePaths, job: Tile, backend: Backend) -> Tensor:
    """`(G, n, depth + 1)`: each path's levels against itself."""
    own = against_themselves([paths], job)._replace(traced=False, depth=job.depth)
    return solve(own, backend).values.reshape(*paths.points.shape[:2], -1)


def _scales_and_spares(paths: TilePaths, job: Tile, backend: Backend, precision: torch.dtype) -> tuple[Tensor, Tensor]:
    """The factor that makes each level a unit vector, and that vector's part along one further, common axis.

    A level may vanish, as the first does on a closed loop. It then has no direction, and dividing by its norm would
    blow up its rounding. So each level gets a tiny further coordinate, which takes over smoothly as the rest vanishes.
    """
    floors = _floors(paths.points, job, precision)
    scales = (_squares(paths, job, backend) + floors).rsqrt()
    # An infinite square would give a scale of 0, and hide itself.
    scales = scales.where(scales > 0, math.nan)
    return scales, floors.sqrt() * scales


def _floors(points: Tensor, job: Tile, precision: torch.dtype) -> Tensor:
    """`(G, n, depth + 1)`: the square of each level's further coordinate. It scales with the lift as the level does."""
    with_itself = pointwise(job.lift, points, points)
    with_start = pointwise(job.lift, points, points[:, :, :1].expand_as(points))
    squared_distances = with_itself + with_itself[..., :1] - 2 * with_start
    largest = with_itself.amax(-1, keepdim=True)
    squared_reach = squared_distances.amax(-1, keepdim=True) + _HIDDEN_ALWAYS[precision] * largest

    # Level m of a straight path has the square reach^2m / m!².
    first = _VANISHING * (squared_reach + _HIDDEN_ONCE[precision] * largest)
    floors = [torch.zeros_like(first), first]
    for level in range(2, job.corner_size):
        floors.append(floors[-1] * squared_reach / level**2)
    return torch.cat(floors, -1).clamp_min(torch.finfo(points.dtype).tiny ** 0.5)


def _outer(x_figures: Tensor, y_figures: Tensor) -> Tensor:
    return x_figures.unsqueeze(Y_AXIS) * y_figures.unsqueeze(X_AXIS)


def _with_diagonal(values: Tensor, diagonal: Tensor) -> Tensor:
    return values.diagonal_scatter(diagonal.mT, 0, X_AXIS, Y_AXIS)
