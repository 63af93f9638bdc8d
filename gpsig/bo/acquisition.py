"""BoTorch's acquisition functions for a campaign's goals.

The outcomes' models are independent, so the expected feasible improvement is a product: of the expected improvement,
in the objective or in the hypervolume, and of each limit's chance of being kept. Each factor is taken as a logarithm.
"""

from botorch.acquisition import LogExpectedImprovement
from botorch.acquisition.analytic import LogProbabilityOfFeasibility
from botorch.acquisition.multi_objective.analytic import ExpectedHypervolumeImprovement
from botorch.models.model import Model
from botorch.utils.multi_objective.box_decompositions import FastNondominatedPartitioning
from botorch.utils.multi_objective.pareto import is_non_dominated
from torch import Tensor

from gpsig.bo.belief import AnalyticModel, Belief
from gpsig.bo.domain import Domain
from gpsig.bo.search import Acquisition

FAILURE_DEVIATIONS = 2  # a failed plan is taken to score this many standard deviations below its prediction
BELIEVED_NOISE = 1e-6  # the variance with which a pending plan is taken to score as predicted
SMOOTHNESS = 3  # the log prior that a jump across a whole range costs
FADING_TRIALS = 20  # from here on, that falls with the square of the trials
LEAST_VOLUME = 1e-100  # nearer to 0, the gradient of its logarithm could overflow
REFERENCE_MARGIN = 0.1  # with no lower limit, the reference point is this part of the front's extent below its worst


def log_improvement(model: Model, means: Tensor, floors: list[float | None]) -> Acquisition:
    """Improvement over `(n, objectives)` posterior means, which noise does not inflate as it does the best results.

    With several objectives, it is the growth of the volume under their front and above any floors. The closed form is
    exact for one plan at a time, and BoTorch's sampled forms would compile C++ code on their first use.
    """
    if model.num_outputs == 1:
        return LogExpectedImprovement(model, best_f=means.max())
    front = means[is_non_dominated(means)]
    worst, best = front.aminmax(dim=0)
    margins = REFERENCE_MARGIN * (best - worst).clamp(min=1)  # scores have a spread of 1
    reference = [own if floor is None else floor for own, floor in zip((worst - margins).tolist(), floors, strict=True)]
    partitioning = FastNondominatedPartitioning(means.new_tensor(reference), front)
    improvement = ExpectedHypervolumeImprovement(model, reference, partitioning)  # type: ignore[arg-type]
    return lambda rows: improvement(rows).clamp(min=LEAST_VOLUME).log()


def log_chance_within(belief: Belief, low: float | None, high: float | None, power: float = 1) -> Acquisition:
    """The chance that a score lies between two others, to some power."""
    log_chance = LogProbabilityOfFeasibility(AnalyticModel([belief]), {0: (low, high)})
    return lambda rows: power * log_chance(rows)


def log_chance_of_success(belief: Belief) -> Acquisition:
    """The model's noise absorbs failures that come by chance, so only those with a pattern steer the search."""
    halfway = (belief.scores.min() + belief.scores.max()).item() / 2
    return log_chance_within(belief, halfway, None)


def log_smoothness_prior(domain: Domain, leaders: Tensor, trial_count: int) -> Acquisition:
    """A prior belief that the best plan differs smoothly from one of the `leaders`. It fades as the trials grow.

    The model is least sure of jagged changes, so they draw the search, but they are too many for a few trials to learn.
    """
    weight = SMOOTHNESS * min(1, FADING_TRIALS / trial_count) ** 2
    leading_changes = domain.split(leaders)[0].diff(dim=-2)

    def log_prior(rows: Tensor) -> Tensor:
        differences = domain.split(rows)[0].diff(dim=-2) - leading_changes
        return -weight * differences.square().sum((-2, -1)).amin(-1)

    return log_prior


def with_failures(belief: Belief, failed_rows: Tensor) -> Belief:
    """Condition on a low score at each failed row, so that the uncertainty there stops drawing the search."""
    if len(failed_rows) == 0:
        return belief
    mean, variance = belief.moments(failed_rows)
    scores = mean.clamp(max=belief.scores.max()) - FAILURE_DEVIATIONS * variance.sqrt()
    return belief.told(failed_rows, scores, belief.likelihood.noise)


def with_pending(belief: Belief, pending: Tensor) -> Belief:
    """Condition on the predicted score at each pending row, which leaves the mean as it is and the variance at 0."""
    return belief.told(pending, belief.moments(pending).mean, BELIEVED_NOISE)
