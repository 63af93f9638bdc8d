"""The signature kernel of every pair of prefixes."""

from __future__ import annotations

from typing import overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from gpsig.data.paths import PaddedPaths
from gpsig.data.typing import PathsLike
from gpsig.kernels import blocks
from gpsig.kernels.arguments import Tensors, evaluate
from gpsig.kernels.checks import common_device, result_shape
from gpsig.kernels.covariance import Settings, check_order
from gpsig.kernels.lifts import StaticKernel
from gpsig.kernels.problem import Problem
from gpsig.runtime.memory import require_memory
from gpsig.runtime.precision import without_autocast
from gpsig.solvers.accuracy import ADAPTIVE_ORDER, Request
from gpsig.solvers.backends import choose_backend
from gpsig.solvers.prefixes import solve_prefixes
from gpsig.solvers.tile import Tile

RESULT_COPIES = 2  # that are alive at once


@overload
def signature_grid(  # type: ignore[overload-overlap]
    x: Tensors,
    y: PathsLike,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    backend: str | None = None,
) -> Tensor: ...


@overload
def signature_grid(  # type: ignore[overload-overlap]
    x: PathsLike,
    y: Tensors,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    backend: str | None = None,
) -> Tensor: ...


@overload
def signature_grid(
    x: PathsLike,
    y: PathsLike,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    backend: str | None = None,
) -> NDArray[np.floating]: ...


def signature_grid(
    x: PathsLike,
    y: PathsLike,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    backend: str | None = None,
) -> Tensor | NDArray[np.floating]:
    """The signature kernel of every prefix of each path of `x` with every prefix of the matching path of `y`.

        grid[..., i, j] = k(x[..., : i + 1, :], y[..., : j + 1, :]),

    where k is the kernel that `signature_kernel` defines. So the first row and column are 1, and the last corner is
    that function's value. Past the end of a list's shorter paths, the last row or column repeats.

    Args:
        x: Paths `(..., L, channels)`, as a tensor or an array, or a list of paths of at most L points.
        y: Paths of M points, whose leading dimensions broadcast with those of `x`.
        static_kernel: As in `signature_kernel`.
        order: As in `signature_kernel`. Its accuracy holds for every prefix.
        backend: As in `signature_kernel`.

    Returns:
        `(..., L, M)`: a differentiable tensor if either input holds one, and otherwise an array.

    Raises:
        ValueError: If a path is empty or not finite, or the shapes do not fit. The message names the path.
        NumericalError: If a value overflows, or is lost in rounding.
        MemoryError: If the result cannot fit in memory. The message gives its size.

    Examples:
        A path that comes back the way it went has the signature of one that never left.

        >>> import gpsig
        >>> out_and_back = [[0], [1], [0]]
        >>> gpsig.signature_grid(out_and_back, [[0], [1]]).round(3).tolist()
        [[1.0, 1.0], [1.0, 2.28], [1.0, 1.0]]
    """
    settings = Settings(static_kernel, None if order is None else check_order(order), False, backend)
    return evaluate(_grid, x, y, settings, paired=True)


def _grid(x: blocks.Paths, y: blocks.Paths | None, settings: Settings) -> Tensor:
    y = x if y is None else y
    x_shape, y_shape = blocks.shape_as_sets(x), blocks.shape_as_sets(y)
    rows, columns = x_shape[-2], y_shape[-2]
    shape = torch.Size([*result_shape(x_shape, y_shape, settings.kernel_batch, paired=True)[:-1], rows, columns])
    dtype = torch.promote_types(x.points.dtype, y.points.dtype)
    device = common_device(x.points, y.points)
    backend = choose_backend(settings.backend, device)
    require_memory(
        RESULT_COPIES * shape.numel() * dtype.itemsize,
        device,
        f"A grid of shape {tuple(shape)}",
        "Pass fewer pairs at a time, or thin the paths. For the last corner alone, call signature_kernel.",
    )
    if shape.numel() == 0:
        return torch.zeros(shape, dtype=dtype, device=device)

    with without_autocast(device):
        # Padding is solved too, since the result has a place for it.
        sides = [PaddedPaths(blocks.as_sets(paths).points) for paths in (x, y)]
        problem = Problem(sides, settings.static_kernel, True, (None, None))
        problem.check_points()
        assert problem.y is not None
        request = Request(backend, settings.order, dtype, problem.precision, normalize=False)
        job = Tile(problem.x, problem.y, problem.lift, settings.order or ADAPTIVE_ORDER[dtype], gridded=True)
        corners = problem.unfold(solve_prefixes(job, request)).squeeze(-3)
    # A path of one point was solved with that point repeated.
    grid = pad(corners[..., : rows - 1, : columns - 1], (1, 0, 1, 0), value=1.0)
    return grid.expand(shape).contiguous()
