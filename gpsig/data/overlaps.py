"""Proof that paths were cut from one series, as sliding windows and prefixes are.

Equal runs prove it of exact windows, and a stride of jittered ones. Neither counts if the paths are one shape.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.polynomial import Polynomial
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from gpsig.data.arrays import first_occurrences
from gpsig.data.paths import RaggedPaths

# Runs
SYMBOLS = 2**16  # far finer than chance, and far coarser than float32's rounding
BIN_SHIFT = 0.382  # keeps the ratios of small integers away from the edges of their bins
FLAT = SYMBOLS + 1  # the symbol of two steps of 0, and of a path's first two points
SPARE_BITS = 4  # in the shortest runs, beyond those that tell all the points apart
RUN_GROWTH = (1, 2, 4)  # the runs that are tried, as multiples of the shortest
CONFIRMING_BITS = 12  # that an overlap must hold beyond a run's
MOST_MISMATCHES = 0.2  # of an overlap's symbols; a gap at a window's end is filled differently in its neighbour
LEAST_CONFIRMED = 0.9  # of the suggestions
TRIED_SUGGESTIONS = 256
POINTS_AT_ONCE = 2**20
HASH_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2⁶⁴

# Strides
DIFFERENCES = 3
LEAST_SHARED = 5  # differences, in an overlap
FEWEST_PATHS = 8  # among fewer, most may be nearest to the next by chance
GUESSING_PATHS = 32  # the first, from which a stride is guessed
TRIED_PATHS = 128  # the first, on which a stride must be proved
STRIDE_GAP = 0.4  # the mismatch with the next window, over what chance gives
LEAST_SURPRISE = 0.3  # of the differences, that the two before leave unexplained; about 0.5 for white noise
LINK_GAP = 0.8  # as STRIDE_GAP, for one pair, once the stride is proved; a pair beyond it is from two series
MOST_STRIDES = 4  # between one window and the next, where some were dropped

# Shapes
TRIED_SERIES = 16  # of which most must be more than a shape
TRIED_WINDOWS = 256  # of each
MOST_TURNS = 4  # of a shape or its slope, such as two pulses have
POINTS_FOR_EACH_TURN = 6  # a shape has at least so many, and noise has about 1.5
LAGS = (1, 4)  # over which slopes are taken. The longer shows turns that rounding hides in the shorter
NOISY_TURNS = 0.4  # for each third difference; noise has about 0.75
RESOLUTION = 1e-5  # of a series' spread; smaller changes may be float32's rounding
SLOPE_ROUNDING = 1.5  # units; rounding turns a slope back by at most one
THIRD_ROUNDING = 4  # units, by which it may change a third difference
TONE_ROUNDING = 1.4  # the most that the rule of a tone leaves unexplained, over what rounding alone would
TONE_MISFIT = 0.5  # and over its spread about a straight line
FEWEST_IN_TONE = 16  # steps, or its rule would fit anything
REST = 0.05  # of the usual distance from the start, within which a series is still at rest
FEWEST_AT_REST = 4  # points


class Overlaps(NamedTuple):
    """Pairs of paths. Point `t` of path `later` is point `t + shift` of path `earlier`, and `shift` is at least 0."""

    earlier: np.ndarray
    later: np.ndarray
    shift: np.ndarray

    def at(self, index: np.ndarray | slice) -> "Overlaps":
        return Overlaps(*(part[index] for part in self))

    def and_also(self, others: "Overlaps") -> "Overlaps":
        return Overlaps(*map(np.concatenate, zip(self, others, strict=True)))

    def families(self, count: int) -> np.ndarray:
        """For each of so many paths, a number that it shares with all that the pairs lead to."""
        graph = coo_array((np.ones(len(self.shift)), (self.earlier, self.later)), shape=(count, count))
        return connected_components(graph, directed=False)[1].astype(np.int64)

    def offsets(self, count: int) -> np.ndarray:
        """Where each path starts in its series, counted from the start of its family's first path."""
        neighbours: list[list[tuple[int, int]]] = [[] for _ in range(count)]
        for earlier, later, shift in zip(*(part.tolist() for part in self), strict=True):
            neighbours[earlier].append((later, shift))
            neighbours[later].append((earlier, -shift))
        offsets: dict[int, int] = {}
        for root in range(count):
            reached = [(root, 0)]
            while reached:
                path, offset = reached.pop()
                if path not in offsets:
                    offsets[path] = offset
                    reached += [(other, offset + shift) for other, shift in neighbours[path]]
        return np.array([offsets[path] for path in range(count)])


