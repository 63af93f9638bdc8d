"""Checks whose figures are on a device. Reading one makes the host wait, so a training step reads them all at its end.

The step runs as if every check had passed. If one has not, its results are dropped, and it is run again with each check
read as it comes. That second run mends what can be mended, and raises the usual errors for the rest.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")
Test = Callable[[list[float]], bool]


class _Check(NamedTuple):
    figures: Tensor  # a vector
    test: Test


_postponed: ContextVar[list[_Check] | None] = ContextVar("postponed", default=None)


def is_postponing() -> bool:
    return _postponed.get() is not None


def passes(figures: Tensor, test: Test) -> bool:
    """`test` of the flattened figures or, while checks are postponed, True for now."""
    checks = _postponed.get()
    if checks is None:
        return test(figures.reshape(-1).tolist())
    checks.append(_Check(figures.detach().reshape(-1), test))
    return True


@contextmanager
def checking_at_once() -> Iterator[None]:
    """For a result that outlives its step, and so would not be dropped if a postponed check failed."""
    token = _postponed.set(None)
    try:
        yield
    finally:
        _postponed.reset(token)


class StepRunner:
    """Runs the steps of one fit. Once a check has failed, it is likely to again, and none is postponed any more."""

    def __init__(self, *, postpone: bool = True) -> None:
        self.postpone = postpone

    def run(self, step: Callable[[], tuple[Result, Sequence[Tensor]]]) -> tuple[Result, list[float]]:
        """Run a step, and read the scalars that it returns beside its result. It must be safe to run twice."""
        if self.postpone:
            checks: list[_Check] = []
            token = _postponed.set(checks)
            try:
                result, scalars = step()
            except Exception:
                if not checks or _read([], checks)[1]:  # otherwise it may come of going on past a failed check
                    raise
            else:
                numbers, passed = _read(scalars, checks)
                if passed:
                    return result, numbers
                del result
            finally:
                _postponed.reset(token)
            self.postpone = False
        result, scalars = step()
        return result, _read(scalars, [])[0]


def _read(scalars: Sequence[Tensor], checks: list[_Check]) -> tuple[list[float], bool]:
    """The scalars' values, and whether every check passed, for one wait."""
    vectors = [*(scalar.detach().reshape(1) for scalar in scalars), *(check.figures for check in checks)]
    numbers = torch.cat(vectors).tolist()
    position = len(scalars)
    for figures, test in checks:
        if not test(numbers[position : position + len(figures)]):
            return [], False
        position += len(figures)
    return numbers[: len(scalars)], True
