"""Runs a job's serial, GIL-free tasks side by side, without a second threading runtime beside Torch's."""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from functools import cache
from threading import Thread

import numpy as np
import torch

Task = Callable[[], None]

_POLL_SECONDS = 0.1  # a wait with no timeout can miss Ctrl-C

_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# The entry to the OpenMP runtime that Torch has loaded. It is absent on Windows.
_gomp_parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)


def run_tasks(tasks: Sequence[Task], brief: bool, stopped: np.ndarray) -> None:
    """Call every task, each of which releases the GIL, and return when all have ended.

    Compiled code cannot be interrupted, so the calling thread takes part only in a `brief` job. Otherwise it stays free
    for Ctrl-C, which sets the one flag in `stopped`. The tasks must watch that, and return early.
    """
    _guard_against_fork()
    if brief and len(tasks) == 1:
        tasks[0]()
    elif brief and _gomp_parallel is not None:
        _run_on_torchs_threads(tasks)
    else:
        _run_on_new_threads(tasks, stopped)


def _run_on_new_threads(tasks: Sequence[Task], stopped: np.ndarray) -> None:
    """A `ThreadPoolExecutor` would refuse all work once the main thread had ended."""
    futures: list[Future[None]] = [Future() for _ in tasks]
    try:
        for task, future in zip(tasks, futures, strict=True):
            Thread(target=_fulfil, args=(task, future), name="gpsig").start()
        while wait(futures, timeout=_POLL_SECONDS).not_done:
            pass
    except BaseException:  # Ctrl-C
        stopped[0] = True
        # The tasks that have begun write to memory that the caller is about to free or use again.
        wait([future for future in futures if not future.cancel()])
        raise
    for future in futures:
        future.result()


def _fulfil(task: Task, future: Future[None]) -> None:
    if not future.set_running_or_notify_cancel():
        return
    try:
        task()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)


def _run_on_torchs_threads(tasks: Sequence[Task]) -> None:
    """Torch's threads spin for milliseconds after each operation, which would halve the speed of any others."""
    waiting = iter(tasks)
    errors = []

    def take_tasks(_: object) -> None:
        try:
            for task in waiting:
                task()
        except BaseException as error:  # ctypes would print it and carry on
            errors.append(error)

    assert _gomp_parallel is not None
    _gomp_parallel(_Callback(take_tasks), None, torch.get_num_threads(), 0)
    if errors:
        raise errors[0]
    for task in waiting:  # left only if Ctrl-C struck before the `try`
        task()


@cache
def _guard_against_fork() -> None:
    """Torch's threads do not survive a fork, and it would wait for them for ever."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
