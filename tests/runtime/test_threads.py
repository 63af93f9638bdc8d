import subprocess
import sys

import numpy as np
import pytest

from gpsig.runtime.threads import run_tasks

OUTLIVING = """
import threading, torch, gpsig
torch.set_num_threads(2)
x = torch.linspace(0, 1, 100).double()[:, None].expand(150, -1, -1)

def solve():
    threading.main_thread().join()
    print(float(gpsig.signature_gram(x, order=4)[0, 1]))

threading.Thread(target=solve).start()
"""


@pytest.mark.skipif(
    (3, 12) <= sys.version_info < (3, 12, 3), reason="these start no thread once the main one has ended"
)
def test_a_thread_that_outlives_the_main_one_loads_the_solver_and_runs_it():
    result = subprocess.run([sys.executable, "-c", OUTLIVING], capture_output=True, text=True)
    assert result.stdout, result.stderr
    assert float(result.stdout) == pytest.approx(np.i0(2))


@pytest.mark.parametrize("brief", [True, False])
def test_a_tasks_error_reaches_the_caller(brief):
    with pytest.raises(ZeroDivisionError):
        run_tasks([lambda: None, lambda: 1 / 0], brief, np.zeros(1, bool))
