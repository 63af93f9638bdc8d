"""The signature kernel as functions: its values, its Gram, its levels and its prefixes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, TypeAlias, TypedDict, Unpack, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.functional import pad

from gpsig.data.clean import holds_tensors, read_clean
from gpsig.data.paths import PaddedPaths, RaggedPaths
from gpsig.data.typing import PathsLike
from gpsig.kernels import blocks
from gpsig.kernels.checks import common_device, result_shape
from gpsig.kernels.covariance import FoldedPaths, KernelSpec, check_depth, check_order, worth_finding_padding
from gpsig.kernels.lifts import StaticKernel, check_static_kernel
from gpsig.runtime.hosting import beneath_transforms, eager, is_transformed
from gpsig.runtime.memory import require_memory
from gpsig.runtime.precision import without_autocast
from gpsig.solvers.backends import choose_backend
from gpsig.solvers.conditioning import ADAPTIVE_ORDER, SolveOptions
from gpsig.solvers.tile import Tile
from gpsig.solvers.verifying import solve_prefixes

RESULT_COPIES = 2  # that are alive at once

Tensors: TypeAlias = Tensor | Sequence[Tensor]


# The functions' keywords, for their overloads.
class _GridOptions(TypedDict, total=False):
    order: int | None
    backend: str | None


class KernelOptions(_GridOptions, total=False):
    normalize: bool


class _LevelOptions(KernelOptions, total=False):
    depth: int


@overload
def signature_kernel(  # type: ignore[overload-overlap]
    x: Tensors, y: PathsLike, static_kernel: StaticKernel | None = None, **options: Unpack[KernelOptions]
) -> Tensor: ...


@overload
def signature_kernel(  # type: ignore[overload-overlap]
    x: PathsLike, y: Tensors, static_kernel: StaticKernel | None = None, **options: Unpack[KernelOptions]
) -> Tensor: ...


@overload
def signature_kernel(
    x: PathsLike, y: PathsLike, static_kernel: StaticKernel | None = None, **options: Unpack[KernelOptions]
) -> NDArray[np.floating] | np.floating: ...


def signature_kernel(
    x: PathsLike,
    y: PathsLike,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor | NDArray[np.floating] | np.floating:
    """The signature kernel of each path of `x` with the matching path of `y`.

    The static kernel κ(u, v) = ⟨φ(u), φ(v)⟩ lifts each point, and straight lines join the lifted points. The result is
    the inner product of the two lifted paths' signatures. It is the value at their ends of the solution of

        ∂²k/∂s∂t = ⟨dφ(x)/ds, dφ(y)/dt⟩ k,    k(0, ·) = k(·, 0) = 1.

    See Salvi, Cass, Foster, Lyons and Yang, *The Signature Kernel is the solution of a Goursat PDE*, 2021,
    [arXiv:2006.14794](https://arxiv.org/abs/2006.14794).

    Args:
        x: Paths `(..., length, channels)`, as a tensor or an array, or a list of paths of unequal length.
        y: Paths of any length, whose leading dimensions broadcast with those of `x`.
        static_kernel: The lift: a GPyTorch kernel, or a function from points `(..., L, C)` and
            `(..., M, C)` to their Gram `(..., L, M)`. None is the linear kernel.
        order: Where each cell's series is cut, from 1 to 12. None gives the PDE's solution, to 1e-6 of
            max(1, |k|) in float64 and 1e-4 in float32, wherever rounding allows.
        normalize: Divide by √(k(x, x) k(y, y)).
        backend: "torch", "cpu" or "triton". None picks the fastest for the paths' device.

    Returns:
        The values `(...)`: a differentiable tensor if either input holds one, and otherwise an array. They are in
            float32 if both inputs are, and otherwise in float64.

    Raises:
        ValueError: If a path is empty or not finite, or the shapes do not fit. The message names the path.
        NumericalError: If floating point cannot give the answer, or at `order=None` leaves a value no sure digit.

    Examples:
        Two straight lines whose increments have inner product a give the Bessel function I₀(2√a).

        >>> import gpsig
        >>> from scipy.special import i0
        >>> x = [[0, 0], [1, 2]]
        >>> y = [[0, 0], [1, 0.5], [2, 1]]
        >>> print(f"{gpsig.signature_kernel(x, y):.4f} {i0(2 * 4**0.5):.4f}")
        11.3019 11.3019
    """
    return evaluate(blocks.paired_values, x, y, KernelSpec(static_kernel, order, normalize, backend), paired=True)


@overload
def signature_gram(  # type: ignore[overload-overlap]
    x: Tensors, y: PathsLike | None = None, static_kernel: StaticKernel | None = None, **options: Unpack[KernelOptions]
) -> Tensor: ...


@overload
def signature_gram(  # type: ignore[overload-overlap]
    x: PathsLike, y: Tensors, static_kernel: StaticKernel | None = None, **options: Unpack[KernelOptions]
) -> Tensor: ...


@overload
def signature_gram(
    x: PathsLike,
    y: PathsLike | None = None,
    static_kernel: StaticKernel | None = None,
    **options: Unpack[KernelOptions],
) -> NDArray[np.floating]: ...


def signature_gram(
    x: PathsLike,
    y: PathsLike | None = None,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor | NDArray[np.floating]:
    """The signature kernel of every path of `x` with every path of `y`.

        K[i, j] = k(x[i], y[j]),

    where k is the kernel of Salvi et al. (2021) that `signature_kernel` defines. A list of paths takes memory in
    proportion to its points, however unequal their lengths.

    Args:
        x: Paths `(..., n, length, channels)`, or a list of n paths of unequal length.
        y: Likewise, m paths. None means `x` itself, at half the cost; that Gram is positive semi-definite.
        static_kernel: As in `signature_kernel`.
        order: As in `signature_kernel`.
        normalize: As in `signature_kernel`.
        backend: As in `signature_kernel`.

    Returns:
        The Gram `(..., n, m)`: a differentiable tensor if either input holds one, and otherwise an array.

    Raises:
        ValueError: If a path is empty or not finite, or the shapes do not fit. The message names the path.
        NumericalError: If floating point cannot give the answer.
        MemoryError: If the result cannot fit in memory.

    Examples:
        The kernel sees which of a path's moves comes first, but not how finely they are sampled.

        >>> import gpsig
        >>> right_then_up = [[0, 0], [1, 0], [1, 1]]
        >>> with_a_midpoint = [[0, 0], [0.5, 0], [1, 0], [1, 1]]
        >>> up_then_right = [[0, 0], [0, 1], [1, 1]]
        >>> paths = [right_then_up, with_a_midpoint, up_then_right]
        >>> gpsig.signature_gram(paths, normalize=True).round(2).tolist()
        [[1.0, 1.0, 0.68], [1.0, 1.0, 0.68], [0.68, 0.68, 1.0]]
    """
    return _gram("signature_gram", x, y, KernelSpec(static_kernel, order, normalize, backend))


@overload
def signature_levels(  # type: ignore[overload-overlap]
    x: Tensors, y: PathsLike | None = None, static_kernel: StaticKernel | None = None, **options: Unpack[_LevelOptions]
) -> Tensor: ...


@overload
def signature_levels(  # type: ignore[overload-overlap]
    x: PathsLike, y: Tensors, static_kernel: StaticKernel | None = None, **options: Unpack[_LevelOptions]
) -> Tensor: ...


@overload
def signature_levels(
    x: PathsLike,
    y: PathsLike | None = None,
    static_kernel: StaticKernel | None = None,
    **options: Unpack[_LevelOptions],
) -> NDArray[np.floating]: ...


def signature_levels(
    x: PathsLike,
    y: PathsLike | None = None,
    static_kernel: StaticKernel | None = None,
    *,
    depth: int = 4,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor | NDArray[np.floating]:
    """The inner products of the signatures of every path of `x` and every path of `y`, level by level.

    With a the inner products of the two lifted paths' steps, as in `signature_kernel`, level 0 is 1, and at `order=1`

        kₘ(x, y) = Σ a[i₁, j₁] ⋯ a[iₘ, jₘ]    over i₁ < … < iₘ and j₁ < … < jₘ.

    A higher order lets an index repeat, up to so many times. All the levels add up to `signature_gram` at that order.
    Memory does not grow with the product of the paths' lengths. See Király and Oberhauser, *Kernels for sequentially
    ordered data*, [JMLR 20](https://jmlr.org/papers/v20/16-314.html), 2019.

    Args:
        x: Paths `(..., n, length, channels)`, or a list of n paths of unequal length.
        y: Likewise, m paths. None means `x` itself, at half the cost; each level is then positive semi-definite.
        static_kernel: As in `signature_kernel`.
        depth: The last level, from 1 to 12.
        order: From 1, the fastest, to 12. None, or `depth` and more, gives the signatures' exact levels.
        normalize: Divide each level by √(kₘ(x, x) kₘ(y, y)). A level that vanishes, as the first does on a closed loop,
            gives 1 with another such and 0 with the rest. So does one that is lost in rounding. The change to that
            is smooth, and a vanished level has no gradient.
        backend: As in `signature_kernel`.

    Returns:
        `(..., n, m, depth + 1)`: a differentiable tensor if either input holds one, and otherwise an array. It is
            worked out in float64, and has the dtype that `signature_gram` would give.

    Raises:
        ValueError: If a path is empty or not finite, or the shapes do not fit. The message names the path.
        NumericalError: If a level overflows or, with `normalize`, the static kernel's rounding hides a path's moves.
        MemoryError: If the result cannot fit in memory.

    Examples:
        Two straight lines whose increments have inner product a give aᵐ / m!².

        >>> import gpsig
        >>> gpsig.signature_levels([[[0], [2]]], [[[0], [1], [3]]], depth=3).round(6).tolist()
        [[[1.0, 6.0, 9.0, 6.0]]]
    """
    return _gram(
        "signature_levels", x, y, KernelSpec(static_kernel, order, normalize, backend, depth=check_depth(depth))
    )


@overload
def signature_grid(  # type: ignore[overload-overlap]
    x: Tensors, y: PathsLike, static_kernel: StaticKernel | None = None, **options: Unpack[_GridOptions]
) -> Tensor: ...


@overload
def signature_grid(  # type: ignore[overload-overlap]
    x: PathsLike, y: Tensors, static_kernel: StaticKernel | None = None, **options: Unpack[_GridOptions]
) -> Tensor: ...


@overload
def signature_grid(
    x: PathsLike, y: PathsLike, static_kernel: StaticKernel | None = None, **options: Unpack[_GridOptions]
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
    spec = KernelSpec(static_kernel, None if order is None else check_order(order), False, backend)
    return evaluate(_grid, x, y, spec, paired=True)


def _grid(x: blocks.Paths, y: blocks.Paths | None, spec: KernelSpec) -> Tensor:
    y = x if y is None else y
    x_shape, y_shape = blocks.shape_as_sets(x), blocks.shape_as_sets(y)
    rows, columns = x_shape[-2], y_shape[-2]
    shape = torch.Size([*result_shape(x_shape, y_shape, spec.kernel_batch, paired=True)[:-1], rows, columns])
    dtype = torch.promote_types(x.points.dtype, y.points.dtype)
    device = common_device(x.points, y.points)
    backend = choose_backend(spec.backend, device)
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
        folded = FoldedPaths(sides, spec.static_kernel, paired=True)
        folded.check_points()
        assert folded.y is not None
        options = SolveOptions(backend, spec.order, dtype, folded.precision, normalize=False)
        job = Tile(folded.x, folded.y, folded.lift, spec.order or ADAPTIVE_ORDER[dtype], gridded=True)
        corners = folded.unfold(solve_prefixes(job, options)).squeeze(-3)
    # A path of one point was solved with that point repeated.
    grid = pad(corners[..., : rows - 1, : columns - 1], (1, 0, 1, 0), value=1.0)
    return grid.expand(shape).contiguous()


def _gram(name: str, x: PathsLike, y: PathsLike | None, spec: KernelSpec) -> Tensor | NDArray[np.floating]:
    if callable(y):
        raise TypeError(f"The second argument is y. For x's own Gram, call {name}(x, static_kernel=...).")

    def compute(x: blocks.Paths, y: blocks.Paths | None, spec: KernelSpec) -> Tensor:
        gram = blocks.gram(x, y, spec)
        return gram if spec.depth is None else gram.movedim(0, -1).contiguous()

    return evaluate(compute, x, x if y is None else y, spec, paired=False)


@eager
def evaluate(
    compute: Callable[[blocks.Paths, blocks.Paths | None, KernelSpec], Tensor],
    x: PathsLike,
    y: PathsLike,
    spec: KernelSpec,
    *,
    paired: bool,
    y_may_be_one_path: bool = False,
) -> Any:
    """`compute` on the user's arguments: a differentiable tensor if either holds one, and otherwise NumPy's.

    `compute` gets None for a y that is x. If `paired`, each path meets only its match, and x and y may each be one path
    alone.
    """
    check_static_kernel(spec.static_kernel)
    tensors = _tensors_in(x, y, spec)
    if any(map(is_transformed, tensors)):
        # `functional_call` will have taken its parameters out of the static kernel by the backward pass.
        given = _with_tensors((x, y, spec), tensors, tensors)
        run = partial(evaluate, compute, paired=paired, y_may_be_one_path=y_may_be_one_path)
        return beneath_transforms(lambda *plain: torch.as_tensor(run(*_with_tensors(given, tensors, plain))), *tensors)
    as_tensor = holds_tensors(x) or holds_tensors(y)
    with torch.set_grad_enabled(as_tensor and torch.is_grad_enabled()):
        values = compute(*_read_both(x, y, paired, y_may_be_one_path), spec)
    return values if as_tensor else values.numpy()[()]  # a single value becomes a NumPy scalar


def _tensors_in(x: PathsLike, y: PathsLike, spec: KernelSpec) -> list[Tensor]:
    found = [each for side in (x, y) for each in (side if isinstance(side, list | tuple) else [side])]
    if isinstance(spec.static_kernel, nn.Module):
        found += [*spec.static_kernel.parameters(), *spec.static_kernel.buffers()]
    return list({id(each): each for each in found if isinstance(each, Tensor)}.values())


def _with_tensors(arguments: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    """A copy that holds other tensors. deepcopy takes whatever is in its memo as already copied."""
    return deepcopy(arguments, dict(zip(map(id, old), new, strict=True)))


def _read_both(
    x: PathsLike, y: PathsLike, paired: bool, y_may_be_one_path: bool
) -> tuple[blocks.Paths, blocks.Paths | None]:
    """Both sets of paths, with None for a y that is x. Tables follow x's columns, and an array a tensor's device."""
    x_read, channel_names = read_clean(x, "x", paired=paired)
    y_read = x_read
    if y is not x:
        y_read = read_clean(y, "y", paired=paired or y_may_be_one_path, channel_names=channel_names).paths
    find_padding = True
    if isinstance(x_read, Tensor) and isinstance(y_read, Tensor):
        find_padding = worth_finding_padding(x_read, y_read, paired=paired)
    x_paths = _with_lengths(x_read, find_padding)
    if y is x:
        return x_paths, None
    y_paths = _with_lengths(y_read, find_padding)
    if not holds_tensors(x):
        x_paths = _moved(x_paths, y_paths.points.device)
    elif not holds_tensors(y):
        y_paths = _moved(y_paths, x_paths.points.device)
    return x_paths, y_paths


def _with_lengths(paths: Tensor | RaggedPaths, find_padding: bool) -> blocks.Paths:
    """Mark a tensor's trailing repeats as padding for the solver to skip, unless they need their gradient."""
    if isinstance(paths, RaggedPaths):
        return paths
    return PaddedPaths.from_repeats(paths) if find_padding and not paths.requires_grad else PaddedPaths(paths)


def _moved(paths: blocks.Paths, device: torch.device) -> blocks.Paths:
    return paths.to(device) if isinstance(paths, PaddedPaths) else paths.with_points(paths.points.to(device))
