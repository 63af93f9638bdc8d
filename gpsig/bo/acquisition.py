"""BoTorch's acquisition functions for a campaign's goals.

The outcomes' models are independent, so the expected feasible improvement is a product: of the expected improvement,
in the objective or in the hypervolume, and of each limit's chance of being kept. Each factor is taken as a logarithm.
"""

from typing import Any

import torch
from botorch.acquisition import LogExpectedImprovement, qLogNoisyExpectedImprovement
from botorch.acquisition.analytic import LogProbabilityOfFeasibility
from botorch.acquisition.multi_objective.analytic import ExpectedHypervolumeImprovement
from botorch.acquisition.objective import PosteriorTransform
from botorch.models import ModelList
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling import SobolQMCNormalSampler
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from botorch.utils.multi_objective.pareto import is_non_dominated
from gpytorch.distributions import MultivariateNormal
from linear_operator.operators import DiagLinearOperator
from torch import Tensor

from gpsig.bo.search import Acquisition
from gpsig.bo.surrogate import Belief
from gpsig.models import ExactPathGP

FAILURE_DEVIATIONS = 2  # a failed plan is taken to score this many standard deviations below its prediction
BASELINE_TRIALS = 4  # with pending plans, improvement is over the samples at this many of the best trials
POSTERIOR_SAMPLES = 128
BELIEVED_NOISE = 1e-6  # the variance with which a pending plan is taken to score as predicted
REFERENCE_MARGIN = 0.1  # with no lower limit, the reference point is this part of the front's extent below its worst


class Tempered(PosteriorTransform):
    """Scales the standard deviation at single plans. Below 1, a search explores less."""

    def __init__(self, factor: float) -> None:
        super().__init__()
        self.factor = factor

    def evaluate(self, Y: Tensor, X: Tensor | None = None) -> Tensor:
        return Y

    def forward(self, posterior: Any, X: Tensor | None = None) -> GPyTorchPosterior:
        variance = DiagLinearOperator(self.factor**2 * posterior.variance.squeeze(-1))
        return GPyTorchPosterior(MultivariateNormal(posterior.mean.squeeze(-1), variance))


def log_improvement(model: ExactPathGP, baseline: Tensor, pending: Tensor, seed: int, doubt: float) -> Acquisition:
    """Improvement over the baseline's best posterior mean, which noise does not inflate as it does the best result."""
    means, _ = model.predict(baseline)
    if len(pending) == 0:
        return LogExpectedImprovement(model, best_f=means.max(), posterior_transform=Tempered(doubt))
    ranking = means.argsort(descending=True)
    return qLogNoisyExpectedImprovement(
        model,
        X_baseline=baseline[ranking[:BASELINE_TRIALS]],
        X_pending=pending,
        sampler=SobolQMCNormalSampler(torch.Size([POSTERIOR_SAMPLES]), seed=seed),
        prune_baseline=False,
        cache_root=False,
    )


def log_hypervolume_improvement(models: list[ExactPathGP], means: Tensor, floors: list[float | None]) -> Acquisition:
    """Growth of the volume under the front of `(n, objectives)` means, and above any floors.

    The closed form is exact for one plan at a time. BoTorch's sampled forms compile C++ code on their first use.
    """
    front = means[is_non_dominated(means)]
    worst, best = front.aminmax(dim=0)
    margins = REFERENCE_MARGIN * (best - worst).clamp(min=1)  # scores have a spread of 1
    reference = [own if floor is None else floor for own, floor in zip((worst - margins).tolist(), floors, strict=True)]
    partitioning = FastNondominatedPartitioning(means.new_tensor(reference), front)
    improvement = ExpectedHypervolumeImprovement(ModelList(*models), reference, partitioning)  # type: ignore[arg-type]
    return lambda rows: improvement(rows).clamp(min=torch.finfo(rows.dtype).tiny).log()


def log_chance_within(model: ExactPathGP, low: float | None, high: float | None) -> Acquisition:
    """The chance that a score lies between two others."""
    return LogProbabilityOfFeasibility(model, {0: (low, high)})


def log_chance_of_success(model: ExactPathGP) -> Acquisition:
    """The model's noise absorbs failures that come by chance, so only those with a pattern steer the search."""
    halfway = (model.train_targets.min() + model.train_targets.max()).item() / 2
    return log_chance_within(model, halfway, None)


def with_failures(belief: Belief, failed_rows: Tensor) -> Belief:
    """Condition on a low score at each failed row, so that the uncertainty there stops drawing the search."""
    if len(failed_rows) == 0:
        return belief
    model = belief.model
    mean, variance = model.predict(failed_rows)
    scores = mean.clamp(max=model.train_targets.max()) - FAILURE_DEVIATIONS * variance.sqrt()
    return belief._replace(model=model.condition_on_observations(failed_rows, scores[:, None]))


def with_pending(belief: Belief, pending: Tensor) -> Belief:
    """Condition on the predicted score at each pending row, which leaves the mean as it is and removes the doubt."""
    mean, _ = belief.model.predict(pending)
    return belief._replace(model=belief.model.condition_on_observations(pending, mean[:, None], BELIEVED_NOISE))
