"""Pictures of a fitted model or estimator: whether its predictions can be trusted, and what drove them.

The estimators are imported inside the functions, since the other plots need no scikit-learn.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.ticker import PercentFormatter
from scipy.stats import binomtest, norm

from gpsig.data.targets import are_correct, read_labels
from gpsig.data.typing import CovariatesLike, LabelsLike, Numbers, PathsLike, TimesLike
from gpsig.plots.axes import one_axes
from gpsig.runtime.options import check_integer, check_number

if TYPE_CHECKING:
    from sklearn.pipeline import Pipeline

    from gpsig.data.schema import Schema
    from gpsig.estimators import SignatureGPClassifier, SignatureGPRegressor
    from gpsig.estimators.inspection import SeenPath
    from gpsig.models import ExactPathGP, RunningPathGP, VariationalPathGP

    Estimator: TypeAlias = SignatureGPClassifier | SignatureGPRegressor
    Regressor: TypeAlias = ExactPathGP | VariationalPathGP | SignatureGPRegressor

LEVEL = 0.9  # of every interval
DEVIATIONS = norm.ppf((1 + LEVEL) / 2)  # on each side of one
LARGE_LOG_ODDS = 2.0
MOST_LABELLED_CELLS = 100
SECONDS_IN = {"days": 86400, "hours": 3600, "minutes": 60}
LEAST_UNITS = 3  # a time axis is in the largest unit of which it spans this many
LINE_STYLES = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1))]  # one for each channel that is drawn
PROBABILITY_LIMITS = (0, 1.02)  # so that a marker at 1 shows whole


def plot_predictions(
    model: Regressor,
    paths: PathsLike,
    targets: Numbers,
    *,
    times: TimesLike | None = None,
    covariates: CovariatesLike | None = None,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Predicted against measured, with 90 % intervals. Those that miss are red, and the title gives the scores.

    Args:
        model: A fitted exact or variational model of real targets, or a `SignatureGPRegressor`.
        paths: Paths that it was not fitted to.
        targets: Their measured targets. Missing ones are left out.
        times: Their times, if it was fitted with times.
        covariates: Theirs, if it was fitted with covariates.
        output: The position of the target to show, if there are several.
        ax: The axes to draw on and return. By default, a new figure's.

    Examples:
        >>> import numpy as np
        >>> from gpsig import plots
        >>> from gpsig.models import ExactPathGP
        >>> walks = np.random.default_rng(0).normal(size=(40, 8)).cumsum(axis=1)
        >>> model = ExactPathGP(walks[:30], walks[:30, -1], views=["ending"]).fit(verbose=False)
        >>> plots.plot_predictions(model, walks[30:], walks[30:, -1]).get_xlabel()
        'measured'
    """
    _check_takes_whole_paths(model)
    if _is_classifier(model):
        raise ValueError("plot_predictions needs real targets. For a classifier, use plot_reliability.")
    given: dict[str, Any] = {"times": times, "covariates": covariates}
    fitted: Any = model
    if hasattr(model, "schema"):
        mean, variance = (each.numpy(force=True) for each in fitted.predict(paths, observation_noise=True, **given))
        std = np.sqrt(variance)
        names = fitted.target_names
    else:
        mean, std = fitted.predict(paths, return_std=True, **given)
        names = fitted._target_names
    reading = _schema_of(model).read(paths, times, covariates, or_rows=True, allow_unknown=True)
    truth = reading.targets(targets, names).values.numpy(force=True).reshape(len(mean), -1)
    outputs = mean.size // len(mean)
    if truth.shape[1] != outputs:
        raise ValueError(f"The model has {outputs} outputs. Give the targets of them all, and choose one with output=.")
    output = _check_output(output, outputs)
    is_known = ~np.isnan(truth[:, output])
    truth, mean, std = (each.reshape(len(is_known), -1)[is_known, output] for each in (truth, mean, std))
    is_inside = np.abs(mean - truth) <= DEVIATIONS * std

    ax = one_axes(ax)
    for chosen, colour in (is_inside, "C0"), (~is_inside, "C3"):
        ax.errorbar(truth[chosen], mean[chosen], DEVIATIONS * std[chosen], fmt="o", color=colour, ms=3, elinewidth=0.7)
    limits = (min(ax.get_xlim()[0], ax.get_ylim()[0]), max(ax.get_xlim()[1], ax.get_ylim()[1]))
    ax.plot(limits, limits, color="grey", linestyle="--", linewidth=1)
    ax.set(xlim=limits, ylim=limits, xlabel="measured", ylabel="predicted")
    error = np.sqrt(np.mean((mean - truth) ** 2))
    ax.set_title(f"RMSE {error:.3g}; {is_inside.sum()} of {len(truth)} inside their 90 % intervals")
    return ax


