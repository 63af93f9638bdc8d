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
        "in_space": trials["allowed"],
        "was_asked": torch.zeros_like(trials["allowed"]),  # which matters only where some of the outcomes are missing
        "pending": trials["pending"],
        "pending_codes": trials["pending"].new_empty((len(trials["pending"]), 0)),
        "cancelled_count": content["cancelled"],
    }


STEPS: list[Callable[[dict[str, Any]], dict[str, Any]]] = [_from_version_1]
