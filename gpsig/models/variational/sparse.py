"""The posterior of a GP that inducing paths summarise. Training works on this class, and `model.py` completes it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Self

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.models import ApproximateGP
from torch import Tensor, nn

from gpsig.data.typing import CovariatesLike, PathsLike
from gpsig.gp.covariances import Covariance, Deferred, deferred
from gpsig.gp.gaussian import whiten
from gpsig.gp.likelihoods.classes import POINTS_AT_ONCE
from gpsig.gp.pairs import Gram
from gpsig.models.base.fantasies import ConditionablePathGP
from gpsig.models.base.posterior import Factorised
from gpsig.models.base.saving import StorablePathGP
from gpsig.models.inputs.rows import Inputs, joined
from gpsig.models.records import Layout, layout_of
from gpsig.models.variational.blocks import InducingBlock, JointInducingBlock, inducing_block
from gpsig.models.variational.inducing import InducingOptions
from gpsig.models.variational.posterior import InducingPosterior


class Observations(NamedTuple):
    """What one conditioning added. `variances` are NaN if it had the likelihood's noise."""

    rows: Tensor
    targets: Tensor
    variances: Tensor


class Marginals(NamedTuple):
    """The posterior at `n` rows, of standardised outputs that are also divided by any signal's standard deviation.

    Attributes:
        projection: `(..., inducing, n)`, on the whitened inducing values.
        mean: `(..., n, outputs)`.
        covariance: Computes `(..., 1 or outputs, n, n)`.
        variance: Computes its diagonal alone.
    """

    projection: Tensor
    mean: Tensor
    covariance: Deferred
    variance: Deferred


