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


def outcomes_in(trials: Trials, table: object) -> pd.DataFrame:
    """The results in such a table. An outcome with no column is missing from them all."""
    others = other_columns(table, trials.path_format)
    known = list(dict.fromkeys([*trials.space.settings, *trials.goals.names, FEASIBLE, TRIAL]))
    unknown = [name for name in others if name not in known]
    refuse_unknown(others, known, "column", f"No other is recorded, so pass table.drop(columns={unknown}).")
    outcomes = [name for name in trials.goals.names if name in others]
    if not outcomes:
        raise ValueError(f"The table has no column for an outcome. Add one for any of {trials.goals.names}.")
    return as_pandas(table)[outcomes]


def trial_numbers(trials: Trials, plans: object) -> list[object] | None:
    """The number that each row has kept from `to_frame`, or None if these plans have none."""
    if not has_step_columns(plans, trials.path_format):
        return None
    table = as_pandas(plans)
    if TRIAL in table.index.names:
        return table.index.get_level_values(TRIAL).tolist()
    is_users_own = TRIAL in trials.space.settings or TRIAL in trials.goals.names
    return table[TRIAL].tolist() if TRIAL in table and not is_users_own else None
