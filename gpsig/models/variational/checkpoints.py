"""Saving a variational fit as it goes, and taking it up again. Only the first process touches the file."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gpsig.models.records import match_kernel
from gpsig.models.variational.settings import first_difference, learned_parameters, structure_of
from gpsig.runtime.distributed import on_first_process
from gpsig.storage import files

if TYPE_CHECKING:
    from gpsig.models.variational.model import VariationalPathGP

KIND = "checkpoint"


@dataclass
class Progress:
    """Where a run stands. The names are part of the stored format.

    Attributes:
        epoch: The number of epochs that are complete.
        steps_in_epoch: The steps taken since.
        steps: The steps taken in all.
        paths: The paths that those saw, over all processes.
        shuffle_state: The state of a DataLoader's own generator as the epoch began.
    """

    epoch: int = 0
    steps_in_epoch: int = 0
    steps: int = 0
    paths: int = 0
    shuffle_state: Tensor | None = None


class Checkpoint:
    """The file of one run. Making this reads the file, if it is there, and nothing reads it again.

    Args:
        file: Where it is, or is to be.
        save_every: The steps between saves.

    Raises:
        ValueError: On every process, if the file is damaged.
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
        """Take this run's `settings_of`, and give a default kernel the parts that it has in the file.

        Raises:
            ValueError: On every process, if the file is from a run with other settings.
        """
        if self._stored is not None:
            stored = self._stored["settings"]
            self._refuse_difference(stored, settings, model)
            match_kernel(model, self._stored["model"])
            self._refuse_difference(stored, structure_of(model), model)
        # The program that resumes such a run may name the old default or not.
        unrecorded = ("views", "length") if self.predates_views else ()
        self._settings = {name: value for name, value in settings.items() if name not in unrecorded}
        self._settings |= structure_of(model)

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
        """Replace the file.

        Raises:
            OSError: On every process, if it cannot be written. The error's `model` is the model, trained so far.
        """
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
        difference = on_first_process(lambda: first_difference(stored, current, model.classes))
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
