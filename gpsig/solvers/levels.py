"""Solves a job level by level, and normalises each level by itself.

That takes an estimate of each level's rounding error, which has two sources. The sweep rounds terms that may be far
larger than their sum. And each cell is a difference of the static kernel's values, so it carries their rounding however
short its steps are. Padding changes no estimate.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.errors import NumericalError
from gpsig.runtime.postponing import passes
from gpsig.solvers.conditioning import SolveOptions, against_themselves
from gpsig.solvers.planning import require_room
from gpsig.solvers.profiles import pointwise
from gpsig.solvers.tile import X_AXIS, Y_AXIS, Backend, Lift, Profile, Tile, TilePaths
from gpsig.solvers.tiling import solve

# These three are multiples of the rounding error of a level's square.
_VANISHED = 8  # under this, nothing is left of the level's own direction
_WHOLE = 64  # over this, nothing has faded
_SLACK = 4  # added to each path's square, which outweighs the rounding of a Gram's other entries
# A path is hidden if its squared reach is under so many times the rounding of the static kernel's values.
_HIDDEN = 1e5

_SMALLEST_POWER = 0.55  # of the dtype's least number: a square under that would overflow its inverse root's gradient
_FIRST_PART = 0.382  # of a path's length. No simple fraction, where a path that repeats itself would have come back.


class _UnitLevels(NamedTuple):
    """Each path's levels as unit vectors in orthogonal parts. All but the keys are `(G, n, depth + 1)`."""

    scales: Tensor  # the factor on the level itself
    common: Tensor  # the part along an axis that all paths share, which takes over as the level vanishes
    # Half the slack, along an axis that only the path's copies share, since their errors add up. The other half shows
    # only on the diagonal.
    private: Tensor
    keys: Tensor  # (G, n, 1): numbers that are equal for copies


class _Extent(NamedTuple):
    """The size of lifted paths."""

    squared_reach: Tensor  # (G, n, 1): the greatest squared distance from either end
    steps: Tensor  # (G, n, L - 1): each step's length, with what rounding may hide; 0 for a repeated point
    noise: Tensor  # (G, n, 1): the rounding error of the static kernel's values


def solve_levels(job: Tile, options: SolveOptions, *, fade_hidden: bool) -> Tensor:
    """`(G, n, m, depth + 1)`: the levels of every pair. Those of an `upper` job include the diagonal.

    Normalising makes each level of each path a unit vector. A path that the static kernel's rounding hides is then
    refused or, with `fade_hidden`, fades to a constant one.
    """
    if _sees_only_chords(job):
        chords = _chords(job.x)
        job = job._replace(x=chords, y=chords if job.y is job.x else _chords(job.y))
    backend = options.backend
    require_room(job, backend)
    values = solve(job, backend).values
    if not options.normalize:
        return _with_diagonal(values, _squares(job.x, job, backend)) if job.upper else values

    x = _unit_levels(job.x, job, options, fade_hidden)
    y = x if job.upper else _unit_levels(job.y, job, options, fade_hidden)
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


def _unit_levels(paths: TilePaths, job: Tile, options: SolveOptions, fade_hidden: bool) -> _UnitLevels:
    """A level may vanish, as the first does on a closed loop. Dividing by its norm would then blow up its rounding."""
    extent = _measure(paths.points, job.lift, options.lift_precision)
    if not fade_hidden:
        _refuse_hidden(extent, options.lift_precision)
    squares = _squares(paths, job, options.backend)
    with torch.no_grad():
        part_squares = _squares(paths._replace(points=_first_part(paths.points, extent)), job, options.backend)
    errors = _rounding_errors(extent, squares, part_squares, job)

    # The turn from the common axis to the level's own direction is flat at both ends, so a vanished level has no slope.
    squares = squares.maximum(_VANISHED * errors) + 0 * squares  # an infinite square must show as a NaN
    progress = ((squares / errors - _VANISHED) / (_WHOLE - _VANISHED)).clamp(0, 1)
    turn = progress.square() * (3 - 2 * progress)
    norms = torch.hypot(turn, 1 - turn)
    slack = _SLACK * errors
    scales = turn / norms * (squares + slack).rsqrt()
    return _UnitLevels(scales, (1 - turn) / norms, scales * (slack / 2).sqrt(), _keys(paths.points))


