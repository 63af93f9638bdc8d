"""The optimizer's file. `gpsig.storage.migrations.optimizer` brings earlier versions to the keys named here."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import SoftFileLock

from gpsig.bo.goals import Goals
from gpsig.bo.space import PathSpace
from gpsig.bo.trials import Trials
from gpsig.storage import files
from gpsig.storage.files import FileName

KIND = "optimizer"
SPACE_KEYS = (
    *("steps", "bounds", "duration", "total", "min_total", "rate", "start", "end"),
    *("shared_total", "monotone", "resolution", "settings", "channel_names"),
)
ARRAY_KEYS = ("paths", "codes", "results", "in_space", "was_asked", "pending", "pending_codes")
LOCK_SECONDS = 30  # to wait for another writer, whose turn takes a few milliseconds


class Run(NamedTuple):
    """All that decides what an optimizer proposes next."""

    seed: int
    first_trials: int
    trials: Trials


class Files:
    """Reads and writes one optimizer's runs. It remembers what each file held, to erase no other writer's work."""

    def __init__(self) -> None:
        self._digests: dict[Path, bytes] = {}

    def load(self, file: FileName) -> Run:
        """Read what `save` wrote, in this or any earlier version."""
        run = _from_content(files.load(file, kind=KIND))
        self._digests[files.locate(file)] = _digest(run.trials)
        return run

    def save(self, file: FileName, run: Run) -> None:
        """Write a run, whole or not at all."""
        location = files.locate(file)
        digest = _digest(run.trials)
        location.parent.mkdir(parents=True, exist_ok=True)
        with SoftFileLock(location.with_name(f".{location.name}.lock"), timeout=LOCK_SECONDS):
            if location in self._digests and _stored_digest(location) not in (None, self._digests[location], digest):
                raise FileExistsError(
                    f"Another writer has changed the trials in {file} since this optimizer last read or wrote it, and "
                    "saving would erase them. Load it again and tell your new trials to that, or save to another file."
                )
            files.save(location, _to_content(run), kind=KIND)
        self._digests[location] = digest


def _to_content(run: Run) -> dict[str, Any]:
    trials = run.trials
    arguments = trials.space.arguments()
    return {
        "space": {key: arguments.get(key) for key in SPACE_KEYS},
        "goals": trials.goals.arguments(),
        "seed": run.seed,
        "first_trials": run.first_trials,
        "channel_names": trials.path_format.channel_names,
        "step_names": trials.path_format.step_names,
        **{key: torch.from_numpy(getattr(trials, key)) for key in ARRAY_KEYS},
        "cancelled_count": trials.cancelled_count,
    }


def _from_content(content: dict[str, Any]) -> Run:
    space = PathSpace(**{key: content["space"][key] for key in SPACE_KEYS})
    trials = Trials(
        space=space,
        goals=Goals(**content["goals"]),
        path_format=replace(
            space.path_format, channel_names=content["channel_names"], step_names=content["step_names"]
        ),
        cancelled_count=content["cancelled_count"],
        **{key: content[key].numpy() for key in ARRAY_KEYS},
    )
    return Run(content["seed"], content["first_trials"], trials)


def _digest(trials: Trials) -> bytes:
    digest = hashlib.sha256(f"{len(trials)} {len(trials.pending)} {trials.cancelled_count}".encode())
    for key in ARRAY_KEYS:
        digest.update(np.asarray(getattr(trials, key)).tobytes())
    return digest.digest()


def _stored_digest(location: Path) -> bytes | None:
    """None if the file is gone or damaged, and so holds nothing to lose."""
    try:
        return _digest(_from_content(files.load(location, kind=KIND)).trials)
    except (FileNotFoundError, ValueError):
        return None
