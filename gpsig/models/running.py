"""A prediction at every step of a path, from the path so far."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn
from torch.nn.functional import pad

from gpsig.data.arrays import as_pandas
from gpsig.data.collecting import Layout, collect
from gpsig.data.covariates import CovariateSchema
from gpsig.data.paths import RaggedPaths
from gpsig.data.reading import PathData
from gpsig.data.relatives import Relatives
from gpsig.data.resampling import interpolate
from gpsig.data.scaling import moments
from gpsig.data.tables import is_long
from gpsig.data.typing import CovariatesLike, LabelsLike, Numbers, PathsLike, TimesLike
from gpsig.gp.held_out import design_effect, optimism
from gpsig.gp.priors import register_normal_prior
from gpsig.models.base import CHUNK_ENTRIES
from gpsig.models.defaults import default_parts, kernel_on_rows, with_outputscale
from gpsig.models.exact.model import ExactPathGP
from gpsig.models.exact.training import SCALE_STEPS, FitOptions, train
from gpsig.models.explaining import elapsed
from gpsig.models.inputs.row_format import Inputs, RowFormat
from gpsig.models.novelty import Novelty, Sensors
from gpsig.models.options import Length, ModelOptions
from gpsig.runtime.devices import default_card
from gpsig.runtime.options import check_integer
from gpsig.storage import files

CHECKS = 48  # times at which a running path is compared with the training paths
LEAST_COMPARED = 60  # of the longest training paths, once fewer are still running
POINTS_AT_ONCE = 2**20  # of the prefixes that are described together
STORED_KIND = "running model"

# The noise.
KNOTS = 13  # equally spaced in progress
STARTING_NOISE = 0.1  # of standardised targets
LEVEL_PRIOR_STD = 3.0  # of the logarithm of the noise
CHANGE_PRIOR_STD = 1.2  # from one knot to the next
SMOOTHING = 0.07  # in progress, for the calibration
PATHS_OF_MEAN = 5  # as so many further paths, the errors at all times count for those at one

GOLDEN = (math.sqrt(5) - 1) / 2  # whose multiples spread evenly between 0 and 1


class RunningPathGP:
    """A mean and a variance at every step of a path, from the path up to that step and never from a later point.

    It is an exact GP with the default kernel, trained on a sample of the paths' prefixes. The time since a path's start
    is a covariate, and the noise changes with it. A path's prefixes are held out together while the GP is tuned, and
    while its intervals are calibrated for each time.

    Args:
        paths: Anything that `pack` takes.
        targets: `(n,)`, each path's final outcome. Or a value for each point, with NaN where there is none: an
            `(n, length)` array, a list of vectors, or a Series that is indexed like a long table of the paths.
        times: As in `pack`.
        covariates: As for `ExactPathGP`. They must be known when a path starts.
        groups: As for `ExactPathGP`.
        views: As in `default_kernel`.
        length: As in `default_kernel`.
        prefixes: About how many to train on. Every path gives at least two.

    Attributes:
        schema: How the training paths came. Later paths are read the same way.

    Raises:
        ValueError: If a path or a target cannot be read, or there are fewer than three paths or groups.

    Examples:
        >>> import numpy as np
        >>> from gpsig.models import RunningPathGP
        >>> inflows = np.random.default_rng(0).uniform(size=(25, 10))
        >>> model = RunningPathGP(inflows, inflows.cumsum(axis=1), views=["totals", "start", "ending"])
        >>> mean, variance = model.fit(verbose=False).predict([[0.5, 0.7, 0.3, 0.5]])
        >>> mean.round(decimals=1).tolist()
        [[0.5, 1.2, 1.5, 2.0]]
    """

    def __init__(
        self,
        paths: PathsLike,
        targets: Numbers | PathsLike,
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
        groups: LabelsLike | None = None,
        views: Iterable[str] | None = None,
        length: Length = "auto",
        prefixes: int = 1000,
    ) -> None:
        options = ModelOptions().with_views(views, length)
        if not options.sums_views:
            raise ValueError("A running model needs views besides 'path'. For one signature kernel, use until.")
        prefixes = check_integer("prefixes", prefixes, least=1)
        row_format, reading, training = RowFormat.learn(paths, times, covariates, options)
        training = row_format.unmarked(training.map(lambda each: each.detach().to(training.paths.points)))
        reading = reading.without_marked_padding()
        values = _read_targets(targets, reading, row_format.schema.time_name(times)).detach()
        ends = _choose_prefixes(training.paths, values, prefixes)
        given = reading.groups(groups)
        groups = torch.arange(len(training), device="cpu") if given is None else given
        self._build(row_format, options, training, groups, ends, values[ends])

    def _build(
        self,
        row_format: RowFormat,
        options: ModelOptions,
        training: Inputs,
        groups: Tensor,
        ends: Tensor,
        targets: Tensor,
    ) -> None:
        """`ends` are the prefixes' last points among all the training points, and `targets` are theirs."""
        self.schema = row_format.schema
        self._format = row_format
        self._options = options
        self._training = training
        self._groups = groups
        self._ends = ends
        self._targets = targets.to(training.paths.points)
        self._relatives = Relatives.from_groups(groups[training.paths.owners().cpu()[ends]])
        if len(self._relatives.groups.unique()) < 3:
            raise ValueError("A running model needs targets from at least three paths, in different groups.")
        self._units = moments(self._targets[:, None])
        self._duration = float(self._elapsed(training.paths).max()) or 1.0
        self._factors = self._targets.new_ones(KNOTS)
        self._novelties: dict[int, Novelty] = {}

        own = row_format.covariates or CovariateSchema(None, [])
        with_time = replace(row_format.schema, covariates=CovariateSchema(None, [*own.categories, None]))
        prefixes = self._prefixes(training, ends)
        self._parts = default_parts(prefixes.paths, row_format, options)
        kernel = kernel_on_rows(
            self._parts, prefixes, replace(row_format, schema=with_time), options, applies_features=False
        )
        self._noise = ChangingNoise()
        self._model = ExactPathGP._of_descriptions(
            prefixes.described(self._parts.features),
            self._units.standardise(self._targets),
            ModelOptions(covar_module=with_outputscale(kernel) + self._noise, standardize=False),
            self._parts,
        )

    def fit(self, *, steps: int | None = None, verbose: bool = True) -> Self:
        """Learn the kernel and the noise at each time, and calibrate the intervals.

        Args:
            steps: As in `ExactPathGP.fit`. With 0, only the views' weights are learned.
            verbose: Whether to show a progress bar.

        Returns:
            This model.

        Examples:
            >>> import numpy as np
            >>> from gpsig.models import RunningPathGP
            >>> walks = np.random.default_rng(0).normal(size=(40, 6)).cumsum(axis=1)
            >>> model = RunningPathGP(walks, walks[:, -1], views=["ending"]).fit(verbose=False)
            >>> mean, variance = model.predict(walks[:1] / 2)
            >>> bool(variance[0, 0] > variance[0, 3] > variance[0, 5])  # the outcome grows ever surer
            True
        """
        steps = SCALE_STEPS if steps is None else check_integer("steps", steps, least=0)
        model = self._model
        train(model, self._relatives, FitOptions(steps, calibrate=False, verbose=verbose))
        errors = model._held_out(self._relatives).standardised
        progress = model.train_inputs[0][:, -1]
        squares = _local_mean_squares(errors[:, 0], progress, len(self._relatives.groups.unique()))
        # A path's many prefixes settle the views' weights, so those add nothing to the optimism.
        self._factors = squares * optimism(len(errors) / design_effect(errors, self._relatives))
        return self

    @torch.no_grad()
    def predict(
        self,
        paths: PathsLike,
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
        observation_noise: bool = True,
        start: int = 0,
    ) -> tuple[Tensor, Tensor]:
        """The mean and the variance at each step, from the path up to that step alone.

        Args:
            paths: Paths of any lengths, finished or not.
            times: Their times, if the model was trained with times.
            covariates: Their covariates, if it was trained with covariates.
            observation_noise: Whether the variance is that of the target itself. For a final outcome, the noise holds
                what the rest of the path has yet to decide.
            start: The first step to predict. A negative one counts from each path's end, so -1 gives just the latest.

        Returns:
            Each is `(n, steps)`, with NaN after a shorter path's end.

        Examples:
            >>> import numpy as np
            >>> from gpsig.models import RunningPathGP
            >>> walks = np.random.default_rng(0).normal(size=(20, 6)).cumsum(axis=1)
            >>> model = RunningPathGP(walks, 2 * walks, views=["ending"]).fit(verbose=False)
            >>> model.predict([[0, 1, 2], [0, -1]])[0].round().tolist()
            [[0.0, 2.0, 4.0], [0.0, -2.0, nan]]
            >>> model.predict([[0, 1, 2], [0, -1]], start=-1)[0].round().tolist()
            [[4.0], [-2.0]]
        """
        inputs, ends = self._read(paths, times, covariates, start)
        model = self._model
        model._leave_training_mode()
        given = model._factorised()._replace(solved=None)
        at_once = min(CHUNK_ENTRIES // model._entries_per_path(), POINTS_AT_ONCE // inputs.paths.longest)
        means = []
        variances = []
        for some in ends.split(max(1, at_once)):
            rows = self._prefixes(inputs, some).described(self._parts.features)
            query = model._query(rows, given)
            # The kernel holds the changing part of the noise, and the likelihood the rest.
            added = model._standardised_noise() if observation_noise else -self._noise.variances(rows[:, -1])
            variance = query.variance() + added
            means.append(query.mean[:, 0])
            variances.append(variance.clamp_min(0) * _at_knots(self._factors, rows[:, -1]))
        mean = self._units.mean + self._units.scale * torch.cat(means)
        variance = self._units.scale**2 * torch.cat(variances)
        return _by_step(mean, inputs.paths, ends), _by_step(variance, inputs.paths, ends)

    @torch.no_grad()
    def novelty(
        self,
        paths: PathsLike,
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
        by_channel: bool = False,
        start: int = 0,
    ) -> Tensor:
        """At each step, a p-value for how unlike the training paths at that time the path so far is.

        Paths are compared at up to 48 times, and a step gets the latest result. Over a whole run, a usual path has
        many chances to fall under 0.05, so set an alarm at a lower value.

        Args:
            paths: As in `predict`.
            times: As in `predict`.
            covariates: As in `predict`.
            by_channel: As in `ExactPathGP.novelty`.
            start: As in `predict`.

        Returns:
            `(n, steps)`, or `(n, steps, channels)`, with NaN after a shorter path's end.

        Examples:
            >>> import numpy as np
            >>> from gpsig.models import RunningPathGP
            >>> paths = np.random.default_rng(0).normal(size=(41, 10, 2))
            >>> paths[40, 6:, 1] += 8
            >>> model = RunningPathGP(paths[:40], paths[:40, 0, 0], views=["start"])
            >>> (model.novelty(paths[40:]) < 0.01).int().tolist()
            [[0, 0, 0, 0, 0, 0, 1, 1, 1, 1]]
        """
        inputs, ends = self._read(paths, times, covariates, start)
        checks = self._checks
        owners = inputs.paths.owners().cpu()[ends]
        # A path that has outlasted the training paths is compared whole, at each step.
        latest = torch.searchsorted(checks, self._elapsed(inputs.paths)[ends].cpu(), right=True) - 1
        values = inputs.paths.points.new_empty(len(ends), inputs.paths.channels - self.schema.timed)
        for check in latest.unique().tolist():
            is_due = latest == check
            lengths = inputs.paths.steps().cpu()[ends[is_due]] + 1
            if check < len(checks) - 1:
                lengths = lengths.minimum(self._lengths_at(inputs.paths, float(checks[check]))[owners[is_due]])
            distinct, places = torch.stack([lengths, owners[is_due]]).unique(dim=1, return_inverse=True)
            cut = self._format.marked(inputs.paths.prefixes(*distinct))
            values[is_due] = self._novelty_at(check).p_values(cut)[places].to(values)
        return _by_step(values if by_channel else values.amin(1), inputs.paths, ends)

    def save(self, file: files.FileName) -> None:
        """Write the model, with its training paths, to a file that holds no code.

        Args:
            file: Where to write. An earlier file stays as it was until the new one is complete.

        Examples:
            >>> from gpsig.models import RunningPathGP
            >>> RunningPathGP([[0, 1], [0, 2], [0, 3]], [1, 2, 3], views=["ending"]).save("running.pt")
            >>> RunningPathGP.load("running.pt").predict([[0, 2]])[0].shape
            torch.Size([1, 2])
        """
        paths = self._training.paths
        # A change to these keys needs a migration.
        content = {
            "format": self._format.to_stored(),
            "options": {"views": list(self._options.views), "length": self._options.length},
            "data": [paths.points, paths.lengths, self._training.covariates, self._groups, self._ends, self._targets],
            "features": self._parts.features.state_dict(),
            "state": self._learned_parts().state_dict(),
            "factors": self._factors,
        }
        files.save(file, content, kind=STORED_KIND)

    @classmethod
    def load(cls, file: files.FileName) -> Self:
        """Read what `save` wrote. No code in the file is run.

        Args:
            file: What to read.

        Returns:
            The model, on the CPU, or on a card that is Torch's default device.

        Raises:
            ValueError: If the file is damaged or of another kind.

        Examples:
            >>> from gpsig.models import RunningPathGP
            >>> model = RunningPathGP([[0, 1], [0, 2], [0, 3]], [1, 2, 3], views=["ending"])
            >>> model.save("running.pt")
            >>> bool(RunningPathGP.load("running.pt").predict([[0]])[0] == model.predict([[0]])[0])
            True
        """
        content = files.load(file, kind=STORED_KIND)
        points, lengths, covariates, *others = content["data"]
        training = Inputs(RaggedPaths(points, lengths), covariates).map(lambda each: each.to(device=default_card()))
        model = cls.__new__(cls)
        model._build(RowFormat.from_stored(content["format"]), ModelOptions(**content["options"]), training, *others)
        model._parts.features.load_state_dict(content["features"])
        rows = model._prefixes(training, model._ends).described(model._parts.features)
        model._model.set_train_data(rows)
        model._learned_parts().load_state_dict(content["state"])
        model._factors = content["factors"].to(rows)
        return model

    def _learned_parts(self) -> nn.Module:
        names = ("covar_module", "mean_module", "likelihood")
        return nn.ModuleDict({name: getattr(self._model, name) for name in names})

    # Prefixes

    def _read(
        self, paths: PathsLike, times: TimesLike | None, covariates: CovariatesLike | None, start: int
    ) -> tuple[Inputs, Tensor]:
        """The paths, and the positions among all their points of the steps from `start` on."""
        start = check_integer("start", start, least=-sys.maxsize)
        data = self.schema.read(paths, times, covariates, allow_unknown=True).without_marked_padding()
        inputs = Inputs(self._format.paths_of(data), data.covariates).map(lambda each: each.to(self._targets))
        first = start if start >= 0 else (data.paths.lengths + start).repeat_interleave(data.paths.lengths)
        ends = (data.paths.steps().cpu() >= first).nonzero()[:, 0]
        if len(ends) == 0:
            raise ValueError(f"start is {start}, but the longest path has only {data.paths.longest} points.")
        return inputs, ends

    def _prefixes(self, inputs: Inputs, ends: Tensor) -> Inputs:
        """Those that end in these points, with their progress as a last covariate."""
        paths = inputs.paths
        owners = paths.owners().cpu()[ends]
        progress = self._elapsed(paths)[ends, None] / self._duration
        covariates = progress if inputs.covariates is None else torch.cat([inputs.covariates[owners], progress], 1)
        return Inputs(self._format.marked(paths.prefixes(ends - paths.starts[owners] + 1, owners)), covariates)

    def _elapsed(self, paths: RaggedPaths) -> Tensor:
        return elapsed(paths, self.schema.timed)

    # Novelty

    @cached_property
    def _checks(self) -> Tensor:
        """The times since a path's start at which it is compared, on the CPU."""
        times = self._elapsed(self._training.paths).cpu().unique()
        wanted = torch.linspace(0, self._duration, CHECKS, dtype=times.dtype, device="cpu")
        return times[torch.searchsorted(times, wanted, right=True) - 1].unique()

    @cached_property
    def _sensors(self) -> Sensors:
        return Sensors(self._format.marked(self._training.paths), self._format)

    def _lengths_at(self, paths: RaggedPaths, time: float) -> Tensor:
        return paths.owners()[self._elapsed(paths) <= time].bincount().cpu()

    def _novelty_at(self, check: int) -> Novelty:
        if check not in self._novelties:
            paths = self._training.paths
            time = float(self._checks[check])
            durations = self._elapsed(paths)[paths.ends].cpu()
            count = max(int((durations >= time).sum()), LEAST_COMPARED)
            chosen = durations.argsort(descending=True, stable=True)[:count]
            cut = self._format.marked(paths.prefixes(self._lengths_at(paths, time)[chosen], chosen))
            self._novelties[check] = Novelty(self._sensors, cut, Relatives.from_groups(self._groups[chosen]))
        return self._novelties[check]


def _by_step(values: Tensor, paths: RaggedPaths, ends: Tensor) -> Tensor:
    """`(n, steps, ...)` from a value for each of these points, with NaN where a path has fewer."""
    owners = paths.owners().cpu()[ends]
    places = torch.arange(len(ends), device="cpu") - torch.searchsorted(owners, owners)
    table = values.new_full((len(paths), int(places.max()) + 1, *values.shape[1:]), torch.nan)
    table[owners, places] = values
    return table


class ChangingNoise(Kernel):
    """Noise whose variance is a broken line in the rows' last column, their progress from 0 to 1.

    For a final outcome, that is what the rest of the path has yet to decide. No two observations share it.
    """

    normalize = False
    reads_whole_paths = True

    def __init__(self) -> None:
        super().__init__()
        self.register_parameter("raw_noise", nn.Parameter(torch.zeros(KNOTS)))
        register_normal_prior(self, "raw_noise", std=1.0)

    def variances(self, progress: Tensor) -> Tensor:
        changes = pad(self.raw_noise[1:].cumsum(0), (1, 0))
        logarithms = LEVEL_PRIOR_STD * self.raw_noise[0] + CHANGE_PRIOR_STD * (changes - changes.mean())
        return STARTING_NOISE * _at_knots(logarithms.exp(), progress)

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        if x2 is not x1:
            return x1.new_zeros(len(x1), len(x2))
        variances = self.variances(x1[:, -1])
        return variances if diag else variances.diag()


def _at_knots(values: Tensor, progress: Tensor) -> Tensor:
    """`(n,)`, from `(KNOTS,)` values."""
    return interpolate(values[None, :, None], progress[None] * (KNOTS - 1))[0, :, 0]


def _local_mean_squares(errors: Tensor, progress: Tensor, paths: int) -> Tensor:
    """`(KNOTS,)`: those of the held-out errors near each knot, which come from so many independent paths."""
    knots = torch.linspace(0, 1, KNOTS).to(progress)
    weights = (-(((progress - knots[:, None]) / SMOOTHING) ** 2) / 2).exp()
    weights = weights / weights.sum(1).max() * paths + PATHS_OF_MEAN / len(errors)
    return weights @ errors.square() / weights.sum(1)


def _read_targets(targets: Numbers | PathsLike, reading: PathData, time_name: str | None) -> Tensor:
    """`(all points,)`: what each prefix is to predict, or NaN. A final outcome is that of all its path's prefixes."""
    paths = reading.paths
    targets = as_pandas(targets)
    if _are_final(targets):
        return reading.targets(targets, allow_missing=False).values.flatten().to(paths.points)[paths.owners()]
    named_time = time_name if is_long(targets) and time_name in targets.index.names else None
    found = collect(targets, Layout(named_time, timed=True))
    reading.ids.check_count(len(paths), len(found.paths), "series of targets")
    if found.paths.channels != 1:
        raise ValueError(f"The targets have {found.paths.channels} values at each point. Make a model for each.")
    own = found.paths
    if found.ids.values is not None:
        index = pd.Index(found.ids.values, name="id" if found.ids.certain else None, tupleize_cols=False)
        own = own[torch.tensor(reading.ids.align(pd.Series(range(len(own)), index), "targets").to_numpy())]

    is_beyond = own.steps() >= paths.lengths.to(own.points.device)[own.owners()]
    is_misfit = own.lengths < paths.lengths
    is_misfit[own.owners()[is_beyond & ~own.points[:, 0].isnan()].cpu()] = True
    for path in is_misfit.nonzero()[:1, 0].tolist():
        raise ValueError(
            f"Path {reading.ids.name(path)} has {int(paths.lengths[path])} points, and {int(own.lengths[path])} "
            "targets. Give one outcome for each path, or a value for each point, with NaN where there is none."
        )
    values = own.prefixes(paths.lengths).points[:, 0]
    if values.isinf().any() or values.isnan().all():
        raise ValueError("The targets must be finite or missing, and not all missing.")
    return values.to(paths.points.device)


def _choose_prefixes(paths: RaggedPaths, targets: Tensor, most: int) -> Tensor:
    """The last points of about `most` prefixes that have a target, as positions among all points, on the CPU.

    Every path has the same share, spread over its length from its own offset, and ending in its last target.
    Half of the paths give their first too.
    """
    has_target = ~targets.isnan().cpu()
    candidates = has_target.nonzero()[:, 0]
    if len(candidates) <= most:
        return candidates
    counts = paths.owners().cpu()[has_target].bincount()
    counts = counts[counts > 0]
    each = max(2, most // len(counts))
    offsets = (torch.arange(len(counts), device="cpu") * GOLDEN % 1)[:, None]
    fractions = ((torch.arange(each, device="cpu") + offsets - 0.5) / (each - 1.5)).clamp(0, 1)
    within = (fractions * (counts[:, None] - 1)).round().long()
    return candidates[(within + (counts.cumsum(0) - counts)[:, None]).unique()]


def _are_final(targets: Any) -> bool:
    if is_long(targets):
        return False
    if getattr(targets, "ndim", 1) > 1:
        return np.shape(targets)[1:] == (1,)
    return all(np.ndim(each) == 0 for each in targets)
