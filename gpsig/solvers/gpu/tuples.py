"""Tuples of numbers in a thread's registers, and their way to and from memory.

Every tensor here has one element for each lane, so each member of a tuple is one register of each thread.
"""

# mypy: disable-error-code="assignment"

import triton
import triton.language as tl

from gpsig.solvers.gpu.arithmetic import plus, repeat


@triton.jit
def load(pointer: tl.tensor, count: tl.constexpr, stride: tl.constexpr, mask: tl.tensor = None) -> tl.tuple:
    """A tuple of numbers, which are 0 where masked."""
    numbers = zeros(pointer, count)
    # LLVM unrolls this. Unrolled here, each load would make Triton's coalescing pass search the whole kernel.
    for _ in range(count):
        number = tl.load(pointer) if mask is None else tl.load(pointer, mask, 0)
        numbers = numbers[1:] + (number,)  # noqa: RUF005
        pointer = pointer + stride
    return numbers


@triton.jit
def store(pointer: tl.tensor, numbers: tl.tuple, stride: tl.constexpr, mask: tl.tensor = None) -> None:
    for _ in range(len(numbers)):
        tl.store(pointer, numbers[0], mask)
        numbers = numbers[1:] + numbers[:1]
        pointer = pointer + stride


@triton.jit
def accumulate(pointer: tl.tensor, numbers: tl.tuple, stride: tl.constexpr, mask: tl.tensor) -> None:
    store(pointer, plus(load(pointer, len(numbers), stride, mask), numbers), stride, mask)


@triton.jit
def zeros(like: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """A tuple of zeros of the type that `like` points to."""
    return repeat(tl.full(like.shape, 0, like.dtype.element_ty), count)


@triton.jit
def load_or(pointer: tl.tensor, others: tl.tuple, stride: tl.constexpr, mask: tl.tensor) -> tl.tuple:
    """As `load`, but `others` stand where masked."""
    for _ in range(len(others)):
        others = others[1:] + (tl.load(pointer, mask, others[0]),)  # noqa: RUF005
        pointer = pointer + stride
    return others


@triton.jit
def choose(mask: tl.tensor, chosen: tl.tuple, others: tl.tuple) -> tl.tuple:
    numbers = ()
    for k in tl.static_range(len(chosen)):
        numbers += (tl.where(mask, chosen[k], others[k]),)
    return numbers


@triton.jit
def save(pointer: tl.tensor, groups: tl.tuple, stride: tl.constexpr, mask: tl.tensor) -> None:
    """`store` for a tuple of tuples, end to end."""
    for g in tl.static_range(len(groups)):
        if len(groups[g]) > 0:
            store(pointer, groups[g], stride, mask)
        pointer = pointer + len(groups[g]) * stride


@triton.jit
def restore_or(pointer: tl.tensor, others: tl.tuple, stride: tl.constexpr, mask: tl.tensor) -> tl.tuple:
    """What `save` stored, but `others` where masked."""
    groups = ()
    for g in tl.static_range(len(others)):
        groups += (load_or(pointer, others[g], stride, mask) if len(others[g]) > 0 else (),)
        pointer = pointer + len(others[g]) * stride
    return groups
