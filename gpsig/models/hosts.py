"""What only BoTorch asks for: rows that join others of any width, models of some outputs, and drawn functions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from botorch.acquisition.objective import PosteriorTransform
from botorch.models import SingleTaskGP
from botorch.models.model import FantasizeMixin, Model
from botorch.posteriors import Posterior
from botorch.sampling.pathwise import SamplePath
from botorch.sampling.pathwise.prior_samplers import DrawKernelFeaturePaths
from botorch.sampling.pathwise.utils import get_input_transform, get_output_transform, get_train_inputs
from gpytorch.likelihoods import Likelihood
from gpytorch.models import ExactGP
from linear_operator import to_dense
from torch import Tensor

from gpsig.data.gaps import is_gap
from gpsig.data.paths import PaddedPaths, RaggedPaths
from gpsig.data.scaling import evenly_spaced
from gpsig.data.typing import PathsLike
from gpsig.gp.conditioning import Pairs, Query
from gpsig.gp.covariances import normal
from gpsig.gp.joint import JointQuery
from gpsig.kernels.base import PathKernel
from gpsig.models.inputs.row_format import Inputs, RowFormat

if TYPE_CHECKING:
    from gpsig.models.base import AnyQuery, PathGP


# Drawn functions.
LANDMARKS = 256  # that are made up, over the number of outputs
LEAST_LANDMARKS = 32
OTHER_LENGTHS = (0.4, 0.7, 1.4)  # of further landmarks, over the training paths'
EACH_LENGTH = 8
JITTER = 1e-6  # of standardised variance, as noise on the landmarks
WAVES = 128  # in the random field
FREQUENCY = 2.0  # theirs, over the function's deviation at the landmarks


class JoinableRows(Tensor):
    """A tensor in all but one way: `torch.cat` pads the narrower rows, where it would have refused them."""

    row_format: RowFormat

    @classmethod
    def of(cls, rows: Tensor, row_format: RowFormat) -> JoinableRows:
        joinable = rows if isinstance(rows, cls) else rows.as_subclass(cls)
        joinable.row_format = row_format
        return joinable  # type: ignore[return-value]

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Iterable[type], args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        given = args[0] if args and isinstance(args[0], list | tuple) else args[:1]
        source = next((each for each in given if hasattr(each, "row_format")), None)
        if func is torch.cat and source is not None:
            axis = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            if axis % source.ndim != source.ndim - 1:
                args = (source.row_format.of_one_width([plain(each) for each in given]), *args[1:])
        result = super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]

        def passed_on(value: Any) -> Any:
            if source is None or not isinstance(value, cls):
                return value
            are_rows = func is torch.cat or value.shape[-1:] == source.shape[-1:]
            return cls.of(value, source.row_format) if are_rows else plain(value)

        return tuple(map(passed_on, result)) if type(result) is tuple else passed_on(result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)  # so that a file of them loads without running code

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self, **options: Any) -> str:  # type: ignore[override]
        return repr(plain(self))


def plain(value: Any) -> Any:
    """An ordinary tensor in place of `JoinableRows`. Anything else is left as it is."""
    return value.as_subclass(Tensor) if isinstance(value, JoinableRows) else value


class OutputSubset(Model, FantasizeMixin):
    """A BoTorch model of some outputs. It keeps the whole model, since the other outputs' targets inform these."""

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


class Draws(SamplePath):
    """Functions of `(..., q, width)` rows, whose leading axes broadcast with the sample shape.

    BoTorch draws them from Fourier features, which a kernel on paths does not have. Here the function is drawn exactly
    at some landmark rows, and elsewhere is its mean given those, plus a smooth random field with the variance that they
    leave. So each path's mean and variance are exact, and so is its covariance with the landmarks.

    `query` gives the GP at some rows, given further blocks of observations. `finish` turns `(..., q, outputs)` values
    into those that BoTorch expects.
    """

    @torch.no_grad()
    def __init__(
        self,
        query: Callable[[Tensor, list[Any]], AnyQuery],
        landmarks: Tensor,
        sample_shape: torch.Size,
        finish: Callable[[Tensor], Tensor],
    ) -> None:
        super().__init__()
        self._query = query
        self._finish = finish
        known = query(landmarks, [])
        *batch, count, outputs = known.mean.shape
        jitter = known.mean.new_full((1, 1), JITTER)
        covariance = known.scaled_covariance(known.mean.new_ones(outputs)).plus_noise(jitter)
        values = normal(known.mean, covariance).rsample(sample_shape).view(*sample_shape, *known.mean.shape)
        is_joint = isinstance(known, JointQuery)
        self._block = known.observe(values, jitter.expand(1, outputs).diag_embed() if is_joint else jitter[0])

        coordinates = count * outputs if is_joint else count
        frequency = FREQUENCY / covariance.unscaled_diagonal().sum(-2).mean().sqrt()
        self._frequencies = frequency * torch.randn(coordinates, WAVES).to(values)
        self._amplitudes = torch.randn(*sample_shape, *batch, 2 * WAVES, outputs).to(values) / math.sqrt(WAVES)

    def forward(self, rows: Tensor) -> Tensor:
        query = self._query(rows, [self._block])
        last = query.projections[-1]
        phases = (last if isinstance(last, Tensor) else last.factors[0]).mT @ self._frequencies
        if isinstance(query, JointQuery):
            phases = phases.unflatten(-2, (rows.shape[-2], -1)).sum(-2)
        field = torch.cat([phases.cos(), phases.sin()], -1) @ self._amplitudes
        left = query.variance() if isinstance(query, JointQuery) else query.variance()[..., None]
        return self._finish(query.mean + left.clamp_min(JITTER**2).sqrt() * field)

    def set_ensemble_as_batch(self, ensemble_as_batch: bool) -> None:
        """There is no ensemble."""


