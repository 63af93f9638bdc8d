"""A vector of fixed size for each path, whose inner products approximate a signature kernel."""

from __future__ import annotations

from copy import deepcopy
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor

from gpsig.data.paths import PaddedPaths, RaggedPaths, pad_paths, step_clock, with_clock
from gpsig.data.resampling import window_means
from gpsig.data.schema import Schema
from gpsig.data.tables import group_rows, is_long
from gpsig.data.typing import PathsLike, TimesLike
from gpsig.kernels.lifts import StaticKernel, check_static_kernel
from gpsig.kernels.parameters import AMPLITUDE_SAMPLE
from gpsig.kernels.tree import dense_gram
from gpsig.models.defaults import SCALING_SAMPLE, started_kernel
from gpsig.models.options import ModelOptions
from gpsig.runtime.devices import read_device
from gpsig.runtime.memory import require_memory
from gpsig.runtime.options import check_integer, check_number
from gpsig.transforms.features import ChannelScaler

RIDGE = 1e-8  # on the landmarks' Gram, whose diagonal is 1, so that landmarks may be alike
PAIRS_AT_ONCE = 2**18
NUMBERS_AT_ONCE = 2**21  # in the paths that are read together
GRAM_COPIES = 24  # that making and decomposing the landmarks' Gram takes, with one of each level's


class _OutputContainer(TransformerMixin):
    """scikit-learn gives a transformer's output the index of its input, unless the output is a table already.

    It wraps every subclass's own `transform`, so this one makes that table with an index of our choice.
    """

    def transform(self, X: object, *, features: np.ndarray) -> Any:
        """`features` in the container that `set_output` asks for, with any index of `X`."""
        return features


