"""A table as a spreadsheet leaves it, in a CSV file or as pandas has read that."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from gpsig.bo.reading.records import is_blank
from gpsig.bo.reading.step_columns import is_step
from gpsig.data.arrays import as_pandas

OTHER_SEPARATORS = {";": "semicolons", "\t": "tabs", "|": "bars"}
NO_NUMBER = ("nan", "na", "n/a", "#n/a")


def read_sheet(source: Any, numbers: Sequence[str]) -> pd.DataFrame:
    """The table without stray spaces in its names, or empty rows, and with numbers in the path's and these columns."""
    table = _read_file(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else as_pandas(source)
    _refuse_other_separator(table.columns)
    table = table.rename(columns=lambda name: name.strip() if isinstance(name, str) else name)
    if not table.columns.is_unique:
        raise ValueError(f"The table repeats the column {table.columns[table.columns.duplicated()][0]!r}. Keep one.")
    is_empty = table.map(is_blank)
    is_spare = is_empty.all() & table.columns.astype(str).str.startswith("Unnamed: ")
    table = table.loc[~is_empty.all(axis=1), ~is_spare]
    holds_text = [name for name in table if table[name].dtype.kind == "O" and (name in numbers or is_step(name))]
    return table.assign(**{name: [_number(cell, name) for cell in table[name]] for name in holds_text})


def _read_file(file: Path) -> pd.DataFrame:
    try:
        _refuse_other_separator(pd.read_csv(file, nrows=0).columns)
        # As text, a label such as "NA" or "007" stays as it was written.
        return pd.read_csv(file, dtype=str, keep_default_na=False, skipinitialspace=True, index_col=False)
    except (UnicodeDecodeError, pd.errors.ParserError, pd.errors.EmptyDataError) as error:
        raise ValueError(f"{file} cannot be read: {str(error).strip()}. Save it as a CSV file in UTF-8.") from None


def _refuse_other_separator(columns: pd.Index) -> None:
    """The whole header then lies in one name."""
    for separator, word in OTHER_SEPARATORS.items():
        if len(columns) == 1 and separator in str(columns[0]):
            raise ValueError(
                f"This table's columns are separated by {word}, not commas. Read it with pd.read_csv(file, "
                f"sep={separator!r}), adding decimal=',' if its numbers have commas, and tell that."
            )


def _number(cell: Any, column: str) -> Any:
    if not isinstance(cell, str):
        return cell
    if cell.strip().lower() in ("", *NO_NUMBER):
        return float("nan")
    try:
        return float(cell)
    except ValueError:
        raise ValueError(
            f"The column {column!r} holds {cell!r}. Give a number with a point for its decimals, or leave it blank."
        ) from None
