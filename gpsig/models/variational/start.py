"""The start of a variational fit.

A sum of views is learned by an exact model of a sample, and then stays as it is, since minibatches are a poor way to
learn some hundred tied weights.
"""

from __future__ import annotations

import math
from copy import deepcopy
from typing import TYPE_CHECKING

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.means import ConstantMean, ZeroMean
from scipy.linalg import helmert
from torch import Tensor, nn

from gpsig.data.relatives import Relatives
from gpsig.data.scaling import evenly_spaced
from gpsig.gp.inducing import project_rows
from gpsig.gp.likelihoods.noise import STARTING_NOISE, noise_options
from gpsig.kernels.tree import dense_gram
from gpsig.kernels.views import SumOfViews
from gpsig.models.calibration import factor_for, raise_noise, raise_signal
from gpsig.models.exact import training as exact
from gpsig.models.exact.model import ExactPathGP
from gpsig.models.inputs.row_format import Inputs, joined
from gpsig.models.options import ModelOptions, is_plain_mean
from gpsig.models.outputs import GAUSSIAN_LIKELIHOODS, units_of, without_lone_output_axis
from gpsig.models.variational.inducing import choose_inducing, row_groups, shortened
from gpsig.models.variational.targets import HEAVY_TAILED, start_noise, suggested_latents

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP


SAMPLE = 1024  # paths
ROBUST_ROUNDS = 4
ROBUST_REACH = 3.0  # median errors, which is two standard deviations of normal ones
# The logits' variance over that of the indicators' signal is this over the square of the share that is unexplained.
LOGIT_VARIANCE = 2.0
LEAST_UNEXPLAINED = 0.15  # is added to that share in quadrature; still wider logits would make rare errors too costly

# A classifier under one signature kernel.
VARIANCE_WITH_SIGNAL = 40.0  # the logits of distinct classes span many units
VARIANCE_WITHOUT_SIGNAL = 1.0

PROBED_PATHS = 256
MOST_CLASSES = 32  # in the sample, so that each has several paths
SIGNAL_TO_NOISE = (0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)  # the ratios of variances that are tried
LEAST_EVIDENCE = 3.0  # the log likelihood ratio that counts as a signal; chance gives it about once in a hundred


def views_of(model: VariationalPathGP) -> SumOfViews | None:
    """The model's default kernel, if that is a sum of views and the user has not replaced it."""
    kernel = None if model._default_parts is None else model._default_parts.kernel
    is_in_use = any(part is kernel for part in model.covar_module.modules())
    return kernel if is_in_use and isinstance(kernel, SumOfViews) else None


def held_parameters(model: VariationalPathGP) -> list[nn.Parameter]:
    """Those that `start` sets and steps leave alone."""
    inducing = [] if model._inducing_options.learned else [model.variational_strategy.raw_inducing_points]
    return [*model.covar_module.parameters(), *inducing]


def needs_steps(model: VariationalPathGP) -> bool:
    """Whether anything is left to learn after `start` and one exact pass."""
    beyond_start = [*model.features.parameters()]
    if not is_plain_mean(model.mean_module):
        beyond_start += model.mean_module.parameters()
    if model._inducing_options.learned:
        beyond_start.append(model.variational_strategy.raw_inducing_points)
    return not isinstance(model.likelihood, GAUSSIAN_LIKELIHOODS) or any(each.requires_grad for each in beyond_start)


def start(model: VariationalPathGP, *, may_learn: bool, verbose: bool) -> None:
    """Learn the kernel and choose the inducing paths, as far as those are still as the model was made."""
    views = views_of(model)
    assert views is not None
    is_new = not model.variational_strategy.mean.any()
    if may_learn and views.moved == 0 and (is_new or views.raw_effects.requires_grad):
        before = deepcopy(model.state_dict())
        try:
            _learn_kernel(model, verbose)
            choose_inducing(model)
            _count_as_noise(model)
        except BaseException:  # or the next fit would take a start that is half done for a finished one
            model.load_state_dict(before)
            raise
    elif is_new:
        choose_inducing(model)


@torch.no_grad()
def _count_as_noise(model: VariationalPathGP) -> None:
    """Add to a learned Gaussian noise the variance that the inducing paths leave open, as the bound would.

    The posterior would otherwise take each target for far more exact than it can make use of.
    """
    if not isinstance(model.likelihood, GaussianLikelihood):
        return
    inducing = model._inducing_block()
    groups = row_groups(model, evenly_spaced(len(model.train_targets), SAMPLE))
    left_open = torch.cat([project_rows(inducing, model._gram, model._embedded(rows))[1] for _, rows in groups])
    noise = model._standardised_noise()
    signal = model._signal()
    signal_to_noise = 1 / noise if signal is None else signal.diagonal() / noise[0].diagonal()
    if model.likelihood.noise.numel() == 1:
        signal_to_noise = signal_to_noise.mean()
    raise_noise(model, 1 + left_open.mean().clamp_min(0) * signal_to_noise)


