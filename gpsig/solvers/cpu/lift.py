"""The static kernel on a block's points, and the adjoint that carries its gradient back to them.

A profile gives its value, minus its derivative in s, and any derivative in its shape. A term is a row of
`Program.terms`, and a leaf's `settings` are its shape and its choice of table.
"""

import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from gpsig.runtime.compiling import helper, large_helper
from gpsig.solvers import table
from gpsig.solvers.cpu.lanes import INT32, INT64, Memory, Vector, as_scalars, fill, lanewise, one, shuffle, zero
from gpsig.solvers.cpu.layout import FEATURE_RUN, PATCH_COLUMNS, PATCH_ROWS, Buffers, CellBlock, Program, TileSizes
from gpsig.solvers.tile import Profile

# Each by the bits in a float.
_FRACTION_BITS = {64: 52, 32: 23}
_TINY = {64: 1e-300, 32: 1e-36}  # a smaller s counts as 0, since dividing by it could overflow
_LARGEST_DECAY = {64: 700, 32: 85}  # exp(-x) is a normal number up to here
_EXP_DEGREE = {64: 10, 32: 5}
_LOG_TERMS = {64: 10, 32: 5}

_TAYLOR_TERMS = 20  # of 2^r, far more than a float64 can tell
_FIRST_OCTAVE_END = 0.4  # just under √2 - 1, so that 1 + s needs no scaling below it

Patch = tuple[Vector, ...]

# Plain integers, to compare with those of a `Program`.
_INNER = int(Profile.INNER)
_GAUSSIAN = int(Profile.GAUSSIAN)
_RATIONAL = int(Profile.RATIONAL)
_MATERN_12 = int(Profile.MATERN_12)
_MATERN_32 = int(Profile.MATERN_32)
_MATERN_52 = int(Profile.MATERN_52)
_TABLE = int(Profile.TABLE)

_POSITIONS = [(i, j) for i in range(PATCH_ROWS) for j in range(PATCH_COLUMNS)]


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
def _rational(s: Vector, shape: Vector) -> tuple[Vector, Vector, Vector]:
    logarithm = _log1p(s)
    value = _decay(shape * logarithm)
    return value, shape * value / (s + 1), value * logarithm * -1


@lanewise
def _matern_12(s: Vector) -> tuple[Vector, Vector]:
    r = s.call("sqrt")
    value = _decay(r)
    return value, s.where(">", _TINY[s.bits], value / (r + r), 0)


@lanewise
def _matern_32(s: Vector) -> tuple[Vector, Vector]:
    r = s.call("sqrt")
    decay = _decay(r)
    return decay * r + decay, decay * 0.5


@lanewise
def _matern_52(s: Vector) -> tuple[Vector, Vector]:
    r = s.call("sqrt")
    decay = _decay(r)
    return (s * (1 / 3) + (r + 1)) * decay, (r + 1) * decay * (1 / 6)


@lanewise
def _tabulated(s: Vector, choice: Vector, tables: Memory) -> tuple[Vector, Vector, Vector]:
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


def _points(x: Memory, y: Memory, features: Any) -> list[tuple[Vector, Vector]]:
    """One feature of x and of y, for each position in a patch."""
    xs = [row[0] for row in x.rows(features, PATCH_ROWS)]
    ys = [row[0] for row in y.rows(features, PATCH_COLUMNS)]
    return [(xs[i], ys[j]) for i, j in _POSITIONS]


@lanewise
def _empty_patch(like: Memory) -> Patch:
    return (like.constant(0),) * len(_POSITIONS)


@lanewise
def _add_squared_differences(patch: Patch, x: Memory, y: Memory, features: Any) -> Patch:
    return tuple(total + (u - v) * (u - v) for total, (u, v) in zip(patch, _points(x, y, features), strict=True))


@lanewise
def _add_products(patch: Patch, x: Memory, y: Memory, features: Any) -> Patch:
    return tuple(total + u * v for total, (u, v) in zip(patch, _points(x, y, features), strict=True))


@lanewise
def _gaussian_patch(patch: Patch) -> Patch:
    return tuple(map(_decay, patch))


@lanewise
def _write_patch(plane: Memory, stride: Any, patch: Patch) -> None:
    rows = plane.rows(stride, PATCH_ROWS)
    for (i, j), value in zip(_POSITIONS, patch, strict=True):
        rows[i][j] = value


@lanewise
def _read_patch(plane: Memory, stride: Any, factor: Vector) -> Patch:
    rows = plane.rows(stride, PATCH_ROWS)
    return tuple(rows[i][j] * factor for i, j in _POSITIONS)


@lanewise
def _times_slopes(patch: Patch, slopes: Memory, stride: Any) -> Patch:
    rows = slopes.rows(stride, PATCH_ROWS)
    return tuple(value * rows[i][j] for (i, j), value in zip(_POSITIONS, patch, strict=True))


