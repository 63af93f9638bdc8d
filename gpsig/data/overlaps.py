"""Proof that paths were cut from one series, as sliding windows and prefixes are.

Each point gets a symbol for the ratio of the two steps that lead to it, which re-basing or standardising a window does
not change. Equal runs of rare symbols suggest an overlap. Coarse data has equal runs by chance, so a suggestion must
hold over the rest of the overlap too, and runs count only at a length at which nearly all their suggestions do.
"""

from typing import NamedTuple

import numpy as np

from gpsig.data.copies import each_path, first_occurrences
from gpsig.data.ragged import RaggedPaths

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


class Overlaps(NamedTuple):
    """Pairs of paths. Point `t` of path `later` is point `t + shift` of path `earlier`, and `shift` is at least 0."""

    earlier: np.ndarray
    later: np.ndarray
    shift: np.ndarray

    def at(self, index: np.ndarray | slice) -> "Overlaps":
        return Overlaps(*(part[index] for part in self))

    def and_also(self, others: "Overlaps") -> "Overlaps":
        return Overlaps(*map(np.concatenate, zip(self, others, strict=True)))


NO_OVERLAPS = Overlaps(*np.zeros((3, 0), dtype=np.int64))


def find_overlaps(paths: RaggedPaths) -> Overlaps:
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


def find_continuations(paths: RaggedPaths, shift: int) -> Overlaps:
    """The pairs in which one path alone begins with the very values that another ends with. That is no proof."""
    each = each_path(paths)
    keys = first_occurrences([path[shift:].tobytes() for path in each] + [path[:-shift].tobytes() for path in each])
    later = np.flatnonzero((keys[len(each) :] < len(each)) & (np.bincount(keys)[keys[len(each) :]] == 2))
    return Overlaps(keys[len(each) + later], later, np.full(len(later), shift))


class _Text:
    """Paths as symbols.

    Attributes:
        channels: The symbols of each channel that differs between paths, the most varied first.
        bits: How surprising each symbol of that first channel is.
    """

    def __init__(self, paths: RaggedPaths) -> None:
        self.lengths = paths.lengths.numpy()
        self.starts = paths.starts.numpy()
        self.steps = paths.steps().numpy(force=True)
        self.owners = paths.owners().numpy(force=True)
        # A clock or a set-point that all paths share says nothing about any of them.
        in_longest = self.starts[self.lengths.argmax()] + self.steps
        each = (_symbols(values, self.steps) for values in paths.points.numpy(force=True).T)
        self.channels = [symbols for symbols in each if (symbols != symbols[in_longest]).any()]
        self.channels.sort(key=lambda symbols: -_bits(symbols).sum())
        if self.channels:
            self.bits = _bits(self.channels[0])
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
