"""Earlier versions of the optimizer format."""

from collections.abc import Callable
from typing import Any

import torch


def _from_version_1(content: dict[str, Any]) -> dict[str, Any]:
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


def _from_version_2(content: dict[str, Any]) -> dict[str, Any]:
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


STEPS: list[Callable[[dict[str, Any]], dict[str, Any]]] = [_from_version_1, _from_version_2]
