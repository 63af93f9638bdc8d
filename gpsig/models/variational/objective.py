"""The part of the evidence lower bound that is differentiated. Natural steps take care of the KL divergence."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import repeat
from typing import TYPE_CHECKING

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor, nn

from gpsig.gp import entries
from gpsig.gp.correlations import covariance_of
from gpsig.gp.covariances import Covariance
from gpsig.gp.gaussian import cholesky
from gpsig.gp.likelihoods.noise import CorrelatedGaussianLikelihood
from gpsig.gp.priors import LogPrior
from gpsig.models.variational.batches import Batch
from gpsig.models.variational.posterior import Evidence
from gpsig.models.variational.projections import Projections

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP


class Objective(nn.Module):
    """A batch's expected log-likelihood, plus the log priors. It is a module so that processes can share it.

    It keeps the last batch's marginals, whose gradients give the natural step.

    Args:
        model: The one to train.
        projections: Of its own paths, if those are the batches and nothing that they depend on is learned.

    Attributes:
        log_likelihood: The last batch's expected log-likelihood, summed over this process's paths.
        inducing_root: The factor of the inducing paths' Gram, as it was for that batch.
    """

    def __init__(self, model: VariationalPathGP, projections: Projections | None = None) -> None:
        super().__init__()
        self.model = model
        self.projections = projections
        self.log_prior = LogPrior(model)
        inputs_of_gram = [model.variational_strategy.raw_inducing_points, *model.covar_module.parameters()]
        gram_is_learned = any(parameter.requires_grad for parameter in inputs_of_gram)
        self.fixed_inducing = None if gram_is_learned else model._inducing_block()

    def forward(self, batch: Batch, *, likelihood_weight: float, prior_weight: float) -> Tensor:
        model = self.model
        row_groups, targets, noise, positions = batch.share
        inducing = model._inducing_block() if self.fixed_inducing is None else self.fixed_inducing
        inducing.white_residual = model.variational_strategy.mean.detach().T
        self.inducing_root = inducing.root.detach()

        signal_std = None if model.output_covariance is None else model.output_covariance.variance.sqrt()
        known: Iterable[tuple[Tensor, Tensor] | None] = repeat(None)
        if self.projections is not None and positions is not None:
            known = map(self.projections.of, positions, row_groups)
        groups = [
            model._marginals(rows, inducing, model._gram, signal_std, projected)
            for rows, projected in zip(row_groups, known, strict=False)
        ]
        mean = _joined([group.mean for group in groups], axis=-2)
        variance = _joined([group.variance() for group in groups], axis=-1)
        for moment in (mean, variance):
            moment.requires_grad_().retain_grad()
        self.projection = _joined([group.projection for group in groups], axis=-1)
        self.mean = mean
        self.variance = variance

        scale = model.target_scale
        if signal_std is not None:
            mean = mean * signal_std
            scale = scale * signal_std
        # The bound has a term for each path on its own, so the covariance between paths plays no part.
        latent = model._in_target_units(mean, Covariance(variance.diag_embed, lambda: variance, scale, mean.shape[:-1]))
        known_noise = {} if noise is None else {"noise": noise}
        log_likelihood = model.likelihood.expected_log_prob(targets, latent, **known_noise).sum()
        if isinstance(model.likelihood, CorrelatedGaussianLikelihood):
            log_likelihood = log_likelihood + _gain_from_correlation(model.likelihood, targets, latent)
        self.log_likelihood = log_likelihood if batch.weight == 1 else log_likelihood * batch.weight
        return self.log_prior.add_to(likelihood_weight * self.log_likelihood, prior_weight)

    def evidence(self, factor: float) -> Evidence:
        """After a backward pass, the last batch's evidence for `factor` times what was differentiated."""
        mean_slope = _slope(self.mean, factor)
        variance_slope = _slope(self.variance, factor)
        return self.model.variational_strategy.evidence(self.projection, mean_slope, variance_slope)


def _gain_from_correlation(
    likelihood: CorrelatedGaussianLikelihood, targets: Tensor, latent: MultivariateNormal
) -> Tensor:
    """A term of value 0, whose gradient is that of the expected log-likelihood in the noise's correlation alone.

    All else is learned from each output on its own, so that one output cannot make another's intervals too narrow.
    """
    correlation = likelihood.correlation
    is_observed = entries.observed(targets)
    with torch.no_grad():
        errors = ((targets - latent.mean) / likelihood.variance.sqrt()).where(is_observed, 0)
        uncertainty = (latent.variance / likelihood.variance).where(is_observed, 0)
        products = errors[:, :, None] * errors[:, None, :] + covariance_of(correlation, uncertainty)
        precision = torch.cholesky_inverse(cholesky(entries.without_missing(correlation, is_observed)))
        slopes = (precision @ products @ precision - precision).sum(0) / 2
    # A missing output's row of the precision is the identity's, which reaches only the constant diagonal.
    return (slopes * (correlation - correlation.detach())).sum()


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    """`torch.cat`, which would copy even a single part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _slope(moment: Tensor, factor: float) -> Tensor:
    return torch.zeros_like(moment) if moment.grad is None else moment.grad * factor
