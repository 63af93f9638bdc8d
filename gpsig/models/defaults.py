"""The default kernel, with its starting values taken from the data."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import AdditiveKernel, Kernel, LinearKernel, RBFKernel, ScaleKernel
from torch import Tensor, nn

from gpsig.data.covariates import CovariateSchema
from gpsig.data.ends import has_plain_padding
from gpsig.data.gaps import filled
from gpsig.data.paths import PaddedPaths, RaggedPaths, pad_paths
from gpsig.data.relatives import are_windows
from gpsig.data.scaling import evenly_spaced, moments_without_wild_values
from gpsig.data.typing import PathsLike, TimesLike
from gpsig.gp.constraints import register_prior
from gpsig.gp.priors import log_normal, register_normal_prior
from gpsig.kernels.base import PathKernel, is_gpsigs_own
from gpsig.kernels.covariates import (
    Covariates,
    LastPointKernel,
    PathAndCovariateKernel,
    RunningTotals,
    ViewsAndCovariateKernel,
)
from gpsig.kernels.lifts import FunctionKernel, StaticKernel, check_static_kernel
from gpsig.kernels.parameters import AMPLITUDE_SAMPLE, starting_amplitude
from gpsig.kernels.signature import SignatureKernel, TruncatedSignatureKernel
from gpsig.kernels.views import SumOfViews
from gpsig.models.inputs.checks import holds_time_grid
from gpsig.models.inputs.row_format import Inputs, RowFormat
from gpsig.models.options import Length, ModelOptions
from gpsig.storage.migrations.state import kernel_form, under
from gpsig.transforms import Fade
from gpsig.transforms.describing import Describing
from gpsig.transforms.features import ChannelScaler, Features, StepClock, Thinning
from gpsig.transforms.maps import learn_units
from gpsig.views.table import PATH

SCALING_SAMPLE = 4096  # paths from which the channels are standardised
START_LOG_NORM = 3.0  # the median log k(x, x) at which the lift's amplitude starts
# Where the truncated kernel's lengthscales start, as a part of their prior's mode. Its low levels are nearly constant,
# and from so smooth a kernel a fit may take every target for noise.
TRUNCATED_START = 0.5
CLOCK_VARIANCE = 0.1  # where the linear lift of an added clock starts, beside a user's static kernel

# The standard deviations of the logarithms of parameters, under their priors.
LIFT_PRIOR_STD = 1.0
OUTPUTSCALE_PRIOR_STD = 1.5
LEVEL_PRIOR_STD = 1.5

# Covariates.
COVARIATE_LENGTHSCALE = 2.0  # for one standardised covariate; that of several grows as their distances do
TOTALS_SAMPLE = 512  # paths from which the totals are standardised
WEIGHT_PRIOR_STD = 3.0  # of the weight's logit, wide enough for either part to take over

# The paths on which the harm of a gap is measured, and the numbers that they may hold.
MOST_PROBED = 96
FEWEST_PROBED = 16
PROBED_NUMBERS = 2**18


def default_kernel(
    paths: PathsLike,
    active_dims: Iterable[int] | None = None,
    *,
    channels: int | None = None,
    times: TimesLike | None = None,
    static_kernel: StaticKernel | None = None,
    transform: nn.Module | None = None,
    add_time: bool | None = None,
    order: int = 2,
    depth: int | None = None,
    views: Iterable[str] | None = None,
    length: Length = "auto",
    batch_shape: Sequence[int] = (),
) -> ScaleKernel:
    """The kernel that `ExactPathGP` would make for these paths, for a stock GPyTorch, BoTorch or Ax model.

        k(x, y) = σ² Σ_v k_v(x, y),

    a sum over views of the standardised paths, such as their profile, their ending and their quantiles. Each view has
    a linear and a smooth part, for each channel and for all together, with learned weights and scales. The
    view "path" is a normalised signature kernel under an RBF lift, with a lengthscale for each channel. All these have
    priors, and σ² starts at 1, which suits standardised targets. The time grows in proportion to the paths' length.

    If the paths have one length, the last repeats in a row of that length are a stretch in which it stands still. So
    pad a shorter path with `pack(paths, length=...)`, which marks its padding.

    Args:
        paths: The training paths, as anything that `pack` takes or, with `channels`, as packed rows.
        active_dims: The columns of the model's rows that hold the path, if others hold a task, a fidelity or the like.
        channels: The channels of packed rows, time included. A two-dimensional tensor needs it.
        times: As in `pack`. Pack every later row with its times too.
        static_kernel: Replaces the RBF lift. It sees the channels after `transform`, standardised.
        transform: A module applied to the paths first.
        add_time: Whether to add the step number as a channel. By default it is added unless there are `times`, or
            `transform` holds a `TimeGrid`.
        order: The signature kernel's order.
        depth: Use `TruncatedSignatureKernel` with so many levels, in place of the whole signature.
        views: Names such as "path", "profile" and "ending". By default all that have a gradient in the path, but only
            "path" if you design the signature kernel, by `static_kernel`, `transform`, `depth` or `add_time=False`.
        length: The points to which longer paths are averaged down for the signature kernel, or None for every point.
            By default 24, but None if you design that kernel and name no views.
        batch_shape: That of the model, such as `[outputs]` for a `SingleTaskGP` with several. Each member has its own
            parameters and its own copy of `static_kernel`. All share the `transform`.

    Returns:
        A float64 kernel on `(..., n, width)` rows, as `pack` makes them. It scales the channels itself, so the model
        needs no input transform.

    Raises:
        ValueError: If packed rows lack `channels`, or end in unmarked repeats, which may be padding or a rest.

    Examples:
        >>> import gpsig, numpy as np, torch
        >>> from botorch.fit import fit_gpytorch_mll
        >>> from botorch.models import SingleTaskGP
        >>> from gpytorch.mlls import ExactMarginalLogLikelihood
        >>> paths = torch.tensor(np.random.default_rng(0).normal(size=(40, 6, 2))).cumsum(1)
        >>> rows, rise = gpsig.pack(paths), paths[:, -1, :1] - paths[:, 0, :1]
        >>> model = SingleTaskGP(rows[:30], rise[:30], covar_module=gpsig.default_kernel(paths[:30]))
        >>> fitted = fit_gpytorch_mll(ExactMarginalLogLikelihood(model.likelihood, model))
        >>> bool(torch.corrcoef(torch.cat([model.posterior(rows[30:]).mean, rise[30:]], 1).T)[0, 1] > 0.8)
        True
    """
    if channels is None and times is None and isinstance(paths, Tensor) and paths.ndim == 2:
        raise ValueError(
            "A matrix does not say how many channels its rows have. Give the paths as gpsig.unpack(rows, channels), "
            "with 1 if each row is a path of one channel."
        )
    columns = None if active_dims is None else torch.tensor(list(active_dims), dtype=torch.long)
    if columns is not None and isinstance(paths, Tensor) and paths.ndim == 2 and paths.shape[1] > len(columns):
        paths = paths[:, columns]
    options = ModelOptions(static_kernel, transform, add_time, order, depth=depth)
    # The views come after the reading, since the rows that `pack` makes for a stock model keep no gaps.
    row_format, _, training = RowFormat.learn(paths, times, None, options, channels)
    options = options.with_views(views, length)
    fills_rows = training.paths.equally_long and has_plain_padding(training.paths)
    has_one_length = fills_rows and not row_format.schema.timed
    can_repeat = has_one_length and training.paths.longest > 1
    if can_repeat and row_format.has_step_clock and not row_format.ends_stand_still:
        raise ValueError(
            "Some of these rows end in repeats, which may be padding or a stretch that stands still. Give the paths: a "
            "list if their lengths differ, or gpsig.unpack(rows, channels) if they all fill the rows."
        )
    if columns is not None and (len(columns) % training.paths.channels or not len(columns)):
        raise ValueError(
            f"active_dims names {len(columns)} columns, which cannot hold paths of {training.paths.channels} channels. "
            "Name all those of the path, and no others."
        )
    least_length = training.paths.longest if has_one_length else 0  # `pack` marks no ends, so a rest looks like padding
    build = partial(_stock_kernel, least_length, torch.Size(batch_shape), columns)
    kernel = build(training.paths, row_format, options)
    # A state fills in all that the data would start, so any path will do for building the kernel again.
    shortest = training.paths[training.paths.lengths.argmin(0, keepdim=True)]
    rebuild = partial(build, shortest.with_points(shortest.points.detach().cpu()))
    kernel.register_load_state_dict_pre_hook(partial(_match_state, rebuild, row_format, options))
    return kernel


def _stock_kernel(
    least_length: int,
    batch_shape: torch.Size,
    active_dims: Tensor | None,
    paths: RaggedPaths,
    row_format: RowFormat,
    options: ModelOptions,
) -> ScaleKernel:
    parts = default_parts(paths, row_format, options)
    parts.features.least_length = least_length
    parts.kernel.active_dims = active_dims
    kernel = with_outputscale(parts.on_given_paths()).to(paths.points)
    return _for_each_member(kernel, batch_shape) if batch_shape else kernel


def _match_state(
    rebuild: Callable[[RowFormat, ModelOptions], ScaleKernel],
    row_format: RowFormat,
    options: ModelOptions,
    kernel: ScaleKernel,
    state: dict[str, Tensor],
    prefix: str,
    *others: object,
) -> None:
    """The hook before `load_state_dict`: build the kernel again, if the state was made with other options."""
    form_in = partial(kernel_form, kernel="", has_transform=options.transform is not None)
    stored = form_in(under(prefix, state))
    own = form_in(kernel.state_dict())
    if stored is None or own is None or PATH not in options.views:
        return
    has_other_clock = options.add_time is None and stored.step_clock != own.step_clock
    if stored.options and (has_other_clock or not own.options):
        if has_other_clock:
            row_format = replace(row_format, has_step_clock=stored.step_clock)
        rebuilt = rebuild(row_format, replace(options, **stored.options)).base_kernel
        kernel.base_kernel = rebuilt.to(kernel.raw_outputscale).train(kernel.training)


def _for_each_member(kernel: ScaleKernel, batch_shape: torch.Size) -> ScaleKernel:
    """A copy with parameters for each member of a batch. `expand_batch` would leave an unbatched lift shared."""
    if kernel.batch_shape:
        raise ValueError("batch_shape copies static_kernel for each member, so give one that has no batch_shape.")
    batched = deepcopy(kernel)
    for part in batched.modules():
        if isinstance(part, Kernel):
            part.batch_shape = batch_shape
            for parameter in part.parameters(recurse=False):
                parameter.data = parameter.data.expand(*batch_shape, *parameter.shape).clone()
    return batched


@dataclass
class DefaultParts:
    """The default kernel, with the map from the user's paths still apart from it."""

    features: Features  # the user's transform, any clock, a scaler and, for a sum of views, their `Describing`
    kernel: PathKernel  # on those
    time_channel: int | None  # where the time is among them, if that is known
    given_channels: int  # of the paths before `features`
    probes: RaggedPaths | None = None  # some standardised training paths, if the kernel is to see gaps
    whole: Kernel | None = None  # all that a model has made of these; the user may since have wrapped or replaced it

    @property
    def header(self) -> int:
        """The points that `features` puts before each path."""
        last = self.features[-1]
        return last.header if isinstance(last, Describing) else 0

    def on_given_paths(self) -> PathKernel:
        """Make `features` the kernel's own transform, so that it takes the user's rows."""
        own = self.kernel.transform
        self.kernel.transform = nn.Sequential(self.features, own) if isinstance(own, Thinning) else self.features
        self.kernel.channels = self.given_channels
        return self.kernel


