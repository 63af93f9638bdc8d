"""What both models are: a GP on rows that predicts, is told of more, and can be stored."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import torch
from botorch import settings as botorch_settings
from botorch.acquisition.objective import PosteriorTransform
from botorch.models.gpytorch import GPyTorchModel
from botorch.models.model import FantasizeMixin, Model
from botorch.models.transforms.input import InputTransform
from botorch.models.transforms.outcome import OutcomeTransform
from botorch.posteriors import GPyTorchPosterior, Posterior
from botorch.sampling import MCSampler
from gpytorch import Module, settings
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import Likelihood
from gpytorch.means import ConstantMean, Mean
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor, nn

from gpsig.data.ids import NO_IDS, Ids
from gpsig.data.paths import Chunks, RaggedPaths
from gpsig.data.relatives import Relatives
from gpsig.data.scaling import evenly_spaced
from gpsig.data.schema import Schema
from gpsig.data.targets import Targets
from gpsig.data.typing import CovariatesLike, Numbers, PathsLike, TimesLike
from gpsig.gp.conditioning import Gram, Pairs, Query, SolvedRows
from gpsig.gp.correlations import OutputCovariance
from gpsig.gp.covariances import Covariance, Deferred, DeferredCovariance, KroneckerCovariance, normal, with_covariance
from gpsig.gp.joint import JointQuery
from gpsig.gp.likelihoods.noise import ScaledGaussianLikelihood
from gpsig.kernels.lifts import StaticKernel
from gpsig.kernels.tree import dense_gram, takes_any_width
from gpsig.models import explaining, saving
from gpsig.models.defaults import DefaultParts
from gpsig.models.hosts import JoinableRows, OutputSubset, plain
from gpsig.models.inputs.checks import check_fits_in
from gpsig.models.inputs.row_format import Inputs, RowFormat
from gpsig.models.novelty import Novelty, Sensors
from gpsig.models.options import ModelOptions, is_plain_mean
from gpsig.models.outputs import Units, read_new_noise, read_new_targets
from gpsig.models.snapshots import Fingerprint, gram_as_it_is
from gpsig.runtime.autograd import frozen
from gpsig.runtime.hosting import eager
from gpsig.storage import files

CHUNK_ENTRIES = 2**22  # the most kernel entries that a prediction holds at once

AnyQuery: TypeAlias = Query | JointQuery


class Factorised(NamedTuple):
    """All that a model has observed. Later changes to the model do not reach it."""

    gram: Gram
    blocks: list[Any]  # those of `conditioning` or, for outputs with a covariance of their own, those of `joint`
    solved: SolvedRows | None = None  # the training rows, if their Gram can be read back
    follows_data: bool = False  # whether gradients flow back to the observations


class Cache(NamedTuple):
    """A factorised posterior, and the state of the model under which it holds."""

    fingerprint: Fingerprint
    factorised: Factorised


class PathGP(GPyTorchModel, FantasizeMixin):  # type: ignore[misc]
    """A GP on rows. Its mean and kernel describe standardised outputs; all that it returns is in the targets' units.

    Its posterior is a list of factorised blocks, to which each conditioning adds one. That is kept until the model
    changes.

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
    groups: Tensor | None
    variance_factor: float | None = None
    _format: RowFormat
    _options: ModelOptions
    _default_parts: DefaultParts | None  # None under the user's own kernel
    _one_column: bool  # whether the targets came as `(n, 1)`, which predictions then follow
    prediction_strategy: Cache | None = None  # GPyTorch clears this attribute whenever the training data changes
    _STORED_KIND: ClassVar[str]

    def _set_up(
        self, row_format: RowFormat, options: ModelOptions, parts: DefaultParts | None, targets: Targets, units: Units
    ) -> None:
        self._format = row_format
        self._options = options
        self._default_parts = parts
        self._one_column = targets.values.shape[1:] == (1,)
        self.schema = row_format.schema
        self.target_names = targets.names
        self.groups = None
        self.covar_module: Kernel = options.covar_module if parts is None else parts.whole
        self.mean_module = ConstantMean() if options.mean_module is None else options.mean_module
        self.register_buffer("target_centre", units.centre)
        self.register_buffer("target_scale", units.scale)
        self._num_outputs = len(units.scale)
        self.output_covariance = None if units.outputs_are_alike else OutputCovariance(len(units.scale))
        self.register_state_dict_post_hook(saving.add_record)
        self.register_load_state_dict_pre_hook(saving.prepare_for_state)

    # Predicting

    @eager
    def forward(self, rows: Tensor) -> MultivariateNormal:
        """The prior at `(..., n, width)` packed rows, in the targets' units. It solves no entry until that is read.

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

    @eager
    def posterior(  # type: ignore[override]  # as in BoTorch's own models of several outputs
        self,
        X: PathsLike,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: PosteriorTransform | None = None,
        *,
        covariates: CovariatesLike | None = None,
    ) -> Posterior:
        """The joint posterior, as BoTorch's acquisition functions take it. It puts the model in evaluation mode.

        Args:
            X: `(..., q, width)` packed rows of any width, or `q` paths.
            output_indices: The outputs to keep. By default, all.
            observation_noise: Whether to add the likelihood's noise, or `(..., q, outputs)` variances to add.
            posterior_transform: Applied to the result.
            covariates: Those of the paths, unless `X` holds the rows that the model's `pack` makes.

        Returns:
            A posterior over `(..., q, outputs)` values, which can be differentiated with respect to `X`.

        Examples:
            >>> import torch
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0])
            >>> posterior = model.posterior([[0, 1, 3], [0, -1], [0, 2]])
            >>> posterior.rsample(torch.Size([100])).shape
            torch.Size([100, 3, 1])
        """
        self._leave_training_mode()
        if hasattr(self, "input_transform") or covariates is not None:
            X = self.transform_inputs(self._read_rows(X, covariates)[0])
        distribution = self._with_noise(self(X), observation_noise)
        chosen = None
        if output_indices and self.num_outputs > 1 and list(output_indices) != list(range(self.num_outputs)):
            chosen = list(output_indices)
            distribution = distribution.of_outputs(chosen)
        posterior = self._untransformed(distribution, X, chosen)
        return posterior if posterior_transform is None else posterior_transform(posterior=posterior, X=X)

    @eager
    @torch.no_grad()
    def predict(
        self,
        paths: PathsLike,
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
        observation_noise: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance at each path, in bounded memory and with no gradient.

        Args:
            paths: Paths of any lengths, or packed rows.
            times: Their times, if the model was trained with times.
            covariates: Their covariates, if the model was trained with covariates.
            observation_noise: Whether the variance is that of a new observation.

        Returns:
            The mean and the variance, each `(n,)` or `(n, outputs)` like the targets. For classes they describe the
            latent functions, and `predict_proba` gives the probabilities.

        Raises:
            ValueError: If the paths are not like the training paths in their channels, columns or times.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0])
            >>> mean, variance = model.predict([[0, 1, 2], [5, -3, 4, 0]])
            >>> round(mean[0].item())
            10
            >>> bool(variance[0] < variance[1])  # it is surer of the path that it has seen
            True
        """
        moments = partial(self._moments, observation_noise=observation_noise)
        both = self._at_each_path(moments, paths, times, covariates)
        mean, variance = self._like_targets(both.squeeze(-1))
        return mean.clone(), variance.clone()

    @torch.no_grad()
    def quantiles(
        self,
        paths: PathsLike,
        levels: Sequence[float],
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> Tensor:
        """Quantiles of a new observation at each path, under the model's likelihood.

        Args:
            paths: Paths of any lengths, or packed rows.
            levels: Chances between 0 and 1, such as `[0.05, 0.95]` for a 90 % interval.
            times: As in `predict`.
            covariates: As in `predict`.

        Returns:
            `(n, levels)`, or `(n, outputs, levels)` for several outputs. Those of counts are whole numbers.

        Raises:
            ValueError: If a level is not between 0 and 1, or the model is a classifier.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0])
            >>> model.quantiles([[0, 1, 2]], [0.05, 0.5, 0.95]).round().tolist()
            [[8.0, 10.0, 13.0]]
        """
        chances = torch.as_tensor(levels, dtype=torch.float64)
        if chances.ndim != 1 or not len(chances) or not ((chances > 0) & (chances < 1)).all():
            raise ValueError(f"levels must be a list of chances between 0 and 1, such as [0.05, 0.95], got {levels!r}.")
        values = self._at_each_path(partial(self._quantiles, levels=chances.tolist()), paths, times, covariates)
        if hasattr(self, "outcome_transform"):
            values = self.outcome_transform.untransform(values)[0]
        return self._like_targets(values.squeeze(-1)).movedim(0, -1)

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
            `(n, width)` rows, in the model's dtype and on its device. If they differ in width from the training rows,
            `torch.cat` pads whichever are narrower, so BoTorch can join the two.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0], covariates=[["A", 0.5], ["B", 0.7]])
            >>> model.pack([[3, 4, 5]], covariates=[["B", 0.6]]).tolist()
            [[3.0, 4.0, 5.0, 1.0, 0.6]]
        """
        inputs = self._read(paths, times, covariates)
        rows = self._rows_of(inputs)
        is_as_wide = self._format.split(rows)[0].shape[-2] == self._training_inputs().paths.longest
        return rows if is_as_wide or self._reads_fixed_columns() else JoinableRows.of(rows, self._format)

    # What was learned

    @property
    @torch.no_grad()
    def view_weights(self) -> dict[str, float]:
        """Each view's share of the prior variance between the training paths, and that of any "covariates".

        They sum to 1, and the greatest comes first.

        Raises:
            ValueError: If the kernel is your own `covar_module`.

        Examples:
            >>> import numpy as np
            >>> from gpsig.models import ExactPathGP
            >>> paths = np.random.default_rng(0).normal(size=(40, 10))
            >>> model = ExactPathGP(paths, paths[:, -1], views=["start", "ending"]).fit(verbose=False)
            >>> list(model.view_weights)
            ['ending', 'start']
        """
        if self._default_parts is None:
            raise ValueError("Only the default kernel has views, and this model has a covar_module of your own.")
        training = self._training_inputs()
        rows = training[evenly_spaced(len(training), explaining.WEIGHED_PATHS)].rows()
        descriptions = self._default_parts.features(self._format.split(rows)[0])
        return explaining.weigh_views(self.covar_module, self._embedded(rows), descriptions)

    @property
    @torch.no_grad()
    def channel_relevance(self) -> Tensor:
        """`(channels,)`, without any time: how much the predictions owe to each. The values sum to 1.

        Each is the channel's share of the squared change in predictions when pairs of training paths swap it. Channels
        that repeat each other divide the credit. They are computed anew each time that you ask for them.

        Examples:
            >>> import numpy as np
            >>> from gpsig.models import ExactPathGP
            >>> paths = np.random.default_rng(0).normal(size=(40, 6, 2))
            >>> model = ExactPathGP(paths, paths[:, -1, 1], views=["ending"]).fit(verbose=False)
            >>> model.channel_relevance.round(decimals=2).tolist()
            [0.0, 1.0]
        """
        self._leave_training_mode()
        return explaining.weigh_channels(
            self._unmarked_training(),
            lambda positions: partial(self._means, self._without(positions)),
            timed=self.schema.timed,
        )

    @torch.no_grad()
    def explain(
        self,
        paths: PathsLike,
        *,
        stretches: int = 6,
        by_channel: bool = False,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> Tensor:
        """How much each stretch of each path drove its prediction.

        The average training path is turned into the path by degrees, and each stretch is credited with the changes
        that it makes. So the effects add up to the difference between the two predictions.

        Args:
            paths: Paths of any lengths.
            stretches: The number of equal parts into which each path's duration is cut. Make one about as wide as
                the event that you look for.
            by_channel: Whether to give each channel's effect within each stretch.
            times: As in `predict`.
            covariates: As in `predict`.

        Returns:
            `(n, stretches)` or `(n, stretches, channels)`, in the targets' units, with a last axis for several outputs.

        Examples:
            >>> import numpy as np
            >>> from gpsig.models import ExactPathGP
            >>> rng = np.random.default_rng(0)
            >>> paths, heights = rng.normal(size=(40, 16)), rng.uniform(0, 9, 40)
            >>> paths[:, 8:12] += heights[:, None]
            >>> model = ExactPathGP(paths, heights, views=["profile"]).fit(verbose=False)
            >>> model.explain(paths[heights > 8][:2], stretches=4).argmax(1).tolist()
            [2, 2]
        """
        marked = self._read(paths, times, covariates).map(lambda each: each.to(self.target_scale))
        self._leave_training_mode()
        predict = partial(self._means, self._factorised())
        training = self._unmarked_training().paths
        effects = explaining.effects_of_stretches(
            self._format.unmarked(marked), training, predict, stretches, timed=self.schema.timed, by_channel=by_channel
        )
        return self._like_targets((self.target_scale * (effects if by_channel else effects[:, :, 0])).squeeze(-1))

    @torch.no_grad()
    def novelty(
        self,
        paths: PathsLike,
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
        by_channel: bool = False,
    ) -> Tensor:
        """A p-value for how unlike the training paths each path is. About 5 % of paths like those fall under 0.05.

        It does not depend on the targets, the covariates or the kernel, so it finds a dead or drifting sensor whether
        or not that matters to the prediction. It needs no fit. A training path is compared with the others, so this
        also screens the training set.

        Args:
            paths: Paths of any lengths.
            times: As in `predict`.
            covariates: As in `predict`. They are only checked, and may be left out.
            by_channel: Whether to give one for each channel. The least names the channel, and is the path's own.

        Returns:
            `(n,)`, or `(n, channels)` without any time.

        Raises:
            ValueError: If there are fewer than three unrelated training paths.

        Examples:
            >>> import numpy as np
            >>> from gpsig.models import ExactPathGP
            >>> paths = np.random.default_rng(0).normal(size=(41, 20, 3))
            >>> paths[40, 8:, 2] = 0  # a sensor dies
            >>> values = ExactPathGP(paths[:40], paths[:40, 0, 0]).novelty(paths[40:], by_channel=True)
            >>> (values < 0.05).tolist()
            [[False, False, True]]
        """
        row_format = replace(self._format, has_step_clock=not self.schema.timed, keeps_gaps=True)
        training = row_format.marked(self._unmarked_training().paths)
        relatives = self.relatives
        novelty = Novelty(Sensors(training, row_format), training[: len(relatives or training)], relatives)
        if covariates is None and not isinstance(paths, Tensor):
            row_format = replace(row_format, schema=replace(self.schema, covariates=None))
        given = row_format.read(paths, times, covariates, self.target_scale.dtype).paths
        values = novelty.p_values(given.with_points(given.points.to(self.target_scale))).to(self.target_scale)
        return values if by_channel else values.amin(1)

    # Being told of more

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
        """GPyTorch's name for `condition_on_observations`. For one output, the targets and any noise are `(..., q)`.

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
        variances = None if observation_noise is None else read_new_noise(self, observation_noise, rows, ids)
        factorised = self._factorised(propagate_grads)
        query = self._query(self._like_training_rows(rows), factorised)
        observed = self._with_noise(self._distribution(query), True if variances is None else variances)
        targets = sampler(GPyTorchPosterior(observed))
        if evaluation_mask is not None:
            targets = read_new_targets(self, targets.where(evaluation_mask.to(rows.device), torch.nan), rows, ids)
        return self._conditioned(factorised, query, rows, targets, variances)

    def subset_output(self, idcs: list[int]) -> Model:
        """A BoTorch model of the outputs at these positions, whose posterior is this one's for them. It is a copy.

        It has `posterior`, `condition_on_observations` and `fantasize`, and cannot be fitted.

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
        whole = self._copy()
        whole.prediction_strategy = self.prediction_strategy
        return whole if chosen == list(every) else OutputSubset(whole, chosen)

    def pyro_sample_from_prior(self) -> Self:
        """GPyTorch's copy with hyperparameters that Pyro draws. NUTS takes a leap that cannot be solved for divergent.

        Examples:
            >>> def density(model, rows, targets):  # for pyro.infer.NUTS
            ...     import pyro
            ...
            ...     drawn = model.pyro_sample_from_prior()
            ...     pyro.sample("targets", drawn.likelihood(drawn(rows)), obs=targets)
        """
        from pyro.ops.integrator import register_exception_handler

        register_exception_handler("gpsig", lambda error: isinstance(error, NanError | NotPSDError), False)
        return Module.pyro_sample_from_prior(self)

    def pyro_load_from_samples(self, samples_dict: Mapping[str, Tensor]) -> None:
        """Refused, since the model cannot be a batch of kernels.

        Examples:
            >>> def with_sample(model, samples, index):  # in its place
            ...     import pyro
            ...
            ...     sample = {name: values[index] for name, values in samples.items()}
            ...     return pyro.condition(model.pyro_sample_from_prior, sample)()
        """
        raise ValueError("Take one sample at a time, with pyro.condition(model.pyro_sample_from_prior, sample)().")

    # Being stored

    def save(self, file: files.FileName) -> None:
        """Write the whole model: its training data, its options, its parameters and anything that it was told since.

        Args:
            file: Where to write. An earlier file stays as it was until the new one is complete.

        Raises:
            ValueError: If the model could not be made again from the file, as after a part of it has been replaced.
                Nothing is written then.
            TypeError: If a label or a category is an instance of your own class.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> model = ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0]).fit(steps=5, verbose=False)
            >>> model.save("model.pt")
            >>> bool(ExactPathGP.load("model.pt").predict([[0, 1]])[0] == model.predict([[0, 1]])[0])
            True
        """
        saving.write_model(self, file)

    @classmethod
    def load(
        cls,
        file: files.FileName,
        *,
        static_kernel: StaticKernel | None = None,
        transform: nn.Module | None = None,
        covar_module: Kernel | None = None,
        mean_module: Mean | None = None,
        likelihood: Likelihood | None = None,
    ) -> Self:
        """Read what `save` wrote. No code in the file is run.

        A file holds gpsig's own parts and GPyTorch's usual ones. Where an option held any other, such as your own
        function or module, give that option again here, built as it was. It gets its learned values from the file.

        Args:
            file: What to read.
            static_kernel: As the model was made with it.
            transform: Likewise.
            covar_module: Likewise.
            mean_module: Likewise.
            likelihood: Likewise.

        Returns:
            The model, in the dtype that it had. It is on the CPU, or on a card that is Torch's default device.

        Raises:
            ValueError: If the file is damaged or of another kind, or an option has to be given. The message names it.

        Examples:
            >>> import torch
            >>> from gpsig.models import ExactPathGP
            >>> ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0], transform=torch.nn.Linear(1, 2)).save("model.pt")
            >>> ExactPathGP.load("model.pt", transform=torch.nn.Linear(1, 2)).train_targets.tolist()
            [10.0, 20.0]
        """
        parts = {"covar_module": covar_module, "mean_module": mean_module, "likelihood": likelihood}
        return saving.read_model(cls, file, static_kernel=static_kernel, transform=transform, **parts)

    def load_state_dict(  # type: ignore[override]
        self, state_dict: Mapping[str, Tensor], strict: bool = True, keep_transforms: bool = True, assign: bool = False
    ) -> tuple[list[str], list[str]]:
        """Take the parameters and the scales of a model that was made with the same options.

        Args:
            state_dict: What that model's `state_dict()` returned.
            strict: Whether it must have this model's keys, and come from a model of the same columns and classes. An
                exact model's training data must also begin with that model's.
            keep_transforms: BoTorch's option, which has no effect here.
            assign: Whether to take its tensors themselves, and not copies.

        Returns:
            The missing keys and the unexpected ones, as from any Torch module.

        Raises:
            ValueError: If the columns, the classes or the data differ. The model is then as it was.

        Examples:
            >>> from gpsig.models import ExactPathGP
            >>> first, second = (ExactPathGP([[0, 1, 2], [0, -1, -2]], [10.0, 20.0]) for _ in range(2))
            >>> first.likelihood.noise = 0.25
            >>> second.load_state_dict(first.state_dict())
            <All keys matched successfully>
            >>> round(second.likelihood.noise.item(), 2)
            0.25
        """
        if not strict:
            state_dict = {**state_dict, saving.UNCHECKED: torch.ones((), device="cpu")}
        # BoTorch's version restandardises the training targets, which are kept here in their own units.
        return nn.Module.load_state_dict(self, state_dict, strict, assign)

    # What each kind of model supplies

    @property
    def relatives(self) -> Relatives | None:
        raise NotImplementedError

    def _factorise(self, gram: Gram) -> list[Any]:
        """The blocks of all that the model has observed, factorised afresh under this kernel."""
        raise NotImplementedError

    def _remember(self, rows: Tensor, targets: Tensor, variances: Tensor | None) -> None:
        """Keep new observations, and any noise that they came with, so that `_factorise` would include them."""
        raise NotImplementedError

    def _training_inputs(self) -> Inputs:
        """The training paths and their covariates."""
        raise NotImplementedError

    def _observed_data(self) -> list[Tensor]:
        """The tensors that `_factorise` reads, apart from those of the submodules."""
        raise NotImplementedError

    def _held_data(self) -> list[object]:
        """The attributes that hold observations. The model never changes them in place, so its copies share them."""
        raise NotImplementedError

    def _observed_pairs(self) -> list[tuple[Tensor, Tensor]]:
        """The `(n, width)` rows and `(n, outputs)` targets that predictions depend on, beyond the model's state."""
        raise NotImplementedError

    def _entries_per_path(self) -> int:
        """The numbers that a prediction holds for each path."""
        raise NotImplementedError

    def _stored_data(self) -> dict[str, Any]:
        """All that the model has been given, apart from its options, as plain values and tensors."""
        raise NotImplementedError

    def _restore(self, row_format: RowFormat, options: ModelOptions, data: dict[str, Any]) -> None:
        """In place of the constructor, build the model from its `_stored_data`."""
        raise NotImplementedError

    def _rebuild_kernel(self, row_format: RowFormat, options: ModelOptions, windows_term: bool) -> DefaultParts:
        """The default kernel as the constructor builds it from these. Any features of the model's own are replaced."""
        raise NotImplementedError

    # What one kind changes

    def _latent(self, rows: Tensor) -> MultivariateNormal:
        """The posterior over the function at these rows."""
        return self._distribution(self._query(rows, self._factorised()))

    def _solved_rows(self, gram: Gram, blocks: list[Any]) -> SolvedRows | None:
        """The rows whose Gram can be read back from the blocks."""
        return None

    def _without(self, positions: Tensor) -> Factorised:
        """A posterior that does not know the training paths at these positions by their noise."""
        return self._factorised()

    def _moments(self, latent: MultivariateNormal, observation_noise: bool) -> Tensor:
        """`(2, ..., n, outputs)`: the mean and the variance of the function, or of a new observation."""
        posterior: Any = self._untransformed(self._with_noise(latent, observation_noise))
        return torch.stack([posterior.mean, posterior.variance])

    def _quantiles(self, latent: MultivariateNormal, levels: list[float]) -> Tensor:
        """`(levels, ..., n, outputs)`, of a new observation."""
        observed = self._with_noise(latent, True)
        deviations = torch.special.ndtri(latent.mean.new_tensor(levels))
        return self._with_output_axis(torch.stack([observed.mean + each * observed.stddev for each in deviations]))

    def _embedded(self, rows: Tensor) -> Tensor:
        """The rows as `covar_module` takes them."""
        return rows

    def _check_prior_request(self, rows: Tensor) -> None:
        """Refuse a call of `forward` whose result a host would misuse."""

    def _wants_one_width(self, paths: RaggedPaths) -> bool:
        """Whether to pad all of these paths to the longest, when predicting them."""
        return self._reads_fixed_columns()

    # From paths to rows

    def _read(
        self, paths: PathsLike, times: TimesLike | None = None, covariates: CovariatesLike | None = None
    ) -> Inputs:
        return self._format.read(plain(paths), times, covariates, self.target_scale.dtype, self)

    def _read_rows(self, paths: PathsLike, covariates: CovariatesLike | None = None) -> tuple[Tensor, Ids]:
        """`(..., n, width)` rows on the model's device, and their ids. A tensor from a host is taken unread."""
        if isinstance(paths, Tensor) and covariates is None:
            tensor = plain(paths).to(self.target_scale.device)
            return self._format.tensor_as_rows(tensor, self.target_scale.dtype), NO_IDS
        inputs = self._read(paths, covariates=covariates)
        return self._rows_of(inputs), inputs.ids

    def _rows_of(self, inputs: Inputs) -> Tensor:
        length_for = self._format.length_for if self._reads_fixed_columns() else self._format.readable_length_for
        return inputs.rows(length_for(inputs.paths)).to(self.target_scale)

    def _reads_fixed_columns(self) -> bool:
        """Whether the kernel or the mean might notice how far a row is padded."""
        is_blind = takes_any_width(self.covar_module) and is_plain_mean(self.mean_module)
        return not is_blind or hasattr(self, "input_transform")

    def _chunks(self, paths: RaggedPaths) -> Chunks:
        most_paths = max(1, CHUNK_ENTRIES // self._entries_per_path())
        if not self._wants_one_width(paths):
            return paths.chunks(most_paths=most_paths)
        parts = torch.arange(len(paths), device="cpu").split(most_paths)
        return Chunks(paths, [(positions, self._format.length_for(paths)) for positions in parts])

    def _at_each_path(
        self,
        summarise: Callable[[MultivariateNormal], Tensor],
        paths: PathsLike,
        times: TimesLike | None,
        covariates: CovariatesLike | None,
    ) -> Tensor:
        """`(..., n, columns)`: a summary of the posterior at each path, taken a few paths at a time."""
        inputs = self._read(paths, times, covariates)
        chunks = self._chunks(inputs.paths)
        self._leave_training_mode()
        groups = (self._like_training_rows(rows.to(self.target_scale)) for rows in inputs.row_groups(chunks))
        return chunks.join([summarise(self._latent(rows)) for rows in groups], -2)

    def _unmarked_training(self) -> Inputs:
        """The training paths as they were given."""
        return self._format.unmarked(self._training_inputs().map(Tensor.detach))

    def _means(self, given: Factorised, inputs: Inputs) -> Tensor:
        """`(n, outputs)`, standardised, for paths whose ends are not marked."""
        if self.batch_shape or hasattr(self, "outcome_transform"):
            raise ValueError("A batch of fantasy models cannot be explained, nor a model with an outcome_transform.")
        marked = Inputs(self._format.marked(inputs.paths), inputs.covariates)
        chunks = self._chunks(marked.paths)
        queries = (self._query(self._like_training_rows(rows), given) for rows in marked.row_groups(chunks))
        return chunks.join([query.mean for query in queries])

    # The prior, for standardised outputs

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

    def _noise_of(self, variances: Tensor | None) -> Tensor:
        """The standardised noise of observations, as `observe` takes it.

        `variances` are `(..., q, outputs)`, in the targets' units. None, or NaN for a path, means the likelihood's.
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

    def _prior(self, rows: Tensor, gram: Deferred, diagonal: Deferred) -> MultivariateNormal:
        """The prior at rows that have this Gram."""
        mean = self._prior_mean(rows)
        signal = self._signal()
        layout = (self.target_scale.clone(), mean.shape[:-1])
        if signal is not None:
            return self._in_target_units(mean, KroneckerCovariance(gram, diagonal, signal, None, *layout))
        covariance = Covariance(lambda: gram()[..., None, :, :], lambda: diagonal()[..., None, :], *layout)
        return self._in_target_units(mean, covariance)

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

    # The posterior at some rows

    def _query(self, rows: Tensor, given: Factorised) -> AnyQuery:
        # The copy is read later, when the caller's own rows may have been overwritten.
        pairs = Pairs(given.gram, self._embedded(rows).clone(), given.solved)
        signal = self._signal()
        if signal is None:
            return Query(pairs, given.blocks, self._prior_mean(rows))
        return JointQuery(pairs, given.blocks, self._prior_mean(rows), signal)

    def _distribution(self, query: AnyQuery) -> MultivariateNormal:
        return self._in_target_units(query.mean, query.scaled_covariance(self.target_scale.clone()))

    def _with_noise(self, latent: MultivariateNormal, noise: bool | Tensor) -> MultivariateNormal:
        """Add no noise, the likelihood's, or `(..., n, outputs)` variances in the targets' units."""
        if noise is False:
            return latent
        covariance = latent.scaled_covariance
        if noise is not True:
            noisy = covariance.plus_noise((noise.to(self.target_scale) / self.target_scale**2).mT)
        elif self.output_covariance is None:
            noisy = covariance.plus_noise(self._standardised_noise()[None])
        else:
            noisy = covariance.plus_correlated_noise(self._standardised_noise())
        return with_covariance(latent.mean, noisy)

    def _told(self, rows: Tensor, ids: Ids, given: Numbers, noise: Numbers | None, *, transform_targets: bool) -> Self:
        self._leave_training_mode()
        transformed_rows = self._like_training_rows(rows)
        targets = read_new_targets(self, given, rows, ids)
        if transform_targets:
            targets, _ = self.outcome_transform(targets, X=transformed_rows)
        variances = None if noise is None else read_new_noise(self, noise, rows, ids)
        factorised = self._factorised()
        return self._conditioned(factorised, self._query(transformed_rows, factorised), rows, targets, variances)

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

    # What predictions share

    def _leave_training_mode(self) -> None:
        # `eval` walks every submodule, which is too slow to repeat for each candidate of an acquisition function.
        # It is also what applies an input transform, which may be new, to the training rows.
        if self.training or hasattr(self, "input_transform"):
            self.eval()

    def _factorised(self, propagate_grads: bool | None = None) -> Factorised:
        """The model as it is now. For predictions, that is kept until anything in the model changes."""
        if not self._parameters_are_constants:
            blocks = self._factorise(self._gram)
            return Factorised(gram_as_it_is(self.covar_module, constant=False), blocks, follows_data=True)

        fingerprint = self._fingerprint()
        if self.prediction_strategy is not None and not self.prediction_strategy.fingerprint.matches(fingerprint):
            self._clear_cache()
        cache = self.prediction_strategy
        if propagate_grads is None:
            propagate_grads = botorch_settings.propagate_grads.on()
        wants_gradient = propagate_grads and torch.is_grad_enabled()
        if wants_gradient and self._data_needs_gradient() and (cache is None or not cache.factorised.follows_data):
            gram = gram_as_it_is(self.covar_module, constant=True)
            with frozen(self.parameters()):
                return Factorised(gram, self._factorise(gram), follows_data=True)
        if cache is None:
            with torch.inference_mode(False), torch.no_grad():
                gram = gram_as_it_is(self.covar_module, constant=True)
                blocks = self._factorise(gram)
                factorised = Factorised(gram, blocks, self._solved_rows(gram, blocks))
                cache = self.prediction_strategy = Cache(fingerprint.kept(), factorised)
        return cache.factorised

    def _data_needs_gradient(self) -> bool:
        return any(tensor.requires_grad for tensor in self._observed_data())

    def _fingerprint(self) -> Fingerprint:
        return Fingerprint(self.children(), [self.target_centre, self.target_scale, *self._observed_data()])

    @property
    def _parameters_are_constants(self) -> bool:
        """True for predictions, unless GPyTorch is told to keep their gradients."""
        return not self.training and settings.detach_test_caches.on()

    def _constant_if_predicting(self, module: nn.Module) -> AbstractContextManager[None]:
        if self._parameters_are_constants and torch.is_grad_enabled():
            return frozen(module.parameters())
        return nullcontext()

    def _copy(self) -> Self:
        not_copied = {id(item): item for item in (self.schema, self._format, *self._held_data())}
        return deepcopy(self, not_copied)

    # BoTorch's transforms, which are attributes that a user may set

    def _like_training_rows(self, rows: Tensor) -> Tensor:
        return self.input_transform.preprocess_transform(rows) if hasattr(self, "input_transform") else rows

    def _untransformed(
        self, distribution: MultivariateNormal, inputs: PathsLike | None = None, chosen: list[int] | None = None
    ) -> Posterior:
        """The posterior, from the distribution of the `chosen` outputs after any `outcome_transform`."""
        posterior = GPyTorchPosterior(distribution)
        if not hasattr(self, "outcome_transform"):
            return posterior
        transform = self.outcome_transform if chosen is None else self.outcome_transform.subset_output(chosen)
        return transform.untransform_posterior(posterior, X=inputs if isinstance(inputs, Tensor) else None)

    # The hosts' private hooks

    @property
    def _supports_cache_root(self) -> bool:
        """BoTorch reads this. Its noisy acquisition functions can keep a factor only for independent outputs."""
        return self.output_covariance is None

    def _clear_cache(self) -> None:
        self.prediction_strategy = None

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> Self:  # type: ignore[override]
        # BoTorch's analytic acquisition functions call `.to(device)` each time that they are evaluated.
        before = self.target_scale
        after = fn(before)
        if after.dtype.itemsize < before.dtype.itemsize:
            training = self._training_inputs()
            targets = self._with_output_axis(self.train_targets)
            check_fits_in(after.dtype, training.paths, training.covariates, self.schema, targets)
        if after.dtype != before.dtype or after.device != before.device:
            self._clear_cache()
        return super()._apply(fn)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"prediction_strategy": None}
