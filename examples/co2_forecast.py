"""Forecast Mauna Loa's CO2 with a learned Matérn order, beside scikit-learn's GP of the same structure.

The kernel is a trend, plus a yearly cycle that drifts, plus irregularities, plus noise. The irregularities are a Matérn
process, whose ν says how rough the months are. The trend is Matérn 5/2: an RBF trend is analytic, and so takes the past
to fix the growth rate of years to come. Both libraries start from the same values and maximise the same marginal
likelihood by L-BFGS-B. scikit-learn cannot learn ν, so it is fitted at 1/2 and at its default of 3/2, and the
picture shows the likelier of the two.

A GP's band takes its hyperparameters as known, and is too narrow for a forecast years ahead. So gpsig's is widened by
the factor at which it would have held 95 % of the months in trial forecasts within the training years.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import torch
from botorch.models import SingleTaskGP
from botorch.optim.fit import fit_gpytorch_mll_scipy
from gpytorch import ExactMarginalLogLikelihood
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, PeriodicKernel, RBFKernel, ScaleKernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean
from scipy.stats import norm
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, ExpSineSquared, Matern, WhiteKernel

from gpsig import MaternKernel
from gpsig.datasets import load_mauna_loa

FIRST_HELD_OUT_YEAR = 1992
ORIGINS = range(1970, FIRST_HELD_OUT_YEAR - 1)  # of the trial forecasts
HORIZON = 10  # years
COVERAGE = 0.95
BAND_DEVIATIONS = norm.ppf((1 + COVERAGE) / 2)  # on each side


class Forecast(NamedTuple):
    mean: np.ndarray
    deviation: np.ndarray
    nu: float
    log_likelihood: float


def monthly_means() -> tuple[np.ndarray, np.ndarray]:
    years, co2 = load_mauna_loa()
    _, month, weeks = np.unique(np.floor(12 * years), return_inverse=True, return_counts=True)
    return np.bincount(month, years) / weeks, np.bincount(month, co2) / weeks


def forecast_with_gpsig(years: np.ndarray, co2: np.ndarray, future: np.ndarray) -> Forecast:
    def logarithmic() -> Positive:  # as scikit-learn learns them; softplus crawls over several decades
        return Positive(transform=torch.exp, inv_transform=torch.log)

    def scaled(kernel: Kernel, variance: float) -> ScaleKernel:
        return ScaleKernel(kernel, outputscale_constraint=logarithmic()).initialize(outputscale=variance)

    trend = MaternKernel(2.5, lengthscale=50.0, lengthscale_constraint=logarithmic())
    cycle = PeriodicKernel(lengthscale_constraint=logarithmic()).initialize(lengthscale=1.0, period_length=1.0)
    cycle.raw_period_length.requires_grad_(False)
    drift = RBFKernel(lengthscale_constraint=logarithmic()).initialize(lengthscale=100.0)
    irregularities = MaternKernel(1.5, learn_nu=True, lengthscale=1.0, lengthscale_constraint=logarithmic())
    kernel = scaled(trend, 2500.0) + scaled(cycle * drift, 4.0) + scaled(irregularities, 0.5)
    noise = GaussianLikelihood(noise_constraint=logarithmic()).initialize(noise=0.1)

    x = torch.tensor(years)[:, None]
    y = torch.tensor(co2)[:, None]
    model = SingleTaskGP(x, y, likelihood=noise, covar_module=kernel, mean_module=ZeroMean(), outcome_transform=None)
    fit = fit_gpytorch_mll_scipy(ExactMarginalLogLikelihood(model.likelihood, model))
    with torch.no_grad():
        posterior = model.posterior(torch.tensor(future)[:, None], observation_noise=True)
    mean = posterior.mean.cpu().numpy().ravel()
    deviation = posterior.variance.sqrt().cpu().numpy().ravel()
    return Forecast(mean, deviation, irregularities.nu.item(), -fit.fval * len(years))


def forecast_with_scikit_learn(years: np.ndarray, co2: np.ndarray, future: np.ndarray, nu: float) -> Forecast:
    cycle = ExpSineSquared(1.0, periodicity=1.0, periodicity_bounds="fixed")
    variance = ConstantKernel(2500.0, constant_value_bounds=(1.0, 1e8))  # the default bound of 1e5 is too low
    trend = variance * Matern(50.0, nu=2.5)
    kernel = trend + 4.0 * cycle * RBF(100.0) + 0.5 * Matern(1.0, nu=nu) + WhiteKernel(0.1)
    model = GaussianProcessRegressor(kernel).fit(years[:, None], co2)
    return Forecast(*model.predict(future[:, None], return_std=True), nu, model.log_marginal_likelihood_value_)


def trial_errors(years: np.ndarray, co2: np.ndarray, origins: Iterable[int]) -> np.ndarray:
    """The sizes of the errors, in deviations, of models that are fitted up to each origin and forecast from there."""
    errors = []
    for origin in origins:
        seen = years < origin
        ahead = ~seen & (years < origin + HORIZON)
        level = co2[seen].mean()
        forecast = forecast_with_gpsig(years[seen], co2[seen] - level, years[ahead])
        errors.append(np.abs(forecast.mean + level - co2[ahead]) / forecast.deviation)
    return np.concatenate(errors)


def main(output: Path, origins: Iterable[int] = ORIGINS) -> None:
    years, co2 = monthly_means()
    seen = years < FIRST_HELD_OUT_YEAR
    level = co2[seen].mean()
    future = years[~seen]
    truth = co2[~seen]
    ours = forecast_with_gpsig(years[seen], co2[seen] - level, future)
    theirs = [forecast_with_scikit_learn(years[seen], co2[seen] - level, future, nu) for nu in (0.5, 1.5)]
    trials = trial_errors(years[seen], co2[seen], origins)
    widening = np.quantile(trials, COVERAGE) / BAND_DEVIATIONS
    widened = ours._replace(deviation=widening * ours.deviation)

    print(f"{'':14}{'nu':>6}{'log likelihood':>16}{'RMSE (ppm)':>12}{'log loss':>10}{'in 95 % band':>14}")
    for name, forecast in [
        ("gpsig", ours),
        *(("scikit-learn", forecast) for forecast in theirs),
        ("gpsig, widened", widened),
    ]:
        errors = forecast.mean + level - truth
        rmse = np.sqrt(np.mean(errors**2))
        log_loss = -norm.logpdf(errors, scale=forecast.deviation).mean()
        covered = np.mean(np.abs(errors) < BAND_DEVIATIONS * forecast.deviation)
        print(f"{name:14}{forecast.nu:6.2f}{forecast.log_likelihood:16.1f}{rmse:12.2f}{log_loss:10.2f}{covered:14.0%}")

    print(f"Trial forecasts held {np.mean(trials < BAND_DEVIATIONS):.1%}, so the band is widened {widening:.2f} times.")

    figure, axes = plt.subplots(1, 2, figsize=(12, 4), sharey=True, layout="constrained")
    shown = {"gpsig, band widened": widened, "scikit-learn": max(theirs, key=lambda forecast: forecast.log_likelihood)}
    for ax, (name, forecast) in zip(axes, shown.items(), strict=True):
        mean = forecast.mean + level
        margin = BAND_DEVIATIONS * forecast.deviation
        ax.plot(years[seen], co2[seen], ".", color="0.6", markersize=3, label="training months")
        ax.plot(future, truth, "k.", markersize=3, label="held out")
        ax.plot(future, mean, linewidth=1, label="forecast")
        ax.fill_between(future, mean - margin, mean + margin, alpha=0.25, label="95 % band")
        ax.set(title=f"{name}, ν = {forecast.nu:.2f}", xlabel="year")
        ax.set(xlim=(1980, 2002), xticks=range(1980, 2002, 5), ylim=(332, 385))
    axes[0].set_ylabel("CO₂ (ppm)")
    axes[0].legend(frameon=False)
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "co2_forecast.png", dpi=80)
    plt.close(figure)
    print(f"Wrote {output / 'co2_forecast.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for the picture")
    main(parser.parse_args().output)
