"""What any kernel on packed rows needs in order to work inside GPyTorch, so that a subclass is only mathematics."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from types import NoneType
from typing import Any, Self

import torch
from gpytorch.kernels import Kernel
from linear_operator import LinearOperator
from torch import Tensor, nn

from gpsig.data.ends import without_marks
from gpsig.data.packing import unpack
from gpsig.data.paths import PaddedPaths
from gpsig.data.typing import Index
from gpsig.kernels.checks import check_finite, column_outside
from gpsig.kernels.cholesky import CholeskyGram, CholeskyStrategy, working_dtype
from gpsig.kernels.covariance import worth_finding_padding
from gpsig.kernels.lifts import StaticKernel, check_static_kernel
from gpsig.kernels.matern import keep_nu_above_half
from gpsig.kernels.tree import leaves
from gpsig.runtime.hosting import eager
from gpsig.runtime.options import check_integer
from gpsig.runtime.precision import ProductsInFloat64, widened, without_autocast
from gpsig.solvers.backends import check_backend
from gpsig.transforms.features import is_default_step

TRANSFORMS = "gpsig.transforms."  # how the names of their modules begin


class PathKernel(Kernel):
    """A covariance between the lifted paths in packed rows. A subclass defines `_covariance`.

    The arguments are as in `SignatureKernel`. `normalize` promises that `_covariance` gives every path variance 1, so
    that a diagonal needs no solving.
    """

    active_dims: Tensor | None
    reads_whole_paths = True  # however far they are padded
    prediction_strategy = CholeskyStrategy  # what a stock ExactGP predicts with, and how `cholesky` knows a path kernel
    _held: tuple[Tensor, PaddedPaths] | None = None  # see `rows_held_fixed`

    def __init__(
        self,
        static_kernel: StaticKernel | None,
        *,
        channels: int,
        normalize: bool,
        transform: Callable[[Tensor], Tensor] | None,
        active_dims: Sequence[int] | Tensor | None,
        batch_shape: Sequence[int] | None,
        backend: str | None = None,
    ) -> None:
        super().__init__(active_dims=active_dims, batch_shape=None if batch_shape is None else torch.Size(batch_shape))
        self.channels = check_integer("channels", channels, least=1)
        self.normalize = normalize
        if transform is not None and (not callable(transform) or isinstance(transform, type)):
            raise TypeError(
                f"transform must be a module such as Basepoint(), or a torch.nn.Sequential, not {transform!r}."
            )
        check_static_kernel(static_kernel)
        # A stored optimiser knows parameters by position, so the static kernel's must stay before the transform's.
        self.static_kernel = static_kernel
        self.transform = transform
        self._last_active_dims: Tensor | None = None
        check_backend(backend)
        self.backend = backend
        if isinstance(static_kernel, Kernel):
            keep_nu_above_half(static_kernel)

    def _covariance(self, x: PaddedPaths, y: PaddedPaths | None, *, paired: bool) -> Tensor:
        """The Gram `(..., n, m)` of transformed paths, or their paired values `(..., n)`. A y of None is x itself."""
        raise NotImplementedError

    @eager
    def __call__(
        self, x1: Tensor, x2: Tensor | None = None, diag: bool = False, **params: Any
    ) -> LinearOperator | Tensor:
        """The covariance between two sets of rows, which may differ in width.

        Args:
            x1: `(..., n, length * channels)`, as `gpsig.pack` makes them.
            x2: `(..., m, length * channels)`, of any length. By default, `x1`.
            diag: Take each row of `x1` only with the matching row of `x2`.
            **params: GPyTorch's other options.

        Returns:
            The `(..., n, m)` Gram, whose values `.to_dense()` gives, or with `diag` a `(..., n)` tensor.
        """
        # GPyTorch evaluates lazily. Checking here keeps the caller's line in the traceback.
        self._check_rows(x1, x1 if x2 is None else x2, self.active_dims)
        if x2 is not None and self.active_dims is None and x1.shape[-1] != x2.shape[-1]:
            # GPyTorch and its lazy tensors refuse two widths, which the solver takes as they are.
            return self.forward(x1, x2, diag, **params)
        if self.active_dims is not None:
            self._last_active_dims = self.active_dims
        try:
            return super().__call__(x1, x2, diag, **params)
        except BaseException:
            # A lazy tensor clears active_dims while it calls back here, and restores it only on success.
            self.active_dims = self._last_active_dims
            raise

    @eager
    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> LinearOperator | Tensor:
        """The covariance as in `__call__`, solved at once. GPyTorch's wrappers call this, and pass over that."""
        if last_dim_is_batch:
            raise ValueError(
                f"{type(self).__name__} reads a whole row as one path, so last_dim_is_batch cannot be used."
            )
        with without_autocast(x1.device):
            values = self._values(x1, x2, diag)
        return values if diag else CholeskyGram(values)

    def _values(self, x1: Tensor, x2: Tensor, diag: bool) -> Tensor:
        same_rows = _are_same_rows(x1, x2)
        # A wrapper selects the columns itself, unless an earlier error has erased its copy of active_dims.
        if self.active_dims is not None and x1.shape[-1] != len(self.active_dims):
            x1 = x1[..., self.active_dims]
            x2 = x2[..., self.active_dims]
        self._check_rows(x1, x2, None)
        if diag and same_rows and self.normalize:
            values = self._unit_variances(x1)
        elif same_rows and self._held is not None and x1 is self._held[0]:
            values = self._covariance(self._held[1], None, paired=diag)
        else:
            x_given = self._unpacked(x1)
            y_given = x_given if same_rows else self._unpacked(x2)
            find_padding = worth_finding_padding(x_given, y_given, paired=diag)
            x = self._transformed(x_given, find_padding)
            y = None if same_rows else self._transformed(y_given, find_padding)
            values = self._covariance(x, y, paired=diag)
        row_axes = (1,) if diag else (1, 1)
        return values.expand(torch.broadcast_shapes(values.shape, (*self._batch_shape, *row_axes)))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Self:
        """A copy with some members of the batch. A kernel with no batch shape is returned as it is."""
        if not self.batch_shape:
            return self
        indices = index if isinstance(index, tuple) else (index,)
        return self._rebatched(self.batch_shape, indices)

    def expand_batch(self, *sizes: int | Sequence[int]) -> Self:
        """A copy with a larger batch shape, given as one tuple or size by size, or the kernel itself if it has that."""
        shape = torch.Size(sizes if isinstance(sizes[0], int) else sizes[0])  # type: ignore[arg-type]
        return self if shape == self.batch_shape else self._rebatched(shape, ())

    def _other_settings(self) -> str:
        """What printing any path kernel shows last."""
        backend = "" if self.backend is None else f", backend={self.backend!r}"
        return f"normalize={self.normalize}{backend}"

    def _check_rows(self, x1: Tensor, x2: Tensor, columns: Tensor | None) -> None:
        """Refuse anything but packed rows, of which `columns` are still to be selected."""
        self._check_width(x1, columns)
        self._check_width(x2, columns)
        if x1.ndim > 2 and x2.ndim > 2 and x1.shape[-1] == x2.shape[-1] == self.channels:
            raise ValueError(
                f"Shape {tuple(x1.shape)} looks like (n, length, channels), but {type(self).__name__} takes the rows "
                "that gpsig.pack makes. If these are batches of one-point paths, pack them with length=2."
            )

    def _check_width(self, rows: Tensor, columns: Tensor | None) -> None:
        if not isinstance(rows, Tensor) or rows.ndim < 2:
            found = f"shape {tuple(rows.shape)}" if isinstance(rows, Tensor) else f"a {type(rows).__name__}"
            raise ValueError(
                f"{type(self).__name__} takes the rows (..., n, width) that gpsig.pack makes, not {found}."
            )
        width = rows.shape[-1] if columns is None else len(columns)
        if width == 0 or width % self.channels:
            raise ValueError(
                f"Rows of width {width} do not hold paths of {self.channels} channels. Make them with gpsig.pack, "
                "and count time as a channel if you gave it times."
            )
        missing = None if columns is None else column_outside(columns, rows.shape[-1])
        if missing is not None:
            raise ValueError(f"active_dims reaches column {missing}, but rows are {rows.shape[-1]} wide.")

    def _unpacked(self, rows: Tensor) -> Tensor:
        points = unpack(rows.to(working_dtype(rows.dtype)), self.channels)
        return without_marks(points).points if self._may_see_marks() and not is_default_step(self.transform) else points

    def _may_see_marks(self) -> bool:
        """Whether the marks in `pack`'s rows may be more than rounding, as to a function that compares exactly."""
        return self.transform is not None or not isinstance(self.static_kernel, Kernel | None)

    def _transformed(self, given: Tensor, find_padding: bool) -> PaddedPaths:
        """The paths after the transform. Trailing repeats count as padding unless they need a gradient."""
        transform = widened(self.transform, like=given) if given.dtype == torch.float64 else self.transform
        points = given
        if transform is not None:
            with ProductsInFloat64() if given.dtype == torch.float32 else nullcontext():
                points = transform(given)
        if not find_padding or (given.requires_grad and torch.is_grad_enabled()):
            return PaddedPaths(points)
        paths = PaddedPaths.from_repeats(points)
        if paths.own_lengths is None or not points.requires_grad:
            return paths
        # A repeat that the transform's present parameters happen to make has a gradient. The rows' padding has none.
        given_lengths = PaddedPaths.from_repeats(given).own_lengths
        if given_lengths is None:
            return PaddedPaths(points)
        added_points = points.shape[-2] - given.shape[-2]
        return PaddedPaths(points, torch.maximum(paths.own_lengths, given_lengths + added_points))

    def _unit_variances(self, rows: Tensor) -> Tensor:
        """The normalised diagonal, with no pair solved."""
        check_finite(unpack(rows, self.channels), "x")
        values = rows.new_ones(rows.shape[:-1], dtype=working_dtype(rows.dtype))
        if torch.is_grad_enabled():
            # Multiplying by 0 joins the result to the autograd graph, so that a backward pass finds every input.
            parameter_sum = sum(parameter.sum().to(values) for parameter in self.parameters())
            values = values + 0 * (rows.sum(-1, dtype=values.dtype) + parameter_sum)
        return values.expand(torch.broadcast_shapes(values.shape, (*self.batch_shape, 1)))

    def _rebatched(self, shape: torch.Size, indices: tuple[Index, ...]) -> Self:
        """A copy in which every batched tensor is expanded to the batch `shape`, and then indexed.

        GPyTorch's own indexing skips a child's batch shape, and indexes active_dims as if it were batched.
        """
        twin = deepcopy(self)
        new_shape = torch.empty(shape)[indices].shape
        # A kernel's batch shape takes in its children's, so all are read before any is changed.
        old_shapes = {part: torch.Size(part.batch_shape) for part in twin.modules() if isinstance(part, Kernel)}
        for kernel, old_shape in old_shapes.items():
            if kernel is not twin and not old_shape:
                continue
            kernel.batch_shape = new_shape
            for name, tensor in (*kernel.named_parameters(recurse=False), *kernel.named_buffers(recurse=False)):
                if name != "active_dims" and tensor.shape[: len(old_shape)] == old_shape:
                    expanded = tensor.data.expand(*shape, *tensor.shape[len(old_shape) :])
                    tensor.data = expanded[indices].clone()
        return twin


