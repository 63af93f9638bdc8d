"""Gaussian noise that suits targets in any units."""

import math
from typing import Any

import torch
from gpytorch.constraints import GreaterThan, Interval
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from gpytorch.likelihoods.noise_models import HomoskedasticNoise, MultitaskHomoskedasticNoise
from linear_operator.operators import DiagLinearOperator, KroneckerProductLinearOperator
from torch import Tensor
from torch.distributions import Normal

from gpsig.gp.correlations import Correlation, covariance_of
from gpsig.gp.covariances import Covariance, JointCovariance, with_covariance
from gpsig.gp.priors import log_normal, on_log_scale
from gpsig.runtime.options import check_integer

# The noise, as a fraction of the targets' variance.
STARTING_NOISE = 0.05
LEAST_NOISE = 1e-6
NOISE_PRIOR_STD = 2.0  # of its logarithm


class ScaledGaussianLikelihood(GaussianLikelihood):
    """Gaussian noise in proportion to each output's scale, so that one `noise` suits targets in any units.

        yᵢ = fᵢ + εᵢ,    εᵢ ~ N(0, noise · scaleᵢ²)    for each output i.

    `noise` starts at 0.05, stays above 1e-6, and is learned on a log scale under a log-normal prior. Its methods
    take `(..., n)` values or, for several outputs, `(..., n, outputs)` with NaN for observations that are missing.

    Args:
        scale: `(outputs,)`, usually the targets' standard deviations.

    Examples:
        >>> import torch
        >>> from gpsig.models import ScaledGaussianLikelihood
        >>> likelihood = ScaledGaussianLikelihood(torch.tensor([1.0, 10.0]))
        >>> [round(variance, 2) for variance in likelihood.variance.tolist()]
        [0.05, 5.0]
    """

    scale: Tensor

    def __init__(self, scale: Tensor) -> None:
        super().__init__(**noise_options())
        self.register_buffer("scale", scale.clone())

    @property
    def variance(self) -> Tensor:
        """`(outputs,)`: the noise variance in the targets' units, `noise * scale²`.

        Examples:
            >>> import torch
            >>> from gpsig.models import ScaledGaussianLikelihood
            >>> likelihood = ScaledGaussianLikelihood(torch.tensor([10.0]))
            >>> likelihood.noise = 0.25
            >>> round(likelihood.variance.item(), 2)
            25.0
        """
        return self.noise * self.scale**2

    @property
    def covariance(self) -> Tensor:
        """`(outputs, outputs)`: the covariance of one path's noise, in the targets' units.

        Examples:
            >>> import torch
            >>> from gpsig.models import ScaledGaussianLikelihood
            >>> ScaledGaussianLikelihood(torch.tensor([10.0, 20.0])).covariance.round().tolist()
            [[5.0, 0.0], [0.0, 20.0]]
        """
        return self.variance.diag()

    def marginal(self, function_dist: MultivariateNormal, *params: object, **kwargs: object) -> MultivariateNormal:
        """The function's distribution with the noise added, which calling the likelihood on it also gives.

        For one output, `noise=` gives `(..., n)` variances to use in place of `variance`.

        Examples:
            >>> import torch
            >>> from gpytorch.distributions import MultivariateNormal
            >>> from gpsig.models import ScaledGaussianLikelihood
            >>> function = MultivariateNormal(torch.zeros(1), torch.eye(1))
            >>> round(ScaledGaussianLikelihood(torch.tensor([10.0])).marginal(function).variance.item(), 2)
            6.0
        """
        if len(self.scale) == 1:
            return super().marginal(function_dist, *params, **kwargs)
        covariance = getattr(function_dist, "scaled_covariance", None)
        if isinstance(covariance, JointCovariance):
            unscaled_noise = self.covariance / covariance.scale / covariance.scale[:, None]
            return with_covariance(function_dist.mean, covariance.plus_correlated_noise(unscaled_noise[None]))
        if isinstance(covariance, Covariance) and self.noise.numel() == 1:
            # In the covariance's own units all outputs have the same noise, so they can go on sharing one factor.
            unscaled_noise = self.variance / covariance.scale**2
            return with_covariance(function_dist.mean, covariance.plus_noise(unscaled_noise[:1, None]))
        return self._with_noise_operator(function_dist)

    def expected_log_prob(self, target: Tensor, input: MultivariateNormal, *params: object, **kwargs: object) -> Tensor:
        """`(..., n)`: each path's term of the evidence lower bound, summed over outputs.

            E log p(y | f) = −((y − mean)² + var) / (2 σ²) − log(2π σ²) / 2,    with σ² the noise's `variance`.

        Examples:
            >>> import torch
            >>> from gpytorch.distributions import MultivariateNormal
            >>> from gpsig.models import ScaledGaussianLikelihood
            >>> function = MultivariateNormal(torch.zeros(2), torch.eye(2))
            >>> terms = ScaledGaussianLikelihood(torch.tensor([10.0])).expected_log_prob(torch.arange(2), function)
            >>> [round(term, 2) for term in terms.tolist()]
            [-1.82, -1.92]
        """
        squared_error = (self._filled(target) - input.mean).square() + input.variance
        variance = self.variance
        terms = -(squared_error / variance + (2 * math.pi * variance).log()) / 2
        return self._summed_over_outputs(terms, target)

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: object, **kwargs: object
    ) -> Tensor:
        """`(..., n)`: the log predictive density of each path's observation on its own, summed over outputs.

            log E p(y | f) = log N(y; mean, var + σ²),    with σ² the noise's `variance`.

        Examples:
            >>> import torch
            >>> from gpytorch.distributions import MultivariateNormal
            >>> from gpsig.models import ScaledGaussianLikelihood
            >>> function = MultivariateNormal(torch.zeros(1), torch.eye(1))
            >>> likelihood = ScaledGaussianLikelihood(torch.tensor([10.0]))
            >>> round(likelihood.log_marginal(torch.zeros(1), function).item(), 2)  # −log(2π · 6) / 2
            -1.81
        """
        stddev = (function_dist.variance + self.variance).sqrt()
        terms = Normal(function_dist.mean, stddev).log_prob(self._filled(observations))
        return self._summed_over_outputs(terms, observations)

    def _shaped_noise_covar(self, base_shape: torch.Size, *params: object, **kwargs: Tensor) -> DiagLinearOperator:
        return DiagLinearOperator(kwargs.get("noise", self.variance).expand(base_shape))

    def _with_noise_operator(self, function_dist: MultivariateNormal) -> MultivariateNormal:
        """`marginal` for several outputs whose covariance is an ordinary operator."""
        interleaved = function_dist._interleaved
        mean = function_dist.mean
        for_each_path = DiagLinearOperator(mean.new_ones(mean.shape[-2]))
        factors = (for_each_path, self.covariance) if interleaved else (self.covariance, for_each_path)
        covariance = function_dist.lazy_covariance_matrix + KroneckerProductLinearOperator(*factors)
        return type(function_dist)(mean, covariance, interleaved=interleaved)

    def _filled(self, targets: Tensor) -> Tensor:
        """A term that is masked afterwards would still pass a NaN to the gradient."""
        return targets if len(self.scale) == 1 else targets.where(~targets.isnan(), 0)

    def _summed_over_outputs(self, terms: Tensor, targets: Tensor) -> Tensor:
        return terms if len(self.scale) == 1 else terms.where(~targets.isnan(), 0).sum(-1)


