"""Whatever is told, as rows; which trial each row is of; and what it adds to that trial.

A row with a number is that trial. A row with none answers the pending proposal that it is close to, or else adds to a
finished trial of the very same plan whose results it does not contradict. Any other row is a new trial.
"""

import itertools
import os
import re
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.bo.path_format import ParsedPaths
from gpsig.bo.plans import read_paths
from gpsig.bo.tables import (
    Record,
    check_one_order,
    from_step_columns,
    holds_names,
    is_blank,
    other_columns,
    read_records,
    read_sheet,
    refuse_unknown,
    with_numbers,
)
from gpsig.bo.trials import CANCELLED, CLOSE, DONE, FAILED, PENDING, SAME, STATUSES, Entry, Trials, distances
from gpsig.data.arrays import as_array, as_pandas, is_frame
from gpsig.data.ids import NO_IDS, Ids
from gpsig.runtime.options import check_integer

FLOAT32_ROUNDING = 2e-7  # relative
UNKNOWN_CURE = (
    "To keep a column of your own, name it in Optimizer(notes=[...]). To record an outcome with no limit, give it "
    "(None, None) in constraints. If it holds the paths' ids, make it the index with set_index."
)


class _Row(NamedTuple):
    """What is told of one trial, as in `Entry`, with None or NaN for whatever is not said."""

    name: str  # what follows the word "path" in a message
    number: int | None
    status: str | None
    path: NDArray
    codes: NDArray
    results: NDArray
    round: int | str | None
    notes: Mapping[str, Any]


def told(
    trials: Trials, plans: Any, values: Any, beside: dict[str, Any], repeats: bool | None
) -> tuple[Trials, str | None]:
    """The record after `Optimizer.tell`, and a warning if one is due.

    `beside` has further named values, under what errors call them. One dict holds for all the plans.
    """
    if values is not ...:
        parsed, records = _read_plans(trials, plans, values, beside)
    elif all(each is None for each in beside.values()):
        parsed, records = _read_table(trials, plans)
    else:
        raise TypeError("Give the paths' results too, or None for a failure.")
    is_sheet = values is ... or repeats is False  # in which a blank result is still pending
    rows = _rows(trials, parsed, records, blank=None if is_sheet else FAILED)
    return _with_rows(replace(trials, path_format=parsed.path_format), rows, repeats)


def with_correction(trials: Trials, entry: Entry, values: Any) -> Trials:
    """As `Optimizer.correct`."""
    names = trials.goals.names
    (record,) = _read_values(trials, values, NO_IDS, count=1)
    record = record or dict.fromkeys(names)
    label, notes = _read_fields(trials, record)
    refuse_unknown(list(record), [*names, *trials.note_names, trials.column("round")], "correctable name")
    is_given = np.array([name in record for name in names])
    results = np.where(is_given, _read_results([record], names, NO_IDS)[0], entry.results)
    corrected = entry._replace(
        results=results,
        status=(FAILED if np.isnan(results).all() else DONE) if is_given.any() else entry.status,
        round=label if trials.column("round") in record else entry.round,
        notes={name: note for name, note in entry.notes.items() if name not in record} | notes,
    )
    return trials.with_entries([corrected])


def describe_outside(trials: Trials, before: Trials) -> str | None:
    """A warning of the trials that have finished outside the space since `before`."""
    new = [entry for number, entry in trials.finished.entries.items() if number not in before.finished.entries]
    outside = [entry for entry in new if not entry.in_space]
    if not outside:
        return None
    first = outside[0]
    others = f" So do {len(outside) - 1} more." if len(outside) > 1 else ""
    return (
        f"Trial {first.number} lies outside the space: {trials.breach(first.path, first.codes)}.{others} The model "
        "learns from such a trial, but it is never the best."
    )


# Reading the rows


