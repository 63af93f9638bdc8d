"""Conditioning on covariances that are already solved: on every path exactly, or through inducing paths.

Outputs that are known for the same paths and have the same ratio of noise to signal share one factor.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.estimators.observations import LEAST_NOISE, Observations
from gpsig.gp import held_out
from gpsig.gp.gaussian import cholesky, whiten


class Latent(NamedTuple):
    """The GP at some paths, without noise.

    Attributes:
        mean: `(n, outputs)`, standardised.
        variance: `(n, outputs)`, before each output's own scale.
    """

    mean: Tensor
    variance: Tensor

    @classmethod
    def unknown(cls, paths: int, outputs: int, like: Tensor) -> Latent:
        return cls(*(like.new_full((paths, outputs), torch.nan) for _ in range(2)))

    def cpu(self) -> Latent:
        return Latent(self.mean.cpu(), self.variance.cpu())


class Factor(NamedTuple):
    """What some outputs share.

    Attributes:
        outputs: Their positions.
        known: The paths of the basis that they are conditioned on.
        root: The Cholesky factor of those paths' covariance with noise or, for inducing paths, of their precision.
        white: `whiten(root, ·)` of the observations or, for inducing paths, of their projection.
    """

    outputs: Tensor
    known: slice | Tensor
    root: Tensor
    white: Tensor


@dataclass(frozen=True)
class Posterior:
    """The GP, given the observations. Its *basis* is all the training paths, or the inducing ones.

    Attributes:
        factors: Between them, they hold every output.
        inducing_root: The Cholesky factor of the inducing paths' covariance. None if the posterior is exact.
    """

    factors: list[Factor]
    inducing_root: Tensor | None = None

    @classmethod
    def exact(cls, covariance: Tensor, observations: Observations, noises: Tensor) -> Posterior:
        """From the paths' `(n, n)` prior covariance, and each output's noise variance."""
        factors = []
        for outputs in observations.observed_alike(noises):
            known, own = observations.of_outputs(outputs)
            noisy = covariance[known][:, known].clone()
            noisy.diagonal().add_(own.noises(noises[outputs[0]]))
            root = cholesky(noisy)
            factors.append(Factor(outputs, known, root, whiten(root, own.values)))
        return cls(factors)

    def predict(self, covariance: Tensor, prior_variance: Tensor) -> Latent:
        """From the `(basis, n)` prior covariance with some paths, and their own prior variances."""
        if self.inducing_root is None:
            return self._predict_from(covariance, prior_variance)
        return self.predict_projected(whiten(self.inducing_root, covariance), prior_variance)

    def predict_projected(self, projection: Tensor, prior_variance: Tensor) -> Latent:
        """As `predict`, from `whiten(inducing_root, covariance)`."""
        return self._predict_from(projection, prior_variance - projection.square().sum(0))

    def leave_out(self, observations: Observations, noises: Tensor) -> Latent:
        """An exact posterior at each training path, without it and its relatives. NaN where a target is missing."""
        latent = Latent.unknown(len(observations), len(noises), like=noises)
        for outputs, known, root, white in self.factors:
            _, own = observations.of_outputs(outputs)
            errors, variance = held_out.leave_out(root, white, own.relatives)
            entries = (torch.arange(len(observations), device=root.device)[known, None], outputs.to(root.device))
            latent.mean[entries] = own.values - errors
            latent.variance[entries] = (variance - own.noises(noises[outputs[0]])[:, None]).clamp(min=0)
        return latent

    def _predict_from(self, columns: Tensor, variance: Tensor) -> Latent:
        latent = Latent.unknown(columns.shape[1], sum(len(factor.outputs) for factor in self.factors), like=columns)
        # Observed paths take from the prior's variance. What is unknown about inducing ones adds to what they leave.
        sign = -1 if self.inducing_root is None else 1
        for outputs, known, root, white in self.factors:
            white_columns = whiten(root, columns[known])
            latent.mean[:, outputs] = white_columns.T @ white
            latent.variance[:, outputs] = (variance + sign * white_columns.square().sum(0)).clamp(min=0)[:, None]
        return latent


class InducingEvidence:
    """Collects what batches of paths say about the inducing ones, for the posterior of Titsias (2009).

    Args:
        covariance: The inducing paths' prior covariance.
        sets: What `observed_alike` gives for all the observations.
        noises: Each output's noise variance.
    """

    def __init__(self, covariance: Tensor, sets: list[Tensor], noises: Tensor) -> None:
        identity = torch.eye(len(covariance)).to(covariance)
        self.root = cholesky(covariance + LEAST_NOISE * identity)
        self._sets = sets
        self._noises = noises
        self._precisions = [identity.clone() for _ in sets]
        self._totals = [covariance.new_zeros(len(covariance), len(outputs)) for outputs in sets]

    def add(self, projection: Tensor, observations: Observations) -> None:
        """Take in some paths, given `whiten(root, their covariance with the inducing ones)`."""
        for outputs, precision, total in zip(self._sets, self._precisions, self._totals, strict=True):
            known, own = observations.of_outputs(outputs)
            weighted = projection[:, known] / own.noises(self._noises[outputs[0]])
            precision.addmm_(weighted, projection[:, known].T)
            total.addmm_(weighted, own.values)

    def posterior(self) -> Posterior:
        """Given all the paths so far."""
        factors = []
        for outputs, precision, total in zip(self._sets, self._precisions, self._totals, strict=True):
            root = cholesky(precision)
            factors.append(Factor(outputs, slice(None), root, whiten(root, total)))
        return Posterior(factors, self.root)