class CorrelatedGaussianLikelihood(ScaledGaussianLikelihood):
    """Gaussian noise for several outputs, with a learned variance for each and a learned correlation between them.

        y = f + ε,    Cov(εᵢ, εⱼ) = correlationᵢⱼ √(noiseᵢ noiseⱼ) scaleᵢ scaleⱼ.

    `noise` is `(outputs,)`. The correlation enters joint distributions. `expected_log_prob` and `log_marginal` take
    each output on its own.

    Args:
        scale: `(outputs,)`, usually the targets' standard deviations.

    Examples:
        >>> import torch
        >>> from gpsig.models import CorrelatedGaussianLikelihood
        >>> likelihood = CorrelatedGaussianLikelihood(torch.tensor([10.0, 20.0]))
        >>> likelihood.noise = torch.tensor([0.04, 0.25])
        >>> likelihood.correlation = [[1.0, 0.5], [0.5, 1.0]]
        >>> likelihood.covariance.round().tolist()
        [[4.0, 10.0], [10.0, 100.0]]
    """

    def __init__(self, scale: Tensor) -> None:
        super().__init__(scale)
        outputs = check_integer("The number of outputs", len(scale), least=2)
        self.noise_covar = MultitaskHomoskedasticNoise(outputs, **noise_options())
        self.coupling = Correlation(outputs)

    @property
    def correlation(self) -> Tensor:
        """`(outputs, outputs)`: the correlation between the noises of one path. It can be set."""
        return self.coupling.matrix

    @correlation.setter
    def correlation(self, value: Tensor) -> None:
        self.coupling.matrix = value

    @property
    def covariance(self) -> Tensor:
        """`(outputs, outputs)`: the covariance of one path's noise, in the targets' units."""
        return covariance_of(self.correlation, self.variance)


