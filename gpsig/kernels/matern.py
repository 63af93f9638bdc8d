"""The Matérn kernel of any smoothness."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import Prior
from torch import Tensor

from gpsig.gp.constraints import LogInterval, OutOfBoundsError, checked, register_prior, set_constrained
from gpsig.solvers.matern import matern_values
from gpsig.solvers.table import RBF_NU

# The default range of a learned ν.
SMALLEST_NU = 1e-4
LARGEST_NU = 1e8
SMALLEST_LIFT_NU = 0.5
FLOAT32_SLACK = 1e-6  # admits a 1/2 that was rounded to a float32 parameter


class MaternKernel(gpytorch.kernels.MaternKernel):
    """GPyTorch's Matérn kernel for any smoothness ν > 0, fixed or learned.

        k(r) = 2¹⁻ᵛ / Γ(ν) · (√(2ν) r)ᵛ · Kᵥ(√(2ν) r),    r = ‖(x − y) / lengthscale‖.

    Kᵥ is the modified Bessel function of the second kind. Samples are rougher the smaller ν is, and the kernel tends to
    RBF as ν grows. Identical points give exactly 1 and a zero gradient. Only first derivatives are supported.

    Called on points `(..., n, d)` and `(..., m, d)`, it gives their `(..., n, m)` Gram as a lazy tensor.

    Args:
        nu: The smoothness. A learned one starts here, and may have a value for each kernel of the batch. A fixed one
            may be infinite, for the RBF kernel. It then reads 1e30, since BoTorch's samplers need a finite ν.
        learn_nu: Make ν a hyperparameter, a tensor of shape `batch_shape`. Otherwise `kernel.nu` is a float.
        nu_prior: A prior on a learned ν.
        nu_constraint: A constraint on a learned ν. By default its logarithm is learned, for ν from 1e-4 to 1e8.
        lengthscale: The starting lengthscale. By default it is GPyTorch's, 0.693.
        ard_num_dims: The number of input dimensions, to give each its own lengthscale.
        batch_shape: The shape of a batch of kernels.
        active_dims: The input dimensions that the kernel reads.
        lengthscale_prior: A prior on the lengthscale.
        lengthscale_constraint: A constraint on the lengthscale. By default it is positive.

    Raises:
        ValueError: If ν or a lengthscale is out of range, or a fixed ν is given a prior or a constraint.

    Examples:
        At ν = 1/2 the kernel is exp(−r). A larger ν keeps near points more alike.

        >>> import gpsig
        >>> import torch
        >>> points = torch.tensor([[0.0], [1.0]])
        >>> for nu in (0.5, 1.2):
        ...     gram = gpsig.MaternKernel(nu, lengthscale=1.0)(points).to_dense()
        ...     print(f"{gram[0, 1]:.3f}")
        0.368
        0.463
    """

    def __init__(
        self,
        nu: float | Tensor = 1.2,
        *,
        learn_nu: bool = False,
        nu_prior: Prior | None = None,
        nu_constraint: Interval | None = None,
        lengthscale: float | Sequence[float] | Tensor | None = None,
        ard_num_dims: int | None = None,
        batch_shape: Sequence[int] | None = None,
        active_dims: Sequence[int] | None = None,
        lengthscale_prior: Prior | None = None,
        lengthscale_constraint: Interval | None = None,
    ) -> None:
        # The parent's constructor only adds its refusal of any ν but 1/2, 3/2 and 5/2.
        gpytorch.kernels.Kernel.__init__(
            self, ard_num_dims, torch.Size(batch_shape or ()), active_dims, lengthscale_prior, lengthscale_constraint
        )
        self.learn_nu = learn_nu
        if learn_nu:
            self.register_parameter("raw_nu", torch.nn.Parameter(torch.zeros(self.batch_shape)))
            self.register_constraint("raw_nu", nu_constraint or LogInterval(SMALLEST_NU, LARGEST_NU))
            if nu_prior is not None:
                register_prior(self, "nu_prior", nu_prior, "nu")
        elif nu_prior is not None or nu_constraint is not None:
            raise ValueError("nu_prior and nu_constraint apply only to a learned nu. Pass learn_nu=True.")
        self.nu = nu
        if lengthscale is not None:
            self._set_lengthscale(lengthscale)

    @property
    def nu(self) -> float | Tensor:
        """The smoothness: a tensor of shape `batch_shape` if it is learned, otherwise a float."""
        return self.raw_nu_constraint.transform(self.raw_nu) if self.learn_nu else self._fixed_nu

    @nu.setter
    def nu(self, value: float | Tensor) -> None:
        value = torch.as_tensor(value, dtype=torch.float64)
        if self.learn_nu and (value == math.inf).any():
            raise OutOfBoundsError("A learned nu", "finite (for the RBF kernel, pass learn_nu=False)", value)
        value = checked("nu", value.masked_fill(value == math.inf, RBF_NU))
        if self.learn_nu:
            set_constrained(self, "nu", value)
        elif value.numel() == 1:
            self._fixed_nu = value.item()
        else:
            raise ValueError(f"A fixed nu is one number, got {value.tolist()}. For a batch of them pass learn_nu=True.")

    def _set_lengthscale(self, value: float | Sequence[float] | Tensor) -> None:
        """GPyTorch's setter and its priors come through here."""
        set_constrained(self, "lengthscale", checked("lengthscale", value))

    def forward(
        self, x1: Tensor, x2: Tensor, diag: bool = False, last_dim_is_batch: bool = False, **params: Any
    ) -> Tensor:
        """The `(..., n, m)` Gram as a plain tensor or, with `diag`, the `(..., n)` values of matching points."""
        lengthscale = self.lengthscale
        dtype = torch.promote_types(x1.dtype, lengthscale.dtype)
        # A fixed ν stays on the host, where its table can be looked up without a wait.
        nu = torch.as_tensor(self.nu, dtype=torch.float64, device=x1.device if self.learn_nu else "cpu")
        if last_dim_is_batch:
            x1 = x1.mT[..., None]
            x2 = x2.mT[..., None]
            lengthscale = lengthscale.mT[..., None]
            nu = nu[..., None]
        return matern_values(x1.double(), x2.double(), lengthscale.double(), nu, paired=diag).to(dtype)


