"""The term that the exact model's default kernel gains for windows of a series: a straight line in their last point.

What follows a window depends most on where it ends. A signature kernel learns that from many independent paths, but
overlapping windows amount to only a few, and it would then forecast worse than repeating the last value does.
"""

from collections.abc import Collection

import torch
from gpytorch.kernels import AdditiveKernel, Kernel

from gpsig.data.ragged import RaggedPaths
from gpsig.data.relatives import are_windows
from gpsig.data.scaling import moments_without_wild_values
from gpsig.kernels.last_point import LastPointKernel
from gpsig.models.base import PathGP
from gpsig.models.defaults import with_outputscale
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.options import ModelOptions
from gpsig.transforms import Fade


def for_any_windows(kernel: Kernel, paths: RaggedPaths, row_format: RowFormat, options: ModelOptions) -> Kernel:
    """The default kernel, with the term if these training paths are windows."""
    # The user's own lift or transform may be meant to hide a path's level. Fade keeps it.
    if options.static_kernel is not None or not isinstance(options.transform, Fade | None) or not are_windows(paths):
        return kernel
    ends = paths.points[paths.ends].detach()
    found = moments_without_wild_values(ends)
    return _with_term(kernel, found.mean, found.scale, row_format)


def follow_stored_term(model: PathGP, stored_names: Collection[str]) -> None:
    """Add the term to a default kernel or drop it, as in a state that is about to be loaded and will fill it."""
    kernel = model.covar_module
    if isinstance(kernel, AdditiveKernel):
        if "covar_module.raw_outputscale" in stored_names:
            model.covar_module = kernel.kernels[0]
    elif "covar_module.kernels.1.base_kernel.centre" in stored_names:
        ones = model.target_scale.new_ones(model.schema.channels)
        model.covar_module = _with_term(kernel, ones.clone(), ones, model._format).train(model.training)


def _with_term(kernel: Kernel, centre: torch.Tensor, scale: torch.Tensor, row_format: RowFormat) -> Kernel:
    term = LastPointKernel(centre, scale, len(row_format.covariates or ()))
    return AdditiveKernel(kernel, with_outputscale(term).to(scale))