class SparseGP(ConditionablePathGP, StorablePathGP, ApproximateGP):  # type: ignore[misc]
    """A GP whose posterior goes through the function's values at inducing paths.

    Attributes:
        variational_strategy: The inducing paths, and the distribution of the function at them.
        features: The map from paths to the standardised paths among which the inducing ones live.
        classes: The labels in the order of the outputs, or None for real targets.
        groups: The given groups as integers from 0, on the CPU, or None.
    """

    variational_strategy: InducingPosterior
    features: nn.Sequential
    classes: list[Hashable] | None
    groups: Tensor | None
    _inducing_options: InducingOptions
    _training: Inputs
    _observations: list[Observations]

    def __call__(
        self, inputs: PathsLike, prior: bool = False, *, covariates: CovariatesLike | None = None
    ) -> MultivariateNormal:
        """The joint distribution of the latent functions.

        Args:
            inputs: `n` paths, or `(..., n, width)` packed rows. Gradients flow back to tensors.
            prior: Whether to give the prior, and not the posterior.
            covariates: Those of the paths, unless `inputs` holds the rows that the model's `pack` makes.

        Returns:
            A normal distribution over `(..., n)` values, or `(..., n, outputs)` for several outputs or classes.

        Examples:
            >>> from gpsig.models import VariationalPathGP
            >>> paths = [[0, 1, 2], [0, -1, -2]]
            >>> model = VariationalPathGP(paths, [10.0, 20.0]).fit_posterior(verbose=False)
            >>> model(paths, prior=True).mean.tolist()
            [15.0, 15.0]
            >>> model(paths).mean.round().tolist()
            [10.0, 20.0]
        """
        rows, _ = self._read_rows(inputs, covariates)
        return self.forward(rows) if prior else self._latent(rows)

    @property
    def train_inputs(self) -> tuple[Tensor]:
        """The `(n, width)` packed training rows, in a tuple. Paths of unequal length are padded on each request.

        Raises:
            MemoryError: If the rows would not fit. The model itself never needs them.

        Examples:
            >>> from gpsig.models import VariationalPathGP
            >>> VariationalPathGP([[0, 1], [0, -1, -2]], [1.0, -1.0]).train_inputs[0].tolist()
            [[0.0, 1.0, 1.0], [0.0, -1.0, -2.0]]
        """
        return (self._training.rows(),)

    @property
    def batch_shape(self) -> torch.Size:
        """The shape of the batch of models that this one stands for. It is empty except for fantasies.

        Examples:
            >>> from gpsig.models import VariationalPathGP
            >>> VariationalPathGP([[0, 1], [0, -1]], [1.0, -1.0]).batch_shape
            torch.Size([])
        """
        return torch.broadcast_shapes(*(added.targets.shape[:-2] for added in self._observations))

    def _entries_per_path(self) -> int:
        outputs, inducing = self.variational_strategy.mean.shape
        return outputs * max(inducing, POINTS_AT_ONCE)

    def _embedded(self, rows: Tensor) -> Tensor:
        points, covariates = self._format.split(rows)
        with self._constant_if_predicting(self.features):
            return joined(self.features(points), covariates)

    def _inducing_block(self) -> InducingBlock:
        """One for training, which holds the posterior's own root and so follows its steps."""
        posterior = self.variational_strategy
        return inducing_block(self._gram, posterior.inducing_points, posterior.mean, posterior.root)

    def _factorise(self, gram: Gram) -> list[Any]:
        posterior = self.variational_strategy
        inducing = inducing_block(gram, posterior.inducing_points, posterior.mean, posterior.root.clone())
        signal = self._signal()
        blocks: list[Any] = [inducing if signal is None else JointInducingBlock(inducing, signal)]
        for added in self._observations:
            query = self._query(added.rows, Factorised(gram, blocks))
            blocks.append(query.observe(self._standardised(added.targets), self._noise_of(added.variances)))
        return blocks

    def _marginals(
        self, rows: Tensor, inducing: InducingBlock, gram: Gram, signal_std: Tensor | None = None
    ) -> Marginals:
        embedded = self._embedded(rows)
        projection = whiten(inducing.root, gram(inducing.rows, embedded))
        prior_mean = self._prior_mean(rows) if signal_std is None else self._prior_mean(rows) / signal_std
        mean = prior_mean + projection.mT @ inducing.white_residual

        # The variance has two parts: what the inducing values leave open, and what is not known about those.
        inducing_root = deferred(lambda: inducing.covariance_root(projection))

        def covariance() -> Tensor:
            left_open = gram(embedded) - projection.mT @ projection
            return left_open[..., None, :, :] + inducing_root().mT @ inducing_root()

        def variance() -> Tensor:
            left_open = gram(embedded, diag=True) - projection.square().sum(-2)
            return left_open[..., None, :] + inducing_root().square().sum(-2)

        return Marginals(projection, mean, covariance, variance)

    def _latent(self, rows: Tensor) -> MultivariateNormal:
        factorised = self._factorised()
        if self._observations or self.output_covariance is not None:
            return self._distribution(self._query(rows, factorised))
        # The copy is read later, when the caller's own rows may have been overwritten.
        marginals = self._marginals(rows.clone(), factorised.blocks[0], factorised.gram)
        layout = (self.target_scale.clone(), marginals.mean.shape[:-1])
        return self._in_target_units(marginals.mean, Covariance(marginals.covariance, marginals.variance, *layout))

    def _training_inputs(self) -> Inputs:
        return self._training

    def _observed_data(self) -> list[Tensor]:
        return [tensor for added in self._observations for tensor in added]

    def _held_data(self) -> list[object]:
        return [self._training, self.train_targets, self._observations]

    def _observed_pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [] if self.batch_shape else [(added.rows, added.targets) for added in self._observations]

    def _layout(self) -> Layout:
        return layout_of(self._format, self._options, self.target_names, self.classes)

    def _remember(self, rows: Tensor, targets: Tensor, variances: Tensor | None) -> None:
        if variances is None:
            variances = targets.new_full(targets.shape[-2:], torch.nan)
        added = Observations(rows.clone(), targets.clone(), variances.clone())
        # The list is shared with the model that was conditioned, so it is replaced and not extended.
        self._observations = [*self._observations, added]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "input_transform":
            raise ValueError(
                "A variational model cannot take an input_transform, since its inducing paths were started without "
                "it. Pass transform= when you make the model, or use ExactPathGP."
            )
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> Self:  # type: ignore[override]
        super()._apply(fn)  # first, since it may refuse
        self._training = self._format.moved_inputs(self._training, self._training.map(fn))
        self.train_targets = fn(self.train_targets)
        self._observations = [
            Observations(self._format.moved(rows, fn(rows)), fn(targets), fn(variances))
            for rows, targets, variances in self._observations
        ]
        return self
