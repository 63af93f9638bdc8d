"""Weighing Gram matrices that are already solved: each view's weight, the other terms, and the noise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor

from gpsig.estimators.covariate_kernel import CovariateKernel
from gpsig.estimators.last_point import LastPointTerm
from gpsig.estimators.observations import Observations
from gpsig.estimators.posterior import Posterior
from gpsig.gp import held_out
from gpsig.gp.priors import penalty

LEAST_VARIANCE = 1e-3  # between paths, for a Gram under which all are alike
MEAN_VARIANCE = 1.0  # of the constant that every output may add

# Normal priors on the logarithms.
LOG_WEIGHT_STD = 1.5  # around the weights' own mean, so views start out equally important
LOG_SIGNAL_STD = 3.0  # of that mean
LOG_NOISE_MEAN = -3.0
LOG_NOISE_STD = 3.0
# Windows amount to few paths, so beside a line in their last point, the views' weights start far below the noise.
LOG_SIGNAL_TO_NOISE_MEAN = -4.0
LOG_SIGNAL_TO_NOISE_STD = 2.0

# The search.
BOUNDS = (-14, 7)  # of every logarithm
SEARCH_OPTIONS = {"maxiter": 30, "maxfun": 45, "ftol": 1e-5}

# An output's own noise is the shared one times one of these. Outputs that choose the same share a Cholesky factor.
NOISE_FACTORS = [10 ** (step / 2) for step in range(-8, 9)]


class Noises(NamedTuple):
    """What sets the outputs apart. Output j has the covariance `scales[j] · (K + ratios[j] / each path's weight)`."""

    ratios: Tensor
    scales: Tensor


class Mixture(NamedTuple):
    """The parameters of a sum of Grams that each have a variance of 1 between paths.

    A search moves the first four attributes. The last two are set between searches.

    Attributes:
        log_weights: `(views,)`.
        log_noise: The noise variance of a path of usual weight.
        covariates: None if there are none.
        last_point: None unless the observations have last points.
        outputs: Each output's scale, and its noise over that one.
        design_effects: `(outputs,)`, how many observations of each are worth one independent observation.
    """

    log_weights: Tensor
    log_noise: Tensor
    covariates: CovariateKernel | None
    last_point: LastPointTerm | None
    outputs: Noises
    design_effects: Tensor

    def to_vector(self) -> Tensor:
        """The parameters end to end, as an optimiser holds them."""
        others = [term.parameters for term in (self.covariates, self.last_point) if term is not None]
        return torch.cat([self.log_weights, self.log_noise[None], *others])

    def at(self, vector: Tensor) -> Mixture:
        """Undo `to_vector`."""
        sizes = [0 if term is None else len(term.parameters) for term in (self.covariates, self.last_point)]
        log_weights, log_noise, of_covariates, of_last_point = vector.split([len(self.log_weights), 1, *sizes])
        covariates = None if self.covariates is None else self.covariates._replace(parameters=of_covariates)
        last_point = None if self.last_point is None else LastPointTerm(of_last_point)
        return Mixture(log_weights, log_noise[0], covariates, last_point, self.outputs, self.design_effects)

    @property
    def variances(self) -> Tensor:
        """`(views,)`: the factor on each Gram."""
        return self.log_weights.exp() / len(self.log_weights)

    @property
    def noises(self) -> Noises:
        return Noises(self.log_noise.exp() * self.outputs.ratios, self.outputs.scales)

    def covariance(self, unit_grams: Tensor, observations: Observations) -> Tensor:
        """Among the paths of these `(views, n, n)` Grams, without noise."""
        of_paths = torch.tensordot(self.variances, unit_grams, dims=1)
        covariance = full_covariance(of_paths, self.covariates, observations.covariates, observations.covariates)
        if self.last_point is None or observations.last_points is None:
            return covariance
        return covariance + self.last_point.covariance(observations.last_points, observations.last_points)


def full_covariance(of_paths: Tensor, kernel: CovariateKernel | None, x: Tensor, y: Tensor) -> Tensor:
    """The prior covariance, from the sum over the views and both sides' covariates."""
    return MEAN_VARIANCE + (of_paths if kernel is None else kernel.combine(of_paths, x, y))


def variance_between_paths(gram: Tensor) -> Tensor:
    """That of a function drawn from a Gram matrix."""
    return (gram.diagonal().mean() - gram.mean()).clamp(min=LEAST_VARIANCE)


def with_unit_variance(grams: Sequence[Tensor]) -> Tensor:
    """`(views, n, n)`: each Gram over its `variance_between_paths`."""
    return torch.stack([gram / variance_between_paths(gram) for gram in grams])


