"""From the arguments of `tell` and `correct` to a new record."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpsig.bo import tables
from gpsig.bo.matching import are_equal
from gpsig.bo.plans import PlansLike, read_plans
from gpsig.bo.recognition import Recognition, Row
from gpsig.bo.trials import Trials
from gpsig.data.ids import NO_IDS, Ids
from gpsig.data.path_format import Batch
from gpsig.data.records import RecordsLike, check_one_order, holds_names, read_records, split_off
from gpsig.data.results import read_results


def with_results(
    trials: Trials, plans: PlansLike, values: Any, settings: RecordsLike | None, repeats: bool | None
) -> tuple[Trials, str | None]:
    """The record with these results, and a warning if one is due. Each is of an earlier trial, or makes a new one."""
    batch, codes, results = _read(trials, plans, values, settings)
    labels = tables.trial_numbers(trials, plans) or [None] * len(codes)
    names = map(batch.ids.name, range(len(codes)))
    rows = [Row(*parts) for parts in zip(names, labels, batch.paths, codes, results, strict=True)]
    recognition = Recognition(trials, rows, repeats)
    doubt = _describe_doubt(recognition, rows)
    # Named outcomes come from sheets, which get told twice. A bare number is often a function's, which does repeat.
    if doubt and trials.goals.is_named:
        raise ValueError(doubt)
    new = [index for index in range(len(rows)) if index not in recognition.owners or index in recognition.doubtful]
    if repeats is False:
        _refuse_blank_answers(trials, [rows[index] for index in new])
    updated = replace(trials, path_format=batch.path_format, results=recognition.results)
    updated = updated.with_trials(batch.paths[new], codes[new], results[new])
    if not doubt:
        return updated, None
    numbers = [number for number, index in enumerate(new, len(trials)) if index in recognition.doubtful]
    return updated, f"{doubt} They are now recorded as new runs, which remove({numbers}) undoes."


def with_correction(trials: Trials, position: int, values: Any) -> Trials:
    """The record with one trial's outcomes changed. Where they are given by name, the others stay."""
    names = trials.goals.names
    (outcomes,) = read_results(values, names, 1, NO_IDS, is_named=trials.goals.is_named)
    given = read_records(values, names, NO_IDS, "outcomes")[0] if holds_names(values, names) else names
    results = trials.results.copy()
    results[position] = np.where([name in given for name in names], outcomes, results[position])
    return replace(trials, results=results)


def _read(
    trials: Trials, plans: PlansLike, values: Any, settings: RecordsLike | None
) -> tuple[Batch, NDArray, NDArray]:
    """The paths, codes and results. One table may hold outcomes and settings, since no name is of both."""
    goals = trials.goals
    known = trials.space.setting_codes
    values, settings_in_values = split_off(values, known.names)
    settings, values_in_settings = split_off(settings, goals.names)
    batch, codes = read_plans(plans, settings, trials.path_format, known, allow_missing=True)
    count = len(codes)
    results = read_results(values, goals.names, count, batch.ids, is_named=goals.is_named)
    check_one_order({"outcomes": values, "settings": settings}, [*goals.names, *known.names], batch.ids)

    if settings_in_values is not None:
        more_codes = known.read(settings_in_values, count, batch.ids, allow_missing=True)
        codes = np.where(np.isnan(codes), more_codes, codes)
        _refuse_two_values(codes, more_codes, known.names, batch.ids)
    if values_in_settings is not None:
        more_results = read_results(values_in_settings, goals.names, count, batch.ids, is_named=True)
        _refuse_two_values(results, more_results, goals.names, batch.ids)
    known.refuse_missing(codes, batch.ids)
    return batch, codes, results


def _refuse_two_values(used: NDArray, other: NDArray, names: list[str], ids: Ids) -> None:
    differs = ~np.isnan(other) & ~are_equal(other, used)
    if differs.any():
        row, column = np.argwhere(differs)[0].tolist()
        raise ValueError(
            f"The results and the settings of path {ids.name(row)} disagree on {names[column]!r}. Give it only once."
        )


def _refuse_blank_answers(trials: Trials, rows: list[Row]) -> None:
    """A sheet lists a batch as soon as it starts, so an empty row there need not be a failure."""
    for row in rows:
        if np.isnan(row.outcomes).all() and len(trials.answered_by(row.path, row.codes)):
            raise ValueError(
                f"Path {row.name} is pending and has no results. If it is still running, leave its row out. If it "
                "failed, first record that with tell(plan, None)."
            )


def _describe_doubt(recognition: Recognition, rows: list[Row]) -> str | None:
    if not recognition.doubtful:
        return None
    first = min(recognition.doubtful)
    return (
        f"{len(recognition.doubtful)} of these paths have the plan and the results of a recorded trial: path "
        f"{rows[first].name} is like trial {recognition.owners[first]}. If they were told before, pass repeats=False, "
        "and only what is new is recorded. If they were run again, pass repeats=True."
    )
