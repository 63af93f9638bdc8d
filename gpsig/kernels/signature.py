"""The signature kernel as a GPyTorch kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torch import Tensor

from gpsig.data.paths import PaddedPaths
from gpsig.kernels.base import PathKernel
from gpsig.kernels.covariance import Settings, check_order, covariance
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
        settings = Settings(self.static_kernel, self.order, self.normalize, self.backend, self._memo)
        return covariance(x, y, settings, paired=paired)

    def extra_repr(self) -> str:
        """The settings that printing the kernel shows."""
        return f"channels={self.channels}, order={self.order}, {self._other_settings()}"
