"""Saving a variational fit as it goes, and taking it up again under the same settings."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from gpsig.models.saving import match_kernel
from gpsig.models.variational.batches import Batches, OwnBatches
from gpsig.runtime.distributed import on_first_process
from gpsig.storage import files
from gpsig.storage.fingerprints import absolute_sum, are_same, as_text, checksum, path_checksums
from gpsig.storage.migrations.state import RECORD

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP


KIND = "checkpoint"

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
DATA_NAMES = CHECKSUM_NAMES | {"own_paths": "the number of paths"}


@dataclass
class Progress:
    """Where a run stands. The names are part of the stored format."""

    epoch: int = 0  # the number that are complete
    steps_in_epoch: int = 0  # taken since
    steps: int = 0
    paths: int = 0  # that those saw, over all processes
    shuffle_state: Tensor | None = None  # of a DataLoader's own generator, as the epoch began


class Checkpoint:
    """The file of one run. Making this reads the file, if it is there, and nothing reads it again.

    Only the first process touches the file, but its errors are raised on every process.
    """

    def __init__(self, file: files.FileName, save_every: int) -> None:
        self.file = file
        self.save_every = save_every
        self._stored = on_first_process(self._load)
        self._settings: dict[str, Any] = {}

    @property
    def stored_batch_size(self) -> int | None:
        """That of the run that is waiting to be resumed, if there is one."""
        return None if self._stored is None else self._stored["settings"]["batch_size"]

    @property
    def predates_views(self) -> bool:
        """Whether a run is waiting that began when the default was one signature kernel, which it then keeps."""
        return self._stored is not None and "views" not in self._stored["settings"]

    def match(self, model: VariationalPathGP, settings: dict[str, Any]) -> None:
        """Take this run's `settings_of`, and give a default kernel the parts that it has in the file."""
        if self._stored is not None:
            stored = self._stored["settings"]
            self._refuse_difference(stored, settings, model)
            match_kernel(model, self._stored["model"])
            self._refuse_difference(stored, _structure_of(model), model)
        # The program that resumes such a run may name the old default or not.
        unrecorded = ("views", "length") if self.predates_views else ()
        self._settings = {name: value for name, value in settings.items() if name not in unrecorded}
        self._settings |= _structure_of(model)

    def resume(self, model: VariationalPathGP, adam: torch.optim.Adam) -> Progress:
        """After `match`, give the model and its optimiser their stored state, and say where the run stands."""
        if self._stored is None:
            return Progress()
        content = self._stored
        self._stored = None  # a copy of the whole state need not be held during the run
        model.load_state_dict(content["model"])
        # Torch knows an optimiser's parameters by their positions.
        moments = content["adam"]
        names = learned_parameters(model)
        by_position = {position: moments[name] for position, name in enumerate(names) if name in moments}
        adam.load_state_dict(adam.state_dict() | {"state": by_position})
        return Progress(**content["progress"])

    def save(self, model: VariationalPathGP, adam: torch.optim.Adam, progress: Progress) -> None:
        """Replace the file."""
        try:
            on_first_process(lambda: files.save(self.file, self._content(model, adam, progress), kind=KIND))
        except OSError as error:
            # After `VariationalPathGP(...).fit(...)`, the caller has no other way to reach it.
            error.model = model  # type: ignore[attr-defined]
            error.add_note(
                f"The checkpoint {self.file} could not be saved, and any earlier one is as it was. "
                f"This error's .model is the model after {progress.steps} steps."
            )
            raise

    def _load(self) -> dict[str, Any] | None:
        try:
            return files.load(self.file, kind=KIND)
        except FileNotFoundError:
            return None

    def _refuse_difference(self, stored: dict[str, Any], current: dict[str, Any], model: VariationalPathGP) -> None:
        # The file holds the first process's settings, and each may have made its model from a sample of its own.
        difference = on_first_process(lambda: _first_difference(stored, current, model.classes))
        if difference is not None:
            raise ValueError(
                f"{self.file} is from a run in which {difference}. Repeat that run's settings, or name another file."
            )

    def _content(self, model: VariationalPathGP, adam: torch.optim.Adam, progress: Progress) -> dict[str, Any]:
        """A change to these keys needs a migration."""
        learned = learned_parameters(model)
        return {
            "settings": self._settings,
            "model": dict(model.state_dict()),
            "adam": {name: dict(adam.state[each]) for name, each in learned.items() if each in adam.state},
            "progress": asdict(progress),
        }


class RunOptions(NamedTuple):
    """Options of `VariationalPathGP.fit`, checked, and with their defaults filled in."""

    epochs: int
    num_paths: int
    lr: float
    natural_lr: float
    seed: int
    from_sample: bool  # whether the run begins with `start`, whose kernel the steps then hold


def settings_of(model: VariationalPathGP, batches: Batches, fit: RunOptions) -> dict[str, Any]:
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


def _structure_of(model: VariationalPathGP) -> dict[str, Any]:
    """The further settings that follow from the model's parts, and change if one of those is replaced."""
    return {"shapes": state_shapes(model), "learned": list(learned_parameters(model))}


def state_shapes(model: VariationalPathGP) -> dict[str, list[int]]:
    """The shapes that two models must share for one to take the other's state."""
    left_out = (*OF_ANY_WIDTH, *RECORD)
    return {name: list(value.shape) for name, value in model.state_dict().items() if name not in left_out}


def learned_parameters(model: VariationalPathGP) -> dict[str, nn.Parameter]:
    """The parameters that are not frozen, by name."""
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def _first_difference(stored: dict[str, Any], current: dict[str, Any], classes: list[Any] | None) -> str | None:
    """A clause that names the first setting that differs, with both its values, or None if the run may go on.

    Settings that the checkpoint's version did not record are not compared.
    """
    for name, here in current.items():
        there = stored.get(name, here)
        if there != here and not _amounts_to_same(name, there, here, classes):
            subject, there, here = _in_words(name, there, here)
            return f"{subject} was {there}, and here it is {here}"
    return None


def _in_words(name: str, there: Any, here: Any) -> tuple[str, object, object]:
    """What an error calls a setting that differs, and its two values."""
    if name == "shapes":
        part = next(part for part in there | here if there.get(part) != here.get(part))
        return f"the shape of the model's {part}", there.get(part, "absent"), here.get(part, "absent")
    if name == "learned":
        part = next(part for part in there + here if (part in there) != (part in here))
        states = ("learned", "frozen") if part in there else ("frozen", "learned")
        return f"the parameter {part}", *states
    if name == "epochs":
        return name, f"at least {there}", here
    return DATA_NAMES.get(name, name), there, here


def _amounts_to_same(name: str, there: Any, here: Any, classes: list[Any] | None) -> bool:
    if name in CHECKSUM_NAMES:
        return there is not None and here is not None and are_same(there, here)
    if name == "classes":  # dates print as Python's or as pandas', depending on the container that they came in
        return classes is not None and there == str(pd.Series(classes).tolist())
    if name == "seed":  # which may have been stored rounded
        return isinstance(there, float) and there == float(here)
    if name == "learned":
        return set(there) == set(here)
    return name == "epochs" and here > there
