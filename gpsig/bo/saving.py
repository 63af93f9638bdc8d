"""The optimizer's file. `gpsig.storage.migrations.optimizer` brings earlier versions to the keys named here."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from gpsig.bo.goals import Goals
from gpsig.bo.space import PathSpace
from gpsig.bo.trials import PENDING, Entry, Trials
from gpsig.storage import files
from gpsig.storage.files import FileName

KIND = "optimizer"
SPACE_KEYS = (
    *("steps", "bounds", "duration", "total", "min_total", "rate", "start", "end"),
    *("shared_total", "monotone", "resolution", "changes", "settings", "channel_names"),
)
OPTION_KEYS = ("seed", "first_trials", "confidence")  # with the trials, they decide what an optimizer proposes
LOCK_SECONDS = 30  # to wait for another writer, whose turn takes a few milliseconds


class Files:
    """Reads and writes one optimizer's files. It remembers what each held, to erase no unread trial."""

    def __init__(self) -> None:
        self._held: dict[Path, Mapping[int, Entry]] = {}

    def load(self, file: FileName) -> tuple[dict[str, Any], Trials]:
        content = files.load(file, kind=KIND)
        trials = _from_content(content)
        self._held[files.locate(file)] = trials.entries
        return {key: content[key] for key in OPTION_KEYS}, trials

    def save(self, file: FileName, options: dict[str, Any], trials: Trials) -> None:
        location = files.locate(file)
        location.parent.mkdir(parents=True, exist_ok=True)
        with _locked(location):
            self._refuse_unread(location, trials.entries)
            files.save(location, _to_content(options, trials), kind=KIND)
        self._held[location] = trials.entries

    def _refuse_unread(self, location: Path, entries: Mapping[int, Entry]) -> None:
        if not location.exists() or location.stat().st_size == 0:
            return
        try:
            stored = _from_content(files.load(location, kind=KIND))
        except ValueError as error:
            raise FileExistsError(f"{error} Saving would replace it, so save to another file, or delete it.") from None
        held = self._held.get(location, {})
        unread = [
            number
            for number, entry in stored.entries.items()
            if not (_covers(entries.get(number), entry) or _covers(held.get(number), entry))
        ]
        unread += sorted(stored.removed & entries.keys())
        if unread:
            raise FileExistsError(
                f"Another writer has left {len(unread)} trials or results in {location} that this optimizer has not "
                f"read, such as trial {unread[0]}, and saving would erase them. Go on from Optimizer.load of that "
                "file, and tell your new trials to that. To start afresh, save to another file, or delete it."
            )


@contextmanager
def _locked(location: Path) -> Iterator[None]:
    """The system releases this lock if its holder is killed."""
    lock_file = location.with_name(f".{location.name}.lock")
    with FileLock(lock_file, timeout=LOCK_SECONDS):
        try:
            yield
        finally:
            # A writer that was waiting sees that the file is gone, and makes another. Windows deletes it on release.
            with suppress(PermissionError):
                lock_file.unlink()


def _covers(entry: Entry | None, stored: Entry) -> bool:
    """Whether an entry holds all that a stored one does."""
    if entry is None or stored.status not in (PENDING, entry.status) or stored.round not in (None, entry.round):
        return False
    has_plan = np.array_equal(entry.path, stored.path) and np.array_equal(entry.codes, stored.codes)
    has_results = ((entry.results == stored.results) | np.isnan(stored.results)).all()
    return has_plan and bool(has_results) and stored.notes.items() <= entry.notes.items()


def _to_content(options: dict[str, Any], trials: Trials) -> dict[str, Any]:
    arguments = trials.space.arguments()
    entries = trials.entries.values()
    return {
        "space": {key: arguments.get(key) for key in SPACE_KEYS},
        "goals": trials.goals.arguments(),
        **options,
        "note_names": trials.note_names,
        "channel_names": trials.path_format.channel_names,
        "step_names": trials.path_format.step_names,
        "next_number": trials.next_number,
        "removed": sorted(trials.removed),
        "numbers": trials.numbers.tolist(),
        "statuses": [entry.status for entry in entries],
        **{key: torch.from_numpy(getattr(trials, key)) for key in ("paths", "codes", "results")},
        "rounds": [entry.round for entry in entries],
        "notes": [list(entry.notes.items()) for entry in entries],
    }


def _from_content(content: dict[str, Any]) -> Trials:
    space = PathSpace(**{key: content["space"][key] for key in SPACE_KEYS})
    path_format = replace(space.path_format, channel_names=content["channel_names"], step_names=content["step_names"])
    empty = Trials(space, Goals(**content["goals"]), content["note_names"], path_format)
    empty = replace(empty, next_number=content["next_number"], removed=frozenset(content["removed"]))
    arrays = (content[key].numpy() for key in ("paths", "codes", "results"))
    notes = map(dict, content["notes"])
    return empty.with_entries(map(Entry, content["numbers"], content["statuses"], *arrays, content["rounds"], notes))
