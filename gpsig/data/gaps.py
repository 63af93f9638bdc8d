"""Missing values: rows of them at a path's end are padding, and any others are gaps to fill."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from gpsig.data.ids import Ids
from gpsig.data.ragged import RaggedPaths


def refuse_first(faults: Tensor, paths: RaggedPaths, ids: Ids, complaint: str) -> None:
    """Raise about the first true entry of `faults`, a mask over all points. `complaint` takes the point's position."""
    if faults.any():
        path, point = paths.locate(int(faults.nonzero()[0, 0]))
        raise ValueError(f"Path {ids.name(path)} {complaint.format(point)}")


def observed_lengths(paths: RaggedPaths, ids: Ids, channel_names: Sequence[Hashable] | None) -> Tensor:
    """`(n,)`: each path's length without the missing rows at its end. Paths that cannot be filled are refused."""
    refuse_first(
        paths.points.isinf(), paths, ids, "is infinite at point {}. Replace the value, with NaN if it is missing."
    )
    present = ~paths.points.isnan()
    owners = paths.owners()
    counts = owners.new_zeros(len(paths), paths.channels).index_add_(0, owners, present.long())
    if not counts.all():
        path, channel = (counts == 0).nonzero()[0].tolist()
        if not counts[path].any():
            raise ValueError(f"Path {ids.name(path)} is empty: all its values are missing. Drop it.")
        name = repr(channel_names[channel]) if channel_names else channel
        raise ValueError(f"Path {ids.name(path)} has no value in channel {name}. Fill that channel, or drop the path.")
    return lengths_to_last(paths, present.any(1))


def lengths_to_last(paths: RaggedPaths, is_present: Tensor) -> Tensor:
    """`(n,)`: each path's length up to the last true entry of a mask over all points, or 0 if it has none."""
    owners = paths.owners()
    lengths_so_far = (paths.steps() + 1) * is_present
    return owners.new_zeros(len(paths)).scatter_reduce_(0, owners, lengths_so_far, "amax").cpu()


def truncated(paths: RaggedPaths, lengths: Tensor) -> RaggedPaths:
    """The first `lengths` points of each path."""
    keep = paths.steps() < lengths.to(paths.points.device)[paths.owners()]
    return RaggedPaths(paths.points[keep], lengths)


def fill_gaps(paths: RaggedPaths, clock: Tensor) -> RaggedPaths:
    """Interpolate each gap linearly in `clock`, within its own path and channel. Beyond the last value, hold that."""
    points = paths.points
    missing = points.isnan()
    row, channel = missing.nonzero(as_tuple=True)
    if len(row) == 0:
        return paths

    # The nearest rows on either side that have a value in the gap's channel, in whichever path.
    rows = torch.arange(len(points), device=points.device)[:, None]
    before = rows.where(~missing, -1).cummax(0).values[missing]
    after = rows.where(~missing, len(points)).flip(0).cummin(0).values.flip(0)[missing]
    # Where one of them is outside the path, the other serves for both.
    owner = paths.owners()[row]
    before = before.where(before >= paths.starts.to(owner)[owner], after)
    after = after.where(after <= paths.ends.to(owner)[owner], before)

    span = clock[after] - clock[before]
    fraction = (clock[row] - clock[before]) / span.where(span > 0, 1.0)
    filled = torch.lerp(points[before, channel], points[after, channel], fraction.where(span > 0, 0.0))
    return paths.with_points(points.index_put((row, channel), filled))
