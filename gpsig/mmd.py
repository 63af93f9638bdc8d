"""A two-sample test on sets of paths."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel
from torch import Tensor

from gpsig.data.paths import RaggedPaths, with_clock
from gpsig.data.reading import PathData
from gpsig.data.scaling import moments
from gpsig.data.schema import Schema
from gpsig.data.typing import PathsLike, TimesLike
from gpsig.kernels import blocks
from gpsig.kernels.covariance import KernelSpec
from gpsig.kernels.lifts import StaticKernel
from gpsig.kernels.losses import unbiased_mmd
from gpsig.kernels.parameters import AMPLITUDE_SAMPLE, starting_amplitude
from gpsig.runtime.options import check_integer

__all__ = ["MMDResult", "mmd_test"]

MOST_CHANNELS_IN_PAIRS = 16  # the number of covariations grows as the square of this
SMALLEST_VARIATION = 1e-6  # of standardised values; a running sum that stays below it is only rounding
LOG_NORM = 2.0  # the median log k(x, x) under the default lift; with much more, no two paths resemble each other
AMPLITUDE_ORDER = 2  # at which that is measured, so that `order` does not change the lift
SPLITS_AT_ONCE = 256
TIE_TOLERANCE = 1e-10  # relative to the Gram's entries


class MMDResult(NamedTuple):
    """What `mmd_test` returns.

    Attributes:
        statistic: The unbiased estimate of the squared maximum mean discrepancy. It can be slightly negative.
        p_value: The chance of a statistic this large if both sets come from one distribution.

    Examples:
        >>> import gpsig
        >>> same = [[0, 1, 3]] * 4
        >>> result = gpsig.mmd_test(same, same)
        >>> abs(result.statistic) < 1e-9, result.p_value
        (True, 1.0)
    """

    statistic: float
    p_value: float


def mmd_test(
    x: PathsLike,
    y: PathsLike,
    *,
    times: TimesLike | None = None,
    static_kernel: StaticKernel | None = None,
    augment: bool = True,
    order: int | None = 2,
    permutations: int = 999,
    seed: int | np.random.Generator | None = 0,
) -> MMDResult:
    """Test whether two sets of paths come from one distribution, by their maximum mean discrepancy (MMD).

    With k the normalised signature kernel of Salvi et al. (2021), the statistic is that of `signature_mmd`,

        MMD² = (mean of k(xᵢ, xⱼ) over i ≠ j) − 2 (mean of k(xᵢ, yⱼ)) + (mean of k(yᵢ, yⱼ) over i ≠ j).

    It is compared with its values on random splits of the pooled paths, and one Gram serves them all. Nothing about the
    kernel depends on which set a path is in, so the test holds its level at any sample size, provided that the paths
    are independent of each other.

    Args:
        x: At least two paths, in any form that `gpsig.pack` takes, such as an `(n, length, channels)` array.
        y: Likewise, with the same channels. Counts and lengths may differ. Tables' columns are matched to x's by name.
        times: One vector for all paths, or the name of the tables' time column or index. By default, the step.
        static_kernel: The lift. By default, RBF with lengthscale 1 and an amplitude to suit the pooled paths.
        augment: Standardise the channels over both sets, and add time and the running variation of each channel and
            pair of channels. A signature alone is blind to speed, and nearly so to roughness.
        order: As in `signature_gram`.
        permutations: The number of random splits. The smallest possible p-value is `1 / (permutations + 1)`.
        seed: The seed of the splits.

    Returns:
        `(statistic, p_value)`. A small p-value says that the sets differ.

    Raises:
        ValueError: If a set cannot be read, or has fewer than two paths. The message says which set.
        NumericalError: If floating point cannot give the kernel. The message numbers x's paths and then y's, as one x.
        MemoryError: If the Gram of the pooled paths cannot fit in memory.

    Examples:
        >>> import gpsig
        >>> import numpy as np
        >>> steps = np.random.default_rng(0).normal(size=(3, 15, 20))
        >>> walks, more_walks, wilder_walks = steps[0].cumsum(1), steps[1].cumsum(1), 2 * steps[2].cumsum(1)
        >>> gpsig.mmd_test(walks, more_walks).p_value > 0.05
        True
        >>> gpsig.mmd_test(walks, wilder_walks).p_value
        0.001
    """
    permutations = check_integer("permutations", permutations, least=1)
    with torch.no_grad():
        first, second = (each.without_marked_padding().paths for each in _read_both(x, y, times))
        second = second.with_points(second.points.to(first.points.device))
        pooled = RaggedPaths.concatenate([first, second])

        # Whatever is fitted to the pooled paths sees them sorted. So not even rounding or a tie can depend on a label.
        contents = [path.tobytes() for path in pooled.arrays()]
        ranking = torch.tensor(sorted(range(len(pooled)), key=contents.__getitem__), device="cpu")
        paths = pooled[ranking]
        if augment:
            paths = _augmented(paths, timed=times is not None)
        lift = _default_lift(paths) if static_kernel is None else static_kernel
        gram = blocks.gram(paths[ranking.argsort()], None, KernelSpec(lift, order, normalize=True))
    return _permutation_test(gram.cpu().numpy(), len(first), permutations, np.random.default_rng(seed))


def _read_both(x: PathsLike, y: PathsLike, times: TimesLike | None) -> tuple[PathData, PathData]:
    """Read y with the columns and the kind of time that x has."""
    with _blaming("x"):
        schema, first = Schema.learn(x, times)
    _check_set(first.paths, "x")
    try:
        with _blaming("y"):
            second = schema.read(y, times)
    except ValueError:
        if schema.step_names is not None:
            # A wide table may lack the last columns of the one that it follows, but not add any. So a longer y leads.
            with suppress(ValueError):
                schema, second = Schema.learn(y, times)
                _check_set(second.paths, "y")
                return schema.read(x, times), second
        raise
    _check_set(second.paths, "y")
    return first, second


@contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In {name}: {error}") from error


def _check_set(paths: RaggedPaths, name: str) -> None:
    if len(paths) < 2:
        raise ValueError(f"{name} has one path, and the test needs at least two in each set.")
    if paths.longest == 1:
        raise ValueError(f"In {name}: Every path has one point, and so no signature. Each path is (length, channels).")


def _augmented(paths: RaggedPaths, *, timed: bool) -> RaggedPaths:
    """Time, the channels, their running variations and their running covariations: four groups of equal weight."""
    points = paths.points if timed else with_clock(paths.points, paths.steps(), first=True)
    clock = _with_unit_weight(points[:, :1])
    values = _with_unit_weight(points[:, 1:])
    increments = paths.with_points(values).increments()
    groups = [clock, values, _running_sums(paths.with_points(increments.abs()))]
    channels = values.shape[-1]
    if 1 < channels <= MOST_CHANNELS_IN_PAIRS:
        left, right = torch.triu_indices(channels, channels, 1, device=values.device)
        # The product of two signed roots grows like one increment, so a single jump does not swamp the sum.
        roots = increments.sign() * increments.abs().sqrt()
        groups.append(_running_sums(paths.with_points(roots[:, left] * roots[:, right])))
    return paths.with_points(torch.cat(groups, dim=-1))


def _with_unit_weight(group: Tensor) -> Tensor:
    """`(all points, channels)`, standardised so that the channels' variances add up to 1."""
    return moments(group).standardise(group) / math.sqrt(group.shape[-1])


