"""The GP inside an estimator: an `ExactPathGP` with the default kernel, which is given its paths already described.

So a path is described once, and is never padded to the length of a much longer one.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel
from gpytorch.likelihoods import GaussianLikelihood
from gpytorch.means import ConstantMean, ZeroMean
from torch import Tensor
from torch.nn.functional import pad
from tqdm.auto import tqdm

from gpsig.data.covariates import CovariateSchema
from gpsig.data.gaps import filled
from gpsig.data.packing import unpack
from gpsig.data.paths import RaggedPaths
from gpsig.data.plausibility import longest_believable_wait
from gpsig.data.relatives import Relatives
from gpsig.data.scaling import evenly_spaced, moments
from gpsig.data.schema import Schema
from gpsig.estimators.training_set import TrainingSet
from gpsig.gp.gaussian import LeaveOneOut
from gpsig.gp.inducing import (
    InducingBlock,
    JointInducingBlock,
    NormalEquations,
    Projected,
    inducing_block,
    project_rows,
    some_folds,
)
from gpsig.gp.likelihoods.noise import noise_options
from gpsig.kernels.tree import dense_gram
from gpsig.models import ExactPathGP, explaining
from gpsig.models.base import CHUNK_ENTRIES, AnyQuery, Factorised
from gpsig.models.calibration import factor_for
from gpsig.models.defaults import default_parts, kernel_on_rows, with_outputscale
from gpsig.models.exact.training import FitOptions, floor_noise_of_labels, train
from gpsig.models.inputs.row_format import PATHS_AT_ONCE, Inputs, RowFormat
from gpsig.models.novelty import Novelty, Sensors
from gpsig.models.options import ModelOptions
from gpsig.transforms.features import Thinning

MOST_EXACT = 8000  # paths; with more, the posterior goes through inducing ones
INDUCING = 1024
MOST_FOLDS = 64  # that are held out to calibrate that posterior

LEAST_WEIGHT = 1e-8  # of a usual path's; a lighter path's held-out error would be lost in rounding


class EstimatorSettings(NamedTuple):
    """An estimator's options, checked, and how its covariates came."""

    options: ModelOptions
    steps: int
    device: torch.device
    verbose: bool
    seed: int
    covariates: CovariateSchema | None


class HeldOut(NamedTuple):
    """Training paths as the GP predicts them without themselves and their relatives, on the CPU."""

    positions: Tensor  # (n,), among all the training paths
    means: Tensor  # (n, outputs)
    variances: Tensor  # (n, outputs), without the noise


