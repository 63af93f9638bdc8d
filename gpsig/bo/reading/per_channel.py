"""A limit that is given once for all channels, or for each, with None where a channel has none."""

from collections.abc import Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.data.arrays import as_array, as_pandas, is_pandas
from gpsig.data.tables import are_text, match_channels
from gpsig.data.typing import SupportsArray

# One number for all channels, or a number or None for each.
PerChannel: TypeAlias = float | Decimal | Sequence[float | Decimal | None] | SupportsArray | None


def row_names(data: object) -> list[str] | None:
    """The text that labels the rows of a table or a Series, if there is any."""
    table = as_pandas(data)
    return table.index.tolist() if is_pandas(table) and are_text(table.index) else None


def read_limit(name: str, limit: PerChannel, channels: int, channel_names: list[str] | None) -> NDArray:
    """`(channels,)` numbers, with NaN where there is no limit.

    None, NA and a masked entry all say that there is none. NaN is refused, since a sum that went wrong gives it too.
    """
    if limit is None:
        return np.full(channels, np.nan)
    numbers = as_array(limit, name)
    if numbers.ndim > 1:
        raise ValueError(f"{name} must be a number, or a list with one for each channel, got shape {numbers.shape}.")
    if numbers.ndim == 1 and len(numbers) != channels:
        raise ValueError(f"{name} has {len(numbers)} entries for {channels} channels. Give one, or None, for each.")

    given: Any = limit
    entries = [given] if numbers.ndim == 0 else given
    for entry, number in zip(entries, numbers.ravel(), strict=True):
        if not np.isfinite(number) and not _is_left_out(entry):
            raise ValueError(f"{name} must be finite, or None for no limit, got {limit!r}.")

    own_names = row_names(limit)
    if own_names is not None and channel_names is not None:
        return numbers[match_channels(own_names, channel_names, name)]
    return np.full(channels, numbers)


def _is_left_out(entry: object) -> bool:
    return entry is None or entry is pd.NA or np.ma.is_masked(entry)
