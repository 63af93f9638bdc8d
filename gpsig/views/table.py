"""Every view, declared in one row of one table. All that differs between views follows from `VIEWS`.

A stored estimator computes its training paths' views again when it is loaded. So raise `RECIPE` with any change to what
a view, or the kernel on it, computes. A file of another recipe is then fitted again. A new row is no such change.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple, TypeAlias

from torch import Tensor

from gpsig.data.padded import PaddedPaths
from gpsig.views import summaries
from gpsig.views.patterns import Patterns
from gpsig.views.pooling import Pooled, Statistic

RECIPE = 3

Summary: TypeAlias = Callable[[PaddedPaths, int], Tensor]  # a function in `summaries`

COMPRESSION_OFFSET = 0.01  # keeps the slope of a logarithm or a root finite at 0


class Geometry(NamedTuple):
    """How large a view's path is when learning starts.

    Attributes:
        radius: A typical point's distance from the centre, over all the features.
        duration: The time that a typical series takes, in the same unit.
        log_norm: The signature kernel's typical `log k(x, x)`. The higher it is, the more the points' order matters.
    """

    radius: float
    duration: float
    log_norm: float


class View(NamedTuple):
    """A way to make a short path from a series.

    Attributes:
        source: A summary, which makes the whole path, or a pooled statistic, to which the later fields apply.
        geometry: How large the path starts out.
        of_shape: Whether it sees each series without its own level and spread.
        windows: The number of equal parts of the series, each of which gives a point.
        running: Whether each point sums up the series so far, and not only its own window.
        thinning: Only every so many of the features is kept, since a longer path costs more for each.
        compress: Evens out a statistic whose values are skewed.
    """

    source: Summary | Pooled
    geometry: Geometry
    of_shape: bool = False
    windows: int = 1
    running: bool = False
    thinning: int = 1
    compress: Callable[[Tensor], Tensor] | None = None


def _log(values: Tensor) -> Tensor:
    return (values + COMPRESSION_OFFSET).log()


def _root(values: Tensor) -> Tensor:
    return (values.abs() + COMPRESSION_OFFSET).sqrt()


OUTLINED = Geometry(radius=0.7, duration=2.0, log_norm=2.0)
ONE_STEP = Geometry(radius=0.5, duration=0.3, log_norm=1.0)
RUNNING = Geometry(radius=0.5, duration=0.3, log_norm=0.5)
WINDOWED = Geometry(radius=0.5, duration=1.0, log_norm=1.5)

COUNTS = Pooled(Patterns.VALUES, Statistic.COUNT)
SLOPE_COUNTS = Pooled(Patterns.SLOPES, Statistic.COUNT)
PEAKS = Pooled(Patterns.LEVELS, Statistic.MAXIMUM)
ENERGY = Pooled(Patterns.VALUES, Statistic.ENERGY)
SLOPE_ENERGY = Pooled(Patterns.SLOPES, Statistic.ENERGY)
CLOSENESS = Pooled(Patterns.SHAPES, Statistic.MAXIMUM)
WINS = Pooled(Patterns.SHAPES, Statistic.WINS)

VIEWS: dict[str, View] = {
    "outline": View(summaries.outline, OUTLINED),
    "slopes": View(summaries.outline_slopes, OUTLINED),
    "profile": View(summaries.profile, ONE_STEP),
    "spectrum": View(summaries.spectrum, ONE_STEP),
    "quantiles": View(summaries.quantiles, ONE_STEP),
    "size": View(summaries.size, ONE_STEP),
    "ending": View(summaries.ending, ONE_STEP),
    "running counts": View(COUNTS, RUNNING, windows=2, running=True),
    "running slope counts": View(SLOPE_COUNTS, RUNNING, windows=2, running=True),
    "running peaks": View(PEAKS, RUNNING, windows=2, running=True),
    "running energy": View(ENERGY, RUNNING, windows=2, running=True, compress=_log),
    "running slope energy": View(SLOPE_ENERGY, RUNNING, windows=2, running=True, compress=_log),
    "running closeness": View(CLOSENESS, RUNNING, windows=2, running=True, compress=_root),
    "running wins": View(WINS, RUNNING, windows=2, running=True, compress=_root),
    "coarse peaks": View(PEAKS, WINDOWED, windows=4),
    "coarse energy": View(ENERGY, WINDOWED, windows=4, compress=_log),
    "coarse slope energy": View(SLOPE_ENERGY, WINDOWED, windows=4, compress=_log),
    "coarse wins": View(WINS, WINDOWED, windows=4, compress=_root),
    "fine peaks": View(PEAKS, WINDOWED, windows=12, thinning=3),
    "fine energy": View(ENERGY, WINDOWED, windows=12, thinning=3, compress=_log),
}
VIEWS["shape outline"] = VIEWS["outline"]._replace(of_shape=True)
VIEWS |= {
    name.replace("running", "shape"): view._replace(of_shape=True) for name, view in VIEWS.items() if view.running
}

# Those that pay for their time in benchmarks/views.py.
DEFAULT_VIEWS = (
    *("outline", "slopes", "profile", "spectrum", "quantiles", "size", "ending", "running energy", "shape outline"),
    *("shape counts", "shape slope counts", "shape energy", "shape slope energy", "shape closeness", "shape wins"),
)
# A real target can depend on just how large a response is, and on where. These two pay only for a regressor.
REGRESSION_VIEWS = (*DEFAULT_VIEWS, "running peaks", "coarse slope energy")


def windows_needed(names: Iterable[str]) -> dict[Pooled, int]:
    """The statistics that these views pool, each with the most windows that any of them has.

    Views with fewer windows merge those, so the counts of one statistic must divide its greatest.
    """
    needed: dict[Pooled, int] = {}
    for name in names:
        view = VIEWS[name]
        if isinstance(view.source, Pooled):
            needed[view.source] = max(view.windows, needed.get(view.source, 0))
    return needed


def check_view_names(views: Iterable[str], known: Collection[str] = VIEWS) -> list[str]:
    """The views' names, once each."""
    if isinstance(views, str):
        raise ValueError(f"views must be a list of names, not one text. Pass views=[{views!r}].")
    if not isinstance(views, Iterable):
        raise ValueError(f"views must be a list of names, got {views!r}.")
    names = list(dict.fromkeys(map(str, views)))
    if not names:
        raise ValueError("views must be a list of at least one name, but it is empty. Pass None for the defaults.")
    for name in names:
        if name not in known:
            raise ValueError(f"views must be a list of some of {list(known)}, but it holds {name!r}.")
    return names
