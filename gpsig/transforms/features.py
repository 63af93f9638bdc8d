"""The steps that a model's default kernel takes after the user's own transform. They are not public."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gpsig.data.ends import with_plain_padding, without_marks
from gpsig.data.gaps import GAP, is_gap
from gpsig.data.paths import PaddedPaths, step_clock, with_clock
from gpsig.data.scaling import moments_of_channels
from gpsig.transforms.maps import Fade
from gpsig.views.curves import Curves


class StepClock(nn.Module):
    """Append the step number, so that the other channels keep their positions. It stops where padding starts."""

    def forward(self, paths: Tensor) -> Tensor:
        clock = step_clock(PaddedPaths.from_repeats(paths))
        return with_clock(paths, clock, first=False)


class ChannelScaler(nn.Module):
    """x ↦ (x − centre) / scale, for each channel as a whole. Scaling each column of a packed row would bend its path.

    With `keeps_gaps`, the paths may hold gaps, which then stay as they are.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, centre: Tensor, scale: Tensor, keeps_gaps: bool = False) -> None:
        super().__init__()
        self.keeps_gaps = keeps_gaps
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)

    @classmethod
    def of(cls, *chunks: Tensor, keeps_gaps: bool = False) -> ChannelScaler:
        """The scaler that gives `(n, length, channels)` paths mean 0 and standard deviation 1."""
        found = moments_of_channels(chunks)
        return cls(found.mean, found.scale, keeps_gaps)

    def forward(self, paths: Tensor) -> Tensor:
        scaled = (paths - self.centre) / self.scale
        return scaled.masked_fill(is_gap(paths), GAP) if self.keeps_gaps else scaled


class Thinning(nn.Module):
    """Average a longer path down to `length` points. A shorter one, not counting its padding, stays as it is."""

    def __init__(self, length: int) -> None:
        super().__init__()
        self.length = length

    def forward(self, paths: Tensor) -> Tensor:
        if paths.shape[-2] <= self.length:
            return paths
        given = PaddedPaths.from_repeats(paths)
        steps = step_clock(given).expand(paths.shape[:-1])
        outlines = Curves(paths.double(), steps.double()).outline(self.length).to(paths)
        return outlines.where(given.lengths[..., None, None] > self.length, paths[..., : self.length, :])

    def extra_repr(self) -> str:
        return str(self.length)


class Features(nn.Sequential):
    """What a model's default kernel compares: any transform of the user's, any `StepClock`, and a `ChannelScaler`.

    Its paths may have marks, as `data.ends` describes, and the clock then runs on to their true ends.
    """

    removes_marks = False  # whether even those of ends must come off, since a transform or a lift might see them
    clock_stops_early = False  # whether the clock stops at a path's last change all the same, and counts no final rest
    least_length = 0  # the first so many points are never padding, unless they are marked as that
    padding_is_plain = False  # see `expecting_plain_padding`

    def forward(self, paths: Tensor) -> Tensor:  # type: ignore[override]
        reads_ends = self.removes_marks or self.clock_stops_early or self.least_length
        if not reads_ends and self.padding_is_plain:
            return super().forward(paths)
        if not reads_ends and not any(isinstance(part, StepClock) for part in self):
            return super().forward(with_plain_padding(paths))
        given = without_marks(paths, self.least_length)
        points = given.points
        applied: list[nn.Module] = []
        for part in _parts_around_fades(self):
            if isinstance(part, StepClock) and not self.clock_stops_early:
                points = with_clock(points, step_clock(_with_true_lengths(points, given, applied)), first=False)
            elif isinstance(part, Fade):
                points = part(points, _with_true_lengths(points, given, applied).lengths)
            else:
                points = part(points)
            applied.append(part)
        return points


@contextmanager
def expecting_plain_padding(features: nn.Module, is_plain: bool) -> Iterator[None]:
    """If `is_plain`, a promise that no padding is marked inside, which spares each training step the search."""
    if not isinstance(features, Features):
        yield
        return
    features.padding_is_plain = is_plain
    try:
        yield
    finally:
        features.padding_is_plain = False


def is_default_step(transform: object) -> bool:
    """Whether a kernel's transform is a default kernel's. That reads any marks itself, or comes after they are off."""
    parts = transform.modules() if isinstance(transform, nn.Module) else []
    return any(isinstance(part, Features | Thinning) for part in parts)


def _parts_around_fades(chain: nn.Sequential) -> Iterator[nn.Module]:
    """The modules in turn. A `Sequential` that holds a `Fade` is opened, since it would not pass on any lengths."""
    for part in chain:
        if type(part) is nn.Sequential and any(isinstance(inner, Fade) for inner in part.modules()):
            yield from _parts_around_fades(part)
        else:
            yield part


def _with_true_lengths(transformed: Tensor, given: PaddedPaths, applied: list[nn.Module]) -> PaddedPaths:
    """The paths that the `applied` modules have made of the `given` ones."""
    if transformed.shape[-2] == given.points.shape[-2]:
        return given.with_points(transformed)
    # What the modules do to lengths shows on paths that never stand still.
    with torch.no_grad():
        moving = _always_moving(given)
        for part in applied:
            moving = part(moving)
    lengths = [PaddedPaths.from_repeats(points).lengths for points in (transformed, moving)]
    return PaddedPaths(transformed, torch.maximum(*lengths))


def _always_moving(paths: PaddedPaths) -> Tensor:
    """The paths with a drift, in proportion to their values, that lasts until each one's true end."""
    sizes = paths.points.abs()
    # A channel that never falls may be a time, which `Fade` needs to stay in order.
    never_falls = (paths.points.diff(dim=-2) >= 0).all(-2, keepdim=True)
    rates = 1 + torch.where(never_falls, sizes.cummax(-2).values, sizes)
    return paths.points + step_clock(paths)[..., None] * rates
