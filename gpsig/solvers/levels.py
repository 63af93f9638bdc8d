"""Solves a job level by level, and normalises each level by itself."""

from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.errors import NumericalError
from gpsig.runtime.postponing import passes
from gpsig.solvers.conditioning import against_themselves
from gpsig.solvers.level_rounding import Extent, first_part, measure, rounding_errors
from gpsig.solvers.planning import require_room
from gpsig.solvers.tile import X_AXIS, Y_AXIS, Backend, Profile, Tile, TilePaths
from gpsig.solvers.tiling import solve

# These three are multiples of the rounding error of a level's square.
_VANISHED = 8  # under this, nothing is left of the level's own direction
_WHOLE = 64  # over this, nothing has faded
_SLACK = 4  # added to each path's square, which outweighs the rounding of a Gram's other entries
# A path is hidden if its squared reach is under so many times the rounding of the static kernel's values.
_HIDDEN = 1e5


class _UnitLevels(NamedTuple):
    """Each path's levels as unit vectors in orthogonal parts. All but the keys are `(G, n, depth + 1)`.

    Attributes:
        scales: The factor on the level itself.
        common: The part along an axis that all paths share. It takes over as the level vanishes.
        private: Half the slack, along an axis that only the path's copies share, since their errors add up. The other
            half shows only on the diagonal.
        keys: `(G, n, 1)`: numbers that are equal for copies.
    """

    scales: Tensor
    common: Tensor
    private: Tensor
    keys: Tensor


def solve_levels(
    job: Tile, backend: Backend, lift_precision: torch.dtype, *, normalize: bool, fade_hidden: bool
) -> Tensor:
    """`(G, n, m, depth + 1)`: the levels of every pair. Those of an `upper` job include the diagonal.

    Args:
        job: With a depth.
        backend: Solves it.
        lift_precision: The dtype of the static kernel's values.
        normalize: Whether to make each level of each path a unit vector.
        fade_hidden: Whether a path that the static kernel's rounding hides then fades to a constant one, or is refused.
    """
    if _sees_only_chords(job):
        chords = _chords(job.x)
        job = job._replace(x=chords, y=chords if job.y is job.x else _chords(job.y))
    require_room(job, backend)
    values = solve(job, backend).values
    if not normalize:
        return _with_diagonal(values, _squares(job.x, job, backend)) if job.upper else values

    x = _unit_levels(job.x, job, backend, lift_precision, fade_hidden)
    y = x if job.upper else _unit_levels(job.y, job, backend, lift_precision, fade_hidden)
    are_copies = x.keys.unsqueeze(Y_AXIS) == y.keys.unsqueeze(X_AXIS)
    values = torch.addcmul(_outer(x.common, y.common), values, _outer(x.scales, y.scales))
    values = torch.addcmul(values, _outer(x.private, y.private), are_copies.to(values.dtype))
    # Multiplying by 0 passes on a NaN, which a lone path has no other pair to show.
    return _with_diagonal(values, 1 + 0 * x.scales) if job.upper else values


def _sees_only_chords(job: Tile) -> bool:
    """On a line, a path's exact signature is its chord's, and the steps between would only add rounding."""
    is_linear = job.lift.terms == ((0,),) and job.lift.leaves[0].profile == Profile.INNER
    return is_linear and job.x.points.shape[-1] == 1 and job.order == job.depth


def _chords(paths: TilePaths) -> TilePaths:
    last = paths.points.take_along_dim(paths.true_lengths[..., None, None] - 1, 2)
    return TilePaths(torch.cat([paths.points[:, :, :1], last], 2))


def _squares(paths: TilePaths, job: Tile, backend: Backend) -> Tensor:
    """`(G, n, depth + 1)`: each path's levels against itself."""
    own = against_themselves([paths], job)._replace(traced=False, depth=job.depth)
    return solve(own, backend).values.reshape(*paths.points.shape[:2], -1)


def _unit_levels(
    paths: TilePaths, job: Tile, backend: Backend, precision: torch.dtype, fade_hidden: bool
) -> _UnitLevels:
    """A level may vanish, as the first does on a closed loop. Dividing by its norm would then blow up its rounding."""
    extent = measure(paths.points, job.lift, precision)
    if not fade_hidden:
        _refuse_hidden(extent, precision)
    squares = _squares(paths, job, backend)
    with torch.no_grad():
        part_squares = _squares(paths._replace(points=first_part(paths.points, extent)), job, backend)
    errors = rounding_errors(extent, squares, part_squares, job)

    # The turn from the common axis to the level's own direction is flat at both ends, so a vanished level has no slope.
    squares = squares.maximum(_VANISHED * errors) + 0 * squares  # an infinite square must show as a NaN
    progress = ((squares / errors - _VANISHED) / (_WHOLE - _VANISHED)).clamp(0, 1)
    turn = progress.square() * (3 - 2 * progress)
    norms = torch.hypot(turn, 1 - turn)
    slack = _SLACK * errors
    scales = turn / norms * (squares + slack).rsqrt()
    return _UnitLevels(scales, (1 - turn) / norms, scales * (slack / 2).sqrt(), _keys(paths.points))


def _refuse_hidden(extent: Extent, precision: torch.dtype) -> None:
    is_hidden = extent.steps.any(-1, keepdim=True) & (extent.squared_reach < _HIDDEN * extent.noise)
    if not passes(~is_hidden.any(), all):
        raise NumericalError(
            f"A path moves too little to show beside the static kernel's values in {precision}, so its levels cannot "
            "be normalised. Centre and standardise the channels, shorten the lengthscale, or pass static_kernel=None. "
            "TruncatedSignatureKernel fades such a path towards a constant one."
        )


def _keys(points: Tensor) -> Tensor:
    """A weighted sum of each path's steps. It is added up in order, so that padding changes no digit."""
    steps = points.detach().diff(dim=2).flatten(2)
    weights = torch.arange(1, steps.shape[2] + 1, dtype=steps.dtype, device=steps.device).sqrt().sin()
    return (steps * weights).cumsum(2)[..., -1:]


def _outer(x_figures: Tensor, y_figures: Tensor) -> Tensor:
    return x_figures.unsqueeze(Y_AXIS) * y_figures.unsqueeze(X_AXIS)


def _with_diagonal(values: Tensor, diagonal: Tensor) -> Tensor:
    return values.diagonal_scatter(diagonal.mT, 0, X_AXIS, Y_AXIS)
