"""The forms of a model's `state_dict`, which has no version number and is told by its keys and its record.

Up to 0.2.0, the default kernel was one signature kernel on every point. States from 0.1.0 also have no record, no term
for windows, and no step clock where their first channel happened to rise. Any clock of theirs stops early.
"""

import json
import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus

# The record. It is made of tensors, as hosts expect of every entry.
LAYOUT = "made_for.layout"
DATA = "made_for.data"
CLOCK_STOPS_EARLY = "made_for.clock_stops_early"
RECORD = (LAYOUT, DATA, CLOCK_STOPS_EARLY)
LENGTH = "the signature kernel's points"  # in the layout, unless it has them all

LONE_SIGNATURE = {"views": ["path"], "length": None}
# The last step of a default kernel's features, which it or its model holds. A thinning nests it one level deeper.
SCALER = re.compile(r"((kernels\.0\.)?base_kernel\.)?(features|transform)(?P<nested>\.0)?\.(?P<step>\d+)\.centre")
WINDOWS_TERM = "kernels.1.base_kernel.centre"

NOISE = "likelihood.noise_covar.raw_noise"
PRECISION_ROOT = "variational_strategy.precision_root"
SIGNAL = "output_covariance.raw_variance"
CORRELATIONS = ("output_covariance.coupling.", "likelihood.coupling.")
GPYTORCHS_FLOOR = 1e-4


class KernelForm(NamedTuple):
    """How the default kernel in a state was built."""

    options: dict[str, Any]  # those of the model's that the state fixes, by name
    step_clock: bool  # whether it adds one
    windows_term: bool  # whether it has the exact model's term for windows
    clock_stops_early: bool  # the setting of its `Features`


def kernel_form(state: Mapping[str, Tensor], kernel: str, *, has_transform: bool) -> KernelForm | None:
    """That of the default kernel whose names in a state begin with `kernel`, or None if there is none."""
    names = [name.removeprefix(kernel) for name in state]
    scalers = [(not found["nested"], int(found["step"])) for found in map(SCALER.fullmatch, names) if found]
    if not scalers:
        return None
    is_outermost, steps_before = max(scalers)  # any other is in the user's transform
    is_thinned = not is_outermost or (LAYOUT in state and LENGTH in read_layout(state[LAYOUT]))
    sums_views = any(name.endswith(".raw_effects") for name in state)
    return KernelForm(
        {} if is_thinned or sums_views else LONE_SIGNATURE,
        step_clock=steps_before > has_transform,
        windows_term=WINDOWS_TERM in names,
        clock_stops_early=bool(state.get(CLOCK_STOPS_EARLY, True)),
    )


def under(prefix: str, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The part of a state that belongs to one module, under that module's own names."""
    return {name.removeprefix(prefix): value for name, value in state.items() if name.startswith(prefix)}


def layout_entry(layout: Mapping[str, object]) -> Tensor:
    """A layout as bytes of JSON."""
    return torch.tensor(list(json.dumps(layout).encode()), dtype=torch.uint8, device="cpu")


def read_layout(entry: Tensor) -> dict[str, object]:
    """Undo `layout_entry`."""
    return json.loads(bytes(entry.byte().tolist()))


def noises_on_log_scale(state: Mapping[str, Tensor], floors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The entries to replace for noises that still have GPyTorch's default constraint, as they did up to 0.2.0.

    `floors` are the model's own, of each noise that it learns on a log scale, by that one's name in the likelihood.
    """
    entries = {}
    for name, floor in floors.items():
        raw = f"likelihood.{name}"
        bound = f"{raw}_constraint.lower_bound"
        if bound in state and _is_gpytorchs(state[bound]) and not _is_gpytorchs(floor):
            entries[raw] = (softplus(state[raw]) + state[bound] - floor.to(state[raw])).log()
            entries[bound] = floor.clone()
    return entries


def _is_gpytorchs(floor: Tensor) -> bool:
    return floor.numel() == 1 and math.isclose(floor, GPYTORCHS_FLOOR, rel_tol=1e-6)


def separated_outputs(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The entries to add or replace, if the default likelihood's several outputs still share a signal and a noise.

    With them, each output has its own copy of those and no correlation, which gives the same predictions.
    """
    noise = state.get(NOISE)
    scale = state.get("target_scale")
    if noise is None or scale is None or len(noise) != 1 or len(scale) == 1 or SIGNAL in state:
        return {}
    outputs = len(scale)
    entries = {NOISE: noise.repeat(outputs), SIGNAL: torch.zeros_like(scale)}
    for correlation in CORRELATIONS:
        entries[correlation + "raw_entries"] = scale.new_zeros(outputs * (outputs - 1) // 2)
        entries[correlation + "log_diagonal"] = torch.zeros_like(scale)
    if PRECISION_ROOT in state:
        entries[PRECISION_ROOT] = state[PRECISION_ROOT].repeat(outputs, 1, 1)
    return entries
