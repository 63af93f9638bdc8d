"""The models on public regression sets, beside extra trees on summary statistics.

Each set is cut to 250 training and 250 test paths. Its gaps are filled, and its times, covariates and groups left out.
An error is the RMSE over that of the training mean. A log score is the mean negative log density of the standardised
targets, less its constant. Seconds are processor time for fitting and predicting.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from recording import record, show
from scipy.stats import gmean, norm
from sklearn.ensemble import ExtraTreesRegressor

from gpsig import SignatureGPRegressor
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.views.table import MODEL_VIEWS

MOST_PATHS = 250
DEVIATIONS = norm.ppf(0.95)  # on each side of a 90 % interval
SETS = (
    *("BatchDryer", "BatteryLifeCycles", "Covid3Month", "FloodModeling1", "HydraulicAccumulator", "MedflyEggs"),
    *("PBCNextBilirubin", "RainfallRunoff", "Tecator", "TurbofanFD001"),
)


def read_set(file):
    """Training paths, their targets, test paths and theirs."""
    arrays = np.load(file)
    medians = pd.Series(np.nanmedian(arrays["train_x"], axis=(0, 1)))
    rng = np.random.default_rng(0)

    def filled(path):
        table = pd.DataFrame(path.astype(float))
        return table.loc[: table.last_valid_index()].interpolate(limit_direction="both").fillna(medians).to_numpy()

    for split in ("train", "test"):
        paths, targets = arrays[f"{split}_x"], arrays[f"{split}_y"].astype(float)
        count = len(targets)
        kept = np.sort(rng.choice(count, MOST_PATHS, replace=False)) if count > MOST_PATHS else np.arange(count)
        yield [filled(path) for path in paths[kept]]
        yield targets[kept]


def area(rng, count):
    """The area that a walk in the plane sweeps."""
    paths = rng.normal(size=(count, 30, 2)).cumsum(1)
    return paths, np.trapezoid(paths[..., 0], paths[..., 1])


def pulses(rng, count):
    """Which of two pulses comes first, times their heights."""
    centres, heights = rng.uniform(5, 55, (count, 2)), rng.uniform(0.5, 1.5, (count, 2))
    paths = heights[:, None] * np.exp(-((np.arange(60)[:, None] - centres[:, None]) ** 2) / 8)
    return paths + rng.normal(0, 0.03, paths.shape), np.tanh(np.diff(centres)[:, 0] / 2) * heights.prod(1)


def summary_statistics(path):
    steps = np.diff(path, axis=0) if len(path) > 1 else np.zeros_like(path)
    features = [[len(path)], path[0], path[-1]]
    for values in (path, steps):
        for count in (1, 2, 4):
            for part in np.array_split(values.repeat(count if len(values) < count else 1, axis=0), count):
                features += [part.mean(0), part.std(0), np.quantile(part, np.linspace(0, 1, 5), axis=0).ravel()]
    return np.concatenate(features)


def trees(paths, targets, new_paths):
    forest = ExtraTreesRegressor(200, max_features=0.33, random_state=0)
    forest.fit([summary_statistics(path) for path in paths], targets)
    return forest.predict([summary_statistics(path) for path in new_paths]), None


def exact(paths, targets, new_paths, kind=ExactPathGP, **options):
    mean, variance = kind(paths, targets, **options).fit(verbose=False).predict(new_paths, observation_noise=True)
    return mean.numpy(), variance.sqrt().numpy()


def regressor(paths, targets, new_paths):
    return SignatureGPRegressor(random_state=0).fit(paths, targets).predict(new_paths, return_std=True)


METHODS = {
    "trees": trees,
    "ExactPathGP": exact,
    "without the signature part": partial(exact, views=[name for name in MODEL_VIEWS if name != "path"]),
    "only the signature part": partial(exact, views=["path"]),
    "SignatureGPRegressor": regressor,
    "VariationalPathGP": partial(exact, kind=VariationalPathGP),
    "64 inducing paths": partial(exact, kind=VariationalPathGP, inducing=64),
}


def score(method, paths, targets, new_paths, truth):
    start = time.process_time()
    mean, std = METHODS[method](paths, targets, new_paths)
    row = {"method": method, "seconds": time.process_time() - start}
    row["error"] = np.sqrt(np.mean((mean - truth) ** 2) / np.mean((targets.mean() - truth) ** 2))
    if std is not None:
        row["inside"] = np.mean(np.abs(mean - truth) < DEVIATIONS * std)
        row["log score"] = np.mean(np.log(std / targets.std()) + ((mean - truth) / std) ** 2 / 2)
    return row


def summary(rows):
    for method, table in pd.DataFrame(rows).groupby("method", sort=False):
        means = table[["inside", "log score"]].mean().dropna().to_dict()
        yield {"set": "all ten", "method": method, "seconds": gmean(table.seconds), "error": gmean(table.error)} | means


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds NAME.npz for each set, as benchmarks/accuracy.py describes")
    folder = parser.parse_args().folder
    rng = np.random.default_rng(0)
    simulated = {make.__name__: [*make(rng, 150), *make(rng, MOST_PATHS)] for make in (area, pulses)}
    for method in METHODS:  # which compiles the solver
        score(method, *area(rng, 20), *area(rng, 5))

    real = {name: list(read_set(folder / f"{name}.npz")) for name in SETS}
    rows = [{"set": name} | score(method, *data) for name, data in real.items() for method in METHODS]
    rows += summary(rows[:])
    rows += [{"set": name} | score(method, *data) for name, data in simulated.items() for method in METHODS]
    record("regression", show("regression", rows), "python benchmarks/regression.py FOLDER")


if __name__ == "__main__":
    main()
