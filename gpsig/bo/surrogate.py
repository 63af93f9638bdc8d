"""The model behind the optimiser: a signature GP on warped results."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from botorch.optim.closures import ForwardBackwardClosure
from botorch.optim.core import scipy_minimize
from gpytorch.likelihoods import GaussianLikelihood
from numpy.typing import NDArray
from torch import Tensor, nn

from gpsig.bo.belief import Belief
from gpsig.bo.features import typical_lengthscales
from gpsig.bo.kernel import PlanKernel
from gpsig.bo.warp import Warp, knots, shortfalls
from gpsig.gp import gaussian
from gpsig.gp.calibration import optimism
from gpsig.gp.conditioning import Block
from gpsig.gp.priors import on_log_scale, penalty

LEAST_NOISE = 1e-8
MOST_FITTED = 200  # trials that the hyperparameters are learned from; the model is conditioned on all
SEARCHED_DEVIATIONS = 4  # how far from its prior's mean the fit may take a parameter
FIT_OPTIONS = {"maxiter": 25, "ftol": 1e-4}

# The kernel can pass through any results, so plans that lie far apart hardly tell noise from detail. A search gains by
# taking it for detail. A cautious model takes it for noise: its prior on the variance is flat up to about this value.
CAUTIOUS_NOISE = 0.3
CAUTIOUS_START = CAUTIOUS_NOISE / 10  # the variance at which its fit begins


class Prior(NamedTuple):
    """A log-normal prior on a hyperparameter.

    Attributes:
        logarithm: The parameter that holds the hyperparameter's logarithm.
        median: The hyperparameter's median, at which it starts.
        std: The standard deviation of the logarithm.
    """

    logarithm: Tensor
    median: float | list[float]
    std: float

    def mean(self) -> Tensor:
        """The mean of the logarithm, on the parameter's device."""
        return self.logarithm.new_tensor(self.median).log()


