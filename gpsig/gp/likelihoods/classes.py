"""Likelihoods for labels, which are integrated with no random draws."""

from functools import cache

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import BernoulliLikelihood, SoftmaxLikelihood
from torch import Tensor
from torch.distributions import Bernoulli, Categorical

from gpsig.runtime.devices import cpu_by_default
from gpsig.runtime.options import check_integer

# The points over which a softmax is averaged.
PREDICTION_POINTS = 2048
POINTS_AT_ONCE = 64  # all that a training step uses, and as many as a prediction holds in memory
TAIL_PROBABILITY = 1e-9  # points keep this far from 0 and 1, where a normal quantile is infinite


class ProbitLikelihood(BernoulliLikelihood):
    """GPyTorch's, with Torch's log Φ. Its own takes a hundred operations, and makes the host wait for a card."""

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *params: object, **kwargs: object
    ) -> Tensor:
        """`E log Φ(±f)` for each path, by quadrature."""
        signs = (observations - 0.5).sign()
        return self.quadrature(lambda latents: torch.special.log_ndtr(latents * signs), function_dist)

    def marginal(self, function_dist: MultivariateNormal, *args: object, **kwargs: object) -> Bernoulli:
        """`E Φ(f)`, on the device of f. GPyTorch's own puts its Φ on Torch's default device."""
        return Bernoulli(probs=torch.special.ndtr(function_dist.mean / (1 + function_dist.variance).sqrt()))


