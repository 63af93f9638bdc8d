"""Every stored format, with the steps that bring its earlier versions up to date.

To change a format, append to its list in `MIGRATIONS` a function from the last version's content to the new one's. That
raises the version. A migration works on plain content and imports nothing from the layers above, so that it stays right
as they change.
"""

import math
from collections.abc import Callable

import torch

from gpsig.storage.migrations import estimator
from gpsig.storage.migrations.estimator import Content
from gpsig.storage.migrations.state import LONE_SIGNATURE, NOISE, SIGNAL, separated_outputs

EXACT_INTEGERS = 2**53  # in float64, in which the first checkpoints held the seed; a larger one stays a float
DEFAULT_LEAST_NOISE = 1e-6


def _checkpoint_from_1(content: Content) -> Content:
    """Version 1 held its settings and Adam's moments by position. Settings that it did not record stay absent."""
    outline = content["outline"]
    learned = outline["learned"]
    num_paths, seed, batch_size, path_absolute_sum, target_checksum = content["data"].tolist()
    # Streamed batches were marked by zeros in place of the data's sums, and an unknown batch size by another.
    on_own_paths = path_absolute_sum != 0 or target_checksum != 0
    _, inducing = outline["shapes"]["variational_strategy.mean"]
    progress = content["progress"]
    settings = {
        "batches": "not given" if on_own_paths else "given",
        "classes": outline["classes"],
        "target_checksum": target_checksum if on_own_paths else None,
        "inducing": inducing,
        "learn_inducing": "variational_strategy.raw_inducing_points" in learned,
        "seed": int(seed) if seed < EXACT_INTEGERS else seed,
        "batch_size": int(batch_size) or None,
        "num_paths": int(num_paths),
        "epochs": progress["epoch"] + (progress["step"] > 0),  # those begun, which is the least that was asked for
        "shapes": outline["shapes"],
        "learned": learned,
    }
    # This sum was taken in the model's own dtype, and only float64 gave it enough digits to compare.
    if content["model"]["target_scale"].dtype == torch.float64:
        settings["path_absolute_sum"] = path_absolute_sum if on_own_paths else None
    return {
        "settings": settings,
        "model": content["model"],
        "adam": {learned[position]: moments for position, moments in content["adam"]["state"].items()},
        "progress": {
            "epoch": progress["epoch"],
            "steps_in_epoch": progress["step"],
            "steps": progress["steps"],
            "paths": progress["paths"],
            "shuffle_state": progress["shuffle_state"],
        },
    }


def _checkpoint_from_2(content: Content) -> Content:
    """Up to version 2, the default likelihood's several outputs shared a signal and a noise."""
    entries = separated_outputs(content["model"])
    if not entries or not _has_default_likelihood(content):
        return content
    settings = content["settings"]
    shapes = settings["shapes"] | {name: list(value.shape) for name, value in entries.items()}
    learned = [*settings["learned"], SIGNAL, "likelihood.coupling.raw_entries"]
    adam = dict(content["adam"])
    if NOISE in adam:
        # The shared noise's gradient was the sum of the outputs' own.
        outputs = len(entries[NOISE])
        adam[NOISE] = adam[NOISE] | {
            "exp_avg": adam[NOISE]["exp_avg"].repeat(outputs) / outputs,
            "exp_avg_sq": adam[NOISE]["exp_avg_sq"].repeat(outputs) / outputs**2,
        }
    return content | {
        "settings": settings | {"shapes": shapes, "learned": learned},
        "model": content["model"] | entries,
        "adam": adam,
    }


def _has_default_likelihood(content: Content) -> bool:
    if "likelihood" in content["settings"]:
        return content["settings"]["likelihood"] == "gaussian"
    # Version 1 did not record it. Only the default has the targets' own scales, this floor and a prior.
    state = content["model"]
    floor = state.get(NOISE + "_constraint.lower_bound")
    has_floor = floor is not None and math.isclose(floor, DEFAULT_LEAST_NOISE, rel_tol=1e-6)
    has_prior = any(name.startswith("likelihood.noise_covar.noise_prior.") for name in state)
    return has_floor and has_prior and torch.equal(state["likelihood.scale"], state["target_scale"])


def _checkpoint_from_3(content: Content) -> Content:
    """Up to version 3, the default kernel was one signature kernel. `views` and `length` stay absent, to show that."""
    return content


def _model_from_1(content: Content) -> Content:
    """In version 1, the default kernel was one signature kernel on every point, and every gap was filled."""
    return content | {
        "options": content["options"] | LONE_SIGNATURE,
        "format": content["format"] | {"keeps_gaps": False},
    }


def _optimizer_from_1(content: Content) -> Content:
    """Version 1 left out the limits that a space lacked. It had one outcome, no settings and no names of columns."""
    no_limits = dict.fromkeys(
        ("total", "min_total", "rate", "start", "end", "shared_total", "monotone", "resolution", "settings")
    )
    settings = content["settings"]
    trials = content["trials"]
    return {
        "space": no_limits | {"channel_names": None} | content["space"],
        "goals": {"objectives": None, "constraints": {}},
        "seed": settings["seed"],
        "first_trials": settings["first_trials"],
        "channel_names": None,
        "step_names": None,
        "paths": trials["paths"],
        "codes": trials["paths"].new_empty((len(trials["paths"]), 0)),
        "results": trials["values"][:, None],
        "pending": trials["pending"],
        "pending_codes": trials["pending"].new_empty((len(trials["pending"]), 0)),
        "cancelled_count": content["cancelled"],
    }


def _optimizer_from_2(content: Content) -> Content:
    """Version 2 kept pending proposals apart, and had no rounds. Finished trials keep their positions as numbers."""
    results = content["results"]
    waiting = len(content["pending"])
    count = len(results) + waiting
    return {
        **{key: content[key] for key in ("goals", "seed", "first_trials", "channel_names", "step_names")},
        "space": content["space"] | {"changes": None},
        "confidence": None,
        "note_names": [],
        "next_number": count + content["cancelled_count"],
        "removed": [],
        "numbers": list(range(count)),
        "statuses": ["failed" if own.isnan().all() else "done" for own in results] + ["pending"] * waiting,
        "paths": torch.cat([content["paths"], content["pending"]]),
        "codes": torch.cat([content["codes"], content["pending_codes"]]),
        "results": torch.cat([results, results.new_full((waiting, results.shape[1]), torch.nan)]),
        "rounds": [None] * count,
        "notes": [[]] * count,
    }


MIGRATIONS: dict[str, list[Callable[[Content], Content]]] = {
    "checkpoint": [_checkpoint_from_1, _checkpoint_from_2, _checkpoint_from_3],
    "classifier": [estimator.from_version_1, estimator.from_version_2],
    "exact model": [_model_from_1],
    "optimizer": [_optimizer_from_1, _optimizer_from_2],
    "regressor": [estimator.from_version_1, estimator.from_version_2],
    "running model": [],
    "variational model": [_model_from_1],
}


def current_version(kind: str) -> int:
    """The version in which files of this kind are written."""
    return 1 + len(MIGRATIONS[kind])
