"""Time the public calls on a small input, and at ten times its count, length, channels and outputs.

Times are the processor's, on one thread, and leave out compilation. Name some groups to run only those, unrecorded.
"""

import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from botorch.models import SingleTaskGP
from gpytorch import ExactMarginalLogLikelihood
from measuring import rbf
from recording import record, show
from threadpoolctl import threadpool_limits

import gpsig
from gpsig import plots, processes, transforms
from gpsig.bo import Optimizer, PathSpace
from gpsig.models import ExactPathGP, RunningPathGP, VariationalPathGP

SMALL = {"count": 50, "length": 40, "channels": 3, "outputs": 2}
SIZES = {"small": SMALL} | {name: SMALL | {name: 10 * size} for name, size in SMALL.items()}
NEW = 20  # paths to predict

# Each group yields its calls by name, and is sent what each returned.


def records(count, length, channels, outputs):
    rng = np.random.default_rng(1)
    paths = rng.normal(size=(count, length, channels)).cumsum(1) / length**0.5
    signals = np.stack([paths[:, -1, 0], paths[..., 1].max(1), np.trapezoid(paths[..., 0], paths[..., 1])], 1)
    return paths, signals @ rng.normal(size=(3, outputs)) + rng.normal(0, 0.1, (count, outputs))


def as_log(paths):
    """A table by (id, hour) that lacks a tenth of its values."""
    count, length, channels = paths.shape
    index = pd.MultiIndex.from_product([range(count), np.arange(length) / 2], names=["id", "hour"])
    log = pd.DataFrame(paths.reshape(-1, channels), index).add_prefix("sensor ")
    return log.mask(np.random.default_rng(0).random(log.shape) < 0.1)


def functions(paths, targets, folder):
    x = torch.tensor(paths)
    rows = gpsig.pack(x)
    channels = x.shape[-1]
    log = as_log(paths)
    tables = [table for _, table in log.groupby("id")]
    yield "pack, a list of arrays", partial(gpsig.pack, list(paths))
    yield "pack, a log with gaps", partial(gpsig.pack, log, times="hour")
    yield "pack, a list of tables", partial(gpsig.pack, tables, times="hour")
    chain = [transforms.Basepoint(), transforms.Lags(2), transforms.LeadLag(), transforms.Fade(5)]
    yield "transforms", partial(torch.nn.Sequential(*chain), x)
    yield "signature_gram", partial(gpsig.signature_gram, x, None, rbf(), order=4)
    yield "signature_kernel", partial(gpsig.signature_kernel, x, -x, rbf())
    yield "signature_levels", partial(gpsig.signature_levels, x, None, rbf(), depth=4, order=1)
    yield "signature_grid", partial(gpsig.signature_grid, x, -x, rbf(), order=4)
    yield "signature_mmd", partial(gpsig.signature_mmd, x, -x[:NEW], rbf(), order=4)
    yield "signature_score", partial(gpsig.signature_score, x, -x[:NEW], rbf(), order=4)
    for kind in (gpsig.SignatureKernel, partial(gpsig.TruncatedSignatureKernel, depth=4)):
        kernel = kind(rbf(), channels=channels)
        yield f"{type(kernel).__name__}, with gradients", lambda kernel=kernel: kernel(rows).to_dense().sum().backward()
    yield "mmd_test", partial(gpsig.mmd_test, paths, -paths[:NEW])
    yield "SignatureFeatures", partial(gpsig.SignatureFeatures(32, random_state=0).fit_transform, paths)


def series(paths, targets, folder):
    count, length, _ = paths.shape
    times = np.linspace(0, 1, count * length)
    motion = yield "sample", partial(processes.sample, gpsig.FractionalBrownianKernel(0.3), times, seed=0)
    yield "estimate_hurst", partial(processes.estimate_hurst, motion)
    yield "autocorrelation", partial(processes.autocorrelation, motion)
    points = torch.tensor(paths[:, -1])
    for kernel in (gpsig.MaternKernel(1.2), gpsig.FractionalBrownianKernel(0.3)):
        yield type(kernel).__name__, lambda kernel=kernel: kernel(points).to_dense().sum().backward()


def inspection(name, model, predict, new, folder):
    """What the models and the estimators have in common."""
    yield f"{name}, first prediction", partial(predict, new)
    yield f"{name}, one path", partial(predict, new[:1])
    yield f"{name}.explain", partial(model.explain, new[:1], by_channel=True)
    yield f"{name}.novelty", partial(model.novelty, new)
    relevance = "channel_relevance" if isinstance(model, torch.nn.Module) else "channel_relevance_"
    yield f"{name}, relevance", partial(getattr, model, relevance)
    yield f"{name}.save", partial(model.save, folder / name)
    yield f"{name}.load", partial(type(model).load, folder / name)


def exact(paths, targets, folder):
    new = -paths[:NEW]
    model = yield "ExactPathGP.fit", lambda: ExactPathGP(paths, targets).fit(verbose=False)
    yield from inspection("ExactPathGP", model, model.predict, new, folder)
    yield "ExactPathGP.quantiles", partial(model.quantiles, new, [0.05, 0.95])
    yield "ExactPathGP.leave_one_out", model.leave_one_out
    yield "ExactPathGP.condition_on_observations", partial(model.condition_on_observations, new, targets[:NEW])
    rows = model.pack(new).requires_grad_()
    yield "ExactPathGP.posterior, with gradients", lambda: model.posterior(rows[:, None]).variance.sum().backward()
    yield "plot_predictions", partial(plots.plot_predictions, model, new, targets[:NEW])
    yield "plot_effects", partial(plots.plot_effects, model, new[0])


