"""The optimiser beside its rivals, and without each of its parts.

regret      60 trials one at a time, without noise, on eleven control problems
noise       six rounds of eight, with noise of a tenth of random plans' interquartile range, on eight of them
laboratory  five rounds of eight on a cell culture, with a limit, 5 % assay noise and 5 % for each round
timing      one `ask` after 60 trials

Each finished run is kept in the output folder, so the script can be stopped and started again, or run twice at once
with other --seeds. Delete a method's files when you change it.
"""

import argparse
import itertools
import json
import time
import warnings
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from botorch.utils.multi_objective.box_decompositions import DominatedPartitioning
from optimisation_problems import PROBLEMS
from optimisation_rivals import DefaultGP, NoisyDefaultGP, RandomSearch, cobyqa, on_knots
from recording import record
from scipy.stats import gmean, iqr
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from gpsig.bo import Optimizer, Plan
from gpsig.bo.goals import Goals
from gpsig.bo.kernel import VARIANCES

ONLY_BOUNDS = [name for name in PROBLEMS if name not in ("brachistochrone", "cell_culture", "fast_charge")]
ABLATIONS = {
    "whole deviation": {"acquisition.STD_FACTOR": 1},
    "no bolder in a round": {"acquisition.BOLDNESS": 0},
    "no smoothness prior": {"acquisition.SMOOTHNESS": 0},
    "no warp": {"surrogate.KNEE": 1e4},
    "only signature and outline": {
        "surrogate.VARIANCES": dict.fromkeys(VARIANCES, 1e-9) | {"signature": 1.0, "outline": 1.0}
    },
    "no signature": {"kernel.SignatureKernel.forward": lambda _, first, second, diag: torch.zeros(())},
}
METHODS = ["gpsig", "flat", "knots", "cobyqa", "sobol"]
EVALUATIONS = 60
EARLY = 25
ROUND = 8
LEAST_REGRET = 1e-6  # in a geometric mean, since a run may find the very best plan
STARTS = 4
MANY_STARTS = 32  # for problems with several optima
FRONT_POINTS = 20
FRONT_FILLING = 100  # points on each straight piece of the best front


@cache
def problem_named(name):
    return PROBLEMS[name]()


def goals_of(problem):
    return Goals(problem.objectives, problem.constraints)


def truth(problem, plan):
    return problem(plan.path, **plan.settings) if isinstance(plan, Plan) else problem(plan)


def campaign(kind, problem, seed, rounds, size, measure=lambda values: values):
    optimizer = kind(problem.space, **goals_of(problem).arguments(), seed=seed)
    for _ in range(rounds):
        plans = optimizer.ask(size)
        optimizer.tell(plans, measure([truth(problem, plan) for plan in plans]), repeats=True)
    return optimizer


# One run of each task


def run_regret(problem, method, seed):
    problem = on_knots(problem) if method in ("knots", "cobyqa") else problem
    if method == "cobyqa":
        return cobyqa(problem, EVALUATIONS, seed).values[:, None].tolist()
    kind = {"flat": DefaultGP, "knots": DefaultGP, "sobol": RandomSearch}.get(method, Optimizer)
    return campaign(kind, problem, seed, EVALUATIONS, 1).to_frame()[goals_of(problem).names].to_numpy().tolist()


def run_noise(problem, method, seed):
    spread = iqr([problem(path) for path in problem.space.sample(256, seed=1000)]) / 10
    measure = partial(np.random.default_rng(seed).normal, scale=spread)
    kind, problem = (NoisyDefaultGP, on_knots(problem)) if method == "knots" else (Optimizer, problem)
    optimizer = campaign(kind, problem, seed, 6, ROUND, measure)
    return judged(optimizer, problem, has_intervals=kind is Optimizer)


def run_laboratory(problem, method, seed):
    rng = np.random.default_rng(seed)
    true_results = []

    def measure(outcomes):
        table = pd.DataFrame(outcomes)[goals_of(problem).names]
        true_results.extend(table.to_numpy())
        return table * rng.normal(1, 0.05, table.shape[1]) * rng.normal(1, 0.05, table.shape)

    optimizer = campaign(Optimizer, problem, seed, 5, ROUND, measure)
    kept = goals_of(problem).are_met(np.array(true_results[ROUND:]))
    return judged(optimizer, problem, has_intervals=True) | {"proposals that keep the limits": kept.mean()}


def judged(optimizer, problem, has_intervals):
    """The recommendation's true value, whether it truly keeps the limits, and whether its 90 % interval holds."""
    plan = optimizer.recommend()
    goals = goals_of(problem)
    outcomes = truth(problem, plan)
    results = [outcomes[name] for name in goals.names] if goals.is_named else [outcomes]
    row = {"value": results[0], "keeps the limits": bool(goals.are_met(np.array([results]))[0])}
    if has_intervals:
        predicted = optimizer.predict(plan, level=0.9)
        _, low, high = predicted[goals.names[0]] if goals.is_named else predicted
        row["inside"] = bool(low[0] < results[0] < high[0])
    return row


