"""A static kernel with its values, as an estimator's file holds it. A model's file holds a recipe and a state."""

from typing import Any, TypeAlias

import torch
from gpytorch import kernels
from gpytorch.kernels import Kernel

from gpsig.gp.constraints import parameter_values
from gpsig.kernels.matern import MaternKernel
from gpsig.kernels.tree import Branch, fold
from gpsig.storage.migrations.descriptions import with_recipe
from gpsig.storage.recipes import NAMES, restore_kernel

# A kernel's "name", its "children" described likewise, its constructor's "options", and its parameters' "values".
# Descriptions are stored, so a change to these keys needs a migration.
Description: TypeAlias = dict[str, Any]

# The `KINDS` that a description can hold whole.
DESCRIBED = ("scale", "sum", "product", "linear", "rbf", "rq", "periodic", "half-integer matern", "matern")


def describe(kernel: object) -> Description | None:
    """How to build a kernel with the same values again. Its priors and constraints are left out.

    Returns:
        None if a part of it is not in `DESCRIBED`, or has a batch shape, `active_dims` or several lengthscales.
    """
    return fold(kernel, lambda leaf, _: _describe_node(leaf, []), _describe_branch)


def rebuild(description: Description) -> Kernel:
    """Undo `describe`, in float64."""
    return restore_kernel(with_recipe(description))


def acts_on_any_width(kernel: Kernel) -> bool:
    """Whether a kernel's own settings, apart from its children's, suit points of any number of channels."""
    return (kernel.ard_num_dims or 1) == 1 and kernel.active_dims is None and not kernel.batch_shape


def _describe_branch(branch: Branch, children: list[Description | None]) -> Description | None:
    return None if None in children else _describe_node(branch.kernel, children)


def _describe_node(kernel: Any, children: list[Description | None]) -> Description | None:
    if NAMES.get(type(kernel)) not in DESCRIBED or not acts_on_any_width(kernel):
        return None
    options: dict[str, float | bool] = {}
    if isinstance(kernel, kernels.MaternKernel):
        options["nu"] = torch.as_tensor(kernel.nu, dtype=torch.float64).item()
    if isinstance(kernel, MaternKernel):
        options["learn_nu"] = kernel.learn_nu
    return {"name": NAMES[type(kernel)], "children": children, "options": options, "values": parameter_values(kernel)}
