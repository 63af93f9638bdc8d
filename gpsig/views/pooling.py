"""A bank's responses along each series, pooled over a few equal windows."""

from __future__ import annotations

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpsig.data.padded import PaddedPaths
from gpsig.runtime.compiling import compiled
from gpsig.views import loops
from gpsig.views.patterns import Bank, Patterns
from gpsig.views.series import slopes

SNIPPETS_AT_ONCE = 2048  # so that their responses stay in cache, however long a series is


class Statistic(IntEnum):
    """What is kept of a pattern's responses in a window."""

    COUNT = loops.COUNT  # how often they exceed each of its thresholds
    ENERGY = loops.ENERGY  # their mean absolute value
    MAXIMUM = loops.MAXIMUM
    WINS = loops.WINS  # how often it is the closest shape of its group


class Pooled(NamedTuple):
    """One statistic of the responses to one set of patterns."""

    patterns: Patterns
    statistic: Statistic


def pool(bank: Bank, series: PaddedPaths, wanted: Mapping[Pooled, int]) -> dict[Pooled, Tensor]:
    """`(n, windows, features)` for each statistic, over the number of windows that `wanted` gives for it.

    There is a feature for each pattern or, for counts, for each threshold and pattern.
    """
    series = series.with_points(series.points[..., bank.channels])
    results = {pooled: _empty(bank, pooled.statistic, len(series), windows) for pooled, windows in wanted.items()}
    for patterns in {pooled.patterns for pooled in wanted}:
        own_results = {pooled.statistic: result for pooled, result in results.items() if pooled.patterns is patterns}
        snippets = bank.snippets(slopes(series) if patterns is Patterns.SLOPES else series)
        _pool_set(bank, patterns, snippets, series.lengths.contiguous().numpy(), own_results)
    return {pooled: torch.from_numpy(result) for pooled, result in results.items()}


def _empty(bank: Bank, statistic: Statistic, paths: int, windows: int) -> np.ndarray:
    _, thresholds, patterns = bank.thresholds.shape
    features = thresholds * patterns if statistic is Statistic.COUNT else patterns
    return np.full((paths, windows, features), -np.inf if statistic is Statistic.MAXIMUM else 0.0)


def _pool_set(
    bank: Bank, patterns: Patterns, snippets: Tensor, lengths: np.ndarray, results: dict[Statistic, np.ndarray]
) -> None:
    """Fill the statistics of one set of patterns, from a few short series or a part of a long one at a time."""
    pool_block = compiled(loops.pool_block)
    thresholds = bank.thresholds[min(patterns, Patterns.LEVELS)].contiguous().numpy()  # shapes have none, and read none
    scratch = np.empty((2, thresholds.shape[1]))
    paths_at_once = max(1, SNIPPETS_AT_ONCE // snippets.shape[1])
    for first_path in range(0, len(lengths), paths_at_once):
        part = slice(first_path, first_path + paths_at_once)
        unpadded = snippets[part, : math.ceil(lengths[part].max() / bank.stride)]
        for number, block in enumerate(unpadded.split(SNIPPETS_AT_ONCE, dim=1)):
            responses = bank.respond(block.contiguous(), patterns).numpy()
            step = number * SNIPPETS_AT_ONCE * bank.stride
            for statistic, result in results.items():
                pool_block(
                    int(statistic), responses, thresholds, lengths[part], step, bank.stride, scratch, result[part]
                )