def run(task, name, method, seed):
    # Runs warn of having no feasible trial yet, and of climbs that stop short.
    with warnings.catch_warnings(action="ignore"), ExitStack() as changes:
        for target, value in ABLATIONS.get(method, {}).items():
            changes.enter_context(patch(f"gpsig.bo.{target}", value))
        return TASKS[task][0](problem_named(name), method, seed)


# Their regrets


def kept(file, compute):
    """What `compute` returns, from `file` if it has been computed before."""
    if not file.exists():
        draft = file.with_suffix(".part")
        draft.write_text(json.dumps(compute()))
        draft.replace(file)
    return json.loads(file.read_text())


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
    problem = problem_named(name)
    goals = goals_of(problem)
    if len(goals.objectives) == 1:
        return problem.solve(starts=MANY_STARTS if name in ("swing", "luus_cstr") else STARTS)[1]
    front = np.array([[trial.outcomes[own] for own in goals.names] for trial in problem.solve_front(FRONT_POINTS)])
    return merit(goals, np.linspace(front[:-1], front[1:], FRONT_FILLING).reshape(-1, len(goals.names)))


def regrets(name, best, runs):
    """`(runs, evaluations)`: the shortfall so far, as a share of the best."""
    goals = goals_of(problem_named(name))
    merits = [[merit(goals, np.array(results[:count])) for count in range(1, EVALUATIONS + 1)] for results in runs]
    return (best - np.array(merits)) / abs(best)


def summary(task, name, best, runs):
    if task == "regret":
        curves = regrets(name, best, runs)
        finals, others = curves[:, -1], {f"median_at_{EARLY}": np.median(curves[:, :EARLY][:, -1])}
    else:
        table = pd.DataFrame(runs)
        finals, others = (best - table.pop("value")) / abs(best), table.mean().to_dict()
    quartiles = zip(("lower_quartile", "median", "upper_quartile"), np.quantile(finals, [0.25, 0.5, 0.75]), strict=True)
    geometric_mean = gmean(np.maximum(finals, LEAST_REGRET))
    return {"seeds": len(runs), **dict(quartiles), "geometric_mean": geometric_mean, **others}


def compare(task, folder, names, methods, seeds, *, kept_only):
    """Make the runs that are not yet kept, or else do without them."""
    folder.mkdir(parents=True, exist_ok=True)
    runs = {}
    for seed, name, method in tqdm(list(itertools.product(seeds, names, methods)), unit="run"):
        file = folder / f"{task}-{name}-{method}-{seed}.json"
        if (file.exists() or not kept_only) and (method != "cobyqa" or name in ONLY_BOUNDS):
            runs.setdefault((name, method), []).append(kept(file, partial(run, task, name, method, seed)))
    bests = {name: kept(folder / f"{name}-best.json", partial(best_merit, name)) for name in names}
    return [
        {"problem": name, "method": method} | summary(task, name, bests[name], own)
        for (name, method), own in runs.items()
    ]


def time_ask(name):
    """A fresh optimizer's `ask`, which fits from scratch, and the stock GP's, in turn on the same trials of a run."""
    problem = problem_named(name)
    table = campaign(Optimizer, problem, 0, EVALUATIONS, 1).to_frame()
    seconds = {"gpsig": [], "flat": []}
    for seed, (method, kind) in itertools.product(range(3), {"gpsig": Optimizer, "flat": DefaultGP}.items()):
        optimizer = kind(problem.space, **goals_of(problem).arguments(), seed=seed)
        optimizer.stock_fit = True
        optimizer.tell(table)
        with threadpool_limits(1):  # idle threads spin, which would count
            start = time.process_time()
            optimizer.ask(1)
            seconds[method].append(time.process_time() - start)
    return {"problem": name, "outcomes": len(goals_of(problem).names)} | {
        key: np.median(own) for key, own in seconds.items()
    }


# How each is run, and its problems and methods by default.
TASKS = {
    "regret": (run_regret, PROBLEMS, METHODS),
    "noise": (run_noise, ONLY_BOUNDS, ["gpsig", "knots"]),
    "laboratory": (run_laboratory, ["cell_culture"], ["gpsig"]),
    "timing": (None, ["batch_reactor", "park_ramirez", "cell_culture", "fast_charge"], None),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", nargs="?", default="regret", choices=TASKS)
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS)
    parser.add_argument("--methods", nargs="+", choices=[*METHODS, *ABLATIONS])
    parser.add_argument("--seeds", nargs="+", type=int, default=range(10))
    parser.add_argument("--output", type=Path, default=Path("output/optimisation"), help="runs found here are reused")
    parser.add_argument("--kept-only", action="store_true", help="report the finished runs, and start none")
    parser.add_argument(
        "--record", nargs="?", const="", help="write the figures to benchmarks/results, with any suffix, such as _parts"
    )
    options = parser.parse_args(arguments)
    _, names, methods = TASKS[options.task]
    names = options.problems or names
    if options.task == "timing":
        rows = [time_ask(name) for name in names]
    else:
        rows = compare(
            options.task, options.output, names, options.methods or methods, options.seeds, kept_only=options.kept_only
        )
    print(pd.DataFrame(rows).to_string(index=False, float_format="{:.3g}".format))
    if options.record is not None:
        record(f"optimisation_{options.task}{options.record}", rows)


if __name__ == "__main__":
    main()
