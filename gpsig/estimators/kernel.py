"""The estimators' covariance: a weighted sum of signature kernels, one on each view."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import cast

import torch
from gpytorch.constraints import Positive
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from torch import Tensor, nn

from gpsig.kernels.function_kernel import FunctionKernel
from gpsig.kernels.functions import signature_gram
from gpsig.kernels.lifts import StaticKernel, check_static_kernel
from gpsig.kernels.parameters import AMPLITUDE_SAMPLE, starting_amplitude
from gpsig.storage.descriptions import acts_on_any_width
from gpsig.views.features import BANDS
from gpsig.views.rows import FittedView, Rows, Views

ORDER = 2
CHANNEL_COST = 0.07  # what one channel adds to the work on a cell of the solver's grid, as a fraction of that work
PATHS_AT_ONCE = 1024  # by which a Gram grows


class ViewKernel(nn.Module):
    """The normalised signature kernel of one view, and its weight in the sum.

    The view's features have learned scales: one for all, one for each band, and one for each of the series' channels.
    Time has a scale of its own.

    Args:
        view: Says which band and which channels each feature belongs to.
        static_kernel: The lift.
        log_channels: `(channels,)`, one parameter for all the views.
    """

    weight: Tensor
    channels: Tensor
    bands: Tensor

    def __init__(self, view: FittedView, static_kernel: Kernel, log_channels: nn.Parameter) -> None:
        super().__init__()
        points, width = view.centre.shape
        self.cost = (points + 1) ** 2 * (1 + CHANNEL_COST * width)  # for one pair, in cells of a narrow path
        self.lift = ScaleKernel(static_kernel, outputscale_constraint=Positive(torch.exp, torch.log))
        self.log_overall = nn.Parameter(torch.zeros(1))
        self.log_time = nn.Parameter(torch.zeros(1))
        self.log_bands = nn.Parameter(torch.zeros(BANDS))
        self.log_channels = log_channels
        self.register_buffer("channels", view.channels)
        self.register_buffer("bands", view.bands)
        self.register_buffer("weight", torch.ones(()))

    def forward(self, x: Tensor, y: Tensor | None = None) -> Tensor:
        """The Gram matrix of this view's rows, without the weight. A y of None is x itself."""
        log_features = self.log_overall + self.log_bands[self.bands] + self.log_channels[self.channels].mean(1)
        log_scales = torch.cat([log_features, self.log_time])
        if log_scales.requires_grad or log_scales.any():
            x = x * log_scales.exp()
            y = None if y is None else y * log_scales.exp()
        return signature_gram(x, y, self.lift, order=ORDER, normalize=True)

    @torch.no_grad()
    def start_amplitude(self, rows: Tensor, log_norm: float) -> None:
        """Set the lift's amplitude so that `log k(x, x)` is about `log_norm` for the first few of these rows."""
        amplitude = starting_amplitude(rows[:AMPLITUDE_SAMPLE], self.lift.base_kernel, order=ORDER, log_norm=log_norm)
        self.lift.raw_outputscale.fill_(math.log(amplitude))


class SumOfViews(nn.Module):
    """`Σ weight · k(view of x, view of y)`.

    Args:
        views: The views.
        channels: The number of the series' channels.
        static_kernel: The lift, of which each view gets a copy.
    """

    def __init__(self, views: Views, channels: int, static_kernel: Kernel) -> None:
        super().__init__()
        self.log_channels = nn.Parameter(torch.zeros(channels), requires_grad=channels > 1)
        self.parts = nn.ModuleDict()
        for name, view in views.by_name.items():
            self.parts[name] = ViewKernel(view, deepcopy(static_kernel), self.log_channels)
        self.double()

    @property
    def by_name(self) -> dict[str, ViewKernel]:
        return cast(dict[str, ViewKernel], dict(self.parts.items()))

    @property
    def weights(self) -> Tensor:
        """`(views,)`."""
        return torch.stack([part.weight for part in self.by_name.values()])

    def keep(self, names: Sequence[str]) -> None:
        """Drop all the other views, and put these in this order."""
        self.parts = nn.ModuleDict({name: self.parts[name] for name in names})

    @torch.no_grad()
    def forward(self, x: Rows, y: Rows | None = None) -> Tensor:
        """The Gram matrix. A y of None is x itself."""
        parts = self.by_name.items()
        terms = (part(x[name], None if y is None else y[name]).mul_(part.weight) for name, part in parts)
        total = next(terms)
        for term in terms:
            total += term
        return total


@torch.no_grad()
def extended(known: Tensor, count: int, solve: Callable[[slice, slice | None], Tensor]) -> Tensor:
    """The Gram matrix of `count` paths, given that of the first few. No pair is solved twice.

    Args:
        known: The Gram of the first paths, of which there may be none.
        count: The number of all the paths.
        solve: From two runs of paths to their Gram. The second is None for the first itself.
    """
    if len(known) == count:
        return known
    gram = known.new_empty(count, count)
    gram[: len(known), : len(known)] = known
    for start in range(len(known), count, PATHS_AT_ONCE):
        new = slice(start, min(count, start + PATHS_AT_ONCE))
        gram[new, new] = solve(new, None)
        if start > 0:
            gram[new, :start] = solve(new, slice(start))
            gram[:start, new] = gram[new, :start].T
    return gram


def copy_static_kernel(static_kernel: StaticKernel | None) -> Kernel:
    """A private copy of the user's lift as a GPyTorch kernel in float64, or the default."""
    check_static_kernel(static_kernel)
    if static_kernel is None:
        default = RBFKernel().double().initialize(lengthscale=1.0)
        return default.requires_grad_(False)  # a `ViewKernel`'s scales do a lengthscale's job
    if not isinstance(static_kernel, Kernel):
        return FunctionKernel(deepcopy(static_kernel))
    lift: Kernel = deepcopy(static_kernel).double()
    for part in lift.modules():
        if not isinstance(part, Kernel):
            continue
        if not acts_on_any_width(part):
            raise ValueError(
                "static_kernel acts on views of many widths, and each channel's scale is learned anyway. "
                f"Give its {type(part).__name__} no ard_num_dims, active_dims or batch_shape."
            )
        part.ard_num_dims = None  # with 1, GPyTorch would insist on points of one channel
    return lift
