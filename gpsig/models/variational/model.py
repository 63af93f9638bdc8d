"""Sparse variational GPs on paths, for any likelihood and any number of paths."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from numbers import Real
from typing import Any, NamedTuple, Self

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood, Likelihood
from gpytorch.means import Mean
from gpytorch.models import ApproximateGP
from torch import Tensor, nn

from gpsig.data.paths import RaggedPaths
from gpsig.data.relatives import Relatives
from gpsig.data.targets import Targets
from gpsig.data.typing import CovariatesLike, LabelsLike, Numbers, PathsLike, TimesLike
from gpsig.gp.conditioning import Gram
from gpsig.gp.covariances import Covariance, deferred
from gpsig.gp.gaussian import whiten
from gpsig.gp.inducing import InducingBlock, JointInducingBlock, inducing_block
from gpsig.gp.likelihoods.classes import POINTS_AT_ONCE
from gpsig.gp.likelihoods.real import Predictive
from gpsig.kernels.lifts import StaticKernel
from gpsig.models.base import Factorised, PathGP
from gpsig.models.calibration import widen
from gpsig.models.defaults import DefaultParts, default_parts, kernel_on_rows, with_outputscale
from gpsig.models.inputs.checks import check_own_kernel, check_times_may_move
from gpsig.models.inputs.row_format import Inputs, RowFormat, joined
from gpsig.models.options import Length, ModelOptions
from gpsig.models.outputs import GAUSSIAN_LIKELIHOODS, without_lone_output_axis
from gpsig.models.variational.batches import BatchLike, OwnBatches, make_batches
from gpsig.models.variational.calibration import held_out_errors, search_relatives, sharpen
from gpsig.models.variational.checkpoints import Checkpoint, RunOptions
from gpsig.models.variational.inducing import (
    SHORTEST,
    InducingOptions,
    InducingPosterior,
    learning_units,
    random_sample,
    read_inducing,
    require_room,
    starting_points,
)
from gpsig.models.variational.start import starting_logit_variance, views_of
from gpsig.models.variational.targets import (
    HEAVY_TAILED,
    EncodedTargets,
    check_support,
    class_probabilities,
    likelihood_and_units,
    read_training_targets,
)
from gpsig.models.variational.training import (
    USUAL_BATCH,
    default_batch_size,
    epochs_to_run,
    paths_in_epoch,
    solve_posterior,
    train,
)
from gpsig.runtime.distributed import alone, require_group
from gpsig.runtime.hosting import eager
from gpsig.runtime.options import check_integer, check_number
from gpsig.storage.files import FileName
from gpsig.storage.fingerprints import path_checksums
from gpsig.transforms.describing import Describing


class Observations(NamedTuple):
    """What one conditioning added. `variances` are NaN if it had the likelihood's noise."""

    rows: Tensor
    targets: Tensor
    variances: Tensor