def plot_reliability(
    estimator: SignatureGPClassifier | Pipeline,
    paths: PathsLike,
    labels: LabelsLike,
    *,
    times: TimesLike | None = None,
    covariates: CovariatesLike | None = None,
    bins: int = 10,
    ax: Axes | None = None,
) -> Axes:
    """Accuracy against confidence on held-out paths. Honest probabilities lie on the diagonal.

    Paths are binned by the probability of their predicted class. Each bin that holds any gives a point: its mean
    probability, and the fraction of its paths that are classified correctly, with Wilson's 90 % interval.

    Args:
        estimator: A fitted classifier, or a pipeline that ends in one.
        paths: Paths that it was not fitted to.
        labels: Their true labels. A Series is matched by id, if the paths have ids.
        times: Their times, if it was fitted with times.
        covariates: Theirs, if it was fitted with covariates.
        bins: The number of equal ranges of probability.
        ax: The axes to draw on and return. By default, a new figure's.

    Raises:
        ValueError: If the estimator gives no probabilities, or the labels do not match the paths.

    Examples:
        >>> import numpy as np
        >>> from gpsig import SignatureGPClassifier, plots
        >>> walks = np.random.default_rng(0).normal(size=(100, 8)).cumsum(axis=1)
        >>> rose = walks[:, -1] > walks[:, 0]
        >>> classifier = SignatureGPClassifier(views=["profile"], steps=0, random_state=0).fit(walks[:50], rose[:50])
        >>> ax = plots.plot_reliability(classifier, walks[50:], rose[50:], bins=1)
        >>> accuracy = ax.containers[0][0].get_ydata()[0]
        >>> bool(accuracy == classifier.score(walks[50:], rose[50:]))
        True
    """
    from gpsig.estimators.inspection import ids_as_seen

    bins = check_integer("bins", bins, least=1)
    if not hasattr(estimator, "predict_proba"):
        raise ValueError(
            f"plot_reliability needs a classifier, and a {type(estimator).__name__} gives no probabilities. "
            "To check a regressor, count the targets inside the intervals from predict(paths, return_std=True)."
        )
    # Other classifiers than gpsig's take neither.
    given = {name: value for name, value in {"times": times, "covariates": covariates}.items() if value is not None}
    probabilities = estimator.predict_proba(paths, **given)
    true_labels = read_labels(labels, len(probabilities), ids_as_seen(estimator, paths, times))
    confidence = probabilities.max(axis=1)
    is_correct = are_correct(estimator.classes_[probabilities.argmax(axis=1)], true_labels, estimator.classes_)

    bin_of_path = np.minimum(confidence * bins, bins - 1).astype(int)
    each_bin = [bin_of_path == position for position in np.unique(bin_of_path)]
    mean_confidence = np.array([confidence[in_bin].mean() for in_bin in each_bin])
    accuracy = np.array([is_correct[in_bin].mean() for in_bin in each_bin])
    tests = [binomtest(is_correct[in_bin].sum(), int(in_bin.sum())) for in_bin in each_bin]
    intervals = np.array([test.proportion_ci(LEVEL, "wilson") for test in tests])

    ax = one_axes(ax)
    ax.axline((0, 0), slope=1, color="grey", linestyle="--", linewidth=1)
    ax.errorbar(mean_confidence, accuracy, np.abs(intervals.T - accuracy), fmt="o", capsize=3)
    ax.set(xlabel="probability of the predicted class", ylabel="share correct")
    ax.set(xlim=PROBABILITY_LIMITS, ylim=PROBABILITY_LIMITS)
    return ax