def _learn_kernel(model: VariationalPathGP, verbose: bool) -> None:
    options = exact.FitOptions(exact.SCALE_STEPS, calibrate=False, verbose=verbose)
    relatives = model.relatives
    targets = model.train_targets[: None if relatives is None else len(relatives)].cpu()
    if model.classes is None:
        everything = torch.arange(len(targets), device="cpu")
        positions = everything[exact.sample_of(model._with_output_axis(targets), SAMPLE)]
    else:
        positions = _balanced_sample(targets, SAMPLE)
    relatives = None if relatives is None else relatives[positions]
    if model.classes is not None:
        _learn_from_classes(model, positions, relatives, options)
    elif isinstance(model.likelihood, GAUSSIAN_LIKELIHOODS):
        _learn_with_noise(model, positions, relatives, options)
    else:
        _learn_from_latents(model, positions, relatives, options)


def _learn_with_noise(
    model: VariationalPathGP, positions: Tensor, relatives: Relatives | None, options: exact.FitOptions
) -> None:
    """Gaussian noise is the exact model's too, so the two share all their parameters."""
    targets = model._with_output_axis(model.train_targets[positions])
    shares_mean = is_plain_mean(model.mean_module)
    if not shares_mean:
        targets = targets - model.target_scale * _prior_means(model, positions)
    sample = _exact_model(model, positions, targets)
    sample.likelihood = model.likelihood
    sample.output_covariance = model.output_covariance
    sample.target_centre = model.target_centre
    sample.target_scale = model.target_scale
    if shares_mean:
        sample.mean_module = model.mean_module
    if isinstance(model.likelihood, FixedNoiseGaussianLikelihood):
        sample.likelihood = FixedNoiseGaussianLikelihood(model.likelihood.noise_covar.noise[positions])
        sample.likelihood.second_noise_covar = model.likelihood.second_noise_covar
    exact.train(sample, relatives, options)


def _learn_from_classes(
    model: VariationalPathGP, positions: Tensor, relatives: Relatives | None, options: exact.FitOptions
) -> None:
    """Regress on the classes' indicators. The less of those is left unexplained, the wider the logits are."""
    classes, labels = model.train_targets[positions].unique(return_inverse=True)
    if len(classes) == 1:
        return
    # Indicators sum to 1, so they vary in one direction fewer than there are classes.
    contrasts = torch.from_numpy(helmert(len(classes))).to(model.target_scale).T[labels]
    centred = contrasts - contrasts.mean(0)
    sample = _exact_model(model, positions, centred / centred.square().mean().sqrt())
    exact.floor_noise_of_labels(sample, relatives)
    exact.train(sample, relatives, options)
    held_out = sample._held_out(relatives)
    unexplained = float(held_out.variance.mean()) * factor_for(sample, held_out.standardised, relatives)
    raise_signal(model, LOGIT_VARIANCE / (unexplained**2 + LEAST_UNEXPLAINED**2))


def _learn_from_latents(
    model: VariationalPathGP, positions: Tensor, relatives: Relatives | None, options: exact.FitOptions
) -> None:
    """Regress on the value of the function that each target suggests, and start from their level and spread."""
    latents = _suggested_latents(model, positions)
    level = latents.mean()
    spread = units_of(latents.flatten(), standardize=True).scale[0]
    sample = _exact_model(model, positions, (latents - level) / spread)
    if isinstance(model.likelihood, HEAVY_TAILED):
        _draw_in_outliers(sample, relatives)
    exact.train(sample, relatives, options)
    raise_signal(model, float(spread**2))
    _start_level(model, level, noise=sample.likelihood.noise * spread**2)


def start_from_targets(model: VariationalPathGP) -> None:
    """For a kernel that the steps will learn: the level of real targets under any likelihood but the Gaussian."""
    is_new = not model.variational_strategy.mean.any()
    if is_new and model.classes is None and not isinstance(model.likelihood, GAUSSIAN_LIKELIHOODS):
        latents = _suggested_latents(model, evenly_spaced(len(model.train_targets), SAMPLE))
        spread = units_of(latents.flatten(), standardize=True).scale[0]
        _start_level(model, latents.mean(), noise=STARTING_NOISE * spread**2)


