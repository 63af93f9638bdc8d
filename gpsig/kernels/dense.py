"""A composite kernel's values as a plain tensor, leaf by leaf.

GPyTorch multiplies large lazy matrices only approximately. Its wrappers also refuse rows of two widths, and padding
those to one would lengthen every solve that needs a gradient.
"""

import operator
from functools import reduce
from typing import Any

import torch
from gpytorch import settings
from gpytorch.kernels import Kernel
from linear_operator import to_dense
from torch import Tensor

from gpsig.kernels.tree import Branch, Operation, fold, leaves
from gpsig.runtime.hosting import eager, process_settings


@eager
def dense_gram(kernel: Kernel, rows: Tensor, others: Tensor | None = None, *, diag: bool = False) -> Tensor:
    """`kernel(rows, others)`, or only its diagonal, for a kernel with no batch shape."""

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
