"""Covariates: fixed facts about each path, such as a strain or a dose. Each column holds numbers or categories."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from numbers import Integral, Number
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpsig.data.arrays import as_array, as_numbers, as_objects, as_pandas, is_frame, is_pandas
from gpsig.data.gaps import GAP, is_gap
from gpsig.data.ids import NO_IDS, Ids
from gpsig.data.reading import PathData
from gpsig.data.tables import are_text, group_rows, in_channel_order, is_long
from gpsig.data.targets import CLASSES_SHOWN, as_values, find_classes
from gpsig.data.times import holds_times
from gpsig.data.typing import CovariatesLike

AS_CATEGORIES = 'make it a pandas column with astype("category")'


@dataclass(frozen=True)
class CovariateSchema:
    """How the training covariates came. Reading gives `(n, k)` float64: numbers as they are, and categories as codes.

    A missing one becomes `GAP`.
    """

    names: list[Hashable] | None  # the columns', if they were text; later tables are then matched by name
    categories: list[list[Hashable] | None]  # each column's labels in the order of their codes, or None for numbers

    @classmethod
    def learn(
        cls, covariates: CovariatesLike, count: int, ids: Ids = NO_IDS, *, scikit_learn: bool = False
    ) -> tuple[CovariateSchema, Tensor]:
        """Read the covariates of `count` training paths. `scikit_learn` is as in `Ids.align`."""
        table = _as_table(covariates, count, ids, scikit_learn)
        names = table.columns.tolist() if are_text(table.columns) else None
        schema = cls(names, [_categories_of(column, name) for name, column in table.items()])
        for name in table.columns[table.isna().all()]:
            raise ValueError(f"The covariate {name!r} is missing for every path. Drop it.")
        return schema, schema._encoded(table, ids)

    def read(self, covariates: CovariatesLike, count: int, ids: Ids = NO_IDS, *, scikit_learn: bool = False) -> Tensor:
        """Read those of later paths. A tensor of numbers keeps its device and its gradient."""
        if isinstance(covariates, pd.Series) and self.names is not None and set(covariates.index) == set(self.names):
            covariates = covariates.to_frame().T  # one row of a table
        values = self._encoded(_as_table(covariates, count, ids, scikit_learn), ids)
        if isinstance(covariates, Tensor) and not self.categorical:
            return covariates.double().reshape(values.shape).nan_to_num(GAP)
        return values

    def check_known(self, values: Tensor, ids: Ids) -> None:
        """Refuse covariates that have been read, if any is missing."""
        for name, gaps in zip(self.names or range(len(self)), is_gap(values).T.numpy(force=True), strict=True):
            _refuse_first(gaps, name, ids, "is missing. Fill it in, drop the path, or use the default kernel")

    def __len__(self) -> int:
        return len(self.categories)

    @property
    def numeric(self) -> list[int]:
        """The positions of the columns that hold numbers."""
        return [position for position, labels in enumerate(self.categories) if labels is None]

    @property
    def categorical(self) -> list[int]:
        """The positions of the others."""
        return [position for position, labels in enumerate(self.categories) if labels is not None]

    def to_stored(self) -> dict[str, Any]:
        """The schema as part of a stored format. A change to these keys needs a migration."""
        return {"names": self.names, "categories": self.categories}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> CovariateSchema:
        """Undo `to_stored`."""
        return cls(**stored)

    def _encoded(self, table: pd.DataFrame, ids: Ids) -> Tensor:
        if self.names is not None and are_text(table.columns):
            table = in_channel_order(table, self.names, "The table of covariates")
        if table.shape[1] != len(self):
            raise ValueError(
                f"Each path has {table.shape[1]} covariates, but the training paths had {len(self)}. Give the same."
            )
        columns = []
        for (name, column), labels in zip(table.items(), self.categories, strict=True):
            if labels is None:
                values = as_numbers(column, f"The covariate {name!r}")
                _refuse_first(values.isinf().numpy(), name, ids, "is infinite. Replace it, or drop the path")
            else:
                values = _codes(column, labels, name, ids)
            columns.append(values)
        return torch.stack(columns, dim=1).nan_to_num(GAP)


def _as_table(covariates: Any, count: int, ids: Ids, scikit_learn: bool) -> pd.DataFrame:
    """A table with a row for each path, in their order."""
    if isinstance(covariates, Mapping):
        # pandas would join the columns by their indexes, and so reorder them by mere row numbers.
        columns = {name: _as_column(own, name, count, ids, scikit_learn) for name, own in covariates.items()}
        table = pd.DataFrame(columns)
    else:
        table = _in_path_order(covariates, count, ids, scikit_learn)
    ids.check_count(count, len(table), "rows of covariates")
    if table.shape[1] == 0:
        raise ValueError("The covariates have no column. Leave out covariates=.")
    return table


def _as_column(values: Any, name: Hashable, count: int, ids: Ids, scikit_learn: bool) -> pd.Series:
    if np.ndim(values) != 1:
        raise ValueError(f"The covariate {name!r} must have one value for each path, as in a list of {count}.")
    # Ids may pick some of a Series' rows, so the count is taken after they are matched.
    table = _in_path_order(values, count, ids, scikit_learn)
    if scikit_learn and len(table) > count:
        raise ValueError(
            f"There are {count} paths but {len(table)} values of the covariate {name!r}. Give one for each path. "
            "scikit-learn cannot split a dict into folds, so for cross-validation pass pd.DataFrame(covariates)."
        )
    ids.check_count(count, len(table), "rows of covariates")
    return table.iloc[:, 0].reset_index(drop=True)


def _in_path_order(covariates: Any, count: int, ids: Ids, scikit_learn: bool) -> pd.DataFrame:
    """Labelled rows are matched by id, and any others go by position."""
    covariates = as_pandas(covariates)
    if is_pandas(covariates):
        return ids.align(pd.DataFrame(covariates), "covariates", scikit_learn=scikit_learn)
    if isinstance(covariates, Tensor):
        covariates = as_array(covariates, "The array of covariates")
    if np.isscalar(covariates) or getattr(covariates, "ndim", 1) not in (1, 2):
        raise ValueError(f"There are {count} paths, so covariates must have shape ({count}, k), a row for each path.")
    if np.ma.is_masked(covariates):
        covariates = as_objects(covariates)
    if not hasattr(covariates, "ndim"):
        # Each cell keeps its type, where NumPy would make text of the numbers in a row that holds any.
        covariates = [row.tolist() if isinstance(row, Tensor) else row for row in covariates]
    return pd.DataFrame(covariates)


def _categories_of(column: pd.Series, name: Hashable) -> list[Hashable] | None:
    """The labels of a column of training covariates, or None if it holds numbers."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.categories.tolist()
    present = column.dropna()
    if holds_times(pd.Index(present)) or column.dtype.kind in "mM":
        raise ValueError(
            f"The covariate {name!r} holds dates or durations. Convert it to numbers in a unit that suits, or "
            f"{AS_CATEGORIES}."
        )
    if column.dtype.kind in "biufc":
        return None
    labels = as_values(find_classes(present.to_numpy(dtype=object)))
    is_number = [isinstance(label, Number | np.bool_) and not isinstance(label, Enum) for label in labels]
    if all(is_number):
        return None
    all_spell_numbers = are_text(labels) and pd.to_numeric(pd.Series(labels), errors="coerce").notna().all()
    if any(is_number) or all_spell_numbers:
        raise ValueError(
            f"The covariate {name!r} holds {labels[:CLASSES_SHOWN]}, which may be numbers or categories. Convert it "
            f"with pd.to_numeric, or {AS_CATEGORIES}."
        )
    return labels


