"""Variances that change as a path runs."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn
from torch.nn.functional import pad

from gpsig.data.resampling import interpolate
from gpsig.gp.priors import register_normal_prior

KNOTS = 13  # equally spaced in progress
STARTING_NOISE = 0.1  # of standardised targets
LEVEL_PRIOR_STD = 3.0  # of the logarithm of the noise
CHANGE_PRIOR_STD = 1.2  # from one knot to the next
SMOOTHING = 0.07  # in progress, for the calibration
PATHS_OF_MEAN = 5  # as so many further paths, the errors at all times count for those at one


class ChangingNoise(Kernel):
    """Noise whose variance is a broken line in the rows' last column, their progress from 0 to 1.

    For a final outcome, that is what the rest of the path has yet to decide. No two observations share it.
    """

    normalize = False
    reads_whole_paths = True

    def __init__(self) -> None:
        super().__init__()
        self.register_parameter("raw_noise", nn.Parameter(torch.zeros(KNOTS)))
        register_normal_prior(self, "raw_noise", std=1.0)

    def variances(self, progress: Tensor) -> Tensor:
        changes = pad(self.raw_noise[1:].cumsum(0), (1, 0))
        logarithms = LEVEL_PRIOR_STD * self.raw_noise[0] + CHANGE_PRIOR_STD * (changes - changes.mean())
        return STARTING_NOISE * at_knots(logarithms.exp(), progress)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if x2 is not x1:
            return x1.new_zeros(len(x1), len(x2))
        variances = self.variances(x1[:, -1])
        return variances if diag else variances.diag()


def at_knots(values: Tensor, progress: Tensor) -> Tensor:
    """`(n,)`, from `(KNOTS,)` values."""
    return interpolate(values[None, :, None], progress[None] * (KNOTS - 1))[0, :, 0]


def local_mean_squares(errors: Tensor, progress: Tensor, paths: int) -> Tensor:
    """`(KNOTS,)`: those of the held-out errors near each knot, which come from so many independent paths."""
    knots = torch.linspace(0, 1, KNOTS).to(progress)
    weights = (-(((progress - knots[:, None]) / SMOOTHING) ** 2) / 2).exp()
    weights = weights / weights.sum(1).max() * paths + PATHS_OF_MEAN / len(errors)
    return weights @ errors.square() / weights.sum(1)
