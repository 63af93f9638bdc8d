"""Python's view of machine.h, and the builds of the scheduler and of the opcodes' handlers."""

import ctypes
from enum import IntEnum
from functools import cache
from pathlib import Path

import numpy as np

from tests.emulation.building import load_library
from tests.emulation.emulator.opcodes import handler_body

Kind = IntEnum("Kind", "PLAIN BRANCH EXIT BARRIER WARP_BARRIER COLLECTIVE ATOMIC", start=0)
FAULTS = (None, "out of bounds", "misaligned", "race", "uninitialised read", "deadlock", "endless", "zero divisor")
SPECIAL_REGISTERS = ("%tid.x", "%ctaid.x", "%nctaid.x", "%laneid")
LANES = 32
MOST_WARPS = 32
MOST_OPERANDS = 10
WINDOW_BITS = 44
SHADOW_BYTES = 32


def _words(names):
    return [(name, np.int64) for name in names.split()]


INSTRUCTION = np.dtype([*_words("handler kind guard negated offset"), ("operands", np.int64, MOST_OPERANDS)])
TALLY = np.dtype(_words("issued sectors fault block thread address"))
WINDOW = np.dtype(_words("first bytes data shadows element_bytes poison"))
LAUNCH = np.dtype(
    _words("code tallies constants windows constant_count register_count window_count")
    + _words("blocks warps shared_bytes shared_element_bytes order fuel")
)

_FOLDER = Path(__file__).parent
# Integers wrap as on a card, and only `fma` is fused.
_FLAGS = ["-O2", "-march=native", "-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off", "-fno-math-errno", "-lm"]
_handlers = {}  # the address of each opcode's function


def run(**fields):
    """Run the launch that has these fields."""
    launch = np.array(tuple(fields[name] for name in LAUNCH.names), LAUNCH)
    _scheduler().run(ctypes.c_void_p(launch.ctypes.data))


def find_handlers(opcodes):
    """The address of each opcode's function. Those that this process has not met yet are compiled together."""
    new = sorted(set(opcodes) - set(_handlers))
    if new:
        functions = [
            f"void handle_{k}(Warp *warp, const Instruction *instruction, u32 mask) {{ {handler_body(opcode)} }}"
            for k, opcode in enumerate(new)
        ]
        library = _build("\n".join(['#include "machine.h"', *functions]))
        for k, opcode in enumerate(new):
            _handlers[opcode] = ctypes.cast(library[f"handle_{k}"], ctypes.c_void_p).value
    return {opcode: _handlers[opcode] for opcode in opcodes}


@cache
def _scheduler():
    return _build((_FOLDER / "machine.c").read_text())


def _build(source):
    return load_library("gcc", source, [f"-I{_FOLDER}", *_FLAGS], (_FOLDER / "machine.h").read_text())
