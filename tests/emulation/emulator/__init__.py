"""Runs the PTX that Triton compiles for a card, on the CPU, and checks its every access to memory.

After `install()`, a launch works on the memory of the tensors that it is given, and `settings` steers it. It raises
`Fault`, with the tensor, the index, the thread and the line of Python, on:

- an access outside the tensor that its pointer came from, or a misaligned one;
- a race in shared or global memory, whatever the schedule;
- a read of shared memory that nobody wrote, or of a buffer from `empty` under `torch.use_deterministic_algorithms`;
- a barrier or a shuffle that not every thread reaches, a zero integer divisor, or an endless loop.

Torch fills such a buffer with NaN, so a NaN in the input is taken for an uninitialised read. See `settings.ignored`.
"""

from tests.emulation.emulator.launcher import Fault, install, settings

__all__ = ["Fault", "install", "settings"]
