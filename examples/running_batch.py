"""Predict a fed-batch culture's final titre while it is still running, from simulated records of earlier batches.

Each batch has a strain and an inoculum, a feed and a temperature for every hour, and noisy readings of biomass and
glucose every three hours.
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from scipy.stats import norm

from gpsig import plots
from gpsig.models import ExactPathGP, RunningPathGP

CHANNELS = ["feed", "temperature", "biomass", "glucose"]
HOURS = 24
STEPS_IN_HOUR = 10
STRAINS = pd.DataFrame({"growth": [0.22, 0.30], "production": [0.06, 0.04]}, index=["A", "B"])  # rates, per hour


def schedules(count: int, knots: int, rng: np.random.Generator) -> np.ndarray:
    """`(count, HOURS + 1)` values from 0 to 1, in straight lines between random knots."""
    hours = np.arange(HOURS + 1)
    return np.array([np.interp(hours, np.linspace(0, HOURS, knots), rng.uniform(size=knots)) for _ in range(count)])


def run_batches(count: int, rng: np.random.Generator, knots: int = 5) -> tuple[np.ndarray, pd.DataFrame, np.ndarray]:
    """Paths of feed, temperature, biomass and glucose; the facts about each batch; and its titre."""
    facts = pd.DataFrame({"strain": rng.choice(STRAINS.index, count), "inoculum": rng.uniform(0.2, 1, count)})
    most_growth, most_production = STRAINS.loc[facts["strain"]].to_numpy().T
    feed = 1.6 * schedules(count, knots, rng)
    temperature = 33 + 4 * schedules(count, knots, rng)
    biomass, glucose, product = facts["inoculum"].to_numpy(), np.full(count, 3.0), np.zeros(count)
    readings = np.full((count, HOURS + 1, 2), np.nan)
    for hour in range(HOURS + 1):
        if hour % 3 == 0:
            readings[:, hour] = np.c_[biomass, glucose] * rng.lognormal(0, 0.05, (count, 2))
        # Cells grow best when warm, and produce best when cool and a little hungry.
        warmth = np.exp(-(((temperature[:, hour] - 36.5) / 3.5) ** 2))
        coolness = np.exp(-(((temperature[:, hour] - 33.5) / 4) ** 2))
        for _ in range(STEPS_IN_HOUR if hour < HOURS else 0):
            growth = most_growth * warmth * biomass * glucose / (0.5 + glucose + glucose**2 / 15)
            production = most_production * coolness * biomass * glucose / (0.2 + glucose + glucose**2 / 3)
            biomass = biomass + (growth - 0.015 * biomass) / STEPS_IN_HOUR
            glucose = np.maximum(glucose + (feed[:, hour] - 2 * growth - production) / STEPS_IN_HOUR, 0)
            product = product + (production - 0.01 * product) / STEPS_IN_HOUR
    paths = np.concatenate([feed[..., None], temperature[..., None], readings], axis=-1)
    return paths, facts, product * rng.lognormal(0, 0.05, count)


def main(output: Path, batches: int) -> None:
    rng = np.random.default_rng(0)
    paths, facts, titres = run_batches(batches, rng)
    new_paths, new_facts, truth = run_batches(100, rng)

    # One fit serves every hour. A titre's errors grow with it, so the target is its logarithm.
    running = RunningPathGP(paths, np.log(titres), covariates=facts).fit(verbose=False)
    mean, variance = (each.numpy(force=True) for each in running.predict(new_paths, covariates=new_facts))
    errors = mean - np.log(truth)[:, None]
    is_inside = np.abs(errors) < norm.ppf(0.95) * np.sqrt(variance)
    for hour in range(0, HOURS + 1, 6):
        error = np.sqrt(np.mean(errors[:, hour] ** 2))
        print(f"Hour {hour:2}: RMSE {error:.3f}, with {is_inside[:, hour].mean():.0%} inside their 90 % intervals")

    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(15, 4), layout="constrained")
    faulty = new_paths[0].copy()
    faulty[14:, 1] += 0.8 * np.arange(HOURS + 1 - 14)  # the thermometer drifts from hour 14
    plots.plot_running(running, faulty, covariates=new_facts[:1], truth=np.log(truth[0]), names=CHANNELS, ax=left)
    left.set(xlabel="hours run", ylabel="log of the final titre", title="A batch whose thermometer drifts")

    finished = ExactPathGP(paths, np.log(titres), covariates=facts).fit(verbose=False)
    plots.plot_predictions(finished, new_paths[:40], np.log(truth[:40]), covariates=new_facts[:40], ax=middle)
    worst = truth.argmin()
    plots.plot_effects(finished, new_paths[worst], covariates=new_facts.iloc[[worst]], names=CHANNELS, ax=right)
    right.set_title("Why the poorest batch was predicted poor")

    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "running_batch.png", dpi=80)
    plt.close(figure)
    print(f"Wrote {output / 'running_batch.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for the picture")
    parser.add_argument("--batches", type=int, default=80, help="the number of earlier batches")
    main(**vars(parser.parse_args()))
