"""What is left to choose once a batch is half run, or some of its settings are fixed."""

import numpy as np
from numpy.typing import NDArray

from gpsig.bo import faults
from gpsig.bo.limits import TOLERANCE
from gpsig.bo.trials import Trials
from gpsig.data.records import RecordsLike
from gpsig.data.typing import Numbers


def read_what_is_fixed(trials: Trials, prefix: Numbers | None, settings: RecordsLike | None) -> tuple[NDArray, NDArray]:
    """The `(known steps, channels)` start of the path, and the settings' codes, with NaN for each free one."""
    space = trials.space
    start = trials.path_format.read_start([] if prefix is None else prefix)
    (fixed,) = space.setting_codes.read(settings, 1, allow_missing=True)
    breach = space.setting_codes.breach(fixed)
    if breach is not None:
        raise ValueError(f"No plan of the space has these settings: {breach}.")
    left_out = [name for name, code in zip(space.settings, fixed, strict=True) if np.isnan(code)]
    if len(start) and left_out:
        raise ValueError(
            f"A running batch's settings cannot be chosen anew. Say what {left_out} it is running with, as in "
            "settings=plan.settings."
        )
    conflict = faults.conflict(space.limits.after(start), trials.path_format.channel_names, tolerance=TOLERANCE)
    if conflict is not None:
        raise ValueError(
            "No path can go on from this prefix. With what is left of the budgets, and with the next step's bounds "
            f"narrowed by any rate or direction: {conflict}."
        )
    return start, fixed
