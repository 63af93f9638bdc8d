"""Wide paths through matrix products: a plane for each leaf, of its inner products or its squared distances.

Planes are `(leaves, G, m M, n L)` and in float64 whatever the tile's dtype, so neither TF32 nor autocast touches them.
A product gives |x - y|² only to the rounding of |x|² + |y|². So points are centred first, and the entries that have
still lost too many digits are done again by direct differences. So are the gradients of points far from the centre.
"""

# mypy: disable-error-code="assignment"

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv

from gpsig.solvers.gpu import card
from gpsig.solvers.tile import Leaf, Profile, Tile

# An entry may carry this many times the rounding error of direct differences in the tile's dtype.
_MOST_LOSS = 32
# These profiles have a slope of at most 1, so they need no more digits below this squared distance than at it.
_GENTLE = (Profile.GAUSSIAN, Profile.MATERN_32, Profile.MATERN_52)
_GENTLE_FLOOR = 0.25
# These may have an unbounded slope between near points, which would magnify a product's rounding in the gradients.
_ROUGH = (Profile.MATERN_12, Profile.TABLE)
# A product rounds a point's gradient in proportion to its distance from the centre. Up to here, two digits are lost.
_NEAR_CENTRE = 64.0

_LANES = 4 * card.WARP
_MENDED_SIDE = tl.constexpr(32)  # points to a side of the squares in which a plane is checked
_PULLED_POINTS = tl.constexpr(32)
_PULLING_POINTS = tl.constexpr(16)  # at once
_PULLED_FEATURES = tl.constexpr(4)


def make_planes(tile: Tile) -> Tensor:
    batches, n, m = tile.shape
    shape = (len(tile.lift.leaves), batches, m * tile.y.points.shape[2], n * tile.x.points.shape[2])
    planes = tile.x.points.new_empty(shape, dtype=torch.float64)
    for leaf, plane in zip(tile.lift.leaves, planes, strict=True):
        x, y = _features(tile, leaf)
        if leaf.profile == Profile.INNER:
            torch.bmm(y, x.mT, out=plane)
        else:
            _fill_distances(plane, x, y, leaf, tile.x.points.dtype)
    return planes


