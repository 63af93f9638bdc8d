"""Which trial each told row is of, and what it adds to that trial.

A row with a number is that trial. A row with none answers the pending proposal that it is close to, or else adds to a
finished trial of the very same plan whose results it does not contradict. Any other row is a new trial.
"""

from itertools import count
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpsig.bo.reading.records import read_results, refuse_unknown
from gpsig.bo.tables import Row, read_fields, read_values
from gpsig.bo.trials import CANCELLED, CLOSE, DONE, FAILED, PENDING, SAME, Entry, Trials, distances
from gpsig.data.ids import NO_IDS

FLOAT32_ROUNDING = 2e-7  # relative


def with_rows(trials: Trials, rows: list[Row], repeats: bool | None) -> tuple[Trials, str | None]:
    """The record with these rows told, and a warning if one is due. `repeats` is as in `Optimizer.tell`."""
    numbers = [None if repeats and row.number in trials.finished.entries else row.number for row in rows]
    _refuse_twice(numbers)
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

    fresh = count(max([trials.next_number, *(number + 1 for number in numbers if number is not None)]))
    given = [next(fresh) if number is None or index in restating else number for index, number in enumerate(numbers)]
    if doubt:
        doubt += f" They are now recorded as new runs, which remove({[given[index] for index in restating]}) undoes."
    pairs = list(zip(given, rows, strict=True))
    if not unnumbered:  # a table's order says nothing
        pairs.sort(key=lambda pair: pair[0])
    return trials.with_entries(_updated(trials, number, row) for number, row in pairs), doubt


def with_correction(trials: Trials, entry: Entry, values: Any) -> Trials:
    """As `Optimizer.correct`."""
    names = trials.goals.names
    (record,) = read_values(trials, values, NO_IDS, count=1)
    record = record or dict.fromkeys(names)
    label, notes = read_fields(trials, record)
    refuse_unknown(list(record), [*names, *trials.note_names, trials.column("round")], "correctable name")
    is_given = np.array([name in record for name in names])
    results = np.where(is_given, read_results([record], names, NO_IDS)[0], entry.results)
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


def _refuse_twice(numbers: list[int | None]) -> None:
    values, counts = np.unique([number for number in numbers if number is not None], return_counts=True)
    if (counts > 1).any():
        raise ValueError(f"Several rows are trial {values[counts.argmax()]}. Leave the number of a new trial blank.")


def _owner(trials: Trials, row: Row, gaps: NDArray, repeats: bool | None) -> int | None:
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


def _only_restates(trials: Trials, number: int | None, row: Row) -> bool:
    entry = None if number is None else trials.finished.entries.get(number)
    return entry is not None and not (np.isnan(entry.results) & ~np.isnan(row.results)).any()


def _conflicts(told: NDArray, known: NDArray) -> NDArray:
    """Outcome by outcome, whether both have a value and those differ."""
    return np.abs(told - known) > FLOAT32_ROUNDING * np.abs(known)


def _updated(trials: Trials, number: int, row: Row) -> Entry:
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


def _refuse_conflict(trials: Trials, entry: Entry, row: Row) -> None:
    conflicts = _conflicts(row.results, entry.results)
    if conflicts.any():
        outcome = conflicts.argmax()
        name = trials.goals.names[outcome]
        told = float(row.results[outcome])
        correction = {name: told} if trials.goals.is_named else told
        raise ValueError(
            f"Path {row.name} is trial {entry.number}, whose {name} is {entry.results[outcome]}, not {told}. To change "
            f"that, call correct({entry.number}, {correction}). Tell a new run by itself, with repeats=True."
        )
