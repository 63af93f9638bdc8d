"""Reads a static kernel into what the solvers take: a weighted sum of products of leaves, and the leaves' features."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpsig.kernels import fused, unfused
from gpsig.kernels.checks import column_outside
from gpsig.kernels.tree import Branch, Operation, fold
from gpsig.runtime.constants import constant
from gpsig.solvers.matern.table import matern_table
from gpsig.solvers.tile import Leaf, Lift, Profile

StaticKernel: TypeAlias = Kernel | Callable[[Tensor, Tensor], Tensor]

MOST_TERMS = 256
FOREIGN_LIBRARIES = ("sklearn.", "pysiglib.")  # their kernels are callable, but not as a lift must be


class Lifted(NamedTuple):
    """Paths in the space where the lift's profiles apply.

    Attributes:
        lift: Its parameters still have the static kernel's batch shape.
        features: `(..., n, length, features)` for each set of paths.
        precision: The dtype of the static kernel's values.
    """

    lift: Lift
    features: list[Tensor]
    precision: torch.dtype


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


def read_lift(static_kernel: StaticKernel | None, paths: list[Tensor]) -> Lifted:
    """Lift sets of `(..., n, length, channels)` paths, which have the widest dtype of their device."""
    reader = _Reader(paths)
    terms = fold(static_kernel, reader.read_leaf, reader.combine, opens=lambda branch: True)
    weights = [term.weight for term in terms]
    parameters = torch.stack(torch.broadcast_tensors(*weights, *reader.shapes_and_choices), -1)
    tables = torch.cat(reader.tables) if reader.tables else None
    lift = Lift(tuple(reader.leaves), tuple(term.leaves for term in terms), parameters, tables)
    features = [_side_by_side(parts, parameters.shape[:-1]) for parts in zip(*reader.features, strict=True)]
    return Lifted(lift, features, reader.precision)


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
            self._add_fused(fused.inner_product(paths))
        elif fused.is_fused(kernel):
            in_product = any(branch.operation is Operation.PRODUCT for branch in above)
            self._add_fused(fused.fuse(kernel, _active_channels(kernel, paths), in_product=in_product))
        else:
            self._add_unfused(unfused.wrap(kernel, paths))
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

    def _add_fused(self, leaf: fused.FusedLeaf) -> None:
        shape = self.zero if leaf.shape is None else leaf.shape
        choice = self.zero
        if leaf.profile is Profile.TABLE:
            earlier_tables = sum(len(tables) for tables in self.tables)
            choice = self._numbered(shape.shape) + earlier_tables
            self.tables.append(matern_table(shape.detach().flatten()))
        self._add(leaf.profile, leaf.features, shape, choice)

    def _add_unfused(self, leaf: unfused.UnfusedLeaf) -> None:
        if leaf.precision == torch.float32:
            self.precision = torch.float32
        self._add(Profile.CUSTOM, leaf.features, self.zero, self._numbered(leaf.batch_shape), leaf.function)

    def _add(
        self,
        profile: Profile,
        features: list[Tensor],
        shape: Tensor,
        choice: Tensor,
        function: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    ) -> None:
        start = self.leaves[-1].stop if self.leaves else 0
        self.leaves.append(Leaf(profile, start, start + features[0].shape[-1], function))
        self.features.append(features)
        self.shapes_and_choices += [shape, choice]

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
