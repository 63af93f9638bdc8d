"""Compiled loops that take distances and read the Matérn table in one pass, on as many threads as Torch uses."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpsig.runtime.autograd import first_order_only
from gpsig.runtime.compiling import compiled, helper
from gpsig.runtime.threads import run_tasks
from gpsig.solvers.table import (
    FIRST_OCTAVE,
    LARGEST,
    OCTAVE_PIECES,
    PIECE_BITS,
    PIECES,
    PLANES,
    SHAPE_PLANE,
    SLOPE_PLANE,
    SMALLEST,
    TERMS,
    VALUE_PLANE,
)

_FRACTION_BITS = 52  # of a float64
_EXPONENT_BIAS = 1023
_POSITION_BITS = _FRACTION_BITS - PIECE_BITS  # the low bits, which give a position within a piece
_FIRST_PIECE = (_EXPONENT_BIAS + FIRST_OCTAVE) * OCTAVE_PIECES  # the other bits, at the start of the table

_WORTH_A_THREAD = 2**18  # differences between coordinates


class _Points(NamedTuple):
    """What a batch of Gram matrices is made from."""

    rows: np.ndarray  # (batch, n, d)
    columns: np.ndarray  # (batch, d, m)
    scales: np.ndarray  # (batch, d), the reciprocal lengthscales
    choice: np.ndarray  # (batch,), which of the tables each matrix reads
    tables: np.ndarray


@helper(fastmath={"contract"})
def _squared_distances(point: np.ndarray, columns: np.ndarray, scales: np.ndarray, out: np.ndarray) -> None:
    out[:] = 0.0
    for c in range(len(point)):
        coordinate = point[c]
        scale = scales[c]
        column = columns[c]
        for j in range(len(out)):
            out[j] += ((coordinate - column[j]) * scale) ** 2


@helper(fastmath={"contract"})
def _read(table: np.ndarray, plane: int, s: float) -> float:
    bits = np.float64(min(s, LARGEST)).view(np.int64)
    piece = np.uint64((bits >> _POSITION_BITS) - _FIRST_PIECE)
    u = (bits & (2**_POSITION_BITS - 1)) * 0.5**_POSITION_BITS - 0.5
    total = table[plane, piece, TERMS - 1]
    for term in range(TERMS - 2, -1, -1):
        total = total * u + table[plane, piece, term]
    return total


def _fill_gram(points: _Points, first: int, last: int, gram: np.ndarray, below_table: np.ndarray) -> None:
    """Fill rows `first` to `last`, counted through the batch, and flag a distance below the table that is not 0."""
    for row in range(first, last):
        b, i = divmod(row, points.rows.shape[1])
        table = points.tables[points.choice[b]]
        out = gram[b, i]
        _squared_distances(points.rows[b, i], points.columns[b], points.scales[b], out)
        for j in range(len(out)):
            s = out[j]
            if s >= SMALLEST:
                out[j] = min(max(_read(table, VALUE_PLANE, s), 0.0), 1.0)
            elif s >= 0:  # a NaN stays
                out[j] = 1.0
                if s > 0:
                    below_table[0] = True


def _add_gradients(
    points: _Points, first: int, last: int, d_gram: np.ndarray, weights: np.ndarray, gradients: tuple[np.ndarray, ...]
) -> None:
    """Add those rows' gradients of `(d_gram * gram).sum()` in rows, columns, scales and ν. `weights` is scratch."""
    d_rows, d_columns, d_scales, d_nu = gradients
    for row in range(first, last):
        b, i = divmod(row, points.rows.shape[1])
        table = points.tables[points.choice[b]]
        point = points.rows[b, i]
        columns = points.columns[b]
        scales = points.scales[b]
        # Each squared distance in `weights` gives way to twice the gradient in it.
        _squared_distances(point, columns, scales, weights)
        nu_total = 0.0
        for j in range(len(weights)):
            s = weights[j]
            if s >= SMALLEST:
                weights[j] = 2 * d_gram[b, i, j] * _read(table, SLOPE_PLANE, s) / s
                nu_total += d_gram[b, i, j] * _read(table, SHAPE_PLANE, s)
            elif s >= 0:
                weights[j] = 0.0
        d_nu[b] += nu_total
        for c in range(len(point)):
            linear, quadratic = _coordinate_gradients(point[c], columns[c], weights, scales[c] ** 2, d_columns[b, c])
            d_rows[b, i, c] += linear * scales[c] ** 2
            d_scales[b, c] += quadratic * scales[c]


