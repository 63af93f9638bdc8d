"""Any other static kernel, which Torch evaluates by calling the user's own code on blocks of points."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator, to_dense
from torch import Tensor

from gpsig.errors import NumericalError
from gpsig.kernels.casting import widened
from gpsig.runtime.postponing import passes
from gpsig.runtime.precision import ProductsInFloat64


class UnfusedLeaf(NamedTuple):
    """A user's static kernel as a solver sees it.

    Attributes:
        function: From points `(G, P, C)` and `(G, Q, C)`, and the member of the kernel's batch that each of the G
            takes, to their Grams `(G, P, Q)`.
        features: The points, for each set of paths.
        batch_shape: The kernel's.
        precision: The dtype of its values.
    """

    function: Callable[[Tensor, Tensor, Tensor], Tensor]
    features: list[Tensor]
    batch_shape: torch.Size
    precision: torch.dtype


def wrap(kernel: Callable[[Tensor, Tensor], object], paths: list[Tensor]) -> UnfusedLeaf:
    """Prepare a kernel or a function for sets of `(..., n, length, channels)` paths, in their dtype if it can be."""
    batch_shape = torch.Size(kernel.batch_shape if isinstance(kernel, Kernel) else ())  # it may be a list
    dtype = paths[0].dtype
    wide_kernel = widened(kernel, like=paths[0])
    try:
        precision = _dtype_of_values(partial(_evaluate, wide_kernel, batch_shape, dtype), paths[0])
        kernel = wide_kernel
    except RuntimeError:  # it may hold float32 tensors that are not parameters, and so cannot be widened
        precision = dtype = torch.float32
    if precision == torch.float32:
        kernel = partial(_with_whole_products, kernel)
    function = partial(_evaluate, kernel, batch_shape, dtype)
    return UnfusedLeaf(function, [_with_checked_gradient(points) for points in paths], batch_shape, precision)


def _with_whole_products(kernel: Callable[[Tensor, Tensor], object], u: Tensor, v: Tensor) -> object:
    """A float32 kernel's values, safe from TF32. A lazy result is evaluated here, where it is safe too."""
    with ProductsInFloat64():
        returned = kernel(u, v)
        return returned.to_dense() if isinstance(returned, LinearOperator) else returned


def _dtype_of_values(function: Callable[[Tensor, Tensor, Tensor], Tensor], points: Tensor) -> torch.dtype:
    """Try the function on one point."""
    first_index = (0,) * (points.ndim - 1)
    point = points.detach()[first_index].reshape(1, 1, -1)
    first_member = points.new_zeros(1, dtype=torch.long)
    return function(point, point, first_member).dtype


def _with_checked_gradient(points: Tensor) -> Tensor:
    view = points.view_as(points)  # a hook on the user's own tensor would outlive this call
    if view.requires_grad:
        # A device's backward pass has a thread of its own, which would not know that checks are postponed.
        context = copy_context()
        view.register_hook(lambda gradient: context.run(_check_gradient, gradient))
    return view


def _check_gradient(gradient: Tensor | None) -> None:
    if gradient is not None and not passes(gradient.isfinite().all(), all):
        raise NumericalError(
            "The gradient through the static kernel is not finite. It must have a derivative at identical points: "
            "take distances with torch.cdist, or clamp them before a square root."
        )


def _evaluate(
    kernel: Callable[[Tensor, Tensor], object],
    batch_shape: torch.Size,
    dtype: torch.dtype,
    u: Tensor,
    v: Tensor,
    choice: Tensor,
) -> Tensor:
    """`UnfusedLeaf.function`, once its first three arguments are bound."""
    first = _for_each_member(u.to(dtype), batch_shape)
    second = _for_each_member(v.to(dtype), batch_shape)
    returned = kernel(first, second)
    if not isinstance(returned, Tensor | LinearOperator):
        raise TypeError(
            f"The static kernel must be written in Torch and return a tensor, not {type(returned).__name__}."
        )
    gram = to_dense(returned)
    expected = (len(u), *batch_shape, u.shape[1], v.shape[1])
    if gram.shape != expected:
        raise ValueError(
            f"The static kernel must map points (..., L, C) and (..., M, C) to their Gram (..., L, M). From "
            f"{tuple(first.shape)} and {tuple(second.shape)} it made {tuple(gram.shape)}, not {expected}."
        )
    if not batch_shape:
        return gram
    return gram.flatten(1, -3)[torch.arange(len(u), device=u.device), choice]


def _for_each_member(points: Tensor, batch_shape: torch.Size) -> Tensor:
    """`(G, P, C)` points as `(G, *batch_shape, P, C)`."""
    new_axes = [None] * len(batch_shape)
    return points[:, *new_axes].expand(-1, *batch_shape, -1, -1)
