"""Proof that paths are windows of one series, in order, although each was jittered or rounded after being cut.

No run of steps is then equal. But the series' own noise, which third differences lay bare, recurs one stride earlier in
the next window. A shape that merely moves from path to path is no proof: it is smooth or a tone, and so
predictable, or it is flat at most points, or it comes round again in other paths.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.spatial.distance import cdist

from gpsig.data.overlaps import NO_OVERLAPS, Overlaps
from gpsig.data.ragged import RaggedPaths

DIFFERENCES = 3
LEAST_SHARED = 5  # differences, in an overlap
FEWEST_PATHS = 8  # among fewer, most may be nearest to the next by chance
GUESSING_PATHS = 32  # the first, from which a stride is guessed
TRIED_PATHS = 128  # the first, on which a stride must be proved
GAP = 0.4  # the mismatch with the next window, over what chance gives
LEAST_SURPRISE = 0.3  # of the differences, that the two before leave unexplained; about 0.5 for white noise
LINK_GAP = 0.8  # the same for one pair, once the stride is proved; a pair beyond it is from two series
MOST_STRIDES = 4  # between one window and the next, where some were dropped


def find_strided_overlaps(paths: RaggedPaths) -> Overlaps:
    """The pairs of consecutive paths that overlap, if any one channel proves a stride."""
    length = int(paths.lengths.min())
    if len(paths) < FEWEST_PATHS or length <= DIFFERENCES + LEAST_SHARED:
        return NO_OVERLAPS
    starts = paths.starts.numpy()[:, None]

    def noise_of(values: np.ndarray, count: int) -> np.ndarray:
        return np.diff(values[starts[:count] + np.arange(length)].astype(np.float64), DIFFERENCES)

    for values in paths.points.numpy(force=True).T:
        tried = noise_of(values, TRIED_PATHS)
        stride = _likeliest_stride(tried)
        if stride > 0 and _is_proved(tried, stride):
            return _links(noise_of(values, len(paths)), stride)
    return NO_OVERLAPS


def _likeliest_stride(noise: np.ndarray) -> int:
    """Where in a path the next one's start is typically nearest. That is 0 for paths that are alike as they stand."""
    runs = _scaled(sliding_window_view(noise[:GUESSING_PATHS], LEAST_SHARED, axis=1))
    mismatches = abs(runs[:-1] - runs[1:, :1]).mean(-1)
    return int(np.median(mismatches, axis=0).argmin())


def _is_proved(noise: np.ndarray, stride: int) -> bool:
    tails, heads = _shared_parts(noise, stride)
    agrees_at_most_points = np.median(abs(tails[:-1] - heads[1:])) < GAP * np.median(abs(tails))
    if not agrees_at_most_points or _is_predictable(tails):
        return False
    distances = cdist(tails[:-1], heads[1:], "cityblock")
    to_next = distances.diagonal().copy()
    np.fill_diagonal(distances, np.inf)
    return bool(np.mean(to_next < GAP * distances.min(1)) > 1 / 2)


def _is_predictable(noise: np.ndarray) -> bool:
    triples = sliding_window_view(noise, 3, axis=1).reshape(-1, 3)
    before = triples[:, :2]
    latest = triples[:, 2]
    surprises = latest - before @ np.linalg.lstsq(before, latest)[0]
    is_smooth = np.mean(before[:, 1] * latest < 0) <= 1 / 2  # differences of noise tend to alternate
    return bool(is_smooth or surprises.std() <= LEAST_SURPRISE * latest.std())


def _links(noise: np.ndarray, stride: int) -> Overlaps:
    """Each path and the next, at the fewest strides at which they agree."""
    shifts = np.zeros(len(noise) - 1, dtype=np.int64)
    for shift in range(stride, noise.shape[1] - LEAST_SHARED + 1, stride)[:MOST_STRIDES]:
        tails, heads = _shared_parts(noise, shift)
        agrees = abs(tails[:-1] - heads[1:]).sum(1) < LINK_GAP * abs(tails[:-1]).sum(1)
        shifts[agrees & (shifts == 0)] = shift
    earlier = np.flatnonzero(shifts)
    return Overlaps(earlier, earlier + 1, shifts[earlier])


def _shared_parts(noise: np.ndarray, shift: int) -> tuple[np.ndarray, np.ndarray]:
    """What each path would share with a later one, and with an earlier one."""
    return _scaled(noise[:, shift:]), _scaled(noise[:, :-shift])


def _scaled(runs: np.ndarray) -> np.ndarray:
    """With a mean size of 1, since each window may have been standardised."""
    sizes = abs(runs).mean(-1, keepdims=True)
    return runs / np.where(sizes > 0, sizes, 1)
