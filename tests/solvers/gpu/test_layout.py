"""The stream keeps a card busy at any length, within its share of the memory."""

import pytest

pytest.importorskip("triton")
from tests.solvers.gpu.counts import CARDS, backward_use, cost


@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("name", CARDS)
def test_the_backward_pass_fills_the_card_within_a_sixteenth_of_its_memory(name, symmetric):
    for length in (16, 17, 65, 129, 256, 341, 513, 700, 769, 1000, 1024):
        for count in (150, 250):
            use = backward_use(name, count, length, symmetric=symmetric)
            assert use.threads >= 0.75 and use.memory <= 1 / 16, (length, count)


@pytest.fixture
def counted(is_emulated):
    if not is_emulated:
        pytest.skip("only the emulator counts instructions")
    return lambda *arguments, **options: cost("H100", *arguments, device="cuda", **options)


@pytest.mark.cuda
@pytest.mark.ptx
@pytest.mark.parametrize("backward", [False, True])
def test_one_point_more_costs_little_more_for_each_cell(counted, backward):
    for length in (64, 128, 512):
        whole, longer = (counted(points, backward=backward).instructions for points in (length, length + 1))
        assert longer < 1.3 * whole


@pytest.mark.cuda
@pytest.mark.ptx
@pytest.mark.quick
@pytest.mark.parametrize("length", [129, 1024])
def test_a_forward_step_of_several_warps_has_two_barriers(counted, length):
    assert round(counted(length, backward=False, count=2).barriers) == 2
