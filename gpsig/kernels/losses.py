"""Differentiable distances between sets of paths, for training generators and scoring forecasts."""

from __future__ import annotations

from functools import partial
from typing import TypeVar, Unpack, overload

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from gpsig.data.typing import PathsLike
from gpsig.kernels import blocks
from gpsig.kernels.covariance import KernelSpec
from gpsig.kernels.functions import KernelOptions, Tensors, evaluate
from gpsig.kernels.lifts import StaticKernel
from gpsig.runtime.options import check_number

Sums = TypeVar("Sums", Tensor, np.ndarray)


class _ScoreOptions(KernelOptions, total=False):
    repulsion: float


@overload
def signature_mmd(  # type: ignore[overload-overlap]
    x: Tensors, y: PathsLike, static_kernel: StaticKernel | None = None, **options: Unpack[KernelOptions]
) -> Tensor: ...


@overload
def signature_mmd(  # type: ignore[overload-overlap]
    x: PathsLike, y: Tensors, static_kernel: StaticKernel | None = None, **options: Unpack[KernelOptions]
) -> Tensor: ...


@overload
def signature_mmd(
    x: PathsLike, y: PathsLike, static_kernel: StaticKernel | None = None, **options: Unpack[KernelOptions]
) -> NDArray[np.floating] | np.floating: ...


def signature_mmd(
    x: PathsLike,
    y: PathsLike,
    static_kernel: StaticKernel | None = None,
    *,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor | NDArray[np.floating] | np.floating:
    """The squared maximum mean discrepancy (MMD) between two sets of paths, under the signature kernel k.

        MMD² = (mean of k(xᵢ, xⱼ) over i ≠ j) − 2 (mean of k(xᵢ, yⱼ)) + (mean of k(yᵢ, yⱼ) over i ≠ j).

    The estimate is unbiased, so it can be negative. The paths are taken as they are. A signature is blind to speed and
    nearly so to roughness, so give them channels of time and of running variation. For a p-value, call `mmd_test`.

    Args:
        x: At least two paths `(..., n, length, channels)`, or a list of paths of unequal length.
        y: Likewise, m paths.
        static_kernel: As in `signature_kernel`.
        order: As in `signature_kernel`. For training, 2 is enough, and faster.
        normalize: As in `signature_kernel`. It keeps one large path from swamping the means.
        backend: As in `signature_kernel`.

    Returns:
        The values `(...)`: a differentiable tensor if either input holds one, and otherwise NumPy's.

    Raises:
        ValueError: If a set has fewer than two paths, a path is empty or not finite, or the shapes do not fit.
        NumericalError: If floating point cannot give the kernel.

    Examples:
        Lines that rise by 1 against lines that fall by 1 give 2 I₀(2) − 2 J₀(2).

        >>> import gpsig
        >>> rising, falling = [[[0], [1]]] * 3, [[[0], [-1]]] * 2
        >>> print(f"{gpsig.signature_mmd(rising, falling):.4f}")
        4.1114
    """
    return evaluate(_mmd, x, y, KernelSpec(static_kernel, order, normalize, backend), paired=False)


@overload
def signature_score(  # type: ignore[overload-overlap]
    samples: Tensors, observed: PathsLike, static_kernel: StaticKernel | None = None, **options: Unpack[_ScoreOptions]
) -> Tensor: ...


@overload
def signature_score(  # type: ignore[overload-overlap]
    samples: PathsLike, observed: Tensors, static_kernel: StaticKernel | None = None, **options: Unpack[_ScoreOptions]
) -> Tensor: ...


@overload
def signature_score(
    samples: PathsLike, observed: PathsLike, static_kernel: StaticKernel | None = None, **options: Unpack[_ScoreOptions]
) -> NDArray[np.floating] | np.floating: ...


def signature_score(
    samples: PathsLike,
    observed: PathsLike,
    static_kernel: StaticKernel | None = None,
    *,
    repulsion: float = 1.0,
    order: int | None = None,
    normalize: bool = False,
    backend: str | None = None,
) -> Tensor | NDArray[np.floating] | np.floating:
    """How badly sampled paths xᵢ forecast an observed path y, under the signature kernel k. Lower is better.

        score = repulsion · (mean of k(xᵢ, xⱼ) over i ≠ j) − 2 (mean of k(xᵢ, y)).

    Its mean over observed paths is `signature_mmd`, less a term that the samples do not change. So the distribution
    that the observed paths come from has the lowest expected score.

    Args:
        samples: At least two paths `(..., n, length, channels)`, or a list of paths of unequal length.
        observed: Paths `(..., length, channels)`, or a list of them. The leading dimensions broadcast with those of
            `samples` before n. So one set of samples may meet many paths, or each path its own set.
        static_kernel: As in `signature_kernel`.
        repulsion: The weight on the samples' likeness to each other. Any but 1 favours too much spread, or too little.
        order: As in `signature_mmd`.
        normalize: As in `signature_mmd`.
        backend: As in `signature_kernel`.

    Returns:
        The scores `(...)`: a differentiable tensor if either input holds one, and otherwise NumPy's.

    Raises:
        ValueError: As in `signature_mmd`. A message may call the samples x and the observed paths y.
        NumericalError: If floating point cannot give the kernel.

    Examples:
        >>> import gpsig
        >>> rising = [[[0], [0.9]], [[0], [1.1]]]
        >>> rose, fell = [[0], [1]], [[0], [-1]]
        >>> gpsig.signature_score(rising, [rose, fell]).round(2).tolist()
        [-2.3, 1.81]
    """
    score = partial(_score, repulsion=check_number("repulsion", repulsion, least=0))
    spec = KernelSpec(static_kernel, order, normalize, backend)
    return evaluate(score, samples, observed, spec, paired=False, y_may_be_one_path=True)


def unbiased_mmd(within_x: Sums, between: Sums, within_y: Sums, n: int, m: int) -> Sums:
    """MMD² from the sums of k over the ordered pairs of distinct paths among n and among m, and over the n m others."""
    return within_x / (n * (n - 1)) + within_y / (m * (m - 1)) - 2 * between / (n * m)


def _mmd(x: blocks.Paths, y: blocks.Paths | None, spec: KernelSpec) -> Tensor:
    y = x if y is None else y
    n = _count(x, "x")
    m = _count(y, "y")
    between = blocks.gram(x, y, spec).sum((-2, -1))
    return unbiased_mmd(_sum_within(x, spec), between, _sum_within(y, spec), n, m)


def _score(samples: blocks.Paths, observed: blocks.Paths | None, spec: KernelSpec, *, repulsion: float) -> Tensor:
    n = _count(samples, "samples")
    each_observed = blocks.as_sets(samples if observed is None else observed)
    between = blocks.gram(samples, each_observed, spec).mean((-2, -1))
    return repulsion * _sum_within(samples, spec) / (n * (n - 1)) - 2 * between


def _sum_within(paths: blocks.Paths, spec: KernelSpec) -> Tensor:
    """The diagonal may dwarf the rest, so it is left out and not subtracted."""
    return 2 * blocks.gram(paths, None, spec).triu(1).sum((-2, -1))


def _count(paths: blocks.Paths, name: str) -> int:
    if len(paths) < 2:
        raise ValueError(f"{name} needs at least two paths for an unbiased estimate, but has {len(paths)}.")
    return len(paths)