def _pull(patch: Patch, directions: list[tuple[Vector, Vector]], d_x: Memory, d_y: Memory, features: Any) -> None:
    """Add each position's weight, times its two directions, to the gradients of its point of x and of y."""
    targets = d_x.rows(features, PATCH_ROWS) + d_y.rows(features, PATCH_COLUMNS)
    totals = [target[0] for target in targets]
    for (i, j), weight, (for_x, for_y) in zip(_POSITIONS, patch, directions, strict=True):
        totals[i] += weight * for_x
        totals[PATCH_ROWS + j] += weight * for_y
    for target, total in zip(targets, totals, strict=True):
        target[0] = total


@lanewise
def _pull_differences(patch: Patch, x: Memory, y: Memory, d_x: Memory, d_y: Memory, features: Any) -> None:
    _pull(patch, [(v - u, (v - u) * -1) for u, v in _points(x, y, features)], d_x, d_y, features)


@lanewise
def _pull_products(patch: Patch, x: Memory, y: Memory, d_x: Memory, d_y: Memory, features: Any) -> None:
    _pull(patch, [(v, u) for u, v in _points(x, y, features)], d_x, d_y, features)


@helper
def _measure(x: Any, y: Any, features: int, count: int, profile: int, block: CellBlock, plane: Any) -> None:
    """Fill `plane` with a leaf's inner products, Gaussian values or squared distances."""
    for i in range(0, block.height, PATCH_ROWS):
        for j in range(0, block.stride, PATCH_COLUMNS):
            u = x + i * features
            v = y + j * features
            patch = _empty_patch(plane)
            if profile == _INNER:
                for c in range(count):
                    patch = _add_products(patch, u + c, v + c, features)
            else:
                for c in range(count):
                    patch = _add_squared_differences(patch, u + c, v + c, features)
                if profile == _GAUSSIAN:
                    patch = _gaussian_patch(patch)
            _write_patch(plane + (i * block.stride + j), block.stride, patch)


@helper
def _apply(profile: int, settings: Any, tables: Any, size: int, plane: Any) -> None:
    """Turn a plane of squared distances into the profile's values, unless `_measure` has done so."""
    if profile == _RATIONAL:
        for k in range(size):
            plane[k] = _rational(plane[k], settings[0])[0]
    elif profile == _MATERN_12:
        for k in range(size):
            plane[k] = _matern_12(plane[k])[0]
    elif profile == _MATERN_32:
        for k in range(size):
            plane[k] = _matern_32(plane[k])[0]
    elif profile == _MATERN_52:
        for k in range(size):
            plane[k] = _matern_52(plane[k])[0]
    elif profile == _TABLE:
        choice = settings[1]
        for k in range(size):
            plane[k] = _tabulated(plane[k], choice, tables)[0]


@helper
def _apply_with_slopes(
    profile: int, settings: Any, tables: Any, size: int, plane: Any, slopes: Any, shape_slopes: Any
) -> None:
    """As `_apply`, and fill the planes of the profile's derivatives."""
    if profile == _RATIONAL:
        for k in range(size):
            plane[k], slopes[k], shape_slopes[k] = _rational(plane[k], settings[0])
    elif profile == _MATERN_12:
        for k in range(size):
            plane[k], slopes[k] = _matern_12(plane[k])
    elif profile == _MATERN_32:
        for k in range(size):
            plane[k], slopes[k] = _matern_32(plane[k])
    elif profile == _MATERN_52:
        for k in range(size):
            plane[k], slopes[k] = _matern_52(plane[k])
    elif profile == _TABLE:
        choice = settings[1]
        for k in range(size):
            plane[k], slopes[k], shape_slopes[k] = _tabulated(plane[k], choice, tables)


@helper
def _add_term(target: Any, source: Any, weight: Any, leaves: Any, plane: int, term: Any, skip: int, size: int) -> None:
    """target += weight * source * the product of the term's leaves but `skip`."""
    factors = term[0]
    if factors == 1:
        for k in range(size):
            target[k] = target[k] + weight * source[k]
    elif factors == 2:
        other_leaf = term[1] + term[2] - skip
        other = leaves + other_leaf * plane
        for k in range(size):
            target[k] = target[k] + weight * source[k] * other[k]
    else:
        for k in range(size):
            product = weight * source[k]
            for factor in range(1, factors + 1):
                if term[factor] != skip:
                    product = product * leaves[term[factor] * plane + k]
            target[k] = target[k] + product


@helper
def _dot(first: Any, second: Any, size: int) -> Any:
    """In two sums, so that neither waits for the other. `size` is even."""
    even = zero(first)
    odd = zero(first)
    for k in range(0, size, 2):
        even = even + first[k] * second[k]
        odd = odd + first[k + 1] * second[k + 1]
    return even + odd


