"""The signature kernel and its levels as functions."""

from __future__ import annotations

from typing import overload

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpsig.data.typing import PathsLike
from gpsig.kernels import blocks
from gpsig.kernels.arguments import Tensors, evaluate
from gpsig.kernels.covariance import Settings, check_depth
from gpsig.kernels.lifts import StaticKernel


@overload
def signature_kernel(  # type: ignore[overload-overlap]
    x: Tensors,
    y: PathsLike,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor: ...


@overload
def signature_kernel(  # type: ignore[overload-overlap]
    x: PathsLike,
    y: Tensors,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor: ...


@overload
def signature_kernel(
    x: PathsLike,
    y: PathsLike,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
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
    return evaluate(blocks.paired_values, x, y, Settings(static_kernel, order, normalize, backend), paired=True)


@overload
def signature_gram(  # type: ignore[overload-overlap]
    x: Tensors,
    y: PathsLike | None = None,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor: ...


@overload
def signature_gram(  # type: ignore[overload-overlap]
    x: PathsLike,
    y: Tensors,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor: ...


@overload
def signature_gram(
    x: PathsLike,
    y: PathsLike | None = None,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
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
    return _gram("signature_gram", x, y, Settings(static_kernel, order, normalize, backend))


@overload
def signature_levels(  # type: ignore[overload-overlap]
    x: Tensors,
    y: PathsLike | None = None,
    static_kernel: StaticKernel | None = None,
    *,
    depth: int = 4,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor: ...


@overload
def signature_levels(  # type: ignore[overload-overlap]
    x: PathsLike,
    y: Tensors,
    static_kernel: StaticKernel | None = None,
    *,
    depth: int = 4,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor: ...


@overload
def signature_levels(
    x: PathsLike,
    y: PathsLike | None = None,
    static_kernel: StaticKernel | None = None,
    *,
    depth: int = 4,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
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
    return _gram("signature_levels", x, y, Settings(static_kernel, order, normalize, backend, depth=check_depth(depth)))


def _gram(name: str, x: PathsLike, y: PathsLike | None, settings: Settings) -> Tensor | NDArray[np.floating]:
    if callable(y):
        raise TypeError(f"The second argument is y. For x's own Gram, call {name}(x, static_kernel=...).")
    return evaluate(_gram_with_levels_last, x, x if y is None else y, settings, paired=False)


def _gram_with_levels_last(x: blocks.Paths, y: blocks.Paths | None, settings: Settings) -> Tensor:
    gram = blocks.gram(x, y, settings)
    return gram if settings.depth is None else gram.movedim(0, -1).contiguous()
