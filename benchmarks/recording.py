"""A benchmark's figures, kept in `benchmarks/results` with the command, the hardware and the version."""

import json
import shlex
import sys
from importlib.metadata import version
from pathlib import Path

import pandas as pd
from measuring import machine

RESULTS = Path(__file__).parent / "results"
DIGITS = 4


def record(name, rows, command=None, hardware=None):
    """Write `rows`, which are flat dicts, to `results/<name>.json`. Give `command` if the real one names a folder."""
    typed = shlex.join(["python", f"benchmarks/{Path(sys.argv[0]).name}", *sys.argv[1:]])
    header = {"command": command or typed, "hardware": hardware or machine(), "version": version("gpsig")}
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}," for key, value in header.items()]
    table = ",\n".join(f"    {json.dumps({key: _rounded(value) for key, value in row.items()})}" for row in rows)
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{name}.json").write_text("\n".join(["{", *lines, '  "rows": [', table, "  ]", "}", ""]))


def show(name, rows):
    """Print the rows as a table, and return them as a list."""
    rows = list(rows)
    print(f"\n{name}\n{pd.DataFrame(rows).to_string(index=False, float_format='{:.3g}'.format)}", flush=True)
    return rows


def report(name, rows, command=None, hardware=None):
    """Print the rows, and record them."""
    record(name, show(name, rows), command, hardware)


def _rounded(value):
    return float(f"{value:.{DIGITS}g}") if isinstance(value, float) else value
