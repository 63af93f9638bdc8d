"""Stands in for Triton's driver and launcher. Triton binds, specialises and compiles a kernel as for a card."""

import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.emulation import building
from tests.emulation.emulator import machine, ptx

_MOST_SHARED_BYTES = 232_448  # on an H100
_SCRATCH_POINTERS = (0, 0)  # Triton passes these after a kernel's own parameters
_SCALAR_LAYOUTS = {"i32": "i4x", "i64": "q", "fp32": "f4x"}  # in a register, for `struct`
_NAN_BITS = {torch.float64: 0x7FF8 << 48, torch.float32: 0x7FC0 << 16}
_ALIGNMENT = 64  # bytes, of Torch's allocations on the CPU
_FAULTS_SHOWN = 4


class Fault(AssertionError):
    """A kernel did something that a card does not allow, or does not define."""


class Launch(NamedTuple):
    kernel: str  # with its package, as in "stream.forward"
    blocks: int
    warps: int
    counts: Counter  # of instructions that warps issued ("all", "f64", "bar", "shfl" ...), and of 32-byte "sectors"


@dataclass
class Settings:
    capability: int = 90  # of the card that kernels are compiled for
    order: int = 0  # of blocks and warps: 0 upwards, 1 downwards, and any other is a seed
    fuel: int = 10**10  # warp instructions, after which a launch counts as endless
    ignored: tuple[str, ...] = ()  # faults to let pass, named as in `machine.FAULTS`
    edit: Callable[[str], str] | None = None  # applied to each kernel's PTX
    launches: list[Launch] = field(default_factory=list)  # so far

    def reset(self):
        vars(self).update(vars(Settings()))


settings = Settings()


def install():
    """From now on, Triton's launches in this process run in the emulator."""
    building.require("gcc")
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{settings.capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", settings.capability, machine.LANES),
    )
    triton.runtime.driver.set_active(driver)
    triton.compiler.CompiledKernel.launch_metadata = lambda *_: None
    triton.compiler.CompiledKernel.run = property(lambda binary: partial(_launch, binary))


class _Memory:
    """The tensors of a launch. Each gets addresses far from any other's, so that no stray access lands in one."""

    def __init__(self):
        self.names = []
        self.windows = []  # laid out as `machine.WINDOW`
        self._shadows = {}  # views of one storage share theirs, so that a race between them is seen

    def map(self, name, tensor):
        """Give a tensor its window, and return its first address."""
        if torch.cuda.is_available() and not tensor.is_cuda:
            raise ValueError(f"Pointer argument {name} cannot be accessed from Triton (cpu tensor?)")
        self.names.append(name)
        middle = (len(self.names) << machine.WINDOW_BITS) + (1 << (machine.WINDOW_BITS - 1))
        first = middle + tensor.data_ptr() % _ALIGNMENT
        size = tensor.element_size()
        shadows = self._shadows_of(tensor)
        self.windows.append((first, _span(tensor) * size, tensor.data_ptr(), shadows, size, _poison(tensor.dtype)))
        return first

    def describe(self, address):
        number = (address >> machine.WINDOW_BITS) - 1
        if not 0 <= number < len(self.names):
            return f"address {address}"
        first, extent, _, _, size, _ = self.windows[number]
        return f"{self.names[number]}[{(address - first) // size}] of {extent // size}"

    def _shadows_of(self, tensor):
        storage, size = tensor.untyped_storage(), tensor.element_size()
        key = storage.data_ptr(), size
        if key not in self._shadows:
            self._shadows[key] = np.zeros((storage.nbytes() // size, machine.SHADOW_BYTES), np.uint8)
        return self._shadows[key].ctypes.data + tensor.storage_offset() * machine.SHADOW_BYTES


def _span(tensor):
    """The number of elements from a tensor's first to its last."""
    if tensor.numel() == 0:
        return 0
    return 1 + sum((count - 1) * stride for count, stride in zip(tensor.shape, tensor.stride(), strict=True))


def _poison(dtype):
    """The bits that Torch fills `empty` with, under `use_deterministic_algorithms(True)`."""
    return _NAN_BITS[dtype] if dtype.is_floating_point else torch.iinfo(dtype).max


def _launch(binary, x, y, z, stream, function, metadata, launch_metadata, enter_hook, exit_hook, *arguments):
    """Takes what Triton gives its own launcher: the grid, six things that only a driver needs, and the arguments."""
    program = _decode(binary.asm["ptx"], settings.edit)
    warps = binary.metadata.num_warps
    assert y == z == 1 and 0 <= x < 2**31, f"a grid of {x, y, z}"
    assert warps <= machine.MOST_WARPS and program.threads == machine.LANES * warps
    assert binary.metadata.shared <= _MOST_SHARED_BYTES, f"{binary.metadata.shared} bytes of shared memory"
    assert not binary.metadata.global_scratch_size

    memory = _Memory()
    parameters = [*_bind(binary.src.signature, arguments, memory), *_SCRATCH_POINTERS]
    assert len(parameters) == program.parameter_count
    constants = np.array([*parameters, *program.immediates], np.uint64)
    windows = np.array(memory.windows, machine.WINDOW)
    tallies = np.zeros(len(program.code), machine.TALLY)
    machine.run(
        code=program.code.ctypes.data,
        tallies=tallies.ctypes.data,
        constants=constants.ctypes.data,
        windows=windows.ctypes.data,
        constant_count=len(constants),
        register_count=program.register_count,
        window_count=len(windows),
        blocks=x,
        warps=warps,
        shared_bytes=binary.metadata.shared,
        shared_element_bytes=program.shared_element_bytes,
        order=settings.order,
        fuel=settings.fuel,
    )

    package = binary.src.fn.module.split(".")[-2:][0]
    settings.launches.append(Launch(f"{package}.{binary.name}", x, warps, _count(program, tallies)))
    if faults := list(_describe_faults(program, tallies, memory)):
        raise Fault("\n  ".join([f"{binary.name}, at {len(faults)} instructions:", *faults[:_FAULTS_SHOWN]]))


@cache
def _decode(text, edit):
    return ptx.decode(edit(text) if edit else text)


def _bind(signature, arguments, memory):
    """The bits of each parameter. A tuple has one for each of its parts, and a constant has none."""
    for (name, kind), value in zip(signature.items(), arguments, strict=True):
        if isinstance(kind, tuple):
            parts = getattr(value, "_fields", range(len(value)))
            names = [f"{name}.{part}" for part in parts]
            yield from _bind(dict(zip(names, kind, strict=True)), value, memory)
        elif kind.startswith("*"):
            yield memory.map(name, value)
        elif kind != "constexpr":
            yield int.from_bytes(struct.pack(_SCALAR_LAYOUTS[kind], value), "little")


def _count(program, tallies):
    counts = Counter({name: int(tallies["issued"][rows].sum()) for name, rows in program.groups.items()})
    counts["sectors"] = int(tallies["sectors"].sum())
    return counts


def _describe_faults(program, tallies, memory):
    for row in tallies["fault"].nonzero()[0]:
        tally = tallies[row]
        fault = machine.FAULTS[tally["fault"]]
        if fault not in settings.ignored:
            place = memory.describe(int(tally["address"]))
            yield f"{fault} at {place}, block {tally['block']}, thread {tally['thread']}: {program.sources[row]}"
