"""Turn cheese into gold: Bayesian optimisation with gpsig.

A machine makes gold from cheese by an unknown rule. More cheese does not mean more gold, and the cheese is finite.
Part 1 chooses one amount at a time. Part 2 chooses a whole feeding schedule. Both are plain BoTorch with gpsig's
kernels. Part 3 also chooses the cheese, and limits the machine's wear, in a few lines of gpsig.bo.

    python examples/cheese_to_gold.py [--device cuda] [--output output]
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from botorch.acquisition import LogExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.optim import optimize_acqf
from gpytorch.kernels import PeriodicKernel, RBFKernel, ScaleKernel
from gpytorch.mlls import ExactMarginalLogLikelihood
from gpytorch.priors import LogNormalPrior
from tqdm import trange

from gpsig import MaternKernel, SignatureKernel
from gpsig.bo import PathSpace, maximize
from gpsig.bo.problems import cheese_factory, cheese_machine, cheese_schedule
from gpsig.plots import plot_progress, plot_schedule
from gpsig.transforms import Cumulative, TimeGrid


def fit(inputs, gold, kernel=None):
    """Fit a stock BoTorch model with this kernel, or with BoTorch's default one. The gold is weighed to 10 mg."""
    model = SingleTaskGP(inputs, gold[:, None], torch.full_like(gold, 0.01**2)[:, None], covar_module=kernel)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    fit_gpytorch_mll(mll, optimizer_kwargs={"options": {"maxiter": 30}})
    return model.requires_grad_(False)


# Part 1. One amount at a time: each trial is paid for from the stock.

STOCK = 60.0  # kg
SMALLEST = 0.5
LARGEST = 10.0
FIRST_AMOUNTS = (1.0, 3.3, 8.0)


def amount_kernel():
    """A smooth trend plus a ripple of unknown period, on amounts in kg."""
    trend = MaternKernel(nu=2.2, lengthscale_prior=LogNormalPrior(1.5, 0.5))
    ripple = PeriodicKernel(period_length_prior=LogNormalPrior(0.7, 0.3), lengthscale_prior=LogNormalPrior(1.0, 0.5))
    trend.lengthscale = 4.0
    ripple.period_length = 2.0
    ripple.lengthscale = 2.0
    scaled_trend = ScaleKernel(trend, outputscale_prior=LogNormalPrior(1.0, 1.0))
    scaled_ripple = ScaleKernel(ripple, outputscale_prior=LogNormalPrior(-1.0, 1.0))
    return scaled_trend + scaled_ripple


def spend_the_stock(stock, device):
    """Run trials until less than the smallest portion is left. Returns the amounts, their gold, and each model."""
    amounts = []
    models = []
    while stock >= SMALLEST:
        affordable = min(LARGEST, stock)
        if len(amounts) < len(FIRST_AMOUNTS):
            amount = FIRST_AMOUNTS[len(amounts)]
        else:
            tried = torch.tensor(amounts, dtype=torch.float64, device=device)
            gold = tried.new_tensor(cheese_machine(amounts))
            model = fit(tried[:, None], gold, amount_kernel())
            acquisition = LogExpectedImprovement(model, best_f=gold.max())
            bounds = tried.new_tensor([[SMALLEST], [affordable]])
            amount = optimize_acqf(acquisition, bounds, q=1, num_restarts=4, raw_samples=128)[0].item()
            models.append((len(amounts), model, acquisition, affordable))
        amounts.append(min(amount, affordable))
        stock -= amounts[-1]
        print(f"{amounts[-1]:5.2f} kg of cheese -> {cheese_machine(amounts[-1]):5.2f} g of gold, {stock:5.2f} kg left")
    return np.array(amounts), cheese_machine(amounts), models