class SignatureFeatures(ClassNamePrefixFeaturesOutMixin, _OutputContainer, BaseEstimator):
    """A scikit-learn transformer from paths to vectors, for linear models, clustering and very large sets.

    It is Nyström's method. With Z the landmarks, which are training paths drawn at random, and k a normalised kernel,

        f(x) = k(Z, Z)^(−1/2) k(Z, x),    so that    ⟨f(x), f(y)⟩ ≈ k(x, y).

    A path's features have a squared norm of at most 1. What they lack of 1 is a GP's variance at the path, once it
    has seen the landmarks.

    k is the kernel that `ExactPathGP` starts from: channels are standardised, and paths without times get their step
    number as one more. Time is linear in the number of paths and in their length. Beside the result and one copy of the
    input, memory stays flat.

    Args:
        n_components: The number of features, and of landmarks. With fewer training paths, there is one for each.
        static_kernel: Replaces the RBF lift. It sees the standardised channels, with any given time first.
        lengthscale: Divides the standardised channels. Smaller values tell finer differences apart.
        depth: As in `TruncatedSignatureKernel`. None gives the whole signature, as in `SignatureKernel`.
        order: As in those kernels.
        length: A longer path is averaged down to so many points. Time grows with its square.
        channels_first: Whether each path is `(channels, length)`, as in aeon and sktime.
        time_channel: The name of the column, or the position of the channel, that holds each point's time.
        device: Where kernels are solved. By default the CPU.
        random_state: Seeds the choice of landmarks.

    Attributes:
        component_indices_: `(components,)`: the landmarks' positions among the training paths.
        n_features_in_: The number of points in the longest training path. Later paths may have any number.

    Examples:
        Arcs that turn left, and arcs that turn right.

        >>> import numpy as np
        >>> from sklearn.linear_model import RidgeClassifier
        >>> from sklearn.pipeline import make_pipeline
        >>> from gpsig import SignatureFeatures
        >>> turns = np.random.default_rng(0).choice([-1, 1], 200) * np.linspace(2, 5, 200)
        >>> angles = np.outer(turns, np.linspace(0, 1, 20))
        >>> arcs = np.stack([np.cos(angles), np.sin(angles)], axis=-1)
        >>> pipeline = make_pipeline(SignatureFeatures(32, random_state=0), RidgeClassifier())
        >>> pipeline.fit(arcs[::2], turns[::2] > 0).score(arcs[1::2], turns[1::2] > 0)
        1.0
    """

    component_indices_: np.ndarray
    n_features_in_: int

    def __init__(
        self,
        n_components: int = 512,
        *,
        static_kernel: StaticKernel | None = None,
        lengthscale: float = 1.0,
        depth: int | None = 4,
        order: int = 1,
        length: int = 32,
        channels_first: bool = False,
        time_channel: str | int | None = None,
        device: str | torch.device | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_components = n_components
        self.static_kernel = static_kernel
        self.lengthscale = lengthscale
        self.depth = depth
        self.order = order
        self.length = length
        self.channels_first = channels_first
        self.time_channel = time_channel
        self.device = device
        self.random_state = random_state

    def fit(self, X: PathsLike, y: object = None, *, times: TimesLike | None = None) -> Self:
        """Choose the landmarks and the channels' scales.

        Args:
            X: Paths of any lengths, in any form that `gpsig.pack` takes.
            y: Not learned from. A pipeline's next step pairs it with the paths by position, so its ids are checked.
            times: As in `gpsig.pack`. In a pipeline, use `time_channel`.

        Returns:
            The transformer.

        Raises:
            ValueError: If a path cannot be read, `y` has the ids in another order, or an option is out of range.
            MemoryError: If the landmarks' Gram cannot fit in memory.
        """
        self._fit(X, y, times)
        return self

    def transform(self, X: PathsLike, *, times: TimesLike | None = None) -> np.ndarray:  # type: ignore[override]
        """The paths' features. Those of a path do not depend on the others.

        Args:
            X: Paths of any lengths, with the channels of the training paths.
            times: As in `fit`.

        Returns:
            `(n, components)`, in float64. Under `set_output`, a table indexed by (id, time) gives one indexed by id.

        Raises:
            ValueError: If a path cannot be read.
            MemoryError: If the result cannot fit in memory.
        """
        check_is_fitted(self)
        paths = self._schema.read(X, times).paths
        return self._as_output(self._features(paths), X, times)

    def fit_transform(self, X: PathsLike, y: object = None, *, times: TimesLike | None = None) -> np.ndarray:
        """`fit` and then `transform`, reading the paths once."""
        paths = self._fit(X, y, times)
        return self._as_output(self._features(paths), X, times)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.three_d_array = True
        tags.input_tags.allow_nan = True
        return tags

    def _as_output(self, features: np.ndarray, X: Any, times: TimesLike | None) -> np.ndarray:
        """A long table's own index has a row for each point, where the features have one for each path."""
        if not is_long(X):
            return features
        time_level = group_rows(X.index, self._schema.time_name(times)).time_level
        ids = X.index.droplevel(time_level).unique()
        return super().transform(ids.to_frame(), features=features)

    @torch.no_grad()
    def _fit(self, X: PathsLike, y: object, times: TimesLike | None) -> RaggedPaths:
        """Returns the paths as they were read. Nothing is changed until all has succeeded."""
        components = check_integer("n_components", self.n_components, least=1)
        length = check_integer("length", self.length, least=2)
        lengthscale = check_number("lengthscale", self.lengthscale, above=0)
        check_static_kernel(self.static_kernel)
        device = read_device(self.device)
        schema, reading = Schema.learn(
            X, times, time_channel=self.time_channel, channels_first=self.channels_first, scikit_learn=True
        )
        reading.ids.check_order(y, "targets")
        schema.warn_of_swapped_axes(reading)
        paths = reading.paths
        components = min(components, len(paths))
        needed = GRAM_COPIES * components**2 * torch.float64.itemsize
        require_memory(needed, device, f"The Gram of {components:,} landmarks", "Lower n_components.")

        # The landmarks are the first of a random sample, all of which sets the scales.
        positions = check_random_state(self.random_state).permutation(len(paths))[: max(components, SCALING_SAMPLE)]
        chunks = paths[torch.from_numpy(positions)].chunks(most_numbers=NUMBERS_AT_ONCE)
        longest = min(length, paths.longest)
        sample = chunks.join([pad_paths(outlines_of(chunk.to(device), length, schema), longest) for chunk in chunks])
        scaler = ChannelScaler.of(sample)
        scaler.scale = scaler.scale * lengthscale
        landmarks = scaler(sample[:components])
        options = ModelOptions(deepcopy(self.static_kernel), order=self.order, depth=self.depth)
        kernel = started_kernel(scaler(sample[:AMPLITUDE_SAMPLE]), options, clock_added=not schema.timed)
        eigenvalues, eigenvectors = torch.linalg.eigh(dense_gram(kernel, landmarks.flatten(1)))

        self._whitening = (eigenvectors * (eigenvalues.clamp_min(0) + RIDGE).rsqrt()) @ eigenvectors.T
        self._landmark_rows = landmarks.flatten(1)
        self._kernel = kernel
        self._scaler = scaler
        self._schema = schema
        self._length = length
        self._n_features_out = components
        self.component_indices_ = positions[:components].copy()
        self.n_features_in_ = schema.longest
        return paths

    @torch.no_grad()
    def _features(self, paths: RaggedPaths) -> np.ndarray:
        shape = (len(paths), self._n_features_out)
        needed = shape[0] * shape[1] * torch.float64.itemsize
        way_out = "Transform fewer paths at a time, or lower n_components."
        require_memory(needed, torch.device("cpu"), f"A matrix of features of shape {shape}", way_out)
        features = np.empty(shape)
        chunks = paths.chunks(most_paths=max(1, PAIRS_AT_ONCE // shape[1]), most_numbers=NUMBERS_AT_ONCE)
        for positions, chunk in zip(chunks.positions, chunks, strict=True):
            outlines = outlines_of(chunk.to(self._whitening.device), self._length, self._schema)
            gram = dense_gram(self._kernel, self._scaler(outlines).flatten(1), self._landmark_rows)
            features[positions.numpy()] = (gram @ self._whitening).numpy(force=True)
        return features


def outlines_of(paths: PaddedPaths, length: int, schema: Schema) -> Tensor:
    """`(n, at most length, channels)`: the paths with a clock, and those that are longer averaged down."""
    if not schema.timed:
        paths = paths.with_points(with_clock(paths.points, step_clock(paths), first=False))
    if paths.points.shape[1] <= length:
        return paths.points
    is_long = paths.lengths[:, None, None] > length
    return torch.where(is_long, window_means(paths, length), paths.points[:, :length])
