"""What an estimator's GP is fitted to."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gpsig.data.relatives import Relatives

LEAST_NOISE = 1e-6


@dataclass(frozen=True)
class Observations:
    """All that is known of some training paths, besides their views.

    Attributes:
        values: `(n, outputs)` standardised targets, with NaN for missing ones, or standardised indicators of classes.
        weights: `(n,)`, 1 for a usual path. Each divides its path's noise variance.
        are_indicators: Whether the outputs stand for classes.
        covariates: `(n, k)`, as `CovariateSchema` reads them. With none, k is 0.
        relatives: None if the paths are independent.
        last_points: `(n, channels)` if the covariance is to have a `LastPointTerm`.
    """

    values: Tensor
    weights: Tensor
    are_indicators: bool
    covariates: Tensor
    relatives: Relatives | None
    last_points: Tensor | None = None

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, index: slice | Tensor) -> Observations:
        relatives = None if self.relatives is None else self.relatives[index]
        last_points = None if self.last_points is None else self.last_points[index]
        values, weights, covariates = (part[index] for part in (self.values, self.weights, self.covariates))
        return Observations(values, weights, self.are_indicators, covariates, relatives, last_points)

    @property
    def independent(self) -> int:
        """The number of outputs that are evidence. Indicators sum to one, so the last of them is not."""
        outputs = self.values.shape[1]
        return outputs - 1 if self.are_indicators else outputs

    def to(self, device: torch.device) -> Observations:
        values, weights, covariates = (part.to(device) for part in (self.values, self.weights, self.covariates))
        last_points = None if self.last_points is None else self.last_points.to(device)
        return replace(self, values=values, weights=weights, covariates=covariates, last_points=last_points)

    def noises(self, noise: float | Tensor) -> Tensor:
        """`(n,)`: each path's noise variance, given that of a usual one."""
        return noise / self.weights + LEAST_NOISE

    def observed_alike(self, noises: Tensor | None = None) -> list[Tensor]:
        """The outputs' positions, in sets that are known for the same paths and are equal in `(outputs,)` `noises`."""
        keys = self.values.isnan().T.cpu().numpy()
        levels = [0.0] * len(keys) if noises is None else noises.tolist()
        sets: dict[tuple[bytes, float], list[int]] = {}
        for output, (key, level) in enumerate(zip(keys, levels, strict=True)):
            sets.setdefault((key.tobytes(), level), []).append(output)
        return [torch.tensor(outputs) for outputs in sets.values()]

    def of_outputs(self, outputs: Tensor) -> tuple[slice | Tensor, Observations]:
        """For a set from `observed_alike`: the paths for which it is known, and its observations there."""
        is_known = ~self.values[:, outputs[0]].isnan()
        known = slice(None) if is_known.all() else is_known.nonzero()[:, 0]  # a slice copies no Gram
        return known, replace(self, values=self.values[:, outputs])[known]
