"""The whole optimisation in one call, which resumes from a checkpoint and keeps its trials when it is cut short."""

from __future__ import annotations

import tempfile
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeAlias

import torch
from tqdm.auto import tqdm

from gpsig.bo.goals import Constraints, Goals, Objectives
from gpsig.bo.optimizer import Optimizer
from gpsig.bo.plans import Plan
from gpsig.bo.problem import Problem
from gpsig.bo.saving import SPACE_KEYS
from gpsig.bo.space import PathSpace
from gpsig.bo.tables import refuse_unknown
from gpsig.data.typing import Numbers
from gpsig.runtime.options import check_integer
from gpsig.storage.files import FileName, locate

Experiment: TypeAlias = Callable[..., Numbers | Mapping[str, Numbers | None] | None]


def maximize(
    f: Experiment,
    space: PathSpace,
    evaluations: int = 60,
    seed: int = 0,
    *,
    objectives: Objectives = None,
    constraints: Constraints = None,
    confidence: float | None = None,
    checkpoint: FileName | None = None,
    device: str | torch.device = "cpu",
    verbose: bool = True,
) -> Optimizer:
    """Find the plan of `space` at which `f` is highest, by asking and telling an `Optimizer`.

    If `f` raises, you interrupt, or the checkpoint cannot be written, the exception goes on. The trials so far are in
    its `optimizer` attribute, and in a file that a note on it names: `checkpoint` if that can be written, or else a
    new one in the temporary folder.

    Args:
        f: Takes a `(steps, channels)` array and returns a number, or NaN or `None` if the trial failed. With
            settings it is called as `f(path, **settings)`. With named outcomes it returns a dict.
        space: The allowed paths and settings.
        evaluations: The number of trials, counting those already in `checkpoint`.
        seed: Fixes every random choice.
        objectives: As in `Optimizer`. A `Problem` has its own by default.
        constraints: Likewise.
        confidence: As in `Optimizer`.
        checkpoint: A file that is written after each trial. If it exists, the run resumes from it. `~` is the home
            folder.
        device: As in `Optimizer`.
        verbose: Whether to show a progress bar.

    Returns:
        The optimizer, with `best_value`, `best_path`, `best_settings` and `pareto`. It can be asked for more.

    Raises:
        ValueError: If `checkpoint` holds a run with another seed, space or goals, or if `f` returns an outcome that
            was not named. The message says which.

    Examples:
        >>> from gpsig.bo import PathSpace, maximize
        >>> def culture(path, inoculum):
        ...     return {"titre": inoculum * path.sum(), "impurity": path.max()}
        >>> space = PathSpace([(0, 1)], steps=6, settings={"inoculum": (0.2, 1)})
        >>> result = maximize(culture, space, 8, objectives="titre", constraints={"impurity": (0, 0.9)}, verbose=False)
        >>> print(result.best_path.max() <= 0.9, list(result.best_settings))
        True ['inoculum']
    """
    if not callable(f):
        raise TypeError(f"f must be a function of one (steps, channels) array, got {f!r}.")
    evaluations = check_integer("evaluations", evaluations, least=1)
    if isinstance(f, Problem) and f.objectives is not None:
        objectives, constraints = _goals_for(f, objectives, constraints)
    optimizer = Optimizer(
        space, objectives=objectives, constraints=constraints, confidence=confidence, seed=seed, device=device
    )
    # The file is located once, since `f` may change the working folder.
    file = None if checkpoint is None else locate(checkpoint)
    if file is not None:
        optimizer = _resume(optimizer, file)
    try:
        _run_trials(f, optimizer, evaluations, file, verbose)
    except BaseException as error:
        _rescue(optimizer, file, error)
        raise
    if optimizer.constraints and not optimizer.feasible.any():
        warnings.warn(
            f"None of the {len(optimizer.feasible)} trials meets the limits. `to_frame` lists them.", stacklevel=2
        )
    return optimizer


def _goals_for(problem: Problem, objectives: Objectives, constraints: Constraints) -> tuple[Objectives, Constraints]:
    """A problem's outcomes are known before any trial. Those that other goals leave out are only recorded."""
    goals = Goals(
        problem.objectives if objectives is None else objectives,
        problem.constraints if constraints is None else constraints,
    )
    names = Goals(problem.objectives, problem.constraints).names
    refuse_unknown(goals.names, names, "outcome")
    return goals.objectives, goals.constraints | {name: (None, None) for name in names if name not in goals.names}


def _run_trials(f: Experiment, optimizer: Optimizer, evaluations: int, file: Path | None, verbose: bool) -> None:
    finished = len(optimizer.values)
    with tqdm(total=max(evaluations, finished), initial=finished, unit="trial", disable=not verbose) as bar:
        for _ in range(finished, evaluations):
            # A trial that was cut short is still pending, and comes first.
            pending = optimizer.pending
            plan: Any = pending[0] if len(pending) else optimizer.ask()
            path, settings = plan if isinstance(plan, Plan) else (plan, {})
            result = f(path.copy(), **settings)
            try:
                optimizer.tell(plan, result, trial=optimizer.pending_numbers[0])
            except ValueError as error:
                error.add_note(f"f returned {result!r}. That trial is still pending.")
                raise
            if file is not None:
                optimizer.save(file)
            bar.set_postfix(_progress(optimizer), refresh=False)
            bar.update()


def _progress(optimizer: Optimizer) -> dict[str, str]:
    if len(optimizer.objectives or []) > 1:
        return {"pareto": str(len(optimizer.pareto))}
    return {"best": f"{optimizer.best_value:.6g}" if optimizer.feasible.any() else "none yet"}


def _resume(fresh: Optimizer, checkpoint: Path) -> Optimizer:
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


def _options(optimizer: Optimizer) -> dict[str, object]:
    """`steps` comes before `duration`, which follows it by default, so the first that differs is the one to blame."""
    arguments = optimizer.space.arguments()
    goals = {name: getattr(optimizer, name) for name in ("objectives", "constraints", "confidence")}
    return {"seed": optimizer.seed} | {name: arguments.get(name) for name in SPACE_KEYS} | goals


def _rescue(optimizer: Optimizer, checkpoint: Path | None, error: BaseException) -> None:
    """Attach the optimizer to the exception that ended its run, save its trials, and note where they are."""
    # Writing to the dictionary also works for an exception that forbids new attributes, as a frozen dataclass does.
    attributes = vars(error)
    attributes["optimizer"] = optimizer
    count = len(optimizer.values)
    if count:
        outcome = _save_somewhere(optimizer, checkpoint)
        note = f"The {count} trials so far are in this exception's `optimizer`. {outcome}"
        attributes.setdefault("__notes__", []).append(note)


def _save_somewhere(optimizer: Optimizer, checkpoint: Path | None) -> str:
    """Try the checkpoint, then the temporary folder, and say what came of it. To raise would hide the run's error."""
    complaint = ""
    if checkpoint is not None:
        try:
            optimizer.save(checkpoint)
            return f"To resume, pass checkpoint={str(checkpoint)!r}."
        except Exception as failure:
            complaint = f"They could not be saved to {checkpoint}: {failure}. "
    file = None
    try:
        file = Path(tempfile.mkdtemp(prefix="gpsig-"), "trials.pt")
        optimizer.save(file)
        return f"{complaint}To resume, pass checkpoint={str(file)!r}."
    except Exception as failure:
        if file is not None:
            with suppress(OSError):
                file.parent.rmdir()
        return f"{complaint}They could not be saved in the temporary folder: {failure}. Call its `save` elsewhere."
