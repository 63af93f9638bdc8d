"""Reads a static kernel into what the solvers take: a weighted sum of products of leaves, and the leaves' features.

A solver evaluates a *fused* leaf itself, as a fixed profile of features of the points. Torch applies lengthscales and
feature maps here, so autograd reaches every hyperparameter. Any other leaf is *unfused*: Torch evaluates it by calling
the user's own code on blocks of points.
"""

import math
from collections.abc import Callable, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator, to_dense
from torch import Tensor

from gpsig.errors import NumericalError
from gpsig.kernels.checks import column_outside
from gpsig.kernels.matern import MaternKernel
from gpsig.kernels.tree import Branch, Operation, fold
from gpsig.runtime.devices import constant
from gpsig.runtime.postponing import passes
from gpsig.runtime.precision import ProductsInFloat64, widened
from gpsig.solvers.table import RBF_NU, matern_table
from gpsig.solvers.tile import Leaf, Lift, Profile

StaticKernel: TypeAlias = Kernel | Callable[[Tensor, Tensor], Tensor]
_OnPoints: TypeAlias = Callable[[Tensor, Tensor], object]  # what a user's static kernel may return is checked

MOST_TERMS = 256
FOREIGN_LIBRARIES = ("sklearn.", "pysiglib.")  # their kernels are callable, but not as a lift must be

# The Matérn kernels that have a closed form, by their ν.
_HALF_INTEGER_PROFILES = {0.5: Profile.MATERN_12, 1.5: Profile.MATERN_32, 2.5: Profile.MATERN_52}


