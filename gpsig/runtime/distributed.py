"""What several processes that train one model must do together. With only one, nothing here communicates."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor, nn

Result = TypeVar("Result")

_IS_ALONE = ContextVar("is_alone", default=False)


@contextmanager
def alone() -> Iterator[None]:
    """Work as the only process, even if there is a process group."""
    token = _IS_ALONE.set(True)
    try:
        yield
    finally:
        _IS_ALONE.reset(token)


def require_group() -> None:
    """Refuse `distributed=True` where there are no processes to join."""
    if not dist.is_initialized():
        raise ValueError(
            "distributed=True needs a process group. Start the script with torchrun, and call "
            "torch.distributed.init_process_group first."
        )


def own_rank() -> int:
    return dist.get_rank() if _is_in_group() else 0


def count_processes() -> int:
    return dist.get_world_size() if _is_in_group() else 1


def summed(tensor: Tensor) -> Tensor:
    """`tensor`, summed in place over all processes."""
    if _is_in_group():
        dist.all_reduce(tensor)
    return tensor


def averaged(values: Tensor) -> Tensor:
    """The mean over all processes. `values` are overwritten."""
    return summed(values) / count_processes()


def all_agree(value: object) -> bool:
    """Whether every process passed an equal value."""
    if count_processes() == 1:
        return True
    values = [None] * count_processes()
    dist.all_gather_object(values, value)
    return all(other == values[0] for other in values)


def on_first_process(action: Callable[[], Result]) -> Result:
    """Run `action` on the first process alone, and give every process its result or its error.

    An error that only the first process saw would leave the others waiting for it.
    """
    if count_processes() == 1:
        return action()
    outcome: dict[str, Any] = {}
    if own_rank() == 0:
        try:
            outcome["result"] = action()
        except Exception as error:
            outcome["error"] = error
    message = [outcome]
    dist.broadcast_object_list(message)
    # The first process keeps its own error, which has the traceback.
    if own_rank() > 0:
        outcome = message[0]
    if "error" in outcome:
        raise outcome["error"]
    return outcome["result"]


def take_first_state(model: nn.Module) -> None:
    """Give the model, on every process, the values that it has on the first."""
    state = on_first_process(lambda: {name: value.cpu() for name, value in model.state_dict().items()})
    model.load_state_dict(state)


def _is_in_group() -> bool:
    return dist.is_initialized() and not _IS_ALONE.get()
