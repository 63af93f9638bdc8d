"""Regression on paths, with calibrated standard deviations."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Literal, Self, overload

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags
from torch import Tensor

from gpsig.data.scaling import Moments, moments_of_known
from gpsig.data.targets import check_outputs_are_observed
from gpsig.data.typing import CovariatesLike, LabelsLike, Numbers, PathsLike, TimesLike
from gpsig.estimators.base import SignatureGP, Stored
from gpsig.estimators.fitted import FittedGP, HeldOut
from gpsig.estimators.training_set import TrainingSet
from gpsig.runtime.devices import cpu_by_default
from gpsig.views.table import REGRESSOR_VIEWS

LEAST_RELATIVE_SPREAD = 1e-12  # of a target's size, so that a constant one is predicted with all but certainty


class SignatureGPRegressor(RegressorMixin, SignatureGP):
    """Predicts real targets from whole paths, with no tuning. `SignatureGP` lists the options and what is learned.

    Given the same views, it predicts what `ExactPathGP` does. Several targets share one kernel, and each has its own
    scale and noise. The standard deviations are raised if held-out training paths show them to be too small. For a path
    that is unlike every training path, or much shorter, they grow.

    Examples:
        The net change of a random walk.

        >>> import numpy as np
        >>> from gpsig import SignatureGPRegressor
        >>> walks = np.random.default_rng(0).normal(size=(80, 10)).cumsum(axis=1)
        >>> change = walks[:, -1] - walks[:, 0]
        >>> regressor = SignatureGPRegressor(views=["profile"], steps=0, random_state=0).fit(walks[:60], change[:60])
        >>> regressor.score(walks[60:], change[60:]) > 0.95
        True
        >>> mean, std = regressor.predict(walks[60:], return_std=True)
        >>> mean.shape, std.shape
        ((20,), (20,))
    """

    _format = "regressor"
    _default_views = REGRESSOR_VIEWS
    _readout_type = Moments
    _readout: Moments
    _target_shape: tuple[int, ...]  # of one path's targets
    _target_names: list[Hashable] | None

    @cpu_by_default
    def fit(
        self,
        X: PathsLike,
        y: Numbers,
        sample_weight: Numbers | None = None,
        *,
        groups: LabelsLike | None = None,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> Self:
        """Learn from paths and their targets.

        Args:
            X: `n` paths, in any form that `gpsig.pack` takes.
            y: `(n,)` or `(n, outputs)` targets, in any units. pandas objects are matched by id to a table indexed by
                (id, time). Any other paths with ids must have them in the same order, since scikit-learn pairs by
                position. Of several outputs, any may be missing for a path: NaN, None or masked.
            sample_weight: `(n,)`. A path of weight k counts as k copies of it, and one of weight 0 is left out. Only
                the weights' ratios matter.
            groups: A label for each path, equal among paths that are not independent, such as one patient's. The
                estimator is then tuned and calibrated for paths of a new group.
            times: The points' times, as in `gpsig.pack`, if they are unevenly spaced.
            covariates: Fixed facts about each path, as an `(n, k)` array or table. Text and categorical columns are
                categories. Every later call needs them too.

        Returns:
            This estimator, fitted.

        Raises:
            ValueError: If an option, a path or a target is wrong, or if an output is known for only one path or in only
                one group. An earlier fit is kept.

        Examples:
            Paths with times of their own, and two targets for each.

            >>> import numpy as np
            >>> from gpsig import SignatureGPRegressor
            >>> paths = np.random.default_rng(0).normal(size=(40, 6))
            >>> targets = np.c_[paths.min(axis=1), paths.max(axis=1)]
            >>> times = [0, 1, 2, 4, 8, 16]
            >>> regressor = SignatureGPRegressor(views=["profile"], steps=0, random_state=0)
            >>> regressor.fit(paths, targets, times=times).predict(paths[:3], times=times).shape
            (3, 2)
        """
        schema, read = self._read_training_input(X, y, times, covariates)
        targets, names = read.targets(y)
        columns = targets.reshape(len(targets), -1)
        weights = read.weights(sample_weight)
        check_outputs_are_observed(columns[torch.from_numpy(weights > 0)], names)
        has_target = ~columns.isnan().all(1).numpy()
        data = TrainingSet.gather(read, columns, weights * has_target, groups)
        _check_spread_can_be_learned(data, names)
        self._fit(schema, data, reading=read)
        self._target_shape = tuple(targets.shape[1:])
        self._target_names = names
        return self

    @overload
    def predict(
        self,
        X: PathsLike,
        return_std: Literal[False] = False,
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> np.ndarray: ...

    @overload
    def predict(
        self,
        X: PathsLike,
        return_std: Literal[True],
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> tuple[np.ndarray, np.ndarray]: ...

    @overload
    def predict(
        self,
        X: PathsLike,
        return_std: bool,
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]: ...

    @cpu_by_default
    def predict(
        self,
        X: PathsLike,
        return_std: bool = False,
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """Each path's predicted targets.

        Args:
            X: `n` paths of any lengths, with the training paths' channels.
            return_std: Whether to return standard deviations too.
            times: As in `fit`.
            covariates: As in `fit`.

        Returns:
            The mean, `(n,)` or `(n, outputs)` like the training targets. With `return_std`, the mean and the standard
            deviation of a new observation, which includes the noise and has the same shape.

        Examples:
            90 % intervals for two new paths.

            >>> import numpy as np
            >>> from gpsig import SignatureGPRegressor
            >>> paths = np.random.default_rng(0).normal(size=(40, 6))
            >>> regressor = SignatureGPRegressor(views=["profile"], steps=0, random_state=0)
            >>> regressor = regressor.fit(paths[2:], paths[2:].mean(axis=1))
            >>> mean, std = regressor.predict(paths[:2], return_std=True)
            >>> abs(paths[:2].mean(axis=1) - mean) < 1.645 * std
            array([ True,  True])
        """
        inputs = self._inputs(self._read(X, times, covariates))
        centre, scale = self._readout
        if not return_std:
            return self._like_targets(centre + scale * self._gp.means(inputs)).numpy()
        means, variances = self._gp.moments(inputs)
        return self._like_targets(centre + scale * means).numpy(), self._like_targets(scale * variances.sqrt()).numpy()

    @cpu_by_default
    def score(
        self,
        X: PathsLike,
        y: Numbers,
        sample_weight: Numbers | None = None,
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> float:
        """The coefficient of determination, R² = 1 − Σ (y − prediction)² / Σ (y − ȳ)², averaged over the outputs.

        Args:
            X: `n` paths of any lengths, with the training paths' channels.
            y: Their true targets, matched to them as in `fit`. If the training targets were a table with named
                columns, a table must have those columns, in their order. Missing ones are left out.
            sample_weight: `(n,)` weights, matched to the paths likewise.
            times: As in `fit`.
            covariates: As in `fit`.

        Returns:
            At most 1. Predicting the targets' own mean would give 0.

        Examples:
            >>> import numpy as np
            >>> from gpsig import SignatureGPRegressor
            >>> paths = np.random.default_rng(0).normal(size=(40, 6))
            >>> means = paths.mean(axis=1)
            >>> regressor = SignatureGPRegressor(views=["profile"], steps=0, random_state=0)
            >>> regressor = regressor.fit(paths[:30], means[:30])
            >>> from sklearn.metrics import r2_score
            >>> regressor.score(paths[30:], means[30:]) == r2_score(means[30:], regressor.predict(paths[30:]))
            True
        """
        read = self._read(X, times, covariates)
        targets, names = read.targets(y, self._target_names)
        weights = read.weights(sample_weight)
        true = targets.reshape(len(targets), -1)
        predicted = self._readout.mean + self._readout.scale * self._gp.means(self._inputs(read))
        if true.shape != predicted.shape:
            raise ValueError(f"y has {true.shape[1]} outputs, but the training targets had {predicted.shape[1]}.")
        check_outputs_are_observed(true, names)
        scores = []
        for own, own_predicted in zip(true.numpy().T, predicted.numpy().T, strict=True):
            is_known = ~np.isnan(own)
            scores.append(r2_score(own[is_known], own_predicted[is_known], sample_weight=weights[is_known]))
        return float(np.mean(scores))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags

    def _like_targets(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape[:-1], *self._target_shape)

    def _outputs(self, data: TrainingSet) -> Tensor:
        return _moments_with_spread(data.targets).standardise(data.targets)

    def _learn_readout(self, data: TrainingSet, gp: FittedGP, held_out: HeldOut | None) -> Moments:
        return _moments_with_spread(data.targets)

    def _effects(self, whole: Tensor, changed: Tensor) -> Tensor:
        return self._like_targets((whole[:, None] - changed) * self._readout.scale)

    def _store_labels(self) -> Stored:
        return {"shape": self._target_shape, "names": self._target_names}

    def _restore_labels(self, stored: Stored) -> None:
        self._target_shape = stored["shape"]
        self._target_names = stored["names"]


def _moments_with_spread(targets: Tensor) -> Moments:
    """The moments of the known `(n, outputs)` targets, with a spread that is above 0 even for a constant one."""
    mean, spread = moments_of_known(targets)
    least = (LEAST_RELATIVE_SPREAD * targets.nan_to_num().abs().amax(0)).clamp(min=torch.finfo(targets.dtype).tiny)
    return Moments(mean, spread.maximum(least))


def _check_spread_can_be_learned(data: TrainingSet, names: list[Hashable] | None) -> None:
    """From one path or one group, an output would seem never to vary."""
    sources = torch.arange(len(data)) if data.groups is None else data.groups
    for position, is_known in enumerate(~data.targets.isnan().T):
        if len(sources[is_known].unique()) > 1:
            continue
        name = position if names is None else repr(names[position])
        subject = "y" if data.targets.shape[1] == 1 else f"Output {name}"
        if is_known.sum() == 1:
            raise ValueError(
                f"{subject} is known for only 1 sample, which cannot show how it varies. Give it for more paths."
            )
        raise ValueError(
            f"{subject} is known in only one group, which cannot show how it varies between groups. "
            "Add other groups, or leave out groups=."
        )
