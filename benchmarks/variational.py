"""VariationalPathGP on PenDigits, and on one pass over a stream of simulated paths.

python benchmarks/variational.py pendigits FOLDER    # FOLDER holds PenDigits.npz
python benchmarks/variational.py stream --paths 1000000
"""

import argparse
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from recording import report
from torch.utils.data import DataLoader, IterableDataset

from gpsig.models import VariationalPathGP
from gpsig.transforms import Lags

KERNELS = {"one signature kernel": {"views": ["path"], "length": None}, "sum of views": {}}


def scores(model, paths, labels):
    probabilities = model.predict_proba(paths).cpu()
    labels = torch.as_tensor(labels).long()
    accuracy = (probabilities.argmax(1) == labels).double().mean()
    loss = torch.nn.functional.nll_loss(probabilities.log(), labels)
    return {"accuracy": accuracy.item(), "log-loss": loss.item()}


def pendigits(options):
    data = np.load(options.folder / "PenDigits.npz")
    runs = {"sum of views": ({}, None), "one signature kernel": ({"transform": Lags(1)}, 60)}
    rows = []
    for kernel in options.kernels:
        settings, epochs = runs[kernel]
        start = time.perf_counter()
        model = VariationalPathGP(
            data["train_x"], data["train_y"], likelihood="multiclass", inducing=options.inducing, **settings
        )
        model.to(options.device).fit(epochs=epochs)
        row = scores(model, data["test_x"], data["test_y"]) | {"seconds": time.perf_counter() - start}
        rows.append({"kernel": kernel, "device": options.device, "inducing": options.inducing} | row)
    report("variational_pendigits", rows, "python benchmarks/variational.py pendigits FOLDER")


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
    for_pendigits = commands.add_parser("pendigits")
    for_pendigits.add_argument("folder", type=Path)
    for_pendigits.add_argument("--inducing", type=int, default=256)
    for_pendigits.set_defaults(run=pendigits)
    for_stream = commands.add_parser("stream")
    for_stream.add_argument("--paths", type=int, default=1_000_000)
    for_stream.add_argument("--inducing", type=int, default=64)
    for_stream.add_argument("--batch-size", type=int, default=1024)
    for_stream.set_defaults(run=stream)
    options = parser.parse_args()
    options.kernels = options.kernels or list(KERNELS)
    print(f"{options.device}, {torch.get_num_threads()} threads")
    options.run(options)