@torch.no_grad()
def suit_to_targets(likelihood: Likelihood, variance: Tensor) -> None:
    """Give a learned noise of GPyTorch's, for targets of this variance, whatever the user has left at its default.

    GPyTorch starts it at 0.69, keeps it above 1e-4 and moves it by steps of about 1, whatever the targets' unit.
    """
    for part in likelihood.modules():
        if type(part) is not HomoskedasticNoise or not _has_default_constraint(part):
            continue
        is_set = part.raw_noise.any() or not part.raw_noise.requires_grad or hasattr(part, "noise_prior")
        start = part.to(variance).noise if is_set else STARTING_NOISE * variance
        # The floor is never raised, so any noise that GPyTorch takes can still be set.
        constraint = on_log_scale(LEAST_NOISE).to(variance)
        constraint.lower_bound = LEAST_NOISE * variance.clamp_max(1)
        part.to(variance).register_constraint("raw_noise", constraint)
        part.noise = start


def log_scale_floors(likelihood: Likelihood) -> dict[str, Tensor]:
    """The floor of each noise that is learned as `suit_to_targets` leaves it, by the name of its parameter."""
    floors = {}
    for name, _, constraint in likelihood.named_parameters_and_constraints():
        if name.endswith("raw_noise") and _maps_like(constraint, on_log_scale(LEAST_NOISE)):
            floors[name] = constraint.lower_bound
    return floors


def _has_default_constraint(noise: HomoskedasticNoise) -> bool:
    own = noise.raw_noise_constraint
    default = HomoskedasticNoise().raw_noise_constraint.to(own.lower_bound)
    return _maps_like(own, default) and torch.allclose(own.lower_bound, default.lower_bound, atol=0)


def _maps_like(constraint: Interval | None, other: GreaterThan) -> bool:
    """Whether it differs from `other` in its floor at most. A constraint does not say how it maps raw values."""
    if constraint is None or type(constraint) is not GreaterThan:
        return False
    raw = constraint.lower_bound.new_ones(())
    return torch.allclose(*(each.to(raw).transform(raw) - each.lower_bound for each in (constraint, other)))


def noise_options() -> dict[str, Any]:
    """GPyTorch's keywords for the noise of standardised targets."""
    return log_normal("noise", mode=STARTING_NOISE, std=NOISE_PRIOR_STD, floor=LEAST_NOISE)
