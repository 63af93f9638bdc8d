"""Classification of paths, with calibrated probabilities."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Literal, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from torch import Tensor

from gpsig.data.reading import PathData
from gpsig.data.targets import CLASSES_SHOWN, are_correct, as_values, class_positions, find_classes
from gpsig.data.typing import CovariatesLike, LabelsLike, Numbers, PathsLike, TimesLike
from gpsig.estimators.base import SignatureGP, Stored
from gpsig.estimators.fitted import FittedGP, HeldOut
from gpsig.estimators.probabilities import Probabilities, class_outputs
from gpsig.estimators.training_set import TrainingSet
from gpsig.kernels.lifts import StaticKernel
from gpsig.models.options import Length
from gpsig.runtime.devices import cpu_by_default
from gpsig.runtime.options import check_number
from gpsig.views.table import CLASSIFIER_VIEWS

FEW_CLASSES = 10  # so many fractional labels may be classes, however few paths there are


class SignatureGPClassifier(ClassifierMixin, SignatureGP):
    """Classifies whole paths, with no tuning. `SignatureGP` lists the other options and what else is learned.

    A GP is fitted to the classes' indicators. With m(x) its prediction and f the classes' frequencies,

        p(class | x) = softmax(a m(x) + b log f + log w),

    where w is each class's weight, and a and b give the least log-loss on training paths that were held out. For a
    path that is unlike every training path, or much shorter, the probabilities fall towards the classes' shares.

    Args:
        class_weight: A weight for each class, by its label, which multiplies its paths' own. Classes that it leaves
            out have 1. "balanced" gives every class the same total. Probabilities are then those of the weighted data.

    Attributes:
        classes_: `(classes,)`, the labels, in the order of `predict_proba`'s columns. They are sorted if they can be.
            A class whose paths all have a weight of 0 is among them, with a probability of 0.

    Examples:
        Slow and fast waves, of unequal lengths.

        >>> import numpy as np
        >>> from gpsig import SignatureGPClassifier
        >>> rng = np.random.default_rng(0)
        >>> def wave(pitch):
        ...     return np.sin(pitch * np.arange(rng.integers(20, 30)) + rng.uniform(0, 6))
        >>> paths = [wave(pitch) for pitch in [0.4, 1.2] * 10]
        >>> classifier = SignatureGPClassifier(views=["spectrum"], steps=0, random_state=0)
        >>> classifier = classifier.fit(paths, ["slow", "fast"] * 10)
        >>> classifier.predict([wave(1.2), wave(0.4)]).tolist()
        ['fast', 'slow']
        >>> classifier.classes_.tolist(), (classifier.predict_proba([wave(1.2)]) > 0.5).tolist()
        (['fast', 'slow'], [[True, False]])
    """

    classes_: np.ndarray

    _format = "classifier"
    _default_views = CLASSIFIER_VIEWS
    _readout_type = Probabilities
    _readout: Probabilities
    _is_learned: Tensor  # for each of `classes_`, whether it has any weight; the GP's outputs are those that do

    def __init__(
        self,
        *,
        class_weight: Mapping[Hashable, float] | Literal["balanced"] | None = None,
        static_kernel: StaticKernel | None = None,
        views: Sequence[str] | None = None,
        length: Length = "auto",
        steps: int | None = None,
        static_channels: Sequence[str] | Sequence[int] | None = None,
        channels_first: bool = False,
        time_channel: str | int | None = None,
        device: str | torch.device | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            static_kernel=static_kernel,
            views=views,
            length=length,
            steps=steps,
            static_channels=static_channels,
            channels_first=channels_first,
            time_channel=time_channel,
            device=device,
            random_state=random_state,
            verbose=verbose,
        )
        self.class_weight = class_weight

    @cpu_by_default
    def fit(
        self,
        X: PathsLike,
        y: LabelsLike,
        sample_weight: Numbers | None = None,
        *,
        groups: LabelsLike | None = None,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> Self:
        """Learn from labelled paths.

        Args:
            X: `n` paths, in any form that `gpsig.pack` takes.
            y: A hashable label of any type for each path. A Series is matched by id to a table indexed by (id, time).
                Any other paths with ids must have them in the same order, since scikit-learn pairs by position.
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
            ValueError: If an option, a path or a label is wrong, if there is only one class, or if `groups` leaves
                fewer than two classes in several groups. An earlier fit is kept.

        Examples:
            >>> from gpsig import SignatureGPClassifier
            >>> paths = [[0, 1, 2], [0, 2, 3], [1, 2, 4], [2, 1, 0], [3, 2, 0], [4, 2, 1]]
            >>> classifier = SignatureGPClassifier(views=["profile"], steps=0, random_state=0)
            >>> classifier = classifier.fit(paths, ["up"] * 3 + ["down"] * 3)
            >>> classifier.classes_.tolist()
            ['down', 'up']
        """
        schema, read = self._read_training_input(X, y, times, covariates)
        labels = read.labels(y)
        classes = find_classes(labels)
        positions = class_positions(labels, as_values(classes))
        weights = _with_class_weights(read.weights(sample_weight), positions, as_values(classes), self.class_weight)
        is_learned = np.bincount(positions, weights) > 0
        _check_classes(classes[is_learned], len(labels))
        output_of_class = is_learned.cumsum() - 1
        data = TrainingSet.gather(read, torch.from_numpy(output_of_class[positions]), weights, groups)
        _check_groups(data, classes[is_learned])
        self._fit(schema, data, reading=read)
        self.classes_ = classes
        self._is_learned = torch.from_numpy(is_learned)
        return self

    @cpu_by_default
    def predict(
        self, X: PathsLike, *, times: TimesLike | None = None, covariates: CovariatesLike | None = None
    ) -> np.ndarray:
        """Each path's most probable class.

        Args:
            X: `n` paths of any lengths, with the training paths' channels.
            times: As in `fit`.
            covariates: As in `fit`.

        Returns:
            `(n,)` labels from `classes_`.

        Examples:
            >>> from gpsig import SignatureGPClassifier
            >>> paths = [[0, 1, 2], [0, 2, 3], [1, 2, 4], [2, 1, 0], [3, 2, 0], [4, 2, 1]]
            >>> classifier = SignatureGPClassifier(views=["profile"], steps=0, random_state=0)
            >>> classifier = classifier.fit(paths, ["up"] * 3 + ["down"] * 3)
            >>> classifier.predict([[0, 1, 2, 3], [3, 1, 0]]).tolist()
            ['up', 'down']
        """
        return self._predict_labels(self._read(X, times, covariates))

    def predict_proba(
        self, X: PathsLike, *, times: TimesLike | None = None, covariates: CovariatesLike | None = None
    ) -> np.ndarray:
        """Each path's probability of each class.

        Args:
            X: `n` paths of any lengths, with the training paths' channels.
            times: As in `fit`.
            covariates: As in `fit`.

        Returns:
            `(n, classes)`, with the columns in the order of `classes_`. Each row sums to 1.

        Examples:
            >>> from gpsig import SignatureGPClassifier
            >>> paths = [[0, 1, 2], [0, 2, 3], [1, 2, 4], [2, 1, 0], [3, 2, 0], [4, 2, 1]]
            >>> classifier = SignatureGPClassifier(views=["profile"], steps=0, random_state=0)
            >>> classifier = classifier.fit(paths, ["up"] * 3 + ["down"] * 3)
            >>> down, up = classifier.predict_proba([[0, 1, 3]])[0]
            >>> bool(up > 0.8 > 0.2 > down)
            True
        """
        return np.exp(self.predict_log_proba(X, times=times, covariates=covariates))

    @cpu_by_default
    def predict_log_proba(
        self, X: PathsLike, *, times: TimesLike | None = None, covariates: CovariatesLike | None = None
    ) -> np.ndarray:
        """The natural logarithms of `predict_proba`.

        Args:
            X: `n` paths of any lengths, with the training paths' channels.
            times: As in `fit`.
            covariates: As in `fit`.

        Returns:
            `(n, classes)`, with the columns in the order of `classes_`.

        Examples:
            >>> import numpy as np
            >>> from gpsig import SignatureGPClassifier
            >>> paths = [[0, 1, 2], [0, 2, 3], [1, 2, 4], [2, 1, 0], [3, 2, 0], [4, 2, 1]]
            >>> classifier = SignatureGPClassifier(views=["profile"], steps=0, random_state=0)
            >>> classifier = classifier.fit(paths, ["up"] * 3 + ["down"] * 3)
            >>> np.allclose(classifier.predict_log_proba(paths), np.log(classifier.predict_proba(paths)))
            True
        """
        return self._log_probabilities(self._read(X, times, covariates)).numpy()

    @cpu_by_default
    def score(
        self,
        X: PathsLike,
        y: LabelsLike,
        sample_weight: Numbers | None = None,
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> float:
        """The accuracy: the fraction of the paths that are classified correctly.

        Args:
            X: `n` paths of any lengths, with the training paths' channels.
            y: Their true labels, matched to them as in `fit`.
            sample_weight: `(n,)` weights, matched likewise.
            times: As in `fit`.
            covariates: As in `fit`.

        Returns:
            A number from 0 to 1.

        Raises:
            ValueError: If the labels are text and the classes are not, or the reverse.

        Examples:
            >>> from gpsig import SignatureGPClassifier
            >>> paths = [[0, 1, 2], [0, 2, 3], [1, 2, 4], [2, 1, 0], [3, 2, 0], [4, 2, 1]]
            >>> classifier = SignatureGPClassifier(views=["profile"], steps=0, random_state=0)
            >>> classifier = classifier.fit(paths, ["up"] * 3 + ["down"] * 3)
            >>> classifier.score([[0, 1, 3], [3, 1, 0]], ["up", "up"], sample_weight=[3, 1])
            0.75
        """
        read = self._read(X, times, covariates)
        labels = read.labels(y)
        weights = read.weights(sample_weight)
        return float(np.average(are_correct(self._predict_labels(read), labels, self.classes_), weights=weights))

    def _predict_labels(self, read: PathData) -> np.ndarray:
        chosen = self._log_probabilities(read).argmax(1)
        return self.classes_[chosen.numpy()]

    def _log_probabilities(self, read: PathData) -> Tensor:
        learned = self._readout.logarithms(*self._gp.moments(self._inputs(read)))
        logarithms = learned.new_full((len(learned), len(self.classes_)), -torch.inf)
        logarithms[:, self._is_learned] = learned
        return logarithms

    def _outputs(self, data: TrainingSet) -> Tensor:
        return class_outputs(data)

    def _learn_readout(self, data: TrainingSet, gp: FittedGP, held_out: HeldOut | None) -> Probabilities:
        assert held_out is not None
        return Probabilities.calibrate(data, gp, held_out)

    def _effects(self, whole: Tensor, changed: Tensor) -> Tensor:
        return self._readout.effects(whole, changed)

    def _store_labels(self) -> Stored:
        return {"classes": self.classes_, "is_learned": self._is_learned}

    def _restore_labels(self, stored: Stored) -> None:
        self.classes_ = stored["classes"]
        self._is_learned = stored["is_learned"]


def _with_class_weights(
    weights: np.ndarray, positions: np.ndarray, classes: list[Hashable], class_weight: object
) -> np.ndarray:
    """The paths' weights times their classes', given each path's position among the classes.

    scikit-learn's `compute_sample_weight` would sort the labels, which not every type allows.
    """
    if class_weight is None:
        return weights
    if isinstance(class_weight, str) and class_weight == "balanced":
        totals = np.bincount(positions, weights)[positions]
        return np.divide(weights, totals, out=np.zeros_like(weights), where=totals > 0)
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            f'class_weight must be None, "balanced" or a dict from labels to weights, got {class_weight!r}.'
        )
    # As in scikit-learn, a class may be absent from a fold's labels, if every class that is there has a weight.
    unknown = [label for label in class_weight if label not in classes]
    if unknown and any(label not in class_weight for label in classes):
        raise ValueError(f"class_weight names {unknown[0]!r}, which is not one of {classes[:CLASSES_SHOWN]}.")
    factors = [check_number(f"class_weight[{label!r}]", class_weight.get(label, 1), least=0) for label in classes]
    return weights * np.array(factors)[positions]


def _check_classes(distinct: np.ndarray, paths: int) -> None:
    """Refuse the classes that have any weight, if they are too few or look like real targets."""
    if len(distinct) == 0:
        raise ValueError("class_weight leaves every path a weight of zero. Give at least two classes more.")
    if len(distinct) == 1:
        raise ValueError(
            f"y holds only one class, {as_values(distinct)[0]!r}. A classifier needs paths from at least two classes."
        )
    is_fractional = distinct.dtype.kind == "f" and (distinct % 1).any()
    if is_fractional and len(distinct) > max(FEW_CLASSES, paths / 2):
        raise ValueError("Unknown label type: y looks continuous. Use SignatureGPRegressor for real targets.")


def _check_groups(data: TrainingSet, classes: np.ndarray) -> None:
    """Calibration needs two classes that can still be predicted when a group is held out."""
    counts = data.groups_in_each_class()
    is_confined = (counts == 1) & (data.targets.bincount() > 1)
    if is_confined.any() and (counts > 1).sum() < 2:
        confined = as_values(classes[is_confined.numpy()])[:CLASSES_SHOWN]
        raise ValueError(
            f"Each of the classes {confined} lies in a single group, so nothing shows whether a new group's class can "
            "be told. Give at least two classes two groups each, or leave out groups=."
        )