def _read_table(trials: Trials, table: Any) -> tuple[ParsedPaths, list[Record]]:
    """The paths and the other values of a table like `to_frame`'s, or its file. Known trials need only a number."""
    number = trials.column("trial")
    if not isinstance(table, str | os.PathLike) and not is_frame(as_pandas(table)):
        if not holds_names(table, [number]):
            raise TypeError("Give the paths' results too, or None for a failure. Only a table can be told by itself.")
        table = pd.DataFrame(read_records(table, [number], NO_IDS, "results"))
    table = read_sheet(table)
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
    if number in table:  # errors then name a row as the user does
        labels = enumerate(map(_label, table[number]), start=1)
        table.index = pd.Index([f"row {row}" if own is None else f"trial {own}" for row, own in labels])
    table = with_numbers(table, [*trials.goals.names, *trials.space.setting_codes.numeric_names])
    records = table[others].to_dict("records")
    if len(others) < table.shape[1]:
        return from_step_columns(table, trials.path_format), records
    return _recorded_plans(trials, records), records


def _read_plans(trials: Trials, plans: Any, values: Any, beside: dict[str, Any]) -> tuple[ParsedPaths, list[Record]]:
    parsed, own = read_paths(plans, trials.path_format)
    if isinstance(own, pd.DataFrame) and not set(trials.goals.names).isdisjoint(own):
        raise ValueError(
            f"This table has its own results. Tell it by itself, or drop its columns {trials.goals.names}."
        )
    count = len(parsed.paths)
    names = trials.field_names
    check_one_order({"outcomes": values, **beside}, names, parsed.ids)
    sources = [_read_values(trials, values, parsed.ids, count)]
    if any(sources[0]) and not any(name in record for record in sources[0] for name in trials.goals.names):
        _read_fields(trials, sources[0][0])  # which finds a misspelt one
        raise ValueError(f"These results have none of the outcomes {trials.goals.names}. For a failure, give None.")
    for noun, data in (beside | {"plans": own}).items():
        sources.append(read_records(data, names, parsed.ids, noun, count=count))
    return parsed, [_merged(parts, parsed.ids, row) for row, parts in enumerate(zip(*sources, strict=True))]


def _read_values(trials: Trials, values: Any, ids: Ids, count: int) -> list[Record]:
    """Results by name, from any form that `tell` takes."""
    goals = trials.goals
    names = trials.field_names
    table = as_pandas(values)
    is_one_column = is_frame(table) and not goals.is_named and set(names).isdisjoint(table)
    if not is_one_column and (len(goals.names) > 1 or holds_names(values, names)):
        records = read_records(values, names, ids, "outcomes")
    else:
        records = _numbered_records(values, goals.names[0], ids)
    ids.check_count(count, len(records), "values")
    return records


def _read_fields(trials: Trials, record: Record) -> tuple[int | str | None, dict[str, Any]]:
    """The round and the notes that a record has. One with an unknown name is refused."""
    names = trials.field_names
    if not trials.goals.is_named and not set(record) <= set(names):
        unknown = next(name for name in record if name not in names)
        raise ValueError(f'{unknown!r} is unknown. Say which to maximise, as in objectives="titre". {UNKNOWN_CURE}')
    refuse_unknown(list(record), names, "name", UNKNOWN_CURE)
    notes = {name: _tidied(record[name]) for name in trials.note_names if not is_blank(record.get(name))}
    return _label(record.get(trials.column("round"))), notes


def _rows(trials: Trials, parsed: ParsedPaths, records: list[Record], blank: str | None) -> list[_Row]:
    fields = [_read_fields(trials, record) for record in records]
    results = _read_results(records, trials.goals.names, parsed.ids)
    settings = trials.space.setting_codes
    own_settings = [{name: record[name] for name in settings.names if name in record} for record in records]
    codes = settings.read(own_settings, len(records), parsed.ids, allow_missing=True)
    numbers = [_number(trials, record) for record in records]
    for position, number in enumerate(numbers):
        if number is not None and number in trials.entries:
            codes[position] = np.where(np.isnan(codes[position]), trials.entries[number].codes, codes[position])
    settings.refuse_missing(codes, parsed.ids)

    rows = []
    for position, record in enumerate(records):
        name = parsed.ids.name(position)
        status = _status(record.get(trials.column("status")), name)
        if status is None and np.isnan(results[position]).all():
            status = blank
        plan = (parsed.paths[position], codes[position])
        rows.append(_Row(name, numbers[position], status, *plan, results[position], *fields[position]))
    return rows


