"""The compiled loop that pools patterns' responses over windows, in one pass over each snippet's."""

import numpy as np

from gpsig.runtime.compiling import helper

GROUP_SIZE = 8  # shapes that compete to be the closest to a snippet
RAMP = 0.1  # a count rises from this far below its threshold to this far above, so that rounding cannot flip it
LOSING_MARGIN = 0.25  # a shape that is this much further than its group's closest has no share in the win

COUNT, ENERGY, MAXIMUM, WINS = range(4)


def pool_block(
    statistic: int,
    responses: np.ndarray,
    thresholds: np.ndarray,
    lengths: np.ndarray,
    first_step: int,
    stride: int,
    scratch: np.ndarray,
    pooled: np.ndarray,
) -> None:
    """Add a block of snippets to each window's statistic. A snippet counts in every window that it overlaps.

    Args:
        statistic: `COUNT`, `ENERGY`, `MAXIMUM` or `WINS`.
        responses: `(n, snippets, patterns)`.
        thresholds: `(thresholds, patterns)`, for counts.
        lengths: `(n,)`. Snippets past a series' length are padding.
        first_step: The step of the first snippet. Each stands for `stride` steps from its own.
        stride: The steps between two snippets.
        scratch: `(2, patterns)`.
        pooled: `(n, windows, features)`, which starts at 0, or at minus infinity for maxima.
    """
    paths, snippets, patterns = responses.shape
    windows = pooled.shape[1]
    for path in range(paths):
        length = lengths[path]
        for snippet in range(snippets):
            # Counted in steps times windows, every edge is a whole number, and a window is `length` wide.
            start = (first_step + snippet * stride) * windows
            end = min(start + stride * windows, length * windows)
            if start >= end:
                break
            own = responses[path, snippet]
            if statistic == WINS:
                _share_wins(own, scratch[0], scratch[1])
            for window in range(start // length, (end - 1) // length + 1):
                weight = (min(end, (window + 1) * length) - max(start, window * length)) / length
                total = pooled[path, window]
                if statistic == COUNT:
                    for level in range(len(thresholds)):
                        _add_counts(own, thresholds[level], weight, total[level * patterns :])
                elif statistic == MAXIMUM:
                    _raise_maxima(own, total)
                else:
                    _add_sizes(scratch[0] if statistic == WINS else own, weight, total)


@helper(inline="always")
def _add_counts(responses: np.ndarray, thresholds: np.ndarray, weight: float, total: np.ndarray) -> None:
    for pattern in range(len(responses)):
        total[pattern] += weight * min(max(responses[pattern] - thresholds[pattern], -RAMP), RAMP)


@helper(inline="always")
def _add_sizes(responses: np.ndarray, weight: float, total: np.ndarray) -> None:
    for pattern in range(len(responses)):
        total[pattern] += weight * abs(responses[pattern])


@helper(inline="always")
def _raise_maxima(responses: np.ndarray, maxima: np.ndarray) -> None:
    for pattern in range(len(responses)):
        maxima[pattern] = max(maxima[pattern], responses[pattern])


@helper(inline="always")
def _share_wins(responses: np.ndarray, shares: np.ndarray, spare: np.ndarray) -> None:
    """Divide each group's win among its closest shapes. Member m of group g is pattern `m * groups + g`."""
    groups = len(responses) // GROUP_SIZE
    for group in range(groups):
        best = responses[group]
        for member in range(1, GROUP_SIZE):
            best = max(best, responses[member * groups + group])
        for member in range(GROUP_SIZE):
            spare[member * groups + group] = best
    for pattern in range(len(responses)):
        shares[pattern] = max(0.0, responses[pattern] - spare[pattern] + LOSING_MARGIN) ** 2
    for group in range(groups):
        total = 0.0
        for member in range(GROUP_SIZE):
            total += shares[member * groups + group]
        factor = 1 / total
        for member in range(GROUP_SIZE):
            shares[member * groups + group] *= factor
