import datetime as dt

import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import Kernel, LinearKernel, PeriodicKernel, RBFKernel, RQKernel, ScaleKernel
from sklearn.gaussian_process.kernels import Matern

from gpsig.kernels import FractionalBrownianKernel, FractionalNoiseKernel, MaternKernel
from gpsig.processes import circulant, sample, sampling

GRID = np.linspace(0, 1, 17)


class UnitVectors(np.random.Generator):
    """Gives draw i the i-th unit vector as its noise, so that the draws' Gram is exactly the sampler's covariance."""

    def __init__(self):
        super().__init__(np.random.PCG64(0))
        self.used = 0

    def standard_normal(self, shape):
        noise = np.eye(*shape, k=-self.used)
        self.used += shape[1]
        assert self.used <= shape[0]
        return noise


def sampled_covariance(kernel, times, noise_size=1100):
    draws = sample(kernel, times, n_samples=noise_size, seed=UnitVectors())
    return draws.T @ draws


def make(kernel, **values):
    return kernel.double().initialize(**{name: torch.tensor(v, dtype=torch.float64) for name, v in values.items()})


@pytest.fixture
def fft_only(monkeypatch):
    monkeypatch.delattr(sampling, "_square_root")


@pytest.mark.parametrize(("nu", "lengthscale"), [(0.2, 0.3), (0.5, 50.0), (1.5, 1.0), (2.5, 0.02), (30.0, 0.5)])
def test_fft_draws_have_the_matern_covariance(nu, lengthscale, fft_only):
    kernel = make(ScaleKernel(make(MaternKernel(nu), lengthscale=lengthscale)), outputscale=3.0)
    exact = 3 * Matern(lengthscale, nu=nu)(GRID[:, None])
    np.testing.assert_allclose(sampled_covariance(kernel, GRID + 7), exact, rtol=0, atol=1e-11)


@pytest.mark.parametrize("times", [np.delete(GRID, [1, 8, 9]) - 0.5, np.delete(GRID, [2, 3]) - 0.5])
@pytest.mark.parametrize("kernel", [MaternKernel(0.3), FractionalBrownianKernel(0.3)])
def test_a_grid_with_gaps_uses_the_fft(kernel, times, fft_only):
    exact = kernel.double()(torch.tensor(times)).to_dense().detach()
    np.testing.assert_allclose(sampled_covariance(kernel, times), exact, rtol=0, atol=1e-10)


def test_times_made_by_a_running_sum_use_the_fft(fft_only):
    summed, even = np.full(50_000, 0.1).cumsum(), np.linspace(0.1, 5000, 50_000)
    np.testing.assert_allclose(*(sample(MaternKernel(0.5), times, seed=0) for times in (summed, even)), atol=1e-9)


def test_a_heavy_tail_is_embedded_exactly(fft_only):
    kernel = make(RQKernel(), lengthscale=0.3, alpha=0.5)
    exact = (1 + (GRID[:, None] - GRID) ** 2 / 0.09) ** -0.5
    np.testing.assert_allclose(sampled_covariance(kernel, GRID), exact, rtol=0, atol=1e-11)


def test_an_embedding_that_is_not_positive_is_enlarged_or_given_up():
    def smooth(lags):
        return np.exp(-((lags / 16) ** 2))

    assert np.fft.hfft(smooth(np.arange(17))).min() < -0.01
    eigenvalues = circulant.embed(smooth, 17, longest=1000)
    np.testing.assert_allclose(np.fft.irfft(eigenvalues)[:17], smooth(np.arange(17)), rtol=0, atol=1e-12)
    assert circulant.embed(smooth, 17, longest=20) is None


@pytest.mark.parametrize("start", [0, 1 / 16, -0.5, -0.47, 3.3, -40.0, 1e6])
@pytest.mark.parametrize("hurst", [0.1, 0.5, 0.9])
def test_fft_draws_have_the_fractional_brownian_covariance_wherever_the_grid_starts(hurst, start, fft_only):
    t = GRID + start
    exact = (abs(t[:, None]) ** (2 * hurst) + abs(t) ** (2 * hurst) - abs(t[:, None] - t) ** (2 * hurst)) / 2
    covariance = sampled_covariance(make(FractionalBrownianKernel(), hurst=hurst), t, 50)
    np.testing.assert_allclose(covariance, exact, rtol=1e-9, atol=1e-10)


class Fading(Kernel):
    has_lengthscale = True  # so GPyTorch calls it stationary

    def forward(self, x1, x2, diag=False, **params):
        return (-x1 - x2).exp()[..., 0] if diag else (-x1 - x2.mT).exp()


