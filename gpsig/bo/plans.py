"""Plans, finished trials and predictions as the optimiser hands them out, and plans as it takes them back."""

from typing import Any, NamedTuple, TypeAlias

import pandas as pd
from numpy.typing import NDArray

from gpsig.bo.path_format import ParsedPaths, PathFormat
from gpsig.bo.settings import SettingCodes
from gpsig.bo.tables import RecordsLike, from_step_columns, has_step_columns, other_columns
from gpsig.data.arrays import as_pandas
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


def as_plans(paths: NDArray, codes: NDArray, settings: SettingCodes) -> Any:
    """A list of plans or, with no settings, the `(n, steps, channels)` paths. Either is a copy."""
    if not settings:
        return paths.copy()
    return [Plan(path.copy(), settings.values(own_codes)) for path, own_codes in zip(paths, codes, strict=True)]


def read_paths(plans: Any, path_format: PathFormat) -> tuple[ParsedPaths, RecordsLike | None]:
    """The paths of one plan or several, or of a table like `to_frame`'s, and any named values that came with them."""
    if has_step_columns(plans, path_format):
        table = as_pandas(plans)
        return from_step_columns(table, path_format), table[other_columns(table)]
    if is_plan(plans):
        plans = [plans]
    if isinstance(plans, list | tuple) and len(plans) > 0 and all(map(is_plan, plans)):
        return path_format.read([path for path, *_ in plans]), [settings for _, settings, *_ in plans]
    return path_format.read(plans), None


def read_plans(
    plans: Any, given: RecordsLike | None, path_format: PathFormat, settings: SettingCodes
) -> tuple[NDArray, NDArray]:
    """The paths and the `(n, settings)` codes of one plan or several, or of paths with their settings `given`."""
    parsed, own = read_paths(plans, path_format)
    if isinstance(own, pd.DataFrame):
        own = own.filter(settings.names) if any(name in own for name in settings.names) else None
    if own is not None and given is not None:
        raise ValueError("These plans have their own settings. To give others, pass only their paths.")
    return parsed.paths, settings.read(given if own is None else own, len(parsed.paths), parsed.ids)


def is_plan(entry: object) -> bool:
    """Whether this is a `Plan`, a `Trial` or a plain `(path, settings)`."""
    is_pair = isinstance(entry, tuple) and len(entry) == 2 and isinstance(entry[1], dict)
    return is_pair or isinstance(entry, Trial)