def best_mixture(unit_grams: Tensor, observations: Observations, covariates: CovariateKernel | None) -> Mixture:
    """The `Mixture` that minimises `mixture_loss`."""
    ones = unit_grams.new_ones(observations.values.shape[1])
    last_point = None if observations.last_points is None else LastPointTerm.start(observations.last_points)
    log_signal = 0.0 if last_point is None else LOG_NOISE_MEAN + LOG_SIGNAL_TO_NOISE_MEAN
    log_weights = ones.new_full((len(unit_grams),), log_signal)
    start = Mixture(log_weights, ones.new_tensor(LOG_NOISE_MEAN), covariates, last_point, Noises(ones, ones), ones)
    mixture = _search(unit_grams, start, observations)
    has_several_targets = len(ones) > 1 and not observations.are_indicators
    if not has_several_targets and observations.relatives is None:
        return mixture

    # That search gave a noisy output as much say as a precise one, and counted an error that relatives share for each.
    if has_several_targets:
        mixture = _with_own_noises(unit_grams, mixture, observations)
    if observations.relatives is not None:
        mixture = _with_design_effects(unit_grams, mixture, observations)
    mixture = _search(unit_grams, mixture, observations)
    return _with_own_noises(unit_grams, mixture, observations) if has_several_targets else mixture


def _search(unit_grams: Tensor, start: Mixture, observations: Observations) -> Mixture:
    def loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        vector = unit_grams.new_tensor(point).requires_grad_()
        loss = mixture_loss(unit_grams, start.at(vector), observations)
        (gradient,) = torch.autograd.grad(loss, vector)
        return loss.item(), gradient.cpu().numpy()

    point = start.to_vector().cpu().numpy()
    result = minimize(loss_and_gradient, point, jac=True, bounds=[BOUNDS] * len(point), options=SEARCH_OPTIONS)
    return start.at(unit_grams.new_tensor(result.x))


def mixture_loss(unit_grams: Tensor, mixture: Mixture, observations: Observations) -> Tensor:
    """Minus the log prior and the log marginal likelihood, in which no path is predicted from a relative."""
    signal = mixture.covariance(unit_grams, observations)
    noises, scales = mixture.noises
    share_of_evidence = observations.independent / len(noises)
    loss = _penalty(mixture)
    for outputs in observations.observed_alike(mixture.outputs.ratios):
        known, own = observations.of_outputs(outputs)
        if len(own):
            covariance = signal[known][:, known] + own.noises(noises[outputs[0]]).diag()
            log_density = held_out.log_density(covariance, own.values / scales[outputs].sqrt(), own.relatives)
            loss = loss - share_of_evidence * log_density / mixture.design_effects[outputs].mean()
    return loss


def _with_design_effects(unit_grams: Tensor, mixture: Mixture, observations: Observations) -> Mixture:
    """The mixture with the design effects of its own held-out errors."""
    noises = mixture.noises.ratios
    posterior = Posterior.exact(mixture.covariance(unit_grams, observations), observations, noises)
    errors = observations.values - posterior.leave_out(observations, noises).mean
    effects = [held_out.design_effect(own, observations.relatives) for own in errors.split(1, dim=1)]
    return mixture._replace(design_effects=noises.new_tensor(effects))


def _with_own_noises(unit_grams: Tensor, mixture: Mixture, observations: Observations) -> Mixture:
    """The mixture with the likeliest noise and scale for each output."""
    signal = mixture.covariance(unit_grams, observations)
    noise = float(mixture.log_noise.exp())
    ratios, scales = map(torch.ones_like, mixture.outputs)
    for outputs in observations.observed_alike():
        known, own = observations.of_outputs(outputs)
        if len(own):
            tried = [_at_best_scales(signal[known][:, known], noise, factor, own) for factor in NOISE_FACTORS]
            log_densities, best_scales = map(torch.stack, zip(*tried, strict=True))
            best = log_densities.argmax(0)
            ratios[outputs] = signal.new_tensor(NOISE_FACTORS)[best]
            scales[outputs] = best_scales.gather(0, best[None])[0]
    return mixture._replace(outputs=Noises(ratios, scales))


def _at_best_scales(signal: Tensor, noise: float, factor: float, observations: Observations) -> tuple[Tensor, Tensor]:
    """With the noise times `factor`: each output's log posterior density at its likeliest scale, and that scale."""
    values = observations.values
    # A column of zeros gives the determinant's term alone, and so parts it from each output's sum of squares.
    columns = torch.cat([torch.zeros_like(values[:, :1]), values], dim=1).T[..., None]
    covariance = signal + observations.noises(factor * noise).diag()
    log_densities = held_out.log_density(covariance, columns, observations.relatives)
    at_zero = log_densities[0]
    squares = 2 * (at_zero - log_densities[1:])
    # One imagined observation at scale 1 keeps an output that is seldom known from collapsing.
    scales = (squares + 1) / (len(values) + 1)
    log_prior = -penalty(signal.new_tensor(math.log(factor)), mean=0, std=LOG_NOISE_STD)
    return at_zero - (len(values) + 1) * scales.log() / 2 + log_prior, scales


def _penalty(mixture: Mixture) -> Tensor:
    log_signal = mixture.log_weights.mean()
    if mixture.last_point is None:
        of_signal = penalty(log_signal, mean=0, std=LOG_SIGNAL_STD)
    else:
        of_signal = penalty(log_signal - mixture.log_noise, mean=LOG_SIGNAL_TO_NOISE_MEAN, std=LOG_SIGNAL_TO_NOISE_STD)
    total = (
        penalty(mixture.log_weights, mean=log_signal, std=LOG_WEIGHT_STD)
        + of_signal
        + penalty(mixture.log_noise, mean=LOG_NOISE_MEAN, std=LOG_NOISE_STD)
    )
    return total + sum(term.penalty() for term in (mixture.covariates, mixture.last_point) if term is not None)
