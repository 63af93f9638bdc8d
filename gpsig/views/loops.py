"""The compiled loops that compare a series with patterns, and pool their responses over a few windows.

A *snippet* is `TAPS` evenly spaced means of a series. A *bank* holds the patterns of one time scale.
"""

from typing import NamedTuple

import numpy as np

from gpsig.runtime.compiling import helper

TAPS = 9
GROUP_SIZE = 8  # shapes that compete to be the closest to a snippet
RAMP = 0.1  # a count rises from this far below its threshold to this far above, so that rounding cannot flip it
LOSING_MARGIN = 0.25  # a shape that is this much further than its group's closest has no share in the win
LEAST_SPREAD = 1e-6  # of a standardised channel; a series with less has no shape but rounding

COUNTS, ENERGY, PEAKS, CLOSENESS, WINS = range(5)


class Banks(NamedTuple):
    """The patterns of one view. The first axis of each array is the bank."""

    dilations: np.ndarray  # the steps between two taps
    blurs: np.ndarray  # the steps that each tap averages
    strides: np.ndarray  # the steps between two snippets
    channels: np.ndarray  # (banks, read), those of the series that a bank reads
    flat_variances: np.ndarray  # (banks, read); for shapes, a snippet with less variance counts as flat
    filters: np.ndarray  # (banks, read, TAPS + 1, patterns); the last entry weighs a shape's sum of squares
    offsets: np.ndarray  # (banks, patterns), added to the responses
    thresholds: np.ndarray  # (banks, thresholds, patterns), for counts


class Series(NamedTuple):
    """Evenly spaced series end to end, and how a view sees them."""

    points: np.ndarray  # (all points, channels)
    starts: np.ndarray  # (n,), where each series begins
    lengths: np.ndarray  # (n,)
    of_shape: bool  # whether each channel loses its own level and spread
    of_slopes: bool  # whether the changes from step to step stand in for the values
    margin: int  # the steps by which a snippet may reach beyond either end
    totals: np.ndarray  # (channels, longest + 2 * margin + 1) of scratch


def cut_snippets(series: Series, banks: Banks, centres: np.ndarray, snippets: np.ndarray) -> None:
    """Fill `(banks, n, count, read, TAPS)` with those around the `(banks, n, count)` steps."""
    for path in range(len(series.lengths)):
        _accumulate(series, path)
        for bank in range(len(centres)):
            for number in range(centres.shape[2]):
                for read, channel in enumerate(banks.channels[bank]):
                    centre = series.margin + centres[bank, path, number]
                    taps = snippets[bank, path, number, read]
                    _read_taps(series.totals[channel], centre, banks.dilations[bank], banks.blurs[bank], taps)


def pool(series: Series, banks: Banks, statistic: int, scratch: np.ndarray, pooled: np.ndarray) -> None:
    """Fill `(n, banks, windows, features)`, which starts at 0, or at minus infinity for maxima.

    A snippet stands for its stride's steps, and counts in every window that those overlap. `scratch` is
    `(4, patterns)`.
    """
    windows = pooled.shape[2]
    responses = scratch[0]
    for path, length in enumerate(series.lengths):
        _accumulate(series, path)
        for bank, stride in enumerate(banks.strides):
            for step in range(0, length, stride):
                _respond(series, banks, bank, step, statistic >= CLOSENESS, scratch[1], responses)
                if statistic == WINS:
                    _share_wins(responses, scratch[2], scratch[3])
                # Counted in steps times windows, every edge is a whole number, and a window is `length` wide.
                start = step * windows
                end = min(step + stride, length) * windows
                for window in range(start // length, (end - 1) // length + 1):
                    weight = (min(end, (window + 1) * length) - max(start, window * length)) / length
                    total = pooled[path, bank, window]
                    if statistic == COUNTS:
                        for level, thresholds in enumerate(banks.thresholds[bank]):
                            _add_counts(responses, thresholds, weight / RAMP, total[level * len(responses) :])
                    elif statistic in (ENERGY, WINS):
                        _add_sizes(scratch[2] if statistic == WINS else responses, weight, total)
                    else:
                        _raise_maxima(responses, total)


@helper
def _accumulate(series: Series, path: int) -> None:
    """Fill `totals` with the running sums of one series, whose first and last value are held through the margins."""
    length = series.lengths[path]
    for channel, totals in enumerate(series.totals):
        values = series.points[series.starts[path] : series.starts[path] + length, channel]
        level = 0.0
        gain = 1.0
        if series.of_shape:
            level = values.mean()
            gain = 1 / np.sqrt(values.var() + LEAST_SPREAD**2)
        totals[0] = 0
        for position in range(length + 2 * series.margin):
            step = min(max(position - series.margin, 1 if series.of_slopes else 0), length - 1)
            origin = values[max(step - 1, 0)] if series.of_slopes else level
            totals[position + 1] = totals[position] + gain * (values[step] - origin)


@helper(inline="always")
def _read_taps(totals: np.ndarray, centre: int, dilation: int, blur: int, taps: np.ndarray) -> None:
    first = centre - TAPS // 2 * dilation - blur // 2
    share = 1 / blur
    for tap in range(TAPS):
        start = np.uint64(first + tap * dilation)
        taps[tap] = (totals[start + np.uint64(blur)] - totals[start]) * share


@helper(inline="always")
def _respond(
    series: Series, banks: Banks, bank: int, step: int, as_shape: bool, taps: np.ndarray, responses: np.ndarray
) -> None:
    """Each filter's output at one snippet, or minus its mean squared distance to each shape."""
    for pattern in range(len(responses)):
        responses[pattern] = banks.offsets[bank, pattern]
    for read, channel in enumerate(banks.channels[bank]):
        _read_taps(series.totals[channel], series.margin + step, banks.dilations[bank], banks.blurs[bank], taps)
        squares = _to_shape(taps, banks.flat_variances[bank, read]) if as_shape else 0.0
        # As a tuple, the taps stay in registers while the loop over the patterns is vectorised.
        held = (taps[0], taps[1], taps[2], taps[3], taps[4], taps[5], taps[6], taps[7], taps[8], squares)
        filters = banks.filters[bank, read]
        for pattern in range(len(responses)):
            total = responses[pattern]
            for tap in range(TAPS + 1):
                total += held[tap] * filters[tap, pattern]
            responses[pattern] = total


@helper(inline="always")
def _to_shape(taps: np.ndarray, flat_variance: float) -> float:
    """Take out a snippet's level and size, and return its sum of squares. A flat one stays flat."""
    mean = 0.0
    for tap in range(TAPS):
        mean += taps[tap] * (1 / TAPS)
    squares = 0.0
    for tap in range(TAPS):
        taps[tap] -= mean
        squares += taps[tap] ** 2
    gain = 1 / np.sqrt(squares * (1 / TAPS) + flat_variance)
    for tap in range(TAPS):
        taps[tap] *= gain
    return squares * gain**2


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
