"""Classify a stream of pen strokes with a variational GP: batches from a DataLoader, and a checkpoint to resume from.

python examples/variational.py
torchrun --nproc-per-node 2 examples/variational.py
"""

import argparse
import os
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gpsig
from gpsig.models import VariationalPathGP

SHAPES = ["clockwise", "anticlockwise", "figure of eight"]


def strokes(count, seed):
    """Noisy loops of 20 points, drawn at uneven speed from any starting angle, and the shape of each."""
    generator = torch.Generator().manual_seed(seed)
    with generator.device:
        labels = torch.randint(len(SHAPES), (count,), generator=generator)
        progress = torch.rand(count, 20, generator=generator).cumsum(1)
        angle = 2 * torch.pi * (progress / progress[:, -1:] + torch.rand(count, 1, generator=generator))
        turns = torch.tensor([-1, 1, 2])[labels, None]
        paths = torch.stack([angle.cos(), (turns * angle).sin()], dim=-1)
        return paths + 0.35 * torch.randn(paths.shape, generator=generator), labels


def draw(model, paths, labels, probabilities, file):
    figure, axes = plt.subplots(2, 6, figsize=(12, 4.6), layout="constrained")
    for axis, path, label, probability in zip(axes[0], paths, labels, probabilities, strict=False):
        axis.plot(*path.T, marker="o", markevery=[0], linewidth=1)
        axis.set_title(f"{SHAPES[label]}\np = {probability[label]:.3f}", fontsize=10)
    # Inducing paths have the kernel's channels: the standardised coordinates, then the step number.
    inducing = gpsig.unpack(model.variational_strategy.inducing_points.detach().cpu(), 3)
    for axis, path in zip(axes[1], inducing, strict=False):
        axis.plot(*path[:, :2].T, color="C1", marker="o", markevery=[0], linewidth=1)
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[])
    axes[0, 0].set_ylabel("test strokes")
    axes[1, 0].set_ylabel("learned inducing paths")
    file.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(file, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--paths", type=int, default=20_000, help="training paths")
    parser.add_argument("--checkpoint", type=Path, help="a file to save progress in, and to resume from")
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for the picture")
    options = parser.parse_args()

    data = TensorDataset(*strokes(options.paths, seed=0))
    sampler = None
    if dist.is_torchelastic_launched():
        if options.device == "cuda":
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if options.device == "cuda" else "gloo")
        sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=256, shuffle=sampler is None, sampler=sampler)

    # A sample is enough to start the scales and the inducing paths. Only the way that a stroke turns matters here,
    # which is what the signature kernel sees, and on its own that kernel learns its inducing paths.
    model = VariationalPathGP(
        *data[:1000], likelihood="multiclass", inducing=32, inducing_length=8, views=["path"], length=None
    )
    model.to(options.device).fit(loader, epochs=2, checkpoint=options.checkpoint)

    if sampler is None or dist.get_rank() == 0:
        paths, labels = strokes(2000, seed=1)
        probabilities = model.predict_proba(paths).cpu()
        print(f"Test accuracy: {(probabilities.argmax(1) == labels).double().mean():.3f}")
        print(f"Test log-loss: {torch.nn.functional.nll_loss(probabilities.log(), labels):.3f}")
        draw(model, paths, labels, probabilities, options.output / "variational.png")
        print(f"Saved {options.output / 'variational.png'}")
    if sampler is not None:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
