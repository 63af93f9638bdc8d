"""The default kernel of a model with covariates, with its starting values taken from the data."""

import math

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from gpsig.data.covariates import CovariateSchema
from gpsig.data.scaling import evenly_spaced, moments_without_wild_values
from gpsig.gp.priors import log_normal, register_normal_prior
from gpsig.kernels.base import PathKernel
from gpsig.kernels.covariates import Covariates, PathAndCovariateKernel, RunningTotals, ViewsAndCovariateKernel
from gpsig.kernels.parameters import AMPLITUDE_SAMPLE
from gpsig.models.defaults import LIFT_PRIOR_STD, DefaultParts, started_kernel
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.inputs.rows import Inputs
from gpsig.models.options import ModelOptions
from gpsig.transforms.features import ChannelScaler
from gpsig.views.table import PATH

LENGTHSCALE = 2.0  # for one standardised covariate; that of several grows as their distances do
TOTALS_SAMPLE = 512  # paths from which the totals are standardised
WEIGHT_PRIOR_STD = 3.0  # of the weight's logit, wide enough for either part to take over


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
        **log_normal("lengthscale", mode=LENGTHSCALE * math.sqrt(len(covariates)), std=LIFT_PRIOR_STD),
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
    return started_kernel(
        few, static_kernel=None, clock_added=False, order=options.order, depth=options.depth, length=options.length
    )
