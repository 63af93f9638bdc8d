"""What kernels believe before they see data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from gpytorch.kernels import Kernel, LinearKernel, PeriodicKernel, RBFKernel, RQKernel, ScaleKernel
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from gpsig.data.clean import read_vector
from gpsig.data.reading import read_paths
from gpsig.data.typing import Numbers, PathsLike
from gpsig.kernels import MaternKernel
from gpsig.kernels.signature import SignatureKernel
from gpsig.plots.axes import Panels, add_colour_bar, many_axes
from gpsig.plots.processes import THIN_LINE, plot_covariance, plot_samples
from gpsig.processes import sample
from gpsig.processes.covariance import AnyKernel, gram, in_float64

Kernels: TypeAlias = AnyKernel | Sequence[AnyKernel] | Mapping[str, AnyKernel] | None

COLUMNS = 4  # two pairs of panels to a row
DEFAULT_REACH = 2  # the default times run from minus this to plus this
DEFAULT_TIME_COUNT = 300
ARCS = 81
SEGMENTS_IN_AN_ARC = 32
MOST_PATHS_SHOWN = 17


class _PathFamily(NamedTuple):
    """A family of paths that one number tells apart."""

    points: np.ndarray  # (n, length, channels), padded
    parameter: np.ndarray  # (n,), that number
    label: str  # what the axes call it


def gallery_kernels() -> dict[str, Kernel]:
    """The gallery's twelve kernels: six plain ones, and sums and products of those. They suit inputs of about −2 to 2.

    Returns:
        New instances, by title.

    Examples:
        >>> from gpsig.plots import gallery_kernels
        >>> list(gallery_kernels())[:4]
        ['linear', 'periodic', 'linear + periodic', 'linear × periodic']
    """

    def linear() -> Kernel:
        return LinearKernel().initialize(variance=1.0)

    def periodic() -> Kernel:
        return PeriodicKernel().initialize(period_length=1.0, lengthscale=2.0)

    def rbf(lengthscale: float) -> Kernel:
        return RBFKernel().initialize(lengthscale=lengthscale)

    def rational_quadratic() -> Kernel:
        return RQKernel().initialize(lengthscale=0.5, alpha=0.5)

    def a_tenth_of(kernel: Kernel) -> Kernel:
        return ScaleKernel(kernel).initialize(outputscale=0.1)

    return {
        "linear": linear(),
        "periodic": periodic(),
        "linear + periodic": linear() + periodic(),
        "linear × periodic": linear() * periodic(),
        "RBF": rbf(0.5),
        "rational quadratic": rational_quadratic(),
        "Matérn 1.2": MaternKernel(1.2, lengthscale=0.5),
        "Matérn 2.5": MaternKernel(2.5, lengthscale=0.5),
        "linear + periodic × Matérn 1.2": linear() + periodic() * MaternKernel(1.2, lengthscale=2.0),
        "RBF + 0.1 Matérn 0.5": rbf(1.0) + a_tenth_of(MaternKernel(0.5, lengthscale=0.3)),
        "linear × linear + periodic × RQ": linear() * linear() + periodic() * rational_quadratic(),
        "(RBF + linear) × (periodic + linear)": (rbf(1.0) + linear()) * (periodic() + linear()),
    }


def plot_gallery(
    kernels: Kernels = None,
    times: Numbers | None = None,
    *,
    n_samples: int = 3,
    seed: int | None = 0,
    ax: Panels | None = None,
) -> Panels:
    """Draw each kernel's prior samples beside its covariance matrix.

    Args:
        kernels: One kernel, a list, or a dict from titles to kernels. By default, `gallery_kernels()`.
        times: `(n,)`: where to evaluate them. By default, 300 times from −2 to 2.
        n_samples: The number of samples for each kernel.
        seed: The samples' seed.
        ax: The axes to draw on and return, two for each kernel. By default, a two-dimensional array of new ones.

    Examples:
        >>> from gpsig import MaternKernel
        >>> from gpsig.plots import plot_gallery
        >>> panels = plot_gallery({"rough": MaternKernel(0.3), "smooth": MaternKernel(2.5)})
        >>> [panel.get_title() for panel in panels[0, ::2]]
        ['rough', 'smooth']
    """
    titled = _with_titles(kernels)
    if times is None:
        times = np.linspace(-DEFAULT_REACH, DEFAULT_REACH, DEFAULT_TIME_COUNT)
    panel_count = 2 * len(titled)
    ax, panels = many_axes(ax, panel_count, columns=min(COLUMNS, panel_count))
    for (title, kernel), (left, right) in zip(titled, _in_pairs(panels), strict=True):
        plot_samples(kernel, times, n_samples=n_samples, seed=seed, ax=left)
        left.set_title(title, parse_math=False)
        plot_covariance(kernel, times, ax=right)
    return ax


def plot_signature_gallery(
    kernels: Kernels = None,
    paths: PathsLike | None = None,
    *,
    parameter: Numbers | None = None,
    n_samples: int = 3,
    seed: int | None = 0,
    ax: Panels | None = None,
) -> Panels:
    """Draw the gallery with each kernel as the lift of a normalised `SignatureKernel`, on a family of paths.

    A sample gives one number to each path. The first two panels show the family itself.

    Args:
        kernels: One kernel, a list, or a dict from titles to kernels. By default, `gallery_kernels()`.
        paths: The family, in order, in any form that `gpsig.pack` takes. By default, 81 arcs of length 1 that turn
            through −1 to 1 full circles.
        parameter: An increasing number for each path, for the horizontal axes. A Series is matched by id if the paths
            have ids. By default the paths are numbered.
        n_samples: The number of samples for each kernel.
        seed: The samples' seed.
        ax: As in `plot_gallery`, with two more in front for the family.

    Examples:
        >>> from gpsig import MaternKernel
        >>> from gpsig.plots import plot_signature_gallery
        >>> ramps = [[0, slope] for slope in (-1, 0, 1)]
        >>> panels = plot_signature_gallery(MaternKernel(), ramps, parameter=[-1, 0, 1])
        >>> [panel.get_title() for panel in panels[0, :3]]
        ['the paths', 'their last channel', 'MaternKernel']
    """
    titled = _with_titles(kernels)
    family = _read_family(paths, parameter)
    count, _, channels = family.points.shape
    rows = family.points.reshape(count, -1)

    ax, panels = many_axes(ax, 2 * (1 + len(titled)), columns=COLUMNS)
    family_panels, *kernel_panels = _in_pairs(panels)
    _plot_family(family, *family_panels)
    for (title, lift), (left, right) in zip(titled, kernel_panels, strict=True):
        kernel = SignatureKernel(in_float64(lift), channels=channels)
        draws = sample(kernel, rows, n_samples=n_samples, seed=seed)
        left.plot(family.parameter, draws.T, linewidth=THIN_LINE)
        left.set(xlabel=family.label, xmargin=0)
        left.set_title(title, parse_math=False)
        plot_covariance(gram(kernel, rows, rows), family.parameter, ax=right)
    return ax


def _read_family(paths: PathsLike | None, parameter: Numbers | None) -> _PathFamily:
    if paths is None:
        arcs = _arcs()
        if parameter is None:
            return arcs
        paths = arcs.points
    reading = read_paths(paths)
    points = reading.paths.padded().points.numpy(force=True)
    if parameter is None:
        return _PathFamily(points, np.arange(len(points)), "path")
    values = read_vector(reading.ids.align(parameter, "parameters"), "parameter")
    reading.ids.check_count(len(points), len(values), "parameters")
    return _PathFamily(points, values, "parameter")


def _arcs() -> _PathFamily:
    """Arcs of length 1 from the origin, worked out in the complex plane."""
    turns = np.linspace(-1, 1, ARCS)
    midpoints = (np.arange(SEGMENTS_IN_AN_ARC) + 0.5) / SEGMENTS_IN_AN_ARC
    headings = np.exp(2j * np.pi * np.outer(turns, midpoints))
    segment_ends = headings.cumsum(axis=1) / SEGMENTS_IN_AN_ARC
    points = np.concatenate([np.zeros((ARCS, 1)), segment_ends], axis=1)
    return _PathFamily(np.stack([points.real, points.imag], axis=-1), turns, "turns")


def _plot_family(family: _PathFamily, left: Axes, right: Axes) -> None:
    """Some of the paths: their first two channels against each other, and their last channel against the step."""
    count, length, channels = family.points.shape
    shown = np.unique(np.linspace(0, count - 1, MOST_PATHS_SHOWN, dtype=int))
    points = family.points[shown]
    parameter = family.parameter[shown]
    against_step = [np.column_stack([np.arange(length), path[:, -1]]) for path in points]
    in_the_plane = list(points[..., :2]) if channels > 1 else against_step

    _draw_lines(left, in_the_plane, parameter)
    left.set_title("the paths")
    lines = _draw_lines(right, against_step, parameter)
    right.set(title="their last channel", xlabel="step")
    add_colour_bar(right, lines, family.label)


def _draw_lines(ax: Axes, lines: list[np.ndarray], colour_values: np.ndarray) -> LineCollection:
    collection = LineCollection(lines, array=colour_values, cmap="coolwarm")
    ax.add_collection(collection)
    ax.autoscale_view()
    return collection


def _in_pairs(panels: list[Axes]) -> list[tuple[Axes, Axes]]:
    return list(zip(panels[::2], panels[1::2], strict=True))


def _with_titles(kernels: Kernels) -> list[tuple[str, AnyKernel]]:
    if kernels is None:
        kernels = gallery_kernels()
    if isinstance(kernels, Mapping):
        titled = [(str(title), kernel) for title, kernel in kernels.items()]
    else:
        listed = kernels if isinstance(kernels, Sequence) else [kernels]
        titled = [(getattr(kernel, "__name__", type(kernel).__name__), kernel) for kernel in listed]
    if not titled:
        raise ValueError("There are no kernels to draw. Pass at least one, or None for the gallery's own.")
    return titled
