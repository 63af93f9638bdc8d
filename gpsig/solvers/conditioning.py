"""Tells from a path's solution against itself whether it can be solved to a tolerance, and splits steps until it can.

An error made part-way along a path is carried on by the rest of it. With P the signature so far, Q that of the rest and
S the whole, it grows by the path's condition, max |P| |Q| / |S|. These norms come from solving the path against itself,
forwards and backwards. A path is accurate if its rounding error times its squared condition is within the tolerance.
Nearly every set of paths passes by far, so a screen first takes the worst of each figure over the whole set.

For a series of fixed order to reach the PDE's solution, long steps are split until the truncation error times the
condition is within the tolerance too. Conditions, and the limits on them, are squared.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.linalg import vector_norm
from torch.nn.functional import pad

from gpsig.runtime.memo import Memo
from gpsig.runtime.postponing import passes
from gpsig.solvers.profiles import pointwise
from gpsig.solvers.tile import X_AXIS, Backend, Lift, Profile, Solution, Tile, TilePaths
from gpsig.solvers.tiling import join_paths, lengthen, solve, solve_together

Figure = TypeVar("Figure", Tensor, float)

ADAPTIVE_ORDER = {torch.float64: 8, torch.float32: 6}  # that stands for the PDE's solution
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 1e-4}
_LARGEST = {torch.float64: 2.0**900, torch.float32: 2.0**50}  # leaves room for gradients
_UNBOUNDED_PROFILES = (Profile.INNER, Profile.CUSTOM)  # every other profile is at most 1
_LEAST_SQUARE = 0.5  # a path's kernel with itself is at least 1, so one below this is all error

LONGEST_STEP = 1000  # a longer step leaves float64's range by itself
_MOST_REFINEMENTS = 8

# The parts of the tolerance that go to rounding, and to truncating each of a pair's two paths.
_ROUNDING_PART = 1 / 2
_TRUNCATION_PART = 1 / 4
_TRUNCATION_AIM = 1 / 8  # splitting aims lower, because it changes the estimate of the condition

_STRETCHES = (1.15, 1.3, 1.5, 1.75, 2)  # factors to try on the length of part that is sure to be short enough


class SolveOptions(NamedTuple):
    """How a caller wants its paths solved, and so what accuracy it is promised."""

    backend: Backend
    order: int | None  # None for the PDE's solution
    dtype: torch.dtype  # of the result
    lift_precision: torch.dtype  # the dtype in which the static kernel is evaluated
    normalize: bool
    memo: Memo | None = None
    # From a side, "x" or "y", and a flat position in its (G, n) paths, to what follows "Path" in a refusal.
    name_path: Callable[[str, int], str] = lambda side, position: str(position)
    paired: bool = False  # whether each value stands alone, and not in a Gram whose diagonal gives it a scale

    @property
    def precision(self) -> torch.dtype:
        """The dtype whose tolerance is promised."""
        return torch.float32 if torch.float32 in (self.dtype, self.lift_precision) else torch.float64

    @property
    def tolerance(self) -> float:
        """The largest error of a normalised value, or of any other relative to max(1, |k|)."""
        return _TOLERANCE[self.precision]


class Norms(NamedTuple):
    """The squared norms of N paths' signatures, in units of `own.start`."""

    own: Tile  # as `against_themselves` makes it
    squares: Tensor  # (N, 1, 1): |S|², each path's kernel with itself
    prefixes: Tensor  # (N, 1, 1, L - 1): |P|² before each step
    suffixes: Tensor | None  # |Q|² likewise, if the paths were solved backwards


def against_themselves(sides: Sequence[TilePaths], job: Tile) -> Tile:
    """Every path of `sides` against itself, as a batch of its own, with the job's lift, order and start."""
    length = max(paths.points.shape[2] for paths in sides)
    joined = join_paths([lengthen(paths, length) for paths in sides], X_AXIS)
    alone = joined.map(lambda part: part.reshape(-1, 1, *part.shape[2:]))
    lift = job.lift.repeated(joined.points.shape[X_AXIS])
    return Tile(alone, alone, lift, job.order, start=job.start, traced=True, mirrored=True)


def solves_for_each_path(device: torch.device) -> int:
    """A bound often spares the backwards solve. On a device the host would wait to see it, so both go at once."""
    return 1 if device.type == "cpu" else 2


def find_norms(own: Tile, backend: Backend, others: Sequence[Tile] = ()) -> tuple[Norms, list[Solution]]:
    """The paths' norms from a single launch, and the solutions of `others` that share it."""
    both_ways = solves_for_each_path(own.x.points.device) == 2
    forwards, *solutions = solve_together([own, *others, _backwards(own)] if both_ways else [own, *others], backend)
    suffixes = _as_suffixes(solutions.pop(), own.x) if both_ways else None
    assert forwards.trace is not None
    return Norms(own, forwards.values, forwards.trace, suffixes), solutions


