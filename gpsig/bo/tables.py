"""The trials as one table, and back."""

from typing import Any

import pandas as pd

from gpsig.bo.goals import Goals
from gpsig.bo.space import PathSpace
from gpsig.bo.trials import Trials
from gpsig.data.containers import as_pandas
from gpsig.data.records import refuse_unknown
from gpsig.data.step_columns import has_step_columns, other_columns, to_step_columns

FEASIBLE = "feasible"
TRIAL = "trial"  # the index, which a CSV file turns into a column


def check_names(space: PathSpace, goals: Goals) -> None:
    """Refuse a name that would stand for two columns."""
    for name in goals.names:
        if name in space.settings:
            raise ValueError(f"{name!r} names both a setting and an outcome. Rename one.")


def to_table(trials: Trials) -> pd.DataFrame:
    """A row for each trial: its settings, its outcomes, whether it is feasible, and its path."""
    settings = trials.space.setting_codes
    columns: dict[str, Any] = {
        name: [setting.value(code) for code in codes.tolist()]
        for name, setting, codes in zip(settings.names, settings, trials.codes.T, strict=True)
    }
    columns.update(zip(trials.goals.names, trials.results.T, strict=True))
    columns.setdefault(FEASIBLE, trials.feasible)
    table = pd.concat([pd.DataFrame(columns), to_step_columns(trials.paths, trials.path_format)], axis=1)
    return table.rename_axis(TRIAL)


def refuse_own_outcomes(trials: Trials, plans: object) -> None:
    """Refuse a table of trials that comes with other results beside it."""
    if has_step_columns(plans, trials.path_format):
        outcomes = [name for name in trials.goals.names if name in as_pandas(plans)]
        if outcomes:
            raise ValueError(f"This table has its own results. Tell it by itself, or drop its columns {outcomes}.")


def with_table(trials: Trials, table: object) -> Trials:
    """The record with the trials of such a table. An outcome with no column is missing from them all."""
    others = other_columns(table, trials.path_format)
    known = [*trials.space.settings, *trials.goals.names, FEASIBLE, TRIAL]
    refuse_unknown(others, list(dict.fromkeys(known)), "column", "Drop any other.")
    outcomes = [name for name in trials.goals.names if name in others]
    if not outcomes:
        raise ValueError(f"The table has no column for an outcome. Add one for any of {trials.goals.names}.")
    frame = as_pandas(table)
    return trials.with_results(frame, frame[outcomes], None)
