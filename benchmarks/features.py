"""`SignatureFeatures` beside random signature features: python benchmarks/features.py accuracy FOLDER | scale

accuracy: each kind of features under a ridge classifier, on the classification sets in FOLDER, which is as for
accuracy.py. All see the same standardised, averaged paths, and approximate the same kernel.
scale: the time and the peak memory of `fit_transform`, with the defaults.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from measuring import machine, peak_memory
from recording import record
from sklearn.linear_model import RidgeClassifierCV
from torch.nn.functional import normalize, pad

import gpsig
from gpsig.data.schema import Schema
from gpsig.estimators.features import outlines_of

COMPONENTS = 512
DEPTH = 4
PATHS_AT_ONCE = 64
PENALTIES = np.logspace(-5, 1, 7)
SIZES = [(10_000, 100), (100_000, 100), (10_000, 1000)]  # paths and their points, in 4 channels


def random_features(paths, projected):
    """Tóth, Oberhauser and Szabó's features, arXiv:2311.12214: by diagonal or by tensor random projection."""
    generator = torch.Generator().manual_seed(0)
    size = COMPONENTS // DEPTH
    channels = paths.shape[-1]
    frequencies = torch.randn(DEPTH, channels, size, generator=generator).double() / channels**0.5
    phases = 2 * torch.pi * torch.rand(DEPTH, size, generator=generator).double()
    projections = torch.randn(DEPTH, 2 * size, size, generator=generator).double()

    def features_of(chunk):
        levels = []
        terms = None
        for level in range(DEPTH):
            angles = chunk @ frequencies[level]
            if projected:
                steps = torch.cat([angles.cos(), angles.sin()], -1).diff(dim=1) @ projections[level]
            else:
                steps = (angles + phases[level]).cos().diff(dim=1)
            terms = steps if terms is None else steps * pad(terms.cumsum(1), (0, 0, 1, -1))
            levels.append(normalize(terms.sum(1), dim=-1))
        return torch.cat(levels, -1) / (DEPTH + 1) ** 0.5

    return torch.cat([features_of(chunk) for chunk in paths.split(PATHS_AT_ONCE)]).numpy()


def compare(file):
    with np.load(file) as data:
        train_x, train_y, test_x, test_y = (data[key] for key in ("train_x", "train_y", "test_x", "test_y"))
    ours = gpsig.SignatureFeatures(COMPONENTS, random_state=0).fit(train_x)
    schema, _ = Schema.learn(train_x)

    def theirs(paths, projected):
        outlines = outlines_of(schema.read(paths).paths.padded(), ours.length, schema)
        return random_features(ours._scaler(outlines), projected)

    methods = {
        "Nyström": ours.transform,
        "diagonal projection": partial(theirs, projected=False),
        "tensor projection": partial(theirs, projected=True),
    }
    row = {"set": file.stem, "training paths": len(train_x)}
    for name, transform in methods.items():
        start = time.process_time()
        train, test = transform(train_x), transform(test_x)
        row[f"{name}: CPU seconds"] = time.process_time() - start
        row[name] = RidgeClassifierCV(PENALTIES).fit(train, train_y).score(test, test_y)
    return row


def fit_transform(count, length):
    paths = np.random.default_rng(0).standard_normal((count, length, 4))
    gpsig.SignatureFeatures(random_state=0).fit_transform(np.cumsum(paths, axis=1, out=paths))


def scale(count, length):
    seconds, megabytes = peak_memory(fit_transform, count, length)
    data_megabytes = count * (2 * 4 * length + COMPONENTS) * 8 / 1e6
    return {
        "paths": count,
        "length": length,
        "seconds": seconds,
        "MB beyond the input, its copy and the result": megabytes - data_megabytes,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["accuracy", "scale"])
    parser.add_argument("folder", type=Path, nargs="?")
    arguments = parser.parse_args()
    if arguments.part == "scale":
        jobs = [partial(scale, *size) for size in SIZES]
        command = None
    else:
        files = sorted(arguments.folder.glob("*.npz")) if arguments.folder else []
        jobs = [partial(compare, file) for file in files if "classes" in np.load(file)]
        command = "python benchmarks/features.py accuracy FOLDER"
    if not jobs:
        parser.error("accuracy needs a folder that holds a NAME.npz for each set")

    print(machine())
    fit_transform(20, 5)  # compilation is not timed
    rows = []
    for job in jobs:
        rows.append(job())
        print(rows[-1], flush=True)
    record(f"features_{arguments.part}", rows, command)


if __name__ == "__main__":
    main()
