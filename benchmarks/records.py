"""Records as they are kept, with their times, gaps and covariates: python benchmarks/records.py FOLDER

FOLDER holds PhysioNet2012.npz and BatchDryer.npz, as accuracy.py describes. Both also have covariates as train_c and
test_c. The first has times as train_t and test_t, and the second all its outcomes as train_yall and test_yall.
Seconds are processor time for fitting and predicting.
"""

import argparse
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from recording import record, show
from regression import DEVIATIONS, summary_statistics
from sklearn.cross_decomposition import PLSRegression
from sklearn.ensemble import ExtraTreesClassifier, ExtraTreesRegressor
from sklearn.impute import SimpleImputer
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline

from gpsig import SignatureGPClassifier, SignatureGPRegressor
from gpsig.models import ExactPathGP

WARD = 3  # the column of PhysioNet's covariates that is a category


def patients(arrays, split):
    facts = pd.DataFrame(arrays[f"{split}_c"]).astype({WARD: "category"})
    return arrays[f"{split}_x"], arrays[f"{split}_t"], facts, arrays[f"{split}_y"]


def classifier(training, new):
    paths, times, facts, deaths = training
    fitted = SignatureGPClassifier(random_state=0).fit(paths, deaths, times=times, covariates=facts)
    return fitted.predict_proba(new[0], times=new[1], covariates=new[2])[:, 1]


def trees_on_patients(training, new):
    def statistics(paths, _, facts, __):
        by_patient = pd.DataFrame(paths.reshape(-1, paths.shape[2])).groupby(
            np.arange(len(paths)).repeat(paths.shape[1])
        )
        return np.c_[by_patient.agg(["first", "last", "min", "max", "mean", "std", "count"]), facts.astype(float)]

    forest = make_pipeline(SimpleImputer(), ExtraTreesClassifier(500, min_samples_leaf=2, random_state=0))
    return forest.fit(statistics(*training), training[3]).predict_proba(statistics(*new))[:, 1]


def physionet(arrays):
    training, new = patients(arrays, "train"), patients(arrays, "test")
    for name, method in {"trees": trees_on_patients, "SignatureGPClassifier": classifier}.items():
        start = time.process_time()
        risks = method(training, new)
        scores = {"AUC": roc_auc_score(new[3], risks), "log-loss": log_loss(new[3], risks)}
        yield {"set": "PhysioNet2012", "method": name, **scores, "seconds": time.process_time() - start}


def exact(paths, facts, outcomes, train, test):
    model = ExactPathGP(paths[train], outcomes[train], covariates=facts[train]).fit(verbose=False)
    mean, variance = model.predict(paths[test], covariates=facts[test], observation_noise=True)
    return mean.numpy(), variance.sqrt().numpy()


def regressor(paths, facts, outcomes, train, test):
    fitted = SignatureGPRegressor(random_state=0).fit(paths[train], outcomes[train], covariates=facts[train])
    return fitted.predict(paths[test], covariates=facts[test], return_std=True)


def one_by_one(estimator, describe):
    """A rival that gets its gaps filled, and is fitted to each outcome where that is known."""

    def predict(paths, facts, outcomes, train, test):
        features = np.c_[
            [describe(pd.DataFrame(path).interpolate(limit_direction="both").to_numpy()) for path in paths], facts
        ]
        model = make_pipeline(SimpleImputer(), estimator)
        known = [train[~np.isnan(column[train])] for column in outcomes.T]
        each = [
            model.fit(features[own], y[own]).predict(features[test]) for own, y in zip(known, outcomes.T, strict=True)
        ]
        return np.transpose(each), None

    return predict


ON_BATCHES = {
    "trees": one_by_one(ExtraTreesRegressor(200, max_features=0.33, random_state=0), summary_statistics),
    "unfolded PLS": one_by_one(
        GridSearchCV(PLSRegression(), {"n_components": [1, 2, 3, 5, 8]}, scoring="neg_mean_squared_error"), np.ravel
    ),
    "ExactPathGP": exact,
    "SignatureGPRegressor": regressor,
}


def dryer(arrays, splits=("train", "test"), methods=ON_BATCHES):
    """Five folds of all the batches. An error is the RMSE over the training mean's, averaged over the outcomes."""
    paths, facts, outcomes = (
        np.concatenate([arrays[f"{each}_{part}"] for each in splits]) for part in ("x", "c", "yall")
    )
    for name, method in methods.items():
        start = time.process_time()
        errors, plain, stds = np.full((3, *outcomes.shape), np.nan)
        for train, test in KFold(5, shuffle=True, random_state=0).split(paths):
            mean, stds[test] = method(paths, facts, outcomes, train, test)
            errors[test] = mean - outcomes[test]
            plain[test] = np.nanmean(outcomes[train], axis=0) - outcomes[test]
        row = {"set": "BatchDryer", "method": name, "seconds": time.process_time() - start}
        row["error"] = np.sqrt(np.nanmean(errors**2, axis=0) / np.nanmean(plain**2, axis=0)).mean()
        if not np.isnan(stds).all():
            row["inside"] = np.mean((abs(errors) < DEVIATIONS * stds)[~np.isnan(errors)])
        yield row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    warnings.filterwarnings("ignore", module="sklearn")
    walks = np.random.default_rng(0).normal(size=(20, 30, 2))
    SignatureGPRegressor().fit(walks, walks[:, 0, 0])  # which compiles the solver
    rows = [*physionet(np.load(folder / "PhysioNet2012.npz")), *dryer(np.load(folder / "BatchDryer.npz"))]
    record("records", show("records", rows), "python benchmarks/records.py FOLDER")


if __name__ == "__main__":
    main()
