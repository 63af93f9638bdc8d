"""Solves a job in the cheapest form that gives the promised accuracy for every path, or says why there is none.

Each form is tried by inspecting the job's paths, in as few launches as can be.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpsig.errors import NumericalError
from gpsig.runtime.postponing import is_postponing
from gpsig.solvers.conditioning import (
    ADAPTIVE_ORDER,
    Arithmetic,
    Errors,
    Norms,
    SolveOptions,
    Verdict,
    against_themselves,
    find_norms,
    judge,
    pass_screen,
    refine,
    rounding_errors,
    solves_for_each_path,
)
from gpsig.solvers.planning import pairs_at_once, require_room
from gpsig.solvers.profiles import pointwise
from gpsig.solvers.tile import X_AXIS, Lift, Tile, TilePaths
from gpsig.solvers.tiling import as_batches, lengthen, solve
from gpsig.solvers.verifying import LOST, RESCALE, Verifier

_LOW_START = 2.0**-900  # solving from here in place of 1 doubles float64's range, to log k = 1,247

_NUMBERS_WORTH_A_CALL = 2**17  # on the CPU, copying so many takes as long as calling the solver once more
_PAIRS_WORTH_A_PATH = 4  # with so many pairs to each path, finding its exact condition costs little

_Group = Sequence[TilePaths]  # sides that are solved against themselves in one launch


class Solved(NamedTuple):
    """A job's values, and its paths' values against themselves, in the working dtype and in units of `start`."""

    values: Tensor  # (G, n, m). With no y, the diagonal is 0.
    x_squares: Tensor  # (G, n)
    y_squares: Tensor  # (G, m)
    start: float


class _Report(NamedTuple):
    """What solving one side's `(G, n)` paths against themselves showed."""

    split_paths: TilePaths | None  # in the working dtype, if they must be solved with their long steps split
    squares: Tensor  # each path's kernel with itself
    faults: Verdict | None  # None if every path is safe
    errors: Errors | None = None  # if the order stands for the PDE's solution


