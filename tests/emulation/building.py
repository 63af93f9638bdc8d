"""Compiles C and C++ to shared libraries, which are kept by a hash of all that went into them."""

import ctypes
import hashlib
import shutil
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock

CACHE = Path(__file__).parents[2] / ".emulation_cache"
_LANGUAGES = {"gcc": "c", "g++": "c++"}


class CannotEmulate(RuntimeError):
    """This environment lacks something that the emulation needs."""


def require(compiler):
    if shutil.which(compiler) is None:
        raise CannotEmulate(f"Emulating a card needs {compiler}. On Debian or Ubuntu: apt-get install {compiler}")


def load_library(compiler, source, flags, headers_version):
    """The library of this source. `headers_version` is any text that changes when the included headers do."""
    require(compiler)
    ingredients = repr((source, flags, headers_version, _describe(compiler)))
    library = CACHE / f"{hashlib.sha256(ingredients.encode()).hexdigest()[:16]}.so"
    CACHE.mkdir(exist_ok=True)
    with FileLock(library.with_suffix(".lock")):
        if not library.exists():
            unfinished = library.with_suffix(".part")  # an interrupted build must not look like a library
            command = [compiler, "-shared", "-fPIC", "-x", _LANGUAGES[compiler], "-", "-o", unfinished, *flags]
            subprocess.run(command, input=source, text=True, check=True)
            unfinished.rename(library)
    return ctypes.CDLL(str(library))


@cache
def _describe(compiler):
    """The predefined macros. They give the compiler's version, and the instructions that this processor has."""
    command = [compiler, "-march=native", "-dM", "-E", "-"]
    macros = subprocess.run(command, input="", text=True, capture_output=True, check=True).stdout
    return sorted(macros.splitlines())