def _codes(column: pd.Series, labels: list[Hashable], name: Hashable, ids: Ids) -> Tensor:
    code_of = {label: code for code, label in enumerate(labels)}
    values = column.tolist()
    codes = np.array([-1 if value is pd.NA else code_of.get(value, -1) for value in values], dtype=np.float64)
    codes[column.isna().to_numpy()] = np.nan
    is_new = codes < 0
    fault = f"is {values[is_new.argmax()]!r}, which is not one of {labels[:CLASSES_SHOWN]}"
    cure = "To allow a category that no training path has, train with a pd.Categorical that lists it"
    _refuse_first(is_new, name, ids, f"{fault}. {cure}")
    return torch.from_numpy(codes)


def _refuse_first(faults: np.ndarray, name: Hashable, ids: Ids, complaint: str) -> None:
    if faults.any():
        raise ValueError(f"The covariate {name!r} of path {ids.name(int(faults.argmax()))} {complaint}.")


# Covariates that come among the paths: columns of a wide table, or channels that never change along a path


def check_static_channels(static_channels: object, time_channel: object) -> list[str] | list[int]:
    """The option as a list of names or a list of positions, which is empty if there are none."""
    if static_channels is None:
        return []
    if isinstance(static_channels, str) or not isinstance(static_channels, Iterable):
        raise ValueError(f"static_channels must be a list. Pass static_channels=[{static_channels!r}].")
    given = list(dict.fromkeys(static_channels))
    with_time = given if time_channel is None or not given else [*given, time_channel]
    if all(isinstance(each, str) for each in with_time):
        return [str(name) for name in given]
    if all(isinstance(each, Integral) and not isinstance(each, bool) for each in with_time):
        return [int(position) for position in given]
    raise ValueError(f"static_channels, and any time_channel, must be all names or all positions, got {with_time}.")


