"""Pictures of one process: its covariance, its samples and its memory."""

from __future__ import annotations

import math

import numpy as np
from linear_operator import LinearOperator, to_dense
from matplotlib.axes import Axes
from matplotlib.colors import Normalize

from gpsig.data.clean import read_points, read_series, read_vector
from gpsig.data.typing import Numbers
from gpsig.plots.axes import Panels, add_colour_bar, many_axes, one_axes
from gpsig.processes import autocorrelation, sample
from gpsig.processes.covariance import AnyKernel, gram, in_float64, paired
from gpsig.runtime.options import check_integer

THIN_LINE = 0.8
HAIRLINE = 0.5
LIGHT_GREY = "0.8"

MOST_PIXELS = 400  # a heat map of more times than this shows an even selection of them
VISIBLY_NEGATIVE = 0.01  # of the largest covariance
ZOOMED_TIMES = 24

PROCESS_PANELS = 5
FEWEST_TIMES = 3
MOST_UNEVENNESS = 0.25  # the range of the gaps between times, as a fraction of their mean
AVERAGED_STARTS = 16  # the times over which the theory of a process that is not stationary is averaged


def plot_samples(
    kernel: AnyKernel, times: Numbers, *, n_samples: int = 3, seed: int | None = 0, ax: Axes | None = None
) -> Axes:
    """Draw samples of the zero-mean Gaussian process that has this kernel, against time.

    Args:
        kernel: Any kernel that `gpsig.processes.sample` takes.
        times: `(n,)` numbers in any order.
        n_samples: The number of samples.
        seed: The samples' seed.
        ax: The axes to draw on and return, with a line for each sample. By default, a new figure's.

    Examples:
        >>> import numpy as np
        >>> from gpsig import MaternKernel
        >>> from gpsig.plots import plot_samples
        >>> ax = plot_samples(MaternKernel(0.5), np.linspace(0, 1, 100), n_samples=2)
        >>> len(ax.lines), ax.get_xlim() == (0, 1)
        (2, True)
    """
    grid = read_vector(times, "times")
    # `sample` gets the times as they came, since their dtype says how evenly spaced they can be.
    draws = read_points(sample(kernel, times, n_samples=n_samples, seed=seed), "samples")
    by_time = np.argsort(grid)
    ax = one_axes(ax)
    ax.plot(grid[by_time], draws[:, by_time].T, linewidth=THIN_LINE)
    ax.set(xlabel="time", xmargin=0)
    return ax


