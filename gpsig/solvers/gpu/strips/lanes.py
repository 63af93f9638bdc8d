"""Which pair each lane has, and where its numbers are. Every tensor in the kernels has one element for each lane."""

# mypy: disable-error-code="assignment"

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Job(NamedTuple):
    """A tile's tensors. One that the tile lacks is a stand-in that is never read."""

    x: Any  # points and step weights have `Variant.lanes` paths interleaved
    x_weights: Any
    x_lengths: Any
    y: Any
    y_weights: Any
    y_lengths: Any
    parameters: Any
    tables: Any
    top: Any
    side: Any
    start: Any  # a tensor, since Triton would round a float to 32 bits
    queue: Any  # the number of the next task


class Results(NamedTuple):
    """A `Solution`, or its gradients."""

    corners: Any
    top: Any
    side: Any
    trace: Any


class Gradients(NamedTuple):
    """Each pair's own gradients, zero at first. Those of x and y are interleaved as their points are."""

    x: Any
    y: Any
    parameters: Any
    top: Any
    side: Any


class Sizes(NamedTuple):
    pairs: Any
    n: Any
    m: Any
    x_steps: Any
    y_steps: Any
    upper: Any
    has_edges: Any
    traced: Any


class Pair(NamedTuple):
    """Each lane's pair. A lane without one has -1 rows and columns, which masks all that it would write."""

    slot: Any  # its position among the tile's G x n x m
    rows: Any
    columns: Any
    most_rows: Any  # of any lane
    most_columns: Any
    x: Any
    y: Any
    x_weights: Any
    y_weights: Any
    parameters: Any


@triton.jit
def find_pair(job: Job, sizes: Sizes, task: tl.tensor, variant: tl.constexpr) -> Pair:
    lane = tl.arange(0, variant.lanes)
    number = task * variant.lanes + lane
    live = number < sizes.pairs
    number = tl.minimum(number, sizes.pairs - 1)
    n = sizes.n.to(tl.int64)
    m = sizes.m.to(tl.int64)
    each = tl.where(sizes.upper != 0, n * (n - 1) // 2, n * m)
    batch = number // each
    i = number % each // m
    j = number % each % m
    if sizes.upper != 0:  # rows i and n - 2 - i of the triangle have n pairs between them
        folded = j >= n - 1 - i
        i, j = tl.where(folded, n - 2 - i, i), tl.where(folded, j, i + 1 + j)
    x_path = batch * n + i
    y_path = batch * m + j
    rows = tl.where(live, tl.load(job.x_lengths + x_path) - 1, -1)
    columns = tl.where(live, tl.load(job.y_lengths + y_path) - 1, -1)
    return Pair(
        x_path * m + j,
        rows,
        columns,
        tl.max(rows),
        tl.max(columns),
        interleaved(job.x, x_path, sizes.x_steps + 1, variant.features, variant),
        interleaved(job.y, y_path, sizes.y_steps + 1, variant.features, variant),
        interleaved(job.x_weights, x_path, sizes.x_steps, 1, variant),
        interleaved(job.y_weights, y_path, sizes.y_steps, 1, variant),
        job.parameters + batch * variant.parameters,
    )


@triton.jit
def interleaved(
    base: tl.tensor, index: tl.tensor, count: tl.tensor, width: tl.constexpr, variant: tl.constexpr
) -> tl.tensor:
    """The first number of the `index`-th of many arrays `(count, width)`. Its next is `variant.lanes` further on."""
    return base + index // variant.lanes * count * (width * variant.lanes) + index % variant.lanes


@triton.jit
def count_strips(pair: Pair, variant: tl.constexpr) -> tl.tensor:
    return (pair.most_rows - 1) // variant.height + 1


@triton.jit
def step_record(trail: tl.tensor, step: tl.tensor, variant: tl.constexpr) -> tl.tensor:
    """Where a step's numbers are kept. Each even step's are preceded by the sides that entered it."""
    size: tl.constexpr = variant.sides_size + 2 * variant.step_size
    return (
        trail
        + (tl.cast(step // 2, tl.int64) * size + variant.sides_size + step % 2 * variant.step_size) * variant.lanes
    )
