"""The estimators in tests/stored. `python -m tests.support.stored_estimators VERSION` writes a new format's samples."""

import sys
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
from gpytorch.kernels import LinearKernel, RBFKernel, RQKernel, ScaleKernel
from numpy.lib.stride_tricks import sliding_window_view

from gpsig.estimators import fitted
from gpsig.views.patterns import PATTERN_VIEWS
from gpsig.views.table import NAMES
from tests.support.estimator_data import classifier, regressor, waves
from tests.support.folders import STORED

TRAINING_PATHS = 15  # the rest are predicted


class Sample(NamedTuple):
    """An estimator to fit, its data, and the constants of `fitted` that choose its posterior."""

    estimator: object
    paths: list
    y: np.ndarray
    constants: dict


def _dated_frame(path):
    hours = pd.to_timedelta(np.arange(len(path)) ** 2, unit="h")
    return pd.DataFrame(path, columns=["a", "b"]).assign(when=pd.Timestamp("2024-01-01") + hours)


_BLOCK, _CLASSES = waves(17, length=8)
_PATHS = [path[: 8 - position % 2] for position, path in enumerate(_BLOCK)]
_SHARED = RBFKernel()
_WALK = np.random.default_rng(0).normal(size=(29, 2)).cumsum(0)

SAMPLES = {
    "dated_classifier": Sample(
        classifier(
            views=["running counts", "shape slope energy", "coarse peaks", "shape wins"],
            static_kernel=ScaleKernel(RQKernel()) + LinearKernel(),
            time_channel="when",
            steps=1,
        ),
        [_dated_frame(path) for path in _PATHS],
        np.datetime64("2020-01-01") + _CLASSES,
        {},
    ),
    "variational_regressor": Sample(
        regressor(
            views=[name for name in NAMES if name not in PATTERN_VIEWS],
            static_kernel=_SHARED + _SHARED * LinearKernel(),
            steps=1,
        ),
        _PATHS,
        _CLASSES.astype(float),
        {"MOST_EXACT": 10, "INDUCING": 6},
    ),
    "window_regressor": Sample(
        regressor(views=["ending"]),
        list(sliding_window_view(_WALK[:-1], (12, 2))[:, 0]),
        _WALK[12:, 0],
        {},
    ),
}


def predictions(model, sample):
    """Probabilities, or means and standard deviations, for the paths that were not fitted."""
    paths = sample.paths[TRAINING_PATHS:]
    return np.array(model.predict_proba(paths) if hasattr(model, "classes_") else model.predict(paths, return_std=True))


if __name__ == "__main__":
    version = int(sys.argv[1])
    for name, sample in SAMPLES.items():
        with patch.dict(vars(fitted), sample.constants):
            model = sample.estimator.fit(sample.paths[:TRAINING_PATHS], sample.y[:TRAINING_PATHS])
        model.save(STORED / f"{name}_v{version}.pt")
        print(f"{(name, version)}: {predictions(model, sample).round(10).tolist()},")
