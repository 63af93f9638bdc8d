"""Saving a variational fit as it goes, and taking it up again. Only the first process touches the file."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpsig.models.distributed import on_first_process
from gpsig.models.variational.settings import first_difference, learned_parameters
from gpsig.models.variational.sparse import SparseGP
from gpsig.runtime import storage

KIND = "checkpoint"


@dataclass
class Progress:
    """Where a run stands.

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


def stored_settings(file: storage.FileName) -> dict[str, Any] | None:
    """Those of the run in `file`, if there is one."""
    return on_first_process(lambda: (_load_if_there(file) or {}).get("settings"))


def _load_if_there(file: storage.FileName) -> dict[str, Any] | None:
    try:
        return storage.load(file, kind=KIND)
    except FileNotFoundError:
        return None


class Checkpoint:
    """The file of one run. A change to the keys that `_content` writes needs a migration.

    Args:
        file: Where it is, or is to be.
        model: The model that is being trained.
        adam: The optimiser of its `learned_parameters`.
        settings: The run's `settings_of`.
    """

    def __init__(
        self, file: storage.FileName, model: SparseGP, adam: torch.optim.Adam, settings: dict[str, Any]
    ) -> None:
        self.file = file
        self.model = model
        self.adam = adam
        self.settings = settings
        self.learned = learned_parameters(model)

    def resume(self) -> Progress:
        """Give the model and the optimiser their stored state, if there is a file, and say where the run stands.

        Raises:
            ValueError: On every process, if the file is damaged or is from a run with other settings.
        """
        content = on_first_process(self._read)
        if content is None:
            return Progress()
        self.model.load_state_dict(content["model"])
        self._load_moments(content["adam"])
        stored = content["progress"]
        return Progress(
            epoch=stored["epoch"],
            steps_in_epoch=stored["steps_in_epoch"],
            steps=stored["steps"],
            paths=stored["paths"],
            shuffle_state=stored["shuffle_state"],
        )

    def save(self, progress: Progress) -> None:
        """Replace the file.

        Raises:
            OSError: On every process, if it cannot be written. The error's `model` is the model, trained so far.
        """
        try:
            on_first_process(lambda: storage.save(self.file, self._content(progress), kind=KIND))
        except OSError as error:
            # After `VariationalPathGP(...).fit(...)`, the caller has no other way to reach it.
            error.model = self.model  # type: ignore[attr-defined]
            error.add_note(
                f"The checkpoint {self.file} could not be saved, and any earlier one is as it was. "
                f"This error's .model is the model after {progress.steps} steps."
            )
            raise

    def _read(self) -> dict[str, Any] | None:
        content = _load_if_there(self.file)
        if content is None:
            return None
        difference = first_difference(content["settings"], self.settings, self.model.classes)
        if difference is not None:
            raise ValueError(
                f"{self.file} is from a run in which {difference}. Repeat that run's settings, or name another file."
            )
        return content

    def _content(self, progress: Progress) -> dict[str, Any]:
        return {
            "settings": self.settings,
            "model": dict(self.model.state_dict()),
            "adam": self._moments(),
            "progress": {
                "epoch": progress.epoch,
                "steps_in_epoch": progress.steps_in_epoch,
                "steps": progress.steps,
                "paths": progress.paths,
                "shuffle_state": progress.shuffle_state,
            },
        }

    def _moments(self) -> dict[str, dict[str, Tensor]]:
        """Adam's state, by the name of each parameter that has had a gradient."""
        state = self.adam.state
        return {name: dict(state[parameter]) for name, parameter in self.learned.items() if parameter in state}

    def _load_moments(self, moments: dict[str, dict[str, Tensor]]) -> None:
        # Torch knows an optimiser's parameters by their positions.
        by_position = {position: moments[name] for position, name in enumerate(self.learned) if name in moments}
        self.adam.load_state_dict(self.adam.state_dict() | {"state": by_position})
