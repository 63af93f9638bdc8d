"""What a fitted estimator learned, and whether its probabilities can be trusted.

The estimators are imported inside the functions, since the other plots need no scikit-learn.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from scipy.stats import binomtest

from gpsig.data.targets import are_correct, read_labels
from gpsig.data.typing import CovariatesLike, LabelsLike, Numbers, PathsLike, TimesLike
from gpsig.plots.axes import one_axes, time_axis
from gpsig.plots.predictions import channel_labels, reach_of_colours
from gpsig.runtime.options import check_integer

if TYPE_CHECKING:
    from sklearn.pipeline import Pipeline

    from gpsig.estimators import SignatureGPClassifier, SignatureGPRegressor
    from gpsig.estimators.inspection import SeenPath

    Estimator: TypeAlias = SignatureGPClassifier | SignatureGPRegressor

LINE_STYLES = ["-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1))]  # one for each channel that is drawn
CONFIDENCE_LEVEL = 0.9  # of the reliability diagram's intervals
PROBABILITY_LIMITS = (0, 1.02)  # so that a marker at 1 shows whole


def plot_relevance(
    estimator: Estimator, *, names: Sequence[Hashable] | None = None, top: int = 20, ax: Axes | None = None
) -> Axes:
    """Bars of a fitted estimator's `channel_relevance_`, greatest first.

    Args:
        estimator: A fitted `SignatureGPClassifier` or `SignatureGPRegressor`.
        names: A name for each channel other than time. By default the tables' columns, or else their numbers.
        top: The most channels to show.
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.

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
    relevance = estimator.channel_relevance_
    labels = channel_labels(names, estimator.channel_names_, len(relevance))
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
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes. A colour bar is added beside them.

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

    all_effects = estimator.explain([path], stretches=stretches, times=times, covariates=covariates)
    all_effects = all_effects.reshape(stretches, -1)
    outputs = all_effects.shape[1]
    output = check_integer("output", output, least=-outputs, most=outputs - 1)
    if isinstance(estimator, SignatureGPClassifier):
        title = _predicted_class(
            estimator.classes_, estimator.predict_proba([path], times=times, covariates=covariates)[0]
        )
        quantity = "log-odds"
    else:
        mean, std = estimator.predict([path], return_std=True, times=times, covariates=covariates)
        title = f"Predicted {mean.ravel()[output]:.6g}, with standard deviation {std.ravel()[output]:.2g}"
        quantity = "predicted target"

    seen = as_seen(estimator, path, times, covariates)
    clock, xlabel = time_axis(seen.times, len(seen.values), seen.dated)
    edges = np.linspace(0, clock[-1] or 1, stretches + 1)

    ax = one_axes(ax)
    effects = all_effects[:, output]
    colours = _shade_stretches(ax, edges, effects, reach_of_colours(estimator, effects, output))
    _draw_channels(ax, estimator, seen, clock)
    ax.figure.colorbar(colours, ax=ax, label=f"effect on the {quantity}")
    ax.set(xlabel=xlabel, ylabel="standardised value", xlim=(edges[0], edges[-1]))
    ax.set_title(title, parse_math=False)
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
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.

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
    intervals = np.array([_wilson_interval(is_correct[in_bin]) for in_bin in each_bin])

    ax = one_axes(ax)
    ax.axline((0, 0), slope=1, color="grey", linestyle="--", linewidth=1)
    ax.errorbar(mean_confidence, accuracy, np.abs(intervals.T - accuracy), fmt="o", capsize=3)
    ax.set(xlabel="probability of the predicted class", ylabel="share correct")
    ax.set(xlim=PROBABILITY_LIMITS, ylim=PROBABILITY_LIMITS)
    return ax


def _greatest_first(values: np.ndarray) -> np.ndarray:
    return np.argsort(-values, kind="stable")


def _shade_stretches(ax: Axes, edges: np.ndarray, effects: np.ndarray, reach: float) -> ScalarMappable:
    """Shade from each edge to the next, and return the scale of the colours."""
    colours = ScalarMappable(Normalize(-reach, reach), colormaps["coolwarm"])
    for start, end, effect in zip(edges[:-1], edges[1:], effects, strict=True):
        ax.axvspan(start, end, color=colours.to_rgba(effect), linewidth=0)
    return colours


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


def _predicted_class(classes: np.ndarray, probabilities: np.ndarray) -> str:
    return f"Predicted {classes[probabilities.argmax()]}, with probability {probabilities.max():.2f}"


def _wilson_interval(is_correct: np.ndarray) -> tuple[float, float]:
    return binomtest(is_correct.sum(), len(is_correct)).proportion_ci(CONFIDENCE_LEVEL, "wilson")
