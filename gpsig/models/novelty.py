"""How unlike the training paths a path is, as a p-value. No target plays a part, so every channel counts.

A path's views are scored for each channel in two ways: by their distance from the training paths' mean, which shows a
level or a roughness out of range, and by what is left of them once all the views have been fitted by a mixture of the
training paths, which shows a channel that no longer moves with the others. The worst of these scores is then ranked
among those that the training paths get when they are held out.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from gpsig.data.paths import RaggedPaths
from gpsig.data.relatives import Relatives
from gpsig.data.resampling import at_times
from gpsig.data.scaling import evenly_spaced, without_wild_reach
from gpsig.models.defaults import default_parts
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.options import ModelOptions
from gpsig.transforms.describing import Describing
from gpsig.views.curves import CURVE_VIEWS, QUARTERS, Curves, CurveView

LEAST_ACTIVITY = 1e-3  # of a standardised channel, under a logarithm


def activity(curves: Curves) -> Tensor:
    """The logarithm of how far a channel travels in each quarter of the path, which falls if its sensor sticks."""
    travel = pad(curves.values.diff(dim=1).abs().cumsum(1), (0, 0, 1, 0))
    edges = curves.duration * torch.linspace(0, 1, QUARTERS + 1, dtype=travel.dtype, device=travel.device)
    return (at_times(travel, curves.times, edges).diff(dim=1) + LEAST_ACTIVITY).log()


VIEWS = {
    name: CURVE_VIEWS[name]
    for name in ("quarters", "slopes", "start", "ending", "quantiles", "roughness", "size", "sampling")
}
VIEWS["activity"] = CurveView(activity, QUARTERS)
LEAST_SPREADS = dict.fromkeys(VIEWS, 0.01) | {"sampling": 0.1}  # below which a number's changes do not count
MOST_PATHS = 1000  # with which a path is compared
FOLDS = 20
RIDGE = 0.1  # of the numbers' variance
FITTED_DEVIATIONS = 3.0  # beyond which a number pulls no harder on the mixture, and so on the other channels
USUAL_ENERGY = 0.1  # added to a mean square, so that one near 0 does not magnify a small change
LEAST_SCORE_SPREAD = 0.02
SAME_KEY = 1e-9  # well above rounding
NUMBERS_AT_ONCE = 2**16


class Sensors:
    """Reads the views of each channel, standardised like training paths whose rows have a clock."""

    def __init__(self, training: RaggedPaths, row_format: RowFormat) -> None:
        options = ModelOptions(views=["last point"], length=2)
        self._features = default_parts(training, row_format, options).features

    def read(self, paths: RaggedPaths) -> Tensor:
        """`(n, numbers, channels)`, without any time."""
        standardised, describing = self._features[:-1], self._features[-1]
        assert isinstance(describing, Describing)
        chunks = paths.chunks(most_numbers=NUMBERS_AT_ONCE)
        each = []
        for chunk in chunks:
            curves = describing.see(standardised(chunk.points)).curves
            each.append(torch.cat([view.read(curves) for view in VIEWS.values()], 1))
        return chunks.join(each)


class Novelty:
    """Ranks paths among some usual ones."""

    def __init__(self, sensors: Sensors, usual: RaggedPaths, relatives: Relatives | None) -> None:
        chosen = evenly_spaced(len(usual), MOST_PATHS)
        groups = chosen if relatives is None else relatives[chosen].groups
        folds = groups.unique(return_inverse=True)[1] % FOLDS
        if int(folds.max()) < 2:
            raise ValueError("novelty needs at least three training paths that are not related to each other.")
        numbers = sensors.read(usual[chosen])
        self._sensors = sensors
        self._fit = _UsualViews(numbers)

        scores = numbers.new_empty(len(chosen), 2 * len(LEAST_SPREADS), numbers.shape[2])
        for fold in folds.unique():
            scores[folds == fold] = _UsualViews(numbers[folds != fold]).scores(numbers[folds == fold])
        self._spreads, self._means = _spreads_and_means(scores)
        # A usual path is standardised without itself too, as a new one is.
        worst = scores.new_empty(len(chosen), numbers.shape[2])
        for fold in folds.unique():
            spreads, means = _spreads_and_means(scores[folds != fold])
            worst[folds == fold] = _worst((scores[folds == fold] - means) / spreads)
        self._ranked = worst.amax(1).sort().values
        self._keys, order = _keys(numbers).sort()
        self._held_out = worst[order]

    def p_values(self, paths: RaggedPaths) -> Tensor:
        """`(n, channels)`. A path's own is the least of its channels'."""
        numbers = self._sensors.read(paths)
        worst = _worst((self._fit.scores(numbers) - self._means) / self._spreads)
        # A usual path would vouch for itself, so it keeps its held-out scores, and is ranked among the others.
        keys = _keys(numbers)
        nearest = torch.searchsorted(self._keys, keys - SAME_KEY).clamp_max(len(self._keys) - 1)
        is_usual = ((self._keys[nearest] - keys).abs() <= SAME_KEY)[:, None]
        worst = self._held_out[nearest].where(is_usual, worst)
        others = len(self._ranked) - is_usual.long()
        as_bad = others - torch.searchsorted(self._ranked, worst.contiguous())
        is_oddest = is_usual & (worst.amax(1, keepdim=True) == self._ranked[-1])
        oddest_other = self._ranked[-2].where(is_oddest, self._ranked[-1])
        # Beyond the oddest usual path, the share falls on by a factor e for each standard deviation.
        return (1 + as_bad) / (1 + others) * (oddest_other - worst).clamp_max(0).exp()


def _keys(numbers: Tensor) -> Tensor:
    """`(n,)`: a number by which each path's views can be known again."""
    flat = numbers.flatten(1).asinh()
    return flat @ torch.arange(flat.shape[1]).to(flat).square().cos()


