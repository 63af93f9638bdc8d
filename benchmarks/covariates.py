"""A fed-batch culture's titre from 40 batches with a strain and an inoculum, beside BoTorch's GP on flattened data."""

import argparse
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood
from recording import record
from scipy.stats import norm

import gpsig
from gpsig.models import ExactPathGP

TRAIN, TEST = 40, 200
# The knots of each schedule, and the channels that the models see.
CASES = {"smooth schedules": (5, 2), "a new setting each hour": (25, 2), "smooth schedules, with readings": (5, 4)}
run_batches = runpy.run_path(str(Path(__file__).parents[1] / "examples/running_batch.py"))["run_batches"]


def ours(paths, facts, titres):
    model = ExactPathGP(paths[:TRAIN], titres, covariates=facts[:TRAIN]).fit(verbose=False)
    return model.predict(paths[TRAIN:], covariates=facts[TRAIN:], observation_noise=True)


def flat(paths, facts, titres):
    rows = torch.cat([gpsig.pack(paths), torch.tensor(pd.get_dummies(facts).to_numpy(float))], dim=1)
    model = SingleTaskGP(rows[:TRAIN], torch.tensor(titres)[:, None], input_transform=Normalize(rows.shape[1]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    posterior = model.posterior(rows[TRAIN:], observation_noise=True)
    return posterior.mean.detach()[:, 0], posterior.variance.detach()[:, 0]


def score(predict, knots, channels, seed):
    """The RMSE over the titres' spread, and the share of them inside their 90 % intervals."""
    paths, facts, titres = run_batches(TRAIN + TEST, np.random.default_rng([1, seed]), knots)
    mean, variance = predict(paths[..., :channels], facts, titres[:TRAIN])
    errors = mean.numpy() - titres[TRAIN:]
    return np.sqrt(np.mean(errors**2)) / titres.std(), np.mean(abs(errors) <= norm.ppf(0.95) * variance.sqrt().numpy())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    seeds = range(parser.parse_args().seeds)
    rows = []
    for case, shape in CASES.items():
        own, rival = (np.array([score(predict, *shape, seed) for seed in seeds]) for predict in (ours, flat))
        row = {"case": case, "seeds": len(seeds), "wins": int((own[:, 0] < rival[:, 0]).sum())}
        for name, scores in {"gpsig": own, "flat": rival}.items():
            row |= {f"{name} RMSE": scores[:, 0].mean(), f"{name} coverage": scores[:, 1].mean()}
        rows.append(row)
        print(row, flush=True)
    record("covariates", rows)