@torch.no_grad()
def draw_beliefs(amounts, gold, models, device):
    """Plausible guesses, their mean and their spread at four moments, each above its acquisition."""
    cheese = np.linspace(SMALLEST, LARGEST, 300)
    grid = torch.tensor(cheese, device=device)[:, None]
    figure, axes = plt.subplots(2, 4, figsize=(12, 4.6), sharex=True, height_ratios=[3, 1], layout="constrained")
    for (top, bottom), moment in zip(axes.T, np.linspace(0, len(models) - 1, 4).astype(int), strict=True):
        count, model, acquisition, affordable = models[moment]
        posterior = model.posterior(grid)
        mean = posterior.mean[:, 0].cpu()
        spread = 2 * posterior.variance[:, 0].sqrt().cpu()
        guesses = model.posterior(grid[::3], observation_noise=True).sample(torch.Size([8]))[..., 0].cpu()
        top.plot(cheese[::3], guesses.T, "C0", linewidth=0.5, alpha=0.5, label=["plausible guesses"] + [None] * 7)
        top.fill_between(cheese, mean - spread, mean + spread, alpha=0.15, label="± 2 standard deviations")
        top.plot(cheese, mean, "C0", linewidth=2, label="mean")
        top.plot(cheese, cheese_machine(cheese), "k:", label="the machine")
        top.plot(amounts[:count], gold[:count], "ko", markersize=4, label="trials")
        top.set(title=f"after {count} trials", ylim=(0, 12))
        bottom.fill_between(cheese, acquisition(grid[:, None]).exp().cpu(), color="goldenrod")
        bottom.axvline(amounts[count], color="C3", label="next trial")
        bottom.axvspan(affordable, LARGEST, color="grey", alpha=0.2, linewidth=0, label="more than is left")
        bottom.set(xlabel="cheese (kg)", ylim=(0, None))
    axes[0, 0].set_ylabel("gold (g)")
    axes[1, 0].set_ylabel("expected\nimprovement")
    handles = [handle for ax in axes[:, 0] for handle in ax.get_legend_handles_labels()[0]]
    figure.legend(handles=handles, loc="outside lower center", ncols=7, frameon=False)
    return figure


# Part 2. A feeding schedule: the machine has a memory, and each schedule has a budget.

MACHINE = cheese_schedule()
SPACE = MACHINE.space
MOST_FEED = SPACE.bounds[0, 1]
FIRST_TRIALS = 8


def schedule_kernel():
    """The signature kernel of the path (time, feed, cheese fed so far), with a lengthscale for each of the three."""
    lift = RBFKernel(ard_num_dims=3, lengthscale_prior=LogNormalPrior(0.0, 1.0))
    channels = torch.nn.Sequential(TimeGrid(SPACE.steps), Cumulative(time_channel=0))
    scaled_lift = ScaleKernel(lift, outputscale_prior=LogNormalPrior(1.0, 1.0))
    signature = SignatureKernel(scaled_lift, channels=1, order=2, transform=channels)
    return ScaleKernel(signature, outputscale_prior=LogNormalPrior(1.0, 1.0))


def search_schedules(name, make_kernel, trials, seed, device):
    """The same loop for any kernel. A row holds the feed in each hour, as a fraction of the most allowed."""

    def as_rows(schedules):
        return torch.tensor(np.array(schedules) / MOST_FEED, device=device).flatten(1)

    schedules = list(SPACE.sample(FIRST_TRIALS, seed=seed))
    gold = [MACHINE(schedule) for schedule in schedules]
    bounds = as_rows([np.zeros(SPACE.steps), np.full(SPACE.steps, MOST_FEED)])
    # BoTorch reads (columns, weights, limit) as: the weighted sum of those columns is at least the limit.
    budget = (torch.arange(SPACE.steps, device=device), -bounds[1] * MOST_FEED * SPACE.dt, -SPACE.total[0])
    progress = trange(FIRST_TRIALS, trials, desc=name, unit="trial")
    for trial in progress:
        rows = as_rows(schedules)
        model = fit(rows, rows.new_tensor(gold), make_kernel())
        acquisition = LogExpectedImprovement(model, best_f=max(gold))
        candidates = as_rows(SPACE.sample(64, seed=1000 * seed + trial))[:, None]
        best_candidate = candidates[acquisition(candidates).argmax()]
        best_trial = rows[[np.argmax(gold)]]
        starts = torch.stack([best_candidate, best_trial])
        row, _ = optimize_acqf(
            acquisition,
            bounds,
            q=1,
            num_restarts=len(starts),
            batch_initial_conditions=starts,
            inequality_constraints=[budget],
            options={"maxiter": 30},
        )
        schedules.append(SPACE.from_unit(row.view(-1, 1)))  # also trims what the solver's tolerance overspent
        gold.append(MACHINE(schedules[-1]))
        progress.set_postfix(gold=f"{max(gold):.2f}")
    return np.array(schedules), np.array(gold)