class _UsualViews:
    """A normal distribution of `(n, numbers, channels)` views."""

    def __init__(self, numbers: Tensor) -> None:
        self._sizes = [view.numbers for view in VIEWS.values()]
        least = torch.cat([numbers.new_full((view.numbers, 1), LEAST_SPREADS[name]) for name, view in VIEWS.items()])
        numbers = without_wild_reach(numbers)
        spreads, self._means = torch.std_mean(numbers, dim=0, correction=0)
        self._spreads = spreads.hypot(least)
        self._usual = ((numbers - self._means) / self._spreads).flatten(1)
        ridge = RIDGE * self._usual.shape[1] * torch.eye(len(numbers)).to(numbers)
        self._root = torch.linalg.cholesky(self._usual @ self._usual.T + ridge)

    def scores(self, numbers: Tensor) -> Tensor:
        """`(n, 2 views, channels)`: the cube root of the mean square of each view, and of what is left of it."""
        deviations = (numbers - self._means) / self._spreads
        mixtures = torch.cholesky_solve(
            self._usual @ deviations.clamp(-FITTED_DEVIATIONS, FITTED_DEVIATIONS).flatten(1).T, self._root
        )
        left = deviations - (mixtures.T @ self._usual).view_as(deviations)
        energies = [view.square().mean(1) for each in (deviations, left) for view in each.split(self._sizes, 1)]
        return (torch.stack(energies, 1) + USUAL_ENERGY) ** (1 / 3)  # which makes a mean square about normal


def _worst(scores: Tensor) -> Tensor:
    """`(n, channels)`, from standardised scores. Of two channels that disagree, that also out of range is the worse."""
    own, left = scores.chunk(2, 1)
    return (torch.maximum(own, left) + torch.minimum(own, left).clamp_min(0)).amax(1)


def _spreads_and_means(scores: Tensor) -> tuple[Tensor, Tensor]:
    spreads, means = torch.std_mean(scores, dim=0)
    return spreads.clamp_min(LEAST_SCORE_SPREAD), means
