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
from gpsig.models import ExactPathGP, gaussian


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
        rows: `(n, width)`: where it has been observed.
        scores: `(n,)`.
        root: The Cholesky factor of their covariance.
    """

    warp: Warp
    kernel: PlanKernel
    likelihood: GaussianLikelihood
    rows: Tensor
    scores: Tensor
    root: Tensor

    def moments(self, rows: Tensor) -> Moments:
        """The `(m,)` mean and variance of the scores, without noise, at `(m, width)` rows."""
        white = gaussian.whiten(self.root, torch.cat([self.scores[:, None], self.kernel.forward(self.rows, rows)], 1))
        variance = self.kernel.forward(rows, rows, diag=True) - white[:, 1:].square().sum(0)
        return Moments(white[:, 0] @ white[:, 1:], variance.clamp(min=0))

    def told(self, rows: Tensor, scores: Tensor, noise: Tensor | float) -> Self:
        """The belief once it has also seen these scores, with this variance of noise."""
        white = gaussian.whiten(self.root, self.kernel.forward(self.rows, rows))
        unexplained = self.kernel.forward(rows, rows) - white.T @ white + (noise * torch.ones_like(scores)).diag()
        root = torch.cat([pad(self.root, (0, len(rows))), torch.cat([white.T, gaussian.cholesky(unexplained)], 1)])
        return replace(self, rows=torch.cat([self.rows, rows]), scores=torch.cat([self.scores, scores]), root=root)

    def to(self, device: torch.device) -> Self:
        """This belief if it is on `device`, and otherwise a copy there."""
        if self.rows.device == device:
            return self
        modules = {"kernel": deepcopy(self.kernel), "likelihood": deepcopy(self.likelihood)}
        parts = modules | {"rows": self.rows, "scores": self.scores, "root": self.root}
        return replace(self, **{name: part.to(device) for name, part in parts.items()})  # type: ignore[arg-type]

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


class AnalyticModel(Model):
    """Beliefs as the outputs of a model for BoTorch's analytic acquisition functions.

    Args:
        beliefs: One for each output.
        doubt: Multiplies the standard deviations.
    """

    def __init__(self, beliefs: list[Belief], doubt: float = 1.0) -> None:
        super().__init__()
        self._beliefs = beliefs
        self._doubt = doubt

    @property
    def num_outputs(self) -> int:
        return len(self._beliefs)

    def posterior(self, X: Tensor, posterior_transform: None = None) -> Moments:  # type: ignore[override]
        """`(m, 1, outputs)` moments at `(m, 1, width)` rows."""
        means, variances = zip(*(belief.moments(X[:, 0]) for belief in self._beliefs), strict=True)
        return Moments(torch.stack(means, -1)[:, None], self._doubt**2 * torch.stack(variances, -1)[:, None])
