"""Which training paths are not independent of each other, and so must be held out together.

Windows of one series, prefixes and augmented copies vouch for each other. A model that is tuned or calibrated by how
well one predicts another takes their shared noise for signal.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from gpsig.data.copies import are_crowded, find_near_copies, find_originals, first_occurrences
from gpsig.data.overlaps import Overlaps, find_overlaps
from gpsig.data.ragged import RaggedPaths
from gpsig.data.strides import find_strided_overlaps

LEAST_RELATED = 0.05  # of the paths; fewer cannot mislead a fit
FEWEST_RELATED = 6  # paths; a pair or two may be equal by chance
LARGEST_FAMILY = 1 / 8  # of the paths; a larger set of copies is a kind of path, which new ones will be of too
LARGEST_IN_CLASS = 1 / 2  # of a class, likewise
LONGEST_GAP = 1 / 6  # of the paths, on each side of a window, so that most are left to predict it from
TARGET_JITTER = 0.1  # standard deviations; near-copies whose targets differ by more are replicates
BLOCKS_IN_GAP = 3  # a chain is predicted in blocks this much shorter than the gaps beside them


class Fold(NamedTuple):
    """Positions of paths, on the CPU.

    Attributes:
        removed: Those that are held out together.
        scored: The part of `removed` that has no relative outside it.
    """

    removed: Tensor
    scored: slice


@dataclass(frozen=True)
class Relatives:
    """Each path as a span of one line. Two paths are related if their spans meet.

    A group's paths share one span. Windows lie along the line as they did along their series.

    Attributes:
        spans: `(n, 2)` integers on the CPU: each span's start, and its end, which is not part of it.
    """

    spans: Tensor

    @classmethod
    def from_groups(cls, groups: Tensor) -> Relatives:
        """From an integer for each path, which is equal within a group."""
        return cls(torch.stack([groups, groups + 1], dim=1).cpu())

    @classmethod
    def of_first_groups(cls, groups: Tensor, count: int) -> Relatives | None:
        """For `count` paths, of which only the first are in these groups. None if no group holds two paths."""
        if len(groups.unique()) == len(groups):
            return None
        later = groups.max() + 1 + torch.arange(count - len(groups), device=groups.device)
        return cls.from_groups(torch.cat([groups, later]))

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: slice | Tensor) -> Relatives:
        """The relations among some of the paths."""
        return Relatives(self.spans[index.cpu() if isinstance(index, Tensor) else index])

    def in_sequence(self) -> tuple[Tensor, Tensor]:
        """The paths' positions along the line, and for each of those, how many come before its first relative."""
        order = self.spans[:, 0].argsort(stable=True)
        starts, ends = self.spans[order].T.contiguous()
        return order, torch.searchsorted(ends.cummax(0).values, starts, right=True)

    def folds(self) -> list[Fold]:
        """Folds that score each path once: a group whole, and a chain of windows in blocks with a gap on each side."""
        order, before = self.in_sequence()
        starts, ends = self.spans[order].T.contiguous()
        firsts = before.tolist()
        lasts = torch.searchsorted(starts, ends).tolist()
        folds = []
        begin = 0
        while begin < len(self):
            end = lasts[begin]
            is_whole_family = firsts[begin] == begin and max(lasts[begin:end]) == end
            if not is_whole_family:
                end = begin + max(1, (end - begin) // BLOCKS_IN_GAP)
            first = firsts[begin]
            folds.append(Fold(order[first : max(lasts[begin:end])], slice(begin - first, end - first)))
            begin = end
        return folds

    def of_each(self, positions: Tensor) -> Tensor:
        """`(positions, n)`: for each of these paths, which paths are it or a relative of it."""
        starts, ends = self.spans.T
        return (starts[positions, None] < ends) & (starts < ends[positions, None])

    def unrelated_to(self, positions: Tensor) -> Tensor:
        """`(n,)`: whether each path is neither one of these, of which there is at least one, nor a relative of one."""
        chosen = self.spans[positions]
        starts, ends = chosen[chosen[:, 0].argsort()].T.contiguous()
        begun = torch.searchsorted(starts, self.spans[:, 1].contiguous())
        return (begun == 0) | (ends.cummax(0).values[begun - 1] <= self.spans[:, 0])


def find_relatives(
    paths: RaggedPaths, targets: Tensor | None = None, *, classes: Tensor | None = None, groups: Tensor | None = None
) -> Relatives | None:
    """The relatives among training paths, in about linear time and memory, or None if the paths are independent.

    Copies stay in the training set, where k of them count as one with the noise divided by k. Those whose targets
    differ are replicates, which show the noise, and are not relatives.

    Args:
        paths: The training paths.
        targets: `(n,)` or `(n, outputs)` real targets, of which NaN are missing.
        classes: In place of targets, `(n,)` integers from 0.
        groups: What `read_groups` gave. These are then the relatives, and no others are sought.
    """
    if groups is not None:
        return Relatives.of_first_groups(groups, len(paths))
    count = len(paths)
    outcomes = _Outcomes(count, targets, classes)
    originals = find_originals(paths)
    kept = np.unique(originals)
    distinct = paths if len(kept) == count else paths[torch.from_numpy(kept)]
    lengths = paths.lengths.numpy()

    earlier, later, shift = _overlaps(distinct)
    overlaps = Overlaps(kept[earlier], kept[later], shift)
    is_whole = (shift == 0) & (lengths[overlaps.earlier] == lengths[overlaps.later])
    rescaled = np.stack(overlaps.at(is_whole)[:2])
    overlaps = overlaps.at(~is_whole)
    positions = np.arange(count)
    # Any copy of a window lies where that window does.
    is_window = np.isin(originals, np.concatenate(overlaps[:2]))
    pairs = [np.stack([originals, positions])[:, is_window], outcomes.equal_pairs(rescaled)]
    if not is_window.all() and (len(kept) == count or not are_crowded(distinct)):
        # Paths on which nothing happens are equal without being copies.
        moves = np.logical_or.reduceat(paths.increments().any(1).numpy(force=True), paths.starts.numpy())
        pairs.append(np.stack([outcomes.first_equal(originals), positions])[:, moves])
        near = kept[find_near_copies(distinct)]
        pairs.append(outcomes.near_pairs(near[:, ~is_window[near].all(0)]))

    first, second = np.concatenate(pairs, axis=1)
    links = Overlaps(*map(np.concatenate, zip(overlaps, (first, second, np.zeros_like(first)), strict=True)))
    return _laid_out(links.at(links.earlier != links.later), lengths, outcomes.classes)


def are_windows(paths: RaggedPaths) -> bool:
    """Whether enough of the paths overlap others at a shift to count as windows of one or more series."""
    overlaps = _overlaps(paths)
    windows = np.unique(np.concatenate(overlaps.at(overlaps.shift > 0)[:2]))
    return _are_enough(len(windows), len(paths))


def _overlaps(paths: RaggedPaths) -> Overlaps:
    """Those that equal runs prove, and those that a stride proves if the runs have missed most of them."""
    equal = find_overlaps(paths)
    strided = find_strided_overlaps(paths)
    missed = strided.at(~np.isin(strided.earlier, equal.earlier))
    if len(missed.shift) <= len(strided.shift) / 2:
        return equal
    return Overlaps(*map(np.concatenate, zip(equal, missed, strict=True)))


def _are_enough(related: int, count: int) -> bool:
    return related >= max(FEWEST_RELATED, LEAST_RELATED * count)


class _Outcomes:
    """What tells a copy from a replicate. With no targets or classes, every path has the same outcome."""

    def __init__(self, count: int, targets: Tensor | None, classes: Tensor | None) -> None:
        self.classes = None if classes is None else classes.numpy(force=True)
        given = classes if targets is None else targets
        values = np.zeros(count) if given is None else given.numpy(force=True)
        self.values = np.ma.masked_invalid(values.reshape(count, -1).astype(np.float64))
        self.kinds = first_occurrences(row.tobytes() for row in self.values.filled(np.inf) + 0.0)

    def first_equal(self, keys: np.ndarray) -> np.ndarray:
        """For each path, the first that has its key and its outcome."""
        return first_occurrences(zip(keys.tolist(), self.kinds.tolist(), strict=True))

    def equal_pairs(self, pairs: np.ndarray) -> np.ndarray:
        return pairs[:, self.kinds[pairs[0]] == self.kinds[pairs[1]]]

    def near_pairs(self, pairs: np.ndarray) -> np.ndarray:
        """All the pairs if their real targets typically differ by a mere jitter, and otherwise the equal ones."""
        if self.classes is None and pairs.size:
            differences = np.ma.median(abs(self.values[pairs[0]] - self.values[pairs[1]]), axis=0)
            if (differences <= TARGET_JITTER * self.values.std(0)).any():
                return pairs
        return self.equal_pairs(pairs)


def _laid_out(links: Overlaps, lengths: np.ndarray, classes: np.ndarray | None) -> Relatives | None:
    """Each family of linked paths on its own stretch of the line, or None if too few paths have a relative."""
    count = len(lengths)
    graph = coo_array((np.ones(len(links.shift)), (links.earlier, links.later)), shape=(count, count))
    _, families = connected_components(graph, directed=False)
    sizes = np.bincount(families)[families]
    is_chain = np.isin(families, families[links.earlier[links.shift > 0]])
    largest = LARGEST_FAMILY * count
    if classes is not None:
        largest = np.minimum(largest, LARGEST_IN_CLASS * np.bincount(classes)[classes])
    is_related = (sizes > 1) & (is_chain | (sizes <= largest))
    if not _are_enough(is_related.sum(), count):
        return None

    offsets = _offsets(links, count)
    families = first_occurrences(np.where(is_related, families, -1 - np.arange(count)).tolist())
    stretch = np.ptp(offsets) + lengths.max()
    starts = families * stretch + offsets - offsets.min()
    in_order = np.append(np.sort(starts), np.iinfo(np.int64).max)
    beyond_gap = np.searchsorted(in_order, starts, side="right") + int(LONGEST_GAP * count)
    ends = np.minimum(starts + lengths, in_order[beyond_gap.clip(max=count)])
    return Relatives(torch.from_numpy(np.stack([starts, ends], axis=1)))


def _offsets(links: Overlaps, count: int) -> np.ndarray:
    """Where each path starts in its series, counted from the start of its family's first path."""
    neighbours: list[list[tuple[int, int]]] = [[] for _ in range(count)]
    for earlier, later, shift in zip(*(part.tolist() for part in links), strict=True):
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
