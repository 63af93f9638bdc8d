"""Hyperparameters: their ranges, both when they are set and while they are learned, their priors and values."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from gpytorch import Module
from gpytorch.constraints import Interval
from gpytorch.kernels import Kernel
from gpytorch.priors import Prior
from torch import Tensor


class OutOfBoundsError(ValueError, RuntimeError):
    """A hyperparameter outside its range. BoTorch draws from a prior again on a RuntimeError with these words."""

    def __init__(self, name: str, requirement: str, value: Tensor) -> None:
        super().__init__(name, requirement, value.tolist())

    def __str__(self) -> str:
        name, requirement, value = self.args
        return f"{name} must be {requirement}, so {value} is out of bounds of its current constraints."


def checked(name: str, value: float | Sequence[float] | Tensor, *, below: float = math.inf) -> Tensor:
    """Return `value` in float64, having checked that all of it is above 0 and under `below`."""
    value = torch.as_tensor(value, dtype=torch.float64)
    if not ((value > 0) & (value < below)).all():
        requirement = "positive and finite" if below == math.inf else f"strictly between 0 and {below:g}"
        raise OutOfBoundsError(name, requirement, value)
    return value


def set_constrained(kernel: Kernel, name: str, value: Tensor) -> None:
    """Set `raw_<name>` so that the hyperparameter is `value`, rounding only to the parameter's own dtype."""
    parameter = getattr(kernel, f"raw_{name}")
    constraint = getattr(kernel, f"raw_{name}_constraint")
    if value.numel() > parameter.numel():
        raise ValueError(
            f"The kernel's {name} has shape {tuple(parameter.shape)}, which cannot hold {value.numel()} values. "
            "Give the kernel a batch_shape, or ard_num_dims for lengthscales."
        )
    value = value.to(parameter)
    raw = constraint.inverse_transform(value)
    if constraint.enforced and not (constraint.check(value) and raw.isfinite().all()):
        raise OutOfBoundsError(name, f"inside {constraint}", value)
    kernel.initialize(**{f"raw_{name}": raw})


class LogInterval(Interval):
    """A closed range of positive values, learned as logarithms.

    GPyTorch's constraints flatten towards their bounds, so a value that starts on one never leaves it. Here the slope
    stays whole: BoTorch's optimiser keeps to the bounds, and a step of any other optimiser is reflected at them.
    """

    def __init__(self, lower_bound: float | Tensor, upper_bound: float | Tensor) -> None:
        super().__init__(lower_bound, upper_bound)

    def transform(self, tensor: Tensor) -> Tensor:
        """The value that a raw parameter stands for."""
        low = self.lower_bound.log()
        high = self.upper_bound.log()
        width = high - low
        reflected = high - ((tensor - low).remainder(2 * width) - width).abs()
        is_outside = (tensor < low) | (tensor > high)
        value = torch.where(is_outside, reflected, tensor).exp()
        # exp can round past a bound. The correction is detached, so that the slope stays whole.
        correction = value.clamp(self.lower_bound, self.upper_bound) - value
        return value + correction.detach()

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        """The raw parameter that stands for a value."""
        return transformed_tensor.log()


def register_prior(module: Module, name: str, prior: Prior, quantity: str) -> None:
    """Put a prior on the module's attribute `quantity`. GPyTorch alone would make closures that cannot be pickled."""
    module.register_prior(name, prior, partial(_get_parameter, quantity), partial(_set_parameter, quantity))


def _get_parameter(name: str, module: Module) -> Tensor:
    return getattr(module, name)


def _set_parameter(name: str, module: Module, value: Tensor) -> None:
    module.initialize(**{name: value})


def parameter_values(kernel: Kernel) -> dict[str, Tensor]:
    """Every parameter as the kernel uses it, on the CPU. Raw values would be wrong under other constraints."""
    values = {}
    for name, raw in kernel.named_parameters(remove_duplicate=False):
        constraint = kernel.constraint_for_parameter_name(name)
        value = raw if constraint is None else constraint.transform(raw)
        values[name] = value.detach().cpu()
    return values


def set_parameter_values(kernel: Kernel, values: dict[str, Tensor]) -> None:
    """Undo `parameter_values`. A parameter that the kernel holds under several names needs only one of them."""
    parameters = dict(kernel.named_parameters(remove_duplicate=False))
    distinct_names = {name for name, _ in kernel.named_parameters()}
    if not distinct_names <= values.keys() <= parameters.keys():
        raise ValueError(
            f"static_kernel has the parameters {sorted(distinct_names)}, but the one that was saved had "
            f"{sorted(values)}. Pass a kernel that is built in the same way."
        )
    for name, value in values.items():
        constraint = kernel.constraint_for_parameter_name(name)
        parameters[name].data.copy_(value if constraint is None else constraint.inverse_transform(value.double()))
