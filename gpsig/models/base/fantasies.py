"""Conditioning on further observations, real or imagined, without solving any earlier pair again."""

from __future__ import annotations

from typing import Self

import torch
from botorch import settings
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import GPyTorchPosterior
from botorch.sampling import MCSampler
from torch import Tensor

from gpsig.data.arrays import as_numbers
from gpsig.data.ids import Ids
from gpsig.data.targets import align_targets, check_finite_targets
from gpsig.data.typing import CovariatesLike, Numbers, PathsLike
from gpsig.models.base.posterior import AnyQuery, Cache, Factorised, PathGP
from gpsig.models.base.subsets import OutputSubset


class ConditionablePathGP(PathGP, FantasizeMixin):  # type: ignore[misc]
    """A model whose posterior is a list of blocks, to which each conditioning adds one."""

    def condition_on_observations(  # type: ignore[override]
        self, X: PathsLike, Y: Numbers, noise: Numbers | None = None, *, covariates: CovariatesLike | None = None
    ) -> Self:
        """A new model that has also seen these observations, with the same hyperparameters. It needs Gaussian noise.

        Args:
            X: `q` paths, or `(..., q, width)` packed rows.
            Y: Their targets, `(..., q, outputs)` or, for one output, `(q,)`. pandas objects are matched to the paths
                by id, and a table's columns to the training targets' by name. Of several outputs, any may be missing.
            noise: The variance of each observation's noise in the targets' units, given like `Y`, or one for all. By
                default, the likelihood's.
            covariates: Those of the paths, unless `X` holds the rows that the model's `pack` makes.

        Returns:
            The conditioned model, whose `batch_shape` takes in that of `Y`. This one's predictions do not change.

        Raises:
            ValueError: If `Y` or `noise` has the wrong shape or an invalid value, or the noise is not Gaussian.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0])
            >>> told = model.condition_on_observations([[0, 3, 0]], [40.0], noise=[1e-6])
            >>> round(told.predict([[0, 3, 0]])[0].item(), 2)
            40.0
        """
        rows, ids = self._read_rows(X, covariates)
        return self._told(rows, ids, Y, noise, transform_targets=hasattr(self, "outcome_transform"))

    def get_fantasy_model(self, inputs: PathsLike, targets: Tensor, noise: Tensor | None = None) -> Self:
        """GPyTorch's name for `condition_on_observations`, with no output axis for a single output.

        Args:
            inputs: `q` paths, or `(..., q, width)` packed rows.
            targets: `(..., q)`, or `(..., q, outputs)` for several outputs.
            noise: Their noise variances, shaped likewise.

        Returns:
            The conditioned model.

        Examples:
            >>> import torch
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0])
            >>> model.get_fantasy_model([[0, 3, 0]], torch.tensor([40.0])).train_targets.tolist()
            [10.0, 20.0, 40.0]
        """
        if noise is not None:
            noise = self._with_output_axis(noise)
        rows, ids = self._read_rows(inputs)
        # As in BoTorch's own models, these targets have been through any outcome transform.
        return self._told(rows, ids, self._with_output_axis(targets), noise, transform_targets=False)

    def fantasize(  # type: ignore[override]
        self,
        X: Tensor,
        sampler: MCSampler,
        observation_noise: Tensor | None = None,
        *,
        propagate_grads: bool = False,
        evaluation_mask: Tensor | None = None,
    ) -> Self:
        """A batch of models, each conditioned on one draw of the observations at `X`.

        Args:
            X: `(..., q, width)` packed rows.
            sampler: Draws the observations.
            observation_noise: `(..., q, outputs)` noise variances. By default, the likelihood's.
            propagate_grads: Whether gradients flow back to the training data too. They always do to `X`.
            evaluation_mask: `(q, outputs)`, False for outputs that are not to be observed.

        Returns:
            A model whose `batch_shape` is the sampler's sample shape, followed by that of `X`.

        Examples:
            >>> import gpsig, torch
            >>> from botorch.sampling import SobolQMCNormalSampler
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0])
            >>> model.fantasize(gpsig.pack([[0, 3, 0]]), SobolQMCNormalSampler(torch.Size([8]))).batch_shape
            torch.Size([8])
        """
        if X.shape[-2] == 0:
            return self
        self._leave_training_mode()
        rows, ids = self._read_rows(X)
        variances = None if observation_noise is None else self._read_new_noise(observation_noise, rows, ids)
        with settings.propagate_grads(propagate_grads):
            factorised = self._factorised()
        query = self._query(self._like_training_rows(rows), factorised)
        observed = self._with_noise(self._distribution(query), True if variances is None else variances)
        targets = sampler(GPyTorchPosterior(observed))
        if evaluation_mask is not None:
            targets = self._read_new_targets(targets.where(evaluation_mask.to(rows.device), torch.nan), rows, ids)
        return self._conditioned(factorised, query, rows, targets, variances)

    def subset_output(self, idcs: list[int]) -> Model:
        """A BoTorch model of some of the outputs, whose posterior is this one's for them. It is a copy.

        Args:
            idcs: The outputs' positions.

        Returns:
            A model with `posterior`, `condition_on_observations` and `fantasize`. It cannot be fitted.

        Raises:
            ValueError: If a position is not that of an output, or is given twice.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [[10.0, 1.0], [20.0, 2.0]])
            >>> model.subset_output([1]).posterior([[0, 1, 2]]).mean.round().tolist()
            [[1.0]]
        """
        every = range(self.num_outputs)
        chosen = [every[index] for index in idcs if -len(every) <= index < len(every)]
        if not chosen or len(set(chosen)) != len(idcs):
            raise ValueError(f"idcs must be different positions among the model's {len(every)} outputs, got {idcs}.")
        model = self._copy()
        model.prediction_strategy = self.prediction_strategy
        return model if chosen == list(every) else OutputSubset(model, chosen)

    def _remember(self, rows: Tensor, targets: Tensor, variances: Tensor | None) -> None:
        """Keep new observations, and any noise that they came with, so that `_factorise` would include them."""
        raise NotImplementedError

    def _told(self, rows: Tensor, ids: Ids, given: Numbers, noise: Numbers | None, *, transform_targets: bool) -> Self:
        self._leave_training_mode()
        transformed_rows = self._like_training_rows(rows)
        targets = self._read_new_targets(given, rows, ids)
        if transform_targets:
            targets, _ = self.outcome_transform(targets, X=transformed_rows)
        variances = None if noise is None else self._read_new_noise(noise, rows, ids)
        factorised = self._factorised()
        return self._conditioned(factorised, self._query(transformed_rows, factorised), rows, targets, variances)

    def _read_new_targets(self, given: Numbers, rows: Tensor, ids: Ids) -> Tensor:
        """`(..., q, outputs)`."""
        table, _ = align_targets(given, ids, self.target_names)
        values = as_numbers(table, "Y").to(rows)
        targets = values[:, None] if values.ndim == 1 else values
        expected = (rows.shape[-2], self.num_outputs)
        if targets.shape[-2:] != expected:
            raise ValueError(f"Y must end in shape {expected}, for the paths and outputs, got {tuple(values.shape)}.")
        check_finite_targets(targets, ids, allow_missing=self.output_covariance is not None)
        return targets

    def _read_new_noise(self, given: Numbers, rows: Tensor, ids: Ids) -> Tensor:
        """`(..., q, outputs)`."""
        if self.num_outputs > 1 and self.output_covariance is None:
            raise ValueError(
                "These outputs share the noise of the likelihood that the model was given, so they take no other. "
                "Make the model without likelihood=."
            )
        table, _ = align_targets(given, ids, self.target_names, what="variances")
        values = as_numbers(table, "noise").to(rows)
        noise = values.reshape(-1, 1) if values.ndim < 2 and (self.num_outputs == 1 or values.ndim == 0) else values
        expected = (rows.shape[-2], self.num_outputs)
        if noise.shape[-2:] not in (expected, (1, self.num_outputs), (1, 1)):
            raise ValueError(f"noise must end in shape {expected}, like Y, got {tuple(values.shape)}.")
        is_invalid = ~(noise.isfinite() & (noise >= 0))
        if is_invalid.any():
            name = ids.name(int(is_invalid.nonzero()[0, -2]))
            raise ValueError(f"The noise of path {name} is missing, infinite or negative. Give a variance.")
        return noise.expand(*noise.shape[:-2], *expected)

    def _noise_of(self, variances: Tensor | None) -> Tensor:
        """The standardised noise of observations, as `observe` takes it.

        Args:
            variances: `(..., q, outputs)`, in the targets' units. None, or NaN for a path, means the likelihood's.
        """
        # This also refuses a likelihood that is not Gaussian.
        usual = self._standardised_noise()
        if variances is None:
            return usual
        is_usual = variances.isnan()
        standardised = variances.where(~is_usual, 0) / self.target_scale**2
        if self.output_covariance is None:
            return usual.where(is_usual[..., 0], standardised[..., 0])
        return usual.where(is_usual[..., None], standardised.diag_embed())

    def _conditioned(
        self, factorised: Factorised, query: AnyQuery, rows: Tensor, targets: Tensor, variances: Tensor | None
    ) -> Self:
        new_block = query.observe(self._standardised(targets), self._noise_of(variances))
        model = self._copy()
        # A model's batch shape is read from its targets.
        shapes = (part.shape[:-2] for part in (rows, targets, variances) if part is not None)
        model._remember(rows, targets.expand(*torch.broadcast_shapes(*shapes), -1, -1), variances)
        if self._parameters_are_constants:
            follows_data = torch.is_grad_enabled() and (factorised.follows_data or not self._data_needs_gradient())
            extended = factorised._replace(blocks=[*factorised.blocks, new_block], follows_data=follows_data)
            model.prediction_strategy = Cache(model._fingerprint().kept(), extended)
        return model