class _Inspector(NamedTuple):
    """One attempt at a job, whose tensors are still in the dtype that they were given in."""

    job: Tile
    options: SolveOptions
    arithmetic: Arithmetic

    def recall_or_inspect(self) -> tuple[list[_Report], Tensor | None]:
        """`_inspect_job`, but a fixed x is looked up in the memo. On a device, that would make the host wait."""
        job, memo = self.job, self.options.memo
        x, lift = job.x, job.lift
        x_is_fixed = not (x.points.requires_grad or lift.parameters.requires_grad)
        # A report whose check is postponed may yet prove wrong, and must not be remembered.
        if memo is None or not (x_is_fixed and lift.fusable and x.points.is_cpu) or is_postponing():
            return self._inspect_job()

        attempt = (self.arithmetic.working, job.start)
        settings = (lift.leaves, lift.terms, job.order, self.options.tolerance, torch.is_inference_mode_enabled())
        tensors = (x.points, x.true_lengths, lift.parameters)
        x_report = memo.recall(attempt, settings, tensors, lambda: self._inspect([[x]])[0])
        y_reports = [] if job.upper else self._inspect([[job.y]])
        return [x_report, *y_reports], None

    def _inspect_job(self) -> tuple[list[_Report], Tensor | None]:
        """The reports on x and, unless the job is `upper`, on y. Also its values, if it shared their launch."""
        job = self.job
        if job.upper:
            return self._inspect([[job.x]]), None
        x, y = job.x, job.y
        same_length = x.points.shape[2] == y.points.shape[2]
        may_pad = _launches_cost_more_than_padding(x.points.device) or (
            same_length and x.lengths is None and y.lengths is None
        )
        room = self._room() if may_pad else -1
        if room >= job.pairs and self.options.order is not None:
            return self._inspect_beside_job()
        # Together, a side that needs no gradient would still go through the other's backward pass.
        are_alike = same_length and x.points.requires_grad == y.points.requires_grad
        is_cheap_to_join = not x.points.is_cpu or x.points.numel() + y.points.numel() < _NUMBERS_WORTH_A_CALL
        together = room >= 0 or (are_alike and is_cheap_to_join)
        return self._inspect([[x, y]] if together else [[x], [y]]), None

    def _inspect(self, groups: Sequence[_Group]) -> list[_Report]:
        """A report on each side of each group."""
        tiles = [against_themselves(group, self.job) for group in groups]
        if self.options.order is None:
            sides = [_by_side(group, *self._refine(own)) for group, own in zip(groups, tiles, strict=True)]
        else:
            findings = self._judge([self._find_norms(own.to(self.arithmetic.working)) for own in tiles])
            sides = [_by_side(group, *found) for group, found in zip(groups, findings, strict=True)]
        return [report for reports in sides for report in reports]

    def _find_norms(self, own: Tile) -> Norms:
        squares_are_in_result = self.options.normalize or self.job.upper
        with torch.set_grad_enabled(torch.is_grad_enabled() and squares_are_in_result):
            return find_norms(own, self.options.backend)[0]

    def _room(self) -> int:
        """How many more pairs the back end would solve in the time that it takes over both sides' checks."""
        job = self.job
        batches, n, m = job.shape
        checks = batches * (n + m) * solves_for_each_path(job.x.points.device)
        longer = job.x if job.steps[0] >= job.steps[1] else job.y
        return pairs_at_once(job._replace(x=longer, y=longer), self.options.backend, self.arithmetic.working) - checks

    def _inspect_beside_job(self) -> tuple[list[_Report], Tensor]:
        job = self.job
        dtype = self.arithmetic.working
        length = max(job.steps) + 1
        sides = [lengthen(job.x, length), lengthen(job.y, length)]
        pairs = as_batches(job._replace(x=sides[0], y=sides[1]))
        norms, (solution,) = find_norms(
            against_themselves(sides, job).to(dtype), self.options.backend, [pairs.to(dtype)]
        )
        (found,) = self._judge([norms])
        return _by_side(sides, *found), solution.values.view(job.shape)

    def _judge(self, sets: list[Norms]) -> list[tuple[Norms, Verdict | None]]:
        if pass_screen(sets, self.arithmetic, self.options.tolerance):
            return [(norms, None) for norms in sets]
        limits = [self.options.tolerance / rounding_errors(norms.own, self.arithmetic) for norms in sets]
        return [
            (norms, judge(norms, limit, self.options.backend)[0]) for norms, limit in zip(sets, limits, strict=True)
        ]

    def _refine(self, own: Tile) -> tuple[Norms, Verdict, Errors]:
        batches, n, m = self.job.shape
        # The errors of unnormalised paths go on to clear pairs of a second solve.
        tight = not self.options.normalize and self.job.pairs >= _PAIRS_WORTH_A_PATH * batches * (n + m)
        return refine(own, self.arithmetic, self.options, self._find_norms, tight=tight)


def solve_accurately(lift: Lift, x: TilePaths, y: TilePaths | None, options: SolveOptions) -> Solved:
    """Solve x against y or, at half the cost, against itself. Raises `NumericalError` if no form is accurate."""
    widest = x.points.dtype
    order = ADAPTIVE_ORDER[options.precision] if options.order is None else options.order
    for dtype, start in _attempts(lift, widest, options.dtype):
        job = Tile(x, x if y is None else y, lift, order, upper=y is None, start=start)
        require_room(job, options.backend)
        arithmetic = Arithmetic(given=widest, working=dtype, static=options.lift_precision)
        reports, values = _Inspector(job, options, arithmetic).recall_or_inspect()
        faults = [report.faults for report in reports if report.faults is not None]
        if not faults:
            if values is None:
                values = _solve_inspected(job, dtype, reports, options)
            return Solved(values, reports[0].squares, reports[-1].squares, start)
        if dtype == widest and all(verdict.in_range.all() for verdict in faults):
            break  # a lower start gives more range, but no more digits
    raise _refusal(job, reports, options)


def _solve_inspected(job: Tile, dtype: torch.dtype, reports: list[_Report], options: SolveOptions) -> Tensor:
    """The values of a job whose paths are all safe in `dtype`."""
    x, y = reports[0], reports[-1]
    split_job = job._replace(x=x.split_paths or job.x, y=y.split_paths or job.y).to(dtype)
    values = solve(split_job, options.backend).values
    if options.normalize or options.order is not None or job.pairs == 0:
        return values

    assert x.errors is not None and y.errors is not None
    finest_job = job._replace(order=ADAPTIVE_ORDER[job.x.points.dtype])
    verifier = Verifier(finest_job, split_job, (x.squares, y.squares), (x.errors, y.errors), options)
    values, doubtful, errors = verifier.verify(values)
    if options.paired:
        _refuse_lost_digits(job, doubtful[~(errors <= LOST)], options)
    return values


