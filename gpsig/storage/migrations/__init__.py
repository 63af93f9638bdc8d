"""Every stored format, with the steps that bring its earlier versions up to date.

To change a format, append to its list in `MIGRATIONS` a function from the last version's content to the new one's. That
raises the version. A migration works on plain content and imports nothing from the layers above, so that it stays right
as they change.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from gpsig.storage.migrations.state import LONE_SIGNATURE, NOISE, SIGNAL, separated_outputs

EXACT_INTEGERS = 2**53  # in float64, in which the first checkpoints held the seed; a larger one stays a float
DEFAULT_LEAST_NOISE = 1e-6

Content: TypeAlias = dict[str, Any]


# Checkpoints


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


# Models and optimizers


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


# Estimators


def _estimator_from_1(content: Content) -> Content:
    """What is kept of version 1 is all that a new fit needs."""
    options = content["options"]
    description = options["static_kernel"]
    if isinstance(description, dict) and len(description["values"]) < _count_parameters(description):
        # One kernel served in several terms, and the file does not say in which. The user has to pass it again.
        options = options | {"static_kernel": "custom"}
    fitted = content["fitted"]
    schema = _schema(content["reader"], content["longest"])
    return {
        "options": options,
        "reader": {"schema": schema, "static": [], "covariates": None},
        "labels": _labels(content["outputs"]),
        "data": _data(fitted, content["reader"], content["outputs"]),
        "only_inducing": not fitted["exact"],
        "seed": 0 if options["random_state"] is None else None,  # so that it loads alike every time
    }


def _count_parameters(description: Content) -> int:
    """Those of a described static kernel, if no two of its terms share any."""
    if not description["children"]:
        return len(description["values"])
    own = 1 if description["name"] == "scale" else 0
    return own + sum(map(_count_parameters, description["children"]))


def _schema(reader: Content, longest: int) -> Content:
    timed = reader["step"] is not None
    time_channels = 1 if timed else 0
    return {
        "channels": len(reader["scale"]) + time_channels,
        "longest": longest,
        "column_names": reader["columns"],
        "step_names": None,
        "dated": reader.get("dated", False) if timed else None,  # the earliest files do not say
        "time_channel": reader["time_channel"],
        "channels_first": reader["channels_first"],
        "packed": False,
    }


def _data(fitted: Content, reader: Content, outputs: Content) -> Content:
    """The training paths and their targets, back in their own units."""
    padded = fitted["series"]["values"]
    lengths = fitted["series"]["lengths"]
    steps = torch.arange(padded.shape[1]).expand(len(lengths), -1)
    is_own_point = steps < lengths[:, None]
    # The series lacked the channels that never varied.
    varied = reader["scale"] > 0
    points = reader["centre"].repeat(int(lengths.sum()), 1)
    if varied.any():
        points[:, varied] += padded[is_own_point] * reader["scale"][varied]
    timed = reader["step"] is not None
    if timed:
        points = torch.cat([reader["step"] * steps[is_own_point, None].double(), points], dim=1)
    columns = fitted["columns"]
    return {
        "points": points,
        "lengths": lengths,
        "timed": timed,
        "targets": columns.argmax(1) if "classes" in outputs else outputs["centre"] + outputs["scale"] * columns,
        "weights": columns.new_ones(len(lengths)),
        "covariates": columns.new_zeros(len(lengths), 0),
        "groups": None,
    }


def _labels(outputs: Content) -> Content:
    """Classes were a list, with dates as whole ticks, and the name of a dtype."""
    if "classes" not in outputs:
        return {"shape": tuple(outputs["centre"].shape), "names": None}
    name = outputs["classes"]["dtype"]
    # NumPy does not read back the name that it gives to text of varying width.
    dtype = np.dtypes.StringDType() if name.startswith(("StringDType", "|T")) else name
    classes = np.fromiter(outputs["classes"]["values"], dtype=object).astype(dtype)
    return {"classes": classes, "is_learned": torch.ones(len(classes), dtype=torch.bool)}


def _estimator_from_2(content: Content) -> Content:
    """Up to version 2 the estimators had a kernel of their own. They are fitted again, and say so."""
    options = content["options"]
    if isinstance(options["static_kernel"], dict):
        options = options | {"static_kernel": with_recipe(options["static_kernel"])}
    paths = len(content["data"]["lengths"])
    if content.get("only_inducing", False):
        held = f"the {paths:,} inducing paths that it holds. It held no others, so fit it to all your paths if you can"
    else:
        held = f"its {paths:,} training paths. Save it again to spare that work"
    notice = (
        "was written by a gpsig that computed other views, and will now predict somewhat differently. "
        f"It is being fitted again to {held}."
    )
    kept = {name: content[name] for name in ("reader", "labels", "data", "seed")}
    return kept | {"options": options, "learned": None, "notice": notice}


def with_recipe(description: Content) -> Content:
    """What `recipes.store_kernel` gives, from a kernel's "name", "children", "options" and "values"."""
    numbers = itertools.count()

    def recipe_of(node: Content) -> Content:
        children = [recipe_of(child) for child in node["children"]]
        is_scale = node["name"] == "scale"
        return {
            "number": next(numbers),
            "name": node["name"],
            "members": [] if is_scale else children,
            "keywords": {"base_kernel": children[0]} if is_scale else node["options"],
            "attributes": {"active_dims": None} if children else {},
        }

    return {"recipe": recipe_of(description), "values": description["values"]}


MIGRATIONS: dict[str, list[Callable[[Content], Content]]] = {
    "checkpoint": [_checkpoint_from_1, _checkpoint_from_2, _checkpoint_from_3],
    "classifier": [_estimator_from_1, _estimator_from_2],
    "exact model": [_model_from_1],
    "optimizer": [_optimizer_from_1, _optimizer_from_2],
    "regressor": [_estimator_from_1, _estimator_from_2],
    "running model": [],
    "variational model": [_model_from_1],
}


def current_version(kind: str) -> int:
    """The version in which files of this kind are written."""
    return 1 + len(MIGRATIONS[kind])
