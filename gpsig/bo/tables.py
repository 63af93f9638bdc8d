"""A campaign as one table, and the rows of whatever is told: such a table, or paths with their results beside them."""

import os
import re
from collections.abc import Hashable, Mapping, Sequence
from itertools import combinations
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.bo.goals import Goals
from gpsig.bo.plans import read_paths
from gpsig.bo.reading.path_format import Batch, PathFormat
from gpsig.bo.reading.records import Record, check_one_order, holds_names, is_blank, read_records, refuse_unknown
from gpsig.bo.reading.results import numbered_records, read_results
from gpsig.bo.reading.sheets import read_sheet
from gpsig.bo.reading.step_columns import from_step_columns, other_columns, to_step_columns
from gpsig.bo.space import PathSpace
from gpsig.bo.trials import FAILED, STATUSES, Trials
from gpsig.data.arrays import as_pandas, is_frame
from gpsig.data.ids import NO_IDS, Ids
from gpsig.runtime.options import check_integer

OWN_COLUMNS = ("trial", "round", "status", "feasible")
UNKNOWN_CURE = (
    "To keep a column of your own, name it in Optimizer(notes=[...]). To record an outcome with no limit, give it "
    "(None, None) in constraints. If it holds the paths' ids, make it the index with set_index."
)


class Row(NamedTuple):
    """What is told of one trial. The attributes are as in `Entry`, with None or NaN for whatever is not said.

    Attributes:
        name: What follows the word "path" in a message.
    """

    name: str
    number: int | None
    status: str | None
    path: NDArray
    codes: NDArray
    results: NDArray
    round: int | str | None
    notes: Mapping[str, Any]


def read_note_names(notes: Sequence[str], space: PathSpace, goals: Goals) -> list[str]:
    """The option `notes`, checked. No name may stand for two columns."""
    if isinstance(notes, str) or not all(isinstance(name, str) for name in notes):
        raise ValueError(f'notes must be a list of names, such as ["batch"], got {notes!r}.')
    kinds = {"a setting": list(space.settings), "an outcome": goals.names, "a note": notes}
    for (first, own), (second, others) in combinations(kinds.items(), 2):
        for name in set(own) & set(others):
            raise ValueError(f"{name!r} names both {first} and {second}. Rename one.")
    return list(dict.fromkeys(notes))


def to_table(trials: Trials) -> pd.DataFrame:
    """As `Optimizer.to_frame`."""
    trials = trials.by_number
    entries = trials.entries.values()
    settings = trials.space.setting_codes
    rounds = [entry.round for entry in entries]
    columns: dict[str, Any] = {
        trials.column("round"): pd.array(rounds, object if any(isinstance(own, str) for own in rounds) else "Int64"),
        trials.column("status"): [entry.status for entry in entries],
        # Beside a blank, pandas would turn whole numbers into floats.
        **{name: pd.Series([own.notes.get(name) for own in entries], dtype=object) for name in trials.note_names},
        **{name: [settings.values(codes)[name] for codes in trials.codes] for name in settings.names},
        **dict(zip(trials.goals.names, trials.results.T, strict=True)),
        trials.column("feasible"): trials.feasible,
    }
    table = pd.concat([pd.DataFrame(columns), to_step_columns(trials.paths, trials.path_format)], axis=1)
    return table.set_axis(pd.Index(trials.numbers, name=trials.column("trial")))


def rows_of_table(trials: Trials, table: Any) -> tuple[list[Row], PathFormat]:
    """Those of a table like `to_table`'s, or of its file. Trials that are known need only their numbers."""
    number = trials.column("trial")
    if not isinstance(table, str | os.PathLike) and not is_frame(as_pandas(table)):
        if not holds_names(table, [number]):
            raise TypeError("Give the paths' results too, or None for a failure. Only a table can be told by itself.")
        table = pd.DataFrame(read_records(table, [number], NO_IDS, "results"))
    table = read_sheet(table, numbers=[*trials.goals.names, *trials.space.setting_codes.numeric_names])
    others = other_columns(table)
    if number in table.index.names and number not in table:
        table = table.assign(**{number: table.index.get_level_values(number)})
        others.append(number)
    if len(others) == table.shape[1] and number not in table:
        raise ValueError(
            f"This table has no column {number!r}, and none such as 'path[0]': it begins with {others[:3]}. In a file, "
            "the names must be on the first line. Otherwise give each row its number from `to_frame`, or give the "
            "paths and then their results."
        )
    records = table[others].to_dict("records")
    if number in table:  # errors then name a row as the user does
        labels = enumerate(map(_label, table[number]), start=1)
        table.index = pd.Index([f"row {row}" if own is None else f"trial {own}" for row, own in labels])
    if len(others) < table.shape[1]:
        batch = from_step_columns(table, trials.path_format)
    else:
        batch = _recorded_plans(trials, records)
    return _rows(trials, batch, records, blank=None), batch.path_format


