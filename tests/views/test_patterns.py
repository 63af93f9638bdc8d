"""The spectrum and each view of patterns, beside a plain NumPy or SciPy calculation."""

import re

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.signal import periodogram
from scipy.stats import zscore

from gpsig.data.paths import RaggedPaths
from gpsig.views import loops, series
from gpsig.views.loops import TAPS
from gpsig.views.patterns import BANKS, COMPRESSION_OFFSET, PATTERN_VIEWS, Patterns
from gpsig.views.table import NAMES, SYNONYMS
from tests.support.folders import ROOT

LENGTH = 144
VALUES = np.random.default_rng(0).normal(size=(3, LENGTH, 2))


def series_of(*paths):
    return RaggedPaths.from_list([torch.from_numpy(path.copy()) for path in paths])


def drawn(name):
    patterns = Patterns(name, channels=2)
    patterns.draw(series_of(*VALUES[1:]), np.random.default_rng(1))
    return patterns


def snippets(patterns, bank, values):
    """`(LENGTH, channels, TAPS)`, with the first and the last value held. A snippet stands for its whole stride."""
    dilation, blur, stride = (int(each[bank]) for each in (patterns.dilations, patterns.blurs, patterns.strides))
    centres = np.arange(LENGTH) // stride * stride
    steps = centres[:, None, None] + dilation * (np.arange(TAPS)[:, None] - TAPS // 2) + np.arange(blur) - blur // 2
    return values[steps.clip(0, LENGTH - 1)].mean(2).swapaxes(1, 2)[:, patterns.channels[bank]]


def expected_view(patterns, bank):
    view = patterns.view
    values = zscore(VALUES[0]) if view.of_shape else VALUES[0]
    if view.of_slopes:
        values = np.diff(values, axis=0)[[0, *range(LENGTH - 1)]]
    own = snippets(patterns, bank, values)
    filters = patterns.filters[bank].numpy()
    if view.statistic in (loops.CLOSENESS, loops.WINS):
        own = (own - own.mean(2, keepdims=True)) / np.sqrt(
            own.var(2, keepdims=True) + patterns.flat_variances[bank].numpy()[:, None]
        )
        weights = -filters[:, TAPS:]
        shapes = np.divide(filters[:, :TAPS], 2 * weights, where=weights > 0, out=0 * filters[:, :TAPS])
        responses = -((own[..., None] - shapes) ** 2 * weights).sum((1, 2))
    else:
        responses = np.einsum("sct,ctp->sp", own, filters[:, :TAPS])
    responses = responses.reshape(view.windows, LENGTH // view.windows, -1)

    if view.statistic == loops.COUNTS:
        return ((responses[:, :, None] - patterns.thresholds[bank].numpy()) / loops.RAMP).clip(-1, 1).mean(1)
    if view.statistic == loops.ENERGY:
        return np.log(abs(responses).mean(1) + COMPRESSION_OFFSET)
    if view.statistic == loops.PEAKS:
        return responses.max(1)
    if view.statistic == loops.CLOSENESS:
        return np.sqrt(COMPRESSION_OFFSET - responses.max(1))
    in_groups = responses.reshape(*responses.shape[:2], loops.GROUP_SIZE, -1)
    shares = (in_groups - in_groups.max(2, keepdims=True) + loops.LOSING_MARGIN).clip(0) ** 2
    return np.sqrt((shares / shares.sum(2, keepdims=True)).mean(1) + COMPRESSION_OFFSET)


def test_the_manual_names_every_view():
    rows = re.findall(r"^\| (`[^|]+`) \|", (ROOT / "docs/views.md").read_text(), re.M)
    assert sorted(re.findall("`(.+?)`", " ".join(rows))) == sorted({*NAMES, *SYNONYMS})


@pytest.mark.parametrize("name", PATTERN_VIEWS)
def test_a_view_of_patterns_is_what_it_says_whatever_lies_beside_the_series(name):
    patterns = drawn(name)
    assert patterns.strides.max() > 1 < patterns.blurs.max()
    found = patterns(series_of(1e6 * VALUES[1, :5], VALUES[0], VALUES[2, :1]))
    assert found.isfinite().all()
    assert_allclose(found[1], [expected_view(patterns, bank).ravel() for bank in range(BANKS)], atol=1e-9)


def test_a_shape_is_the_same_at_any_level_and_size_and_a_constant_has_none():
    found = drawn("shape energy")(series_of(VALUES[0], 1e-3 * VALUES[0] + 1, 1e6 * VALUES[0], 0 * VALUES[0] + 0.3))
    assert_allclose(found[1:3], found[[0, 0]], atol=1e-5)
    assert_allclose(found[3], np.log(COMPRESSION_OFFSET), atol=1e-5)


def test_the_spectrum_is_a_tapered_periodogram_in_bands():
    values = VALUES[0, : 2 * series.BANDS, 0]
    length = len(values)
    taper = np.interp((np.arange(length) + 0.5) / length, [0, 0.1, 0.9, 1], [0, 1, 1, 0])
    _, power = periodogram((values - values.mean()) * taper, nfft=2 * length, detrend=False, return_onesided=False)
    found = series.spectrum(series_of(values[:, None], VALUES[1, :, :1]).padded(), length)[0, :, 0]
    assert_allclose(found, np.log(power[1 : length + 1].reshape(-1, 2).mean(1) + series.LEAST_POWER))
