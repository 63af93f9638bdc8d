"""The transform that learns its channels' units from the training paths."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from gpsig.data.typing import PathsLike
from gpsig.transforms.extending import read_points
from gpsig.transforms.features import ChannelScaler


class Standardize(nn.Module):
    """Give each channel mean 0 and standard deviation 1, for a network that would saturate on the data's own units.

        x ↦ (x − centre) / scale.

    It learns both when a model or `default_kernel` is made with it in `transform`, from the training paths as they
    reach it. It learns only once, so that a second model cannot change the first: make a new one for other data.

    Attributes:
        centre: `(channels,)`, a buffer. It is empty until it has been learned.
        scale: Likewise.

    Examples:
        >>> import gpsig, torch
        >>> from gpsig.transforms import Standardize
        >>> network = torch.nn.Sequential(Standardize(), torch.nn.Linear(1, 4), torch.nn.Tanh())
        >>> kernel = gpsig.default_kernel([[1010, 1030], [1030, 1010]], transform=network)
        >>> network[0].centre.tolist(), network[0].scale.tolist()
        ([1020.0], [10.0])
    """

    centre: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("centre", torch.empty(0))
        self.register_buffer("scale", torch.empty(0))
        self.register_load_state_dict_pre_hook(_make_room)

    def forward(self, paths: PathsLike) -> Tensor:
        """Standardise `(..., length, channels)` paths. It must have learned, from as many channels."""
        points = read_points(paths)
        if len(self.centre) == 0:
            raise _NotLearnedError(self, points)
        if points.shape[-1] != len(self.centre):
            raise ValueError(
                f"This Standardize has learned from paths of {len(self.centre)} channels, but these have "
                f"{points.shape[-1]}. Make a new one for other data."
            )
        return (points - self.centre.to(points)) / self.scale.to(points)


@torch.no_grad()
def learn_units(transform: Callable[[Tensor], Tensor], chunks: Sequence[Tensor]) -> None:
    """Teach each new `Standardize` in a transform from what reaches it of these `(n, length, channels)` paths."""
    parts = transform.modules() if isinstance(transform, nn.Module) else ()
    # Each pass gets as far as the first that has not learned, wherever a module of the user's calls it.
    for _ in [part for part in parts if isinstance(part, Standardize) and len(part.centre) == 0]:
        stops = []
        for chunk in chunks:
            try:
                transform(chunk)
            except _NotLearnedError as stop:
                stops.append((stop.module, stop.points))
        if stops:
            module = stops[0][0]
            reached = [points.reshape(-1, *points.shape[-2:]) for own, points in stops if own is module]
            found = ChannelScaler.of(*reached)
            module.centre, module.scale = found.centre, found.scale


class _NotLearnedError(ValueError):
    def __init__(self, module: Standardize, points: Tensor) -> None:
        super().__init__(
            "This Standardize has not learned its centre and scale yet. Pass the transform that holds it to a model, "
            "or to gpsig.default_kernel(training_paths, transform=...), before you use it anywhere else."
        )
        self.module = module
        self.points = points

    def __reduce__(self) -> tuple[type[ValueError], tuple[object, ...]]:
        """A worker process hands on just the message."""
        return ValueError, self.args


def _make_room(module: Standardize, state: dict[str, Tensor], prefix: str, *others: object) -> None:
    """The hook before `load_state_dict`, by which one that has not learned takes a stored centre and scale."""
    stored = state.get(prefix + "centre")
    if stored is not None and len(module.centre) == 0:
        module.centre, module.scale = (torch.empty_like(stored, device=module.centre.device) for _ in range(2))
