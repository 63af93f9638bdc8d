"""The solver's share of this machine's peak fused multiply-add rate: python benchmarks/peak.py"""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from measuring import SHAPES, brownian, job, machine, rbf, seconds
from numba import njit
from recording import report

import gpsig
from gpsig.solvers.cpu.lanes import VECTOR_BYTES, as_pointers, lanewise
from gpsig.solvers.cpu.layout import Buffers

CHAINS = 12  # enough independent sums to hide an instruction's latency
REPEATS = 10_000_000
FLOAT64_LANES = VECTOR_BYTES // 8

# The multiplications in one RBF cell of order 4, beside one for each channel.
SERIES_MULTIPLICATIONS = 39
EXP_MULTIPLICATIONS = 12


@lanewise
def read(memory):
    return memory.read(CHAINS)


@lanewise
def multiply_add(chains, factor):
    return tuple(chain * factor + factor for chain in chains)


@njit(nogil=True)
def spin(addresses, like):
    memory = as_pointers(addresses, like).x
    chains = read(memory)
    factor = memory[CHAINS]
    for _ in range(REPEATS):
        chains = multiply_add(chains, factor)
    for k in range(CHAINS):
        memory[k] = chains[k]


def peak_rate(threads):
    """Multiply-adds a second in float64, from independent chains held in registers."""
    memory = torch.full((1024,), 0.5, dtype=torch.float64)
    addresses = Buffers(*[memory.data_ptr()] * len(Buffers._fields))

    def spin_on(pool):
        list(pool.map(lambda _: spin(addresses, np.empty(0)), range(threads)))

    with ThreadPoolExecutor(threads) as pool:
        (time,) = seconds(partial(spin_on, pool), budget=3)
    return threads * REPEATS * CHAINS * FLOAT64_LANES / time


def shares(peak):
    gram = partial(gpsig.signature_gram, static_kernel=rbf(), order=4)
    for n, length, channels in SHAPES:
        x = brownian(n, length, channels)
        y = brownian(n, length, channels, seed=1)
        gram(x, y)
        (time,) = seconds(job(gram, x, y, gradients=False), budget=1)
        cells = (n * (length - 1)) ** 2
        rate = cells / time
        share = rate * (SERIES_MULTIPLICATIONS + EXP_MULTIPLICATIONS + channels) / peak
        rates = {"billion cells a second": rate / 1e9, "peak, billion multiply-adds a second": peak / 1e9}
        yield {"paths": f"{n}, {length} x {channels}"} | rates | {"share of peak": share}


if __name__ == "__main__":
    print(machine())
    report("peak", shares(peak_rate(torch.get_num_threads())))