@pytest.mark.parametrize(
    "times", [GRID, np.array([0.3, -1.0, 0.3, 2.0, 0.0, 1e-9]), GRID[::-1], GRID[3:4], GRID**1.0001]
)
@pytest.mark.parametrize(
    "kernel",
    [
        LinearKernel() * PeriodicKernel() + ScaleKernel(MaternKernel(0.2) + RBFKernel()),
        PeriodicKernel(),
        FractionalBrownianKernel(0.2),
        FractionalNoiseKernel(0.8, step=1 / 16),
        Fading(),
        lambda x, y: torch.minimum(x.abs(), y.abs().mT),
    ],
)
def test_any_kernel_at_any_times(kernel, times):
    x = torch.tensor(times.copy())[:, None]
    exact = (kernel.double() if isinstance(kernel, Kernel) else kernel)(x, x).to_dense().detach()
    np.testing.assert_allclose(sampled_covariance(kernel, times), exact, rtol=0, atol=1e-10)


def test_points_in_the_plane():
    points = np.random.default_rng(0).normal(size=(9, 2))
    covariance = sampled_covariance(make(MaternKernel(0.7), lengthscale=1.0), points, 9)
    np.testing.assert_allclose(covariance, Matern(nu=0.7)(points), rtol=0, atol=1e-12)


def test_low_rank_kernels_pass_the_dense_limit():
    times = np.arange(30_000) * 0.0137
    kernel = make(PeriodicKernel(), period_length=1.0, lengthscale=1.0)
    draws = sample(kernel, times, n_samples=60, seed=UnitVectors())[:, ::500]
    exact = np.exp(-2 * np.sin(np.pi * (times[::500, None] - times[::500])) ** 2)
    np.testing.assert_allclose(draws.T @ draws, exact, rtol=0, atol=1e-9)


def test_a_huge_trend_does_not_swamp_the_other_term():
    times = 1e9 + np.array([0.0, 1, 3, 4])
    draws = sample(LinearKernel() + MaternKernel(lengthscale=0.01), times, n_samples=2000, seed=0)
    assert np.var(draws[:, 0] / times[0] * times[1] - draws[:, 1]) == pytest.approx(2, rel=0.1)


def test_a_million_float32_times_use_the_fft(fft_only):
    path = sample(FractionalBrownianKernel(0.3), torch.linspace(0, 1, 10**6), seed=0)
    assert path.dtype == torch.float32 and path[0] == 0
    assert path.diff().std().item() == pytest.approx(1e-6**0.3, rel=0.01)


def test_seeds_and_containers():
    kernel = MaternKernel()
    first = sample(kernel, list(GRID), seed=1)
    assert first.shape == (17,) and kernel.raw_lengthscale.dtype == torch.float32
    np.testing.assert_array_equal(sample(kernel, pd.Series(GRID, index=range(5, 22)), seed=1), first)
    np.testing.assert_array_equal(sample(kernel, torch.tensor(GRID), seed=1), first)
    assert not np.allclose(sample(kernel, GRID, seed=2), first)


@pytest.mark.parametrize(
    ("kernel", "times", "error", "message"),
    [
        (MaternKernel(), [], ValueError, "at least one value"),
        (MaternKernel(), [0, np.inf], ValueError, "not finite at position 1"),
        (MaternKernel(), np.ma.masked_equal([0, 9999], 9999), ValueError, "not finite at position 1"),
        (MaternKernel(), pd.period_range("2020", periods=3, freq="M"), TypeError, "dates.*Convert them to numbers"),
        (MaternKernel(), pd.date_range("2020", periods=3), TypeError, "dates.*Convert them to numbers"),
        (MaternKernel(), pd.period_range("2020", periods=3, freq="D"), TypeError, "real numbers"),
        (MaternKernel(), [dt.date(2020, 1, 1), dt.date(2020, 1, 2)], TypeError, "dates.*Convert them to numbers"),
        (MaternKernel(), [np.timedelta64(1, "D"), None], TypeError, "durations.*Convert them to numbers"),
        (MaternKernel(), pd.Series(["1", "2"]), TypeError, "text"),
        (MaternKernel, GRID, TypeError, "such as MaternKernel"),
        (MaternKernel(batch_shape=[2]), GRID, ValueError, "batch of shape"),
        (lambda x, y: (x - y.mT).abs(), GRID, ValueError, "not positive semi-definite"),
        (lambda x, y: -x @ y.mT, GRID, ValueError, "not positive semi-definite"),
        (MaternKernel(0.5), np.arange(10_001) ** 2, ValueError, "limit without the FFT is 10,000"),
    ],
)
def test_refusals(kernel, times, error, message):
    with pytest.raises(error, match=message):
        sample(kernel, times)
