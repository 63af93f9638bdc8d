"""Brings unnormalised values within a tolerance of max(1, |k|), by solving again in other ways and comparing.

`conditioning.refine` makes a value right beside √(k(x, x) k(y, y)), which may be far larger, and no one path tells how
much more a pair needs. `Verifier` checks the PDE's solution at a grid's last corner, and `solve_prefixes` every corner.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.errors import NumericalError
from gpsig.runtime.memory import require_memory
from gpsig.solvers.conditioning import (
    ADAPTIVE_ORDER,
    LONGEST_STEP,
    Errors,
    SolveOptions,
    distances_from_start,
    split,
    split_counts,
    step_norms,
    truncation,
)
from gpsig.solvers.planning import require_room, tile_budget
from gpsig.solvers.tile import BATCH_AXIS, Tile
from gpsig.solvers.tiling import as_batches, select, solve

RESCALE = "Rescale the paths, lower the static kernel's outputscale or variance, or raise its lengthscale."
LOST = 1e-3  # an estimated error comes from one comparison, so a value with a larger one may have no digit at all

_AGREEMENT = 1 / 4  # the part of the tolerance by which two solves may differ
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

# For prefixes.
_ORDERS_HIGHER = 2  # in the second solve
_FIRST_LIMIT = 1 / 8  # on what a path's series drop, as a part of the tolerance
_AIM = 1 / 10  # a finer grid aims at this part of the allowed error
_FINEST = 1 / 100  # epsilons; dropping less gains nothing
_MOST_ATTEMPTS = 4
_GRID_COPIES = 4  # that are alive while two solves are compared


class Verifier(NamedTuple):
    """Checks one solved job. Its pairs go through three steps, each for those that the last could not clear:

    1. A bound, from what is known of the two paths.
    2. A second opinion: the same grid at a lower order, and rounded differently.
    3. Ever finer grids for that pair alone, until two agree or only rounding parts them.

    A value that proves right is left as it was, so that a Gram stays an inner product wherever it can.
    """

    job: Tile  # with whole steps, in the widest dtype, and at the order for that dtype
    solved_job: Tile  # as it was solved
    squares: tuple[Tensor, Tensor]  # the kernels of the paths of x, and of y, with themselves
    errors: tuple[Errors, Errors]  # those paths'
    options: SolveOptions

    def verify(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The job's `(G, n, m)` values, with those that are off solved again, with gradients.

        Also the `(P, 3)` positions of the pairs that needed finer grids, and an estimate of their relative errors.
        """
        pairs = self._doubtful(values)
        if not len(pairs):
            return values, pairs, values.new_empty(0)

        settled = [self._settle(chunk, _at(values.detach(), chunk)) for chunk in self._chunks(pairs)]
        better, is_off, errors = (torch.cat(parts) for parts in zip(*settled, strict=True))
        batch, row, column = pairs[is_off].unbind(1)
        better = better.to(values.dtype)
        values = values.index_put((batch, row, column), better)
        if self.job.upper:
            values = values.index_put((batch, column, row), better)
        return values, pairs, errors

    @torch.no_grad()
    def _doubtful(self, values: Tensor) -> Tensor:
        """`(P, 3)`: the pairs that neither the bound nor a second opinion clears. If the job is `upper`, i < j."""
        x, y = self.errors
        x_norms, y_norms = (squares.sqrt() for squares in self.squares)
        allowed = self.options.tolerance * values.abs().clamp_min(self.job.start)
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
        return pairs[~(errors <= _AGREEMENT * _at(allowed, pairs))]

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
            return _at(_solve_differently(job, self.options, 1), pairs)
        return torch.cat(
            [_solve_differently(_gathered(job, chunk), self.options, 1).flatten() for chunk in self._chunks(pairs)]
        )

    def _settle(self, pairs: Tensor, first_values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The new values of those pairs that are off, which they are, and every pair's relative error."""
        with torch.no_grad():
            values, limits, grids, errors = self._search(pairs, first_values.to(self.job.x.points.dtype))
            scales = values.abs().clamp_min(self.job.start)
            is_off = (values - first_values).abs() > _AGREEMENT * self.options.tolerance * scales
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
        dropped = self._first_dropped(pairs).clamp_max(self.options.tolerance)
        active = torch.arange(len(pairs), device=pairs.device)
        for grid in range(1, _MOST_GRIDS + 1):
            limit = (dropped / _GAIN).clamp_min(finest)
            finer, dropped = self._solve_finely(pairs[active], limit, grid)
            change = (finer - values[active]).abs()
            is_done = change <= _AGREEMENT * self.options.tolerance * finer.abs().clamp_min(self.job.start)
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
        for paths, norms in zip((tile.x, tile.y), _balanced_step_norms(tile), strict=True):
            counts = split_counts(norms, limit[:, None], tile.order)
            sides.append(split(paths, counts))
            dropped.append(truncation(norms, counts, tile.order))
        values = _solve_differently(tile._replace(x=sides[0], y=sides[1]), self.options, grid)
        return values.flatten(), torch.maximum(*dropped).flatten()

    def _chunks(self, pairs: Tensor) -> tuple[Tensor, ...]:
        numbers_in_a_pair = sum(self.solved_job.steps) * self.job.x.points.shape[-1]
        return pairs.split(max(1, min(_PAIRS_AT_ONCE, _NUMBERS_AT_ONCE // numbers_in_a_pair)))


def _solve_differently(tile: Tile, options: SolveOptions, variant: int) -> Tensor:
    """The tile's values, with other rounding errors for each `variant` from 1 on, for a comparison to see."""
    epsilon = max(torch.finfo(tile.x.points.dtype).eps, torch.finfo(options.lift_precision).eps)
    nudge = 1 + epsilon * (variant % 2)
    x, y = (paths._replace(points=paths.points * nudge) for paths in (tile.x, tile.y))
    factor = _OTHER_START**variant
    return solve(tile._replace(x=x, y=y, start=tile.start * factor), options.backend).values.div_(factor)


@torch.no_grad()
def _balanced_step_norms(tile: Tile) -> tuple[Tensor, Tensor]:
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


def solve_prefixes(job: Tile, options: SolveOptions) -> Tensor:
    """`(G, n, m, L - 1, M - 1)`: k at every cell's last corner of a gridded job, in the options' dtype.

    A prefix may be badly conditioned where its whole path is not, so nothing known of a path vouches for them. Each
    grid is solved twice instead, with other rounding and, for the PDE's solution, at a higher order. A pair whose two
    grids differ is solved again, more widely or more finely. A value that overflows, or is lost in rounding, raises
    `NumericalError`.
    """
    pairs = as_batches(job)
    widest = job.x.points.dtype
    dtype = options.dtype if job.lift.fusable else widest
    limits = job.x.points.new_full((job.pairs,), _FIRST_LIMIT * options.tolerance)
    values, errors = _PrefixSolver(options).settle(pairs, dtype, limits, _MOST_ATTEMPTS)

    is_lost = ~(errors <= LOST)
    if is_lost.any():
        position = int(is_lost.nonzero()[0])
        if not values[position].isfinite().all():
            raise _overflow(options.dtype)
        raise NumericalError(
            f"The kernel of some prefixes of pair {position} is lost in rounding, as terms far larger than the result "
            f"cancel. {RESCALE}"
        )
    return values.unflatten(0, job.shape)


def _overflow(dtype: torch.dtype) -> NumericalError:
    return NumericalError(f"The kernel of some prefixes is not finite in {dtype}. {RESCALE}")


class _PrefixSolver(NamedTuple):
    """Works on tiles with one pair to a batch, in their widest dtype."""

    options: SolveOptions

    @property
    def _allowed(self) -> float:
        """The error with which a pair is left as it is."""
        return _AGREEMENT * self.options.tolerance

    def settle(self, tile: Tile, dtype: torch.dtype, limits: Tensor, attempts: int) -> tuple[Tensor, Tensor]:
        """The pairs' grids `(G, L - 1, M - 1)`, and the worst error in each, relative to max(1, |k|).

        The first of the `attempts` works in `dtype`. For the PDE's solution, the `(G,)` `limits` bound what the series
        drop.
        """
        widest = tile.x.points.dtype
        counts, dropped = None, torch.zeros_like(limits)
        if self.options.order is None:
            tile = tile._replace(order=ADAPTIVE_ORDER[dtype])
            counts, dropped = self._split_counts(tile, limits)
        values, errors = self._solve_in_chunks(tile.to(dtype), counts)

        finest = _FINEST * torch.finfo(widest).eps
        is_off = ~(errors <= self._allowed)
        if dtype == widest:
            is_off &= (dropped > finest) & errors.isfinite()
            limits = (dropped * _AIM * self._allowed / errors).clamp_min(finest)
        if attempts == 1 or not is_off.any():
            return values, errors
        again = is_off.nonzero()[:, 0]
        better, their_errors = self.settle(select(tile, BATCH_AXIS, again), widest, limits[again], attempts - 1)
        if dtype != widest and values.requires_grad and not values.isfinite().all():
            # An overflow would spoil the gradients, though its values are replaced. So the rest are solved without it.
            kept = (~is_off).nonzero()[:, 0]
            values = torch.zeros_like(values)
            if len(kept):
                kept_values, _ = self.settle(select(tile, BATCH_AXIS, kept), dtype, limits[kept], 1)
                values = values.index_copy(0, kept, kept_values)
        return values.index_copy(0, again, better), errors.index_copy(0, again, their_errors)

    def _split_counts(self, tile: Tile, limits: Tensor) -> tuple[list[Tensor] | None, Tensor]:
        """The parts of each step of x and of y, or None if all stay whole, and what each pair then drops."""
        norms = _balanced_step_norms(tile)
        if not all(each.max() <= LONGEST_STEP for each in norms):
            raise _overflow(self.options.dtype)
        counts = [split_counts(each, limits[:, None], tile.order) for each in norms]
        x_dropped, y_dropped = (truncation(*each, tile.order) for each in zip(norms, counts, strict=True))
        splits = any(each.max() > 1 for each in counts)
        return counts if splits else None, torch.maximum(x_dropped, y_dropped).flatten()

    def _solve_in_chunks(self, tile: Tile, counts: list[Tensor] | None) -> tuple[Tensor, Tensor]:
        """Split steps make a grid larger than its result, and the second solve is not kept. Neither may add up."""
        ends = None
        if counts is not None:
            ends = [each[:, 0].cumsum(-1) - 1 for each in counts]  # each step's last part
            x, y = (split(*each)._replace(lengths=None) for each in zip((tile.x, tile.y), counts, strict=True))
            tile = tile._replace(x=x, y=y)
        device = tile.x.points.device
        pair_bytes = _GRID_COPIES * math.prod(tile.steps) * tile.x.points.element_size()
        require_memory(pair_bytes, device, f"A grid of {tile.steps[0]:,} x {tile.steps[1]:,} cells", RESCALE)
        require_room(tile, self.options.backend)

        size = max(1, tile_budget(device) // pair_bytes)
        parts = []
        for first in range(0, tile.pairs, size):
            chunk = slice(first, first + size)
            chunk_ends = None if ends is None else [each[chunk] for each in ends]
            parts.append(self._solve_twice(select(tile, BATCH_AXIS, chunk), chunk_ends))
        if len(parts) == 1:
            return parts[0]
        values, errors = zip(*parts, strict=True)
        return torch.cat(values), torch.cat(errors)

    def _solve_twice(self, tile: Tile, ends: list[Tensor] | None) -> tuple[Tensor, Tensor]:
        values = _at_ends(solve(tile, self.options.backend).values, ends)
        with torch.no_grad():
            order = self.options.order or tile.order + _ORDERS_HIGHER
            others = _solve_differently(tile._replace(order=order), self.options, variant=1)
            differences = _at_ends(others, ends).sub_(values).abs_()
            errors = differences.amax((1, 2))
            if not errors.max() <= self._allowed:  # otherwise the relative errors, which are no larger, can be spared
                errors = differences.div_(values.abs().clamp_min_(1)).amax((1, 2))
        narrowed = values.to(self.options.dtype)
        if narrowed is not values:
            errors = errors.where(narrowed.isfinite().flatten(1).all(1), math.nan)
        return narrowed, errors.float()  # one dtype for every attempt


def _at_ends(values: Tensor, ends: list[Tensor] | None) -> Tensor:
    """`(G, L - 1, M - 1)`: a solution's values where whole steps end."""
    values = values.flatten(0, 2)
    if ends is None:
        return values
    rows, columns = ends
    pairs = torch.arange(len(values), device=values.device)
    return values[pairs[:, None, None], rows[:, :, None], columns[:, None, :]]
