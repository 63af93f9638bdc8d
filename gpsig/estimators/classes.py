"""A classifier's classes: their weights, and whether they can be learned."""

from collections.abc import Hashable, Mapping

import numpy as np

from gpsig.data.targets import CLASSES_SHOWN, as_values
from gpsig.estimators.training_set import TrainingSet
from gpsig.runtime.options import check_number

FEW_CLASSES = 10  # so many fractional labels may be classes, however few paths there are


def with_class_weights(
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


def check_classes(distinct: np.ndarray, paths: int) -> None:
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


def check_groups(data: TrainingSet, classes: np.ndarray) -> None:
    """Calibration needs two classes that can still be predicted when a group is held out."""
    counts = data.groups_in_each_class()
    is_confined = (counts == 1) & (data.targets.bincount() > 1)
    if is_confined.any() and (counts > 1).sum() < 2:
        confined = as_values(classes[is_confined.numpy()])[:CLASSES_SHOWN]
        raise ValueError(
            f"Each of the classes {confined} lies in a single group, so nothing shows whether a new group's class can "
            "be told. Give at least two classes two groups each, or leave out groups=."
        )
