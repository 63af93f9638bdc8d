"""Says why paths cannot be solved to the promised accuracy, and what to do about it."""

from collections.abc import Callable

from gpsig.errors import NumericalError
from gpsig.solvers.inspection import Report
from gpsig.solvers.profiles import pointwise
from gpsig.solvers.tile import Tile
from gpsig.solvers.verifying import Verified

LOST = 1e-3  # an estimated error comes from one comparison, so a value with a larger one may have no digit at all
RESCALE = "Rescale the paths, lower the static kernel's outputscale or variance, or raise its lengthscale."


def refusal(job: Tile, reports: list[Report], path_names: Callable[[str, int], str] | None) -> NumericalError:
    """The error for the first path that is not safe. `reports` are those of x and, if there is one, of y."""
    lift = job.lift
    # The caller checks the paths that it was given, so features that are not finite come from a parameter.
    if not all(tensor.isfinite().all() for tensor in (lift.parameters, job.x.points, job.y.points)):
        return NumericalError(f"A parameter of the static kernel is NaN, infinite or too extreme to use. {RESCALE}")

    side = "y" if reports[0].faults is None else "x"
    faults = reports[0].faults or reports[-1].faults
    assert faults is not None
    position = int((~faults.safe).flatten().nonzero()[0])
    name = _name(side, position, path_names)

    points = job.x.points if side == "x" else job.y.points
    if not lift.fusable and not pointwise(lift, points, points).isfinite().all():
        return NumericalError(f"The static kernel is not finite at a point of path {name} of {side}. Check its code.")

    if faults.in_range.all():
        cause = "rounding would spoil its kernel, as terms far larger than the result cancel"
    else:
        cause = "its kernel with itself overflows even when normalised"
    hint = "" if lift.fusable else " Check too that the static kernel is deterministic and positive semi-definite."
    return NumericalError(f"Path {name} of {side} is too large: {cause}. {RESCALE}{hint}")


def refuse_lost_digits(job: Tile, verified: Verified, path_names: Callable[[str, int], str] | None) -> None:
    """Raise `NumericalError` for the first pair whose value may be nothing but rounding."""
    lost = verified.doubtful[~(verified.errors <= LOST)]
    if not len(lost):
        return
    batch, row, column = lost[0].tolist()
    _, n, m = job.shape
    x_name = _name("x", batch * n + row, path_names)
    y_name = _name("y", batch * m + column, path_names)
    raise NumericalError(
        f"The kernel of path {x_name} of x with path {y_name} of y is lost in rounding, as terms far larger than the "
        f"result cancel. {RESCALE} With normalize=True it is 0, to the promised accuracy."
    )


def _name(side: str, position: int, path_names: Callable[[str, int], str] | None) -> str:
    return str(position) if path_names is None else path_names(side, position)
