"""How often the models' 90 % intervals hold new targets, on simulated cases, with every option at its default.

Each case is drawn afresh for each seed. Coverage is the mean over seeds, and should lie between 85 and 95 %.
"""

import argparse
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from recording import record
from scipy.signal import lfilter
from scipy.stats import norm

from gpsig.models import ExactPathGP, VariationalPathGP

DEVIATIONS = norm.ppf(0.95)  # on each side of a 90 % interval
FIRST_SEED = 1000
TRAINING = 100  # paths, unless a case says otherwise
NEW = 400
LENGTH = 10
WINDOWS = 200
WINDOW = 16
AUTOCORRELATION = 0.9


class Case(NamedTuple):
    """Training data, and new data that is independent of it."""

    paths: np.ndarray
    targets: np.ndarray
    new_paths: np.ndarray
    new_targets: np.ndarray
    covariates: np.ndarray | None = None
    new_covariates: np.ndarray | None = None
    groups: np.ndarray | None = None
    until: int | None = None
    is_forecast: bool = False


def walks(rng, count=TRAINING + NEW, channels=2):
    return rng.normal(size=(count, LENGTH, channels)).cumsum(1)


def noisy(rng, values, std):
    return values + std * rng.normal(size=values.shape)


def area(paths):
    return np.trapezoid(paths[..., 0], paths[..., 1])


def split(paths, targets):
    return Case(paths[:-NEW], targets[:-NEW], paths[-NEW:], targets[-NEW:])


def plain(rng, count=TRAINING):
    paths = walks(rng, count + NEW)
    return split(paths, noisy(rng, area(paths), 2))


def noiseless(rng):
    paths = walks(rng)
    return split(paths, np.c_[np.tanh(paths[:, -1, 0] / 3), paths[..., 1].max(1)])


def noiseless_and_linear(rng):
    paths = walks(rng)
    return split(paths, paths[:, -1])


