"""The term that an estimator's covariance gains for windows of a series: a straight line in their last point.

Each view's kernel is normalised, and so flattens out beyond the training paths. Overlapping windows amount to few paths
over a narrow range of levels, from which the views alone forecast worse than repeating the last value does.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.data.padded import PaddedPaths
from gpsig.data.ragged import RaggedPaths
from gpsig.gp.priors import penalty
from gpsig.kernels.last_point import LastPointKernel

LINEAR_RANGE = 100  # standard deviations; a wild value beyond them grows only as a logarithm, and a trend stays within

# Normal priors on the logarithms.
LOG_VARIANCE_STD = 3.0  # of their mean
LOG_CHANNEL_STD = 2.0  # of each around that mean


class LastPointTerm(NamedTuple):
    """`LastPointKernel`, with a variance for each channel's slope.

    Attributes:
        parameters: `(channels,)`, the logarithms of those variances.
    """

    parameters: Tensor

    @classmethod
    def start(cls, last_points: Tensor) -> LastPointTerm:
        """At its priors' means."""
        return cls(last_points.new_zeros(last_points.shape[1]))

    def covariance(self, x: Tensor, y: Tensor) -> Tensor:
        """`(n, m)`, between two sets of `last_points`."""
        return self._kernel().forward(x, y)

    def variance(self, x: Tensor) -> Tensor:
        """`(n,)`: what `covariance` gives for each with itself."""
        return self._kernel().forward(x, x, diag=True)

    def penalty(self) -> Tensor:
        """Minus the log prior of the parameters."""
        mean = self.parameters.mean()
        return penalty(mean, mean=0, std=LOG_VARIANCE_STD) + penalty(self.parameters, mean=mean, std=LOG_CHANNEL_STD)

    def _kernel(self) -> LastPointKernel:
        centre = torch.zeros_like(self.parameters)  # series are standardised already
        return LastPointKernel(centre, scale=(-self.parameters / 2).exp(), covariates=0)


def last_points(series: RaggedPaths | PaddedPaths) -> Tensor:
    """`(n, channels)`: where each series ends."""
    if isinstance(series, PaddedPaths):
        series = RaggedPaths.from_padded(series)
    return LINEAR_RANGE * (series.points[series.ends] / LINEAR_RANGE).asinh()
