"""Solves a job of any size on a back end: cuts a large one as `planning` chooses, and joins small ones.

A long grid is cut into blocks on a wavefront. Those of one anti-diagonal are independent, so they are solved as one
batch, which fills the lanes and threads with a single pair. Autograd keeps only the blocks' edges, which are the
checkpoints of the backward pass.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from gpsig.runtime.memory import release_freed_memory
from gpsig.solvers.planning import TilePlan, divide, lengths_by_axis, plan_tile
from gpsig.solvers.profiles import tile_gram
from gpsig.solvers.reference import boundary
from gpsig.solvers.tile import BATCH_AXIS, X_AXIS, Y_AXIS, Backend, Solution, Solver, Tile, TilePaths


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
        solver = partial(_solve_in_blocks, longest=plan.block_steps, solve=block_solver)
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


def _solve_in_blocks(tile: Tile, longest: int, solve: Solver) -> Solution:
    """The tile's values and trace, from blocks of at most `longest` steps to a side."""
    x_steps, y_steps = tile.steps
    down, rows = divide(x_steps, longest)
    across, columns = divide(y_steps, longest)
    batches = tile.shape[BATCH_AXIS]
    x_segments = _segments(tile.x, down, rows)
    # Down an anti-diagonal the segments of y come last to first. Reversed, they are a slice too.
    y_segments = _segments(tile.y, across, columns).map(lambda part: part.flip(0))

    boundary_top, boundary_side = boundary(tile, rows, columns)
    top = boundary_top[:0]
    side = boundary_side[:0]
    traces = []
    corners = {}  # of a gridded tile, by the block's row and column
    for diagonal in range(down + across - 1):
        # The blocks (i, diagonal - i), for low <= i < high.
        low = max(0, diagonal - across + 1)
        high = min(down, diagonal + 1)
        count = high - low
        y_shift = across - 1 - diagonal

        # Each block passes its top down and its side across. Those of the first row and column take the boundary's.
        if low == 0:
            top = torch.cat([boundary_top, top])
        if diagonal < down:
            side = torch.cat([side, boundary_side])
        blocks = tile._replace(
            x=_stacked(x_segments, low, high),
            y=_stacked(y_segments, low + y_shift, high + y_shift),
            lift=tile.lift._replace(parameters=tile.lift.parameters.repeat(count, 1)),
            traced=tile.traced and diagonal % 2 == 0,  # only these anti-diagonals have a block (i, i)
            mirrored=False,
            top=top[: count * batches],  # edges that have left the grid are dropped
            side=side[-count * batches :],
        )
        solution = solve(blocks)
        assert solution.top is not None and solution.side is not None
        top = solution.top
        side = solution.side
        if tile.gridded:
            for row, block in enumerate(solution.values.split(batches), low):
                corners[row, diagonal - row] = block
        if solution.trace is not None:
            by_block = solution.trace.unflatten(0, (count, batches))
            traces.append(by_block[diagonal // 2 - low].clone())  # the copy lets the other blocks' traces go

    if tile.gridded:
        bands = [torch.cat([corners.pop((row, column)) for column in range(across)], -1) for row in range(down)]
        return Solution(torch.cat(bands, -2)[..., :x_steps, :y_steps])
    trace = torch.cat(traces, -1)[..., :x_steps] if tile.traced else None
    return Solution(solution.values, trace=trace)


def _segments(paths: TilePaths, count: int, steps: int) -> TilePaths:
    """The paths cut into `count` segments along a new first dimension. Each starts where the one before it ends."""
    device = paths.points.device
    starts = torch.arange(count, device=device)[:, None] * steps
    positions = starts + torch.arange(steps + 1, device=device)

    def cut(part: Tensor, positions: Tensor) -> Tensor:
        # Past the end the last point repeats, which changes no kernel.
        return part[:, :, positions.clamp_max(part.shape[2] - 1)].movedim(2, 0).contiguous()

    points = cut(paths.points, positions)
    step_weights = None if paths.step_weights is None else cut(paths.step_weights, positions[:, :-1])
    return TilePaths(points, step_weights)


def _stacked(segments: TilePaths, low: int, high: int) -> TilePaths:
    return segments.map(lambda part: part[low:high].flatten(0, 1))


def join_paths(parts: Sequence[TilePaths], axis: int) -> TilePaths:
    """Paths with one number of points, end to end along `axis`. All or none of the parts have step weights."""
    if len(parts) == 1:
        return parts[0]
    points = torch.cat([part.points for part in parts], axis)
    weights = [part.step_weights for part in parts if part.step_weights is not None]
    is_ragged = any(part.lengths is not None for part in parts)
    lengths = torch.cat([part.true_lengths for part in parts], axis) if is_ragged else None
    return TilePaths(points, torch.cat(weights, axis) if weights else None, lengths)


def lengthen(paths: TilePaths, length: int) -> TilePaths:
    """Paths without step weights, padded to `length` points."""
    batches, n, own_length, features = paths.points.shape
    if own_length == length:
        return paths
    padding = paths.points[:, :, -1:].expand(batches, n, length - own_length, features)
    return TilePaths(torch.cat([paths.points, padding], 2), None, paths.lengths)


def as_batches(tile: Tile) -> Tile:
    """A tile that is not `upper`, with each of its pairs as a batch of its own."""
    batches, n, m = tile.shape
    if n * m == 1:
        return tile

    def for_each_pair(part: Tensor) -> Tensor:
        return part.expand(batches, n, m, *part.shape[3:]).reshape(-1, 1, *part.shape[3:])

    x = tile.x.map(lambda part: for_each_pair(part[:, :, None]))
    y = tile.y.map(lambda part: for_each_pair(part[:, None]))
    return tile._replace(x=x, y=y, lift=tile.lift.repeated(n * m))


def solve_together(tiles: Sequence[Tile], backend: Backend) -> list[Solution]:
    """Solve tiles of one pair to a batch in one launch. The first has the settings of all."""
    first = tiles[0]
    if len(tiles) == 1:
        return [solve(first, backend)]
    x = join_paths([tile.x for tile in tiles], BATCH_AXIS)
    mirrored = all(tile.mirrored for tile in tiles)
    y = x if mirrored else join_paths([tile.y for tile in tiles], BATCH_AXIS)
    lift = first.lift._replace(parameters=torch.cat([tile.lift.parameters for tile in tiles]))
    joined = solve(first._replace(x=x, y=y, lift=lift, mirrored=mirrored), backend)

    sizes = [tile.shape[BATCH_AXIS] for tile in tiles]
    values = joined.values.split_with_sizes(sizes)
    traces = [None] * len(tiles) if joined.trace is None else joined.trace.split_with_sizes(sizes)
    return [Solution(own_values, trace=trace) for own_values, trace in zip(values, traces, strict=True)]
