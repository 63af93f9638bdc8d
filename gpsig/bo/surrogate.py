"""The model behind the optimiser: a GP on warped results."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from botorch.optim.closures import ForwardBackwardClosure
from botorch.optim.core import scipy_minimize
from numpy.typing import NDArray
from torch import Tensor, nn

from gpsig.bo.belief import Belief
from gpsig.bo.features import typical_lengthscales
from gpsig.bo.kernel import VARIANCES, PlanKernel
from gpsig.bo.region import Region
from gpsig.bo.warp import Warp, knots, shortfalls
from gpsig.gp import gaussian
from gpsig.gp.conditioning import Block
from gpsig.gp.held_out import optimism
from gpsig.gp.priors import penalty

LEAST_NOISE = 1e-8
# The knee's median, in spreads of the values, and one that leaves them as they are.
KNEE = 3.0
FAR_KNEE = 1e4
MOST_FITTED = 200  # trials that the hyperparameters are learned from; the model is conditioned on all
SEARCHED_DEVIATIONS = 4  # how far from its prior's mean the fit may take a parameter
FIT_OPTIONS = {"maxiter": 25, "ftol": 1e-4}

# The kernel can pass through any results, so plans that lie far apart hardly tell noise from detail. The prior takes
# it for noise: the density of the variance's logarithm rises as this power of the variance, up to about the next value.
NOISE_POWER = 0.3
MOST_NOISE = 0.3
STARTING_NOISE = 0.03
FEW_ROUNDS = 6  # with so many, their variance is doubled
ROUND_ODDS = 0.5  # the median of the rounds' variance over the single trials'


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
    with its logarithm beyond. With a `sign` of -1, the best value is the lowest. A part of the noise is common to the
    trials of one round.
    """

    def __init__(self, region: Region, is_category: NDArray, sign: int = 1, is_warped: bool = True) -> None:
        super().__init__()
        self._sign = sign
        self.kernel = PlanKernel(region, is_category)
        self.log_noise = nn.Parameter(torch.zeros(()))
        self.log_round_odds = nn.Parameter(torch.zeros(()))
        self.log_knee = nn.Parameter(torch.zeros(()))
        self.double()
        self.requires_grad_(False)

        channels = region.channels
        scaled_lift: Any = self.kernel.signature.static_kernel
        self._priors = {
            "lengthscales": Prior(scaled_lift.base_kernel.raw_lengthscale, typical_lengthscales(channels), std=1.0),
            "amplitude": Prior(scaled_lift.raw_outputscale, median=1.0, std=1.0),
            "variances": Prior(self.kernel.log_variances, median=list(VARIANCES.values()), std=2.0),
            "knots": Prior(self.kernel.log_knot_lengthscales, median=2.5, std=1.0),
            "views": Prior(self.kernel.log_view_lengthscales, median=[1.0, 2.0], std=1.0),
            "noise": Prior(self.log_noise, median=1e-4, std=3.0),  # only for its bounds
            "rounds": Prior(self.log_round_odds, median=ROUND_ODDS, std=1.5),
            "knee": Prior(self.log_knee, median=KNEE if is_warped else FAR_KNEE, std=1.0),
        }
        if len(is_category):
            self._priors["settings"] = Prior(self.kernel.log_setting_lengthscales, median=2.0, std=1.0)
            self._priors["own effects"] = Prior(self.kernel.log_setting_variances, median=0.5, std=1.5)
        for prior in self._priors.values():
            prior.logarithm.copy_(prior.mean())
        self.log_noise.fill_(math.log(STARTING_NOISE))

    def fit(self, rows: Tensor, values: Tensor, rounds: Tensor) -> None:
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
            penalties["noise"] = NOISE_POWER * (self.log_noise.exp() / MOST_NOISE - self.log_noise)
            total_penalty = sum(penalties.values())
            return (total_penalty - self.log_likelihood(rows, chosen_shortfalls, rounds[chosen])) / len(rows)

        self.requires_grad_(True)
        try:
            with torch.enable_grad():
                closure = ForwardBackwardClosure(loss, parameters)
                # BoTorch takes tensors as bounds, though this signature says floats.
                scipy_minimize(closure, parameters, bounds, options=dict(FIT_OPTIONS))  # type: ignore[arg-type]
        finally:
            self.requires_grad_(False)
        # As in the exact model, allow for the hyperparameters having seen every result.
        log_optimism = math.log(optimism(len(rows)))
        for log_variances in (self.kernel.log_variances, self.kernel.log_setting_variances, self.log_noise):
            log_variances.add_(log_optimism)
        # A variance from a few rounds may be far too small. Student would widen an interval by about this much.
        widening = FEW_ROUNDS / len(rounds.unique())
        self.log_noise.add_((widening * self.log_round_odds.sigmoid()).log1p())
        self.log_round_odds.add_(math.log1p(widening))

    def belief(self, rows: Tensor, values: Tensor, rounds: Tensor) -> Belief:
        """The GP of the values' scores less their most likely constant mean."""
        good_values = self._sign * values
        knee = self.log_knee.exp().item()
        spread = torch.log1p(shortfalls(good_values) / knee).std().item()
        warp = Warp(self._sign, *knots(good_values), knee=knee, spread=spread, offset=0)
        scores = warp.scores(values)
        root = gaussian.cholesky(self._covariance(rows, rounds))
        offset = gaussian.likeliest_constant_mean(root, scores).item()
        scores = scores - offset
        white_scores = gaussian.whiten(root, scores[:, None])
        observed = Block(rows, root, white_scores, self.kernel.forward(rows, rows, diag=True))
        noise, share = map(float, self._noise())
        return Belief(replace(warp, offset=offset), self.kernel, observed, scores, rounds, noise, share)

    def log_likelihood(self, rows: Tensor, shortfalls: Tensor, rounds: Tensor) -> Tensor:
        """The log density of `(n,)` shortfalls at flat rows, less its constant, under the most likely mean."""
        scores, log_jacobian = self._warp(shortfalls)
        covariance = self._covariance(rows, rounds)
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

    def _noise(self) -> tuple[Tensor, Tensor]:
        """Its whole variance, and the rounds' share of that."""
        return LEAST_NOISE + self.log_noise.exp(), self.log_round_odds.sigmoid()

    def _covariance(self, rows: Tensor, rounds: Tensor) -> Tensor:
        noise, share = self._noise()
        correlation = (share * (rounds[:, None] == rounds)).diagonal_scatter(torch.ones_like(rounds))
        return self.kernel.forward(rows, rows) + noise * correlation


def _spread_by_rank(values: Tensor) -> Tensor:
    """The positions of at most `MOST_FITTED` values, evenly spaced in rank from the worst to the best."""
    count = min(len(values), MOST_FITTED)
    ranks = torch.linspace(0, len(values) - 1, count, device=values.device).round().long()
    return values.argsort(stable=True)[ranks]
