"""The Hurst exponent by maximum likelihood."""

from __future__ import annotations

import math
import warnings
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from gpsig.data.series import read_series
from gpsig.data.typing import Numbers
from gpsig.processes.covariance import near_one, scaled_deviations
from gpsig.processes.misfits import Misfit, find_misfit, find_pattern
from gpsig.processes.noise_likelihoods import LOWEST_HURST, Cost, HurstFit, exact_cost, fit_hurst, whittle_cost

Kind: TypeAlias = Literal["noise", "motion"]

SHORTEST = 16
EXACT_LIMIT = 4096  # the exact likelihood takes quadratic time
CURVATURE_STEP = LOWEST_HURST / 2  # so that H stays between 0 and 1
SMOOTHEST_MIMIC = 0.35  # noise with a slow pattern passes for a motion, but only for one as rough as this
DECISIVE_LEAD = math.log(50)  # the log-likelihood by which motion must beat noise
ROUGHEST_MOTION = 0.05  # when the kind is unknown: as H falls to 0, motion turns into white noise
LINE_ROUNDING = 16  # units in the last place by which a straight line's increments may differ

# For an estimate at either end of H's range, by kind.
CURES_IF_SMOOTH = {"motion": "Remove its trend, or difference it", "noise": "Try kind='motion'"}
CURES_IF_ROUGH = {"motion": "Try kind='noise'", "noise": "It may have been differenced once too often"}


class _HurstAndError(NamedTuple):
    hurst: float
    standard_error: float


class HurstEstimate(_HurstAndError):
    """What `estimate_hurst` returns: the pair `(hurst, standard_error)`, which also knows the model it belongs to.

    Attributes:
        hurst: The most likely H, between 0 and 1.
        standard_error: Its standard error, or infinity if the likelihood has no peak.
        kind: `"noise"` or `"motion"`.

    Examples:
        >>> import numpy as np
        >>> from gpsig.processes import estimate_hurst
        >>> estimate = estimate_hurst(np.random.default_rng(0).normal(size=500))
        >>> hurst, standard_error = estimate
        >>> estimate.kind, abs(hurst - 0.5) < 3 * standard_error
        ('noise', True)
    """

    kind: Kind

    def __repr__(self) -> str:
        return f"HurstEstimate(hurst={self.hurst:.4f}, standard_error={self.standard_error:.4f}, kind={self.kind!r})"


def estimate_hurst(series: Numbers, *, kind: Kind | None = None, check: bool = True) -> HurstEstimate:
    """Estimate the Hurst exponent H of an evenly spaced series by likelihood.

    Fractional Gaussian noise has the autocorrelation `(|k + 1|²ᴴ − 2|k|²ᴴ + |k − 1|²ᴴ) / 2` at lag k. Its mean, or
    the drift of the motion, and its variance are unknown. Up to 4,096 values the likelihood is exact, and restricted
    so that the unknown mean does not bias H. Beyond that it is the debiased Whittle approximation. The standard error
    comes from the likelihood's curvature. Both hold only if the model is right, so a series with a spike, a cycle,
    a trend, or another roughness at other scales is refused.

    Args:
        series: `(n,)` finite numbers, at least 16 and not all equal: a list, an array, a Series or a tensor. An index
            of times must be sorted.
        kind: `"noise"` for a stationary series, modelled as fractional Gaussian noise, or `"motion"` for a path whose
            increments are such noise. By default the series is noise unless motion is 50 times as likely, with a
            warning if motion is ahead by less. Say which if you know: a short, rough motion looks like noise.
        check: Test the model's fit. Without the test, any series gets the likeliest H, which may mean nothing.

    Returns:
        `(hurst, standard_error)`, with the model that was used as `.kind`.

    Raises:
        ValueError: If the series is too short, has a missing value, is constant or a straight line, or does not fit
            the model. The message says what was found.

    Examples:
        >>> import numpy as np
        >>> from gpsig import FractionalBrownianKernel
        >>> from gpsig.processes import estimate_hurst, sample
        >>> path = sample(FractionalBrownianKernel(0.3), np.arange(1000), seed=0)
        >>> estimate = estimate_hurst(path)
        >>> estimate.kind, round(estimate.hurst, 1), round(estimate.standard_error, 2)
        ('motion', 0.3, 0.02)
    """
    if kind not in ("noise", "motion", None):
        raise ValueError(f"kind must be 'noise', 'motion' or None, got {kind!r}.")
    values = read_series(series)
    deviations = scaled_deviations(values, shortest=SHORTEST)
    is_kind_given = kind is not None
    if kind is None:
        kind = _likelier_kind(_exact_part(deviations))
    if kind == "motion":
        _refuse_straight_line(values)
        increments = np.diff(deviations)
        noise = increments - increments.mean()
    else:
        noise = deviations

    cost = exact_cost(noise, unknown_mean=True) if len(noise) <= EXACT_LIMIT else whittle_cost(noise)
    fit = fit_hurst(cost)
    if check:
        if kind == "motion" and not is_kind_given and fit.hurst < SMOOTHEST_MIMIC:
            _refuse(_pattern_in_noise(_exact_part(deviations)), "noise")
        # A very rough motion that was taken for noise seems to have a trend.
        _refuse(find_misfit(noise, fit), kind, may_be_motion=kind == "noise" and not is_kind_given)
    if fit.is_at_end:
        warnings.warn(
            f"As fractional {kind}, the series is likeliest at the end of H's range, so the standard error means "
            f"little. {(CURES_IF_SMOOTH if fit.is_too_smooth else CURES_IF_ROUGH)[kind]}.",
            stacklevel=2,
        )
    estimate = HurstEstimate(fit.hurst, _standard_error(cost, fit))
    estimate.kind = kind
    return estimate


