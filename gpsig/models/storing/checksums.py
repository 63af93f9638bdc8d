"""Short, plain stand-ins for data and for modules, by which two runs are compared."""

import inspect
import math
from functools import partial

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.likelihoods import Likelihood
from gpytorch.priors import Prior
from torch import Tensor, nn

from gpsig.data.ragged import RaggedPaths

MISSING = math.pi  # stands for a missing target, as a value that no data is likely to have in its place


def checksum(values: Tensor) -> float:
    """`Σ values[i] cos(i)` over all entries, which changes with the values and with their arrangement.

    Unlike a hash, it can be compared with a tolerance, as data that was computed again on another machine needs.
    """
    flat = values.detach().cpu().double().flatten().nan_to_num(MISSING)
    return float(flat @ torch.arange(len(flat), dtype=torch.float64, device="cpu").cos())


def path_checksums(paths: RaggedPaths) -> list[float]:
    """A checksum for the lengths, and one for each channel, since channels may differ vastly in size."""
    return [checksum(paths.lengths), *map(checksum, paths.points.unbind(-1))]


def absolute_sum(paths: RaggedPaths) -> float:
    """The sum of the absolute values in the packed rows, found without making those."""
    sizes = paths.points.detach().cpu().double().abs().sum(-1)
    repeats_of_last_point = paths.longest - paths.lengths
    return float(sizes.sum() + (repeats_of_last_point * sizes[paths.ends]).sum())


def describe(option: object) -> str | None:
    """A module or a function as its user might have written it, such as `ScaleKernel(MaternKernel(nu=1.2))`.

    Whatever a `state_dict` holds is left out, since it is learned, or may have been started from a sample.
    """
    if option is None or isinstance(option, str):
        return option
    if isinstance(option, nn.Module):
        arguments = [*map(describe, _parts(option)), *_arguments(option)]
        return _call(type(option).__name__, arguments)
    if isinstance(option, partial):
        plain = [repr(value) for value in option.args if _is_plain(value)]
        plain += [f"{name}={value!r}" for name, value in option.keywords.items() if _is_plain(value)]
        return _call("partial", [describe(option.func), *plain])
    return getattr(option, "__name__", None) or _call(type(option).__name__, _arguments(option))


def _call(name: str, arguments: list[str | None] | list[str]) -> str:
    return f"{name}({', '.join(map(str, arguments))})"


def _parts(module: nn.Module) -> list[nn.Module]:
    """The modules that this one is built from. A likelihood's are GPyTorch's own business."""
    if isinstance(module, Likelihood):
        return []
    parts: list[nn.Module] = []
    for child in module.children():
        if isinstance(child, nn.ModuleList):
            parts.extend(child)
        elif not isinstance(child, Interval | Prior):
            parts.append(child)
    return parts


def _arguments(instance: object) -> list[str]:
    """`name=value` for each plain argument of a constructor that the instance keeps under the same name."""
    arguments = []
    for name, default in _constructor_defaults(type(instance)).items():
        value = getattr(instance, name, None)
        is_active_dims = name == "active_dims" and isinstance(value, Tensor)
        if is_active_dims or isinstance(value, np.generic):
            value = value.tolist()  # type: ignore[union-attr]
        if inspect.isroutine(value) or isinstance(value, partial):
            arguments.append(f"{name}={describe(value)}")
        # Defaults are left out, so that an argument which a later release adds changes no description. Those of nu
        # differ between the Matérn kernels.
        elif _is_plain(value) and value not in ((), []) and (name == "nu" or not _is_default(value, default)):
            arguments.append(f"{name}={value!r}")
    return arguments


def _constructor_defaults(kind: type) -> dict[str, object]:
    """The default of each argument of a class's constructor, and of its parents'."""
    defaults: dict[str, object] = {}
    for ancestor in kind.__mro__:
        constructor = ancestor.__dict__.get("__init__")
        if inspect.isfunction(constructor):
            for name, parameter in inspect.signature(constructor).parameters.items():
                defaults.setdefault(name, parameter.default)
    return defaults


def _is_plain(value: object) -> bool:
    if isinstance(value, tuple | list):
        return all(map(_is_plain, value))
    return isinstance(value, bool | int | float | str)


def _is_default(value: object, default: object) -> bool:
    return _is_plain(default) and value == default
