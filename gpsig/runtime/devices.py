"""Code that chooses its own devices, whatever Torch's default one is."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def cpu_by_default(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Inside `function`, a tensor that is made with no device is on the CPU."""

    @wraps(function)
    def wrapped(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.get_default_device().type == "cpu":  # a device's context slows every operation in it
            return function(*args, **kwargs)
        with torch.device("cpu"):
            return function(*args, **kwargs)

    return wrapped
