"""The paths from which the inducing paths start."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from gpsig.data.packing import unpack
from gpsig.data.paths import PaddedPaths, RaggedPaths
from gpsig.data.resampling import resample
from gpsig.data.typing import PathsLike
from gpsig.gp.inducing import pivots
from gpsig.kernels.dense import takes_any_width
from gpsig.models.covariates import covariate_scales
from gpsig.models.inputs.row_format import RowFormat
from gpsig.models.inputs.rows import Inputs, joined
from gpsig.transforms.describing import Describing
from gpsig.transforms.features import ChannelScaler

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP

# The default length is this fraction of the median, within these bounds.
FRACTION_OF_MEDIAN = 0.75
SHORTEST = 2
LONGEST_DEFAULT = 32

CANDIDATES = 4  # for each inducing path that is chosen


@dataclass(frozen=True)
class InducingOptions:
    """How the inducing paths were started. The names are part of the stored format.

    Attributes:
        checksums: Those of the inducing paths that the user gave, or None if they started from the data.
        length: The option `inducing_length`.
        learned: The option `learn_inducing`.
    """

    checksums: list[float] | None
    length: int | None
    learned: bool | None = None


def sample_of(paths: Inputs, count: int) -> Inputs:
    """At most `count` of the paths, drawn alike on every call, and with no draw from the global generator."""
    permutation = torch.randperm(len(paths), generator=torch.Generator().manual_seed(0), device="cpu")
    return paths[permutation[:count]]


def read_inducing(inducing: PathsLike, row_format: RowFormat, *modules: object) -> Inputs:
    """The paths or the packed rows that the user gave. `modules` are as in `check_lengths`."""
    if row_format.covariates is not None:
        raise ValueError("Inducing paths would need covariates of their own, so give inducing as a number.")
    if isinstance(inducing, Tensor):
        rows = row_format.tensor_as_rows(inducing, torch.float64)
        if rows.ndim != 2:
            raise ValueError(f"inducing must be one set of paths or packed rows, got shape {tuple(inducing.shape)}.")
        return row_format.as_inputs(rows)
    return row_format.read(inducing, None, None, torch.float64, *modules)


def starting_points(
    start: RaggedPaths, features: nn.Sequential, options: InducingOptions, own_kernel: Kernel | None, longest: int
) -> Tensor:
    """`(size, length, channels)`: the inducing paths. `longest` is the length of the longest training path."""
    if len(features) and isinstance(features[-1], Describing):
        return described(start, features, options.length)
    from_data = options.checksums is None
    # They live among the features, where a shorter path needs no lags or clock of its own.
    if options.length is not None or (from_data and own_kernel is None):
        return shortened(start, features, options.length)
    if from_data and not takes_any_width(own_kernel):
        return start.padded(longest).points
    return features(start.padded().points)


@torch.no_grad()
def choose_inducing(model: VariationalPathGP) -> None:
    """Under a sum of views, take them from the training paths, each where the earlier ones leave much variance.

    Any that the user gave stay. The posterior goes back to the prior.
    """
    posterior = model.variational_strategy
    posterior.forget()
    count = len(posterior.raw_inducing_points)
    candidates = sample_of(model._training, CANDIDATES * count)
    if len(candidates) <= count or model._inducing_options.checksums is not None:
        return
    points = described(candidates.paths, model.features, model._inducing_options.length)
    rows = joined(points, candidates.covariates)
    units = learning_units(points, candidates.covariates, model._format, is_unscaled=False)
    posterior.place(rows[pivots(model._gram(rows), count)], units)


def learning_units(points: Tensor, covariates: Tensor | None, row_format: RowFormat, is_unscaled: bool) -> Tensor:
    """`(width,)`: the units in which the inducing rows are learned. A category's code has to stay whole."""
    _, length, channels = points.shape
    units = (ChannelScaler.of(points).scale if is_unscaled else points.new_ones(channels)).repeat(length)
    if covariates is None or row_format.covariates is None:
        return units
    return torch.cat([units, covariate_scales(covariates, row_format.covariates).scale.to(units)])


def shortened(paths: RaggedPaths, features: nn.Module, length: int | None) -> Tensor:
    """`(n, length, channels)`: points spread evenly along the features of each path."""
    chunks = paths.chunks()
    parts = [PaddedPaths.from_repeats(features(chunk.points)) for chunk in chunks]
    if length is None:
        median = int(torch.cat([part.lengths for part in parts]).median())
        length = min(LONGEST_DEFAULT, max(SHORTEST, math.ceil(FRACTION_OF_MEDIAN * median)))
    return chunks.join([resample(part, length) for part in parts])


def described(paths: RaggedPaths, features: nn.Sequential, length: int | None) -> Tensor:
    """`(n, points, channels)`: the paths' descriptions. With a `length`, the path in each has so many points."""
    describing = features[-1]
    assert isinstance(describing, Describing)
    points = unpack(Inputs(paths).described(features), describing.channels)
    if length is None:
        return points
    header, path = points.tensor_split([describing.header], dim=-2)
    return torch.cat([header, resample(PaddedPaths.from_repeats(path), length)], -2)
