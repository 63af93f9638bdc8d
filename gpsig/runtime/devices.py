"""Choosing a device, whatever Torch's default one is."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def read_device(device: str | torch.device | None) -> torch.device:
    """The device that an option names, by default the CPU, once it has been seen to work in float64."""
    try:
        return torch.zeros(1, dtype=torch.float64, device="cpu" if device is None else device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise ValueError(f"Cannot work in float64 on device={device!r}: {error}. Use 'cpu' or a CUDA GPU.") from error


def cpu_by_default(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Inside `function`, a tensor that is made with no device is on the CPU."""

    @wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.get_default_device().type == "cpu":  # a device's context slows every operation in it
            return function(*args, **kwargs)
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return wrapped
