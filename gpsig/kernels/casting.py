"""Runs a user's float32 module in the paths' wider dtype and on their device, without changing the module."""

from copy import deepcopy
from typing import TypeVar

import torch

Function = TypeVar("Function")


def widened(function: Function, *, like: torch.Tensor) -> Function:
    """A module's twin for such paths, whose gradients flow back to the original's. Anything else is kept."""
    if not isinstance(function, torch.nn.Module):
        return function
    tensors = [*function.parameters(), *function.buffers()]
    casts = {id(tensor): tensor.to(like if tensor.is_floating_point() else like.device) for tensor in tensors}
    if all(casts[id(tensor)] is tensor for tensor in tensors):
        return function
    # deepcopy takes whatever is in its memo as already copied, so the casts stay in the autograd graph.
    return deepcopy(function, casts)