NO_OVERLAPS = Overlaps(*np.zeros((3, 0), dtype=np.int64))


def find_overlaps(paths: RaggedPaths) -> Overlaps:
    """The pairs that equal runs prove, and those that a stride proves if the runs have missed most of them."""
    found = _overlaps_of_runs(paths)
    strided = _overlaps_at_stride(paths)
    missed = strided.at(~np.isin(strided.earlier, found.earlier))
    if len(missed.shift) > len(strided.shift) / 2:
        found = found.and_also(missed)
    return found.at(found.shift == 0) if found.shift.any() and _are_designed(paths, found) else found


# Runs. Each point gets a symbol for the ratio of the two steps that lead to it, which re-basing or standardising a
# window does not change. Equal runs of rare symbols suggest an overlap. Coarse data has equal runs by chance, so a
# suggestion must hold over the rest of the overlap too, and runs count only at a length at which nearly all do.


def _overlaps_of_runs(paths: RaggedPaths) -> Overlaps:
    """Enough overlapping pairs to connect all the paths that were cut from one series."""
    text = _Text(paths)
    if not text.channels:
        return NO_OVERLAPS
    shortest = int(np.log2(len(paths.points))) + SPARE_BITS
    for growth in RUN_GROWTH:
        needed_bits = growth * shortest + CONFIRMING_BITS
        suggested = text.matching_runs(growth * shortest)
        suggested = suggested.at(text.bits_in(suggested) >= needed_bits)
        count = len(suggested.shift)
        if count == 0:
            break
        tried = suggested.at(slice(None, None, max(1, count // TRIED_SUGGESTIONS)))
        if text.confirms(tried, needed_bits).mean() >= LEAST_CONFIRMED:
            return suggested.at(text.confirms(suggested, needed_bits))
    return NO_OVERLAPS


class _Text:
    """Paths as symbols."""

    def __init__(self, paths: RaggedPaths) -> None:
        self.lengths = paths.lengths.numpy()
        self.starts = paths.starts.numpy()
        self.steps = paths.steps().numpy(force=True)
        self.owners = paths.owners().numpy(force=True)
        # A clock or a set-point that all paths share says nothing about any of them.
        in_longest = self.starts[self.lengths.argmax()] + self.steps
        each = (_symbols(values, self.steps) for values in paths.points.numpy(force=True).T)
        self.channels = [symbols for symbols in each if (symbols != symbols[in_longest]).any()]
        self.channels.sort(key=lambda symbols: -_bits(symbols).sum())  # the most varied first
        if self.channels:
            self.bits = _bits(self.channels[0])  # how surprising each of its symbols is
            self.bits_before = np.concatenate([[0], self.bits.cumsum()])

    def matching_runs(self, bits: int) -> Overlaps:
        """Suggestions from the shortest runs that hold so many bits. Each is paired with just its next occurrence."""
        begins = np.flatnonzero(self.bits)
        ends = np.searchsorted(self.bits_before, self.bits_before[begins] + bits)
        is_whole = ends <= (self.starts + self.lengths)[self.owners[begins]]
        begins = begins[is_whole]
        hashes = _hashes(self.channels[0], begins, ends[is_whole])
        order = hashes.argsort(kind="stable")
        begins = begins[order]
        hashes = hashes[order]

        # A run that recurs within one path is a cycle, which marks no place.
        is_repeat = hashes[1:] == hashes[:-1]
        cycles = hashes[1:][is_repeat & (np.diff(self.owners[begins]) == 0)]
        is_kept = np.isin(hashes, np.setdiff1d(hashes[1:][is_repeat], cycles))
        begins = begins[is_kept]
        hashes = hashes[is_kept]

        begins = begins[np.lexsort([-self.steps[begins], hashes])]
        is_repeat = hashes[1:] == hashes[:-1]
        first = begins[:-1][is_repeat]
        second = begins[1:][is_repeat]
        found = Overlaps(self.owners[first], self.owners[second], self.steps[first] - self.steps[second])
        _, distinct = np.unique(found.earlier * len(self.lengths) + found.later, return_index=True)
        return found.at(distinct)

    def bits_in(self, overlaps: Overlaps) -> np.ndarray:
        begins = self.starts[overlaps.later]
        return self.bits_before[begins + self._sizes(overlaps)] - self.bits_before[begins]

    def confirms(self, overlaps: Overlaps, needed_bits: int) -> np.ndarray:
        """Whether each pair agrees in so many bits, and in nearly all the symbols of every channel."""
        batches = self._sizes(overlaps).cumsum() // POINTS_AT_ONCE
        parts = np.split(np.arange(len(batches)), np.flatnonzero(np.diff(batches)) + 1)
        return np.concatenate([self._confirms_at_once(overlaps.at(part), needed_bits) for part in parts])

    def _confirms_at_once(self, overlaps: Overlaps, needed_bits: int) -> np.ndarray:
        sizes = self._sizes(overlaps) - 2  # the later path's first two points have no symbol
        bounds = sizes.cumsum() - sizes
        steps = np.arange(sizes.sum()) - bounds.repeat(sizes) + 2
        in_earlier = (self.starts[overlaps.earlier] + overlaps.shift).repeat(sizes) + steps
        in_later = self.starts[overlaps.later].repeat(sizes) + steps

        agrees = self.channels[0][in_earlier] == self.channels[0][in_later]
        is_confirmed = np.add.reduceat(self.bits[in_later] * agrees, bounds) >= needed_bits
        for symbols in self.channels:
            first = symbols[in_earlier]
            second = symbols[in_later]
            mismatches = np.add.reduceat(first != second, bounds)
            varying = np.add.reduceat((first != FLAT) | (second != FLAT), bounds)
            is_confirmed &= mismatches <= MOST_MISMATCHES * varying
        return is_confirmed

    def _sizes(self, overlaps: Overlaps) -> np.ndarray:
        return np.minimum(self.lengths[overlaps.earlier] - overlaps.shift, self.lengths[overlaps.later])


def _symbols(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """For each point of one channel, the direction of the vector of the two changes that lead to it."""
    change = np.diff(values.astype(np.float64), prepend=0) + 0.0  # -0.0 would point the other way
    before = np.roll(change, 1)
    turns = np.arctan2(change, before) / (2 * np.pi) + 0.5
    symbols = (turns * SYMBOLS + BIN_SHIFT).astype(np.int32)
    symbols[(steps < 2) | ((change == 0) & (before == 0))] = FLAT
    return symbols


def _bits(symbols: np.ndarray) -> np.ndarray:
    """Each symbol's surprisal, in whole bits. A flat stretch has none, nor has a ramp after its start."""
    is_news = (symbols != FLAT) & (symbols != np.roll(symbols, 1))
    counts = np.bincount(symbols, minlength=FLAT + 1)
    surprisal = np.log2(len(symbols) / counts.clip(min=1)).round().astype(np.int64)
    return surprisal[symbols] * is_news


def _hashes(symbols: np.ndarray, begins: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """A polynomial hash of each `symbols[begin:end]`, modulo 2⁶⁴."""
    powers = np.full(len(symbols), HASH_BASE, dtype=np.uint64).cumprod()
    sums = np.zeros(len(symbols) + 1, dtype=np.uint64)
    np.cumsum(powers * (symbols + 1).astype(np.uint64), out=sums[1:])
    inverse_powers = np.full(len(symbols), pow(HASH_BASE, -1, 2**64), dtype=np.uint64).cumprod()
    return (sums[ends] - sums[begins]) * inverse_powers[begins]


# Strides. If windows were jittered or rounded after being cut, no run of steps is equal. But the series' own noise,
# which third differences lay bare, recurs one stride earlier in the next window. A shape that merely moves from path to
# path is no proof: it is smooth or a tone, and so predictable, or flat at most points, or it recurs in other paths.


def _overlaps_at_stride(paths: RaggedPaths) -> Overlaps:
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
            return _links_at_strides(noise_of(values, len(paths)), stride)
    return NO_OVERLAPS


def _likeliest_stride(noise: np.ndarray) -> int:
    """Where in a path the next one's start is typically nearest. That is 0 for paths that are alike as they stand."""
    runs = _scaled(sliding_window_view(noise[:GUESSING_PATHS], LEAST_SHARED, axis=1))
    mismatches = abs(runs[:-1] - runs[1:, :1]).mean(-1)
    return int(np.median(mismatches, axis=0).argmin())


def _is_proved(noise: np.ndarray, stride: int) -> bool:
    tails, heads = _shared_parts(noise, stride)
    agrees_at_most_points = np.median(abs(tails[:-1] - heads[1:])) < STRIDE_GAP * np.median(abs(tails))
    if not agrees_at_most_points or _is_predictable(tails):
        return False
    distances = cdist(tails[:-1], heads[1:], "cityblock")
    to_next = distances.diagonal().copy()
    np.fill_diagonal(distances, np.inf)
    return bool(np.mean(to_next < STRIDE_GAP * distances.min(1)) > 1 / 2)


def _is_predictable(noise: np.ndarray) -> bool:
    triples = sliding_window_view(noise, 3, axis=1).reshape(-1, 3)
    before = triples[:, :2]
    latest = triples[:, 2]
    surprises = latest - before @ np.linalg.lstsq(before, latest)[0]
    is_smooth = np.mean(before[:, 1] * latest < 0) <= 1 / 2  # differences of noise tend to alternate
    return bool(is_smooth or surprises.std() <= LEAST_SURPRISE * latest.std())


def _links_at_strides(noise: np.ndarray, stride: int) -> Overlaps:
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


# Shapes. In a designed experiment, a step, a pulse or a tone at several onsets overlaps exactly as windows do. But a
# series goes on bringing news, which its windows share, and a shape brings none: it seldom turns, or is a tone, or most
# paths hold it from its start.


def _are_designed(paths: RaggedPaths, overlaps: Overlaps) -> bool:
    """Whether most of the paths that overlap at a shift are mere runs of one shape or another."""
    # Of a coarse series only short pieces are proved, and each of those may be as simple as a shape.
    guessed = _continuations(paths, int(overlaps.shift[overlaps.shift > 0].min()))
    links = overlaps.and_also(guessed)
    families = links.families(len(paths))
    offsets = links.offsets(len(paths))
    shifted = np.sort(families[overlaps.later[overlaps.shift > 0]])
    tried, votes = np.unique(shifted[np.linspace(0, len(shifted) - 1, TRIED_SERIES).astype(int)], return_counts=True)
    are_shapes = []
    for family in tried:
        members = np.flatnonzero(families == family)
        members = members[np.unique(offsets[members], return_index=True)[1][:TRIED_WINDOWS]]
        windows = [window.astype(np.float64) for window in paths[torch.from_numpy(members)].arrays()]
        are_shapes.append(_is_one_shape(windows, offsets[members]))
    return bool(np.average(are_shapes, weights=votes) > 1 / 2)


def _continuations(paths: RaggedPaths, shift: int) -> Overlaps:
    """The pairs in which one path alone begins with the very values that another ends with. That is no proof."""
    each = paths.arrays()
    keys = first_occurrences([path[shift:].tobytes() for path in each] + [path[:-shift].tobytes() for path in each])
    later = np.flatnonzero((keys[len(each) :] < len(each)) & (np.bincount(keys)[keys[len(each) :]] == 2))
    return Overlaps(keys[len(each) + later], later, np.full(len(later), shift))


def _is_one_shape(windows: list[np.ndarray], offsets: np.ndarray) -> bool:
    """Whether overlapping `(length, channels)` paths, which start at these rising offsets, show nothing but a shape."""
    offsets = offsets - offsets[0]
    shortest = min(map(len, windows))
    # A clock or a set-point that all paths share is no part of the series.
    differs = np.any([window[:shortest] != windows[0][:shortest] for window in windows], axis=(0, 1))
    usual_start = int(np.median(offsets))
    for series in _joined(windows, offsets).T[differs]:
        resolution = RESOLUTION * np.quantile(abs(series - np.median(series)), 0.9)
        unit = _unit(series, resolution)
        starts_at_rest = usual_start < shortest and _rests(series, usual_start + FEWEST_AT_REST)
        if not (starts_at_rest or _seldom_turns(series, resolution, unit) or _is_tone(series, unit)):
            return False
    return True


def _joined(windows: list[np.ndarray], offsets: np.ndarray) -> np.ndarray:
    """The series, in the first window's units, since each may have been standardised."""
    series = windows[0]
    for window, offset in zip(windows, offsets.tolist(), strict=True):
        known = series[offset:]
        if 0 < len(known) < len(window):
            shared = window[: len(known)]
            sizes = np.ptp(known, axis=0), np.ptp(shared, axis=0)
            scale = np.divide(*sizes, out=np.ones(window.shape[1]), where=np.minimum(*sizes) > 0)
            news = (window[len(known) :] - np.median(shared, axis=0)) * scale + np.median(known, axis=0)
            series = np.concatenate([series, news])
    return series


def _unit(series: np.ndarray, resolution: float) -> float:
    """That to which the values may have been rounded."""
    gaps = np.concatenate([np.diff(np.sort(values)) for values in (series, np.diff(series))])
    return float(gaps[gaps > resolution].min(initial=np.inf))


def _rests(series: np.ndarray, points: int) -> bool:
    return bool(np.ptp(series[:points]) <= REST * np.quantile(abs(series - series[0]), 0.9))


def _seldom_turns(series: np.ndarray, resolution: float, unit: float) -> bool:
    """Rounding adds no turn to the values. Slopes show those of a trend, and third differences a faint noise."""
    most = min(MOST_TURNS, len(series) // POINTS_FOR_EACH_TURN)
    third = np.diff(series, 3)
    signs = np.sign(third) * (abs(third) > THIRD_ROUNDING * unit)
    return (
        _turns_at_most(series, most, resolution)
        and all(_turns_at_most(series[lag:] - series[:-lag], most, SLOPE_ROUNDING * unit) for lag in LAGS)
        and bool(np.mean(signs[1:] * signs[:-1] < 0) <= NOISY_TURNS)
    )


def _turns_at_most(values: np.ndarray, most: int, tolerance: float) -> bool:
    """Whether so many turns are enough, if a step back within the tolerance is none."""
    for rest in (values, -values):
        for _ in range(most + 1):
            falls = np.flatnonzero(np.maximum.accumulate(rest) - rest > tolerance)
            if len(falls) == 0:
                return True
            rest = -rest[falls[0] :]
    return False


def _is_tone(series: np.ndarray, unit: float) -> bool:
    """A tone, even one that fades or drifts, is a sum of its values one and two lags before, at any lag."""
    moving = np.flatnonzero(abs(np.diff(series)) >= unit / 2)
    if len(moving) < FEWEST_IN_TONE:
        return False
    series = series[moving[0] + 1 : moving[-1] + 1] - np.median(series)
    lag = len(series) // 4
    latest = series[2 * lag :]
    earlier = np.stack([series[lag:-lag], series[: -2 * lag], np.ones(len(latest)), np.arange(len(latest))], axis=1)
    rule = np.linalg.lstsq(earlier, latest)[0]
    rounding = unit * np.sqrt((1 + rule[:2] @ rule[:2]) / 12)
    steps = np.arange(len(series))
    spread = (series - Polynomial.fit(steps, series, 1)(steps)).std()
    return bool((latest - earlier @ rule).std() <= min(TONE_ROUNDING * rounding, TONE_MISFIT * spread))
