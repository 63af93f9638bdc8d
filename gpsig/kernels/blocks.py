"""The signature kernel of ragged paths, solved in blocks of like length so that little of the memory is padding."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from gpsig.data.paths import FREE_PADDING, PaddedPaths, RaggedPaths
from gpsig.kernels.checks import check_finite, check_ragged_finite, common_device, require_room_for_result, result_shape
from gpsig.kernels.covariance import SIDE_NAMES, KernelSpec, covariance
from gpsig.runtime.memo import Memo

Paths: TypeAlias = PaddedPaths | RaggedPaths


class _Part(NamedTuple):
    """Some or all of a set's paths, and where they are in it. An array that is taken whole has no positions."""

    paths: PaddedPaths
    positions: Tensor | None


def gram(x: Paths, y: Paths | None, spec: KernelSpec) -> Tensor:
    """`(..., n, m)`: the kernel of each of the n paths of x with each of the m of y.

    A y of None is x itself, and gives an exactly symmetric result.
    """
    other = x if y is None else y
    rows = _groups(x)
    columns = rows if y is None else _groups(y)
    if len(rows) == len(columns) == 1:
        return _block(_whole(x), None if y is None else _whole(y), spec)

    shape = result_shape(_shape(x), _shape(other), spec.kernel_batch, paired=False)
    _check_before_solving(x, y, torch.Size([*spec.level_axes, *shape]))
    spec = spec._replace(memo=Memo())  # the blocks of a row can then reuse what is learned of x's paths
    x_parts = [_take(x, positions) for positions in rows]
    if y is None:
        blocks = _symmetric_blocks(x_parts, spec)
    else:
        y_parts = [_take(y, positions) for positions in columns]
        blocks = [[_block(x_part, y_part, spec) for y_part in y_parts] for x_part in x_parts]
    return _join([_join(row, columns, axis=-1) for row in blocks], rows, axis=-2)


def paired_values(x: Paths, y: Paths | None, spec: KernelSpec) -> Tensor:
    """`(...)`: the kernel of each path of x with the matching path of y, or with itself if y is None.

    The leading axes of x and y broadcast with each other and with the kernel's batch shape.
    """
    other = x if y is None else y
    # Such a kernel cannot be cut up, since a user's class may hold its batch in any way.
    has_a_member_for_each_pair = len(spec.kernel_batch) > 0 and spec.kernel_batch[-1] > 1
    if len(_groups(x)) == len(_groups(other)) == 1 or has_a_member_for_each_pair:
        return _paired_block(_whole(x), None if y is None else _whole(y), spec)

    shape = result_shape(shape_as_sets(x), shape_as_sets(other), spec.kernel_batch, paired=True)[:-1]
    _check_before_solving(x, y, shape)
    groups = _groups(x) if y is None else _joint_groups(x, y, pairs=shape[-1])
    values = []
    for positions in groups:
        y_part = None if y is None else _take_paired(y, positions)
        values.append(_paired_block(_take_paired(x, positions), y_part, spec))
    return _join(values, groups, axis=-1)


def _block(x: _Part, y: _Part | None, spec: KernelSpec, *, paired: bool = False) -> Tensor:
    y_paths, y_positions = y or (None, None)
    return covariance(x.paths, y_paths, spec, paired=paired, positions=(x.positions, y_positions))


def _symmetric_blocks(parts: list[_Part], spec: KernelSpec) -> list[list[Tensor]]:
    """Solve the blocks on and above the diagonal, and mirror the rest."""
    rows: list[list[Tensor]] = []
    # From the bottom up, each part meets itself before it is used as y. So a refusal calls a path one of x.
    for first in reversed(range(len(parts))):
        diagonal = _block(parts[first], None, spec)
        above = [_block(parts[first], later, spec) for later in parts[first + 1 :]]
        lower_rows = [[block.mT, *row] for block, row in zip(above, rows, strict=True)]
        rows = [[diagonal, *above], *lower_rows]
    return rows


