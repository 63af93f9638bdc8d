"""Random unit paths and settings: the first trials, and the starting points of the acquisition search."""

import math

import torch
from torch import Tensor

from gpsig.bo.region import Region
from gpsig.bo.settings import Settings
from gpsig.data.resampling import interpolate

MODES = 8  # a smooth path is a constant plus cosines, this many in all
COSINE_STD = 0.25  # of the slowest cosine's height
SOBOL_MARGIN = 1e-6  # keeps a draw off 0 and 1, whose normal quantiles are infinite

# A variation's size and a bump's width are each log-uniform, from the largest down by the given factor.
LARGEST_SIZE = 0.3
SIZE_FACTOR = 30
WIDEST_BUMP = 0.3
WIDTH_FACTOR = 10
BUMP_HEIGHT = 3  # times the size, since a bump moves only part of the path

REDRAWN_SETTINGS = 0.2  # the chance that a variation draws a setting anew


def smooth_paths(region: Region, draws: Tensor) -> Tensor:
    """A smooth path of the region for each of `(count, MODES * channels)` draws that are uniform in [0, 1)."""
    draws = draws.reshape(len(draws), MODES, region.channels)
    heights = COSINE_STD * torch.special.ndtri(draws.clamp(SOBOL_MARGIN, 1 - SOBOL_MARGIN))
    heights[:, 0] = draws[:, 0]  # the constant is uniform over the whole span
    paths = _cosines(region.steps) @ heights * region.span

    # Repairing a path that runs the wrong way would flatten it.
    rising = paths.sort(dim=1).values
    paths = paths.where(region.max_fall >= region.max_rise, rising)
    paths = paths.where(region.max_rise >= region.max_fall, rising.flip(1))

    # A path leans towards a fixed end, rather than jump to it.
    times = _times(region.steps)
    for step, nearness in ((0, 1 - times), (-1, times)):
        is_fixed = region.lower[step] == region.upper[step]
        miss = region.lower[step] - paths[:, step, None]
        paths = paths + nearness * is_fixed * miss
    return region.repair(paths)


def nearby_paths(paths: Tensor, span: Tensor, generator: torch.Generator) -> Tensor:
    """A variation on each path: a third drift smoothly, a third gain one bump, a third run early or late."""
    count, steps, channels = paths.shape

    def uniform(*shape: int) -> Tensor:
        return torch.rand(shape, generator=generator, dtype=torch.float64)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    times = _times(steps)
    size = LARGEST_SIZE * SIZE_FACTOR ** -uniform(count, 1, 1)

    drift = size * (_cosines(steps) @ normal(count, MODES, channels))

    peak_time = uniform(count, 1, channels)
    width = WIDEST_BUMP * WIDTH_FACTOR ** -uniform(count, 1, channels)
    height = BUMP_HEIGHT * size * normal(count, 1, channels)
    bump = height * torch.exp(-0.5 * ((times - peak_time) / width) ** 2)

    warped_times = times + drift / 2
    retimed = interpolate(paths, warped_times * (steps - 1))

    variations = torch.stack([paths + span * drift, paths + span * bump, retimed])
    kinds = (len(variations) * uniform(count)).long()
    return variations[kinds, torch.arange(count)]


def nearby_codes(settings: Settings, unit_codes: Tensor, generator: torch.Generator) -> Tensor:
    """`(count, settings)` unit codes, of which some are drawn anew."""
    chances, draws = torch.rand((2, *unit_codes.shape), generator=generator, dtype=torch.float64)
    return unit_codes.where(chances > REDRAWN_SETTINGS, torch.from_numpy(settings.spread(draws.numpy())))


def _times(steps: int) -> Tensor:
    """`(steps, 1)`, from 0 to 1."""
    return torch.linspace(0, 1, steps, dtype=torch.float64)[:, None]


def _cosines(steps: int) -> Tensor:
    """`(steps, MODES)`: a constant, then cosines whose heights fall as Brownian motion's do."""
    frequency = torch.arange(MODES, dtype=torch.float64)
    return torch.cos(math.pi * _times(steps) * frequency) / frequency.clamp(min=1)
