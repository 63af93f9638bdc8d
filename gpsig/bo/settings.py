"""The choices that hold for a whole trial, beside its path.

Each value is kept as one number, its code: the value itself or, for a category, its position. A unit code runs from 0
to 1 over a setting's range, and is still the position for a category.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.bo.limits import TOLERANCE
from gpsig.bo.tables import RecordsLike, read_records, refuse_unknown
from gpsig.data.ids import NO_IDS, Ids
from gpsig.runtime.options import check_number

# A (low, high) or (low, high, "log") tuple for real numbers, a range of integers, or a list of categories.
SettingArgument: TypeAlias = tuple[float, float] | tuple[float, float, str] | range | Sequence[Hashable]

CSV_ROUNDING = 1e-14  # relative: pandas does not always read back the last digit that it wrote
MOST_LEVELS_HELD = 10  # a climb leaves a setting with so few values as it is, and treats one with more as continuous


class SettingCodes:
    """A space's settings, in their order. Arrays of codes are `(..., len(settings))`."""

    def __init__(self, arguments: Mapping[str, SettingArgument] | None) -> None:
        arguments = {} if arguments is None else arguments
        if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
            raise ValueError(f'settings must be a dict with text keys, like {{"dose": (0, 1)}}, got {arguments!r}.')
        self.arguments = {name: _read_setting(name, argument) for name, argument in arguments.items()}
        self.names = list(arguments)
        self.is_category = np.array([isinstance(own, list) for own in self.arguments.values()], dtype=bool)
        self.is_log = np.array([isinstance(own, tuple) and "log" in own for own in self.arguments.values()], dtype=bool)
        ranges = np.array([_range_of_codes(own) for own in self.arguments.values()], dtype=float)
        self.low, self.high, self.step = ranges.reshape(-1, 3).T
        has_few_levels = (self.step > 0) & (self.high - self.low < MOST_LEVELS_HELD * self.step)
        self.is_held = self.is_category | has_few_levels
        self.numeric_names = [name for name, own in self.arguments.items() if not isinstance(own, list)]
        # These two are logarithms for a setting on that scale.
        self.origin = self._on_scale(self.low)
        self.width = np.where(self.is_category | (self.high == self.low), 1, self._on_scale(self.high) - self.origin)

    def __len__(self) -> int:
        return len(self.names)

    def read(self, data: RecordsLike | None, count: int, ids: Ids = NO_IDS, *, allow_missing: bool = False) -> NDArray:
        """The codes of `count` trials. One dict holds for them all. With `allow_missing`, an absent one is NaN."""
        records = read_records(data, self.names, ids, "settings", count=count)
        codes = np.full((count, len(self)), np.nan)
        for row, record in enumerate(records):
            refuse_unknown(list(record), self.names, "setting", "Name each in PathSpace(settings=...).")
            for column, name in enumerate(self.names):
                if name not in record:
                    continue
                subject = f"The setting {name!r}{ids.of_path(row, count)}"
                if self.is_category[column]:
                    codes[row, column] = _position(name, self.arguments[name], record[name], subject)
                else:  # a number may be out of range
                    codes[row, column] = check_number(subject, record[name], above=0 if self.is_log[column] else None)
        if not allow_missing:
            self.refuse_missing(codes, ids)
        return codes

    def refuse_missing(self, codes: NDArray, ids: Ids) -> None:
        """Raise if a trial lacks a setting."""
        if np.isnan(codes).any():
            row, column = np.argwhere(np.isnan(codes))[0].tolist()
            raise ValueError(
                f"Path {ids.name(row)} has no value for the setting {self.names[column]!r}. Pass settings=."
            )

    def values(self, codes: NDArray) -> dict[str, Any]:
        """One trial's settings by name."""
        values = {}
        for (name, argument), code in zip(self.arguments.items(), codes.tolist(), strict=True):
            if isinstance(argument, list):
                values[name] = argument[int(code)]
            else:
                values[name] = int(code) if isinstance(argument, range) and code.is_integer() else code
        return values

    def breach(self, codes: NDArray) -> str | None:
        """The first of one trial's settings that is not allowed, in words, or None if all are. A NaN passes."""
        is_outside = self.distances(codes, self.from_unit(self.to_unit(codes))) > TOLERANCE
        if not is_outside.any():
            return None
        column = is_outside.argmax()
        name = self.names[column]
        return f"the setting {name!r} must be in {self.arguments[name]}, but is {codes[column]:g}"

    def distances(self, codes: NDArray, others: NDArray) -> NDArray:
        """Setting by setting, as parts of their ranges. Two categories are at least 1 apart."""
        return np.abs(self.to_unit(codes) - self.to_unit(others))

    def to_unit(self, codes: NDArray) -> NDArray:
        return (self._on_scale(codes) - self.origin) / self.width

    def from_unit(self, unit_codes: NDArray) -> NDArray:
        """The nearest allowed codes."""
        above_low = unit_codes * self.width
        steps = np.rint(above_low / np.where(self.step > 0, self.step, 1))
        scaled = self.origin + np.where(self.step > 0, steps * self.step, above_low)
        return np.exp(scaled, out=scaled, where=self.is_log).clip(self.low, self.high)

    def spread(self, draws: NDArray) -> NDArray:
        """Unit codes from draws that are uniform in [0, 1). Each value of a setting is as likely as any other."""
        step = self.step / self.width
        return self.to_unit(self.from_unit(draws * (self.to_unit(self.high) + step) - step / 2))

    def _on_scale(self, codes: NDArray) -> NDArray:
        return np.log(codes, out=np.array(codes, dtype=float), where=self.is_log)


