"""Estimates how much rounding error each level of a path's kernel with itself has.

It has two sources. The sweep rounds terms that may be far larger than their sum. And each cell is a difference of the
static kernel's values, so it carries their rounding however short its steps are. Padding changes no estimate.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.solvers.profiles import pointwise
from gpsig.solvers.tile import Lift, Tile

_SMALLEST_POWER = 0.55  # of the dtype's least number: a square under that would overflow its inverse root's gradient
_FIRST_PART = 0.382  # of a path's length. No simple fraction, where a path that repeats itself would have come back.


class Extent(NamedTuple):
    """The size of lifted paths.

    Attributes:
        squared_reach: `(G, n, 1)`: the greatest squared distance from either end.
        steps: `(G, n, L - 1)`: each step's length, with what rounding may hide. It is 0 for a repeated point.
        noise: `(G, n, 1)`: the rounding error of the static kernel's values.
    """

    squared_reach: Tensor
    steps: Tensor
    noise: Tensor


def measure(points: Tensor, lift: Lift, precision: torch.dtype) -> Extent:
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
    return Extent(squared_reach.clamp_min(0), steps, noise)


def first_part(points: Tensor, extent: Extent) -> Tensor:
    """The paths, each stopped part of the way along. That may have levels far larger than the whole path's."""
    travelled = extent.steps.cumsum(-1)
    last = (travelled < _FIRST_PART * travelled[..., -1:]).sum(-1, keepdim=True)
    positions = torch.arange(points.shape[2], device=points.device).minimum(last)
    return points.take_along_dim(positions[..., None], 2)


def rounding_errors(extent: Extent, squares: Tensor, part_squares: Tensor, job: Tile) -> Tensor:
    """`(G, n, depth + 1)`: about the largest error of `squares`. It is never 0.

    Args:
        extent: The paths'.
        squares: Each path's levels against itself.
        part_squares: Those of its `first_part`.
        job: Gives the order and the depth.
    """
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