class MulticlassLikelihood(SoftmaxLikelihood):
    """Softmax over one latent function for each class, integrated on fixed quasi-random points.

        p(y = c | f) = exp(f_c) / Σₖ exp(fₖ).

    With no random draws, a path's result depends neither on its batch nor on the process that holds it. Its methods
    read only the marginals of `(..., n, classes)` latent functions. Observations are `(..., n)` positions of classes.

    Args:
        num_classes: The number of classes.

    Examples:
        >>> import torch
        >>> from gpytorch.distributions import MultitaskMultivariateNormal
        >>> from gpsig.models import MulticlassLikelihood
        >>> latents = MultitaskMultivariateNormal(torch.tensor([[2.0, 0.0, 0.0]]), torch.eye(3))
        >>> [round(probability, 2) for probability in MulticlassLikelihood(3)(latents).probs[0].tolist()]
        [0.7, 0.15, 0.15]
    """

    def __init__(self, num_classes: int) -> None:
        super().__init__(num_classes=check_integer("num_classes", num_classes, least=1), mixing_weights=False)

    @classmethod
    def _like(cls, softmax: SoftmaxLikelihood) -> "MulticlassLikelihood":
        """One that shares the mixing weights and the priors of GPyTorch's own."""
        likelihood = cls(softmax.num_classes)
        likelihood.num_features = softmax.num_features
        likelihood.mixing_weights = softmax.mixing_weights
        for name, _, prior, value_of, set_value in softmax.named_priors():
            likelihood.register_prior(name, prior, value_of, set_value)
        return likelihood

    def forward(self, function_samples: Tensor, *params: object, **kwargs: object) -> Categorical:
        """The distribution of the class, given the latent functions' values. Its `probs` have their shape.

        Examples:
            >>> import torch
            >>> from gpsig.models import MulticlassLikelihood
            >>> MulticlassLikelihood(2).forward(torch.tensor([[3.0, 3.0]])).probs.tolist()
            [[0.5, 0.5]]
        """
        # GPyTorch's version transposes a batch that happens to hold as many paths as there are classes.
        return Categorical(logits=self._logits(function_samples), validate_args=False)

    def marginal(
        self, function_dist: MultivariateNormal, *args: object, points: int = PREDICTION_POINTS, **kwargs: object
    ) -> Categorical:
        """The predictive distribution of each path's class: the softmax, averaged over `points`, a multiple of 64.

        Examples:
            >>> import torch
            >>> from torch.distributions import Normal
            >>> from gpsig.models import MulticlassLikelihood
            >>> sure_and_unsure = Normal(torch.tensor([2.0, 0.0]), torch.tensor([[0.01], [5.0]]))
            >>> probabilities = MulticlassLikelihood(2).marginal(sure_and_unsure).probs
            >>> [round(probability, 1) for probability in probabilities[:, 0].tolist()]
            [0.9, 0.6]
        """
        mean = function_dist.mean[..., None, :]
        stddev = function_dist.stddev[..., None, :]
        averages = []
        for some in _normal_points(points, self.num_features, mean.device).to(mean).split(POINTS_AT_ONCE):
            probabilities = self._logits(mean + stddev * some).softmax(-1)
            averages.append(probabilities.mean(-2))
        return Categorical(probs=torch.stack(averages).mean(0))

    def log_marginal(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: object, **kwargs: object
    ) -> Tensor:
        """`(..., n)`: the log predictive probability of each path's class, `log E p(y | f)`.

        Examples:
            >>> import torch
            >>> from torch.distributions import Normal
            >>> from gpsig.models import MulticlassLikelihood
            >>> latents = Normal(torch.zeros(1, 2), torch.ones(1, 2))
            >>> round(MulticlassLikelihood(2).log_marginal(torch.tensor([1]), latents).exp().item(), 2)
            0.5
        """
        return self.marginal(function_dist).log_prob(observations)

    def expected_log_prob(
        self, observations: Tensor, function_dist: MultivariateNormal, *args: object, **kwargs: object
    ) -> Tensor:
        """`(..., n)`: each path's term of the evidence lower bound, `E log p(y | f)`, averaged over 64 points.

        Its gradient in the variances is never positive, as natural-gradient steps need.

        Examples:
            >>> import torch
            >>> from torch.distributions import Normal
            >>> from gpsig.models import MulticlassLikelihood
            >>> sure_and_unsure = Normal(torch.zeros(2), torch.tensor([[0.01], [1.0]]))
            >>> terms = MulticlassLikelihood(2).expected_log_prob(torch.tensor([1, 1]), sure_and_unsure)
            >>> [round(term, 1) for term in terms.tolist()]
            [-0.7, -0.9]
        """
        mean = function_dist.mean
        variance = function_dist.variance
        points = _normal_points(POINTS_AT_ONCE, self.num_features, mean.device).to(mean)
        classes = self.forward(mean[..., None, :] + variance.detach().sqrt()[..., None, :] * points)
        expected = classes.log_prob(observations[..., None]).mean(-1)
        # By Price's theorem, the slope in the variance is half the expected curvature. Differentiating through the
        # points could give it the wrong sign, so this term, whose value is 0, supplies it.
        curvature = self._curvature(classes).mean(-2)
        slope_in_variance = (curvature * (variance - variance.detach())).sum(-1) / 2
        return expected + slope_in_variance

    def _logits(self, latents: Tensor) -> Tensor:
        """There are mixing weights only in one that stands for a user's `SoftmaxLikelihood`."""
        return latents if self.mixing_weights is None else latents @ self.mixing_weights.T

    @torch.no_grad()
    def _curvature(self, classes: Categorical) -> Tensor:
        """The second derivative of `log p(y | f)` in each latent function, which is the same for every `y`."""
        probabilities = classes.probs
        weights = self.mixing_weights
        if weights is None:
            return probabilities**2 - probabilities
        return (probabilities @ weights) ** 2 - probabilities @ weights**2


@cache
@cpu_by_default
@torch.inference_mode(False)
def _normal_points(count: int, dimension: int, device: torch.device) -> Tensor:
    """`(count, dimension)` Sobol points of a standard normal, in opposite pairs, with exactly unit variance."""
    engine = torch.quasirandom.SobolEngine(dimension, scramble=True, seed=0)
    uniform = engine.draw(count // 2, dtype=torch.float64)
    half = torch.special.ndtri(uniform.clamp(TAIL_PROBABILITY, 1 - TAIL_PROBABILITY))
    return (torch.cat([half, -half]) / half.square().mean(0).sqrt()).to(device)