def _running_sums(rates: RaggedPaths) -> Tensor:
    """How far each step's rate is above the mean rate, summed along each path from 0 at its first point."""
    ends_a_step = rates.steps() > 0
    mean_rate = rates.points[ends_a_step].mean(dim=0)
    excess = torch.where(ends_a_step[:, None], rates.points - mean_rate, 0.0)
    totals = excess.cumsum(dim=0)
    sums = totals - totals[rates.starts][rates.owners()]
    varies = sums.abs().amax(dim=0) > SMALLEST_VARIATION
    return _with_unit_weight(sums.where(varies, 0.0))


def _default_lift(paths: RaggedPaths) -> ScaleKernel:
    rbf = RBFKernel().to(paths.points).initialize(lengthscale=1.0)
    sample = paths[_typical_positions(paths)].padded().points
    amplitude = starting_amplitude(sample, rbf, order=AMPLITUDE_ORDER, log_norm=LOG_NORM)
    return ScaleKernel(rbf).to(paths.points).initialize(outputscale=amplitude)


def _typical_positions(paths: RaggedPaths) -> Tensor:
    """A few paths, evenly spaced in the middle half by total variation. The largest would be slow to solve."""
    variations = paths.sums(paths.increments().norm(dim=-1).cpu())  # on a card, sums would round at random
    ranking = variations.argsort(stable=True)
    if variations.any():
        ranking = ranking[variations[ranking] > 0]  # a path that never moves says nothing of the amplitude
    quarter = len(ranking) // 4
    middle = ranking[quarter : len(ranking) - quarter]
    return middle[:: math.ceil(len(middle) / AMPLITUDE_SAMPLE)]


def _permutation_test(gram: np.ndarray, n: int, permutations: int, rng: np.random.Generator) -> MMDResult:
    """Compare the split into the first n paths and the rest with random splits. The Gram's diagonal is overwritten."""
    m = len(gram) - n
    np.fill_diagonal(gram, 0)
    row_sums = gram.sum(axis=1)

    def squared_mmd(in_x: np.ndarray) -> np.ndarray:
        within_x = np.vecdot(in_x @ gram, in_x)
        between = in_x @ row_sums - within_x
        within_y = row_sums.sum() - within_x - 2 * between
        return unbiased_mmd(within_x, between, within_y, n, m)

    true_split = (np.arange(n + m) < n).astype(float)
    statistic = float(squared_mmd(true_split))
    threshold = statistic - TIE_TOLERANCE * np.abs(gram).mean()  # ties count, however they were rounded
    as_large = 0
    for done in range(0, permutations, SPLITS_AT_ONCE):
        count = min(SPLITS_AT_ONCE, permutations - done)
        # The paths with the n least keys make a random split, several times faster than a shuffle does.
        keys = rng.random((count, n + m))
        splits = (keys < np.partition(keys, n, axis=1)[:, n, None]).astype(float)
        as_large += int((squared_mmd(splits) >= threshold).sum())
    return MMDResult(statistic, (1 + as_large) / (1 + permutations))
