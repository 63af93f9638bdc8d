"""Each profile's value, its slope and, if it has a shape, its derivative in that.

The slope is twice the derivative in the squared distance s, which is the factor on x - y in the gradient of x.
"""

# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl

from gpsig.solvers import table
from gpsig.solvers.gpu.tuples import load
from gpsig.solvers.tile import Profile

INNER = tl.constexpr(int(Profile.INNER))
_GAUSSIAN = tl.constexpr(int(Profile.GAUSSIAN))
_RATIONAL = tl.constexpr(int(Profile.RATIONAL))
_MATERN_12 = tl.constexpr(int(Profile.MATERN_12))
_MATERN_32 = tl.constexpr(int(Profile.MATERN_32))
_TABLE = tl.constexpr(int(Profile.TABLE))

_PIECE_BITS = tl.constexpr(table.PIECE_BITS)
_FIRST_OCTAVE = tl.constexpr(table.FIRST_OCTAVE)
_TERMS = tl.constexpr(table.TERMS)
_PLANE = tl.constexpr(table.PIECES * table.TERMS)
_TABLE_SIZE = tl.constexpr(table.PLANES * table.PIECES * table.TERMS)
_SMALLEST = tl.constexpr(table.SMALLEST)
_LARGEST = tl.constexpr(table.LARGEST)
_LARGEST_64 = tl.constexpr(torch.finfo(torch.float64).max)
_LARGEST_32 = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def profile(kind: tl.constexpr, s: tl.tensor, shape: tl.tensor, choice: tl.tensor, tables: tl.tensor) -> tl.tuple:
    if kind == INNER:
        result = (s, tl.full(s.shape, 1, s.dtype))
    elif kind == _GAUSSIAN:
        value = tl.exp(-s)
        result = (value, value * -2)
    elif kind == _RATIONAL:
        largest = tl.full((), _LARGEST_64 if s.dtype == tl.float64 else _LARGEST_32, s.dtype)
        s = tl.where(s > largest, largest, s)  # an infinite distance would give NaN below
        rounded = 1 + s
        inverse = 1 / rounded
        logarithm = tl.log(rounded) + (s - (rounded - 1)) * inverse  # log1p, which matters for a large shape
        value = tl.exp(-shape * logarithm)
        result = (value, shape * value * inverse * -2, -value * logarithm)
    elif kind == _TABLE:
        result = _tabulated(s, tables + choice.to(tl.int64) * _TABLE_SIZE)
    else:
        r = tl.sqrt(s)
        decay = tl.exp(-r)
        if kind == _MATERN_12:
            result = (decay, tl.where(r > 0, -decay, 0) / tl.where(r > 0, r, 1))
        elif kind == _MATERN_32:
            result = ((1 + r) * decay, -decay)
        else:
            result = ((1 + r + s * (1 / 3)) * decay, (1 + r) * decay * (-1 / 3))
    return result


@triton.jit
def _tabulated(s: tl.tensor, planes: tl.tensor) -> tl.tuple:
    wide: tl.constexpr = s.dtype == tl.float64
    fraction: tl.constexpr = 52 if wide else 23
    first_exponent: tl.constexpr = (1023 if wide else 127) + _FIRST_OCTAVE
    smallest = tl.full((), _SMALLEST if wide else 1e-36, s.dtype)
    largest = tl.full((), _LARGEST, s.dtype)
    inside = tl.where(s > smallest, tl.where(s < largest, s, largest), smallest)  # even a NaN stays in the table
    bits = inside.to(tl.int64 if wide else tl.int32, bitcast=True)
    leading = bits >> (fraction - _PIECE_BITS)
    u = (bits - (leading << (fraction - _PIECE_BITS))).to(s.dtype) * 2.0 ** (_PIECE_BITS - fraction) - 0.5
    piece = planes + (leading - first_exponent * 2**_PIECE_BITS) * _TERMS
    return (
        tl.where(s < smallest, 1, _polynomial(piece, u)),
        tl.where(s < smallest, 0, 2 * _polynomial(piece + _PLANE, u) / inside),
        tl.where(s < smallest, 0, _polynomial(piece + 2 * _PLANE, u)),
    )


@triton.jit
def _polynomial(coefficients: tl.tensor, u: tl.tensor) -> tl.tensor:
    terms = load(coefficients, _TERMS, 1)
    total = terms[_TERMS - 1]
    for term in tl.static_range(2, _TERMS + 1):
        total = total * u + terms[_TERMS - term]
    return total
