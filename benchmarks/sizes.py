"""The default kernel on long paths, on many paths, and for one prediction. Seconds are on the clock."""

import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
from recording import report

from gpsig import SignatureGPRegressor
from gpsig.models import ExactPathGP, VariationalPathGP

FITS = {
    "ExactPathGP": lambda paths, targets: ExactPathGP(paths, targets).fit(verbose=False),
    "VariationalPathGP": lambda paths, targets: VariationalPathGP(paths, targets).fit(verbose=False),
    "SignatureGPRegressor": lambda paths, targets: SignatureGPRegressor(random_state=0).fit(paths, targets),
}
JOBS = [
    *(("ExactPathGP", (40, length, 3)) for length in (3000, 30_000)),
    *(("SignatureGPRegressor", (40, length, 3)) for length in (3000, 30_000)),
    *((model, (100, 64, 3)) for model in ("ExactPathGP", "SignatureGPRegressor")),
    *((model, (10_000, 64, 4)) for model in FITS),
]


def walks(shape):
    paths = np.random.default_rng(0).normal(size=shape).cumsum(1) / shape[1] ** 0.5
    return paths, paths[:, -1, 0] + np.trapezoid(paths[..., 1], paths[..., 2])


def measure(name, shape):
    FITS[name](*walks((20, 30, 3)))  # which compiles the solver
    paths, targets = walks(shape)
    start = time.perf_counter()
    model = FITS[name](paths, targets)
    model.predict(-paths[:1])
    row = {"model": name, "paths": " x ".join(map(str, shape)), "seconds": time.perf_counter() - start}
    seconds = []
    for path in -paths[1:20]:
        start = time.perf_counter()
        model.predict(path[None])
        seconds.append(time.perf_counter() - start)
    return row | {"ms for one path": 1000 * np.median(seconds), "GB": resource.getrusage(0).ru_maxrss / 2**20}


if __name__ == "__main__":
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:  # each has its own peak memory
        report("sizes", pool.map(measure, *zip(*JOBS, strict=True)))
