"""From series and observations to a conditioned GP, within a budget of work that depends only on their sizes."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from gpytorch.kernels import Kernel
from torch import Tensor
from tqdm.auto import tqdm

from gpsig.data.ragged import RaggedPaths
from gpsig.data.relatives import Relatives
from gpsig.estimators.covariate_kernel import CovariateKernel
from gpsig.estimators.fitted import Fitted, Inputs, Prior
from gpsig.estimators.kernel import SumOfViews
from gpsig.estimators.last_point import last_points
from gpsig.estimators.mixture import (
    Mixture,
    best_mixture,
    full_covariance,
    variance_between_paths,
    with_unit_variance,
)
from gpsig.estimators.observations import Observations
from gpsig.estimators.posterior import InducingEvidence, Latent, Posterior
from gpsig.estimators.tuning import tuned_grams
from gpsig.gp.gaussian import whiten
from gpsig.runtime.memory import require_memory
from gpsig.views.rows import Views
from gpsig.views.table import VIEWS

SAMPLE = 800  # paths from which the kernel is learned
MOST_EXACT = 8000  # paths; with more, the GP is variational
MOST_EXACT_FACTORS = 2  # Cholesky factors of that size; it is variational too if its outputs' would take more memory
INDUCING = 1024
WORKING_MATRICES = 3  # beside the factors
CONDITIONING_BATCH = 1024
MOST_HELD_OUT = 2000  # paths that calibrate a variational GP
HELD_OUT_ONE_IN = 10

PATTERNS = 640  # of each set; half as many past `MANY_PATHS`, and a quarter for a variational GP
MANY_PATHS = 1000
SNIPPETS = 4e6  # with which patterns are compared, over all paths
SNIPPETS_IN_ONE_PATH = 2**15
LEAST_SNIPPETS = 64  # in a path of typical length, whatever the two budgets above say
CELLS = 6e10  # of the solver, for conditioning; the views of least weight are left out to stay within them

STAGES = 3  # in the progress bar, besides the gradient steps: the views, their weights, and conditioning
COVARIATES = "covariates"  # their name among the views' weights
LAST_POINT = "last point"  # likewise


class Settings(NamedTuple):
    """The estimator's options, checked, and the positions of the covariates that are categories."""

    view_names: list[str]
    static_kernel: Kernel
    steps: int
    device: torch.device
    verbose: bool
    categorical: list[int]


class HeldOut(NamedTuple):
    """The training series that serve for calibration. All but `likeness` is on the CPU.

    Attributes:
        positions: `(n,)`, among all the training series.
        relatives: Among these.
        latent: The GP at each, as it would be without it and its relatives.
        likeness: `(n, n)`, as in `Prior`, as far as the posterior's basis shows it.
        nearest: `(basis,)`, which of them each series of the basis is most like.
    """

    positions: Tensor
    relatives: Relatives | None
    latent: Latent
    likeness: Tensor
    nearest: Tensor


class Outcome(NamedTuple):
    """What `train` returns.

    Attributes:
        fitted: The GP.
        view_weights: Each view's share of the prior variance between paths, and each other term's, greatest first.
        variance: That variance.
        held_out: For calibration.
    """

    fitted: Fitted
    view_weights: dict[str, float]
    variance: float
    held_out: HeldOut


class _Learned(NamedTuple):
    """What is learned from the sample, with the sample's own inputs and prior covariance."""

    prior: Prior
    view_weights: dict[str, float]
    inputs: Inputs
    covariance: Tensor