@large_helper
def evaluate(buffers: Buffers, grid: TileSizes, program: Program, block: CellBlock, slopes: Any) -> tuple[Any, Any]:
    """The static kernel on a block, as a plane and a factor on it. `slopes` is None or `buffers.slopes`."""
    size = block.height * block.stride
    terms = len(program.terms)
    for leaf in range(len(program.leaves)):
        profile = program.leaves[leaf, 0]
        start = program.leaves[leaf, 1]
        stop = program.leaves[leaf, 2]
        x_offset = block.row * grid.features + start
        y = buffers.y + (block.column * grid.features + start)
        offset = leaf * grid.plane
        plane = buffers.leaves + offset
        settings = buffers.parameters + (terms + 2 * leaf)
        if block.shares_x:
            _measure(as_scalars(buffers.shared_x) + x_offset, y, grid.features, stop - start, profile, block, plane)
        else:
            _measure(buffers.x + x_offset, y, grid.features, stop - start, profile, block, plane)
        if slopes is None:
            _apply(profile, settings, buffers.tables, size, plane)
        else:
            shape_slopes = buffers.shape_slopes + offset
            _apply_with_slopes(profile, settings, buffers.tables, size, plane, slopes + offset, shape_slopes)

    if len(program.leaves) == 1:  # the sweep applies the weight, which saves a pass over the plane
        return buffers.leaves, buffers.parameters[0]
    fill(buffers.kappa, size, zero(buffers.kappa))
    for t in range(terms):
        term = program.terms[t]
        first = term[1]
        source = buffers.leaves + first * grid.plane
        _add_term(buffers.kappa, source, buffers.parameters[t], buffers.leaves, grid.plane, term, first, size)
    return buffers.kappa, one(buffers.kappa)


@helper
def pull_back(buffers: Buffers, grid: TileSizes, program: Program, block: CellBlock, d_factor: Any) -> None:
    """The adjoint of `evaluate`, from the gradients of its factor and, in `buffers.d_kappa`, of plane times factor."""
    size = block.height * block.stride
    terms = len(program.terms)
    lone_leaf = len(program.leaves) == 1
    d_parameters = buffers.d_parameters

    # The terms' weights. After this, the gradient of a leaf's values is `factor * d_leaf`.
    if lone_leaf:
        d_leaf = buffers.d_kappa
        factor = buffers.parameters[0]
        d_parameters[0] = d_parameters[0] + d_factor
    else:
        d_leaf = buffers.d_leaf
        factor = one(d_leaf)
        for t in range(terms):
            term = program.terms[t]
            first = term[1]
            fill(d_leaf, size, zero(d_leaf))
            _add_term(d_leaf, buffers.d_kappa, factor, buffers.leaves, grid.plane, term, first, size)
            d_parameters[t] = d_parameters[t] + _dot(d_leaf, buffers.leaves + first * grid.plane, size)

    for leaf in range(len(program.leaves)):
        profile = program.leaves[leaf, 0]
        start = program.leaves[leaf, 1]
        stop = program.leaves[leaf, 2]
        offset = leaf * grid.plane
        if not lone_leaf:
            fill(d_leaf, size, zero(d_leaf))
            for t in range(terms):
                term = program.terms[t]
                for position in range(1, term[0] + 1):
                    if term[position] == leaf:
                        weight = buffers.parameters[t]
                        _add_term(d_leaf, buffers.d_kappa, weight, buffers.leaves, grid.plane, term, leaf, size)

        # The leaf's shape.
        if profile in (_RATIONAL, _TABLE):
            shape = terms + 2 * leaf
            d_parameters[shape] = d_parameters[shape] + factor * _dot(d_leaf, buffers.shape_slopes + offset, size)

        # The points. A Gaussian's slope is its value.
        slopes = (buffers.leaves if profile == _GAUSSIAN else buffers.slopes) + offset
        for first in range(start, stop, FEATURE_RUN):
            run = (first, min(first + FEATURE_RUN, stop))
            if block.shares_x:
                _pull_points(as_scalars(buffers.shared_x), buffers, grid, block, profile, run, d_leaf, slopes, factor)
            else:
                _pull_points(buffers.x, buffers, grid, block, profile, run, d_leaf, slopes, factor)


@helper
def _pull_points(
    points: Any,
    buffers: Buffers,
    grid: TileSizes,
    block: CellBlock,
    profile: int,
    run: Any,
    d_leaf: Any,
    slopes: Any,
    factor: Any,
) -> None:
    """Add to the gradients of a `run` of features, a patch at a time. `points` are those of x."""
    for i in range(0, block.height, PATCH_ROWS):
        for j in range(0, block.stride, PATCH_COLUMNS):
            x_offset = (block.row + i) * grid.features
            y_offset = (block.column + j) * grid.features
            x = points + x_offset
            y = buffers.y + y_offset
            d_x = buffers.d_x + x_offset
            d_y = buffers.d_y + y_offset
            corner = i * block.stride + j
            if profile == _INNER:
                patch = _read_patch(d_leaf + corner, block.stride, factor)
                for c in range(run[0], run[1]):
                    _pull_products(patch, x + c, y + c, d_x + c, d_y + c, grid.features)
            else:
                patch = _read_patch(d_leaf + corner, block.stride, factor + factor)  # a square's derivative has a 2
                patch = _times_slopes(patch, slopes + corner, block.stride)
                for c in range(run[0], run[1]):
                    _pull_differences(patch, x + c, y + c, d_x + c, d_y + c, grid.features)
