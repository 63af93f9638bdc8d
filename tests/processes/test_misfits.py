"""`estimate_hurst` refuses a series that is not its model, says why, and lets the model's own series through."""

import re

import numpy as np
import pytest
from scipy.signal import lfilter

from gpsig.kernels import FractionalNoiseKernel
from gpsig.processes import estimate_hurst, sample


def noise(hurst, n, count=None):
    return sample(FractionalNoiseKernel(hurst), np.arange(n), n_samples=count, seed=1)


def sine(period, n):
    return np.sin(2 * np.pi * np.arange(n) / period + 1)


def period_found(series, kind=None):
    with pytest.raises(ValueError, match="a cycle") as refusal:
        estimate_hurst(series, kind=kind)
    return float(re.search(r"about (\S+) values", str(refusal.value))[1])


@pytest.mark.filterwarnings("ignore:The series could be")
@pytest.mark.parametrize("kind", [None, "noise"])
@pytest.mark.parametrize(
    ("period", "n", "amplitude"), [(365, 3650, 4), (12, 240, 2), (7, 20_000, 0.2), (2, 500, 1), (3.3, 1100, 100)]
)
def test_a_cycle_in_white_noise_is_named_with_its_period(period, n, amplitude, kind):
    white = np.random.default_rng(0).normal(size=n)
    assert period_found(20 + amplitude * sine(period, n) + white, kind) == pytest.approx(period, rel=0.03)


def test_a_cycle_in_a_motion():
    assert period_found(noise(0.6, 1000).cumsum() + 5 * sine(24, 1000)) == pytest.approx(24, rel=0.03)


def test_the_cure_works():
    temperature = (8 * sine(365, 3650) + 2 * noise(0.7, 3650)).reshape(10, 365)
    hurst, standard_error = estimate_hurst((temperature - temperature.mean(axis=0)).ravel())
    assert hurst == pytest.approx(0.7, abs=3 * standard_error)


@pytest.mark.filterwarnings("ignore:The series could be")
@pytest.mark.parametrize("kind", [None, "noise"])
@pytest.mark.parametrize(("n", "rise"), [(1000, 2), (1000, 30), (10_000, 1)])
@pytest.mark.parametrize("power", [1, 2])
def test_a_trend_is_named(n, rise, power, kind):
    with pytest.raises(ValueError, match="a trend"):
        estimate_hurst(noise(0.5, n) + rise * np.linspace(0, 1, n) ** power, kind=kind)


def test_a_motion_may_drift_but_not_accelerate():
    path = noise(0.5, 1000).cumsum()
    assert estimate_hurst(path + np.arange(1000)) == pytest.approx(estimate_hurst(path), rel=1e-3)
    with pytest.raises(ValueError, match=r"motion.*a trend"):
        estimate_hurst(path + np.arange(1000) ** 2 / 1000)


@pytest.mark.parametrize("n", [1500, 50_000])
def test_short_memory_is_not_taken_for_long(n):
    autoregression = lfilter([1], [1, -0.5], noise(0.5, n))
    with pytest.raises(ValueError, match=r"short memory.*check=False"):
        estimate_hurst(autoregression, kind="noise")
    assert estimate_hurst(autoregression, kind="noise", check=False).hurst > 0.7


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("hurst", [0.05, 0.5, 0.95])
@pytest.mark.parametrize(("n", "count"), [(16, 30), (200, 15), (5000, 2)])
def test_true_noise_and_motion_pass_unchanged(hurst, n, count):
    for increments in noise(hurst, n, count):
        for series, kind in [(increments, "noise"), (increments.cumsum(), "motion")]:
            unchecked = estimate_hurst(series, check=False)
            if unchecked.kind == kind:
                assert estimate_hurst(series) == unchecked
            assert estimate_hurst(series, kind=kind) == estimate_hurst(series, kind=kind, check=False)


def test_a_spike_is_refused_where_it_would_bias_the_estimate():
    series = np.random.default_rng(1).normal(size=1000).cumsum()
    series[400] += 6
    assert estimate_hurst(series, kind="motion")[0] == pytest.approx(0.5, abs=0.07)
    series[400] += 19
    with pytest.raises(ValueError, match=r"a spike near position (399|400)"):
        estimate_hurst(series, kind="motion")
