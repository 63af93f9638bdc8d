"""Solves a job in the cheapest form that gives the promised accuracy for every path, or refuses it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.runtime.memo import Memo
from gpsig.runtime.postponing import is_postponing
from gpsig.solvers.inspection import Inspector, Report
from gpsig.solvers.judging import Arithmetic
from gpsig.solvers.planning import require_room
from gpsig.solvers.refusals import refusal, refuse_lost_digits
from gpsig.solvers.tile import Backend, Lift, Tile, TilePaths
from gpsig.solvers.tiling import solve
from gpsig.solvers.verifying import Verifier

TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4}
ADAPTIVE_ORDER = {torch.float64: 8, torch.float32: 6}
_LOW_START = 2.0**-900  # solving from here in place of 1 doubles float64's range, to log k = 1,247


class Request(NamedTuple):
    """How a caller wants its paths solved."""

    backend: Backend
    order: int | None  # None for the PDE's solution
    dtype: torch.dtype  # of the result
    lift_precision: torch.dtype  # the dtype in which the static kernel is evaluated
    normalize: bool
    memo: Memo | None = None
    # From a side, "x" or "y", and a flat position in its (G, n) paths, to what follows "Path" in a refusal.
    path_names: Callable[[str, int], str] | None = None
    paired: bool = False  # whether each value stands alone, and not in a Gram whose diagonal gives it a scale

    @property
    def precision(self) -> torch.dtype:
        """The dtype whose tolerance is promised."""
        return torch.float32 if torch.float32 in (self.dtype, self.lift_precision) else torch.float64


class Solved(NamedTuple):
    """A job's values, and its paths' values against themselves, in the working dtype and in units of `start`."""

    values: Tensor  # (G, n, m). With no y, the diagonal is 0.
    x_squares: Tensor  # (G, n)
    y_squares: Tensor  # (G, m)
    start: float


def solve_accurately(lift: Lift, x: TilePaths, y: TilePaths | None, request: Request) -> Solved:
    """Solve x against y or, at half the cost, against itself.

    Raises:
        NumericalError: If no form of the job is accurate.
        MemoryError: If a single pair cannot fit in memory.
    """
    widest = x.points.dtype
    order = ADAPTIVE_ORDER[request.precision] if request.order is None else request.order
    for dtype, start in _attempts(lift, widest, request.dtype):
        job = Tile(x, x if y is None else y, lift, order, upper=y is None, start=start)
        require_room(job, request.backend)
        inspector = Inspector(
            job,
            request.backend,
            Arithmetic(given=widest, working=dtype, static=request.lift_precision),
            TOLERANCE[request.precision],
            splits_steps=request.order is None,
            squares_need_gradients=request.normalize or job.upper,
            bounds_pairs=not request.normalize,
        )
        reports, values = _inspect(inspector, request.memo)
        faults = [report.faults for report in reports if report.faults is not None]
        if not faults:
            if values is None:
                values = _solve_inspected(job, dtype, reports, request)
            return Solved(values, reports[0].squares, reports[-1].squares, start)
        if dtype == widest and all(verdict.in_range.all() for verdict in faults):
            break  # a lower start gives more range, but no more digits
    raise refusal(job, reports, request.path_names)


def _solve_inspected(job: Tile, dtype: torch.dtype, reports: list[Report], request: Request) -> Tensor:
    """The values of a job whose paths are all safe in `dtype`."""
    x, y = reports[0], reports[-1]
    split_job = job._replace(x=x.split_paths or job.x, y=y.split_paths or job.y).to(dtype)
    values = solve(split_job, request.backend).values
    if request.normalize or request.order is not None or job.pairs == 0:
        return values

    finest_job = job._replace(order=ADAPTIVE_ORDER[job.x.points.dtype])
    tolerance = TOLERANCE[request.precision]
    verified = Verifier(finest_job, split_job, (x, y), request.backend, tolerance, request.lift_precision).verify(
        values
    )
    if request.paired:
        refuse_lost_digits(job, verified, request.path_names)
    return verified.values


def _attempts(lift: Lift, widest: torch.dtype, result_dtype: torch.dtype) -> list[tuple[torch.dtype, float]]:
    """The working dtypes and boundary values to try, cheapest first."""
    attempts = []
    if result_dtype != widest and lift.fusable:
        attempts.append((result_dtype, 1.0))
    attempts.append((widest, 1.0))
    if widest == torch.float64:
        attempts.append((widest, _LOW_START))
    return attempts


def _inspect(inspector: Inspector, memo: Memo | None) -> tuple[list[Report], Tensor | None]:
    """`Inspector.inspect_job`, but a fixed x is looked up in the memo. On a device, that would make the host wait."""
    job = inspector.job
    x, lift = job.x, job.lift
    x_is_fixed = not (x.points.requires_grad or lift.parameters.requires_grad)
    # A report whose check is postponed may yet prove wrong, and must not be remembered.
    if memo is None or not (x_is_fixed and lift.fusable and x.points.is_cpu) or is_postponing():
        return inspector.inspect_job()

    attempt = (inspector.arithmetic.working, job.start)
    settings = (lift.leaves, lift.terms, job.order, inspector.tolerance, torch.is_inference_mode_enabled())
    tensors = (x.points, x.true_lengths, lift.parameters)
    x_report = memo.recall(attempt, settings, tensors, lambda: inspector.inspect([[x]])[0])
    y_reports = [] if job.upper else inspector.inspect([[job.y]])
    return [x_report, *y_reports], None
