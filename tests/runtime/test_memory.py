import subprocess
import sys

import pytest
import torch

from gpsig.runtime import memory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's limits")
CPU, MB = torch.device("cpu"), 10**6

# A job's limit of 900 MB, with 700 in use, of which 100 are file cache. The step inside it has no limit of its own.
VERSION_2 = {
    "own": "0::/job/step\n",
    "job/memory.max": 900 * MB,
    "job/memory.current": 700 * MB,
    "job/memory.stat": f"anon {600 * MB}\nactive_file {40 * MB}\ninactive_file {60 * MB}",
    "job/step/memory.max": "max",
}
# The same figures in a container, which sees its own group as the root.
VERSION_1 = {
    "own": "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n0::/\n",
    "memory/memory.limit_in_bytes": 900 * MB,
    "memory/memory.usage_in_bytes": 700 * MB,
    "memory/memory.stat": f"total_active_file {40 * MB}\ntotal_inactive_file {60 * MB}",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["cgroup 1", "cgroup 2"])
def test_a_containers_limit_counts(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}")
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUP_ROOT", tmp_path)
    assert memory.free_memory(CPU) == 300 * MB
    memory.require_memory(300 * MB, CPU, "A job", "")
    with pytest.raises(MemoryError, match=r"A job needs 0\.4 GB, but 0\.3 GB are free\. Ask for less\."):
        memory.require_memory(400 * MB, CPU, "A job", "Ask for less.")


@pytest.mark.parametrize(("limit", "used"), [("AS", "vms"), ("DATA", "data")])
def test_a_ulimit_counts(limit, used):
    code = f"""
import psutil, resource, torch
from gpsig.runtime.memory import free_memory
resource.setrlimit(resource.RLIMIT_{limit}, (psutil.Process().memory_info().{used} + 10**8,) * 2)
print(free_memory(torch.device("cpu")))
"""
    assert 0.9e8 < int(subprocess.check_output([sys.executable, "-c", code])) <= 1e8
