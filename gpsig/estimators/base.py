"""The public face that the classifier and the regressor share. A `FittedGP` does the work behind it."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from numbers import Integral
from typing import Any, ClassVar, Self, TypeAlias, cast

import numpy as np
import torch
from gpytorch.kernels import Kernel
from sklearn.base import BaseEstimator
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from gpsig.data.plausibility import warn_of_identical_paths, warn_of_long_waits
from gpsig.data.reading import PathData
from gpsig.data.relatives import Relatives
from gpsig.data.schema import Schema
from gpsig.data.tables import are_text
from gpsig.data.typing import CovariatesLike, PathsLike, TimesLike
from gpsig.estimators.fitted import EstimatorSettings, FittedGP, HeldOut
from gpsig.estimators.training_set import TrainingSet
from gpsig.kernels.lifts import StaticKernel
from gpsig.models.exact.training import SCALE_STEPS
from gpsig.models.explaining import effects_of_stretches
from gpsig.models.inputs.row_format import Inputs
from gpsig.models.options import Length, ModelOptions
from gpsig.runtime.devices import cpu_by_default, read_device
from gpsig.runtime.options import check_integer
from gpsig.storage import files
from gpsig.storage.files import FileName
from gpsig.storage.recipes import restore_kernel, store_kernel
from gpsig.views.table import PATH, check_view_names

Stored: TypeAlias = dict[str, Any]  # part of a file; a change to any key needs a migration

SEEDS = 2**31 - 1  # a seed that is drawn lies below this
CUSTOM = "custom"  # in a file, in place of a static kernel that is the user's own code


class SignatureGP(BaseEstimator):
    """What `SignatureGPClassifier` and `SignatureGPRegressor` share. Use one of those.

    Both are an `ExactPathGP` with its default kernel, a learned sum over *views* of a path. They add the views that
    have no gradient in the path: its spectrum, and how it responds to local patterns. Beyond 8,000 paths the posterior
    goes through inducing ones.

    Windows of one series and near-copies are recognised, and held out together while the GP is tuned and calibrated.

    Args:
        static_kernel: The signature kernel's lift, in place of RBF: a GPyTorch kernel with no ARD or `active_dims`, or
            a function. With it, "path" is always among the views.
        views: The names of the views to use, in place of the default ones. Fewer are faster.
        length: The points to which longer paths are averaged down for the signature kernel, or None for every point.
            By default 24.
        steps: Gradient steps on the scales and the lift, once the views have been weighed. By default 20. With 0, only
            the weights are learned.
        static_channels: The names, or the positions, of columns that are covariates: channels that never change along
            a path, or columns of a wide table. Named ones may hold text.
        channels_first: Whether each path is `(channels, length)`, as in aeon and sktime.
        time_channel: The name of the column, or the position of the channel, that holds each point's time.
        device: Where kernels are solved and the GP is kept. By default the CPU.
        random_state: Seeds the patterns, and any choice of inducing paths.
        verbose: Whether to show a progress bar.

    Attributes:
        channel_names_: The names of the channels other than the time and static ones, if the paths were tables, and
            otherwise None.
        relatives_: The training paths that were held out together, or None if all are independent. Its `groups` are
            for the paths of any weight, with exact copies taken once.
        n_features_in_: The number of points in the longest training path, or else the number of `feature_names_in_`.
            Later paths may have any number.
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
    relatives_: Relatives | None
    n_features_in_: int
    feature_names_in_: np.ndarray

    _format: ClassVar[str]  # the kind of file that `save` writes
    _default_views: ClassVar[Sequence[str]]
    _readout_type: ClassVar[type]
    _readout: Any  # a named tuple, which leads from the GP's outputs to the estimator's answers
    _schema: Schema
    _data: TrainingSet
    _seed: int
    _gp: FittedGP

    def __init__(
        self,
        *,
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
        self.static_kernel = static_kernel
        self.views = views
        self.length = length
        self.steps = steps
        self.static_channels = static_channels
        self.channels_first = channels_first
        self.time_channel = time_channel
        self.device = device
        self.random_state = random_state
        self.verbose = verbose

    @property
    @cpu_by_default
    def view_weights_(self) -> dict[str, float]:
        """Each view's share of the prior variance between paths, and that of any "covariates", greatest first.

        They sum to 1.

        Raises:
            NotFittedError: Before `fit`.

        Examples:
            >>> import numpy as np
            >>> from gpsig import SignatureGPRegressor
            >>> paths = np.random.default_rng(0).normal(size=(40, 10))
            >>> list(SignatureGPRegressor(views=["start", "ending"]).fit(paths, paths[:, -1]).view_weights_)
            ['ending', 'start']
        """
        check_is_fitted(self)
        return dict(self._gp.view_weights)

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
        return self._gp.relevance.numpy()

    @cpu_by_default
    def explain(
        self,
        X: PathsLike,
        *,
        stretches: int = 12,
        by_channel: bool = False,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
    ) -> np.ndarray:
        """How much each stretch of each path drove its prediction.

        The average training path is turned into the path by degrees, and each stretch is credited with the changes
        that it makes. So the effects add up to the difference between the two predictions.

        Args:
            X: The paths, of any lengths.
            stretches: The number of equal parts into which each path's duration is cut. Make one about as wide as
                the event that you look for.
            by_channel: Whether to give each channel's effect within each stretch.
            times: As in `fit`.
            covariates: As in `fit`.

        Returns:
            `(n, stretches)` or `(n, stretches, channels)`, with a last axis for several targets. For a classifier it is
            the log-odds that the predicted class would lose, and otherwise it is in the targets' units.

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
        inputs = self._inputs(self._read(X, times, covariates))
        on_means = effects_of_stretches(
            inputs, self._data.paths, self._gp.means, stretches, timed=self._data.timed, by_channel=by_channel
        )
        whole = self._gp.means(inputs)
        effects = self._effects(whole, whole[:, None] - on_means.flatten(1, 2))
        return (effects.unflatten(1, on_means.shape[1:3]) if by_channel else effects).numpy()

    @cpu_by_default
    def novelty(
        self,
        X: PathsLike,
        *,
        times: TimesLike | None = None,
        covariates: CovariatesLike | None = None,
        by_channel: bool = False,
    ) -> np.ndarray:
        """A p-value for how unlike the training paths each path is, as from `ExactPathGP.novelty`.

        Args:
            X: The paths, of any lengths.
            times: As in `fit`.
            covariates: As in `fit`.
            by_channel: Whether to give one for each channel. The least names the channel, and is the path's own.

        Returns:
            `(n,)`, or `(n, channels)` without the time and static ones.

        Examples:
            >>> import numpy as np
            >>> from gpsig import SignatureGPRegressor
            >>> paths = np.random.default_rng(0).normal(size=(42, 20))
            >>> paths[41] += np.linspace(0, 4, 20)  # a sensor drifts
            >>> regressor = SignatureGPRegressor(views=["start"], steps=0).fit(paths[:40], paths[:40, 0])
            >>> regressor.novelty(paths[40:]) < 0.05
            array([False,  True])
        """
        inputs = self._inputs(self._read(X, times, covariates))
        values = self._gp.novelty(inputs, self.relatives_)
        return (values if by_channel else values.amin(1)).numpy()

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
            "options": _store_options(self.get_params(deep=False)),
            "reader": self._schema.to_stored(),
            "labels": self._store_labels(),
            "data": self._data.to_stored(),
            "seed": self._seed,
            "learned": {"gp": self._gp.to_stored(), "readout": self._readout._asdict()},
        }
        files.save(file, content, kind=self._format)

    @classmethod
    @cpu_by_default
    def load(
        cls, file: FileName, *, static_kernel: StaticKernel | None = None, device: str | torch.device | None = None
    ) -> Self:
        """Read what `save` wrote, in this or any earlier release. No code in the file is run.

        A file from a release with another kernel is fitted again to the paths that it holds, with a warning.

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
        estimator = cls(**_restore_options(content["options"], static_kernel), device=device)
        estimator._restore_labels(content["labels"])
        schema = Schema.from_stored(content["reader"])
        data = TrainingSet.from_stored(content["data"])
        if content["learned"] is None:
            warnings.warn(f"{file} {content['notice']}", stacklevel=3)
            estimator._fit(schema, data, content["seed"])
        else:
            settings = estimator._check_options(schema, content["seed"])
            gp = FittedGP(data, estimator._outputs(data), settings, content["learned"]["gp"])
            estimator._readout = cls._readout_type(**content["learned"]["readout"])
            estimator._remember(schema, data, settings.seed, gp, data.relatives())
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
            allow_unknown=self._model_options().keeps_gaps,
        )

    def _fit(self, schema: Schema, data: TrainingSet, seed: int | None = None, reading: PathData | None = None) -> None:
        """Nothing is changed until the fit has succeeded. `reading` is the user's own input, for warnings."""
        settings = self._check_options(schema, seed)
        data = data.without_copies()
        # Training takes gradients, even if the caller has turned them off.
        with torch.inference_mode(False), torch.enable_grad():
            gp = FittedGP(data, self._outputs(data), settings)
            if reading is not None:
                schema.warn_of_swapped_axes(reading)
                warn_of_identical_paths(reading)
                _warn_of_shortened_waits(reading, gp)
            relatives = data.relatives()
            self._readout = self._learn_readout(data, gp, gp.fit(relatives))
        self._remember(schema, data, settings.seed, gp, relatives)

    def _model_options(self) -> ModelOptions:
        views = check_view_names(self._default_views if self.views is None else self.views)
        if self.static_kernel is not None:
            views.append(PATH)
        return ModelOptions(static_kernel=_copy_static_kernel(self.static_kernel)).with_views(views, self.length)

    def _check_options(self, schema: Schema, seed: int | None) -> EstimatorSettings:
        options = self._model_options()
        steps = SCALE_STEPS if self.steps is None else check_integer("steps", self.steps, least=0)
        if seed is None:
            state = self.random_state
            is_number = isinstance(state, Integral) and int(state) >= 0
            seed = int(cast(int, state) if is_number else check_random_state(state).randint(SEEDS))
        return EstimatorSettings(options, steps, read_device(self.device), bool(self.verbose), seed, schema.covariates)

    def _remember(
        self, schema: Schema, data: TrainingSet, seed: int, gp: FittedGP, relatives: Relatives | None
    ) -> None:
        """Replace all that an earlier fit left."""
        self._schema = schema
        self._data = data
        self._seed = seed
        self._gp = gp
        self.relatives_ = relatives
        self.channel_names_ = schema.channel_names
        self.n_features_in_ = schema.longest
        if are_text(schema.step_names):
            self.feature_names_in_ = np.array(schema.step_names, dtype=object)
            self.n_features_in_ = len(self.feature_names_in_)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_

    def _read(self, X: PathsLike, times: TimesLike | None, covariates: CovariatesLike | None) -> PathData:
        check_is_fitted(self)
        return self._schema.read(X, times, covariates, allow_unknown=self._gp.keeps_gaps)

    def _inputs(self, read: PathData) -> Inputs:
        _warn_of_shortened_waits(read, self._gp)
        return Inputs(read.with_open_gaps().paths, read.covariates)

    # What a subclass supplies

    def _outputs(self, data: TrainingSet) -> Tensor:
        """The `(n, outputs)` standardised values that the GP is fitted to."""
        raise NotImplementedError

    def _learn_readout(self, data: TrainingSet, gp: FittedGP, held_out: HeldOut | None) -> Any:
        raise NotImplementedError

    def _effects(self, whole: Tensor, changed: Tensor) -> Tensor:
        """What `explain` returns, from the GP's `(n, outputs)` means and its `(n, stretches, outputs)` ones."""
        raise NotImplementedError

    def _store_labels(self) -> Stored:
        """What the user called the classes or the targets, which holds under any kernel."""
        raise NotImplementedError

    def _restore_labels(self, stored: Stored) -> None:
        raise NotImplementedError