def _attempts(lift: Lift, widest: torch.dtype, result_dtype: torch.dtype) -> list[tuple[torch.dtype, float]]:
    """The working dtypes and boundary values to try, cheapest first."""
    attempts = []
    if result_dtype != widest and lift.fusable:
        attempts.append((result_dtype, 1.0))
    attempts.append((widest, 1.0))
    if widest == torch.float64:
        attempts.append((widest, _LOW_START))
    return attempts


def _launches_cost_more_than_padding(device: torch.device) -> bool:
    return device.type != "cpu"


def _by_side(group: _Group, norms: Norms, verdict: Verdict | None, errors: Errors | None = None) -> list[_Report]:
    """Deal out what was found for a group's N paths among its sides."""
    batches = len(group[0].points)
    counts = [paths.points.shape[X_AXIS] for paths in group]

    def dealt(figures: Tensor, entry_shape: Sequence[int] = ()) -> Sequence[Tensor]:
        by_batch = figures.reshape(batches, -1, *entry_shape)
        return [by_batch] if len(group) == 1 else by_batch.split_with_sizes(counts, X_AXIS)

    split_paths: Sequence[TilePaths | None] = [None] * len(group)
    if norms.own.x.step_weights is not None:
        parts = [dealt(part, part.shape[2:]) for part in norms.own.x if part is not None]
        split_paths = list(map(TilePaths, *parts))
    faults: Sequence[Verdict | None] = [None] * len(group)
    if verdict is not None and not verdict.safe.all():
        verdicts = map(Verdict, dealt(verdict.in_range), dealt(verdict.accurate))
        faults = [None if own.safe.all() else own for own in verdicts]
    each_sides_errors = [None] * len(group) if errors is None else map(Errors, *map(dealt, errors))
    return list(map(_Report, split_paths, dealt(norms.squares), faults, each_sides_errors))


def _refusal(job: Tile, reports: list[_Report], options: SolveOptions) -> NumericalError:
    """The error for the first path that is not safe. `reports` are those of x and, if there is one, of y."""
    lift = job.lift
    # The caller checks the paths that it was given, so features that are not finite come from a parameter.
    if not all(tensor.isfinite().all() for tensor in (lift.parameters, job.x.points, job.y.points)):
        return NumericalError(f"A parameter of the static kernel is NaN, infinite or too extreme to use. {RESCALE}")

    side = "y" if reports[0].faults is None else "x"
    faults = reports[0].faults or reports[-1].faults
    assert faults is not None
    position = int((~faults.safe).flatten().nonzero()[0])
    name = options.name_path(side, position)

    points = job.x.points if side == "x" else job.y.points
    if not lift.fusable and not pointwise(lift, points, points).isfinite().all():
        return NumericalError(f"The static kernel is not finite at a point of path {name} of {side}. Check its code.")

    if faults.in_range.all():
        cause = "rounding would spoil its kernel, as terms far larger than the result cancel"
    else:
        cause = "its kernel with itself overflows even when normalised"
    hint = "" if lift.fusable else " Check too that the static kernel is deterministic and positive semi-definite."
    return NumericalError(f"Path {name} of {side} is too large: {cause}. {RESCALE}{hint}")


def _refuse_lost_digits(job: Tile, lost: Tensor, options: SolveOptions) -> None:
    """Raise `NumericalError` for the first of the `(P, 3)` pairs whose values may be nothing but rounding."""
    if not len(lost):
        return
    batch, row, column = lost[0].tolist()
    _, n, m = job.shape
    x_name = options.name_path("x", batch * n + row)
    y_name = options.name_path("y", batch * m + column)
    raise NumericalError(
        f"The kernel of path {x_name} of x with path {y_name} of y is lost in rounding, as terms far larger than the "
        f"result cancel. {RESCALE} With normalize=True it is 0, to the promised accuracy."
    )
