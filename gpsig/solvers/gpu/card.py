"""What both mappings need to know of the card, and how they launch a kernel on it."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

WARP = 32  # threads
_RESIDENT_WARPS = {torch.float64: 8, torch.float32: 16}  # about what a multiprocessor has registers for
_SCRATCH_PARTS = 16  # scratch takes at most one part in so many of the card's memory
_ALIGNMENT = 16  # bytes
# Left to itself, the assembler spills a few registers to fit more warps.
_OPTIONS = {"num_stages": 1, "maxnreg": 255, "enable_fp_fusion": True}


class Card(NamedTuple):
    multiprocessors: int
    memory: int  # bytes


@cache
def describe(device: torch.device) -> Card:
    """The size of a card."""
    properties = torch.cuda.get_device_properties(device)
    return Card(properties.multi_processor_count, properties.total_memory)


def resident_threads(device: torch.device, dtype: torch.dtype) -> int:
    """How many threads a card runs at once."""
    return WARP * _RESIDENT_WARPS[dtype] * describe(device).multiprocessors


def scratch_budget(device: torch.device) -> int:
    """The bytes that the programs of one launch may have between them."""
    return describe(device).memory // _SCRATCH_PARTS


def launch(kernel: Any, programs: int, like: Tensor, *arguments: Any, lanes: int = WARP) -> None:
    """Start `kernel` on the card that holds `like`. Triton would use the current one, wherever the tensors are."""
    with torch.cuda.device_of(like):
        kernel[(programs,)](*arguments, num_warps=max(1, lanes // WARP), **_OPTIONS)


def aligned(tensor: Tensor) -> Tensor:
    """A contiguous tensor that starts on a 16-byte boundary: Triton compiles again for any other start."""
    if tensor.is_contiguous() and tensor.data_ptr() % _ALIGNMENT == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
