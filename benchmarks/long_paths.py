"""Long paths on the CPU, beside pySigLib's order-4 polynomial method: python benchmarks/long_paths.py"""

from functools import partial

import torch
from measuring import POLYNOMIAL, brownian, job, machine, peak_memory, rbf, seconds
from recording import report

import gpsig

paired = partial(gpsig.signature_kernel, static_kernel=rbf(), order=4)


def against_pysiglib(pairs, length, channels):
    from pysiglib import RBFKernel, torch_api

    theirs = partial(torch_api.sig_kernel, static_kernel=RBFKernel(2), n_jobs=torch.get_num_threads(), **POLYNOMIAL)

    def in_batches(size):  # its paired function has no max_batch
        return lambda x, y: torch.cat([theirs(*batch) for batch in zip(x.split(size), y.split(size), strict=True)])

    x, y = brownian(pairs, length, channels), brownian(pairs, length, channels, seed=1)
    functions = [paired, *map(in_batches, {min(2, pairs), pairs})]
    ours, *others = seconds(*(job(function, x, y, gradients=True) for function in functions), rounds=2)
    with torch.no_grad():
        scale, exact = (paired(x, x) * paired(y, y)).sqrt(), paired(x, y, order=None)
        errors = [((function(x, y) - exact) / scale).abs().max() for function in functions[:2]]
    times = {"seconds": ours, "pySigLib seconds": min(others), "times faster": min(others) / ours}
    accuracy = {"error": errors[0].item(), "pySigLib error": errors[1].item()}
    return {"job": f"{pairs} pairs of {length:,} x {channels}, with gradients"} | times | accuracy


def one_pair(length, gradients):
    job(paired, brownian(1, length, 3), brownian(1, length, 3, seed=1), gradients)()


def ragged():
    """Against paths of one length that make as many cells."""
    lengths = (10 * 100 ** torch.linspace(0, 1, 500).square()).long()[torch.randperm(500)].tolist()
    paths = [brownian(1, length, 4, seed)[0].requires_grad_() for seed, length in enumerate(lengths)]
    even = brownian(500, round(sum(lengths) / 500), 4).requires_grad_()
    gram = partial(gpsig.signature_gram, static_kernel=rbf(), order=4)
    times = seconds(lambda: gram(paths).sum().backward(), lambda: gram(even).sum().backward(), rounds=2)
    name = f"Gram of 500 paths of lengths 10 to 1,000, median {sorted(lengths)[250]}, with gradients"
    return {"job": name, "seconds": times[0], "over paths of one length": times[0] / times[1]}


def rows():
    yield against_pysiglib(32, 1000, 8)
    yield against_pysiglib(1, 4000, 4)
    yield ragged()
    for length, gradients in (20_000, True), (25_000, False), (50_000, False), (100_000, False):
        time, memory = peak_memory(one_pair, length, gradients)
        name = f"One pair of {length:,} x 3, {'with gradients' if gradients else 'value'}"
        yield {"job": name, "seconds": time, "MB": memory}


if __name__ == "__main__":
    print(machine())
    one_pair(4, gradients=True)  # compile before any timing
    report("long_paths", rows())
