"""Priors on a GP's parameters, and the log scale on which positive ones are learned."""

import math
from collections.abc import Callable
from typing import Any

import torch
from gpytorch import Module
from gpytorch.constraints import GreaterThan, Positive
from gpytorch.priors import LogNormalPrior, NormalPrior
from torch import Tensor
from torch.distributions import constraints

from gpsig.gp.constraints import register_prior


def penalty(values: Tensor, *, mean: Tensor | float, std: float) -> Tensor:
    """Minus the log density of a normal prior on each of `values`, summed, less its constant."""
    return ((values - mean) / std).square().sum() / 2


def on_log_scale(floor: float = 0.0, start: float | None = None) -> GreaterThan:
    """A constraint under which a parameter is `floor + exp(raw)`, so that a step changes it by a factor."""
    options = {"transform": torch.exp, "inv_transform": torch.log, "initial_value": start}
    return GreaterThan(floor, **options) if floor else Positive(**options)  # which spares the addition


def log_normal(name: str, *, mode: float, std: float, floor: float = 0.0) -> dict[str, Any]:
    """GPyTorch's keywords for the parameter `name`, learned on a log scale above `floor`, from its prior's `mode`.

    `std` is the standard deviation of its logarithm.
    """
    prior = MovableLogNormalPrior(math.log(mode) + std**2, std, validate_args=False)
    prior.floor = floor
    return {f"{name}_prior": prior, f"{name}_constraint": on_log_scale(floor, start=mode)}


def register_normal_prior(module: Module, name: str, *, std: float) -> None:
    """Give the module's parameter of this name a normal prior about 0. It adds nothing to a `state_dict`."""
    prior = NormalPrior(0.0, std, validate_args=False)
    for buffer_name, value in list(prior.named_buffers()):
        prior.register_buffer(buffer_name, value, persistent=False)
    register_prior(module, f"{name}_prior", prior, name)


class LogPrior:
    """The sum of the log densities of a model's priors, for one fit. Those from `log_normal` are taken all at once.

    Each of those is a parabola in the logarithm, with its peak at the mode.
    """

    @torch.no_grad()
    def __init__(self, model: Module) -> None:
        self._log_normals = []
        self._others = []
        means = []
        stds = []
        for _, module, prior, value_of, _ in Module.named_priors(model):
            if type(prior) is not MovableLogNormalPrior:
                self._others.append((module, prior, value_of))
                continue
            self._log_normals.append((module, value_of))
            value = value_of(module)
            means.append(prior.loc.expand_as(value).flatten())
            stds.append(prior.scale.expand_as(value).flatten())
        if self._log_normals:
            mean = torch.cat(means)
            std = torch.cat(stds)
            self._log_modes = mean - std**2
            self._weights = -1 / (2 * std**2)
            self._peak = (std**2 / 2 - mean - (std * math.sqrt(2 * math.pi)).log()).sum()

    def add_to(self, total: Tensor, weight: float = 1.0) -> Tensor:
        """`total` plus `weight` times the log density at the parameters' present values."""
        for module, prior, value_of in self._others:
            total = total.add(prior.log_prob(value_of(module)).sum(), alpha=weight)
        if not self._log_normals:
            return total
        values = torch.cat([value_of(module).reshape(-1) for module, value_of in self._log_normals])
        offsets = values.log() - self._log_modes
        return total.add(self._peak + (offsets * offsets).dot(self._weights), alpha=weight)


class MovableLogNormalPrior(LogNormalPrior):
    """GPyTorch's own loses touch with its buffers after `.to()`, and then ignores a loaded `state_dict`."""

    floor = 0.0  # that of the parameter's constraint; a sampler such as NUTS keeps to the `support` above it

    @property
    def support(self) -> constraints.Constraint:  # type: ignore[override]
        return constraints.greater_than(self.floor)

    def expand(self, batch_shape: torch.Size) -> "MovableLogNormalPrior":  # type: ignore[override]
        expanded = type(self)(self.loc.expand(batch_shape), self.scale.expand(batch_shape), validate_args=False)
        expanded.floor = self.floor
        return expanded

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> "MovableLogNormalPrior":
        super()._apply(fn)
        self.base_dist.loc, self.base_dist.scale = self.buffers()
        return self