def messy(paths, targets, folder):
    """A log with gaps, covariates, groups and missing targets."""
    log = as_log(paths)
    facts = pd.DataFrame({"strain": np.resize(["A", "B"], len(paths)), "dose": paths[:, 0, 0]})
    targets = np.where(np.random.default_rng(0).random(targets.shape) < 0.1, np.nan, targets)
    options = {"times": "hour", "covariates": facts, "groups": np.arange(len(paths)) // 2}
    model = yield "ExactPathGP.fit, messy records", lambda: ExactPathGP(log, targets, **options).fit(verbose=False)
    yield "ExactPathGP.predict, messy records", partial(model.predict, log.loc[: NEW - 1], covariates=facts[:NEW])


def classes_of(targets):
    """As many as there are outputs, of equal size."""
    return pd.qcut(targets[:, 0], targets.shape[1], labels=False)


def variational(paths, targets, folder):
    def fit(targets, likelihood):
        return VariationalPathGP(paths, targets, likelihood=likelihood).fit(verbose=False)

    model = yield "VariationalPathGP.fit", partial(fit, targets, "gaussian")
    yield from inspection("VariationalPathGP", model, model.predict, -paths[:NEW], folder)
    yield "VariationalPathGP.fit, counts", partial(fit, np.abs(3 * targets[:, 0]).round(), "poisson")
    model = yield "VariationalPathGP.fit, classes", partial(fit, classes_of(targets), "multiclass")
    yield "VariationalPathGP.predict_proba", partial(model.predict_proba, -paths[:NEW])


def running(paths, targets, folder):
    model = yield "RunningPathGP.fit", lambda: RunningPathGP(paths, targets[:, 0]).fit(verbose=False)
    yield "RunningPathGP, every step", partial(model.predict, -paths[:1])
    yield "RunningPathGP, one step", partial(model.predict, -paths[1:2], start=-1)
    yield "RunningPathGP.novelty", partial(model.novelty, -paths[:1])
    yield "plot_running", partial(plots.plot_running, model, -paths[1])


def estimators(paths, targets, folder):
    for kind, y in ((gpsig.SignatureGPRegressor, targets), (gpsig.SignatureGPClassifier, classes_of(targets))):
        model = yield f"{kind.__name__}.fit", partial(kind(random_state=0).fit, paths, y)
        yield from inspection(kind.__name__, model, model.predict, -paths[:NEW], folder)


def stock(paths, targets, folder):
    kernel = yield "default_kernel", partial(gpsig.default_kernel, paths, batch_shape=[targets.shape[1]])
    model = SingleTaskGP(gpsig.pack(paths), torch.tensor(targets), covar_module=kernel)
    likelihood = ExactMarginalLogLikelihood(model.likelihood, model)
    yield "SingleTaskGP, a step", lambda: likelihood(model(*model.train_inputs), model.train_targets).sum().backward()
    yield "SingleTaskGP.posterior", lambda: model.posterior(gpsig.pack(-paths[:NEW])).variance


def optimiser(paths, targets, folder):
    """The first output is the objective, and the others have limits."""
    _, length, channels = paths.shape
    results = pd.DataFrame(targets).add_prefix("outcome ")
    limits = {name: (None, results[name].quantile(0.95)) for name in results.columns[1:]}
    space = PathSpace([(paths.min(), paths.max())] * channels, length)
    new_optimizer = partial(Optimizer, space, objectives="outcome 0", constraints=limits)
    optimizer = new_optimizer()
    yield "Optimizer.tell", partial(optimizer.tell, paths, results)
    yield "Optimizer.ask", optimizer.ask
    yield "Optimizer.ask, a round of 8", partial(optimizer.ask, 8)
    yield "Optimizer.recommend", optimizer.recommend
    yield "Optimizer.predict", partial(optimizer.predict, paths[:NEW])
    table = yield "Optimizer.to_frame", optimizer.to_frame
    table.to_csv(folder / "campaign.csv")
    yield "Optimizer.tell, a CSV file", partial(new_optimizer().tell, folder / "campaign.csv")
    yield "Optimizer.save", partial(optimizer.save, folder / "campaign")
    yield "Optimizer.load", partial(Optimizer.load, folder / "campaign")
    yield "plot_progress", partial(plots.plot_progress, optimizer)


GROUPS = [functions, series, exact, messy, variational, running, estimators, stock, optimiser]


def seconds_of(group, size):
    seconds = {}
    result = None
    with tempfile.TemporaryDirectory() as folder:
        calls = group(*records(**size), Path(folder))
        while True:
            try:
                name, call = calls.send(result)
            except StopIteration:
                plt.close("all")
                return seconds
            start = time.process_time()
            result = call()
            seconds[name] = time.process_time() - start


def measure(group):
    for channels in (3, 30):  # which compiles the solver
        seconds_of(group, SMALL | {"count": NEW, "channels": channels})
    table = pd.DataFrame({name: seconds_of(group, size) for name, size in SIZES.items()})
    return show(group.__name__, table.reset_index(names="call").to_dict("records"))


if __name__ == "__main__":
    torch.set_num_threads(1)
    chosen = [group for group in GROUPS if group.__name__ in sys.argv[1:]]
    with threadpool_limits(1), warnings.catch_warnings(action="ignore"):
        rows = [row for group in chosen or GROUPS for row in measure(group)]
    if not chosen:
        record("calls", rows)
