"""Earlier forms of a model's `state_dict`, which has no version number and is told by its keys."""

import torch
from torch import Tensor

NOISE = "likelihood.noise_covar.raw_noise"
PRECISION_ROOT = "variational_strategy.precision_root"
SIGNAL = "output_covariance.raw_variance"
CORRELATIONS = ("output_covariance.coupling.", "likelihood.coupling.")


def separated_outputs(state: dict[str, Tensor], prefix: str = "") -> dict[str, Tensor]:
    """The entries to add or replace, if the default likelihood's several outputs still share a signal and a noise.

    With them, each output has its own copy of those and no correlation, which gives the same predictions.
    """
    noise = state.get(prefix + NOISE)
    scale = state.get(prefix + "target_scale")
    if noise is None or scale is None or len(noise) != 1 or len(scale) == 1 or prefix + SIGNAL in state:
        return {}
    outputs = len(scale)
    entries = {NOISE: noise.repeat(outputs), SIGNAL: torch.zeros_like(scale)}
    for correlation in CORRELATIONS:
        entries[correlation + "raw_entries"] = scale.new_zeros(outputs * (outputs - 1) // 2)
        entries[correlation + "log_diagonal"] = torch.zeros_like(scale)
    if prefix + PRECISION_ROOT in state:
        entries[PRECISION_ROOT] = state[prefix + PRECISION_ROOT].repeat(outputs, 1, 1)
    return {prefix + name: value for name, value in entries.items()}