def pull_points(tile: Tile, pulls: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of the tile's x and y, from planes of the factors on x - y, or on the other point."""
    d_xs = []
    d_ys = []
    for leaf, plane in zip(tile.lift.leaves, pulls, strict=True):
        x, y = _features(tile, leaf)
        if leaf.profile == Profile.INNER:
            d_xs.append(plane.mT @ y)
            d_ys.append(plane @ x)
        else:
            d_xs.append(_pull(x, y, plane.mT, leaf))
            d_ys.append(_pull(y, x, plane, leaf))
    d_x = torch.cat(d_xs, -1).view(tile.x.points.shape)
    d_y = torch.cat(d_ys, -1).view(tile.y.points.shape)
    return d_x.to(tile.x.points), d_y.to(tile.y.points)


def _features(tile: Tile, leaf: Leaf) -> tuple[Tensor, Tensor]:
    """One leaf's features of every point of x, `(G, n L, F)`, and of y."""
    x, y = (paths.points[..., leaf.start : leaf.stop].flatten(1, 2) for paths in (tile.x, tile.y))
    return card.aligned(x.double()), card.aligned(y.double())


def _fill_distances(plane: Tensor, x: Tensor, y: Tensor, leaf: Leaf, dtype: torch.dtype) -> None:
    centre = x.mean(1, keepdim=True)
    centred_x = x - centre
    centred_y = y - centre
    x_norms = centred_x.square().sum(-1, keepdim=True)
    y_norms = centred_y.square().sum(-1, keepdim=True)
    # |x|² + |y|² - 2 x · y as one inner product.
    x_terms = torch.cat([-2 * centred_x, x_norms, torch.ones_like(x_norms)], -1)
    y_terms = torch.cat([centred_y, torch.ones_like(y_norms), y_norms], -1)
    torch.bmm(y_terms, x_terms.mT, out=plane)

    most_loss = _MOST_LOSS * torch.finfo(dtype).eps / torch.finfo(torch.float64).eps
    floor = _GENTLE_FLOOR if leaf.profile in _GENTLE else 0.0
    batches, y_count, x_count = plane.shape
    programs = batches * cdiv(y_count, _MENDED_SIDE.value) * cdiv(x_count, _MENDED_SIDE.value)
    sizes = (x_count, y_count, x.shape[-1])
    card.launch(mend_distances, programs, plane, plane, x, y, x_norms, y_norms, most_loss, floor, *sizes, lanes=_LANES)


def _pull(points: Tensor, others: Tensor, pulls: Tensor, leaf: Leaf) -> Tensor:
    """For each point p, the sum over the others q of `pulls[p, q] (p - q)`."""
    batches, count, features = points.shape
    if leaf.profile in _ROUGH:
        sums = torch.empty_like(points)
        is_done = points.new_zeros(batches, count, dtype=torch.int8)
    else:
        centre = points.mean(1, keepdim=True)
        centred = points - centre
        products = pulls @ torch.cat([others - centre, torch.ones_like(others[..., :1])], -1)
        sums = card.aligned(centred * products[..., -1:] - products[..., :-1])
        is_done = (centred.norm(dim=-1) <= _NEAR_CENTRE).to(torch.int8)
    programs = batches * cdiv(count, _PULLED_POINTS.value) * cdiv(features, _PULLED_FEATURES.value)
    sizes = (count, others.shape[1], features, *pulls.stride()[1:])
    card.launch(sum_pulls, programs, points, sums, is_done, points, others, pulls, *sizes, lanes=_LANES)
    return sums


@triton.jit(do_not_specialize=["x_count", "y_count", "features"], do_not_specialize_on_alignment=["plane"])
def mend_distances(
    plane: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    x_norms: tl.tensor,
    y_norms: tl.tensor,
    most_loss: tl.float32,
    floor: tl.float32,
    x_count: tl.int32,
    y_count: tl.int32,
    features: tl.int32,
) -> None:
    """Replace the distances that are small beside their points' norms, in one square of a plane."""
    across = tl.cdiv(x_count, _MENDED_SIDE)
    down = tl.cdiv(y_count, _MENDED_SIDE)
    batch = (tl.program_id(0) // (across * down)).to(tl.int64)
    i = tl.program_id(0) % across * _MENDED_SIDE + tl.arange(0, _MENDED_SIDE)[None, :]
    j = tl.program_id(0) // across % down * _MENDED_SIDE + tl.arange(0, _MENDED_SIDE)[:, None]
    x_point = batch * x_count + i
    y_point = batch * y_count + j
    x_norm = tl.load(x_norms + x_point, i < x_count, 0)
    y_norm = tl.load(y_norms + y_point, j < y_count, 0)
    if tl.max(x_norm) + tl.max(y_norm) > most_loss * floor:
        entry = plane + y_point * x_count + i
        inside = (i < x_count) & (j < y_count)
        # Norms that overflow leave NaN, which fails the comparison.
        is_spoiled = inside & ~(x_norm + y_norm < most_loss * (tl.load(entry, inside, 0) + floor))
        if tl.max(is_spoiled.to(tl.int32)) > 0:
            distances = tl.zeros((_MENDED_SIDE, _MENDED_SIDE), tl.float64)
            for feature in range(features):
                x_feature = tl.load(x + x_point * features + feature, i < x_count, 0)
                y_feature = tl.load(y + y_point * features + feature, j < y_count, 0)
                distances += (x_feature - y_feature) * (x_feature - y_feature)
            tl.store(entry, distances, is_spoiled)


@triton.jit(do_not_specialize=["count", "other_count", "features"], do_not_specialize_on_alignment=["pulls"])
def sum_pulls(
    sums: tl.tensor,
    is_done: tl.tensor,
    points: tl.tensor,
    others: tl.tensor,
    pulls: tl.tensor,
    count: tl.int32,
    other_count: tl.int32,
    features: tl.int32,
    stride: tl.tensor,
    other_stride: tl.tensor,
) -> None:
    """A few features of a few points, unless all are done. Programs that read the same pulls share the cache."""
    chunks = tl.cdiv(features, _PULLED_FEATURES)
    blocks = tl.cdiv(count, _PULLED_POINTS)
    batch = (tl.program_id(0) // (chunks * blocks)).to(tl.int64)
    p = tl.program_id(0) // chunks % blocks * _PULLED_POINTS + tl.arange(0, _PULLED_POINTS)[:, None, None]
    feature = tl.program_id(0) % chunks * _PULLED_FEATURES + tl.arange(0, _PULLED_FEATURES)[None, None, :]
    own = (batch * count + p) * features + feature
    is_due = tl.load(is_done + batch * count + p, p < count, 1) == 0
    is_own = is_due & (feature < features)
    point = tl.load(points + own, is_own, 0)
    row = pulls + batch * count * other_count + p.to(tl.int64) * stride
    terms = tl.zeros((_PULLED_POINTS, _PULLING_POINTS, _PULLED_FEATURES), tl.float64)
    for first in range(0, other_count * tl.max(is_due.to(tl.int32)), _PULLING_POINTS):
        q = first + tl.arange(0, _PULLING_POINTS)[None, :, None]
        is_other = (q < other_count) & (feature < features)
        other = tl.load(others + (batch * other_count + q) * features + feature, is_other, 0)
        pull = tl.load(row + q.to(tl.int64) * other_stride, is_due & (q < other_count), 0)
        terms += pull * (point - other)
    tl.store(sums + own, tl.sum(terms, 1, keep_dims=True), is_own)
