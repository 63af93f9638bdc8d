"""Taking up a run from its checkpoint, and keeping its trials when it is cut short."""

import tempfile
from contextlib import suppress
from pathlib import Path

from gpsig.bo.optimizer import Optimizer
from gpsig.bo.saving import SPACE_KEYS


def resume(fresh: Optimizer, checkpoint: Path) -> Optimizer:
    """The run in `checkpoint`, which must have the options of `fresh`, or else `fresh` if there is no such file."""
    if not checkpoint.exists():
        fresh.save(checkpoint)  # a file that cannot be written is found out before the first experiment
        return fresh
    saved = Optimizer.load(checkpoint, device=fresh.device)
    saved_options = _options(saved)
    for name, wanted in _options(fresh).items():
        # Names do not change which paths a space holds, so only two that differ are a conflict.
        if name == "channel_names" and None in (saved_options[name], wanted):
            continue
        if saved_options[name] != wanted:
            raise ValueError(
                f"{checkpoint} holds a run with {name}={saved_options[name]}, but this one has {name}={wanted}. "
                f"Give the same {name} to resume it, or another checkpoint."
            )
    return saved


def rescue(optimizer: Optimizer, checkpoint: Path | None, error: BaseException) -> None:
    """Attach the optimizer to the exception that ended its run, save its trials, and note where they are."""
    # Writing to the dictionary also works for an exception that forbids new attributes, as a frozen dataclass does.
    attributes = vars(error)
    attributes["optimizer"] = optimizer
    count = len(optimizer.values)
    if count:
        outcome = _save_somewhere(optimizer, checkpoint)
        note = f"The {count} trials so far are in this exception's `optimizer`. {outcome}"
        attributes.setdefault("__notes__", []).append(note)


def _options(optimizer: Optimizer) -> dict[str, object]:
    """`steps` comes before `duration`, which follows it by default, so the first that differs is the one to blame."""
    arguments = optimizer.space.arguments()
    goals = {
        "objectives": optimizer.objectives,
        "constraints": optimizer.constraints,
        "confidence": optimizer.confidence,
    }
    return {"seed": optimizer.seed} | {name: arguments.get(name) for name in SPACE_KEYS} | goals


def _save_somewhere(optimizer: Optimizer, checkpoint: Path | None) -> str:
    """Try the checkpoint, then the temporary folder, and say what came of it.

    No failure is raised, since it would replace the exception that the caller is about to get.
    """
    complaint = ""
    if checkpoint is not None:
        try:
            optimizer.save(checkpoint)
        except Exception as failure:
            complaint = f"They could not be saved to {checkpoint}: {failure}. "
        else:
            return _how_to_resume(checkpoint)
    try:
        file = _save_in_temporary_folder(optimizer)
    except Exception as failure:
        return f"{complaint}They could not be saved in the temporary folder: {failure}. Call its `save` elsewhere."
    return complaint + _how_to_resume(file)


def _save_in_temporary_folder(optimizer: Optimizer) -> Path:
    folder = Path(tempfile.mkdtemp(prefix="gpsig-"))
    file = folder / "trials.pt"
    try:
        optimizer.save(file)
    except Exception:
        with suppress(OSError):
            folder.rmdir()
        raise
    return file


def _how_to_resume(file: Path) -> str:
    return f"To resume, pass checkpoint={str(file)!r}."
