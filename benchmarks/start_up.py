"""Seconds from import to the first Gram, with an empty cache and a full one: python benchmarks/start_up.py"""

import os
import subprocess
import sys
import tempfile

from recording import report

FIRST_CALL = """
import time, torch, gpsig
start = time.perf_counter()
gram = gpsig.signature_gram(torch.rand(8, 9, 2, dtype=torch.float64, requires_grad=True), order=4)
value = time.perf_counter()
gram.sum().backward()
print(value - start, time.perf_counter() - value)
"""


def first_call(state, cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": cache}
    printed = subprocess.check_output([sys.executable, "-c", FIRST_CALL], env=environment, text=True)
    value, gradients = map(float, printed.split())
    return {"cache": state, "seconds to the value": value, "more to the gradients": gradients}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        report("start_up", [first_call(state, cache) for state in ("empty", "full")])
