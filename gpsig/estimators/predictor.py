"""All that an estimator's fit learns, from the paths' scales to the calibration."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Generic, TypeVar

import torch
from torch import Tensor

from gpsig.data.plausibility import warn_of_long_waits
from gpsig.data.ragged import RaggedPaths
from gpsig.data.reading import PathData
from gpsig.estimators.explaining import stretch_effects
from gpsig.estimators.familiarity import Familiarity
from gpsig.estimators.fitted import Fitted
from gpsig.estimators.last_point import last_points
from gpsig.estimators.observations import Observations
from gpsig.estimators.readout import Prediction, Readout
from gpsig.estimators.relevance import channel_relevance
from gpsig.estimators.training import Settings, train
from gpsig.estimators.training_set import TrainingSet, covariates_of
from gpsig.views.preparation import Preparation

AnyReadout = TypeVar("AnyReadout", bound=Readout)


@dataclass(frozen=True)
class Predictor(Generic[AnyReadout]):
    """The steps from paths that have been read to answers.

    Attributes:
        preparation: Makes series of the paths.
        fitted: The GP on those.
        familiarity: Says how far to trust it at each.
        readout: Turns its outputs into probabilities, or into targets and their spread.
        view_weights: Each view's share of the prior variance between paths, and each other term's.
        longest: The number of points in the longest training series.
    """

    preparation: Preparation
    fitted: Fitted
    familiarity: Familiarity
    readout: AnyReadout
    view_weights: dict[str, float]
    longest: int

    @classmethod
    def learn(
        cls,
        data: TrainingSet,
        preparation: Preparation,
        readout_type: type[AnyReadout],
        settings: Settings,
        generator: torch.Generator,
    ) -> Predictor[AnyReadout]:
        """From shuffled training data."""
        series = preparation.series(data.paths)
        outputs = readout_type.outputs(data)
        weights = data.relative_weights()
        relatives = data.relatives()
        may_overlap = relatives is not None or data.groups is not None  # which spares most fits a second search
        # Views chosen without the ending may be meant to hide where a path ends.
        has_line = "ending" in settings.view_names and may_overlap and data.are_windows()
        ends = last_points(series) if has_line else None
        observations = Observations(outputs, weights, data.has_classes, data.covariates, relatives, ends)
        outcome = train(series, observations, settings, generator)
        readout, familiarity = readout_type.calibrate(data, series, outcome)
        return cls(preparation, outcome.fitted, familiarity, readout, outcome.view_weights, series.longest)

    def predict(self, read: PathData) -> Prediction:
        series = self._series(read)
        estimate = self.fitted.predict(series, covariates_of(read))
        return Prediction(estimate, self.familiarity.trust(estimate.variance, series.lengths))

    def explain(self, read: PathData, stretches: int) -> Tensor:
        """`(n, stretches, ...)`: the readout's `effect` of replacing each stretch of each path."""
        return stretch_effects(self.fitted, self._series(read), covariates_of(read), stretches, self.readout.effect)

    @cached_property
    def relevance(self) -> Tensor:
        """`(channels,)`, which is 0 for those that the series lack."""
        of_kept = channel_relevance(self.fitted)
        return of_kept.new_zeros(self.preparation.channels).index_copy(0, self.preparation.kept_channels, of_kept)

    def _series(self, reading: PathData) -> RaggedPaths:
        warn_of_shortened_waits(reading, self.preparation)
        return self.preparation.series(reading.paths)


def warn_of_shortened_waits(reading: PathData, preparation: Preparation) -> None:
    if preparation.grid is not None:
        warn_of_long_waits(reading, preparation.grid.longest_wait, "Such gaps are shortened.")
