"""Plans, finished trials and predictions as the optimiser hands them out, and plans as it takes them back."""

from typing import Any, NamedTuple, TypeAlias

import pandas as pd
from numpy.typing import NDArray

from gpsig.bo.settings import Settings
from gpsig.data.containers import as_pandas
from gpsig.data.path_format import Batch, PathFormat
from gpsig.data.records import RecordsLike
from gpsig.data.step_columns import from_step_columns, has_step_columns
from gpsig.data.typing import Numbers, PathsLike


class Plan(NamedTuple):
    """A path with its settings. In a space that has settings, it stands wherever a bare path otherwise would.

    Attributes:
        path: `(steps, channels)`.
        settings: The value of each setting, by name.

    Examples:
        >>> from gpsig.bo import Optimizer, PathSpace
        >>> path, settings = Optimizer(PathSpace([(0, 1)], steps=8, settings={"strain": ["A", "B"]})).ask()
        >>> path.shape, list(settings)
        ((8, 1), ['strain'])
    """

    path: NDArray
    settings: dict[str, Any]


class Trial(NamedTuple):
    """A finished trial.

    Attributes:
        path: `(steps, channels)`.
        settings: The value of each setting, by name.
        outcomes: Each outcome by name, with NaN for a missing one. An outcome with no name is called "value".

    Examples:
        >>> from gpsig.bo import Optimizer, PathSpace
        >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=2))
        >>> optimizer.tell([0, 1], 2.5)
        >>> optimizer.pareto[0].outcomes
        {'value': 2.5}
    """

    path: NDArray
    settings: dict[str, Any]
    outcomes: dict[str, float]


class Prediction(NamedTuple):
    """What the model expects of one outcome, in its own units. The interval need not be symmetric.

    Attributes:
        median: `(n,)`, with an entry for each plan.
        low: The lower end of each interval.
        high: The upper end.

    Examples:
        >>> from gpsig.bo import Optimizer, PathSpace
        >>> optimizer = Optimizer(PathSpace([(0, 1)], steps=2))
        >>> optimizer.tell([[0, 0], [0, 1], [1, 1]], [0, 1, 2])
        >>> median, low, high = optimizer.predict([1, 0])
        >>> bool(low < median < high)
        True
    """

    median: NDArray
    low: NDArray
    high: NDArray


PlansLike: TypeAlias = Numbers | PathsLike | Plan | Trial | list[Plan] | list[Trial]


def as_plans(paths: NDArray, codes: NDArray, settings: Settings) -> Any:
    """A list of plans or, with no settings, the `(n, steps, channels)` paths. Either is a copy."""
    if not settings:
        return paths.copy()
    return [Plan(path.copy(), settings.values(own_codes)) for path, own_codes in zip(paths, codes, strict=True)]


def read_plans(
    plans: Any,
    given_settings: RecordsLike | None,
    path_format: PathFormat,
    settings: Settings,
    *,
    allow_missing: bool = False,
) -> tuple[Batch, NDArray]:
    """The paths and the `(n, settings)` codes of one plan or several, or of paths with their settings beside them."""
    if has_step_columns(plans, path_format):
        batch, given_settings = _read_table(as_pandas(plans), given_settings, path_format, settings)
    else:
        batch, given_settings = _read_paths(plans, given_settings, path_format)
    return batch, settings.read(given_settings, len(batch.paths), batch.ids, allow_missing=allow_missing)


def _read_paths(
    plans: Any, given_settings: RecordsLike | None, path_format: PathFormat
) -> tuple[Batch, RecordsLike | None]:
    """The paths and the settings of plans, or of bare paths."""
    if is_plan(plans):
        plans = [plans]
    if holds_plans(plans):
        if given_settings is not None:
            raise ValueError("These plans have their own settings. To give others, pass the plans' paths.")
        given_settings = [own_settings for _, own_settings, *_ in plans]
        plans = [path for path, *_ in plans]
    return path_format.read(plans), given_settings


def holds_plans(plans: object) -> bool:
    """Whether this is one plan or several, which have their own settings, and not bare paths."""
    return is_plan(plans) or (isinstance(plans, list | tuple) and len(plans) > 0 and all(map(is_plan, plans)))


def _read_table(
    table: pd.DataFrame, given_settings: RecordsLike | None, path_format: PathFormat, settings: Settings
) -> tuple[Batch, RecordsLike | None]:
    """The paths and the settings in a table like `to_frame`'s."""
    batch = from_step_columns(table, path_format)
    own_settings = [name for name in settings.names if name in table]
    if own_settings and given_settings is not None:
        raise ValueError(f"This table has its own settings. To give others, drop its columns {own_settings}.")
    return batch, table[own_settings] if own_settings else given_settings


def is_plan(entry: object) -> bool:
    """Whether this is a `Plan`, a `Trial` or a plain `(path, settings)`."""
    is_pair = isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], dict)
    return is_pair or isinstance(entry, Trial)
