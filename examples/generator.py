"""Train a small generator of rough paths, with `signature_mmd` as its loss, and test what it draws."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from torch import Tensor, nn

import gpsig
from gpsig.processes import estimate_hurst, sample
from gpsig.transforms import Lags, TimeGrid

HURST = 0.25
STEPS = 32  # in a path
MEMORY = 16  # earlier shocks that a step can depend on
LAGS = (1, 2, 4)
VALUE_SCALE = 2  # these keep the channels near 1
VARIATION_SCALE = 8
BATCH = 32
TESTED = 100  # paths in each set
LONG_PATH = 2000  # steps, from which the Hurst exponent is estimated


class Generator(nn.Module):
    """Each step of a path is a learned filter of recent shocks. It starts as Brownian motion."""

    def __init__(self) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.zeros(1, 1, MEMORY + 1, dtype=torch.float64))
        self.taps.data[..., -1] = STEPS**-0.5

    def forward(self, count: int, steps: int = STEPS) -> Tensor:
        shocks = torch.randn(count, 1, MEMORY + steps, dtype=torch.float64)
        increments = nn.functional.conv1d(shocks, self.taps)
        return nn.functional.pad(increments.cumsum(-1), (1, 0)).mT


def real_paths(count: int, seed: int) -> Tensor:
    times = np.linspace(0, 1, STEPS + 1)
    return torch.tensor(sample(gpsig.FractionalBrownianKernel(HURST), times, n_samples=count, seed=seed))[..., None]


def view(paths: Tensor) -> Tensor:
    """A signature hardly sees speed or roughness. So add a clock, and the running variation over a few lags."""
    lagged = Lags(LAGS)(paths)
    values, earlier = lagged[..., :1], lagged[..., 1:]
    variations = (values - earlier).abs().cumsum(1) / VARIATION_SCALE
    return TimeGrid(lagged.shape[1])(torch.cat([values / VALUE_SCALE, variations], -1))


def train(generator: Generator, data: Tensor, steps: int) -> None:
    optimizer = torch.optim.Adam(generator.parameters(), lr=0.005)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        batch = data[torch.randperm(len(data))[:BATCH]]
        loss = gpsig.signature_mmd(view(generator(BATCH)), view(batch), order=2, normalize=True)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def report(name: str, generator: Generator, held_out: Tensor) -> Tensor:
    drawn = generator(TESTED)
    p_value = gpsig.mmd_test(drawn, held_out).p_value
    hurst = estimate_hurst(generator(1, LONG_PATH).flatten(), kind="motion", check=False).hurst
    print(f"{name}: p = {p_value:.3f}, H = {hurst:.2f}")
    return drawn


def main(output: Path, steps: int, seed: int) -> None:
    torch.manual_seed(seed)
    generator = Generator()
    held_out = real_paths(TESTED, seed=1)
    before = report("Before training", generator, held_out)
    train(generator, real_paths(2000, seed=0), steps)
    after = report("After training", generator, held_out)

    figure, axes = plt.subplots(1, 3, figsize=(11, 3), sharey=True, layout="constrained")
    panels = {"before training": before, "after training": after, f"real, H = {HURST}": held_out}
    for ax, (title, paths) in zip(axes, panels.items(), strict=True):
        ax.plot(paths[:5, :, 0].T.cpu(), linewidth=1)
        ax.set(title=title, xlabel="step")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "generator.png", dpi=80)
    print(f"Wrote {output / 'generator.png'}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for the picture")
    parser.add_argument("--steps", type=int, default=300, help="of training")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    main(arguments.output, arguments.steps, arguments.seed)
