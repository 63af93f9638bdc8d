"""Numbers as tensors, made once. On a card, each new one would be a launch or a wait."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor


def constant(number: float, *, like: Tensor) -> Tensor:
    """A scalar with the dtype and the device of `like`. It is shared, and must not be changed."""
    return _constant(number, like.dtype, like.device)


def indices(positions: Sequence[int], *, like: Tensor) -> Tensor:
    """An index on the device of `like`, where a list would be uploaded at each use. It is shared too."""
    return _indices(tuple(positions), like.device)


@cache
@torch.inference_mode(False)  # a tensor made in that mode could not be used with gradients later
def _constant(number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), number, dtype=dtype, device=device)


@cache
@torch.inference_mode(False)
def _indices(positions: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(positions, dtype=torch.long, device=device)
