"""Write the manual's measured tables from `benchmarks/results`. Each follows a line `<!-- table: NAME -->`."""

import json
import re
from functools import partial
from pathlib import Path

import pandas as pd
from scipy.stats import gmean

ROOT = Path(__file__).parents[1]
TABLE = re.compile(r"^<!-- table: (\w+) -->\n\n(?:\|.*\n)*", re.MULTILINE)
TABLES = {}

# Accuracies or RMSEs from the repositories time-series-machine-learning/tsml-eval and aeon-toolkit/multiverse.
PUBLISHED = {
    "ACSF1": (0.910, 0.910),
    "ArrowHead": (0.869, 0.863),
    "BasicMotions": (1.000, 1.000),
    "Epilepsy": (1.000, 0.986),
    "GunPoint": (1.000, 1.000),
    "ItalyPowerDemand": (0.970, 0.966),
    "JapaneseVowels": (0.932, 0.989),
    "Libras": (0.933, 0.889),
    "NATOPS": (0.894, 0.961),
    "OSULeaf": (0.967, 0.921),
    "PLAID": (0.892, 0.471),
    "PenDigits": (0.979, 0.988),
    "PickupGestureWiimoteZ": (0.800, 0.920),
    "Covid3Month": (0.0389, 0.0547),
    "FloodModeling1": (0.0139, 0.00669),
}


def results(name, *index):
    return pd.DataFrame(json.loads((ROOT / f"benchmarks/results/{name}.json").read_text("utf-8"))["rows"]).set_index(
        [*index]
    )


def table(function):
    TABLES[function.__name__] = function
    return function


def shown(values, style):
    def text(value):
        return format(value, style).replace("-", "−", value < 0).replace("%", " %").replace("e-0", "e-")

    return values.map(lambda value: "" if pd.isna(value) else text(value))


def columns(rows, first, *specs):
    """A table of text. Each of the others is a column's heading, its name among the rows, and its format."""
    return pd.DataFrame({heading: shown(rows[name], style) for heading, name, style in specs}).rename_axis(first)


def across(rows, name, headings):
    """The figures of one name, with a column for each entry of the index's second level that has a heading."""
    return rows[name].unstack(sort=False)[list(headings)].rename(columns=headings)


def regression_table(headings):
    rows = results("regression", "set", "method")
    errors = shown(across(rows, "error", headings), ".3f")
    simulated = {"area": "Simulated: the area that a walk sweeps", "pulses": "Simulated: the order of two pulses"}
    means = [
        shown(across(rows, name, headings).loc[["all ten"]], style).set_axis([label])
        for label, name, style in (
            ("**Geometric mean**", "error", ".3f"),
            ("Share inside the 90 % intervals", "inside", ".2f"),
            ("Mean log score", "log score", ".2f"),
            ("Seconds, geometric mean", "seconds", ".1f"),
        )
    ]
    parts = [errors.drop(["all ten", *simulated]), *means, errors.loc[list(simulated)].rename(simulated)]
    return pd.concat(parts).rename_axis("Set")


@table
def regression():
    return regression_table(
        {
            "trees": "Trees",
            "ExactPathGP": "`ExactPathGP`",
            "without the signature part": "Without `path`",
            "only the signature part": "Only `path`",
            "SignatureGPRegressor": "The regressor",
        }
    )


@table
def variational_regression():
    headings = {"ExactPathGP": "Exact", "VariationalPathGP": "Variational", "64 inducing paths": "With `inducing=64`"}
    return regression_table(headings).iloc[10:]


@table
def variational_classes():
    specs = ("Accuracy", "accuracy", ".3f"), ("Log-loss", "log-loss", ".3f"), ("Seconds to fit", "seconds", ".0f")
    return columns(results("variational_classes", "set"), "Set", *specs)


@table
def variational_likelihoods():
    rows = results("variational_likelihoods", "set", "likelihood")
    rows.index = [f'{name}, `"{likelihood}"`' for name, likelihood in rows.index]
    specs = (
        ("Median error", "error", ",.2f"),
        ("Width of the 90 % interval", "width", ",.1f"),
        ("Inside it", "inside", ".0%"),
    )
    return columns(rows, "Targets and likelihood", *specs)


