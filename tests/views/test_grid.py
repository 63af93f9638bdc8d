"""The even grid onto which paths with times are brought."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from gpsig.data.schema import Schema
from gpsig.views.series import EvenGrid

PATHS = np.random.default_rng(0).normal(size=(20, 30, 2))


def series_of(paths, times):
    timed = Schema.learn(paths, times)[1].paths
    return EvenGrid.learn(timed).resample(timed)


def test_even_times_leave_the_samples_as_they_are():
    assert_allclose(series_of(PATHS, 1.7e9 + 60 * np.arange(30)).points, PATHS.reshape(-1, 2), atol=1e-10)


def test_missing_samples_are_the_line_between_their_neighbours():
    times = np.delete(np.arange(34.0), [3, 10, 11, 12])
    expected = np.interp(np.arange(34), times, PATHS[0, :, 0])
    assert_allclose(series_of(PATHS[:1, :, 0], times).points[:, 0], expected, atol=1e-10)


RNG = np.random.default_rng(0)
UNEVEN = {
    "bursts": np.arange(30) // 10 * 3600 + np.arange(30) % 10,
    "one burst": np.r_[np.arange(13), 12 + np.arange(1, 6) / 1000, np.arange(13, 25)],
    "random": RNG.exponential(size=30).cumsum(),
    "jittered": np.arange(30) + RNG.uniform(-0.2, 0.2, 30),
    "pairs": np.arange(30) // 2 + np.arange(30) % 2 * 1e-6,
}


@pytest.mark.parametrize("name", UNEVEN)
def test_every_sample_counts_in_a_series_of_bounded_length(name):
    series = series_of(np.eye(30), UNEVEN[name])
    assert (series.padded().points.amax((1, 2)) > 0).all()
    assert series.longest <= 8 * 30


def test_a_later_spike_between_two_points_of_the_grid_keeps_its_area():
    _, training = Schema.learn(PATHS[..., 0], np.arange(30))
    grid = EvenGrid.learn(training.paths)
    times = np.sort(np.r_[np.arange(30), 7.1, 7.2, 7.3])
    flat, spiked = (Schema.learn([height * (times == 7.2)], times)[1].paths for height in (0.0, 1.0))
    difference = (grid.resample(spiked).points - grid.resample(flat).points)[:, 0]
    assert_allclose(difference, 0.1 * (np.arange(30) == 7), atol=1e-10)
