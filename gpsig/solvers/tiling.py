"""Solves a job of any size on a back end, in the tiles that `planning` chooses."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from gpsig.runtime.memory import release_freed_memory
from gpsig.solvers.planning import TilePlan, lengths_by_axis, plan_tile
from gpsig.solvers.profiles import tile_gram
from gpsig.solvers.tile import BATCH_AXIS, X_AXIS, Y_AXIS, Backend, Solution, Solver, Tile, TilePaths
from gpsig.solvers.wavefront import solve_in_blocks


def solve(job: Tile, backend: Backend) -> Solution:
    """The values, and the trace if asked for, of a tile of any size."""
    backend = backend.for_job(job)
    if job.x.lengths is None and job.y.lengths is None:
        return _solve_sorted(job, backend, is_whole_job=True)

    # Neighbours in a tile run in one vector or warp, for as long as its longest pair. So sort them by length.
    permutations = {axis: lengths.argsort(stable=True) for axis, lengths in lengths_by_axis(job).items()}
    for axis, permutation in permutations.items():
        job = select(job, axis, permutation)
    values, _, _, trace = _solve_sorted(job, backend, is_whole_job=True)
    for axis, permutation in permutations.items():
        inverse = permutation.argsort()
        values = values.index_select(axis, inverse)
        if trace is not None:
            trace = trace.index_select(axis, inverse)
    return Solution(values, trace=trace)


def _solve_sorted(job: Tile, backend: Backend, is_whole_job: bool = False) -> Solution:
    tile = job._replace(x=_trimmed(job.x), y=_trimmed(job.y))
    if tile.pairs == 0:
        return Solution(tile.x.points.new_zeros(tile.values_shape))

    plan = plan_tile(tile, backend)
    if plan.split_axis is None:
        solution = _solve_unsplit(tile, plan, backend, is_whole_job)
    elif tile.upper and plan.split_axis != BATCH_AXIS:
        solution = _solve_quadrants(tile, backend)
    else:
        solution = _solve_halves(tile, plan.split_axis, backend)

    if solution.trace is not None and tile.steps != job.steps:
        trimmed_steps = job.steps[0] - tile.steps[0]
        return solution._replace(trace=pad(solution.trace, (0, trimmed_steps)))
    return solution


def _solve_unsplit(tile: Tile, plan: TilePlan, backend: Backend, is_whole_job: bool) -> Solution:
    if plan.fused and plan.block_steps is None:
        return backend.solve(tile)

    solver: Solver = backend.solve if plan.fused else partial(_solve_unfused, backend=backend)
    if plan.block_steps is not None:
        block_solver = solver if plan.fused else _checkpointed(solver)
        solver = partial(solve_in_blocks, longest=plan.block_steps, solve=block_solver)
    # What each tile keeps for the backward pass would add up over the tiles of a job.
    if not is_whole_job:
        solver = _checkpointed(solver)
    return solver(tile)


def _solve_unfused(tile: Tile, backend: Backend) -> Solution:
    return backend.solve(tile._replace(kappa=tile_gram(tile)))


def _checkpointed(solver: Solver) -> Solver:
    """A solver that keeps only its tile for the backward pass, and solves it again then."""
    if not torch.is_grad_enabled():
        return solver

    def solve_with_edges(tile: Tile, top: Tensor | None, side: Tensor | None) -> Solution:
        release_freed_memory()
        return solver(tile._replace(top=top, side=side))

    def solve_in_checkpoint(tile: Tile) -> Solution:
        # Edges go as arguments of their own, so that an outer checkpoint can free them in turn.
        without_edges = tile._replace(top=None, side=None)
        return checkpoint(solve_with_edges, without_edges, tile.top, tile.side, use_reentrant=False)

    return solve_in_checkpoint


def _solve_halves(tile: Tile, axis: int, backend: Backend) -> Solution:
    first, second = (_solve_sorted(select(tile, axis, half), backend) for half in _halves(tile.shape[axis]))
    values = torch.cat([first.values, second.values], axis)
    if first.trace is None or second.trace is None:
        return Solution(values)
    return Solution(values, trace=torch.cat([first.trace, second.trace], axis))


def _solve_quadrants(tile: Tile, backend: Backend) -> Solution:
    """A symmetric tile is two smaller symmetric ones, a full one above the diagonal, and that one's transpose."""

    def quadrant(rows: slice, columns: slice) -> Tensor:
        part = select(select(tile, X_AXIS, rows), Y_AXIS, columns)
        return _solve_sorted(part._replace(upper=rows == columns), backend).values

    first, second = _halves(tile.shape[X_AXIS])
    upper_left = quadrant(first, first)
    upper_right = quadrant(first, second)
    lower_right = quadrant(second, second)
    upper_half = torch.cat([upper_left, upper_right], Y_AXIS)
    lower_half = torch.cat([upper_right.transpose(X_AXIS, Y_AXIS), lower_right], Y_AXIS)
    return Solution(torch.cat([upper_half, lower_half], X_AXIS))


def _halves(size: int) -> tuple[slice, slice]:
    return slice(size // 2), slice(size // 2, None)


def select(tile: Tile, axis: int, positions: slice | Tensor) -> Tile:
    """The tile's batches, x paths or y paths at `positions`."""

    def take(part: Tensor) -> Tensor:
        return part[positions] if axis == BATCH_AXIS else part[:, positions]

    if axis == X_AXIS:
        return tile._replace(x=tile.x.map(take))
    if axis == Y_AXIS:
        return tile._replace(y=tile.y.map(take))
    lift = tile.lift._replace(parameters=take(tile.lift.parameters))
    return tile._replace(x=tile.x.map(take), y=tile.y.map(take), lift=lift)


def _trimmed(paths: TilePaths) -> TilePaths:
    """The paths without the padding that all of them have. On a device, finding it would make the host wait."""
    if paths.lengths is None or not paths.lengths.is_cpu:
        return paths
    longest = int(paths.lengths.max())
    step_weights = None if paths.step_weights is None else paths.step_weights[:, :, : longest - 1]
    return TilePaths(paths.points[:, :, :longest], step_weights, paths.lengths)
