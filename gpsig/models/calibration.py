"""Raising a model's signal and noise by one factor, which widens its intervals and leaves its means as they are."""

import torch
from gpytorch import Module
from gpytorch.kernels import Kernel
from torch import Tensor

from gpsig.data.relatives import Relatives
from gpsig.gp.held_out import design_effect, optimism
from gpsig.kernels.covariates import Covariates
from gpsig.kernels.tree import Branch, Operation, fold
from gpsig.kernels.views import SumOfViews
from gpsig.models.base import PathGP

MOST_OF_BOUND = 0.999  # of the upper bound of a user's constraint, which itself cannot be reached


def factor_for(model: PathGP, errors: Tensor, relatives: Relatives | None) -> float:
    """From `(n, outputs)` held-out errors in standard deviations, of which NaN are missing. It is at least 1."""
    parts = list(model.covar_module.modules())
    moved = sum(part.moved for part in parts if isinstance(part, SumOfViews))
    has_covariates = model._format.covariates is not None or any(isinstance(part, Covariates) for part in parts)
    independent_paths = len(errors) / design_effect(errors, relatives)
    return max(1.0, float(errors.square().nanmean()) * optimism(independent_paths, 1 + has_covariates, moved))


@torch.no_grad()
def widen(model: PathGP, errors: Tensor, relatives: Relatives | None) -> float:
    """Raise the learned variances, and return the factor. `errors` are `(n, outputs)` held-out ones in deviations."""
    factor = factor_for(model, errors, relatives)
    if factor == 1:
        return factor
    raise_signal(model, factor)
    raise_noise(model, factor)
    return factor


@torch.no_grad()
def raise_noise(model: PathGP, factor: float | Tensor) -> None:
    """Multiply a Gaussian noise, if it is learned."""
    if hasattr(model.likelihood, "noise_covar") and _learns(model.likelihood.noise_covar, "noise"):
        _multiply(model.likelihood.noise_covar, "noise", factor)


@torch.no_grad()
def raise_signal(model: PathGP, factor: float) -> None:
    """Multiply the prior variance, as far as it is learned."""
    scales = _outer_scales(model.covar_module)
    for scale in scales:
        _multiply(scale, "outputscale", factor)
    signal = model.output_covariance
    if not scales and signal is not None and _learns(signal, "variance"):
        signal.variance = factor * signal.variance


def _multiply(module: Module, name: str, factor: float | Tensor) -> None:
    bound = module.constraint_for_parameter_name(f"raw_{name}").upper_bound
    value = getattr(module, name)
    setattr(module, name, (factor * value).minimum(value.maximum(MOST_OF_BOUND * bound)))


def _learns(module: Module, name: str) -> bool:
    return hasattr(module, f"raw_{name}") and getattr(module, f"raw_{name}").requires_grad


def _outer_scales(kernel: Kernel) -> list[Kernel]:
    """Learned `ScaleKernel`s that together multiply as much of the kernel as can be, and no term twice."""

    def combine(branch: Branch, found: list[list[Kernel]]) -> list[Kernel]:
        if branch.operation is Operation.SCALE and _learns(branch.kernel, "outputscale"):
            return [branch.kernel]
        if branch.operation is Operation.SUM:
            return [scale for scales in found for scale in scales]
        return next(filter(None, found), [])

    return list(dict.fromkeys(fold(kernel, lambda *_: [], combine, opens=lambda _: True)))
