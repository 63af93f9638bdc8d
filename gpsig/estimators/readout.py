"""What leads from the GP's outputs to an estimator's answers: `Probabilities` or `Intervals`."""

from typing import Any, NamedTuple, Protocol, Self

from torch import Tensor

from gpsig.data.ragged import RaggedPaths
from gpsig.estimators.familiarity import Familiarity
from gpsig.estimators.fitted import Estimate
from gpsig.estimators.training import Outcome
from gpsig.estimators.training_set import TrainingSet


class Prediction(NamedTuple):
    """The GP at some paths, and `(n, outputs)` from `Familiarity.trust`."""

    estimate: Estimate
    trust: Tensor


class Readout(Protocol):
    """All that differs between a classifier's fit and a regressor's."""

    @staticmethod
    def outputs(data: TrainingSet) -> Tensor:
        """The `(n, outputs)` values that the GP is fitted to."""

    @classmethod
    def calibrate(cls, data: TrainingSet, series: RaggedPaths, outcome: Outcome) -> tuple[Self, Familiarity]:
        """The readout that is honest about the held-out paths, and for which other paths that holds."""

    def effect(self, whole: Tensor, changed: Tensor) -> Tensor:
        """What `explain` reports, from the GP's `(n, outputs)` means for whole paths and for changed ones."""

    def to_stored(self) -> dict[str, Any]: ...

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self: ...