class FunctionKernel(Kernel):
    """Wraps a function from points `(..., L, C)` and `(..., M, C)` to their Gram, to let it be scaled or summed."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        values = self.function(x1, x2)
        return values.diagonal(dim1=-2, dim2=-1) if diag else values


class _LiftedLeaf(NamedTuple):
    """A static kernel as a solver sees it: a profile of the features of two points."""

    profile: Profile
    features: list[Tensor]  # (..., n, length, features) for each set of paths
    shape: Tensor | None = None  # the profile's own parameter, α or ν, with the kernel's batch shape


class _Term(NamedTuple):
    """A weight times a product of leaves, which are given by their positions."""

    weight: Tensor
    leaves: tuple[int, ...]


def check_static_kernel(static_kernel: object) -> None:
    """Raise `TypeError` unless this can be a lift: a GPyTorch kernel, a function or None."""
    is_foreign = type(static_kernel).__module__.startswith(FOREIGN_LIBRARIES)
    is_function = callable(static_kernel) and not isinstance(static_kernel, type)
    if is_foreign or not (is_function or static_kernel is None):
        raise TypeError(
            "static_kernel must be a GPyTorch kernel such as RBFKernel(), or a function of two sets of points, "
            f"not {static_kernel!r}."
        )


def read_lift(static_kernel: StaticKernel | None, paths: list[Tensor]) -> tuple[Lift, list[Tensor], torch.dtype]:
    """Lift sets of `(..., n, length, channels)` paths, which have the widest dtype of their device.

    It gives the lift, whose parameters still have the static kernel's batch shape; the `(..., n, length, features)`
    features of each set; and the dtype of the static kernel's values.
    """
    reader = _Reader(paths)
    terms = fold(static_kernel, reader.read_leaf, reader.combine, opens=lambda branch: True)
    weights = [term.weight for term in terms]
    parameters = torch.stack(torch.broadcast_tensors(*weights, *reader.shapes_and_choices), -1)
    tables = torch.cat(reader.tables) if reader.tables else None
    lift = Lift(tuple(reader.leaves), tuple(term.leaves for term in terms), parameters, tables)
    features = [_side_by_side(parts, parameters.shape[:-1]) for parts in zip(*reader.features, strict=True)]
    return lift, features, reader.precision


class _Reader:
    """Collects a kernel's leaves while `fold` walks its tree."""

    def __init__(self, paths: list[Tensor]) -> None:
        self.one = constant(1, like=paths[0])
        self.zero = constant(0, like=paths[0])
        self.precision = paths[0].dtype
        self.leaves: list[Leaf] = []
        self.features: list[list[Tensor]] = []  # by leaf, then by set of paths
        self.shapes_and_choices: list[Tensor] = []
        self.tables: list[Tensor] = []
        self._paths_under: dict[tuple[Branch, ...], list[Tensor]] = {(): paths}

    def read_leaf(self, kernel: StaticKernel | None, above: tuple[Branch, ...]) -> list[_Term]:
        paths = self._handed_down(above)
        if kernel is None:
            self._add_fused(_LiftedLeaf(Profile.INNER, _from_origin(paths)))
        elif type(kernel) is kernels.LinearKernel or type(kernel) in _STATIONARY:  # a subclass may compute anything
            in_product = any(branch.operation is Operation.PRODUCT for branch in above)
            self._add_fused(_fuse(kernel, _active_channels(kernel, paths), in_product=in_product))
        else:
            self._add_unfused(kernel, paths)
        return [_Term(self.one, (len(self.leaves) - 1,))]

    def combine(self, branch: Branch, children: list[list[_Term]]) -> list[_Term]:
        if branch.operation is Operation.SCALE:
            scale = branch.kernel.outputscale.to(self.one)
            return [
                _Term(scale if term.weight is self.one else scale * term.weight, term.leaves) for term in children[0]
            ]
        if branch.operation is Operation.SUM:
            return [term for terms in children for term in terms]
        return _multiply_out(children)

    def _handed_down(self, above: tuple[Branch, ...]) -> list[Tensor]:
        """The paths with just the channels that these branches pass on. Siblings share one selection."""
        if above not in self._paths_under:
            paths = self._handed_down(above[:-1])
            branch = above[-1]
            # ScaleKernel copies its child's active_dims, which must apply only once.
            child_selects = branch.operation is Operation.SCALE and branch.children[0].active_dims is not None
            self._paths_under[above] = paths if child_selects else _active_channels(branch.kernel, paths)
        return self._paths_under[above]

    def _add_fused(self, leaf: _LiftedLeaf) -> None:
        choice = self.zero
        if leaf.shape is not None and leaf.profile is Profile.TABLE:
            earlier_tables = sum(len(tables) for tables in self.tables)
            choice = self._numbered(leaf.shape.shape) + earlier_tables
            self.tables.append(matern_table(leaf.shape.detach().flatten()))
        self._add(leaf, choice)

    def _add_unfused(self, kernel: _OnPoints, paths: list[Tensor]) -> None:
        batch_shape = torch.Size(kernel.batch_shape if isinstance(kernel, Kernel) else ())  # it may be a list
        function, precision = _wrap(kernel, batch_shape, paths)
        if precision == torch.float32:
            self.precision = torch.float32
        features = [_with_checked_gradient(points) for points in paths]
        self._add(_LiftedLeaf(Profile.CUSTOM, features), self._numbered(batch_shape), function)

    def _add(self, leaf: _LiftedLeaf, choice: Tensor, function: Callable[..., Tensor] | None = None) -> None:
        start = self.leaves[-1].stop if self.leaves else 0
        self.leaves.append(Leaf(leaf.profile, start, start + leaf.features[0].shape[-1], function))
        self.features.append(leaf.features)
        self.shapes_and_choices += [self.zero if leaf.shape is None else leaf.shape, choice]

    def _numbered(self, batch_shape: torch.Size) -> Tensor:
        """The flat position of each member of a batch."""
        return torch.arange(batch_shape.numel(), dtype=self.one.dtype, device=self.one.device).view(batch_shape)


def _active_channels(kernel: Kernel, paths: list[Tensor]) -> list[Tensor]:
    """The paths with just the channels that the kernel reads."""
    name = type(kernel).__name__
    channels = paths[0].shape[-1]
    active = kernel.active_dims
    if active is not None:
        if column_outside(active, channels) is not None:
            raise ValueError(f"{name} has active_dims={active.tolist()}, but the paths have {channels} channels.")
        paths = [points[..., active.to(points.device)] for points in paths]
        channels = len(active)
    if kernel.ard_num_dims not in (None, channels):
        raise ValueError(
            f"{name} has ard_num_dims={kernel.ard_num_dims}, but it sees {channels} channels. "
            f"Use ard_num_dims={channels}: a static kernel acts on single points, after any transform."
        )
    return paths


