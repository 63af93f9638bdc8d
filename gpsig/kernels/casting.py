"""Runs a user's float32 module in the paths' wider dtype, without changing the module."""

from copy import deepcopy
from typing import TypeVar

import torch

Function = TypeVar("Function")


def widened(function: Function, dtype: torch.dtype) -> Function:
    """A module's twin in `dtype`, whose gradients flow back to the original's parameters. Anything else is kept."""
    if not isinstance(function, torch.nn.Module):
        return function
    tensors = [tensor for tensor in (*function.parameters(), *function.buffers()) if tensor.is_floating_point()]
    if all(tensor.dtype == dtype for tensor in tensors):
        return function
    # deepcopy takes whatever is in its memo as already copied, so the casts stay in the autograd graph.
    casts = {id(tensor): tensor.to(dtype) for tensor in tensors}
    return deepcopy(function, casts)