class VariationalPathGP(PathGP, ApproximateGP):  # type: ignore[misc]
    """A GP summarised by inducing paths, for any likelihood and any number of paths. All outputs share one Gram.

    The function's values `u` at the inducing paths get a normal distribution `q(u)`, and training maximises the
    evidence lower bound

        Σᵢ E_q log p(yᵢ | f(xᵢ)) − KL(q(u) ‖ p(u)).

    The default kernel is the exact model's weighted sum over views of the path: see `default_kernel`.

    The training paths take memory in proportion to their points: only those of like length are padded together.

    Args:
        paths: The training paths, as for `ExactPathGP`, or a fair sample of them if they will be streamed to `fit`.
        targets: Their `(n,)` or `(n, outputs)` targets, or their labels, of any hashable type. Of several outputs
            with Gaussian noise, any may be missing for a path: NaN, None or masked.
        covariates: Fixed facts about each path, as for `ExactPathGP`. Each inducing path gets its own.
        groups: With Gaussian noise, a label for each path, as for `ExactPathGP`. By default, overlapping windows and
            copies are found.
        channels: The channels of packed rows, time included.
        times: As in `pack`.
        likelihood: `"gaussian"` (the default), `"student_t"` for targets with outliers, `"poisson"` for counts,
            `"bernoulli"`, `"multiclass"`, or a GPyTorch likelihood.
        classes: All the labels, in the order of `predict_proba`'s columns. By default those in `targets`: sorted if
            they can be, and otherwise as they first appear.
        inducing: How many inducing paths to start from the data, or the paths or packed rows themselves.
        inducing_length: Their number of points for the signature kernel. By default they are kept whole. For one
            signature kernel alone, those from the data get three quarters of the median length, up to 32.
        learn_inducing: Whether `fit` moves them. By default it does, unless the kernel is a sum of views.
        static_kernel: Replaces the RBF lift. It sees the channels after `transform`, standardised.
        transform: A module applied to the paths first.
        add_time: Whether to add the step number as a channel, as for `ExactPathGP`.
        order: The signature kernel's order.
        depth: Use `TruncatedSignatureKernel` with so many levels, in place of the whole signature.
        views: As in `default_kernel`.
        length: As in `default_kernel`.
        covar_module: Replaces the whole kernel, and gets the rows untouched.
        mean_module: Replaces the constant mean.
        standardize: Whether the mean and the kernel describe standardised targets, where the noise is additive.

    Attributes:
        classes: The labels, as a list in the order of `predict_proba`'s columns, or None for real targets.
        train_targets: `(n,)` or `(n, outputs)` targets, or each label's position in `classes`.
        variational_strategy: Holds `q(u)`. Its `inducing_points` are the inducing paths, as packed rows of the
            channels that the kernel sees. Under a sum of views, each row begins with the views' numbers.
        features: The map from paths to the standardised paths among which the inducing ones live.
        groups: The given groups as integers from 0, on the CPU, or None.
        variance_factor: By which this object's last `fit` raised the signal and the noise, or None if it has had none.

    Raises:
        ValueError: If a path or a target cannot be read, or an option is wrong or contradicts another.

    Examples:
        >>> import numpy as np
        >>> from gpsig.models import VariationalPathGP
        >>> paths = np.random.default_rng(0).normal(size=(100, 5, 1)).cumsum(axis=1)
        >>> labels = np.where(paths[:, -1, 0] > paths[:, 0, 0], "rises", "falls")
        >>> model = VariationalPathGP(paths, labels, likelihood="bernoulli", inducing=8)
        >>> probabilities = model.fit(epochs=15, verbose=False).predict_proba([[0, 1, 2], [0, -1, -1, -3]])
        >>> [model.classes[best] for best in probabilities.argmax(1)]
        ['rises', 'falls']
    """

    _STORED_KIND = "variational model"
    variational_strategy: InducingPosterior
    features: nn.Sequential
    classes: list[Hashable] | None
    _inducing_options: InducingOptions
    _training: Inputs
    _observations: list[Observations]
    _found: tuple[Tensor | None, Relatives | None] | None = None  # `relatives`, after the groups they were found under

    def __init__(
        self,
        paths: PathsLike,
        targets: Numbers | LabelsLike,
        *,
        covariates: CovariatesLike | None = None,
        groups: LabelsLike | None = None,
        channels: int | None = None,
        times: TimesLike | None = None,
        likelihood: Likelihood | str | None = None,
        classes: LabelsLike | None = None,
        inducing: int | PathsLike = 256,
        inducing_length: int | None = None,
        learn_inducing: bool | None = None,
        static_kernel: StaticKernel | None = None,
        transform: nn.Module | None = None,
        add_time: bool | None = None,
        order: int = 2,
        depth: int | None = None,
        views: Iterable[str] | None = None,
        length: Length = "auto",
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        standardize: bool = True,
    ) -> None:
        if inducing_length is not None:
            inducing_length = check_integer("inducing_length", inducing_length, least=SHORTEST)
        options = ModelOptions(
            static_kernel, transform, add_time, order, covar_module, mean_module, likelihood, standardize, depth
        ).with_views(views, length)
        row_format, reading, training = RowFormat.learn(paths, times, covariates, options, channels)
        training = training.map(Tensor.detach)
        encoded = read_training_targets(targets, reading, likelihood, classes)
        checksums = None
        if isinstance(inducing, Real):
            start = random_sample(training, check_integer("inducing", inducing, least=1))
        else:
            start = read_inducing(inducing, row_format, transform, covar_module)  # type: ignore[arg-type]
            start = start.map(lambda values: values.detach().to(training.paths.points))
            checksums = path_checksums(start.paths)
        inducing_options = InducingOptions(checksums, inducing_length, learn_inducing)
        self._build(row_format, training, encoded, options, start, inducing_options)
        if groups is not None and not isinstance(self.likelihood, GAUSSIAN_LIKELIHOODS):
            raise ValueError("groups= needs Gaussian noise. For labels, give the groups to SignatureGPClassifier.")
        self.groups = reading.groups(groups)
        if self.classes is None:
            check_support(self.likelihood, self.train_targets)

    def _build(
        self,
        row_format: RowFormat,
        training: Inputs,
        targets: EncodedTargets,
        options: ModelOptions,
        start: Inputs,
        inducing: InducingOptions,
    ) -> None:
        """All that the constructor does once its input has been read. The inducing paths begin as `start`."""
        likelihood, units = likelihood_and_units(options.likelihood, targets, options.standardize)
        learn_inducing = inducing.learned is None or bool(inducing.learned)
        parts = None
        if options.covar_module is None:
            labels = None if targets.classes is None or options.sums_views else targets.values
            parts = _default_kernel(training, row_format, options, labels)
        else:
            check_own_kernel(options.covar_module, options, has_covariates=training.covariates is not None)
            if learn_inducing:
                check_times_may_move(options.covar_module)

        features = nn.Sequential() if parts is None else parts.features
        points = starting_points(start.paths, features, inducing, options.covar_module, training.paths.longest)
        rows = joined(points, start.covariates)
        # Features are standardised already, but the rows for the user's own kernel may be in any units.
        is_unscaled = learn_inducing and parts is None
        is_shared = isinstance(likelihood, GaussianLikelihood) and units.outputs_are_alike
        require_room(len(rows), 1 if is_shared else len(units.scale), rows)
        row_units = learning_units(points, start.covariates, row_format, is_unscaled)
        posterior = InducingPosterior(rows, row_units, outputs=len(units.scale), shared=is_shared)
        posterior.raw_inducing_points.requires_grad_(learn_inducing)

        ApproximateGP.__init__(self, posterior)
        self._set_up(row_format, options, parts, Targets(targets.values, targets.names), units)
        if self.output_covariance is not None:
            self.output_covariance.coupling.requires_grad_(False)  # the bound does not depend on it, and `fit` sets it
        self.likelihood = likelihood
        self.features = features
        self.classes = targets.classes
        self.train_targets = without_lone_output_axis(targets.values).detach()
        self._training = Inputs(training.paths, training.covariates)
        self._observations = []
        self._inducing_options = inducing
        self.to(training.paths.points)

    def fit(
        self,
        batches: Iterable[BatchLike] | None = None,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        num_paths: int | None = None,
        lr: float = 0.04,
        natural_lr: float = 0.1,
        calibrate: bool = True,
        checkpoint: FileName | None = None,
        checkpoint_every: int = 100,
        seed: int = 0,
        verbose: bool = True,
    ) -> Self:
        """Learn the kernel and the posterior.

        A sum of views is learned by `ExactPathGP`'s fit, from up to 1,024 of the model's own paths, and then stays as
        it is. The inducing paths are chosen under it. Any other kernel is learned in the steps on minibatches, which
        maximise the evidence lower bound: natural gradients for the posterior, and Adam for everything else. With
        Gaussian noise and no `batches`, one exact pass ends the fit.

        If `torch.distributed` is initialised, every process must call this, and they train one model together.

        Args:
            batches: A DataLoader or other iterable of `(paths, targets)`, `(paths, targets, times)` or
                `(paths, targets, times or None, covariates)`, holding this process's share. By default, the paths
                that the model was made with.
            epochs: Passes of steps over the data. By default enough for 100,000 paths, or for as many steps of a
                card's larger default batch, and between 1 and 300. A sum of views takes 30 % of that, or none if the
                exact pass leaves nothing to learn.
            batch_size: Paths in a step, over all processes, when `batches` is not given. By default 256, or on a card
                a 32nd of the paths, between 256 and 4,096.
            num_paths: The paths in one pass, over all processes. Needed where `batches` cannot be counted unread.
            lr: Adam's learning rate at the start. It decays to zero. At 0, only the posterior is learned.
            natural_lr: The natural-gradient rate at the start, at most 1.
            calibrate: Whether to hold out some of the model's own paths afterwards, each with its relatives, if there
                are no `batches`. With Gaussian noise, the learned variances are then raised until the intervals hold.
                For classes, the latent means are scaled until the probabilities do. Under any other kernel than a sum
                of views, only the first is done, and only for related paths.
            checkpoint: A file to save progress in. If it exists, training resumes from it, provided that the model's
                options, its data and these options are those of the stored run. `epochs` may be raised.
            checkpoint_every: Steps between saves.
            seed: Decides the shuffling of the paths, and any other draw from Torch's generator.
            verbose: Whether to show a progress bar.

        Returns:
            This model, in evaluation mode.

        Raises:
            ValueError: If an option is wrong, or the checkpoint is damaged or from a run with other settings. The
                message names the setting, and the file is left as it is.
            OSError: If the checkpoint cannot be written. The model keeps its progress, and is the error's `model`.
            NumericalError: If the bound or its gradient is not finite.

        Examples:
            >>> import numpy as np
            >>> from gpsig.models import VariationalPathGP
            >>> paths = np.random.default_rng(0).normal(size=(120, 4, 1)).cumsum(axis=1)
            >>> ends = paths[:, -1, 0]
            >>> batches = [(paths[:50], ends[:50]), (paths[50:100], ends[50:100])]
            >>> model = VariationalPathGP(*batches[0], inducing=8).fit(batches, epochs=8, verbose=False)
            >>> bool(np.corrcoef(model.predict(paths[100:])[0].cpu(), ends[100:])[0, 1] > 0.8)
            True
        """
        lr = check_number("lr", lr, least=0)
        natural_lr = check_number("natural_lr", natural_lr, above=0, most=1)
        checkpoint_every = check_integer("checkpoint_every", checkpoint_every, least=1)
        seed = check_integer("seed", seed, least=0)
        if batches is not None and self.groups is not None:
            raise ValueError("The groups belong to the model's own paths, so leave out batches=.")
        run_file = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_every)
        enlargement = 1.0
        if batch_size is None:
            count = len(self.train_targets) if batches is None else 0
            batch_size = default_batch_size(count, self.target_scale.device, run_file)
            enlargement = batch_size / USUAL_BATCH
        source = make_batches(self, batches, batch_size, seed)
        num_paths = paths_in_epoch(source, num_paths)
        from_sample = views_of(self) is not None and not (run_file is not None and run_file.predates_views)
        epochs = epochs_to_run(source, epochs, num_paths, enlargement, from_sample)
        options = RunOptions(epochs, num_paths, lr, natural_lr, seed, from_sample)
        train(self, source, options, run_file, verbose)
        self.variance_factor = 1.0
        if isinstance(source, OwnBatches):
            self._finish(source, calibrate=calibrate and lr > 0, from_sample=from_sample)
        if self.output_covariance is not None:
            self.output_covariance.correlation = self.variational_strategy.correlation()
        return self

    def _finish(self, source: OwnBatches, *, calibrate: bool, from_sample: bool) -> None:
        """What only a fit on the model's own paths can do. No checkpoint holds it, so it is done once."""
        if isinstance(self.likelihood, GAUSSIAN_LIKELIHOODS):
            # A kernel that the bound has learned errs on the wide side, unless the paths are related.
            if calibrate and (from_sample or self.relatives is not None):
                self.variance_factor = widen(self, held_out_errors(self, self.relatives), self.relatives)
            solve_posterior(self, source, verbose=False)
        elif calibrate and from_sample and self.classes is not None:
            sharpen(self, source.projections)

    def fit_posterior(
        self,
        batches: Iterable[BatchLike] | None = None,
        *,
        batch_size: int = 1024,
        distributed: bool = False,
        verbose: bool = True,
    ) -> Self:
        """With Gaussian noise, find the best posterior for the present hyperparameters exactly, in one pass.

        Args:
            batches: As in `fit`. They need not be countable.
            batch_size: Paths solved at once, when `batches` is not given. It does not change the result.
            distributed: Whether the processes of `torch.distributed` make the pass together, as they do in `fit`.
            verbose: Whether to show a progress bar.

        Returns:
            This model, in evaluation mode.

        Raises:
            ValueError: If the likelihood is not Gaussian.

        Examples:
            >>> from gpsig.models import VariationalPathGP
            >>> paths = [[0, 1, 2], [0, -1, -2]]
            >>> model = VariationalPathGP(paths, [10.0, 20.0]).fit_posterior(verbose=False)
            >>> model.predict(paths)[0].round().tolist()
            [10.0, 20.0]
        """
        if not isinstance(self.likelihood, GAUSSIAN_LIKELIHOODS):
            raise ValueError(f"A {type(self.likelihood).__name__} has no closed-form posterior. Use fit.")
        if distributed:
            require_group()
        with nullcontext() if distributed else alone():
            solve_posterior(self, make_batches(self, batches, batch_size, seed=0), verbose)
        return self

    @eager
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

    @torch.no_grad()
    def predict_proba(
        self, paths: PathsLike, *, times: TimesLike | None = None, covariates: CovariatesLike | None = None
    ) -> Tensor:
        """The probability of each class for each path, in bounded memory.

        Args:
            paths: Paths of any lengths, or packed rows.
            times: Their times, if the model was trained with times.
            covariates: Their covariates, if the model was trained with covariates.

        Returns:
            `(n, classes)`, with the columns in the order of `classes`.

        Raises:
            ValueError: If the model is not a classifier.

        Examples:
            >>> from gpsig.models import VariationalPathGP
            >>> model = VariationalPathGP([[0, 1, 2], [0, -1, -2]], ["up", "down"], likelihood="bernoulli")
            >>> model.classes
            ['down', 'up']
            >>> model.fit(epochs=10, verbose=False).predict_proba([[0, 1, 3]]).round().tolist()
            [[0.0, 1.0]]
        """
        if self.classes is None:
            raise ValueError('predict_proba needs likelihood="bernoulli" or "multiclass". Use predict.')
        return self._at_each_path(partial(class_probabilities, self.likelihood), paths, times, covariates)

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

    @property
    def relatives(self) -> Relatives | None:
        """The training paths that are held out together, or None if all are independent.

        They are the groups that you gave, or else the windows, prefixes and copies that the values show. Those are
        sought among the first four million points, and only if there are some among the first 4,096 paths.

        Examples:
            >>> import numpy as np
            >>> from gpsig.models import VariationalPathGP
            >>> walks = np.random.default_rng(0).normal(size=(4, 12)).cumsum(axis=1)
            >>> VariationalPathGP(walks.repeat(2, axis=0), walks[:, -1].repeat(2)).relatives
            Relatives(copies: 8 of 8 paths, in 4 of 4 groups)
        """
        if self._found is None or self._found[0] is not self.groups:
            self._found = (self.groups, search_relatives(self))
        return self._found[1]

    def named_variational_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """Those of `q(u)`, which GPyTorch's `variational_parameters` also lists.

        Yields:
            Each one's name, and the parameter.

        Examples:
            >>> from gpsig.models import VariationalPathGP
            >>> list(dict(VariationalPathGP([[0, 1], [0, -1]], [1.0, -1.0]).named_variational_parameters()))
            ['variational_strategy.mean', 'variational_strategy.precision_root']
        """
        for name in ("mean", "precision_root"):
            yield f"variational_strategy.{name}", getattr(self.variational_strategy, name)

    def named_hyperparameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """All the other parameters, with the inducing paths, which GPyTorch's `hyperparameters` also lists.

        Yields:
            Each one's name, and the parameter.

        Examples:
            >>> from gpsig.models import VariationalPathGP
            >>> next(VariationalPathGP([[0, 1], [0, -1]], [1.0, -1.0]).named_hyperparameters())[0]
            'variational_strategy.raw_inducing_points'
        """
        variational = dict(self.named_variational_parameters())
        yield from ((name, parameter) for name, parameter in self.named_parameters() if name not in variational)

    # The posterior

    def _latent(self, rows: Tensor) -> MultivariateNormal:
        given = self._factorised()
        if self._observations or self.output_covariance is not None:
            return self._distribution(self._query(rows, given))
        (inducing,) = given.blocks
        # The copy is read later, when the caller's own rows may have been overwritten.
        embedded = self._embedded(rows.clone())
        projection = whiten(inducing.root, given.gram(inducing.rows, embedded))
        mean = self._prior_mean(rows) + projection.mT @ inducing.white_residual

        # The variance has two parts: what the inducing values leave open, and what is not known about those.
        uncertain = deferred(lambda: inducing.covariance_root(projection))

        def covariance() -> Tensor:
            left_open = given.gram(embedded) - projection.mT @ projection
            return left_open[..., None, :, :] + uncertain().mT @ uncertain()

        def variance() -> Tensor:
            left_open = given.gram(embedded, diag=True) - projection.square().sum(-2)
            return left_open[..., None, :] + uncertain().square().sum(-2)

        return self._in_target_units(mean, Covariance(covariance, variance, self.target_scale.clone(), mean.shape[:-1]))

    def _with_noise(self, latent: MultivariateNormal, noise: bool | Tensor) -> MultivariateNormal:
        if noise is True and isinstance(self.likelihood, HEAVY_TAILED):
            with self._constant_if_predicting(self.likelihood):
                noise = self._with_output_axis(self.likelihood.forward(latent.mean.detach()).variance)
        return super()._with_noise(latent, noise)

    def _moments(self, latent: MultivariateNormal, observation_noise: bool) -> Tensor:
        if not observation_noise or isinstance(self.likelihood, GAUSSIAN_LIKELIHOODS + HEAVY_TAILED):
            return super()._moments(latent, observation_noise)
        return self._with_output_axis(torch.stack(self._predictive(latent).moments()))

    def _quantiles(self, latent: MultivariateNormal, levels: list[float]) -> Tensor:
        if isinstance(self.likelihood, GAUSSIAN_LIKELIHOODS):
            return super()._quantiles(latent, levels)
        predictive = self._predictive(latent)
        return self._with_output_axis(torch.stack([predictive.quantile(level) for level in levels]))

    def _predictive(self, latent: MultivariateNormal) -> Predictive:
        if self.classes is not None:
            raise ValueError("A new observation is a class, which has no mean and no quantiles. Use predict_proba.")
        return Predictive(self.likelihood, latent.mean, latent.variance)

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

    def _entries_per_path(self) -> int:
        outputs, inducing = self.variational_strategy.mean.shape
        described = sum(len(part.centres) for part in self.features if isinstance(part, Describing))
        return outputs * max(inducing, POINTS_AT_ONCE) + described

    # The data that it holds

    def _training_inputs(self) -> Inputs:
        return self._training

    def _observed_data(self) -> list[Tensor]:
        return [tensor for added in self._observations for tensor in added]

    def _held_data(self) -> list[object]:
        return [self._training, self.train_targets, self._observations, self._found]

    def _observed_pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [] if self.batch_shape else [(added.rows, added.targets) for added in self._observations]

    def _remember(self, rows: Tensor, targets: Tensor, variances: Tensor | None) -> None:
        if variances is None:
            variances = targets.new_full(targets.shape[-2:], torch.nan)
        added = Observations(rows.clone(), targets.clone(), variances.clone())
        # The list is shared with the model that was conditioned, so it is replaced and not extended.
        self._observations = [*self._observations, added]

    def _stored_data(self) -> dict[str, Any]:
        return {
            "points": self._training.paths.points,
            "lengths": self._training.paths.lengths,
            "covariates": self._training.covariates,
            "targets": self._like_targets(self.train_targets),
            "target_names": self.target_names,
            "classes": self.classes,
            "groups": self.groups,
            "inducing": len(self.variational_strategy.raw_inducing_points),
            "inducing_options": asdict(self._inducing_options),
            "observations": [[tensor.detach().cpu() for tensor in added] for added in self._observations],
        }

    def _restore(self, row_format: RowFormat, options: ModelOptions, data: dict[str, Any]) -> None:
        training = Inputs(RaggedPaths(data["points"], data["lengths"]), data["covariates"])
        targets = EncodedTargets(data["targets"], data["target_names"], data["classes"])
        # The state replaces these, and says which parameters are learned.
        start = training[training.paths.lengths.argmin().repeat(data["inducing"])]
        inducing = InducingOptions(**data["inducing_options"])
        self._build(row_format, training, targets, options, start, inducing)
        self.groups = data["groups"]
        self._observations = [Observations(*added) for added in data["observations"]]

    def _rebuild_kernel(self, row_format: RowFormat, options: ModelOptions, windows_term: bool) -> DefaultParts:
        if self._format.keeps_gaps and not options.keeps_gaps:
            self._training = self._format.filled(self._training)
            self._format = replace(self._format, keeps_gaps=False)
        # The inducing rows take any width from the state, which also holds the variance that labels would start.
        parts = _default_kernel(self._training, row_format, options, labels=None)
        self.features = parts.features
        return parts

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


def _default_kernel(
    training: Inputs, row_format: RowFormat, options: ModelOptions, labels: Tensor | None
) -> DefaultParts:
    """The whole takes rows of the parts' `features`. `labels` are the classes' positions, for a classifier."""
    parts = default_parts(training.paths, row_format, options)
    kernel = kernel_on_rows(parts, training, row_format, options, applies_features=False)
    variance = 1.0 if labels is None else starting_logit_variance(training, labels, parts.features, kernel)
    parts.whole = with_outputscale(kernel, start=variance)
    return parts
