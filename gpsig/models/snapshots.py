"""A model as it is now: a copy of its kernel for work that is put off, and a record by which a change is noticed."""

from collections import defaultdict
from collections.abc import Iterable
from copy import deepcopy
from functools import partial
from numbers import Number
from types import NoneType

import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from gpsig.gp.conditioning import Gram
from gpsig.kernels.tree import dense_gram
from gpsig.runtime.memo import Memo

SMALL_TENSOR = 4096  # numbers; tensors below this size are joined, and compared in one operation
PLAIN = (int, float, str, NoneType)  # as a tuple, which is several times quicker to test for than a new union


def gram_as_it_is(kernel: Kernel, *, constant: bool) -> Gram:
    """The values of a copy of `kernel`. Unless it is `constant`, gradients flow back to the original's parameters."""
    # deepcopy takes whatever is in its memo as already copied.
    values = {id(value): value.detach().clone() if constant else value.clone() for value in kernel.parameters()}
    return partial(dense_gram, deepcopy(kernel, values))


class Fingerprint:
    """Some tensors, and all that some modules hold: parameters, buffers, other tensors, plain options and functions.

    Values are compared, since setters and edits in place leave no other trace.
    """

    def __init__(self, modules: Iterable[nn.Module], data: Iterable[Tensor]) -> None:
        self._plain: list[object] = []
        self._tensors: list[Tensor] = []
        self._visited: set[int] = set()
        self._record(list(modules))
        self._record(list(data))

        large = []
        small_by_device = defaultdict(list)
        for tensor in self._tensors:
            if tensor.numel() < SMALL_TENSOR:
                small_by_device[tensor.device].append(tensor)
            else:
                large.append(tensor.detach())
        with torch.no_grad():
            self._tensors = large + [torch.cat([*map(torch.flatten, small)]) for small in small_by_device.values()]

    def kept(self) -> "Fingerprint":
        """This record, with its own copy of the large tensors, which until now it has only pointed to."""
        self._tensors = [tensor.clone() for tensor in self._tensors]
        return self

    def matches(self, other: "Fingerprint") -> bool:
        return self._plain == other._plain and all(map(_are_same, self._tensors, other._tensors))

    def _record(self, values: Iterable[object]) -> None:
        for value in values:
            if isinstance(value, dict):
                if value and not isinstance(value, Memo):  # which only remembers what the rest has computed
                    self._record(value.values())
            elif isinstance(value, PLAIN):
                self._plain.append(value)
            elif isinstance(value, nn.Module):
                self._record_module(value)
            elif isinstance(value, Tensor):
                self._plain.append((value.shape, value.dtype, value.device))
                self._tensors.append(value)
            elif isinstance(value, list | tuple):
                self._record(value)
            elif callable(value) or isinstance(value, Number):
                self._plain.append(value)

    def _record_module(self, module: nn.Module) -> None:
        self._plain.append(type(module))
        # GPyTorch lists a prior or a constraint twice, and a user's module may point back to its owner.
        if id(module) not in self._visited:
            self._visited.add(id(module))
            self._record(vars(module).values())


def _are_same(first: Tensor, second: Tensor) -> bool:
    # A missing target is NaN, which equals nothing. The first test is the quicker.
    return torch.equal(first, second) or torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)