@contextmanager
def rows_held_fixed(kernel: Kernel, rows: Tensor) -> Iterator[None]:
    """A promise not to change `rows` inside. The path kernels in `kernel` then make paths of them only once."""
    holders = [leaf for leaf, _ in leaves(kernel) if isinstance(leaf, PathKernel) and _is_repeatable(leaf, rows)]
    try:
        for holder in holders:
            given = holder._unpacked(rows)
            paths = holder._transformed(given, worth_finding_padding(given, given, paired=False))
            is_padded = paths.own_lengths is not None and paths.own_lengths.min() < paths.points.shape[-2]
            holder._held = (rows, paths if is_padded else PaddedPaths(paths.points))
        yield
    finally:
        for holder in holders:
            holder._held = None


def _is_repeatable(kernel: PathKernel, rows: Tensor) -> bool:
    """Whether these rows always give the same paths. A transform may learn, and a user's may draw random numbers."""
    learns = isinstance(kernel.transform, nn.Module) and bool([*kernel.transform.parameters()])
    return is_gpsigs_own(kernel.transform) and not learns and kernel.active_dims is None and not rows.requires_grad


def is_gpsigs_own(transform: object) -> bool:
    """Whether a transform is None, or is made only of those in `gpsig.transforms`."""
    parts = transform.modules() if isinstance(transform, nn.Module) else [transform]
    kinds = {type(part) for part in parts} - {NoneType, nn.Sequential}
    return all(kind.__module__.startswith(TRANSFORMS) for kind in kinds)


def _are_same_rows(x1: Tensor, x2: Tensor) -> bool:
    """Whether x2 can be taken for x1, which halves the work. GPyTorch often passes equal rows as two objects."""
    if x1 is x2:
        return True
    if x1.shape != x2.shape or x1.dtype != x2.dtype:
        return False
    if torch.is_grad_enabled() and (x1.requires_grad or x2.requires_grad):
        return False  # merging them would send one argument's gradient to the other
    if x1.data_ptr() == x2.data_ptr() and x1.stride() == x2.stride():
        return True
    return x1.is_cpu and torch.equal(x1, x2)  # on a device, the host would wait for the comparison
