"""An exact GP's Gram, shared out in blocks among several processes. Each then does the rest of a step for itself."""

from collections.abc import Callable
from itertools import combinations, pairwise

from linear_operator.utils.errors import NanError
from torch import Tensor, nn

from gpsig.errors import NumericalError
from gpsig.runtime.distributed import (
    all_agree,
    count_processes,
    on_first_process,
    own_rank,
    require_group,
    summed,
    take_first_state,
)
from gpsig.storage.fingerprints import are_same, checksum
from gpsig.storage.migrations.state import LAYOUT


def join_processes(model: nn.Module, *training_data: Tensor) -> None:
    """Check that every process has the same job, and give them all the first one's values."""
    require_group()
    shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    layout = model.state_dict()[LAYOUT].tolist()
    learned = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    sizes = [tuple(tensor.shape) for tensor in training_data]
    checksums = [checksum(tensor) for tensor in training_data]
    if training_data[0].ndim != 2:
        raise ValueError("A batch of fantasy models cannot be fitted with distributed=True. Leave it out.")
    is_like_first = are_same(checksums, on_first_process(lambda: checksums))
    if not all_agree([shapes, layout, learned, sizes, is_like_first]):
        raise ValueError(
            "With distributed=True the processes share one Gram, so each must make the same model of the same paths "
            "and targets, in the same order. To fit a model of its own in each, leave it out."
        )
    take_first_state(model)


def shared_gram(gram: Callable[..., Tensor], rows: Tensor) -> Tensor:
    """`gram(rows)`, of which this process solves only its own blocks.

    The gradient flows through those alone, times the number of processes. So the mean of the processes' gradients is
    the true one, for these parameters and for all the others alike.
    """
    count = len(rows)
    own_part = rows.new_zeros(count, count)
    failure = None
    try:
        for first, second in _own_blocks(count):
            block = gram(rows[first]) if first == second else gram(rows[first], rows[second])
            own_part[first, second] = block
            if first != second:
                own_part[second, first] = block.mT
    except NanError as error:
        failure = error
    # A process that failed alone would leave the others waiting for it.
    if summed(rows.new_tensor(failure is not None)):
        raise failure or NumericalError("Another process could not solve its part of the Gram. See its error.")
    whole = summed(own_part.detach().clone())
    return whole + count_processes() * (own_part - own_part.detach())


def _own_blocks(count: int) -> list[tuple[slice, slice]]:
    """With two parts of the rows for each process, each gets as many blocks on the diagonal, and as many above it."""
    processes = count_processes()
    bounds = [count * part // (2 * processes) for part in range(2 * processes + 1)]
    parts = [slice(start, stop) for start, stop in pairwise(bounds) if stop > start]
    blocks = [*zip(parts, parts, strict=True), *combinations(parts, 2)]
    return blocks[own_rank() :: processes]
