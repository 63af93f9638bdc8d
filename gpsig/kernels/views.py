"""The default kernel: a weighted sum of parts, each of which compares one view of two paths."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import torch
from gpytorch.kernels.kernel import sq_dist
from gpytorch.priors import NormalPrior
from linear_operator import to_dense
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from gpsig.data.gaps import may_have
from gpsig.data.paths import PaddedPaths
from gpsig.gp.constraints import register_prior
from gpsig.kernels.base import PathKernel
from gpsig.kernels.checks import check_finite
from gpsig.runtime.devices import indices
from gpsig.runtime.memo import Memo
from gpsig.runtime.postponing import checking_at_once
from gpsig.views.curves import LAST_POINT, QUARTERS
from gpsig.views.table import PATH, Family, families_of, header_widths, points_in_header

KINDS = 2  # of part: linear and smooth
PATH_SHARE = 12.0  # the signature kernel's starting weight, over that of another part
LINE_SHARE = 0.995  # of the starting weight, for windows
BANDS = 8  # of neighbouring numbers in a view, whose scales move together
SHORTFALL_REACH = 0.45  # in the logarithm of a duration; a path that falls so far short is as unknown as any can be

# Every raw parameter has a standard normal prior. These are the deviations of the logarithms that they stand for.
EFFECT_STDS = {"path": 2.0, "view": 1.2, "kind": 1.0, "view and kind": 1.0, "member": 1.0}
SCALE_STDS = {"number": 0.3, "band": 0.4, "group": 1.0, "view and group": 1.0, "lengthscale": 1.0}

_NEXT_TO_NOTHING = 1e-12  # of variance
_ENTRIES_AT_ONCE = 2**20  # of a family's products

Kept = TypeVar("Kept")

DIRECTIONS = 4  # along which two paths are told apart
SAME_DISTANCE = 1e-3  # of standardised numbers; well above rounding, and well below what tells two records apart
_FAR = 100.0  # a squared distance beyond which the exponential would only be slow


class _Side(NamedTuple):
    """One family's views of `n` paths."""

    numbers: Tensor  # (..., groups, n, numbers in a group), on their learned scales
    squares: Tensor  # (..., groups, n, views): the sum of their squares in each view

    def halves(self) -> tuple[_Side, _Side]:
        first, second = zip(*(part.chunk(2, -2) for part in self), strict=True)
        return _Side(*first), _Side(*second)


class _Learned(NamedTuple):
    """What the raw parameters stand for, in one family."""

    gains: Tensor | None  # (..., 1, 1, numbers in a group): the numbers' scales, or None for patterns
    shares: Tensor  # (..., views, groups): each group's in the parts for all
    rates: Tensor  # (..., views, members): the factors on the sums of squared differences
    weights: Tensor  # (..., KINDS, views, members), with the linear ones for sums of products
    variances: Tensor  # (..., views, groups): what each is worth to a prediction


class _Described(NamedTuple):
    """The parts of `n` paths' descriptions."""

    beyond: Tensor  # (..., n, 1 + views): the shortfall and each view's excess
    unknown: Tensor  # (..., n, 1 + parts): the unknown share of the path, and of each view of each group of channels
    quarters: Tensor  # (..., n, QUARTERS, groups): that of each quarter of each such group
    numbers: Tensor  # (..., n, width): those of all the views
    by_family: list[Tensor]  # the same, as each family's (..., groups, n, numbers in a group)
    paths: Tensor  # (..., n, width): the rows for the signature kernel


