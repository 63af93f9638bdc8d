"""The emulator runs small kernels rightly, and notices when their PTX is broken."""

import re

import pytest
import torch

triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from tests.emulation import emulator  # noqa: E402

pytestmark = [pytest.mark.cuda, pytest.mark.ptx, pytest.mark.quick, pytest.mark.usefixtures("emulation", "poisoned")]

BARRIER = r"bar\.sync\s+0;"
COUNT = 120  # numbers, so that the last lanes of a block of 128 are masked


@triton.jit
def double(source, target, count):
    positions = tl.program_id(0) * 32 + tl.arange(0, 32)
    values = tl.load(source + positions, mask=positions < count)
    tl.store(target + positions, 2 * values, mask=positions < count)


@triton.jit
def reverse_repeatedly(source, target, times, lanes: tl.constexpr):
    """Within a warp a gather is a shuffle. Between warps it goes through shared memory."""
    positions = tl.arange(0, lanes)
    values = tl.load(source + positions)
    for _ in range(times):
        values = tl.gather(values, lanes - 1 - positions, 0)
    tl.store(target + positions, values)


@triton.jit
def reverse_through_scratch(source, scratch, target):
    positions = tl.arange(0, 128)
    tl.store(scratch + positions, tl.load(source + positions))
    tl.debug_barrier()
    tl.store(target + positions, tl.load(scratch + 127 - positions))


@triton.jit
def divide_from_a_queue(queue, target, count, divisor):
    task = tl.atomic_add(queue, 1, sem="relaxed")
    while task < count:
        tl.store(target + task, task // divisor)
        task = tl.atomic_add(queue, 1, sem="relaxed")


def numbers(count):
    return torch.arange(count, dtype=torch.float64, device="cuda")


# Each of these returns its result, and the right one.


def doubling():
    source = numbers(COUNT)
    target = torch.empty_like(source)
    double[(4,)](source, target, COUNT, num_warps=1)
    return target, 2 * source


def reversing(warps):
    source = numbers(32 * warps)
    target = torch.empty_like(source)
    reverse_repeatedly[(1,)](source, target, 3, len(source), num_warps=warps)
    return target, source.flip(0)


def shuffling():
    return reversing(warps=1)


def sharing():
    return reversing(warps=4)


def scratching():
    source = numbers(128)
    scratch, target = torch.empty_like(source), torch.empty_like(source)
    reverse_through_scratch[(1,)](source, scratch, target, num_warps=4)
    return target, source.flip(0)


def queueing(divisor=3):
    queue = torch.zeros(1, dtype=torch.int32, device="cuda")
    target = torch.empty(20, dtype=torch.int32, device="cuda")
    divide_from_a_queue[(3,)](queue, target, len(target), divisor, num_warps=1)
    return target, numbers(20).int() // 3


def replacing(pattern, replacement, which=None):
    """An edit of every match in the PTX, or only of the one with this index."""

    def edit(text):
        matches = list(re.finditer(pattern, text))
        assert matches, pattern
        for match in reversed(matches if which is None else [matches[which]]):
            text = text[: match.start()] + match.expand(replacement) + text[match.end() :]
        return text

    return edit


def in_some_threads(limit, instruction):
    """PTX that skips an instruction in the threads from `limit` on."""
    return f"setp.ge.u32 skips, %tid.x, {limit};\n@skips bra SKIPPED;\n{instruction}\nSKIPPED:\n"


GLOBAL_STORE = r"(st\.global\.b64 \[ \S+ \+) 0"
MUTANTS = {  # the job, the edit, and the start of the fault's description
    "a store shifted by a number": (doubling, replacing(GLOBAL_STORE, r"\1 8"), r"out of bounds at target\[120\]"),
    "a store shifted by half a number": (doubling, replacing(GLOBAL_STORE, r"\1 4"), "misaligned at target"),
    "a load with no mask": (doubling, replacing(r"@%p\d+ (ld\.global)", r"\1"), r"out of bounds at source\[120\]"),
    "programs that share their addresses": (doubling, replacing(r"%ctaid\.x", "0"), "race at target"),
    "scratch never written": (scratching, replacing(r"st\.global.*", "", 0), "uninitialised read at scratch"),
    "scratch with no barrier": (scratching, replacing(BARRIER, ""), "race at scratch"),
    "shared memory never written": (sharing, replacing(r"(@%p\d+ )?st\.shared.*", ""), "uninitialised read"),
    "shared memory overrun": (sharing, replacing(r", global_smem;", ", 8;"), "out of bounds at address 1024"),
    "no barrier before a shared store": (sharing, replacing(BARRIER, "", 0), "race"),
    "no barrier before a shared load": (sharing, replacing(BARRIER, "", 1), "race"),
    "a barrier that a warp skips": (scratching, replacing(BARRIER, in_some_threads(96, r"\g<0>")), "deadlock"),
    "a shuffle that lanes skip": (shuffling, replacing(r"shfl.*", in_some_threads(16, r"\g<0>"), 0), "deadlock"),
    "a queue that does not advance": (queueing, replacing(r"(atom\S+ \S+ \[.*\],) \S+;", r"\1 0;"), "endless"),
}


@pytest.fixture
def emulation(is_emulated):
    if not is_emulated:
        pytest.skip("tests the emulator, which a real card does not use")
    emulator.settings.fuel = 10**5


each_order = pytest.mark.parametrize("order", [0, 1, 2])


@each_order
@pytest.mark.parametrize("job", [doubling, shuffling, sharing, scratching, queueing])
def test_a_sound_kernel_gives_the_right_result(job, order):
    emulator.settings.order = order
    assert torch.equal(*job())


@each_order
@pytest.mark.parametrize("name", MUTANTS)
def test_broken_ptx_is_a_fault_in_any_order_of_warps(name, order):
    job, edit, fault = MUTANTS[name]
    emulator.settings.order = order
    emulator.settings.edit = edit
    with pytest.raises(emulator.Fault, match=rf"\n  {fault}.*emulation/test_emulator\.py:\d+"):
        job()


def test_a_zero_divisor_is_a_fault():
    with pytest.raises(emulator.Fault, match="zero divisor"):
        queueing(divisor=0)


def test_a_shuffle_from_the_wrong_lane_changes_the_result():
    emulator.settings.edit = replacing(r"shfl\.sync\.idx", "shfl.sync.bfly")
    assert not torch.equal(*shuffling())


def test_a_race_that_is_let_pass_makes_the_result_depend_on_the_order_of_warps():
    emulator.settings.edit = replacing(BARRIER, "")
    emulator.settings.ignored = ("race", "uninitialised read")
    upwards, _ = scratching()
    emulator.settings.order = 1
    downwards, _ = scratching()
    assert upwards.isnan().tolist() == [True] * 64 + [False] * 64
    assert downwards.isnan().tolist() == [False] * 64 + [True] * 64


def test_an_unknown_opcode_is_refused():
    emulator.settings.edit = replacing(r"ld\.global", "ld.local")
    with pytest.raises(NotImplementedError, match=r"ld\.local"):
        doubling()


def test_a_launch_is_counted():
    doubling()
    ((kernel, blocks, warps, counts),) = emulator.settings.launches
    assert (kernel, blocks, warps) == ("emulation.double", 4, 1)
    assert (counts["ld"], counts["f64"], counts["st"]) == (4, 4, 4)
    assert counts["sectors"] == 2 * COUNT * 8 / 32


def test_a_tensor_on_the_cpu_is_refused():
    with pytest.raises(ValueError, match="target cannot be accessed"):
        double[(1,)](numbers(32), numbers(32).cpu(), 32, num_warps=1)