def train(series: RaggedPaths, observations: Observations, settings: Settings, generator: torch.Generator) -> Outcome:
    """Learn the kernel on the first of the shuffled series, then condition on all, exactly or through inducing ones."""
    observations = observations.to(settings.device)
    with tqdm(total=settings.steps + STAGES, desc="Fitting", disable=not settings.verbose) as bar:
        learned = _learn(series, observations, settings, generator, bar.update)
        prior = learned.prior
        sets = observations.observed_alike(prior.noises.ratios)
        is_exact = len(series) <= MOST_EXACT and len(sets) * len(series) ** 2 <= MOST_EXACT_FACTORS * MOST_EXACT**2
        size = len(series) if is_exact else min(len(series), INDUCING)
        factors = len(sets) if is_exact else 2 * len(sets)  # inducing paths also keep a precision for each
        needed = (factors + WORKING_MATRICES) * size**2 * learned.covariance.element_size()
        require_memory(needed, prior.device, f"Conditioning on {len(series):,} paths", "Use fewer paths or targets.")

        basis = series[:size]
        inputs = _inputs(learned, basis, observations[:size])
        covariance = prior.covariance_within(inputs, known=learned.covariance[:size, :size])
        if is_exact:
            posterior = Posterior.exact(covariance, observations, prior.noises.ratios)
            latent = posterior.leave_out(observations, prior.noises.ratios)
            everyone = torch.arange(size)
            likeness = prior.likeness(covariance, inputs.last_points, inputs.last_points)
            held_out = HeldOut(everyone, observations.relatives, latent.cpu(), likeness, everyone)
        else:
            posterior, held_out = _through_inducing(prior, inputs, covariance, series, observations, settings)
        bar.update()
    fitted = Fitted(prior, basis, inputs, observations[:size], posterior)
    return Outcome(fitted, learned.view_weights, float(variance_between_paths(learned.covariance)), held_out)


def _learn(
    series: RaggedPaths,
    observations: Observations,
    settings: Settings,
    generator: torch.Generator,
    after_stage: Callable[[], object],
) -> _Learned:
    count = len(series)
    sample = observations[:SAMPLE]
    stride = _choose_stride(series.lengths)
    views, rows = Views.learn(series[:SAMPLE], settings.view_names, _count_patterns(count), stride, generator)
    rows = {name: view_rows.to(settings.device) for name, view_rows in rows.items()}
    after_stage()

    kernel = SumOfViews(views, series.channels, settings.static_kernel).to(settings.device)
    for name, part in kernel.by_name.items():
        part.start_amplitude(rows[name], VIEWS[name].geometry.log_norm)
    has_covariates = sample.covariates.shape[1] > 0
    covariates = CovariateKernel.start(sample.covariates, settings.categorical) if has_covariates else None
    grams = tuned_grams(kernel, rows, sample, covariates, settings.steps, generator, after_stage)
    pairs = count**2 / 2 if count <= MOST_EXACT else count * INDUCING
    mixture = _weigh_and_drop_views(kernel, grams, sample, covariates, cells_for_each_pair=CELLS / pairs)
    after_stage()

    kept = list(kernel.by_name)
    of_paths = torch.tensordot(kernel.weights, torch.stack([grams[name] for name in kept]), dims=1)
    covariance = full_covariance(of_paths, mixture.covariates, sample.covariates, sample.covariates)
    prior = Prior(views.only(kept), kernel, mixture.covariates, mixture.last_point, mixture.noises)
    inputs = prior.inputs(series[:SAMPLE], rows, sample.covariates)
    variances = dict(zip(kept, mixture.variances.tolist(), strict=True))
    if has_covariates:
        variances[COVARIATES] = float(variance_between_paths(covariance - of_paths))
    if prior.last_point is not None:
        line = prior.last_point.covariance(inputs.last_points, inputs.last_points)
        variances[LAST_POINT] = float(line.diagonal().mean() - line.mean())
        covariance += line
    ranking = sorted(variances, key=variances.__getitem__, reverse=True)
    view_weights = {name: variances[name] / sum(variances.values()) for name in ranking}
    return _Learned(prior, view_weights, inputs, covariance)


def _count_patterns(paths: int) -> int:
    if paths > MOST_EXACT:
        return PATTERNS // 4
    return PATTERNS // 2 if paths > MANY_PATHS else PATTERNS


def _choose_stride(lengths: Tensor) -> int:
    """The least spacing of the snippets that is within budget."""
    affordable = max(int(lengths.sum()) / SNIPPETS, int(lengths.max()) / SNIPPETS_IN_ONE_PATH)
    widest = int(lengths.median()) // LEAST_SNIPPETS
    stride = min(math.ceil(affordable), widest)
    # Data with a period often has an even one, which an even stride would always meet in the same phases.
    return stride if stride % 2 else stride + 1


