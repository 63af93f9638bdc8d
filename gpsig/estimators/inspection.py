"""How a fitted estimator sees paths, for the plots."""

from typing import NamedTuple

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.pipeline import Pipeline

from gpsig.data.collecting import ids_of
from gpsig.data.ids import Ids
from gpsig.data.scaling import moments_without_wild_values
from gpsig.data.typing import CovariatesLike, Numbers, PathsLike, TimesLike
from gpsig.estimators.base import SignatureGP
from gpsig.runtime.devices import cpu_by_default


class SeenPath(NamedTuple):
    """One path, as the estimator reads it."""

    values: np.ndarray  # (points, kept channels), standardised
    channels: np.ndarray  # (kept channels,), their positions among the path's channels other than time
    times: np.ndarray | None  # (points,), since the path's start
    dated: bool  # whether the times were dates or durations, which makes `times` numbers of seconds


@cpu_by_default
def as_seen(
    estimator: SignatureGP, path: Numbers, times: TimesLike | None, covariates: CovariatesLike | None = None
) -> SeenPath:
    """One path, in the form of those that `estimator` was fitted to."""
    reading = estimator._read([path], times, covariates)
    training = estimator._data
    channels = estimator._gp.channels
    columns = channels + training.timed
    scales = moments_without_wild_values(training.paths.points[:, columns], training.paths.owners())
    points = reading.paths.points
    return SeenPath(
        values=scales.standardise(points[:, columns]).numpy(),
        channels=channels.numpy(),
        times=(points[:, 0] - points[0, 0]).numpy() if training.timed else None,
        dated=bool(reading.dated),
    )


def ids_as_seen(estimator: BaseEstimator, paths: PathsLike, times: TimesLike | None) -> Ids:
    """The paths' ids for a fitted estimator or pipeline, which may know what level of an index is the time."""
    if isinstance(estimator, Pipeline):
        return ids_as_seen(estimator[-1], paths, times)
    if isinstance(estimator, SignatureGP):
        return ids_of(paths, estimator._schema.time_name(times))
    return ids_of(paths, times if isinstance(times, str) else None)
