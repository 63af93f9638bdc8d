"""The inducing paths: where they start, the posterior at them, and how the training paths project on them."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from gpytorch import Module
from gpytorch.kernels import Kernel
from linear_operator.utils.errors import NotPSDError
from torch import Tensor, nn

from gpsig.data.packing import unpack
from gpsig.data.paths import PaddedPaths, RaggedPaths
from gpsig.data.resampling import resample
from gpsig.data.typing import PathsLike
from gpsig.gp.correlations import correlation_of
from gpsig.gp.gaussian import unwhiten, whiten
from gpsig.gp.inducing import InducingBlock, pivots, project_rows
from gpsig.kernels.tree import takes_any_width
from gpsig.models.defaults import covariate_scales
from gpsig.models.inputs.row_format import Inputs, RowFormat, joined
from gpsig.runtime.memory import require_memory
from gpsig.runtime.postponing import checking_at_once
from gpsig.transforms.describing import Describing
from gpsig.transforms.features import ChannelScaler

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP


# The default length is this fraction of the median, within these bounds.
FRACTION_OF_MEDIAN = 0.75
SHORTEST = 2
LONGEST_DEFAULT = 32

CANDIDATES = 4  # for each inducing path that is chosen

COPIES = 7  # of the posterior's roots, or of some paths' projections for each of them, that a fit holds at once
PATHS_AT_ONCE = 1024
MOST_KEPT = 2**25  # numbers


@dataclass(frozen=True)
class InducingOptions:
    """How the inducing paths were started. The names are part of the stored format."""

    checksums: list[float] | None  # of the inducing paths that the user gave, or None if they started from the data
    length: int | None  # the option `inducing_length`
    learned: bool | None = None  # the option `learn_inducing`


def random_sample(paths: Inputs, count: int) -> Inputs:
    """At most `count` of the paths, drawn alike on every call, and with no draw from the global generator."""
    permutation = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0), device="cpu")
    return paths[permutation[:count]]


def read_inducing(inducing: PathsLike, row_format: RowFormat, *modules: object) -> Inputs:
    """The paths or the packed rows that the user gave. `modules` are as in `check_lengths`."""
    if row_format.covariates is not None:
        raise ValueError("Inducing paths would need covariates of their own, so give inducing as a number.")
    if isinstance(inducing, Tensor):
        rows = row_format.tensor_as_rows(inducing, torch.float64)
        if rows.ndim != 2:
            raise ValueError(f"inducing must be one set of paths or packed rows, got shape {tuple(inducing.shape)}.")
        return row_format.as_inputs(rows)
    return row_format.read(inducing, None, None, torch.float64, *modules)


def starting_points(
    start: RaggedPaths, features: nn.Sequential, options: InducingOptions, own_kernel: Kernel | None, longest: int
) -> Tensor:
    """`(size, length, channels)`: the inducing paths. `longest` is the length of the longest training path."""
    if len(features) and isinstance(features[-1], Describing):
        return _described(start, features, options.length)
    from_data = options.checksums is None
    # They live among the features, where a shorter path needs no lags or clock of its own.
    if options.length is not None or (from_data and own_kernel is None):
        return shortened(start, features, options.length)
    if from_data and not takes_any_width(own_kernel):
        return start.padded(longest).points
    return features(start.padded().points)


@torch.no_grad()
def choose_inducing(model: VariationalPathGP) -> None:
    """Under a sum of views, take them from the training paths, each where the earlier ones leave much variance.

    Any that the user gave stay. The posterior goes back to the prior.
    """
    posterior = model.variational_strategy
    posterior.forget()
    count = len(posterior.raw_inducing_points)
    candidates = random_sample(model._training, CANDIDATES * count)
    if len(candidates) <= count or model._inducing_options.checksums is not None:
        return
    points = _described(candidates.paths, model.features, model._inducing_options.length)
    rows = joined(points, candidates.covariates)
    units = learning_units(points, candidates.covariates, model._format, is_unscaled=False)
    posterior.place(rows[pivots(model._gram(rows), count)], units)


def learning_units(points: Tensor, covariates: Tensor | None, row_format: RowFormat, is_unscaled: bool) -> Tensor:
    """`(width,)`: the units in which the inducing rows are learned. A category's code has to stay whole."""
    _, length, channels = points.shape
    units = (ChannelScaler.of(points).scale if is_unscaled else points.new_ones(channels)).repeat(length)
    if covariates is None or row_format.covariates is None:
        return units
    return torch.cat([units, covariate_scales(covariates, row_format.covariates).scale.to(units)])


