"""Pictures for a report: predictions against measurements, a running path, and what drove a prediction."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter
from scipy.stats import norm

from gpsig.data.typing import CovariatesLike, Numbers, PathsLike, TimesLike
from gpsig.plots.axes import one_axes, time_axis
from gpsig.runtime.options import check_integer, check_number

if TYPE_CHECKING:
    from gpsig.data.schema import Schema
    from gpsig.estimators import SignatureGPClassifier, SignatureGPRegressor
    from gpsig.models import ExactPathGP, RunningPathGP, VariationalPathGP

    Regressor: TypeAlias = ExactPathGP | VariationalPathGP | SignatureGPRegressor

DEVIATIONS = norm.ppf(0.95)  # on each side of a 90 % interval
LARGE_LOG_ODDS = 2.0
MOST_LABELLED_CELLS = 100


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
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.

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
    output = _check_output(output, truth.shape[1])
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
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes.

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
    labels = channel_labels(names, model.schema.channel_names, values.shape[1])
    reading = model.schema.read([path], times, covariates, allow_unknown=True)
    clock = reading.paths.points[:, 0].numpy(force=True)
    clock, xlabel = time_axis(clock - clock[0] if model.schema.timed else None, len(mean), bool(reading.dated))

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
        ax.plot(
            clock, measured.repeat(len(clock) // len(measured)), "k." if len(measured) > 1 else "k--", label="measured"
        )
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
        ax: Where to draw. By default, in a new figure.

    Returns:
        The axes. A colour bar is added beside them.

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
    labels = channel_labels(names, _schema_of(model).channel_names, len(effects))
    reach = reach_of_colours(model, effects, output)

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
    ax.figure.colorbar(
        image,
        ax=ax,
        label="effect on the " + ("log-odds of the predicted class" if _is_classifier(model) else "prediction"),
    )
    return ax


def reach_of_colours(model: Any, effects: np.ndarray, output: int) -> float:
    """The effect that gets the strongest colour: the largest, or one that would be large for this model."""
    if _is_classifier(model):
        large = LARGE_LOG_ODDS
    else:
        targets = model.train_targets if hasattr(model, "schema") else model._data.targets
        large = np.nanstd(targets.numpy(force=True).reshape(len(targets), -1)[:, output])
    return float(max(large, np.abs(effects).max())) or 1.0


def channel_labels(names: Sequence[Hashable] | None, own: Sequence[Hashable] | None, count: int) -> list[str]:
    """The user's names for so many channels, or else a model's own, or else their numbers."""
    labels = [str(name) for name in (own or range(count) if names is None else names)]
    if len(labels) != count:
        raise ValueError(f"There are {count} channels, but {len(labels)} names. Give one for each channel.")
    return labels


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
