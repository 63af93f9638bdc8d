"""Short, plain stand-ins for data, by which two runs are compared."""

import math

import torch
from torch import Tensor

from gpsig.data.ragged import RaggedPaths

MISSING = math.pi  # stands for a missing target, as a value that no data is likely to have in its place


def checksum(values: Tensor) -> float:
    """`Σ values[i] cos(i)` over all entries, which changes with the values and with their arrangement.

    Unlike a hash, it can be compared with a tolerance, as data that was computed again on another machine needs.
    """
    flat = values.detach().cpu().double().flatten().nan_to_num(MISSING)
    return float(flat @ torch.arange(len(flat), dtype=torch.float64, device="cpu").cos())


def path_checksums(paths: RaggedPaths) -> list[float]:
    """A checksum for the lengths, and one for each channel, since channels may differ vastly in size."""
    return [checksum(paths.lengths), *map(checksum, paths.points.unbind(-1))]


def absolute_sum(paths: RaggedPaths) -> float:
    """The sum of the absolute values in the packed rows, found without making those."""
    sizes = paths.points.detach().cpu().double().abs().sum(-1)
    repeats_of_last_point = paths.longest - paths.lengths
    return float(sizes.sum() + (repeats_of_last_point * sizes[paths.ends]).sum())
