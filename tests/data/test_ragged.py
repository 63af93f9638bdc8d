import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import gpsig
from gpsig.data.paths import PaddedPaths, RaggedPaths
from gpsig.data.reading import read_paths
from gpsig.data.resampling import at_times, resample, stretch, window_means
from gpsig.data.scaling import moments


def listed(lengths):
    return [torch.randn(length, 2, dtype=torch.float64) for length in lengths]


def edge_padded(path, length):
    return np.pad(path, ((0, length - len(path)), (0, 0)), mode="edge")


@pytest.mark.parametrize("lengths", [(3, 1, 6, 2), (4, 4, 4, 4)])
@pytest.mark.parametrize("index", [slice(1, 3), torch.tensor([3, 0, 3])])
def test_selecting_and_padding_match_a_list(lengths, index):
    paths = listed(lengths)
    chosen = [paths[position] for position in torch.arange(4)[index]]
    padded = RaggedPaths.from_list(paths)[index].padded(7)
    assert_array_equal(padded.points, [edge_padded(path, 7) for path in chosen])
    assert_array_equal(RaggedPaths.from_padded(padded).points, torch.cat(chosen))
    assert PaddedPaths.from_repeats(padded.points).lengths.tolist() == [len(path) for path in chosen]


@pytest.mark.parametrize("seed", range(5))
def test_chunks_at_most_double_the_points_and_join_in_order(seed, monkeypatch):
    monkeypatch.setattr("gpsig.data.paths.FREE_PADDING", 1)
    lengths = (10 ** np.random.default_rng(seed).uniform(0, 3, 60)).astype(int)
    paths = RaggedPaths.from_list(listed(lengths))
    chunks = paths.chunks(most_paths=9, most_numbers=1500)
    assert sum(chunk.points.numel() for chunk in chunks) <= 2 * paths.points.numel()
    assert all(len(chunk) == 1 or (len(chunk) <= 9 and chunk.points.numel() <= 1500) for chunk in chunks)
    assert_array_equal(chunks.join([chunk.points[:, -1].T for chunk in chunks], axis=1).T, paths.points[paths.ends])
    assert_array_equal(chunks.join_paths([RaggedPaths.from_padded(chunk) for chunk in chunks]).points, paths.points)


def test_one_long_path_is_read_without_padding_and_too_many_rows_are_refused():
    paths = [*np.zeros((20_000, 3)), np.r_[np.zeros(2_000_000), np.nan, 1]]
    assert read_paths(paths).paths.points.shape == (2_060_002, 1)
    with pytest.raises(MemoryError, match=r"20,001 paths to 2,000,002 points each needs 640\.0 GB.*position 20000"):
        gpsig.pack(paths)


def test_resampling_matches_numpy():
    paths, counts = listed((1, 2, 7)), torch.tensor([3, 1, 10])
    held = RaggedPaths.from_list(paths)

    def expected(path, count):
        return np.c_[*(np.interp(np.linspace(0, len(path) - 1, count), range(len(path)), c) for c in path.numpy().T)]

    assert_allclose(resample(held.padded(), 5), [expected(path, 5) for path in paths])
    assert_allclose(stretch(held, counts).points, np.concatenate([*map(expected, paths, counts.tolist())]))
    means = [np.repeat(path, 3, 0).reshape(3, -1, 2).mean(1) for path in paths]
    assert_allclose(window_means(held.padded(), 3), means)
    clock, times = torch.rand(1, 7).double().cumsum(1), torch.linspace(-1, 8, 20).double()[None]
    assert_allclose(at_times(paths[2][None], clock, times)[0, :, 0], np.interp(times[0], clock[0], paths[2][:, 0]))


@pytest.mark.parametrize("unit", [1e-300, 1, 1e307])
def test_moments_in_any_unit(unit):
    values = np.c_[np.random.default_rng(0).normal(size=30), np.full(30, -0.3), np.zeros(30)]
    found = moments(torch.tensor(values * unit))
    assert_allclose(found.mean, values.mean(0) * unit)
    assert_allclose(found.spread, [values[:, 0].std() * unit, 0, 0])
    assert_allclose(found.scale[1:], [0.3 * unit, 1])
