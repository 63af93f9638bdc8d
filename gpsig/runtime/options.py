"""Checks of the options that users pass. Each error names the one option that is wrong."""

import math
import operator
from contextlib import suppress
from typing import SupportsFloat

import numpy as np


def check_integer(name: str, value: object, *, least: int, most: int | None = None) -> int:
    """`value` as an int, if it is an integer from `least` to `most`. Booleans and floats are refused."""
    with suppress(TypeError):
        integer = operator.index(value)  # type: ignore[arg-type]
        if not isinstance(value, bool) and integer >= least and (most is None or integer <= most):
            return integer
    allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise ValueError(f"{name} must be an integer {allowed}, got {value!r}.")


def check_number(
    name: str, value: object, *, above: float | None = None, least: float | None = None, most: float | None = None
) -> float:
    """`value` as a float, if it is finite and keeps to each bound that is given."""
    is_time = isinstance(value, np.timedelta64 | np.datetime64)  # these would give their ticks, in any unit
    number = float(value) if isinstance(value, SupportsFloat) and not is_time else math.nan
    if not math.isfinite(number):
        raise ValueError(f"{name} must be a finite number, got {value!r}.")
    bounds = [("above", above, operator.gt), ("at least", least, operator.ge), ("at most", most, operator.le)]
    given = [(words, bound, holds) for words, bound, holds in bounds if bound is not None]
    if not all(holds(number, bound) for _, bound, holds in given):
        allowed = " and ".join(f"{words} {bound:g}" for words, bound, _ in given)
        raise ValueError(f"{name} must be {allowed}, got {value!r}.")
    return number
