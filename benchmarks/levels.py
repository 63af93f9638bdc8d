"""`signature_levels` beside the cumulative-sum recurrence and the full kernel: python benchmarks/levels.py

Times are CPU times on one thread, under an RBF lift in float64.
The levels have depth 4 and order 1, and the full kernel has order 4.
"""

from functools import partial

import torch
from measuring import SHAPES, brownian, cpu_seconds, job, machine, rbf
from recording import record
from torch.nn.functional import pad

import gpsig

DEPTH = 4
CELLS_AT_ONCE = (2**15, 2**17, 2**19, 2**21)  # in blocks, the recurrence gets whichever is fastest


def recurrence(x, y):
    """Király and Oberhauser's algorithm, as KSig and GPSig run it, with distances from a matrix product."""
    u, v = x.flatten(0, 1), y.flatten(0, 1)
    exponents = torch.addmm(-(u.square().sum(1)[:, None] + v.square().sum(1)) / 2, u, v.T)
    a = exponents.exp().view(*x.shape[:2], *y.shape[:2]).diff(dim=1).diff(dim=3)
    terms = a
    levels = [a.new_ones(len(x), len(y)), a.sum((1, 3))]
    for _ in range(1, DEPTH):
        terms = a * pad(terms.cumsum(1).cumsum(3), (1, -1, 0, 0, 1, -1))
        levels.append(terms.sum((1, 3)))
    return torch.stack(levels, -1)


def in_blocks(cells, x, y):
    """The recurrence on so few pairs at a time that they stay in cache."""
    size = max(1, int((cells / (x.shape[1] * y.shape[1])) ** 0.5))
    return torch.cat([torch.cat([recurrence(rows, columns) for columns in y.split(size)], 1) for rows in x.split(size)])


def main():
    torch.set_num_threads(1)
    print(machine())
    levels = partial(gpsig.signature_levels, static_kernel=rbf(), depth=DEPTH, order=1)
    exact = partial(gpsig.signature_levels, static_kernel=rbf(), depth=DEPTH)
    gram = partial(gpsig.signature_gram, static_kernel=rbf(), order=4)
    rows = []
    for n, length, channels in SHAPES:
        x, y = brownian(n, length, channels), brownian(n, length, channels, seed=1)
        torch.testing.assert_close(levels(x, y), in_blocks(CELLS_AT_ONCE[1], x, y))
        for gradients in (False, True):
            ours = [job(function, x, y, gradients) for function in (levels, exact, gram)]
            rivals = [recurrence, *(partial(in_blocks, cells) for cells in CELLS_AT_ONCE)]
            theirs = [job(rival, x, y, gradients) for rival in rivals]
            levels_time, exact_time, gram_time, plain_time, *blocked_times = cpu_seconds(*ours, *theirs)
            row = {
                "job": f"{n} x {n} paths of {length} x {channels}",
                "gradients": gradients,
                "ms": 1e3 * levels_time,
                "recurrence / levels": plain_time / levels_time,
                "recurrence in blocks / levels": min(blocked_times) / levels_time,
                "levels / Gram": levels_time / gram_time,
                "exact levels / Gram": exact_time / gram_time,
            }
            rows.append(row)
            print(row, flush=True)
    record("levels", rows)


if __name__ == "__main__":
    main()
