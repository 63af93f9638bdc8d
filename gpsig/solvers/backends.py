"""The choice of back end."""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch

from gpsig.solvers.tile import Backend

# Each is imported when first chosen, since Numba and Triton are slow to load.
_MODULES = {
    "torch": "gpsig.solvers.reference",
    "cpu": "gpsig.solvers.cpu.backend",
    "triton": "gpsig.solvers.gpu.backend",
}


def check_backend(name: object) -> None:
    """Raise `ValueError` unless this names a back end, or is None."""
    if name not in (*_MODULES, None):
        raise ValueError(f"backend must be 'torch', 'cpu', 'triton' or None, not {name!r}.")


def choose_backend(name: str | None, device: torch.device) -> Backend:
    """The named back end, or with None the fastest that runs on `device`."""
    if name is None:
        name = _fastest(device)
    check_backend(name)
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"backend='cpu' needs paths on the CPU, not on {device}. Leave backend=None, or call .cpu().")
    if name == "triton" and torch.version.hip:  # ROCm calls its devices "cuda" too
        raise ValueError("backend='triton' needs an NVIDIA card. On AMD's, leave backend=None for the Torch reference.")
    if name == "triton" and not find_spec("triton"):
        raise ImportError(
            "backend='triton' needs Triton and a CUDA device: pip install 'triton>=3.6' (Linux), or leave backend=None."
        )
    if name == "triton" and device.type != "cuda":
        raise ValueError(
            f"backend='triton' needs paths on a CUDA device, not on {device}. "
            "Install a CUDA build of Torch and call .cuda(), or leave backend=None."
        )
    return import_module(_MODULES[name]).BACKEND


@cache
def _fastest(device: torch.device) -> str:
    """Cached, so that a card is told only once that it gets the reference."""
    if device.type == "cpu":
        return "cpu"
    if device.type != "cuda":
        return "torch"
    if torch.version.hip:
        reason = "gpsig's Triton kernels are for NVIDIA cards, and this one is AMD's"
    elif not find_spec("triton"):
        reason = "Triton is not installed (on Linux: pip install 'triton>=3.6')"
    else:
        return "triton"
    warnings.warn(
        f"{reason}, so paths on {device} go to the Torch reference. It is right, but may be slower than the CPU.",
        stacklevel=2,
    )
    return "torch"
