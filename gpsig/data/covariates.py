"""Covariates: fixed facts about each path, such as a strain or a dose. Each column holds numbers or categories."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from gpsig.data.arrays import as_numbers, as_objects
from gpsig.data.columns import are_text, in_channel_order
from gpsig.data.containers import as_pandas, is_pandas
from gpsig.data.gaps import GAP, is_gap
from gpsig.data.ids import NO_IDS, Ids
from gpsig.data.targets import CLASSES_SHOWN, as_values, find_classes
from gpsig.data.times import holds_times
from gpsig.data.typing import CovariatesLike

AS_CATEGORIES = 'make it a pandas column with astype("category")'


@dataclass(frozen=True)
class CovariateSchema:
    """How the training covariates came. Reading gives `(n, k)` float64: numbers as they are, and categories as codes.

    A missing one becomes `GAP`.

    Attributes:
        names: The columns' names, if they were text. Later tables are then matched by name.
        categories: For each column, its labels in the order of their codes, or None if it holds numbers.
    """

    names: list[Hashable] | None
    categories: list[list[Hashable] | None]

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
            columns.append(_numbers(column, name, ids) if labels is None else _codes(column, labels, name, ids))
        return torch.stack(columns, dim=1).nan_to_num(GAP)


def _as_table(covariates: Any, count: int, ids: Ids, scikit_learn: bool) -> pd.DataFrame:
    table = _in_path_order(covariates, count, ids, scikit_learn)
    ids.check_count(count, len(table), "rows of covariates")
    if table.shape[1] == 0:
        raise ValueError("The covariates have no column. Leave out covariates=.")
    return table


def _in_path_order(covariates: Any, count: int, ids: Ids, scikit_learn: bool) -> pd.DataFrame:
    return ids.align(_as_frame(covariates, count, ids, scikit_learn), "covariates", scikit_learn=scikit_learn)


def _as_frame(covariates: Any, count: int, ids: Ids, scikit_learn: bool) -> pd.DataFrame:
    """Each cell keeps its type, where NumPy would make text of the numbers in a row that holds any."""
    if isinstance(covariates, Mapping):
        # pandas would join the columns by their indexes, and so reorder them by mere row numbers.
        columns = {name: _as_column(own, name, count, ids, scikit_learn) for name, own in covariates.items()}
        return _without_ids(pd.DataFrame(columns), ids)
    covariates = as_pandas(covariates)
    if is_pandas(covariates):
        return pd.DataFrame(covariates)
    if isinstance(covariates, Tensor):
        covariates = as_numbers(covariates, "The array of covariates").numpy(force=True)
    if np.isscalar(covariates) or getattr(covariates, "ndim", 1) not in (1, 2):
        raise ValueError(f"There are {count} paths, so covariates must have shape ({count}, k), a row for each path.")
    if np.ma.is_masked(covariates):
        covariates = as_objects(covariates)
    rows = covariates if hasattr(covariates, "ndim") else [_as_row(row) for row in covariates]
    return _without_ids(pd.DataFrame(rows), ids)


def _as_row(row: Any) -> Any:
    return row.tolist() if isinstance(row, Tensor) else row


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


def _without_ids(table: pd.DataFrame, ids: Ids) -> pd.DataFrame:
    """A table whose rows go by position. It takes the paths' own ids, so that its row numbers are not read as those."""
    if ids.values is None or len(ids.values) != len(table):
        return table
    return table.set_axis(pd.Index(ids.values, dtype=object, tupleize_cols=False))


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


def _numbers(column: pd.Series, name: Hashable, ids: Ids) -> Tensor:
    values = as_numbers(column, f"The covariate {name!r}")
    _refuse_first(values.isinf().numpy(), name, ids, "is infinite. Replace it, or drop the path")
    return values


def _codes(column: pd.Series, labels: list[Hashable], name: Hashable, ids: Ids) -> Tensor:
    code_of = {label: code for code, label in enumerate(labels)}
    values = column.tolist()
    codes = np.array([-1 if value is pd.NA else code_of.get(value, -1) for value in values], dtype=np.float64)
    codes[column.isna().to_numpy()] = np.nan
    _refuse_first(
        codes < 0,
        name,
        ids,
        f"is {values[(codes < 0).argmax()]!r}, which is not one of {labels[:CLASSES_SHOWN]}. To allow a category "
        "that no training path has, train with a pd.Categorical that lists it",
    )
    return torch.from_numpy(codes)


def _refuse_first(faults: np.ndarray, name: Hashable, ids: Ids, complaint: str) -> None:
    if faults.any():
        raise ValueError(f"The covariate {name!r} of path {ids.name(int(faults.argmax()))} {complaint}.")
