"""The GP inside a fitted estimator."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.data.padded import PaddedPaths
from gpsig.data.ragged import RaggedPaths
from gpsig.estimators.covariate_kernel import CovariateKernel
from gpsig.estimators.kernel import SumOfViews, extended
from gpsig.estimators.last_point import LastPointTerm, last_points
from gpsig.estimators.mixture import MEAN_VARIANCE, Noises, full_covariance
from gpsig.estimators.observations import Observations
from gpsig.estimators.posterior import Posterior
from gpsig.views.rows import Rows, Views
from gpsig.views.series import in_chunks


class Inputs(NamedTuple):
    """Paths as the kernel takes them, on its device: their views, `(n, k)` covariates and `last_points`."""

    rows: Rows
    covariates: Tensor
    last_points: Tensor

    def part(self, index: slice) -> Inputs:
        rows = {name: rows[index] for name, rows in self.rows.items()}
        return Inputs(rows, self.covariates[index], self.last_points[index])


class Estimate(NamedTuple):
    """The GP at some paths, on the CPU.

    Attributes:
        mean: As in `Latent`.
        variance: As in `Latent`.
        nearest: `(n,)`, the position in the basis of the path that each is most like.
    """

    mean: Tensor
    variance: Tensor
    nearest: Tensor


@dataclass(frozen=True)
class Prior:
    """The GP before it is conditioned.

    Attributes:
        views: Make the kernel's rows from series.
        kernel: On those rows.
        covariates: None if there are none.
        last_point: None unless the training paths are windows.
        noises: Of each output.
    """

    views: Views
    kernel: SumOfViews
    covariates: CovariateKernel | None
    last_point: LastPointTerm | None
    noises: Noises

    @property
    def device(self) -> torch.device:
        return self.noises.ratios.device

    def inputs(self, series: RaggedPaths | PaddedPaths, rows: Rows, covariates: Tensor) -> Inputs:
        """From some series, and their rows of at least these views."""
        rows = {name: rows[name].to(self.device) for name in self.views.by_name}
        return Inputs(rows, covariates.to(self.device), last_points(series).to(self.device))

    def variance(self, last_points: Tensor) -> Tensor:
        """`(n,)`: that of paths that end at these points. Nothing else about a path changes it."""
        of_path = self.kernel.weights.sum()
        variance = MEAN_VARIANCE + (of_path if self.covariates is None else self.covariates.variance(of_path))
        if self.last_point is None:
            return variance.expand(len(last_points))
        return variance + self.last_point.variance(last_points)

    def covariance(self, x: Inputs, y: Inputs | None) -> Tensor:
        """Between two sets of paths. A y of None is x itself."""
        of_paths = self.kernel(x.rows, None if y is None else y.rows)
        y = x if y is None else y
        covariance = full_covariance(of_paths, self.covariates, x.covariates, y.covariates)
        if self.last_point is None:
            return covariance
        return covariance + self.last_point.covariance(x.last_points, y.last_points)

    def likeness(self, covariance: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The covariance between paths with these last points, less its line, which is greatest at the extremes."""
        return covariance if self.last_point is None else covariance - self.last_point.covariance(x, y)

    def covariance_within(self, inputs: Inputs, known: Tensor | None = None) -> Tensor:
        """Among one set of paths, of whose first few it may be `known`."""

        def solve(first: slice, second: slice | None) -> Tensor:
            return self.covariance(inputs.part(first), None if second is None else inputs.part(second))

        nothing = self.kernel.weights.new_empty(0, 0)
        return extended(nothing if known is None else known, len(inputs.covariates), solve)


@dataclass(frozen=True)
class Fitted:
    """A GP on series.

    Attributes:
        prior: What was learned from a sample.
        series: The posterior's basis: all the training series, or the inducing ones.
        inputs: The same, as the kernel takes them.
        observations: Of those series, on the kernel's device.
        posterior: Given all the training series.
    """

    prior: Prior
    series: RaggedPaths
    inputs: Inputs
    observations: Observations
    posterior: Posterior

    @classmethod
    def exact(cls, prior: Prior, series: RaggedPaths, inputs: Inputs, observations: Observations) -> Fitted:
        """Conditioned on just these series."""
        posterior = Posterior.exact(prior.covariance_within(inputs), observations, prior.noises.ratios)
        return cls(prior, series, inputs, observations, posterior)

    def predict(self, series: RaggedPaths, covariates: Tensor) -> Estimate:
        chunks = in_chunks(series)
        each_chunk = map(self.predict_chunk, chunks, (covariates[positions] for positions in chunks.positions))
        return Estimate(*map(chunks.join, zip(*each_chunk, strict=True)))

    def predict_chunk(self, series: PaddedPaths, covariates: Tensor) -> Estimate:
        """As `predict`, for one part of what `in_chunks` gives."""
        inputs = self.prior.inputs(series, self.prior.views.rows_of_chunk(series), covariates)
        covariance = self.prior.covariance(self.inputs, inputs)
        mean, variance = self.posterior.predict(covariance, self.prior.variance(inputs.last_points))
        likeness = self.prior.likeness(covariance, self.inputs.last_points, inputs.last_points)
        return Estimate(mean.cpu(), variance.cpu(), likeness.argmax(0).cpu())
