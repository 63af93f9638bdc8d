"""Related paths are found where the data proves them, and nowhere else."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import gaussian_filter1d, uniform_filter1d

from gpsig.data.ids import Ids
from gpsig.data.paths import RaggedPaths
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
    for count, noise in product([10, 40, 150], [0.001, 0.01, 0.1]):
        if shape == "cycle" and count == 10:
            continue  # until it comes round, a cycle is a series like any other
        paths = jittered(MOVING_SHAPES[shape](np.arange(count)[:, None] + STEPS), noise)
        assert not are_windows(ragged(paths)), (count, noise)


DESIGNS = {
    "sigmoids": lambda t, rate: 1 / (1 + np.exp(-t * rate)),
    "slow sigmoids": lambda t, rate: np.tanh(t * rate / 12),
    "pulses": lambda t, rate: np.exp(-((t * rate / 4) ** 2)),
    "double pulses": lambda t, rate: np.exp(-((t * rate / 2) ** 2)) + np.exp(-(((t - 9) * rate / 2) ** 2)) / 2,
    "pulses of several heights": lambda t, rate: rate / (1 + t**2 / 9),
    "steps": lambda t, rate: rate * (t > 0),
    "step responses": lambda t, rate: 1 - np.exp(-t.clip(0) * rate / 5),
    "doses": lambda t, rate: t.clip(0) * np.exp(-t.clip(0) * rate / 3),
    "ramps": lambda t, rate: t.clip(0) * rate / 7,
    "parabolas": lambda t, rate: (t * rate / 9) ** 2,
    "tones": lambda t, rate: np.sin(t * rate),
    "fast tones": lambda t, rate: 20 + np.sin(t * (1 + rate)),
    "ringing": lambda t, rate: np.sin(t.clip(0) * rate) * np.exp(-t / 15),
    "bursts": lambda t, rate: np.sin(t * (1 + rate)) * np.exp(-((t / 6) ** 2)),
    "chirps": lambda t, rate: np.sin(t.clip(0) ** 2 * rate / 20),
    "beside a set-point": lambda t, rate: beside(np.tanh(t * rate / 3), np.sin(np.arange(40) ** 2)),
}
ROUNDINGS = [np.float64, np.float32, *(partial(np.round, decimals=decimals) for decimals in (1, 2, 3, 6))]


@pytest.mark.parametrize("design", DESIGNS)
def test_a_grid_of_onsets_and_rates_has_no_relatives(design):
    rng = np.random.default_rng(0)
    grid = np.array([(onset, rate) for rate in (0.3, 0.6, 1.2) for onset in range(31, 7, -1)])
    for rounded, runs in product(ROUNDINGS, [grid, grid[:24], grid[::3], rng.permutation(grid)[:54]]):
        onset, rate = runs.T[..., None]
        paths = rounded(DESIGNS[design](np.arange(40) - onset, rate))
        assert relatives_of(paths, (onset + 7 * rate).ravel()) is None, (rounded, len(runs))


SERIES = {
    "noisy": lambda noise: noise,
    "smooth": lambda noise: gaussian_filter1d(noise, 5),
    "smooth and rounded": lambda noise: gaussian_filter1d(noise, 3).round(2),
    "two tones": lambda noise: np.sin(np.arange(230) / 3 + noise[0]) + np.sin(np.arange(230) / 7.3),
    "seasonal": lambda noise: np.sin(np.arange(230) / 2) + np.arange(230) / 9 + noise / 100,
    "coarse": lambda noise: noise.cumsum().round(),
    "slow and coarse": lambda noise: (0.4 * noise).cumsum().round(),
    "rising": lambda noise: (10 + noise).cumsum(),
    "rising and coarse": lambda noise: abs(noise).round().cumsum(),
    "showers": lambda noise: (noise - 0.5).clip(0),
    "growing": lambda noise: np.exp(np.arange(230) / 20 + noise / 10),
    "with a wild value": lambda noise: np.where(np.arange(230) == 99, 1e30, noise),
}


@pytest.mark.parametrize("series", SERIES)
def test_windows_of_any_series_are_found(series):
    for seed, stride in product(range(3), [1, 5]):
        values = SERIES[series](np.random.default_rng(seed).normal(size=230))
        assert relatives_of(sliding_window_view(values, 40)[::stride]).are_windows, (seed, stride)


def test_windows_of_a_series_so_coarse_that_only_pieces_of_it_are_proved():
    for rng in map(np.random.default_rng, range(6)):
        series = (20 * gaussian_filter1d(rng.normal(size=230), 4)).round()
        assert relatives_of(sliding_window_view(series, 20)).are_windows


@pytest.mark.parametrize("count", [2, 3, 7, 8])
def test_prefixes_and_copies_of_a_few_paths_are_related(count):
    rng = np.random.default_rng(0)
    sources = np.arange(10 * count) // 10
    paths, targets = walks(rng, count, 30, 2)[sources], rng.normal(size=count)[sources]
    for form, change in COPIES.items():
        found = relatives_of(change(rng, paths), targets)
        assert found.kind == ("prefixes" if form == "prefixes" else "copies")
        assert found.groups.tolist() == sources.tolist()


def test_one_pair_among_many_paths_is_related():
    paths = walks(np.random.default_rng(0), 200, 31)
    found = relatives_of([paths[0, :30], *paths[1:, :30], paths[0, 1:]])
    assert found.groups.tolist() == [*range(200), 0]
    assert repr(found) == "Relatives(windows: 2 of 201 paths, in 1 of 200 groups)"


def test_a_family_that_leaves_nothing_to_predict_it_from_is_not_held_out():
    paths = walks(np.random.default_rng(0), 3, 30)
    assert relatives_of([paths[0, :length] for length in range(12, 30)]) is None
    prefixes = [path[:length] for path in paths for length in (20, 25)]
    assert relatives_of(prefixes, classes=torch.tensor([0, 0, 0, 0, 1, 1])).groups.tolist() == [0, 0, 1, 1, 2, 3]


def test_the_groups_of_windows_are_their_series_or_stretches_of_the_only_one():
    windows = sliding_window_view(walks(np.random.default_rng(0), 2, 109), 10, axis=1)
    assert relatives_of(windows.reshape(-1, 10)).groups.tolist() == [0] * 100 + [1] * 100
    stretches = relatives_of(windows[0]).groups
    assert stretches.tolist() == [start // 10 for start in range(100)]
    given = relatives_of(windows[0], groups=read_groups(stretches, 100))
    assert (given.kind, given.are_windows, given.groups.tolist()) == ("groups", True, stretches.tolist())


def test_a_dozen_jittered_windows_in_order_are_found():
    assert relatives_of(jittered(sliding_window_view(walks(np.random.default_rng(0), 1, 41)[0], 30))).are_windows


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
