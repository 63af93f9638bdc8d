"""The table of views, and each view's path beside a plain NumPy or SciPy calculation."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.signal import periodogram
from scipy.stats import zscore

from gpsig.data.ragged import RaggedPaths
from gpsig.views import loops, pooling, summaries
from gpsig.views.drawing import TIME_SCALES, draw_banks
from gpsig.views.features import BANDS, compute_features
from gpsig.views.patterns import TAPS, Patterns
from gpsig.views.pooling import Pooled
from gpsig.views.series import shapes_of
from gpsig.views.table import COMPRESSION_OFFSET, VIEWS, windows_needed
from tests.support.folders import ROOT

LENGTH = 48
VALUES = np.random.default_rng(0).normal(size=(3, LENGTH))
SERIES = RaggedPaths.from_list(list(torch.from_numpy(VALUES)[..., None]))
BANK = draw_banks(SERIES, 8, 1, torch.Generator().manual_seed(0))[2]  # its taps are dilated and not blurred


def path_of(name, series=SERIES):
    """`(points, features)`: the first series in one view."""
    return compute_features(series.padded(), [name], [BANK], LENGTH)[name].path[0].numpy()


def snippets(values):
    """`(LENGTH, TAPS)`, with the first and the last value held."""
    taps = np.arange(LENGTH)[:, None] + BANK.dilation * (np.arange(TAPS) - TAPS // 2)
    return values[taps.clip(0, LENGTH - 1)]


def responses(patterns, windows, values=VALUES[0]):
    """`(windows, steps in each, patterns)`."""
    return (snippets(values) @ BANK.filters[patterns].numpy()).reshape(windows, LENGTH // windows, -1)


def test_the_manual_names_every_view():
    rows = re.findall(r"^\| (`[^|]+`) \|", (ROOT / "docs/estimators.md").read_text().split("## The model")[1], re.M)
    assert sorted(re.findall("`(.+?)`", " ".join(rows))) == sorted(VIEWS)


def test_the_table_keeps_to_what_pooling_assumes():
    most_windows = windows_needed(VIEWS)
    pooled_views = [view for view in VIEWS.values() if isinstance(view.source, Pooled)]
    assert all(most_windows[view.source] % view.windows == 0 for view in pooled_views)
    assert TIME_SCALES <= BANDS


@pytest.mark.parametrize("name", [name for name, view in VIEWS.items() if not view.of_shape])
def test_a_view_ignores_padding_and_the_other_views(name):
    short = torch.from_numpy(VALUES[0, :29, None])
    beside_a_longer = RaggedPaths.from_list([short, SERIES.points])
    among_all = compute_features(beside_a_longer.padded(), list(VIEWS), [BANK], LENGTH)[name].path[0]
    alone = path_of(name, RaggedPaths.from_list([short]))
    assert_allclose(among_all, alone, atol=1e-10)


def test_the_outline_and_the_profile_are_window_means():
    means = VALUES[0].reshape(24, 2).mean(1)
    assert_allclose(path_of("outline")[:, 2], means)
    assert_allclose(path_of("outline")[1:, 1], means[:-1])
    assert_allclose(path_of("slopes")[:, 2], np.diff(means))
    assert_allclose(path_of("profile")[0], VALUES[0])


def test_quantiles():
    levels = np.linspace(0, 1, summaries.QUANTILES)
    whole, first_half, second_half = path_of("quantiles").reshape(-1, summaries.QUANTILES)[:3]
    assert_allclose(whole, np.quantile(VALUES[0], levels))
    assert_allclose([first_half, second_half], np.quantile(VALUES[0].reshape(2, -1), levels, axis=1).T)


def test_the_size_and_the_ending():
    values = VALUES[0]
    changes = np.diff(values)
    spreads = [values.std(), np.r_[changes[0], changes].std(), 1]
    expected = np.r_[np.arcsinh([values.mean(), values.min(), values.max()]), np.log(spreads)]
    assert_allclose(path_of("size")[0], expected)
    assert_allclose(path_of("ending")[0], values[:-5:-1])


def test_a_shape_is_the_same_at_any_level_and_size_and_a_constant_has_none():
    first = torch.from_numpy(VALUES[0, :20, None])
    series = RaggedPaths.from_list([1e-4 * first + 1, 1e6 * first, SERIES.points, 0 * first + 0.3])
    shapes = shapes_of(series.padded()).points[:, :20, 0]
    assert_allclose(shapes[:2], [zscore(VALUES[0, :20])] * 2, atol=1e-6)
    assert_allclose(shapes[3], 0, atol=1e-6)


def test_the_spectrum_is_a_tapered_periodogram_in_bands():
    progress = (np.arange(LENGTH) + 0.5) / LENGTH
    taper = np.interp(progress, [0, 0.1, 0.9, 1], [0, 1, 1, 0])
    tapered = (VALUES[0] - VALUES[0].mean()) * taper
    _, power = periodogram(tapered, nfft=2 * LENGTH, detrend=False, return_onesided=False)
    bands = power[1 : LENGTH + 1].reshape(-1, 2).mean(1)
    assert_allclose(path_of("spectrum")[0], np.log(bands + summaries.LEAST_POWER))


def test_peaks():
    assert_allclose(path_of("coarse peaks"), responses(Patterns.LEVELS, 4).max(1))
    assert_allclose(path_of("fine peaks"), responses(Patterns.LEVELS, 12).max(1)[:, ::3])
    assert_allclose(path_of("running peaks"), np.maximum.accumulate(responses(Patterns.LEVELS, 2).max(1)))


def test_energy():
    halves = np.abs(responses(Patterns.VALUES, 2)).mean(1)
    assert_allclose(np.exp(path_of("running energy")) - COMPRESSION_OFFSET, [halves[0], halves.mean(0)])
    changes = np.diff(VALUES[0])
    of_slopes = np.abs(responses(Patterns.SLOPES, 4, np.r_[changes[0], changes])).mean(1)
    assert_allclose(np.exp(path_of("coarse slope energy")) - COMPRESSION_OFFSET, of_slopes)


def test_counts_lie_between_the_sharp_counts_at_either_end_of_their_ramp():
    excess = responses(Patterns.VALUES, 1)[0, :, None] - BANK.thresholds[Patterns.VALUES].numpy()
    fractions = path_of("running counts")[-1] / (2 * loops.RAMP) + 0.5
    assert (fractions >= (excess > loops.RAMP).mean(0).ravel() - 1e-12).all()
    assert (fractions <= (excess > -loops.RAMP).mean(0).ravel() + 1e-12).all()


def test_closeness_is_the_least_mean_squared_distance_to_a_shape():
    own = snippets(VALUES[1][::-1])
    shapes = (own - own.mean(1, keepdims=True)) / np.sqrt(own.var(1, keepdims=True) + BANK.flat_variance.item())
    distances = ((shapes[..., None] - BANK.shapes.numpy()) ** 2).mean(1)
    backwards = RaggedPaths.from_list([torch.from_numpy(VALUES[1]).flip(0)[:, None]])
    assert_allclose(path_of("running closeness", backwards)[-1] ** 2 - COMPRESSION_OFFSET, distances.min(0))


def test_a_groups_win_is_shared_among_its_closest_shapes():
    closeness = BANK.respond(BANK.snippets(SERIES[:1].padded()), Patterns.SHAPES)[0].numpy()
    shares = (closeness - closeness.max(1, keepdims=True) + loops.LOSING_MARGIN).clip(0) ** 2
    expected = (shares / shares.sum(1, keepdims=True)).reshape(4, -1, loops.GROUP_SIZE).mean(1)
    assert_allclose(path_of("coarse wins") ** 2 - COMPRESSION_OFFSET, expected, atol=1e-12)


def test_a_snippet_counts_in_every_window_that_its_stride_overlaps():
    strided = replace(BANK, stride=5)
    each_step = np.abs(responses(Patterns.VALUES, 1)[0, ::5]).repeat(5, axis=0)[:LENGTH]
    energy = Pooled(Patterns.VALUES, pooling.Statistic.ENERGY)
    assert_allclose(
        pooling.pool(strided, SERIES.padded(), {energy: 4})[energy][0], each_step.reshape(4, 12, -1).mean(1)
    )


@pytest.mark.parametrize("name", ["running counts", "fine peaks", "coarse wins"])
def test_pooling_in_blocks_changes_nothing(monkeypatch, name):
    at_once = path_of(name)
    monkeypatch.setattr(pooling, "SNIPPETS_AT_ONCE", 7)
    assert_allclose(path_of(name), at_once, atol=1e-12)