def _squared_condition(norms: Norms, backend: Backend) -> Tensor:
    """The square of each path's condition, `(N, 1, 1)`."""
    own, squares, prefixes, suffixes = norms
    if suffixes is None:
        suffixes = _as_suffixes(solve(_backwards(own), backend), own.x)
    # In logarithms, since the product could overflow. It has two factors of the start, and `squares` only one.
    log_whole = squares.clamp_min(own.start).log() + math.log(own.start)
    log_products = prefixes.abs().log() + suffixes.abs().log()
    return (log_products.amax(-1) - log_whole).exp().clamp_min(1)


def _backwards(own: Tile) -> Tile:
    """The reversed paths against themselves. Padding stays at the end."""
    points, step_weights, lengths = own.x.map(Tensor.detach)
    if lengths is None:
        paths = TilePaths(points, step_weights).map(lambda part: part.flip(2))
    else:
        mirrored = _mirrored_positions(own.x)
        step_weights = None if step_weights is None else step_weights.gather(2, mirrored[..., 1:])
        paths = TilePaths(points.take_along_dim(mirrored[..., None], 2), step_weights, lengths)
    return own._replace(x=paths, y=paths, lift=own.lift._replace(parameters=own.lift.parameters.detach()))


def _as_suffixes(backwards: Solution, paths: TilePaths) -> Tensor:
    """A reversed path's prefixes have the norms of the path's suffixes.

    The trace lacks the longest suffix, so the first entry may be another. It would only give a condition of 1.
    """
    trace = backwards.trace
    assert trace is not None
    if paths.lengths is None:
        return trace.flip(-1).roll(1, -1)
    steps = trace.shape[-1]
    return trace.gather(-1, _mirrored_positions(paths)[:, :, None, :-1] % steps)


def _mirrored_positions(paths: TilePaths) -> Tensor:
    """Each point's position in the reversed path, `(N, 1, L)`."""
    positions = torch.arange(1, paths.points.shape[2] + 1, device=paths.points.device)
    return (paths.true_lengths[..., None] - positions).clamp_min(0)


class Arithmetic(NamedTuple):
    """The precisions in which a job is done."""

    given: torch.dtype  # of the points
    working: torch.dtype  # of the solver
    static: torch.dtype  # of the static kernel's values

    def rounding_error(self, length: Figure, largest_point: Figure, largest_static_value: Figure) -> Figure:
        """That of a path whose condition is 1: from its sums, its points and its static kernel."""
        epsilon = torch.finfo(self.working).eps
        static_epsilon = max(epsilon, torch.finfo(self.static).eps)
        # Casting the points to a narrower dtype costs digits in proportion to their size. Without a cast the factor
        # is 0, which still turns a point that is not finite into a NaN. So that needs no check of its own.
        cost_of_cast = 1 if self.working != self.given else 0
        roundings = length + cost_of_cast * largest_point  # the sums along a path round once at each point
        # One rounding errs by half an epsilon. A cell's increment is made of four values of the static kernel.
        return (epsilon / 2) * roundings + (2 * static_epsilon) * largest_static_value


class Verdict(NamedTuple):
    """What is known of each path."""

    in_range: Tensor  # whether it stays clear of overflow
    accurate: Tensor  # whether its error is within the tolerance

    @property
    def safe(self) -> Tensor:
        return self.in_range & self.accurate


@torch.no_grad()
def pass_screen(sets: Sequence[Norms], arithmetic: Arithmetic, tolerance: float) -> bool:
    """Whether every path is sure to be safe. If not, `judge` may still pass each. The host waits at most once."""
    if sets[0].own.start != 1:
        return False

    def are_all_safe(figures: list[float]) -> bool:
        count = len(figures) // len(sets)
        each_sets = [figures[start : start + count] for start in range(0, len(figures), count)]
        return all(_is_safe(norms, own, arithmetic, tolerance) for norms, own in zip(sets, each_sets, strict=True))

    return passes(torch.cat([figure for norms in sets for figure in _worst_figures(norms)]), are_all_safe)


def _worst_figures(norms: Norms) -> list[Tensor]:
    own, squares, prefixes, suffixes = norms
    points = own.x.points
    growth = prefixes if suffixes is None else prefixes * suffixes / squares[..., None]
    figures = [
        *_extremes(squares),
        _largest(growth.reshape(-1)),
        *_extremes(points),
        _largest(own.lift.parameters)[0],
    ]
    if _is_unbounded(own.lift):
        figures.append(_largest(pointwise(own.lift, points, points).view(-1)))
    return figures


