"""What comes with each path: real targets, class labels, weights and groups."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpsig.data.arrays import NotNumbersError, as_array, as_numbers, as_objects, first_occurrences, is_frame
from gpsig.data.ids import NO_IDS, Ids
from gpsig.data.tables import are_text, in_channel_order
from gpsig.data.typing import LabelsLike, Numbers

CLASSES_SHOWN = 10  # in a message
_NOT_VECTORS = (str, bytes, set, frozenset, Mapping)


class Targets(NamedTuple):
    """What `read_targets` returns."""

    values: Tensor  # (n,) or (n, outputs) in float64; finite, except that any missing ones are NaN
    names: list[Hashable] | None  # the outputs', if they were the text columns of a table of several


def read_targets(
    targets: Numbers,
    count: int,
    ids: Ids = NO_IDS,
    *,
    names: Sequence[Hashable] | None = None,
    allow_missing: bool = False,
    scikit_learn: bool = False,
) -> Targets:
    """The `(n,)` or `(n, outputs)` real targets of `count` paths, in the paths' order.

    A table's columns follow the training targets' `names`. `allow_missing` is as in `check_finite_targets`, and
    `scikit_learn` as in `Ids.align`.
    """
    table, own_names = align_targets(targets, ids, names, scikit_learn=scikit_learn)
    try:
        values = as_numbers(table, "The array of targets")
    except NotNumbersError as error:
        if error.text is None:
            raise
        for_classes = "SignatureGPClassifier" if scikit_learn else 'VariationalPathGP with likelihood="multiclass"'
        raise ValueError(
            f"The targets hold text, such as {error.text!r}. For classes, use {for_classes}. "
            "For numbers, convert them with pd.to_numeric."
        ) from error
    if values.ndim not in (1, 2) or 0 in values.shape[1:]:
        raise ValueError(
            f"There are {count} paths, so targets must have shape ({count},) or ({count}, outputs), "
            f"not {tuple(values.shape)}."
        )
    ids.check_count(count, len(values), "targets")
    check_finite_targets(values if values.ndim == 2 else values[:, None], ids, allow_missing=allow_missing)
    return Targets(values, own_names)


def check_finite_targets(values: Tensor, ids: Ids, *, allow_missing: bool) -> None:
    """Refuse `(..., n, outputs)` targets that are not finite. With `allow_missing`, several outputs may have NaN."""
    takes_missing = allow_missing and values.shape[-1] > 1
    is_invalid = values.isinf() if takes_missing else ~values.isfinite()
    if is_invalid.any():
        path = ids.name(int(is_invalid.nonzero()[0, -2]))
        if takes_missing:
            raise ValueError(f"A target of path {path} is infinite. If it is missing, give NaN.")
        raise ValueError(f"The target of path {path} is missing or infinite. Drop that path.")


def check_outputs_are_observed(values: Tensor, names: Sequence[Hashable] | None) -> None:
    """Refuse training targets of which a whole column is missing."""
    is_unobserved = values.isnan().all(0)
    if is_unobserved.any():
        position = int(is_unobserved.nonzero()[0, 0])
        name = position if names is None else repr(names[position])
        raise ValueError(f"Output {name} is missing for every path. Drop that column.")


def align_targets(
    targets: Any, ids: Ids, names: Sequence[Hashable] | None, *, what: str = "targets", scikit_learn: bool = False
) -> tuple[Any, list[Hashable] | None]:
    """Targets, unread, with their rows in the paths' order and their columns in that of `names`; and their names."""
    table = ids.align(targets, what, scikit_learn=scikit_learn)
    if not is_frame(table) or table.shape[1] < 2 or not are_text(table.columns):
        return table, None
    ordered = in_channel_order(table, names, f"The table of {what}")
    if scikit_learn and ordered is not table:
        raise ValueError(
            "The targets' columns are not in the order of the training targets', and scikit-learn's scorers would "
            f"pair them by position. Pass targets[{ordered.columns.tolist()}]."
        )
    return ordered, ordered.columns.tolist()


def read_weights(weights: Numbers, count: int, ids: Ids = NO_IDS, *, scikit_learn: bool = False) -> np.ndarray:
    """`(count,)` finite weights in the paths' order, of which none is negative and some are not 0."""
    values = as_array(ids.align(weights, "weights", scikit_learn=scikit_learn), "The array of weights")
    if values.ndim != 1:
        raise ValueError(f"Expected one weight for each path, got shape {values.shape}.")
    ids.check_count(count, len(values), "weights")
    if not np.isfinite(values).all():
        first = int(np.isfinite(values).argmin())
        raise ValueError(f"The weight of path {ids.name(first)} is missing or infinite. Give it 0 to leave it out.")
    if (values < 0).any():
        raise ValueError(f"The weight of path {ids.name(int(values.argmin()))} is negative. Give it 0 to leave it out.")
    if not values.any():
        raise ValueError("Every path's weight is zero. Give some a weight above zero.")
    return values


