"""Prediction and BoTorch's `posterior`, from a factorisation that is kept until the model changes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any, NamedTuple, Self, TypeAlias

import torch
from botorch import settings as botorch_settings
from botorch.acquisition.objective import PosteriorTransform
from botorch.posteriors import GPyTorchPosterior, Posterior
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from gpsig.data.ragged import Chunks, RaggedPaths
from gpsig.data.typing import CovariatesLike, PathsLike, TimesLike
from gpsig.gp.conditioning import Query
from gpsig.gp.distributions import with_covariance
from gpsig.gp.joint import JointQuery
from gpsig.gp.pairs import Gram, Pairs, SolvedRows
from gpsig.models.base.prior import PathPrior
from gpsig.models.base.snapshots import Fingerprint, gram_as_it_is
from gpsig.models.inputs.narrowing import check_fits_in
from gpsig.models.inputs.rows import Inputs
from gpsig.runtime.autograd import frozen

CHUNK_ENTRIES = 2**22  # the most kernel entries that a prediction holds at once

AnyQuery: TypeAlias = Query | JointQuery


class Factorised(NamedTuple):
    """All that a model has observed. Later changes to the model do not reach it.

    Attributes:
        gram: The kernel.
        blocks: Those of `conditioning` or, for outputs with a covariance of their own, those of `joint`.
        solved: The training rows, if their Gram can be read back.
        follows_data: Whether gradients flow back to the observations.
    """

    gram: Gram
    blocks: list[Any]
    solved: SolvedRows | None = None
    follows_data: bool = False


class Cache(NamedTuple):
    """A factorised posterior, and the state of the model under which it holds."""

    fingerprint: Fingerprint
    factorised: Factorised


class PathGP(PathPrior):
    """A GP that has observed something. Each kind of model supplies the factors of that."""

    prediction_strategy: Cache | None = None  # GPyTorch clears this attribute whenever the training data changes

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
        inputs = self._read(paths, times, covariates)
        chunks = self._chunks(inputs.paths)
        means = []
        variances = []
        for latent in self._latents(inputs, chunks):
            posterior: Any = self._untransformed(self._with_noise(latent, observation_noise))
            means.append(posterior.mean.squeeze(-1))
            variances.append(posterior.variance.squeeze(-1))
        path_axis = -1 if self.num_outputs == 1 else -2
        mean = chunks.join(means, path_axis)
        variance = chunks.join(variances, path_axis)
        return self._like_targets(mean), self._like_targets(variance)

    @property
    def _supports_cache_root(self) -> bool:
        """BoTorch reads this. Its noisy acquisition functions can keep a factor only for independent outputs."""
        return self.output_covariance is None

    # What each kind of model supplies

    def _latent(self, rows: Tensor) -> MultivariateNormal:
        """The posterior over the function at these rows."""
        raise NotImplementedError

    def _factorise(self, gram: Gram) -> list[Any]:
        """The blocks of all that the model has observed, factorised afresh under this kernel."""
        raise NotImplementedError

    def _solved_rows(self, gram: Gram, blocks: list[Any]) -> SolvedRows | None:
        """The rows whose Gram can be read back from the blocks."""
        return None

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

    # Predicting in chunks

    def _wants_one_width(self, paths: RaggedPaths) -> bool:
        """Whether to pad all of these paths to the longest, when predicting them."""
        return self._reads_fixed_columns()

    def _chunks(self, paths: RaggedPaths) -> Chunks:
        most_paths = max(1, CHUNK_ENTRIES // self._entries_per_path())
        if not self._wants_one_width(paths):
            return paths.chunks(most_paths=most_paths)
        parts = torch.arange(len(paths), device="cpu").split(most_paths)
        return Chunks(paths, [(positions, self._format.length_for(paths)) for positions in parts])

    def _latents(self, inputs: Inputs, chunks: Chunks) -> Iterator[MultivariateNormal]:
        self._leave_training_mode()
        for rows in inputs.row_groups(chunks):
            yield self._latent(self._like_training_rows(rows.to(self.target_scale)))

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

    # BoTorch's transforms, which are attributes that a model may be given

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

    # What predictions share

    def _leave_training_mode(self) -> None:
        # `eval` walks every submodule, which is too slow to repeat for each candidate of an acquisition function.
        # It is also what applies an input transform, which may be new, to the training rows.
        if self.training or hasattr(self, "input_transform"):
            self.eval()

    def _factorised(self) -> Factorised:
        """The model as it is now. For predictions, that is kept until anything in the model changes."""
        if not self._parameters_are_constants:
            blocks = self._factorise(self._gram)
            return Factorised(gram_as_it_is(self.covar_module, constant=False), blocks, follows_data=True)

        fingerprint = self._fingerprint()
        if self.prediction_strategy is not None and not self.prediction_strategy.fingerprint.matches(fingerprint):
            self._clear_cache()
        cache = self.prediction_strategy
        wants_gradient = botorch_settings.propagate_grads.on() and torch.is_grad_enabled()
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

    def _clear_cache(self) -> None:
        self.prediction_strategy = None

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> Self:  # type: ignore[override]
        # BoTorch's analytic acquisition functions call `.to(device)` each time that they are evaluated.
        before = self.target_scale
        after = fn(before)
        if after.dtype.itemsize < before.dtype.itemsize:
            check_fits_in(after.dtype, self._training_inputs(), self.train_targets, self.num_outputs, self._format)
        if after.dtype != before.dtype or after.device != before.device:
            self._clear_cache()
        return super()._apply(fn)

    def _copy(self) -> Self:
        not_copied = {id(item): item for item in (self.schema, self._format, *self._held_data())}
        return deepcopy(self, not_copied)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"prediction_strategy": None}
