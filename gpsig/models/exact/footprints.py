"""The memory that an exact model needs, which is checked before any work."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpsig.data.paths import RaggedPaths
from gpsig.runtime.memory import require_memory


class Footprint(NamedTuple):
    """What a job holds at its peak, as measured with the default kernel.

    Attributes:
        matrices: The number of `n × n` matrices.
        row_copies: The number of copies of the padded rows, as wide as the kernel's transform makes them.
    """

    matrices: int
    row_copies: int


PREDICTING = Footprint(matrices=4, row_copies=8)
FITTING = Footprint(matrices=10, row_copies=13)


@torch.no_grad()
def growth_of(features: nn.Module, paths: RaggedPaths) -> float:
    """The numbers that `features` makes of each number in a padded row."""
    longest = paths[paths.lengths.argmax(0, keepdim=True)].padded().points
    return features(longest).numel() / longest.numel()


def require_room(footprint: Footprint, shape: torch.Size, like: Tensor, growth: float = 1.0) -> None:
    """Refuse a job that would not fit, on padded paths of `(..., n, length, channels)` `shape`, stored as `like` is."""
    count, length, _ = shape[-3:]
    in_matrices = footprint.matrices * shape[:-2].numel() * count
    in_rows = int(footprint.row_copies * growth * shape.numel())
    job = f"An exact GP on {count:,} paths"
    way_out = "Use VariationalPathGP."
    if in_rows > in_matrices:
        job += f", each padded to {length:,} points,"
        way_out = "Thin the longest paths, or use VariationalPathGP."
    require_memory((in_matrices + in_rows) * like.element_size(), like.device, job, way_out)
