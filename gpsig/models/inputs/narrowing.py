"""Whether a model's data keeps its meaning in a narrower dtype.

A model holds its data in the user's own units, and standardises it only afterwards. Values far from 0, such as Unix
times, would by then have been rounded to a few levels.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gpsig.data.scaling import Moments, moments_without_wild_values
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.inputs.rows import Inputs

MOST_ROUNDING = 1e-3  # as a fraction of a column's standard deviation


def check_fits_in(dtype: torch.dtype, training: Inputs, targets: Tensor, outputs: int, row_format: RowFormat) -> None:
    """Refuse `dtype` if it would blur a channel, a covariate, or an output's targets."""
    paths = training.paths
    channels = [f"Channel {channel} of the paths" for channel in range(paths.channels)]
    _check_columns(dtype, moments_without_wild_values(paths.points, paths.owners()), channels)
    if training.covariates is not None and row_format.covariates is not None:
        names = row_format.covariates.names or range(len(row_format.covariates))
        found = moments_without_wild_values(training.covariates)
        _check_columns(dtype, found, [f"The covariate {name!r}" for name in names])
    if targets.is_floating_point():  # and so not classes
        for output, column in enumerate(targets.reshape(-1, outputs).T):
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
