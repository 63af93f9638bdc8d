"""Every stored format, with the steps that bring its earlier versions up to date.

To change a format, append to its `STEPS` a function from the last version's content to the new one's. That raises the
version. A migration works on plain content and imports nothing from the layers above, so that it stays right as
they change.
"""

from collections.abc import Callable
from typing import Any

from gpsig.storage.migrations import checkpoint, estimator, model, optimizer

MIGRATIONS: dict[str, list[Callable[[dict[str, Any]], dict[str, Any]]]] = {
    "checkpoint": checkpoint.STEPS,
    "classifier": estimator.STEPS,
    "exact model": model.STEPS,
    "optimizer": optimizer.STEPS,
    "regressor": estimator.STEPS,
    "running model": [],
    "variational model": model.STEPS,
}


def current_version(kind: str) -> int:
    """The version in which files of this kind are written."""
    return 1 + len(MIGRATIONS[kind])