@table
def variational_stream():
    specs = ("Accuracy", "accuracy", ".3f"), ("Paths a second", "paths a second", ",.0f")
    memory = ("MB at first", "MB in the first tenth", ".0f"), ("MB at most", "most MB", ".0f")
    return columns(results("variational_stream", "kernel").rename(str.capitalize), "Kernel", *specs, *memory)


def archive(metric, style):
    rows = results("accuracy", "set").dropna(subset=metric)
    rows = rows.join(pd.DataFrame(PUBLISHED, ["first", "second"]).T)
    if metric == "accuracy":
        rows.loc["Mean"] = rows.mean().drop(["seconds", "MiniRocket seconds"])
    own = ("Log-loss", "log-loss", ".3f") if metric == "accuracy" else ("Inside 90 % intervals", "inside 90 %", ".0%")
    return columns(
        rows,
        "Set",
        (metric[0].upper() + metric[1:], metric, style),
        own,
        ("Seconds", "seconds", ".1f"),
        ("MiniRocket", f"MiniRocket {metric}", style),
        ("Its seconds", "MiniRocket seconds", ".2f"),
        ("HIVE-COTE 2" if metric == "accuracy" else "ROCKET", "first", style),
        ("InceptionTime", "second", style),
    )


TABLES |= {"archive_classes": lambda: archive("accuracy", ".3f"), "archive_targets": lambda: archive("RMSE", "#.3g")}


@table
def views():
    specs = [
        (f"{metric.capitalize()}, {label}", f"{kind} {metric}", ".3f")
        for kind, label in (("real", "archive"), ("simulated", "simulated"))
        for metric in ("accuracy", "log-loss")
    ]
    return columns(results("views", "views").rename(str.capitalize), "Views", *specs, ("Seconds", "seconds", ".0f"))


MODELS = {name: f"`{name}`" for name in ("ExactPathGP", "VariationalPathGP")}


@table
def calibration():
    return shown(across(results("calibration", "case", "model"), "coverage", MODELS), ".0%").rename_axis("Case")


@table
def covariates():
    errors = ("RMSE", "gpsig RMSE", ".2f"), ("The rival's", "flat RMSE", ".2f"), ("Seeds won", "wins", "d")
    shares = ("Inside 90 % intervals", "gpsig coverage", ".0%"), ("Inside the rival's", "flat coverage", ".0%")
    return columns(results("covariates", "case").rename(str.capitalize), "Feed and temperature", *errors, *shares)


@table
def paths_or_flat():
    return columns(
        results("paths_or_flat", "task"), "The target", ("On paths", "paths", ".2f"), ("Flat", "flat", ".2f")
    )


@table
def sizes():
    rows = results("sizes", "paths", "model")
    rows.index = [f"{shape}, `{model}`" for shape, model in rows.index]
    specs = ("Seconds to fit", "seconds", ".1f"), ("ms to predict one", "ms for one path", ".0f"), ("GB", "GB", ".1f")
    return columns(rows, "Paths x points x channels", *specs)


@table
def patients():
    rows = results("records", "set", "method").loc["PhysioNet2012"].rename({"trees": "Extra trees"})
    return columns(
        rows, "Method", ("AUC", "AUC", ".3f"), ("Log-loss", "log-loss", ".3f"), ("Seconds", "seconds", ".0f")
    )


@table
def dryer():
    rows = (
        results("records", "set", "method")
        .loc["BatchDryer"]
        .rename({"trees": "Extra trees", "unfolded PLS": "Unfolded PLS"})
    )
    specs = ("Error", "error", ".3f"), ("Inside 90 % intervals", "inside", ".0%"), ("Seconds", "seconds", ".0f")
    return columns(rows, "Method", *specs)


@table
def running():
    own = ("Error", "error", ".3f"), ("Inside 90 % intervals", "inside", ".0%")
    until = ("Error of `until`", "until error", ".3f"), ("Inside its intervals", "until inside", ".0%")
    return columns(
        results("running", "case").rename(str.capitalize),
        "Case",
        *own,
        *until,
        ("ms for a step", "ms for a step", ".0f"),
    )


