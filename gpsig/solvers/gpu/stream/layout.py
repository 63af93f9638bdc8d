"""How a tile is spread over the card: of the layouts that fit the scratch budget, the one that should end first.

Small teams leave fewer lanes without a row, and long streams lose less in filling the pipeline. Both make tasks
longer, which leaves the card idle at the end, and may leave too little room for the backward pass's trail.
"""

from collections.abc import Iterator
from functools import lru_cache
from math import ceil, sqrt
from typing import NamedTuple

# The sizes of a program. In the first, lanes pass numbers by shuffles, and in the others through shared memory.
LANES = (32, 128, 256)
EDGE_GROUP = 32  # entries of an edge between bands that are stored together
ADJOINT_STATES = 2

_CHUNKS = (1, 2, 4, 8, 16, 32, 64)  # the numbers of paths to a stream that are tried
_FORWARD_SURPLUS = 2  # that kernel needs fewer registers, so up to so many times the threads may fit

# Costs beside that of a plain step. They choose between layouts, and change a result only in its rounding.
_SECOND_SWEEP = 0.3  # its share of the backward kernel's instructions
_BARRIERS = 0.1  # an estimate, for a program of several warps
_BAND_EDGE = 0.05  # an estimate, if every lane passed its edge through memory


class Work(NamedTuple):
    """One pass over a tile, and the card that it is for."""

    backward: bool
    shape: tuple[int, int, int]
    pairs: int
    x_lanes: int  # lanes that would hold a whole path of x
    y_points: int
    edge_bytes: int  # that a lane passes on in a step
    step_bytes: int  # that it adds to the trail
    state_bytes: int  # that it keeps at a checkpoint
    threads: int  # that the card runs at once
    budget: int  # bytes of scratch


class StreamLayout(NamedTuple):
    """A launch, and the scratch of each of its programs. The module `lanes` says how that is used."""

    lanes: int  # to a program
    team: int  # lanes to a band of x
    chunk: int  # paths of y to a stream
    tasks: int
    programs: int
    band_edges: int
    edge_length: int  # entries in each of those: one for each team and each point of its stream
    piece_steps: int
    held: int  # pieces in the trail
    states: int
    duration: float  # an estimate, in steps


@lru_cache(maxsize=1024)
def choose_layout(work: Work) -> StreamLayout:
    layouts = (lay_out(work, *candidate) for candidate in _candidates(work))
    return min(layouts, key=lambda layout: layout.duration)


def lay_out(work: Work, lanes: int, team: int, chunk: int) -> StreamLayout:
    """The layout with programs, teams and streams of these sizes."""
    batches, n, m = work.shape
    teams = lanes // team
    bands = ceil(work.x_lanes / team)
    tasks = ceil(batches * n * ceil(m / chunk) / teams)
    resident = work.threads // lanes
    steps = chunk * work.y_points + team - 1
    edge_length = EDGE_GROUP * ceil(teams * chunk * work.y_points / EDGE_GROUP)
    step_cost = 1 + _BARRIERS * (lanes > LANES[0]) + _BAND_EDGE * (bands > 1) / team

    if work.backward:
        wanted = min(tasks, resident)
        band_edges = bands - 1
        lane_room = (work.budget // wanted - band_edges * edge_length * work.edge_bytes) // lanes
        piece_steps, held, states = _cut_in_pieces(work, bands, steps, lane_room)
        step_cost += _SECOND_SWEEP * (1 - held / (bands * ceil(steps / piece_steps)))
    else:
        wanted = min(tasks, _FORWARD_SURPLUS * resident)
        band_edges = min(bands - 1, 2)  # the one that a band reads, and the one that it writes
        piece_steps, held, states = steps, 0, 0

    lane_bytes = held * piece_steps * work.step_bytes + states * work.state_bytes
    scratch_bytes = lanes * lane_bytes + band_edges * edge_length * work.edge_bytes
    programs = max(1, min(wanted, work.budget // max(1, scratch_bytes)))
    waves = work.pairs / (chunk * teams * (resident if programs == wanted else min(programs, resident)))
    # On average the last wave is half empty. Starting a band takes about a step.
    duration = max(1, waves + 0.5) * bands * (steps + 1) * step_cost
    return StreamLayout(
        lanes, team, chunk, tasks, programs, band_edges, edge_length, piece_steps, held, states, duration
    )


def _cut_in_pieces(work: Work, bands: int, steps: int, lane_room: int) -> tuple[int, int, int]:
    """The longest pieces that fit a lane's room, or else those that need least, as `StreamLayout` has them."""
    # Beyond this, the checkpoints would grow by more than the trail shrinks.
    most_in_a_band = ceil(sqrt(steps * work.step_bytes / (bands * work.state_bytes)))
    for in_a_band in range(1, most_in_a_band + 1):
        piece_steps = ceil(steps / in_a_band)
        states = ADJOINT_STATES + bands * (in_a_band - 1)
        held = (lane_room - states * work.state_bytes) // (piece_steps * work.step_bytes)
        if held > 0:
            break
    return piece_steps, max(1, min(held, bands * in_a_band)), states


def _candidates(work: Work) -> Iterator[tuple[int, int, int]]:
    """Sizes of program, team and stream. Bands are as equal as can be, and so are streams."""
    m = work.shape[2]
    teams = sorted({ceil(work.x_lanes / bands) for bands in range(1, work.x_lanes + 1)})
    chunks = sorted({ceil(m / ceil(m / chunk)) for chunk in _CHUNKS})
    for team in teams:
        # A team that fits in a warp gains little from a larger program, which would have to be compiled.
        sizes = LANES[:1] if team <= LANES[0] else [lanes for lanes in LANES if lanes >= team]
        yield from ((lanes, team, chunk) for lanes in sizes for chunk in chunks)
