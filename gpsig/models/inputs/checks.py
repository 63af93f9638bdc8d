"""What both models refuse, or warn of, in their paths and rows, in the user's own parts, and in a dtype."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import deepcopy

import gpytorch
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from gpsig.data import plausibility
from gpsig.data.covariates import CovariateSchema
from gpsig.data.gaps import is_gap
from gpsig.data.paths import RaggedPaths, pad_paths
from gpsig.data.reading import PathData
from gpsig.data.scaling import Moments, moments_without_wild_values
from gpsig.data.schema import Schema
from gpsig.kernels.base import PathKernel, is_gpsigs_own
from gpsig.kernels.tree import leaves
from gpsig.models.options import ModelOptions
from gpsig.runtime.postponing import passes
from gpsig.transforms import Fade, TimeGrid
from gpsig.transforms.maps import learn_units

Transform = Callable[[Tensor], Tensor]

# The trial of a user's transform.
PATHS_TRIED = 4
PADDING_TRIED = 3  # points
PADDING_TOLERANCE = 1e-5  # relative; a float32 module rounds differently at different lengths

MOST_ROUNDING = 1e-3  # as a fraction of a column's standard deviation


def check_training_paths(training: PathData, *, channels_confirmed: bool) -> None:
    """Refuse a channel of which nothing can be learned, and warn of paths that are probably not what was meant."""
    if training.gaps is not None and training.gaps.all(0).any():
        channel = int(training.gaps.all(0).nonzero()[0, 0]) - (training.dated is not None)
        name = repr(training.column_names[channel]) if training.column_names else channel
        raise ValueError(f"No training path has a value in channel {name}. Drop that channel.")
    if not channels_confirmed:
        cure = "If they are, pass paths.swapaxes(1, 2). If not, confirm it with channels=."
        plausibility.warn_of_swapped_axes(training, cure)
        plausibility.warn_of_identical_paths(training)
    if training.dated is not None:
        longest = plausibility.longest_believable_wait(training.paths)
        plausibility.warn_of_long_waits(training, longest, "They are used as they are.")


def check_mixed_width(schema: Schema, width: int | None) -> None:
    """Refuse another width, if the training rows mixed a path with other columns and so were read as single points."""
    if schema.packed and schema.longest == 1 and width is not None and width % schema.channels:
        raise ValueError(
            f"This model's rows have {schema.channels} columns, but these have {width}. Give each path the "
            "training rows' length with gpsig.pack(paths, length=...), and the same columns beside it."
        )


def check_rows_with_covariates(rows: Tensor, schema: Schema, covariates: CovariateSchema, *, holds_paths: bool) -> None:
    """Refuse a tensor that lacks the covariates' columns, or holds anything but a category's code in its column."""
    path_width = rows.shape[-1] - len(covariates)
    if holds_paths or path_width < schema.channels * schema.longest or path_width % schema.channels:
        raise ValueError(
            f"This model's rows hold at least {schema.longest} points of {schema.channels} channels and then "
            f"{len(covariates)} covariates, but these are {rows.shape[-1]} wide. Pass covariates= beside the "
            "paths, or make rows with the model's pack."
        )
    for column in covariates.categorical:
        codes = rows.detach()[..., path_width + column]
        count = len(covariates.categories[column] or ())
        if not passes(((codes == codes.round().clamp(0, count - 1)) | is_gap(codes)).all(), all):
            raise ValueError(
                f"Column {path_width + column} of these rows is a category, so it must hold whole numbers from 0 "
                f"to {count - 1}. Make rows with the model's pack, and optimise them with optimize_acqf_mixed."
            )


def check_lengths(reading: PathData, *modules: object) -> None:
    """Refuse paths of unequal length if a transform among `modules` would make their padding count."""
    paths = reading.paths
    if paths.equally_long:
        return
    transforms = [transform for module in modules for transform in _transforms_in(module, paths.channels)]
    if not any(map(holds_time_grid, modules)) and not any(_sees_padding(each, paths) for each in transforms):
        return
    shortest = int(paths.lengths.argmin())
    raise ValueError(
        f"Path {reading.ids.name(shortest)} has {int(paths.lengths[shortest])} points, not {paths.longest}, and this "
        "model's transform needs one length, since padding would change its result. Pass one length at a time, or use "
        "a transform that keeps a repeated last point repeated. In place of a TimeGrid, pass times=."
    )


def check_own_kernel(covar_module: Kernel, options: ModelOptions, *, has_covariates: bool) -> None:
    """Refuse a `covar_module` that a model cannot use, or that would silently override other options."""
    ignored = [
        name for name in ("static_kernel", "transform", "add_time", "depth") if getattr(options, name) is not None
    ]
    if ignored:
        raise ValueError(f"covar_module is the whole kernel, so {', '.join(ignored)} would be ignored. Pass only one.")
    if len(covar_module.batch_shape):
        raise ValueError(
            f"All outputs share one kernel, so covar_module must have no batch_shape, got "
            f"{tuple(covar_module.batch_shape)}. For a kernel each, use BoTorch's ModelListGP."
        )
    path_kernels = [leaf for leaf, _ in leaves(covar_module) if isinstance(leaf, PathKernel)]
    if has_covariates and any(kernel.active_dims is None for kernel in path_kernels):
        raise ValueError(
            "Covariates are the last columns of a row, which this covar_module would read as part of the path. Give "
            "its path kernel the path's columns as active_dims, and another kernel the covariates'."
        )


def check_times_may_move(covar_module: Kernel) -> None:
    """Refuse a kernel on learned inducing paths if it needs their times in order."""
    if any(isinstance(part, Fade) and part.time_channel is not None for part in covar_module.modules()):
        raise ValueError(
            "This covar_module has a Fade with a time_channel, and the times of learned inducing paths would not stay "
            "in order. Pass the Fade as transform=, in place of covar_module, or pass learn_inducing=False."
        )


def holds_time_grid(module: object) -> bool:
    return isinstance(module, nn.Module) and any(isinstance(part, TimeGrid) for part in module.modules())


def _transforms_in(module: object, channels: int) -> list[Transform]:
    """The user's own transforms that act on the paths as they were given. `module` is one, a kernel, or a model."""
    if not isinstance(module, nn.Module):
        return []
    found: list[object] = [module]
    if isinstance(module, gpytorch.Module):
        kernels = [part for part in module.modules() if isinstance(part, PathKernel) and part.active_dims is None]
        found = [getattr(module, "features", None), *(each.transform for each in kernels if each.channels == channels)]
    return [transform for transform in found if callable(transform) and not is_gpsigs_own(transform)]


