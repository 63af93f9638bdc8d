"""One running model for all times, beside a model fitted for each; a tank's level; and the cost of one more step."""

import argparse
import runpy
import time
from pathlib import Path

import numpy as np
import pandas as pd
from recording import record, show
from regression import DEVIATIONS

from gpsig.models import ExactPathGP, RunningPathGP

HOURS = (4, 12, 20, 24)
TRAIN, TEST = 60, 200
run_batches = runpy.run_path(str(Path(__file__).parents[1] / "examples/running_batch.py"))["run_batches"]


def scores(mean, variance, truth):
    """The RMSE over the truth's spread, and the share inside the 90 % intervals."""
    errors = np.asarray(mean) - truth
    return np.sqrt(np.mean(errors**2)) / truth.std(), np.mean(abs(errors) < DEVIATIONS * np.asarray(variance) ** 0.5)


def culture(seed):
    rng = np.random.default_rng([2, seed])
    paths, facts, titres = run_batches(TRAIN, rng)
    new_paths, new_facts, truth = run_batches(TEST, rng)
    running = RunningPathGP(paths, np.log(titres), covariates=facts).fit(verbose=False)
    means, variances = running.predict(new_paths, covariates=new_facts)
    whole = ExactPathGP(paths, np.log(titres), covariates=facts)
    for hour in HOURS:
        row = {"case": f"culture, hour {hour}"}
        row["error"], row["inside"] = scores(means[:, hour], variances[:, hour], np.log(truth))
        own = whole.until(hour, verbose=False).predict(new_paths, covariates=new_facts, observation_noise=True)
        row["until error"], row["until inside"] = scores(*own, np.log(truth))
        yield row


def tanks(count, rng, steps=60):
    """Inflows that are switched now and then, and the level of a tank that drains as the root of its level."""
    switches = (rng.random((count, steps)) < 0.15).cumsum(1)
    inflows = np.take_along_axis(rng.uniform(0, 1, (count, steps + 1)), switches, axis=1)
    levels = np.ones((count, steps))
    for step in range(1, steps):
        levels[:, step] = np.maximum(levels[:, step - 1] + 0.4 * inflows[:, step] - 0.2 * levels[:, step - 1] ** 0.5, 0)
    return inflows, levels


def tank(seed):
    rng = np.random.default_rng([3, seed])
    inflows, levels = tanks(30, rng)
    new_inflows, truth = tanks(50, rng)
    model = RunningPathGP(inflows, levels + rng.normal(0, 0.02, levels.shape)).fit(verbose=False)
    row = {"case": "tank"}
    row["error"], row["inside"] = scores(*model.predict(new_inflows), truth + rng.normal(0, 0.02, truth.shape))
    seconds = []
    for step in range(2, inflows.shape[1]):
        start = time.perf_counter()
        model.predict([new_inflows[0, :step]], start=-1)
        seconds.append(time.perf_counter() - start)
    yield row | {"ms for a step": 1000 * np.median(seconds)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    table = pd.DataFrame([row for case in (culture, tank) for seed in seeds for row in case(seed)])
    means = table.groupby("case", sort=False).mean()
    record("running", show("running", [{"case": case, **row.dropna()} for case, row in means.iterrows()]))
