"""The Triton kernels compiled for real cards, which needs none. For a table: python -m tests.solvers.gpu.binaries"""

import re
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from gpsig.solvers.gpu import card
from gpsig.solvers.tile import Profile
from tests.solvers.gpu.cases import MAPPINGS, Case, make_tile

RBF = Case("thread", order=4, leaves=((Profile.GAUSSIAN, 4),))
STREAM = RBF._replace(mapping="stream")
SHORTEST_SWEEP = 100  # instructions; any shorter loop is bookkeeping


def compile_launches(call, capability=90):
    """The binaries that `call` would launch."""
    binaries = []
    run = triton.runtime.JITFunction.run

    def compile_only(kernel, *arguments, grid, warmup, **options):
        binaries.append(run(kernel, *arguments, grid=grid, warmup=True, **options))

    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: None,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    with (
        patch.object(triton.runtime.JITFunction, "run", compile_only),
        patch.object(triton.runtime.jit, "driver", SimpleNamespace(active=driver)),
        patch.object(card, "describe", lambda device: card.Card(132, 80 * 2**30)),
    ):
        call()
    return binaries


def build(case, capability=90):
    """The binaries of a case's value and gradients."""
    tile, _ = make_tile(case, "cpu")
    return compile_launches(lambda: MAPPINGS[case.mapping].solve(tile).values.sum().backward(), capability)


class Usage(NamedTuple):
    registers: int
    spilled_bytes: int


def _dump(binary, option):
    with TemporaryDirectory() as folder:
        file = Path(folder, "kernel.cubin")
        file.write_bytes(binary.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, option, file]
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout


def usage(binary):
    found = re.search(r"REG:(\d+) STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", _dump(binary, "-res-usage"))
    registers, stack, local = map(int, found.groups())
    return Usage(registers, stack + local)


class Sweep(NamedTuple):
    """The instructions of an innermost long loop."""

    total: int
    float64: int
    spills: int


def sweeps(binary):
    lines = {
        int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/ +(.*?);", _dump(binary, "-sass"))
    }
    jumps = {end: re.search(r"\bBRA\b.* 0x([0-9a-f]+)", text) for end, text in lines.items()}
    spans = [(int(jump[1], 16), end) for end, jump in jumps.items() if jump]
    bodies = {span: [text for at, text in lines.items() if span[0] <= at <= span[1]] for span in spans}
    loops = [span for span, body in bodies.items() if len(body) >= SHORTEST_SWEEP]
    innermost = [span for span in loops if not any(span[0] <= other[0] and other[1] < span[1] for other in loops)]
    patterns = ("", r"\bD(ADD|MUL|FMA)\b", r"\b(LDL|STL)\b")
    return [
        Sweep(*(sum(bool(re.search(pattern, text)) for text in bodies[span]) for pattern in patterns))
        for span in innermost
    ]


if __name__ == "__main__":
    print(f"Triton {triton.__version__}, RBF on 4 channels. A step of a loop is four cells.\n")
    print("| Card | Mapping | Type | Order | Kernel | Registers | Spills | Instructions in a step (float64 ones) |")
    print("|---" * 8 + "|")
    for capability in (80, 90):
        for case in (STREAM, STREAM._replace(order=2), STREAM._replace(dtype=torch.float32), RBF):
            for binary in build(case, capability):
                loops = " + ".join(f"{total} ({wide})" for total, wide, _ in sweeps(binary))
                row = [f"sm_{capability}", case.mapping, case.dtype, case.order, binary.name, *usage(binary), loops]
                print("|", " | ".join(map(str, row)), "|")
