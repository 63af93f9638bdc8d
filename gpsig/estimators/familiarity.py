"""How far a prediction can be trusted. Calibration speaks only for paths that are like the held-out ones."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

USUAL_QUANTILE = 0.9  # of the held-out paths' variances
VARIANCE_REACH = 0.35  # of the prior variance between paths
LENGTH_REACH = 0.45  # in the logarithm of a length
STUBS_ONE_IN = 100  # training paths, the shortest, do not show that short paths are usual
LEAST_TRUST = 1e-6  # so that classes with equal shares keep the order that the GP gives them


class Familiarity(NamedTuple):
    """What is usual among the training paths.

    Attributes:
        usual_variance: `(outputs,)`. The GP's variance at a usual path that it has not seen is below this.
        prior_variance: Its variance between paths, before it has seen any.
        shortest: The length of the shortest usual series.
    """

    usual_variance: Tensor
    prior_variance: float
    shortest: int

    @classmethod
    def learn(cls, variances: Tensor, kinds: Tensor, prior_variance: float, lengths: Tensor) -> Familiarity:
        """From held-out paths, and the lengths of all the training series.

        Args:
            variances: `(n, outputs)`, the GP's at the held-out paths, or NaN where there is no target.
            kinds: `(n, 1 or outputs)` integers. What is usual for any kind of path, such as a rare class, is usual.
            prior_variance: As in the attributes.
            lengths: Of the training series.
        """
        usual = variances.new_full(variances.shape[1:], torch.nan)
        for kind in kinds.unique():
            usual = usual.fmax(variances.where(kinds == kind, torch.nan).nanquantile(USUAL_QUANTILE, dim=0))
        shortest = int(lengths.kthvalue(1 + len(lengths) // STUBS_ONE_IN).values)
        return cls(usual.nan_to_num(prior_variance), prior_variance, shortest)

    def trust(self, variances: Tensor, lengths: Tensor) -> Tensor:
        """`(n, outputs)`: 1 for usual series, falling towards 0 as the GP's variance rises or a series is cut short."""
        excess = (variances - self.usual_variance).clamp(min=0) / (VARIANCE_REACH * self.prior_variance)
        shortfall = (self.shortest / lengths.double()).log().clamp(min=0)[:, None] / LENGTH_REACH
        return (-(excess.square() + shortfall.square()) / 2).exp().clamp(min=LEAST_TRUST)
