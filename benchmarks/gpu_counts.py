"""What can be counted of the stream's kernels without a card: PYTHONPATH=. python benchmarks/gpu_counts.py

They run in the tests' emulator, which needs gcc. Of all the lengths, those with the fewest and the most steps for
a cell are run.
"""

import triton
from recording import report

from tests.emulation import emulator
from tests.solvers.gpu.counts import CARDS, backward_use, cost, steps_for_a_cell

# A lane holds four points, so a multiple of four is the best among its neighbours, and one more is the worst.
LENGTHS = [length for length in range(16, 1025) if length % 4 < 2]
TRIED = 15  # lengths at each end of that ranking
PATHS = 150  # enough to fill a card at any of those lengths
SHORTEST_OF_SEVERAL_WARPS = 129


def instructions(name, backward):
    ranked = sorted(LENGTHS, key=lambda length: steps_for_a_cell(name, length, backward=backward))
    tried = {*ranked[:TRIED], *ranked[-TRIED:], 64, 65}
    counts = {length: cost(name, length, backward=backward, device="cpu").instructions for length in tried}
    best, worst, second = min(counts, key=counts.get), *sorted(counts, key=counts.get, reverse=True)[:2]
    row = {"card": name, "pass": "backward" if backward else "forward"}
    row |= {"best length": best, "at best": counts[best], "worst length": worst, "at worst": counts[worst]}
    row |= {"worst over best": counts[worst] / counts[best], "next worst over best": counts[second] / counts[best]}
    return row | {"at 64": counts[64], "at 65": counts[65]}


def use(name):
    uses = [backward_use(name, PATHS, length, symmetric=symmetric) for length in LENGTHS for symmetric in (False, True)]
    barriers = cost(name, SHORTEST_OF_SEVERAL_WARPS, backward=False, device="cpu", count=2).barriers
    row = {"card": name, "fewest threads": min(each.threads for each in uses)}
    return row | {"most scratch": max(each.memory for each in uses), "barriers in a step": barriers}


if __name__ == "__main__":
    emulator.install()
    hardware = f"PTX for sm_90 in an emulator, triton {triton.__version__}"
    command = "PYTHONPATH=. python benchmarks/gpu_counts.py"
    report("gpu_use", map(use, CARDS), command, hardware)
    passes = [("H100", False), *((name, True) for name in CARDS)]  # the forward pass hardly depends on the memory
    report("gpu_instructions", (instructions(*each) for each in passes), command, hardware)
