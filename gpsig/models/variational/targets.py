"""What a variational model's likelihood makes of its targets."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import torch
from gpytorch import likelihoods
from gpytorch.likelihoods import Likelihood
from torch import Tensor
from torch.distributions import Distribution

from gpsig.data.reading import PathData
from gpsig.data.targets import (
    CLASSES_SHOWN,
    as_values,
    check_outputs_are_observed,
    class_positions,
    find_classes,
    read_labels,
    read_targets,
)
from gpsig.data.typing import LabelsLike, Numbers
from gpsig.gp.likelihoods.classes import MulticlassLikelihood, ProbitLikelihood
from gpsig.gp.likelihoods.noise import LEAST_NOISE
from gpsig.gp.likelihoods.real import LEAST_DISPERSION, PoissonLikelihood, ScaledStudentTLikelihood
from gpsig.models.outputs import GAUSSIAN_LIKELIHOODS, Units, gaussian_outputs, units_of

LIKELIHOOD_NAMES = ("gaussian", "student_t", "poisson", "bernoulli", "multiclass")
HEAVY_TAILED = (likelihoods.StudentTLikelihood, likelihoods.LaplaceLikelihood)
# Under these, a target is the function plus noise, so the function can be standardised.
ADDITIVE_NOISE = (*HEAVY_TAILED, likelihoods.MultitaskGaussianLikelihood)

# The values of the function among which a target's likeliest is sought, under a prior that keeps it finite.
LATENT_REACH = 20.0
LATENT_STEPS = 2001
LATENT_PRIOR_STD = 3.0
FENCE = 1.5
LEAST_EXCESS = 0.02  # of the counts' own variance, from which steps can still raise a dispersion


class EncodedTargets(NamedTuple):
    """Targets as a likelihood takes them."""

    values: Tensor  # (n,) or (n, outputs) real targets, or each label's position in `classes`
    names: list[Hashable] | None  # of real targets' columns, if they had any
    classes: list[Hashable] | None  # the labels in the order of the model's outputs, or None for real targets


def read_training_targets(
    targets: Numbers | LabelsLike, paths: PathData, likelihood: Likelihood | str | None, classes: LabelsLike | None
) -> EncodedTargets:
    """Read the targets of the training paths as numbers or as labels, whichever the likelihood is for."""
    if not isinstance(likelihood, Likelihood | None) and likelihood not in LIKELIHOOD_NAMES:
        raise ValueError(
            f"likelihood must be one of {LIKELIHOOD_NAMES} or a GPyTorch likelihood object, got {likelihood!r}."
        )
    if not (_is_binary(likelihood) or _is_multiclass(likelihood)):
        if classes is not None:
            raise ValueError('classes= needs likelihood="bernoulli" or "multiclass".')
        is_gaussian = likelihood == "gaussian" or isinstance(likelihood, likelihoods.GaussianLikelihood | None)
        values, names = read_targets(targets, len(paths), paths.ids, allow_missing=is_gaussian)  # type: ignore[arg-type]
        check_outputs_are_observed(values, names)
        return EncodedTargets(values, names, classes=None)

    labels = read_labels(targets, len(paths), paths.ids)  # type: ignore[arg-type]
    if classes is None:
        known = as_values(find_classes(labels))
    else:
        known = list(dict.fromkeys(as_values(read_labels(classes, count=None))))
    _check_number_of_classes(known, likelihood)
    return EncodedTargets(torch.from_numpy(class_positions(labels, known)), names=None, classes=known)


def likelihood_and_units(
    likelihood: Likelihood | str | None, targets: EncodedTargets, standardize: bool
) -> tuple[Likelihood, Units]:
    """The likelihood that the option stands for, and the units of its latent functions."""
    if targets.classes is not None:
        for_classes = _likelihood_for_classes(likelihood, len(targets.classes))
        latents = getattr(for_classes, "num_features", 1)
        return for_classes, Units(torch.zeros(latents), torch.ones(latents))
    if likelihood == "gaussian":
        likelihood = None
    if likelihood is None or isinstance(likelihood, GAUSSIAN_LIKELIHOODS):
        return gaussian_outputs(targets.values, likelihood, standardize)
    is_additive = likelihood == "student_t" or isinstance(likelihood, ADDITIVE_NOISE)
    units = units_of(_within_fences(targets.values, likelihood), standardize and is_additive)
    if likelihood == "student_t":
        return ScaledStudentTLikelihood(units.scale), units
    return PoissonLikelihood() if likelihood == "poisson" else likelihood, units


def _within_fences(targets: Tensor, likelihood: Likelihood | str) -> Tensor:
    """Under heavy tails, outliers move in to Tukey's fences around the middle four fifths, so as to set no scale."""
    if likelihood != "student_t" and not isinstance(likelihood, HEAVY_TAILED):
        return targets
    low, high = targets.new_tensor(np.quantile(targets.numpy(force=True), [0.1, 0.9], axis=0))
    reach = (FENCE * (high - low)).where(high > low, torch.inf)
    return targets.clamp(low - reach, high + reach)


