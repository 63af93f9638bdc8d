"""The table of the Matérn profile of any smoothness: its layout, its look-up in Torch, and how it is built.

A table has three planes: k, s dk/ds and dk/dν, as functions of the squared distance s in lengthscales. Each octave of s
is cut into equal pieces, so a float's leading bits name its piece and no logarithm is needed. A piece holds monomial
coefficients, lowest first, in the position u in [-1/2, 1/2).

With eᵗ drawn from a Gamma distribution of shape ν and mean 1,

    k(s) = E[exp(−x)],    s dk/ds = E[−x exp(−x)],    dk/dν = E[score(t) exp(−x)],    x = s e⁻ᵗ / 2,

where the score is the derivative in ν of t's log density. The trapezoid rule in t gives all three to rounding, with no
Bessel function, once its step is under min(0.22, 0.45 / √ν).
"""

import math
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from gpsig.runtime.autograd import first_order_only

PLANES = 3
VALUE_PLANE = 0  # k
SLOPE_PLANE = 1  # s dk/ds
SHAPE_PLANE = 2  # dk/dshape

FIRST_OCTAVE = -128
OCTAVES = 152
PIECE_BITS = 3  # the leading bits of a float's fraction, which name its piece within its octave
OCTAVE_PIECES = 2**PIECE_BITS
PIECES = OCTAVES * OCTAVE_PIECES
TERMS = 8  # of each piece's polynomial

SMALLEST = 2.0**FIRST_OCTAVE
LARGEST = 2.0 ** (FIRST_OCTAVE + OCTAVES) * (1 - 2.0**-20)  # inside the last piece, in float32 too

LOWEST_NU = 1e-30  # below it k is 0, to rounding
RBF_NU = 1e30  # above it k is the RBF kernel, to rounding
_SMOOTH_NU = 5.0  # the lattice below is fine enough up to here
_OCTAVE_NODES = 4
_LATTICE_STEP = math.log(2) / _OCTAVE_NODES
# exp(−x) is nothing beyond x = 2**6, and at the lowest s the density of t has ended by x = 2**-181.
_LATTICE = range(-6 * _OCTAVE_NODES, (53 - FIRST_OCTAVE) * _OCTAVE_NODES)
# Above _SMOOTH_NU: the step in t, in units of 1 / √ν, and the nodes that cover the density of t.
_SMOOTH_STEP = 0.42
_SMOOTH_NODES = range(-58, 22)
_UNDERFLOW = -300.0  # a floor on exponents that keeps products clear of slow subnormal numbers


def look_up(s: Tensor, shape: Tensor, table: Tensor, choice: Tensor | None = None) -> Tensor:
    """The profile at squared distances `s`, differentiable in them and in the `shape` that `table` was built for.

    `shape` broadcasts against `s`. `table` is `(*shape.shape, PLANES, PIECES, TERMS)`, or a stack of tables of which
    `choice` names one for each element of `shape`. Below the table the profile is exactly 1.
    """
    if choice is None:
        choice = torch.arange(shape.numel(), device=s.device).view(shape.shape)
    return _LookUp.apply(*torch.broadcast_tensors(s, shape), table.reshape(-1, TERMS), choice)


def _read(s: Tensor, rows: Tensor, choice: Tensor, plane: int) -> Tensor:
    mantissa, exponent = torch.frexp(s.double().clamp(SMALLEST, LARGEST))  # the mantissa is in [1/2, 1)
    octave = exponent - 1 - FIRST_OCTAVE
    position = (2 * mantissa - 1) * OCTAVE_PIECES  # within the octave, in pieces
    piece = (octave * OCTAVE_PIECES + position.long()).clamp(0, PIECES - 1)  # even a NaN stays in the table
    row = piece + (PLANES * choice + plane) * PIECES
    u = position.frac() - 0.5
    total = rows[:, -1][row]
    for term in range(TERMS - 2, -1, -1):
        total = torch.addcmul(rows[:, term][row], total, u)
    return total.to(s.dtype)


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, s: Tensor, shape: Tensor, rows: Tensor, choice: Tensor) -> Tensor:
        ctx.save_for_backward(s, rows, choice)
        return _read(s, rows, choice, VALUE_PLANE).masked_fill(s < SMALLEST, 1)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        s, rows, choice = ctx.saved_tensors
        gradient = gradient.masked_fill(s < SMALLEST, 0)
        d_s = None
        d_shape = None
        if ctx.needs_input_grad[0]:
            d_s = gradient * _read(s, rows, choice, SLOPE_PLANE) / s.clamp_min(SMALLEST)
        if ctx.needs_input_grad[1]:
            d_shape = gradient * _read(s, rows, choice, SHAPE_PLANE)
        return d_s, d_shape, None, None


