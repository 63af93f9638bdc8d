"""With no fixed order, a path's truncation error times its condition must be within the tolerance too.

Steps are split until it is. Conditions, and the limits on them, are squared.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.solvers.conditioning import Norms
from gpsig.solvers.judging import Verdict, judge
from gpsig.solvers.splitting import split, split_counts, truncation
from gpsig.solvers.tile import Backend, Tile

LONGEST_STEP = 1000  # a longer step leaves float64's range by itself
_MOST_REFINEMENTS = 8

# The parts of the tolerance that go to rounding, and to truncating each of a pair's two paths.
_ROUNDING_PART = 1 / 2
_TRUNCATION_PART = 1 / 4
_TRUNCATION_AIM = 1 / 8  # splitting aims lower, because it changes the estimate of the condition


class Errors(NamedTuple):
    """What each path may add to the error of a normalised value."""

    longest_part: Tensor  # of a step, once it is split
    dropped: Tensor  # from its steps' series
    truncation: Tensor  # that, grown by its condition
    rounding: Tensor


def refine(
    own: Tile,
    step_norms: Tensor,
    rounding: Tensor,
    tolerance: float,
    find_norms: Callable[[Tile], Norms],
    backend: Backend,
    tight: bool,
) -> tuple[Norms, Verdict, Errors]:
    """Split steps until every path is accurate, or until splitting cannot help.

    Args:
        own: N paths against themselves.
        step_norms: `(N, 1, L - 1)`, the steps' lengths in the static kernel's feature space.
        rounding: `(N, 1, 1)`, each path's rounding error if its condition is 1.
        tolerance: For the sum of all errors.
        find_norms: Solves a tile like `own`.
        backend: Solves its paths backwards, if that is still needed.
        tight: Solve them backwards even if a bound on their conditions would do, to make the errors smaller.
    """
    rounding_limit = _ROUNDING_PART * tolerance / rounding
    counts = torch.ones_like(step_norms, dtype=torch.long)
    refined = own.x
    for _ in range(_MOST_REFINEMENTS):
        dropped = truncation(step_norms, counts, own.order)[..., None]
        longest_part = (step_norms / counts).amax(-1, keepdim=True)
        truncation_limit = (_TRUNCATION_PART * tolerance / dropped).square()
        norms = find_norms(own._replace(x=refined, y=refined))
        verdict, condition = judge(norms, torch.minimum(rounding_limit, truncation_limit), backend, tight=tight)
        if verdict.accurate.all() or not verdict.in_range.all():
            break
        if step_norms.max() > LONGEST_STEP:
            verdict = verdict._replace(in_range=step_norms.amax(-1, keepdim=True) <= LONGEST_STEP)
            break

        # Splitting cures no rounding. But while a step is too long for its series, the condition means nothing,
        # and may yet prove as low as 1.
        may_prove_low = dropped.isinf() & (rounding_limit > 1)
        if not (may_prove_low | (condition <= rounding_limit)).all():
            break
        allowed = _TRUNCATION_AIM * tolerance / torch.minimum(condition, rounding_limit).sqrt()
        needed = split_counts(step_norms, allowed[..., 0], own.order)
        counts = torch.where(verdict.accurate, counts, torch.maximum(counts, needed))
        refined = split(own.x, counts)
    return norms, verdict, Errors(longest_part, dropped, dropped * condition.sqrt(), rounding * condition)
