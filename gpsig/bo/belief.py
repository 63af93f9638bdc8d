"""What is known of one outcome, in the form that a search reads thousands of times."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from botorch.models.model import Model
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean
from torch import Tensor
from torch.nn.functional import pad

from gpsig.bo.kernel import PlanKernel
from gpsig.bo.warp import Warp
from gpsig.gp.conditioning import Block, Query
from gpsig.gp.pairs import Pairs
from gpsig.models import ExactPathGP


class Moments(NamedTuple):
    """A posterior at each row by itself, which is all that BoTorch's analytic acquisition functions read."""

    mean: Tensor
    variance: Tensor


@dataclass(frozen=True)
class Belief:
    """A GP of an outcome's scores, with a mean of 0 and fixed hyperparameters.

    A climb's step is so small that `ExactPathGP`'s checks for changed parameters would take as long as its solve.

    Attributes:
        warp: The map between the outcome and its scores.
        observed: The `(n, width)` rows at which it has been observed, and their factorised covariance.
        scores: `(n,)`: those observed.
    """

    warp: Warp
    kernel: PlanKernel
    likelihood: GaussianLikelihood
    observed: Block
    scores: Tensor

    @property
    def rows(self) -> Tensor:
        return self.observed.rows

    def moments(self, rows: Tensor) -> Moments:
        """The `(m,)` mean and variance of the scores, without noise, at `(m, width)` rows."""
        query = self._query(rows)
        return Moments(query.mean[:, 0], query.variance().clamp(min=0))

    def told(self, rows: Tensor, scores: Tensor, noise: Tensor | float) -> Self:
        """The belief once it has also seen these scores, with this variance of noise."""
        later = self._query(rows).observe(scores[:, None], noise * torch.ones_like(scores))
        return replace(self, observed=_joined(self.observed, later), scores=torch.cat([self.scores, scores]))

    def to(self, device: torch.device) -> Self:
        """This belief if it is on `device`, and otherwise a copy there."""
        if self.rows.device == device:
            return self
        block = self.observed
        parts = (block.rows, block.root, block.white_residual, block.prior_variance)
        rows, root, white_residual, prior_variance = (part.to(device) for part in parts)
        return replace(
            self,
            kernel=deepcopy(self.kernel).to(device),
            likelihood=deepcopy(self.likelihood).to(device),
            observed=Block(rows, root, white_residual, prior_variance),
            scores=self.scores.to(device),
        )

    def as_model(self) -> ExactPathGP:
        """A copy as a whole model, with joint posteriors. Every score has the likelihood's noise."""
        model = ExactPathGP(
            self.rows,
            self.scores,
            channels=1,
            standardize=False,
            covar_module=deepcopy(self.kernel),
            mean_module=ZeroMean(),
            likelihood=deepcopy(self.likelihood),
        )
        return model.eval()

    def _query(self, rows: Tensor) -> Query:
        return Query(Pairs(self._gram, rows), [self.observed], prior_mean=rows.new_zeros(len(rows), 1))

    def _gram(self, rows: Tensor, others: Tensor | None = None, *, diag: bool = False) -> Tensor:
        return self.kernel.forward(rows, rows if others is None else others, diag=diag)


def _joined(first: Block, later: Block) -> Block:
    """Two blocks as one, since a query calls the kernel once for each, and calls are what a climb's time goes on."""
    (projection,) = later.projections
    upper = pad(first.root, (0, len(later.rows)))
    lower = torch.cat([projection.T, later.root], 1)
    return Block(
        rows=torch.cat([first.rows, later.rows]),
        root=torch.cat([upper, lower]),
        white_residual=torch.cat([first.white_residual, later.white_residual]),
        prior_variance=torch.cat([first.prior_variance, later.prior_variance]),
    )


class AnalyticModel(Model):
    """Beliefs as the outputs of a model for BoTorch's analytic acquisition functions.

    Args:
        beliefs: One for each output.
        std_factor: Multiplies the standard deviations.
    """

    def __init__(self, beliefs: list[Belief], std_factor: float = 1.0) -> None:
        super().__init__()
        self._beliefs = beliefs
        self._std_factor = std_factor

    @property
    def num_outputs(self) -> int:
        return len(self._beliefs)

    def posterior(self, X: Tensor, posterior_transform: None = None) -> Moments:  # type: ignore[override]
        """`(m, 1, outputs)` moments at `(m, 1, width)` rows."""
        means, variances = zip(*(belief.moments(X[:, 0]) for belief in self._beliefs), strict=True)
        return Moments(torch.stack(means, -1)[:, None], self._std_factor**2 * torch.stack(variances, -1)[:, None])
