"""The one reader of paths and their covariates. Later input is read as the training input was, or is refused."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from scipy.sparse import issparse
from torch import Tensor

from gpsig.data.arrays import REAL_KINDS, as_numbers, as_pandas, dimensions_of, in_dimension_order, is_frame
from gpsig.data.collecting import ids_of
from gpsig.data.covariates import CovariateSchema, check_static_channels, split_channels, split_columns
from gpsig.data.ids import LONG_TABLE_HINT
from gpsig.data.packing import points_in_row, unpack
from gpsig.data.paths import RaggedPaths
from gpsig.data.plausibility import warn_of_swapped_axes
from gpsig.data.reading import PathData, read_paths
from gpsig.data.tables import in_step_order, is_long
from gpsig.data.typing import CovariatesLike, PathsLike, TimesLike
from gpsig.runtime.options import check_integer

TIME_FORMS = {False: "plain numbers", True: "dates or durations"}  # by `dated`
STORED_KEYS = (
    "channels", "longest", "column_names", "step_names", "dated", "time_channel", "channels_first", "packed",
    "dimensions",
)  # fmt: skip


@dataclass(frozen=True)
class Schema:
    """How the training paths and their covariates came. Fields that `PathData` has too are as they are there.

    For an estimator, whatever scikit-learn would pair with the paths differently is refused, and all that is read is on
    the CPU, with no gradient.
    """

    channels: int  # counting any time, and any static channels that were given by position
    longest: int  # the number of points in the longest path
    column_names: list[Hashable] | None = None
    step_names: list[Hashable] | None = None
    dated: bool | None = None
    time_channel: str | int | None = None  # the name or the position under which paths hold their own times
    channels_first: bool = False  # whether each path comes as (channels, length)
    packed: bool = False  # whether they came as packed rows, which do not say whether channel 0 is a time
    dimensions: list[Hashable] | None = None  # the names of an xarray object's axes
    static: list[str] | list[int] = field(default_factory=list)  # the channels or columns that are covariates
    covariates: CovariateSchema | None = None
    scikit_learn: bool = False  # whether this reads for an estimator

    @classmethod
    def learn(
        cls,
        paths: PathsLike,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
        *,
        time_channel: str | int | None = None,
        channels_first: bool = False,
        static_channels: object = None,
        channels: int | None = None,
        scikit_learn: bool = False,
        allow_unknown: bool = False,
    ) -> tuple[Schema, PathData]:
        """Read training paths: anything that `gpsig.pack` takes or, with `channels`, packed rows.

        Args:
            times: As in `gpsig.pack`. A name is remembered for later paths.
            static_channels: In place of `covariates`, a list of the names or the positions of those among the paths.
            channels: The number of channels that the user says there are, counting any time.
            allow_unknown: Whether a path may lack a whole channel, or a covariate.
        """
        static = check_static_channels(static_channels, time_channel)
        if channels is not None:
            channels = check_integer("channels", channels, least=1)
        # The options alone say how to read. What the paths show is filled in afterwards.
        schema = cls(
            0,
            0,
            time_channel=time_channel,
            channels_first=bool(channels_first),
            static=static,
            scikit_learn=scikit_learn,
        )
        paths, covariates = schema._without_static_columns(paths, times, covariates)
        schema = replace(schema, dimensions=dimensions_of(paths))
        paths = as_pandas(paths)
        if channels is not None and times is None and _can_only_be_rows(paths, channels):
            schema = replace(schema, packed=True)
            data = _read_rows(paths, channels, step_names=None)
        else:
            schema = replace(schema, time_channel=_time_channel(times, time_channel))
            data = schema._read_paths(paths, times, covariates, allow_unknown)
        schema = replace(
            schema,
            channels=channels or data.paths.channels,
            longest=data.paths.longest,
            column_names=data.column_names,
            step_names=data.step_names,
            dated=data.dated,
        )
        schema._check_channels(data.paths)
        if scikit_learn and schema.longest == 1 and schema.channels - schema.timed > 1:
            raise ValueError(
                f"Every path has one point and {schema.channels - schema.timed} channels, so the last two axes look "
                f"swapped. Pass channels_first={not channels_first}."
            )
        if static and covariates is None:
            data, covariates = split_channels(data, static, schema._time_position)
        values = None
        if covariates is not None:
            known, values = CovariateSchema.learn(covariates, len(data), data.ids, scikit_learn=scikit_learn)
            schema = replace(schema, covariates=known)
        return schema, schema._finished(data, values, allow_unknown)

    @property
    def timed(self) -> bool:
        """Whether the paths came with times, which are then channel 0."""
        return self.dated is not None

    @property
    def channel_names(self) -> list[Hashable] | None:
        """The names of the channels that are neither static nor the time."""
        if self.column_names is None:
            return None
        taken = [self.column_names[each] for each in (self.time_channel, *self.static) if isinstance(each, int)]
        return [name for name in self.column_names if name not in taken]

    def time_name(self, times: TimesLike | None) -> str | None:
        """The name under which later paths hold their times, if they do, given what they were passed as `times`."""
        source = self.time_channel if times is None else times
        return source if isinstance(source, str) else None

    def read(
        self,
        paths: PathsLike,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
        *,
        or_rows: bool = False,
        allow_unknown: bool = False,
    ) -> PathData:
        """Read later paths, of any lengths.

        With `or_rows`, a matrix holds packed rows unless the paths came with times or have one channel.
        """
        paths, covariates = self._without_static_columns(paths, times, covariates)
        paths = as_pandas(in_dimension_order(paths, self.dimensions))
        self._check_times(times)
        self._refuse_single_path(paths)
        if or_rows and times is None and not self.timed and _can_only_be_rows(paths, self.channels):
            data = _read_rows(paths, self.channels, self.step_names)
        else:
            data = self._read_paths(paths, times, covariates, allow_unknown)
        if self.dated is not None and data.dated != self.dated:
            raise ValueError(
                f"These times are {TIME_FORMS[not self.dated]}, but the earlier paths' were {TIME_FORMS[self.dated]}, "
                f"so their units cannot be matched. Give these as {TIME_FORMS[self.dated]} too."
            )
        self._check_channels(data.paths)
        if self.static and covariates is None:
            data, covariates = split_channels(data, self.static, self._time_position)
        return self._finished(data, self._read_covariates(covariates, data), allow_unknown)

    def for_model(self, data: PathData) -> Schema:
        """For a model of paths that this has read. It is given their covariates, and any unnamed times, apart."""
        return replace(
            self,
            channels=data.paths.channels,
            longest=data.paths.longest,
            column_names=self.channel_names,
            time_channel=self.time_name(None),
            static=[],
            scikit_learn=False,
        )

    def warn_of_swapped_axes(self, data: PathData) -> None:
        """For a caller that has the option `channels_first`."""
        warn_of_swapped_axes(data, f"If they are, pass channels_first={not self.channels_first}.")

    def tensor_as_rows(self, tensor: Tensor) -> Tensor:
        """A tensor from GPyTorch or BoTorch as `(..., n, width)` rows, with no value read.

        It holds rows already, unless only paths `(..., n, length, channels)` could have its shape.
        """
        if tensor.shape[-1] == self.channels and self.longest > 1:
            if tensor.ndim < 3:
                raise _single_path(tensor)
            return tensor.flatten(-2)
        points_in_row(tensor.shape[-1], self.channels)
        return tensor if tensor.ndim > 1 else tensor[None]

    def to_stored(self) -> dict[str, Any]:
        """The schema as part of a stored format. A change to these keys needs a migration."""
        of_paths = {key: getattr(self, key) for key in STORED_KEYS}
        covariates = None if self.covariates is None else self.covariates.to_stored()
        # Only an estimator has static channels.
        return {"schema": of_paths, **({"static": self.static} if self.scikit_learn else {}), "covariates": covariates}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Schema:
        """Undo `to_stored`. Any other keys are left alone."""
        covariates = None if stored["covariates"] is None else CovariateSchema.from_stored(stored["covariates"])
        static = stored.get("static", [])
        return cls(**stored["schema"], static=static, covariates=covariates, scikit_learn="static" in stored)

    def _without_static_columns(
        self, paths: PathsLike, times: TimesLike | None, covariates: CovariatesLike | None
    ) -> tuple[PathsLike, CovariatesLike | None]:
        """If this leaves no covariates, any static channels are still among the paths."""
        # scikit-learn has standard errors for these. It is shown nothing else: it would parse text and drop a mask.
        if self.scikit_learn and (issparse(paths) or (type(paths) is np.ndarray and paths.dtype.kind in REAL_KINDS)):
            from sklearn.utils import check_array

            check_array(paths, ensure_all_finite=False, allow_nd=True)
        if not self.static:
            return paths, covariates
        if covariates is not None:
            raise ValueError(
                "The covariates come from static_channels, so leave out covariates=, or give them all there."
            )
        time_name = times if isinstance(times, str) else self.time_name(None)
        if time_name is not None and not isinstance(self.static[0], str):
            raise ValueError(f"The time is found by its name, {time_name!r}, so give static_channels by name too.")
        return split_columns(paths, self.static, time_name)

    def _read_paths(
        self, paths: PathsLike, times: TimesLike | None, covariates: CovariatesLike | None, allow_unknown: bool
    ) -> PathData:
        return read_paths(
            paths,
            self.time_name(None) if times is None else times,
            time_position=self._time_position,
            channels_first=self.channels_first,
            column_names=self.column_names,
            step_names=self.step_names,
            static_positions=[int(position) for position in self.static] if covariates is None else [],
            allow_unknown=allow_unknown,
        )

    def _read_covariates(self, covariates: CovariatesLike | None, data: PathData) -> Tensor | None:
        if self.covariates is None and covariates is not None:
            raise ValueError(
                "This model was trained without covariates, so it cannot use them. Train it with them too."
            )
        if self.covariates is None:
            return None
        if covariates is None:
            named = "" if self.covariates.names is None else f" {self.covariates.names}"
            raise ValueError(f"This model was trained with covariates{named}. Pass covariates= for these paths too.")
        return self.covariates.read(covariates, len(data), data.ids, scikit_learn=self.scikit_learn)

    def _finished(self, data: PathData, covariates: Tensor | None, allow_unknown: bool) -> PathData:
        if self.covariates is not None and covariates is not None and not allow_unknown:
            self.covariates.check_known(covariates, data.ids)
        if not self.scikit_learn:
            return replace(data, covariates=covariates)
        data = data.without_marked_padding()
        paths = data.paths.with_points(data.paths.points.detach().cpu())
        gaps, covariates = (None if part is None else part.detach().cpu() for part in (data.gaps, covariates))
        return replace(data, paths=paths, gaps=gaps, covariates=covariates, scikit_learn=True)

    @property
    def _time_position(self) -> int | None:
        return self.time_channel if isinstance(self.time_channel, int) else None

    def _check_times(self, times: TimesLike | None) -> None:
        if times is not None and not (self.timed or self.packed):
            raise ValueError("This model was trained without times, so it cannot use them. Train it with times too.")
        if times is None and self.timed and self.time_channel is None:
            raise ValueError("This model was trained with times. Pass times= for these paths too.")
        if times is not None and isinstance(self.time_channel, int):
            raise _two_sources_of_times(self.time_channel)

    def _refuse_single_path(self, paths: Any) -> None:
        """A matrix with a column for each channel would otherwise be read as many paths of one point."""
        if getattr(paths, "ndim", None) != 2 or is_long(paths) or self.longest == 1:
            return
        times_are_apart = self.timed and self.time_channel is None
        if paths.shape[-1] == (self.channels - 1 if times_are_apart else self.channels):
            raise _single_path(paths)

    def _check_channels(self, paths: RaggedPaths) -> None:
        if paths.channels == self.channels:
            return
        clocks = 1 if self.timed else 0
        found = paths.channels - clocks
        expected = self.channels - clocks
        besides = " besides their time" if self.timed else ""
        complaint = f"These paths have {found} channels{besides}, but were expected to have {expected}."
        if paths.longest == expected:
            layout = "(channels, length)" if self.channels_first else "(length, channels)"
            complaint += f" Their axes look swapped: each path must be {layout}, so swap the last two axes."
        raise ValueError(complaint)


def _can_only_be_rows(paths: Any, channels: int) -> bool:
    """With one channel, packed rows and paths are the same thing, and are read as paths."""
    return channels != 1 and getattr(paths, "ndim", None) == 2 and not is_long(paths)


def _read_rows(table: Any, channels: int, step_names: list[Hashable] | None) -> PathData:
    own_names = None
    if is_frame(table):
        table = in_step_order(table, step_names)
        own_names = table.columns.tolist()
    rows = as_numbers(table, "rows", hint=LONG_TABLE_HINT if is_frame(table) else "")
    points = unpack(rows, channels)
    if len(rows) == 0:
        raise ValueError("There are no rows. Pass at least one.")
    finite = rows.isfinite()
    if not finite.all():
        first = int((~finite).nonzero()[0, 0])
        raise ValueError(f"Row {first} holds NaN or infinity. Make rows with gpsig.pack, which fills gaps.")
    return PathData(RaggedPaths.from_block(points), ids_of(table), step_names=own_names)


def _time_channel(times: TimesLike | None, time_channel: Any) -> str | int | None:
    """The name or the position under which the paths hold their own times, if they do."""
    if time_channel is not None and not isinstance(time_channel, str):
        if isinstance(time_channel, bool) or not hasattr(time_channel, "__index__"):
            raise ValueError(f"time_channel must be a column's name or a channel's position, not {time_channel!r}.")
        time_channel = int(time_channel)
    if isinstance(times, str) and time_channel in (None, times):
        return times
    if times is not None and time_channel is not None:
        raise _two_sources_of_times(time_channel)
    return time_channel


def _two_sources_of_times(time_channel: str | int) -> ValueError:
    return ValueError(f"The times come from time_channel={time_channel!r}, so leave out times=.")


def _single_path(paths: Any) -> ValueError:
    return ValueError(f"Shape {tuple(paths.shape)} looks like a single path. Put a single path in a list.")
