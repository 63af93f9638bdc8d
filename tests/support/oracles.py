"""Independent answers, and the paths that the solver's tests share."""

import math

import torch
from linear_operator import to_dense


def walks(*shape, scale=1.0):
    """Brownian paths (..., length, channels) on the unit interval."""
    return torch.randn(*shape, dtype=torch.float64).cumsum(-2) * scale / shape[-2] ** 0.5


def polyline(*corners, steps=1):
    """A path through `corners`, each leg cut into `steps` equal steps."""
    corners = torch.tensor(corners, dtype=torch.float64).reshape(len(corners), -1)
    fractions = torch.arange(steps, dtype=torch.float64)[:, None] / steps
    legs = corners[:-1, None] + fractions * corners.diff(dim=0)[:, None]
    return torch.cat([legs.flatten(0, 1), corners[-1:]])


def signature_levels(path, order, depth):
    """The product of the steps' tensor exponentials, each cut after `order` terms, up to level `depth`."""
    levels = [path.new_ones(1)] + [path.new_zeros(path.shape[1] ** k) for k in range(1, depth + 1)]
    for step in path.diff(dim=0):
        for k in range(depth, 0, -1):
            power = step
            for n in range(1, min(k, order) + 1):
                levels[k] = levels[k] + torch.outer(levels[k - n], power).flatten() / math.factorial(n)
                power = torch.outer(power, step).flatten()
    return torch.cat(levels)


def double_series(x, y, static, order):
    """The Gram of (n, L, C) and (m, M, C), cell by cell, with the static kernel's own code."""
    kappa = to_dense(static(x.flatten(0, 1), y.flatten(0, 1))).unflatten(1, y.shape[:2]).unflatten(0, x.shape[:2])
    a, size = kappa.diff(dim=1).diff(dim=3), range(order + 1)
    flat = [torch.ones_like(a[:, 0, :, 0])] + [torch.zeros_like(a[:, 0, :, 0])] * order
    tops = [flat] * a.shape[3]
    for i in range(a.shape[1]):
        side = flat
        for j in range(a.shape[3]):
            c = {(n, 0): tops[j][n] for n in size} | {(0, m): side[m] for m in size}
            for n in size[1:]:
                c |= {(n, m): a[:, i, :, j] * c[n - 1, m - 1] / (n * m) for m in size[1:]}
            tops[j], side = [sum(c[n, m] for m in size) for n in size], [sum(c[n, m] for n in size) for m in size]
    return sum(side)


def with_gradients(values, *inputs):
    """The values, and the gradients of a fixed, uneven weighting of them."""
    weights = torch.arange(1, values.numel() + 1, dtype=values.dtype).sin().view(values.shape)
    return [values, *torch.autograd.grad((values * weights).sum(), inputs)]


def assert_all_close(found, expected, tolerance=1e-10):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        assert (ours - theirs).abs().max() <= tolerance * max(1, theirs.abs().max())


def cauchy(u, v):
    """A static kernel that is not fused."""
    return 1 / (1 + (u[..., None, :] - v[..., None, :, :]).square().sum(-1))
