"""Starting values for a signature kernel's parameters, taken from the data."""

import math

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from gpsig.data.paths import PaddedPaths
from gpsig.errors import NumericalError
from gpsig.kernels.blocks import as_sets
from gpsig.kernels.covariance import FoldedPaths, check_order
from gpsig.solvers.accuracy import solve_accurately
from gpsig.solvers.backends import choose_backend
from gpsig.solvers.conditioning import SolveOptions

AMPLITUDE_SAMPLE = 16  # paths are enough for `starting_amplitude`
FIRST_AMPLITUDE = 0.03  # about right for standardised paths of a few dozen points
SMALLEST_AMPLITUDE = 1e-9
LARGEST_AMPLITUDE = 1e3
MOST_TRIES = 12
# The search works on the logarithms of the amplitude and of log k(x, x), between which the slope is near 1.
CLOSE_ENOUGH = 0.1
LONGEST_MOVE = 4.0
LEAST_SLOPE = 0.25


@torch.no_grad()
def starting_amplitude(paths: Tensor, static_kernel: Kernel, *, order: int, log_norm: float) -> float:
    """The factor on a static kernel at which the median `log k(x, x)` is about `log_norm`.

    Near 0, every pair of paths looks alike. Past 20 none does, and the gradients vanish. `paths` are a sample `(n,
    length, channels)` of about `AMPLITUDE_SAMPLE`. Those that never move are left out.
    """
    paths = paths[(paths != paths[:, :1]).flatten(1).any(1)]
    if len(paths) == 0:
        return 1.0
    # The lift is read once, since on so few paths that takes as long as solving them.
    folded = FoldedPaths([as_sets(PaddedPaths.from_repeats(paths))], static_kernel, paired=True)
    folded.check_points()
    options = SolveOptions(choose_backend(None, paths.device), check_order(order), paths.dtype, folded.precision, False)

    def excess(log_amplitude: float) -> float:
        try:
            solved = solve_accurately(folded.lift.scaled(math.exp(log_amplitude)), folded.x, None, options)
        except NumericalError:
            return math.inf
        norms = (solved.x_squares / solved.start).to(paths.dtype)
        if not norms.isfinite().all():
            return math.inf
        return float((norms.log().quantile(0.5).clamp_min(0) / log_norm).log())

    # The secant method, which falls back on bisection when it would leave the bracket.
    low = math.log(SMALLEST_AMPLITUDE)
    high = math.log(LARGEST_AMPLITUDE)
    guess = math.log(FIRST_AMPLITUDE)
    previous = None
    for _ in range(MOST_TRIES):
        error = excess(guess)
        if error > 0:
            high = guess
        else:
            low = guess
        slope = 1.0
        if previous is not None and math.isfinite(error + previous[1]):
            slope = max(LEAST_SLOPE, (error - previous[1]) / (guess - previous[0]))
        previous = (guess, error)
        guess -= max(-LONGEST_MOVE, min(LONGEST_MOVE, error / slope))
        if abs(error) < CLOSE_ENOUGH:
            break
        if not low < guess < high:
            guess = (low + high) / 2
    return math.exp(guess)
