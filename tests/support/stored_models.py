"""The saved models in `tests/stored`. `python -m tests.support.stored_models` writes those of today's formats."""

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import LinearKernel
from gpytorch.priors import GammaPrior

from gpsig import MaternKernel
from gpsig.models import ExactPathGP, RunningPathGP, VariationalPathGP
from gpsig.storage.migrations import current_version
from gpsig.transforms import Lags
from gpsig.views.table import MODEL_VIEWS
from tests.support.folders import STORED

rng = np.random.default_rng(0)
PATHS = [pd.DataFrame(rng.normal(size=(n, 2)).cumsum(0).round(), columns=["u", "v"]) for n in rng.integers(3, 6, 16)]
PATHS[0].iloc[1, 0] = np.nan
FACTS = pd.DataFrame({"strain": list("AB") * 8, "dose": rng.uniform(size=16)})
ENDS = pd.DataFrame([path.iloc[-1] for path in PATHS]).reset_index(drop=True)


def exact():
    lift = MaternKernel(1.2, learn_nu=True, lengthscale_prior=GammaPrior(3.0, 2.0)) + LinearKernel()
    model = ExactPathGP(
        PATHS[:12], ENDS[:12], covariates=FACTS[:12], static_kernel=lift, transform=Lags(1), views=MODEL_VIEWS
    )
    model.fit(steps=3, verbose=False)
    return model.condition_on_observations(PATHS[12:13], ENDS[12:13], noise=0.01, covariates=FACTS[12:13])


def variational():
    labels = np.where(ENDS["u"] > 0, "up", "down")
    model = VariationalPathGP(PATHS[:12], labels[:12], covariates=FACTS[:12], likelihood="multiclass", inducing=4)
    return model.fit(epochs=3, verbose=False)


def running_sample():
    """A running model, and what to pass to its `predict`."""
    options = {"views": ["path", "totals", "ending"], "length": 4}
    model = RunningPathGP(PATHS[:12], ENDS["u"][:12], covariates=FACTS[:12], **options).fit(steps=1, verbose=False)
    return model, {"paths": [PATHS[0], PATHS[0] + 1], "covariates": FACTS[13:15]}


def predictions(model):
    return model.predict(PATHS[13:], covariates=FACTS[13:])


def sample(kind, version):
    return STORED / f"{kind}_model_v{version}.pt"


if __name__ == "__main__":
    for make in exact, variational:
        model = make()
        file = sample(make.__name__, current_version(f"{make.__name__} model"))
        model.save(file)
        torch.save(predictions(model), file.with_suffix(".predictions.pt"))
    model, new = running_sample()
    file = sample("running", current_version("running model"))
    model.save(file)
    torch.save(model.predict(**new), file.with_suffix(".predictions.pt"))
