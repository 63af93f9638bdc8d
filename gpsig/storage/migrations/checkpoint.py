"""Earlier versions of the checkpoint format."""

import math
from collections.abc import Callable
from typing import Any

import torch

from gpsig.storage.migrations.state import NOISE, SIGNAL, separated_outputs

EXACT_INTEGERS = 2**53  # in float64, in which version 1 held the seed; a larger one stays a float, to show that
DEFAULT_LEAST_NOISE = 1e-6


def _name_everything(content: dict[str, Any]) -> dict[str, Any]:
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


def _separate_outputs(content: dict[str, Any]) -> dict[str, Any]:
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


def _before_views(content: dict[str, Any]) -> dict[str, Any]:
    """Up to version 3, the default kernel was one signature kernel. `views` and `length` stay absent, to show that."""
    return content


def _has_default_likelihood(content: dict[str, Any]) -> bool:
    if "likelihood" in content["settings"]:
        return content["settings"]["likelihood"] == "gaussian"
    # Version 1 did not record it. Only the default has the targets' own scales, this floor and a prior.
    state = content["model"]
    floor = state.get(NOISE + "_constraint.lower_bound")
    has_floor = floor is not None and math.isclose(floor, DEFAULT_LEAST_NOISE, rel_tol=1e-6)
    has_prior = any(name.startswith("likelihood.noise_covar.noise_prior.") for name in state)
    return has_floor and has_prior and torch.equal(state["likelihood.scale"], state["target_scale"])


STEPS: list[Callable[[dict[str, Any]], dict[str, Any]]] = [_name_everything, _separate_outputs, _before_views]
