"""What the solver's benchmarks share: data, timing, peak memory and pySigLib at its best."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import psutil
import torch
from gpytorch.kernels import RBFKernel
from llvmlite import binding

SHAPES = [(64, 64, 4), (128, 24, 12), (256, 8, 3), (16, 256, 4)]  # n x n paths of length x channels
POLYNOMIAL = {"method": "polynomial", "order": 4}
CHEAPEST = {"method": "finite_difference", "dyadic_order": 0}


def machine():
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{binding.get_host_cpu_name()} ({vectors}), {torch.get_num_threads()} threads, torch {torch.__version__}"


def brownian(n, length, channels, seed=0, dtype=torch.float64):
    steps = torch.randn(n, length, channels, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return (steps.cumsum(1) / length**0.5).to(dtype)


def rbf():
    """Lengthscale 1, which is pySigLib's RBFKernel(2)."""
    return RBFKernel().double().initialize(lengthscale=1.0)


def job(function, x, y, gradients):
    """A call of `function(x, y)`: the value alone, or with the gradients of both sets of paths."""
    if not gradients:
        return torch.no_grad()(lambda: function(x, y))
    x, y = (None if paths is None else paths.clone().requires_grad_() for paths in (x, y))
    return lambda: torch.autograd.grad(function(x, y).sum(), [x] if y is None else [x, y])


def seconds(*calls, budget=0.3, rounds=3, clock=time.perf_counter):
    """Each call's best time. They take turns, so that a noisy machine treats them alike."""
    best = [float("inf")] * len(calls)
    for _ in range(rounds):
        for index, call in enumerate(calls):
            stop = clock() + budget / rounds
            while (start := clock()) < stop:
                call()
                best[index] = min(best[index], clock() - start)
    return best


def cpu_seconds(*calls):
    """As `seconds`, in CPU time, which other work on the machine disturbs less. Compilation is not timed."""
    for call in calls:
        call()
    return seconds(*calls, clock=time.process_time)


def pysiglib_gram(setting, lift, x, y, gradients):
    """pySigLib's Gram function, with our thread count and the `max_batch` that is fastest for this job."""
    from pysiglib import torch_api

    def gram(max_batch):
        options = {"static_kernel": lift, "n_jobs": torch.get_num_threads(), "max_batch": max_batch, **setting}
        return lambda x, y: torch_api.sig_kernel_gram(x, y, **options)

    cells = x.shape[1] * y.shape[1]
    grams = [gram(size) for size in (2, 4, 8, 16, 32, 64, 128, 256) if size <= len(x) and 3e4 < size**2 * cells < 2e7]
    times = seconds(*(job(candidate, x, y, gradients) for candidate in grams), budget=0.02, rounds=1)
    return grams[times.index(min(times))]


def peak_memory(function, *arguments):
    """The seconds that `function` takes in a fresh process, and its peak in MB beyond the imports (Linux)."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure, function, arguments).result()


def _measure(function, arguments):
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
    function(*arguments)
    with open("/proc/self/status") as status:
        peak = next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
    return time.perf_counter() - start, (peak - before) / 1e6
