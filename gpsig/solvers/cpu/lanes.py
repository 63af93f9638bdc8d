"""A vector register as a Numba type, and how paths move between an array's rows and a vector's lanes.

Numba does not vectorise the sweeps reliably, so they name their vectors. A `lanewise` function is
ordinary Python on `Vector` and `Memory` values: it runs at compile time, and leaves straight-line
code in the compiled function that calls it.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import intrinsic, lower_builtin, models, register_model

from gpsig.runtime.compiling import CPU_FEATURES, helper, large_helper

VECTOR_BYTES = 64 if "+avx512f" in CPU_FEATURES else 32  # on ARM, two registers act as one vector
INT32 = ir.IntType(32)
INT64 = ir.IntType(64)
_SCALAR_TYPES = {"double": types.float64, "float": types.float32, "i32": types.int32}  # Numba's, by LLVM's names

_FLUSH_TO_ZERO = 0x8040  # the bits of x86's MXCSR register that make subnormal results and arguments 0
_CACHED_VECTORS = 256  # a stretch of vectors that stays in the first-level cache while each lane is visited


class Lanes(types.Type):
    """Numba's type for a vector of floats of so many `bits`."""

    def __init__(self, bits: int) -> None:
        self.vector = ir.VectorType(ir.DoubleType() if bits == 64 else ir.FloatType(), 8 * VECTOR_BYTES // bits)
        super().__init__(f"Lanes{bits}x{self.vector.count}")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        super().__init__(manager, lanes, lanes.vector)


class Vector:
    """A vector of floats in the code being written. Python numbers mix with it as constants."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value
        self.width = value.type.count
        self.bits = 8 * VECTOR_BYTES // self.width

    def new(self, value: Any) -> "Vector":
        """A vector like this one, from another, a number or an LLVM value."""
        if isinstance(value, int | float):
            value = ir.Constant(self.value.type, [float(value)] * self.width)
        return value if isinstance(value, Vector) else Vector(self.builder, value)

    def _apply(self, instruction: str, other: Any) -> "Vector":
        emit = getattr(self.builder, instruction)
        return self.new(emit(self.value, self.new(other).value, flags=("contract",)))  # allows fused multiply-adds

    def __add__(self, other: Any) -> "Vector":
        return self._apply("fadd", other)

    def __sub__(self, other: Any) -> "Vector":
        return self._apply("fsub", other)

    def __mul__(self, other: Any) -> "Vector":
        return self._apply("fmul", other)

    def __truediv__(self, other: Any) -> "Vector":
        return self._apply("fdiv", other)

    def call(self, intrinsic: str, *others: Any) -> "Vector":
        """One of LLVM's intrinsics, such as "sqrt"."""
        arguments = [self.value, *(self.new(other).value for other in others)]
        kind = ir.FunctionType(self.value.type, [self.value.type] * len(arguments))
        name = f"llvm.{intrinsic}.v{self.width}f{self.bits}"
        return self.new(self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments))

    def where(self, comparison: str, limit: float, then: Any, otherwise: Any) -> "Vector":
        """`then` in the lanes that compare so with `limit`, and `otherwise` in the rest and where NaN."""
        holds = self.builder.fcmp_ordered(comparison, self.value, self.new(limit).value)
        return self.new(self.builder.select(holds, self.new(then).value, self.new(otherwise).value))

    def on_bits(self, instruction: str, other: Any) -> "Vector":
        """An integer instruction on the floats' bits, with an integer or another vector's bits."""
        integers = ir.VectorType(ir.IntType(self.bits), self.width)
        if isinstance(other, Vector):
            other = self.builder.bitcast(other.value, integers)
        else:
            other = ir.Constant(integers, [other] * self.width)
        result = getattr(self.builder, instruction)(self.builder.bitcast(self.value, integers), other)
        return self.new(self.builder.bitcast(result, self.value.type))


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, picks: list[int]) -> ir.Value:
    """The lanes `picks` of two vectors laid end to end."""
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT32, len(picks)), picks))