def _multiply_out(sums: list[list[_Term]]) -> list[_Term]:
    """A product of sums as one sum of products."""
    count = math.prod(len(terms) for terms in sums)
    if count > MOST_TERMS:
        raise ValueError(
            f"The static kernel multiplies out to {count} products, and at most {MOST_TERMS} are fused. "
            "Wrap it in a Kernel subclass or a plain function, which is evaluated as it stands."
        )
    product = sums[0]
    for terms in sums[1:]:
        product = [_Term(left.weight * right.weight, left.leaves + right.leaves) for left in product for right in terms]
    return product


def _side_by_side(parts: Sequence[Tensor], kernel_batch: torch.Size) -> Tensor:
    """Every leaf's features of one set of paths, as one tensor with a batch for each member of the kernel's."""
    if len(parts) == 1 and not kernel_batch:
        return parts[0]
    batch = np.broadcast_shapes(kernel_batch, *(part.shape[:-3] for part in parts))
    expanded = [part if part.shape[:-3] == batch else part.expand(*batch, -1, -1, -1) for part in parts]
    return expanded[0] if len(expanded) == 1 else torch.cat(expanded, -1)


def _fuse(kernel: Kernel, paths: list[Tensor], *, in_product: bool) -> _LiftedLeaf:
    """The profile and the features of a kernel, for paths with just the channels that it reads."""
    if type(kernel) is kernels.LinearKernel:
        scale = _per_channel(kernel.variance, paths).sqrt()
        return _LiftedLeaf(Profile.INNER, _scaled(paths if in_product else _from_origin(paths), scale))
    lengthscale = _per_channel(kernel.lengthscale, paths)
    return _STATIONARY[type(kernel)](kernel, _centred(paths), lengthscale)


def _rbf(kernel: Kernel, paths: list[Tensor], lengthscale: Tensor) -> _LiftedLeaf:
    return _LiftedLeaf(Profile.GAUSSIAN, _scaled(paths, math.sqrt(0.5) / lengthscale))


def _rational_quadratic(kernel: kernels.RQKernel, paths: list[Tensor], lengthscale: Tensor) -> _LiftedLeaf:
    alpha = kernel.alpha.to(lengthscale).squeeze(-1)
    scale = (2 * alpha[..., None, None, None]).rsqrt() / lengthscale
    return _LiftedLeaf(Profile.RATIONAL, _scaled(paths, scale), alpha)


def _periodic(kernel: kernels.PeriodicKernel, paths: list[Tensor], lengthscale: Tensor) -> _LiftedLeaf:
    """An RBF kernel on each channel wound round a circle. GPyTorch's lengthscale is the textbook's, squared."""
    radius = (2 * lengthscale).rsqrt().unsqueeze(-1)
    features = []
    for points in paths:
        angles = points * (2 * math.pi / _per_channel(kernel.period_length, paths))
        circles = torch.stack([angles.cos(), angles.sin()], -1)
        features.append((circles * radius).flatten(-2))
    return _LiftedLeaf(Profile.GAUSSIAN, features)


def _matern(kernel: kernels.MaternKernel, paths: list[Tensor], lengthscale: Tensor) -> _LiftedLeaf:
    nu = kernel.nu
    if isinstance(nu, Tensor):
        shape = nu.to(lengthscale)
    elif nu >= RBF_NU:
        return _rbf(kernel, paths, lengthscale)
    elif nu in _HALF_INTEGER_PROFILES:
        return _LiftedLeaf(_HALF_INTEGER_PROFILES[nu], _scaled(paths, math.sqrt(2 * nu) / lengthscale))
    else:
        shape = lengthscale.new_full((), nu)
    return _LiftedLeaf(Profile.TABLE, _scaled(paths, 1 / lengthscale), shape)


_STATIONARY: dict[type, Callable[..., _LiftedLeaf]] = {
    kernels.RBFKernel: _rbf,
    kernels.RQKernel: _rational_quadratic,
    kernels.PeriodicKernel: _periodic,
    kernels.MaternKernel: _matern,
    MaternKernel: _matern,
}


def _per_channel(parameter: Tensor, paths: list[Tensor]) -> Tensor:
    """A `(..., 1, channels)` hyperparameter in the paths' dtype, ready to broadcast against them."""
    return parameter.to(paths[0]).unsqueeze(-2)


