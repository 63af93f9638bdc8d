"""The kernels' straight-line arithmetic, as plain Python that Triton runs while it compiles.

That is how `cell`, which the CPU back end compiles too, gets into the kernels. A column of a strip has
an increment `a` and a side edge for each row, and a value of the static kernel for each row of points.
"""

import hashlib
import math
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import triton.language as tl

from gpsig.solvers import cell, edges
from gpsig.solvers.cell import Edge, Value

Terms = tuple[tuple[int, ...], ...]

# Triton's cache sees only jitted functions, and would miss edits to the plain Python that they inline.
_SOURCES = (cell.__file__, edges.__file__, __file__)
SOURCE_DIGEST = hashlib.sha256(b"".join(Path(source).read_bytes() for source in _SOURCES)).hexdigest()[:12]


class _Number:
    """A Triton tensor with operators that work outside a jitted function."""

    def __init__(self, tensor: tl.tensor, semantic: Any) -> None:
        self.tensor = tensor
        self.semantic = semantic

    def _apply(self, operation: Callable[..., tl.tensor], other: Any) -> "_Number":
        other = other.tensor if isinstance(other, _Number) else other  # a Python float takes this tensor's precision
        return _Number(operation(self.tensor, other, _semantic=self.semantic), self.semantic)

    def __add__(self, other: Any) -> "_Number":
        return self._apply(tl.add, other)

    def __sub__(self, other: Any) -> "_Number":
        return self._apply(tl.sub, other)

    def __mul__(self, other: Any) -> "_Number":
        return self if other == 1 else self._apply(tl.mul, other)

    def __radd__(self, other: float) -> "_Number":
        return self if other == 0 else self + other

    __rmul__ = __mul__


def _inlined(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let jitted code call `function` as it calls the functions of `triton.language`."""

    def call(*arguments: Any, _semantic: Any = None) -> Any:
        def enter(value: Any) -> Any:
            if isinstance(value, tuple | list | tl.tuple):
                return tuple(map(enter, value))
            if isinstance(value, tl.constexpr):
                return enter(value.value)
            return _Number(value, _semantic) if isinstance(value, tl.tensor) else value

        def leave(value: Any) -> Any:
            if isinstance(value, _Number):
                return value.tensor
            return tl.tuple([leave(part) for part in value])

        return leave(function(*enter(arguments)))

    call.__triton_builtin__ = True  # type: ignore[attr-defined]
    return call


@_inlined
def descend(a: Edge, top: Edge, sides: list[Edge]) -> tuple[Edge, list[Edge]]:
    """The edges that leave a column of cells below and on the right."""
    rights = []
    for increment, side in zip(a, sides, strict=True):
        top, right = edges.advance(increment, top, side)
        rights.append(right)
    return top, rights


@_inlined
def ascend(a: Edge, top: Edge, sides: list[Edge], d_top: Edge, d_rights: list[Edge]) -> tuple[Edge, Edge, list[Edge]]:
    """The gradients of `descend`'s arguments, from those of its results."""
    tops = [top]
    d_a = list(a)
    d_sides = list(d_rights)
    for increment, side in zip(a[:-1], sides[:-1], strict=True):
        tops.append(edges.advance(increment, tops[-1], side)[0])
    for row in reversed(range(len(a))):
        d_a[row], d_top, d_sides[row] = edges.retreat(a[row], tops[row], sides[row], d_top, d_rights[row])
    return d_a, d_top, d_sides


advance = _inlined(edges.advance)
recover = _inlined(edges.recover)
retreat = _inlined(edges.retreat)
far_end = _inlined(edges.far_end)
far_end_back = _inlined(edges.far_end_back)


@_inlined
def sum_of_squares(sides: list[Edge]) -> Value:
    return sum(number * number for side in sides for number in side)


@_inlined
def increments(old: Edge, new: Edge) -> Edge:
    """The double differences between two columns."""
    return [below - above for above, below in pairwise(right - left for left, right in zip(old, new, strict=True))]


@_inlined
def increments_back(d_left: Edge, d_right: Edge) -> Edge:
    """The gradient of a column of points, from those of the increments on either side of it."""
    across = [right - left for left, right in zip(d_left, d_right, strict=True)]
    return [across[0], *(below - above for above, below in pairwise(across)), across[-1] * -1]


@_inlined
def repeat(value: Value, count: int) -> Edge:
    return [value] * count


@_inlined
def plus(first: Edge, second: Edge) -> Edge:
    return [u + v for u, v in zip(first, second, strict=True)]


@_inlined
def minus(first: Edge, second: Edge) -> Edge:
    return [u - v for u, v in zip(first, second, strict=True)]


@_inlined
def times(first: Edge, second: Edge, factor: Value) -> Edge:
    return [u * v * factor for u, v in zip(first, second, strict=True)]


@_inlined
def compare(inner: bool, totals: Edge, xs: list[Edge], y: Edge) -> Edge:
    """Add some features to each row's inner product, or squared distance, with `y`."""

    def term(u: Value, v: Value) -> Value:
        if inner:
            return u * v
        difference = u - v
        return difference * difference

    return [sum(map(term, x, y), total) for total, x in zip(totals, xs, strict=True)]


@_inlined
def compare_back(inner: bool, pulls: Edge, xs: list[Edge], y: Edge, d_xs: list[Edge], d_y: Edge) -> tuple[Any, Edge]:
    """Add `compare`'s gradients to `d_xs` and `d_y`. For a distance, `pulls` are twice the totals' gradients."""
    rows = [list(d_x) for d_x in d_xs]
    column = list(d_y)
    for pull, x, row in zip(pulls, xs, rows, strict=True):
        for c, (u, v) in enumerate(zip(x, y, strict=True)):
            if inner:
                row[c] = row[c] + pull * v
                column[c] = column[c] + pull * u
            else:
                d_difference = pull * (u - v)
                row[c] = row[c] + d_difference
                column[c] = column[c] - d_difference
    return rows, column


@_inlined
def combine(terms: Terms, parameters: Edge, leaves: list[list[Edge]]) -> Edge:
    """The lift in each row. `leaves[leaf][row]` is a profile's value, its slope and its derivative in its shape."""
    return [
        sum(math.prod((row[leaf][0] for leaf in term), start=parameters[t]) for t, term in enumerate(terms))
        for row in zip(*leaves, strict=True)
    ]


@_inlined
def combine_back(
    terms: Terms, parameters: Edge, leaves: list[list[Edge]], d_kappa: Edge, d_parameters: Edge
) -> tuple[Edge, Edge]:
    """Each leaf's pulls for `compare_back`, end to end, and `d_parameters` with this column added."""
    totals = list(d_parameters)
    pulls = []
    for d, row in zip(d_kappa, zip(*leaves, strict=True), strict=True):
        d_leaves: list[Value] = [0] * len(leaves)
        for t, term in enumerate(terms):
            factors = [row[leaf][0] for leaf in term]
            totals[t] += math.prod(factors, start=d)
            for k, leaf in enumerate(term):
                d_leaves[leaf] += math.prod(factors[:k] + factors[k + 1 :], start=d * parameters[t])
        for leaf, (_, _, *shape_slope) in enumerate(row):
            if shape_slope:
                totals[len(terms) + 2 * leaf] += d_leaves[leaf] * shape_slope[0]
        pulls.append([d_leaf * slope for d_leaf, (_, slope, *_) in zip(d_leaves, row, strict=True)])
    return [pull for leaf in zip(*pulls, strict=True) for pull in leaf], totals