def keep_nu_above_half(static_kernel: gpytorch.kernels.Kernel) -> None:
    """Constrain every learned ν inside `static_kernel` to 1/2 or more, keeping its value.

    Under a rougher lift, a path's signature grows without bound as the path is sampled more finely. So a learned ν
    below 1/2 raises `ValueError`, and nothing is changed then.
    """
    learning = [module for module in static_kernel.modules() if isinstance(module, MaternKernel) and module.learn_nu]
    for kernel in learning:
        _check_lift_nu(kernel)
    for kernel in learning:
        _raise_lower_bound(kernel)


def _check_lift_nu(kernel: MaternKernel) -> None:
    nu = cast(Tensor, kernel.nu).detach()
    constraint = kernel.raw_nu_constraint
    if (nu < SMALLEST_LIFT_NU - FLOAT32_SLACK).any() or (constraint.upper_bound <= SMALLEST_LIFT_NU).any():
        raise ValueError(
            f"A learned nu must be free to stay at 1/2 or more in a signature kernel, got {nu.tolist()} inside "
            f"{constraint}. Below 1/2 the kernel grows without bound as paths are sampled more "
            "finely. Start at nu=0.5 or more, or fix a rougher nu with learn_nu=False."
        )


def _raise_lower_bound(kernel: MaternKernel) -> None:
    old = kernel.raw_nu_constraint
    if old.enforced and (old.lower_bound >= SMALLEST_LIFT_NU).all():
        return
    nu = cast(Tensor, kernel.nu).detach()
    new = LogInterval(old.lower_bound.clamp_min(SMALLEST_LIFT_NU), old.upper_bound.clamp_max(LARGEST_NU))
    kernel.register_constraint("raw_nu", new.to(nu))
    kernel.nu = nu.clamp(new.lower_bound, new.upper_bound)
