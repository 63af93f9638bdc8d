"""What tells windows of a series from a designed experiment, in which one shape is run at several onsets.

Shifted copies of a step, a pulse or a tone overlap exactly as windows do. But a series goes on bringing news, which
its windows share, and a shape brings none: it seldom turns, or is a tone, or most paths hold it from its start.
"""

import numpy as np
from numpy.polynomial import Polynomial

MOST_TURNS = 4  # of a shape or its slope, such as two pulses have
POINTS_FOR_EACH_TURN = 6  # a shape has at least so many, and noise has about 1.5
LAGS = (1, 4)  # over which slopes are taken. The longer shows turns that rounding hides in the shorter
NOISY_TURNS = 0.4  # for each third difference; noise has about 0.75
RESOLUTION = 1e-5  # of a series' spread; smaller changes may be float32's rounding
SLOPE_ROUNDING = 1.5  # units; rounding turns a slope back by at most one
THIRD_ROUNDING = 4  # units, by which it may change a third difference
TONE_ROUNDING = 1.4  # the most that the rule of a tone leaves unexplained, over what rounding alone would
TONE_MISFIT = 0.5  # and over its spread about a straight line
FEWEST_IN_TONE = 16  # steps, or its rule would fit anything
REST = 0.05  # of the usual distance from the start, within which a series is still at rest
FEWEST_AT_REST = 4  # points


def is_one_shape(windows: list[np.ndarray], offsets: np.ndarray) -> bool:
    """Whether overlapping `(length, channels)` paths, which start at these rising offsets, show nothing but a shape."""
    offsets = offsets - offsets[0]
    shortest = min(map(len, windows))
    # A clock or a set-point that all paths share is no part of the series.
    differs = np.any([window[:shortest] != windows[0][:shortest] for window in windows], axis=(0, 1))
    usual_start = int(np.median(offsets))
    for series in _joined(windows, offsets).T[differs]:
        resolution = RESOLUTION * np.quantile(abs(series - np.median(series)), 0.9)
        unit = _unit(series, resolution)
        starts_at_rest = usual_start < shortest and _rests(series, usual_start + FEWEST_AT_REST)
        if not (starts_at_rest or _seldom_turns(series, resolution, unit) or _is_tone(series, unit)):
            return False
    return True


def _joined(windows: list[np.ndarray], offsets: np.ndarray) -> np.ndarray:
    """The series, in the first window's units, since each may have been standardised."""
    series = windows[0]
    for window, offset in zip(windows, offsets.tolist(), strict=True):
        known = series[offset:]
        if 0 < len(known) < len(window):
            shared = window[: len(known)]
            sizes = np.ptp(known, axis=0), np.ptp(shared, axis=0)
            scale = np.divide(*sizes, out=np.ones(window.shape[1]), where=np.minimum(*sizes) > 0)
            news = (window[len(known) :] - np.median(shared, axis=0)) * scale + np.median(known, axis=0)
            series = np.concatenate([series, news])
    return series


def _unit(series: np.ndarray, resolution: float) -> float:
    """That to which the values may have been rounded."""
    gaps = np.concatenate([np.diff(np.sort(values)) for values in (series, np.diff(series))])
    return float(gaps[gaps > resolution].min(initial=np.inf))


def _rests(series: np.ndarray, points: int) -> bool:
    return bool(np.ptp(series[:points]) <= REST * np.quantile(abs(series - series[0]), 0.9))


def _seldom_turns(series: np.ndarray, resolution: float, unit: float) -> bool:
    """Rounding adds no turn to the values. Slopes show those of a trend, and third differences a faint noise."""
    most = min(MOST_TURNS, len(series) // POINTS_FOR_EACH_TURN)
    third = np.diff(series, 3)
    signs = np.sign(third) * (abs(third) > THIRD_ROUNDING * unit)
    return (
        _turns_at_most(series, most, resolution)
        and all(_turns_at_most(series[lag:] - series[:-lag], most, SLOPE_ROUNDING * unit) for lag in LAGS)
        and bool(np.mean(signs[1:] * signs[:-1] < 0) <= NOISY_TURNS)
    )


def _turns_at_most(values: np.ndarray, most: int, tolerance: float) -> bool:
    """Whether so many turns are enough, if a step back within the tolerance is none."""
    for rest in (values, -values):
        for _ in range(most + 1):
            falls = np.flatnonzero(np.maximum.accumulate(rest) - rest > tolerance)
            if len(falls) == 0:
                return True
            rest = -rest[falls[0] :]
    return False


def _is_tone(series: np.ndarray, unit: float) -> bool:
    """A tone, even one that fades or drifts, is a sum of its values one and two lags before, at any lag."""
    moving = np.flatnonzero(abs(np.diff(series)) >= unit / 2)
    if len(moving) < FEWEST_IN_TONE:
        return False
    series = series[moving[0] + 1 : moving[-1] + 1] - np.median(series)
    lag = len(series) // 4
    latest = series[2 * lag :]
    earlier = np.stack([series[lag:-lag], series[: -2 * lag], np.ones(len(latest)), np.arange(len(latest))], axis=1)
    rule = np.linalg.lstsq(earlier, latest)[0]
    rounding = unit * np.sqrt((1 + rule[:2] @ rule[:2]) / 12)
    steps = np.arange(len(series))
    spread = (series - Polynomial.fit(steps, series, 1)(steps)).std()
    return bool((latest - earlier @ rule).std() <= min(TONE_ROUNDING * rounding, TONE_MISFIT * spread))