class FittedGP:
    """A GP from paths to `(n, outputs)` standardised outputs, which for classes are independent and alike.

    Either `fit` it, or make it with what `to_stored` gave.

    Attributes:
        channels: The positions, among those other than time, of the channels that varied, if only in when they were
            measured. The rest are ignored.
        keeps_gaps: As in `RowFormat`.
        longest_wait: Any longer time between two points is taken for a wrong timestamp, and counts as this.
    """

    def __init__(
        self, data: TrainingSet, outputs: Tensor, settings: EstimatorSettings, stored: dict[str, Any] | None = None
    ) -> None:
        self._data = data
        self._outputs = outputs.to(settings.device)
        self._settings = settings
        self._roots = data.relative_weights().clamp_min(LEAST_WEIGHT).sqrt().to(settings.device)
        self._is_weighted = bool((data.weights != data.weights[0]).any())
        self.keeps_gaps = settings.options.keeps_gaps
        varying = moments(self._with_gaps(data.paths).points[:, int(data.timed) :]).spread.nonzero()[:, 0]
        self.channels = varying if len(varying) else varying.new_zeros(1)
        self.longest_wait = longest_believable_wait(data.paths) if data.timed else math.inf

        dated = False if data.timed else None
        schema = Schema(
            len(self.channels) + data.timed, data.paths.longest, dated=dated, covariates=settings.covariates
        )
        self._format = RowFormat(schema, has_step_clock=not data.timed, keeps_gaps=self.keeps_gaps)
        training = self._prepared(data.inputs)
        self._parts = default_parts(training.paths, self._format, settings.options, settings.seed)
        self._kernel = kernel_on_rows(self._parts, training, self._format, settings.options, applies_features=False)
        if not settings.options.sums_views and settings.options.length is not None:
            self._parts.features.append(Thinning(settings.options.length))

        self._factor = 1.0
        self._novelty: Novelty | None = None
        self._inducing: tuple[Tensor, Tensor] | None = None  # the mean and the root, as `inducing_block` takes them
        if stored is None:
            self._basis = _choose_basis(data, outputs, settings.seed)
            self._model = self._new_model()
        else:
            self._restore(stored)

    def fit(self, relatives: Relatives | None) -> HeldOut | None:
        """Learn the kernel, and condition on every path. Variances are calibrated, unless the outputs are classes.

        For those, it returns what their probabilities are to be calibrated on.
        """
        is_exact = len(self._basis) == len(self._data)
        calibrate = is_exact and not self._data.has_classes
        options = FitOptions(self._settings.steps, calibrate=calibrate, verbose=self._settings.verbose)
        among_basis = None if relatives is None else relatives[self._basis]
        if self._data.has_classes:
            floor_noise_of_labels(self._model, among_basis)
        train(self._model, among_basis, options)
        if calibrate:
            return None
        with torch.no_grad():
            errors, variances = self._model._held_out(relatives) if is_exact else self._through_inducing(relatives)
            if not self._data.has_classes:
                self._factor = factor_for(self._model, errors / variances.sqrt(), relatives)
                return None
            roots = self._roots[:, None]
            noise = self._noise()
            means = self._outputs - errors / roots
            variances = (variances - noise).clamp_min(0) / roots**2
        positions = means[:, 0].isfinite().nonzero()[:, 0]
        return HeldOut(positions.cpu(), means[positions].cpu(), variances[positions].cpu())

    @torch.no_grad()
    def means(self, inputs: Inputs, given: Factorised | None = None) -> Tensor:
        """`(n, outputs)`, on the CPU."""
        return torch.cat([query.mean for query in self._queries(inputs, given or self._posterior)]).cpu()

    @torch.no_grad()
    def moments(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The `(n, outputs)` means, and the `(n, 1 or outputs)` variances, with the noise unless for classes."""
        means = []
        variances = []
        for query in self._queries(inputs, self._posterior):
            means.append(query.mean)
            variances.append(query.variance().view(len(query.mean), -1))
        variance = torch.cat(variances).clamp_min(0)
        if not self._data.has_classes:
            variance = self._factor * (variance + self._noise())
        return torch.cat(means).cpu(), variance.cpu()

    @cached_property
    @torch.no_grad()
    def view_weights(self) -> dict[str, float]:
        """As the models'."""
        sample = self._basis[evenly_spaced(len(self._basis), explaining.WEIGHED_PATHS)]
        rows = self._rows(self._data.inputs[sample])
        descriptions = rows[:, : rows.shape[1] - self._data.covariates.shape[1]]
        return explaining.weigh_views(self._kernel, rows, unpack(descriptions, self._parts.kernel.channels))

    @cached_property
    @torch.no_grad()
    def relevance(self) -> Tensor:
        """As the models' `channel_relevance`. It is 0 for the channels that are ignored."""
        shares = explaining.weigh_channels(
            self._data.inputs[self._basis],
            lambda positions: partial(self.means, given=self._model._without(positions)),
            timed=self._data.timed,
        )
        counted = shares[self.channels]
        return torch.zeros_like(shares).index_copy(0, self.channels, counted / counted.sum())

    @torch.no_grad()
    def novelty(self, inputs: Inputs, relatives: Relatives | None) -> Tensor:
        """`(n, channels)`, on the CPU, for all the channels, even those that never varied."""
        row_format = self._format
        if self._novelty is None:
            training = row_format.marked(self._from_start(self._data.paths))
            self._novelty = Novelty(Sensors(training, row_format), training, relatives)
        return self._novelty.p_values(row_format.marked(self._from_start(inputs.paths)))

    def to_stored(self) -> dict[str, Any]:
        """All that was learned. An exact posterior is far larger than the paths, and is left to be computed again."""
        return {
            "basis": self._basis,
            "features": self._parts.features.state_dict(),
            "model": self._model.state_dict(),
            "factor": self._factor,
            "inducing": self._inducing,
        }

    def _restore(self, stored: dict[str, Any]) -> None:
        self._basis = stored["basis"]
        self._parts.features.load_state_dict(stored["features"])
        self._model = self._new_model()
        if stored["model"].keys() != self._model.state_dict().keys():
            raise ValueError("static_kernel has other parameters than the saved one. Pass one built in the same way.")
        # Its rows are described anew, and may round differently on this machine.
        self._model.load_state_dict(stored["model"], strict=False)
        self._model.eval()
        self._factor = stored["factor"]
        if stored["inducing"] is not None:
            mean, root = (part.to(self._settings.device) for part in stored["inducing"])
            self._inducing = (mean, root)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_posterior"}

    # From paths to the model's rows

    def _with_gaps(self, paths: RaggedPaths) -> RaggedPaths:
        return paths if self.keeps_gaps else filled(paths, timed=self._data.timed)

    def _from_start(self, paths: RaggedPaths) -> RaggedPaths:
        """With any times counted from each path's own start, and with wrong timestamps brought near."""
        if not self._data.timed:
            return paths
        clock = paths.with_points(paths.points[:, :1])
        times = clock.points - (clock.increments() - self.longest_wait).clamp_min(0).cumsum(0)
        return paths.with_points(torch.cat([times - times[paths.starts][paths.owners()], paths.points[:, 1:]], 1))

    def _prepared(self, inputs: Inputs) -> Inputs:
        """On the device, and with only the channels that count."""
        paths = self._from_start(self._with_gaps(inputs.paths))
        columns = pad(self.channels + 1, (1, 0)) if self._data.timed else self.channels
        marked = self._format.marked(paths.with_points(paths.points[:, columns]))
        return Inputs(marked, inputs.covariates).map(lambda values: values.to(self._settings.device))

    def _rows(self, inputs: Inputs) -> Tensor:
        """`(n, width)`: the paths' descriptions, and then any covariates."""
        return self._prepared(inputs).described(self._parts.features)

    def _observed(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The rows and the targets of some training paths, as `WeightedKernel` needs them if they have weights."""
        rows = self._rows(self._data.inputs[positions])
        outputs = self._outputs[positions]
        if not self._is_weighted:
            return rows, outputs
        roots = self._roots[positions, None]
        return torch.cat([rows, roots], 1), roots * outputs

    def _new_model(self) -> ExactPathGP:
        rows, targets = self._observed(self._basis)
        kernel: Kernel = WeightedKernel(self._kernel) if self._is_weighted else self._kernel
        parts: dict[str, Any] = {"mean_module": WeightedMean()} if self._is_weighted else {}
        if self._data.has_classes:
            parts = {"mean_module": ZeroMean(), "likelihood": GaussianLikelihood(**noise_options())}
        options = ModelOptions(covar_module=with_outputscale(kernel), standardize=False, **parts)
        return ExactPathGP._of_descriptions(rows, targets, options, self._parts)

    # The posterior

    @cached_property
    def _posterior(self) -> Factorised:
        model = self._model
        if self._inducing is None:
            return model._factorised()._replace(solved=None)
        block = self._inducing_block(*self._inducing)
        signal = model._signal()
        return Factorised(model._gram, [block if signal is None else JointInducingBlock(block, signal)])

    def _inducing_block(self, mean: Tensor, root: Tensor) -> InducingBlock:
        return inducing_block(self._model._gram, self._model.train_inputs[0], mean, root)

    def _noise(self) -> Tensor:
        """`(1 or outputs,)`, of a path of usual weight."""
        noise = self._model._standardised_noise()
        return noise if noise.ndim == 1 else noise[0].diagonal()

    def _queries(self, inputs: Inputs, given: Factorised) -> Iterator[AnyQuery]:
        """The posterior at a few of the paths at a time, each taken to be of usual weight."""
        at_once = max(1, min(PATHS_AT_ONCE, CHUNK_ENTRIES // self._model._entries_per_path()))
        for start in range(0, len(inputs), at_once):
            rows = self._rows(inputs if len(inputs) <= at_once else inputs[start : start + at_once])
            if self._is_weighted:
                rows = torch.cat([rows, torch.ones_like(rows[:, :1])], 1)
            yield self._model._query(rows, given)

    def _through_inducing(self, relatives: Relatives | None) -> LeaveOneOut:
        """Condition on every path in one pass, and predict some of them without their relatives."""
        model = self._model
        nothing = self._outputs.new_zeros(1, 1)
        block = self._inducing_block(nothing, nothing)  # only its prior is read

        def project(positions: Tensor, verbose: bool = False) -> Iterator[Projected]:
            for some in tqdm(positions.split(PATHS_AT_ONCE), desc="Conditioning", disable=not verbose):
                rows, targets = self._observed(some)
                residuals = targets - model._prior_mean(rows)
                projected = project_rows(block, model._gram, rows)
                yield Projected.of(some, projected, residuals, model._signal(), model._standardised_noise())

        count = len(self._data)
        equations = NormalEquations.of(project(torch.arange(count), self._settings.verbose))
        self._inducing = equations.solved()
        return equations.leave_out(project, some_folds(relatives, count, MOST_FOLDS), count)


def _choose_basis(data: TrainingSet, outputs: Tensor, seed: int) -> Tensor:
    """The positions of the paths that the model holds: all, or else the inducing ones."""
    # Each missing target takes as much memory as a path for each output does.
    missing = int(outputs.isnan().sum())
    if len(data) * max(len(data), missing * outputs.shape[1]) <= MOST_EXACT**2:
        return torch.arange(len(data))
    return data.shuffled(torch.Generator().manual_seed(seed))[:INDUCING]


class WeightedKernel(Kernel):
    """`√w √w' k(x, x')`, for a `kernel` on all but the last column, which holds each path's √w.

    A path of weight w has the noise σ² / w. Multiplied by √w, its target has the noise σ², like all the others. Its
    mean and its kernel values are then multiplied by √w too.
    """

    normalize = False
    reads_whole_paths = True

    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self.kernel = kernel

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        values = dense_gram(self.kernel, x1[..., :-1], None if x2 is x1 else x2[..., :-1], diag=diag)
        return values * x1[..., -1] * x2[..., -1] if diag else values * x1[..., -1:] * x2[..., -1:].mT


class WeightedMean(ConstantMean):
    """`√w` times a constant."""

    def forward(self, rows: Tensor) -> Tensor:
        return super().forward(rows) * rows[..., -1]
