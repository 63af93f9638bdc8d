"""Small data sets and a textbook posterior for the models' tests."""

import numpy as np
import torch

LONE_SIGNATURE = {"views": ["path"], "length": None}  # the options for one signature kernel on every point


def walks(count, *, seed=0, lengths=(5, 9), channels=2):
    """Random walks of unequal length, and two smooth functions of each: where it ends, and its signed area."""
    rng = np.random.default_rng(seed)
    paths = [rng.normal(size=(rng.integers(lengths[0], lengths[1] + 1), channels)).cumsum(0) / 3 for _ in range(count)]
    targets = [[path[-1, 0] - path[0, 0], np.trapezoid(path[:, 0], path[:, -1])] for path in paths]
    return paths, torch.tensor(targets)


def pairs(solved):
    """How many pairs of different paths were solved since the last count."""
    count = sum(tile.pairs for tile in solved if not tile.traced)
    solved.clear()
    return count


def textbook_prior(model, rows):
    """The prior mean and covariance of the function, one output after another, in the targets' units."""
    scale = model.target_scale
    signal = torch.eye(len(scale)) if model.output_covariance is None else model.output_covariance.matrix
    mean = model.target_centre + scale * model.mean_module(rows)[:, None]
    return mean.T.flatten(), torch.kron(signal * scale * scale[:, None], model.covar_module(rows).to_dense())


def textbook_posterior(model, rows, targets, queries, noise=None):
    """The `(q, outputs)` mean and the covariance, one output after another, by plain solves with the model's prior.

    `noise` is the covariance of all the targets' noise, in that order and in their units. NaN targets are left out.
    """
    count, outputs = len(rows), model.num_outputs
    mean, covariance = textbook_prior(model, torch.cat([rows, queries]))
    if noise is None:
        noise = torch.kron(model.likelihood.covariance, torch.eye(count))
    positions = torch.arange(len(mean)).view(outputs, -1)
    values = targets.reshape(count, outputs).T.flatten()
    kept = ~values.isnan()
    seen, asked = positions[:, :count].flatten()[kept], positions[:, count:].flatten()
    cross = covariance[seen][:, asked]
    weights = torch.linalg.solve(covariance[seen][:, seen] + noise[kept][:, kept], cross)
    posterior_mean = mean[asked] + weights.T @ (values[kept] - mean[seen])
    return posterior_mean.view(outputs, -1).T, covariance[asked][:, asked] - cross.T @ weights
