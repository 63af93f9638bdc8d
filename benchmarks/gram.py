"""Gram matrices on the CPU, beside pySigLib: python benchmarks/gram.py"""

from functools import partial
from itertools import product

import torch
from gpytorch.kernels import LinearKernel, MaternKernel, PeriodicKernel
from measuring import CHEAPEST, POLYNOMIAL, SHAPES, brownian, job, machine, peak_memory, pysiglib_gram, rbf, seconds
from recording import report

import gpsig


def ours(lift, order=4):
    return partial(gpsig.signature_gram, static_kernel=lift, order=order)


@torch.no_grad()
def errors(grams, lift, x, y, exact=None):
    """Each function's largest normalised error, against the PDE's solution."""
    exact = gpsig.signature_gram(x, y, lift) if exact is None else exact
    scale = torch.outer(*(gpsig.signature_kernel(paths, paths, lift) for paths in (x, y))).sqrt()
    return [((gram(x, y) - exact) / scale).abs().max().item() for gram in grams]


def job_name(n, length, channels, gradients):
    return {"paths": f"{n}, {length} x {channels}", "work": "gradients" if gradients else "value"}


def compared(times):
    return {"ms": 1e3 * times[0], "pySigLib ms": 1e3 * times[1], "times faster": times[1] / times[0]}


def against_pysiglib(lift, their_lift, setting):
    for shape, gradients in product(SHAPES, (False, True)):
        x, y = brownian(*shape), brownian(*shape, seed=1)
        grams = ours(lift), pysiglib_gram(setting, their_lift, x, y, gradients)
        times = seconds(*(job(gram, x, y, gradients) for gram in grams))
        error, their_error = errors(grams, lift, x, y)
        yield job_name(*shape, gradients) | compared(times) | {"error": error, "pySigLib error": their_error}


def awkward_shapes():
    """Wide paths, a few long pairs and one tiny pair: where vectors of pairs help least."""
    from pysiglib import RBFKernel, torch_api

    paired = partial(gpsig.signature_kernel, static_kernel=rbf(), order=4)
    their_paired = partial(
        torch_api.sig_kernel, static_kernel=RBFKernel(2), n_jobs=torch.get_num_threads(), **POLYNOMIAL
    )
    for kind, shape in [("Gram", (64, 24, 256)), ("pairs", (32, 1024, 32)), ("pairs", (1, 20, 3))]:
        x, y = brownian(*shape), brownian(*shape, seed=1)
        for gradients in (False, True):
            functions = paired, their_paired
            if kind == "Gram":
                functions = ours(rbf()), pysiglib_gram(POLYNOMIAL, RBFKernel(2), x, y, gradients)
            times = seconds(*(job(function, x, y, gradients) for function in functions))
            yield {"kind": kind} | job_name(*shape, gradients) | compared(times)


def against_ourselves():
    """Each against our float64 RBF Gram of two sets."""
    composite = (MaternKernel(1.5) * PeriodicKernel() + LinearKernel()).double()
    matern = gpsig.MaternKernel(1.2, learn_nu=True).double()
    threads = torch.get_num_threads()
    gram = ours(rbf())
    for shape, gradients in product(SHAPES, (False, True)):
        x, y = brownian(*shape), brownian(*shape, seed=1)
        others = {"symmetric": (gram, x, None), "composite": (ours(composite), x, y), "Matérn": (ours(matern), x, y)}
        calls = [job(*case, gradients) for case in [(gram, x, y), *others.values(), (gram, x.float(), y.float())]]
        for call in calls:
            call()  # compiles
        base, *slower, narrow = seconds(*calls, budget=0.6)
        torch.set_num_threads(1)
        (serial,) = seconds(calls[0], budget=0.6)
        torch.set_num_threads(threads)
        times = {f"{name}, time": time / base for name, time in zip(others, slower, strict=True)}
        speeds = {"float32, speed": base / narrow, "speed over one thread": serial / base}
        yield job_name(*shape, gradients) | times | speeds


def large_gram():
    job(ours(rbf()), brownian(1000, 32, 4), brownian(1000, 32, 4, seed=1), gradients=True)()


if __name__ == "__main__":
    import pysiglib

    hardware = f"{machine()}, pySigLib {pysiglib.__version__}"
    print(hardware)
    job(ours(rbf()), brownian(2, 4, 2), None, gradients=True)()  # compile before any timing
    report("gram_rbf", against_pysiglib(rbf(), pysiglib.RBFKernel(2), POLYNOMIAL), hardware=hardware)
    report("gram_cheapest", against_pysiglib(rbf(), pysiglib.RBFKernel(2), CHEAPEST), hardware=hardware)
    report("gram_linear", against_pysiglib(None, None, POLYNOMIAL), hardware=hardware)
    report("gram_awkward", awkward_shapes(), hardware=hardware)
    report("gram_variants", against_ourselves())
    time, memory = peak_memory(large_gram)
    report("gram_large", [job_name(1000, 32, 4, gradients=True) | {"seconds": time, "MB": memory}])
