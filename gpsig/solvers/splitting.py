"""Splits long steps, so that a series of fixed order reaches the PDE's solution.

Steps are split until a path's truncation error times its condition is within the tolerance, as its rounding error must
be. Conditions, and the limits on them, are squared.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpsig.solvers.conditioning import Norms, Verdict, judge
from gpsig.solvers.profiles import pointwise
from gpsig.solvers.tile import Backend, Lift, Tile, TilePaths

LONGEST_STEP = 1000  # a longer step leaves float64's range by itself
_MOST_REFINEMENTS = 8

# The parts of the tolerance that go to rounding, and to truncating each of a pair's two paths.
_ROUNDING_PART = 1 / 2
_TRUNCATION_PART = 1 / 4
_TRUNCATION_AIM = 1 / 8  # splitting aims lower, because it changes the estimate of the condition

_STRETCHES = (1.15, 1.3, 1.5, 1.75, 2)  # factors to try on the length of part that is sure to be short enough


class Errors(NamedTuple):
    """What each path may add to the error of a normalised value."""

    longest_part: Tensor  # of a step, once it is split
    dropped: Tensor  # from its steps' series
    truncation: Tensor  # that, grown by its condition
    rounding: Tensor


def refine(
    own: Tile,
    step_lengths: Tensor,
    rounding: Tensor,
    tolerance: float,
    find_norms: Callable[[Tile], Norms],
    backend: Backend,
    tight: bool,
) -> tuple[Norms, Verdict, Errors]:
    """Split steps until every path is accurate, or until splitting cannot help.

    Args:
        own: N paths against themselves.
        step_lengths: `(N, 1, L - 1)`, the steps' lengths in the static kernel's feature space.
        rounding: `(N, 1, 1)`, each path's rounding error if its condition is 1.
        tolerance: For the sum of all errors.
        find_norms: Solves a tile like `own`.
        backend: Solves its paths backwards, if that is still needed.
        tight: Solve them backwards even if a bound on their conditions would do, to make the errors smaller.
    """
    rounding_limit = _ROUNDING_PART * tolerance / rounding
    counts = torch.ones_like(step_lengths, dtype=torch.long)
    refined = own.x
    for _ in range(_MOST_REFINEMENTS):
        dropped = truncation(step_lengths, counts, own.order)[..., None]
        longest_part = (step_lengths / counts).amax(-1, keepdim=True)
        truncation_limit = (_TRUNCATION_PART * tolerance / dropped).square()
        norms = find_norms(own._replace(x=refined, y=refined))
        verdict, condition = judge(norms, torch.minimum(rounding_limit, truncation_limit), backend, tight=tight)
        if verdict.accurate.all() or not verdict.in_range.all():
            break
        if step_lengths.max() > LONGEST_STEP:
            verdict = verdict._replace(in_range=step_lengths.amax(-1, keepdim=True) <= LONGEST_STEP)
            break

        # Splitting cures no rounding. But while a step is too long for its series, the condition means nothing,
        # and may yet prove as low as 1.
        may_prove_low = dropped.isinf() & (rounding_limit > 1)
        if not (may_prove_low | (condition <= rounding_limit)).all():
            break
        allowed = _TRUNCATION_AIM * tolerance / torch.minimum(condition, rounding_limit).sqrt()
        needed = split_counts(step_lengths, allowed[..., 0], own.order)
        counts = torch.where(verdict.accurate, counts, torch.maximum(counts, needed))
        refined = split(own.x, counts)
    return norms, verdict, Errors(longest_part, dropped, dropped * condition.sqrt(), rounding * condition)


def step_norms(lift: Lift, points: Tensor) -> Tensor:
    """The length of each step in the static kernel's feature space, from `(G, n, L, F)` to `(G, n, L - 1)`."""
    with_itself = pointwise(lift, points, points)
    between_ends = pointwise(lift, points[:, :, 1:], points[:, :, :-1])
    return _distances(with_itself[..., 1:], with_itself[..., :-1], between_ends)


def distances_from_start(lift: Lift, points: Tensor) -> Tensor:
    """How far each point is from its path's first in the feature space, from `(G, n, L, F)` to `(G, n, L)`."""
    with_itself = pointwise(lift, points, points)
    with_start = pointwise(lift, points, points[:, :, :1].expand_as(points))
    return _distances(with_itself, with_itself[..., :1], with_start)


def truncation(norms: Tensor, counts: Tensor, order: int) -> Tensor:
    """What cutting the series drops from a path with each step in `counts` parts; infinite if a part is over 1."""
    part_norms = norms / counts
    dropped = (counts * part_norms ** (order + 1)).sum(-1) / math.factorial(order + 1)
    return dropped.masked_fill(part_norms.amax(-1) > 1, math.inf)


def split_counts(norms: Tensor, allowed: Tensor, order: int) -> Tensor:
    """An odd number of parts for each step that brings `truncation` within `allowed`."""
    longest_part = (allowed * math.factorial(order + 1) / norms.sum(-1)).pow(1 / order).clamp_max(1)
    counts = _odd_ceiling(norms / longest_part[..., None])
    # That is enough even if every part is so long. Most are shorter, which leaves room to split less.
    for stretch in _STRETCHES:
        fewer = _odd_ceiling(norms / (stretch * longest_part[..., None]))
        is_enough = truncation(norms, fewer, order) <= allowed
        counts = torch.where(is_enough[..., None], fewer, counts)
    return counts


def split(paths: TilePaths, counts: Tensor) -> TilePaths:
    """Divide each step's increment equally among an odd number of cells, `counts`.

    New points between the old ones would change the kernel. So a step from p to q becomes p, q, p, ..., q,
    with weights of 1/count, -1/count, ..., 1/count: each part is then the same fraction of the step.
    """
    ends = counts.cumsum(-1)  # the number of parts up to the end of each step
    batches, n, steps = counts.shape
    parts = torch.arange(int(ends.max()), device=ends.device).expand(batches, n, -1).contiguous()
    parts = torch.minimum(parts, ends[..., -1:] - 1)  # a path with fewer parts repeats its last point

    step_of_part = torch.searchsorted(ends, parts, right=True)
    later_parts = ends.gather(-1, step_of_part) - 1 - parts  # in the same step
    goes_back = later_parts % 2  # a step's last part goes forwards
    point_reached = pad(step_of_part + 1 - goes_back, (1, 0))
    signs = (1 - 2 * goes_back).to(paths.points.dtype)

    step_weights = signs / counts.gather(-1, step_of_part)
    lengths = paths.true_lengths + ends[..., -1] - steps
    return TilePaths(paths.points.take_along_dim(point_reached[..., None], 2), step_weights, lengths)


def _distances(first_squares: Tensor, second_squares: Tensor, inner_products: Tensor) -> Tensor:
    return (first_squares + second_squares - 2 * inner_products).clamp_min(0).sqrt()


def _odd_ceiling(numbers: Tensor) -> Tensor:
    return numbers.ceil().long() | 1  # setting the lowest bit adds 1 to an even number
