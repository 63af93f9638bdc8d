"""Remembers what was learned about fixed paths, such as a GP's training set while it predicts."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

Report = TypeVar("Report")

_ENTRIES_KEPT = 2  # with only one, a prediction's own Gram would push the training set out


class _Remembered(NamedTuple):
    settings: object
    tensors: tuple[Tensor, ...]
    report: Any


class Memo(dict[Hashable, list[_Remembered]]):
    """The latest reports under each key, newest first. Copies and pickles start empty.

    Entries are matched by value, since setting a hyperparameter leaves no other trace.
    """

    def recall(
        self, key: Hashable, settings: object, tensors: tuple[Tensor, ...], inspect: Callable[[], Report]
    ) -> Report:
        """The report that was kept for equal `settings` and `tensors`, or else a new one from `inspect`."""
        entries = self.get(key, [])
        for entry in entries:
            if entry.settings == settings and all(map(torch.equal, entry.tensors, tensors)):
                break
        else:
            # Copies, since the caller's own may be changed in place.
            entry = _Remembered(settings, tuple(each.detach().clone() for each in tensors), inspect())
        self[key] = [entry, *(other for other in entries if other is not entry)][:_ENTRIES_KEPT]
        return entry.report

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Memo, ()
