"""Regret of the signature GP and three baselines on eight control problems, and the time of one `ask`.

Each finished run is kept in the output folder, so the script can be stopped and started again. The signature GP's runs
are kept under a checksum of `gpsig.bo`, and are made anew when that changes. If you change a problem or a baseline,
delete its files.
"""

import argparse
import hashlib
import itertools
import json
import time
import warnings
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from botorch.utils.multi_objective.box_decompositions import DominatedPartitioning
from optimisation_rivals import FIRST_TRIALS, default_gp_ask, flat, knots, sobol
from recording import record
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import gpsig.bo
from gpsig.bo import Optimizer, maximize, problems
from gpsig.bo.goals import Goals
from gpsig.bo.tables import outcomes_in, to_table
from gpsig.bo.telling import with_results
from gpsig.bo.trials import Trials

PROBLEMS = [
    *("batch_reactor", "catalyst_mixing", "park_ramirez", "brachistochrone"),
    *("fishery", "swing", "cell_culture", "fast_charge"),
]
LABELS = {
    "signature": "signature GP",
    "flat": "default GP, flat",
    "knots": "default GP, 5 knots",
    "sobol": "random smooth paths",
}
EVALUATIONS = 60
EARLY = 25
STARTS = 4
MANY_STARTS = 32  # the swing has a local optimum for each way of timing its flips
FRONT_POINTS = 20
FRONT_FILLING = 100  # points on each straight piece of the best front
COLUMNS = 4


def signature(problem, evaluations, seed):
    table = maximize(problem, problem.space, evaluations, seed, verbose=False).to_frame()
    trials = Trials.empty(problem.space, goals_of(problem))
    return with_results(trials, table, outcomes_in(trials, table), None, repeats=True)[0]


SEARCHES = {"signature": signature, "flat": flat, "knots": knots, "sobol": sobol}


def goals_of(problem):
    return Goals(problem.objectives, problem.constraints)


def kept(file, compute):
    """What `compute` returns, from `file` if it has been computed before."""
    if not file.exists():
        draft = file.with_suffix(".part")
        draft.write_text(json.dumps(compute()))
        draft.replace(file)
    return json.loads(file.read_text())


