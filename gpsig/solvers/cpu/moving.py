"""Moves numbers between arrays, which hold a path in each row, and vectors, which hold one in each lane."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from gpsig.runtime.compiling import CPU_FEATURES, helper, large_helper
from gpsig.solvers.cpu.lanes import INT32, VECTOR_BYTES, Lanes, Memory, Vector, broadcast, lanewise, shuffle

_FLUSH_TO_ZERO = 0x8040  # the bits of x86's MXCSR register that make subnormal results and arguments 0
_CACHED_VECTORS = 256  # a stretch of vectors that stays in the first-level cache while each lane is visited


@intrinsic
def as_pointers(_: Any, addresses: Any, like: Any) -> Any:
    """A named tuple of addresses as pointers to vectors of the array `like`'s dtype."""
    result = types.NamedUniTuple(types.CPointer(Lanes(like.dtype.bitwidth)), addresses.count, addresses.instance_class)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        kind = context.get_value_type(result.dtype)
        pointers = [builder.inttoptr(address, kind) for address in cgutils.unpack_tuple(builder, values[0])]
        return cgutils.pack_array(builder, pointers)

    return result(addresses, like), emit


@intrinsic
def as_scalars(_: Any, pointer: Any) -> Any:
    """A pointer to vectors as one to their numbers."""
    result = types.CPointer(types.float64 if pointer.dtype == Lanes(64) else types.float32)

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.bitcast(values[0], context.get_value_type(result))

    return result(pointer), emit


@lanewise
def zero(like: Memory) -> Vector:
    return like.constant(0)


@lanewise
def one(like: Memory) -> Vector:
    return like.constant(1)


@lanewise
def splat(like: Memory, number: ir.Value) -> Vector:
    """A vector with `number` in every lane."""
    return broadcast(like.builder, number)


@lanewise
def _total(vector: Vector) -> ir.Value:
    """The sum of the lanes."""
    builder = vector.builder
    value = vector.value
    while value.type.count > 1:
        half = value.type.count // 2
        low = shuffle(builder, value, value, list(range(half)))
        high = shuffle(builder, value, value, list(range(half, 2 * half)))
        value = builder.fadd(low, high)
    return builder.extract_element(value, INT32(0))


def _float_mode(builder: ir.IRBuilder, instruction: str, mode: ir.Value) -> ir.Value:
    """Store (stmxcsr) or load (ldmxcsr) x86's floating-point mode. Other processors are left alone."""
    slot = cgutils.alloca_once_value(builder, mode)
    if "+sse2" in CPU_FEATURES:
        kind = ir.FunctionType(ir.VoidType(), [slot.type])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.x86.sse.{instruction}"), [slot])
    return builder.load(slot)


@lanewise
def flush_subnormals(anywhere: Memory) -> ir.Value:
    """Distant points make subnormal numbers, which are very slow on x86. Returns the mode to restore."""
    mode = _float_mode(anywhere.builder, "stmxcsr", INT32(0))
    _float_mode(anywhere.builder, "ldmxcsr", anywhere.builder.or_(mode, INT32(_FLUSH_TO_ZERO)))
    return mode


@lanewise
def restore_float_mode(anywhere: Memory, mode: ir.Value) -> None:
    _float_mode(anywhere.builder, "ldmxcsr", mode)


@helper
def fill(target: Any, count: int, vector: Any) -> None:
    for k in range(count):
        target[k] = vector


@helper
def copy(source: Any, target: Any, count: int) -> None:
    for k in range(count):
        target[k] = source[k]


@helper
def same(rows: Any, others: Any) -> bool:
    if len(rows) != len(others):
        return False
    for lane in range(len(rows)):  # noqa: SIM110  (Numba compiles no generators)
        if rows[lane] != others[lane]:
            return False
    return True


@helper
def is_one_row(rows: Any, source: Any) -> bool:
    """Whether every lane of a vector takes the same row of `source`."""
    return len(rows) == VECTOR_BYTES // source.itemsize and same(rows[1:], rows[:-1])


@large_helper
def gather(source: Any, rows: Any, first: int, count: int, target: Any) -> None:
    """Lane l of `target[k]` becomes `source[rows[l], first + k]`. Lanes past `rows` become 0."""
    width = VECTOR_BYTES // source.itemsize
    scalars = as_scalars(target)
    if is_one_row(rows, source):
        row = source[rows[0], first:]
        for k in range(count):
            target[k] = splat(target, row[k])
        return
    if len(rows) < width:
        fill(target, count, zero(target))
    for begin in range(0, count, _CACHED_VECTORS):
        for lane in range(len(rows)):
            row = source[rows[lane], first + begin :]
            for k in range(min(_CACHED_VECTORS, count - begin)):
                scalars[(begin + k) * width + lane] = row[k]


@large_helper
def scatter(source: Any, target: Any, rows: Any, first: int, count: int) -> None:
    """The adjoint of `gather`: adds `source`'s lanes to their rows of `target`, and clears them."""
    width = VECTOR_BYTES // target.itemsize
    scalars = as_scalars(source)
    if is_one_row(rows, target):
        row = target[rows[0], first:]
        for k in range(count):
            row[k] += _total(source[k])
    else:
        for begin in range(0, count, _CACHED_VECTORS):
            for lane in range(len(rows)):
                row = target[rows[lane], first + begin :]
                for k in range(min(_CACHED_VECTORS, count - begin)):
                    row[k] += scalars[(begin + k) * width + lane]
    fill(source, count, zero(source))
