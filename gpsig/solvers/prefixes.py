"""The kernel of every pair of prefixes, which is k at every corner of a pair's grid.

A prefix may be badly conditioned where its whole path is not, so what `accuracy` learns of a path does not vouch for
them. Each grid is solved twice instead, with other rounding and, for the PDE's solution, at a higher order. A pair
whose two grids differ is solved again, more widely or more finely.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.errors import NumericalError
from gpsig.runtime.memory import require_memory
from gpsig.solvers.accuracy import ADAPTIVE_ORDER, LOST, RESCALE, TOLERANCE, Request
from gpsig.solvers.joining import as_batches
from gpsig.solvers.planning import require_room, tile_budget
from gpsig.solvers.splitting import LONGEST_STEP, split, split_counts, truncation
from gpsig.solvers.tile import BATCH_AXIS, Tile
from gpsig.solvers.tiling import select, solve
from gpsig.solvers.verifying import AGREEMENT, balanced_step_norms, solve_differently

_ORDERS_HIGHER = 2  # in the second solve
_FIRST_LIMIT = 1 / 8  # on what a path's series drop, as a part of the tolerance
_AIM = 1 / 10  # a finer grid aims at this part of the allowed error
_FINEST = 1 / 100  # epsilons; dropping less gains nothing
_MOST_ATTEMPTS = 4
_GRID_COPIES = 4  # that are alive while two solves are compared


def solve_prefixes(job: Tile, request: Request) -> Tensor:
    """`(G, n, m, L - 1, M - 1)`: k at every cell's last corner, in the request's dtype. `job` is gridded.

    Raises:
        NumericalError: If a value overflows, or is lost in rounding.
        MemoryError: If a single pair cannot fit in memory.
    """
    pairs = as_batches(job)
    widest = job.x.points.dtype
    dtype = request.dtype if job.lift.fusable else widest
    limits = job.x.points.new_full((job.pairs,), _FIRST_LIMIT * TOLERANCE[request.precision])
    values, errors = _Solver(request).settle(pairs, dtype, limits, _MOST_ATTEMPTS)

    is_lost = ~(errors <= LOST)
    if is_lost.any():
        position = int(is_lost.nonzero()[0])
        if not values[position].isfinite().all():
            raise _overflow(request.dtype)
        raise NumericalError(
            f"The kernel of some prefixes of pair {position} is lost in rounding, as terms far larger than the result "
            f"cancel. {RESCALE}"
        )
    return values.unflatten(0, job.shape)


def _overflow(dtype: torch.dtype) -> NumericalError:
    return NumericalError(f"The kernel of some prefixes is not finite in {dtype}. {RESCALE}")


class _Solver(NamedTuple):
    """Works on tiles with one pair to a batch, in their widest dtype."""

    request: Request

    @property
    def _allowed(self) -> float:
        """The error with which a pair is left as it is."""
        return AGREEMENT * TOLERANCE[self.request.precision]

    def settle(self, tile: Tile, dtype: torch.dtype, limits: Tensor, attempts: int) -> tuple[Tensor, Tensor]:
        """The pairs' grids `(G, L - 1, M - 1)`, and the worst error in each, relative to max(1, |k|).

        Args:
            tile: The pairs.
            dtype: The one to work in at first.
            limits: `(G,)`, on what the series drop, if the order stands for the PDE's solution.
            attempts: How many may be made.
        """
        widest = tile.x.points.dtype
        counts, dropped = None, torch.zeros_like(limits)
        if self.request.order is None:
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
                values = values.index_copy(
                    0, kept, self.settle(select(tile, BATCH_AXIS, kept), dtype, limits[kept], 1)[0]
                )
        return values.index_copy(0, again, better), errors.index_copy(0, again, their_errors)

    def _split_counts(self, tile: Tile, limits: Tensor) -> tuple[list[Tensor] | None, Tensor]:
        """The parts of each step of x and of y, or None if all stay whole, and what each pair then drops."""
        norms = balanced_step_norms(tile)
        if not all(each.max() <= LONGEST_STEP for each in norms):
            raise _overflow(self.request.dtype)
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
        require_room(tile, self.request.backend)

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
        backend = self.request.backend
        values = _at_ends(solve(tile, backend).values, ends)
        with torch.no_grad():
            order = self.request.order or tile.order + _ORDERS_HIGHER
            others = solve_differently(tile._replace(order=order), backend, self.request.lift_precision, variant=1)
            differences = _at_ends(others, ends).sub_(values).abs_()
            errors = differences.amax((1, 2))
            if not errors.max() <= self._allowed:  # otherwise the relative errors, which are no larger, can be spared
                errors = differences.div_(values.abs().clamp_min_(1)).amax((1, 2))
        narrowed = values.to(self.request.dtype)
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
