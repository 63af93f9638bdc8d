"""The targets and the noise of observations that a model is told after it was made."""

from __future__ import annotations

from typing import TYPE_CHECKING

from torch import Tensor

from gpsig.data.arrays import as_numbers
from gpsig.data.ids import Ids
from gpsig.data.targets import align_targets, check_finite_targets
from gpsig.data.typing import Numbers

if TYPE_CHECKING:
    from gpsig.models.base import PathGP


def read_new_targets(model: PathGP, given: Numbers, rows: Tensor, ids: Ids) -> Tensor:
    """`(..., q, outputs)`."""
    table, _ = align_targets(given, ids, model.target_names)
    values = as_numbers(table, "Y").to(rows)
    targets = values[:, None] if values.ndim == 1 else values
    expected = (rows.shape[-2], model.num_outputs)
    if targets.shape[-2:] != expected:
        raise ValueError(f"Y must end in shape {expected}, for the paths and outputs, got {tuple(values.shape)}.")
    check_finite_targets(targets, ids, allow_missing=model.output_covariance is not None)
    return targets


def read_new_noise(model: PathGP, given: Numbers, rows: Tensor, ids: Ids) -> Tensor:
    """`(..., q, outputs)`."""
    if model.num_outputs > 1 and model.output_covariance is None:
        raise ValueError(
            "These outputs share the noise of the likelihood that the model was given, so they take no other. "
            "Make the model without likelihood=."
        )
    table, _ = align_targets(given, ids, model.target_names, what="variances")
    values = as_numbers(table, "noise").to(rows)
    noise = values.reshape(-1, 1) if values.ndim < 2 and (model.num_outputs == 1 or values.ndim == 0) else values
    expected = (rows.shape[-2], model.num_outputs)
    if noise.shape[-2:] not in (expected, (1, model.num_outputs), (1, 1)):
        raise ValueError(f"noise must end in shape {expected}, like Y, got {tuple(values.shape)}.")
    is_invalid = ~(noise.isfinite() & (noise >= 0))
    if is_invalid.any():
        name = ids.name(int(is_invalid.nonzero()[0, -2]))
        raise ValueError(f"The noise of path {name} is missing, infinite or negative. Give a variance.")
    return noise.expand(*noise.shape[:-2], *expected)
