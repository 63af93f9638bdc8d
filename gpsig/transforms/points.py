"""What the transforms share."""

from torch import Tensor, nn

from gpsig.data.clean import read_clean
from gpsig.data.typing import PathsLike


def read_points(paths: PathsLike) -> Tensor:
    """A transform's input as a `(..., length, channels)` tensor. A tensor of floats is handed on as it is."""
    found = read_clean(paths, "paths", paired=True).paths
    if isinstance(found, Tensor):
        return found
    if not found.equally_long:
        raise ValueError(
            f"These paths have from {int(found.lengths.min())} to {found.longest} points, and a transform takes one "
            "length. Call it on each path, or give it to a model as transform=."
        )
    return found.padded().points


def with_zeros_in_front(points: Tensor) -> Tensor:
    """`(..., length + 1, channels)`."""
    return nn.functional.pad(points, (0, 0, 1, 0))
