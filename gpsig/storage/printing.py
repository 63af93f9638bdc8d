"""An option as text, by which a later run's is compared with it, and which an error can show."""

import inspect
from functools import partial

import numpy as np
from gpytorch.constraints import Interval
from gpytorch.likelihoods import Likelihood
from gpytorch.priors import Prior
from torch import Tensor, nn


def as_text(option: object) -> str | None:
    """A module or a function as its user might have written it, such as `ScaleKernel(MaternKernel(nu=1.2))`.

    Whatever a `state_dict` holds is left out, since it is learned, or may have been started from a sample.
    """
    if option is None or isinstance(option, str):
        return option
    if isinstance(option, nn.Module):
        arguments = [*map(as_text, _parts(option)), *_arguments(option)]
        return _call(type(option).__name__, arguments)
    if isinstance(option, partial):
        plain = [repr(value) for value in option.args if _is_plain(value)]
        plain += [f"{name}={value!r}" for name, value in option.keywords.items() if _is_plain(value)]
        return _call("partial", [as_text(option.func), *plain])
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
        # Defaults are left out, so that an argument which a later release adds changes no description. Those of nu
        # differ between the Matérn kernels.
        is_default = name != "nu" and _is_plain(default) and _is_plain(value) and value == default
        if inspect.isroutine(value) or isinstance(value, partial):
            arguments.append(f"{name}={as_text(value)}")
        elif _is_plain(value) and value not in ((), []) and not is_default:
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