@helper(fastmath={"contract", "reassoc"})
def _coordinate_gradients(
    coordinate: float, column: np.ndarray, weights: np.ndarray, factor: float, d_column: np.ndarray
) -> tuple[float, float]:
    """Add to `d_column`, and return the weighted sums of the differences and of their squares."""
    linear = 0.0
    quadratic = 0.0
    for j in range(len(weights)):
        difference = coordinate - column[j]
        weighted = weights[j] * difference
        d_column[j] -= weighted * factor
        linear += weighted
        quadratic += weighted * difference
    return linear, quadratic


def compiled_gram(
    x1: Tensor, x2: Tensor, lengthscale: Tensor, nu: Tensor, table: Tensor, batch: tuple[int, ...]
) -> tuple[Tensor, bool]:
    """The Gram, and whether two distinct points were too close for the table."""

    def flat(tensor: Tensor, *shape: int) -> Tensor:
        return tensor.expand((*batch, *shape)).reshape(math.prod(batch), *shape).contiguous()

    n, width = x1.shape[-2:]
    m = x2.shape[-2]
    gram, below_table = _CompiledGram.apply(
        flat(x1, n, width),
        flat(x2.mT, width, m),
        flat(lengthscale[..., 0, :].reciprocal(), width),
        flat(nu),
        flat(torch.arange(nu.numel(), device="cpu").view(nu.shape)),
        table.reshape(-1, PLANES, PIECES, TERMS),
    )
    return gram.view(*batch, n, m), below_table


class _CompiledGram(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, columns: Tensor, scales: Tensor, nu: Tensor, choice: Tensor, tables: Tensor
    ) -> tuple[Tensor, bool]:
        inputs = (rows, columns, scales, choice, tables)
        ctx.save_for_backward(*inputs, nu)  # nu only so that a second derivative in it is refused
        points = _Points(*(tensor.detach().numpy() for tensor in inputs))
        gram = np.empty((*rows.shape[:2], columns.shape[2]))
        below_table = np.zeros(1, bool)
        _run_on_rows(compiled(_fill_gram), points, [(gram, below_table)] * _count_threads(points))
        return torch.from_numpy(gram), bool(below_table[0])

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor, _: None) -> tuple[Tensor | None, ...]:
        points = _Points(*(tensor.detach().numpy() for tensor in ctx.saved_tensors[:-1]))
        d_gram = gradient.detach().contiguous().numpy()
        # Rows have columns and parameters in common, so each thread adds to gradients of its own.
        shapes = (points.rows.shape, points.columns.shape, points.scales.shape, points.choice.shape)
        by_thread = [tuple(map(np.zeros, shapes)) for _ in range(_count_threads(points))]
        arguments = [(d_gram, np.empty(d_gram.shape[2]), gradients) for gradients in by_thread]
        _run_on_rows(compiled(_add_gradients), points, arguments)
        d_rows, d_columns, d_scales, d_nu = (torch.from_numpy(sum(parts)) for parts in zip(*by_thread, strict=True))
        return d_rows, d_columns, d_scales, d_nu, None, None


def _count_threads(points: _Points) -> int:
    differences = points.rows.size * points.columns.shape[2]
    return max(1, min(torch.get_num_threads(), differences // _WORTH_A_THREAD))


def _run_on_rows(loop: Callable[..., None], points: _Points, arguments: list[tuple[Any, ...]]) -> None:
    """Split the batch's rows evenly among threads, one for each set of further `arguments`."""
    rows = math.prod(points.rows.shape[:2])
    bounds = np.linspace(0, rows, len(arguments) + 1, dtype=int).tolist()
    tasks = [partial(loop, points, bounds[k], bounds[k + 1], *further) for k, further in enumerate(arguments)]
    run_tasks(tasks, brief=True, stopped=np.zeros(1, bool))
