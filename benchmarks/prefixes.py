"""`signature_grid` beside the last corner alone, and beside pySigLib's grid: python benchmarks/prefixes.py

Times are CPU times on one thread, under an RBF lift in float64.
pySigLib's finite differences at dyadic order 0 are its cheapest, and far less accurate.
"""

from functools import partial

import torch
from measuring import CHEAPEST, brownian, cpu_seconds, job, machine, rbf
from pysiglib import RBFKernel, torch_api
from recording import record

import gpsig

SHAPES = [(1024, 16, 3), (256, 64, 4), (32, 256, 4), (1, 2000, 4)]  # pairs of paths of length x channels


def main():
    torch.set_num_threads(1)
    print(machine())
    options = {"static_kernel": RBFKernel(2), "return_grid": True, "n_jobs": torch.get_num_threads(), **CHEAPEST}
    theirs = partial(torch_api.sig_kernel, **options)
    rows = []
    for n, length, channels in SHAPES:
        x, y = brownian(n, length, channels), brownian(n, length, channels, seed=1)
        for order, gradients in [(None, False), (None, True), (4, False), (4, True)]:
            ours = [
                partial(f, static_kernel=rbf(), order=order) for f in (gpsig.signature_grid, gpsig.signature_kernel)
            ]
            calls = [job(function, x, y, gradients) for function in (*ours, theirs)]
            grid_time, corner_time, their_time = cpu_seconds(*calls)
            row = {
                "job": f"{n} pairs of {length} x {channels}",
                "order": order,
                "gradients": gradients,
                "ms": 1e3 * grid_time,
                "grid / last corner": grid_time / corner_time,
                "pySigLib / grid": their_time / grid_time,
            }
            rows.append(row)
            print(row, flush=True)
    record("prefixes", rows)


if __name__ == "__main__":
    main()