def shortened(paths: RaggedPaths, features: nn.Module, length: int | None) -> Tensor:
    """`(n, length, channels)`: points spread evenly along the features of each path."""
    chunks = paths.chunks()
    parts = [PaddedPaths.from_repeats(features(chunk.points)) for chunk in chunks]
    if length is None:
        median = int(torch.cat([part.lengths for part in parts]).median())
        length = min(LONGEST_DEFAULT, max(SHORTEST, math.ceil(FRACTION_OF_MEDIAN * median)))
    return chunks.join([resample(part, length) for part in parts])


def _described(paths: RaggedPaths, features: nn.Sequential, length: int | None) -> Tensor:
    """`(n, points, channels)`: the paths' descriptions. With a `length`, the path in each has so many points."""
    describing = features[-1]
    assert isinstance(describing, Describing)
    points = unpack(Inputs(paths).described(features), describing.channels)
    if length is None:
        return points
    header, path = points.tensor_split([describing.header], dim=-2)
    return torch.cat([header, resample(PaddedPaths.from_repeats(path), length)], -2)


class Evidence(NamedTuple):
    """What some observations say about the whitened inducing values: derivatives of their expected log-likelihood."""

    gradient: Tensor  # (outputs, size)
    curvature: Tensor  # (1 or outputs, size, size), minus the Hessian


class NaturalStep(NamedTuple):
    """The posterior after a step, and a flag for whether its precision could be factored."""

    mean: Tensor
    root: Tensor
    is_valid: Tensor


class InducingPosterior(Module):
    """`q(v) = N(mean, (R Rᵀ)⁻¹)` for each output, where `v` is the function at the inducing rows, whitened.

    `mean` and the lower-triangular `R` are ordinary parameters, so any optimiser may train them. `natural_step` is much
    the faster way. `R` is `shared` if the outputs have one signal and one Gaussian noise, as its optimum then is. The
    `(size, width)` rows are learned in `(width,)` units, so that one learning rate suits all data.
    """

    units: Tensor

    def __init__(self, rows: Tensor, units: Tensor, *, outputs: int, shared: bool) -> None:
        super().__init__()
        size = len(rows)
        self.register_buffer("units", units)
        self.raw_inducing_points = nn.Parameter(rows.detach() / units)
        self.mean = nn.Parameter(rows.new_zeros(outputs, size))
        # This holds Rᵀ, which makes R column-major, as LAPACK takes and returns it.
        self.precision_root = nn.Parameter(torch.eye(size).to(rows).repeat(1 if shared else outputs, 1, 1))

    @property
    def inducing_points(self) -> Tensor:
        """`(size, width)`: the inducing rows, as the model's `covar_module` takes them."""
        return self.raw_inducing_points * self.units

    @property
    def root(self) -> Tensor:
        """`(1 or outputs, size, size)`: `R`."""
        transposed = self.precision_root
        # Masking keeps gradients off the other triangle, which therefore stays 0.
        return (transposed.triu() if transposed.requires_grad else transposed).mT

    def covariance(self) -> Tensor:
        """`(1 or outputs, size, size)`: `(R Rᵀ)⁻¹`."""
        return torch.cholesky_inverse(self.root)

    @torch.no_grad()
    def correlation(self) -> Tensor:
        """`(outputs, outputs)`: that between the fitted functions, drawn towards 0 for one that has learned little."""
        return correlation_of(self.mean @ self.mean.T + torch.eye(len(self.mean)).to(self.mean))

    def kl_divergence(self) -> Tensor:
        """From the prior `N(0, I)`, summed over outputs. GPyTorch's `VariationalELBO` calls this."""
        size = self.mean.shape[-1]
        root = self.root
        trace = whiten(root, torch.eye(size).to(self.mean)).square().sum((-2, -1))
        log_determinant = root.diagonal(dim1=-2, dim2=-1).square().log().sum(-1)
        return (trace - size + log_determinant + self.mean.square().sum(-1)).sum() / 2

    @torch.no_grad()
    def evidence(self, projection: Tensor, mean_slope: Tensor, variance_slope: Tensor) -> Evidence:
        """That of `n` paths with a `(size, n)` projection.

        The slopes are their expected log-likelihood's, in the `(n, outputs)` means and `(1 or outputs, n)` variances.
        """
        gradient = (projection @ mean_slope).T.contiguous()
        # A variance that the outputs share has collected the slopes of them all.
        outputs_for_each_root = len(self.mean) // len(self.precision_root)
        # Outliers under a heavy-tailed likelihood have curvature of the wrong sign, which no Gaussian can hold.
        weights = (-2 * variance_slope / outputs_for_each_root).clamp_min(0)
        return Evidence(gradient, (projection * weights[:, None, :]) @ projection.T)

    @torch.no_grad()
    def natural_step(self, evidence: Evidence, rate: float) -> NaturalStep:
        """Where a natural-gradient step leads, given the whole data's evidence. Nothing moves until it is `take`n.

        The precision `P` becomes `(1 − rate) P + rate (I + curvature)`. With that `P`, the mean then moves by
        `rate P⁻¹ (gradient − mean)`. With Gaussian noise, rate 1 is the optimum.
        """
        root = self.root
        precision = torch.baddbmm(evidence.curvature, root, root.mT, beta=rate, alpha=1 - rate).mT
        precision.diagonal(dim1=-2, dim2=-1).add_(rate)
        new_root, failures = torch.linalg.cholesky_ex(precision)
        # Each root solves for a column for each output that it serves.
        columns = (evidence.gradient - self.mean).unflatten(0, (len(new_root), -1)).mT
        step = unwhiten(new_root, whiten(new_root, columns))
        return NaturalStep(self.mean.add(step.mT.flatten(0, 1), alpha=rate), new_root, (failures == 0).all())

    @torch.no_grad()
    def take(self, step: NaturalStep, *, is_valid: bool) -> None:
        """Move to the step's end. `is_valid` is the value of its own flag, which the caller has read."""
        if not is_valid:
            raise NotPSDError("The natural-gradient step lost positive definiteness. Use float64, or more noise.")
        self.mean.copy_(step.mean)
        self.precision_root.copy_(step.root.mT)

    @torch.no_grad()
    def forget(self) -> None:
        """Go back to the prior."""
        self.mean.zero_()
        self.precision_root.zero_().diagonal(dim1=-2, dim2=-1).fill_(1)

    def place(self, rows: Tensor, units: Tensor) -> None:
        """Take as many other inducing rows, of any width."""
        self.units = units
        self.raw_inducing_points.data = rows / units

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *args: object) -> None:
        # The rows' default width comes from a sample of the data, so the stored one may differ.
        stored = state_dict.get(prefix + "raw_inducing_points")
        if stored is not None and len(stored) == len(self.raw_inducing_points):
            self.place(stored.to(self.units), self.units.new_ones(stored.shape[-1]))
        super()._load_from_state_dict(state_dict, prefix, *args)


