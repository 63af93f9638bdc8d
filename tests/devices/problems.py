"""Small data of every kind that the models take."""

from copy import deepcopy
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import nn

import gpsig
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.transforms import Basepoint, Fade, LeadLag
from tests.support.oracles import cauchy

rng = np.random.default_rng(0)
COUNT = 36
PATHS = rng.normal(size=(COUNT, 7, 2)).cumsum(1) / 3
RAGGED = [path[: 3 + k % 5] for k, path in enumerate(PATHS)]
TIMES = [np.sort(rng.uniform(size=len(path))) for path in RAGGED]
TARGETS = PATHS[:, 2, 0] - PATHS[:, 0, 0] + rng.normal(size=COUNT) / 20
OUTPUTS = np.stack([TARGETS, TARGETS + PATHS[:, 2, 1], PATHS[:, 1, 1]], 1)
MISSING_OUTPUTS = np.where(rng.uniform(size=OUTPUTS.shape) < 0.15, np.nan, OUTPUTS)
MANY_OUTPUTS = PATHS.reshape(COUNT, -1)[:, :8] + rng.normal(size=(COUNT, 8)) / 10
CLASSES = np.digitize(TARGETS, [-0.2, 0.2])
LABELS = np.array(list("abc"))[CLASSES]
TABLE = pd.DataFrame({"age": rng.normal(size=COUNT), "site": rng.choice(list("uvw"), COUNT)})
AGES = TABLE[["age"]].to_numpy()
NOISES = torch.full((COUNT,), 0.01)
GROUPS = np.arange(COUNT) // 3
SERIES = rng.normal(size=(COUNT + 7, 2)).cumsum(0) / 3
WINDOWS = np.stack([SERIES[k : k + 7] for k in range(COUNT)])

KINDS = {"exact": ExactPathGP, "variational": VariationalPathGP}


def on(device, value):
    """Arrays of numbers as tensors on the device, also inside lists and dicts. All else is left as it is."""
    if isinstance(value, list):
        return [on(device, part) for part in value]
    if isinstance(value, dict):
        return {name: on(device, part) for name, part in value.items()}
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "fi"
    return torch.tensor(value, device=device) if is_numeric else value


@dataclass
class Problem:
    paths: object
    targets: object
    beside: dict = field(default_factory=dict)  # what goes with the paths, in predictions too
    options: dict = field(default_factory=dict)

    def on(self, device):
        return Problem(**on(device, vars(self)))

    def model(self, kind):
        options = deepcopy(self.options) | ({"inducing": 8} if kind == "variational" else {})
        return KINDS[kind](self.paths, self.targets, **self.beside, **options)

    def first(self, count):
        """The first paths and what goes with them, as the arguments of `predict` or `pack`."""
        return {name: values[:count] for name, values in {"paths": self.paths, **self.beside}.items()}


PROBLEMS = {
    "plain": Problem(PATHS, TARGETS),
    "ragged, times": Problem(RAGGED, TARGETS, beside={"times": TIMES}),
    "covariates": Problem(PATHS, TARGETS, beside={"covariates": TABLE}),
    "numeric covariates, outputs": Problem(RAGGED, OUTPUTS, beside={"covariates": AGES}),
    "outputs": Problem(PATHS, OUTPUTS),
    "scarce outputs": Problem(PATHS, MANY_OUTPUTS),
    "missing outputs": Problem(PATHS, MISSING_OUTPUTS),
    "groups": Problem(PATHS, TARGETS, options={"groups": GROUPS}),
    "groups, outputs": Problem(PATHS, OUTPUTS, options={"groups": GROUPS}),
    "groups, missing outputs": Problem(PATHS, MISSING_OUTPUTS, options={"groups": GROUPS}),
    "windows": Problem(WINDOWS, SERIES[7:, 0]),
    "windows, outputs": Problem(WINDOWS, SERIES[7:]),
    "depth": Problem(PATHS, TARGETS, options={"depth": 4, "order": 1}),
    "matern": Problem(PATHS, TARGETS, options={"static_kernel": gpsig.MaternKernel(1.2, learn_nu=True)}),
    "function": Problem(PATHS, TARGETS, options={"static_kernel": cauchy}),
    "fade": Problem(RAGGED, TARGETS, options={"transform": Fade(3.0)}),
    "lead lag": Problem(PATHS, TARGETS, options={"transform": nn.Sequential(Basepoint(), LeadLag())}),
    "fixed noise": Problem(PATHS, TARGETS, options={"likelihood": FixedNoiseGaussianLikelihood(NOISES)}),
}