def rows_of_plans(
    trials: Trials, plans: Any, values: Any, beside: dict[str, Any], *, blank_fails: bool
) -> tuple[list[Row], PathFormat]:
    """Those of some plans and their results.

    Args:
        trials: The record.
        plans: As in `Optimizer.tell`.
        values: Likewise.
        beside: Further named values, under what errors call them. One dict holds for all the plans.
        blank_fails: Whether a plan with no result has failed, or is still pending.
    """
    batch, own = read_paths(plans, trials.path_format)
    if isinstance(own, pd.DataFrame) and not set(trials.goals.names).isdisjoint(own):
        raise ValueError(
            f"This table has its own results. Tell it by itself, or drop its columns {trials.goals.names}."
        )
    count = len(batch.paths)
    names = _names(trials)
    check_one_order({"outcomes": values, **beside}, names, batch.ids)
    sources = [read_values(trials, values, batch.ids, count)]
    if any(sources[0]) and not any(name in record for record in sources[0] for name in trials.goals.names):
        read_fields(trials, sources[0][0])  # which finds a misspelt one
        raise ValueError(f"These results have none of the outcomes {trials.goals.names}. For a failure, give None.")
    for noun, data in (beside | {"plans": own}).items():
        sources.append(read_records(data, names, batch.ids, noun, count=count))
    records = [_merged(parts, batch.ids, row) for row, parts in enumerate(zip(*sources, strict=True))]
    return _rows(trials, batch, records, FAILED if blank_fails else None), batch.path_format


def read_values(trials: Trials, values: Any, ids: Ids, count: int) -> list[Record]:
    """Results by name, from any form that `tell` takes."""
    goals = trials.goals
    names = _names(trials)
    table = as_pandas(values)
    is_one_column = is_frame(table) and not goals.is_named and set(names).isdisjoint(table)
    if not is_one_column and (len(goals.names) > 1 or holds_names(values, names)):
        records = read_records(values, names, ids, "outcomes")
    else:
        records = numbered_records(values, goals.names[0], ids)
    ids.check_count(count, len(records), "values")
    return records


def read_fields(trials: Trials, record: Record) -> tuple[int | str | None, dict[str, Any]]:
    """The round and the notes that a record has. One with an unknown name is refused."""
    names = _names(trials)
    if not trials.goals.is_named and not set(record) <= set(names):
        unknown = next(name for name in record if name not in names)
        raise ValueError(f'{unknown!r} is unknown. Say which to maximise, as in objectives="titre". {UNKNOWN_CURE}')
    refuse_unknown(list(record), names, "name", UNKNOWN_CURE)
    notes = {name: _tidied(record[name]) for name in trials.note_names if not is_blank(record.get(name))}
    return _label(record.get(trials.column("round"))), notes


def _names(trials: Trials) -> list[str]:
    return [*trials.goals.names, *trials.space.settings, *trials.note_names, *map(trials.column, OWN_COLUMNS)]


def _rows(trials: Trials, batch: Batch, records: list[Record], blank: str | None) -> list[Row]:
    fields = [read_fields(trials, record) for record in records]
    results = read_results(records, trials.goals.names, batch.ids)
    settings = trials.space.setting_codes
    own_settings = [{name: record[name] for name in settings.names if name in record} for record in records]
    codes = settings.read(own_settings, len(records), batch.ids, allow_missing=True)
    numbers = [_number(trials, record) for record in records]
    for position, number in enumerate(numbers):
        if number is not None and number in trials.entries:
            codes[position] = np.where(np.isnan(codes[position]), trials.entries[number].codes, codes[position])
    settings.refuse_missing(codes, batch.ids)

    rows = []
    for position, record in enumerate(records):
        name = batch.ids.name(position)
        status = _status(record.get(trials.column("status")), name)
        if status is None and np.isnan(results[position]).all():
            status = blank
        plan = (batch.paths[position], codes[position])
        rows.append(Row(name, numbers[position], status, *plan, results[position], *fields[position]))
    return rows


def _recorded_plans(trials: Trials, records: list[Record]) -> Batch:
    numbers = [_number(trials, record) for record in records]
    for number in numbers:
        if number not in trials.entries:
            which = "A row has no trial's number" if number is None else f"There is no trial {number}"
            raise ValueError(
                f"{which}, and the table has no columns such as 'path[0]'. Give each row its number from `to_frame` "
                "under 'trial', or give the paths and then their results."
            )
    return Batch(np.array([trials.entries[number].path for number in numbers]), Ids(numbers), trials.path_format)  # type: ignore[index,arg-type]


def _merged(parts: tuple[Record, ...], ids: Ids, row: int) -> Record:
    merged: Record = {}
    for name, value in (item for part in parts for item in part.items()):
        if is_blank(merged.get(name)):
            merged[name] = value
        elif not is_blank(value) and value != merged[name]:
            raise ValueError(f"Path {ids.name(row)} has two values of {name!r}, which disagree. Give it only once.")
    return merged


def _number(trials: Trials, record: Record) -> int | None:
    label = _label(record.get(trials.column("trial")))
    return None if label is None else check_integer("A trial's number", label, least=0)


def _label(value: Hashable) -> int | str | None:
    """A whole number or a text, so that a label is the same after a trip through a file."""
    if is_blank(value):
        return None
    text = str(value).strip()
    whole = text.removesuffix(".0")
    return int(whole) if re.fullmatch(r"0|-?[1-9][0-9]*", whole) else text


def _tidied(note: Any) -> Any:
    """A blank cell in a file turns the whole numbers of its column into floats."""
    if isinstance(note, Real) and not isinstance(note, bool) and float(note).is_integer():
        return int(note)  # type: ignore[call-overload]
    return note.strip() if isinstance(note, str) else note


def _status(value: object, name: str) -> str | None:
    status = None if is_blank(value) else str(value).strip().lower()
    if status not in (*STATUSES, None):
        raise ValueError(f"The status of path {name} is {value!r}. It must be one of {STATUSES}, or blank.")
    return status
