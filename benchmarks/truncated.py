"""The truncated kernel beside the full one, in an exact GP: python benchmarks/truncated.py FOLDER [NAME ...]

FOLDER is as for accuracy.py. Each `ExactPathGP` has one signature kernel, on at most 300 training paths and 1,000
test paths, averaged down to at most 64 points. Classes are fitted as indicator vectors.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from recording import record
from sklearn.metrics import r2_score

from gpsig.models import ExactPathGP

MOST_TRAINING = 300
MOST_TEST = 1000
MOST_POINTS = 64
KERNELS = {"full": {"views": ["path"], "length": None}, "truncated": {"depth": 4, "order": 1}}


def shortened(path):
    path = path[~np.isnan(path).all(1)]
    return np.stack([window.mean(0) for window in np.array_split(path, min(len(path), MOST_POINTS))])


def some(paths, targets, most):
    chosen = np.random.default_rng(0).permutation(len(paths))[:most]
    return [shortened(path) for path in paths[chosen].astype(float)], targets[chosen]


def compare(file):
    with np.load(file) as data:
        train_x, train_y = some(data["train_x"], data["train_y"], MOST_TRAINING)
        test_x, test_y = some(data["test_x"], data["test_y"], MOST_TEST)
        classes = np.unique(train_y) if "classes" in data else None
    targets = train_y if classes is None else (train_y[:, None] == classes).astype(float)
    row = {"set": file.stem}
    for name, options in KERNELS.items():
        start = time.process_time()
        mean = ExactPathGP(train_x, targets, **options).fit(verbose=False).predict(test_x)[0].numpy()
        if classes is None:
            row[f"{name}: R²"] = float(r2_score(test_y, mean))
        else:
            row[f"{name}: accuracy"] = float(np.mean(classes[mean.argmax(1)] == test_y))
        row[f"{name}: CPU seconds"] = time.process_time() - start
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", help="the sets to run; by default all, and then the figures are recorded")
    arguments = parser.parse_args()
    files = [arguments.folder / f"{name}.npz" for name in arguments.names] or sorted(arguments.folder.glob("*.npz"))
    if not files or not all(file.is_file() for file in files):
        parser.error(f"{arguments.folder} must hold a NAME.npz for each set")

    warm = np.random.default_rng(0).normal(size=(20, 5, 2))
    for options in KERNELS.values():  # compilation is not timed
        ExactPathGP(warm, warm[:, -1, 0], **options).fit(steps=1, verbose=False)
    rows = []
    for file in files:
        rows.append(compare(file))
        print(rows[-1], flush=True)
    if not arguments.names:
        record("truncated", rows, "python benchmarks/truncated.py FOLDER")


if __name__ == "__main__":
    main()