def _read_setting(name: str, argument: Any) -> Any:
    """The argument, checked: a range, a tuple that begins with two floats, or a new list of categories."""
    if isinstance(argument, range) and len(argument) > 0:
        return argument
    is_pair = isinstance(argument, tuple) and len(argument) >= 2 and argument[2:] in ((), ("log",))
    if is_pair and not any(isinstance(end, str | bool) for end in argument[:2]):
        is_log = len(argument) == 3
        least = check_number(f"The low end of the setting {name!r}", argument[0], above=0 if is_log else None)
        most = check_number(f"The high end of the setting {name!r}", argument[1], least=least)
        return (least, most, *argument[2:])
    if not isinstance(argument, list) or len(argument) == 0:
        raise ValueError(
            f"The setting {name!r} must be a (low, high) or (low, high, 'log') tuple for a real number, a range for an "
            f"integer, or a list of categories, and not empty. Got {argument!r}."
        )
    are_labels = all(isinstance(choice, Hashable) and pd.isna(choice) is False and choice != "" for choice in argument)
    if not are_labels or len(set(argument)) < len(argument):
        raise ValueError(
            f"The categories of {name!r} must be distinct labels, with none missing or empty, got {argument!r}."
        )
    texts = [choice for choice in argument if isinstance(choice, str)]
    others = [choice for choice in argument if not isinstance(choice, str)]
    for text, other in product(texts, others):
        if _are_alike_in_a_file(text, other):
            raise ValueError(f"A CSV file would confuse the categories {text!r} and {other!r} of {name!r}. Rename one.")
    return list(argument)


def _range_of_codes(argument: Any) -> tuple[float, float, float]:
    """The least code, the greatest, and the step between two, which is 0 for a real number."""
    if isinstance(argument, tuple):
        return argument[0], argument[1], 0
    codes = argument if isinstance(argument, range) else range(len(argument))
    low, high = sorted([codes[0], codes[-1]])
    return low, high, abs(codes.step)


def _position(name: str, categories: list[Hashable], value: Any, subject: str) -> int:
    """A CSV file loses a label's type, so a value also stands for the one category that a file could turn into it."""
    if isinstance(value, Hashable):
        positions = {category: position for position, category in enumerate(categories)}
        if value in positions:
            return positions[value]
        alike = [position for category, position in positions.items() if _are_alike_in_a_file(category, value)]
        if len(alike) == 1:
            return alike[0]
    complaint = f"{subject} must be one of {categories}, got {value!r}."
    if not isinstance(value, str):
        options = f"dtype={{{name!r}: str}}, keep_default_na=False, na_values=['']"
        complaint += f" To keep a CSV file's labels as they are, use pd.read_csv(file, {options})."
    raise ValueError(complaint)


def _are_alike_in_a_file(category: Any, value: Any) -> bool:
    """Whether a category that is written to a CSV file may be read back as this value."""
    if isinstance(category, str) and isinstance(value, str):
        return category.strip() == value.strip()
    try:
        return math.isclose(float(str(category)), float(str(value)), rel_tol=CSV_ROUNDING)
    except ValueError:
        return str(category).lower() == str(value).strip().lower()  # "true" and "TRUE" are both read as True
