"""Rules for Torch's automatic differentiation."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def frozen(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Treat these parameters as constants in whatever is computed inside."""
    learned = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in learned:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in learned:
            parameter.requires_grad_(True)


@contextmanager
def restored(parameters: Iterable[nn.Parameter]) -> Iterator[None]:
    """Give these parameters their present values back afterwards."""
    saved = [(parameter, parameter.detach().clone()) for parameter in parameters]
    try:
        yield
    finally:
        for parameter, value in saved:
            parameter.data.copy_(value)


def first_order_only(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a second derivative through `backward` an error. Torch's `once_differentiable` can drop it silently."""

    @wraps(backward)
    def guarded(ctx: Any, *gradients: Any) -> Any:
        with torch.no_grad():
            results = backward(ctx, *gradients)
        if not torch.is_grad_enabled():
            return results
        sources = (*ctx.saved_tensors, *gradients)
        return tuple(None if result is None else _NoDerivative.apply(result, *sources) for result in results)

    return guarded


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *sources: Any) -> Tensor:
        return result.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> None:
        raise RuntimeError(
            "gpsig's fast solvers and its Matérn of any order have first derivatives only. "
            "For higher ones, pass backend='torch', and use one of GPyTorch's static kernels."
        )
