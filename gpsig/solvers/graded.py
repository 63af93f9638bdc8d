"""A number with a coefficient for each level of the signature, for `cell` to work on."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import reduce
from operator import add

from gpsig.solvers.cell import Value


class Graded:
    """A polynomial in z, which may have negative powers.

    A coefficient is worked out only when it is read. So no level past the depth costs an instruction, and neither does
    one that is known to be 0.

    Args:
        powers: Those whose coefficients may differ from 0.
        find: Works out the coefficient of one of them.
    """

    def __init__(self, powers: frozenset[int], find: Callable[[int], Value]) -> None:
        self.powers = powers
        self._find = find
        self._found: dict[int, Value] = {}

    @classmethod
    def of(cls, coefficients: Mapping[int, Value]) -> Graded:
        return cls(frozenset(coefficients), coefficients.__getitem__)

    def __getitem__(self, power: int) -> Value:
        if power not in self._found:
            self._found[power] = self._find(power)
        return self._found[power]

    def __add__(self, other: Graded | int) -> Graded:
        """The only plain number that `cell` adds is 0."""
        if not isinstance(other, Graded):
            return self

        def find(power: int) -> Value:
            return reduce(add, [term[power] for term in (self, other) if power in term.powers])

        return Graded(self.powers | other.powers, find)

    __radd__ = __add__

    def __sub__(self, other: Graded) -> Graded:
        """For an `other` with no power that this lacks, among those that are read."""
        return Graded(self.powers, lambda power: self[power] - other[power] if power in other.powers else self[power])

    def __mul__(self, other: Graded | float) -> Graded:
        if not isinstance(other, Graded):
            return self if other == 1 else Graded(self.powers, lambda power: self[power] * other)

        def find(power: int) -> Value:
            return reduce(
                add, [self[own] * other[power - own] for own in sorted(self.powers) if power - own in other.powers]
            )

        return Graded(frozenset(own + theirs for own in self.powers for theirs in other.powers), find)
