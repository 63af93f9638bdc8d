"""What a model is before it has observed anything: its parts, its units, and how it reads paths."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext

import torch
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import ConstantMean, ZeroMean
from torch import Tensor, nn

from gpsig.data.ids import NO_IDS, Ids
from gpsig.data.schema import Schema
from gpsig.data.typing import CovariatesLike, PathsLike, TimesLike
from gpsig.gp.correlations import OutputCovariance
from gpsig.gp.covariances import Covariance, Deferred, DeferredCovariance, KroneckerCovariance
from gpsig.gp.distributions import normal
from gpsig.gp.likelihoods.noise import ScaledGaussianLikelihood
from gpsig.gp.pairs import Pairs
from gpsig.kernels.dense import dense_gram, takes_any_width
from gpsig.models.base.snapshots import gram_as_it_is
from gpsig.models.defaults import DefaultParts
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.inputs.rows import Inputs
from gpsig.models.options import ModelOptions
from gpsig.models.outputs import Units
from gpsig.runtime.autograd import frozen


class PathPrior(GPyTorchModel):
    """A GP on rows. Its mean and kernel describe standardised outputs; all that it returns is in the targets' units.

    Attributes:
        schema: How the training paths came. Later paths are read the same way.
        target_names: The training targets' column names, by which later tables of targets are matched, or None.
        target_centre: `(outputs,)`, subtracted from the targets to standardise them.
        target_scale: `(outputs,)`, by which they are then divided.
        output_covariance: The covariance between the signals of several outputs. It is None for one output, for
            classes, and for outputs that share a likelihood of your own and have no missing target.
    """

    schema: Schema
    target_names: list[Hashable] | None
    target_centre: Tensor
    target_scale: Tensor
    output_covariance: OutputCovariance | None
    input_transform: InputTransform  # absent, as is the next, unless the user sets it
    outcome_transform: OutcomeTransform
    likelihood: Likelihood
    train_targets: Tensor
    _format: RowFormat
    _options: ModelOptions
    _default_parts: DefaultParts | None  # None under the user's own kernel
    _one_column: bool  # whether the targets came as `(n, 1)`, which predictions then follow

    def _set_up(self, row_format: RowFormat, options: ModelOptions, covar_module: Kernel, units: Units) -> None:
        self._format = row_format
        self._options = options
        self.schema = row_format.schema
        self.covar_module = covar_module
        self.mean_module = ConstantMean() if options.mean_module is None else options.mean_module
        self.register_buffer("target_centre", units.centre)
        self.register_buffer("target_scale", units.scale)
        self._num_outputs = len(units.scale)
        self.output_covariance = None if units.outputs_are_alike else OutputCovariance(len(units.scale))

    def forward(self, rows: Tensor) -> MultivariateNormal:
        """The prior, in the targets' units. No kernel entry is solved until it is read.

        Args:
            rows: `(..., n, width)` packed rows.

        Returns:
            A normal distribution over `(..., n)` values, or `(..., n, outputs)` for several outputs.

        Raises:
            ValueError: For an exact model's own `train_inputs[0]`, if BoTorch's `loo_cv` would go wrong on the model.
                That call is all that the model sees of it. A clone of those rows is always taken.

        Examples:
            >>> import gpsig
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0])
            >>> prior = model.forward(gpsig.pack([[0, 5, 1]]))
            >>> print(f"{prior.mean.item():.1f} ± {prior.stddev.item():.1f}")
            15.0 ± 5.0
        """
        self._check_prior_request(rows)
        rows = rows.to(self.target_scale.device)
        rows = self.transform_inputs(rows) if self.training else rows
        gram = gram_as_it_is(self.covar_module, constant=self._parameters_are_constants)
        pairs = Pairs(gram, self._embedded(rows).clone())
        return self._prior(rows, lambda: pairs.within, pairs.diagonal)

    def pack(
        self, paths: PathsLike, *, times: TimesLike | None = None, covariates: CovariatesLike | None = None
    ) -> Tensor:
        """The rows that this model makes of some paths, for BoTorch and for anything else that takes only a tensor.

        Unlike those of `gpsig.pack`, they keep the length of a path that ends by standing still. Padding that would
        look like such an end gets one point more. Any covariates follow the path as the last columns: numbers as they
        are, and each category as its position among the column's.

        Args:
            paths: Paths of any lengths.
            times: Their times, if the model was trained with times.
            covariates: Their covariates, if the model was trained with covariates.

        Returns:
            `(n, width)` rows, in the model's dtype and on its device.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0], covariates=[["A", 0.5], ["B", 0.7]])
            >>> model.pack([[3, 4, 5]], covariates=[["B", 0.6]]).tolist()
            [[3.0, 4.0, 5.0, 1.0, 0.6]]
        """
        return self._rows_of(self._read(paths, times, covariates))

    # From paths to rows

    def _read(
        self, paths: PathsLike, times: TimesLike | None = None, covariates: CovariatesLike | None = None
    ) -> Inputs:
        return self._format.read(paths, times, covariates, self.target_scale.dtype, self)

    def _read_rows(self, paths: PathsLike, covariates: CovariatesLike | None = None) -> tuple[Tensor, Ids]:
        """`(..., n, width)` rows on the model's device, and their ids. A tensor from a host is taken unread."""
        if isinstance(paths, Tensor) and covariates is None:
            return self._format.tensor_as_rows(paths.to(self.target_scale)), NO_IDS
        inputs = self._read(paths, covariates=covariates)
        return self._rows_of(inputs), inputs.ids

    def _rows_of(self, inputs: Inputs) -> Tensor:
        length_for = self._format.length_for if self._reads_fixed_columns() else self._format.readable_length_for
        return inputs.rows(length_for(inputs.paths)).to(self.target_scale)

    def _embedded(self, rows: Tensor) -> Tensor:
        """The rows as `covar_module` takes them."""
        return rows

    def _reads_fixed_columns(self) -> bool:
        """Whether the kernel or the mean might notice how far a row is padded."""
        is_blind = takes_any_width(self.covar_module) and type(self.mean_module) in (ConstantMean, ZeroMean)
        return not is_blind or hasattr(self, "input_transform")

    # The prior, for standardised outputs

    def _check_prior_request(self, rows: Tensor) -> None:
        """Refuse a call of `forward` whose result a host would misuse."""

    def _gram(self, rows: Tensor, others: Tensor | None = None, *, diag: bool = False) -> Tensor:
        return dense_gram(self.covar_module, rows, others, diag=diag)

    def _signal(self) -> Tensor | None:
        """The matrix of the `output_covariance`, if there is one."""
        if self.output_covariance is None:
            return None
        with self._constant_if_predicting(self.output_covariance):
            return self.output_covariance.matrix

    def _prior_mean(self, rows: Tensor) -> Tensor:
        """`(..., n, 1)`."""
        with self._constant_if_predicting(self.mean_module):
            # A constant mean returns a view of its parameter, which would need a gradient again after this block.
            return self.mean_module(rows)[..., None].clone()

    def _standardised_noise(self) -> Tensor:
        """That of a new observation: a `(1,)` variance or, with an `output_covariance`, `(1, outputs, outputs)`."""
        likelihood = self.likelihood
        if not hasattr(likelihood, "noise_covar"):
            raise ValueError(
                f"This needs one Gaussian noise, which a {type(likelihood).__name__} does not have. "
                "For the distribution of new observations, call model.likelihood(model(paths))."
            )
        if self.output_covariance is not None:
            with self._constant_if_predicting(likelihood):
                return (likelihood.covariance / self.target_scale / self.target_scale[:, None])[None]
        noise = likelihood.variance[0] if isinstance(likelihood, ScaledGaussianLikelihood) else likelihood.noise.mean()
        if self._parameters_are_constants:
            noise = noise.detach()
        return noise.view(1) / self.target_scale[0] ** 2

    # Units and shapes

    def _with_output_axis(self, targets: Tensor) -> Tensor:
        return targets[..., None] if self.num_outputs == 1 else targets

    def _like_targets(self, values: Tensor) -> Tensor:
        return values[..., None] if self._one_column else values

    def _standardised(self, targets: Tensor) -> Tensor:
        """`(..., outputs)` targets in the units of the mean and the kernel."""
        return (targets - self.target_centre) / self.target_scale

    def _in_target_units(self, mean: Tensor, covariance: DeferredCovariance) -> MultivariateNormal:
        """The distribution of the outputs, from the `(..., n, 1 or outputs)` mean of the standardised ones."""
        return normal(self.target_centre + self.target_scale * mean, covariance)

    def _prior(self, rows: Tensor, gram: Deferred, diagonal: Deferred) -> MultivariateNormal:
        """The prior at rows that have this Gram."""
        mean = self._prior_mean(rows)
        signal = self._signal()
        layout = (self.target_scale.clone(), mean.shape[:-1])
        if signal is not None:
            return self._in_target_units(mean, KroneckerCovariance(gram, diagonal, signal, None, *layout))
        covariance = Covariance(lambda: gram()[..., None, :, :], lambda: diagonal()[..., None, :], *layout)
        return self._in_target_units(mean, covariance)

    # Whether gradients reach the parameters

    @property
    def _parameters_are_constants(self) -> bool:
        """True for predictions, unless GPyTorch is told to keep their gradients."""
        return not self.training and settings.detach_test_caches.on()

    def _constant_if_predicting(self, module: nn.Module) -> AbstractContextManager[None]:
        if self._parameters_are_constants and torch.is_grad_enabled():
            return frozen(module.parameters())
        return nullcontext()
