"""The CPU's solver in place of the Triton kernels, which spares their compilation and their slow emulation."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch

from gpsig.runtime.devices import cpu_by_default
from gpsig.solvers.cpu import backend as cpu
from gpsig.solvers.gpu import backend
from gpsig.solvers.tile import differentiable


@contextmanager
def solving_on_the_host():
    """Jobs on the card keep a card's checks, tiles and choice of mapping, but the CPU solves each tile."""
    solve = differentiable(_through_the_host(cpu._forward), _through_the_host(cpu._backward))
    with ExitStack() as patches:
        for module in (backend, backend.stream, backend.strips):
            patches.enter_context(patch.object(module, "BACKEND", module.BACKEND._replace(solve=solve)))
        yield


def _through_the_host(function):
    @cpu_by_default
    def call(*arguments):
        results = function(*(_move(argument, "cpu") for argument in arguments))
        return _move(results, "cuda")

    return call


def _move(value, device):
    if hasattr(value, "_make"):  # a named tuple
        return value._make(_move(part, device) for part in value)
    if not isinstance(value, torch.Tensor):
        return value
    assert value.is_cuda or device == "cuda", "A tile on the card holds a tensor on the CPU."
    # The kernels would make no copy, so this one must not count as a wait. On the pretend card it is done at once.
    return torch.empty_like(value, device=device).copy_(value.detach(), non_blocking=True)
