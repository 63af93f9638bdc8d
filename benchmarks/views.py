"""What the views, and the signature kernel, contribute to the classifier: python benchmarks/views.py FOLDER

FOLDER is as for accuracy.py. Only the training splits of its classification sets are read. From each of them, and from
each simulated problem, a few dozen paths train and up to 200 others test, three times over.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from recording import record
from simulated import PROBLEMS
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedShuffleSplit

from gpsig import SignatureGPClassifier
from gpsig.views.patterns import PATTERN_VIEWS
from gpsig.views.table import CLASSIFIER_VIEWS

TRAINING_PATHS = 30
PATHS_IN_CLASS = 4  # if that makes more
TEST_PATHS = 200
REPEATS = 3


def without(*names):
    return {"views": [name for name in CLASSIFIER_VIEWS if name not in names]}


def variants(each_view):
    """For each row of the table, the classifier's options."""
    rows = {
        "default": {},
        "without the signature part": without("path"),
        "only the signature part": {"views": ["path"]},
        "no patterns": without(*PATTERN_VIEWS),
        "only patterns": {"views": [name for name in CLASSIFIER_VIEWS if name in PATTERN_VIEWS]},
        "no learned scales": {"steps": 0},
    }
    return rows | {f"without {name}": without(name) for name in CLASSIFIER_VIEWS if each_view and name != "path"}


def problems(folder):
    """Whether each is simulated, its paths and their classes."""
    for file in sorted(folder.glob("*.npz")):
        with np.load(file) as data:
            if "classes" in data:
                yield False, data["train_x"], data["train_y"]
    for problem in PROBLEMS:
        yield True, *problem(np.random.default_rng(0))


def score(options, paths, classes):
    """The mean accuracy and log-loss."""
    training = min(len(classes) // 2, max(TRAINING_PATHS, PATHS_IN_CLASS * len(set(classes))))
    testing = min(TEST_PATHS, len(classes) - training)
    splits = StratifiedShuffleSplit(REPEATS, train_size=training, test_size=testing, random_state=0)
    scores = []
    for train, test in splits.split(classes, classes):
        classifier = SignatureGPClassifier(random_state=0, **options).fit([paths[i] for i in train], classes[train])
        probabilities = classifier.predict_proba([paths[i] for i in test])
        is_right = classifier.classes_[probabilities.argmax(1)] == classes[test]
        scores.append([is_right.mean(), log_loss(classes[test], probabilities, labels=classifier.classes_)])
    return np.mean(scores, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--each", action="store_true", help="add a row without each view")
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/views.json")
    arguments = parser.parse_args()
    if not any(arguments.folder.glob("*.npz")):
        parser.error(f"{arguments.folder} must hold a NAME.npz for each set")

    sets = list(problems(arguments.folder))
    rows = []
    for label, options in variants(arguments.each).items():
        start = time.process_time()
        row = {"views": label}
        for kind, wanted in ("real", False), ("simulated", True):
            accuracy, loss = np.mean([score(options, *data) for simulated, *data in sets if simulated == wanted], 0)
            row |= {f"{kind} accuracy": accuracy, f"{kind} log-loss": loss}
        rows.append(row | {"seconds": time.process_time() - start})
        print(label, *(f"{value:.3f}" for value in list(rows[-1].values())[1:]), sep=" | ", flush=True)
    if arguments.record:
        record("views", rows, command=f"python benchmarks/views.py FOLDER{' --each' * arguments.each} --record")


if __name__ == "__main__":
    main()
