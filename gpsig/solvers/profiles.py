"""A lift evaluated by Torch."""

import math

import torch
from torch import Tensor

from gpsig.runtime.precision import in_float64
from gpsig.solvers.table import look_up
from gpsig.solvers.tile import Lift, Profile, Tile


def _static_gram(lift: Lift, u: Tensor, v: Tensor) -> Tensor:
    """The static kernel between points `(G, P, F)` and `(G, Q, F)`, as `(G, P, Q)`."""
    values = [_leaf_gram(lift, index, u, v) for index in range(len(lift.leaves))]
    weights = lift.parameters[:, :, None, None].unbind(1)
    products = []
    for index, term in enumerate(lift.terms):
        factors = [values[leaf] for leaf in term]
        products.append(math.prod(factors, start=weights[index]))
    return sum(products[1:], start=products[0])


def tile_gram(tile: Tile) -> Tensor:
    """The static kernel on every grid of a tile, as `(G, n, m, L, M)`."""
    x = tile.x.points
    y = tile.y.points
    gram = _static_gram(tile.lift, x.flatten(1, 2), y.flatten(1, 2))
    return gram.unflatten(2, y.shape[1:3]).unflatten(1, x.shape[1:3]).transpose(2, 3)


def pointwise(lift: Lift, u: Tensor, v: Tensor) -> Tensor:
    """The static kernel between corresponding points of paths `(G, n, L, F)`, as `(G, n, L)`."""
    batches, n, length, features = u.shape
    # Each pair of points becomes a batch of its own.
    repeated = lift.repeated(n * length)
    gram = _static_gram(repeated, u.reshape(-1, 1, features), v.reshape(-1, 1, features))
    return gram.view(batches, n, length)


def _leaf_gram(lift: Lift, index: int, u: Tensor, v: Tensor) -> Tensor:
    profile, start, stop, function = lift.leaves[index]
    shape, choice = (part[:, None, None] for part in lift.shape_and_choice(index))
    u = u[..., start:stop]
    v = v[..., start:stop]
    if function is not None:
        return function(u, v, choice.flatten()).to(u.dtype)
    if profile == Profile.INNER:
        return in_float64(torch.matmul, u, v.mT)
    # Direct differences: a matrix product would leave identical points apart.
    s = (u[:, :, None] - v[:, None]).square().sum(-1)
    if profile == Profile.GAUSSIAN:
        return torch.exp(-s)
    if profile == Profile.RATIONAL:
        return torch.exp(-shape * s.log1p())
    if profile == Profile.TABLE:
        assert lift.tables is not None
        return look_up(s, shape, lift.tables, choice)
    r = s.clamp_min(torch.finfo(s.dtype).tiny).sqrt()  # the clamp makes the derivative 0 at r = 0
    if profile == Profile.MATERN_12:
        return torch.exp(-r)
    if profile == Profile.MATERN_32:
        return (1 + r) * torch.exp(-r)
    return (1 + r + s / 3) * torch.exp(-r)