def _suggested_latents(model: VariationalPathGP, positions: Tensor) -> Tensor:
    """`(n, outputs)`, standardised, less the prior mean."""
    suggested = suggested_latents(model.likelihood, model.train_targets[positions])
    return model._standardised(suggested) - _prior_means(model, positions)


@torch.no_grad()
def _start_level(model: VariationalPathGP, shift: Tensor, noise: Tensor) -> None:
    if type(model.mean_module) is ConstantMean and model.mean_module.raw_constant.requires_grad:
        model.mean_module.constant = model.mean_module.constant + shift
    start_noise(model.likelihood, noise * model.target_scale**2, model.train_targets)


def _draw_in_outliers(sample: ExactPathGP, relatives: Relatives | None) -> None:
    """Move wild targets towards their held-out predictions, as in Huber's method, or they would bend the kernel."""
    given = sample._with_output_axis(sample.train_targets)
    for _ in range(ROBUST_ROUNDS):
        exact.train(sample, relatives, exact.FitOptions(steps=0, calibrate=False))
        predicted = sample._with_output_axis(sample.train_targets) - sample._held_out(relatives).errors
        errors = given - predicted
        reach = ROBUST_REACH * errors.abs().median()
        sample.set_train_data(targets=without_lone_output_axis(predicted + errors.clamp(-reach, reach)))


@torch.no_grad()
def _exact_model(model: VariationalPathGP, positions: Tensor, targets: Tensor) -> ExactPathGP:
    """One with the model's own kernel, for `(n, outputs)` standardised targets that are independent and alike."""
    rows = model._training[positions].described(model.features)
    noise = GaussianLikelihood(**noise_options())
    options = ModelOptions(covar_module=model.covar_module, mean_module=ZeroMean(), likelihood=noise, standardize=False)
    assert model._default_parts is not None
    return ExactPathGP._of_descriptions(rows, targets, options, model._default_parts)


@torch.no_grad()
def _prior_means(model: VariationalPathGP, positions: Tensor) -> Tensor:
    """`(n, 1)`, standardised."""
    means = model.target_scale.new_zeros(len(model.train_targets), 1)
    for chosen, rows in row_groups(model, positions):
        means[chosen] = model._prior_mean(rows)
    return means[positions]


@torch.no_grad()
def starting_logit_variance(training: Inputs, labels: Tensor, features: nn.Module, kernel: Kernel) -> float:
    """That at which a classifier's latents start under one signature kernel, for `(n,)` class positions.

    Training moves it only slowly. A large one suits classes that can be told apart, but fits chance patterns in those
    that cannot. So it is large only where a quick regression on a sample finds a signal in the labels.
    """
    labels = labels.cpu()
    chosen = _balanced_sample(labels, PROBED_PATHS)
    sample = training[chosen]
    rows = joined(shortened(sample.paths, features, length=None), sample.covariates)
    has_signal = evidence_of_signal(dense_gram(kernel, rows).cpu().double(), labels[chosen]) > LEAST_EVIDENCE
    return VARIANCE_WITH_SIGNAL if has_signal else VARIANCE_WITHOUT_SIGNAL


def evidence_of_signal(gram: Tensor, labels: Tensor) -> float:
    """The log likelihood ratio of a GP regression on the classes' indicators, against a constant plus noise."""
    indicators = (labels[:, None] == labels.unique()).to(gram)
    count, classes = indicators.shape
    if classes == 1:
        return 0.0
    # Centring takes the constant out of both models, and one degree of freedom from each axis.
    centring = torch.eye(count).to(gram) - 1 / count
    eigenvalues, eigenvectors = torch.linalg.eigh(centring @ gram @ centring)
    squares = (eigenvectors.T @ centring @ indicators).square().sum(1)
    variances = 1 + gram.new_tensor(SIGNAL_TO_NOISE)[:, None] * eigenvalues.clamp_min(0)
    # The noise takes its likeliest value under each ratio.
    noise_left = (squares / variances).sum(1) / squares.sum()
    return float((-(classes - 1) / 2 * (variances.log().sum(1) + (count - 1) * noise_left.log())).max())


def _balanced_sample(labels: Tensor, most: int) -> Tensor:
    """The positions of about as many paths of each class, from all over, since data often comes sorted."""
    classes, counts = labels.unique(return_counts=True)
    commonest = classes[counts.argsort(descending=True, stable=True)[:MOST_CLASSES]]
    members = [(labels == label).nonzero()[:, 0] for label in commonest]
    return torch.cat([each[:: math.ceil(len(each) * len(members) / most)] for each in members])