def optimiser_checksum():
    sources = sorted(Path(gpsig.bo.__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:8]


def run(name, method, seed):
    with warnings.catch_warnings(action="ignore"):  # of having no feasible trial yet, and of climbs that stop short
        results = SEARCHES[method](getattr(problems, name)(), EVALUATIONS, seed).results
    return {"results": results.tolist()}


def merit(goals, results):
    """The best feasible objective or, for several, the hypervolume above their lower limits. With none it is 0."""
    objectives = results[goals.are_met(results)][:, goals.is_objective]
    if len(objectives) == 0:
        return 0.0
    if len(goals.objectives) == 1:
        return objectives.max()
    partitioning = DominatedPartitioning(torch.tensor(goals.low[goals.is_objective]), torch.tensor(objectives))
    return partitioning.compute_hypervolume().item()


def best_merit(name):
    """By a direct solve. The points of a front are joined by straight lines."""
    problem = getattr(problems, name)()
    goals = goals_of(problem)
    if len(goals.objectives) == 1:
        return problem.solve(starts=MANY_STARTS if name == "swing" else STARTS)[1]
    front = np.array([[trial.outcomes[own] for own in goals.names] for trial in problem.solve_front(FRONT_POINTS)])
    return merit(goals, np.linspace(front[:-1], front[1:], FRONT_FILLING).reshape(-1, len(goals.names)))


def regrets(name, best, runs):
    """`(runs, evaluations)`: the shortfall so far, as a share of the best."""
    goals = goals_of(getattr(problems, name)())
    counts = range(1, EVALUATIONS + 1)
    merits = [[merit(goals, np.array(one["results"][:count])) for count in counts] for one in runs]
    return (best - np.array(merits)) / abs(best)


def compare(folder, names, methods, seeds, *, kept_only):
    """Make the runs that are not yet kept, or else do without them. Draw their regret, and return its quartiles."""
    folder.mkdir(parents=True, exist_ok=True)
    keys = {method: method for method in methods} | {"signature": f"signature_{optimiser_checksum()}"}
    runs = {pair: [] for pair in itertools.product(names, methods)}
    for seed, name, method in tqdm(list(itertools.product(seeds, names, methods)), unit="run"):
        file = folder / f"{name}-{keys[method]}-{seed}.json"
        if file.exists() or not kept_only:
            runs[name, method].append(kept(file, partial(run, name, method, seed)))

    shape = (-(-len(names) // COLUMNS), min(len(names), COLUMNS))
    figure, axes = plt.subplots(*shape, figsize=(3.2 * shape[1], 3.2 * shape[0]), layout="constrained", squeeze=False)
    counts = np.arange(FIRST_TRIALS, EVALUATIONS + 1)
    rows = []
    for ax, name in zip(axes.flat, names, strict=False):
        best = kept(folder / f"{name}-best.json", partial(best_merit, name))
        for colour, method in enumerate(methods):
            if not runs[name, method]:
                continue
            regret = regrets(name, best, runs[name, method])
            low, median, high = np.quantile(regret, [0.25, 0.5, 0.75], axis=0)
            ax.semilogy(counts, median[counts - 1], f"C{colour}", label=LABELS[method])
            ax.fill_between(counts, low[counts - 1], high[counts - 1], color=f"C{colour}", alpha=0.2, linewidth=0)
            rows.append(
                {"problem": name, "method": method, "seeds": len(regret), "best": f"{best:.6g}"}
                | {f"median_at_{EARLY}": median[:EARLY][-1], "median": median[-1]}
                | {"lower_quartile": low[-1], "upper_quartile": high[-1]}
            )
        ax.set(title=name, xlabel="evaluations", ylabel="relative regret")
    lines = {line.get_label(): line for ax in axes.flat for line in ax.lines}
    figure.legend(handles=lines.values(), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(folder / "regret.png", dpi=90)
    return rows


def cpu_seconds(call):
    with threadpool_limits(1):  # idle threads spin, which would count
        start = time.process_time()
        call()
        return time.process_time() - start


def time_ask(name):
    """A fresh optimizer's `ask`, which fits from scratch, and the stock GP's, in turn on the same trials of a run."""
    problem = getattr(problems, name)()
    trials = signature(problem, EVALUATIONS, 0)
    ours = []
    theirs = []
    for seed in range(3):
        optimizer = Optimizer(problem.space, **trials.goals.arguments(), seed=seed)
        optimizer.tell(to_table(trials))
        ours.append(cpu_seconds(optimizer.ask))
        theirs.append(cpu_seconds(partial(default_gp_ask, trials, seed, stock_fit=True)))
    seconds = {"signature_cpu_seconds": np.median(ours), "flat_cpu_seconds": np.median(theirs)}
    return {"problem": name, "outcomes": len(trials.goals.names), **seconds}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", default="regret", choices=["regret", "timing"])
    parser.add_argument("--problems", nargs="+", default=PROBLEMS, choices=PROBLEMS)
    parser.add_argument("--methods", nargs="+", default=list(SEARCHES), choices=SEARCHES)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(10))
    parser.add_argument("--output", type=Path, default=Path("output/optimisation"), help="runs found here are reused")
    parser.add_argument("--kept-only", action="store_true", help="report the finished runs, and start none")
    parser.add_argument("--record", action="store_true", help="write the figures to benchmarks/results")
    options = parser.parse_args(arguments)
    if options.task == "timing":
        rows = [time_ask(name) for name in options.problems]
    else:
        rows = compare(options.output, options.problems, options.methods, options.seeds, kept_only=options.kept_only)
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format))
    if options.record:
        record(f"optimisation_{options.task}", rows)


if __name__ == "__main__":
    main()