def _read_results(records: list[Record], names: Sequence[str], ids: Ids) -> NDArray:
    """`(n, outcomes)`, with NaN for a missing one."""
    results = np.full((len(records), len(names)), np.nan)
    for row, record in enumerate(records):
        for column, name in enumerate(names):
            number = as_array(record.get(name, np.nan), f"The outcome {name!r}{ids.of_path(row, len(records))}")
            if number.size != 1:
                raise ValueError(f"The outcome {name!r} must be one number for each path, got {record[name]!r}.")
            if number.item() == np.inf:
                raise ValueError(
                    f"The {name} of path {ids.name(row)} is +inf, which no model can follow. "
                    "For a failed trial, give NaN or None."
                )
            results[row, column] = number.item()
    return np.where(np.isfinite(results), results, np.nan)


def _numbered_records(values: Any, name: str, ids: Ids) -> list[Record]:
    """Bare numbers, in their paths' order, as records of the one outcome."""
    aligned = ids.align(values, "values")
    results = as_array(aligned, "values")
    # One row of an array will do, but the columns of a table would be different outcomes.
    has_several_outcomes = results.shape[1] > 1 if is_frame(aligned) else results.squeeze().ndim > 1
    if has_several_outcomes:
        raise ValueError(
            f"The result of a path must be one number, but values has shape {results.shape}. "
            "For several outcomes, name them in objectives and constraints."
        )
    return [{name: value} for value in results.ravel().tolist()]


def _recorded_plans(trials: Trials, records: list[Record]) -> ParsedPaths:
    numbers = [_number(trials, record) for record in records]
    paths = []
    for number in numbers:
        if number is None or number not in trials.entries:
            which = "A row has no trial's number" if number is None else f"There is no trial {number}"
            raise ValueError(
                f"{which}, and the table has no columns such as 'path[0]'. Give each row its number from `to_frame` "
                "under 'trial', or give the paths and then their results."
            )
        paths.append(trials.entries[number].path)
    return ParsedPaths(np.array(paths), Ids(list(numbers)), trials.path_format)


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


# Finding their trials


def _with_rows(trials: Trials, rows: list[_Row], repeats: bool | None) -> tuple[Trials, str | None]:
    numbers = [None if repeats and row.number in trials.finished.entries else row.number for row in rows]
    for number, rows_with_it in Counter(numbers).most_common():
        if number is not None and rows_with_it > 1:
            raise ValueError(f"Several rows are trial {number}. Leave the number of a new trial blank.")
    unnumbered = [index for index, number in enumerate(numbers) if number is None]
    # The nearest rows choose first, and of those the fullest.
    nearness = {index: trials.distances(rows[index].path, rows[index].codes) for index in unnumbered}
    for index in sorted(unnumbered, key=lambda at: (nearness[at].min(initial=1), np.isnan(rows[at].results).sum())):
        is_taken = np.isin(trials.numbers, [number for number in numbers if number is not None])
        numbers[index] = _owner(trials, rows[index], np.where(is_taken, np.inf, nearness[index]), repeats)

    restating = [
        index for index in unnumbered if repeats is None and _only_restates(trials, numbers[index], rows[index])
    ]
    doubt = None
    if restating:
        doubt = (
            f"{len(restating)} of these paths have the plan and the results of a recorded trial: path "
            f"{rows[restating[0]].name} is like trial {numbers[restating[0]]}. If they were told before, pass "
            "repeats=False, and only what is new is recorded. If they were run again, pass repeats=True."
        )
        # Named outcomes come from sheets, which get told twice. A bare number is often a function's, which does repeat.
        if trials.goals.is_named:
            raise ValueError(doubt)

    fresh = itertools.count(max([trials.next_number, *(number + 1 for number in numbers if number is not None)]))
    given = [next(fresh) if number is None or index in restating else number for index, number in enumerate(numbers)]
    if doubt:
        doubt += f" They are now recorded as new runs, which remove({[given[index] for index in restating]}) undoes."
    pairs = list(zip(given, rows, strict=True))
    if not unnumbered:  # a table's order says nothing
        pairs.sort(key=lambda pair: pair[0])
    return trials.with_entries(_updated(trials, number, row) for number, row in pairs), doubt


