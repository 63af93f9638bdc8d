"""Each view of a curve, beside NumPy's sums over a fine grid."""

import numpy as np
import pytest
import torch

from gpsig.data.paths import pad_paths
from gpsig.views.curves import CURVE_VIEWS, Curves, spans_between

rng = np.random.default_rng(0)
TIMES = np.r_[3, 3 + np.sort(rng.uniform(0, 32, 198)), 35]
VALUES = np.c_[np.sin(TIMES / 3), np.cos(TIMES / 7) * TIMES / 10]
SPANS = spans_between(torch.tensor(1.0).double(), torch.tensor(32.0).double())
FINE = 96 * 1000


def view(name, values=VALUES, times=TIMES):
    return CURVE_VIEWS[name].read(Curves(torch.as_tensor(values), torch.as_tensor(times), SPANS)).numpy()


def between(start, stop, count=FINE):
    places = start + (stop - start) * (np.arange(count) + 0.5) / count
    return np.stack([np.interp(places, TIMES, channel) for channel in VALUES.T], 1)


def window_means(count):
    return between(3, 35).reshape(count, -1, 2).mean(1)


def roughness():
    places = np.linspace(3, 35, 400)
    deviations = [between(3, 35) - between(3, 35).mean(0)]
    for span in (1, 2, 4, 8, 16):
        deviations.append([(between(t, t + span, 200) - between(t - span, t, 200)).mean(0) for t in places])
    return np.log([np.hypot(each, 0.01).mean(0) for each in deviations])


def peaks():
    means = [[between(t - span, t, 2000).mean(0) for t in TIMES] for span in (1, 2, 4, 8, 16)]
    return [*np.max(means, 1), *np.min(means, 1)]


def shape():
    centred = window_means(32) - window_means(1)
    return centred / np.hypot(centred.std(0), 0.01)


def size():
    return [np.arcsinh(window_means(1)[0]), *np.log([between(3, 35).std(0), np.ptp(VALUES, 0), [33, 33]])]


EXPECTED = {  # with the error that taking each point's share of the time allows
    "profile": (lambda: window_means(96), 1e-6),
    "slopes": (lambda: np.diff(window_means(32), axis=0), 1e-6),
    "bends": (lambda: np.diff(window_means(32), 2, axis=0), 1e-6),
    "shape": (shape, 1e-6),
    "totals": (lambda: 4 * window_means(8).cumsum(0) / 16, 1e-6),
    "peaks": (peaks, 1e-5),
    "size": (size, 1e-2),
    "quarters": (lambda: window_means(4), 1e-6),
    "start": (lambda: [VALUES[0], *(between(3, 3 + span).mean(0) for span in (1, 2, 4, 8, 16))], 1e-6),
    "ending": (lambda: [VALUES[-1], *(between(35 - span, 35).mean(0) for span in (1, 2, 4, 8, 16))], 1e-6),
    "last point": (lambda: VALUES[-1:], 0),
    "quantiles": (lambda: [VALUES.min(0), *np.sort(between(3, 35), 0).reshape(6, -1, 2).mean(1), VALUES.max(0)], 3e-3),
    "roughness": (roughness, 1e-2),
    "duration": (lambda: np.log([[33, 33]]), 1e-12),
    "sampling": (lambda: np.zeros((8, 2)), 0),
}


@pytest.mark.parametrize("name", CURVE_VIEWS)
def test_a_view_is_what_it_says(name):
    expected, tolerance = EXPECTED[name]
    assert view(name).shape == (CURVE_VIEWS[name].numbers, 2)
    np.testing.assert_allclose(view(name), expected(), rtol=0, atol=tolerance)


def test_sampling_says_when_each_channel_was_measured():
    gaps = torch.tensor([[False] * 9, [True] * 9, [True] * 2 + [False] * 3 + [True] * 4]).T
    found = CURVE_VIEWS["sampling"].read(Curves(torch.zeros(9, 3).double(), torch.arange(9.0).double(), gaps=gaps)) + 1
    expected = [[1] * 8, [0] * 8, [1, 3 / 4, 1 / 2, *np.sqrt([3 / 8, 1 / 4, 1, 1 / 4, 0])]]
    np.testing.assert_allclose(found.T, expected, rtol=0, atol=0.011)


@pytest.mark.parametrize("points", [1, 2, 7, 200])
@pytest.mark.parametrize("name", CURVE_VIEWS)
def test_padding_changes_nothing(name, points):
    padded = pad_paths(torch.tensor(np.c_[TIMES, VALUES][:points]), points + 5)
    alone = view(name, VALUES[:points], TIMES[:points])
    assert np.isfinite(alone).all()
    np.testing.assert_allclose(view(name, padded[:, 1:], padded[:, 0]), alone, rtol=0, atol=1e-12)
