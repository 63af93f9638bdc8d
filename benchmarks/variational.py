"""VariationalPathGP on classes, on counts and outliers, and on one pass over a stream of simulated paths.

python benchmarks/variational.py classes FOLDER        # FOLDER holds PenDigits.npz and JapaneseVowels.npz
python benchmarks/variational.py likelihoods FOLDER    # and MedflyEggs.npz
python benchmarks/variational.py stream --paths 1000000
"""

import argparse
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from recording import report
from regression import read_set
from torch.utils.data import DataLoader, IterableDataset

from gpsig.models import VariationalPathGP

KERNELS = {"one signature kernel": {"views": ["path"], "length": None}, "sum of views": {}}


def scores(model, paths, labels):
    probabilities = model.predict_proba(paths).cpu()
    labels = torch.as_tensor(labels).long()
    accuracy = (probabilities.argmax(1) == labels).double().mean()
    loss = torch.nn.functional.nll_loss(probabilities.log(), labels)
    return {"accuracy": accuracy.item(), "log-loss": loss.item()}


def classes(options):
    VariationalPathGP(*simulate(20, None), likelihood="multiclass").fit()  # which compiles the solver
    rows = []
    for name in ("JapaneseVowels", "PenDigits"):
        data = np.load(options.folder / f"{name}.npz")
        start = time.perf_counter()
        model = VariationalPathGP(data["train_x"], data["train_y"], likelihood="multiclass").to(options.device).fit()
        seconds = time.perf_counter() - start
        rows.append({"set": name, "seconds": seconds} | scores(model, data["test_x"], data["test_y"]))
    report("variational_classes", rows, "python benchmarks/variational.py classes FOLDER")


def likelihoods(options):
    """The median absolute error of the median, and the width and the coverage of the 90 % intervals."""
    rng = np.random.default_rng(0)
    walks = rng.normal(size=(500, 12, 2)).cumsum(1)
    rises = (
        walks[:, -1, 0] - walks[:, 0, 0] + rng.normal(0, 0.3, 500) + (rng.random(500) < 0.08) * rng.normal(0, 30, 500)
    )
    cases = {
        "MedflyEggs": (list(read_set(options.folder / "MedflyEggs.npz")), ("gaussian", "poisson", "student_t")),
        "outliers": ((walks[:250], rises[:250], walks[250:], rises[250:]), ("gaussian", "student_t")),
    }
    rows = []
    for name, ((paths, targets, new_paths, truth), kinds) in cases.items():
        for kind in kinds:
            model = VariationalPathGP(paths, targets, likelihood=kind).to(options.device).fit(verbose=False)
            low, median, high = model.quantiles(new_paths, [0.05, 0.5, 0.95]).cpu().numpy().T
            inside = np.mean((low <= truth) & (truth <= high))
            row = {"error": np.median(abs(median - truth)), "width": np.mean(high - low), "inside": inside}
            rows.append({"set": name, "likelihood": kind} | row)
    report("variational_likelihoods", rows, "python benchmarks/variational.py likelihoods FOLDER")


def simulate(count, generator):
    """Random walks of 16 points in the plane, labelled by whether they turn left on the whole."""
    paths = torch.randn(count, 16, 2, generator=generator, dtype=torch.float64).cumsum(1)
    x, y = (paths - paths[:, :1]).unbind(-1)
    return paths, torch.trapezoid(x, y) > torch.trapezoid(y, x)


class Stream(IterableDataset):
    """Simulates its batches as they are asked for, and notes the process's memory at each tenth of the way."""

    def __init__(self, count, batch_size):
        self.count = count
        self.batch_size = batch_size
        self.memory = {}

    def __iter__(self):
        generator = torch.Generator().manual_seed(1)
        process = psutil.Process()
        for done in range(0, self.count, self.batch_size):
            tenth = 10 * done // self.count
            self.memory[tenth] = max(self.memory.get(tenth, 0), process.memory_info().rss)
            yield simulate(min(self.batch_size, self.count - done), generator)


def stream(options):
    report("variational_stream", [{"kernel": kernel} | one_pass(kernel, options) for kernel in options.kernels])


def one_pass(kernel, options):
    generator = torch.Generator().manual_seed(0)
    data = Stream(options.paths, options.batch_size)
    model = VariationalPathGP(
        *simulate(2000, generator), likelihood="bernoulli", inducing=options.inducing, **KERNELS[kernel]
    )
    start = time.perf_counter()
    model.to(options.device).fit(DataLoader(data, batch_size=None), num_paths=options.paths, epochs=1)
    seconds = time.perf_counter() - start
    tenths = [size / 1e6 for size in data.memory.values()]
    row = {"paths a second": options.paths / seconds, "MB in the first tenth": tenths[0], "most MB": max(tenths)}
    return row | scores(model, *simulate(10_000, generator))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--kernels", action="append", choices=KERNELS, help="by default, both")
    commands = parser.add_subparsers(required=True)
    for run in (classes, likelihoods):
        on_files = commands.add_parser(run.__name__)
        on_files.add_argument("folder", type=Path)
        on_files.set_defaults(run=run)
    for_stream = commands.add_parser("stream")
    for_stream.add_argument("--paths", type=int, default=1_000_000)
    for_stream.add_argument("--inducing", type=int, default=64)
    for_stream.add_argument("--batch-size", type=int, default=1024)
    for_stream.set_defaults(run=stream)
    options = parser.parse_args()
    options.kernels = options.kernels or list(KERNELS)
    print(f"{options.device}, {torch.get_num_threads()} threads")
    options.run(options)
