"""What users may have stored with release 0.2.0, in `tests/stored/0.2.0`, each beside the predictions made from it.

With that release installed, `python tests/support/released.py FOLDER` writes the samples.
"""

import sys
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from botorch.models import SingleTaskGP
from gpytorch.kernels import MaternKernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from numpy.lib.stride_tricks import sliding_window_view

import gpsig
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.transforms import Cumulative, Fade, Lags

NEW = 3  # paths at the end of each set, which are predicted
COUNT = 15

_rng = np.random.default_rng(0)
WALKS = _rng.normal(size=(COUNT, 6, 2)).cumsum(1)
WALKS[1, -2:] = WALKS[1, -3]  # it ends by standing still
RAGGED = [walk[: 3 + k % 4] for k, walk in enumerate(WALKS)]
TIMES = [np.sort(_rng.uniform(0, 5, len(path))) for path in RAGGED]
FACTS = pd.DataFrame({"strain": list("ABA") * 5, "dose": _rng.uniform(size=COUNT)})
AREAS = np.trapezoid(WALKS[..., 0], WALKS[..., 1])
ENDS = np.where(_rng.uniform(size=(COUNT, 2)) < 0.15, np.nan, WALKS[:, -1])
LABELS = np.array(["low", "middle", "high"] * 5)[AREAS.argsort().argsort() // 5]
SPANS = sliding_window_view(_rng.normal(size=36).cumsum(), 13).copy()


class Program(NamedTuple):
    """How a model or an estimator is made. `beside` holds what later calls need too, for all the paths."""

    kind: type
    paths: object
    targets: np.ndarray
    options: object = dict  # a function, so that each model gets modules of its own
    beside: dict | None = None

    def part(self, index):
        return {name: values[index] for name, values in (self.beside or {}).items()}

    def model(self):
        return self.kind(self.paths[:-NEW], self.targets[:-NEW], **self.part(slice(-NEW)), **self.options())

    def estimator(self, **changes):
        estimator = self.kind(**{"random_state": 0} | self.options() | changes)
        return estimator.fit(self.paths[:-NEW], self.targets[:-NEW], **self.part(slice(-NEW)))

    def predictions(self, model):
        paths, beside = self.paths[-NEW:], self.part(slice(-NEW, None))
        if getattr(model, "classes", None) is not None or hasattr(model, "classes_"):
            return np.asarray(model.predict_proba(paths, **beside)).tolist()
        noise = {"return_std": True} if hasattr(model, "get_params") else {"observation_noise": True}
        return [part.tolist() for part in model.predict(paths, **beside, **noise)]


MODELS = {
    "exact": Program(ExactPathGP, WALKS, AREAS),
    "exact_times": Program(ExactPathGP, RAGGED, AREAS, beside={"times": TIMES}),
    "exact_covariates": Program(ExactPathGP, RAGGED, AREAS, beside={"covariates": FACTS}),
    "exact_outputs": Program(ExactPathGP, WALKS, ENDS, lambda: {"groups": np.arange(COUNT - NEW) // 2}),
    "exact_windows": Program(ExactPathGP, SPANS[:, :-1], SPANS[:, -1]),
    "exact_fade": Program(ExactPathGP, RAGGED, AREAS, lambda: {"transform": Fade(3.0)}),
    "exact_totals": Program(
        ExactPathGP, WALKS, AREAS, lambda: {"transform": Cumulative(length=6)}, {"covariates": FACTS}
    ),
    "variational_totals": Program(
        VariationalPathGP, WALKS, AREAS, lambda: {"inducing": 4, "transform": Cumulative(length=6)}
    ),
    "exact_depth": Program(ExactPathGP, WALKS, AREAS, lambda: {"depth": 3, "static_kernel": MaternKernel(2.5)}),
    "exact_known_noise": Program(
        ExactPathGP, WALKS, AREAS, lambda: {"likelihood": FixedNoiseGaussianLikelihood(torch.full((COUNT - NEW,), 0.1))}
    ),
    "variational": Program(VariationalPathGP, RAGGED, AREAS, lambda: {"inducing": 4}),
    "variational_outputs": Program(VariationalPathGP, WALKS, ENDS, lambda: {"inducing": 4}, {"covariates": FACTS}),
    "variational_classes": Program(
        VariationalPathGP, WALKS, LABELS, lambda: {"inducing": 4, "likelihood": "multiclass", "transform": Lags(1)}
    ),
}
ESTIMATORS = {
    "classifier": Program(gpsig.SignatureGPClassifier, WALKS[..., 0], LABELS),
    "regressor": Program(gpsig.SignatureGPRegressor, RAGGED, ENDS, beside={"times": TIMES, "covariates": FACTS}),
}
RUNNING = MODELS["exact_covariates"]  # for `until`
UNTIL = 2
CHECKPOINTED = MODELS["variational"]
EPOCHS = 3
PLANS = _rng.uniform(size=(9, 4, 1))
STOCK = {"stock": dict, "stock_totals": lambda: {"transform": Cumulative(length=6)}}


def stock_model(name="stock"):
    paths = WALKS[:-NEW]
    kernel = gpsig.default_kernel(paths, **STOCK[name]())
    return SingleTaskGP(gpsig.pack(paths), torch.tensor(AREAS[:-NEW, None]), covar_module=kernel)


def stock_predictions(model):
    posterior = model.posterior(gpsig.pack(WALKS[-NEW:]))
    return [posterior.mean.tolist(), posterior.variance.tolist()]


def optimizer_predictions(optimizer):
    return np.asarray(optimizer.predict(PLANS[-1]), dtype=float).tolist()


def write(folder):
    predictions = {}
    for name, program in MODELS.items():
        model = program.model()
        model.fit(verbose=False, **{"steps" if program.kind is ExactPathGP else "epochs": EPOCHS})
        model.save(folder / f"{name}.pt")
        torch.save(model.state_dict(), folder / f"{name}.state.pt")
        predictions[name] = program.predictions(model)
    for name, program in ESTIMATORS.items():
        with patch("gpsig.estimators.training.PATTERNS", 8):  # which keeps the file small
            estimator = program.estimator()
        estimator.save(folder / f"{name}.pt")
        predictions[name] = program.predictions(estimator)

    running = RUNNING.model().until(UNTIL, steps=EPOCHS, verbose=False)
    running.save(folder / "until.pt")
    predictions["until"] = RUNNING.predictions(running)

    resumable = CHECKPOINTED.model().fit(epochs=EPOCHS, checkpoint=folder / "checkpoint.pt", verbose=False)
    predictions["checkpoint"] = CHECKPOINTED.predictions(resumable)

    for name in STOCK:
        stock = stock_model(name)
        stock.covar_module.outputscale = 2.0
        torch.save(stock.state_dict(), folder / f"{name}.state.pt")
        predictions[name] = stock_predictions(stock)

    optimizer = gpsig.bo.Optimizer(gpsig.bo.PathSpace([(0, 1)], 4), first_trials=4)
    for plan in PLANS[:-1]:
        optimizer.tell(plan, plan[:2].sum() - plan[2:].sum())
    predictions["optimizer"] = optimizer_predictions(optimizer)
    optimizer.save(folder / "optimizer.pt")
    torch.save(predictions, folder / "predictions.pt")


if __name__ == "__main__":
    torch.manual_seed(0)
    write(Path(sys.argv[1]))