def _is_safe(norms: Norms, figures: list[float], arithmetic: Arithmetic, tolerance: float) -> bool:
    """`judge`, for a path that has every one of `_worst_figures`. Any NaN fails a comparison."""
    least_square, largest_square, growth, least_point, greatest_point, *parameters = figures
    largest_point = max(-least_point, greatest_point)
    lift = norms.own.lift
    if norms.suffixes is None:
        peak = max(growth, largest_square)
        condition = peak * peak
    else:
        condition = max(growth, 1)
        peak = condition * largest_square  # since |Q| >= 1
    largest_static_value = parameters[-1] if _is_unbounded(lift) else sum(parameters[: len(lift.terms)])
    nan_unless_finite = 0 * sum(parameters)
    length = float(norms.own.x.points.shape[2])
    rounding = arithmetic.rounding_error(length, largest_point, largest_static_value + nan_unless_finite)
    return peak < _LARGEST[arithmetic.working] and condition * rounding <= tolerance and least_square > _LEAST_SQUARE


@torch.no_grad()
def rounding_errors(own: Tile, arithmetic: Arithmetic) -> Tensor:
    """`Arithmetic.rounding_error` for each path, `(N, 1, 1)`. It is NaN if a point or a parameter is not finite."""
    lift = own.lift
    points = own.x.points
    if _is_unbounded(lift):
        largest_static_value = pointwise(lift, points, points).abs().amax(-1)
    else:
        largest_static_value = lift.parameters[:, : len(lift.terms)].abs().sum(-1, keepdim=True)
    nan_unless_finite = 0 * lift.parameters.sum(-1, keepdim=True)
    largest_point = points.abs().amax((2, 3))
    lengths = own.x.true_lengths
    return arithmetic.rounding_error(lengths, largest_point, largest_static_value + nan_unless_finite)[..., None]


@torch.no_grad()
def judge(norms: Norms, limit: Tensor, backend: Backend, *, tight: bool = False) -> tuple[Verdict, Tensor]:
    """The verdict on paths whose squared condition may reach `limit`, and an upper bound on that of each.

    If `tight`, the bound is the condition itself.
    """
    own, squares, prefixes, suffixes = norms
    peak = torch.maximum(prefixes.abs().amax(-1), squares.abs())
    in_range = peak < _LARGEST[squares.dtype]
    # The rest of a path is its start undone and then the whole, so |Q| <= |P| |S|, and the condition is at most
    # the peak of |P|². That bound often saves the backwards solve.
    condition = (peak / own.start).square()
    if tight or suffixes is not None or not (condition <= limit).all():
        condition = torch.fmin(condition, _squared_condition(norms, backend))
    accurate = (condition <= limit) & (squares > _LEAST_SQUARE * own.start)
    return Verdict(in_range, accurate), condition


def _is_unbounded(lift: Lift) -> bool:
    return any(leaf.profile in _UNBOUNDED_PROFILES for leaf in lift.leaves)


def _extremes(values: Tensor) -> list[Tensor]:
    """The least and the greatest, as vectors of one number. Both are NaN if any value is."""
    return [extreme.view(1) for extreme in torch.aminmax(values)]


def _largest(values: Tensor) -> Tensor:
    """The largest size down the first axis, which is kept. A NaN counts as the largest."""
    return vector_norm(values, torch.inf, 0, keepdim=True)


class Errors(NamedTuple):
    """What each path may add to the error of a normalised value."""

    longest_part: Tensor  # of a step, once it is split
    dropped: Tensor  # from its steps' series
    truncation: Tensor  # that, grown by its condition
    rounding: Tensor


