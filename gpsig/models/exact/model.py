"""Exact GP regression on paths."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from copy import deepcopy
from dataclasses import replace
from datetime import timedelta
from typing import Any, Self

import torch
from gpytorch import settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor, nn

from gpsig.data.gaps import filled
from gpsig.data.paths import RaggedPaths
from gpsig.data.prefixes import gap_positions
from gpsig.data.relatives import Relatives, find_relatives
from gpsig.data.scaling import evenly_spaced
from gpsig.data.schema import Schema
from gpsig.data.targets import Targets, check_outputs_are_observed
from gpsig.data.typing import CovariatesLike, LabelsLike, Numbers, PathsLike, TimesLike
from gpsig.gp.conditioning import Gram, SolvedRows
from gpsig.gp.gaussian import LeaveOneOut
from gpsig.kernels.lifts import StaticKernel
from gpsig.models.base import Factorised, PathGP
from gpsig.models.defaults import (
    DefaultParts,
    default_parts,
    kernel_on_rows,
    needs_windows_term,
    with_outputscale,
    with_windows_term,
)
from gpsig.models.exact.training import SCALE_STEPS, STEPS, FitOptions, join_processes, train
from gpsig.models.inputs.checks import check_own_kernel, holds_time_grid
from gpsig.models.inputs.row_format import Inputs, RowFormat
from gpsig.models.options import Length, ModelOptions
from gpsig.models.outputs import gaussian_outputs, without_lone_output_axis
from gpsig.runtime.distributed import own_rank
from gpsig.runtime.hosting import eager
from gpsig.runtime.memory import require_memory
from gpsig.runtime.options import check_integer, check_number
from gpsig.transforms.describing import Describing

EVERY_PATH = slice(None)
MOST_CONTEXT = 384  # training paths behind the predictions that measure relevance

# What a job holds at its peak, as measured with the default kernel: so many n × n matrices, and so many copies of the
# padded rows, as wide as the kernel's transform makes them.
PREDICTING = {"matrices": 4, "row_copies": 8}
FITTING = {"matrices": 10, "row_copies": 13}


class ExactPathGP(PathGP, ExactGP):  # type: ignore[misc]
    """Exact GP regression on paths, with one or many outputs that share one Gram matrix.

    With `K` the kernel between the `n` training paths, `σ²` the noise and `m` the mean, a path `x` gets

        mean(x) = m(x) + k(x, X) (K + σ² I)⁻¹ (y − m(X)),
        variance(x) = k(x, x) − k(x, X) (K + σ² I)⁻¹ k(X, x).

    Several outputs have the covariance `K ⊗ B + I ⊗ Σ`, where `B` is the learned `output_covariance` of their
    signals and `Σ` the likelihood's `covariance`. Each output then learns from the others' targets too.

    The default kernel is a weighted sum over views of the path, with the signature kernel among them: see
    `default_kernel`. Calling the model, `posterior` and `predict` all answer in the targets' units, and take paths of
    any length.

    Args:
        paths: Anything that `pack` takes or, with `channels`, packed rows.
        targets: `(n,)` or `(n, outputs)`. pandas objects are matched by id, if the paths have ids. Of several outputs,
            any may be missing for a path: NaN, None or masked.
        covariates: Fixed facts about each path, as an `(n, k)` array or table. Columns of text and pandas'
            categorical ones are categories, and the others numbers.
        groups: A label of any type for each path. A group's paths are not independent, like those of one subject, and
            are held out together. By default, overlapping windows and copies are found and treated so.
        channels: The channels of packed rows, time included.
        times: As in `pack`.
        static_kernel: Replaces the RBF lift. It sees the channels after `transform`, standardised.
        transform: A module applied to the paths first.
        add_time: Whether to add the step number as a channel. By default it is added unless there are `times`, or
            `transform` holds a `TimeGrid`.
        order: The signature kernel's order.
        depth: Use `TruncatedSignatureKernel` with so many levels, in place of the whole signature.
        views: As in `default_kernel`.
        length: As in `default_kernel`.
        covar_module: Replaces the whole kernel, and gets the rows untouched.
        mean_module: Replaces the constant mean.
        likelihood: Replaces the default one. Its noise is in the targets' units, and any outputs share it.
        standardize: Whether the mean and the kernel describe standardised targets.

    Attributes:
        train_inputs: A tuple of one tensor, the `(n, width)` packed training rows.
        train_targets: `(n,)` for one output, and otherwise `(n, outputs)`, in their own units.
        groups: The given groups as integers from 0, on the CPU, or None.
        variance_factor: By which this object's last `fit` raised the signal and the noise, or None if it has had none.

    Raises:
        ValueError: If a path or a target cannot be read, or two options contradict each other.
        MemoryError: If the Gram matrix and the padded rows would not fit. The message gives their size.

    Examples:
        >>> import numpy as np
        >>> from gpsig.models import ExactPathGP
        >>> paths = np.random.default_rng(0).normal(size=(50, 5, 2)).cumsum(axis=1)
        >>> rise = paths[:, -1, 0] - paths[:, 0, 0]
        >>> model = ExactPathGP(paths[:40], rise[:40]).fit(steps=15, verbose=False)
        >>> mean, variance = model.predict(paths[40:])
        >>> bool(np.corrcoef(mean.cpu(), rise[40:])[0, 1] > 0.9)
        True
    """

    _STORED_KIND = "exact model"
    train_inputs: tuple[Tensor]
    # `(..., n, outputs)` variances that came with conditioning, and NaN for paths that have the likelihood's.
    _told_noise: Tensor | None = None
    _found: tuple[tuple[object, ...], Relatives | None] | None = None  # `relatives`, after the data they were found in
    _gaps: Tensor | None = None  # `(count, 3)`: the path, the step and the channel of each value that was filled in

    def __init__(
        self,
        paths: PathsLike,
        targets: Numbers,
        *,
        covariates: CovariatesLike | None = None,
        groups: LabelsLike | None = None,
        channels: int | None = None,
        times: TimesLike | None = None,
        static_kernel: StaticKernel | None = None,
        transform: nn.Module | None = None,
        add_time: bool | None = None,
        order: int = 2,
        depth: int | None = None,
        views: Iterable[str] | None = None,
        length: Length = "auto",
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        likelihood: GaussianLikelihood | FixedNoiseGaussianLikelihood | None = None,
        standardize: bool = True,
    ) -> None:
        options = ModelOptions(
            static_kernel, transform, add_time, order, covar_module, mean_module, likelihood, standardize, depth
        ).with_views(views, length)
        row_format, reading, training = RowFormat.learn(paths, times, covariates, options, channels)
        count = len(training)
        values, target_names = reading.targets(targets)
        check_outputs_are_observed(values, target_names)
        groups = reading.groups(groups)
        if isinstance(likelihood, FixedNoiseGaussianLikelihood) and likelihood.noise.shape != (count,):
            raise ValueError(f"Expected {count} fixed noise variances, got shape {tuple(likelihood.noise.shape)}.")
        self._build(row_format, training, Targets(values, target_names), options)
        self.groups = groups
        self._gaps = gap_positions(reading)

    def _build(self, row_format: RowFormat, training: Inputs, targets: Targets, options: ModelOptions) -> None:
        """All that the constructor does once its input has been read."""
        paths = training.paths
        shape = torch.Size([len(paths), paths.longest, paths.channels])
        _require_room(PREDICTING, shape, paths.points)
        growth = 1.0
        parts = None
        if options.covar_module is None:
            parts = default_parts(paths, row_format, options)
            growth = _growth_of(parts.features, paths)
            _require_room(PREDICTING, shape, paths.points, growth)
            parts.whole = _default_kernel(parts, training, row_format, options, needs_windows_term(paths, options))
        else:
            check_own_kernel(options.covar_module, options, has_covariates=training.covariates is not None)

        rows = training.rows()
        values = targets.values.to(rows)
        likelihood, units = gaussian_outputs(values, options.likelihood, options.standardize)
        ExactGP.__init__(self, rows, without_lone_output_axis(values), likelihood)
        self._set_up(row_format, options, parts, targets, units)
        self._growth = growth
        self.to(rows)

    @classmethod
    def _of_descriptions(cls, rows: Tensor, targets: Tensor, options: ModelOptions, parts: DefaultParts) -> Self:
        """A model of rows that `parts.features` has made. Its `covar_module` is fitted as a default kernel is."""
        # As single points, the rows reach the kernel untouched.
        points = Inputs(RaggedPaths(rows, torch.ones(len(rows), dtype=torch.long, device="cpu")))
        model = cls.__new__(cls)
        model._build(RowFormat(Schema(rows.shape[1], 1)), points, Targets(targets, None), options)
        model._default_parts = parts
        return model

    def fit(
        self,
        *,
        steps: int | None = None,
        lr: float = 0.1,
        calibrate: bool = True,
        distributed: bool = False,
        verbose: bool = True,
    ) -> Self:
        """Maximise the marginal likelihood times the priors, and leave the model at the best values met.

        The search is Rprop. It stops early once it has converged, and keeps its best values even if interrupted.
        A first fit of several outputs starts their signals and noises from the data, unless you have set them.
        With under 8 paths for each output, the correlations come from the leave-one-out errors, after the search.
        So they do for related paths, whose likelihood is that of each path given the earlier ones unrelated to it.

        A sum of views is learned from samples of up to 512 paths, in rounds: the signature kernel alone, the parts'
        weights, and then those with all the scales. Predictions use all the paths.

        Args:
            steps: The most gradient steps to take. By default 40, or for a sum of views 20 on its scales.
            lr: The first step of each raw parameter. Later steps adapt.
            calibrate: Whether to raise the learned variances afterwards, if held-out errors show them to be too small.
                For a `covar_module` of your own, that is done only if the paths are related or few, as above.
            distributed: Whether to share the solving of the Gram among the processes of `torch.distributed`. Every
                one must then make this call, on the same model of the same data.
            verbose: Whether to show a progress bar.

        Returns:
            This model, in evaluation mode.

        Raises:
            MemoryError: If a step would not fit.
            NumericalError: If the marginal likelihood cannot be computed even at the starting values.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> ends = [-3.0, -2.0, -1.0, 1.0, 2.0, 3.0]
            >>> model = ExactPathGP([[0, end] for end in ends], ends).fit(steps=10, verbose=False)
            >>> model.likelihood.noise.item() < 0.05  # it starts at 0.05, and these targets have none
            True
        """
        if steps is None:
            steps = SCALE_STEPS if self._options.sums_views else STEPS
        steps = check_integer("steps", steps, least=0)
        lr = check_number("lr", lr, above=0)
        (rows,) = self.train_inputs
        _require_room(FITTING, self._format.split(rows)[0].shape, rows, self._growth)
        if distributed:
            join_processes(self, *self._observed_data())
            verbose = verbose and own_rank() == 0
        options = FitOptions(steps, lr, calibrate, distributed, verbose)
        self.variance_factor = train(self, self.relatives, options) if steps else 1.0
        return self.eval()

    @eager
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

    @torch.no_grad()
    def leave_one_out(self) -> tuple[Tensor, Tensor]:
        """Predict each training target from all the others, in closed form, with the hyperparameters as they are.

            varianceᵢ = 1 / [A⁻¹]ᵢᵢ,    meanᵢ = yᵢ − varianceᵢ [A⁻¹ (y − m)]ᵢ,    with A = K + σ² I.

        A path's group, or the windows and copies that are found to be related to it, are left out with it.

        Returns:
            The mean and the variance, noise included, each shaped like the targets. All the outputs of a path are left
            out together. A missing target gets NaN.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> ends = [1.0, 2.0, 3.0, 4.0, 5.0]
            >>> mean, variance = ExactPathGP([[0, end] for end in ends], ends).leave_one_out()
            >>> round(mean[2].item())
            3
        """
        standardised = self._held_out(self.relatives)
        mean = self._with_output_axis(self.train_targets) - self.target_scale * standardised.errors
        variance = (self.target_scale**2 * standardised.variance).expand_as(mean).clone()
        return self._like_targets(mean.squeeze(-1)), self._like_targets(variance.squeeze(-1))

    def until(
        self, time: float | timedelta, *, steps: int | None = None, lr: float = 0.1, verbose: bool = True
    ) -> Self:
        """A new model, fitted to the same targets from only what each training path had shown by `time`.

        It predicts the outcome of a path that is still running. What the rest of the path may yet change is part of
        its noise, so an interval for the outcome needs `observation_noise=True`. It cuts any longer path at `time`,
        and refuses one that has not come as far as its training paths.

        Args:
            time: The latest time of a point that counts, in the paths' own units, or a duration since the start if
                those were dates. Without times it is a step number, counted from 0.
            steps: As in `fit`.
            lr: As in `fit`.
            verbose: As in `fit`.

        Returns:
            The fitted model. This one does not change, and need not have been fitted.

        Raises:
            ValueError: If a path has shown nothing in some channel by then, or a part of the model needs whole paths.

        Examples:
            >>> import numpy as np
            >>> from gpsig.models import ExactPathGP
            >>> paths = np.random.default_rng(0).normal(size=(40, 8)).cumsum(axis=1)
            >>> model = ExactPathGP(paths, paths[:, -1])
            >>> early, late = (model.until(step, steps=15, verbose=False) for step in (2, 6))
            >>> bool(early.likelihood.variance > late.likelihood.variance)
            True
            >>> mean, variance = early.predict([[0.3, 1.1, 0.8]], observation_noise=True)
        """
        if self.batch_shape:
            raise ValueError("This is a batch of fantasy models. Call until on the model that they were drawn from.")
        if self._reads_fixed_columns() or holds_time_grid(self) or hasattr(self, "outcome_transform"):
            raise ValueError(
                "until cannot make a part of this model again for shorter paths: a TimeGrid, one of BoTorch's "
                "transforms, or a kernel or a mean that reads fixed columns. Cut the paths yourself, and make a model "
                "of those."
            )
        row_format, reading, training = self._format.until(time, self.train_inputs[0].detach(), self._gaps)
        options = deepcopy(self._options)
        if isinstance(options.likelihood, FixedNoiseGaussianLikelihood):
            # Known noise gets a learned part too, for what a path's future has yet to decide.
            known = options.likelihood.noise_covar.noise
            options = replace(options, likelihood=FixedNoiseGaussianLikelihood(known, learn_additional_noise=True))
        model = type(self).__new__(type(self))
        model._build(row_format, training, self._targets_as_given(), options)
        model.groups = self.groups
        model._gaps = gap_positions(reading)
        return model.fit(steps=steps, lr=lr, verbose=verbose)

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

    @property
    def relatives(self) -> Relatives | None:
        """The training paths that are held out together, or None if all are independent.

        They are the groups that you gave, or else the windows, prefixes and copies that the values show. Paths that
        came by conditioning are in no given group.

        Examples:
            >>> import numpy as np
            >>> from gpsig.models import ExactPathGP
            >>> walks = np.random.default_rng(0).normal(size=(4, 12)).cumsum(axis=1)
            >>> ExactPathGP(walks.repeat(2, axis=0), walks[:, -1].repeat(2)).relatives
            Relatives(copies: 8 of 8 paths, in 4 of 4 groups)
        """
        (rows,) = self.train_inputs
        if self.batch_shape or rows.ndim > 2:
            return None if self.groups is None else Relatives.of_first_groups(self.groups, rows.shape[-2])
        if self._found is None or not self._has_found_relatives():
            paths = filled(self._unmarked_training().map(Tensor.cpu).paths, timed=self.schema.timed)
            self._found = (self._related_data(), find_relatives(paths, self.train_targets, groups=self.groups))
        return self._found[1]

    def _related_data(self) -> tuple[object, ...]:
        return (self.train_inputs[0], self.train_targets, self.groups)

    def _has_found_relatives(self) -> bool:
        return self._found is not None and all(map(operator.is_, self._found[0], self._related_data()))

    # Calls that would go wrong

    def _as_training_rows(self, rows: Tensor) -> Tensor:
        """The rows of a call in training mode. Those that `gpsig.pack` made have other marks than the model's own."""
        (own,) = self.train_inputs
        if rows is own or settings.debug.off() or torch.equal(rows, own):
            return rows
        if torch.equal(self._format.without_marks(rows), self._format.without_marks(own)):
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
        elif self.relatives is not None:
            obstacle = "groups, overlapping windows or copies, which must be left out together"
        else:
            return
        raise ValueError(
            f"BoTorch's loo_cv would be wrong for this model, since it has {obstacle}. Call model.leave_one_out(). "
            "If you want only the prior at the training rows, pass model.train_inputs[0].clone()."
        )

    # Holding paths out

    @torch.no_grad()
    def _held_out(self, relatives: Relatives | None, sample: Tensor | slice = EVERY_PATH) -> LeaveOneOut:
        """Standardised, with an output axis. The paths in the sample are predicted from each other alone."""
        self._leave_training_mode()
        if isinstance(sample, slice) and len(self._factorised().blocks) == 1:
            return self._factorised().blocks[0].leave_one_out(relatives)
        # A conditioned model holds several blocks, and the closed form needs a single factor.
        return self._as_one_block(self._gram, sample).leave_one_out(relatives)

    def _without(self, positions: Tensor) -> Factorised:
        is_left = torch.ones(len(self.train_targets), dtype=torch.bool, device="cpu").index_fill(0, positions, False)
        others = is_left.nonzero()[:, 0]
        block = self._as_one_block(self._gram, others[evenly_spaced(len(others), MOST_CONTEXT)])
        return Factorised(self._gram, [block])

    # The posterior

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

    def _as_one_block(self, gram: Gram, sample: Tensor | slice = EVERY_PATH) -> Any:
        rows = self.train_inputs[0][..., sample, :]
        targets = self._standardised(self._with_output_axis(self.train_targets))[..., sample, :]
        return self._query(rows, Factorised(gram, [])).observe(targets, self._training_noise(sample))

    def _training_noise(self, sample: Tensor | slice) -> Tensor:
        """Standardised, as `observe` takes it."""
        if isinstance(self.likelihood, FixedNoiseGaussianLikelihood):
            return self.likelihood.noise[..., sample] / self.target_scale**2
        return self._noise_of(None if self._told_noise is None else self._told_noise[..., sample, :])

    def _solved_rows(self, gram: Gram, blocks: list[Any]) -> SolvedRows | None:
        # The first block of a batch of models has a Gram for each.
        return None if self.batch_shape else SolvedRows(gram, blocks[0].rows, blocks[0].gram_columns)

    def _entries_per_path(self) -> int:
        count = self.train_inputs[0].shape[-2]
        if self.output_covariance is not None:
            count += self.num_outputs * int(self.train_targets.isnan().sum())
        views = (part for part in self.covar_module.modules() if isinstance(part, Describing))
        return count * self.batch_shape.numel() + sum(len(part.centres) for part in views)

    def _wants_one_width(self, paths: RaggedPaths) -> bool:
        # Training paths are recognised, and their Gram reused, only at the training width. Padding no more paths than
        # those to that width takes no more memory than the model holds already.
        count, length, _ = self._format.split(self.train_inputs[0])[0].shape[-3:]
        may_be_training_paths = len(paths) <= count and paths.longest == length
        return may_be_training_paths or super()._wants_one_width(paths)

    # The data that it holds

    def _training_inputs(self) -> Inputs:
        return self._format.as_inputs(self.train_inputs[0].flatten(0, -2))

    def _targets_as_given(self) -> Targets:
        return Targets(self._like_targets(self.train_targets.detach()), self.target_names)

    def _observed_data(self) -> list[Tensor]:
        told = [] if self._told_noise is None else [self._told_noise]
        return [self.train_inputs[0], self.train_targets, *told]

    def _held_data(self) -> list[object]:
        return [self.train_inputs, self._found, *self._observed_data()]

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
            _require_room(PREDICTING, torch.Size([*earlier.shape[:-1], width // channels, channels]), earlier)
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

    def _stored_data(self) -> dict[str, Any]:
        return {
            "rows": self.train_inputs[0],
            "targets": self._targets_as_given().values,
            "target_names": self.target_names,
            "told_noise": self._told_noise,
            "groups": self.groups,
            "gaps": self._gaps,
        }

    def _restore(self, row_format: RowFormat, options: ModelOptions, data: dict[str, Any]) -> None:
        training = row_format.as_inputs(data["rows"])
        self._build(row_format, training, Targets(data["targets"], data["target_names"]), options)
        self._told_noise = data["told_noise"]
        self.groups = data["groups"]
        self._gaps = data["gaps"]

    def _rebuild_kernel(self, row_format: RowFormat, options: ModelOptions, windows_term: bool) -> DefaultParts:
        if not options.keeps_gaps:
            self._fill_gaps()
        training = self._training_inputs()
        parts = default_parts(training.paths, row_format, options)
        parts.whole = _default_kernel(parts, training, row_format, options, windows_term)
        return parts

    def _fill_gaps(self) -> None:
        """For good, since something other than the sum of views is to read the rows."""
        self.train_inputs = (self._format.filled_rows(self.train_inputs[0]),)
        self._format = replace(self._format, keeps_gaps=False)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "input_transform":
            self._fill_gaps()
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> Self:  # type: ignore[override]
        (before,) = self.train_inputs
        had_found = self._has_found_relatives()
        super()._apply(fn)  # first, since it may refuse
        if self._told_noise is not None:
            self._told_noise = fn(self._told_noise)
        self.train_inputs = (self._format.moved(before, self.train_inputs[0]),)
        # Rounding to a smaller dtype must not hide any, nor make new ones.
        self._found = (self._related_data(), self._found[1]) if self._found and had_found else None
        return self


def _default_kernel(
    parts: DefaultParts, training: Inputs, row_format: RowFormat, options: ModelOptions, windows_term: bool
) -> Kernel:
    kernel = with_outputscale(kernel_on_rows(parts, training, row_format, options, applies_features=True))
    return with_windows_term(kernel, training.paths, row_format) if windows_term else kernel


def _joined(first: Tensor, second: Tensor) -> Tensor:
    """The rows of two batches of matrices, whose batch shapes broadcast."""
    batch = torch.broadcast_shapes(first.shape[:-2], second.shape[:-2])
    return torch.cat([first.expand(*batch, -1, -1), second.expand(*batch, -1, -1)], dim=-2)


@torch.no_grad()
def _growth_of(features: nn.Module, paths: RaggedPaths) -> float:
    """The numbers that `features` makes of each number in a padded row."""
    longest = paths[paths.lengths.argmax(0, keepdim=True)].padded().points
    return features(longest).numel() / longest.numel()


def _require_room(footprint: dict[str, int], shape: torch.Size, like: Tensor, growth: float = 1.0) -> None:
    """Refuse a job that would not fit, on padded paths of `(..., n, length, channels)` `shape`, stored as `like` is."""
    count, length, _ = shape[-3:]
    in_matrices = footprint["matrices"] * shape[:-2].numel() * count
    in_rows = int(footprint["row_copies"] * growth * shape.numel())
    job = f"An exact GP on {count:,} paths"
    way_out = "Use VariationalPathGP."
    if in_rows > in_matrices:
        job += f", each padded to {length:,} points,"
        way_out = "Thin the longest paths, or use VariationalPathGP."
    require_memory((in_matrices + in_rows) * like.element_size(), like.device, job, way_out)
