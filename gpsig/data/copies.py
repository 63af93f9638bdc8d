"""Paths that are copies of each other: exactly, or up to a jitter far below the distances between other paths."""

from collections.abc import Hashable, Iterable, Iterator

import numpy as np
from scipy.spatial.distance import cdist

from gpsig.data.ragged import RaggedPaths

MOST_SHARED_HALVES = 0.1  # of the distinct paths; with more, whole paths too are equal by chance

SKETCH_POINTS = 64  # of a path, by which it is compared
SKETCH_WIDTH = 64  # numbers, onto which those are projected
LEAF = 512  # paths that are all compared with each other
TREES = 3  # each is another chance for two near paths to share a leaf
MOST_COPIES = 32  # of one path, that can be told from a cluster of different paths
GAPS = (0.4, 0.2, 0.1)  # tried in turn: the distance to a path's last copy, over that to the next path
CONTRAST = 4  # how many times more paths must have such a gap than one of half its width
LEAST_COPIED = 8  # paths


def first_occurrences(keys: Iterable[Hashable]) -> np.ndarray:
    """For each key, the position of the first that equals it."""
    first_of: dict[Hashable, int] = {}
    return np.array([first_of.setdefault(key, position) for position, key in enumerate(keys)], dtype=np.int64)


def find_originals(paths: RaggedPaths) -> np.ndarray:
    """For each path, the position of the first that equals it."""
    return first_occurrences(path.tobytes() for path in each_path(paths))


def are_crowded(distinct: RaggedPaths) -> bool:
    """Whether paths are so short and coarse that equal ones come by chance, as equal halves of different ones show."""
    first_halves = {path[: (len(path) + 1) // 2].tobytes() for path in each_path(distinct)}
    second_halves = {path[len(path) // 2 :].tobytes() for path in each_path(distinct)}
    return max(len(first_halves), len(second_halves)) < (1 - MOST_SHARED_HALVES) * len(distinct)


def find_near_copies(distinct: RaggedPaths) -> np.ndarray:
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


def each_path(paths: RaggedPaths) -> list[np.ndarray]:
    return np.split(paths.points.numpy(force=True) + 0.0, paths.starts[1:].numpy())  # -0.0 has other bytes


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
