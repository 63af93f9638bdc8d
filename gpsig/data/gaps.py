"""Values that were not measured: how a path carries them, and the line that bridges them.

Only finite numbers travel through GPyTorch and BoTorch. So where a kernel is to see the gaps, each holds `GAP`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.data.paths import RaggedPaths

GAP = -1.625 * 2.0**126  # which float32 holds exactly, and no instrument reports
_LEEWAY = 1e-6  # relative; the mark of a path's end may have moved it to the next number


def is_gap(values: Tensor) -> Tensor:
    """True for each value that stands for a gap."""
    return (values.detach() - GAP).abs() <= -GAP * _LEEWAY


def may_have(faults: Tensor) -> bool:
    """Whether a mask has a true entry. On a card it is assumed, since reading the answer would make the host wait."""
    return not faults.is_cpu or bool(faults.any())


class Bridge(NamedTuple):
    """What `bridge` returns. Each part has the values' shape."""

    line: Tensor  # gaps lie between their neighbours; beyond the last value that is held; a channel with none is 0
    before: Tensor  # the step of the nearest value at or before each point, or else of the nearest after it
    after: Tensor  # likewise, at or after it


def bridge(values: Tensor, gaps: Tensor, clock: Tensor, first: Tensor | int, last: Tensor | int) -> Bridge:
    """Interpolate the gaps of `(..., length, channels)` values linearly in the `(..., length)` clock.

    Each point's own path runs from step `first` to step `last`, which are `(length, 1)` if paths lie end to end.
    """
    length = values.shape[-2]
    steps = torch.arange(length, device=values.device)[:, None]
    before = steps.where(~gaps, -1).cummax(-2).values
    after = steps.where(~gaps, length).flip(-2).cummin(-2).values.flip(-2)
    has_before = before >= first
    has_after = after <= last
    before = before.where(has_before, after.where(has_after, steps))
    after = after.where(has_after, before)

    clock = clock[..., None].expand_as(values)
    start = clock.gather(-2, before)
    span = clock.gather(-2, after) - start
    fraction = ((clock - start) / span.where(span > 0, 1.0)).where(span > 0, 0.0)
    values = values.where(~gaps, 0)
    return Bridge(torch.lerp(values.gather(-2, before), values.gather(-2, after), fraction), before, after)


def filled(paths: RaggedPaths, *, timed: bool, gaps: Tensor | None = None) -> RaggedPaths:
    """The paths with a `Bridge`'s line in their gaps. By default those are the values that hold `GAP`."""
    gaps = is_gap(paths.points) if gaps is None else gaps
    if not gaps.any():
        return paths
    clock = paths.points[:, 0] if timed else paths.steps().to(paths.points)
    owners = paths.owners()
    first, last = (each.to(owners)[owners, None] for each in (paths.starts, paths.ends))
    return paths.with_points(bridge(paths.points, gaps, clock, first, last).line)
