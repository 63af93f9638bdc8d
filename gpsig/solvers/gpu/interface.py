"""What the kernels of both mappings are compiled for, and what they write."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import triton.language as tl

from gpsig.solvers.gpu.arithmetic import SOURCE_DIGEST
from gpsig.solvers.gpu.card import aligned
from gpsig.solvers.tile import Leaf, Solution, Tile, mirror


class Results(NamedTuple):
    """A `Solution`, or its gradients."""

    corners: Any  # the values, a name that Triton keeps for itself
    top: Any
    side: Any
    trace: Any


class Gradients(NamedTuple):
    """Where the backward pass writes. No two pairs or teams share an address, so Torch's sums repeat exactly."""

    x: Any
    y: Any
    planes: Any  # as the stream's `Job.planes`, which it may be: each entry's pull, as `compare_back` takes it
    parameters: Any
    top: Any
    side: Any


@dataclass(frozen=True)
class Variant:
    """What a kernel is compiled for. No count of paths is part of it, and a length only through a stream's `lanes`."""

    top_size: tl.constexpr  # numbers in a cell's top edge
    side_size: tl.constexpr
    corner_size: tl.constexpr
    height: tl.constexpr  # rows of cells to a lane
    lanes: tl.constexpr  # threads to a program
    features: tl.constexpr  # 0 if each leaf's distances or inner products come from memory, as a plane
    profiles: tl.constexpr
    bounds: tl.constexpr  # leaf i has the features bounds[2 i]:bounds[2 i + 1]
    leaves: tl.constexpr
    terms: tl.constexpr
    parameters: tl.constexpr
    # For strips.
    sides_size: tl.constexpr  # numbers in the edges that cross a strip between two columns
    step_size: tl.constexpr  # numbers that a lane keeps of each step for the backward pass
    # For the stream.
    gridded: tl.constexpr  # whether every cell's last corner is a result
    edged: tl.constexpr  # whether the grids are blocks, with edges that enter and leave
    weighted: tl.constexpr  # whether steps have weights
    record_size: tl.constexpr  # of a step: the top edge, each row's increment, and room for its seldom kept side edge
    state_size: tl.constexpr  # the most numbers that a lane carries from one piece of a sweep to the next
    source: str = SOURCE_DIGEST


@cache
def make_variant(
    leaves: tuple[Leaf, ...],
    terms: tuple[tuple[int, ...], ...],
    top_size: int,
    side_size: int,
    height: int,
    lanes: int,
    *,
    gridded: bool = False,
    edged: bool = False,
    weighted: bool = False,
    from_planes: bool = False,
) -> Variant:
    features = 0 if from_planes else leaves[-1].stop
    parameters = len(terms) + 2 * len(leaves)
    fields = {
        "top_size": top_size,
        "side_size": side_size,
        "corner_size": side_size - top_size,
        "height": height,
        "lanes": lanes,
        "features": features,
        "profiles": tuple(int(leaf.profile) for leaf in leaves),
        "bounds": () if from_planes else tuple(bound for leaf in leaves for bound in (leaf.start, leaf.stop)),
        "leaves": len(leaves),
        "terms": terms,
        "parameters": parameters,
        "sides_size": height * side_size,
        "step_size": len(leaves) * (height + 1),
        "gridded": gridded,
        "edged": edged,
        "weighted": weighted,
        "record_size": top_size + height + height * side_size,
        "state_size": max(height * (side_size + 1) + top_size + 1, (height + 1) * features + height + parameters),
    }
    return Variant(**{name: tl.constexpr(value) for name, value in fields.items()})


def as_results(solution: Solution) -> Results:
    """The values stand in for any part that the solution lacks, and are never touched in its place."""
    return Results(*(solution.values if part is None else part for part in solution))


def results_gradients(tile: Tile, gradient: Solution) -> Results:
    """Those of the pairs that were solved. A trace has none."""
    d_values = mirror(gradient.values) if tile.upper else gradient.values
    d_top, d_side = (None if edge is None else aligned(edge) for edge in (gradient.top, gradient.side))
    return as_results(Solution(aligned(d_values), d_top, d_side))
