"""The training data as it was read, from which an estimator can be fitted, or fitted again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from gpsig.data.arrays import first_occurrences
from gpsig.data.gaps import filled
from gpsig.data.paths import RaggedPaths
from gpsig.data.reading import PathData
from gpsig.data.relatives import Relatives, find_originals, find_relatives
from gpsig.data.typing import LabelsLike
from gpsig.models.inputs.row_format import Inputs

LEADING_EXAMPLES = 4  # of each class or output come first, so that any sample holds even a rare one
# A held-out path counts for at most so many times this quantile of the weights in its class.
HEAVIEST = 10
USUAL_WEIGHT_QUANTILE = 0.75


@dataclass(frozen=True)
class TrainingSet:
    """Paths, and what comes with each. All is on the CPU."""

    paths: RaggedPaths  # in their own units, with `GAP` for each value that was not measured
    timed: bool  # whether channel 0 of the paths is the time
    targets: Tensor  # (n,) positions of classes, or (n, outputs) real targets with NaN for missing ones
    weights: Tensor  # (n,), all above 0
    covariates: Tensor  # (n, k), as `CovariateSchema` reads them; with none, k is 0
    groups: Tensor | None  # (n,) integers, if the user gave groups

    @classmethod
    def gather(cls, read: PathData, targets: Tensor, weights: np.ndarray, groups: LabelsLike | None) -> TrainingSet:
        """The paths whose weight is not 0, and all that comes with them."""
        relative = torch.from_numpy(weights / weights.max())
        covariates = read.paths.points.new_zeros(len(read), 0) if read.covariates is None else read.covariates
        paths = read.with_open_gaps().paths
        data = cls(paths, read.dated is not None, targets, relative, covariates, read.groups(groups))
        return data[relative.nonzero()[:, 0]]

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: Tensor) -> TrainingSet:
        groups = None if self.groups is None else self.groups[index]
        return TrainingSet(
            self.paths[index], self.timed, self.targets[index], self.weights[index], self.covariates[index], groups
        )

    def to_stored(self) -> dict[str, Any]:
        """The data as part of a stored format. A change to these keys needs a migration."""
        others = {name: getattr(self, name) for name in ("timed", "targets", "weights", "covariates", "groups")}
        return {"points": self.paths.points, "lengths": self.paths.lengths, **others}

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> TrainingSet:
        """Undo `to_stored`."""
        others = dict(stored)
        return cls(RaggedPaths(others.pop("points"), others.pop("lengths")), **others)

    @property
    def inputs(self) -> Inputs:
        return Inputs(self.paths, self.covariates if self.covariates.shape[1] else None)

    @property
    def has_classes(self) -> bool:
        return self.targets.ndim == 1

    def without_copies(self) -> TrainingSet:
        """Copies that all agree in their target become one path, with the sum of their weights.

        Copies that disagree show how large the noise is, and stay apart.
        """
        groups = [None] * len(self) if self.groups is None else self.groups.tolist()
        covariates = (row.tobytes() for row in self.covariates.numpy())
        keys = zip(find_originals(self.paths), groups, covariates, strict=True)
        originals = torch.from_numpy(first_occurrences(keys))
        targets = self.targets.reshape(len(self), -1).double().nan_to_num(torch.inf)
        disagrees = (targets != targets[originals]).any(1)
        is_disputed = torch.isin(originals, originals[disagrees])
        originals = torch.arange(len(self)).where(is_disputed, originals)
        kept = originals.unique()
        return replace(self[kept], weights=originals.bincount(self.weights)[kept])

    def shuffled(self, generator: torch.Generator) -> Tensor:
        """The positions in a random order, with a few paths of every class or output, and a few heavy ones, first."""
        positions = self.paths.own_order(self.timed)[torch.randperm(len(self), generator=generator)]
        is_of_kind = one_hot(self.targets).bool() if self.has_classes else ~self.targets.isnan()
        is_heavy = self.weights > self.capped_weights()
        is_of_kind = torch.cat([is_of_kind, is_heavy[:, None]], dim=1)[positions]
        # A path that is the k-th of any kind has rank k. All that lead no kind share the last rank.
        last_rank = LEADING_EXAMPLES + 1
        ranks = is_of_kind.cumsum(0).clamp_(max=last_rank).masked_fill_(~is_of_kind, last_rank)
        return positions[ranks.amin(1).argsort(stable=True)]

    def capped_weights(self) -> Tensor:
        """`(n,)` weights, of which none is far above those of its class. One path must not decide a calibration."""
        usual = self._over_each_class(
            self.weights, lambda own: own.quantile(USUAL_WEIGHT_QUANTILE, interpolation="lower")
        )
        return self.weights.minimum(HEAVIEST * usual)

    def relative_weights(self) -> Tensor:
        """`(n,)` weights over the usual one in their class.

        These say how precise each observation is. A whole class's weight says only how much the class matters.
        """
        return self.weights / self._over_each_class(self.capped_weights(), torch.mean)

    def groups_in_each_class(self) -> Tensor:
        """`(classes,)`: the number of groups that each class occurs in. Without groups, each path is one."""
        if self.groups is None:
            return self.targets.bincount()
        classes, _ = torch.stack([self.targets, self.groups]).unique(dim=1)
        return classes.bincount()

    def relatives(self) -> Relatives | None:
        """The user's groups, or else the windows of one series and the near-copies that the paths' values show."""
        paths = filled(self.paths, timed=self.timed)
        without_time = paths.with_points(paths.points[:, int(self.timed) :])
        if self.has_classes:
            return find_relatives(without_time, classes=self.targets, groups=self.groups)
        return find_relatives(without_time, self.targets, groups=self.groups)

    def _over_each_class(self, values: Tensor, statistic: Callable[[Tensor], Tensor]) -> Tensor:
        """`(n,)`: for each path, a statistic of the values in its class. Real targets are all of one."""
        if not self.has_classes:
            return statistic(values).expand_as(values)
        results = torch.empty_like(values)
        for position in self.targets.unique():
            is_member = self.targets == position
            results[is_member] = statistic(values[is_member])
        return results
