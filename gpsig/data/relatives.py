"""Which training paths are not independent of each other, and so must be held out together.

Windows of one series, prefixes and augmented copies vouch for each other. A model that is tuned or calibrated by how
well one predicts another takes their shared noise for signal.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor

from gpsig.data.arrays import first_occurrences
from gpsig.data.overlaps import Overlaps, find_overlaps
from gpsig.data.paths import RaggedPaths

Relation = Literal["groups", "windows", "prefixes", "copies"]

# Paths that are merely alike are a cluster, which new paths will be in too, if they are more than these shares.
LARGEST_ALIKE = 1 / 8  # of the paths
LARGEST_ALIKE_IN_CLASS = 1 / 2  # of a class
LONGEST_GAP = 1 / 6  # of the paths, on each side of a window, so that most are left to predict it from
TARGET_JITTER = 0.1  # standard deviations; near-copies whose targets differ by more are replicates
BLOCKS_IN_GAP = 3  # a chain is predicted in blocks this much shorter than the gaps beside them

# Copies
MOST_SHARED_HALVES = 0.1  # of the distinct paths; with more, whole paths too are equal by chance
SKETCH_POINTS = 64  # of a path, by which it is compared
SKETCH_WIDTH = 64  # numbers, onto which those are projected
LEAF = 512  # paths that are all compared with each other
TREES = 3  # each is another chance for two near paths to share a leaf
MOST_COPIES = 32  # of one path, that can be told from a cluster of different paths
GAPS = (0.4, 0.2, 0.1)  # tried in turn: the distance to a path's last copy, over that to the next path
CONTRAST = 4  # how many times more paths must have such a gap than one of half its width
LEAST_COPIED = 8  # paths


class Fold(NamedTuple):
    """Positions of paths, on the CPU."""

    removed: Tensor  # those that are held out together
    scored: slice  # the part of `removed` that has no relative outside it


@dataclass(frozen=True, repr=False)
class Relatives:
    """The training paths that share their noise, and so are held out together when a model is tuned or calibrated.

    Read `kind` and `groups`. If they are not what you know of your data, pass your own `groups=` to the model.

    Attributes:
        spans: `(n, 2)` integers on the CPU. Each path is a span of one line, from its start up to its end, and two are
            related if their spans meet. A group's paths share one span, and windows lie as they did along their series.
        kind: "groups" if you gave them. Otherwise the first that was found of "windows", "prefixes" and "copies".
        are_windows: Whether the paths overlap as windows of a series do, even if you gave groups.
    """

    spans: Tensor
    kind: Relation = "groups"
    are_windows: bool = False

    @property
    def groups(self) -> Tensor:
        """`(n,)` integers from 0, which a model takes as `groups=`. A path with no relative has one of its own.

        They are equal for the paths of one group, original or series. If all the paths are windows of one series,
        which cannot be held out whole, they are equal for each stretch of it.
        """
        order, before = self.in_sequence()
        is_first = before == torch.arange(len(self), device="cpu")
        if self.kind == "windows" and not is_first[1:].any():
            first = 0
            for position, unrelated in enumerate(before.tolist()):
                if unrelated > first:
                    is_first[position] = True
                    first = position
        firsts = first_occurrences(is_first.cumsum(0)[order.argsort()].tolist())
        return torch.from_numpy(np.unique(firsts, return_inverse=True)[1])

    def __repr__(self) -> str:
        sizes = self.groups.bincount()
        shared = sizes[sizes > 1]
        return (
            f"Relatives({self.kind}: {int(shared.sum())} of {len(self)} paths, in {len(shared)} of {len(sizes)} groups)"
        )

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
        return replace(self, spans=self.spans[index.cpu() if isinstance(index, Tensor) else index])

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


def find_relatives(
    paths: RaggedPaths, targets: Tensor | None = None, *, classes: Tensor | None = None, groups: Tensor | None = None
) -> Relatives | None:
    """The relatives among training paths, in about linear time and memory, or None if the paths are independent.

    Copies stay in the training set, where k of them count as one with the noise divided by k. Those whose outcomes
    differ are replicates, which show the noise, and are not relatives. Outcomes are `(n,)` or `(n, outputs)` real
    `targets`, of which NaN are missing, or `(n,)` `classes` from 0. Any `groups`, from `read_groups`, are the
    relatives, and no others are sought.
    """
    if groups is not None:
        given = Relatives.of_first_groups(groups, len(paths))
        return None if given is None else replace(given, are_windows=are_windows(paths))
    count = len(paths)
    outcomes = _Outcomes(count, targets, classes)
    originals = find_originals(paths)
    kept = np.unique(originals)
    distinct = paths if len(kept) == count else paths[torch.from_numpy(kept)]
    lengths = paths.lengths.numpy()

    earlier, later, shift = find_overlaps(distinct)
    overlaps = Overlaps(kept[earlier], kept[later], shift)
    is_whole = (shift == 0) & (lengths[overlaps.earlier] == lengths[overlaps.later])
    alike = [outcomes.equal_pairs(np.stack(overlaps.at(is_whole)[:2]))]
    overlaps = overlaps.at(~is_whole)
    positions = np.arange(count)
    # Any copy of a window lies where that window does.
    is_window = np.isin(originals, np.concatenate(overlaps[:2]))
    proved = [np.stack([originals, positions])[:, is_window]]
    if not is_window.all() and (len(kept) == count or not _are_crowded(distinct)):
        # Paths on which nothing happens are equal without being copies.
        moves = np.logical_or.reduceat(paths.increments().any(1).numpy(force=True), paths.starts.numpy())
        proved.append(np.stack([outcomes.first_equal(originals), positions])[:, moves])
        near = kept[_find_near_copies(distinct)]
        alike.append(outcomes.near_pairs(near[:, ~is_window[near].all(0)]))

    # Paths of one cluster are alike in their outcomes too. Only a copy has the very same real target.
    similar = np.concatenate(alike, axis=1)
    if outcomes.are_real:
        proved.append(outcomes.equal_pairs(similar))
    sizes = _sizes(_linked(overlaps, *proved, similar).families(count))
    is_small = sizes <= np.minimum(LARGEST_ALIKE * count, LARGEST_ALIKE_IN_CLASS * _sizes(outcomes.classes))
    return _laid_out(_linked(overlaps, *proved, similar[:, is_small[similar].all(0)]), lengths, outcomes.classes)


def are_windows(paths: RaggedPaths) -> bool:
    """`Relatives.are_windows`, for a caller that has no relatives yet."""
    return bool(find_overlaps(paths).shift.any())


class _Outcomes:
    """What tells a copy from a replicate. With no targets or classes, every path has the same outcome."""

    def __init__(self, count: int, targets: Tensor | None, classes: Tensor | None) -> None:
        self.are_real = targets is not None
        self.classes = np.zeros(count, dtype=np.int64) if classes is None else classes.numpy(force=True)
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
        if self.are_real and pairs.size:
            differences = np.ma.median(abs(self.values[pairs[0]] - self.values[pairs[1]]), axis=0)
            if (differences <= TARGET_JITTER * self.values.std(0)).any():
                return pairs
        return self.equal_pairs(pairs)


def _linked(overlaps: Overlaps, *pairs: np.ndarray) -> Overlaps:
    """The overlaps, and each `(2, pairs)` of paths as ones with no shift."""
    first, second = np.concatenate(pairs, axis=1)
    links = overlaps.and_also(Overlaps(first, second, np.zeros_like(first)))
    return links.at(links.earlier != links.later)


def _sizes(labels: np.ndarray) -> np.ndarray:
    """For each path, how many have its label."""
    _, positions, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return counts[positions]


def _laid_out(links: Overlaps, lengths: np.ndarray, classes: np.ndarray) -> Relatives | None:
    """Each family of linked paths on its own stretch of the line, or None if no path has a relative."""
    count = len(lengths)
    families = links.families(count)
    is_chain = np.isin(families, families[links.earlier[links.shift > 0]])
    # A family that holds all the paths, or all of a class, leaves nothing to predict them from. A chain is cut short.
    leaves_some = _sizes(families * (classes.max() + 1) + classes) < _sizes(classes)
    is_related = (_sizes(families) > 1) & (is_chain | leaves_some)
    if not is_related.any():
        return None

    offsets = links.offsets(count)
    families = first_occurrences(np.where(is_related, families, -1 - np.arange(count)).tolist())
    stretch = np.ptp(offsets) + lengths.max()
    starts = families * stretch + offsets - offsets.min()
    in_order = np.append(np.sort(starts), np.iinfo(np.int64).max)
    beyond_gap = np.searchsorted(in_order, starts, side="right") + int(LONGEST_GAP * count)
    ends = np.minimum(starts + lengths, in_order[beyond_gap.clip(max=count)])
    has_prefixes = (is_related[links.later] & (lengths[links.earlier] != lengths[links.later])).any()
    kind: Relation = "windows" if is_chain.any() else "prefixes" if has_prefixes else "copies"
    return Relatives(torch.from_numpy(np.stack([starts, ends], axis=1)), kind, kind == "windows")


# Copies: exact ones, and those whose jitter is far below the distances between other paths


def find_originals(paths: RaggedPaths) -> np.ndarray:
    """For each path, the position of the first that equals it."""
    return first_occurrences(path.tobytes() for path in paths.arrays())


def _are_crowded(distinct: RaggedPaths) -> bool:
    """Whether paths are so short and coarse that equal ones come by chance, as equal halves of different ones show."""
    each = distinct.arrays()
    first_halves = {path[: (len(path) + 1) // 2].tobytes() for path in each}
    second_halves = {path[len(path) // 2 :].tobytes() for path in each}
    return max(len(first_halves), len(second_halves)) < (1 - MOST_SHARED_HALVES) * len(distinct)


def _find_near_copies(distinct: RaggedPaths) -> np.ndarray:
    """`(2, pairs)` positions of paths that are far nearer to each other than to the rest.

    Along a curve of paths, a gap of any width comes by chance, and a narrow one more often than a wide one. Copies
    are found only where wide gaps are by far the more common.
    """
    none = np.zeros((2, 0), dtype=np.int64)
    if len(distinct) < LEAST_COPIED:
        return none
    generator = np.random.default_rng(0)
    sketches = _sketches(distinct, generator)
    trees = 1 if len(distinct) <= LEAF else TREES
    found = [none]
    for _ in range(trees):
        neighbours, ratios = _neighbours(sketches, generator)
        widest = ratios.min(1)
        for gap in GAPS:
            has_gap = widest < gap
            has_half_gap = ~has_gap & (widest < 2 * gap)
            if has_gap.sum() >= LEAST_COPIED + CONTRAST * has_half_gap.sum():
                is_copy = has_gap[:, None] & (np.arange(ratios.shape[1]) <= ratios.argmin(1)[:, None])
                paths, ranks = np.nonzero(is_copy & has_gap[neighbours])
                found.append(np.stack([paths, neighbours[paths, ranks]]))
                break
        else:
            break
    return np.concatenate(found, axis=1)


def _sketches(paths: RaggedPaths, generator: np.random.Generator) -> np.ndarray:
    """`(n, numbers)`, whose distances are about those between the paths, with their channels standardised."""
    lengths = paths.lengths.numpy()
    fractions = np.linspace(0, 1, min(paths.longest, SKETCH_POINTS))
    sampled = paths.starts.numpy()[:, None] + np.rint(fractions * (lengths[:, None] - 1)).astype(np.int64)
    sketches = np.zeros((len(paths), SKETCH_WIDTH))
    # Paths that differ in length are different, even if one is the other at another speed.
    for values in (lengths[:, None], *(channel[sampled] for channel in paths.points.numpy(force=True).T)):
        deviations = values - np.median(values, axis=0)
        spread = np.abs(deviations).mean()
        if spread > 0:
            directions, _ = np.linalg.qr(generator.normal(size=(SKETCH_WIDTH, values.shape[1])))
            sketches += deviations / spread @ directions.T
    return sketches


def _neighbours(sketches: np.ndarray, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """`(n, ranks)`: each path's nearest others in its leaf, and the distance to each over that to the next."""
    ranks = min(MOST_COPIES, len(sketches) // 2)
    neighbours = np.empty((len(sketches), ranks), dtype=np.int64)
    ratios = np.empty((len(sketches), ranks))
    for leaf in _leaves(sketches, np.arange(len(sketches)), generator):
        distances = cdist(sketches[leaf], sketches[leaf]) + np.finfo(float).tiny
        np.fill_diagonal(distances, np.inf)
        nearest = distances.argsort(1)[:, : ranks + 1]
        distances = np.take_along_axis(distances, nearest, 1)
        neighbours[leaf] = leaf[nearest[:, :-1]]
        ratios[leaf] = distances[:, :-1] / distances[:, 1:]
    return neighbours, ratios


def _leaves(sketches: np.ndarray, positions: np.ndarray, generator: np.random.Generator) -> Iterator[np.ndarray]:
    """The positions in small sets of near paths, from halving them again and again along random directions."""
    if len(positions) <= LEAF:
        yield positions
        return
    heights = sketches[positions] @ generator.normal(size=SKETCH_WIDTH)
    for half in np.array_split(positions[heights.argsort()], 2):
        yield from _leaves(sketches, half, generator)
