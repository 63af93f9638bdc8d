"""The term that an exact model's one signature kernel gains for windows of a series: a line in their last point.

What follows a window depends most on where it ends. A signature kernel learns that from many independent paths, but
overlapping windows amount to only a few, and it would then forecast worse than repeating the last value does.
"""

from gpytorch.kernels import AdditiveKernel, Kernel

from gpsig.data.paths import RaggedPaths
from gpsig.data.relatives import are_windows
from gpsig.data.scaling import moments_without_wild_values
from gpsig.kernels.last_point import LastPointKernel
from gpsig.models.defaults import with_outputscale
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.options import ModelOptions
from gpsig.transforms import Fade


def needs_term(paths: RaggedPaths, options: ModelOptions) -> bool:
    """Whether these training paths are windows, and the options leave room for the term."""
    if options.sums_views:  # it has a line in the last point already
        return False
    # The user's own lift or transform may be meant to hide a path's level. Fade keeps it.
    return options.static_kernel is None and isinstance(options.transform, Fade | None) and are_windows(paths)


def with_term(kernel: Kernel, paths: RaggedPaths, row_format: RowFormat) -> Kernel:
    """The default kernel plus the term, on the scale of these training paths."""
    found = moments_without_wild_values(paths.points[paths.ends].detach())
    term = LastPointKernel(found.mean, found.scale, len(row_format.covariates or ()))
    return AdditiveKernel(kernel, with_outputscale(term).to(found.scale))
