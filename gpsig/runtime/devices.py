"""Choosing a device, and sparing it work: each new number sent to a card, or read from it, is a launch or a wait."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_read = WeakIdKeyDictionary()  # for each tensor, its version and its values


def read_device(device: str | torch.device | None) -> torch.device:
    """The device that an option names, by default the CPU, once it has been seen to work in float64."""
    try:
        return torch.zeros(1, dtype=torch.float64, device="cpu" if device is None else device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"Cannot work in float64 on device={device!r}: {error}. Use 'cpu' or a CUDA GPU.") from error


def default_card() -> torch.device | None:
    """Torch's default device, if that is a card. Arrays then become tensors there, as they do in `torch.as_tensor`."""
    device = torch.get_default_device()
    return device if device.type == "cuda" else None


def read_once(positions: Tensor) -> list[int]:
    """The values of an index. A device is waited for only the first time, and after a change in place."""
    version = None if positions.is_inference() else positions._version
    if positions not in _read or _read[positions][0] != version:
        _read[positions] = (version, positions.flatten().tolist())
    return _read[positions][1]


def cpu_by_default(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Inside `function`, a tensor that is made with no device is on the CPU."""

    @wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.get_default_device().type == "cpu":  # a device's context slows every operation in it
            return function(*args, **kwargs)
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return wrapped


def constant(number: float, *, like: Tensor) -> Tensor:
    """A scalar with the dtype and the device of `like`. It is made once and shared, so it must not be changed."""
    return _constant(number, like.dtype, like.device)


def indices(positions: Sequence[int], *, like: Tensor) -> Tensor:
    """An index on the device of `like`, where a list would be uploaded at each use. It is shared too."""
    return _indices(tuple(positions), like.device)


@cache
@torch.inference_mode(False)  # a tensor made in that mode could not be used with gradients later
def _constant(number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.full((), number, dtype=dtype, device=device)


@cache
@torch.inference_mode(False)
def _indices(positions: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(positions, dtype=torch.long, device=device)
