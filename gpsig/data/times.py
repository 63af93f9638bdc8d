"""The times of paths' points, as numbers."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpsig.data.arrays import as_numbers, as_objects, as_pandas, is_frame, is_pandas, on_one_device
from gpsig.data.ids import Ids
from gpsig.data.paths import RaggedPaths

if TYPE_CHECKING:
    import pandas as pd

EVEN_RATIO = 1.125  # of the longest wait to the shortest, which months stay within


class Times(NamedTuple):
    """Times as float64 numbers."""

    values: Tensor  # numbers as they were given, durations in seconds, or dates in seconds since their path's first
    dated: bool  # whether they were dates or durations; the unit of plain numbers is unknown


def read_times(times: Any, paths: RaggedPaths, ids: Ids, step_names: Sequence[Hashable] | None = None) -> Times:
    """The time of every point of `paths`, end to end, from one vector for all paths or one for each.

    A labelled table of times is matched to the paths by id, and to a wide table's `step_names` by name.
    """
    times = as_pandas(times)
    if not hasattr(times, "ndim"):
        times = np.asarray(times) if hasattr(times, "__array__") else list(times)
    if is_frame(times):
        times = ids.align(_in_step_order(times, step_names), "times").to_numpy()
    elif len(times) == 0 or np.ndim(next(iter(times))) == 0:
        seconds, dated = as_seconds(_in_step_order(times, step_names), "times")
        if len(seconds) != paths.longest:
            raise ValueError(f"Got {len(seconds)} times, but the longest path has {paths.longest} points.")
        return Times(seconds.to(paths.points.device)[paths.steps()], dated)
    elif is_pandas(times):
        times = ids.align(times, "times")
    if len(times) != len(paths):
        raise ValueError(f"Got times for {len(times)} paths, but there are {len(paths)} paths.")
    if getattr(times, "ndim", 1) == 2 and times.shape[1] == paths.longest:
        seconds, dated = as_seconds(times, "times")
        return Times(seconds.to(paths.points.device)[paths.owners(), paths.steps()], dated)
    return join_times(times, paths.lengths.tolist(), ids)


def join_times(times: Any, lengths: list[int], ids: Ids) -> Times:
    """One vector of times for each path, end to end."""
    each = [as_seconds(own, f"The time of path {ids.name(position)}") for position, own in enumerate(times)]
    dated = [own.dated for own in each]
    if len(set(dated)) > 1:
        raise ValueError(
            f"Path {ids.name(dated.index(True))} has dates or durations as times, but path "
            f"{ids.name(dated.index(False))} has plain numbers. Give all the times in one form."
        )
    for position, (own, length) in enumerate(zip(each, lengths, strict=True)):
        if own.values.shape != (length,):
            raise ValueError(
                f"Path {ids.name(position)} has {length} points, but its times have shape {tuple(own.values.shape)}."
            )
    return Times(torch.cat(on_one_device([own.values for own in each])), dated[0])


def as_seconds(times: Any, name: str, origins: np.ndarray | None = None) -> Times:
    """Numbers, durations, dates or periods in any container. A period counts from its start.

    Dates count from the first along the last axis or, in a vector of several paths', from those at `origins`.
    """
    times = as_pandas(times)
    moments = _as_moments(times, name)
    if moments is None:
        return Times(as_numbers(times, name), dated=False)
    if moments.dtype.kind == "M":
        # Subtracting whole ticks keeps digits that seconds since 1970 would lose.
        moments = moments - (moments[..., :1] if origins is None else moments[origins])
    return Times(as_numbers(moments / np.timedelta64(1, "s"), name), dated=True)


def holds_times(index: pd.Index) -> bool:
    """Whether an index is of dates, periods or durations, and so says in which order its rows belong."""
    return index.inferred_type in ("datetime64", "datetime", "date", "time", "period", "timedelta64", "timedelta")


def check_index_order(index: pd.Index, name: str) -> None:
    """Refuse an index of times that are out of order. Any other index may be mere row labels."""
    if holds_times(index) and not index.is_monotonic_increasing:
        raise ValueError(f"{name} has unsorted times in its index. Sort the rows with sort_index().")


def check_even(indexes: Sequence[pd.Index], owners: np.ndarray | None = None) -> None:
    """Refuse indexes of uneven times, whose rows would be counted as evenly spaced.

    There is one for each path, or else one for all, in which `owners` may give the position of each row's path.
    """
    dated = [index for index in indexes if holds_times(index)]
    if not dated:
        return
    waits = np.concatenate([np.diff(as_seconds(index, "The index").values.numpy(force=True)) for index in dated])
    waits = waits if owners is None else waits[np.diff(owners) == 0]
    if len(waits) and waits.max() > EVEN_RATIO * waits.min():
        name = dated[0].name
        naming = "" if isinstance(name, str) else 'name it, as rename_axis("time") does, and '
        raise ValueError(
            f"These paths' index holds times that are from {waits.min():g} to {waits.max():g} seconds apart. If they "
            f"matter, {naming}pass times={name if isinstance(name, str) else 'time'!r} (for an estimator, "
            "time_channel=). To count the rows as evenly spaced, number them in place of those times."
        )


def _in_step_order(times: Any, step_names: Sequence[Hashable] | None) -> Any:
    """Times that are labelled by a wide table's columns, in the order of those."""
    if step_names is None or not is_pandas(times) or set(times.keys()) != set(step_names):
        return times
    return times[list(step_names)]


def _as_moments(times: Any, name: str) -> np.ndarray | None:
    """Dates as NumPy's, in UTC if they have a zone, or durations as NumPy's. None for anything else."""
    if isinstance(times, Tensor) or (isinstance(times, list | tuple) and any(map(torch.is_tensor, times))):
        return None
    if getattr(getattr(times, "dtype", None), "tz", None) is not None:
        return times.to_numpy(dtype=f"datetime64[{times.dtype.unit}]")
    array = np.asanyarray(times)
    if array.dtype.kind in "OUT":
        moments = _from_objects(as_objects(array).ravel(), name)
        return None if moments is None else moments.reshape(array.shape)
    if array.dtype.kind not in "mM":
        return None
    array = np.ma.filled(array, array.dtype.type("NaT"))
    if np.datetime_data(array.dtype)[0] not in ("Y", "M"):
        return array
    if array.dtype.kind == "m":
        raise ValueError(f"{name} is in months or years, whose lengths vary. Give dates, or plain numbers.")
    return array.astype("datetime64[D]")


def _from_objects(objects: np.ndarray, name: str) -> np.ndarray | None:
    import pandas as pd

    present = objects[~pd.isna(objects)]
    kind = pd.api.types.infer_dtype(present)
    if kind == "string":
        raise ValueError(
            f"{name} is text, such as {str(present[0])!r}. Convert it with pd.to_datetime or pd.to_numeric."
        )
    if kind == "period":
        return pd.PeriodIndex(objects).to_timestamp().to_numpy()
    if kind in ("timedelta", "timedelta64"):
        return pd.to_timedelta(objects).to_numpy()
    if kind == "time":
        return pd.to_timedelta([None if pd.isna(time) else time.isoformat() for time in objects]).to_numpy()
    if kind not in ("date", "datetime", "datetime64"):
        return None
    if len({getattr(date, "tzinfo", None) is None for date in present}) > 1:
        raise ValueError(f"{name} mixes dates with and without a time zone. Give them all a zone, or none.")
    # Python subtracts two dates of one zone by the wall clock, which is wrong across a change to summer time.
    return pd.to_datetime(objects, utc=True).tz_localize(None).to_numpy()
