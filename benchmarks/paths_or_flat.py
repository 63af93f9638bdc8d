"""When a GP on paths beats BoTorch's default GP on the flat vector, and when it does not: R² on simulated tasks."""

import argparse

import numpy as np
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood
from recording import record
from sklearn.metrics import r2_score

from gpsig.models import ExactPathGP

TRAIN, TEST, LENGTH = 80, 200, 24
COUNT = TRAIN + TEST
NOISE = 0.1  # of the target's spread
TIME = np.linspace(0, 1, LENGTH)


def walks(rng):
    return rng.normal(size=(COUNT, LENGTH, 2)).cumsum(1)


def area(rng):
    paths = walks(rng)
    return paths, np.trapezoid(paths[..., 0], paths[..., 1])


def two_pulses(rng):
    """The height of the first pulse less that of the second, wherever the two fall."""
    centres = np.sort(rng.uniform(0.1, 0.7, (COUNT, 2))) + np.array([0, 0.2])
    heights = rng.uniform(0.5, 2, (COUNT, 2))
    pulses = heights[:, None] * np.exp(-(((TIME[:, None] - centres[:, None]) / 0.07) ** 2))
    return pulses.sum(-1, keepdims=True), heights[:, 0] - heights[:, 1]


def time_above(rng):
    paths = walks(rng)
    return paths, (paths[..., 0] > 2).mean(1)


def weighted_sum(rng):
    paths = rng.normal(size=(COUNT, LENGTH, 1))
    return paths, paths[..., 0] @ rng.normal(size=LENGTH)


def two_steps(rng):
    paths = walks(rng)
    return paths, paths[:, 10, 0] - paths[:, 8, 0]


TASKS = {
    "The area that a walk sweeps": area,
    "Two pulses compared, wherever they fall": two_pulses,
    "The time spent above a level": time_above,
    "The change between two fixed steps": two_steps,
    "A sum with its own weight for each step, of white noise": weighted_sum,
}


def on_paths(paths, targets):
    return ExactPathGP(paths[:TRAIN], targets).fit(verbose=False).predict(paths[TRAIN:])[0]


def on_flat_vectors(paths, targets):
    rows = torch.tensor(paths).flatten(1)
    model = SingleTaskGP(rows[:TRAIN], torch.tensor(targets)[:, None], input_transform=Normalize(rows.shape[1]))
    fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
    return model.posterior(rows[TRAIN:]).mean.detach()[:, 0]


def score(predict, task, seed):
    rng = np.random.default_rng(seed)
    paths, values = task(rng)
    targets = values + NOISE * values.std() * rng.normal(size=COUNT)
    return r2_score(targets[TRAIN:], predict(paths, targets[:TRAIN]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    rows = []
    for name, task in TASKS.items():
        own, flat = (np.mean([score(predict, task, seed) for seed in seeds]) for predict in (on_paths, on_flat_vectors))
        rows.append({"task": name, "seeds": len(seeds), "paths": own, "flat": flat})
        print(f"{name}: {own:.2f} on paths, {flat:.2f} flat", flush=True)
    record("paths_or_flat", rows)
