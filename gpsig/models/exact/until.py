"""What `ExactPathGP.until` makes its model from, for paths that are still running."""

from copy import deepcopy
from dataclasses import replace

from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from torch import Tensor

from gpsig.data.ends import without_marks
from gpsig.data.ids import NO_IDS
from gpsig.data.paths import PaddedPaths, RaggedPaths
from gpsig.data.prefixes import Horizon, with_gaps
from gpsig.data.reading import PathData
from gpsig.models.base import PathGP
from gpsig.models.inputs.checks import holds_time_grid
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.inputs.rows import Inputs
from gpsig.models.options import ModelOptions


def check_takes_prefixes(model: PathGP) -> None:
    """Refuse a model whose like cannot be made for shorter paths."""
    if model.batch_shape:
        raise ValueError("This is a batch of fantasy models. Call until on the model that they were drawn from.")
    if model._reads_fixed_columns() or holds_time_grid(model) or hasattr(model, "outcome_transform"):
        raise ValueError(
            "until cannot make a part of this model again for shorter paths: a TimeGrid, one of BoTorch's transforms, "
            "or a kernel or a mean that reads fixed columns. Cut the paths yourself, and make a model of those."
        )


def training_until(
    row_format: RowFormat, rows: Tensor, gaps: Tensor | None, time: object
) -> tuple[RowFormat, PathData, Inputs]:
    """As `RowFormat.learn`, for a model's training rows up to `time`. `gaps` are their `gap_positions`."""
    schema = row_format.schema
    points, covariates = row_format.split(rows)
    ends_are_unknown = bool(row_format.matrices_are_rows) and not row_format.ends_stand_still
    padded = PaddedPaths(points) if ends_are_unknown else without_marks(points)
    whole = PathData(RaggedPaths.from_padded(padded), NO_IDS, schema.channel_names, dated=schema.dated)
    horizon, seen = Horizon.learn(time, with_gaps(whole, gaps), row_format.keeps_gaps)
    if row_format.horizon is not None and horizon.time > row_format.horizon.time:
        raise ValueError("This model holds its paths only up to an earlier time. Call until on the full model.")
    training = Inputs(row_format.marked(row_format.paths_of(seen), are_rows=ends_are_unknown), covariates)
    return replace(row_format, schema=replace(schema, longest=seen.paths.longest), horizon=horizon), seen, training


def options_for_prefixes(options: ModelOptions) -> ModelOptions:
    """A copy of a model's options. Known noise gets a learned part too, for what a path's future has yet to decide."""
    options = deepcopy(options)
    if not isinstance(options.likelihood, FixedNoiseGaussianLikelihood):
        return options
    known = options.likelihood.noise_covar.noise
    return replace(options, likelihood=FixedNoiseGaussianLikelihood(known, learn_additional_noise=True))
