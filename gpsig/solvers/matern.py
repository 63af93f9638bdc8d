"""Matérn covariances from the table: a Torch route for any device, and a compiled one for CPU matrices."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gpsig.solvers.table import LOWEST_NU, SMALLEST, look_up, matern_table

_MOST_DIFFERENCES = 2**24  # the most differences that the Torch route holds at once
_SERIES_NU = 0.9  # for smoother kernels 1 − k and dk/dr are both under 1e-14 below the table
_IDENTICAL = 1e-300  # a smaller squared distance counts as 0, since its gradient could overflow


def matern_values(x1: Tensor, x2: Tensor, lengthscale: Tensor, nu: Tensor, *, paired: bool) -> Tensor:
    """The Gram of float64 points `(..., n, d)` and `(..., m, d)`, or only its diagonal if `paired`.

    Distances come from direct differences: a matrix product would put identical points 1e-8 apart, where k is 0.85 at
    ν = 0.05. `lengthscale` is `(..., 1, d)` or `(..., 1, 1)`, and `nu` is `(...)`.
    """
    table = matern_table(nu).to(x1.device)
    nu = nu.to(x1.device)
    if paired:
        return _profile((x1 - x2) / lengthscale, nu[..., None], table)
    if x1.device.type == "cpu":
        from gpsig.solvers.cpu.matern import compiled_gram  # here, so that importing gpsig does not load Numba

        gram, below_table = compiled_gram(x1, x2, lengthscale, nu, table, _batch_shape(x1, x2, lengthscale, nu))
        needs_series = below_table and (nu < _SERIES_NU).any()  # which only the Torch route has
        if not needs_series:
            return gram
    return torch_gram(x1, x2, lengthscale, nu, table)


def torch_gram(x1: Tensor, x2: Tensor, lengthscale: Tensor, nu: Tensor, table: Tensor) -> Tensor:
    """The Gram in blocks of rows, each computed again for the gradient so that no `(n, m, d)` tensor is kept."""

    def block(rows: Tensor) -> Tensor:
        differences = (rows[..., :, None, :] - x2[..., None, :, :]) / lengthscale[..., None, :]
        return _profile(differences, nu[..., None, None], table)

    row_size = math.prod(_batch_shape(x1, x2, lengthscale, nu)) * math.prod(x2.shape[-2:])
    block_rows = max(1, _MOST_DIFFERENCES // max(1, row_size))
    blocks = x1.split(block_rows, dim=-2)
    if len(blocks) == 1:
        return block(x1)
    return torch.cat([checkpoint(block, rows, use_reentrant=False) for rows in blocks], dim=-2)


def _profile(differences: Tensor, nu: Tensor, table: Tensor) -> Tensor:
    s = differences.square().sum(dim=-1)
    # Below the table, 1 − k = Γ(1 − ν) / Γ(1 + ν) · (ν s / 2)ᵛ.
    in_series = (s < SMALLEST) & (s > _IDENTICAL) & (nu < _SERIES_NU)
    # Elsewhere the series gets harmless arguments, since a NaN in the unused branch would spoil the gradient.
    series_nu = nu.clamp(LOWEST_NU, _SERIES_NU)
    log_factor = (1 - series_nu).lgamma() - (1 + series_nu).lgamma()
    log_base = (series_nu / 2).log() + s.where(in_series, 1.0).log()
    log_deficit = log_factor + series_nu * log_base

    tabulated = look_up(s, nu, table)
    # Rounding can take a value just outside [0, 1]. This brings it back, and keeps its gradient.
    tabulated = tabulated + (tabulated.clamp(0, 1) - tabulated).detach()
    return torch.where(in_series, 1 - log_deficit.exp(), tabulated)


def _batch_shape(x1: Tensor, x2: Tensor, lengthscale: Tensor, nu: Tensor) -> tuple[int, ...]:
    return np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2], lengthscale.shape[:-2], nu.shape)