class Surrogate(nn.Module):
    """The hyperparameters. Its methods take rows `(n, width)` and values that are not all equal.

    The GP is of scores, `-log(1 + shortfall / knee)`. They fall in proportion to the shortfall as far as the knee, and
    with its logarithm beyond. With a `sign` of -1, the best value is the lowest. A `cautious` fit finds as much noise
    as the results allow, and any other as little.
    """

    def __init__(self, points: int, channels: int, is_category: NDArray, sign: int = 1, cautious: bool = False) -> None:
        super().__init__()
        self._sign = sign
        self._cautious = cautious
        self.kernel = PlanKernel(points, channels, is_category)
        self.likelihood = GaussianLikelihood(noise_constraint=on_log_scale(LEAST_NOISE))
        self.log_knee = nn.Parameter(torch.zeros(()))
        self.double()
        self.requires_grad_(False)

        scaled_lift: Any = self.kernel.signature.static_kernel
        self._priors = {
            "lengthscales": Prior(scaled_lift.base_kernel.raw_lengthscale, typical_lengthscales(channels), std=1.0),
            "amplitude": Prior(scaled_lift.raw_outputscale, median=1.0, std=1.0),
            "variances": Prior(self.kernel.log_variances, median=1.0, std=2.0),
            "knots": Prior(self.kernel.log_knot_lengthscales, median=2 * math.sqrt(channels), std=1.0),
            "noise": Prior(self.likelihood.raw_noise, median=1e-4, std=3.0),
            "knee": Prior(self.log_knee, median=1.0, std=1.0),
        }
        if len(is_category):
            self._priors["settings"] = Prior(self.kernel.log_setting_lengthscales, median=2.0, std=1.0)
        for prior in self._priors.values():
            prior.logarithm.copy_(prior.mean())
        if cautious:
            self.likelihood.noise = CAUTIOUS_START

    def fit(self, rows: Tensor, values: Tensor) -> None:
        """Maximise the priors times the marginal likelihood of the values, which also chooses their warp."""
        chosen = _spread_by_rank(values)
        rows = rows[chosen]
        chosen_shortfalls = shortfalls(self._sign * values[chosen])

        parameters = {}
        means = {}
        bounds = {}
        for name, prior in self._priors.items():
            reach = SEARCHED_DEVIATIONS * prior.std
            parameters[name] = prior.logarithm
            means[name] = prior.mean()
            bounds[name] = (means[name] - reach, means[name] + reach)

        def loss() -> Tensor:
            penalties = {
                name: penalty(prior.logarithm, mean=means[name], std=prior.std) for name, prior in self._priors.items()
            }
            if self._cautious:
                # An exponential prior on the variance, as a density of its logarithm.
                penalties["noise"] = (self.likelihood.noise / CAUTIOUS_NOISE - self.likelihood.raw_noise).sum()
            total_penalty = sum(penalties.values())
            return (total_penalty - self.log_likelihood(rows, chosen_shortfalls)) / len(rows)

        self.requires_grad_(True)
        try:
            with torch.enable_grad():
                closure = ForwardBackwardClosure(loss, parameters)
                # BoTorch takes tensors as bounds, though this signature says floats.
                scipy_minimize(closure, parameters, bounds, options=dict(FIT_OPTIONS))  # type: ignore[arg-type]
        finally:
            self.requires_grad_(False)
        if self._cautious:
            # As in the exact model, allow for the hyperparameters having seen every result. The means do not change.
            log_optimism = math.log(optimism(len(rows)))
            self.kernel.log_variances.add_(log_optimism)
            self.likelihood.raw_noise.add_(log_optimism)

    def belief(self, rows: Tensor, values: Tensor) -> Belief:
        """The GP of the values' scores less their most likely constant mean."""
        good_values = self._sign * values
        knee = self.log_knee.exp().item()
        spread = torch.log1p(shortfalls(good_values) / knee).std().item()
        warp = Warp(self._sign, *knots(good_values), knee=knee, spread=spread, offset=0)
        scores = warp.scores(values)
        root = gaussian.cholesky(self._covariance(rows))
        offset = gaussian.likeliest_constant_mean(root, scores).item()
        scores = scores - offset
        white_scores = gaussian.whiten(root, scores[:, None])
        observed = Block(rows, root, white_scores, self.kernel.forward(rows, rows, diag=True))
        return Belief(replace(warp, offset=offset), self.kernel, self.likelihood, observed, scores)

    def log_likelihood(self, rows: Tensor, shortfalls: Tensor) -> Tensor:
        """The log density of `(n,)` shortfalls at flat rows, less its constant, under the most likely mean."""
        scores, log_jacobian = self._warp(shortfalls)
        covariance = self._covariance(rows)
        # The likelihood is flat in the mean at its best value, so the mean needs no gradient.
        with torch.no_grad():
            root = gaussian.cholesky(covariance)
            mean = gaussian.likeliest_constant_mean(root, scores)
        residuals = (scores - mean)[:, None]
        return gaussian.log_marginal_likelihood(covariance, residuals, root) + log_jacobian

    def _warp(self, shortfalls: Tensor) -> tuple[Tensor, Tensor]:
        """The scores, with a spread of 1, and the log Jacobian that turns their density into the shortfalls'."""
        knee = self.log_knee.exp()
        scores = -torch.log1p(shortfalls / knee)
        spread = scores.std()  # it depends on the knee, and so carries a gradient
        log_jacobian = -((shortfalls + knee) * spread).log().sum()
        return scores / spread, log_jacobian

    def _covariance(self, rows: Tensor) -> Tensor:
        noise = self.likelihood.noise.expand(len(rows))
        return self.kernel.forward(rows, rows) + noise.diag()


def _spread_by_rank(values: Tensor) -> Tensor:
    """The positions of at most `MOST_FITTED` values, evenly spaced in rank from the worst to the best."""
    count = min(len(values), MOST_FITTED)
    ranks = torch.linspace(0, len(values) - 1, count, device=values.device).round().long()
    return values.argsort(stable=True)[ranks]
