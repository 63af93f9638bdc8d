"""What each view, and the signature kernel, contribute to a classifier: python benchmarks/views.py FOLDER

FOLDER is as for accuracy.py. Only the training splits of its classification sets are read, up to 300 paths of each.
They and the simulated problems are cross-validated. Each view is made and solved once for a set, without its labels;
the weights and the calibration are learned in each fold. The control has an RBF kernel on each flattened view.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from recording import record
from simulated import PROBLEMS
from sklearn.model_selection import RepeatedStratifiedKFold
from torch.nn.functional import cross_entropy, one_hot

from gpsig.data.schema import Schema
from gpsig.estimators import training
from gpsig.estimators.kernel import SumOfViews, copy_static_kernel
from gpsig.estimators.mixture import MEAN_VARIANCE, best_mixture, with_unit_variance
from gpsig.estimators.observations import Observations
from gpsig.estimators.posterior import Posterior
from gpsig.estimators.probabilities import fit_softmax
from gpsig.views.pooling import Pooled
from gpsig.views.preparation import Preparation
from gpsig.views.rows import Views
from gpsig.views.table import DEFAULT_VIEWS, VIEWS

MOST_PATHS = 300
FEW_PATHS = 100  # a set with no more is cross-validated three times over
FOLDS = 4
PLAIN = ["outline", "slopes"]


@torch.no_grad()
def solve_grams(paths):
    """For each kernel, each view's Gram matrix."""
    points = Schema.learn(paths)[1].paths
    series = Preparation.learn(points, timed=False).series(points)
    views, rows = Views.learn(series, list(VIEWS), training.PATTERNS, 1, torch.Generator().manual_seed(0))
    grams = {"signature": {}, "RBF": {}}
    for name, part in SumOfViews(views, series.channels, copy_static_kernel(None)).by_name.items():
        part.start_amplitude(rows[name], VIEWS[name].geometry.log_norm)
        grams["signature"][name] = part(rows[name])
        squares = torch.cdist(rows[name].flatten(1), rows[name].flatten(1)).square()
        grams["RBF"][name] = (-squares / (2 * squares.median() + 1e-12)).exp()
    return grams


def fold_scores(grams, classes, train, test):
    """The accuracy and the log-loss of one fold, by the classifier's own steps."""
    frequencies = classes[train].bincount().double() / len(train)
    scale = (frequencies * (1 - frequencies)).mean().sqrt()
    outputs = (one_hot(classes[train]) - frequencies) / scale
    weights = outputs.new_ones(len(train))
    observations = Observations(outputs, weights, True, outputs[:, :0], None)
    mixture = best_mixture(grams[:, train][:, :, train], observations, None)
    covariance = MEAN_VARIANCE + torch.tensordot(mixture.variances, grams, dims=1)
    noises = mixture.log_noise.exp().expand(len(frequencies))
    posterior = Posterior.exact(covariance[train][:, train], observations, noises)

    held_out = posterior.leave_out(observations, noises).mean * scale + frequencies
    softmax = fit_softmax(held_out, classes[train], weights, frequencies, 0 * frequencies)
    indicators = posterior.predict(covariance[train][:, test], covariance[0, 0]).mean * scale + frequencies
    logits = softmax.sharpness * indicators + softmax.frequency_weight * frequencies.log()
    return float((logits.argmax(1) == classes[test]).double().mean()), float(cross_entropy(logits, classes[test]))


def cross_validate(grams, classes, simulated):
    repeats = 3 if len(classes) <= FEW_PATHS else 1
    folds = RepeatedStratifiedKFold(n_splits=FOLDS, n_repeats=repeats, random_state=0).split(classes, classes)
    # Simulated paths are plentiful, so a quarter of them train and the rest test.
    folds = [map(torch.from_numpy, fold[::-1] if simulated else fold) for fold in folds]
    unit_grams = with_unit_variance(grams)
    return np.mean([fold_scores(unit_grams, torch.from_numpy(classes).long(), *fold) for fold in folds], axis=0)


def variants(each_view):
    """For each row of the table, its kernel and its views."""
    default = list(DEFAULT_VIEWS)
    rows = {
        "default": ("signature", default),
        "default, RBF": ("RBF", default),
        "no patterns": ("signature", [name for name in default if not isinstance(VIEWS[name].source, Pooled)]),
        "only patterns": ("signature", [name for name in default if isinstance(VIEWS[name].source, Pooled)]),
        "no shapes": ("signature", [name for name in default if not VIEWS[name].of_shape]),
        "outline and slopes": ("signature", PLAIN),
        "outline and slopes, RBF": ("RBF", PLAIN),
        "all": ("signature", list(VIEWS)),
    }
    if each_view:
        rows |= {f"without {name}": ("signature", [own for own in default if own != name]) for name in default}
    return rows


def problems(folder):
    """Each one's name, whether it is simulated, its paths and their classes."""
    for file in sorted(folder.glob("*.npz")):
        with np.load(file) as data:
            if "classes" in data:
                chosen = np.random.default_rng(0).permutation(len(data["train_y"]))[:MOST_PATHS]
                yield file.stem, False, data["train_x"][chosen], data["train_y"][chosen]
    for problem in PROBLEMS:
        yield problem.__name__, True, *problem(np.random.default_rng(0))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--brief", action="store_true", help="leave out the rows that drop one view each")
    parser.add_argument("--record", action="store_true", help="write benchmarks/results/views.json")
    arguments = parser.parse_args()
    if not any(arguments.folder.glob("*.npz")):
        parser.error(f"{arguments.folder} must hold a NAME.npz for each set")

    chosen = variants(each_view=not arguments.brief)
    scores = {label: {} for label in chosen}
    for name, simulated, paths, classes in problems(arguments.folder):
        grams = solve_grams(paths)
        for label, (kernel, views) in chosen.items():
            scores[label][name, simulated] = cross_validate([grams[kernel][view] for view in views], classes, simulated)
        print(name, "accuracy {:.3f}, log-loss {:.3f}".format(*scores["default"][name, simulated]), flush=True)

    rows = []
    for label, own in scores.items():
        row = {"views": label}
        for kind, simulated in ("real", False), ("simulated", True):
            accuracy, log_loss = np.mean([value for key, value in own.items() if key[1] == simulated], axis=0)
            row |= {f"{kind} accuracy": accuracy, f"{kind} log-loss": log_loss}
        losses = {key[0]: value[1] - scores["default"][key][1] for key, value in own.items()}
        rows.append(row | {"worst hit": max(losses, key=losses.get), "its added log-loss": max(losses.values())})
        print(" | ".join(value if isinstance(value, str) else f"{value:.3f}" for value in rows[-1].values()))
    if arguments.record:
        brief = " --brief" if arguments.brief else ""
        record("views", rows, command=f"python benchmarks/views.py FOLDER{brief} --record")


if __name__ == "__main__":
    main()
