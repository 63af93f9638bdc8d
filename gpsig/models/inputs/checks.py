"""What both models refuse, or warn of, in the paths and the rows that they are given."""

from torch import Tensor

from gpsig.data import plausibility
from gpsig.data.covariates import CovariateSchema
from gpsig.data.reading import Reading
from gpsig.data.schema import Schema
from gpsig.runtime.postponing import passes


def warn_of_slips(training: Reading, *, channels_confirmed: bool) -> None:
    """Warn of training paths that are valid, but are probably not what was meant."""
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
        if not passes((codes == codes.round().clamp(0, count - 1)).all(), all):
            raise ValueError(
                f"Column {path_width + column} of these rows is a category, so it must hold whole numbers from 0 "
                f"to {count - 1}. Make rows with the model's pack, and optimise them with optimize_acqf_mixed."
            )