def plot_covariance(
    covariance: AnyKernel | LinearOperator | Numbers, times: Numbers | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw a covariance matrix as a heat map, in red above zero and blue below if it has both signs.

    Args:
        covariance: A kernel, or an `(n, n)` matrix such as `matern_covariance_matrix` returns.
        times: `(n,)`: where to evaluate a kernel, of which at most 400 are shown, or the increasing times of a
            matrix's rows, which by default are numbered.
        ax: The axes to draw on and return. By default, a new figure's. A colour bar is added beside them.

    Examples:
        Brownian motion's covariance is the earlier of the two times:

        >>> from gpsig import FractionalBrownianKernel
        >>> from gpsig.plots import plot_covariance
        >>> ax = plot_covariance(FractionalBrownianKernel(0.5), [1, 2, 3])
        >>> ax.collections[0].get_array().round(3).tolist()
        [[1.0, 1.0, 1.0], [1.0, 2.0, 2.0], [1.0, 2.0, 3.0]]
    """
    if callable(covariance):
        grid, matrix = _matrix_of_kernel(covariance, times)
    else:
        grid, matrix = _given_matrix(covariance, times)

    largest = np.abs(matrix).max()
    has_both_signs = matrix.min() < -VISIBLY_NEGATIVE * largest
    colour_map = "RdBu_r" if has_both_signs else "viridis"
    colour_range = Normalize(-largest, largest) if has_both_signs else None
    ax = one_axes(ax)
    mesh = ax.pcolormesh(grid, grid, matrix, shading="nearest", rasterized=True, cmap=colour_map, norm=colour_range)
    ax.yaxis.set_inverted(True)
    ax.set_aspect("equal")
    add_colour_bar(ax, mesh)
    return ax


def plot_autocorrelation(
    series: Numbers, *, max_lag: int | None = None, theory: Numbers | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a series' autocorrelation, as `gpsig.processes.autocorrelation` measures it.

    Args:
        series: `(n,)` evenly spaced values.
        max_lag: The last lag. By default, the last of `theory`, or a quarter of the series' length.
        theory: The expected autocorrelations at lags 0, 1, ..., drawn dashed.
        ax: The axes to draw on and return, with the measured line first. By default, a new figure's.

    Examples:
        >>> from gpsig.plots import plot_autocorrelation
        >>> ax = plot_autocorrelation([1, -1, 1, -1], theory=[1, -1, 1])
        >>> ax.lines[0].get_ydata().round(6).tolist()
        [1.0, -0.75, 0.5]
    """
    values = read_series(series)
    if callable(theory):
        raise TypeError("theory is the autocorrelations at lags 0, 1, ... To draw a kernel's, use plot_process.")
    expected = None if theory is None else read_series(theory, "theory")
    if max_lag is None:
        max_lag = max(1, len(values) // 4) if expected is None else len(expected) - 1
    measured = autocorrelation(values, max_lag=max_lag)

    ax = one_axes(ax)
    ax.plot(measured, label="sample")
    if expected is not None:
        ax.plot(expected[: max_lag + 1], color="black", linestyle="dashed", linewidth=1, label="theory")
        ax.legend(frameon=False)
    ax.axhline(0, color=LIGHT_GREY, linewidth=THIN_LINE, zorder=0)
    ax.set(xlabel="lag")
    return ax


def plot_process(
    kernel: AnyKernel,
    times: Numbers,
    *,
    series: Numbers | None = None,
    max_lag: int | None = None,
    seed: int | None = 0,
    ax: Panels | None = None,
) -> Panels:
    """Draw five panels: the covariance, a zoom on it, a sample, its differences, and autocorrelation against theory.

    A process that is not stationary, such as fractional Brownian motion, has no autocorrelation of its own. The last
    panel then shows that of its differences, against the theory averaged over time.

    Args:
        kernel: The process's kernel.
        times: `(n,)` increasing, evenly spaced times.
        series: `(n,)` values at those times, to show in place of a sample.
        max_lag: The last lag. By default, a tenth of the number of times.
        seed: The sample's seed.
        ax: Five axes to draw on and return. By default, a `(1, 5)` array of new ones.

    Examples:
        >>> import numpy as np
        >>> from gpsig import FractionalBrownianKernel
        >>> from gpsig.plots import plot_process
        >>> panels = plot_process(FractionalBrownianKernel(0.3), np.linspace(0, 1, 100))
        >>> panels.shape, panels[0, -1].get_title()
        ((1, 5), 'autocorrelation of differences')
    """
    grid = read_vector(times, "times")
    _check_even(grid)
    kernel = in_float64(kernel)
    values = read_series(sample(kernel, times, seed=seed) if series is None else series)
    if len(values) != len(grid):
        raise ValueError(f"The series has {len(values)} values, but there are {len(grid)} times.")
    differences = np.diff(values)
    max_lag = max(1, len(grid) // 10) if max_lag is None else check_integer("max_lag", max_lag, least=0)
    if getattr(kernel, "is_stationary", False):
        memory_title = "autocorrelation"
        stationary_series = values
        theory = _covariances(kernel, grid, 0, np.arange(max_lag + 1))
    else:
        memory_title = "autocorrelation of differences"
        stationary_series = differences
        theory = _autocovariance_of_differences(kernel, grid, max_lag)

    ax, panels = many_axes(ax, PROCESS_PANELS, columns=PROCESS_PANELS)
    covariance_panel, zoom_panel, sample_panel, differences_panel, memory_panel = panels
    plot_covariance(kernel, grid, ax=covariance_panel)
    covariance_panel.set_title("covariance")
    zoomed = grid[:ZOOMED_TIMES]
    plot_covariance(kernel, zoomed, ax=zoom_panel)
    zoom_panel.set_title(f"zoom: {len(zoomed)} points")
    sample_panel.plot(grid, values, linewidth=HAIRLINE)
    sample_panel.set(title="sample", xlabel="time", xmargin=0)
    differences_panel.plot(grid[1:], differences, linewidth=HAIRLINE)
    differences_panel.set(title="first differences", xlabel="time", xmargin=0)
    plot_autocorrelation(stationary_series, theory=theory / theory[0], ax=memory_panel)
    memory_panel.set_title(memory_title)
    return ax


def _matrix_of_kernel(kernel: AnyKernel, times: Numbers | None) -> tuple[np.ndarray, np.ndarray]:
    """The times to show, sorted, and the kernel's Gram at those."""
    if times is None:
        raise ValueError("A kernel needs times to be evaluated at: plot_covariance(kernel, times).")
    distinct = np.unique(read_vector(times, "times"))
    grid = distinct[:: math.ceil(len(distinct) / MOST_PIXELS)]
    points = grid[:, None]
    return grid, gram(in_float64(kernel), points, points)


def _given_matrix(covariance: LinearOperator | Numbers, times: Numbers | None) -> tuple[np.ndarray, np.ndarray]:
    """The times of the rows, and the matrix."""
    if isinstance(covariance, LinearOperator):
        covariance = to_dense(covariance)
    matrix = read_points(covariance, "covariance")
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"covariance must be a kernel or a square matrix, got shape {matrix.shape}.")
    grid = np.arange(len(matrix)) if times is None else read_vector(times, "times")
    if len(grid) != len(matrix):
        raise ValueError(f"The matrix has {len(matrix)} rows, but there are {len(grid)} times. Give one for each row.")
    if (np.diff(grid) <= 0).any():
        raise ValueError("The times of a matrix's rows must increase. Sort them, and the matrix with them.")
    return grid, matrix


def _check_even(grid: np.ndarray) -> None:
    if len(grid) < FEWEST_TIMES:
        raise ValueError(f"plot_process needs at least {FEWEST_TIMES} times, got {len(grid)}.")
    gaps = np.diff(grid)
    if gaps.min() <= 0 or np.ptp(gaps) > MOST_UNEVENNESS * gaps.mean():
        raise ValueError(
            "plot_process needs increasing, evenly spaced times, as from np.linspace, "
            f"but their gaps range from {gaps.min():g} to {gaps.max():g}."
        )


def _covariances(kernel: AnyKernel, grid: np.ndarray, position: int, other_positions: np.ndarray) -> np.ndarray:
    """The covariance of the process at one position of the grid with itself at others, which may lie past its end."""
    step = (grid[-1] - grid[0]) / (len(grid) - 1)
    other_times = grid[0] + step * other_positions[:, None]
    time = np.full_like(other_times, grid[0] + step * position)
    return paired(kernel, time, other_times)


def _autocovariance_of_differences(kernel: AnyKernel, grid: np.ndarray, max_lag: int) -> np.ndarray:
    """`(max_lag + 1,)`: the covariance of one step's change with each later one's, averaged along the grid."""
    last_start = max(0, len(grid) - max_lag - 1)
    from_each_start = []
    for start in np.linspace(0, last_start, AVERAGED_STARTS, dtype=int):
        later = start + np.arange(max_lag + 2)
        change_with_values = _covariances(kernel, grid, start + 1, later) - _covariances(kernel, grid, start, later)
        from_each_start.append(np.diff(change_with_values))
    return np.mean(from_each_start, axis=0)
