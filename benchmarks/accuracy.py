"""The default estimators on archive data, beside aeon's MiniRocket: python benchmarks/accuracy.py FOLDER [NAME ...]

FOLDER holds a NAME.npz for each set, with `train_x` and `test_x` of shape (n, length, channels), padded with NaN at
the end, and `train_y` and `test_y`. A set with an array `classes` is a classification problem. Both run on one thread,
in turns, and are timed by the processor time of fitting and predicting. Without aeon, pass --no-minirocket. To install
it so that it downgrades nothing:

    pip install --no-deps --target build/aeon aeon==1.6.0 deprecated wrapt
    PYTHONPATH=build/aeon python benchmarks/accuracy.py FOLDER
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from measuring import machine
from recording import record
from scipy.stats import norm
from sklearn.metrics import accuracy_score, log_loss, root_mean_squared_error
from threadpoolctl import threadpool_limits

import gpsig

LONG_SECONDS = 30


def ours(train_x, train_y, test_x, test_y, classify, seed):
    start = time.process_time()
    if classify:
        model = gpsig.SignatureGPClassifier(random_state=seed).fit(train_x, train_y)
        probabilities = model.predict_proba(test_x)
        scores = {
            "accuracy": accuracy_score(test_y, model.classes_[probabilities.argmax(1)]),
            "log-loss": log_loss(test_y, probabilities, labels=model.classes_),
        }
    else:
        mean, std = gpsig.SignatureGPRegressor(random_state=seed).fit(train_x, train_y).predict(test_x, return_std=True)
        inside = np.abs(mean - test_y) <= norm.ppf(0.95) * std
        scores = {"RMSE": root_mean_squared_error(test_y, mean), "inside 90 %": inside.mean()}
    return scores | {"seconds": time.process_time() - start}


def minirocket(train_x, train_y, test_x, test_y, classify, seed):
    from aeon.classification.convolution_based import MiniRocketClassifier
    from aeon.regression.convolution_based import MiniRocketRegressor

    # It needs one length, of at least 9, so each path's last point is repeated.
    length = max(9, train_x.shape[1], test_x.shape[1])
    train_x, test_x = (gpsig.unpack(gpsig.pack(x, length=length), x.shape[2]).mT.numpy() for x in (train_x, test_x))
    model = (MiniRocketClassifier if classify else MiniRocketRegressor)(n_jobs=1, random_state=seed)
    start = time.process_time()
    predicted = model.fit(train_x, train_y).predict(test_x)
    name, metric = ("accuracy", accuracy_score) if classify else ("RMSE", root_mean_squared_error)
    return {f"MiniRocket {name}": metric(test_y, predicted), "MiniRocket seconds": time.process_time() - start}


def print_table(rows, mean):
    table = pd.DataFrame(rows).T
    if mean:
        table.loc["Mean"] = table.mean()
    if mean and "time ratio" in table:
        print(f"\nThe median ratio of the times is {table['time ratio'].drop('Mean').median():.1f}.")
    print("\n| Set | " + " | ".join(table.columns) + " |\n" + "|---" * (table.shape[1] + 1) + "|")
    for name, row in table.iterrows():
        cells = (
            format(value, ".1f" if key.endswith(("seconds", "ratio")) else "#.3g" if "RMSE" in key else ".3f")
            for key, value in row.items()
        )
        print(f"| {name} | " + " | ".join(cells) + " |")


def once_compiled(method, *arguments):
    """A method's scores. Compilation is brief, and is left out by running any brief job again."""
    for _ in range(2):
        with threadpool_limits(1):  # each time, since Numba raises OpenMP's limit when it starts
            scores = method(*arguments)
        if max(value for key, value in scores.items() if key.endswith("seconds")) > LONG_SECONDS:
            break
    return scores


def measure(files, methods, seed):
    """Each set's scores, apart for classification (True) and regression."""
    results = {True: {}, False: {}}
    for file in files:
        with np.load(file) as data:
            split, classify = [data[key] for key in ("train_x", "train_y", "test_x", "test_y")], "classes" in data
        scores = {}
        for method in methods:
            scores |= once_compiled(method, *split, classify, seed)
        if len(methods) > 1:
            scores["time ratio"] = scores["seconds"] / scores["MiniRocket seconds"]
        results[classify][file.stem] = scores
        print(file.stem, ", ".join(f"{key} {value:.4g}" for key, value in scores.items()), flush=True)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the sets to run; by default, all")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-minirocket", action="store_true")
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/accuracy.json")
    arguments = parser.parse_args()
    files = [arguments.folder / f"{name}.npz" for name in arguments.names] or sorted(arguments.folder.glob("*.npz"))
    if not files or not all(file.is_file() for file in files):
        parser.error(f"{arguments.folder} must hold a NAME.npz for each set")
    methods = [ours] if arguments.no_minirocket else [ours, minirocket]

    with threadpool_limits(1):
        print(machine())
        results = measure(files, methods, arguments.seed)
        if arguments.record:
            rows = [{"set": name} | scores for task in results.values() for name, scores in task.items()]
            record("accuracy", rows, command="python benchmarks/accuracy.py FOLDER --record")
    for classify, rows in results.items():
        if rows:
            print_table(rows, mean=classify)


if __name__ == "__main__":
    main()
