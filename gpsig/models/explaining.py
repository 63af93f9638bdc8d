"""What predictions owe to each view, to each channel and to each stretch of a path."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpsig.data.gaps import GAP, bridge, filled, is_gap
from gpsig.data.paths import RaggedPaths, step_clock
from gpsig.data.resampling import interpolate, stretch
from gpsig.data.scaling import evenly_spaced, without_wild_reach
from gpsig.kernels.covariates import PathAndCovariateKernel
from gpsig.kernels.tree import dense_gram
from gpsig.kernels.views import SumOfViews, variance_between_paths
from gpsig.models.inputs.row_format import Inputs
from gpsig.runtime.options import check_integer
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
ROUNDS = 4
NUMBERS_AT_ONCE = 2**18  # of the changed paths that are predicted together


def weigh_views(kernel: Kernel, rows: Tensor, descriptions: Tensor) -> dict[str, float]:
    """Each view's share of the prior variance between paths, and that of any covariates, greatest first.

    `rows` are some training rows as the default `kernel` takes them, and `descriptions` the features of their paths.
    """
    views = next((part for part in kernel.modules() if isinstance(part, SumOfViews)), None)
    variances = {PATH: 1.0} if views is None else views.variances_by_view(descriptions)
    total = sum(variances.values())
    shares = {name: variance / total if total > 0 else 1 / len(variances) for name, variance in variances.items()}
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

    `without` gives a GP that has not seen the paths at some positions, and so cannot know them by their noise.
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
    partners = probes.paths[torch.arange(2 * pairs, device="cpu") ^ 1]
    values = stretch(filled(partners, timed=timed), probes.paths.lengths).points
    gaps = stretch(partners.with_points(is_gap(partners.points).to(values)), probes.paths.lengths).points == 1
    values = values.masked_fill(gaps, GAP)

    predict = without(positions)
    unchanged = predict(probes)
    changes = []
    for channel in channels:
        swapped = probes.paths.points.clone()
        swapped[:, channel] = values[:, channel]
        changed = predict(Inputs(probes.paths.with_points(swapped), probes.covariates))
        changes.append((changed - unchanged).square().sum() + LEAST_CHANGE)
    return torch.stack(changes) / sum(changes)


def effects_of_stretches(
    inputs: Inputs, training: RaggedPaths, predict: Predict, stretches: int, *, timed: bool, by_channel: bool
) -> Tensor:
    """`(n, stretches, channels or 1, outputs)`: what each equal stretch adds to the average training path's prediction.

    The average path is turned into each path one stretch after another, and each is credited with the change that it
    makes. That is done in a few rounds, to and fro, so that the path has only small jumps on the way.
    """
    stretches = check_integer("stretches", stretches, least=1)
    points = inputs.paths.points
    clock = elapsed(inputs.paths, timed)
    duration = clock[inputs.paths.ends][inputs.paths.owners()]
    progress = clock / duration.where(duration > 0, 1)
    usual = _average_at(progress, training, timed)
    stretch_of = (progress * stretches).long().clamp_max(stretches - 1)
    channels = points.shape[1] - timed
    parts = channels if by_channel else 1
    cell_of = stretch_of[:, None] * parts + torch.arange(channels, device=points.device) % parts
    gaps = is_gap(points[:, timed:])

    cells = torch.arange(stretches * parts, device=points.device)
    turns = torch.stack([number * len(cells) + (cells.flip(0) if number % 2 else cells) for number in range(ROUNDS)])

    def predict_at(stages: Tensor) -> Tensor:
        """`(stages, n, outputs)`, after so many turns. Each turn moves one cell a part of the way."""
        shares = (turns < stages[:, None, None]).to(points).mean(1)
        values = usual.lerp(points[:, timed:], shares[:, cell_of]).masked_fill(gaps, GAP)
        copies = inputs[torch.arange(len(inputs), device="cpu").repeat(len(shares))]
        changed = torch.cat([copies.paths.points[:, :timed], values.flatten(0, 1)], 1)
        return predict(Inputs(copies.paths.with_points(changed), copies.covariates)).unflatten(0, (len(shares), -1))

    stages = torch.arange(turns.numel() + 1, device=points.device)
    means = torch.cat([predict_at(some) for some in stages.split(max(1, NUMBERS_AT_ONCE // points.numel()))])
    effects = means.diff(dim=0)[turns].sum(0)
    return effects.transpose(0, 1).unflatten(1, (stretches, parts))


def elapsed(paths: RaggedPaths, timed: bool) -> Tensor:
    """`(all points,)`: the time, or the number of steps, since each one's path started."""
    clock = paths.points[:, 0] if timed else paths.steps().to(paths.points)
    return clock - clock[paths.starts][paths.owners()]


def _average_at(progress: Tensor, training: RaggedPaths, timed: bool) -> Tensor:
    """`(all points, channels)`, without the time: the training paths' mean at these shares of their duration."""
    sample = training[training.own_order(timed)[evenly_spaced(len(training), AVERAGED_PATHS)]]
    profiles = []
    for chunk in sample.chunks():
        clock = chunk.points[..., 0] if timed else step_clock(chunk).expand(chunk.points.shape[:-1])
        values = chunk.points[..., timed:]
        gaps = is_gap(values)
        line = bridge(values, gaps, clock, 0, clock.shape[1] - 1).line
        profiles.append(Curves(line, clock).profile.masked_fill(gaps.all(1, keepdim=True), torch.nan))
    known = torch.cat(profiles)
    known = known.where(~known.isnan(), known.nanmedian(0).values.nan_to_num())
    average = without_wild_reach(known, least_reach=0).mean(0)
    return interpolate(average[None], progress[None] * len(average) - 0.5)[0]