def _warn_of_shortened_waits(read: PathData, gp: FittedGP) -> None:
    if read.dated is not None:
        warn_of_long_waits(read, gp.longest_wait, "Such gaps are shortened.")


def _copy_static_kernel(static_kernel: StaticKernel | None) -> StaticKernel | None:
    """A private copy of the user's lift, which a fit may change."""
    lift = deepcopy(static_kernel)
    for part in lift.modules() if isinstance(lift, Kernel) else ():
        if not isinstance(part, Kernel):
            continue
        if (part.ard_num_dims or 1) > 1 or part.active_dims is not None or part.batch_shape:
            raise ValueError(
                "static_kernel sees only the channels that vary, however many those are. "
                f"Give its {type(part).__name__} no ard_num_dims, active_dims or batch_shape."
            )
        part.ard_num_dims = None  # with 1, GPyTorch would insist on points of one channel
    return lift


def _store_options(options: dict[str, Any]) -> Stored:
    """The constructor's options, less the device, which `load` chooses, and any generator, which has been used."""
    stored = {name: value for name, value in options.items() if name != "device"}
    if options["static_kernel"] is not None:
        stored["static_kernel"] = store_kernel(options["static_kernel"]) or CUSTOM
    if not isinstance(options["random_state"], Integral):
        stored["random_state"] = None
    if not isinstance(options["views"], list | tuple | None):
        stored["views"] = [str(name) for name in options["views"]]
    if not isinstance(options["static_channels"], list | tuple | None):
        stored["static_channels"] = list(options["static_channels"])
    if isinstance(options.get("class_weight"), Mapping):
        stored["class_weight"] = list(options["class_weight"].items())  # a label may not be fit to be a stored key
    return stored


def _restore_options(stored: Stored, static_kernel: StaticKernel | None) -> dict[str, Any]:
    """Undo `_store_options`. `static_kernel` is used only in place of one that could not be stored."""
    if isinstance(stored.get("class_weight"), list):
        stored = stored | {"class_weight": dict(stored["class_weight"])}
    kernel = stored["static_kernel"]
    if kernel is None:
        return stored
    if kernel != CUSTOM:
        return stored | {"static_kernel": restore_kernel(kernel)}
    if static_kernel is None:
        raise ValueError(
            "This estimator's static kernel is one of your own, which the file does not hold. Pass static_kernel=."
        )
    return stored | {"static_kernel": static_kernel}
