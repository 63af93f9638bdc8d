"""What a model learns about how its outputs go together."""

import math

import torch
from gpytorch import Module
from torch import Tensor, nn

from gpsig.gp.priors import register_normal_prior

LEAST_EIGENVALUE = 1e-4  # of a correlation matrix, since outputs may be copies or sums of each other
CORRELATION_PRIOR_STD = 1.0  # of each entry of the symmetric matrix; for two outputs, the correlation is its tanh
SIGNAL_PRIOR_STD = 1.5  # of the logarithm of an output's signal variance


class Correlation(Module):
    """A learned correlation matrix: the exponential of a symmetric matrix, rescaled to a unit diagonal.

    It starts at the identity. Unlike a triangular factor, this treats the outputs alike whatever their order.
    """

    log_diagonal: Tensor

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.raw_entries = nn.Parameter(torch.zeros(outputs * (outputs - 1) // 2))
        # The entries alone reach every correlation matrix. The diagonal is there so that one can be set.
        self.register_buffer("log_diagonal", torch.zeros(outputs))
        register_normal_prior(self, "raw_entries", std=CORRELATION_PRIOR_STD / self._step)

    @property
    def matrix(self) -> Tensor:
        identity = self._identity()
        lower = torch.zeros_like(identity).index_put(self._below_diagonal(), self.raw_entries * self._step)
        covariance = torch.linalg.matrix_exp(lower + lower.T + self.log_diagonal.diag())
        return torch.lerp(correlation_of(covariance), identity, LEAST_EIGENVALUE)

    @matrix.setter
    def matrix(self, value: Tensor) -> None:
        identity = self._identity()
        value = torch.as_tensor(value, dtype=identity.dtype, device=identity.device).detach()
        is_square = value.shape == identity.shape
        has_form = is_square and torch.allclose(value, value.T) and torch.allclose(value.diag(), identity.diag())
        if not has_form or torch.linalg.eigvalsh(value)[0] < -LEAST_EIGENVALUE:
            raise ValueError(
                f"A correlation between {len(identity)} outputs is a symmetric, positive semi-definite matrix of shape "
                f"{tuple(identity.shape)} with ones on its diagonal, got {value.tolist()}."
            )
        eigenvalues, vectors = torch.linalg.eigh((value - LEAST_EIGENVALUE * identity) / (1 - LEAST_EIGENVALUE))
        logarithm = (vectors * eigenvalues.clamp_min(LEAST_EIGENVALUE**2).log()) @ vectors.T
        self.raw_entries.data.copy_(logarithm[self._below_diagonal()] / self._step)
        self.log_diagonal.copy_(logarithm.diagonal())

    @property
    def _step(self) -> float:
        """A raw unit, so that a step in every entry moves the eigenvalues alike for any number of outputs."""
        return 1 / math.sqrt(len(self.log_diagonal) - 1)

    def _identity(self) -> Tensor:
        return torch.ones_like(self.log_diagonal).diag()

    def _below_diagonal(self) -> tuple[Tensor, ...]:
        outputs = len(self.log_diagonal)
        return tuple(torch.tril_indices(outputs, outputs, -1, device=self.log_diagonal.device))


class OutputCovariance(Module):
    """The covariance `B` between the signals of several standardised outputs, which share one kernel `k`.

        Cov(fₐ(x), f_b(y)) = Bₐ_b k(x, y).

    It starts at the identity.

    Args:
        outputs: Their number, at least 2.

    Examples:
        >>> from gpsig.models import ExactPathGP
        >>> model = ExactPathGP([[0, 1], [0, -1]], [[1.0, 5.0], [-1.0, 3.0]])
        >>> model.output_covariance.variance = [4.0, 1.0]
        >>> model.output_covariance.correlation = [[1.0, 0.5], [0.5, 1.0]]
        >>> model.output_covariance.matrix.round().tolist()
        [[4.0, 1.0], [1.0, 1.0]]
    """

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.raw_variance = nn.Parameter(torch.zeros(outputs))
        register_normal_prior(self, "raw_variance", std=SIGNAL_PRIOR_STD)
        self.coupling = Correlation(outputs)

    @property
    def variance(self) -> Tensor:
        """`(outputs,)`: each output's signal variance, as a multiple of the kernel. It can be set."""
        return self.raw_variance.exp()

    @variance.setter
    def variance(self, value: Tensor) -> None:
        value = torch.as_tensor(value, dtype=self.raw_variance.dtype, device=self.raw_variance.device)
        if not (value > 0).all():
            raise ValueError(f"Each signal variance must be above 0, got {value.tolist()}.")
        self.initialize(raw_variance=value.log())

    @property
    def correlation(self) -> Tensor:
        """`(outputs, outputs)`: the correlation between the signals. It can be set."""
        return self.coupling.matrix

    @correlation.setter
    def correlation(self, value: Tensor) -> None:
        self.coupling.matrix = value

    @property
    def matrix(self) -> Tensor:
        """`(outputs, outputs)`: `B`."""
        return covariance_of(self.correlation, self.variance)


def covariance_of(correlation: Tensor, variance: Tensor) -> Tensor:
    """The covariance matrices with this correlation and these `(..., outputs)` variances."""
    std = variance.sqrt()
    return std[..., :, None] * correlation * std[..., None, :]


def correlation_of(covariance: Tensor) -> Tensor:
    """A covariance matrix, rescaled to a unit diagonal."""
    return covariance_of(covariance, 1 / covariance.diagonal())
