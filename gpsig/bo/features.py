"""The path that the surrogate's kernel sees for a schedule of controls."""

import math

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from gpsig.data.paths import with_clock

MID_RANGE = 0.5

# Typical lengthscales, for a space of one channel.
TIME_LENGTHSCALE = 0.5
CONTROL_LENGTHSCALE = 1.0
INTEGRAL_LENGTHSCALE = 0.5
SLOPE_LENGTHSCALE = 20.0


class ScheduleFeatures(nn.Module):
    """Turn controls in [0, 1] into a path of time, the controls, their running integrals and their slopes.

    The path starts and ends at rest in mid-range. A signature's first level sees only the two end points, and would
    otherwise give the first and the last value more weight than all the others.
    """

    def forward(self, paths: Tensor) -> Tensor:
        """From `(..., steps, channels)` to `(..., steps + 2, 1 + 3 * channels)`."""
        steps = paths.shape[-2]
        # The two points of rest are at the times of the first and the last step.
        step_of_point = torch.arange(-1, steps + 1, device=paths.device).clamp(0, steps - 1)
        clock = step_of_point.to(paths) / (steps - 1)

        controls = _between_rests(paths - MID_RANGE)
        integrals = controls.cumsum(-2) / steps
        # Each step takes the change that leads to it. The first has none, and takes the second's.
        changes = paths.diff(dim=-2)[..., step_of_point[:steps], :]
        slopes = _between_rests(changes * steps)
        return with_clock(torch.cat([controls, integrals, slopes], -1), clock, first=True)


def typical_lengthscales(channels: int) -> list[float]:
    """One for each feature. They grow as √channels, so that distances do not grow with the number of channels."""
    lengthscales = [TIME_LENGTHSCALE]
    for lengthscale in (CONTROL_LENGTHSCALE, INTEGRAL_LENGTHSCALE, SLOPE_LENGTHSCALE):
        lengthscales += [lengthscale * math.sqrt(channels)] * channels
    return lengthscales


def _between_rests(points: Tensor) -> Tensor:
    """The points, with one of zeros before and one after."""
    return pad(points, (0, 0, 1, 1))