@torch.no_grad()
def default_parts(paths: RaggedPaths, row_format: RowFormat, options: ModelOptions, seed: int = 0) -> DefaultParts:
    """The parts of the default kernel for these training paths, whatever their order. `seed` draws any patterns."""
    transform = options.transform
    check_static_kernel(options.static_kernel)
    if not isinstance(transform, nn.Module | None):
        raise TypeError(f"transform must be a torch module, such as Lags(1) or a Sequential, not {transform!r}.")
    features = Features() if transform is None else Features(transform).to(paths.points)
    adds_clock = row_format.has_step_clock
    if adds_clock:
        features.append(StepClock())
        features.removes_marks = transform is not None or options.static_kernel is not None
    sample = paths[paths.own_order(row_format.schema.timed)[evenly_spaced(len(paths), SCALING_SAMPLE)]]
    sample_chunks = sample.chunks()
    given = [chunk.points for chunk in sample_chunks]
    learn_units(features, given)
    chunks = [features(points) for points in given]
    features.append(ChannelScaler.of(*chunks, keeps_gaps=row_format.keeps_gaps and options.keeps_gaps))
    scaled = sample_chunks.join_paths(
        [RaggedPaths.from_padded(PaddedPaths.from_repeats(features[-1](chunk))) for chunk in chunks]
    )
    channels = chunks[0].shape[-1]
    time_channel = _time_channel(channels, row_format, transform)

    kernel = None
    if PATH in options.views:
        few = _of_all_sizes(filled(scaled, timed=row_format.schema.timed), AMPLITUDE_SAMPLE, options.length)
        kernel = started_kernel(few, options, clock_added=adds_clock)
        if options.depth is not None and options.static_kernel is None:
            lift: Kernel = kernel.static_kernel
            lift.lengthscale = TRUNCATED_START * lift.lengthscale
    if kernel is None or options.sums_views:
        timed = time_channel is not None and not adds_clock
        describing = Describing(options.views, channels, time_channel, timed, options.length)
        features.append(describing.learn(scaled, seed))
        if kernel is not None:
            kernel.transform = None  # a description's path is short already
        kernel = SumOfViews(options.views, describing.value_channels, kernel, channels=channels).to(paths.points)
    affordable = max(FEWEST_PROBED, PROBED_NUMBERS // (scaled.longest * channels))
    probes = scaled[evenly_spaced(len(scaled), min(MOST_PROBED, affordable))] if options.keeps_gaps else None
    return DefaultParts(features, kernel, time_channel, paths.channels, probes)


def _of_all_sizes(paths: RaggedPaths, count: int, length: int | None) -> Tensor:
    """At most so many standardised paths, thinned and padded, from that which travels least to that which does most."""
    travel = paths.points.new_zeros(len(paths)).index_add(0, paths.owners(), paths.increments().norm(dim=1))
    order = travel.float().argsort(stable=True).cpu()  # rounding must not decide between equals
    chunks = paths[order[evenly_spaced(len(paths), count)]].chunks()
    thinned = [chunk.points if length is None else Thinning(length)(chunk.points) for chunk in chunks]
    longest = max(each.shape[1] for each in thinned)
    return torch.cat([pad_paths(each, longest) for each in thinned])


def _time_channel(channels: int, row_format: RowFormat, transform: nn.Module | None) -> int | None:
    if row_format.has_step_clock:
        return channels - 1
    has_time = row_format.schema.timed or holds_time_grid(transform)
    return 0 if has_time and is_gpsigs_own(transform) else None


def started_kernel(few: Tensor, options: ModelOptions, *, clock_added: bool) -> PathKernel:
    """A signature kernel for standardised paths like these `(n, length, channels)`, whose lift will train."""
    channels = few.shape[-1]
    lift = _unscaled_lift(options.static_kernel, channels, clock_added).to(few)
    thinning = None if options.length is None else Thinning(options.length)
    shared: dict[str, Any] = {"channels": channels, "order": options.order, "transform": thinning}
    if options.depth is not None:  # normalised levels cancel any amplitude
        weights = log_normal("weights", mode=1.0, std=LEVEL_PRIOR_STD)
        return TruncatedSignatureKernel(lift, depth=options.depth, **shared, **weights).to(few)
    seen = few if thinning is None else thinning(few)
    amplitude = starting_amplitude(seen, lift, order=options.order, log_norm=START_LOG_NORM)
    lift = ScaleKernel(lift, **log_normal("outputscale", mode=amplitude, std=LIFT_PRIOR_STD))
    return SignatureKernel(lift.to(few), **shared)


def with_outputscale(kernel: Kernel, start: float = 1.0) -> ScaleKernel:
    """`kernel` times a learned variance."""
    return ScaleKernel(kernel, **log_normal("outputscale", mode=start, std=OUTPUTSCALE_PRIOR_STD))


def _unscaled_lift(static_kernel: StaticKernel | None, channels: int, clock_added: bool) -> Kernel:
    if static_kernel is None:
        # Standardised points lie about this far apart.
        lengthscale = math.sqrt(channels)
        return RBFKernel(ard_num_dims=channels, **log_normal("lengthscale", mode=lengthscale, std=LIFT_PRIOR_STD))
    kernel = static_kernel if isinstance(static_kernel, Kernel) else FunctionKernel(static_kernel)
    return _beside_clock(kernel, clock_channel=channels - 1) if clock_added else kernel


def _beside_clock(kernel: Kernel, clock_channel: int) -> Kernel:
    """`kernel` on just the channels that its author knew of, plus a linear lift of the clock."""
    # A sum of one term carries the choice of channels, which leaves the kernel's own active_dims alone.
    on_own_channels = AdditiveKernel(kernel)
    on_own_channels.active_dims = torch.arange(clock_channel)
    variance = log_normal("variance", mode=CLOCK_VARIANCE, std=LIFT_PRIOR_STD)
    on_clock = LinearKernel(active_dims=[clock_channel], variance_constraint=variance["variance_constraint"])
    # Given the prior, LinearKernel would reach its variance through lambdas, which cannot be pickled.
    register_prior(on_clock, "variance_prior", variance["variance_prior"], "variance")
    return AdditiveKernel(on_own_channels, on_clock)


@torch.no_grad()
def kernel_on_rows(
    parts: DefaultParts, training: Inputs, row_format: RowFormat, options: ModelOptions, *, applies_features: bool
) -> Kernel:
    """The default kernel, less its variance. Unless it `applies_features`, the model does that to the paths first."""
    if training.covariates is None or row_format.covariates is None:
        return parts.on_given_paths() if applies_features else parts.kernel
    covariates = covariate_scales(training.covariates, row_format.covariates)
    totals = None
    on_totals = None
    if parts.time_channel is not None and PATH in options.views:
        totals = RunningTotals(parts.time_channel, parts.header).to(training.paths.points)
        on_totals = _start_totals(totals, parts.features, covariates, training, options)
    kind = ViewsAndCovariateKernel if options.sums_views else PathAndCovariateKernel
    kernel = kind(
        parts.features if applies_features else nn.Identity(),
        parts.given_channels if applies_features else parts.kernel.channels,
        covariates,
        parts.kernel,
        totals,
        on_totals,
        **log_normal("lengthscale", mode=COVARIATE_LENGTHSCALE * math.sqrt(len(covariates)), std=LIFT_PRIOR_STD),
    )
    if totals is not None:
        register_normal_prior(kernel, "raw_weight", std=WEIGHT_PRIOR_STD)
    return kernel.to(training.paths.points)


def covariate_scales(values: Tensor, schema: CovariateSchema) -> Covariates:
    """For `(n, k)` covariates. A category's code keeps a scale of 1."""
    found = moments_without_wild_values(values)
    scale = found.scale
    scale[schema.categorical] = 1
    found.mean[schema.categorical] = -1
    return Covariates(found.mean, scale, [len(labels or ()) for labels in schema.categories])


def _start_totals(
    totals: RunningTotals, features: nn.Module, covariates: Covariates, training: Inputs, options: ModelOptions
) -> PathKernel:
    """Set the totals' scale, and make the kernel on them."""

    def totals_of(inputs: Inputs, *, unit_constants: bool = False) -> Tensor:
        paths = features(inputs.paths.padded().points)
        constants = covariates.to(paths)(inputs.covariates.to(paths))  # type: ignore[union-attr]
        return totals(paths, torch.ones_like(constants) if unit_constants else constants)

    sample = training[training.paths.own_order(totals.time_channel == 0)[evenly_spaced(len(training), TOTALS_SAMPLE)]]
    # The constants have their own scales already, and a rare category must not be stretched.
    chunks = [totals_of(sample[positions], unit_constants=True) for positions in sample.paths.chunks().positions]
    scaler = ChannelScaler.of(*chunks)
    first_ramp = features(sample[:1].paths.padded().points).shape[-1]
    totals.scale = scaler.scale.clone()
    totals.scale[first_ramp:] = torch.hypot(scaler.scale, scaler.centre)[first_ramp:]
    few = totals_of(sample[evenly_spaced(len(sample), AMPLITUDE_SAMPLE)])
    return started_kernel(few, replace(options, static_kernel=None), clock_added=False)


def needs_windows_term(paths: RaggedPaths, options: ModelOptions) -> bool:
    """Whether one signature kernel is to gain a line in the last point, since these training paths are windows.

    What follows a window depends most on where it ends. A signature kernel learns that from many independent paths, but
    overlapping windows amount to only a few, and it would then forecast worse than repeating the last value does.
    """
    if options.sums_views:  # it has a line in the last point already
        return False
    # The user's own lift or transform may be meant to hide a path's level. Fade keeps it.
    return options.static_kernel is None and isinstance(options.transform, Fade | None) and are_windows(paths)


def with_windows_term(kernel: Kernel, paths: RaggedPaths, row_format: RowFormat) -> Kernel:
    """The default kernel plus that line, on the scale of these training paths."""
    found = moments_without_wild_values(paths.points[paths.ends].detach())
    term = LastPointKernel(found.mean, found.scale, len(row_format.covariates or ()))
    return AdditiveKernel(kernel, with_outputscale(term).to(found.scale))
