"""The kernels that a model puts beside one on paths: on the covariates that end a row, and on a path's last point."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.kernels.kernel import sq_dist
from linear_operator import to_dense
from torch import Tensor, nn

from gpsig.data.gaps import is_gap, may_have
from gpsig.data.packing import unpack
from gpsig.gp.priors import register_normal_prior
from gpsig.kernels.base import PathKernel
from gpsig.kernels.views import SumOfViews, own_variance
from gpsig.runtime.devices import indices

MOST_CATEGORIES = 16  # of a covariate that joins the running totals, where each category is a channel
INTERACTION_PRIOR_STD = 2.0  # of the logit of ρ
LINE_START = 0.1  # the variance of the lines in all the covariates together
LINE_PRIOR_STD = 1.5  # of each effect on a line's logarithm


class Covariates(nn.Module):
    """How `(..., k)` covariates are compared.

    `centre` and `scale` standardise those that are numbers. `categories` has each one's count of them, or 0 for a
    number.
    """

    centre: Tensor
    scale: Tensor

    def __init__(self, centre: Tensor, scale: Tensor, categories: Sequence[int]) -> None:
        super().__init__()
        self.register_buffer("centre", centre.clone())
        self.register_buffer("scale", scale.clone())
        self.categories = list(categories)
        self.numeric = [column for column, count in enumerate(categories) if count == 0]
        self.categorical = [column for column, count in enumerate(categories) if count > 0]

    def __len__(self) -> int:
        return len(self.categories)

    def standardised(self, covariates: Tensor) -> Tensor:
        """Categories' codes stay as distinct as they were. A missing covariate is 0, which is no category's."""
        return ((covariates - self.centre) / self.scale).masked_fill(is_gap(covariates), 0)

    @property
    def owners(self) -> list[int]:
        """For each column that `forward` gives, the covariate that it comes from."""
        counts = ((column, self.categories[column]) for column in self.categorical)
        return self.numeric + [column for column, count in counts if count <= MOST_CATEGORIES for _ in range(count)]

    def forward(self, covariates: Tensor) -> Tensor:
        """The numbers, and for each category an indicator that is centred, and is ±1 where there are two."""
        parts = [self.standardised(covariates)[..., indices(self.numeric, like=covariates)]]
        for column in self.categorical:
            count = self.categories[column]
            if count <= MOST_CATEGORIES:
                is_category = covariates[..., column, None] == torch.arange(count, device=covariates.device)
                parts.append(
                    2 * (is_category.to(covariates) - is_category.any(-1, keepdim=True).to(covariates) / count)
                )
        return torch.cat(parts, dim=-1)


class RunningTotals(nn.Module):
    """A path's time, and the integral over it of every other channel and of each constant, over `scale`.

    The first `header` points come before the path itself, as in a description.
    """

    scale: Tensor

    def __init__(self, time_channel: int, header: int) -> None:
        super().__init__()
        self.time_channel = time_channel
        self.header = header
        self.register_buffer("scale", torch.ones(()))

    def forward(self, paths: Tensor, constants: Tensor) -> Tensor:
        """For `(..., length, channels)` paths and `(..., count)` constants. The time keeps its position."""
        paths = paths[..., self.header :, :]
        times = paths[..., self.time_channel, None]
        is_time = torch.arange(paths.shape[-1], device=paths.device) == self.time_channel
        integrals = nn.functional.pad(torch.cumulative_trapezoid(paths, times, dim=-2), (0, 0, 1, 0))
        ramps = constants[..., None, :] * (times - times[..., :1, :])
        return torch.cat([times.where(is_time, integrals), ramps], dim=-1) / self.scale


class PathAndCovariateKernel(Kernel):
    """A mixture of two ways in which covariates u may act on a path x.

        k = w s(x, y) r(u, v) + (1 − w) t(∫ (x, u), ∫ (y, v)),    r(u, v) = exp(−Σⱼ dⱼ² / 2ℓⱼ²).

    In the first, they change what the path's shape means. dⱼ is the difference between standardised numbers, or √2
    between different categories. In the second they are constant channels, and what counts is the running total of
    each channel, as it does for a system that the path drives.

    s is `on_paths`, and t, which is normalised, `on_totals`. Without `totals` to make the integrals, w is 1. `features`
    are applied first, to paths of so many `channels`. `lengthscale_options` are GPyTorch's prior and constraint.
    """

    has_lengthscale = True
    reads_whole_paths = True

    def __init__(
        self,
        features: nn.Module,
        channels: int,
        covariates: Covariates,
        on_paths: PathKernel,
        totals: RunningTotals | None,
        on_totals: PathKernel | None,
        **lengthscale_options: Any,
    ) -> None:
        super().__init__(ard_num_dims=len(covariates), **lengthscale_options)
        self.ard_num_dims = None  # which GPyTorch would check against the whole row's width
        self.features = features
        self.channels = channels
        self.covariates = covariates
        self.on_paths = on_paths
        self.totals = totals
        self.on_totals = on_totals
        if totals is not None:
            self.register_parameter("raw_weight", nn.Parameter(torch.zeros(())))

    @property
    def normalize(self) -> bool:
        """Whether the diagonal is 1."""
        return self.on_paths.normalize

    @property
    def weight(self) -> Tensor:
        """w."""
        return self.raw_weight.sigmoid()

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        first = self._parts(x1)
        second = first if x2 is x1 else self._parts(x2)
        return self._of_parts(first, second, diag)

    def _of_parts(self, first: list[Tensor], second: list[Tensor], diag: bool) -> Tensor:
        product = self._product(first, second, diag)
        if self.on_totals is None:
            return product
        return torch.lerp(self._solved(self.on_totals, first[2], second[2], diag), product, self.weight.to(product))

    def _product(self, first: list[Tensor], second: list[Tensor], diag: bool) -> Tensor:
        on_paths = to_dense(self.on_paths.forward(first[0], second[0], diag=diag))
        return on_paths * self._on_covariates(first[1], second[1], diag)

    def _solved(self, kernel: PathKernel, x: Tensor, y: Tensor, diag: bool) -> Tensor:
        return to_dense(kernel.forward(x, y, diag=diag))

    def _parts(self, rows: Tensor) -> list[Tensor]:
        """The rows of the features, the covariates, and the rows of any totals."""
        count = len(self.covariates)
        paths = self.features(unpack(rows[..., :-count], self.channels))
        covariates = rows[..., -count:]
        parts = [paths.flatten(-2), covariates]
        if self.totals is not None:
            parts.append(self.totals(paths, self.covariates(covariates)).flatten(-2))
        return parts

    def _on_covariates(self, first: Tensor, second: Tensor, diag: bool) -> Tensor:
        """r, from covariates `(..., n, k)` and `(..., m, k)`."""
        first, second = map(self.covariates.standardised, (first, second))
        lengthscales = self.lengthscale[0]
        numeric = indices(self.covariates.numeric, like=first)
        x, y = (each[..., numeric] / lengthscales[numeric] for each in (first, second))
        exponent = ((x - y).square().sum(-1) if diag else sq_dist(x, y)) / 2
        if not diag:
            first = first[..., :, None, :]
            second = second[..., None, :, :]
        for column in self.covariates.categorical:
            exponent = exponent + (first[..., column] != second[..., column]) / lengthscales[column] ** 2
        return (-exponent).exp()


class ViewsAndCovariateKernel(PathAndCovariateKernel):
    """For a sum of views. It adds a line in each covariate, and takes covariates that are missing.

    In place of s r it has (1 − ρ) s + ρ ŝ r, where ŝ is s normalised. Under short lengthscales, s r itself would be a
    noise that grows with a path's size, and a fit would give up the signal for that.

    A missing covariate counts as its mean. That it is missing has a line of its own, and the path's variance rises
    by what the covariate is worth. The arguments are those of `PathAndCovariateKernel`.
    """

    on_paths: SumOfViews

    def __init__(self, *arguments: Any, **lengthscale_options: Any) -> None:
        super().__init__(*arguments, **lengthscale_options)
        # For the values and for their absence: an effect that all share, and then one of each covariate.
        self.register_parameter("raw_lines", nn.Parameter(torch.zeros(2, 1 + len(self.covariates))))
        register_normal_prior(self, "raw_lines", std=1.0)
        self.register_parameter("raw_interaction", nn.Parameter(torch.zeros(())))
        register_normal_prior(self, "raw_interaction", std=1.0)

    @property
    def interaction(self) -> Tensor:
        """ρ."""
        return (INTERACTION_PRIOR_STD * self.raw_interaction).sigmoid()

    @property
    def path_share(self) -> float:
        """The two signature kernels' share of the weights."""
        of_views = 1.0 if self.on_totals is None else self.weight.item()
        return 1 - of_views * (1 - self.on_paths.path_share)

    def _product(self, first: list[Tensor], second: list[Tensor], diag: bool) -> Tensor:
        on_paths = to_dense(self.on_paths.forward(first[0], second[0], diag=diag))
        if first is second:
            own = [on_paths if diag else on_paths.diagonal(dim1=-2, dim2=-1)] * 2
        else:
            own = [self.on_paths.forward(parts[0], parts[0], diag=True) for parts in (first, second)]
        norms = own[0] * own[1] if diag else own[0][..., :, None] * own[1][..., None, :]
        together = on_paths * norms.rsqrt() * self._on_covariates(first[1], second[1], diag)
        return torch.lerp(on_paths, together, self.interaction.to(together))

    def _parts(self, rows: Tensor) -> list[Tensor]:
        return self.on_paths.once(self, partial(super()._parts, rows))

    def _solved(self, kernel: PathKernel, x: Tensor, y: Tensor, diag: bool) -> Tensor:
        return self.on_paths.solved(kernel, x, y, diag=diag)

    def _of_parts(self, first: list[Tensor], second: list[Tensor], diag: bool) -> Tensor:
        effects = LINE_PRIOR_STD * self.raw_lines
        of_values, of_absence = (effects[:, :1] + effects[:, 1:]).exp() * (LINE_START / len(self.covariates))
        owners = indices(self.covariates.owners, like=effects)
        weights = torch.cat([of_values[owners], of_absence])
        gaps = [is_gap(parts[1]) for parts in (first, second)]
        u, v = (
            torch.cat([self.covariates(parts[1]), own], -1) for parts, own in zip((first, second), gaps, strict=True)
        )
        total = super()._of_parts(first, second, diag) + ((u * weights * v).sum(-1) if diag else u * weights @ v.mT)
        if not all(map(may_have, gaps)):
            return total
        worth = of_values + self.interaction / (1 + self.lengthscale[0].square())
        keys = [torch.cat([self.on_paths.header_of(parts[0]), own], -1) for parts, own in ((first, u), (second, v))]
        own = own_variance(*keys, *(each.to(worth) @ worth[:, None] for each in gaps), paired=diag)
        return total + (own[..., 0] if diag else own)


class LastPointKernel(Kernel):
    """The mean over channels of the product of two paths' standardised last points. Padding does not change it.

    `centre` and `scale` are `(channels,)`. `covariates` is the number of columns that follow the path in a row.
    """

    normalize = False
    reads_whole_paths = True
    centre: Tensor
    scale: Tensor

    def __init__(self, centre: Tensor, scale: Tensor, covariates: int) -> None:
        super().__init__()
        self.register_buffer("centre", centre)
        self.register_buffer("scale", scale)
        self.covariates = covariates

    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        """`(..., n, m)` values for rows of any widths, or with `diag` `(..., n)`."""
        first = self._last_points(x1)
        second = self._last_points(x2)
        products = (first * second).sum(-1) if diag else first @ second.mT
        return products / len(self.scale)

    def _last_points(self, rows: Tensor) -> Tensor:
        end = rows.shape[-1] - self.covariates
        return (rows[..., end - len(self.scale) : end] - self.centre) / self.scale
