"""Decodes the text of a PTX module into the machine's table of instructions."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.emulation.emulator import machine
from tests.emulation.emulator.machine import Kind

# The scheduler carries these out itself. Every other opcode has a handler.
_CONTROL = {
    "bra": Kind.BRANCH,
    "bra.uni": Kind.BRANCH,
    "ret": Kind.EXIT,
    "bar.sync": Kind.BARRIER,
    "bar.warp.sync": Kind.WARP_BARRIER,
}
_SCHEDULED = {"atom": Kind.ATOMIC, "shfl": Kind.COLLECTIVE, "redux": Kind.COLLECTIVE}
_SHARED_BASE = "global_smem"  # Triton's name for the start of shared memory
_IMMEDIATE = re.compile(rf"-?\d\w*|{_SHARED_BASE}")
_REGISTER = re.compile(r"%(p|r|rs|rd|f|fd)\d+|%temp|[^%].*")  # inline assembly names its own, with no %
_ADDRESS = re.compile(r"\[ ?(?P<base>[^]+ ]+) ?(?:\+ ?(?P<offset>-?\d+))? ?\]")


class Program(NamedTuple):
    code: np.ndarray  # of machine.INSTRUCTION
    register_count: int
    parameter_count: int
    immediates: list[int]  # their bits
    threads: int
    shared_element_bytes: int  # of the smallest access to shared memory
    sources: list[str]  # each instruction's text, and its line of Python
    groups: dict[str, list[int]]  # the instructions that are counted under each name


class _Statement(NamedTuple):
    source: str
    guard: str | None
    negated: bool
    opcode: str
    operands: list[str]  # an address is always the first
    offset: int  # from that address
    label: str | None  # of a branch's target


def decode(text):
    """The program of a module that has one entry, and calls nothing."""
    files = {number: "/".join(Path(path).parts[-2:]) for number, path in re.findall(r'\.file\s+(\d+) "(.*?)"', text)}
    entry = re.sub(r"//.*", "", text).split(".entry")[1]
    header, body = entry.split("{", 1)
    body = re.split(r"\.file|\.section", body)[0]

    statements, labels = _read_body(body, files)
    parameters = re.findall(r"\.param .*?(\w+_param_\d+)", header)
    registers, immediates = _number_registers(statements, parameters)
    shared_bits = [int(bits) for bits in re.findall(r"\.shared\S*\.[bsuf](\d+)", body)]
    return Program(
        code=_encode(statements, labels, registers),
        register_count=len(registers),
        parameter_count=len(parameters),
        immediates=[_bits(token) for token in immediates],
        threads=int(re.search(r"\.reqntid (\d+)", header)[1]),
        shared_element_bytes=min(shared_bits, default=8) // 8,
        sources=[statement.source for statement in statements],
        groups=_group(statements),
    )


def _read_body(body, files):
    """The statements, and the number of the one that follows each label."""
    statements, labels, place = [], {}, ""
    for line in body.splitlines():
        if location := re.match(r"\s*\.loc\s+(\d+) (\d+)", line):
            place = f"{files[location[1]]}:{location[2]}"
        elif label := re.match(r"(\S+):", line):
            labels[label[1]] = len(statements)
        else:
            for part in line.split(";"):
                text = " ".join(part.split()).lstrip("{} ")
                if text and not text.startswith("."):
                    statements.append(_parse(text, place))
    return statements, labels


def _parse(text, place):
    negation, guard, opcode, rest = re.fullmatch(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", text).groups()
    element_type = opcode.split(".")[-1]
    offset, label = 0, None
    if _CONTROL.get(opcode) == Kind.BRANCH:
        label, rest = rest, ""
    elif opcode.startswith("ld.param"):  # parameters are held in registers
        opcode = f"mov.{element_type}"
        rest = re.sub(r"[][]", "", rest)
    elif address := _ADDRESS.search(rest):
        offset = int(address["offset"] or 0)
        rest = f"{address['base']}, {rest.replace(address[0], '')}"
    elif opcode.startswith("mov") and "{" in rest:
        direction = "unpack" if rest.startswith("{") else "pack"
        opcode = f"{direction}.{rest.count(',')}.{element_type}"

    is_part_of_a_warp = opcode == "bar.warp.sync" and rest != "-1"
    is_named_barrier = opcode == "bar.sync" and rest != "0"
    if is_part_of_a_warp or is_named_barrier or re.search(r"[|!+]", rest):
        raise NotImplementedError(f"The emulator does not know the operands of `{text}`.")
    operands = re.findall(r"[^\s,{}]+", rest)
    return _Statement(f"`{text}` ({place})", guard, bool(negation), opcode, operands, offset, label)


def _number_registers(statements, parameters):
    """The number of every operand's register, in the order that the machine fills them, and the immediates."""
    tokens = dict.fromkeys(token for each in statements for token in (each.guard, *each.operands) if token)
    immediates = [token for token in tokens if _IMMEDIATE.fullmatch(token)]
    filled = dict.fromkeys([*machine.SPECIAL_REGISTERS, *parameters, *immediates])
    variables = [token for token in tokens if token not in filled]
    if unknown := [name for name in variables if not _REGISTER.fullmatch(name)]:
        raise NotImplementedError(f"The emulator does not know the registers {unknown}.")
    return {name: number for number, name in enumerate([*filled, *variables])}, immediates


def _encode(statements, labels, registers):
    handlers = machine.find_handlers({statement.opcode for statement in statements} - set(_CONTROL))
    rows = []
    for statement in statements:
        kind = _CONTROL.get(statement.opcode) or _SCHEDULED.get(statement.opcode.split(".")[0], Kind.PLAIN)
        guard = registers[statement.guard] if statement.guard else -1
        offset = labels[statement.label] if statement.label else statement.offset
        operands = [registers[operand] for operand in statement.operands]
        operands += [0] * (machine.MOST_OPERANDS - len(operands))
        rows.append((handlers.get(statement.opcode, 0), kind, guard, statement.negated, offset, operands))
    return np.array(rows, machine.INSTRUCTION)


def _bits(immediate):
    if immediate == _SHARED_BASE:
        return 0
    if immediate.startswith(("0f", "0d")):  # a float32 or a float64, in hexadecimal
        return int(immediate[2:], 16)
    return int(immediate.rstrip("U"), 0) % 2**64


def _group(statements):
    """Every instruction counts under "all", and under its own name or, if it is float64 arithmetic, under "f64"."""
    groups = defaultdict(list)
    for row, statement in enumerate(statements):
        is_float64 = re.fullmatch(r"(add|sub|mul|fma)\S*f64", statement.opcode)
        name = re.match(r"bar\.warp|\w+", statement.opcode)[0]
        groups["all"].append(row)
        groups["f64" if is_float64 else name].append(row)
    return groups
