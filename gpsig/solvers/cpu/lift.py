"""The static kernel on a block's points, and the adjoint that carries its gradient back to them.

A term is a row of `Program.terms`, and a leaf's `settings` are its shape and its choice of table.
"""

from typing import Any

from gpsig.runtime.compiling import helper, large_helper
from gpsig.solvers.cpu import profiles
from gpsig.solvers.cpu.lanes import Memory, Vector, lanewise
from gpsig.solvers.cpu.layout import FEATURE_RUN, PATCH_COLUMNS, PATCH_ROWS, Block, Buffers, Grid, Program
from gpsig.solvers.cpu.moving import as_scalars, fill, one, zero
from gpsig.solvers.tile import Profile

Patch = tuple[Vector, ...]

# Plain integers, to compare with those of a `Program`.
INNER = int(Profile.INNER)
GAUSSIAN = int(Profile.GAUSSIAN)
RATIONAL = int(Profile.RATIONAL)
MATERN_12 = int(Profile.MATERN_12)
MATERN_32 = int(Profile.MATERN_32)
MATERN_52 = int(Profile.MATERN_52)
TABLE = int(Profile.TABLE)

_POSITIONS = [(i, j) for i in range(PATCH_ROWS) for j in range(PATCH_COLUMNS)]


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
    return tuple(map(profiles.gaussian, patch))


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
def _measure(x: Any, y: Any, features: int, count: int, profile: int, block: Block, plane: Any) -> None:
    """Fill `plane` with a leaf's inner products, Gaussian values or squared distances."""
    for i in range(0, block.height, PATCH_ROWS):
        for j in range(0, block.stride, PATCH_COLUMNS):
            u = x + i * features
            v = y + j * features
            patch = _empty_patch(plane)
            if profile == INNER:
                for c in range(count):
                    patch = _add_products(patch, u + c, v + c, features)
            else:
                for c in range(count):
                    patch = _add_squared_differences(patch, u + c, v + c, features)
                if profile == GAUSSIAN:
                    patch = _gaussian_patch(patch)
            _write_patch(plane + (i * block.stride + j), block.stride, patch)


@helper
def _apply(profile: int, settings: Any, tables: Any, size: int, plane: Any) -> None:
    """Turn a plane of squared distances into the profile's values, unless `_measure` has done so."""
    if profile == RATIONAL:
        for k in range(size):
            plane[k] = profiles.rational(plane[k], settings[0])[0]
    elif profile == MATERN_12:
        for k in range(size):
            plane[k] = profiles.matern_12(plane[k])[0]
    elif profile == MATERN_32:
        for k in range(size):
            plane[k] = profiles.matern_32(plane[k])[0]
    elif profile == MATERN_52:
        for k in range(size):
            plane[k] = profiles.matern_52(plane[k])[0]
    elif profile == TABLE:
        choice = settings[1]
        for k in range(size):
            plane[k] = profiles.tabulated(plane[k], choice, tables)[0]


@helper
def _apply_with_slopes(
    profile: int, settings: Any, tables: Any, size: int, plane: Any, slopes: Any, shape_slopes: Any
) -> None:
    """As `_apply`, and fill the planes of the profile's derivatives."""
    if profile == RATIONAL:
        for k in range(size):
            plane[k], slopes[k], shape_slopes[k] = profiles.rational(plane[k], settings[0])
    elif profile == MATERN_12:
        for k in range(size):
            plane[k], slopes[k] = profiles.matern_12(plane[k])
    elif profile == MATERN_32:
        for k in range(size):
            plane[k], slopes[k] = profiles.matern_32(plane[k])
    elif profile == MATERN_52:
        for k in range(size):
            plane[k], slopes[k] = profiles.matern_52(plane[k])
    elif profile == TABLE:
        choice = settings[1]
        for k in range(size):
            plane[k], slopes[k], shape_slopes[k] = profiles.tabulated(plane[k], choice, tables)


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
def evaluate(buffers: Buffers, grid: Grid, program: Program, block: Block, slopes: Any) -> tuple[Any, Any]:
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
def pull_back(buffers: Buffers, grid: Grid, program: Program, block: Block, d_factor: Any) -> None:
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
        if profile in (RATIONAL, TABLE):
            shape = terms + 2 * leaf
            d_parameters[shape] = d_parameters[shape] + factor * _dot(d_leaf, buffers.shape_slopes + offset, size)

        # The points. A Gaussian's slope is its value.
        slopes = (buffers.leaves if profile == GAUSSIAN else buffers.slopes) + offset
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
    grid: Grid,
    block: Block,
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
            if profile == INNER:
                patch = _read_patch(d_leaf + corner, block.stride, factor)
                for c in range(run[0], run[1]):
                    _pull_products(patch, x + c, y + c, d_x + c, d_y + c, grid.features)
            else:
                patch = _read_patch(d_leaf + corner, block.stride, factor + factor)  # a square's derivative has a 2
                patch = _times_slopes(patch, slopes + corner, block.stride)
                for c in range(run[0], run[1]):
                    _pull_differences(patch, x + c, y + c, d_x + c, d_y + c, grid.features)
