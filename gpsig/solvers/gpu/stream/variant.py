"""What a streaming kernel is compiled for. No count of paths is part of it, and a length only through `lanes`."""

from dataclasses import dataclass
from functools import cache

import triton.language as tl

from gpsig.solvers.gpu.arithmetic import SOURCE_DIGEST
from gpsig.solvers.tile import Leaf


@dataclass(frozen=True)
class Variant:
    """A program has `lanes` threads, and as many whole teams as fit among them."""

    top_size: tl.constexpr  # numbers in a cell's top edge
    side_size: tl.constexpr
    corner_size: tl.constexpr
    gridded: tl.constexpr  # whether every cell's last corner is a result
    height: tl.constexpr  # points of x to a lane
    lanes: tl.constexpr
    edged: tl.constexpr  # whether the grids are blocks, with edges that enter and leave
    weighted: tl.constexpr  # whether steps have weights
    features: tl.constexpr  # 0 if each leaf's distances or inner products come from memory, as a plane
    profiles: tl.constexpr
    bounds: tl.constexpr  # leaf i has the features bounds[2 i]:bounds[2 i + 1]
    leaves: tl.constexpr
    terms: tl.constexpr
    parameters: tl.constexpr
    # A lane's record of a step, for the backward pass: the top edge, each row's increment, and then room for each
    # row's side edge, which is seldom used.
    record_size: tl.constexpr
    state_size: tl.constexpr  # the most numbers that a lane carries from one piece of a sweep to the next
    source: str = SOURCE_DIGEST


@cache
def make_variant(
    leaves: tuple[Leaf, ...],
    terms: tuple[tuple[int, ...], ...],
    *,
    top_size: int,
    side_size: int,
    gridded: bool,
    height: int,
    lanes: int,
    edged: bool,
    weighted: bool,
    from_planes: bool,
) -> Variant:
    features = 0 if from_planes else leaves[-1].stop
    parameters = len(terms) + 2 * len(leaves)
    fields = {
        "top_size": top_size,
        "side_size": side_size,
        "corner_size": side_size - top_size,
        "gridded": gridded,
        "height": height,
        "lanes": lanes,
        "edged": edged,
        "weighted": weighted,
        "features": features,
        "profiles": tuple(int(leaf.profile) for leaf in leaves),
        "bounds": () if from_planes else tuple(bound for leaf in leaves for bound in (leaf.start, leaf.stop)),
        "leaves": len(leaves),
        "terms": terms,
        "parameters": parameters,
        "record_size": top_size + height + height * side_size,
        "state_size": max(height * (side_size + 1) + top_size + 1, (height + 1) * features + height + parameters),
    }
    return Variant(**{name: tl.constexpr(value) for name, value in fields.items()})
