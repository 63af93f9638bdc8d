"""What a kernel is compiled for. No length and no count of paths is part of it."""

from dataclasses import dataclass
from functools import cache

import triton.language as tl

from gpsig.solvers.gpu.arithmetic import SOURCE_DIGEST
from gpsig.solvers.tile import Leaf


@dataclass(frozen=True)
class Variant:
    """A program is one warp. Each of its lanes has a pair of its own, and sweeps a strip of rows from left to right."""

    top_size: tl.constexpr  # numbers in a cell's top edge
    side_size: tl.constexpr
    corner_size: tl.constexpr
    height: tl.constexpr  # rows of cells in a strip
    lanes: tl.constexpr  # their numbers alternate in memory, so that loads coalesce
    profiles: tl.constexpr
    bounds: tl.constexpr  # leaf i has the features bounds[2 i]:bounds[2 i + 1]
    leaves: tl.constexpr
    terms: tl.constexpr
    features: tl.constexpr
    parameters: tl.constexpr
    sides_size: tl.constexpr  # numbers in the edges that cross a strip between two columns
    step_size: tl.constexpr  # numbers that a lane keeps of each step for the backward pass
    source: str = SOURCE_DIGEST


@cache
def make_variant(
    leaves: tuple[Leaf, ...], terms: tuple[tuple[int, ...], ...], top_size: int, side_size: int, height: int, lanes: int
) -> Variant:
    fields = {
        "top_size": top_size,
        "side_size": side_size,
        "corner_size": side_size - top_size,
        "height": height,
        "lanes": lanes,
        "profiles": tuple(int(leaf.profile) for leaf in leaves),
        "bounds": tuple(bound for leaf in leaves for bound in (leaf.start, leaf.stop)),
        "leaves": len(leaves),
        "terms": terms,
        "features": leaves[-1].stop,
        "parameters": len(terms) + 2 * len(leaves),
        "sides_size": height * side_size,
        "step_size": len(leaves) * (height + 1),
    }
    return Variant(**{name: tl.constexpr(value) for name, value in fields.items()})