def class_probabilities(likelihood: Likelihood, latent: Distribution, **options: int) -> Tensor:
    """`(n, classes)`, from the distribution of the latent functions at `n` paths. `options` are for `marginal`."""
    probabilities = likelihood.marginal(latent, **options).probs
    is_binary = probabilities.ndim == 1
    return torch.stack([1 - probabilities, probabilities], dim=-1) if is_binary else probabilities


@torch.no_grad()
def check_support(likelihood: Likelihood, targets: Tensor) -> None:
    """Refuse a real target that the likelihood cannot give."""
    if isinstance(likelihood, GAUSSIAN_LIKELIHOODS + ADDITIVE_NOISE):
        return
    given = likelihood.forward(torch.zeros_like(targets))
    is_possible = given.support.check(targets)
    if is_possible.all():  # `log_prob` would raise otherwise
        is_possible = given.log_prob(targets).isfinite()
    if not is_possible.all():
        path = int((~is_possible).nonzero()[0, 0])
        raise ValueError(
            f"The target of path {path} is {targets[path].tolist()}, which a {type(likelihood).__name__} cannot give. "
            "Correct it, or choose another likelihood."
        )


@torch.no_grad()
def suggested_latents(likelihood: Likelihood, targets: Tensor) -> Tensor:
    """`(n, outputs)`: the value of the function that each real target suggests on its own, such as a count's log."""
    if isinstance(likelihood, ADDITIVE_NOISE):
        return _within_fences(targets, likelihood).reshape(len(targets), -1)
    grid = torch.linspace(-LATENT_REACH, LATENT_REACH, LATENT_STEPS).to(targets)
    latents = grid.view(-1, *[1] * targets.ndim).expand(-1, *targets.shape)
    log_likelihoods = likelihood.forward(latents).log_prob(targets).reshape(len(grid), len(targets), -1)
    scores = log_likelihoods - (grid[:, None, None] / LATENT_PRIOR_STD).square() / 2
    suggested = grid[scores.nan_to_num(-torch.inf, -torch.inf).argmax(0)]
    return _for_rare_events(suggested, targets) if isinstance(likelihood, PoissonLikelihood) else suggested


def _for_rare_events(suggested: Tensor, counts: Tensor) -> Tensor:
    """Most counts of a rare event are 0 whatever its rate, so what they suggest varies far less than the function.

    Its slope in the function is its covariance with a Poisson count. Dividing out the whole slope would widen the noise
    too, which few events cannot tell from signal, so its square root is.
    """
    counts = counts.reshape(suggested.shape)
    deviations = suggested - suggested.mean()
    slope = (deviations * counts).mean()
    if not 0 < slope < 1:
        return suggested
    return deviations / slope.sqrt() + counts.mean().log().lerp(suggested.mean(), slope)


def start_noise(likelihood: Likelihood, variance: Tensor, targets: Tensor) -> None:
    """From the noise of each output's `suggested_latents`, set the likelihood's own, unless the user has.

    GPyTorch starts one at 0.69 in any unit.
    """
    if isinstance(likelihood, PoissonLikelihood) and likelihood.raw_dispersion.requires_grad:
        of_counting = (1 / (1 + targets)).mean()  # about the variance of a Poisson count's logarithm
        least = (LEAST_EXCESS * of_counting).clamp_min(LEAST_DISPERSION)
        likelihood.raw_dispersion.copy_((variance.mean() - of_counting).maximum(least).log())
    if not isinstance(likelihood, HEAVY_TAILED) or not likelihood.raw_noise.requires_grad:
        return
    if isinstance(likelihood, ScaledStudentTLikelihood):
        likelihood.noise = (variance / likelihood.scale**2).mean().clamp_min(2 * LEAST_NOISE)
    elif not likelihood.raw_noise.any() and likelihood.raw_noise_constraint.check(variance.mean()):
        likelihood.noise = variance.mean()


def _is_binary(likelihood: Likelihood | str | None) -> bool:
    return likelihood == "bernoulli" or isinstance(likelihood, likelihoods.BernoulliLikelihood)


def _is_multiclass(likelihood: Likelihood | str | None) -> bool:
    return likelihood == "multiclass" or isinstance(likelihood, likelihoods.SoftmaxLikelihood)


def _check_number_of_classes(classes: list[Hashable], likelihood: Likelihood | str | None) -> None:
    if _is_binary(likelihood):
        expected = 2
    elif isinstance(likelihood, likelihoods.SoftmaxLikelihood):
        expected = likelihood.num_classes
    else:
        expected = max(2, len(classes))
    if len(classes) != expected:
        raise ValueError(
            f"This likelihood needs {expected} classes, but there are {len(classes)}: {classes[:CLASSES_SHOWN]}. "
            'Name them all with classes=, or use likelihood="multiclass" for more than two.'
        )


def _likelihood_for_classes(likelihood: Likelihood | str | None, count: int) -> Likelihood:
    if likelihood == "bernoulli":
        return ProbitLikelihood()
    if likelihood == "multiclass":
        return MulticlassLikelihood(count)
    if type(likelihood) is likelihoods.SoftmaxLikelihood:
        # GPyTorch's own is integrated with random draws.
        return MulticlassLikelihood._like(likelihood)
    return likelihood