@torch.inference_mode(False)
@torch.no_grad()
def matern_table(nu: Tensor) -> Tensor:
    """Tabulate k, s dk/ds and dk/dν for positive smoothnesses.

    The float64 coefficients are `(*nu.shape, PLANES, PIECES, TERMS)`, on the device of `nu`, with no autograd graph.
    """
    flat = nu.detach().double().flatten().clamp(LOWEST_NU, RBF_NU)
    if nu.device.type == "cpu":
        tables = [_cached_table(each) for each in flat.tolist()]
    else:  # build both, because choosing would wait for the device
        tables = [torch.where(each > _SMOOTH_NU, _smooth_table(each), _rough_table(each)) for each in flat]
    return torch.stack(tables).reshape(*nu.shape, PLANES, PIECES, TERMS)


@lru_cache(maxsize=64)
def _cached_table(nu: float) -> Tensor:
    build = _smooth_table if nu > _SMOOTH_NU else _rough_table
    return build(torch.tensor(nu, dtype=torch.float64, device="cpu"))


def _rough_table(nu: Tensor) -> Tensor:
    """The density of t is wide. Doubling s only shifts a lattice in t, so all octaves have the same integrands."""
    t, decay, slope = _lattice(nu.device)
    log_density = nu * (t - t.exp() + nu.log()) - nu.lgamma()
    weight = torch.where(log_density < _UNDERFLOW, 0.0, _LATTICE_STEP * log_density.exp())
    score = t - t.expm1() + nu.log() - nu.digamma()
    # One row for each octave: the window of the lattice that it sees.
    weights = weight.unfold(0, len(_LATTICE), _OCTAVE_NODES)
    scored_weights = (weight * score).unfold(0, len(_LATTICE), _OCTAVE_NODES)
    return torch.stack([weights @ decay, weights @ slope, scored_weights @ decay]).reshape(PLANES, PIECES, TERMS)


def _smooth_table(nu: Tensor) -> Tensor:
    """The density of t is narrow, so a few nodes that shrink with it serve every s."""
    t = _arange(_SMOOTH_NODES.start, _SMOOTH_NODES.stop, nu.device) * _SMOOTH_STEP / nu.sqrt()
    score = t - t.expm1()
    weight = torch.softmax(nu * score, dim=0)
    score = score - weight @ score
    rate = -0.5 * (-t).exp()
    octave_starts = _arange(FIRST_OCTAVE, FIRST_OCTAVE + OCTAVES, nu.device).exp2()
    s = torch.outer(octave_starts, _mantissas(nu.device)).flatten()
    decay = torch.outer(rate, s).clamp_min_(_UNDERFLOW).exp_()
    values = torch.stack([weight, weight * rate, weight * score]) @ decay
    values[SLOPE_PLANE] *= s
    return _interpolate(values).reshape(PLANES, PIECES, TERMS)


@cache
def _lattice(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Every octave's nodes t, and the coefficients of exp(−x) and −x exp(−x) over one octave at each of its nodes."""
    first = _LATTICE.start + (FIRST_OCTAVE - 1) * _OCTAVE_NODES
    t = _arange(first, first + len(_LATTICE) + (OCTAVES - 1) * _OCTAVE_NODES, device) * _LATTICE_STEP
    rates = (-_arange(_LATTICE.start, _LATTICE.stop, device) / _OCTAVE_NODES).exp2()
    x = torch.outer(rates, _mantissas(device))
    return t, _interpolate((-x).exp()), _interpolate(-x * (-x).exp())


def _interpolate(values: Tensor) -> Tensor:
    """Turn each run of TERMS values at a piece's Chebyshev points into its monomial coefficients."""
    pieces = values.reshape(-1, TERMS)
    mean = pieces.mean(dim=1, keepdim=True)  # taken out, or the ill-conditioned fit would magnify its rounding
    coefficients = (pieces - mean) @ _fit(values.device)
    coefficients[:, :1] += mean
    return coefficients.reshape(values.shape)


@cache
def _fit(device: torch.device) -> Tensor:
    """The matrix that takes values at the Chebyshev points to monomial coefficients."""
    return torch.linalg.vander(_chebyshev_points(torch.device("cpu"))).inverse().T.to(device)


def _mantissas(device: torch.device) -> Tensor:
    """The Chebyshev points of every piece of the octave [1, 2)."""
    centres = _arange(0, OCTAVE_PIECES, device) + 0.5
    return 1 + (centres[:, None] + _chebyshev_points(device)).flatten() / OCTAVE_PIECES


def _chebyshev_points(device: torch.device) -> Tensor:
    return -0.5 * torch.cos(math.pi * (_arange(0, TERMS, device) + 0.5) / TERMS)


def _arange(start: int, stop: int, device: torch.device) -> Tensor:
    return torch.arange(start, stop, dtype=torch.float64, device=device)
