"""The full-batch fit: the likelihood of some targets under a Gram, and the search for the best hyperparameters."""

import math
from collections.abc import Callable

import torch
from linear_operator.utils.errors import NanError, NotPSDError
from torch import Tensor, nn
from torch.nn.functional import hardshrink
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from tqdm.auto import trange

from gpsig.data.relatives import Relatives
from gpsig.errors import NumericalError
from gpsig.gp import entries, held_out, kronecker
from gpsig.runtime.distributed import averaged
from gpsig.runtime.postponing import StepRunner

PATIENCE = 8  # steps in a row that each gain less than TOLERANCE, after which the fit has converged
TOLERANCE = 1e-5
RECOVERY = 1e-3  # a step that gains this much on the last is coming back from an overshoot, and is not counted
STEP_AFTER_FAILURE = 0.25  # times the learning rate

# The factors on a step's length when its slope has kept its sign, and when that has changed.
GROWTH = 1.2
SHRINKAGE = 0.5
# As multiples of the learning rate.
SHORTEST_STEP = 1e-4
LONGEST_STEP = 5
FLAT = 1e-10  # a smaller slope is rounding, whose sign would differ from one machine to the next


def log_likelihood(
    gram: Tensor, signal: Tensor | None, noise: Tensor, residuals: Tensor, relatives: Relatives | None
) -> Tensor:
    """That of `(..., n, outputs)` residuals, less its constant, with none predicted from a relative.

    `signal` is the `(outputs, outputs)` covariance of the outputs' signals, or None if they are independent and alike.
    `noise` is `(..., 1 or n)` variances or, with a signal, `(..., 1 or n, outputs, outputs)` covariances. Only with a
    signal may residuals be NaN, for missing targets.
    """
    if signal is None:
        return held_out.log_density(gram + noise.expand(residuals.shape[:-1]).diag_embed(), residuals, relatives)
    if relatives is not None:
        return held_out.log_density_of_each_output(gram, signal, noise, residuals, relatives)
    if noise.shape[:-2] == (1,) and residuals.ndim == 2:
        return kronecker.log_density(gram, signal, noise[0], residuals)
    return entries.log_density(entries.noisy_covariance(gram, signal, noise), residuals)


class Rprop:
    """Climbs by the signs of slopes alone, with a step length for each value that starts at `lr`.

    Torch's own would import its compiler, which takes longer than a small fit.
    """

    def __init__(self, like: Tensor, lr: float) -> None:
        self._lr = lr
        self._lengths = torch.full_like(like, lr)
        self._directions = torch.zeros_like(like)

    def step(self, values: Tensor, slopes: Tensor) -> Tensor:
        """The next values, as a new tensor. One whose slope has changed its sign rests for this step."""
        directions = hardshrink(slopes, FLAT).sign()
        agreement = directions * self._directions  # 1, 0 or -1
        factors = (1 + (1 - SHRINKAGE) * agreement).clamp_max(GROWTH)
        self._lengths = (self._lengths * factors).clamp(self._lr * SHORTEST_STEP, self._lr * LONGEST_STEP)
        self._directions = directions.masked_fill(agreement < 0, 0)
        return values.addcmul(self._directions, self._lengths)


class Search:
    """Maximises a log density with Rprop, which needs no line search and no tuning to the data.

    A step to where the kernel cannot be computed is taken back, and the search goes on with smaller ones. `loss_of`
    turns the density into the loss that is shown, and by which convergence is judged. If `distributed`, the gradient
    is the mean of all the processes'.
    """

    def __init__(
        self,
        log_density: Callable[[], Tensor],
        loss_of: Callable[[float], float],
        parameters: list[nn.Parameter],
        distributed: bool,
    ) -> None:
        self._log_density = log_density
        self._loss_of = loss_of
        self._parameters = parameters
        self._distributed = distributed
        # A process that ran a step again on its own would leave the others waiting for it.
        self._runner = StepRunner(postpone=not distributed)
        self._best_loss = math.inf
        self._best_values = parameters_to_vector(parameters).detach()

    def run(self, steps: int, lr: float, verbose: bool) -> None:
        """Take at most `steps`, and leave the parameters at the best values met, even if interrupted."""
        # During the search the parameters are views of one vector. They get their own memory back at its end.
        own_data = [parameter.data for parameter in self._parameters]
        try:
            self._climb(steps, lr, verbose)
        finally:
            vector_to_parameters(self._best_values, self._parameters)
            for parameter, data in zip(self._parameters, own_data, strict=True):
                parameter.data = data.copy_(parameter.data)

    def _climb(self, steps: int, lr: float, verbose: bool) -> None:
        values = self._best_values
        rprop = Rprop(values, lr)
        stalled_steps = 0
        last_loss = math.inf
        with trange(steps, desc="Fitting", unit="step", disable=not verbose) as bar:
            for _ in bar:
                try:
                    loss, slopes = self._evaluate(values)
                except (NanError, NotPSDError):
                    if self._best_loss == math.inf:
                        raise
                    values = self._best_values
                    lr *= STEP_AFTER_FAILURE
                    rprop = Rprop(values, lr)
                    continue
                if loss < self._best_loss - TOLERANCE:
                    stalled_steps = 0
                elif loss > last_loss - RECOVERY:
                    stalled_steps += 1
                last_loss = loss
                if loss < self._best_loss:
                    self._best_loss = loss
                    self._best_values = values
                bar.set_postfix(loss=f"{self._best_loss:.4f}", refresh=False)
                if stalled_steps == PATIENCE:
                    break
                values = rprop.step(values, slopes)

    def _evaluate(self, values: Tensor) -> tuple[float, Tensor]:
        """The loss at these values, and the log density's slopes."""
        vector_to_parameters(values, self._parameters)
        slopes, (log_density, slope_sum) = self._runner.run(self._differentiate)
        if not math.isfinite(log_density + slope_sum):
            raise NumericalError(
                "The marginal likelihood or its gradient is not finite. Rescale the paths or the kernel. "
                "A static kernel of your own also needs a gradient at identical points."
            )
        return self._loss_of(log_density), slopes

    @torch.enable_grad()
    def _differentiate(self) -> tuple[Tensor, list[Tensor]]:
        log_density = self._log_density()
        try:
            gradients = torch.autograd.grad(log_density, self._parameters, materialize_grads=True)
            slopes = torch.cat([gradient.reshape(-1) for gradient in gradients])
        except NanError:
            if not self._distributed:
                raise
            slopes = torch.full_like(self._best_values, torch.nan)  # which reaches the other processes too
        if self._distributed:
            slopes = averaged(slopes)
            # Every process must take the same decisions, whatever its own rounding.
            log_density = averaged(log_density.detach().clone())
        return slopes, [log_density, slopes.sum()]