def odometer(rng):
    steps = rng.exponential(size=(TRAINING + NEW, LENGTH))
    paths = np.stack([steps.cumsum(1), rng.normal(size=steps.shape)], -1)
    return split(paths, noisy(rng, steps[:, LENGTH // 2 :].sum(1) / steps.sum(1), 0.03))


def constant_paths(rng):
    paths = walks(rng, channels=1)
    paths[::3] = 0
    paths += rng.normal(0, 5, (len(paths), 1, 1))
    return split(paths, noisy(rng, paths.mean((1, 2)), 0.5))


def wild_value(rng):
    paths = walks(rng)
    targets = noisy(rng, paths[:, -1, 0], 0.5)
    paths[3, 4, 0] = -9999
    return split(paths, targets)


def different_noises(rng):
    paths = walks(rng)
    return split(paths, noisy(rng, np.c_[paths[:, -1], paths[..., 0].mean(1)], np.array([0.2, 1, 5])))


def missing_targets(rng):
    case = different_noises(rng)
    return case._replace(targets=np.where(rng.random(case.targets.shape) < 0.3, np.nan, case.targets))


def horizons(rng, count, outputs):
    series = rng.normal(size=(count + NEW, LENGTH + outputs)).cumsum(1)
    return split(series[:, :LENGTH], series[:, LENGTH:])


def covariates(rng):
    paths = walks(rng)
    strain = rng.choice(["A", "B", "C"], len(paths))
    inoculum = rng.uniform(0.2, 1, len(paths))
    targets = noisy(rng, np.where(strain == "A", 0.5, 1) * paths[:, -1, 0] + 4 * inoculum, 0.7)
    table = np.stack([strain.astype(object), inoculum], 1)
    return split(paths, targets)._replace(covariates=table[:-NEW], new_covariates=table[-NEW:])


def running(rng):
    paths = walks(rng)
    return split(paths, noisy(rng, paths[..., 0].mean(1), 0.2))._replace(until=LENGTH // 2)


def groups(rng, count=25, size=6):
    """Each subject has a typical path, and an effect that no path shows. New paths are those of new subjects."""
    subjects = np.r_[np.arange(count).repeat(size), count + np.arange(NEW)]
    paths = walks(rng, count + NEW)[subjects] + 0.3 * walks(rng, len(subjects))
    effects = rng.normal(0, 1.5, count + NEW)[subjects]
    return split(paths, noisy(rng, paths[:, -1, 0] + effects, 0.3))._replace(groups=subjects[:-NEW])


def copies(rng, jitter, count=40, size=3):
    paths = walks(rng, count + NEW)
    case = split(paths, noisy(rng, paths[:, -1, 0], 1.5))
    return case._replace(paths=noisy(rng, case.paths.repeat(size, 0), jitter), targets=case.targets.repeat(size))


def windows(rng, ahead, standardise=False, jitter=0.0, decimals=None):
    """Sliding windows of one AR(1) series. Each new path is from a series of its own."""

    def series(count, length):
        return lfilter([1], [1, -AUTOCORRELATION], rng.normal(size=(count, 100 + length)))[:, 100:]

    span = WINDOW + max(ahead)
    spans = np.r_[sliding_window_view(series(1, WINDOWS + span - 1)[0], span), series(NEW, span)]
    if standardise:
        spans = (spans - spans[:, :WINDOW].mean(1, keepdims=True)) / spans[:, :WINDOW].std(1, keepdims=True)
    paths = noisy(rng, spans[:, :WINDOW], jitter)
    if decimals is not None:
        paths = paths.round(decimals)
    return split(paths, spans[:, WINDOW - 1 + np.array(ahead)])._replace(is_forecast=True)


FOR_BOTH_MODELS = {
    "Area under a path": plain,
    "An odometer as first channel": odometer,
    "Constant paths": constant_paths,
    "One wild value": wild_value,
    "Outputs with different noises": different_noises,
    "Missing targets": missing_targets,
    "Covariates": covariates,
    "6 horizons": partial(horizons, count=TRAINING, outputs=6),
    "No noise": noiseless,
    "No noise, and linear": noiseless_and_linear,
}
FOR_THE_EXACT_MODEL = {
    "Area, from 30 paths": partial(plain, count=30),
    "12 horizons, from 30 paths": partial(horizons, count=30, outputs=12),
    "40 horizons, from 14 paths": partial(horizons, count=14, outputs=40),
    "A path half run": running,
}
RELATED = {
    "25 groups of 6": groups,
    "Exact copies": partial(copies, jitter=0),
    "Jittered copies": partial(copies, jitter=0.02),
    "Windows, 1 step ahead": partial(windows, ahead=[1]),
    "Windows, 10 steps ahead": partial(windows, ahead=[10]),
    "Windows, 4 horizons": partial(windows, ahead=[1, 2, 5, 10]),
    "Windows, each standardised": partial(windows, ahead=[3], standardise=True),
    "Windows, each standardised and rounded": partial(windows, ahead=[3], standardise=True, decimals=1),
    "Windows, each jittered": partial(windows, ahead=[10], jitter=0.05),
}
CASES = {ExactPathGP: FOR_BOTH_MODELS | FOR_THE_EXACT_MODEL | RELATED, VariationalPathGP: FOR_BOTH_MODELS | RELATED}


def errors_and_deviations(kind, case):
    """For the new targets, each `(paths, outputs)`."""
    options = {} if case.groups is None else {"groups": case.groups}
    model = kind(case.paths, case.targets, covariates=case.covariates, **options)
    model = model.fit(verbose=False) if case.until is None else model.until(case.until, verbose=False)
    mean, variance = model.predict(case.new_paths, covariates=case.new_covariates, observation_noise=True)
    return (mean.numpy() - case.new_targets).reshape(NEW, -1), variance.sqrt().numpy().reshape(NEW, -1)


def measure(kind, name, seeds):
    cases = [CASES[kind][name](np.random.default_rng(FIRST_SEED + seed)) for seed in range(seeds)]
    errors, deviations = np.stack([errors_and_deviations(kind, case) for case in cases], 1)
    covered = (np.abs(errors) < DEVIATIONS * deviations).mean(1)
    row = {
        "model": kind.__name__,
        "case": name,
        "seeds": seeds,
        "coverage": covered.mean(),
        "standard error": covered.mean(1).std() / np.sqrt(max(1, seeds - 1)),
        "least for an output": covered.mean(0).min(),
        "RMSE": np.sqrt(np.mean(errors**2)),
    }
    if cases[0].is_forecast:
        row["RMSE of the last value"] = np.sqrt(np.mean([(c.new_paths[:, -1:] - c.new_targets) ** 2 for c in cases]))
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20, help="for the exact model; the variational one gets a quarter")
    parser.add_argument("--only", help="run just the cases whose name holds this text, and record nothing")
    arguments = parser.parse_args()
    rows = []
    for kind, cases in CASES.items():
        seeds = arguments.seeds if kind is ExactPathGP else max(1, arguments.seeds // 4)
        for name in (name for name in cases if (arguments.only or "") in name):
            rows.append(measure(kind, name, seeds))
            print(*(f"{value:.3f}" if isinstance(value, float) else value for value in rows[-1].values()), sep=" | ")
    if arguments.only is None:
        record("calibration", rows)


if __name__ == "__main__":
    main()
