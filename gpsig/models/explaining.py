"""What predictions owe to each view, to each channel and to each stretch of a path."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpsig.data.clocks import step_clock
from gpsig.data.padded import PaddedPaths
from gpsig.data.ragged import RaggedPaths
from gpsig.data.resampling import interpolate, stretch
from gpsig.data.scaling import evenly_spaced, without_wild_reach
from gpsig.kernels.covariates import PathAndCovariateKernel
from gpsig.kernels.dense import dense_gram
from gpsig.kernels.views import SumOfViews, variance_between_paths
from gpsig.models.inputs.rows import Inputs
from gpsig.views.curves import Curves
from gpsig.views.table import PATH

Predict: TypeAlias = Callable[[Inputs], Tensor]  # to the `(n, outputs)` means

COVARIATES = "covariates"  # their name among the views' weights
WEIGHED_PATHS = 128  # between which the views' variances are taken

# Relevance.
MOST_PAIRS = 32
PATHS_FOR_EACH_PAIR = 6  # so that two thirds of the paths are left to predict from
PREDICTIONS = 2048  # over all channels; more channels mean fewer pairs
LEAST_PAIRS = 4  # however many channels there are
LEAST_CHANGE = 1e-30  # so that channels that all change nothing are equally relevant

# Stretches.
AVERAGED_PATHS = 512
MARGIN = 0.25  # of a stretch: each end is joined to the mean over this much beyond it, and not to one noisy point


def weigh_views(kernel: Kernel, rows: Tensor, descriptions: Tensor) -> dict[str, float]:
    """Each view's share of the prior variance between paths, and that of any covariates, greatest first.

    Args:
        kernel: A default one.
        rows: Some training rows, as it takes them.
        descriptions: `(n, length, channels)`, the features of their paths.
    """
    total = next((part for part in kernel.modules() if isinstance(part, SumOfViews)), None)
    variances = {PATH: 1.0} if total is None else total.variances_by_view(descriptions)
    shares = _shares(variances)
    mixed = next((part for part in kernel.modules() if isinstance(part, PathAndCovariateKernel)), None)
    if mixed is not None:
        count = len(mixed.covariates)
        alike = torch.cat([rows[:, :-count], rows[:1, -count:].expand(len(rows), -1)], 1)
        without, whole = (variance_between_paths(dense_gram(kernel, each)) for each in (alike, rows))
        of_paths = without / whole if without < whole else 1.0
        shares = {name: share * of_paths for name, share in shares.items()} | {COVARIATES: 1 - of_paths}
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def weigh_channels(training: Inputs, without: Callable[[Tensor], Predict], *, timed: bool) -> Tensor:
    """`(channels,)`, without the time: each one's share of the squared change in predictions when pairs swap it.

    Args:
        training: The training paths.
        without: From some of their positions to a GP that has not seen those, and so cannot know them by their noise.
        timed: Whether channel 0 is the time.
    """
    channels = range(timed, training.paths.channels)
    points = training.paths.points
    if len(channels) == 1 or len(training) < 3:
        return points.new_full((len(channels),), 1 / len(channels))
    affordable = max(LEAST_PAIRS, PREDICTIONS // len(channels) // 2)
    pairs = max(1, min(len(training) // PATHS_FOR_EACH_PAIR, MOST_PAIRS, affordable))
    # The draw is the same for any order of the paths. Partners are alike in length, so that stretching changes little.
    drawn = torch.randperm(len(training), generator=torch.Generator().manual_seed(0), device="cpu")[: 2 * pairs]
    positions = training.paths.own_order(timed)[drawn]
    positions = positions[training.paths.lengths[positions].argsort(stable=True)]
    probes = training[positions]
    partners = stretch(probes.paths[torch.arange(2 * pairs, device="cpu") ^ 1], probes.paths.lengths)

    predict = without(positions)
    unchanged = predict(probes)
    changes = []
    for channel in channels:
        swapped = probes.paths.points.clone()
        swapped[:, channel] = partners.points[:, channel]
        changed = predict(Inputs(probes.paths.with_points(swapped), probes.covariates))
        changes.append((changed - unchanged).square().sum() + LEAST_CHANGE)
    return torch.stack(changes) / sum(changes)


def without_each_stretch(
    inputs: Inputs, training: RaggedPaths, predict: Predict, stretches: int, *, timed: bool
) -> Tensor:
    """`(n, stretches, outputs)`: the means when each equal stretch in turn follows the average training path."""
    sample = training[training.own_order(timed)[evenly_spaced(len(training), AVERAGED_PATHS)]]
    profiles = torch.cat([_curves(chunk, timed).profile for chunk in sample.chunks()])
    average = without_wild_reach(profiles, least_reach=0).mean(0)
    chunks = inputs.paths.chunks()
    means = []
    for number in range(stretches):
        changed = [_without_stretch(chunk, average, number, stretches, timed) for chunk in chunks]
        means.append(predict(Inputs(chunks.join_paths(changed), inputs.covariates)))
    return torch.stack(means, 1)


def _shares(variances: dict[str, float]) -> dict[str, float]:
    total = sum(variances.values())
    return {name: variance / total if total > 0 else 1 / len(variances) for name, variance in variances.items()}


def _curves(paths: PaddedPaths, timed: bool) -> Curves:
    if timed:
        return Curves(paths.points[..., 1:], paths.points[..., 0])
    return Curves(paths.points, step_clock(paths).expand(paths.points.shape[:-1]))


def _without_stretch(paths: PaddedPaths, average: Tensor, number: int, stretches: int, timed: bool) -> RaggedPaths:
    """The paths following the `average` profile through one stretch, tilted so that neither end has a jump."""
    curves = _curves(paths, timed)
    progress = curves.times / curves.duration.where(curves.duration > 0, 1)
    usual = interpolate(average.expand(len(paths), -1, -1), progress * len(average) - 0.5)
    edges = (number + progress.new_tensor([-MARGIN, 0, 1, 1 + MARGIN])) / stretches
    before, _, after = Curves(curves.values - usual, curves.times).means(edges).split(1, 1)
    # At an end of the path there is nothing to join up with.
    if stretches == 1:
        before = after = torch.zeros_like(before)
    elif number == 0:
        before = after
    elif number == stretches - 1:
        after = before
    replacement = usual + before.lerp(after, (progress * stretches - number)[..., None])
    is_inside = ((progress * stretches).floor().clamp_max(stretches - 1) == number)[..., None]
    values = replacement.where(is_inside, curves.values)[:, : paths.points.shape[1]]
    return RaggedPaths.from_padded(paths.with_points(torch.cat([paths.points[..., : int(timed)], values], -1)))
