"""Draw the manual's pictures of what a signature records, of why order matters, and of what the lift does."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from gpytorch.kernels import RBFKernel

import gpsig

TIME = np.linspace(0, 1, 60)


def signed_area(path: np.ndarray) -> float:
    """Between a path in the plane and its chord: positive if it turns anticlockwise."""
    x, y = (path - path[0]).T
    return (np.trapezoid(x, y) - np.trapezoid(y, x)) / 2


def similarity(first: np.ndarray, second: np.ndarray, lengthscale: float | None = None) -> float:
    lift = None if lengthscale is None else RBFKernel().double().initialize(lengthscale=lengthscale)
    return gpsig.signature_kernel(first, second, lift, normalize=True).item()


def draw_levels() -> plt.Figure:
    bump = np.sin(np.pi * TIME)
    paths = [np.c_[TIME, TIME + bend] for bend in (-0.4 * bump, 0.4 * bump, 0.35 * np.sin(2 * np.pi * TIME))]
    figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), sharey=True, layout="constrained")
    for ax, path in zip(axes, paths, strict=True):
        ax.fill_between(TIME, path[:, 1], TIME, where=path[:, 1] <= TIME, color="C2", alpha=0.25, linewidth=0)
        ax.fill_between(TIME, path[:, 1], TIME, where=path[:, 1] >= TIME, color="C3", alpha=0.25, linewidth=0)
        ax.plot(*path.T, color="black")
        ax.annotate("", path[-1], path[0], arrowprops={"arrowstyle": "->", "color": "C0", "linewidth": 1.5})
        ax.set(xlabel="channel 1", title=f"Change (1, 1), area {round(signed_area(path), 2) + 0:+.2f}")
    axes[0].set_ylabel("channel 2")
    return figure


def draw_order() -> plt.Figure:
    def ramp(start: float, end: float) -> np.ndarray:
        return 2 * np.interp(TIME, [start, end], [0, 1])

    runs = {
        "Feed, then heat": np.c_[ramp(0, 0.5), ramp(0.5, 1)],
        "The same, at another pace": np.c_[ramp(0.1, 0.25), ramp(0.3, 0.5)],
        "Heat, then feed": np.c_[ramp(0.5, 1), ramp(0, 0.5)],
    }
    first = next(iter(runs.values()))
    figure, axes = plt.subplots(1, 3, figsize=(9, 3.2), sharey=True, layout="constrained")
    for ax, (name, run) in zip(axes, runs.items(), strict=True):
        ax.plot(TIME, run, label=["fed so far", "heat so far"])
        timed = similarity(np.c_[3 * TIME, first], np.c_[3 * TIME, run])
        ax.set(xlabel="time", title=f"{name}\nk = {similarity(first, run):.2f}, or {timed:.2f} with a clock")
    axes[0].legend(loc="upper left", fontsize="small")
    return figure


def draw_lift() -> plt.Figure:
    path = np.c_[TIME, 0.5 * np.sin(2 * np.pi * TIME)]
    changes = {"Raised by": np.ones_like(TIME), "Rippled by": np.sin(10 * np.pi * TIME) / 4}
    sizes = np.linspace(0, 2, 41)
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.2), sharey=True, layout="constrained")
    for ax, (name, change) in zip(axes, changes.items(), strict=True):
        for lengthscale, label in {None: "linear lift", 1.0: "RBF, lengthscale 1", 0.4: "RBF, lengthscale 0.4"}.items():
            values = [similarity(path, path + np.outer(size * change, [0, 1]), lengthscale) for size in sizes]
            ax.plot(sizes * change.max(), values, label=label)
        ax.set(xlabel=name.lower(), title=f"A wave, and a copy that is {name.split()[0].lower()}")
    axes[0].set(ylabel="k, normalised", ylim=(0, 1.05))
    axes[1].legend()
    return figure


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for the pictures")
    output = parser.parse_args().output
    output.mkdir(parents=True, exist_ok=True)
    for name, draw in {"levels": draw_levels, "order": draw_order, "lift": draw_lift}.items():
        draw().savefig(output / f"ideas_{name}.png", dpi=80)
        plt.close()
        print(f"Wrote {output / f'ideas_{name}.png'}")
