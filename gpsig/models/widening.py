"""Wider intervals for a model whose hyperparameters rest on few independent paths.

The hyperparameters have seen every target, so held-out errors are smaller than new ones will be, by a share of about
the number of hyperparameters over that of independent paths. Multiplying the signal and the noise by one factor allows
for that, and leaves the means as they are.
"""

import torch
from gpytorch import Module
from gpytorch.kernels import Kernel
from torch import Tensor

from gpsig.data.relatives import Relatives
from gpsig.gp.held_out import count_independent
from gpsig.kernels.tree import Branch, Operation, fold
from gpsig.kernels.views import SumOfViews
from gpsig.models.base import PathGP

# More than the kernel has, since new paths also reach beyond the few seen. Set on simulated walks, windows and groups.
EFFECTIVE_PARAMETERS = 15
VIEWS_PARAMETERS = 10  # what a sum of views adds. Without them, 90 % intervals held 84 % of the targets of new groups.
MOST_OF_BOUND = 0.999  # of the upper bound of a user's constraint, which itself cannot be reached


@torch.no_grad()
def widen(model: PathGP, errors: Tensor, relatives: Relatives | None) -> float:
    """Raise the learned variances, and return the factor. `errors` are `(n, outputs)` held-out ones in deviations."""
    kernels = 1 if model._format.covariates is None else 2  # with covariates, the default is a mixture of two
    sums_views = any(isinstance(part, SumOfViews) for part in model.covar_module.modules())
    parameters = kernels * EFFECTIVE_PARAMETERS + sums_views * VIEWS_PARAMETERS
    optimism = 1 + parameters / count_independent(errors, relatives)
    factor = float(errors.square().nanmean()) * optimism
    if not factor > 1:
        return 1.0
    learned = [(scale, "outputscale") for scale in _outer_scales(model.covar_module)]
    signal = model.output_covariance
    if not learned and signal is not None and _learns(signal, "variance"):
        signal.variance = factor * signal.variance
    if hasattr(model.likelihood, "noise_covar") and _learns(model.likelihood.noise_covar, "noise"):
        learned.append((model.likelihood.noise_covar, "noise"))
    for module, name in learned:
        bound = module.constraint_for_parameter_name(f"raw_{name}").upper_bound
        value = getattr(module, name)
        setattr(module, name, (factor * value).minimum(value.maximum(MOST_OF_BOUND * bound)))
    return factor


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