def by_problem(rows, headings):
    return shown(across(rows, "median", headings).clip(lower=0), ".2g").rename("`{}`".format).rename_axis("Problem")


@table
def optimisation_noise():
    rows = results("optimisation_noise", "problem", "method")
    medians = across(rows, "median", {"gpsig": "gpsig", "knots": "knots"}).rename("`{}`".format)
    inside = across(rows, "inside", {"gpsig": "gpsig"}).rename("`{}`".format)["gpsig"]
    others = {
        "Ratio": shown(medians["gpsig"] / medians["knots"], ".2f"),
        "Inside the 90 % interval": shown(inside, ".0%"),
    }
    return by_problem(rows, {"gpsig": "gpsig", "knots": "qLogNEI, 5 knots"}).assign(**others)


@table
def optimisation_laboratory():
    return columns(
        results("optimisation_laboratory", "problem").rename("`{}`".format),
        "Problem",
        ("Regret", "median", ".2g"),
        ("Proposals that keep the limit", "proposals that keep the limits", ".0%"),
        ("Recommendations that do", "keeps the limits", ".0%"),
        ("Inside the 90 % interval", "inside", ".0%"),
    )


@table
def optimisation_regret():
    rivals = {"flat": "Default GP, flat", "knots": "Default GP, 5 knots", "cobyqa": "COBYQA, 5 knots"}
    headings = {"gpsig": "gpsig", **rivals, "sobol": "Random smooth paths"}
    return by_problem(results("optimisation_regret", "problem", "method"), headings)


@table
def optimisation_parts():
    def ratios(task):
        regrets = results(f"optimisation_{task}_parts", "problem", "method")["geometric_mean"].unstack(sort=False)
        return regrets.drop(columns="gpsig").div(regrets["gpsig"], axis=0)

    def averages(task):
        each = ratios(task)
        return shown(each.apply(gmean), ".2f") + " / " + shown(each.median(), ".2f")

    laboratory = shown(ratios("laboratory").squeeze(), ".2f")
    rows = pd.DataFrame({"With noise": averages("noise"), "Without": averages("regret"), "Laboratory": laboratory})
    rows = rows.fillna("")
    return rows.rename(str.capitalize).rename_axis("Change")


@table
def calls():
    chosen = """ExactPathGP.fit; ExactPathGP.fit, messy records; ExactPathGP, one path; ExactPathGP.explain;
        VariationalPathGP.fit; RunningPathGP.fit; RunningPathGP, one step; RunningPathGP.novelty;
        SignatureGPClassifier.fit; SignatureGPClassifier.explain; Optimizer.ask; Optimizer.ask, a round of 8"""
    rows = results("calls", "call").loc[[name.strip() for name in chosen.split(";")]]
    return columns(rows, "Call", *((name.capitalize(), name, "#.2g") for name in rows)).replace(r"\.$", "", regex=True)


@table
def optimisation_timing():
    specs = ("Outcomes", "outcomes", "d"), ("gpsig, seconds", "gpsig", ".2f"), ("Default GP, flat", "flat", ".2f")
    return columns(results("optimisation_timing", "problem").rename("`{}`".format), "Problem", *specs)


def slashed(rows, first, *specs):
    """As `columns`, but the rows with one label share a line, as in "value / gradients"."""
    cells = columns(rows, first, *specs).groupby(level=0, sort=False)
    joined = cells.agg(" / ".join)
    for heading, name, _ in specs:
        if (rows[name].groupby(level=0).nunique() == 1).all():  # it is the same figure, given twice
            joined[heading] = cells[heading].first()
    return joined


def beside_pysiglib(name):
    specs = (
        ("gpsig, ms", "ms", ",.1f"),
        ("pySigLib, ms", "pySigLib ms", ",.0f"),
        ("Times faster", "times faster", ".0f"),
    )
    errors = ("gpsig's error", "error", ".0e"), ("pySigLib's error", "pySigLib error", ".0e")
    return slashed(results(name, "paths"), "Paths", *specs, *errors)


TABLES |= {name: partial(beside_pysiglib, name) for name in ("gram_rbf", "gram_cheapest")}


