"""The choices that hold for a whole trial, beside its path.

Each value is kept as one number, its code: the value itself or, for a category, its position. A unit code runs from 0
to 1 over a setting's range, and is still the position for a category.
"""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from gpsig.bo.limits import TOLERANCE
from gpsig.bo.reading.records import RecordsLike, read_records, refuse_unknown
from gpsig.data.ids import NO_IDS, Ids
from gpsig.runtime.options import check_number

# A (low, high) or (low, high, "log") tuple for real numbers, a range of integers, or a list of categories.
SettingArgument: TypeAlias = tuple[float, float] | tuple[float, float, str] | range | Sequence[Hashable]

CSV_ROUNDING = 1e-14  # relative: pandas does not always read back the last digit that it wrote
MOST_LEVELS_HELD = 10  # a climb leaves a setting with so few values as it is, and treats one with more as continuous


@dataclass(frozen=True)
class Setting:
    """One setting, as the range of its codes.

    Attributes:
        argument: As the user gave it.
        low: The least code.
        high: The greatest.
        step: The distance between two codes, or 0 if the setting is continuous.
        is_log: Whether its unit code follows its logarithm.
    """

    argument: SettingArgument
    low: float
    high: float
    step: float
    is_log: bool = False

    @property
    def is_category(self) -> bool:
        return isinstance(self.argument, list)

    @property
    def levels(self) -> float:
        """How many values it has."""
        return (self.high - self.low) / self.step + 1 if self.step else math.inf

    def code(self, name: str, value: Any, owner: str) -> float:
        """The code of a value. A number may be out of range, but a category must be known.

        A CSV file loses a label's type, so a value also stands for the one category that a file could turn into it.
        Errors put `owner`, such as " of path 3", after the name.
        """
        subject = f"The setting {name!r}{owner}"
        if not self.is_category:
            return check_number(subject, value, above=0 if self.is_log else None)
        categories = list(self.argument)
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

    def value(self, code: float) -> Any:
        """Undo `code`."""
        if self.is_category:
            return self.argument[int(code)]
        return int(code) if self.step and code.is_integer() else code


class Settings:
    """A space's settings, in their order. Arrays of codes are `(..., len(settings))`."""

    def __init__(self, arguments: Mapping[str, SettingArgument] | None) -> None:
        arguments = {} if arguments is None else arguments
        if not isinstance(arguments, Mapping) or not all(isinstance(name, str) for name in arguments):
            raise ValueError(f'settings must be a dict with text keys, like {{"dose": (0, 1)}}, got {arguments!r}.')
        self._settings = {name: _read_setting(name, argument) for name, argument in arguments.items()}
        self.names = list(arguments)
        self.is_category = np.array([setting.is_category for setting in self], dtype=bool)
        self.is_held = self.is_category | (np.array([setting.levels for setting in self]) <= MOST_LEVELS_HELD)
        self.low = np.array([setting.low for setting in self], dtype=float)
        self.high = np.array([setting.high for setting in self], dtype=float)
        self._step = np.array([setting.step for setting in self], dtype=float)
        self.is_log = np.array([setting.is_log for setting in self], dtype=bool)
        self.numeric_names = [name for name, setting in self._settings.items() if not setting.is_category]
        # These two are logarithms for a setting on that scale.
        self.origin = self._on_scale(self.low)
        self.width = np.where(self.is_category | (self.high == self.low), 1, self._on_scale(self.high) - self.origin)

    def __iter__(self) -> Iterator[Setting]:
        return iter(self._settings.values())

    def __len__(self) -> int:
        return len(self._settings)

    def arguments(self) -> dict[str, SettingArgument]:
        """What makes these settings again."""
        return {name: setting.argument for name, setting in self._settings.items()}

    def read(self, data: RecordsLike | None, count: int, ids: Ids = NO_IDS, *, allow_missing: bool = False) -> NDArray:
        """The codes of `count` trials. One dict holds for them all. With `allow_missing`, an absent one is NaN."""
        records = read_records(data, self.names, ids, "settings", count=count)
        codes = np.full((count, len(self)), np.nan)
        for row, record in enumerate(records):
            refuse_unknown(list(record), self.names, "setting", "Name each in PathSpace(settings=...).")
            for column, (name, setting) in enumerate(self._settings.items()):
                if name in record:
                    codes[row, column] = setting.code(name, record[name], ids.of_path(row, count))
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
        return {name: self._settings[name].value(code) for name, code in zip(self.names, codes.tolist(), strict=True)}

    def breach(self, codes: NDArray) -> str | None:
        """The first of one trial's settings that is not allowed, in words, or None if all are. A NaN passes."""
        is_outside = self.distances(codes, self.from_unit(self.to_unit(codes))) > TOLERANCE
        if not is_outside.any():
            return None
        column = is_outside.argmax()
        name = self.names[column]
        return f"the setting {name!r} must be in {self._settings[name].argument}, but is {codes[column]:g}"

    def distances(self, codes: NDArray, others: NDArray) -> NDArray:
        """Setting by setting, as parts of their ranges. Two categories are at least 1 apart."""
        return np.abs(self.to_unit(codes) - self.to_unit(others))

    def to_unit(self, codes: NDArray) -> NDArray:
        return (self._on_scale(codes) - self.origin) / self.width

    def from_unit(self, unit_codes: NDArray) -> NDArray:
        """The nearest allowed codes."""
        above_low = unit_codes * self.width
        steps = np.rint(above_low / np.where(self._step > 0, self._step, 1))
        scaled = self.origin + np.where(self._step > 0, steps * self._step, above_low)
        return np.exp(scaled, out=scaled, where=self.is_log).clip(self.low, self.high)

    def spread(self, draws: NDArray) -> NDArray:
        """Unit codes from draws that are uniform in [0, 1). Each value of a setting is as likely as any other."""
        step = self._step / self.width
        return self.to_unit(self.from_unit(draws * (self.to_unit(self.high) + step) - step / 2))

    def _on_scale(self, codes: NDArray) -> NDArray:
        return np.log(codes, out=np.array(codes, dtype=float), where=self.is_log)


def _read_setting(name: str, argument: Any) -> Setting:
    if isinstance(argument, range) and len(argument) > 0:
        low, high = sorted([argument[0], argument[-1]])
        return Setting(argument, low, high, abs(argument.step))
    is_pair = isinstance(argument, tuple) and len(argument) >= 2 and argument[2:] in ((), ("log",))
    if is_pair and not any(isinstance(end, str | bool) for end in argument[:2]):
        is_log = len(argument) == 3
        least = check_number(f"The low end of the setting {name!r}", argument[0], above=0 if is_log else None)
        most = check_number(f"The high end of the setting {name!r}", argument[1], least=least)
        return Setting((least, most, *argument[2:]), least, most, 0, is_log)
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
    return Setting(list(argument), 0, len(argument) - 1, 1)


def _are_alike_in_a_file(category: Any, value: Any) -> bool:
    """Whether a category that is written to a CSV file may be read back as this value."""
    if isinstance(category, str) and isinstance(value, str):
        return category.strip() == value.strip()
    try:
        return math.isclose(float(str(category)), float(str(value)), rel_tol=CSV_ROUNDING)
    except ValueError:
        return str(category).lower() == str(value).strip().lower()  # "true" and "TRUE" are both read as True