def split_columns(paths: Any, static: Sequence[str] | Sequence[int], time_name: str | None) -> tuple[Any, Any]:
    """Before paths are read: the container without its static columns, and those, with a row for each path.

    They may hold text. Channels that are given by position stay for `split_channels`, and the second result is None.
    """
    paths = as_pandas(paths)
    if isinstance(static[0], str):
        return _split_by_name(paths, [str(name) for name in static], time_name)
    if getattr(paths, "ndim", None) != 2 or is_long(paths):
        return paths, None
    chosen = _positions(static, paths.shape[1], "columns")
    others = [position for position in range(paths.shape[1]) if position not in chosen]
    cells = paths.iloc if is_frame(paths) else paths
    return cells[:, others], cells[:, chosen]


def split_channels(
    reading: PathData, static: Sequence[str] | Sequence[int], time_position: int | None
) -> tuple[PathData, Tensor]:
    """Paths without the channels at these positions among the user's own, and those channels' `(n, k)` values."""
    paths = reading.paths
    # The reading has any time in front, whether or not it was one of the user's channels.
    clocks = 0 if reading.dated is None else 1
    in_reading = list(range(clocks, paths.channels))  # where each of the user's channels is
    if time_position is not None:
        in_reading.insert(time_position % paths.channels, 0)
    chosen = [in_reading[position] for position in _positions(static, len(in_reading), "channels")]
    if time_position is not None and 0 in chosen:
        raise ValueError(f"Channel {time_position} is both the time_channel and among the static_channels.")
    others = [channel for channel in range(paths.channels) if channel not in chosen]
    if len(others) == clocks:
        raise ValueError("static_channels leaves the paths no channel but their time. Name fewer.")

    changes = paths.with_points(paths.points[:, chosen]).increments().nonzero()
    if len(changes):
        point, column = changes[0].tolist()
        raise _not_static(static[column], reading.ids.name(paths.locate(point)[0]))
    values = paths.points[paths.starts][:, chosen]
    gaps = reading.gaps
    if gaps is not None:
        values = values.where(paths.sums(~gaps[:, chosen]) > 0, torch.nan)
        gaps = gaps[:, others]
    return replace(reading, paths=paths.with_points(paths.points[:, others]), gaps=gaps), values


def _positions(static: Sequence[Any], count: int, noun: str) -> list[int]:
    if not all(-count <= position < count for position in static):
        raise ValueError(f"static_channels={list(static)} must be among the {count} {noun} that there are.")
    return [position % count for position in static]


def _split_by_name(paths: Any, names: list[str], time_name: str | None) -> tuple[Any, pd.DataFrame]:
    if is_frame(paths):
        rest, columns = _taken(paths, names)
        if not is_long(paths):
            return rest, columns
        ids, owners, _ = group_rows(paths.index, time_name)
        return rest, _one_row_each(columns, owners, ids.name).set_axis(pd.Index(ids.values, tupleize_cols=False))
    tables = [as_pandas(path) for path in paths] if isinstance(paths, Iterable) else []
    if not tables or not all(map(is_frame, tables)):
        raise ValueError(f"static_channels={names} names columns, but the paths are not tables. Give positions.")
    rests, columns = zip(*(_taken(table, names) for table in tables), strict=True)
    owners = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
    values = _one_row_each(pd.concat(columns), owners, str)
    by_position = {name: column.array for name, column in values.items()}
    if not is_pandas(paths):
        return list(rests), by_position
    return pd.Series(np.fromiter(rests, dtype=object), index=paths.index), values.set_axis(paths.index)


def _taken(table: pd.DataFrame, names: list[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    absent = [name for name in names if name not in table.columns]
    if absent:
        raise ValueError(f"static_channels names {absent}, which are not among the table's columns.")
    return table.drop(columns=names), table[names]


def _one_row_each(columns: pd.DataFrame, owners: np.ndarray, name_path: Callable[[int], str]) -> pd.DataFrame:
    """Each path's one value in each column. It may be missing from any of the path's other rows."""
    by_path = columns.groupby(owners)
    changes = np.argwhere(by_path.nunique().to_numpy() > 1)
    if len(changes):
        path, column = changes[0].tolist()
        raise _not_static(columns.columns[column], name_path(path))
    return by_path.first()


def _not_static(channel: object, path: str) -> ValueError:
    return ValueError(f"Channel {channel!r} changes along path {path}. Leave it out of static_channels.")
