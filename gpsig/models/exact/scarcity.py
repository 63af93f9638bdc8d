"""The outputs' correlations, where an exact model has too few independent paths to search for them.

The marginal likelihood would find mixtures of the outputs whose noise happens to look like signal, and the intervals
would be too narrow. So the outputs are fitted as if independent, and are then correlated as their errors are.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from gpsig.data.relatives import Relatives
from gpsig.gp.correlations import Correlation, correlation_of
from gpsig.models.base import PathGP
from gpsig.runtime.autograd import frozen

LEAST_PATHS = 8  # for each output, from which the search takes in the correlations
IMAGINED_PATHS = 0.5  # for each output, with uncorrelated errors; they keep the estimate positive definite


def has_too_few_paths(model: PathGP, relatives: Relatives | None) -> bool:
    """Whether the model has correlations to learn, and targets that are too few or too related to search for them."""
    is_scarce = len(model.train_targets) < LEAST_PATHS * model.num_outputs
    return bool(_learned(model)) and (is_scarce or relatives is not None)


@contextmanager
def uncorrelated(model: PathGP) -> Iterator[None]:
    """Set the learned correlations to 0, and hold them there."""
    correlations = _learned(model)
    for correlation in correlations:
        correlation.matrix = torch.eye(model.num_outputs)
    with frozen(correlation.raw_entries for correlation in correlations):
        yield


def correlate_like(model: PathGP, errors: Tensor) -> None:
    """Set the learned correlations to that of `(n, outputs)` errors of about unit size, of which NaN are missing."""
    errors = errors.nan_to_num()
    count, outputs = errors.shape
    identity = torch.eye(outputs).to(errors)
    # An output that is constant has no error at all.
    found = correlation_of(errors.T @ errors + torch.finfo(errors.dtype).eps * identity)
    imagined = IMAGINED_PATHS * outputs
    for correlation in _learned(model):
        correlation.matrix = torch.lerp(found, identity, imagined / (count + imagined))


def _learned(model: PathGP) -> list[Correlation]:
    return [part for part in model.modules() if isinstance(part, Correlation) and part.raw_entries.requires_grad]