@table
def gram_awkward():
    rows = results("gram_awkward", "kind", "paths")
    rows.index = [f"{kind.capitalize()}: {paths}" for kind, paths in rows.index]
    specs = (
        ("gpsig, ms", "ms", ",.2f"),
        ("pySigLib, ms", "pySigLib ms", ",.2f"),
        ("Times faster", "times faster", ".1f"),
    )
    return slashed(rows, "Paths", *specs)


@table
def long_paths():
    large = results("gram_large", "paths").rename("Gram of {}, with gradients (`gram.py`)".format)
    rows = pd.concat([results("long_paths", "job"), large]).rename(lambda job: job.replace("1 pairs", "One pair"))
    specs = ("Times faster than pySigLib", "times faster", ".0f"), ("MB beyond the imports", "MB", ".0f")
    return columns(rows, "Job", ("Seconds", "seconds", ".2f"), *specs)


@table
def start_up():
    first = ("Seconds to the first Gram", "seconds to the value", ".1f")
    more = ("More to its gradients", "more to the gradients", ".2f")
    return columns(results("start_up", "cache").rename(str.capitalize), "Numba's cache", first, more)


@table
def truncated():
    rows = results("truncated", "set")

    def figures(kernel):
        accuracy, fit, seconds = (rows[f"{kernel}: {name}"].dropna() for name in ("accuracy", "R²", "CPU seconds"))
        means = {f"Mean accuracy on {len(accuracy)} sets": accuracy.mean(), f"Mean R² on {len(fit)} sets": fit.mean()}
        scores = pd.concat([pd.Series(means), accuracy[["PLAID", "PickupGestureWiimoteZ", "Epilepsy", "Libras"]]])
        return pd.concat([shown(scores, ".3f"), pd.Series({"CPU seconds in all": f"{seconds.sum():.0f}"})])

    return pd.DataFrame({"Full": figures("full"), "Truncated": figures("truncated")}).rename_axis("")


@table
def features_accuracy():
    rows = results("features_accuracy", "set")
    names = {"Nyström": "`SignatureFeatures`"}
    names |= {name: f"Random, by {name}" for name in ("diagonal projection", "tensor projection")}
    figures = {
        label: {"mean": rows[name].mean(), "one": rows[name]["PenDigits"], "time": rows[f"{name}: CPU seconds"].sum()}
        for name, label in names.items()
    }
    specs = ("Mean accuracy", "mean", ".3f"), ("PenDigits", "one", ".3f"), ("CPU seconds in all", "time", ".1f")
    return columns(pd.DataFrame(figures).T, "Features", *specs)


@table
def fading():
    return columns(
        results("fading", "window").rename(str),
        "Window, in years",
        ("Without `Fade`", "RMSE, without Fade", ".1f"),
        ("With `Fade`", "RMSE, with Fade", ".1f"),
        ("Its half-life", "half-life", ".1f"),
        ("Linear autoregression", "RMSE, autoregression", ".1f"),
    )


@table
def matern_speed():
    specs = ("ms", "ms", ".1f"), ("With gradients", "ms with gradients", ".0f")
    rival = ("Times faster than scikit-learn", "scikit-learn's time over ours", ".0f")
    return columns(results("matern_speed", "job"), "Job", *specs, rival)


@table
def hurst():
    return slashed(
        results("hurst", "H").rename(str),
        "H",
        ("Bias, noise / motion", "bias", "+.4f"),
        ("Standard error", "standard error", ".3f"),
        ("Coverage of ±1.96 standard errors", "95 % coverage", ".1%"),
        ("Misread without `kind`", "misread", ".0%"),
        ("With no warning", "with no warning", ".1%"),
    )


def as_markdown(name):
    cells = TABLES[name]().reset_index()
    lines = ["| " + " | ".join(row) + " |" for row in [cells.columns, *cells.to_numpy()]]
    return "\n".join([f"<!-- table: {name} -->\n", lines[0], "|---" * cells.shape[1] + "|", *lines[1:], ""])


def with_tables(text):
    return TABLE.sub(lambda match: as_markdown(match[1]), text)


if __name__ == "__main__":
    for page in sorted(ROOT.glob("docs/*.md")):
        page.write_text(with_tables(page.read_text("utf-8")), "utf-8")
