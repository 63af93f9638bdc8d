"""The default kernel: a weighted sum of parts, each of which compares one view of two paths."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from gpytorch.priors import NormalPrior
from linear_operator import to_dense
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from gpsig.data.padded import PaddedPaths
from gpsig.gp.constraints import register_prior
from gpsig.kernels.base import PathKernel
from gpsig.kernels.checks import check_finite
from gpsig.runtime.autograd import frozen
from gpsig.runtime.constants import indices
from gpsig.runtime.memo import Memo
from gpsig.runtime.postponing import checking_at_once
from gpsig.views.standardised import StandardisedViews

PATH = "path"  # the view that the signature kernel has
KINDS = 3  # of part: linear, smooth and rough
MOST_GROUPS = 16  # of channels with parts of their own; where there are more channels, neighbours share

# Every raw parameter has a standard normal prior. These are the deviations of the logarithms that they stand for.
EFFECT_STD = 1.5  # of a view's, a kind's or a channel's effect on a weight
NUMBER_STD = 0.5  # of the scale of one of a view's numbers
CHANNEL_STD = 0.7  # of a channel's, in the parts that have them all
LENGTHSCALE_STD = 1.0

LENGTHSCALE = 2.0  # where those start, for numbers whose mean square is 1
_NEAREST = 1e-10  # added to a squared distance, whose root would have no slope at 0
_ENTRIES_AT_ONCE = 2**20  # of all the parts


@dataclass
class _Fit:
    """What is kept from one step of a fit to the next."""

    learned: Collection[str]
    numbers: Tensor | None = None  # the paths' views
    parts: Tensor | None = None  # of the views that are not learned
    path_part: Tensor | None = None


class SumOfViews(PathKernel):
    """A weighted sum of a signature kernel and of many simple kernels, each on one view of the path.

        k(x, y) = w s(x, y) + Σ_v Σ_c [ a_vc u·u' + b_vc M₅(|u − u'| / ℓ_vc) + c_vc M₁(|u − u'| / m_vc) ].

    u and u' are view v of the two paths, for one channel c or for all, and M₅ and M₁ are the Matérn kernels of order
    5/2 and 1/2. The logarithm of a weight is a sum of effects: of its view and kind, of its kind, and of its channel.
    So a few dozen paths are enough to weigh some hundred parts. The weights start with a sum of 1.

    Args:
        views: Makes the views.
        signature: s, on paths of the same channels, or None.
        channels: The number of channels in each row's path, before any transform.
        transform: Applied to paths `(..., length, channels)` first.
        active_dims: The columns of a row that hold the path.
    """

    _fit: _Fit | None = None  # see `learning_only`

    def __init__(
        self,
        views: StandardisedViews,
        signature: PathKernel | None,
        *,
        channels: int,
        transform: Callable[[Tensor], Tensor] | None = None,
        active_dims: Sequence[int] | Tensor | None = None,
    ) -> None:
        super().__init__(
            None, channels=channels, normalize=False, transform=None, active_dims=active_dims, batch_shape=None
        )
        self.views = views
        self.signature = signature
        self.transform = transform  # last among the submodules, as when a default kernel is given it later
        self._memo = Memo()
        self._groups = math.ceil(views.value_channels / math.ceil(views.value_channels / MOST_GROUPS))
        # A view has parts for all the channels together, and then for each group of them.
        self._members = 1 if self._groups == 1 else 1 + self._groups
        count = len(views.names)
        self._effect_sizes = [1, count * KINDS, KINDS, self._members]
        self._add_parameter("raw_effects", sum(self._effect_sizes))
        self._add_parameter("raw_number_scales", sum(views.numbers), 1)
        self._add_parameter("raw_view_scales", count, self._groups + 2 * self._members)

    def weights(self) -> tuple[Tensor, Tensor]:
        """That of the signature kernel, `(..., 1, 1)`, and the `(..., views, KINDS, members)` of the other parts."""
        effects = EFFECT_STD * self.raw_effects.double()
        of_path, of_views, of_kinds, of_members = effects[..., None, None, :].split(self._effect_sizes, -1)
        of_views = of_views.flatten(-3).unflatten(-1, (-1, KINDS, 1))
        # The parts for single groups start, between them, with the weight of the part for all.
        shares = pad(effects.new_full((self._members - 1,), 1 / self._groups), (1, 0), value=1)
        total = (self.signature is not None) + len(self.views.names) * KINDS * min(self._members, 2)
        return of_path[..., 0].exp() / total, (of_views + of_kinds.mT + of_members).exp() * (shares / total)

    def heaviest_views(self, count: int) -> list[str]:
        """The names of so many views, other than the signature kernel's, whose parts weigh most."""
        order = self.weights()[1].sum((-2, -1)).argsort(descending=True, stable=True)
        return [self.views.names[position] for position in order[:count].tolist()]

    @contextmanager
    def learning_only(self, names: Collection[str]) -> Iterator[None]:
        """Give no gradient to the scales of any but these views, and solve the others' Grams only once.

        It is a promise that inside, the kernel is asked for nothing but the Gram of one set of paths with itself.
        """
        is_learned = self.raw_effects.new_tensor([name in names for name in self.views.names])[:, None]
        of_numbers = torch.cat(
            [flag.expand(count, 1) for flag, count in zip(is_learned, self.views.numbers, strict=True)]
        )
        masks = [(self.raw_view_scales, is_learned), (self.raw_number_scales, of_numbers)]
        hooks = [scales.register_hook(mask.mul) for scales, mask in masks if scales.requires_grad]
        self._fit = _Fit(names)
        try:
            with frozen([] if self.signature is None or PATH in names else self.signature.parameters()):
                yield
        finally:
            self._fit = None
            for hook in hooks:
                hook.remove()

    def extra_repr(self) -> str:
        """The settings that printing the kernel shows."""
        return f"channels={self.channels}"

    def _add_parameter(self, name: str, *shape: int) -> None:
        self.register_parameter(name, nn.Parameter(torch.zeros(shape)))
        register_prior(self, f"{name}_prior", NormalPrior(0.0, 1.0, validate_args=False), name)

    def _covariance(self, x: PaddedPaths, y: PaddedPaths | None, *, paired: bool) -> Tensor:
        check_finite(x.points, "x")
        if y is not None:
            check_finite(y.points, "y")
        path_weight, weights = self.weights()
        # A transform that learns gives other paths at each step.
        if self._fit is not None and not x.points.requires_grad:
            total, path_part = self._in_fit(self._fit, x, weights)
        else:
            u = self._remembered_views(x.points)
            total = self._sum_of_parts(u, u if y is None else self.views(y.points), weights, paired=paired)
            path_part = self._path_part(x, y, paired=paired)
        if path_part is not None:
            total = total + path_weight * path_part
        return (total[..., 0] if paired else total).to(x.points.dtype)

    def _remembered_views(self, paths: Tensor) -> Tensor:
        """A GP's training paths come again with each prediction. On a card, comparing them would make the host wait."""
        if paths.requires_grad or not paths.is_cpu:
            return self.views(paths)
        tensors = (paths, *(buffer.clone() for buffer in self.views.buffers()))
        return self._memo.recall(paths.dtype, torch.is_inference_mode_enabled(), tensors, lambda: self.views(paths))

    def _in_fit(self, fit: _Fit, x: PaddedPaths, weights: Tensor) -> tuple[Tensor, Tensor | None]:
        """The sum of the other parts, and the signature kernel's Gram."""
        learned = [position for position, name in enumerate(self.views.names) if name in fit.learned]
        fixed = [position for position, name in enumerate(self.views.names) if name not in fit.learned]
        if fit.numbers is None:
            fit.numbers = self.views(x.points)
        if PATH in fit.learned:
            fit.path_part = self._path_part(x, None, paired=False)
        elif fit.path_part is None:
            with checking_at_once():
                fit.path_part = self._path_part(x, None, paired=False)
        terms = []
        if fixed:
            if fit.parts is None:
                with torch.no_grad():
                    fit.parts = torch.cat([self._own_parts(fit.numbers, [position]) for position in fixed], -5)
            terms.append(_weighted(weights[indices(fixed, like=weights)], fit.parts))
        if learned:
            terms.append(_weighted(weights[indices(learned, like=weights)], self._own_parts(fit.numbers, learned)))
        return sum(terms[1:], terms[0]), fit.path_part

    def _path_part(self, x: PaddedPaths, y: PaddedPaths | None, *, paired: bool) -> Tensor | None:
        if self.signature is None:
            return None
        rows = x.points.flatten(-2)
        values = to_dense(self.signature.forward(rows, rows if y is None else y.points.flatten(-2), diag=paired))
        return values[..., None] if paired else values

    def _sum_of_parts(self, u: Tensor, v: Tensor, weights: Tensor, *, paired: bool) -> Tensor:
        """`(..., n, m)`, a few rows at a time. The parts of a large Gram are not kept for the backward pass."""

        def of_rows(u: Tensor, v: Tensor, weights: Tensor, scales: Tensor) -> Tensor:
            products = _products(u.split(self._sizes, -1), v.split(self._sizes, -1), paired=paired)
            return _weighted(weights, _parts(products, scales, self._groups))

        scaled_u = self._by_group(u)
        scaled_v = scaled_u if v is u else self._by_group(v)
        others = (scaled_v, weights, self.raw_view_scales.double())
        at_once = max(1, _ENTRIES_AT_ONCE // (weights.shape[-3:].numel() * max(1, v.shape[-4])))
        if paired or at_once >= u.shape[-4]:
            return of_rows(scaled_u, *others)
        return torch.cat(
            [checkpoint(of_rows, rows, *others, use_reentrant=False) for rows in scaled_u.split(at_once, -2)], -2
        )

    def _own_parts(self, numbers: Tensor, positions: list[int]) -> Tensor:
        """Those of some views, between paths and themselves."""
        views = self._by_group(numbers).split(self._sizes, -1)
        chosen = [views[position] for position in positions]
        scales = self.raw_view_scales.double()[indices(positions, like=numbers)]
        return _parts(_products(chosen, chosen, paired=False), scales, self._groups)

    @property
    def _sizes(self) -> list[int]:
        """The numbers that each view has in a group."""
        return [2 * count * math.ceil(self.views.value_channels / self._groups) for count in self.views.numbers]

    def _by_group(self, numbers: Tensor) -> Tensor:
        """From `StandardisedViews` to `(..., groups, n, numbers in a group)`, on their learned scales."""
        # A number's excess is nearly always 0, and must not halve the means of products.
        scales = math.sqrt(2) * (NUMBER_STD * self.raw_number_scales[..., None, :, :].double()).exp()
        filled = pad(numbers, (0, 0, 0, -numbers.shape[-2] % self._groups)).flatten(-2) * scales
        return filled.unflatten(-1, (self._groups, -1)).movedim(-2, -4).flatten(-2)


def _products(us: Sequence[Tensor], vs: Sequence[Tensor], *, paired: bool) -> list[Tensor]:
    """The means of u v, u² and v² in each view. They broadcast to `(..., views, groups, n, m)`. If `paired`, m is 1."""
    of_views = []
    for u, v in zip(us, vs, strict=True):
        u_squares, v_squares = (each.square().mean(-1, keepdim=True) for each in (u, v))
        if paired:
            of_views.append([(u * v).mean(-1, keepdim=True), u_squares, v_squares])
        else:
            of_views.append([u / u.shape[-1] @ v.mT, u_squares, v_squares.mT])
    return [torch.stack(each, -4) for each in zip(*of_views, strict=True)]


def _parts(products: list[Tensor], raw_scales: Tensor, groups: int) -> Tensor:
    """`(..., views, KINDS, members, n, m)`, from `_products` and those views' raw scales."""
    raw_groups, raw_lengthscales = raw_scales[..., None, None].tensor_split([groups], -3)
    group_weights = (2 * CHANNEL_STD * raw_groups).exp()
    linear, u_squares, v_squares = (_with_all(each, group_weights) for each in products)
    distances = (torch.add(u_squares + v_squares, linear, alpha=-2).clamp_min(0) + _NEAREST).sqrt()
    smooth_rates, rough_rates = ((-LENGTHSCALE_STD * raw_lengthscales).exp() / LENGTHSCALE).chunk(2, -3)
    r = distances * (math.sqrt(5) * smooth_rates)
    smooth = (1 + r + r.square() / 3) * (-r).exp()
    rough = (distances * -rough_rates).exp()
    return torch.stack([linear, smooth, rough], -4)


def _with_all(of_groups: Tensor, weights: Tensor) -> Tensor:
    """`(..., members, n, m)`: the groups' means, after that of all the channels together."""
    of_all = (of_groups * weights).mean(-3, keepdim=True)
    return of_all if weights.shape[-3] == 1 else torch.cat([of_all, of_groups], -3)


def _weighted(weights: Tensor, parts: Tensor) -> Tensor:
    """`(..., n, m)`: the weighted sum of `_parts`."""
    total = weights.flatten(-3)[..., None, :] @ parts.flatten(-2).flatten(-4, -2)
    return total[..., 0, :].unflatten(-1, parts.shape[-2:])
