"""The C statements of each opcode, in the terms of machine.h.

Only what Triton emits for gpsig's kernels is known. Any other opcode raises `NotImplementedError`: nothing is skipped.
The `.approx` functions are computed exactly, so their last bits differ from a card's.
"""

import re
from typing import NamedTuple

# In these expressions, a, b and c are operands 1 to 3 in the opcode's type, R(k) is the bits of operand k, and BITS is
# the width of the type.
_ANY_TYPE = {
    "mov": "a",
    "add": "a + b",
    "sub": "a - b",
    "mul": "a * b",
    "neg": "-a",
    "selp": "R(3) & 1 ? a : b",
}
_INTEGER = _ANY_TYPE | {
    "and": "a & b",
    "or": "a | b",
    "xor": "a ^ b",
    "not": "~a",
    "abs": "a < 0 ? -a : a",
    "min": "a < b ? a : b",
    "max": "a > b ? a : b",
    "min.relu": "a < 0 || b < 0 ? 0 : a < b ? a : b",
    "mul.lo": "a * b",
    "mul.hi": "(s128)a * b >> BITS",
    "mul.wide": "(s64)a * b",
    "mad.lo": "a * b + c",
    "mad.wide": "(s64)a * b + R(3)",
    "div": "(s128)a / DIVISOR(b)",
    "rem": "(s128)a % DIVISOR(b)",
    "shl": "(u32)R(2) < BITS ? (u64)a << (u32)R(2) : 0",
    "shr": "(s128)a >> ((u32)R(2) < BITS ? (u32)R(2) : BITS)",
    "shf.l.wrap": "((u64)b << 32 | a) << (c & 31) >> 32",
    "shf.r.wrap": "((u64)b << 32 | a) >> (c & 31)",
    "bfe": "(__typeof__(a))((u64)a << (BITS - (u8)b - (u8)c)) >> (BITS - (u8)c)",
    "bfi": "insert_bits(a, b, c, R(4))",
    "prmt": "permute_bytes((u64)b << 32 | a, c)",
    "popc": "__builtin_popcountll(a)",
}
_FLOAT = _ANY_TYPE | {
    "abs": "fabs(a)",
    "min": "fmin(a, b)",
    "max": "fmax(a, b)",
    "copysign": "copysign(b, a)",
    "fma": "_Generic(a, f32: fmaf, f64: fma)(a, b, c)",
    "div": "a / b",
    "rcp": "1 / a",
    "sqrt": "sqrt(a)",
    "rsqrt": "1 / sqrt(a)",
    "ex2": "exp2(a)",
    "lg2": "log2(a)",
}
_COMPARISONS = {  # those that end in u hold for NaN
    "eq": "a == b",
    "ne": "a < b || a > b",
    "lt": "a < b",
    "le": "a <= b",
    "gt": "a > b",
    "ge": "a >= b",
    "equ": "!(a < b || a > b)",
    "neu": "a != b",
    "ltu": "!(a >= b)",
    "leu": "!(a > b)",
    "gtu": "!(a <= b)",
    "geu": "!(a < b)",
    "nan": "a != a || b != b",
    "num": "a == a && b == b",
}
_SHUFFLES = {  # the source lane, and whether it is in range
    "idx": ("(lane & segment) | (b & ~segment)", "source <= limit"),
    "bfly": ("lane ^ b", "source <= limit"),
    "up": ("lane - b", "source >= limit"),
    "down": ("lane + b", "source <= limit"),
}
_ROUNDINGS = {"rzi": "trunc", "rni": "rint", "rmi": "floor", "rpi": "ceil"}
_WITHOUT_EFFECT = {"rn", "full", "sync", "aligned", "gpu", "relaxed", "cta"}


class _Opcode(NamedTuple):
    name: str
    modes: str  # the other modifiers, joined by dots
    types: list[str]  # as in machine.h; the last is that of the operands
    is_predicate: bool
    flushes: bool  # subnormal float32 numbers to zero
    approximates: bool

    @property
    def type(self):
        return self.types[-1]

    @property
    def bits(self):
        return int(self.type[1:])


def handler_body(text):
    """The statements of an opcode such as `fma.rn.f64`."""
    opcode = _parse(text)
    body = _WRITERS.get(opcode.name, _arithmetic)(opcode) if opcode.types else None
    if body is None:
        raise NotImplementedError(f"The emulator does not know {text}. Add it to {__name__}.")
    return body


def _parse(text):
    name, *words = text.replace("::cta", "").split(".")
    types, modes = [], []
    for word in words:
        if re.fullmatch(r"[bsuf]\d+|pred", word):
            types.append(word.replace("b", "u").replace("pred", "u8"))
        elif word not in {*_WITHOUT_EFFECT, "ftz", "approx"}:
            modes.append(word)
    return _Opcode(name, ".".join(modes), types, "pred" in words, "ftz" in words, "approx" in words)


# Each writer below returns None for a form that it does not know.


