"""Tests' workers, each in a process of its own."""

import multiprocessing
import os
import sys

import torch

# Workers are forked from one clean process, so the imports that take seconds are made only once.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["gpsig.models", "gpsig.solvers.cpu.backend", "torch._dynamo", "pytest"])


def start(function, *arguments):
    """`function(*arguments)` in a new process, which can reach the others only on this machine."""
    process = PROCESSES.Process(target=_work, args=(function, *arguments))
    process.start()
    return process


def exit_codes(*processes, timeout=200):
    """Wait for the processes. One that is still running after `timeout` seconds is killed, and has the code None."""
    try:
        for process in processes:
            process.join(timeout)
        return [process.exitcode for process in processes]
    finally:
        for process in processes:
            process.kill()


def _work(function, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    function(*arguments)
