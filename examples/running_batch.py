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

from gpsig.models import ExactPathGP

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


def main(output: Path, batches: int, every: int) -> None:
    rng = np.random.default_rng(0)
    paths, facts, titres = run_batches(batches, rng)
    new_paths, new_facts, truth = run_batches(300, rng)
    model = ExactPathGP(paths, np.log(titres), covariates=facts)  # a titre's errors grow with it

    hours = np.arange(every, HOURS + 1, every)
    predictions = []
    for hour in hours:
        so_far = new_paths[:, : hour + 1]
        mean, variance = model.until(hour, verbose=False).predict(so_far, covariates=new_facts, observation_noise=True)
        predictions.append(np.exp(norm.ppf([[0.05], [0.5], [0.95]], mean.cpu(), variance.sqrt().cpu())))
    lows, medians, highs = np.stack(predictions, axis=1)
    errors = np.sqrt(np.mean((medians - truth) ** 2, axis=1))
    covered = np.mean((lows <= truth) & (truth <= highs), axis=1)
    for hour, error, share in zip(hours, errors, covered, strict=True):
        print(f"Hour {hour:2}: RMSE {error:.3f} g/L, with {share:.0%} of the titres inside their 90 % intervals")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
    for name, batch in zip(("a poor", "a middling", "a good"), truth.argsort()[[30, 165, 280]], strict=True):
        (line,) = left.plot(hours, medians[:, batch], ".-", label=f"{name} batch")
        left.fill_between(hours, lows[:, batch], highs[:, batch], color=line.get_color(), alpha=0.15, linewidth=0)
        left.plot(HOURS + 1, truth[batch], "*", color=line.get_color(), markersize=11)
    left.set(xlabel="hours run", ylabel="final titre (g/L)", title="Predictions, 90 % intervals and true titres (★)")
    left.set_ylim(0, 1.2 * left.get_ylim()[1])  # room for the legend
    left.legend(loc="upper left", ncols=3, fontsize="small")
    right.plot(hours, errors, ".-", color="black", label="RMSE")
    right.axhline(truth.std(), color="grey", linewidth=1, label="spread of the titres")
    right.set(xlabel="hours run", ylabel="g/L", ylim=(0, None), title=f"300 new batches, from {batches} earlier ones")
    right.legend(loc="lower left")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "running_batch.png", dpi=80)
    plt.close(figure)
    print(f"Wrote {output / 'running_batch.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for the picture")
    parser.add_argument("--batches", type=int, default=80, help="the number of earlier batches")
    parser.add_argument("--every", type=int, default=3, help="the hours between predictions")
    main(**vars(parser.parse_args()))
