"""The public face that the classifier and the regressor share. A `Predictor` does the work behind it."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted

from gpsig.data.columns import are_text
from gpsig.data.plausibility import warn_of_identical_paths
from gpsig.data.reading import PathData
from gpsig.data.schema import Schema
from gpsig.data.typing import CovariatesLike, PathsLike, TimesLike
from gpsig.estimators import saving
from gpsig.estimators.kernel import copy_static_kernel
from gpsig.estimators.predictor import Predictor, warn_of_shortened_waits
from gpsig.estimators.readout import Readout
from gpsig.estimators.training import Settings
from gpsig.estimators.training_set import TrainingSet
from gpsig.kernels.lifts import StaticKernel
from gpsig.runtime.devices import cpu_by_default, read_device
from gpsig.runtime.options import check_integer
from gpsig.storage import files
from gpsig.storage.files import FileName
from gpsig.views.preparation import Preparation
from gpsig.views.table import RECIPE, check_view_names

SEEDS = 2**31 - 1  # Torch's generator is seeded with a number below this


class SignatureGP(BaseEstimator):
    """What `SignatureGPClassifier` and `SignatureGPRegressor` share. Use one of those.

    Both are a GP whose covariance is a learned sum of normalised signature kernels of order 2:

        k(x, y) = 1 + Σᵥ wᵥ kᵥ(v(x), v(y)).

    Each *view* v makes a short path from a whole one: its outline, its spectrum, its size, or how its local patterns
    build up. Some see only its shape, without its own level and spread. Before that, each channel is standardised, and
    paths with times are brought onto an even grid. The GP is exact up to 8,000 paths, and variational beyond.

    Windows of one series and near-copies are recognised, and held out together while the GP is tuned and calibrated.

    Args:
        static_kernel: The lift of every view, in place of RBF: a GPyTorch kernel with no ARD or `active_dims`, or a
            function. Each view has its own copy.
        views: The names of the views to use, in place of the default ones. Fewer are faster.
        steps: Gradient steps on the scales of views and channels, and on the lifts. With 0, only the views' weights
            are learned. The default is 12 for the regressor, and 0 for the classifier.
        static_channels: The names, or the positions, of columns that are covariates: channels that never change along
            a path, or columns of a wide table. Named ones may hold text.
        channels_first: Whether each path is `(channels, length)`, as in aeon and sktime.
        time_channel: The name of the column, or the position of the channel, that holds each point's time.
        device: Where kernels are solved and the GP is kept. By default the CPU.
        random_state: Seeds the patterns and the samples of the data.
        verbose: Whether to show a progress bar.

    Attributes:
        channel_names_: The names of the channels other than the time and static ones, if the paths were tables, and
            otherwise None.
        view_weights_: Each view's share of the prior variance between paths, greatest first, and that of any
            "covariates" and, for overlapping windows, of a line in the "last point". They sum to 1.
        n_features_in_: The number of points in the longest training path, on the even grid if it has times, or else
            the number of `feature_names_in_`. Later paths may have any number.
        feature_names_in_: The columns of a wide table, which has a row for each path, if they are all text. Later
            tables' columns are matched to them by name. After a fit to anything else there is no such attribute.

    Examples:
        Only the second of two channels tells these paths apart.

        >>> import numpy as np
        >>> from gpsig import SignatureGPRegressor
        >>> paths = np.random.default_rng(0).normal(size=(40, 10, 2))
        >>> estimator = SignatureGPRegressor(views=["profile", "spectrum"], steps=0, random_state=0)
        >>> estimator = estimator.fit(paths, paths[..., 1].mean(axis=1))
        >>> list(estimator.view_weights_)
        ['profile', 'spectrum']
        >>> int(estimator.channel_relevance_.argmax())
        1
    """

    channel_names_: list[Hashable] | None
    view_weights_: dict[str, float]
    n_features_in_: int
    feature_names_in_: np.ndarray

    _format: ClassVar[str]  # the kind of file that `save` writes
    _default_views: ClassVar[Sequence[str]]
    _readout_type: ClassVar[type[Readout]]
    _target_shape: tuple[int, ...] = ()  # of one path's targets
    _schema: Schema
    _data: TrainingSet
    _seed: int
    _predictor: Predictor[Any]

    def __init__(
        self,
        *,
        static_kernel: StaticKernel | None = None,
        views: Sequence[str] | None = None,
        steps: int = 12,
        static_channels: Sequence[str] | Sequence[int] | None = None,
        channels_first: bool = False,
        time_channel: str | int | None = None,
        device: str | torch.device | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: bool = False,
    ) -> None:
        self.static_kernel = static_kernel
        self.views = views
        self.steps = steps
        self.static_channels = static_channels
        self.channels_first = channels_first
        self.time_channel = time_channel
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @property
    @cpu_by_default
    def channel_relevance_(self) -> np.ndarray:
        """`(channels,)`, without the time and static ones: how much the predictions owe to each. The values sum to 1.

        Each is the channel's share of the squared change in predictions when pairs of training paths swap it. They
        are measured when they are first read. Channels that repeat each other divide the credit, and one that never
        varied gets 0.

        Raises:
            NotFittedError: Before `fit`.

        Examples:
            >>> import numpy as np
            >>> from gpsig import SignatureGPRegressor
            >>> paths = np.random.default_rng(0).normal(size=(40, 6, 2))
            >>> paths[..., 0] = 7
            >>> regressor = SignatureGPRegressor(views=["profile"], steps=0, random_state=0)
            >>> regressor.fit(paths, paths[:, -1, 1]).channel_relevance_
            array([0., 1.])
        """
        check_is_fitted(self)
        return self._predictor.relevance.numpy()

    @cpu_by_default
    def explain(
        self,
        X: PathsLike,
        *,
        stretches: int = 12,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> np.ndarray:
        """How much each stretch of each path drove its prediction.

        Each stretch in turn is replaced by that of the average training path, tilted to join up at both ends. The
        effects need not add up to the prediction.

        Args:
            X: The paths, of any lengths.
            stretches: The number of equal parts into which each path's duration is cut. Make one about as wide as
                the event that you look for.
            times: As in `fit`.
            covariates: As in `fit`.

        Returns:
            `(n, stretches)`, with a further axis for several targets: what the prediction loses without that
            stretch. For a classifier it is in log-odds of the predicted class, and otherwise in the targets' units.

        Examples:
            Half of these paths have a bump in the third of their four quarters.

            >>> import numpy as np
            >>> from gpsig import SignatureGPClassifier
            >>> paths = np.random.default_rng(0).normal(size=(30, 16))
            >>> bumpy = np.arange(30) % 2 == 0
            >>> paths[bumpy, 8:12] += 5
            >>> classifier = SignatureGPClassifier(views=["profile"], steps=0, random_state=0).fit(paths, bumpy)
            >>> classifier.explain(paths[bumpy][:3], stretches=4).argmax(axis=1)
            array([2, 2, 2])
        """
        stretches = check_integer("stretches", stretches, least=1)
        read = self._read(X, times, covariates)
        return self._predictor.explain(read, stretches).reshape(-1, stretches, *self._target_shape).numpy()

    def save(self, file: FileName) -> None:
        """Write the fitted estimator to a file that holds no code.

        The file holds the training paths, so treat it as you treat the data.

        Args:
            file: Where to write. An earlier file stays whole until the new one is complete.

        Raises:
            TypeError: If the labels or the columns' names are instances of your own class.
            OSError: If the file cannot be written.

        Examples:
            >>> import tempfile
            >>> import numpy as np
            >>> from gpsig import SignatureGPRegressor
            >>> paths = np.random.default_rng(0).normal(size=(20, 8))
            >>> regressor = SignatureGPRegressor(views=["profile"], steps=0).fit(paths, paths[:, -1])
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     regressor.save(f"{folder}/regressor.pt")
            ...     loaded = SignatureGPRegressor.load(f"{folder}/regressor.pt")
            >>> np.allclose(loaded.predict(-paths), regressor.predict(-paths))
            True
        """
        check_is_fitted(self)
        content = {
            "options": saving.store_options(self.get_params(deep=False)),
            "reader": self._schema.to_stored(),
            "labels": self._store_labels(),
            "data": saving.store_data(self._data),
            "seed": self._seed,
            "recipe": RECIPE,
            "learned": saving.store_predictor(self._predictor),
        }
        files.save(file, content, kind=self._format)

    @classmethod
    @cpu_by_default
    def load(
        cls, file: FileName, *, static_kernel: StaticKernel | None = None, device: str | torch.device | None = None
    ) -> Self:
        """Read what `save` wrote, in this or any earlier release. No code in the file is run.

        A file whose views were computed by another recipe is fitted again to the paths that it holds, with a warning.

        Args:
            file: The file.
            static_kernel: Needed only if the estimator was fitted with a function or a kernel class of your own.
            device: Where to put it. By default the CPU.

        Returns:
            A fitted estimator.

        Raises:
            ValueError: If the file is damaged, is from the other estimator or a newer gpsig, or needs `static_kernel`.

        Examples:
            >>> import tempfile
            >>> import numpy as np
            >>> from gpsig import SignatureGPClassifier
            >>> paths = np.random.default_rng(0).normal(size=(20, 8))
            >>> classifier = SignatureGPClassifier(views=["profile"], steps=0).fit(paths, ["a", "b"] * 10)
            >>> with tempfile.TemporaryDirectory() as folder:
            ...     classifier.save(f"{folder}/classifier.pt")
            ...     SignatureGPClassifier.load(f"{folder}/classifier.pt").classes_.tolist()
            ['a', 'b']
        """
        content = files.load(file, kind=cls._format)
        estimator = cls(**saving.restore_options(content["options"], static_kernel), device=device)
        estimator._restore_labels(content["labels"])
        schema = Schema.from_stored(content["reader"])
        data = saving.restore_data(content["data"])
        if content["recipe"] == RECIPE:
            settings = estimator._check_options(schema)
            predictor = saving.restore_predictor(content["learned"], data, cls._readout_type, settings)
            estimator._remember(schema, data, content["seed"], predictor)
        else:
            warnings.warn(saving.refitting_notice(file, content), stacklevel=3)
            estimator._fit(schema, data, content["seed"])
        return estimator

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        return tags

    # A subclass's `fit` calls `_read_training_input`, reads its own y, and passes a `TrainingSet` to `_fit`.

    def _read_training_input(
        self, X: PathsLike, y: object, times: TimesLike | None, covariates: CovariatesLike | None
    ) -> tuple[Schema, PathData]:
        if y is None:
            raise ValueError("This estimator requires y to be passed, but the target y is None.")
        return Schema.learn(
            X,
            times,
            covariates,
            static_channels=self.static_channels,
            time_channel=self.time_channel,
            channels_first=self.channels_first,
            scikit_learn=True,
        )

    def _fit(self, schema: Schema, data: TrainingSet, seed: int | None = None, reading: PathData | None = None) -> None:
        """Nothing is changed until the fit has succeeded. `reading` is the user's own input, for warnings."""
        settings = self._check_options(schema)
        seed = int(check_random_state(self.random_state).randint(SEEDS)) if seed is None else seed
        generator = torch.Generator().manual_seed(seed)
        # Training takes gradients, even if the caller has turned them off.
        with torch.inference_mode(False), torch.enable_grad():
            data = data.without_copies().shuffled(generator)
            preparation = Preparation.learn(data.paths, timed=data.timed)
            if reading is not None:
                schema.warn_of_swapped_axes(reading)
                warn_of_identical_paths(reading)
                warn_of_shortened_waits(reading, preparation)
            predictor = Predictor.learn(data, preparation, self._readout_type, settings, generator)
        self._remember(schema, data, seed, predictor)

    def _check_options(self, schema: Schema) -> Settings:
        return Settings(
            view_names=check_view_names(self._default_views if self.views is None else self.views),
            static_kernel=copy_static_kernel(self.static_kernel),
            steps=check_integer("steps", self.steps, least=0),
            device=read_device(self.device),
            verbose=bool(self.verbose),
            categorical=[] if schema.covariates is None else schema.covariates.categorical,
        )

    def _remember(self, schema: Schema, data: TrainingSet, seed: int, predictor: Predictor[Any]) -> None:
        """Replace all that an earlier fit left."""
        self._schema = schema
        self._data = data
        self._seed = seed
        self._predictor = predictor
        self.channel_names_ = schema.channel_names
        self.view_weights_ = dict(predictor.view_weights)
        self.n_features_in_ = predictor.longest
        if are_text(schema.step_names):
            self.feature_names_in_ = np.array(schema.step_names, dtype=object)
            self.n_features_in_ = len(self.feature_names_in_)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_

    def _read(self, X: PathsLike, times: TimesLike | None, covariates: CovariatesLike | None) -> PathData:
        check_is_fitted(self)
        return self._schema.read(X, times, covariates)

    def _store_labels(self) -> saving.Stored:
        """What the user called the classes or the targets, which holds under any recipe."""
        raise NotImplementedError

    def _restore_labels(self, stored: saving.Stored) -> None:
        raise NotImplementedError
