"""The exact posterior, from the training data that a model holds. `model.py` completes the class."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable
from typing import Any, Self

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.models import ExactGP
from torch import Tensor

from gpsig.data.ends import without_marks
from gpsig.data.ragged import RaggedPaths
from gpsig.data.relatives import Relatives, find_relatives
from gpsig.data.typing import CovariatesLike, PathsLike
from gpsig.gp.gaussian import LeaveOneOut
from gpsig.gp.pairs import Gram, SolvedRows
from gpsig.models.base.fantasies import ConditionablePathGP
from gpsig.models.base.posterior import Factorised
from gpsig.models.base.saving import StorablePathGP
from gpsig.models.exact.footprints import PREDICTING, require_room
from gpsig.models.exact.windows import follow_stored_term
from gpsig.models.inputs.rows import Inputs
from gpsig.views.standardised import StandardisedViews


class ExactPosterior(ConditionablePathGP, StorablePathGP, ExactGP):  # type: ignore[misc]
    """A GP that keeps its observations, and factorises their whole covariance."""

    train_inputs: tuple[Tensor]
    groups: Tensor | None
    # `(..., n, outputs)` variances that came with conditioning, and NaN for paths that have the likelihood's.
    _told_noise: Tensor | None = None
    _gaps: Tensor | None = None  # `(count, 3)`: the path, the step and the channel of each value that was filled in

    def __call__(self, inputs: PathsLike, *, covariates: CovariatesLike | None = None) -> MultivariateNormal:
        """The joint distribution of the function: the prior in training mode, and otherwise the posterior.

        Args:
            inputs: `n` paths, or `(..., n, width)` packed rows. Gradients flow back to tensors.
            covariates: Those of the paths, unless `inputs` holds the rows that the model's `pack` makes.

        Returns:
            A normal distribution over `(..., n)` values, or `(..., n, outputs)` for several outputs.

        Raises:
            RuntimeError: In training mode, for anything but the training paths.

        Examples:
            >>> import torch
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1], [0, -1]], [1.0, -1.0]).eval()
            >>> path = torch.tensor([0.0, 0.2], requires_grad=True)
            >>> model([path]).mean.sum().backward()
            >>> bool(path.grad[-1] > 0)  # a higher end would raise the prediction
            True
        """
        is_own = inputs is self.train_inputs[0] and covariates is None
        rows = self.train_inputs[0] if is_own else self._read_rows(inputs, covariates)[0]
        if not self.training:
            return self.forward(rows.clone()) if settings.prior_mode.on() else self._latent(rows)
        # A training step reads the whole Gram, so nothing is gained by putting it off.
        rows = self.transform_inputs(self._as_training_rows(rows))
        gram = self._gram(rows)
        return self._prior(rows, lambda: gram, lambda: gram.diagonal(dim1=-2, dim2=-1))

    def set_train_data(
        self, inputs: Tensor | Iterable[Tensor] | None = None, targets: Tensor | None = None, strict: bool = True
    ) -> None:
        """Replace the training data, and keep the hyperparameters, the scales and, for as many paths, the groups.

        Args:
            inputs: `(n, width)` packed rows.
            targets: `(n,)` for one output, and otherwise `(n, outputs)`.
            strict: Whether they must have the shape and the dtype of those that they replace.

        Examples:
            >>> import torch
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0])
            >>> model.set_train_data(targets=torch.tensor([20.0, 10.0], dtype=torch.float64))
            >>> round(model.predict([[0, 1, 2]])[0].item())
            20
        """
        device = self.target_scale.device
        if inputs is not None:
            (rows,) = [inputs] if isinstance(inputs, Tensor) else inputs
            inputs = self._format.marked_rows(rows.to(device))
        if targets is not None:
            targets = targets.to(device)
        ExactGP.set_train_data(self, inputs, targets, strict)
        if inputs is not None:
            self._gaps = None
        if self._told_noise is not None and self._told_noise.shape[-2] != self.train_inputs[0].shape[-2]:
            self._told_noise = None
        if self.groups is not None and len(self.groups) != self.train_inputs[0].shape[-2]:
            self.groups = None

    @property
    def batch_shape(self) -> torch.Size:
        """The shape of the batch of models that this one stands for. It is empty except for fantasies.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> ExactPathGP([[0, 1], [0, -1]], [1.0, -1.0]).batch_shape
            torch.Size([])
        """
        return self._with_output_axis(self.train_targets).shape[:-2]

    def _as_training_rows(self, rows: Tensor) -> Tensor:
        """The rows of a call in training mode. Those that `gpsig.pack` made lack the marks of the model's own."""
        (own,) = self.train_inputs
        if rows is own or settings.debug.off() or torch.equal(rows, own):
            return rows
        if torch.equal(rows, self._format.without_marks(own)):
            return own
        raise RuntimeError("In training mode the model takes only its training rows. Call eval() or predict().")

    def _check_prior_request(self, rows: Tensor) -> None:
        # BoTorch's `loo_cv` asks for the prior at this very tensor, and does the rest with the likelihood alone.
        if rows is not self.train_inputs[0]:
            return
        if self.num_outputs > 1:
            obstacle = "several outputs"
        elif self._told_noise is not None:
            obstacle = "observations that came with their own noise"
        elif self._relatives() is not None:
            obstacle = "groups, overlapping windows or copies, which must be left out together"
        else:
            return
        raise ValueError(
            f"BoTorch's loo_cv would be wrong for this model, since it has {obstacle}. Call model.leave_one_out(). "
            "If you want only the prior at the training rows, pass model.train_inputs[0].clone()."
        )

    def _follow_stored_kernel(self, stored_names: Collection[str]) -> None:
        if self._default_parts is not None:
            follow_stored_term(self, stored_names)
        super()._follow_stored_kernel(stored_names)

    def _entries_per_path(self) -> int:
        count = self.train_inputs[0].shape[-2]
        if self.output_covariance is not None:
            count += self.num_outputs * int(self.train_targets.isnan().sum())
        views = (part for part in self.covar_module.modules() if isinstance(part, StandardisedViews))
        return count * self.batch_shape.numel() + sum(2 * part.centres.numel() for part in views)

    def _wants_one_width(self, paths: RaggedPaths) -> bool:
        # Training paths are recognised, and their Gram reused, only at the training width. Padding no more paths than
        # those to that width takes no more memory than the model holds already.
        count, length, _ = self._format.split(self.train_inputs[0])[0].shape[-3:]
        may_be_training_paths = len(paths) <= count and paths.longest == length
        return may_be_training_paths or super()._wants_one_width(paths)

    def _relatives(self) -> Relatives | None:
        """Those among the training paths. Paths that came by conditioning are in no group."""
        (rows,) = self.train_inputs
        if self.groups is not None:
            return Relatives.of_first_groups(self.groups, rows.shape[-2])
        if self.batch_shape or rows.ndim > 2:
            return None
        points, _ = self._format.split(rows.detach().cpu())
        return find_relatives(RaggedPaths.from_padded(without_marks(points)), self.train_targets)

    @torch.no_grad()
    def _held_out(self, relatives: Relatives | None) -> LeaveOneOut:
        """Standardised, with an output axis."""
        self._leave_training_mode()
        factorised = self._factorised()
        blocks = factorised.blocks
        # A conditioned model holds several blocks, and the closed form needs a single factor.
        block = blocks[0] if len(blocks) == 1 else self._as_one_block(factorised.gram)
        return block.leave_one_out(relatives)

    def _held_out_errors(self, relatives: Relatives | None) -> Tensor:
        """In standard deviations."""
        errors, variance = self._held_out(relatives)
        return errors / variance.sqrt()

    def _training_noise(self) -> Tensor:
        """Standardised, as `observe` takes it."""
        if isinstance(self.likelihood, FixedNoiseGaussianLikelihood):
            return self.likelihood.noise / self.target_scale**2
        return self._noise_of(self._told_noise)

    def _factorise(self, gram: Gram) -> list[Any]:
        if self.output_covariance is None or self._told_noise is None or self.batch_shape:
            return [self._as_one_block(gram)]
        # Correlated outputs are far cheaper to factor where all paths have the same noise.
        (rows,) = self.train_inputs
        targets = self._standardised(self.train_targets)
        is_told = ~self._told_noise[:, 0].isnan()
        usual = self._query(rows[~is_told], Factorised(gram, [])).observe(targets[~is_told], self._noise_of(None))
        told = self._query(rows[is_told], Factorised(gram, [usual]))
        return [usual, told.observe(targets[is_told], self._noise_of(self._told_noise[is_told]))]

    def _as_one_block(self, gram: Gram) -> Any:
        (rows,) = self.train_inputs
        targets = self._standardised(self._with_output_axis(self.train_targets))
        return self._query(rows, Factorised(gram, [])).observe(targets, self._training_noise())

    def _solved_rows(self, gram: Gram, blocks: list[Any]) -> SolvedRows | None:
        # The first block of a batch of models has a Gram for each.
        return None if self.batch_shape else SolvedRows(gram, blocks[0].rows, blocks[0].gram_columns)

    def _latent(self, rows: Tensor) -> MultivariateNormal:
        return self._distribution(self._query(rows, self._factorised()))

    def _training_inputs(self) -> Inputs:
        return self._format.as_inputs(self.train_inputs[0].flatten(0, -2))

    def _observed_data(self) -> list[Tensor]:
        told = [] if self._told_noise is None else [self._told_noise]
        return [self.train_inputs[0], self.train_targets, *told]

    def _held_data(self) -> list[object]:
        return [self.train_inputs, *self._observed_data()]

    def _observed_pairs(self) -> list[tuple[Tensor, Tensor]]:
        # Under an input transform, the training rows change with the model's mode.
        is_plain = not self.batch_shape and not hasattr(self, "input_transform")
        return [(self.train_inputs[0], self._with_output_axis(self.train_targets))] if is_plain else []

    def _remember(self, rows: Tensor, targets: Tensor, variances: Tensor | None) -> None:
        self._remember_noise(targets.shape[-2], variances)
        # In training mode, BoTorch holds the rows as they were before any input transform.
        has_transform = hasattr(self, "input_transform")
        if has_transform:
            self.train()
            rows = rows.detach()
        (earlier,) = self.train_inputs
        channels = self.schema.channels
        width = max(rows.shape[-1], earlier.shape[-1])
        if width > earlier.shape[-1]:
            require_room(PREDICTING, torch.Size([*earlier.shape[:-1], width // channels, channels]), earlier)
        self.train_inputs = (_joined(self._format.padded(earlier, width), self._format.padded(rows, width)),)
        self.train_targets = _joined(self._with_output_axis(self.train_targets), targets).squeeze(-1)
        if has_transform:
            self.eval()

    def _remember_noise(self, count: int, variances: Tensor | None) -> None:
        likelihood = self.likelihood
        if isinstance(likelihood, FixedNoiseGaussianLikelihood):
            total = likelihood.noise.mean().expand(count, 1) if variances is None else variances
            # The likelihood adds any learned noise to the fixed one itself.
            fixed = (total - likelihood.second_noise).detach()
            likelihood.noise = _joined(likelihood.noise_covar.noise[..., None], fixed)[..., 0]
        elif variances is not None or self._told_noise is not None:
            untold = self.target_scale.new_tensor(torch.nan)
            earlier = self._told_noise
            if earlier is None:
                earlier = untold.expand(self.train_inputs[0].shape[-2], self.num_outputs)
            later = untold.expand(count, self.num_outputs) if variances is None else variances
            self._told_noise = _joined(earlier, later)

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> Self:  # type: ignore[override]
        (before,) = self.train_inputs
        super()._apply(fn)  # first, since it may refuse
        if self._told_noise is not None:
            self._told_noise = fn(self._told_noise)
        self.train_inputs = (self._format.moved(before, self.train_inputs[0]),)
        return self


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """The rows of two batches of matrices, whose batch shapes broadcast."""
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    return torch.cat([first.expand(*batch, -1, -1), second.expand(*batch, -1, -1)], dim=-2)
