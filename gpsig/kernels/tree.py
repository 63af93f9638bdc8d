"""The one walk through a kernel made of GPyTorch's sums, products and scales, and its values found leaf by leaf."""

import operator
from collections.abc import Callable
from enum import Enum
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import torch
from gpytorch import settings
from gpytorch.kernels import AdditiveKernel, Kernel, ProductKernel, ScaleKernel
from linear_operator import to_dense
from torch import Tensor

from gpsig.runtime.hosting import eager, process_settings

Result = TypeVar("Result")


class Operation(Enum):
    """How a branch combines its children. The value is its class: a subclass may compute anything, and is a leaf."""

    SCALE = ScaleKernel
    SUM = AdditiveKernel
    PRODUCT = ProductKernel


class Branch(NamedTuple):
    """A kernel that only combines others."""

    operation: Operation
    kernel: Any

    @property
    def children(self) -> list[Any]:
        return [self.kernel.base_kernel] if self.operation is Operation.SCALE else list(self.kernel.kernels)


_OPERATIONS = {operation.value: operation for operation in Operation}


def reads_every_column(branch: Branch) -> bool:
    """Whether a branch hands its children the very input that it gets."""
    return branch.kernel.active_dims is None


def fold(
    kernel: Any,
    leaf: Callable[[Any, tuple[Branch, ...]], Result],
    combine: Callable[[Branch, list[Result]], Result],
    opens: Callable[[Branch], bool] = reads_every_column,
) -> Result:
    """Work out a result for each leaf, from left to right, and combine those up to the root.

    `leaf` is given the branches above it too, from the root down. A branch that `opens` keeps closed is a leaf, and so
    is anything but a GPyTorch kernel.
    """
    return _visit(kernel, (), leaf, combine, opens)


def leaves(kernel: Any, opens: Callable[[Branch], bool] = reads_every_column) -> list[tuple[Any, tuple[Branch, ...]]]:
    """Every leaf, with the branches above it."""
    return fold(kernel, lambda *found: [found], lambda _, lists: [found for each in lists for found in each], opens)


def _visit(
    kernel: Any,
    above: tuple[Branch, ...],
    leaf: Callable[[Any, tuple[Branch, ...]], Result],
    combine: Callable[[Branch, list[Result]], Result],
    opens: Callable[[Branch], bool],
) -> Result:
    # This is no closure inside `fold`: one that calls itself is a cycle, which would keep the callers' tensors alive.
    operation = _OPERATIONS.get(type(kernel))
    branch = None if operation is None else Branch(operation, kernel)
    if branch is None or not opens(branch):
        return leaf(kernel, above)
    results = [_visit(child, (*above, branch), leaf, combine, opens) for child in branch.children]
    return combine(branch, results)


@eager
def dense_gram(kernel: Kernel, rows: Tensor, others: Tensor | None = None, *, diag: bool = False) -> Tensor:
    """`kernel(rows, others)`, or only its diagonal, as a plain tensor, for a kernel with no batch shape.

    GPyTorch multiplies large lazy matrices only approximately. Its wrappers also refuse rows of two widths, and padding
    those to one would lengthen every solve that needs a gradient.
    """

    def evaluate(leaf: Kernel, _: tuple[Branch, ...]) -> Tensor:
        if _reads_whole_paths(leaf):
            is_constant = diag and others is None and leaf.normalize
            with torch.set_grad_enabled(torch.is_grad_enabled() and not is_constant):
                return to_dense(leaf.forward(rows, rows if others is None else others, diag=diag))
        if others is not None and rows.shape[-1] != others.shape[-1]:
            raise ValueError(
                f"This model's {type(leaf).__name__} reads fixed columns, so it needs rows of width {rows.shape[-1]}, "
                f"but got {others.shape[-1]}. Give all rows one width with pack(paths, length=...)."
            )
        with process_settings, settings.lazily_evaluate_kernels(False):
            return to_dense(leaf(rows, others, diag=diag))

    return fold(kernel, evaluate, _combine)


def takes_any_width(kernel: Kernel) -> bool:
    """Whether `dense_gram` gives the same values however far the rows are padded."""
    return all(_reads_whole_paths(leaf) for leaf, _ in leaves(kernel))


def _reads_whole_paths(leaf: Any) -> bool:
    return getattr(leaf, "reads_whole_paths", False) and leaf.active_dims is None


def _combine(branch: Branch, values: list[Tensor]) -> Tensor:
    if branch.operation is Operation.SCALE:
        return branch.kernel.outputscale * values[0]
    return reduce(operator.add if branch.operation is Operation.SUM else operator.mul, values)