def _recombined(rows: Tensor, count: int, may_move: Sequence[int]) -> Tensor:
    """New rows among these `(n, width)` ones: each mixes some of them, and changes the mixture partway along."""
    first, second, third, fourth = rows[torch.randint(len(rows), (4, count), device=rows.device)]
    columns = torch.arange(rows.shape[-1], device=rows.device)
    is_late = columns >= torch.randint(len(columns), (count, 1), device=rows.device)
    mixed = torch.lerp(first, second, 0.5).where(is_late, torch.lerp(first, third, 0.5)) + (fourth - first) / 2
    is_fixed = is_gap(torch.stack([first, second, third, fourth])).any(0) | (columns.new_tensor(may_move) == 0)
    return first.where(is_fixed, mixed)


def _of_other_lengths(row_format: RowFormat, inputs: Inputs) -> Iterator[Tensor]:
    """The rows of these paths, cut short or drawn out."""
    points = row_format.unmarked(inputs).paths.padded().points
    length = points.shape[1]
    for share in OTHER_LENGTHS:
        steps = torch.linspace(0, min(share, 1) * (length - 1), math.ceil(share * length)).round().long()
        paths = RaggedPaths.from_padded(PaddedPaths(points[:, steps]))
        yield Inputs(row_format.marked(paths), inputs.covariates).rows()


def draw_from_posterior(model: PathGP, *, sample_shape: torch.Size, **strategies: object) -> Draws:
    """BoTorch's `draw_matheron_paths` for our models, as in Thompson sampling and entropy search."""
    model = model.eval()._copy()  # which later changes do not reach
    given = model._factorised()
    training = model._training_inputs()
    rows = training[evenly_spaced(len(training), LANDMARKS)].rows()
    points, covariates = model._format.split(torch.ones_like(rows[0], dtype=torch.long))
    points[:, : int(model.schema.timed)] = 0
    may_move = [*points.flatten().tolist(), *[0] * (0 if covariates is None else len(covariates))]
    landmarks = _recombined(rows, max(LEAST_LANDMARKS, LANDMARKS // model.num_outputs), may_move)

    # To a sum of views, paths of an unusual length are alike. The user's own parts may take only one length.
    if model._options.sums_views and model._options.transform is None and not model._reads_fixed_columns():
        others = _of_other_lengths(model._format, training[evenly_spaced(len(training), EACH_LENGTH)])
        landmarks = torch.cat(model._format.of_one_width([landmarks, *others]))

    def query(rows: Tensor, later: list[Any]) -> AnyQuery:
        return model._query(rows, given._replace(blocks=[*given.blocks, *later], solved=None))

    def read(rows: Tensor) -> Tensor:
        # For several outputs, BoTorch adds an axis over which they are to broadcast.
        rows = rows.squeeze(-3) if model.num_outputs > 1 and rows.ndim > 2 else rows
        return model._like_training_rows(model._read_rows(rows)[0])

    def finish(values: Tensor) -> Tensor:
        values = model.target_centre + model.target_scale * values
        if hasattr(model, "outcome_transform"):
            values = model.outcome_transform.untransform(values)[0]
        return values.mT.squeeze(-2)

    draws = Draws(query, landmarks, sample_shape, finish)
    draws.input_transform = read
    return draws


@DrawKernelFeaturePaths.register(SingleTaskGP)
def _draw_from_prior(model: SingleTaskGP, *, sample_shape: torch.Size, **options: object) -> SamplePath:
    """BoTorch makes a posterior draw of it, for which the training rows must be among the landmarks."""
    if not any(isinstance(part, PathKernel) for part in model.covar_module.modules()):
        return DrawKernelFeaturePaths.dispatch(ExactGP)(model, sample_shape=sample_shape, **options)
    rows = get_train_inputs(model, transformed=True)[0].flatten(0, -2).unique(dim=0)
    # A column of whole numbers may hold categories or tasks, which have nothing between them.
    may_move = (rows != rows.round()).any(0).tolist()
    landmarks = torch.cat([rows, _recombined(rows, LANDMARKS, may_move)])

    def gram(rows: Tensor, others: Tensor | None = None, *, diag: bool = False) -> Tensor:
        return to_dense(model.covar_module(rows, others, diag=diag))

    def query(rows: Tensor, later: list[Any]) -> AnyQuery:
        return Query(Pairs(gram, rows), later, model.mean_module(rows)[..., None])

    draws = Draws(query, landmarks, sample_shape, partial(torch.squeeze, dim=-1))
    draws.input_transform = get_input_transform(model)
    draws.output_transform = get_output_transform(model)
    return draws
