"""The covariates' part in the estimators' covariance: an effect of their own, and one on what a path means."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.data.scaling import moments_without_wild_values
from gpsig.gp.priors import penalty
from gpsig.kernels.covariates import covariate_rbf
from gpsig.views.rows import LINEAR_RANGE

# Normal priors on the logarithms.
LOG_VARIANCE_MEAN = -1.0
LOG_VARIANCE_STD = 2.0
LOG_LENGTHSCALE_STD = 1.0  # around the root of the number of covariates, at which a typical similarity is 1/e


class CovariateKernel(NamedTuple):
    """Makes `p + c · (a + b p)` of a kernel p on paths, where c is `covariate_rbf`.

    Attributes:
        mean: `(k,)`, of each covariate.
        scale: `(k,)`.
        is_category: `(k,)`.
        parameters: `(2 + k,)`, the logarithms of a, of b, and of each covariate's lengthscale.
    """

    mean: Tensor
    scale: Tensor
    is_category: Tensor
    parameters: Tensor

    @classmethod
    def start(cls, covariates: Tensor, categorical: list[int]) -> CovariateKernel:
        """At its priors' means, for `(n, k)` training covariates of which those at these positions are categories."""
        found = moments_without_wild_values(covariates)
        is_category = torch.zeros_like(found.mean, dtype=torch.bool)
        is_category[categorical] = True
        return cls(found.mean, found.scale, is_category, _prior_means(found.mean))

    def combine(self, of_paths: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The `(n, m)` covariance, from the paths' own and from their `(n, k)` and `(m, k)` covariates."""
        own, joint = self.parameters[:2].exp()
        return of_paths + self.similarity(x, y) * (own + joint * of_paths)

    def variance(self, of_path: Tensor) -> Tensor:
        """What `combine` gives for a path with itself."""
        own, joint = self.parameters[:2].exp()
        return of_path + own + joint * of_path

    def similarity(self, x: Tensor, y: Tensor) -> Tensor:
        """`(n, m)`, from 0 to 1."""
        categorical = self.is_category.nonzero()[:, 0].tolist()
        return covariate_rbf(self._standardised(x), self._standardised(y), self.parameters[2:].exp(), categorical)

    def penalty(self) -> Tensor:
        """Minus the log prior of the parameters."""
        means = _prior_means(self.mean)
        of_variances = penalty(self.parameters[:2], mean=means[:2], std=LOG_VARIANCE_STD)
        return of_variances + penalty(self.parameters[2:], mean=means[2:], std=LOG_LENGTHSCALE_STD)

    def _standardised(self, covariates: Tensor) -> Tensor:
        """A wild value grows only as its logarithm, as in the views."""
        return LINEAR_RANGE * ((covariates - self.mean) / (LINEAR_RANGE * self.scale)).asinh()


def _prior_means(each_covariate: Tensor) -> Tensor:
    count = len(each_covariate)
    return each_covariate.new_tensor([LOG_VARIANCE_MEAN] * 2 + [math.log(count) / 2] * count)
