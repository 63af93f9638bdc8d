"""Short, plain stand-ins for data and for options, by which a later run knows them again.

Unlike hashes, checksums allow for rounding. A run depends on the order of its data, and so do they. A posterior does
not, and neither do an `Observed`'s sums.
"""

import inspect
import math
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np
import torch
from gpytorch.constraints import Interval
from gpytorch.likelihoods import Likelihood
from gpytorch.priors import Prior
from torch import Tensor, nn

from gpsig.data.paths import RaggedPaths

MISSING = math.pi  # stands for a missing target, as a value that no data is likely to have in its place
CHECKSUM_TOLERANCE = 1e-9  # relative, which lets the data have been computed again on another machine
SUMS_TOLERANCE = 1e-5  # relative, which lets it have been rounded to float32


def checksum(values: Tensor) -> float:
    """`Σ values[i] cos(i)` over all entries, which changes with the values and with their arrangement."""
    flat = values.detach().cpu().double().flatten().nan_to_num(MISSING)
    return float(flat @ torch.arange(len(flat), dtype=torch.float64, device="cpu").cos())


def path_checksums(paths: RaggedPaths) -> list[float]:
    """A checksum for the lengths, and one for each channel, since channels may differ vastly in size."""
    return [checksum(paths.lengths), *map(checksum, paths.points.unbind(-1))]


def are_same(first: float | Sequence[float], second: float | Sequence[float]) -> bool:
    """Whether two checksums, or two lists of them, stand for the same data."""
    if isinstance(first, Sequence) and isinstance(second, Sequence):
        return len(first) == len(second) and all(map(are_same, first, second))
    return math.isclose(first, second, rel_tol=CHECKSUM_TOLERANCE)  # type: ignore[arg-type]


def absolute_sum(paths: RaggedPaths) -> float:
    """The sum of the absolute values in the packed rows, which is all that the first checkpoints held of them."""
    sizes = paths.points.detach().cpu().double().abs().sum(-1)
    repeats_of_last_point = paths.longest - paths.lengths
    return float(sizes.sum() + (repeats_of_last_point * sizes[paths.ends]).sum())


class Observed:
    """Observations, as sums that depend neither on their order nor on their padding.

    Each part holds `(n, length, channels)` paths, any `(n, k)` covariates, and `(n, outputs)` targets.
    """

    def __init__(self, parts: Iterable[tuple[Tensor, Tensor | None, Tensor]]) -> None:
        parts = list(parts)
        self._traits = [_traits(points.detach().double(), covariates) for points, covariates, _ in parts]
        self._targets = [targets.detach().double() for *_, targets in parts]
        self.count = sum(map(len, self._targets))

    def entry(self) -> Tensor:
        """Their number, and then their sums."""
        count = torch.tensor([self.count], dtype=torch.float64, device="cpu")
        return torch.cat([count, self._sums(self.count)[0]]) if self.count else count

    def begins_with(self, entry: Tensor) -> bool:
        """Whether the first of these observations are those of an `entry`."""
        count = int(entry[0])
        if count == 0 or count > self.count:
            return count == 0
        stored = entry[1:].cpu()
        sums, sizes = self._sums(count)
        return stored.shape == sums.shape and bool(((stored - sums).abs() <= SUMS_TOLERANCE * sizes).all())

    def _sums(self, count: int) -> tuple[Tensor, Tensor]:
        """Sums of products over the first observations, and the same sums of absolute values."""
        targets = torch.cat(self._targets)[:count]
        ones = torch.ones_like(targets[:, :1])
        weights = torch.cat([ones, (targets - targets.nanmean(0)).nan_to_num()], dim=1).T
        values = torch.cat([torch.cat(self._traits)[:count], targets.nan_to_num()], dim=1)
        return (weights @ values).flatten().cpu(), (weights.abs() @ values.abs()).flatten().cpu()


def _traits(points: Tensor, covariates: Tensor | None) -> Tensor:
    """`(n, traits)`: a few numbers that tell `(n, length, channels)` paths apart, however they are padded."""
    increments = points.diff(dim=-2)
    weights = torch.arange(increments.shape[-2], device=points.device, dtype=points.dtype).cos()
    traits = [points[:, 0], increments.abs().sum(-2), weights @ increments]
    return torch.cat(traits if covariates is None else [*traits, covariates.detach().double()], dim=1)


# An option as text, which an error can show too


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