def _refuse_hidden(extent: _Extent, precision: torch.dtype) -> None:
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


def _measure(points: Tensor, lift: Lift, precision: torch.dtype) -> _Extent:
    """The extent of paths `(G, n, L, F)`, under a static kernel that is evaluated in `precision`."""
    with_itself = pointwise(lift, points, points)
    with_next = pointwise(lift, points[:, :, :-1], points[:, :, 1:])
    noise = torch.finfo(precision).eps * with_itself.abs().amax(-1, keepdim=True)
    from_ends = [
        with_itself
        + with_itself[..., end, None]
        - 2 * pointwise(lift, points, points[:, :, end, None].expand_as(points))
        for end in (0, -1)
    ]
    squared_reach = torch.cat(from_ends, -1).amax(-1, keepdim=True)
    squared_steps = with_itself[..., :-1] + with_itself[..., 1:] - 2 * with_next
    moves = points.diff(dim=2).any(-1)
    steps = (squared_steps.clamp_min(0) + noise + _smallest(points)).sqrt() * moves
    return _Extent(squared_reach.clamp_min(0), steps, noise)


def _first_part(points: Tensor, extent: _Extent) -> Tensor:
    """The paths, each stopped part of the way along. That may have levels far larger than the whole path's."""
    travelled = extent.steps.cumsum(-1)
    last = (travelled < _FIRST_PART * travelled[..., -1:]).sum(-1, keepdim=True)
    positions = torch.arange(points.shape[2], device=points.device).minimum(last)
    return points.take_along_dim(positions[..., None], 2)


def _rounding_errors(extent: _Extent, squares: Tensor, part_squares: Tensor, job: Tile) -> Tensor:
    """`(G, n, depth + 1)`: about the largest error of `squares`, never 0. `part_squares` are the `_first_part`'s."""
    smallest = _smallest(squares)
    squared_reach = extent.squared_reach + extent.noise + smallest
    terms = torch.minimum(
        _largest_terms(squared_reach, squares.maximum(part_squares)), _without_cancelling(extent.steps, job).square()
    )
    # Errors pile up as a path goes to and fro.
    windings = 1 + extent.steps.sum(-1, keepdim=True) * squared_reach.rsqrt()
    from_sweep = torch.finfo(squares.dtype).eps * windings * terms

    # A cell's noise takes the place of one of a term's factors, or of several.
    from_noise = [torch.zeros_like(extent.noise), 2 * extent.noise]
    for below in terms.split(1, -1)[1:-1]:
        from_noise.append(extent.noise * (below + from_noise[-1]))
    return from_sweep + torch.cat(from_noise, -1) + smallest


def _smallest(like: Tensor) -> float:
    return torch.finfo(like.dtype).tiny ** _SMALLEST_POWER


def _largest_terms(squared_reach: Tensor, squares: Tensor) -> Tensor:
    """Level m sums level j of a path's first part times level m - j of the rest.

    Each part is taken to be as large as `squares` says, or as a straight path that goes as far, whose level j has the
    square reach^2j / j!².
    """
    levels = torch.arange(squares.shape[-1], dtype=squares.dtype, device=squares.device)
    straight = (levels * squared_reach.log() - 2 * (levels + 1).lgamma()).exp()
    parts = torch.maximum(straight, squares)
    counts = range(1, len(levels) + 1)
    return torch.stack([(parts[..., :count] * parts[..., :count].flip(-1)).sum(-1) for count in counts], -1)


def _without_cancelling(steps: Tensor, job: Tile) -> Tensor:
    """The levels' norms if all steps went one way, which bound every term."""
    powers = [steps**power / math.factorial(power) for power in range(1, job.order + 1)]
    before_step = [torch.ones_like(steps)]
    norms = [torch.ones_like(steps[..., 0])]
    for _ in range(1, job.corner_size):
        gains = [power * lower for power, lower in zip(powers, reversed(before_step), strict=False)]
        after_step = sum(gains[1:], start=gains[0]).cumsum(-1)
        before_step.append(torch.nn.functional.pad(after_step[..., :-1], (1, 0)))
        norms.append(after_step[..., -1])
    return torch.stack(norms, -1)