def _arithmetic(opcode):
    table = _FLOAT if opcode.type.startswith("f") else _INTEGER
    key = f"{opcode.name}.{opcode.modes}" if opcode.modes else opcode.name
    if key not in table:
        return None
    return _in_each_lane(opcode, table[key].replace("BITS", str(opcode.bits)), opcode.type)


def _comparison(opcode):
    if opcode.modes not in _COMPARISONS:
        return None
    return _in_each_lane(opcode, _COMPARISONS[opcode.modes], "u8")


def _conversion(opcode):
    target = opcode.types[0]
    if not opcode.modes:
        return _in_each_lane(opcode, "a", target)
    if opcode.modes == "sat" and opcode.types == ["f32", "f32"]:
        return _in_each_lane(opcode, "a > 0 ? fminf(a, 1) : 0", target)
    if opcode.modes not in _ROUNDINGS:
        return None
    value = f"{_ROUNDINGS[opcode.modes]}(a)"
    if not target.startswith("f"):  # it saturates, and NaN gives 0
        width = target[1:]
        least, most = (0, f"UINT{width}_MAX") if target.startswith("u") else (f"INT{width}_MIN", f"INT{width}_MAX")
        value = f"a != a ? 0 : a >= {most} ? {most} : a <= {least} ? {least} : ({target}){value}"
    return _in_each_lane(opcode, value, target)


def _in_each_lane(opcode, value, result_type):
    """Set operand 0 to an expression in a, b and c."""
    if result_type == "f32" and opcode.flushes:
        value = f"flush_to_zero({value})"
    if result_type.startswith("f"):
        value = f"bits_of_{result_type}({value})"
    if result_type == "f64" and opcode.approximates:  # a card computes only the high word
        value = f"{value} >> 32 << 32"
    if opcode.is_predicate:
        value = f"({value}) & 1"
    a, b, c = (_operand(opcode, k) for k in (1, 2, 3))
    return f"EACH_LANE(mask) {{ {opcode.type} a = {a}, b = {b}, c = {c}; R(0) = {value}; }}"


def _operand(opcode, k):
    if opcode.type == "f32" and opcode.flushes:
        return f"flush_to_zero(as_f32(R({k})))"
    return f"as_{opcode.type}(R({k}))" if opcode.type.startswith("f") else f"({opcode.type})R({k})"


def _transfer(opcode):
    found = re.fullmatch(r"(global|shared)(?:\.v(\d))?", opcode.modes)
    if not found:
        return None
    arguments = f"warp, instruction, mask, {found[1].upper()}, {opcode.bits // 8}, {found[2] or 1}"
    if opcode.name == "st":
        return f"store({arguments});"
    return f"load({arguments}, {int(opcode.type.startswith('s'))});"


def _atomic(opcode):
    if opcode.modes != "global.add" or opcode.type.startswith("f"):
        return None
    return f"add_atomically(warp, instruction, mask, {opcode.bits // 8});"


def _shuffle(opcode):
    source, is_in_range = _SHUFFLES[opcode.modes]
    return f"""
        require_whole_warp(warp, instruction, mask, OPERAND(4)[0]);
        Register before;
        memcpy(before, OPERAND(1), sizeof before);
        EACH_LANE(mask) {{
            int b = R(2) & 31;
            int segment = R(3) >> 8 & 31;
            int limit = (lane & segment) | (R(3) & 31 & ~segment);
            int source = {source};
            R(0) = (u32)before[{is_in_range} ? source : lane];
        }}"""


def _reduction(opcode):
    if opcode.modes not in _INTEGER or opcode.type.startswith("f"):
        return None
    return f"""
        require_whole_warp(warp, instruction, mask, OPERAND(2)[0]);
        {opcode.type} a = OPERAND(1)[0];
        for (int lane = 1; lane < LANES; lane++) {{
            {opcode.type} b = R(1);
            a = {_INTEGER[opcode.modes]};
        }}
        EACH_LANE(mask) R(0) = a;"""


def _pack(opcode):
    """`mov whole, {parts}`. The mode is the number of parts."""
    count = int(opcode.modes)
    width = opcode.bits // count
    parts = [f"(u64)(u{width})R({k + 1}) << {k * width}" for k in range(count)]
    return f"EACH_LANE(mask) R(0) = {' | '.join(parts)};"


def _unpack(opcode):
    """`mov {parts}, whole`. The mode is the number of parts."""
    count = int(opcode.modes)
    width = opcode.bits // count
    parts = [f"R({k}) = (u{width})(whole >> {k * width});" for k in range(count)]
    return f"EACH_LANE(mask) {{ u64 whole = R({count}); {' '.join(parts)} }}"


_WRITERS = {
    "setp": _comparison,
    "cvt": _conversion,
    "ld": _transfer,
    "st": _transfer,
    "atom": _atomic,
    "shfl": _shuffle,
    "redux": _reduction,
    "pack": _pack,
    "unpack": _unpack,
}