def read_labels(
    labels: LabelsLike, count: int | None, ids: Ids = NO_IDS, *, scikit_learn: bool = False, noun: str = "label"
) -> np.ndarray:
    """A vector with the label of each path, in the paths' order, each of the hashable type that it came in.

    A `count` of None allows any number. `scikit_learn` is as in `Ids.align`, and warns of a column as that expects.
    """
    import pandas as pd

    array = _as_label_array(ids.align(labels, f"{noun}s", scikit_learn=scikit_learn))
    if scikit_learn and array.ndim != 1:
        from sklearn.utils import column_or_1d

        array = column_or_1d(array, warn=True)
    if array.ndim == 0 or array.shape[1:] not in ((), (1,)):
        raise ValueError(f"Expected one {noun} for each path, got shape {array.shape}.")
    array = array.ravel()
    if count is not None:
        ids.check_count(count, len(array), f"{noun}s")
    missing = ~np.isfinite(array) if array.dtype.kind == "f" else pd.isna(array)
    if missing.any():
        raise ValueError(
            f"The {noun} of path {ids.name(int(missing.argmax()))} is missing, NaN or infinity. Drop that path."
        )
    return array


def read_groups(groups: LabelsLike, count: int, ids: Ids = NO_IDS, *, scikit_learn: bool = False) -> Tensor:
    """`(count,)` integers from 0, in the paths' order, from a label of any type for each path."""
    labels = read_labels(groups, count, ids, scikit_learn=scikit_learn, noun="group")
    numbers = class_positions(labels, list(dict.fromkeys(as_values(labels))))
    if count > 1 and not numbers.any():
        raise ValueError(
            "All the paths are in one group, so none is left when it is held out. Give at least two groups, "
            "or leave groups out: windows of one series are recognised by their overlap."
        )
    return torch.from_numpy(numbers)


def find_classes(labels: np.ndarray) -> np.ndarray:
    """The distinct labels: sorted if they can be, and otherwise in order of first appearance."""
    classes = labels[np.unique(first_occurrences(as_values(labels)))]
    try:
        return np.sort(classes)
    except TypeError:
        return classes


def class_positions(labels: np.ndarray, classes: Sequence[Hashable]) -> np.ndarray:
    """Each label's position among `classes`, which are as `as_values` gives them."""
    position_of = {label: position for position, label in enumerate(classes)}
    try:
        return np.array([position_of[label] for label in as_values(labels)], dtype=np.int64)
    except KeyError as error:
        raise ValueError(
            f"The label {error.args[0]!r} is not one of {list(classes[:CLASSES_SHOWN])}. Name them all with classes=."
        ) from None


def are_correct(predicted: np.ndarray, labels: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Whether each predicted class is the true label. That may be a new one, but not of another kind than them all."""
    true, known = as_values(labels), as_values(classes)
    if {isinstance(label, str) for label in true}.isdisjoint(isinstance(label, str) for label in known):
        raise ValueError(
            f"The labels, such as {true[0]!r}, can never equal the classes, such as {known[0]!r}. "
            "Give them in the type that the classifier was fitted to."
        )
    return predicted == labels


def as_values(labels: np.ndarray) -> list[Hashable]:
    """Labels as Python's own values. NumPy would make integers of fine dates and durations, so those are pandas'."""
    if labels.dtype.kind in "mM" and np.datetime_data(labels.dtype)[0] == "ns":
        import pandas as pd

        return pd.Index(labels).tolist()
    return labels.tolist()


def _as_label_array(labels: Any) -> np.ndarray:
    if isinstance(labels, Tensor):
        return labels.numpy(force=True)
    if np.ma.is_masked(labels):
        return as_objects(labels)
    # NumPy does not read a generator or a dict's values. A set or a dict itself has no label for each position.
    if hasattr(labels, "__array__") or not isinstance(labels, Iterable) or isinstance(labels, _NOT_VECTORS):
        return np.asarray(labels)
    labels = [label.item() if isinstance(label, Tensor) and label.ndim == 0 else label for label in labels]
    kinds = set(map(type, labels))
    has_enums = any(issubclass(kind, Enum) for kind in kinds)  # which may be numbers or text too
    all_numbers = all(issubclass(kind, int | float | np.number) for kind in kinds)
    one_array_type = len(kinds) == 1 and issubclass(kinds.pop(), str | bytes | list | np.generic | np.ndarray)
    # NumPy would turn mixed labels into text, and tuples into the rows of a table.
    if (all_numbers or one_array_type) and not has_enums:
        array = np.asarray(labels)
        # It would also round huge integers of both signs, and drop zero bytes from the end of a text.
        if array.ndim > 1 or array.dtype.kind not in "fSU" or array.tolist() == labels:
            return array
    return np.fromiter(labels, dtype=object)