def refine(
    own: Tile, arithmetic: Arithmetic, options: SolveOptions, solve_own: Callable[[Tile], Norms], *, tight: bool
) -> tuple[Norms, Verdict, Errors]:
    """Split the steps of paths against themselves until every path is accurate, or until splitting cannot help.

    `solve_own` solves a tile like `own`. If `tight`, paths are solved backwards even where a bound on their conditions
    would do, to make the errors smaller.
    """
    tolerance = options.tolerance
    with torch.no_grad():
        step_lengths = step_norms(own.lift, own.x.points)
    rounding = rounding_errors(own, arithmetic)
    rounding_limit = _ROUNDING_PART * tolerance / rounding
    own = own.to(arithmetic.working)
    counts = torch.ones_like(step_lengths, dtype=torch.long)
    refined = own.x
    for _ in range(_MOST_REFINEMENTS):
        dropped = truncation(step_lengths, counts, own.order)[..., None]
        longest_part = (step_lengths / counts).amax(-1, keepdim=True)
        truncation_limit = (_TRUNCATION_PART * tolerance / dropped).square()
        norms = solve_own(own._replace(x=refined, y=refined))
        verdict, condition = judge(norms, torch.minimum(rounding_limit, truncation_limit), options.backend, tight=tight)
        if verdict.accurate.all() or not verdict.in_range.all():
            break
        if step_lengths.max() > LONGEST_STEP:
            verdict = verdict._replace(in_range=step_lengths.amax(-1, keepdim=True) <= LONGEST_STEP)
            break

        # Splitting cures no rounding. But while a step is too long for its series, the condition means nothing,
        # and may yet prove as low as 1.
        may_prove_low = dropped.isinf() & (rounding_limit > 1)
        if not (may_prove_low | (condition <= rounding_limit)).all():
            break
        allowed = _TRUNCATION_AIM * tolerance / torch.minimum(condition, rounding_limit).sqrt()
        needed = split_counts(step_lengths, allowed[..., 0], own.order)
        counts = torch.where(verdict.accurate, counts, torch.maximum(counts, needed))
        refined = split(own.x, counts)
    return norms, verdict, Errors(longest_part, dropped, dropped * condition.sqrt(), rounding * condition)


def step_norms(lift: Lift, points: Tensor) -> Tensor:
    """The length of each step in the static kernel's feature space, from `(G, n, L, F)` to `(G, n, L - 1)`."""
    with_itself = pointwise(lift, points, points)
    between_ends = pointwise(lift, points[:, :, 1:], points[:, :, :-1])
    return _distances(with_itself[..., 1:], with_itself[..., :-1], between_ends)


def distances_from_start(lift: Lift, points: Tensor) -> Tensor:
    """How far each point is from its path's first in the feature space, from `(G, n, L, F)` to `(G, n, L)`."""
    with_itself = pointwise(lift, points, points)
    with_start = pointwise(lift, points, points[:, :, :1].expand_as(points))
    return _distances(with_itself, with_itself[..., :1], with_start)


def truncation(norms: Tensor, counts: Tensor, order: int) -> Tensor:
    """What cutting the series drops from a path with each step in `counts` parts; infinite if a part is over 1."""
    part_norms = norms / counts
    dropped = (counts * part_norms ** (order + 1)).sum(-1) / math.factorial(order + 1)
    return dropped.masked_fill(part_norms.amax(-1) > 1, math.inf)


def split_counts(norms: Tensor, allowed: Tensor, order: int) -> Tensor:
    """An odd number of parts for each step that brings `truncation` within `allowed`."""
    longest_part = (allowed * math.factorial(order + 1) / norms.sum(-1)).pow(1 / order).clamp_max(1)
    counts = _odd_ceiling(norms / longest_part[..., None])
    # That is enough even if every part is so long. Most are shorter, which leaves room to split less.
    for stretch in _STRETCHES:
        fewer = _odd_ceiling(norms / (stretch * longest_part[..., None]))
        is_enough = truncation(norms, fewer, order) <= allowed
        counts = torch.where(is_enough[..., None], fewer, counts)
    return counts


def split(paths: TilePaths, counts: Tensor) -> TilePaths:
    """Divide each step's increment equally among an odd number of cells, `counts`.

    New points between the old ones would change the kernel. So a step from p to q becomes p, q, p, ..., q,
    with weights of 1/count, -1/count, ..., 1/count: each part is then the same fraction of the step.
    """
    ends = counts.cumsum(-1)  # the number of parts up to the end of each step
    batches, n, steps = counts.shape
    parts = torch.arange(int(ends.max()), device=ends.device).expand(batches, n, -1).contiguous()
    parts = torch.minimum(parts, ends[..., -1:] - 1)  # a path with fewer parts repeats its last point

    step_of_part = torch.searchsorted(ends, parts, right=True)
    later_parts = ends.gather(-1, step_of_part) - 1 - parts  # in the same step
    goes_back = later_parts % 2  # a step's last part goes forwards
    point_reached = pad(step_of_part + 1 - goes_back, (1, 0))
    signs = (1 - 2 * goes_back).to(paths.points.dtype)

    step_weights = signs / counts.gather(-1, step_of_part)
    lengths = paths.true_lengths + ends[..., -1] - steps
    return TilePaths(paths.points.take_along_dim(point_reached[..., None], 2), step_weights, lengths)


def _distances(first_squares: Tensor, second_squares: Tensor, inner_products: Tensor) -> Tensor:
    return (first_squares + second_squares - 2 * inner_products).clamp_min(0).sqrt()


def _odd_ceiling(numbers: Tensor) -> Tensor:
    return numbers.ceil().long() | 1  # setting the lowest bit adds 1 to an even number
