"""How much memory is free, and the refusal of jobs that cannot fit."""

import ctypes
import itertools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

ALWAYS_FITS = 2**28  # bytes; asking the system takes longer than a job this small
CALLS_BETWEEN_RELEASES = 8  # released pages are slow to touch again
OWN_CGROUPS = Path("/proc/self/cgroup")
CGROUP_ROOT = Path("/sys/fs/cgroup")

_release_calls = itertools.count(1)


class _CgroupFiles(NamedTuple):
    """Where one version of Linux's control groups keeps its figures."""

    folder: str
    limit: str
    usage: str
    cache_entries: tuple[str, str]  # in memory.stat: file cache, which counts as used but is given back on demand


# By the controller that a line of /proc/self/cgroup names. Version 2 names none.
_CGROUP_FILES = {
    "": _CgroupFiles("", "memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _CgroupFiles(
        "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
    ),
}


def require_memory(needed: int, device: torch.device, job: str, way_out: str) -> None:
    """Raise `MemoryError`, with the size of the `job` and the `way_out`, unless `needed` bytes are free on `device`."""
    if needed < ALWAYS_FITS:
        return
    free = free_memory(device)
    if needed > free:
        raise MemoryError(f"{job} needs {needed / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB are free. {way_out}")


def free_memory(device: torch.device) -> int:
    """The bytes that this process can still take, within the limits of its container, batch job and `ulimit`."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    room = [psutil.virtual_memory().available]
    if sys.platform == "linux":
        room += [*_room_in_cgroups(), *_room_under_ulimits()]
    return max(0, min(room))


def release_freed_memory() -> None:
    """Now and then, hand freed pages back to the system.

    Small objects that outlive the large buffers around them pin glibc's heap, which would grow with each call.
    """
    if next(_release_calls) % CALLS_BETWEEN_RELEASES or sys.platform != "linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(0)


def _room_in_cgroups() -> Iterator[int]:
    """What is left under the limit of each control group that holds this process. psutil sees only the host."""
    lines = OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else []
    for line in lines:
        _, controller, name = line.split(":", 2)
        files = _CGROUP_FILES.get(controller)
        if files is None:
            continue
        own_group = Path(name.lstrip("/"))
        for group in (own_group, *own_group.parents):
            folder = CGROUP_ROOT / files.folder / group
            try:
                limit = int((folder / files.limit).read_text())
                usage = int((folder / files.usage).read_text())
                statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # the group is hidden from a container, or its limit is "max"
                continue
            yield limit - usage + sum(int(statistics.get(entry, 0)) for entry in files.cache_entries)


def _room_under_ulimits() -> Iterator[int]:
    process = psutil.Process()
    used = process.memory_info()
    for resource, size in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
        limit, _ = process.rlimit(resource)
        if limit != psutil.RLIM_INFINITY:
            yield limit - size