def require_room(size: int, roots: int, like: Tensor, paths: int = 0) -> None:
    """Refuse a posterior with so many inducing rows and roots if it would not fit, with so many paths at once."""
    require_memory(
        COPIES * roots * size * max(size, paths) * like.element_size(),
        like.device,
        f"A posterior at {size:,} inducing paths for each of {roots:,} classes or outputs",
        "Lower inducing=. For many classes, SignatureGPClassifier needs far less.",
    )


class Projections:
    """Projects the training paths once if that takes little memory, and otherwise whenever they are asked for.

    Nothing is computed before the first request, and the kernel and the inducing paths must not change after it.
    """

    def __init__(self, model: VariationalPathGP) -> None:
        self._model = model

    def of(self, positions: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """As `project_rows`, for the training paths that are at these positions and make these rows."""
        if self._kept is None:
            return self._computed(rows)
        projections, left_open = self._kept
        return projections[positions].T, left_open[positions]

    @cached_property
    @torch.no_grad()
    @checking_at_once()
    def _inducing(self) -> InducingBlock:
        return self._model._inducing_block()

    @cached_property
    @checking_at_once()  # a step that is run again would not compute them again
    def _kept(self) -> tuple[Tensor, Tensor] | None:
        model = self._model
        count = len(model.train_targets)
        size = len(self._inducing.rows)
        if count * size > MOST_KEPT:
            return None
        projections = model.target_scale.new_empty(count, size)
        left_open = model.target_scale.new_empty(count)
        for chosen, rows in row_groups(model, torch.arange(count, device="cpu")):
            projection, left_open[chosen] = self._computed(rows)
            projections[chosen] = projection.T
        return projections, left_open

    @torch.no_grad()
    def _computed(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        return project_rows(self._inducing, self._model._gram, self._model._embedded(rows))


def row_groups(model: VariationalPathGP, positions: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Some of these positions at a time, with the rows of the training paths there."""
    training = model._training
    full_length = training.paths.longest if model._reads_fixed_columns() else None
    for some in positions.split(PATHS_AT_ONCE):
        for within in training.paths[some].chunks().positions:
            chosen = some[within]
            yield chosen, training[chosen].rows(full_length)
