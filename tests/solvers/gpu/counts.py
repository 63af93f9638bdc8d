"""What can be counted of the stream's kernels without a card. Paths are in float64, under RBF at order 4."""

from contextlib import contextmanager
from math import ceil
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import torch

from gpsig.solvers import planning, tiling
from gpsig.solvers.gpu import card
from gpsig.solvers.gpu.stream import backend as stream
from gpsig.solvers.gpu.stream import kernels
from gpsig.solvers.gpu.stream.lanes import LaunchMemory
from gpsig.solvers.tile import Leaf, Lift, Profile, Solution, Tile, TilePaths
from tests.emulation import emulator

CARDS = {"H100": card.Card(132, 80 * 2**30), "24 GB": card.Card(128, 24 * 2**30)}
_POINTS_IN_A_LARGE_SET = 2**17  # so a large Gram has the same number of cells at every length


class Use(NamedTuple):
    """Shares of a card."""

    threads: float
    memory: float  # for scratch


class Cost(NamedTuple):
    instructions: float  # for each cell. One counts for all the lanes of its warp, idle or not.
    barriers: float  # in each step of a warp


def gram_tile(n, m, length, device, channels=4):
    like = {"dtype": torch.float64, "device": device}
    x, y = (TilePaths(0.1 * torch.rand(1, count, length, channels, **like).requires_grad_()) for count in (n, m))
    return Tile(x, y, Lift((Leaf(Profile.GAUSSIAN, 0, channels),), ((0,),), torch.ones(1, 3, **like)), order=4)


@contextmanager
def planning_for(name):
    with patch.object(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=CARDS[name].memory)):
        budget = planning.tile_budget(torch.device("cuda"))
    with patch.object(card, "describe", lambda _: CARDS[name]), patch.object(planning, "tile_budget", lambda _: budget):
        yield


def backward_use(name, count, length, channels=4, symmetric=False):
    """The fewest threads and the most scratch among the backward launches of a Gram's tiles. None of them is run."""
    uses = []

    def note(kernel, programs, like, *arguments, lanes):
        if kernel is kernels.backward:
            (buffers,) = (argument for argument in arguments if isinstance(argument, LaunchMemory))
            scratch = sum(buffer.nbytes for buffer in buffers if buffer is not buffers.queue)
            resident = card.resident_threads(like.device, like.dtype)
            uses.append(Use(programs * lanes / resident, scratch / CARDS[name].memory))

    job = gram_tile(count, count, length, "meta", channels)._replace(upper=symmetric)
    with planning_for(name), patch.object(card, "launch", note):
        tiling.solve(job, stream.BACKEND).values.sum().backward()
    return Use(min(use.threads for use in uses), max(use.memory for use in uses))


def _plan_gram(name, length, backward, count=None):
    count = count or _POINTS_IN_A_LARGE_SET // length
    with planning_for(name):
        return stream.plan(gram_tile(count, count, length, "meta"), backward=backward)


def steps_for_a_cell(name, length, *, backward):
    """The lanes' steps for each cell of a large Gram, which `cost` follows closely. A second sweep adds a quarter."""
    variant, layout = _plan_gram(name, length, backward)
    bands = ceil(length / (layout.team * variant.height.value))
    steps = layout.chunk * length + layout.team - 1
    swept_again = backward * (1 - layout.held / (bands * ceil(steps / layout.piece_steps)))
    cells = layout.lanes // layout.team * layout.chunk * (length - 1) ** 2
    return (1 + swept_again / 4) * bands * steps * layout.lanes / cells


def cost(name, length, *, backward, device, count=None):
    """Run one task of a Gram in the emulator, laid out as the whole would be. By default the Gram is large."""
    variant, layout = _plan_gram(name, length, backward, count)
    tile = gram_tile(layout.lanes // layout.team, layout.chunk, length, device)
    with patch.object(stream, "plan", lambda tile, backward: (variant, layout._replace(tasks=1, programs=1))):
        if backward:
            stream._backward(tile, Solution(tile.x.points.new_ones(tile.shape)))
        else:
            stream._forward(tile)

    counts = emulator.settings.launches[-1].counts
    cells = tile.pairs * (length - 1) ** 2
    bands = ceil(length / (layout.team * variant.height.value))
    steps = bands * (layout.chunk * length + layout.team - 1)
    return Cost(card.WARP * counts["all"] / cells, counts["bar"] / (steps * layout.lanes / card.WARP))
