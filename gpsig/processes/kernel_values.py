"""A kernel's values at NumPy points, in float64 on the CPU."""

from collections.abc import Callable
from copy import deepcopy
from typing import TypeAlias

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpsig.kernels.tree import dense_gram
from gpsig.runtime.devices import cpu_by_default

# A GPyTorch kernel, or a function from points `(..., n, d)` and `(..., m, d)` to their Gram `(..., n, m)`.
AnyKernel: TypeAlias = Kernel | Callable[[Tensor, Tensor], Tensor]

PAIRS_AT_ONCE = 2**18  # so that a kernel's temporaries stay small


def in_float64(kernel: AnyKernel) -> AnyKernel:
    """A user's kernel, checked, as `gram` and `paired` take it. A module is copied, so that theirs stays as it is."""
    if isinstance(kernel, type) or not callable(kernel):
        raise TypeError(
            "kernel must be a GPyTorch kernel such as MaternKernel(), or a function of two sets of points, "
            f"not {kernel!r}."
        )
    if isinstance(kernel, Kernel) and kernel.batch_shape:
        raise ValueError(f"The kernel is a batch of shape {tuple(kernel.batch_shape)}. Pass one, such as kernel[0].")
    if isinstance(kernel, torch.nn.Module):
        return deepcopy(kernel).to("cpu", torch.float64)
    return kernel


@cpu_by_default
@torch.no_grad()
def gram(kernel: AnyKernel, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`(n, m)`: the covariances of points `(n, d)` with points `(m, d)`."""
    rows = torch.tensor(x)
    others = torch.tensor(y)
    values = dense_gram(kernel, rows, others) if isinstance(kernel, Kernel) else torch.as_tensor(kernel(rows, others))
    return _checked(values, (len(x), len(y)))


@cpu_by_default
@torch.no_grad()
def paired(kernel: AnyKernel, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """`(n,)`: the covariance of each of the `(n, d)` points `x` with its partner in `y`."""
    x_blocks = torch.tensor(x).split(PAIRS_AT_ONCE)
    y_blocks = torch.tensor(y).split(PAIRS_AT_ONCE)
    values = [_paired_block(kernel, rows, others) for rows, others in zip(x_blocks, y_blocks, strict=True)]
    return _checked(torch.cat(values), (len(x),))


def _paired_block(kernel: AnyKernel, rows: Tensor, others: Tensor) -> Tensor:
    if isinstance(kernel, Kernel):
        return dense_gram(kernel, rows, others, diag=True)
    # A function has no diagonal mode, so each pair is a batch member with a 1 x 1 Gram.
    return torch.as_tensor(kernel(rows[:, None], others[:, None])).flatten()


def _checked(values: Tensor, shape: tuple[int, ...]) -> np.ndarray:
    if values.shape != shape:
        raise ValueError(
            f"The kernel must give one number for each pair of points: {shape}, not {tuple(values.shape)}."
        )
    if not values.isfinite().all():
        raise ValueError("The kernel is not finite at these points. Check its hyperparameters and the points' scale.")
    return values.double().numpy()
