"""`cell` on edges as the back ends store them: flat tuples of numbers, which may be split by level.

Multiplying every increment by z multiplies level m of the kernel by z^m. So with a `depth`, each derivative of k is a
polynomial in z, and the n-th has the levels n to `depth`. A side edge is the numbers of its corner, one for each level,
and then as many as a top edge has. The two edges' lengths therefore tell the order and the depth.

A gradient's level m is its coefficient of z^-m. Multiplying by `a z` then lowers its levels, as the adjoint must.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache, reduce
from math import factorial
from operator import add
from typing import NamedTuple

from gpsig.solvers import cell
from gpsig.solvers.cell import Edge, Value

# The sign of a level's power of z.
_VALUES = 1
_GRADIENTS = -1


class _Graded:
    """A polynomial in z, for `cell` to work on. `find` works out the coefficient of one of its `powers`.

    That happens only when the coefficient is read. So no level past the depth costs an instruction, and neither does
    one that is known to be 0.
    """

    def __init__(self, powers: frozenset[int], find: Callable[[int], Value]) -> None:
        self.powers = powers
        self._find = find
        self._found: dict[int, Value] = {}

    @classmethod
    def of(cls, coefficients: Mapping[int, Value]) -> _Graded:
        return cls(frozenset(coefficients), coefficients.__getitem__)

    def __getitem__(self, power: int) -> Value:
        if power not in self._found:
            self._found[power] = self._find(power)
        return self._found[power]

    def __add__(self, other: _Graded | int) -> _Graded:
        """The only plain number that `cell` adds is 0."""
        if not isinstance(other, _Graded):
            return self

        def find(power: int) -> Value:
            return reduce(add, [term[power] for term in (self, other) if power in term.powers])

        return _Graded(self.powers | other.powers, find)

    __radd__ = __add__

    def __sub__(self, other: _Graded) -> _Graded:
        """For an `other` with no power that this lacks, among those that are read."""
        return _Graded(self.powers, lambda power: self[power] - other[power] if power in other.powers else self[power])

    def __mul__(self, other: _Graded | float) -> _Graded:
        if not isinstance(other, _Graded):
            return self if other == 1 else _Graded(self.powers, lambda power: self[power] * other)

        def find(power: int) -> Value:
            return reduce(
                add, [self[own] * other[power - own] for own in sorted(self.powers) if power - own in other.powers]
            )

        return _Graded(frozenset(own + theirs for own in self.powers for theirs in other.powers), find)


class Slot(NamedTuple):
    """What one of an edge's numbers is."""

    derivative: int
    level: int  # 0 if the levels are summed


Slots = tuple[Slot, ...]


@cache
def side_slots(order: int, depth: int | None) -> Slots:
    """The numbers of a side edge, in their sequence. `order` is at most `depth`."""
    if depth is None:
        return tuple(Slot(derivative, 0) for derivative in range(order + 1))
    return tuple(Slot(derivative, level) for derivative in range(order + 1) for level in range(derivative, depth + 1))


@cache
def top_slots(order: int, depth: int | None) -> Slots:
    return tuple(slot for slot in side_slots(order, depth) if slot.derivative > 0)


def advance(a: Value, top: Edge, side: Edge) -> tuple[Edge, Edge]:
    """`cell.advance`."""
    if _is_summed(top, side):
        return cell.advance(a, top, side)
    tops, sides = _slots(len(top), len(side))
    below, right = cell.advance(_Graded.of({1: a}), _graded(top, tops), _graded(side, sides))
    return _flat(below, tops), _flat(right, sides)


def recover(a: Value, top: Edge, right: Edge) -> Edge:
    """`cell.recover`."""
    if _is_summed(top, right):
        return cell.recover(a, top, right)
    tops, sides = _slots(len(top), len(right))
    return _flat(cell.recover(_Graded.of({1: a}), _graded(top, tops), _graded(right, sides)), sides)


def retreat(a: Value, top: Edge, side: Edge, d_below: Edge, d_right: Edge) -> tuple[Value, Edge, Edge]:
    """`cell.retreat`."""
    if _is_summed(top, side):
        return cell.retreat(a, top, side, d_below, d_right)
    tops, sides = _slots(len(top), len(side))
    entering = (_graded(top, tops), _graded(side, sides))
    d_leaving = (_graded(d_below, tops, _GRADIENTS), _graded(d_right, sides, _GRADIENTS))
    d_a, d_top, d_side = cell.retreat(_Graded.of({1: a}), *entering, *d_leaving)
    return d_a[_GRADIENTS], _flat(d_top, tops, _GRADIENTS), _flat(d_side, sides, _GRADIENTS)


def far_end(side: Edge, count: int) -> Edge:
    """k at the lower end of a side edge, whose corner has `count` numbers."""
    totals = list(side[:count])
    _, slots = _slots(len(side) - count, len(side))
    for (derivative, level), number in zip(slots[count:], side[count:], strict=True):
        totals[level] = totals[level] + number * (1 / factorial(derivative))
    return tuple(totals)


def far_end_back(d_values: Edge, d_side: Edge) -> Edge:
    """`d_side` plus the gradient that `far_end` hands back."""
    _, slots = _slots(len(d_side) - len(d_values), len(d_side))
    return tuple(
        d + d_values[level] * (1 / factorial(derivative)) for (derivative, level), d in zip(slots, d_side, strict=True)
    )


def _is_summed(top: Edge, side: Edge) -> bool:
    return len(side) == len(top) + 1


@cache
def _slots(top_size: int, side_size: int) -> tuple[Slots, Slots]:
    """Those of a top edge and of a side edge with so many numbers."""
    depth = (side_size - top_size - 1) or None
    order = next(order for order in range(1, top_size + 1) if len(top_slots(order, depth)) == top_size)
    return top_slots(order, depth), side_slots(order, depth)


def _graded(edge: Edge, slots: Slots, sign: int = _VALUES) -> list[_Graded]:
    by_derivative: dict[int, dict[int, Value]] = {}
    for (derivative, level), number in zip(slots, edge, strict=True):
        by_derivative.setdefault(derivative, {})[sign * level] = number
    return [_Graded.of(coefficients) for coefficients in by_derivative.values()]


def _flat(edge: Edge, slots: Slots, sign: int = _VALUES) -> Edge:
    first = slots[0].derivative
    return tuple(edge[derivative - first][sign * level] for derivative, level in slots)
