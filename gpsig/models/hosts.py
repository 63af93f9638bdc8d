"""What only BoTorch asks of a model: its transforms, which are attributes that a user may set, and subsets."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import Likelihood
from torch import Tensor

from gpsig.data.typing import PathsLike

if TYPE_CHECKING:
    from gpsig.models.base import PathGP


def like_training_rows(model: PathGP, rows: Tensor) -> Tensor:
    """The rows after any `input_transform`."""
    return model.input_transform.preprocess_transform(rows) if hasattr(model, "input_transform") else rows


def untransformed(
    model: PathGP, distribution: MultivariateNormal, inputs: PathsLike | None = None, chosen: list[int] | None = None
) -> Posterior:
    """The posterior, from the distribution of the `chosen` outputs after any `outcome_transform`."""
    posterior = GPyTorchPosterior(distribution)
    if not hasattr(model, "outcome_transform"):
        return posterior
    transform = model.outcome_transform if chosen is None else model.outcome_transform.subset_output(chosen)
    return transform.untransform_posterior(posterior, X=inputs if isinstance(inputs, Tensor) else None)


def subset_of(model: PathGP, idcs: list[int]) -> Model:
    """As `PathGP.subset_output`."""
    every = range(model.num_outputs)
    chosen = [every[index] for index in idcs if -len(every) <= index < len(every)]
    if not chosen or len(set(chosen)) != len(idcs):
        raise ValueError(f"idcs must be different positions among the model's {len(every)} outputs, got {idcs}.")
    whole = model._copy()
    whole.prediction_strategy = model.prediction_strategy
    return whole if chosen == list(every) else OutputSubset(whole, chosen)


class OutputSubset(Model, FantasizeMixin):
    """A BoTorch model of some outputs. It keeps the whole model, since the other outputs' targets inform these.

    Args:
        whole: The model of all the outputs.
        outputs: The positions of those to keep.
    """

    def __init__(self, whole: PathGP, outputs: list[int]) -> None:
        super().__init__()
        self.whole = whole
        self.outputs = outputs
        self.training = whole.training

    @property
    def num_outputs(self) -> int:
        return len(self.outputs)

    @property
    def batch_shape(self) -> torch.Size:
        return self.whole.batch_shape

    @property
    def likelihood(self) -> Likelihood:
        """That of the whole model."""
        return self.whole.likelihood

    def posterior(  # type: ignore[override]
        self,
        X: PathsLike,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
    ) -> Posterior:
        """As the whole model's, for these outputs."""
        chosen = [self.outputs[index] for index in output_indices] if output_indices else self.outputs
        if isinstance(observation_noise, Tensor):
            observation_noise = self._for_all_outputs(observation_noise)
        return self.whole.posterior(X, chosen, observation_noise, posterior_transform)

    def condition_on_observations(  # type: ignore[override]
        self, X: Tensor, Y: Tensor, noise: Tensor | None = None
    ) -> Self:
        """A new model that has also seen these `(..., q, outputs)` targets, and nothing more of the other outputs."""
        if Y.shape[-1] != self.num_outputs:
            raise ValueError(f"Y must have a last axis for the {self.num_outputs} outputs, got shape {tuple(Y.shape)}.")
        targets = self._for_all_outputs(Y)
        # Outputs that share one noise are independent, so whatever the others are told has no effect on these.
        if self.whole.output_covariance is not None:
            others = [output for output in range(self.whole.num_outputs) if output not in self.outputs]
            targets[..., others] = torch.nan
        variances = None if noise is None else self._for_all_outputs(noise)
        told = self.whole.condition_on_observations(X, targets, noise=variances)
        return type(self)(told, self.outputs)

    def subset_output(self, idcs: list[int]) -> Model:
        """Some of these outputs in turn."""
        return self.whole.subset_output([self.outputs[index] for index in idcs])

    def _for_all_outputs(self, values: Tensor) -> Tensor:
        """Values for these outputs, with copies of the first for the others."""
        values = values.expand(*values.shape[:-1], self.num_outputs)
        columns = [self.outputs.index(each) if each in self.outputs else 0 for each in range(self.whole.num_outputs)]
        return values[..., columns]
