"""The covariance between two plans."""

from typing import Any, NamedTuple

import torch
from gpytorch.kernels import Kernel, RBFKernel, ScaleKernel
from numpy.typing import NDArray
from torch import Tensor, nn

from gpsig.bo.features import ScheduleFeatures, typical_lengthscales
from gpsig.bo.region import Region
from gpsig.gp.priors import on_log_scale
from gpsig.kernels.signature import SignatureKernel

ORDER = 2
KNOTS = 5
WAVES = 12
SLOW_WAVES = 2.5  # beyond this many half periods, a wave's weight falls with the square of its frequency
TOTAL_POINTS = 12  # at which running totals are compared
SETTING_LENGTHSCALE = 0.5  # of a setting's own effect, as a part of its range
LEVEL_VARIANCE = 1.0  # of the constant, which the rounds' effects leave uncertain

# The medians of the parts' variances, in the order in which `PlanKernel` lists them.
VARIANCES = {"signature": 1.5, "outline": 1.5, "totals": 1.5, "waves": 1.5, "slope": 0.6, "curvature": 0.6}

# In the place of a round's number.
NO_ROUND = -1.0
NEW_ROUND = -2.0


class _Views(NamedTuple):
    """Those of some rows. `scaled` has the RBF kernels' views, over their lengthscales."""

    paths: Tensor
    waves: Tensor
    squares: Tensor
    scaled: list[Tensor]


class PlanKernel(Kernel):
    """On the rows of a `Domain`: a weighted sum of kernels on the path, times one on the settings.

    Beside the signature kernel are RBF kernels on three views: each channel's mean around a few knots, its running
    total, and the slow waves in it and in its square. Two linear kernels on those waves stand for a gain that is
    quadratic in the controls at each moment, and changes smoothly with time. That is how an objective looks near its
    optimum. In the settings' RBF kernel, two categories differ by 1 or by 0. Each also has an effect of its own.
    """

    is_category: Tensor
    span: Tensor
    to_views: Tensor
    to_waves: Tensor

    def __init__(self, region: Region, is_category: NDArray) -> None:
        super().__init__()
        points, channels = region.steps, region.channels
        self.register_buffer("span", region.span.repeat(points))
        lift = RBFKernel(ard_num_dims=len(typical_lengthscales(channels)), lengthscale_constraint=on_log_scale())
        scaled_lift = ScaleKernel(lift, outputscale_constraint=on_log_scale())
        self.signature = SignatureKernel(scaled_lift, channels=channels, order=ORDER, transform=ScheduleFeatures())
        self.register_buffer("is_category", torch.tensor(is_category))
        # Dividing by the root of the channels keeps distances from growing with their number.
        each_channel = torch.eye(channels, dtype=torch.float64) / channels**0.5
        views = [torch.kron(weights(points), each_channel) for weights in (_knots, _totals, _waves)]
        self.register_buffer("to_views", torch.cat(views, 1))
        self.register_buffer("to_waves", views[-1])
        self._widths = [view.shape[1] for view in views]
        self.log_variances = nn.Parameter(torch.zeros(len(VARIANCES)))
        self.log_knot_lengthscales = nn.Parameter(torch.zeros(self._widths[0]))
        self.log_view_lengthscales = nn.Parameter(torch.zeros(2))
        self.log_setting_lengthscales = nn.Parameter(torch.zeros(len(is_category)))
        self.log_setting_variances = nn.Parameter(torch.zeros(len(is_category)))

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        def products(first: Tensor, second: Tensor) -> Tensor:
            return (first * second).sum(-1) if diag else first @ second.mT

        def differences(first: Tensor, second: Tensor) -> Tensor:
            return first - second if diag else first[..., :, None, :] - second[..., None, :, :]

        def squares(first: Tensor, second: Tensor) -> Tensor:
            if diag:
                return (first - second).square().sum(-1)
            lengths = first.square().sum(-1)[..., :, None] + second.square().sum(-1)[..., None, :]
            return lengths - 2 * products(first, second)

        variances = self.log_variances.exp()
        u = self._views(x1)
        v = u if x1 is x2 else self._views(x2)
        linear = variances[-2] * products(u.waves, v.waves) + variances[-1] * products(u.squares, v.squares)
        if diag and x1 is x2:
            return linear + variances[:-2].sum() + self.log_setting_variances.exp().sum() + LEVEL_VARIANCE
        smooth = (-torch.stack([*map(squares, u.scaled, v.scaled)], -1) / 2).exp() @ variances[1:-2]
        covariance = linear + smooth + variances[0] * self.signature.forward(u.paths, v.paths, diag=diag).to_dense()
        if len(self.is_category):
            apart = differences(x1[..., len(self.span) :], x2[..., len(self.span) :])
            halves = apart.where(~self.is_category, apart != 0).square() / 2
            covariance = covariance * (-halves @ (-2 * self.log_setting_lengthscales).exp()).exp()
            covariance = covariance + (-halves / SETTING_LENGTHSCALE**2).exp() @ self.log_setting_variances.exp()
        return covariance + LEVEL_VARIANCE

    def _views(self, rows: Tensor) -> _Views:
        paths = rows[..., : len(self.span)] / self.span
        centred = paths - 0.5
        knots, totals, waves = (centred @ self.to_views).split(self._widths, -1)
        # Within a tight budget a brief burst is many spans high, so its square is weighed down.
        squares = (2 * self.span * centred.square()) @ self.to_waves
        of_totals, of_waves = self.log_view_lengthscales.exp()
        both = torch.cat([waves, squares], -1)
        return _Views(
            paths, waves, squares, [knots / self.log_knot_lengthscales.exp(), totals / of_totals, both / of_waves]
        )


class WithRounds(Kernel):
    """A kernel on all but the last column, plus a variance that the rows with one round in that column share."""

    def __init__(self, kernel: Kernel, variance: float) -> None:
        super().__init__()
        self.kernel = kernel
        self.variance = variance

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        first, second = (x1[..., -1], x2[..., -1]) if diag else (x1[..., -1:], x2[..., None, :, -1])
        is_shared = (first == second) & (first != NO_ROUND)
        return self.kernel.forward(x1[..., :-1], x2[..., :-1], diag=diag) + self.variance * is_shared.to(x1)


def _knots(points: int) -> Tensor:
    """`(points, knots)`: each column is a triangle that reaches to the next knots, and sums to 1."""
    knots = min(points, KNOTS)
    distances = torch.linspace(0, knots - 1, points, dtype=torch.float64)[:, None] - torch.arange(knots)
    triangles = (1 - distances.abs()).clamp(min=0)
    return triangles / triangles.sum(0)


def _totals(points: int) -> Tensor:
    """`(points, times)`: the running totals, of which a change of 1 throughout has a length of about 2."""
    ends = torch.linspace(0, points, min(points, TOTAL_POINTS) + 1, dtype=torch.float64)[1:]
    return 3 * (ends - torch.arange(points)[:, None]).clamp(0, 1) / points / len(ends) ** 0.5


def _waves(points: int) -> Tensor:
    """`(points, waves)`: the coefficients of cosines, for values that range over 1."""
    frequencies = torch.arange(min(points, WAVES), dtype=torch.float64)
    times = (torch.arange(points, dtype=torch.float64)[:, None] + 0.5) / points
    weights = (1 + (frequencies > 0)).sqrt() / (1 + (frequencies / SLOW_WAVES) ** 2)
    return 2 * weights * (torch.pi * frequencies * times).cos() / points
