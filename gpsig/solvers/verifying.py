"""Brings each unnormalised value of the PDE's solution within a tolerance of max(1, |k|).

`splitting.refine` makes a value right beside √(k(x, x) k(y, y)), which may be far larger. No one path tells how much
more a pair needs, so pairs go through three steps, each for those that the last could not clear:

1. A bound, from what is known of the two paths.
2. A second opinion: the same grid at a lower order, and rounded differently.
3. Ever finer grids for that pair alone, until two agree or only rounding parts them.

A value that proves right is left as it was, so that a Gram stays an inner product wherever it can.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.solvers.splitting import Errors, distances_from_start, split, split_counts, step_norms, truncation
from gpsig.solvers.tile import Backend, Tile
from gpsig.solvers.tiling import solve

AGREEMENT = 1 / 4  # the part of the tolerance by which two solves may differ
_ORDERS_LOWER = 2  # in the second opinion
_ORDER_MARGIN = 25  # on `_error_beside_lower_order`, as the lower order may be nearly right by chance
_LEAST_PART_IF_ROUNDED = 1 / 8  # of a disagreement is taken for error, where rounding alone may exceed the tolerance
_REACH_MARGIN = 10  # on `_visible_part`, which is exact only for straight lines
_LEAST_REACH = 1e-6  # keeps the balance of a constant path finite
_GATHERED_SHARE = 1 / 3  # of a job's pairs; to solve more, it is quicker to solve all
_PAIRS_AT_ONCE = 1024
_NUMBERS_AT_ONCE = 2**20  # in the gathered paths, before their steps are split

_GAIN = 100  # each finer grid drops so many times less than the last
_MOST_GRIDS = 8
_NEAR_ROUNDING = 1e4  # epsilons; a grid that drops less, and yet gains little, has reached its rounding
_LITTLE_GAIN = 4
_OTHER_START = math.pi / 4  # any factor that changes how the sums round


class Verified(NamedTuple):
    """A job's values after their check.

    Attributes:
        values: `(G, n, m)`, in units of the job's start.
        doubtful: `(P, 3)`, the positions of the pairs that needed finer grids.
        errors: `(P,)`, an estimate of their errors, relative to max(1, |k|).
    """

    values: Tensor
    doubtful: Tensor
    errors: Tensor


class Verifier(NamedTuple):
    """The check of one solved job.

    Attributes:
        job: With whole steps, in the widest dtype, and at the order for that dtype.
        solved_job: As it was solved.
        squares: The kernels of the paths of x, and of y, with themselves.
        errors: Those paths' errors.
        backend: What solved it.
        tolerance: The largest error, relative to max(1, |k|).
        lift_precision: The dtype in which the static kernel is evaluated.
    """

    job: Tile
    solved_job: Tile
    squares: tuple[Tensor, Tensor]
    errors: tuple[Errors, Errors]
    backend: Backend
    tolerance: float
    lift_precision: torch.dtype

    def verify(self, values: Tensor) -> Verified:
        """Solve again, with gradients, those of the job's `(G, n, m)` values that are off."""
        pairs = self._doubtful(values)
        if not len(pairs):
            return Verified(values, pairs, values.new_empty(0))

        settled = [self._settle(chunk, _at(values.detach(), chunk)) for chunk in self._chunks(pairs)]
        better, is_off, errors = (torch.cat(parts) for parts in zip(*settled, strict=True))
        batch, row, column = pairs[is_off].unbind(1)
        better = better.to(values.dtype)
        values = values.index_put((batch, row, column), better)
        if self.job.upper:
            values = values.index_put((batch, column, row), better)
        return Verified(values, pairs, errors)

    @torch.no_grad()
    def _doubtful(self, values: Tensor) -> Tensor:
        """`(P, 3)`: the pairs that neither the bound nor a second opinion clears. If the job is `upper`, i < j."""
        x, y = self.errors
        x_norms, y_norms = (squares.sqrt() for squares in self.squares)
        allowed = self.tolerance * values.abs().clamp_min(self.job.start)
        # What is left of a normalised error, once rounding has had its part.
        room = allowed / (x_norms[:, :, None] * y_norms[:, None]) - x.rounding[:, :, None] - y.rounding[:, None]
        is_suspect = x.truncation[:, :, None] + y.truncation[:, None] > room
        if self.job.upper:
            is_suspect = is_suspect.triu(1)
        if not is_suspect.any():
            return is_suspect.nonzero()

        x_reach, y_reach = _reaches(self.job)
        x_seen = x.truncation[:, :, None] * self._visible_part(y_reach)[:, None]
        y_seen = y.truncation[:, None] * self._visible_part(x_reach)[:, :, None]
        pairs = (is_suspect & (x_seen + y_seen > room)).nonzero()
        if not len(pairs):
            return pairs

        batch, row, column = pairs.unbind(1)
        balance = _balance(x_reach[batch, row], y_reach[batch, column])
        longest_part = torch.maximum(x.longest_part[batch, row] * balance, y.longest_part[batch, column] / balance)
        part = self._error_beside_lower_order(longest_part)
        part = torch.where(_at(room, pairs) > 0, part, part.clamp_min(_LEAST_PART_IF_ROUNDED))
        errors = part * (self._second_opinion(pairs) - _at(values, pairs)).abs()
        return pairs[~(errors <= AGREEMENT * _at(allowed, pairs))]

    def _visible_part(self, reach: Tensor) -> Tensor:
        """How much of what is dropped from a partner's series a path of this reach can see.

        The first term dropped is a step to the power N + 1. It meets that term of the path's own travel along it.
        """
        terms = self.solved_job.order + 1
        return (_REACH_MARGIN * (2 * reach) ** terms / math.factorial(terms)).clamp_max(1)

    def _error_beside_lower_order(self, longest_part: Tensor) -> Tensor:
        """The job's error as a part of the second opinion's: the ratio of the first terms that they drop."""
        ratio = longest_part**_ORDERS_LOWER / math.perm(self.solved_job.order + 1, _ORDERS_LOWER)
        return (_ORDER_MARGIN * ratio).clamp_max(1)

    def _second_opinion(self, pairs: Tensor) -> Tensor:
        job = self.solved_job._replace(order=self.solved_job.order - _ORDERS_LOWER)
        if len(pairs) > _GATHERED_SHARE * job.pairs:
            return _at(self._solve_differently(job, 1), pairs)
        return torch.cat([self._solve_differently(_gathered(job, chunk), 1).flatten() for chunk in self._chunks(pairs)])

    def _settle(self, pairs: Tensor, first_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The new values of those pairs that are off, which they are, and every pair's relative error."""
        with torch.no_grad():
            values, limits, grids, errors = self._search(pairs, first_values.to(self.job.x.points.dtype))
            scales = values.abs().clamp_min(self.job.start)
            is_off = (values - first_values).abs() > AGREEMENT * self.tolerance * scales
        if self.job.needs_gradients:
            for grid in grids[is_off].unique().tolist():
                chosen = is_off & (grids == grid)
                values = values.index_put((chosen,), self._solve_finely(pairs[chosen], limits[chosen], grid)[0])
        return values[is_off], is_off, errors / scales

    def _search(self, pairs: Tensor, first_values: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """For each pair: its last value, that grid's limit on truncation, that grid's number, and the last change."""
        epsilon = torch.finfo(first_values.dtype).eps
        finest = epsilon / _GAIN
        values = first_values.clone()
        limits = torch.empty_like(values)
        grids = torch.zeros_like(pairs[:, 0])
        changes = torch.full_like(values, math.inf)
        dropped = self._first_dropped(pairs).clamp_max(self.tolerance)
        active = torch.arange(len(pairs), device=pairs.device)
        for grid in range(1, _MOST_GRIDS + 1):
            limit = (dropped / _GAIN).clamp_min(finest)
            finer, dropped = self._solve_finely(pairs[active], limit, grid)
            change = (finer - values[active]).abs()
            is_done = change <= AGREEMENT * self.tolerance * finer.abs().clamp_min(self.job.start)
            if grid > 1:  # the first change is the error of the old value, which says nothing of the new one's
                gains_little = (limit < _NEAR_ROUNDING * epsilon) & (_LITTLE_GAIN * change > changes[active])
                is_done |= gains_little | (limit == finest)
            values[active] = finer
            limits[active] = limit
            grids[active] = grid
            changes[active] = change
            active = active[~is_done]
            dropped = dropped[~is_done]
            if not len(active):
                break
        return values, limits, grids, changes

    def _first_dropped(self, pairs: Tensor) -> Tensor:
        """What the job's own grid drops from the worse of each pair's paths, once they are balanced."""
        x, y = self.errors
        batch, row, column = pairs.unbind(1)
        factor = _balance(*_reaches(_gathered(self.job, pairs))).flatten() ** (self.solved_job.order + 1)
        return torch.maximum(x.dropped[batch, row] * factor, y.dropped[batch, column] / factor)

    def _solve_finely(self, pairs: Tensor, limit: Tensor, grid: int) -> tuple[Tensor, Tensor]:
        """The pairs' values on grids that drop at most `limit` from either balanced path, and what they do drop."""
        tile = _gathered(self.job, pairs)
        sides = []
        dropped = []
        for paths, norms in zip((tile.x, tile.y), balanced_step_norms(tile), strict=True):
            counts = split_counts(norms, limit[:, None], tile.order)
            sides.append(split(paths, counts))
            dropped.append(truncation(norms, counts, tile.order))
        values = self._solve_differently(tile._replace(x=sides[0], y=sides[1]), grid)
        return values.flatten(), torch.maximum(*dropped).flatten()

    def _solve_differently(self, tile: Tile, variant: int) -> Tensor:
        return solve_differently(tile, self.backend, self.lift_precision, variant)

    def _chunks(self, pairs: Tensor) -> tuple[Tensor, ...]:
        numbers_in_a_pair = sum(self.solved_job.steps) * self.job.x.points.shape[-1]
        return pairs.split(max(1, min(_PAIRS_AT_ONCE, _NUMBERS_AT_ONCE // numbers_in_a_pair)))


def solve_differently(tile: Tile, backend: Backend, lift_precision: torch.dtype, variant: int) -> Tensor:
    """The tile's values, with other rounding errors for each `variant` from 1 on, for a comparison to see."""
    epsilon = max(torch.finfo(tile.x.points.dtype).eps, torch.finfo(lift_precision).eps)
    nudge = 1 + epsilon * (variant % 2)
    x, y = (paths._replace(points=paths.points * nudge) for paths in (tile.x, tile.y))
    factor = _OTHER_START**variant
    return solve(tile._replace(x=x, y=y, start=tile.start * factor), backend).values.div_(factor)


@torch.no_grad()
def balanced_step_norms(tile: Tile) -> tuple[Tensor, Tensor]:
    """The lengths of the steps of x and of y, once each pair's two paths have one size. A batch has one pair."""
    balance = _balance(*_reaches(tile))[..., None]
    return step_norms(tile.lift, tile.x.points) * balance, step_norms(tile.lift, tile.y.points) * (1 / balance)


def _at(values: Tensor, pairs: Tensor) -> Tensor:
    return values[pairs.unbind(1)]


def _gathered(tile: Tile, pairs: Tensor) -> Tile:
    """The tile's pairs at `(P, 3)` positions, each as a batch of its own."""
    batch, row, column = pairs.unbind(1)
    return tile._replace(
        x=tile.x.map(lambda part: part[batch, row, None]),
        y=tile.y.map(lambda part: part[batch, column, None]),
        lift=tile.lift._replace(parameters=tile.lift.parameters[batch]),
        upper=False,
    )


@torch.no_grad()
def _reaches(tile: Tile) -> tuple[Tensor, Tensor]:
    """How far each path of x, `(G, n)`, and of y gets from its start."""
    x, y = (distances_from_start(tile.lift, paths.points).amax(-1) for paths in (tile.x, tile.y))
    return x.clamp_min(_LEAST_REACH), y.clamp_min(_LEAST_REACH)


def _balance(x_reach: Tensor, y_reach: Tensor) -> Tensor:
    """The factor that, times x and over y, gives two paths one size.

    That changes no cell. So a small path needs as many parts as the large one that it meets.
    """
    return (y_reach / x_reach).sqrt()
