"""From what users give the signature functions to sets of paths, and back to the kind of thing that they gave."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from gpsig.data.clean import holds_tensors, read_clean
from gpsig.data.paths import PaddedPaths, RaggedPaths
from gpsig.data.typing import PathsLike
from gpsig.kernels import blocks
from gpsig.kernels.covariance import Settings, worth_finding_padding
from gpsig.kernels.lifts import check_static_kernel
from gpsig.runtime.hosting import beneath_transforms, eager, is_transformed

Tensors: TypeAlias = Tensor | Sequence[Tensor]


@eager
def evaluate(
    compute: Callable[[blocks.Paths, blocks.Paths | None, Settings], Tensor],
    x: PathsLike,
    y: PathsLike,
    settings: Settings,
    *,
    paired: bool,
    y_may_be_one_path: bool = False,
) -> Any:
    """`compute` on the user's arguments: a differentiable tensor if either holds one, and otherwise NumPy's.

    Args:
        compute: Gets None for a y that is x.
        x: Paths, in any form that `read_clean` takes.
        y: Likewise.
        settings: The kernel.
        paired: Whether each of x and y may be one path alone, and each path meets only its match.
        y_may_be_one_path: Whether y may be one path alone, even if they are not paired.
    """
    check_static_kernel(settings.static_kernel)
    tensors = _tensors_in(x, y, settings)
    if any(map(is_transformed, tensors)):
        # `functional_call` will have taken its parameters out of the static kernel by the backward pass.
        given = _with_tensors((x, y, settings), tensors, tensors)
        run = partial(evaluate, compute, paired=paired, y_may_be_one_path=y_may_be_one_path)
        return beneath_transforms(lambda *plain: torch.as_tensor(run(*_with_tensors(given, tensors, plain))), *tensors)
    as_tensor = holds_tensors(x) or holds_tensors(y)
    with torch.set_grad_enabled(as_tensor and torch.is_grad_enabled()):
        values = compute(*_read_both(x, y, paired, y_may_be_one_path), settings)
    return values if as_tensor else values.numpy()[()]  # a single value becomes a NumPy scalar


def _tensors_in(x: PathsLike, y: PathsLike, settings: Settings) -> list[Tensor]:
    found = [each for side in (x, y) for each in (side if isinstance(side, list | tuple) else [side])]
    if isinstance(settings.static_kernel, nn.Module):
        found += [*settings.static_kernel.parameters(), *settings.static_kernel.buffers()]
    return list({id(each): each for each in found if isinstance(each, Tensor)}.values())


def _with_tensors(arguments: Any, old: Sequence[Tensor], new: Sequence[Tensor]) -> Any:
    """A copy that holds other tensors. deepcopy takes whatever is in its memo as already copied."""
    return deepcopy(arguments, dict(zip(map(id, old), new, strict=True)))


def _read_both(
    x: PathsLike, y: PathsLike, paired: bool, y_may_be_one_path: bool
) -> tuple[blocks.Paths, blocks.Paths | None]:
    """Both sets of paths, with None for a y that is x. Tables follow x's columns, and an array a tensor's device."""
    x_read, channel_names = read_clean(x, "x", paired=paired)
    y_read = x_read
    if y is not x:
        y_read = read_clean(y, "y", paired=paired or y_may_be_one_path, channel_names=channel_names).paths
    find_padding = True
    if isinstance(x_read, Tensor) and isinstance(y_read, Tensor):
        find_padding = worth_finding_padding(x_read, y_read, paired=paired)
    x_paths = _with_lengths(x_read, find_padding)
    if y is x:
        return x_paths, None
    y_paths = _with_lengths(y_read, find_padding)
    if not holds_tensors(x):
        x_paths = _moved(x_paths, y_paths.points.device)
    elif not holds_tensors(y):
        y_paths = _moved(y_paths, x_paths.points.device)
    return x_paths, y_paths


def _with_lengths(paths: Tensor | RaggedPaths, find_padding: bool) -> blocks.Paths:
    """Mark a tensor's trailing repeats as padding for the solver to skip, unless they need their gradient."""
    if isinstance(paths, RaggedPaths):
        return paths
    return PaddedPaths.from_repeats(paths) if find_padding and not paths.requires_grad else PaddedPaths(paths)


def _moved(paths: blocks.Paths, device: torch.device) -> blocks.Paths:
    return paths.to(device) if isinstance(paths, PaddedPaths) else paths.with_points(paths.points.to(device))
