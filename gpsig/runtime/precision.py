"""Keeps float32 arithmetic whole under autocast and TF32, which leave matrix products three digits.

Neither touches float64. A product that is taken there is safe in the backward pass too, which no `with` block reaches,
and needs no change to a setting that other threads share.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# The Torch functions and methods that multiply matrices, by name.
_PRODUCTS = frozenset(
    {"matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "mv", "addmm", "addmv", "addbmm", "baddbmm"}
    | {"einsum", "tensordot", "inner", "cdist", "linear", "bilinear", "conv1d", "conv2d", "conv3d"}
    | {"linalg_matmul", "linalg_multi_dot", "linalg_vecdot"}
)

Function = TypeVar("Function")


def without_autocast(device: torch.device) -> AbstractContextManager[object]:
    """A block in which autocast is off on this device."""
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if is_on else nullcontext()


def in_float64(product: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    """`product(*args, **options)` with float32 operands widened, and then the result narrowed again."""
    narrow: list[Tensor] = []

    def widen(argument: Any) -> Any:
        if type(argument) in (list, tuple):
            return [widen(each) for each in argument]
        if isinstance(argument, Tensor) and argument.dtype == torch.float32 and not argument.is_mps:
            narrow.append(argument)
            return argument.double()
        return argument

    result = product(*widen(args), **{name: widen(option) for name, option in options.items()})
    return result.float() if narrow else result


class ProductsInFloat64(TorchFunctionMode):
    """A block in which someone else's code takes every matrix product by `in_float64`."""

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        is_product = getattr(func, "__name__", None) in _PRODUCTS and options.get("out") is None
        has_operator = any(hasattr(each, "to_dense") and not isinstance(each, Tensor) for each in args)
        return in_float64(func, *args, **options) if is_product and not has_operator else func(*args, **options)


def widened(function: Function, *, like: Tensor) -> Function:
    """A user's module in the dtype of `like` and on its device, without changing it. Anything else is kept.

    The twin's gradients flow back to the original's.
    """
    if not isinstance(function, torch.nn.Module):
        return function
    tensors = [*function.parameters(), *function.buffers()]
    casts = {id(tensor): tensor.to(like if tensor.is_floating_point() else like.device) for tensor in tensors}
    if all(casts[id(tensor)] is tensor for tensor in tensors):
        return function
    # deepcopy takes whatever is in its memo as already copied, so the casts stay in the autograd graph.
    return deepcopy(function, casts)
