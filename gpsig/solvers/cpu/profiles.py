"""Each profile on vectors: its value, minus its derivative in s, and its derivative in its shape."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from gpsig.solvers import table
from gpsig.solvers.cpu.lanes import INT32, INT64, Memory, Vector, lanewise, shuffle

# Each by the bits in a float.
_FRACTION_BITS = {64: 52, 32: 23}
_TINY = {64: 1e-300, 32: 1e-36}  # a smaller s counts as 0, since dividing by it could overflow
_LARGEST_DECAY = {64: 700, 32: 85}  # exp(-x) is a normal number up to here
_EXP_DEGREE = {64: 10, 32: 5}
_LOG_TERMS = {64: 10, 32: 5}

_TAYLOR_TERMS = 20  # of 2^r, far more than a float64 can tell
_FIRST_OCTAVE_END = 0.4  # just under √2 - 1, so that 1 + s needs no scaling below it


def _bits_of(number: float, bits: int) -> int:
    return int.from_bytes(struct.pack("<d" if bits == 64 else "<f", number), "little")


def _horner(x: Vector, coefficients: Sequence[Any]) -> Vector:
    total = x.new(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _power_of_two_series(degree: int) -> list[float]:
    """2^r on [-1/2, 1/2]: a long Taylor series cut short in Chebyshev's basis, which needs fewer terms."""
    taylor = np.polynomial.Polynomial([math.log(2) ** n / math.factorial(n) for n in range(1, _TAYLOR_TERMS)])
    short = taylor.convert(domain=[-0.5, 0.5], kind=np.polynomial.Chebyshev).truncate(degree)
    return [1.0, *map(float, short.convert(kind=np.polynomial.Polynomial).coef)]


def _decay(x: Vector) -> Vector:
    """exp(-x) for x >= 0, exactly 1 at 0. Far out it is exactly 0, since gradients multiply it by huge distances."""
    fraction_bits = _FRACTION_BITS[x.bits]
    # exp(-x) = 2^exponent = 2^remainder 2^integer.
    exponent = x * (-1 / math.log(2))
    rounder = 1.5 * 2.0**fraction_bits  # adding it leaves the nearest integer in the low bits
    shifted = exponent + rounder
    remainder = exponent - (shifted - rounder)
    series = _horner(remainder, _power_of_two_series(_EXP_DEGREE[x.bits]))
    # Adding the integer to a float's exponent bits multiplies it by 2^integer.
    decay = series.on_bits("add", shifted.on_bits("shl", fraction_bits))
    return x.where(">", _LARGEST_DECAY[x.bits], 0, decay)


def _log1p(s: Vector) -> Vector:
    """log(1 + s) for s >= 0."""
    fraction_bits = _FRACTION_BITS[s.bits]
    # u = 2^e m, with m in [√½, √2), and log m = 2 atanh((m - 1) / (m + 1)).
    u = s + 1
    e = u.on_bits("sub", _bits_of(math.sqrt(0.5), s.bits)).on_bits("lshr", fraction_bits)
    m = u.on_bits("sub", e.on_bits("shl", fraction_bits))
    octaves = e.on_bits("or_", _bits_of(2.0**fraction_bits, s.bits)) - 2.0**fraction_bits  # the integer e as a float
    # Where e is 0, s is m - 1 before rounding.
    ratio = s.where("<", _FIRST_OCTAVE_END, s, m - 1) / (m + 1)
    series = _horner(ratio * ratio, [2 / (2 * n + 1) for n in range(_LOG_TERMS[s.bits])])
    return octaves * math.log(2) + ratio * series


@lanewise
def gaussian(s: Vector) -> Vector:
    """Minus its derivative is the value itself."""
    return _decay(s)


@lanewise
def rational(s: Vector, shape: Vector) -> tuple[Vector, Vector, Vector]:
    logarithm = _log1p(s)
    value = _decay(shape * logarithm)
    return value, shape * value / (s + 1), value * logarithm * -1


