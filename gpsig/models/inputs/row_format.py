"""From what users hold to a model's rows: a packed path with its true end marked, and then any covariates."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpsig.data import ends
from gpsig.data.arrays import as_pandas
from gpsig.data.clean import on_default_card
from gpsig.data.covariates import CovariateSchema
from gpsig.data.gaps import filled, is_gap
from gpsig.data.ids import NO_IDS, Ids
from gpsig.data.packing import pad_rows, unpack
from gpsig.data.paths import Chunks, PaddedPaths, RaggedPaths, pad_paths
from gpsig.data.prefixes import Horizon, with_gaps
from gpsig.data.reading import PathData
from gpsig.data.schema import Schema
from gpsig.data.tables import is_long
from gpsig.data.typing import CovariatesLike, PathsLike, TimesLike
from gpsig.kernels.base import PathKernel
from gpsig.kernels.tree import takes_any_width
from gpsig.models.inputs import checks
from gpsig.models.options import ModelOptions
from gpsig.transforms.maps import adds_time

PATHS_AT_ONCE = 1024
STORED_FLAGS = ("has_step_clock", "matrices_are_rows", "ends_stand_still", "keeps_gaps")


@dataclass(frozen=True)
class Inputs:
    """Paths with what goes with them, before they are padded."""

    paths: RaggedPaths  # with their ends marked, if the model has a step clock
    covariates: Tensor | None = None  # (n, k)
    ids: Ids = NO_IDS

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, positions: Tensor | slice) -> Inputs:
        return Inputs(self.paths[positions], None if self.covariates is None else self.covariates[positions])

    def rows(self, length: int | None = None) -> Tensor:
        """`(n, width)`, with the paths padded to `length` points, or to the longest."""
        return joined(self.paths.padded(length).points, self.covariates)

    def row_groups(self, chunks: Chunks) -> Iterator[Tensor]:
        """The rows of each of some chunks of these paths."""
        for positions, chunk in zip(chunks.positions, chunks, strict=True):
            yield joined(chunk.points, None if self.covariates is None else self.covariates[positions])

    def described(self, features: Callable[[Tensor], Tensor]) -> Tensor:
        """`(n, width)`: the rows of what `features` makes of the paths. None is padded to a far longer one first."""
        chunks = self.paths.chunks(most_paths=PATHS_AT_ONCE)
        parts = [features(chunk.points) for chunk in chunks]
        length = max(part.shape[-2] for part in parts)
        return joined(chunks.join([pad_paths(part, length) for part in parts]), self.covariates)

    def map(self, function: Callable[[Tensor], Tensor]) -> Inputs:
        """With `function` applied to the points and to the covariates."""
        covariates = None if self.covariates is None else function(self.covariates)
        return Inputs(self.paths.with_points(function(self.paths.points)), covariates, self.ids)


def joined(points: Tensor, covariates: Tensor | None) -> Tensor:
    """The rows of `(..., n, length, channels)` paths and their `(..., n, k)` covariates."""
    rows = points.flatten(-2)
    return rows if covariates is None else torch.cat([rows, covariates.to(rows)], dim=-1)


@dataclass(frozen=True)
class RowFormat:
    """All that training fixes about a model's rows.

    Attributes:
        schema: How the training paths and their covariates came.
        has_step_clock: Whether the kernel adds one. Only then are ends marked, as `data.ends` describes.
        matrices_are_rows: For paths of one channel, where a matrix may hold either paths or packed rows: True if it
            holds rows, False if paths, and None if only a tensor holds rows, since that is what `pack` makes.
        ends_stand_still: Whether repeats at the end of a row of the training length stand still, and are not padding.
            That is so if the training paths all had that length, and a step clock is all that could tell.
        horizon: The time up to which paths are seen, for a model that `until` made.
        keeps_gaps: Whether the kernel is shown what was not measured, as `data.gaps` describes.
    """

    schema: Schema
    has_step_clock: bool = False
    matrices_are_rows: bool | None = None
    ends_stand_still: bool = False
    horizon: Horizon | None = None
    keeps_gaps: bool = False

    @classmethod
    def learn(
        cls,
        paths: PathsLike,
        times: TimesLike | None,
        covariates: CovariatesLike | None,
        options: ModelOptions,
        channels: int | None = None,
    ) -> tuple[RowFormat, PathData, Inputs]:
        """Read training paths. The arguments are those of `ExactPathGP`."""
        width = _matrix_width(paths) if times is None else None
        own_kernel = options.covar_module
        if width is not None and own_kernel is not None and _holds_other_columns(width, channels, own_kernel):
            channels = width  # as single points, such rows are never padded or filled
        schema, data = Schema.learn(paths, times, covariates, channels=channels, allow_unknown=options.keeps_gaps)
        checks.check_training_paths(data, channels_confirmed=channels is not None)
        says_if_rows = width is not None and (channels is not None or isinstance(paths, Tensor))
        row_format, training = cls.of(schema, data, options, are_rows=channels is not None if says_if_rows else None)
        return row_format, data, replace(training, paths=on_default_card(training.paths, paths))

    @classmethod
    def of(
        cls, schema: Schema, data: PathData, options: ModelOptions | None = None, are_rows: bool | None = None
    ) -> tuple[RowFormat, Inputs]:
        """For training paths that `schema` has read. `are_rows` says whether they came as packed rows, if known."""
        options = options or ModelOptions()
        checks.check_lengths(data, options.transform, options.covar_module)
        adds_clock = options.add_time
        if adds_clock is None:
            # Without a clock, a signature cannot see speed, nor an excursion that is retraced. Only the user can say
            # that there is one already: a channel that rises may be an odometer.
            adds_clock = not (schema.timed or adds_time(options.transform))
        has_step_clock = options.covar_module is None and bool(adds_clock)
        row_format = cls(schema.for_model(data), has_step_clock, are_rows, keeps_gaps=options.keeps_gaps)
        paths = row_format.paths_of(data)
        marked = row_format.marked(paths, are_rows=bool(are_rows))
        if row_format.has_step_clock and not schema.timed and ends.have_one_length(marked):
            row_format = replace(row_format, ends_stand_still=True)
        if marked.equally_long and not torch.equal(marked.points, paths.points):
            row_format = replace(row_format, matrices_are_rows=False)
        return row_format, Inputs(marked, data.covariates, data.ids)

    def until(self, time: object, rows: Tensor, gaps: Tensor | None) -> tuple[RowFormat, PathData, Inputs]:
        """As `learn`, for a model's training rows up to `time`. `gaps` are their `gap_positions`."""
        points, covariates = self.split(rows)
        ends_are_unknown = bool(self.matrices_are_rows) and not self.ends_stand_still
        padded = PaddedPaths(points) if ends_are_unknown else ends.without_marks(points)
        whole = PathData(RaggedPaths.from_padded(padded), NO_IDS, self.schema.channel_names, dated=self.schema.dated)
        horizon, seen = Horizon.learn(time, with_gaps(whole, gaps), self.keeps_gaps)
        if self.horizon is not None and horizon.time > self.horizon.time:
            raise ValueError("This model holds its paths only up to an earlier time. Call until on the full model.")
        training = Inputs(self.marked(self.paths_of(seen), are_rows=ends_are_unknown), covariates)
        return replace(self, schema=replace(self.schema, longest=seen.paths.longest), horizon=horizon), seen, training

    @property
    def covariates(self) -> CovariateSchema | None:
        """What the last columns of a row hold, if the paths have covariates."""
        return self.schema.covariates

    def read(
        self,
        paths: PathsLike,
        times: TimesLike | None,
        covariates: CovariatesLike | None,
        dtype: torch.dtype,
        *modules: object,
    ) -> Inputs:
        """Read later paths, or packed rows. `modules` are as in `check_lengths`."""
        if times is None and covariates is None and self._are_own_rows(paths):
            return self.as_inputs(self.tensor_as_rows(cast(Tensor, paths), dtype))
        checks.check_mixed_width(self.schema, _matrix_width(paths))
        data = self.schema.read(paths, times, covariates, or_rows=True, allow_unknown=self.keeps_gaps)
        return self.inputs(data, dtype, *modules, are_rows=self._are_rows(paths, times))

    def inputs(self, data: PathData, dtype: torch.dtype, *modules: object, are_rows: bool = False) -> Inputs:
        """As `read`, for later paths that have been read already."""
        if self.horizon is not None:
            data = self.horizon.cut(data, self.keeps_gaps)
        checks.check_lengths(data, *modules)
        # A mark is too small to survive a later change of dtype.
        given = Inputs(self.paths_of(data))
        rounded = self.moved_inputs(given, given.map(lambda points: points.to(dtype))).paths
        return Inputs(self.marked(rounded, are_rows=are_rows), data.covariates, data.ids)

    def paths_of(self, data: PathData) -> RaggedPaths:
        """Paths that have been read, with their gaps as the kernel takes them."""
        return data.with_open_gaps().paths if self.keeps_gaps else data.paths

    def filled_rows(self, rows: Tensor) -> Tensor:
        """`(n, width)` rows as they would be if they kept no gaps."""
        if not (self.keeps_gaps and is_gap(self.split(rows)[0]).any()):
            return rows
        return self.filled(self.as_inputs(rows)).rows(self.split(rows)[0].shape[-2])

    def filled(self, inputs: Inputs) -> Inputs:
        """Likewise for paths whose ends are marked."""
        if not is_gap(inputs.paths.points).any():
            return inputs
        return replace(inputs, paths=self.marked(filled(self.unmarked(inputs).paths, timed=self.schema.timed)))

    def length_for(self, paths: RaggedPaths) -> int:
        """The length to pad to. Rows with covariates are never narrower than in training, so a lack shows."""
        return paths.longest if self.covariates is None else max(paths.longest, self.schema.longest)

    def readable_length_for(self, paths: RaggedPaths) -> int:
        """As `length_for`, for rows that may be read again. One point more keeps padding from being read as a rest."""
        length = self.length_for(paths)
        is_padded = int(paths.lengths.min()) < length
        return length + 1 if is_padded and self._is_whole(length) else length

    def tensor_as_rows(self, tensor: Tensor, dtype: torch.dtype) -> Tensor:
        """A tensor from GPyTorch or BoTorch as `(..., n, width)` rows. It may also hold paths."""
        holds_paths = tensor.shape[-1] == self.schema.channels and self.schema.longest > 1
        if self.covariates is None:
            checks.check_mixed_width(self.schema, tensor.shape[-1])
            rows = self.schema.tensor_as_rows(tensor)
        else:
            checks.check_rows_with_covariates(tensor, self.schema, self.covariates, holds_paths=holds_paths)
            rows = tensor if tensor.ndim > 1 else tensor[None]
        # `pack` makes its marks in float64.
        rows = self.moved(rows, rows.to(dtype)) if rows.dtype == torch.float64 else rows.to(dtype)
        if self.horizon is None and not (holds_paths and self.has_step_clock):
            return self.marked_rows(rows)
        points, covariates = self.split(rows)
        paths = RaggedPaths.from_padded(PaddedPaths(points.flatten(0, -3)))
        if self.horizon is not None:
            paths = self.horizon.cut(PathData(paths, NO_IDS, dated=self.schema.dated), self.keeps_gaps).paths
        padded = self.marked(paths, are_rows=not holds_paths).padded(self.length_for(paths)).points
        return joined(padded.unflatten(0, points.shape[:-2]), covariates)

    def marked(self, paths: RaggedPaths, *, are_rows: bool = False) -> RaggedPaths:
        """The paths with their true ends marked. Those of packed rows are known only under `ends_stand_still`."""
        ends_are_known = not are_rows or self._is_whole(paths.longest)
        return ends.with_marked_ends(paths) if self.has_step_clock and ends_are_known else paths

    def unmarked(self, inputs: Inputs) -> Inputs:
        """Undo `marked`, and drop any padding."""
        chunks = inputs.paths.chunks()
        paths = chunks.join_paths([RaggedPaths.from_padded(ends.without_marks(chunk.points)) for chunk in chunks])
        return replace(inputs, paths=paths)

    def marked_rows(self, rows: Tensor) -> Tensor:
        """As `marked`, for `(..., n, width)` packed rows."""
        if not self.ends_stand_still:
            return rows
        points, covariates = self.split(rows)
        marked = ends.with_marked_last_points(points) if self._is_whole(points.shape[-2]) else points
        return rows if marked is points else joined(marked, covariates)

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Undo `joined`."""
        if self.covariates is None:
            return unpack(rows, self.schema.channels), None
        count = len(self.covariates)
        return unpack(rows[..., :-count], self.schema.channels), rows[..., -count:]

    def as_inputs(self, rows: Tensor) -> Inputs:
        """`(n, width)` rows as paths, with their padding kept, and covariates."""
        points, covariates = self.split(rows)
        return Inputs(RaggedPaths.from_padded(PaddedPaths(points)), covariates)

    def padded(self, rows: Tensor, width: int) -> Tensor:
        """Rows widened to `width` columns, by repeating each path's last point."""
        if self.covariates is None:
            return pad_rows(rows, self.schema.channels, width)
        count = len(self.covariates)
        paths = pad_rows(rows[..., :-count], self.schema.channels, width - count)
        return torch.cat([paths, rows[..., -count:]], dim=-1)

    def of_one_width(self, sets: list[Tensor]) -> list[Tensor]:
        """Several sets of rows, padded alike. One point more keeps padding from being read as a rest."""
        lengths = {self.split(rows)[0].shape[-2] for rows in sets}
        if len(lengths) == 1:
            return sets
        width = max(rows.shape[-1] for rows in sets) + self._is_whole(max(lengths)) * self.schema.channels
        return [self.padded(self.marked_rows(rows), width) for rows in sets]

    def without_marks(self, rows: Tensor) -> Tensor:
        """Rows as `pack` would have made them, if it was given no length."""
        points, covariates = self.split(rows)
        return joined(ends.without_marks(points).points, covariates)

    def moved(self, before: Tensor, after: Tensor) -> Tensor:
        """The rows that `before` has become on another device or in another dtype, with marks of that dtype's size."""
        if after.dtype == before.dtype or not self.has_step_clock:
            return after
        points, covariates = self.split(before)
        return joined(ends.padded_with_same_marks(points, after), covariates)

    def moved_inputs(self, before: Inputs, after: Inputs) -> Inputs:
        """As `moved`, for paths that are not padded."""
        if after.paths.points.dtype == before.paths.points.dtype or not self.has_step_clock:
            return after
        return replace(after, paths=ends.with_same_marks(before.paths, like=after.paths.points))

    def to_stored(self) -> dict[str, Any]:
        """The format as part of a stored one. A change to these keys needs a migration."""
        horizon = None if self.horizon is None else asdict(self.horizon)
        return self.schema.to_stored() | {name: getattr(self, name) for name in STORED_FLAGS} | {"horizon": horizon}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> RowFormat:
        """Undo `to_stored`."""
        horizon = None if stored["horizon"] is None else Horizon(**stored["horizon"])
        return cls(Schema.from_stored(stored), horizon=horizon, **{name: stored[name] for name in STORED_FLAGS})

    def _are_rows(self, paths: PathsLike, times: TimesLike | None) -> bool:
        """Whether paths that have been read came as packed rows."""
        if times is not None or self.schema.timed or _matrix_width(paths) is None:
            return False
        if self.schema.channels > 1:
            return True
        return isinstance(paths, Tensor) if self.matrices_are_rows is None else self.matrices_are_rows

    def _are_own_rows(self, paths: PathsLike) -> bool:
        """Whether these are rows that hold their own times or covariates, as the model's `pack` makes them."""
        if not isinstance(paths, Tensor) or paths.ndim != 2:
            return False
        if self.covariates is not None:
            return True
        channels = self.schema.channels
        width = paths.shape[1]
        holds_several_points = width > channels and width % channels == 0
        return self.schema.timed and holds_several_points and bool((paths[:, ::channels].diff() >= 0).all())

    def _is_whole(self, length: int) -> bool:
        """Whether a row of so many points has no padding."""
        return self.ends_stand_still and length == self.schema.longest


def _matrix_width(paths: PathsLike) -> int | None:
    """The number of columns, if the paths came as one matrix with a row for each."""
    table = as_pandas(paths)
    return table.shape[1] if getattr(table, "ndim", None) == 2 and not is_long(table) else None


def _holds_other_columns(width: int, channels: int | None, covar_module: Kernel) -> bool:
    """Whether the rows for a user's kernel cannot be just paths of the stated channels, or of one if none is stated."""
    if takes_any_width(covar_module):
        return False
    if channels is None:
        return any(isinstance(part, PathKernel) and part.channels > 1 for part in covar_module.modules())
    return isinstance(channels, int) and channels > 0 and width % channels != 0
