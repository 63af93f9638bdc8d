"""A path's true end, carried inside its row.

Only a tensor travels through GPyTorch and BoTorch, and in a row the repeats of a last point are padding. So where a
path really ends by standing still, the first channel of its last point is raised to the next floating-point number.
That mark is the row's last move, and is taken off again before anything that could tell it from rounding.
"""

import torch
from torch import Tensor

from gpsig.data.padded import PaddedPaths
from gpsig.data.ragged import RaggedPaths


def with_marked_ends(paths: RaggedPaths) -> RaggedPaths:
    """The paths with a mark on each last point that repeats the one before. Gradients pass unchanged."""
    ends = paths.ends[paths.lengths > 1]
    last = paths.points.detach()[ends]
    is_held = (last == paths.points.detach()[ends - 1]).all(-1, keepdim=True)
    marks = (_marked(last) - last) * is_held
    return paths.with_points(paths.points.index_add(0, ends.to(last.device), marks))


def with_marked_last_points(points: Tensor) -> Tensor:
    """As `with_marked_ends`, for `(..., length, channels)` paths that all have that length."""
    values = points.detach()
    last = values[..., -1:, :]
    is_held = (last == values[..., -2:-1, :]).all(-1, keepdim=True)
    if values.is_cpu and not is_held.any():  # on a device, reading this answer would make the host wait
        return points
    marks = (_marked(last) - last) * is_held
    return torch.cat([points[..., :-1, :], points[..., -1:, :] + marks], dim=-2)


def without_marks(points: Tensor) -> PaddedPaths:
    """Padded `(..., length, channels)` paths with their own values again, and with their true lengths."""
    paths = PaddedPaths.from_repeats(points)
    ends = paths.lengths[..., None, None] - 1
    values = points.detach()
    last = values[..., -1:, :]
    previous = values.take_along_dim((ends - 1).clamp_min(0), dim=-2)
    is_marked = (last == _marked(previous)).all(-1, keepdim=True)
    marks = (last - previous).where(is_marked & (paths.steps()[:, None] >= ends), 0)
    return paths.with_points(points - marks)


def with_same_marks(paths: RaggedPaths, converted: Tensor) -> RaggedPaths:
    """The paths through their points in another dtype, where each mark has to be made again."""
    ends = paths.ends[paths.lengths > 1]
    before = paths.points.detach()
    is_marked = (before[ends] == _marked(before[ends - 1])).all(-1, keepdim=True).to(converted.device)
    ends = ends.to(converted.device)
    last = converted[ends]
    # The difference is 0, and carries the gradient.
    marked = _marked(converted.detach()[ends - 1]) + (last - last.detach())
    return paths.with_points(converted.index_put((ends,), marked.where(is_marked, last)))


def padded_with_same_marks(points: Tensor, like: Tensor) -> Tensor:
    """As `with_same_marks`, for padded `(..., length, channels)` paths, in the dtype and on the device of `like`."""
    paths = RaggedPaths.from_padded(PaddedPaths.from_repeats(points.flatten(0, -3)))
    return with_same_marks(paths, paths.points.to(like)).padded(points.shape[-2]).points.view(points.shape)


def have_one_length(marked: RaggedPaths) -> bool:
    """Whether the paths have one length of several points. Rows that end in unmarked repeats may be shorter."""
    if not marked.equally_long or marked.longest == 1:
        return False
    return bool((PaddedPaths.from_repeats(marked.padded().points).lengths == marked.longest).all())


def _marked(points: Tensor) -> Tensor:
    first = points[..., :1]
    # The number next to 0 is subnormal, and a processor may take those for 0.
    raised = first.nextafter(torch.full_like(first, torch.inf)).where(first != 0, torch.finfo(first.dtype).tiny)
    return torch.cat([raised, points[..., 1:]], dim=-1)
