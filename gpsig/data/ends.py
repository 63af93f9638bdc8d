"""A path's true end, carried inside its row.

Only a tensor travels through GPyTorch and BoTorch, and a row does not say whether the repeats of its last point are
padding or a rest. A *mark* does. It raises the first channel by a few floating-point numbers, from some point on:

- by `END`, from the last point of a path that really ends by standing still.
- by `PADDING`, from the first point of padding.

The models make the first. `pack` makes both, when it is given a length.

A mark is the row's last move, and is taken off again before anything that could tell it from rounding.
"""

import torch
from torch import Tensor

from gpsig.data.gaps import may_have
from gpsig.data.paths import PaddedPaths, RaggedPaths

END = 1
PADDING = 37  # a curve that settles makes a last move of one or two numbers, and must not seem to be padded


def with_marked_padding(paths: PaddedPaths) -> Tensor:
    """The points, with a mark on any padding, or else on a still end. Gradients pass unchanged, here and below."""
    is_padding = paths.steps() >= paths.lengths[..., None]
    points = _replaced(paths.points, _raised(paths.points[..., -1:, :], PADDING), is_padding[..., None])
    return with_marked_last_points(points) if points.shape[-2] > 1 else points


def with_marked_ends(paths: RaggedPaths) -> RaggedPaths:
    """The paths with a mark on each last point that repeats the one before, unless that is marked as padding."""
    has_steps = paths.lengths > 1
    ends = paths.ends[has_steps]
    last = paths.points.detach()[ends]
    is_held = (last == paths.points.detach()[ends - 1]).all(-1)
    if may_have(is_held):
        is_held &= ~_are_padded(paths)[has_steps.nonzero()[:, 0]]
    marks = (_raised(last, END) - last) * is_held[:, None]
    return paths.with_points(paths.points.index_add(0, ends.to(last.device), marks))


def with_marked_last_points(points: Tensor) -> Tensor:
    """As `with_marked_ends`, for `(..., length, channels)` paths that all have that length."""
    last = points[..., -1:, :]
    is_held = (last == points[..., -2:-1, :]).all(-1, keepdim=True)
    if not may_have(is_held):
        return points
    is_held &= ~_LastMoves(points).are_marks(PADDING)
    return torch.cat([points[..., :-1, :], _replaced(last, _raised(last, END), is_held)], dim=-2)


def has_plain_padding(paths: RaggedPaths) -> bool:
    """Whether no path holds padding that is marked."""
    return bool((~_are_padded(paths)).all())


def lengths_before_marked_padding(paths: RaggedPaths) -> Tensor:
    """`(n,)`, on the CPU. A path that has no such padding keeps its length."""
    return (_last_moves(paths).cpu() - paths.starts).where(_are_padded(paths).cpu(), paths.lengths)


def without_marks(points: Tensor, least_length: int = 0) -> PaddedPaths:
    """Padded `(..., length, channels)` paths with their own values again, and with their true lengths.

    The first `least_length` points of a path are its own, unless they are marked as padding.
    """
    moves = _LastMoves(points)
    is_padded = moves.are_marks(PADDING)
    is_marked = is_padded | moves.are_marks(END)
    if not (least_length or may_have(is_marked)):
        return moves.paths
    lengths = moves.paths.lengths
    at_least = lengths.clamp_min(min(least_length, points.shape[-2]))
    return PaddedPaths(moves.undone(is_marked), torch.where(is_padded[..., 0, 0], lengths - 1, at_least))


def with_plain_padding(points: Tensor) -> Tensor:
    """Padded paths with exact repeats in place of any marked padding, for whatever knows no marks."""
    moves = _LastMoves(points)
    return moves.undone(moves.are_marks(PADDING))


def with_same_marks(paths: RaggedPaths, like: Tensor) -> RaggedPaths:
    """The paths in the dtype and on the device of `like`, where each mark has to be made again."""
    chunks = paths.chunks()
    moved = [chunk.to(like.device).with_points(padded_with_same_marks(chunk.points, like)) for chunk in chunks]
    return chunks.join_paths([RaggedPaths.from_padded(chunk) for chunk in moved])


def padded_with_same_marks(points: Tensor, like: Tensor) -> Tensor:
    """As `with_same_marks`, for padded `(..., length, channels)` paths."""
    moves = _LastMoves(points.to(like.device))
    converted = points.to(like)
    for size in END, PADDING:
        converted = _replaced(converted, _raised(moves.origins.to(like), size), moves.are_marks(size) & moves.reach())
    return converted


def have_one_length(marked: RaggedPaths) -> bool:
    """Whether the paths have one length of several points. Rows that end in unmarked repeats may be shorter."""
    if not marked.equally_long or marked.longest == 1:
        return False
    return bool((without_marks(marked.padded().points).lengths == marked.longest).all())


class _LastMoves:
    """The last move of each of some padded `(..., length, channels)` paths."""

    def __init__(self, points: Tensor) -> None:
        self.paths = PaddedPaths.from_repeats(points)
        self._steps = self.paths.lengths[..., None, None] - 1  # at which they arrive
        self.origins = points.detach().take_along_dim((self._steps - 1).clamp_min(0), dim=-2)  # (..., 1, channels)

    def are_marks(self, size: int) -> Tensor:
        """`(..., 1, 1)`: whether each is a mark of this size."""
        return (self.paths.points[..., -1:, :] == _raised(self.origins, size)).all(-1, keepdim=True)

    def reach(self) -> Tensor:
        """`(..., length, 1)`: True from the point at which each arrives."""
        return self.paths.steps()[:, None] >= self._steps

    def undone(self, chosen: Tensor) -> Tensor:
        """The points, without the `(..., 1, 1)` chosen moves."""
        points = self.paths.points
        return _replaced(points, self.origins, chosen & self.reach()) if may_have(chosen) else points


def _are_padded(paths: RaggedPaths) -> Tensor:
    """`(n,)`: whether each path holds padding that is marked."""
    arrivals = _last_moves(paths)
    has_moved = paths.steps()[arrivals] > 0
    return has_moved & (paths.points[arrivals] == _raised(paths.points[arrivals - 1], PADDING)).all(-1)


def _last_moves(paths: RaggedPaths) -> Tensor:
    """`(n,)`: where among all the points each path's last move arrives, or else where the path starts."""
    is_new = (paths.points != paths.points.roll(1, 0)).any(-1) | (paths.steps() == 0)
    positions = torch.arange(len(is_new), device=is_new.device)
    return positions.where(is_new, 0).cummax(0).values[paths.ends]


def _raised(points: Tensor, size: int) -> Tensor:
    first, others = points.detach().tensor_split([1], dim=-1)
    spacing = first.nextafter(torch.full_like(first, torch.inf)) - first
    # The number next to 0 is subnormal, and a processor may take those for 0.
    spacing = spacing.where(first != 0, torch.finfo(first.dtype).tiny)
    return torch.cat([first.add(spacing, alpha=size), others], dim=-1)


def _replaced(points: Tensor, values: Tensor, chosen: Tensor) -> Tensor:
    """The points with `values` where `chosen`. The difference is 0, and carries the gradient."""
    return torch.where(chosen, values + (points - points.detach()), points)
