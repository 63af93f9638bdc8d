"""What the training input fixes about how an estimator reads paths and their covariates."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.sparse import issparse
from sklearn.utils import check_array
from torch import Tensor

from gpsig.data.arrays import REAL_KINDS
from gpsig.data.covariates import CovariateSchema, read_later_covariates
from gpsig.data.plausibility import warn_of_swapped_axes
from gpsig.data.reading import Reading
from gpsig.data.relatives import read_groups
from gpsig.data.schema import Schema
from gpsig.data.static_channels import split_channels, split_columns, without_static_names
from gpsig.data.targets import Targets, read_labels, read_targets, read_weights
from gpsig.data.typing import CovariatesLike, LabelsLike, Numbers, PathsLike, TimesLike


class Read(NamedTuple):
    """Paths on the CPU, without their static channels, and their `(n, k)` covariates. With none, k is 0.

    The methods read what else comes with these paths, and refuse what scikit-learn would pair with them differently.
    """

    reading: Reading
    covariates: Tensor

    def labels(self, y: LabelsLike) -> np.ndarray:
        return read_labels(y, len(self.reading.paths), self.reading.ids, scikit_learn=True)

    def targets(self, y: Numbers, names: list[Hashable] | None = None) -> Targets:
        found = read_targets(
            y,
            len(self.reading.paths),
            self.reading.ids,
            names=names,
            allow_missing=True,
            scikit_learn=True,
            for_classes="SignatureGPClassifier",
        )
        return found._replace(values=found.values.detach().cpu())

    def weights(self, sample_weight: Numbers | None) -> np.ndarray:
        """By default all are 1."""
        count = len(self.reading.paths)
        if sample_weight is None:
            return np.ones(count)
        return read_weights(sample_weight, count, self.reading.ids, scikit_learn=True)

    def groups(self, groups: LabelsLike) -> Tensor:
        return read_groups(groups, len(self.reading.paths), self.reading.ids, scikit_learn=True)


@dataclass(frozen=True)
class Reader:
    """Reads later input as the training input was read.

    Attributes:
        schema: Of the paths.
        static: The names or the positions of the static channels.
        covariates: None if there are none.
    """

    schema: Schema
    static: list[str] | list[int]
    covariates: CovariateSchema | None

    @classmethod
    def learn(
        cls,
        X: PathsLike,
        times: TimesLike | None,
        covariates: CovariatesLike | None,
        *,
        static: list[str] | list[int],
        time_channel: str | int | None,
        channels_first: bool,
    ) -> tuple[Reader, Read]:
        """Read the training input. The other arguments are the estimator's options."""
        X, covariates = _without_static_columns(X, covariates, static, times, time_channel)
        positions = _positions_among_paths(static, covariates)
        schema, reading = Schema.learn(
            X, times, time_channel=time_channel, channels_first=channels_first, static_positions=positions
        )
        channels = schema.channels - 1 if schema.timed else schema.channels
        if schema.longest == 1 and channels > 1:
            raise ValueError(
                f"Every path has one point and {channels} channels, so the last two axes look swapped. "
                f"Pass channels_first={not channels_first}."
            )
        reading, covariates = _without_static_channels(reading, covariates, positions, schema)
        if covariates is None:
            return cls(schema, static, None), _on_cpu(reading, None)
        found, values = CovariateSchema.learn(covariates, len(reading.paths), reading.ids, scikit_learn=True)
        return cls(schema, static, found), _on_cpu(reading, values)

    def read(self, X: PathsLike, times: TimesLike | None, covariates: CovariatesLike | None) -> Read:
        X, covariates = _without_static_columns(X, covariates, self.static, times, self.schema.time_channel)
        positions = _positions_among_paths(self.static, covariates)
        reading = self.schema.read(X, times, static_positions=positions)
        reading, covariates = _without_static_channels(reading, covariates, positions, self.schema)
        values = read_later_covariates(self.covariates, covariates, len(reading.paths), reading.ids, scikit_learn=True)
        return _on_cpu(reading, values)

    def warn_of_swapped_axes(self, reading: Reading) -> None:
        warn_of_swapped_axes(reading, f"If they are, pass channels_first={not self.schema.channels_first}.")

    @property
    def channel_names(self) -> list[Hashable] | None:
        """The names of the channels that are neither static nor the time."""
        return without_static_names(self.schema.channel_names, self.schema.column_names, self.static)

    def to_stored(self) -> dict[str, Any]:
        covariates = None if self.covariates is None else self.covariates.to_stored()
        return {"schema": self.schema.to_stored(), "static": self.static, "covariates": covariates}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Reader:
        covariates = None if stored["covariates"] is None else CovariateSchema.from_stored(stored["covariates"])
        return cls(Schema.from_stored(stored["schema"]), stored["static"], covariates)


def _without_static_columns(
    X: PathsLike,
    covariates: CovariatesLike | None,
    static: list[str] | list[int],
    times: TimesLike | None,
    time_channel: str | int | None,
) -> tuple[PathsLike, CovariatesLike | None]:
    # scikit-learn has standard errors for these. It is shown nothing else, since it would parse text and drop a mask.
    if issparse(X) or (type(X) is np.ndarray and X.dtype.kind in REAL_KINDS):
        check_array(X, ensure_all_finite=False, allow_nd=True)
    if not static:
        return X, covariates
    if covariates is not None:
        raise ValueError("The covariates come from static_channels, so leave out covariates=, or give them all there.")
    time_name = times if isinstance(times, str) else time_channel
    if isinstance(time_name, str) and not isinstance(static[0], str):
        raise ValueError(f"The time is found by its name, {time_name!r}, so give static_channels by name too.")
    return split_columns(X, static, time_name if isinstance(time_name, str) else None)


def _positions_among_paths(static: list[str] | list[int], covariates: CovariatesLike | None) -> list[int]:
    """The static channels that `_without_static_columns` has not already made into covariates."""
    return [int(position) for position in static] if covariates is None else []


def _without_static_channels(
    reading: Reading, covariates: CovariatesLike | None, static: list[int], schema: Schema
) -> tuple[Reading, CovariatesLike | None]:
    if not static:
        return reading, covariates
    return split_channels(reading, static, schema.time_channel if isinstance(schema.time_channel, int) else None)


def _on_cpu(reading: Reading, covariates: Tensor | None) -> Read:
    paths = reading.paths.with_points(reading.paths.points.detach().cpu())
    values = torch.zeros(len(paths), 0, dtype=torch.float64) if covariates is None else covariates.detach().cpu()
    return Read(reading._replace(paths=paths), values)