@torch.no_grad()
def _sees_padding(transform: Transform, paths: RaggedPaths) -> bool:
    """Try it on a few paths, each as it is and with its last point repeated."""
    # A copy in evaluation mode neither draws random numbers nor learns from the trial.
    if isinstance(transform, nn.Module):
        transform = deepcopy(transform).to(paths.points).eval()
    for position in paths.lengths.argsort()[:: math.ceil(len(paths) / PATHS_TRIED)].split(1):
        path = paths[position].padded().points
        learn_units(transform, [path])
        plain = transform(path)
        padded = transform(pad_paths(path, path.shape[-2] + PADDING_TRIED))
        length = max(plain.shape[-2], padded.shape[-2])
        difference = (pad_paths(plain, length) - pad_paths(padded, length)).abs().amax(-2)
        if (difference > PADDING_TOLERANCE * plain.abs().amax(-2).clamp_min(1)).any():
            return True
    return False


def check_fits_in(
    dtype: torch.dtype, paths: RaggedPaths, covariates: Tensor | None, schema: Schema, targets: Tensor
) -> None:
    """Refuse `dtype` if it would blur a channel, a covariate, or a column of `(..., outputs)` targets.

    A model holds its data in the user's own units, and standardises it only afterwards. Values far from 0, such as
    Unix times, would by then have been rounded to a few levels.
    """
    channels = [f"Channel {channel} of the paths" for channel in range(paths.channels)]
    _check_columns(dtype, moments_without_wild_values(paths.points, paths.owners()), channels)
    if covariates is not None and schema.covariates is not None:
        names = schema.covariates.names or range(len(schema.covariates))
        _check_columns(dtype, moments_without_wild_values(covariates), [f"The covariate {name!r}" for name in names])
    if targets.is_floating_point():  # and so not classes
        for output, column in enumerate(targets.flatten(0, -2).T):
            found = moments_without_wild_values(column[~column.isnan(), None])
            _check_columns(dtype, found, [f"Column {output} of the targets"])


def _check_columns(dtype: torch.dtype, found: Moments, names: Sequence[str]) -> None:
    for name, mean, spread in zip(names, found.mean.tolist(), found.spread.tolist(), strict=True):
        rounding = abs(mean) * torch.finfo(dtype).eps / 2
        if spread > 0 and rounding > MOST_ROUNDING * spread:
            raise ValueError(
                f"{name} varies by {spread:.3g} about {mean:.9g}, where {dtype} rounds by up to {rounding:.3g}. "
                "Subtract that offset from the data before you make the model, or keep it in float64."
            )
