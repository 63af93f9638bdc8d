"""Likelihoods for counts and for targets with outliers, and new observations under any likelihood."""

import math
from collections.abc import Callable

import numpy as np
import torch
from gpytorch import likelihoods
from gpytorch.likelihoods import Likelihood, StudentTLikelihood
from scipy import special
from torch import Tensor, distributions, nn

from gpsig.gp.likelihoods.noise import noise_options

LEAST_DISPERSION = 1e-6  # at which one may start

# The grid, in standard deviations of the function, over which a likelihood is averaged.
GRID_REACH = 7.0
GRID_POINTS = 225
BISECTIONS = 32

# Those that Torch lacks, from a distribution's parameters as arrays.
DISTRIBUTION_FUNCTIONS: dict[type, tuple[str, Callable[..., np.ndarray]]] = {
    distributions.StudentT: ("df loc scale", lambda y, df, loc, scale: special.stdtr(df, (y - loc) / scale)),
    distributions.Poisson: ("rate", lambda y, rate: special.pdtr(np.floor(y), rate)),
    distributions.Beta: ("concentration1 concentration0", lambda y, a, b: special.betainc(a, b, y)),
    distributions.Binomial: (
        "total_count probs",
        lambda y, trials, chance: special.betainc(trials - np.floor(y), np.floor(y) + 1, 1 - chance),
    ),
    distributions.NegativeBinomial: (
        "total_count logits",
        lambda y, failures, logits: special.betainc(failures, np.floor(y) + 1, special.expit(-logits)),
    ),
}


class PoissonLikelihood(likelihoods._OneDimensionalLikelihood):
    """Counts whose rate is the exponential of the function, times a gamma variable of mean 1 for each path.

    That variable's variance is the learned `dispersion`. Real counts often vary more than Poisson's, and without it the
    function would have to follow every one.
    """

    def __init__(self) -> None:
        super().__init__()
        self.raw_dispersion = nn.Parameter(torch.tensor(math.log(LEAST_DISPERSION)))

    @property
    def dispersion(self) -> Tensor:
        return self.raw_dispersion.exp()

    def forward(self, function_samples: Tensor, *args: object, **kwargs: object) -> distributions.NegativeBinomial:
        logits = function_samples + self.raw_dispersion
        return distributions.NegativeBinomial(1 / self.dispersion, logits=logits, validate_args=False)


class ScaledStudentTLikelihood(StudentTLikelihood):
    """Student's noise, whose `noise` is a fraction of each output's squared `(outputs,)` scale."""

    scale: Tensor

    def __init__(self, scale: Tensor) -> None:
        super().__init__(**noise_options())
        self.register_buffer("scale", scale.clone())

    def forward(self, function_samples: Tensor, *args: object, **kwargs: object) -> distributions.StudentT:
        spread = self.noise.sqrt() * self.scale
        return distributions.StudentT(self.deg_free, function_samples, spread, validate_args=False)


class Predictive:
    """A new observation at each path, under a likelihood whose function has these normal marginals."""

    def __init__(self, likelihood: Likelihood, mean: Tensor, variance: Tensor) -> None:
        grid = torch.linspace(-GRID_REACH, GRID_REACH, GRID_POINTS).to(mean).view(-1, *[1] * mean.ndim)
        self._weights = (-grid.square() / 2).softmax(0)
        self._given = likelihood.forward(mean + variance.sqrt() * grid)

    def moments(self) -> tuple[Tensor, Tensor]:
        """The mean and the variance."""
        mean = self._average(self._given.mean)
        return mean, self._average(self._given.variance + (self._given.mean - mean).square())

    def quantile(self, level: float) -> Tensor:
        """The least value that has at least this chance of not being exceeded."""
        mean, variance = self.moments()
        support = self._given.support
        # By Cantelli's inequality it lies between these.
        low = (mean - (variance * (1 - level) / level).sqrt()).clamp_min(getattr(support, "lower_bound", -torch.inf))
        high = (mean + (variance * level / (1 - level)).sqrt()).clamp_max(getattr(support, "upper_bound", torch.inf))
        for _ in range(BISECTIONS):
            middle = (low + high) / 2
            is_reached = self._average(self._cdf(middle)) >= level
            low = low.where(is_reached, middle)
            high = middle.where(is_reached, high)
        return high.floor() if support.is_discrete else high

    def _average(self, values: Tensor) -> Tensor:
        return (self._weights * values).sum(0)

    def _cdf(self, values: Tensor) -> Tensor:
        given = self._given
        if type(given) in DISTRIBUTION_FUNCTIONS:
            names, function = DISTRIBUTION_FUNCTIONS[type(given)]
            arguments = [values, *(getattr(given, name) for name in names.split())]
            return torch.from_numpy(function(*(each.numpy(force=True) for each in arguments))).to(values)
        try:
            return given.cdf(values)
        except NotImplementedError:
            raise ValueError(
                f"Quantiles need the cdf of the likelihood's {type(given).__name__}, which has none. Give it one, or "
                "take them from draws of model.likelihood(model(paths))."
            ) from None