class SumOfViews(PathKernel):
    """A weighted sum of a signature kernel and of many simple kernels, each on one view of the path.

        k(x, y) = w s(x, y) + Σ_v Σ_m [ a_vm u·u' + b_vm / (1 + |u − u'|² / ℓ_vm²) ].

    u and u' are view v of the two paths. Member m is all their channels together, or one alone. The logarithm of a
    weight is a sum of effects: of its view, its kind, both, and its member. So a few dozen paths are enough to weigh
    some hundred parts. The weights start with a sum of 1. Two last terms raise a path's variance: if it is much shorter
    than any in training, or a weighty view lies far beyond theirs; and by the worth of whatever was not measured.

    `value_channels` are those of the described paths, without their time, and `signature` is s. The `transform` must
    end in `Describing`, unless the rows hold descriptions already.
    """

    line_share: Tensor
    worth: Tensor  # the variance that each of `sources` brings to the predictions, or -1 until that is measured
    emphasis: Tensor  # (QUARTERS,): how many more times a gap in each quarter counts, as predictions depend on it
    _hidden: int | None = None  # see `without`
    _stand_ins: Tensor | None = None  # see `standing_in`
    _is_path_alone = False
    _kept: dict[Hashable, Any] | None = None  # see `fitting`

    def __init__(
        self,
        names: Sequence[str],
        value_channels: int,
        signature: PathKernel | None,
        *,
        channels: int,
        transform: Callable[[Tensor], Tensor] | None = None,
        active_dims: Sequence[int] | Tensor | None = None,
    ) -> None:
        super().__init__(
            None, channels=channels, normalize=False, transform=None, active_dims=active_dims, batch_shape=None
        )
        self.names = list(names)
        self.value_channels = value_channels
        self.signature = signature
        self.transform = transform  # last among the submodules, as when a default kernel is given it later
        self._layout = families_of(names, value_channels)  # of a description's header
        self._families = [family for family in self._layout if family.names]

        self.register_buffer("line_share", torch.tensor(0.0))
        self.register_buffer("worth", -torch.ones(len(self.sources)))
        self.register_buffer("emphasis", torch.zeros(QUARTERS))
        self._memo = Memo()

        self._effect_shapes: dict[tuple[str, int], tuple[int, ...]] = {("path", 0): (1, 1), ("kind", 0): (KINDS, 1, 1)}
        self._scale_shapes: dict[tuple[str, int], tuple[int, ...]] = {}
        for position, family in enumerate(self._families):
            views = len(family.names)
            members = _count_members(family)
            effects = {"view": (1, views, 1), "view and kind": (KINDS, views, 1), "member": (1, 1, members)}
            scales = {"group": (1, family.groups), "view and group": (views, family.groups)}
            scales["lengthscale"] = (views, members)
            if family.channels_in_group:
                scales |= {"number": (1, sum(family.sizes) // family.channels_in_group), "band": (1, views * BANDS)}
            self._effect_shapes |= {(name, position): shape for name, shape in effects.items()}
            self._scale_shapes |= {(name, position): shape for name, shape in scales.items()}
        for name, shapes in (("raw_effects", self._effect_shapes), ("raw_scales", self._scale_shapes)):
            self.register_parameter(name, nn.Parameter(torch.zeros(sum(map(math.prod, shapes.values())))))
            register_prior(self, f"{name}_prior", NormalPrior(0.0, 1.0, validate_args=False), name)

    @property
    def count_parts(self) -> int:
        """The number of Grams in the sum, and of those from which they are made."""
        return sum(len(family.names) * (KINDS * _count_members(family) + family.groups) for family in self._families)

    @property
    @torch.no_grad()
    def moved(self) -> float:
        """The squared distance of the weights and the scales from where they start, in their priors' deviations."""
        return float(self.raw_effects.square().sum() + self.raw_scales.square().sum())

    @property
    def sources(self) -> list[tuple[int, slice]]:
        """What may be missing, as a family's position and its groups: each group of channels, and all the patterns."""
        sources = []
        for position, family in enumerate(self._families):
            each = [slice(group, group + 1) for group in range(family.groups)]
            sources += [(position, groups) for groups in (each if family.channels_in_group else [slice(None)])]
        return sources

    @contextmanager
    def without(self, source: int) -> Iterator[None]:
        """Inside, the second set of paths has the training paths' mean numbers for one of the `sources`."""
        self._hidden = source
        try:
            yield
        finally:
            self._hidden = None

    @contextmanager
    def standing_in(self, descriptions: Tensor) -> Iterator[None]:
        """Inside, these take the place of the second set of paths, of which there must be as many."""
        self._stand_ins = descriptions
        try:
            yield
        finally:
            self._stand_ins = None

    def unknown_variance(self, descriptions: Tensor, emphasis: Tensor) -> Tensor:
        """`(..., n, 1)`: what the gaps of described paths add to their variance, under a `(..., QUARTERS)` emphasis."""
        return self._unknown_variance(self._unpacked_views(descriptions), emphasis, *self._learned())

    def header_of(self, rows: Tensor) -> Tensor:
        """The first columns of descriptions' rows, which do not depend on their padding."""
        return rows[..., : sum(header_widths(self._layout))]

    def expect_windows(self) -> None:
        """Start with nearly all the weight on the line in the last point.

        What follows a window depends most on where it ends. Overlapping windows amount to too few paths to show that.
        """
        if LAST_POINT in self.names:
            self.line_share.fill_(LINE_SHARE)

    @contextmanager
    def fitting(self, *, path_alone: bool = False) -> Iterator[None]:
        """Compute only once whatever has no gradient. With `path_alone`, be the signature kernel and nothing else.

        It is a promise that inside, the kernel is asked for nothing but the Gram of one set of paths with itself.
        """
        self._kept = {}
        self._is_path_alone = path_alone
        try:
            yield
        finally:
            self._kept = None
            self._is_path_alone = False

    @property
    @torch.no_grad()
    def path_share(self) -> float:
        """The signature kernel's share of the weights."""
        of_path, others = self._weights()
        return float(of_path.sum() / sum((each.sum() for each in others), of_path.sum()))

    @torch.no_grad()
    def variances_by_view(self, descriptions: Tensor) -> dict[str, float]:
        """How much of the variance between `(n, length, channels)` described paths each view brings."""
        *_, numbers, paths = self._unpacked_views(descriptions)
        path_weight, learned = self._learned()
        grams = {} if self.signature is None else {PATH: path_weight * self._path_part(paths, None, paired=False)}
        for position, family in enumerate(self._families):
            alone = learned[position].weights * torch.eye(len(family.names)).to(path_weight)[:, None, :, None]
            own = learned[position]._replace(weights=alone)
            each = self._family_sum(position, numbers[position], None, own, paired=False)
            grams |= dict(zip(family.names, each, strict=True))
        return {name: variance_between_paths(gram) for name, gram in grams.items()}

    def extra_repr(self) -> str:
        """The settings that printing the kernel shows."""
        return f"channels={self.channels}"

    def _transformed(self, given: Tensor, find_padding: bool) -> PaddedPaths:
        return super()._transformed(given, find_padding=False)  # the signature kernel finds its own

    def _covariance(self, x: PaddedPaths, y: PaddedPaths | None, *, paired: bool) -> Tensor:
        u = self._unpacked_views(x.points)
        v = u if y is None else self._unpacked_views(y.points if self._stand_ins is None else self._stand_ins)
        if self._hidden is not None:
            position, groups = self.sources[self._hidden]
            v.by_family[position] = v.by_family[position].clone()
            v.by_family[position][..., groups, :, :] = 0
        other_paths = None if y is None else v.paths
        if self._is_path_alone:
            return self._path_part(u.paths, other_paths, paired=False)
        path_weight, learned = self._learned()
        of_views = torch.cat([each.variances.sum(-1) for each in learned], -1)
        weighted = u.beyond * pad(of_views, (1, 0), value=SHORTFALL_REACH**-2)[..., None, :]
        total = (weighted * v.beyond).sum(-1, keepdim=True) if paired else weighted @ v.beyond.mT
        if may_have(u.unknown > 0) and may_have(v.unknown > 0):
            variances = (self._unknown_variance(each, self.emphasis, path_weight, learned) for each in (u, v))
            total = total + own_variance(u.numbers, v.numbers, *variances, paired=paired)
        if self.signature is not None:
            total = total.addcmul(path_weight, self._path_part(u.paths, other_paths, paired=paired))
        for position, own in enumerate(learned):
            others = None if y is None else v.by_family[position]
            total = total + self._family_sum(position, u.by_family[position], others, own, paired=paired)
        return (total[..., 0] if paired else total).to(x.points.dtype)

    def _unknown_variance(
        self, paths: _Described, emphasis: Tensor, path_weight: Tensor, learned: list[_Learned]
    ) -> Tensor:
        # The patterns and the signature kernel read all channels, and are as unknown as those that count.
        of_parts = learned[0].variances.flatten(-2)[..., : paths.unknown.shape[-1] - 1]
        shares = pad(of_parts, (1, 0), value=_NEXT_TO_NOTHING)
        whole = torch.cat([each.variances.sum(-1) for each in learned], -1).sum(-1, keepdim=True)
        whole = whole + path_weight[..., 0] * (self.signature is not None)
        worth = (whole * shares / shares.sum(-1, keepdim=True))[..., None]
        # A view's unknown share is that of its level. A target that is a contrast, or a peak, loses far more by a gap.
        known = (1 - paths.quarters.detach()).clamp_min(0).pow(emphasis[..., None, :, None]).prod(-2)
        known = torch.cat([known.mean(-1, keepdim=True), known.tile(of_parts.shape[-1] // known.shape[-1])], -1)
        return (1 - (1 - paths.unknown) * known) @ worth

    def _unpacked_views(self, descriptions: Tensor) -> _Described:
        channels = descriptions.shape[-1]
        rows = descriptions.flatten(-2)
        paths = rows[..., points_in_header(self._layout, channels) * channels :]
        check_finite(paths.unflatten(-1, (-1, channels)), "x")
        beyond, unknown, quarters, numbers = self.header_of(rows).double().split(header_widths(self._layout), -1)
        parts = numbers.split([family.width for family in self._families], -1)
        by_family = [
            part.unflatten(-1, (family.groups, -1)).transpose(-3, -2)
            for part, family in zip(parts, self._families, strict=True)
        ]
        return _Described(beyond, unknown, quarters.unflatten(-1, (QUARTERS, -1)), numbers, by_family, paths)

    def _learned(self) -> tuple[Tensor, list[_Learned]]:
        """The signature kernel's weight, and the rest for each family."""

        def compute() -> tuple[Tensor, list[_Learned]]:
            path_weight, weights = self._weights()
            scales = _split(self.raw_scales, self._scale_shapes, SCALE_STDS)
            worths = self.worth.double().split(
                [each.groups if each.channels_in_group else 1 for each in self._families]
            )
            families = enumerate(zip(self._families, weights, worths, strict=True))
            return path_weight, [_on_scales(position, *family, scales) for position, family in families]

        raw = (self.raw_effects, self.raw_scales, self.line_share, self.worth)
        return self._recalled("learned", raw, compute)

    def _recalled(self, key: Hashable, sources: tuple[Tensor, ...], compute: Callable[[], Kept]) -> Kept:
        """Kept from one prediction to the next, while its sources stay equal. Comparing them would hold up a card."""
        is_differentiated = torch.is_grad_enabled() and any(each.requires_grad for each in sources)
        if is_differentiated or not self.raw_scales.is_cpu:
            return compute()
        settings = (self.raw_scales.dtype, torch.is_inference_mode_enabled())
        return self._memo.recall(key, settings, sources, compute)

    def _weights(self) -> tuple[Tensor, list[Tensor]]:
        """That of the signature kernel, `(..., 1, 1)`, and each family's `(..., KINDS, views, members)`."""
        effects = _split(self.raw_effects, self._effect_shapes, EFFECT_STDS)
        total = 0 if self.signature is None else PATH_SHARE
        total += sum(KINDS * len(family.names) * min(_count_members(family), 2) for family in self._families)
        unit = (1 - self.line_share.double()) / total
        weights = []
        for position, family in enumerate(self._families):
            own = (effects[name, position] for name in ("view", "view and kind", "member"))
            # The parts for single groups start, between them, with the weight of the part for all.
            sharers = indices([1] + [family.groups] * (_count_members(family) - 1), like=self.raw_effects)
            weights.append(sum(own, effects["kind", 0]).exp() * (unit / sharers))
        if LAST_POINT in self.names:
            names = self._families[0].names
            is_line = indices([name == LAST_POINT and kind == 0 for kind in range(KINDS) for name in names], like=unit)
            weights[0] = weights[0] * (1 + is_line.view(KINDS, -1, 1) * (self.line_share / unit))
        return effects["path", 0].exp() * (PATH_SHARE * unit), weights

    def _path_part(self, x: Tensor, y: Tensor | None, *, paired: bool) -> Tensor:
        assert self.signature is not None
        values = self.solved(self.signature, x, x if y is None else y, diag=paired)
        return values[..., None] if paired else values

    def solved(self, kernel: PathKernel, x: Tensor, y: Tensor, *, diag: bool) -> Tensor:
        """A signature kernel's values, which are kept while `fitting` if they need no gradient."""

        def solve() -> Tensor:
            is_kept = self._kept is not None and not any(each.requires_grad for each in (x, *kernel.parameters()))
            with checking_at_once() if is_kept else nullcontext():
                return to_dense(kernel.forward(x, y, diag=diag))

        return self.once(kernel, solve)

    def _family_sum(self, position: int, x: Tensor, y: Tensor | None, learned: _Learned, *, paired: bool) -> Tensor:
        """`(..., n, m)`: the weighted sum of one family's parts. If `paired`, m is 1."""
        family = self._families[position]
        gains, shares, rates, weights, _ = learned

        def scaled(numbers: Tensor) -> _Side:
            numbers = numbers if gains is None else numbers * gains
            return _Side(numbers, numbers.square() @ _owners(family, like=x))

        def side(numbers: Tensor) -> _Side:
            compute = partial(scaled, numbers)
            return compute() if gains is None else self._recalled(position, (gains, numbers), compute)

        def tile(u: _Side, v: _Side, place: str) -> Tensor:
            products = partial(_products, u, v, family, paired=paired)
            squares = (u.squares.movedim(-1, -3)[..., None], v.squares.movedim(-1, -3).unsqueeze(-1 if paired else -2))
            parts = self.once(
                (position, place), lambda: _parts(self.once((position, place, 0), products), *squares, shares, rates)
            )
            return _weighted(weights, parts)

        u = self.once((position, 0), lambda: side(x))
        v = None if y is None else side(y)
        if paired:
            return tile(u, v or u, "")
        # Outside a fit there may be any number of paths, whose parts are not kept for the backward pass.
        recompute = self._kept is None and torch.is_grad_enabled()
        return _in_tiles(tile, u, v, "", recompute=recompute)

    def once(self, key: Hashable, compute: Callable[[], Kept]) -> Kept:
        """While `fitting`, a tensor or a sequence of them that needs no gradient is kept for the next step."""
        if self._kept is None:
            return compute()
        if key in self._kept:
            return self._kept[key]
        result: Any = compute()
        if not any(each.requires_grad for each in ([result] if isinstance(result, Tensor) else result)):
            self._kept[key] = result
        return result


def variance_between_paths(gram: Tensor) -> float:
    """That of a function that is drawn from a Gram matrix."""
    return max(0.0, float(gram.diagonal().mean() - gram.mean()))


def _on_scales(
    position: int, family: Family, weights: Tensor, worth: Tensor, scales: dict[tuple[str, int], Tensor]
) -> _Learned:
    """From the weights and the worth of the family at this position, and the logarithms of all the scales."""
    sizes = indices(family.sizes, like=weights)[:, None]
    shares = (scales["group", position] + scales["view and group", position]).exp() / family.groups
    rates = (-2 * scales["lengthscale", position]).exp() / sizes
    linear, smooth = weights.unbind(-3)
    linear = linear / sizes
    gains = None
    squares = sizes[:, 0]
    if family.channels_in_group:
        of_numbers = scales["number", position].repeat_interleave(family.channels_in_group, -1)
        gains = (of_numbers + scales["band", position][..., _bands(family, like=weights)]).exp()[..., None, :]
        squares = gains[..., 0, 0, :].square() @ _owners(family, like=weights)
    variances = shares * (squares[..., None] * linear[..., :1] + smooth[..., :1] / shares.sum(-1, keepdim=True))
    if _count_members(family) > 1:
        variances = variances + squares[..., None] * linear[..., 1:] + smooth[..., 1:]
    # The prior leaves an idle channel some weight, and gives views that agree less than they explain together.
    totals = variances.sum(-2 if family.channels_in_group else (-2, -1), keepdim=True)
    variances = variances * torch.where(worth < 0, 1, worth / totals)
    return _Learned(gains, shares, rates, torch.stack([linear, smooth], -3), variances)


def _count_members(family: Family) -> int:
    """A view has parts for all its groups together and, if they are groups of channels, for each alone."""
    return 1 + family.groups if family.channels_in_group and family.groups > 1 else 1


def _split(
    raw: Tensor, shapes: dict[tuple[str, int], tuple[int, ...]], stds: dict[str, float]
) -> dict[tuple[str, int], Tensor]:
    """The logarithms that a `(..., size)` raw parameter holds, by their name and their family's position."""
    parts = raw.double().split([math.prod(shape) for shape in shapes.values()], -1)
    return {
        key: stds[key[0]] * part.unflatten(-1, shape) for (key, shape), part in zip(shapes.items(), parts, strict=True)
    }


def _owners(family: Family, *, like: Tensor) -> Tensor:
    """`(numbers in a group, views)`: 1 where a number belongs to a view."""
    return _owner_matrix(tuple(family.sizes), like.device)


@cache
@torch.inference_mode(False)
def _owner_matrix(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.block_diag(*(torch.ones(size, 1, dtype=torch.float64, device=device) for size in sizes))


def _bands(family: Family, *, like: Tensor) -> Tensor:
    """`(numbers in a group,)`: each one's band, counted through all the views."""
    return indices(_band_numbers(tuple(family.sizes), family.channels_in_group), like=like)


@cache
def _band_numbers(sizes: tuple[int, ...], channels: int) -> list[int]:
    counts = [size // channels for size in sizes]
    bands = [view * BANDS + number * BANDS // count for view, count in enumerate(counts) for number in range(count)]
    return [band for band in bands for _ in range(channels)]


def _in_tiles(
    tile: Callable[[_Side, _Side, str], Tensor], u: _Side, v: _Side | None, place: str, *, recompute: bool
) -> Tensor:
    """A Gram, halved until the parts of a tile stay in the cache. A v of None is u, and no tile is made twice.

    `place` names the present part of the whole Gram. With `recompute`, such a part is made again in the backward pass.
    """
    columns = (v or u).squares.shape[-2]
    count = u.squares.shape[-2]
    if u.squares.numel() * columns <= _ENTRIES_AT_ONCE or max(count, columns) == 1:
        if recompute and place:
            return checkpoint(tile, u, v or u, place, use_reentrant=False)
        return tile(u, v or u, place)
    part = partial(_in_tiles, tile, recompute=recompute)
    if v is None:
        first, second = u.halves()
        across = part(first, second, place + "c")
        upper = torch.cat([part(first, None, place + "a"), across], -1)
        return torch.cat([upper, torch.cat([across.mT, part(second, None, place + "b")], -1)], -2)
    if count >= columns:
        return torch.cat([part(half, v, place + name) for half, name in zip(u.halves(), "ab", strict=True)], -2)
    return torch.cat([part(u, half, place + name) for half, name in zip(v.halves(), "ab", strict=True)], -1)


def _products(u: _Side, v: _Side, family: Family, *, paired: bool) -> Tensor:
    """`(..., views, groups, n, m)`: the inner products of each view's numbers."""
    if paired:
        sums = u.squares if v is u else (u.numbers * v.numbers) @ _owners(family, like=u.numbers)
        return sums.movedim(-1, -3)[..., None]
    views = zip(u.numbers.split(family.sizes, -1), v.numbers.mT.split(family.sizes, -2), strict=True)
    return torch.stack([first @ second for first, second in views], -4)


def _parts(products: Tensor, u_squares: Tensor, v_squares: Tensor, shares: Tensor, rates: Tensor) -> list[Tensor]:
    """The linear and the smooth parts of all groups together, and then any of each. All are like `products`.

    The squares are the products of each row, and of each column, with itself. `shares` and `rates` are as in
    `_Learned`.
    """

    def smooth(products: Tensor, u_squares: Tensor, v_squares: Tensor, rates: Tensor) -> Tensor:
        return torch.addcmul((1 + rates * u_squares) + rates * v_squares, products, rates, value=-2).reciprocal_()

    def pooled(values: Tensor) -> Tensor:
        return (shares[..., None, :] @ values.flatten(-2)).unflatten(-1, values.shape[-2:])

    rates = rates[..., None, None]
    together = pooled(products)
    parts = [together, smooth(together, pooled(u_squares), pooled(v_squares), rates[..., :1, :, :])]
    if rates.shape[-3] > 1:
        parts += [products, smooth(products, u_squares, v_squares, rates[..., 1:, :, :])]
    return parts


def _weighted(weights: Tensor, parts: list[Tensor]) -> Tensor:
    """`(..., n, m)`: the sum of `_parts` under their `(..., KINDS, views, members)` weights."""
    each = [kind for members in weights.tensor_split([1], -1) for kind in members.unbind(-3)]
    terms = [
        own.flatten(-2)[..., None, :] @ part.flatten(-2).flatten(-3, -2) for own, part in zip(each, parts, strict=False)
    ]
    return sum(terms[1:], terms[0])[..., 0, :].unflatten(-1, parts[0].shape[-2:])


def own_variance(u: Tensor, v: Tensor, u_variance: Tensor, v_variance: Tensor, *, paired: bool) -> Tensor:
    """`(..., n, m)`: a path's variance where it meets itself, and otherwise 0. If `paired`, m is 1.

    This is the term for what was not measured, in which a path is like no other. A path is known by its standardised
    numbers, `(..., n, width)`, and not by its position, so that its result does not depend on its batch. The variances
    are `(..., n, 1)` and `(..., m, 1)`.
    """
    width = u.shape[-1]
    angles = torch.arange(width * DIRECTIONS, dtype=u.dtype, device=u.device).square()
    directions = angles.cos().view(width, DIRECTIONS) / (SAME_DISTANCE * width**0.5)
    first, second = (each.detach() @ directions for each in (u, v))
    squares = (first - second).square().sum(-1, keepdim=True) if paired else sq_dist(first, second)
    return (-squares.clamp_max(_FAR)).exp() * (u_variance + (v_variance if paired else v_variance.mT)) / 2