def compare_searches(trials, seeds, device):
    """The schedules and the gold of each method's runs. All begin with the same trials."""
    runs = {"signature kernel": [], "GP on the flat vector": [], "random search": []}
    for seed in seeds:
        for name, make_kernel in [("signature kernel", schedule_kernel), ("GP on the flat vector", lambda: None)]:
            runs[name].append(search_schedules(name, make_kernel, trials, seed, device))
        schedules = SPACE.sample(trials, seed=seed)
        runs["random search"].append((schedules, np.array([MACHINE(schedule) for schedule in schedules])))
    return runs


def draw_searches(runs):
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
    schedules, gold = max(runs["signature kernel"], key=lambda run: run[1].max())
    best = schedules[gold.argmax(), :, 0]
    left.bar(SPACE.times, best, SPACE.dt, align="edge", color="goldenrod", edgecolor="white")
    title = f"best schedule: {best.sum() * SPACE.dt:.1f} kg of cheese, {gold.max():.2f} g of gold"
    left.set(title=title, xlabel="hour", ylabel="feed (kg an hour)")
    for name, results in runs.items():
        records = np.maximum.accumulate([gold for _, gold in results], axis=1)
        counts = np.arange(1, records.shape[1] + 1)
        right.plot(counts, np.median(records, 0), label=name)
        right.fill_between(counts, records.min(0), records.max(0), alpha=0.2)
        print(f"{name}: {', '.join(f'{record:.2f}' for record in records[:, -1])} g of gold")
    right.set(title=f"median and range of {len(results)} runs", xlabel="trials", ylabel="most gold so far (g)")
    right.legend()
    return figure


# Part 3. A choice of cheeses, and a machine that wears: gpsig.bo does it all.


def run_the_factory(trials, seed, device):
    machine = cheese_factory()  # machine(feeds, cheese="brie") gives {"gold": ..., "wear": ...}
    space = PathSpace([(0, 2)], steps=24, total=12, settings={"cheese": ["brie", "cheddar", "parmesan"]})
    result = maximize(machine, space, trials, seed, objectives="gold", constraints={"wear": (None, 6)}, device=device)
    print(f"{result.best_value:.2f} g of gold from {result.best_settings['cheese']}, within the limit on wear")

    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
    plot_schedule(result, ax=[left])
    left.set(xlabel="hour", ylabel="feed (kg an hour)")
    plot_progress(result, ax=right)
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, default=Path("output"), help="the folder for the pictures")
    parser.add_argument("--trials", type=int, default=32, help="schedules tried in each run")
    parser.add_argument("--runs", type=int, default=3, help="runs of each method")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.runs < 1 or options.trials <= FIRST_TRIALS:
        parser.error(f"--runs must be at least 1, and --trials more than the {FIRST_TRIALS} random first trials")
    options.output.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(options.seed)

    amounts, gold, models = spend_the_stock(STOCK, options.device)
    print(f"The best amount was {amounts[gold.argmax()]:.2f} kg, for {gold.max():.2f} g of gold.\n")
    draw_beliefs(amounts, gold, models, options.device).savefig(options.output / "cheese_amounts.png", dpi=90)

    runs = compare_searches(options.trials, range(options.seed, options.seed + options.runs), options.device)
    draw_searches(runs).savefig(options.output / "cheese_schedule.png", dpi=90)

    run_the_factory(options.trials, options.seed, options.device).savefig(options.output / "cheese_factory.png", dpi=90)
    print(f"The pictures are in {options.output}.")


if __name__ == "__main__":
    main()