@lanewise
def matern_12(s: Vector) -> tuple[Vector, Vector]:
    r = s.call("sqrt")
    value = _decay(r)
    return value, s.where(">", _TINY[s.bits], value / (r + r), 0)


@lanewise
def matern_32(s: Vector) -> tuple[Vector, Vector]:
    r = s.call("sqrt")
    decay = _decay(r)
    return decay * r + decay, decay * 0.5


@lanewise
def matern_52(s: Vector) -> tuple[Vector, Vector]:
    r = s.call("sqrt")
    decay = _decay(r)
    return (s * (1 / 3) + (r + 1)) * decay, (r + 1) * decay * (1 / 6)


@lanewise
def tabulated(s: Vector, choice: Vector, tables: Memory) -> tuple[Vector, Vector, Vector]:
    """The profile in table number `choice`. See `table` for the layout."""
    builder = s.builder
    fraction_bits = _FRACTION_BITS[s.bits]
    bits_of_one = _bits_of(1, s.bits)
    smallest = max(table.SMALLEST, _TINY[s.bits])
    inside = s.where(">", smallest, s.where("<", table.LARGEST, s, table.LARGEST), smallest)  # even if s is NaN

    # The bits after those that name the piece, as the fraction of a float in [1, 2), give the position in it.
    low_bits = inside.on_bits("shl", table.PIECE_BITS).on_bits("and_", (1 << fraction_bits) - 1)
    u = low_bits.on_bits("or_", bits_of_one) - 1.5
    exponent_bias = bits_of_one >> fraction_bits
    first_piece = (exponent_bias + table.FIRST_OCTAVE) << table.PIECE_BITS
    piece = inside.on_bits("lshr", fraction_bits - table.PIECE_BITS).on_bits("sub", first_piece)

    integers = ir.VectorType(ir.IntType(s.bits), s.width)
    row_in_table = builder.bitcast(piece.value, integers)
    table_start = builder.fptosi((choice * (table.PLANES * table.PIECES)).value, integers)
    rows = builder.add(row_in_table, table_start)
    value, slope, d_shape = (_horner(u, _coefficients(s, tables, rows, plane)) for plane in range(table.PLANES))
    slope = slope / inside * -1
    return s.where("<", smallest, 1, value), s.where("<", smallest, 0, slope), s.where("<", smallest, 0, d_shape)


def _coefficients(like: Vector, tables: Memory, rows: ir.Value, plane: int) -> list[Vector]:
    """Each lane's row of the table, read whole and transposed: far faster than a gather for each term."""
    builder = like.builder
    width = like.width
    # A row is read in runs of as many terms as a vector holds.
    run_length = min(width, table.TERMS)
    runs_in_row = table.TERMS // run_length
    base = builder.bitcast(tables.value, ir.VectorType(like.value.type.element, run_length).as_pointer())
    base = builder.gep(base, [INT64(plane * table.PIECES * runs_in_row)])
    vectors = []
    for lane in range(width):
        first_run = builder.mul(builder.extract_element(rows, INT32(lane)), rows.type.element(runs_in_row))
        row = builder.gep(base, [first_run])
        vectors += [builder.load(builder.gep(row, [INT64(run)])) for run in range(runs_in_row)]
    if run_length < width:  # two rows fill a vector
        vectors = _shuffle_neighbours(builder, vectors, range(width))

    # Dealing the numbers into evens and odds, log2(TERMS) times over, leaves one term in each vector.
    for _ in range(table.TERMS.bit_length() - 1):
        evens = _shuffle_neighbours(builder, vectors, range(0, 2 * width, 2))
        odds = _shuffle_neighbours(builder, vectors, range(1, 2 * width, 2))
        vectors = evens + odds
    return [like.new(vector) for vector in vectors]


def _shuffle_neighbours(builder: ir.IRBuilder, vectors: list[ir.Value], picks: range) -> list[ir.Value]:
    neighbours = zip(vectors[::2], vectors[1::2], strict=True)
    return [shuffle(builder, first, second, list(picks)) for first, second in neighbours]