def _weigh_and_drop_views(
    kernel: SumOfViews,
    grams: dict[str, Tensor],
    observations: Observations,
    covariates: CovariateKernel | None,
    cells_for_each_pair: float,
) -> Mixture:
    """Leave in the kernel the weightiest views that are within budget, and at least one, and set their weights."""
    parts = kernel.by_name
    names = list(parts)
    mixture = best_mixture(with_unit_variance([grams[name] for name in names]), observations, covariates)

    kept: list[str] = []
    cells_left = cells_for_each_pair
    for position in mixture.log_weights.argsort(descending=True, stable=True).tolist():
        name = names[position]
        if not kept or parts[name].cost <= cells_left:
            kept.append(name)
            cells_left -= parts[name].cost
    if len(kept) < len(names):
        kernel.keep(kept)
        mixture = best_mixture(with_unit_variance([grams[name] for name in kept]), observations, covariates)

    for (name, part), variance in zip(kernel.by_name.items(), mixture.variances, strict=True):
        part.weight.copy_(variance / variance_between_paths(grams[name]))
    return mixture


def _inputs(learned: _Learned, series: RaggedPaths, observations: Observations) -> Inputs:
    """Those of series that start with the sample, whose own are not computed again."""
    known = len(learned.covariance)
    if known >= len(series):
        return learned.inputs.part(slice(len(series)))
    rest = learned.prior.views.rows(series[known:])
    rows = {name: torch.cat([first, rest.pop(name).to(first)]) for name, first in learned.inputs.rows.items()}
    return learned.prior.inputs(series, rows, observations.covariates)


def _through_inducing(
    prior: Prior,
    inducing: Inputs,
    covariance: Tensor,
    series: RaggedPaths,
    observations: Observations,
    settings: Settings,
) -> tuple[Posterior, HeldOut]:
    """Condition on every series in one pass. A few come last, and are first predicted without their relatives."""
    evidence = InducingEvidence(covariance, observations.observed_alike(prior.noises.ratios), prior.noises.ratios)

    def project(positions: Tensor) -> Tensor:
        """The positions are in increasing order."""
        is_inducing = positions < len(covariance)
        columns = [covariance[:, positions[is_inducing]]]
        others = positions[~is_inducing]
        if len(others):
            inputs = prior.inputs(series[others], prior.views.rows(series[others]), observations.covariates[others])
            columns.append(prior.covariance(inducing, inputs))
        return whiten(evidence.root, torch.cat(columns, dim=1))

    def batches(is_chosen: Tensor) -> Iterator[Tensor]:
        each = is_chosen.nonzero()[:, 0].split(CONDITIONING_BATCH)
        return iter(tqdm(each, desc="Conditioning", leave=False, disable=not settings.verbose))

    held_out, is_unrelated = _hold_out(observations)
    for batch in batches(is_unrelated):
        evidence.add(project(batch), observations[batch])
    projection = project(held_out)
    ends = last_points(series[held_out]).to(prior.device)
    latent = evidence.posterior().predict_projected(projection, prior.variance(ends))
    evidence.add(projection, observations[held_out])
    is_left = (~is_unrelated).index_fill(0, held_out, False)
    for batch in batches(is_left):
        evidence.add(project(batch), observations[batch])
    nearest = prior.likeness(evidence.root @ projection, inducing.last_points, ends).argmax(1).cpu()
    likeness = prior.likeness(projection.T @ projection, ends, ends)
    relatives = observations[held_out].relatives
    return evidence.posterior(), HeldOut(held_out, relatives, latent.cpu(), likeness, nearest)


def _hold_out(observations: Observations) -> tuple[Tensor, Tensor]:
    """The positions of the paths that calibrate a variational GP, and which paths are unrelated to those."""
    total = len(observations)
    count = min(MOST_HELD_OUT, max(1, total // HELD_OUT_ONE_IN))
    if observations.relatives is None:
        return torch.arange(total - count, total), torch.arange(total) < total - count
    # Neighbours in the sequence share their relatives, which leaves the most paths to predict them from.
    sequence, _ = observations.relatives.in_sequence()
    held_out = sequence[-count:].sort().values
    return held_out, observations.relatives.unrelated_to(held_out)