def plot_running(
    model: RunningPathGP,
    path: Numbers,
    *,
    times: TimesLike | None = None,
    covariates: CovariatesLike | None = None,
    truth: Numbers | float | None = None,
    alarm: float = 0.002,
    names: Sequence[Hashable] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """The prediction at each step of one path, with its 90 % band. Steps at which it is unusual are shaded.

    Args:
        model: A fitted `RunningPathGP`.
        path: One path, finished or not.
        times: Its times, if the model was fitted with times.
        covariates: One row of them, such as `table.iloc[[3]]`, if it was fitted with covariates.
        truth: The final outcome, or a value for each point, if that is known.
        alarm: The `novelty` under which a step is shaded. The legend names the channel that first set it off.
        names: A name for each channel other than time. By default the tables' columns, or else their numbers.
        ax: The axes to draw on and return. By default, a new figure's.

    Examples:
        >>> import numpy as np
        >>> from gpsig import plots
        >>> from gpsig.models import RunningPathGP
        >>> paths = np.random.default_rng(0).normal(size=(31, 8, 2))
        >>> paths[30, 5:, 1] += 20
        >>> model = RunningPathGP(paths[:30], paths[:30, 0, 0], views=["start"])
        >>> ax = plots.plot_running(model, paths[30], names=["flow", "pH"])
        >>> ax.get_legend().get_texts()[-1].get_text()
        'alarm: pH'
    """
    if not _is_running(model):
        raise ValueError(f"plot_running needs a RunningPathGP, not a {type(model).__name__}.")
    alarm = check_number("alarm", alarm, least=0, most=1)
    given: dict[str, Any] = {"times": times, "covariates": covariates}
    mean, variance = (each[0].numpy(force=True) for each in model.predict([path], **given))
    values = model.novelty([path], by_channel=True, **given)[0].numpy(force=True)
    labels = _channel_labels(names, model.schema.channel_names, values.shape[1])
    reading = model.schema.read([path], times, covariates, allow_unknown=True)
    clock = reading.paths.points[:, 0].numpy(force=True)
    clock, xlabel = _time_axis(clock - clock[0] if model.schema.timed else None, len(mean), bool(reading.dated))

    ax = one_axes(ax)
    reach = DEVIATIONS * np.sqrt(variance)
    ax.plot(clock, mean, color="C0", label="predicted")
    ax.fill_between(clock, mean - reach, mean + reach, color="C0", alpha=0.2, linewidth=0, label="90 % interval")
    if truth is not None:
        measured = np.asarray(truth, float).ravel()
        if len(measured) not in (1, len(clock)):
            raise ValueError(
                f"truth has {len(measured)} values. Give this path's final outcome, or one value for each of its "
                f"{len(clock)} points, with NaN where there is none."
            )
        ax.plot(clock, np.broadcast_to(measured, clock.shape), "k." if len(measured) > 1 else "k--", label="measured")
    is_alarmed = values.min(1) < alarm
    edges = np.r_[clock[0], (clock[1:] + clock[:-1]) / 2, clock[-1]]
    for number, (first, stop) in enumerate(np.flatnonzero(np.diff(is_alarmed, prepend=0, append=0)).reshape(-1, 2)):
        label = f"alarm: {labels[values[first].argmin()]}" if number == 0 else None
        ax.axvspan(edges[first], edges[stop], color="C3", alpha=0.15, linewidth=0, label=label)
    ax.set(xlabel=xlabel, ylabel="target")
    ax.margins(x=0)
    for text in ax.legend(fontsize="small").get_texts():
        text.set_parse_math(False)
    return ax


def plot_relevance(
    estimator: Estimator | Regressor, *, names: Sequence[Hashable] | None = None, top: int = 20, ax: Axes | None = None
) -> Axes:
    """Bars of each channel's relevance, greatest first.

    Args:
        estimator: A fitted estimator, or an exact or variational model.
        names: A name for each channel other than time. By default the tables' columns, or else their numbers.
        top: The most channels to show.
        ax: The axes to draw on and return. By default, a new figure's.

    Examples:
        >>> import numpy as np
        >>> from gpsig import SignatureGPRegressor, plots
        >>> paths = np.random.default_rng(0).normal(size=(40, 10, 2))
        >>> regressor = SignatureGPRegressor(views=["profile"], steps=0, random_state=0)
        >>> regressor = regressor.fit(paths, paths[..., 1].mean(axis=1))
        >>> ax = plots.plot_relevance(regressor, names=["noise", "signal"])
        >>> [label.get_text() for label in ax.get_yticklabels()]
        ['signal', 'noise']
    """
    top = check_integer("top", top, least=1)
    fitted: Any = estimator
    is_model = hasattr(fitted, "schema")
    relevance = fitted.channel_relevance.numpy(force=True) if is_model else fitted.channel_relevance_
    labels = _channel_labels(names, _schema_of(fitted).channel_names, len(relevance))
    shown = _greatest_first(relevance)[:top]
    bars = range(len(shown))

    ax = one_axes(ax)
    ax.barh(bars, relevance[shown])
    ax.set_yticks(bars, [labels[channel] for channel in shown], parse_math=False)
    ax.set(xlabel="relevance", ylabel="channel", ylim=(len(shown) - 0.5, -0.5))
    return ax


def plot_explanation(
    estimator: Estimator,
    path: Numbers,
    *,
    times: TimesLike | None = None,
    covariates: CovariatesLike | None = None,
    stretches: int = 12,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """One path, shaded by how much each stretch raised (red) or lowered (blue) the prediction in the title.

    The shades are the estimator's `explain`. The lines are the path's five most relevant channels, standardised.

    Args:
        estimator: A fitted `SignatureGPClassifier` or `SignatureGPRegressor`.
        path: One path, in the form of those that it was fitted to.
        times: The path's times, if it was fitted with times.
        covariates: One row of them, such as `table.iloc[[3]]`, if it was fitted with covariates.
        stretches: As in the estimator's `explain`.
        output: The position of the target to follow, if there are several.
        ax: The axes to draw on and return. By default, a new figure's. A colour bar is added beside them.

    Examples:
        >>> import numpy as np
        >>> from gpsig import SignatureGPClassifier, plots
        >>> paths = np.random.default_rng(0).normal(size=(30, 16))
        >>> paths[::2, 8:12] += 5
        >>> classifier = SignatureGPClassifier(views=["profile"], steps=0, random_state=0)
        >>> classifier = classifier.fit(paths, ["bumpy", "flat"] * 15)
        >>> ax = plots.plot_explanation(classifier, paths[0], stretches=4)
        >>> ax.get_title()[:-5]
        'Predicted bumpy, with probability'
    """
    from gpsig.estimators import SignatureGPClassifier
    from gpsig.estimators.inspection import as_seen

    given: dict[str, Any] = {"times": times, "covariates": covariates}
    all_effects = estimator.explain([path], stretches=stretches, **given).reshape(stretches, -1)
    output = _check_output(output, all_effects.shape[1])
    if isinstance(estimator, SignatureGPClassifier):
        probabilities = estimator.predict_proba([path], **given)[0]
        title = f"Predicted {estimator.classes_[probabilities.argmax()]}, with probability {probabilities.max():.2f}"
        quantity = "log-odds"
    else:
        mean, std = estimator.predict([path], return_std=True, **given)
        title = f"Predicted {mean.ravel()[output]:.6g}, with standard deviation {std.ravel()[output]:.2g}"
        quantity = "predicted target"

    seen = as_seen(estimator, path, times, covariates)
    clock, xlabel = _time_axis(seen.times, len(seen.values), seen.dated)
    edges = np.linspace(0, clock[-1] or 1, stretches + 1)

    ax = one_axes(ax)
    effects = all_effects[:, output]
    reach = _reach_of_colours(estimator, effects, output)
    colours = ScalarMappable(Normalize(-reach, reach), "coolwarm")
    for (start, end), effect in zip(pairwise(edges), effects, strict=True):
        ax.axvspan(start, end, color=colours.to_rgba(effect), linewidth=0)
    _draw_channels(ax, estimator, seen, clock)
    ax.figure.colorbar(colours, ax=ax, label=f"effect on the {quantity}")
    ax.set(xlabel=xlabel, ylabel="standardised value", xlim=(edges[0], edges[-1]))
    ax.set_title(title, parse_math=False)
    return ax


def plot_effects(
    model: Regressor | SignatureGPClassifier,
    path: Numbers,
    *,
    times: TimesLike | None = None,
    covariates: CovariatesLike | None = None,
    stretches: int = 6,
    names: Sequence[Hashable] | None = None,
    output: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """How much each channel, in each phase of one path, raised (red) or lowered (blue) its prediction.

    The colours reach at least as far as the training targets' standard deviation, so a small effect looks small.

    Args:
        model: A fitted exact or variational model, or an estimator.
        path: One path, in the form of those that it was fitted to.
        times: Its times, if the model was fitted with times.
        covariates: One row of them, such as `table.iloc[[3]]`, if it was fitted with covariates.
        stretches: The number of phases, as in `explain`.
        names: A name for each channel other than time. By default the tables' columns, or else their numbers.
        output: The position of the target to follow, if there are several.
        ax: The axes to draw on and return. By default, a new figure's. A colour bar is added beside them.

    Examples:
        >>> import numpy as np
        >>> from gpsig import SignatureGPRegressor, plots
        >>> paths = np.random.default_rng(0).normal(size=(40, 8, 2))
        >>> regressor = SignatureGPRegressor(views=["quarters"]).fit(paths, paths[:, 2:4, 1].mean(axis=1))
        >>> effects = plots.plot_effects(regressor, np.ones((8, 2)), stretches=4).images[0].get_array()
        >>> np.argwhere(effects > 0.5).tolist()
        [[1, 1]]
    """
    _check_takes_whole_paths(model)
    found = model.explain([path], stretches=stretches, by_channel=True, times=times, covariates=covariates)[0]
    effects = torch.as_tensor(found).numpy(force=True).reshape(*found.shape[:2], -1)
    output = _check_output(output, effects.shape[2])
    effects = effects[..., output].T
    labels = _channel_labels(names, _schema_of(model).channel_names, len(effects))
    reach = _reach_of_colours(model, effects, output)

    ax = one_axes(ax)
    extent = (0, 1, len(effects) - 0.5, -0.5)
    image = ax.imshow(effects, cmap="RdBu_r", vmin=-reach, vmax=reach, extent=extent, aspect="auto")
    decimals = max(0, 1 - math.floor(math.log10(reach)))
    for (channel, stretch), effect in np.ndenumerate(effects) if effects.size <= MOST_LABELLED_CELLS else ():
        text = f"{round(effect, decimals) + 0.0:.{decimals}f}"
        colour = "white" if abs(effect) > reach / 2 else "black"
        ax.text((stretch + 0.5) / stretches, channel, text, color=colour, ha="center", va="center", fontsize="small")
    ax.set_yticks(range(len(labels)), labels, parse_math=False)
    ax.set(xlabel="share of the path's duration", xticks=np.linspace(0, 1, min(stretches, 6) + 1))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    quantity = "log-odds of the predicted class" if _is_classifier(model) else "prediction"
    ax.figure.colorbar(image, ax=ax, label=f"effect on the {quantity}")
    return ax


def _draw_channels(ax: Axes, estimator: Estimator, seen: SeenPath, clock: np.ndarray) -> None:
    """A line for each of the most relevant channels, with a legend if there are several."""
    ranking = _greatest_first(estimator.channel_relevance_[seen.channels])
    names = estimator.channel_names_
    lines = []
    labels = []
    for column, style in zip(ranking, LINE_STYLES, strict=False):
        channel = seen.channels[column]
        lines += ax.plot(clock, seen.values[:, column], "k", linestyle=style, linewidth=1)
        labels.append(f"channel {channel}" if names is None else str(names[channel]))
    if len(lines) > 1:
        for text in ax.legend(lines, labels, fontsize="small").get_texts():
            text.set_parse_math(False)


def _time_axis(times: np.ndarray | None, points: int, dated: bool) -> tuple[np.ndarray, str]:
    """Where a path's points are drawn, and the axis' label. Any times count from its start, in seconds if `dated`."""
    if times is None:
        return np.arange(points), "step"
    if not dated:
        return times, "time since the start"
    for unit, seconds in SECONDS_IN.items():
        if times[-1] >= LEAST_UNITS * seconds:
            return times / seconds, f"{unit} since the start"
    return times, "seconds since the start"


def _reach_of_colours(model: Any, effects: np.ndarray, output: int) -> float:
    """The effect that gets the strongest colour: the largest, or one that would be large for this model."""
    if _is_classifier(model):
        large = LARGE_LOG_ODDS
    else:
        targets = model.train_targets if hasattr(model, "schema") else model._data.targets
        large = np.nanstd(targets.numpy(force=True).reshape(len(targets), -1)[:, output])
    return float(max(large, np.abs(effects).max())) or 1.0


def _channel_labels(names: Sequence[Hashable] | None, own: Sequence[Hashable] | None, count: int) -> list[str]:
    """The user's names for so many channels, or else a model's own, or else their numbers."""
    labels = [str(name) for name in (own or range(count) if names is None else names)]
    if len(labels) != count:
        raise ValueError(f"There are {count} channels, but {len(labels)} names. Give one for each channel.")
    return labels


def _greatest_first(values: np.ndarray) -> np.ndarray:
    return np.argsort(-values, kind="stable")


def _schema_of(model: Any) -> Schema:
    return model.schema if hasattr(model, "schema") else model._schema


def _is_running(model: object) -> bool:
    return hasattr(model, "novelty") and not hasattr(model, "explain")


def _check_takes_whole_paths(model: object) -> None:
    if _is_running(model):
        raise ValueError("This picture needs a model of whole paths. For a RunningPathGP, use plot_running.")


def _is_classifier(model: object) -> bool:
    return getattr(model, "classes", None) is not None or hasattr(model, "classes_")


def _check_output(output: int, outputs: int) -> int:
    return check_integer("output", output, least=-outputs, most=outputs - 1)
