"""What the training paths fix about the input, so that later paths are read the same way or refused."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from gpsig.data.arrays import as_numbers
from gpsig.data.collecting import ids_of
from gpsig.data.columns import in_step_order
from gpsig.data.containers import as_pandas, dimensions_of, in_dimension_order, is_frame
from gpsig.data.ids import LONG_TABLE_HINT
from gpsig.data.long_tables import is_long
from gpsig.data.packing import points_in_row, unpack
from gpsig.data.padded import PaddedPaths
from gpsig.data.ragged import RaggedPaths
from gpsig.data.reading import Reading, read_paths
from gpsig.data.typing import PathsLike, TimesLike
from gpsig.runtime.options import check_integer

TIME_FORMS = {False: "plain numbers", True: "dates or durations"}  # by `dated`


@dataclass(frozen=True)
class Schema:
    """How the training paths came.

    Attributes:
        channels: The number of channels, counting any time.
        longest: The number of points in the longest path.
        column_names: As in `Reading`.
        step_names: As in `Reading`.
        dated: As in `Reading`.
        time_channel: The name or the position under which paths hold their own times.
        channels_first: Whether each path comes as `(channels, length)`.
        packed: Whether they came as packed rows, which do not say whether channel 0 is a time.
        dimensions: The names of an xarray object's axes.
    """

    channels: int
    longest: int
    column_names: list[Hashable] | None = None
    step_names: list[Hashable] | None = None
    dated: bool | None = None
    time_channel: str | int | None = None
    channels_first: bool = False
    packed: bool = False
    dimensions: list[Hashable] | None = None

    @classmethod
    def learn(
        cls,
        paths: PathsLike,
        times: TimesLike | None = None,
        *,
        time_channel: str | int | None = None,
        channels_first: bool = False,
        channels: int | None = None,
        static_positions: Sequence[int] = (),
    ) -> tuple[Schema, Reading]:
        """Read training paths.

        Args:
            paths: Anything that `gpsig.pack` takes or, with `channels`, packed rows.
            times: As in `gpsig.pack`. A name is remembered for later paths.
            time_channel: In place of `times`, the name or the position of the channel that holds them.
            channels_first: Whether each path is `(channels, length)`.
            channels: The number of channels that the user says there are, counting any time.
            static_positions: As in `read_paths`.
        """
        dimensions = dimensions_of(paths)
        paths = as_pandas(paths)
        if channels is not None:
            channels = check_integer("channels", channels, least=1)
        if channels is not None and times is None and _can_only_be_rows(paths, channels):
            reading = _read_rows(paths, channels, step_names=None)
            schema = cls(channels, reading.paths.longest, None, reading.step_names, packed=True, dimensions=dimensions)
            return schema, reading

        if time_channel is not None and not isinstance(time_channel, str):
            time_channel = _check_position(time_channel)
        if isinstance(times, str) and time_channel in (None, times):
            time_channel = times
        elif times is not None and time_channel is not None:
            raise _two_sources_of_times(time_channel)
        reading = _read(paths, times, time_channel, channels_first, static_positions)
        schema = cls(
            channels or reading.paths.channels,
            reading.paths.longest,
            reading.column_names,
            reading.step_names,
            reading.dated,
            time_channel,
            bool(channels_first),
            dimensions=dimensions,
        )
        schema._check_channels(reading.paths)
        return schema, reading

    @property
    def timed(self) -> bool:
        """Whether the paths came with times, which are then channel 0."""
        return self.dated is not None

    @property
    def channel_names(self) -> list[Hashable] | None:
        """The names of the channels other than time."""
        if self.column_names is None or not isinstance(self.time_channel, int):
            return self.column_names
        time_name = self.column_names[self.time_channel]
        return [name for name in self.column_names if name != time_name]

    def time_name(self, times: TimesLike | None) -> str | None:
        """The name under which later paths hold their times, if they do, given what they were passed as `times`."""
        source = self.time_channel if times is None else times
        return source if isinstance(source, str) else None

    def read(
        self, paths: PathsLike, times: TimesLike | None = None, *, static_positions: Sequence[int] = ()
    ) -> Reading:
        """Read later paths, of any lengths."""
        paths = as_pandas(in_dimension_order(paths, self.dimensions))
        if times is not None and not (self.timed or self.packed):
            raise ValueError("This model was trained without times, so it cannot use them. Train it with times too.")
        if times is None and self.timed and self.time_channel is None:
            raise ValueError("This model was trained with times. Pass times= for these paths too.")
        if times is not None and isinstance(self.time_channel, int):
            raise _two_sources_of_times(self.time_channel)
        self._refuse_single_path(paths)
        reading = _read(
            paths, times, self.time_channel, self.channels_first, static_positions, self.column_names, self.step_names
        )
        if self.dated is not None and reading.dated != self.dated:
            raise ValueError(
                f"These times are {TIME_FORMS[not self.dated]}, but the earlier paths' were {TIME_FORMS[self.dated]}, "
                f"so their units cannot be matched. Give these as {TIME_FORMS[self.dated]} too."
            )
        self._check_channels(reading.paths)
        return reading

    def read_paths_or_rows(self, paths: PathsLike, times: TimesLike | None = None) -> Reading:
        """As `read`, but a matrix holds packed rows unless the paths came with times or have one channel."""
        paths = as_pandas(in_dimension_order(paths, self.dimensions))
        if times is not None or self.timed or not _can_only_be_rows(paths, self.channels):
            return self.read(paths, times)
        self._refuse_single_path(paths)
        return _read_rows(paths, self.channels, self.step_names)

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
        return {
            "channels": self.channels,
            "longest": self.longest,
            "column_names": self.column_names,
            "step_names": self.step_names,
            "dated": self.dated,
            "time_channel": self.time_channel,
            "channels_first": self.channels_first,
            "packed": self.packed,
            "dimensions": self.dimensions,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Schema:
        """Undo `to_stored`."""
        return cls(**stored)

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


def _read(
    paths: PathsLike,
    times: TimesLike | None,
    time_channel: str | int | None,
    channels_first: bool,
    static_positions: Sequence[int],
    column_names: list[Hashable] | None = None,
    step_names: list[Hashable] | None = None,
) -> Reading:
    if times is None and isinstance(time_channel, str):
        times = time_channel
    return read_paths(
        paths,
        times,
        time_position=time_channel if isinstance(time_channel, int) else None,
        channels_first=channels_first,
        column_names=column_names,
        step_names=step_names,
        static_positions=static_positions,
    )


def _can_only_be_rows(paths: Any, channels: int) -> bool:
    """With one channel, packed rows and paths are the same thing, and are read as paths."""
    return channels != 1 and getattr(paths, "ndim", None) == 2 and not is_long(paths)


def _read_rows(table: Any, channels: int, step_names: list[Hashable] | None) -> Reading:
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
    return Reading(RaggedPaths.from_padded(PaddedPaths(points)), ids_of(table), step_names=own_names)


def _check_position(time_channel: Any) -> int:
    if isinstance(time_channel, bool) or not hasattr(time_channel, "__index__"):
        raise ValueError(f"time_channel must be a column's name or a channel's position, not {time_channel!r}.")
    return int(time_channel)


def _two_sources_of_times(time_channel: str | int) -> ValueError:
    return ValueError(f"The times come from time_channel={time_channel!r}, so leave out times=.")


def _single_path(paths: Any) -> ValueError:
    return ValueError(f"Shape {tuple(paths.shape)} looks like a single path. Put a single path in a list.")
