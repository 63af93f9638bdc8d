"""The rising map from an outcome to the scores that its GP describes, and back."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

WIDEST_RATIO = 10.0  # between one shortfall and the next
CONVERGING_FRACTION = 0.25  # of the trials: among the best, a wide ratio is convergence and not a penalty
LARGEST_LOG_SHORTFALL = 300  # its square is still finite


def shortfalls(values: Tensor) -> Tensor:
    """How far each value lies below the best, in no unit, with any wide gap between them narrowed.

    A penalty of -1e9 among results near 1 would otherwise make those results all look alike.
    """
    # Halving first keeps the difference of two huge values finite.
    distinct, positions = (values.max() / 2 - values / 2).unique(return_inverse=True)
    last_kept = max(1, int(CONVERGING_FRACTION * len(distinct)))
    kept = distinct[: last_kept + 1] / distinct[last_kept]
    log_ratios = distinct[last_kept:].log().diff().clamp(max=math.log(WIDEST_RATIO))
    narrowed = log_ratios.cumsum(0).clamp(max=LARGEST_LOG_SHORTFALL).exp()
    each = torch.cat([kept, narrowed])[positions]
    return each / each.std()


@dataclass(frozen=True)
class Warp:
    """`score = sign * -log(1 + shortfall / knee) / spread - offset`, continued as a straight line past the best value.

    Attributes:
        sign: 1 if high values are the good ones, and -1 if low ones are.
        values: `(distinct,)`: the values seen, times `sign`, in rising order.
        shortfalls: Theirs. Those of other values are interpolated.
    """

    sign: int
    values: Tensor
    shortfalls: Tensor
    knee: float
    spread: float
    offset: float

    def scores(self, values: Tensor) -> Tensor:
        ratios = _on_lines(self.sign * values, self.values, self.shortfalls) / self.knee
        logarithms = ratios.clamp(min=0).log1p() + ratios.clamp(max=0)
        return -self.sign * logarithms / self.spread - self.offset

    def undo(self, scores: Tensor) -> Tensor:
        logarithms = -self.sign * (scores + self.offset) * self.spread
        ratios = logarithms.clamp(min=0).expm1() + logarithms.clamp(max=0)
        return self.sign * _on_lines(-self.knee * ratios, -self.shortfalls, self.values)


def knots(values: Tensor) -> tuple[Tensor, Tensor]:
    """Some of the values in rising order, and their shortfalls. Those all differ."""
    ordered, order = values.sort()
    ordered_shortfalls = shortfalls(values)[order]
    is_kept = ordered_shortfalls.diff(append=values.new_tensor([-1])) < 0
    return ordered[is_kept], ordered_shortfalls[is_kept]


def _on_lines(x: Tensor, known_x: Tensor, known_y: Tensor) -> Tensor:
    """Join the known points, whose x rises, by straight lines, and continue the first and the last."""
    known_x = known_x.to(x)
    known_y = known_y.to(x)
    after = torch.searchsorted(known_x, x.detach().contiguous()).clamp(1, len(known_x) - 1)
    before = after - 1
    part = (x - known_x[before]) / (known_x[after] - known_x[before])
    return known_y[before] + part * (known_y[after] - known_y[before])
