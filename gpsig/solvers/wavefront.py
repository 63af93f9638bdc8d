"""Long grids as blocks on a wavefront.

The blocks of one anti-diagonal are independent, so they are solved as one batch: that fills the
lanes and threads with a single pair. Autograd keeps only the blocks' edges, which are the
checkpoints of the backward pass.
"""

import torch
from torch import Tensor

from gpsig.solvers.planning import divide
from gpsig.solvers.reference import boundary
from gpsig.solvers.tile import BATCH_AXIS, Solution, Solver, Tile, TilePaths


def solve_in_blocks(tile: Tile, longest: int, solve: Solver) -> Solution:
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
            x=_as_batches(x_segments, low, high),
            y=_as_batches(y_segments, low + y_shift, high + y_shift),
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


def _as_batches(segments: TilePaths, low: int, high: int) -> TilePaths:
    return segments.map(lambda part: part[low:high].flatten(0, 1))
