"""What is known of one outcome, in the form that a search reads thousands of times."""

from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ZeroMean
from torch import Tensor
from torch.nn.functional import pad

from gpsig.bo.kernel import PlanKernel, WithRounds
from gpsig.bo.warp import Warp
from gpsig.gp.conditioning import Block, Pairs, Query, SolvedRows
from gpsig.gp.priors import on_log_scale
from gpsig.models import ExactPathGP


class Forecast(NamedTuple):
    """A posterior at each row by itself."""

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
        rounds: `(n,)`: the same number from 0 for those of one round, and NaN for any that were only `told`.
        noise: The variance of a measurement in a new round.
        round_share: The part of that which a round's trials have in common.
    """

    warp: Warp
    kernel: PlanKernel
    observed: Block
    scores: Tensor
    rounds: Tensor
    noise: float
    round_share: float

    @property
    def rows(self) -> Tensor:
        return self.observed.rows

    def moments(self, rows: Tensor) -> Forecast:
        """The `(m,)` mean and variance of the scores, without noise, at `(m, width)` rows."""
        query = self._query(rows)
        return Forecast(query.mean[:, 0], query.variance().clamp(min=0))

    def told(self, rows: Tensor, scores: Tensor, noise: Tensor | float) -> Self:
        """The belief once it has also seen these scores, with this variance of noise."""
        later = self._query(rows).observe(scores[:, None], noise * torch.ones_like(scores))
        rounds = pad(self.rounds, (0, len(rows)), value=torch.nan)
        return replace(
            self, observed=_joined(self.observed, later), scores=torch.cat([self.scores, scores]), rounds=rounds
        )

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
            observed=Block(rows, root, white_residual, prior_variance),
            scores=self.scores.to(device),
            rounds=self.rounds.to(device),
        )

    def as_model(self) -> ExactPathGP:
        """A copy as a whole model, with joint posteriors. Each of its rows ends in its round, as in `WithRounds`."""
        likelihood = GaussianLikelihood(noise_constraint=on_log_scale()).to(self.rows)
        likelihood.noise = self.rows.new_tensor(self.noise * (1 - self.round_share))
        model = ExactPathGP(
            torch.column_stack([self.rows, self.rounds]),
            self.scores,
            channels=1,
            standardize=False,
            covar_module=WithRounds(deepcopy(self.kernel), self.noise * self.round_share),
            mean_module=ZeroMean(),
            likelihood=likelihood,
        )
        return model.eval()

    def _query(self, rows: Tensor) -> Query:
        # Each proposal asks about all the trials, whose pairs would otherwise be solved again.
        pairs = Pairs(self._gram, rows, None if rows.requires_grad else self._solved)
        return Query(pairs, [self.observed], prior_mean=rows.new_zeros(len(rows), 1))

    @cached_property
    def _solved(self) -> SolvedRows:
        return SolvedRows(self._gram, self.rows, self._gram_columns)

    def _gram_columns(self, positions: list[int]) -> Tensor:
        """Read back from the factor, which also holds the noise that a round shares."""
        is_shared = self.rounds[:, None] == self.rounds[positions]
        is_shared[positions, range(len(positions))] = False
        return self.observed.gram_columns(positions) - self.noise * self.round_share * is_shared.double()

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
