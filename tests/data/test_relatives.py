"""Related paths are found where the data proves them, and nowhere else."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import uniform_filter1d

from gpsig.data.ids import Ids
from gpsig.data.ragged import RaggedPaths
from gpsig.data.relatives import Relatives, are_windows, find_relatives
from gpsig.data.targets import read_groups


def ragged(paths):
    return RaggedPaths.from_list([torch.tensor(np.array(path)).reshape(len(path), -1) * 1.0 for path in paths])


def relatives_of(paths, targets=None, **options):
    return find_relatives(ragged(paths), None if targets is None else torch.tensor(targets), **options)


def related(relatives):
    starts, ends = relatives.spans.numpy().T
    return (starts[:, None] < ends) & (starts < ends[:, None])


def walks(rng, *shape):
    return rng.normal(size=shape).cumsum(1)


def beside(*channels):
    return np.stack(np.broadcast_arrays(*channels), axis=-1)


def standardised(paths):
    return (paths - paths.mean(1, keepdims=True)) / paths.std(1, keepdims=True)


STEPS = np.arange(30)
WINDOWS = {
    "as cut": lambda windows: windows,
    "re-based": lambda windows: windows - windows[:, -1:],
    "standardised": standardised,
    "standardised in float32": lambda windows: standardised(windows.astype(np.float32) + 300),
    "integers": lambda windows: np.round(2 * windows),
    "with a clock and a set-point": lambda windows: beside(STEPS / 7, np.sin(STEPS**2), windows),
}


@pytest.mark.parametrize("stride", [1, 7])
@pytest.mark.parametrize("form", WINDOWS)
def test_shuffled_windows_are_related_just_where_they_overlap(form, stride):
    rng = np.random.default_rng(0)
    starts = rng.permutation(200) * stride
    windows = sliding_window_view(walks(rng, 1, 1500)[0], 30)[starts]
    found = relatives_of(WINDOWS[form](windows), rng.normal(size=200))
    assert np.array_equal(related(found), abs(starts[:, None] - starts) < 30)


def test_windows_of_different_series_are_not_related():
    windows = sliding_window_view(walks(np.random.default_rng(0), 4, 60), 10, axis=1).reshape(-1, 10)
    series, starts = np.divmod(np.arange(204), 51)
    expected = (series[:, None] == series) & (abs(starts[:, None] - starts) < 10)
    assert np.array_equal(related(relatives_of(windows)), expected)


def jittered(paths, size=0.05):
    return paths + np.random.default_rng(1).normal(0, size, paths.shape)


BLURRED = {
    "jittered": jittered,
    "jittered and standardised": lambda windows: standardised(jittered(windows)),
    "standardised and rounded": lambda windows: standardised(windows).round(1),
    "smoothed": lambda windows: uniform_filter1d(windows, 3, axis=1),
    "beside a clock": lambda windows: beside(STEPS, jittered(windows)),
}


@pytest.mark.parametrize("stride", [1, 7])
@pytest.mark.parametrize("form", BLURRED)
def test_windows_in_order_are_related_although_each_was_changed_after_being_cut(form, stride):
    starts = np.arange(200) * stride
    windows = sliding_window_view(walks(np.random.default_rng(0), 1, 1500)[0], 30)[starts]
    assert np.array_equal(related(relatives_of(BLURRED[form](windows))), abs(starts[:, None] - starts) < 30)


def test_jittered_windows_are_related_across_dropped_ones_and_not_across_series():
    windows = sliding_window_view(walks(np.random.default_rng(0), 4, 70), 20, axis=1).reshape(-1, 20)
    kept = np.flatnonzero(np.arange(204) % 5)
    series, starts = np.divmod(kept, 51)
    expected = (series[:, None] == series) & (abs(starts[:, None] - starts) < 20)
    assert np.array_equal(related(relatives_of(jittered(windows[kept]))), expected)


MOVING_SHAPES = {
    "slow tone": lambda times: np.sin(times / 11),
    "fast tone": lambda times: np.sin(times * 1.9),
    "bump": lambda times: np.exp(-(((times - 35) / 3) ** 2)),
    "step": lambda times: 1.0 * (times > 35),
    "cycle": lambda times: np.random.default_rng(0).normal(size=12)[times % 12],
}


@pytest.mark.parametrize("shape", MOVING_SHAPES)
def test_a_shape_that_moves_by_a_step_from_path_to_path_is_no_overlap(shape):
    for count, noise in product([40, 150], [0.001, 0.01, 0.1]):
        paths = jittered(MOVING_SHAPES[shape](np.arange(count)[:, None] + STEPS), noise)
        assert not are_windows(ragged(paths)), (count, noise)


def test_windows_that_all_overlap_leave_paths_to_predict_from():
    found = related(relatives_of(sliding_window_view(walks(np.random.default_rng(0), 1, 89)[0], 60)))
    assert found.diagonal(3).all()
    assert found.mean(1).max() < 0.5


COPIES = {
    "exact": lambda rng, paths: paths,
    "jittered": lambda rng, paths: paths + rng.normal(0, 0.05, paths.shape),
    "rescaled": lambda rng, paths: paths * rng.uniform(0.5, 2, (len(paths), 1, 1)),
    "prefixes": lambda rng, paths: [path[: 12 + position % 19] for position, path in enumerate(paths)],
}


@pytest.mark.parametrize("form", COPIES)
def test_copies_are_related_to_each_other_alone(form):
    rng = np.random.default_rng(0)
    sources = rng.integers(40, size=120)
    found = relatives_of(COPIES[form](rng, walks(rng, 40, 30, 2)[sources]), rng.normal(size=40)[sources])
    assert np.array_equal(related(found), sources[:, None] == sources)


def test_near_copies_are_found_among_more_paths_than_are_compared_at_once():
    rng = np.random.default_rng(0)
    sources = np.arange(3000) % 1000
    paths = walks(rng, 1000, 20)[sources] + rng.normal(0, 0.02, (3000, 20))
    found = related(relatives_of(paths, classes=torch.tensor(sources % 2)))
    assert np.array_equal(found, sources[:, None] == sources)


INDEPENDENT = {
    "walks": lambda rng, n: walks(rng, n, 30, 2),
    "single points": lambda rng, n: walks(rng, n, 1),
    "constant": lambda rng, n: np.ones((n, 5)),
    "bits": lambda rng, n: rng.integers(2, size=(n, 40)),
    "sixteen bits": lambda rng, n: rng.integers(2, size=(n, 16)),
    "six bits": lambda rng, n: rng.integers(2, size=(n, 6)),
    "coin walks": lambda rng, n: rng.choice([-1, 1], size=(n, 12)).cumsum(1),
    "rounded walks": lambda rng, n: walks(rng, n, 50).round(),
    "rare events": lambda rng, n: rng.poisson(0.05, size=(n, 100)),
    "shared rest": lambda rng, n: np.c_[np.zeros((n, 30)), walks(rng, n, 10), np.ones((n, 30))],
    "shared start-up": lambda rng, n: np.c_[np.tile(walks(rng, 1, 20), (n, 1)), walks(rng, n, 20)],
    "clock and set-point": lambda rng, n: beside(STEPS, walks(rng, 1, 30), walks(rng, n, 30).round()),
    "recipes": lambda rng, n: beside(walks(rng, 20, 30)[np.arange(n) % 20], walks(rng, n, 30)),
    "ramps": lambda rng, n: rng.normal(size=(n, 1)) * STEPS,
    "one shape": lambda rng, n: rng.normal(size=(n, 1)) * np.sin(STEPS / 3),
    "tones": lambda rng, n: np.sin(rng.uniform(0.3, 0.9, (n, 1)) * STEPS),
    "steps": lambda rng, n: (rng.integers(30, size=(n, 1)) < STEPS) * rng.normal(size=(n, 1)),
    "tight classes": lambda rng, n: walks(rng, 4, 30)[np.arange(n) % 4] + rng.normal(0, 0.01, (n, 30)),
}


@pytest.mark.parametrize("kind", INDEPENDENT)
def test_independent_paths_have_no_relatives(kind):
    for seed, count in enumerate([1, 2, 12, 20, 40, 100, 600]):
        paths = INDEPENDENT[kind](np.random.default_rng(seed), count)
        # Targets with no noise give chance the most room.
        assert relatives_of(paths, paths.reshape(count, -1).sum(1) * 1.0) is None, count


def test_many_tight_classes_and_replicates_are_not_copies():
    rng = np.random.default_rng(0)
    kinds = np.arange(100) % 20
    paths = walks(rng, 20, 30)[kinds]
    near = paths + rng.normal(0, 0.01, paths.shape)
    replicates = rng.normal(size=20)[kinds] + rng.normal(0, 0.3, 100)
    assert relatives_of(near, classes=torch.tensor(kinds)) is None
    assert relatives_of(near, replicates) is None
    assert relatives_of(paths, replicates) is None


def test_folds_score_each_path_once_with_all_its_relatives_removed():
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(400, (150,), generator=generator)
    relatives = Relatives(torch.stack([starts, starts + torch.randint(1, 20, (150,), generator=generator)], 1))
    expected = related(relatives)
    folds = relatives.folds()
    assert sorted(torch.cat([removed[scored] for removed, scored in folds]).tolist()) == list(range(150))
    for removed, scored in folds:
        touched = expected[removed[scored].numpy()].any(0)
        assert set(np.flatnonzero(touched)) <= set(removed.tolist())
        assert np.array_equal(relatives.unrelated_to(removed[scored]), ~touched)


@pytest.mark.parametrize(
    "labels",
    [["b", "a", "b"], [7, -1, 7], [(1, "x"), 2.5, (1, "x")], pd.Categorical(["b", "a", "b"]), torch.tensor([1, 0, 1])],
)
def test_groups_may_have_labels_of_any_type(labels):
    assert read_groups(labels, 3).tolist() == [0, 1, 0]


def test_groups_are_matched_by_id_and_replace_the_search():
    assert read_groups(pd.Series({"z": 5, "x": 5, "y": 6}), 3, Ids(["x", "y", "z"])).tolist() == [0, 1, 0]
    windows = sliding_window_view(walks(np.random.default_rng(0), 1, 100)[0], 21)
    assert relatives_of(windows, groups=torch.arange(80)) is None
    assert len(relatives_of(windows, groups=torch.arange(80) % 3).folds()) == 3


@pytest.mark.parametrize(
    ("labels", "message"),
    [([1, 2], "3 paths but 2 groups"), (["a", None, "b"], "group of path 1 is missing"), ([4, 4, 4], "one group")],
)
def test_bad_groups_are_refused(labels, message):
    with pytest.raises(ValueError, match=message):
        read_groups(labels, 3)
