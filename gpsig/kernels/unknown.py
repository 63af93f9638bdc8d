"""The term of a kernel for what was not measured, in which a path is like no other path."""

import torch
from gpytorch.kernels.kernel import sq_dist
from torch import Tensor

DIRECTIONS = 4  # along which two paths are told apart
SAME_DISTANCE = 1e-3  # of standardised numbers; well above rounding, and well below what tells two records apart
_FAR = 100.0  # a squared distance beyond which the exponential would only be slow


def own_variance(u: Tensor, v: Tensor, u_variance: Tensor, v_variance: Tensor, *, paired: bool) -> Tensor:
    """`(..., n, m)`: a path's variance where it meets itself, and otherwise 0. If `paired`, m is 1.

    A path is known by its numbers and not by its position, so that its result does not depend on its batch.

    Args:
        u: `(..., n, width)` standardised numbers.
        v: `(..., m, width)`.
        u_variance: `(..., n, 1)`.
        v_variance: `(..., m, 1)`.
        paired: Whether each row of `u` meets only the matching row of `v`.
    """
    width = u.shape[-1]
    angles = torch.arange(width * DIRECTIONS, dtype=u.dtype, device=u.device).square()
    directions = angles.cos().view(width, DIRECTIONS) / (SAME_DISTANCE * width**0.5)
    first, second = (each.detach() @ directions for each in (u, v))
    squares = (first - second).square().sum(-1, keepdim=True) if paired else sq_dist(first, second)
    return (-squares.clamp_max(_FAR)).exp() * (u_variance + (v_variance if paired else v_variance.mT)) / 2
