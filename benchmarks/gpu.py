"""The Triton back end on one card, beside pySigLib's CUDA build if that is installed: python benchmarks/gpu.py

Each job is timed under the mapping that gpsig chooses, and then as a stream, which is the choice for all but a few.
"""

import argparse
import time
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from measuring import POLYNOMIAL, brownian, job, rbf
from recording import report, show

import gpsig
from gpsig.bo import maximize, problems
from gpsig.models import ExactPathGP, VariationalPathGP
from gpsig.solvers.gpu import backend


class Job(NamedTuple):
    count: int
    length: int
    channels: int
    paired: bool = False
    dtype: torch.dtype = torch.float64
    order: int = 4

    def __str__(self):
        size = f"{self.count:,} pairs of" if self.paired else f"Gram, {self.count:,} of"
        return f"{size} {self.length:,} x {self.channels}, {str(self.dtype).removeprefix('torch.')}, order {self.order}"

    @property
    def cells(self):
        return self.count ** (1 if self.paired else 2) * (self.length - 1) ** 2


JOBS = [
    Job(1024, 64, 4),
    Job(1024, 64, 4, dtype=torch.float32),
    Job(1024, 64, 4, order=2),
    Job(2048, 16, 3),
    Job(32, 512, 4),
    Job(256, 100, 32),
    Job(64, 64, 4),
    Job(128, 24, 12),
    Job(128, 256, 8, paired=True),
    Job(128, 1024, 32, paired=True, dtype=torch.float32),
    Job(1, 4096, 2, paired=True),
]
TOY_JOBS = [Job(2, 3, 2, order=2), Job(1, 3, 2, paired=True, order=2)]
PEER_CELLS = 2**29  # pySigLib solves only as many rows of a Gram as make these, and its time is scaled up
PEER_BATCH_CELLS = (2**24, 2**27)  # its max_batch is the better of those that make so many cells
CHECKED_ROWS = 2  # of each result, against the CPU solver


def best_seconds(call, device, repeats):
    times = []
    for _ in range(repeats + 1):
        torch.get_device_module(device).synchronize(device)
        start = time.perf_counter()
        call()
        torch.get_device_module(device).synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times[1:] or times)  # the first call compiles


def ours(spec, device, name="triton"):
    function = gpsig.signature_kernel if spec.paired else gpsig.signature_gram
    return partial(function, static_kernel=rbf().to(device), order=spec.order, backend=name)


