"""Running inside Torch's compiler, its tracer and `torch.func`, none of which can look into the solvers."""

from collections.abc import Callable
from functools import partial, wraps
from threading import RLock
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# Warning filters and GPyTorch's settings belong to the process. Two threads that change one at once would each put
# back the other's value, so whoever cannot avoid it holds this.
process_settings = RLock()


def eager(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keep a function out of `torch.compile`'s graphs, and refuse `torch.jit.trace`.

    Decorating it with `torch.compiler.disable` would import the compiler for everyone, which takes seconds.
    """

    @wraps(function)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(function)(*args, **kwargs)
        if torch.jit.is_tracing():
            raise RuntimeError(
                "torch.jit.trace cannot record gpsig's solvers: the trace would always give the example's answer. "
                "Use torch.compile, or keep the model with its save method."
            )
        return function(*args, **kwargs)

    return run


def is_transformed(value: object) -> bool:
    """Whether it is a tensor inside `torch.func.grad`, `vmap` or the like."""
    return isinstance(value, Tensor) and torch.func.debug_unwrap(value, recurse=False) is not value


def beneath_transforms(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Call a function with ordinary tensors in place of those that are transformed."""
    return _Beneath.apply(lambda *plain: (function(*plain),), *tensors)[0]


class _Beneath(torch.autograd.Function):
    """A function from tensors to a tuple of them. Its backward pass is another such, and runs it again."""

    @staticmethod
    def forward(function: Callable[..., tuple[Tensor, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
        return function(*tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.function, *tensors = inputs
        ctx.save_for_backward(*tensors)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pull_back = partial(_pull_back, ctx.function, ctx.needs_input_grad[1:])
        results = iter(_Beneath.apply(pull_back, *ctx.saved_tensors, *gradients))
        return tuple(next(results) if is_needed else None for is_needed in ctx.needs_input_grad)

    @staticmethod
    def vmap(info: Any, in_dims: tuple[int | None, ...], *inputs: Any) -> tuple[tuple[Tensor, ...], tuple[int, ...]]:
        def member(index: int) -> list[Any]:
            return [each if dim is None else each.select(dim, index) for each, dim in zip(inputs, in_dims, strict=True)]

        members = [_Beneath.apply(*member(index)) for index in range(info.batch_size)]
        results = tuple(map(torch.stack, zip(*members, strict=True)))
        return results, (0,) * len(results)


def _pull_back(
    function: Callable[..., tuple[Tensor, ...]], needed: tuple[bool, ...], *tensors: Tensor
) -> tuple[Tensor, ...]:
    """The gradients of the `needed` inputs. `tensors` are all the inputs, and then the outputs' gradients."""
    is_differentiated_again = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view is a variable of its own, even if one tensor serves as two inputs.
        inputs = [each.view_as(each) for each in tensors[: len(needed)]]
        wanted = [each.requires_grad_() for each, is_needed in zip(inputs, needed, strict=True) if is_needed]
        return torch.autograd.grad(
            function(*inputs),
            wanted,
            tensors[len(needed) :],
            create_graph=is_differentiated_again,
            materialize_grads=True,
        )
