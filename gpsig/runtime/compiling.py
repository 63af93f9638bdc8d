"""Numba compilation, cached on disk."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from pickle import UnpicklingError
from types import FunctionType
from typing import Any

from llvmlite import binding
from numba import config, njit

CPU_FEATURES: str = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES

# Decorates a function that only compiled code calls. Nothing allocates, so reference counting is left out.
helper = partial(njit, _nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
# Numba hands a caller's `forceinline` on to its callees. A copy of a large one at each call only slows the compiler.
large_helper = partial(helper, forceinline=False)


class Compiled:
    """A function under Numba, releasing the GIL. Call each `variant` with one set of argument types.

    Each variant has cache files of its own, named after the sources that it may be compiled from. Numba alone would
    miss edits in other files, and can mix up the variants of processes that start cold at once.
    """

    def __init__(self, function: Callable[..., Any], *variant: object) -> None:
        twin = FunctionType(function.__code__, function.__globals__)
        digest = _source_digest(Path(function.__code__.co_filename).parent)
        twin.__qualname__ = "_".join(map(str, [function.__name__, *variant, digest]))
        self._without_cache = partial(njit, twin, nogil=True, _nrt=False, error_model="numpy", no_cfunc_wrapper=True)
        self.dispatcher = self._without_cache()
        with suppress(RuntimeError):  # no folder is writable: compile in memory
            self.dispatcher.enable_caching()

    def __call__(self, *arguments: object) -> Any:
        try:
            return self.dispatcher(*arguments)
        except (OSError, EOFError, UnpicklingError):  # compiled code raises none of these: the cache is full or damaged
            if not self.dispatcher.signatures:  # it was the reading that failed
                with suppress(OSError):
                    self.dispatcher.recompile()  # which empties the cache, for the next process to fill
                self.dispatcher = self._without_cache()
            return self.dispatcher(*arguments)


compiled = cache(Compiled)


@cache
def _source_digest(folder: Path) -> str:
    """A name that changes with the processor, this file, and the modules in `folder` and directly above it."""
    sources = [Path(__file__), *sorted(folder.glob("*.py")), *sorted(folder.parent.glob("*.py"))]
    digest = hashlib.sha256(CPU_FEATURES.encode())
    for source in sources:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]