def peer_seconds(spec, x, y, gradients, timed):
    """pySigLib's order-4 polynomial method at its best."""
    from pysiglib import RBFKernel, torch_api

    options = {"static_kernel": RBFKernel(2), **POLYNOMIAL}
    if spec.paired:
        return timed(job(partial(torch_api.sig_kernel, **options), x, y, gradients))
    rows = max(1, min(spec.count, spec.count * PEER_CELLS // spec.cells))
    sizes = {max(1, int(cells**0.5) // spec.length) for cells in PEER_BATCH_CELLS}
    grams = [partial(torch_api.sig_kernel_gram, max_batch=size, **options) for size in sizes]
    return min(timed(job(gram, x[:rows].clone(), y, gradients)) for gram in grams) * spec.count / rows


def peer_runs_on(device):
    try:
        x = brownian(1, 3, 2).to(device)
        peer_seconds(Job(1, 3, 2, paired=True), x, x, False, lambda call: best_seconds(call, device, repeats=0))
    except (ImportError, RuntimeError, ValueError) as error:
        print(f"pySigLib is left out, since it does not run on {device}: {error}")
        return False
    return True


def difference_from_cpu(spec, x, y, gradients):
    """The largest difference in the first rows of the values, or of x's gradient, relative to their size."""
    found = job(ours(spec, x.device), x, y, gradients)()
    partners = y[:CHECKED_ROWS] if spec.paired else y
    expected = job(ours(spec, "cpu", "cpu"), x[:CHECKED_ROWS].cpu(), partners.cpu(), gradients)()
    if gradients:
        found, expected = found[0], expected[0]
    return (found[:CHECKED_ROWS].cpu() - expected).abs().max() / expected.abs().max()


def solver_table(jobs, device, timed):
    with_peer = peer_runs_on(device)
    for spec in jobs:
        x, y = (brownian(*spec[:3], seed=seed, dtype=spec.dtype).to(device) for seed in (0, 1))
        for gradients in (False, True):
            call = job(ours(spec, device), x, y, gradients)
            seconds = timed(call)
            with patch.object(backend, "BACKEND", backend.BACKEND._replace(delegate=None)):
                streamed = timed(call)
            row = {"job": str(spec), "work": "gradients" if gradients else "value", "ms": 1e3 * seconds}
            row |= {"G cells/s": spec.cells / seconds / 1e9, "ms as a stream": 1e3 * streamed}
            row |= {"difference": difference_from_cpu(spec, x, y, gradients).item()}
            if with_peer:
                theirs = peer_seconds(spec, x, y, gradients, timed)
                row |= {"pySigLib ms": 1e3 * theirs, "times faster": theirs / seconds}
            yield row


def exact_steps(count, device):
    paths = brownian(count, 32, 4).to(device)
    return lambda steps: ExactPathGP(paths, paths[:, -1, 0], views=["path"], length=None).fit(
        steps=steps, verbose=False
    )


def variational_steps(inducing, batch, device):
    paths = brownian(batch, 16, 2).to(device)
    model = partial(
        VariationalPathGP,
        paths,
        paths[:, -1, 0] > 0,
        likelihood="bernoulli",
        inducing=inducing,
        views=["path"],
        length=None,
    )
    return lambda steps: model().fit(epochs=steps, batch_size=batch, verbose=False)


def whole_jobs_table(card):
    def step_seconds(make, device, few=1, many=5):
        fit = make(device)
        times = [best_seconds(partial(fit, steps), device, repeats=1) for steps in (few, many)]
        return (times[1] - times[0]) / (many - few)

    cpu = torch.device("cpu")
    for count in (60, 270, 2000, 10_000):
        make = partial(exact_steps, count)
        on_cpu = {"CPU ms": 1e3 * step_seconds(make, cpu)} if count <= 2000 else {}
        yield {"job": f"A step of ExactPathGP, {count:,} of 32 x 4", "card ms": 1e3 * step_seconds(make, card)} | on_cpu
    for inducing, batch in ((64, 256), (256, 1024), (512, 8192)):
        make = partial(variational_steps, inducing, batch)
        on_card, on_cpu = (step_seconds(make, device) for device in (card, cpu))
        name = f"A step of VariationalPathGP, 16 x 2, {inducing} inducing, batch {batch:,}"
        yield {"job": name, "card ms": 1e3 * on_card, "CPU ms": 1e3 * on_cpu}

    vowels = gpsig.datasets.load_japanese_vowels()
    problem = problems.park_ramirez()
    runs = {
        "The classifier on Japanese Vowels": lambda on: gpsig.SignatureGPClassifier(device=on).fit(
            vowels.train_paths, vowels.train_labels
        ),
        "maximize, 25 trials": lambda on: maximize(problem, problem.space, evaluations=25, device=on, verbose=False),
    }
    for name, run in runs.items():
        on_card, on_cpu = (best_seconds(partial(run, device), device, repeats=1) for device in (card, cpu))
        yield {"job": name, "card ms": 1e3 * on_card, "CPU ms": 1e3 * on_cpu}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda", help="which card, such as cuda:1")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--toy", action="store_true", help="only two tiny jobs of the solver")
    options = parser.parse_args(arguments)
    device = options.device
    if not torch.cuda.is_available():
        parser.error("Torch sees no CUDA device. Install a CUDA build of Torch, on a machine with a GPU.")

    card = torch.cuda.get_device_name(device)
    hardware = f"{card}, {torch.get_num_threads()} threads, torch {torch.__version__}, triton {triton.__version__}"
    print(hardware)
    timed = partial(best_seconds, device=device, repeats=options.repeats)
    if options.toy:
        show("gpu_solver", solver_table(TOY_JOBS, device, timed))
    else:
        report("gpu_solver", solver_table(JOBS, device, timed), hardware=hardware)
        report("gpu_training", whole_jobs_table(device), hardware=hardware)


if __name__ == "__main__":
    main()
