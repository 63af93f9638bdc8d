"""The settings of a training run. A checkpoint stores them, and is taken up only under the same ones."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
from torch import nn

from gpsig.models.variational.batches import Batches, OwnBatches
from gpsig.storage.fingerprints import absolute_sum, are_same, as_text, checksum, path_checksums
from gpsig.storage.migrations.state import RECORD

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP

# The rows' default width comes from a sample of the data, and loading a state adopts the stored one.
OF_ANY_WIDTH = ("variational_strategy.raw_inducing_points", "variational_strategy.units")

# What errors call the settings that stand for data. All others have the name of the user's option.
CHECKSUM_NAMES = {
    "path_checksums": "the checksum of the paths, in their order,",
    "path_absolute_sum": "the absolute sum of the paths",
    "covariate_checksum": "the checksum of the covariates, in their order,",
    "target_checksum": "the checksum of the targets, in their order,",
    "noise_checksum": "the checksum of the likelihood's fixed noise",
    "inducing_checksums": "the checksum of the paths given as inducing",
}


class FitOptions(NamedTuple):
    """Options of `VariationalPathGP.fit`, checked, and with their defaults filled in.

    `from_sample` says whether the run begins with `start`, whose kernel the steps then hold.
    """

    epochs: int
    num_paths: int
    lr: float
    natural_lr: float
    seed: int
    from_sample: bool


def settings_of(model: VariationalPathGP, batches: Batches, fit: FitOptions) -> dict[str, Any]:
    """A run's settings, as part of the checkpoint format: a change to these keys or values needs a migration.

    An error names the first that differs, so each comes before those that follow from it.
    """
    options = model._options
    covariates = model._training.covariates
    posterior = model.variational_strategy
    # The contents of streamed batches cannot be checked, and the model's own paths are then only a sample.
    on_own_paths = isinstance(batches, OwnBatches)
    holds_inducing = fit.from_sample and not model._inducing_options.learned
    return {
        "batches": "not given" if on_own_paths else "given",
        "own_paths": batches.count() if on_own_paths else None,
        "likelihood": as_text("gaussian" if options.likelihood is None else options.likelihood),
        "path_checksums": path_checksums(model._training.paths) if on_own_paths else None,
        "path_absolute_sum": absolute_sum(model._training.paths) if on_own_paths else None,
        "covariate_checksum": checksum(covariates) if on_own_paths and covariates is not None else None,
        "classes": str(model.classes),
        "target_checksum": checksum(model.train_targets) if on_own_paths else None,
        "noise_checksum": checksum(model.likelihood.noise_covar.noise) if batches.has_fixed_noise else None,
        "standardize": options.standardize,
        "covar_module": as_text(options.covar_module),
        "mean_module": as_text(options.mean_module),
        "static_kernel": as_text(options.static_kernel),
        "transform": as_text(options.transform),
        "add_time": options.add_time,
        "order": options.order if options.covar_module is None else None,
        "depth": options.depth,
        "views": list(options.views),
        "length": options.length,
        "inducing": len(posterior.raw_inducing_points),
        "inducing_checksums": model._inducing_options.checksums,
        "inducing_length": model._inducing_options.length,
        "learn_inducing": posterior.raw_inducing_points.requires_grad and not holds_inducing,
        "seed": fit.seed,
        "batch_size": batches.size,
        "num_paths": fit.num_paths,
        "lr": fit.lr,
        "natural_lr": fit.natural_lr,
        "epochs": fit.epochs,
    }


def structure_of(model: VariationalPathGP) -> dict[str, Any]:
    """The further settings that follow from the model's parts, and change if one of those is replaced."""
    return {"shapes": state_shapes(model), "learned": list(learned_parameters(model))}


def state_shapes(model: VariationalPathGP) -> dict[str, list[int]]:
    """The shapes that two models must share for one to take the other's state."""
    left_out = (*OF_ANY_WIDTH, *RECORD)
    return {name: list(value.shape) for name, value in model.state_dict().items() if name not in left_out}


def learned_parameters(model: VariationalPathGP) -> dict[str, nn.Parameter]:
    """The parameters that are not frozen, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def first_difference(stored: dict[str, Any], current: dict[str, Any], classes: list[Any] | None) -> str | None:
    """A clause that names the first setting that differs, with both its values, or None if the run may go on.

    Args:
        stored: A checkpoint's settings. Those that its version did not record are not compared.
        current: This run's.
        classes: The model's.
    """
    for name, here in current.items():
        there = stored.get(name, here)
        if there == here:
            continue
        if name in CHECKSUM_NAMES:
            is_same = there is not None and here is not None and are_same(there, here)
            difference = None if is_same else _both_values(CHECKSUM_NAMES[name], there, here)
        elif name == "own_paths":
            difference = _both_values("the number of paths", there, here)
        elif name == "classes":
            difference = None if there == _as_pandas_writes(classes) else _both_values(name, there, here)
        elif name == "seed" and isinstance(there, float):  # one that was stored rounded
            difference = None if there == float(here) else _both_values(name, there, here)
        elif name == "epochs":
            difference = None if here > there else _both_values(name, f"at least {there}", here)
        elif name == "shapes":
            difference = _difference_in_shapes(there, here)
        elif name == "learned":
            difference = _difference_in_frozen(there, here)
        else:
            difference = _both_values(name, there, here)
        if difference is not None:
            return difference
    return None


def _both_values(subject: str, there: object, here: object) -> str:
    return f"{subject} was {there}, and here it is {here}"


def _as_pandas_writes(classes: list[Any] | None) -> str:
    """Dates and durations print as Python's or as pandas', depending on the container that they came in."""
    return str(classes if classes is None else pd.Series(classes).tolist())


def _difference_in_shapes(there: dict[str, list[int]], here: dict[str, list[int]]) -> str:
    name = next(name for name in there | here if there.get(name) != here.get(name))
    return _both_values(f"the shape of the model's {name}", there.get(name, "absent"), here.get(name, "absent"))


def _difference_in_frozen(learned_there: list[str], learned_here: list[str]) -> str | None:
    for name in learned_there + learned_here:
        if name not in learned_here:
            return _both_values(f"the parameter {name}", "learned", "frozen")
        if name not in learned_there:
            return _both_values(f"the parameter {name}", "frozen", "learned")
    return None
