"""The pieces in which a task is swept, and the scratch memory that joins them.

A piece is some consecutive steps of one band. The forward kernel sweeps each band whole. In the backward kernel each
step leaves a record in a trail, which holds only the last few pieces. Each earlier one is swept a second time, from the
edge above its band and a checkpoint of the lanes' registers. So the trail need not grow with the paths.
"""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl

from gpsig.solvers.gpu.stream import layout
from gpsig.solvers.gpu.stream.lanes import Lane, Sizes

# A program's first states are those that the two adjoint passes carry from piece to piece. Checkpoints follow.
SWEEP_BACK_STATE = tl.constexpr(0)
PULL_BACK_STATE = tl.constexpr(1)
_ADJOINT_STATES = tl.constexpr(layout.ADJOINT_STATES)
EDGE_GROUP = tl.constexpr(layout.EDGE_GROUP)


class Buffers(NamedTuple):
    """The memory of a launch. All but the queue have a row for each program."""

    queue: Any  # the next task
    edges: Any  # between bands
    trails: Any
    marks: Any  # whether a record has side edges
    states: Any


class Room(NamedTuple):
    """The sizes of a program's scratch, as in `layout.Layout`."""

    band_edges: Any
    edge_length: Any
    held: Any
    piece_steps: Any
    states: Any


class Scratch(NamedTuple):
    """One program's part of the `Buffers`."""

    edges: Any
    trail: Any
    marks: Any
    states: Any
    room: Room
    teams: Any


class Piece(NamedTuple):
    start: Any  # its first step
    stop: Any
    ends_band: Any
    is_first_sweep: Any  # false on the way back
    leaves_trail: Any  # whether it is to be swept now, with records
    first_record: Any  # in the trail
    checkpoint: Any  # the state from which it starts, unless it starts a band


@triton.jit
def own_scratch(buffers: Buffers, room: Room, sizes: Sizes, variant: tl.constexpr) -> Scratch:
    program = tl.program_id(0).to(tl.int64)
    first_step = program * room.held * room.piece_steps
    return Scratch(
        buffers.edges + program * room.band_edges * room.edge_length * (variant.top_size + 1),
        buffers.trails + first_step * (variant.record_size * variant.lanes),
        buffers.marks + first_step * variant.lanes,
        buffers.states + program * room.states * (variant.state_size * variant.lanes),
        room,
        variant.lanes // sizes.team,
    )


@triton.jit
def whole_band(steps: tl.tensor) -> Piece:
    return Piece(0, steps, True, True, False, 0, 0)


@triton.jit
def find_piece(room: Room, steps: tl.tensor, pieces: tl.tensor, turn: tl.tensor) -> tl.tuple:
    """The band and the piece of this turn. Turns count up through the pieces, and then down again."""
    is_first_sweep = turn < pieces
    number = tl.minimum(turn, 2 * pieces - 1 - turn)
    in_each_band = tl.cdiv(steps, room.piece_steps)
    band = number // in_each_band
    start = number % in_each_band * room.piece_steps
    stop = tl.minimum(start + room.piece_steps, steps)
    place = number - tl.maximum(pieces - room.held, 0)  # negative for those that the trail does not hold at first
    leaves_trail = is_first_sweep == (place >= 0)
    first_record = tl.maximum(place, 0) * room.piece_steps
    checkpoint = _ADJOINT_STATES + number - band - 1
    return band, Piece(start, stop, stop == steps, is_first_sweep, leaves_trail, first_record, checkpoint)


@triton.jit
def trail_record(scratch: Scratch, piece: Piece, step: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """Each lane's record of a step. Its numbers lie `lanes` apart."""
    record = (piece.first_record + step - piece.start).to(tl.int64)
    return scratch.trail + record * (variant.record_size * variant.lanes) + tl.arange(0, variant.lanes)


@triton.jit
def trail_mark(scratch: Scratch, piece: Piece, step: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    return scratch.marks + ((piece.first_record + step - piece.start) * variant.lanes + tl.arange(0, variant.lanes))


@triton.jit
def checkpoint(scratch: Scratch, number: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """Each lane's room for one state. Its numbers lie `lanes` apart."""
    return scratch.states + (number * (variant.state_size * variant.lanes) + tl.arange(0, variant.lanes))


@triton.jit
def band_edge(scratch: Scratch, band: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """The edge under this band."""
    number = band % tl.maximum(scratch.room.band_edges, 1)
    return scratch.edges + number.to(tl.int64) * scratch.room.edge_length * (variant.top_size + 1)


@triton.jit
def edge_entry(scratch: Scratch, sizes: Sizes, lane: Lane, step: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """Where each lane's point of the stream is in a `band_edge`. Its numbers lie `EDGE_GROUP` apart.

    Teams take entries in turn, and the numbers of a group of entries alternate, so that the teams' loads coalesce.
    """
    entry = (step - lane.rank) * scratch.teams + tl.arange(0, variant.lanes) // sizes.team
    return entry + (entry & -EDGE_GROUP) * variant.top_size