class Memory:
    """A pointer to aligned vectors in the code being written."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder = builder
        self.value = value

    def __add__(self, offset: Any) -> "Memory":
        if type(offset) is int:
            offset = INT64(offset)
        return type(self)(self.builder, self.builder.gep(self.value, [offset]))

    def __getitem__(self, index: Any) -> Vector:
        return Vector(self.builder, self.builder.load((self + index).value))

    def __setitem__(self, index: Any, vector: Vector) -> None:
        self.builder.store(vector.value, (self + index).value)

    def read(self, count: int) -> tuple[Vector, ...]:
        return tuple(self[index] for index in range(count))

    def write(self, vectors: Any) -> None:
        for index, vector in enumerate(vectors):
            self[index] = vector

    def rows(self, stride: ir.Value, count: int) -> list["Memory"]:
        """Pointers to `count` rows that lie `stride` vectors apart."""
        return [self + self.builder.mul(stride, INT64(row)) for row in range(count)]

    def constant(self, number: float) -> Vector:
        kind = self.value.type.pointee
        return Vector(self.builder, ir.Constant(kind, [float(number)] * kind.count))


class SharedMemory(Memory):
    """A pointer to single numbers in the code being written. Each is read into every lane of a vector."""

    def __getitem__(self, index: Any) -> Vector:
        return broadcast(self.builder, self.builder.load((self + index).value))


def broadcast(builder: ir.IRBuilder, number: ir.Value) -> Vector:
    """A vector with `number` in every lane."""
    kind = Lanes(64 if isinstance(number.type, ir.DoubleType) else 32).vector
    first = builder.insert_element(ir.Constant(kind, ir.Undefined), number, INT32(0))
    return Vector(builder, shuffle(builder, first, first, [0] * kind.count))


def lanewise(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let compiled code call `function` with vectors, pointers to them, numbers and tuples of these."""

    class Typing(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            arguments = [types.unliteral(argument) for argument in arguments]
            if function in _OPERATORS and not _holds_lanes(arguments[0]):
                return None
            # A dry run tells the result's type.
            throwaway = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), []), "f")
            builder = ir.IRBuilder(throwaway.append_basic_block())
            values = [_wrap(builder, kind, ir.Constant(_llvm_type(kind), ir.Undefined)) for kind in arguments]
            result_type = _numba_type(function(*values))
            return result_type(*arguments)  # calling a Numba type makes a signature

    def lower(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        result = function(*(_wrap(builder, kind, value) for kind, value in zip(signature.args, values, strict=True)))
        return context.get_dummy_value() if result is None else _unwrap(context, builder, result)

    infer_global(function, types.Function(Typing))
    for pattern in _OPERATORS.get(function, [(types.VarArg(types.Any),)]):
        lower_builtin(function, *pattern)(lower)
    return function


def _holds_lanes(kind: Any) -> bool:
    return isinstance(kind.dtype, Lanes | types.Float) if isinstance(kind, types.CPointer) else isinstance(kind, Lanes)


def _llvm_type(kind: Any) -> ir.Type:
    if isinstance(kind, types.BaseTuple):
        return ir.LiteralStructType([_llvm_type(member) for member in kind])
    if isinstance(kind, types.CPointer):
        return _llvm_type(kind.dtype).as_pointer()
    if isinstance(kind, types.Float):
        return ir.DoubleType() if kind.bitwidth == 64 else ir.FloatType()
    return kind.vector if isinstance(kind, Lanes) else ir.IntType(kind.bitwidth)


def _numba_type(value: Any) -> Any:
    if isinstance(value, tuple):
        return types.Tuple([_numba_type(member) for member in value])
    if isinstance(value, SharedMemory):
        return types.CPointer(_SCALAR_TYPES[str(value.value.type.pointee)])
    if isinstance(value, Memory):
        return types.CPointer(_numba_type(value.constant(0)))
    if isinstance(value, ir.Value):
        return _SCALAR_TYPES[str(value.type)]
    return types.none if value is None else Lanes(value.bits)


def _wrap(builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
    if isinstance(kind, types.BaseTuple):
        return tuple(_wrap(builder, member, builder.extract_value(value, i)) for i, member in enumerate(kind))
    if isinstance(kind, types.CPointer):
        return Memory(builder, value) if isinstance(kind.dtype, Lanes) else SharedMemory(builder, value)
    return Vector(builder, value) if isinstance(kind, Lanes) else value


def _unwrap(context: Any, builder: ir.IRBuilder, value: Any) -> ir.Value:
    if isinstance(value, tuple):
        return context.make_tuple(builder, _numba_type(value), [_unwrap(context, builder, part) for part in value])
    return value if isinstance(value, ir.Value) else value.value


# The operators that compiled code may use on vectors and pointers, with the types of their operands.
_OPERATORS: dict[Any, list[tuple[Any, ...]]] = {
    operator.add: [(Lanes, Lanes), (types.CPointer, types.Integer)],
    operator.sub: [(Lanes, Lanes)],
    operator.mul: [(Lanes, Lanes)],
}
for _operator in _OPERATORS:
    lanewise(_operator)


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
