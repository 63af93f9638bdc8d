"""`signature_mmd` and `signature_score` beside pySigLib's: python benchmarks/losses.py

Times are CPU times on one thread, for a value and its gradients, under an RBF lift in float64. Both libraries use
their polynomial method of order 4. The difference is between their converged values.
"""

from functools import partial

import torch
from measuring import POLYNOMIAL, brownian, cpu_seconds, job, machine, rbf
from pysiglib import RBFKernel, torch_api
from recording import record

import gpsig

SHAPE = (32, 64, 4)  # paths in each set, of length x channels
BATCHES = (4, 8, 16, 32)  # pySigLib gets the `max_batch` that is fastest
CONVERGED = {"method": "polynomial", "order": 12}
LOSSES = {gpsig.signature_mmd: torch_api.sig_mmd, gpsig.signature_score: torch_api.sig_score}


def main():
    torch.set_num_threads(1)
    print(machine())
    x, y = brownian(*SHAPE), 1.3 * brownian(*SHAPE, seed=1)
    rows = []
    for ours, theirs in LOSSES.items():
        rival = partial(theirs, static_kernel=RBFKernel(2), n_jobs=1)
        difference = (ours(x, y, rbf()) - rival(x, y, **CONVERGED)).abs().max().item()
        functions = [partial(ours, static_kernel=rbf(), order=4)]
        functions += [partial(rival, max_batch=size, **POLYNOMIAL) for size in BATCHES]
        our_time, *their_times = cpu_seconds(*(job(function, x, y, gradients=True) for function in functions))
        figures = {"ms": 1e3 * our_time, "pySigLib / ours": min(their_times) / our_time, "difference": difference}
        rows.append({"loss": ours.__name__, **figures})
        print(rows[-1], flush=True)
    record("losses", rows)


if __name__ == "__main__":
    main()