def _exact_part(values: np.ndarray) -> np.ndarray:
    """As much of the series as the exact likelihood can take. It must not be constant, so it has the first move."""
    first_move = np.flatnonzero(np.diff(values))[0]
    latest_start = max(0, len(values) - EXACT_LIMIT)
    start = min(first_move, latest_start)
    return values[start : start + EXACT_LIMIT]


def _likelier_kind(part: np.ndarray) -> Kind:
    # Both costs are of the density of the differences, so they can be compared.
    noise = fit_hurst(exact_cost(part - part.mean(), unknown_mean=True))
    motion = fit_hurst(exact_cost(np.diff(part), unknown_mean=False), lowest=ROUGHEST_MOTION)
    lead_of_motion = noise.cost - motion.cost
    if lead_of_motion > DECISIVE_LEAD:
        return "motion"
    if lead_of_motion > 0:
        warnings.warn(
            f"The series could be fractional noise with H = {noise.hurst:.2f} or fractional Brownian motion with "
            f"H = {motion.hurst:.2f}, and is read as noise. Pass kind='noise' or kind='motion'.",
            stacklevel=3,
        )
    return "noise"


def _pattern_in_noise(part: np.ndarray) -> Misfit | None:
    """A cycle or a trend with which noise is far likelier than motion with a drift."""
    increments = np.diff(part)
    motion = fit_hurst(exact_cost(increments, unknown_mean=False, patterns=[np.ones_like(increments)]), ROUGHEST_MOTION)
    return find_pattern(part, fit_hurst(exact_cost(part, unknown_mean=True)), motion.cost)


def _refuse(misfit: Misfit | None, kind: Kind, may_be_motion: bool = False) -> None:
    if misfit is not None:
        other_kind = "If it is a path, pass kind='motion'. " if may_be_motion else ""
        raise ValueError(
            f"The series is not fractional {kind}, and H would mislead: it has {misfit.finding}. "
            f"{other_kind}To fit it as it is, pass check=False."
        )


def _refuse_straight_line(values: np.ndarray) -> None:
    """Rounding is in proportion to the values as they were given, and not to their deviations."""
    scaled = near_one(values)
    last_place = np.spacing(np.abs(scaled).max())
    if np.ptp(np.diff(scaled)) <= LINE_ROUNDING * last_place:
        raise ValueError("The series is a straight line: its increments are constant, so it has no roughness.")


def _standard_error(cost: Cost, fit: HurstFit) -> float:
    below = cost(fit.hurst - CURVATURE_STEP)
    above = cost(fit.hurst + CURVATURE_STEP)
    curvature = (below - 2 * fit.cost + above) / CURVATURE_STEP**2
    return 1 / math.sqrt(curvature) if curvature > 0 else math.inf
