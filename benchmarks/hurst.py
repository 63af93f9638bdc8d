"""`estimate_hurst`'s bias, coverage and refusals, its value on the Nile minima, and `mmd_test`'s level and power."""

import argparse
import warnings
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
from recording import report
from scipy.signal import lfilter

from gpsig import FractionalBrownianKernel, FractionalNoiseKernel, mmd_test
from gpsig.processes import estimate_hurst, sample

LENGTH = 1000
SHORT_LENGTH = 100


def hurst_table(length, trials, rng):
    """The last two columns are for kind=None."""
    for hurst in (0.1, 0.3, 0.5, 0.7, 0.9):
        for kind, kernel in [("noise", FractionalNoiseKernel(hurst)), ("motion", FractionalBrownianKernel(hurst))]:
            rows = []
            for series in sample(kernel, np.arange(length), n_samples=trials, seed=rng):
                with warnings.catch_warnings(record=True, action="always") as warned:
                    estimate = estimate_hurst(series, check=False)
                wrong = estimate.kind != kind
                if wrong:
                    estimate = estimate_hurst(series, kind=kind, check=False)
                rows.append((*estimate, wrong, wrong and not warned))
            values, errors, misread, silent = np.array(rows).T
            yield {
                "H": hurst,
                "kind": kind,
                "bias": values.mean() - hurst,
                "spread": values.std(),
                "standard error": np.median(errors),
                "95 % coverage": np.mean(abs(values - hurst) < 1.96 * errors),
                "misread": misread.mean(),
                "with no warning": silent.mean(),
            }


def refusal(series, kind=None):
    """The message with which the series is refused, or an empty one."""
    try:
        with warnings.catch_warnings(action="ignore"):
            estimate_hurst(series, kind=kind)
    except ValueError as error:
        return str(error)
    return ""


def false_alarm_table(length, trials, rng):
    """True noises and motions, with and without their `kind`."""
    for hurst in (0.05, 0.1, 0.3, 0.5, 0.7, 0.9, 0.95):
        noise = sample(FractionalNoiseKernel(hurst), np.arange(length), n_samples=2 * trials, seed=rng)
        motion = noise[trials:].cumsum(axis=1)
        cases = [(noise[:trials], "noise"), (motion, "motion"), (noise[:trials], None), (motion, None)]
        refusals = [bool(refusal(series, kind)) for each, kind in cases for series in each]
        yield {"length": length, "H": hurst, "calls": len(refusals), "refused": sum(refusals)}


def power_table(length, trials, rng):
    """White noise of variance 1, changed, with kind=None."""
    steps = np.arange(length)
    cases = {
        "a sine of amplitude 0.3": ("a cycle", lambda white: white + 0.3 * np.sin(2 * np.pi * steps / 50)),
        "a sine of amplitude 0.5": ("a cycle", lambda white: white + 0.5 * np.sin(2 * np.pi * steps / 50)),
        "a rise of 0.5": ("a trend", lambda white: white + 0.5 * steps / length),
        "a rise of 1": ("a trend", lambda white: white + steps / length),
        "autoregression at 0.5": ("short memory", lambda white: lfilter([1], [1, -0.5], white)),
        "autoregression at 0.8": ("short memory", lambda white: lfilter([1], [1, -0.8], white)),
    }
    for name, (cause, change) in cases.items():
        changed = [change(white) for white in rng.normal(size=(trials, length))]
        messages = [refusal(series) for series in changed]
        refused = np.mean([bool(message) for message in messages])
        named = np.mean([cause in message for message in messages])
        with warnings.catch_warnings(action="ignore"):
            unchecked = np.median([estimate_hurst(series, check=False).hurst for series in changed])
        yield {"changed by": name, "refused": refused, "rightly named": named, "H with check=False": unchecked}


def mmd_table(trials, rng):
    """At the 5 % level, for 20 against 20 fractional Brownian paths of 50 points."""

    def paths(hurst, standardized):
        x = sample(FractionalBrownianKernel(hurst), np.linspace(0, 1, 50), n_samples=20, seed=rng)
        return (x - x.mean(axis=1, keepdims=True)) / x.std(axis=1, keepdims=True) if standardized else x

    cases = [(0.5, 0.5, False), (0.3, 0.3, False), (0.3, 0.5, False), (0.45, 0.5, False), (0.3, 0.5, True)]
    for first, second, standardized in cases:
        count = 5 * trials if first == second else trials
        results = [mmd_test(paths(first, standardized), paths(second, standardized), seed=rng) for _ in range(count)]
        rejected = np.mean([result.p_value <= 0.05 for result in results])
        yield {"H": f"{first} and {second}", "standardised": standardized, "rejected": rejected, "trials": count}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="a folder with nile_minima.csv (columns year and level)")
    parser.add_argument("--trials", type=int, default=400)
    options = parser.parse_args()
    trials = options.trials
    command = f"python benchmarks/hurst.py --trials {trials}"
    if options.data:
        hurst, error = estimate_hurst(pd.read_csv(options.data / "nile_minima.csv")["level"])
        report("hurst_nile", [{"H": hurst, "standard error": error}], "python benchmarks/hurst.py FOLDER")
    report("hurst", hurst_table(LENGTH, trials, np.random.default_rng(LENGTH)), command)
    alarms = [
        false_alarm_table(length, trials // 4, np.random.default_rng(length)) for length in (SHORT_LENGTH, LENGTH)
    ]
    report("hurst_false_alarms", chain(*alarms), command)
    report("hurst_misfits", power_table(LENGTH, trials // 4, np.random.default_rng(LENGTH)), command)
    report("mmd_test", mmd_table(trials, np.random.default_rng(0)), command)