def _owner(trials: Trials, row: _Row, gaps: NDArray, repeats: bool | None) -> int | None:
    """The trial of a row that has no number. Those that other rows have taken are infinitely far."""
    to_pending = np.where(np.isin(trials.numbers, trials.pending.numbers), gaps, np.inf)
    is_same = np.isin(trials.numbers, trials.finished.numbers) & (gaps <= SAME)
    if repeats or not is_same.any() or (to_pending <= SAME).any():
        return trials.nearest(to_pending)

    is_told = ~np.isnan(row.results)
    is_known = ~np.isnan(trials.results)
    fits = is_same & ~_conflicts(row.results, trials.results).any(1)
    if repeats is None:
        fits &= trials.failed != is_told.any()
    if not fits.any():  # in a sheet that holds no repeats, it then contradicts its trial
        return int(trials.numbers[is_same][0]) if repeats is False else trials.nearest(to_pending)
    differences = np.where(fits, (is_told != is_known).sum(1), np.inf)
    best = np.flatnonzero(differences == differences.min())
    if len(best) > 1 and (is_told & ~is_known[best]).any():
        raise ValueError(
            f"Path {row.name} may complete any of the trials {trials.numbers[best].tolist()}. Say which with trial=, "
            "or pass repeats=True for a new one."
        )
    return int(trials.numbers[best[0]])


def _only_restates(trials: Trials, number: int | None, row: _Row) -> bool:
    entry = None if number is None else trials.finished.entries.get(number)
    return entry is not None and not (np.isnan(entry.results) & ~np.isnan(row.results)).any()


def _conflicts(given: NDArray, known: NDArray) -> NDArray:
    """Outcome by outcome, whether both have a value and those differ."""
    return np.abs(given - known) > FLOAT32_ROUNDING * np.abs(known)


def _updated(trials: Trials, number: int, row: _Row) -> Entry:
    """A trial with what its row adds."""
    if number in trials.removed:
        raise ValueError(f"Trial {number} was removed. Delete its row or, to record it anew, leave its number blank.")
    entry = trials.entries.get(number)
    if entry is None:
        entry = Entry(number, PENDING, row.path, row.codes, np.full_like(row.results, np.nan), None, {})
    distance = distances(trials.space, entry.path, entry.codes, row.path, row.codes)
    is_finished = entry.status in (DONE, FAILED)
    if is_finished and distance > CLOSE:
        raise ValueError(
            f"Trial {number} was run with another plan than this row has. If the row is a new trial, leave its number "
            f"blank. If the recorded plan is wrong, also call remove({number})."
        )
    if not is_finished and distance > SAME:
        entry = entry._replace(path=row.path, codes=row.codes)
    _refuse_conflict(trials, entry, row)

    results = np.where(np.isnan(entry.results), row.results, entry.results)
    has_ended = row.status in (FAILED, CANCELLED)
    if np.isnan(results).all():
        status = str(row.status) if has_ended and not is_finished else entry.status
    elif has_ended:
        raise ValueError(
            f"Trial {number} has results, but its row says that it is {row.status}. To keep them, clear that status. "
            f"To drop them, clear them in the row and, if they were told before, call correct({number}, None)."
        )
    else:
        status = DONE
    label = entry.round if row.round is None else row.round
    # A file gives every note back as text.
    changed = {
        name: note for name, note in row.notes.items() if name not in entry.notes or note != str(entry.notes[name])
    }
    return entry._replace(status=status, results=results, round=label, notes={**entry.notes, **changed})


def _refuse_conflict(trials: Trials, entry: Entry, row: _Row) -> None:
    for outcome in np.flatnonzero(_conflicts(row.results, entry.results)):
        name = trials.goals.names[outcome]
        given = float(row.results[outcome])
        correction = {name: given} if trials.goals.is_named else given
        raise ValueError(
            f"Path {row.name} is trial {entry.number}, whose {name} is {entry.results[outcome]}, not {given}. To "
            f"change that, call correct({entry.number}, {correction}). Tell a new run by itself, with repeats=True."
        )