def _paired_block(x: _Part, y: _Part | None, spec: KernelSpec) -> Tensor:
    return _block(_as_sets(x), None if y is None else _as_sets(y), spec, paired=True)[..., 0]


def as_sets(paths: Paths) -> PaddedPaths:
    """Make each path a set of one, so that all the leading axes broadcast with the static kernel's batch."""
    padded = paths if isinstance(paths, PaddedPaths) else paths.padded()
    lengths = None if padded.own_lengths is None else padded.own_lengths.unsqueeze(-1)
    return PaddedPaths(padded.points.unsqueeze(-3), lengths)


def _as_sets(part: _Part) -> _Part:
    paths, positions = part
    return _Part(as_sets(paths), None if positions is None else positions.unsqueeze(-1))


def _shape(paths: Paths) -> tuple[int, ...]:
    """The shape that the paths have, or would have if they were padded."""
    if isinstance(paths, PaddedPaths):
        return paths.points.shape
    return (len(paths), paths.longest, paths.channels)


def shape_as_sets(paths: Paths) -> tuple[int, ...]:
    """`(..., 1, length, channels)`, with each path as a set of one."""
    *leading, length, channels = _shape(paths)
    return (*leading, 1, length, channels)


def _check_before_solving(x: Paths, y: Paths | None, shape: torch.Size) -> None:
    """Each block checks only its own paths, and only when its turn comes."""
    sides = [x] if y is None else [x, y]
    require_room_for_result(shape, common_device(x.points, sides[-1].points))
    for paths, name in zip(sides, SIDE_NAMES, strict=False):
        if isinstance(paths, RaggedPaths):
            check_ragged_finite(paths, name)
        else:
            check_finite(paths.points, name)


def _groups(paths: Paths) -> Sequence[Tensor | None]:
    """The positions of the paths in each group that is padded together. None stands for all of them."""
    if isinstance(paths, PaddedPaths) or len(paths) * paths.longest * paths.channels <= FREE_PADDING:
        return [None]
    chunks = paths.chunks()
    return [None] if len(chunks) == 1 else chunks.positions


def _joint_groups(x: Paths, y: Paths, pairs: int) -> list[Tensor]:
    """Groups of pairs in which both sides are cheap to pad: x's groups, each divided further by y's lengths."""
    joint = []
    for group in _groups(x):
        positions = torch.arange(pairs, device="cpu") if group is None else group
        if isinstance(y, RaggedPaths) and len(y) == pairs:
            joint += [positions[within] for within in y[positions].chunks().positions]
        else:
            joint.append(positions)
    return joint


def _whole(paths: Paths) -> _Part:
    if isinstance(paths, PaddedPaths):
        return _Part(paths, None)
    return _Part(paths.padded(), torch.arange(len(paths), device="cpu"))


def _take(paths: Paths, positions: Tensor | None) -> _Part:
    """The paths at these positions on the last of their leading axes."""
    if positions is None:
        return _whole(paths)
    if isinstance(paths, RaggedPaths):
        return _Part(paths[positions].padded(), positions)
    lengths = None if paths.own_lengths is None else paths.own_lengths[..., positions]
    return _Part(PaddedPaths(paths.points[..., positions, :, :], lengths), positions)


def _take_paired(paths: Paths, positions: Tensor | None) -> _Part:
    """As `_take`, but a side with one path on that axis, or without the axis, serves every pair."""
    leading = _shape(paths)[:-2]
    serves_every_pair = not leading or leading[-1] == 1
    return _whole(paths) if serves_every_pair else _take(paths, positions)


def _join(blocks: list[Tensor], groups: Sequence[Tensor | None], axis: int) -> Tensor:
    """A block for each group, as one tensor that follows the paths' own positions along `axis`."""
    if len(blocks) == 1:
        return blocks[0]
    joined = torch.cat(blocks, axis)
    positions = torch.cat([group for group in groups if group is not None])
    return joined.index_select(axis, positions.argsort().to(joined.device))
