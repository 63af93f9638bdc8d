import runpy

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from gpytorch.kernels import LinearKernel, RBFKernel

from gpsig import FractionalBrownianKernel, MaternKernel, plots, signature_gram
from gpsig.processes import autocorrelation, sample
from tests.support.folders import ROOT

EXAMPLES = ROOT / "examples"
TIMES = np.linspace(0, 1, 50)


def heat(ax):
    return ax.collections[0].get_array().filled()


def test_single_panels_draw_on_the_axes_given():
    kernel, (first, second, third) = MaternKernel(0.5, lengthscale=1.0), plt.subplots(3)[1]
    assert plots.plot_samples(kernel, pd.Series(TIMES), n_samples=2, ax=first) is first
    draws = sample(kernel, TIMES, n_samples=2, seed=0)
    np.testing.assert_array_equal([line.get_ydata() for line in first.lines], draws)
    assert plots.plot_covariance(kernel, list(TIMES), ax=second) is second
    np.testing.assert_allclose(heat(second), np.exp(-abs(TIMES[:, None] - TIMES)), atol=1e-6)
    assert plots.plot_autocorrelation(draws[0], max_lag=5, ax=third) is third
    np.testing.assert_allclose(third.lines[0].get_ydata(), autocorrelation(draws[0], max_lag=5))
    assert len(plt.get_fignums()) == 1
    np.testing.assert_allclose(heat(plots.plot_covariance(kernel(torch.tensor(TIMES)))), heat(second), atol=1e-6)


def test_theory_is_of_the_process_or_of_its_differences():
    lags = np.arange(6)
    panels = plots.plot_process(MaternKernel(0.5, lengthscale=1.0), TIMES, max_lag=5).ravel()
    np.testing.assert_allclose(panels[4].lines[1].get_ydata(), np.exp(-lags / 49), atol=1e-6)
    np.testing.assert_allclose(panels[3].lines[0].get_ydata(), np.diff(panels[2].lines[0].get_ydata()))
    panels = plots.plot_process(FractionalBrownianKernel(0.1), TIMES + 0.1, max_lag=5).ravel()
    noise = ((lags + 1) ** 0.2 + abs(lags - 1) ** 0.2) / 2 - lags**0.2
    np.testing.assert_allclose(panels[4].lines[1].get_ydata(), noise, atol=1e-6)


def test_gallery_of_a_users_kernels():
    axes = plt.subplots(2, 2)[1]
    kernels = {"cost in $^$": LinearKernel().initialize(variance=2.0), "Brownian": lambda x, y: torch.minimum(x, y.mT)}
    assert plots.plot_gallery(kernels, TIMES, ax=axes) is axes
    axes[0, 0].figure.canvas.draw()  # the title is text, not mathematics
    np.testing.assert_allclose(heat(axes[0, 1]), 2 * np.outer(TIMES, TIMES), atol=1e-6)
    np.testing.assert_allclose(heat(axes[1, 1]), np.minimum(TIMES[:, None], TIMES))
    assert plots.plot_gallery(RBFKernel() + LinearKernel()).shape == (1, 2)


def test_signature_gallery_shows_the_normalised_gram():
    paths = [np.random.default_rng(i).normal(size=(4 + i, 1)) for i in range(5)]
    lift = MaternKernel(learn_nu=True)
    gram = signature_gram(paths, static_kernel=lift, order=4, normalize=True)
    np.testing.assert_allclose(heat(plots.plot_signature_gallery(lift, paths)[0, 3]), gram, atol=1e-6)
    assert lift.raw_nu_constraint.lower_bound < 0.5  # drawing leaves the caller's kernel alone


def test_a_familys_parameter_is_matched_by_id():
    paths = pd.DataFrame([[0, 1], [0, 2], [0, 4]], index=["a", "b", "c"])
    panels = plots.plot_signature_gallery(RBFKernel(), paths, parameter=pd.Series({"c": 4, "a": 1, "b": 2}))
    np.testing.assert_array_equal(panels[0, 2].lines[0].get_xdata(), [1, 2, 4])


def test_refusals():
    with pytest.raises(TypeError, match=r"dates.*Convert them to numbers"):
        plots.plot_samples(RBFKernel(), pd.date_range("2020", periods=5))
    with pytest.raises(ValueError, match="must increase"):
        plots.plot_covariance(np.eye(3), [0, 2, 1])
    with pytest.raises(ValueError, match="has 2 panels, but ax holds 1"):
        plots.plot_gallery(RBFKernel(), ax=plt.gca())
    with pytest.raises(ValueError, match="evenly spaced"):
        plots.plot_process(RBFKernel(), TIMES**2)
    with pytest.raises(ValueError, match="square matrix"):
        plots.plot_covariance(np.ones((2, 3)))


@pytest.mark.parametrize(
    ("example", "pictures"),
    [
        ("kernel_gallery", {"kernel_gallery", "signature_gallery"}),
        ("rough_processes", {"rough_processes", "long_memory"}),
    ],
)
@pytest.mark.usefixtures("plain_layout")
def test_examples_write_their_pictures(example, pictures, tmp_path):
    runpy.run_path(EXAMPLES / f"{example}.py")["main"](tmp_path)
    assert {picture.stem for picture in tmp_path.glob("*.png")} == pictures


@pytest.mark.usefixtures("plain_layout")
def test_co2_forecast_beats_repeating_the_last_year_on_its_trend(tmp_path, capsys):
    example = runpy.run_path(EXAMPLES / "co2_forecast.py")
    example["main"](tmp_path, origins=[1972, 1976])  # two from which the plain band misses
    lines = capsys.readouterr().out.splitlines()
    ours, *theirs = (list(map(float, line.split()[1:4])) for line in lines[1:4])
    plain_coverage, widened_coverage = (int(lines[row].split()[-1].rstrip("%")) for row in (1, 4))
    assert widened_coverage > plain_coverage
    years, co2 = example["monthly_means"]()
    seen = co2[years < example["FIRST_HELD_OUT_YEAR"]]
    naive = np.tile(seen[-12:], 10) + np.repeat(np.arange(1, 11), 12) * (seen[-12:] - seen[-24:-12]).mean()
    assert ours[2] < np.sqrt(np.mean((naive - co2[len(seen) :]) ** 2))
    assert all(ours[1] > fixed_nu[1] for fixed_nu in theirs)  # learning ν can only raise the likelihood
    assert (tmp_path / "co2_forecast.png").exists()
