"""Exact GP regression on paths."""

from __future__ import annotations

from collections.abc import Iterable
from datetime import timedelta
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from gpytorch.means import Mean
from gpytorch.models import ExactGP
from torch import Tensor, nn

from gpsig.data.prefixes import gap_positions
from gpsig.data.relatives import read_groups
from gpsig.data.targets import Targets, check_outputs_are_observed, read_targets
from gpsig.data.typing import CovariatesLike, LabelsLike, Numbers, PathsLike, TimesLike
from gpsig.kernels.lifts import StaticKernel
from gpsig.models.base.saving import ROWS_TRIED
from gpsig.models.covariates import kernel_on_rows
from gpsig.models.defaults import default_parts, with_outputscale
from gpsig.models.exact.footprints import FITTING, PREDICTING, growth_of, require_room
from gpsig.models.exact.posterior import ExactPosterior
from gpsig.models.exact.running import check_takes_prefixes, options_for_prefixes, training_until
from gpsig.models.exact.sharing import join_processes
from gpsig.models.exact.training import FitOptions, train
from gpsig.models.exact.windows import for_any_windows
from gpsig.models.inputs.parts import check_own_kernel
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.inputs.rows import Inputs
from gpsig.models.options import Length, ModelOptions
from gpsig.models.outputs import gaussian_outputs, without_lone_output_axis
from gpsig.runtime.distributed import own_rank
from gpsig.runtime.options import check_integer, check_number


class ExactPathGP(ExactPosterior):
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
    variance_factor: float | None = None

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
        row_format, reading, training = RowFormat.learn(
            paths,
            times,
            covariates,
            channels=channels,
            transform=transform,
            add_time=add_time,
            covar_module=covar_module,
        )
        count = len(training)
        values, target_names = read_targets(targets, count, reading.ids, allow_missing=True)
        check_outputs_are_observed(values, target_names)
        groups = None if groups is None else read_groups(groups, count, reading.ids)
        if isinstance(likelihood, FixedNoiseGaussianLikelihood) and likelihood.noise.shape != (count,):
            raise ValueError(f"Expected {count} fixed noise variances, got shape {tuple(likelihood.noise.shape)}.")
        options = ModelOptions(
            static_kernel, transform, add_time, order, covar_module, mean_module, likelihood, standardize, depth
        ).with_views(views, length)
        self._build(row_format, training, Targets(values, target_names), options)
        self.groups = groups
        self._gaps = gap_positions(reading)

    def _build(self, row_format: RowFormat, training: Inputs, targets: Targets, options: ModelOptions) -> None:
        """All that the constructor does once its input has been read."""
        paths = training.paths
        shape = torch.Size([len(paths), paths.longest, paths.channels])
        require_room(PREDICTING, shape, paths.points)
        growth = 1.0
        parts = None
        kernel = options.covar_module
        if kernel is None:
            parts = default_parts(paths, row_format, options)
            growth = growth_of(parts.features, paths)
            require_room(PREDICTING, shape, paths.points, growth)
            kernel = with_outputscale(kernel_on_rows(parts, training, row_format, options, applies_features=True))
            kernel = for_any_windows(kernel, paths, row_format, options)
        else:
            check_own_kernel(kernel, options, has_covariates=training.covariates is not None)

        rows = training.rows()
        values = targets.values.to(rows)
        likelihood, units = gaussian_outputs(values, options.likelihood, options.standardize)
        ExactGP.__init__(self, rows, without_lone_output_axis(values), likelihood)
        self._set_up(row_format, options, kernel, units)
        self.target_names = targets.names
        self._one_column = values.shape[1:] == (1,)
        self._growth = growth
        self._default_parts = parts
        self.to(rows)

    def fit(
        self,
        *,
        steps: int = 40,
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

        A sum of views is learned from at most 512 paths, in two rounds: first the parts' weights, and then with those
        the scales of the signature kernel and of the three weightiest views. Predictions use all the paths.

        Args:
            steps: The most gradient steps to take, in each round.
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
        steps = check_integer("steps", steps, least=0)
        lr = check_number("lr", lr, above=0)
        (rows,) = self.train_inputs
        require_room(FITTING, self._format.split(rows)[0].shape, rows, self._growth)
        if distributed:
            join_processes(self, *self._observed_data())
            verbose = verbose and own_rank() == 0
        self.variance_factor = train(self, FitOptions(steps, lr, calibrate, distributed, verbose))
        return self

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
        standardised = self._held_out(self._relatives())
        mean = self._with_output_axis(self.train_targets) - self.target_scale * standardised.errors
        variance = (self.target_scale**2 * standardised.variance).expand_as(mean).clone()
        return self._like_targets(mean.squeeze(-1)), self._like_targets(variance.squeeze(-1))

    def until(self, time: float | timedelta, *, steps: int = 40, lr: float = 0.1, verbose: bool = True) -> Self:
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
        check_takes_prefixes(self)
        row_format, reading, training = training_until(self._format, self.train_inputs[0].detach(), self._gaps, time)
        model = type(self).__new__(type(self))
        model._build(row_format, training, self._targets_as_given(), options_for_prefixes(self._options))
        model.groups = self.groups
        model._gaps = gap_positions(reading)
        return model.fit(steps=steps, lr=lr, verbose=verbose)

    def _targets_as_given(self) -> Targets:
        return Targets(self._like_targets(self.train_targets.detach()), self.target_names)

    def _a_few_rows(self) -> Tensor:
        return self.train_inputs[0][:ROWS_TRIED]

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