def _scaled(paths: list[Tensor], scale: Tensor) -> list[Tensor]:
    return [points * scale for points in paths]


def _from_origin(paths: list[Tensor]) -> list[Tensor]:
    """Start each path at 0, which keeps its digits. Outside a product, a linear lift sees only increments."""
    return [points - points[..., :1, :] for points in paths]


def _centred(paths: list[Tensor]) -> list[Tensor]:
    """Shift all paths alike, so that scaling keeps the digits of values such as epoch seconds."""
    each = [points.detach().select(-2, 0).flatten(0, -2) for points in paths]
    starts = each[0] if len(each) == 1 else torch.cat(each)
    # The start nearest zero, or zero if there are starts on both sides: subtracting it costs no path a digit.
    origin = constant(0, like=starts).clamp(*starts.aminmax(dim=0))
    return [points - origin for points in paths]


def _wrap(
    kernel: _OnPoints, batch_shape: torch.Size, paths: list[Tensor]
) -> tuple[Callable[[Tensor, Tensor, Tensor], Tensor], torch.dtype]:
    """A user's kernel as a `Leaf.function`, in the paths' dtype if it can be, and the dtype of its values."""
    dtype = paths[0].dtype
    wide_kernel = widened(kernel, like=paths[0])
    point = paths[0].detach()[(0,) * (paths[0].ndim - 1)].reshape(1, 1, -1)
    first_member = point.new_zeros(1, dtype=torch.long)
    try:
        precision = _evaluate(wide_kernel, batch_shape, dtype, point, point, first_member).dtype
        kernel = wide_kernel
    except RuntimeError:  # it may hold float32 tensors that are not parameters, and so cannot be widened
        precision = dtype = torch.float32
    if precision == torch.float32:
        kernel = partial(_with_whole_products, kernel)
    return partial(_evaluate, kernel, batch_shape, dtype), precision


def _with_whole_products(kernel: _OnPoints, u: Tensor, v: Tensor) -> object:
    """A float32 kernel's values, safe from TF32. A lazy result is evaluated here, where it is safe too."""
    with ProductsInFloat64():
        returned = kernel(u, v)
        return returned.to_dense() if isinstance(returned, LinearOperator) else returned


def _with_checked_gradient(points: Tensor) -> Tensor:
    view = points.view_as(points)  # a hook on the user's own tensor would outlive this call
    if view.requires_grad:
        # A device's backward pass has a thread of its own, which would not know that checks are postponed.
        context = copy_context()
        view.register_hook(lambda gradient: context.run(_check_gradient, gradient))
    return view


def _check_gradient(gradient: Tensor | None) -> None:
    if gradient is not None and not passes(gradient.isfinite().all(), all):
        raise NumericalError(
            "The gradient through the static kernel is not finite. It must have a derivative at identical points: "
            "take distances with torch.cdist, or clamp them before a square root."
        )


def _evaluate(
    kernel: _OnPoints, batch_shape: torch.Size, dtype: torch.dtype, u: Tensor, v: Tensor, choice: Tensor
) -> Tensor:
    """The Grams `(G, P, Q)` of points `(G, P, C)` and `(G, Q, C)`, each under its `choice` of the kernel's batch."""
    new_axes = [None] * len(batch_shape)
    first, second = (points.to(dtype)[:, *new_axes].expand(-1, *batch_shape, -1, -1) for points in (u, v))
    returned = kernel(first, second)
    if not isinstance(returned, Tensor | LinearOperator):
        raise TypeError(
            f"The static kernel must be written in Torch and return a tensor, not {type(returned).__name__}."
        )
    gram = to_dense(returned)
    expected = (len(u), *batch_shape, u.shape[1], v.shape[1])
    if gram.shape != expected:
        raise ValueError(
            f"The static kernel must map points (..., L, C) and (..., M, C) to their Gram (..., L, M). From "
            f"{tuple(first.shape)} and {tuple(second.shape)} it made {tuple(gram.shape)}, not {expected}."
        )
    if not batch_shape:
        return gram
    return gram.flatten(1, -3)[torch.arange(len(u), device=u.device), choice]
