"""Maximise an acquisition function over a domain, with BoTorch's optimisers."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from botorch.generation import gen_candidates_scipy
from torch import Tensor

from gpsig.bo.domain import Domain
from gpsig.bo.region import Region

SMOOTH_CANDIDATES = 96
NEARBY_CANDIDATES = 160
RESTARTS = 6
CONSTRAINED_RESTARTS = 2  # SLSQP takes them one at a time, where L-BFGS-B takes all at once
ITERATIONS = 20
ROUNDINGS = 16  # ways, for each climb's end, of rounding it up or down to a resolution
SAME_PLAN = 1e-3  # of a range: a plan that differs by less in every value teaches nothing new
RETREATS = (0.01, 0.03, 0.1, 0.2, 0.4, 0.7)  # parts of the way to a safe row, for a climb that ends unsafe


class Scores(NamedTuple):
    """Those of `n` rows: the logarithm of each one's worth, and its risk, which is over 0 if it is too unsafe."""

    values: Tensor
    risks: Tensor


Acquisition: TypeAlias = Callable[[Tensor], Scores]  # of the whole space's `(n, width)` rows
# BoTorch's (columns, coefficients, bound): `row[columns] @ coefficients` is at least the bound, or equals it.
Constraint: TypeAlias = tuple[Tensor, Tensor, float]


def restart_candidates(domain: Domain, centres: Tensor, *, seed: int, multiple: int = 1) -> Tensor:
    """Smooth rows from the whole domain, and variations on some: a `multiple` of the usual number."""
    smooth = domain.smooth_rows(multiple * SMOOTH_CANDIDATES, seed=seed)
    nearby = domain.nearby_rows(centres, multiple * NEARBY_CANDIDATES, seed=seed)
    return domain.repair(torch.cat([smooth, nearby]))


def are_repeats(rows: Tensor, tried: Tensor) -> Tensor:
    """`(n,)`: whether each row is as good as one of those tried."""
    return (torch.cdist(rows, tried, p=torch.inf) < SAME_PLAN).any(1)


@torch.no_grad()
def best_candidates(acquisition: Acquisition, domain: Domain, rows: Tensor, tried: Tensor, count: int) -> Tensor:
    """The safe rows that score highest. One that repeats a `tried` row of the whole space comes after all others."""
    whole_rows = domain.as_whole(rows)
    values, risks = acquisition(whole_rows)
    return rows[np.lexsort([-values, risks > 0, are_repeats(whole_rows, tried)])[:count]]


def best_row(
    acquisition: Acquisition,
    domain: Domain,
    candidates: Tensor,
    tried: Tensor,
    *,
    seed: int,
    iterations: int = ITERATIONS,
) -> Tensor:
    """The best `(width,)` row that is found by climbing from the best of the `(n, width)` candidates.

    A `tried` row of the whole space is repeated only if nothing else is found. `seed` fixes the ways of rounding.
    """
    inequalities, equalities = linear_constraints(domain.region)
    is_constrained = inequalities or equalities or domain.has_few_changes
    starts = best_candidates(
        acquisition, domain, candidates, tried, CONSTRAINED_RESTARTS if is_constrained else RESTARTS
    )

    def scores(rows: Tensor) -> Scores:
        return acquisition(domain.as_whole(rows))

    def climb(height: Callable[[Tensor], Tensor], starts: Tensor) -> Tensor:
        if domain.has_few_changes and len(starts) > 1:  # each holds other steps
            return torch.cat([climb(height, start) for start in starts.split(1)])
        no_change = starts.new_tensor([-1, 1])
        held = domain.held_steps(starts[0])[:, None] + torch.tensor([-domain.region.channels, 0])
        ends, _ = gen_candidates_scipy(
            starts[:, None],
            lambda rows: height(rows[:, 0]),  # type: ignore[arg-type]  # it is only called
            lower_bounds=domain.lower,
            upper_bounds=domain.upper,
            inequality_constraints=inequalities,
            equality_constraints=equalities + [(columns, no_change, 0.0) for columns in held],
            fixed_features={column: starts[:, column] for column in domain.held_columns} or None,
            options={"maxiter": iterations, "max_optimization_problem_aggregation_size": 1},
        )
        return ends.detach()[:, 0]

    ends = climb(lambda rows: scores(rows).values, starts)
    is_unsafe = scores(ends).risks > 0
    havens = starts
    if is_unsafe.all() and (scores(starts).risks > 0).all():
        havens = climb(lambda rows: -scores(rows).risks, starts)
    retreats = [ends.lerp(havens, part)[is_unsafe] for part in RETREATS]
    # A climb that stops short can end outside the region, and then be worse than its start once repaired.
    finalists = torch.cat([ends, *retreats, _shaken(ends, domain.unit_resolution, seed), havens])
    return best_candidates(acquisition, domain, domain.repair(finalists, exactly=True), tried, 1)[0]


def linear_constraints(region: Region) -> tuple[list[Constraint], list[Constraint]]:
    """The rate limits, directions and budgets on flat rows, as inequalities and equalities."""
    inequalities = []
    equalities = []
    all_columns = torch.arange(region.steps * region.channels)
    mean = region.lower.new_full((region.steps,), 1 / region.steps)
    change = region.lower.new_tensor([-1, 1])
    for channel in range(region.channels):
        columns = all_columns[channel :: region.channels]

        min_mean = region.min_mean[channel].item()
        max_mean = region.max_mean[channel].item()
        if min_mean >= max_mean:
            equalities.append((columns, mean, max_mean))
        if 0 < min_mean < max_mean:
            inequalities.append((columns, mean, min_mean))
        if min_mean < max_mean < 1:
            inequalities.append((columns, -mean, -max_mean))

        for sign, most in ((1, region.max_fall[channel].item()), (-1, region.max_rise[channel].item())):
            if most < 1:
                inequalities += [(columns[step : step + 2], sign * change, -most) for step in range(region.steps - 1)]
    for weights, most in region.shared:
        inequalities.append((all_columns, -weights.repeat(region.steps) / region.steps, -most))
    return inequalities, equalities


def _shaken(rows: Tensor, resolution: Tensor, seed: int) -> Tensor:
    """Copies of the rows, each value moved by up to half its resolution, so that they round in different ways."""
    copies = rows.repeat(ROUNDINGS if resolution.any() else 0, 1)
    draws = torch.rand(copies.shape, generator=torch.Generator().manual_seed(seed), dtype=rows.dtype)
    return copies + resolution * (draws - 0.5)
