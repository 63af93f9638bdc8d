"""The signature kernel, whole or truncated, as a GPyTorch kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.priors import Prior
from torch import Tensor

from gpsig.data.paths import PaddedPaths
from gpsig.gp.constraints import checked, register_prior, set_constrained
from gpsig.kernels.base import PathKernel
from gpsig.kernels.covariance import KernelSpec, check_depth, check_order, covariance
from gpsig.kernels.lifts import StaticKernel
from gpsig.runtime.memo import Memo


class SignatureKernel(PathKernel):
    """A covariance between whole paths, held as the rows that `gpsig.pack` makes.

        k(x, y) = ⟨S(x), S(y)⟩,    S(x) = ∏ᵢ exp_N(φ(xᵢ₊₁) − φ(xᵢ)).

    φ is the static kernel's feature map, and exp_N the tensor exponential cut at degree N = `order`. As N grows, S(x)
    tends to the signature of the lifted path, and k to the kernel of Salvi, Cass, Foster, Lyons and Yang, *The
    Signature Kernel is the solution of a Goursat PDE*, 2021, [arXiv:2006.14794](https://arxiv.org/abs/2006.14794).

    Called on rows `(..., n, length * channels)` and `(..., m, other_length * channels)`, it gives their `(..., n, m)`
    Gram as a lazy tensor. With `diag=True` it gives the `(..., n)` values of matching rows.

    Args:
        static_kernel: The lift: a GPyTorch kernel on single points, a function from points `(..., L, C)`
            and `(..., M, C)` to their Gram `(..., L, M)`, or None for the linear kernel. Lengthscales,
            priors and constraints belong on it.
        channels: The number of channels in each row's path, before any transform.
        order: Where each cell's series is cut, from 1 to 12. It is part of the model: every order is
            a covariance, and a lower one is faster.
        normalize: Divide by √(k(x, x) k(y, y)), so that every path has variance 1.
        transform: Applied to paths `(..., length, channels)` first. See `gpsig.transforms`.
        active_dims: The columns of a row that hold the path.
        batch_shape: The kernel's batch shape. The members differ if the static kernel is batched too.
        backend: "torch", "cpu" or "triton". None picks the fastest for the rows' device. Only "torch" has second
            derivatives.

    Examples:
        Two paths with the same ends, one rising early and one late. The Gram has a gradient in the lengthscale.

        >>> import gpsig
        >>> from gpytorch.kernels import RBFKernel
        >>> rows = gpsig.pack([[0, 1, 1], [0, 0, 1]], times=[0, 1, 2])
        >>> kernel = gpsig.SignatureKernel(RBFKernel(), channels=2)
        >>> gram = kernel(rows).to_dense()
        >>> gram.numpy(force=True).round(2).tolist()
        [[1.0, 0.77], [0.77, 1.0]]
        >>> gram.sum().backward()
        >>> bool(kernel.static_kernel.raw_lengthscale.grad > 0)
        True
    """

    def __init__(
        self,
        static_kernel: StaticKernel | None,
        *,
        channels: int,
        order: int = 4,
        normalize: bool = True,
        transform: Callable[[Tensor], Tensor] | None = None,
        active_dims: Sequence[int] | Tensor | None = None,
        batch_shape: Sequence[int] | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            static_kernel,
            channels=channels,
            normalize=normalize,
            transform=transform,
            active_dims=active_dims,
            batch_shape=batch_shape,
            backend=backend,
        )
        self.order = check_order(order)
        self._memo = Memo()

    def _covariance(self, x: PaddedPaths, y: PaddedPaths | None, *, paired: bool) -> Tensor:
        spec = KernelSpec(self.static_kernel, self.order, self.normalize, self.backend, self._memo)
        return covariance(x, y, spec, paired=paired)

    def extra_repr(self) -> str:
        """The settings that printing the kernel shows."""
        return f"channels={self.channels}, order={self.order}, {self._other_settings()}"


class TruncatedSignatureKernel(PathKernel):
    """A covariance between whole paths from their signatures' first levels, each normalised and with a learned weight.

        k(x, y) = Σₘ wₘ kₘ(x, y) / √(kₘ(x, x) kₘ(y, y)) / Σₘ wₘ,    m = 0, …, depth.

    kₘ is level m of `signature_levels`. Normalising cancels the static kernel's amplitude, so that needs no tuning, and
    no path is too long or too rough for the kernel. A level that is lost in rounding fades smoothly to a constant
    path's, as all do once a path spans under 5e-8 of an RBF lengthscale.

    See Király and Oberhauser, *Kernels for sequentially ordered data*,
    [JMLR 20](https://jmlr.org/papers/v20/16-314.html), 2019, and for GPs Tóth and Oberhauser,
    [arXiv:1906.08215](https://arxiv.org/abs/1906.08215).

    It is called as `SignatureKernel` is: rows `(..., n, length * channels)` and `(..., m, other_length * channels)`
    give their `(..., n, m)` Gram.

    Args:
        static_kernel: The lift, as in `SignatureKernel`.
        channels: The number of channels in each row's path, before any transform.
        depth: The last level, from 1 to 12.
        order: The most of a level's factors that one step may give. 1 is the fastest, and `depth` gives the signature's
            exact levels. Every order is a covariance.
        normalize: Whether to normalise the levels, so that every path has variance 1.
        weights_prior: A prior on the `(..., depth + 1)` weights.
        weights_constraint: Their range. By default they are positive. They start equal.
        transform: Applied to paths `(..., length, channels)` first. See `gpsig.transforms`.
        active_dims: The columns of a row that hold the path.
        batch_shape: The kernel's batch shape. Each member has its own weights.
        backend: As in `SignatureKernel`.

    Examples:
        Two paths with the same ends differ only from level 2 on.

        >>> import gpsig
        >>> rows = gpsig.pack([[0, 1, 1], [0, 0, 1]], times=[0, 1, 2])
        >>> kernel = gpsig.TruncatedSignatureKernel(None, channels=2, depth=2)
        >>> round(kernel(rows).to_dense()[0, 1].item(), 2)
        0.83
        >>> kernel.weights = [1, 1, 1e-9]
        >>> round(kernel(rows).to_dense()[0, 1].item(), 2)
        1.0
    """

    def __init__(
        self,
        static_kernel: StaticKernel | None,
        *,
        channels: int,
        depth: int = 4,
        order: int = 1,
        normalize: bool = True,
        weights_prior: Prior | None = None,
        weights_constraint: Interval | None = None,
        transform: Callable[[Tensor], Tensor] | None = None,
        active_dims: Sequence[int] | Tensor | None = None,
        batch_shape: Sequence[int] | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__(
            static_kernel,
            channels=channels,
            normalize=normalize,
            transform=transform,
            active_dims=active_dims,
            batch_shape=batch_shape,
            backend=backend,
        )
        self.depth = check_depth(depth)
        self.order = check_order(order)
        self.register_parameter("raw_weights", torch.nn.Parameter(torch.zeros(*self.batch_shape, self.depth + 1)))
        self.register_constraint("raw_weights", weights_constraint or Positive())
        if weights_prior is not None:
            register_prior(self, "weights_prior", weights_prior, "weights")

    @property
    def weights(self) -> Tensor:
        """The weights of levels 0 to `depth`, `(*batch_shape, depth + 1)`. Only their ratios count."""
        return self.raw_weights_constraint.transform(self.raw_weights)

    @weights.setter
    def weights(self, value: Sequence[float] | Tensor) -> None:
        weights = checked("weights", value)
        if weights.shape[-1:] != (self.depth + 1,):
            raise ValueError(
                f"weights needs one for each of levels 0 to {self.depth}, got shape {tuple(weights.shape)}."
            )
        set_constrained(self, "weights", weights)

    def _may_see_marks(self) -> bool:
        return True  # normalised levels would magnify the only move of a constant path

    def _covariance(self, x: PaddedPaths, y: PaddedPaths | None, *, paired: bool) -> Tensor:
        spec = KernelSpec(
            self.static_kernel, self.order, self.normalize, self.backend, depth=self.depth, fade_hidden=True
        )
        levels = covariance(x, y, spec, paired=paired).movedim(0, -1)
        weights = self.weights.to(levels.dtype)
        shares = (weights / weights.sum(-1, keepdim=True)).unsqueeze(-2)
        return (levels * (shares if paired else shares.unsqueeze(-2))).sum(-1)

    def extra_repr(self) -> str:
        """The settings that printing the kernel shows."""
        return f"channels={self.channels}, depth={self.depth}, order={self.order}, {self._other_settings()}"
