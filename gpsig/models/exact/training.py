"""The search for an exact model's hyperparameters, and what is set from its held-out errors afterwards."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import combinations, pairwise
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import torch
from gpytorch.models import ExactGP
from linear_operator.utils.errors import NanError
from torch import Tensor, nn

from gpsig.data.relatives import Relatives
from gpsig.data.scaling import evenly_spaced
from gpsig.errors import NumericalError
from gpsig.gp.fit import Search, log_likelihood
from gpsig.gp.gaussian import LeaveOneOut
from gpsig.gp.priors import LogPrior
from gpsig.kernels.base import rows_held_fixed
from gpsig.kernels.covariates import ViewsAndCovariateKernel
from gpsig.kernels.tree import Operation, leaves
from gpsig.kernels.views import SumOfViews
from gpsig.models.base import Factorised
from gpsig.models.calibration import widen
from gpsig.models.outputs import (
    correlate_like,
    has_too_few_paths,
    needs_splitting,
    sample_positions,
    split_outputs,
    uncorrelated,
)
from gpsig.runtime.autograd import frozen, restored
from gpsig.runtime.distributed import (
    all_agree,
    count_processes,
    on_first_process,
    own_rank,
    require_group,
    summed,
    take_first_state,
)
from gpsig.runtime.memory import require_memory
from gpsig.storage.fingerprints import are_same, checksum
from gpsig.storage.migrations.state import LAYOUT
from gpsig.transforms.describing import Describing
from gpsig.views.curves import QUARTERS

if TYPE_CHECKING:
    from gpsig.models.exact.model import ExactPathGP


STEPS = 40  # by default, for any kernel but a sum of views
CALIBRATING_PATHS = 2048  # enough for the errors' mean square to be within a few per cent

# A sum of views.
SCALE_STEPS = 20  # by default
PATH_STEPS = 1.5  # on the signature kernel alone, for each of those
WEIGHT_STEPS = 20  # they cost little, since every Gram is kept
NOISE_STEPS = 12
MOST_PATHS = 512  # from which the weights are learned
# The scales are learned from so many, or from a share of all the paths if that is more.
SCALE_PATHS = 160
SCALE_SHARE = 1 / 8
LEAST_PATH_SHARE = 0.5  # of the weights; with less, the signature kernel's costly gradient would change little
PATHS_OF_CLASS = 4  # that a sample holds, if the class has them, even if others must then be left out
PROBED_PATHS = 48  # on which the worth of each channel is measured
EMPHASES = (0, 0.25, 0.5, 1, 2, 4, 8, 16, 32)  # between which that on each quarter is interpolated
MOST_LOST = 0.9
LABEL_NOISE_SHARE = 0.5  # of the held-out error, where nothing can be predicted
COPIES_OF_PARTS = 2  # that the gradients of their scales need


class FitOptions(NamedTuple):
    """Those of `ExactPathGP.fit`."""

    steps: int
    lr: float = 0.1
    calibrate: bool = True
    distributed: bool = False
    verbose: bool = False


def train(model: ExactPathGP, relatives: Relatives | None, options: FitOptions) -> float:
    """As `ExactPathGP.fit`, except that 0 steps weigh the views. Returns the factor on the variances."""
    is_scarce = not model.batch_shape and has_too_few_paths(model, relatives)
    model.train()
    try:
        with uncorrelated(model) if is_scarce else nullcontext():
            _climb(model, relatives, options)
    finally:
        model.eval()
    if is_scarce:
        correlate_like(model, _held_out(model, relatives, CALIBRATING_PATHS)[0].standardised)
    # A kernel of the user's own is left at its likeliest values, unless the paths are known to mislead.
    may_be_too_sure = model._default_parts is not None or is_scarce or relatives is not None
    if options.calibrate and may_be_too_sure and not model.batch_shape:
        held_out, among_sample = _held_out(model, relatives, CALIBRATING_PATHS)
        return widen(model, held_out.standardised, among_sample)
    return 1.0


@torch.no_grad()
def floor_noise_of_labels(model: ExactPathGP, relatives: Relatives | None) -> None:
    """Before a fit to classes' indicators, keep their noise above a share of what the starting kernel leaves open.

    Many indicators are exactly equal. With no floor, a fit gains more by making some of them noiseless than by telling
    the classes apart. The better the classes are told, the smaller is that share.
    """
    held_out, _ = _held_out(model, relatives, SCALE_PATHS)
    unexplained = held_out.errors.square().nanmean().clamp_max(1)
    model.likelihood.noise_covar.raw_noise_constraint.lower_bound += LABEL_NOISE_SHARE * unexplained**2


def sample_of(targets: Tensor, most: int, *, balanced: bool = False) -> Tensor | slice:
    """At most so many of the paths with `(..., n, outputs)` targets, spread over the range of those.

    Each class, or other target that many paths have, gets its share of the paths. If `balanced`, all get equal shares.
    """
    count = targets.shape[-2]
    if count <= most:
        return slice(None)
    # Sorting makes the choice the same for any order of the paths.
    values = targets.reshape(-1, *targets.shape[-2:])[0].numpy(force=True)
    order = torch.from_numpy(np.lexsort(values.T))
    sizes = torch.from_numpy(np.nan_to_num(values))[order].unique_consecutive(dim=0, return_counts=True)[1]
    # Classes' indicators take about as many values as they have outputs.
    is_crowded = most / PATHS_OF_CLASS < len(sizes) <= min(count / 2, values.shape[1] + 1)
    if balanced or is_crowded:
        # One path of each of very many classes would show nothing of what a class has in common.
        least = PATHS_OF_CLASS if is_crowded else 1
        limit = next(limit for limit in range(least, count + least) if sizes.clamp_max(limit).sum() >= most)
        classes = [same[evenly_spaced(len(same), limit)] for same in order.split(sizes.tolist())]
        wanted = math.ceil(len(classes) * most / sum(map(len, classes))) if is_crowded else len(classes)
        order = torch.cat([classes[position] for position in evenly_spaced(len(classes), wanted).tolist()])
    return order[evenly_spaced(len(order), most)].sort().values


def _held_out(model: ExactPathGP, relatives: Relatives | None, most: int) -> tuple[LeaveOneOut, Relatives | None]:
    """For a sample of at most so many paths, with the relatives among those."""
    sample = sample_of(model._with_output_axis(model.train_targets), most)
    relatives = None if relatives is None else relatives[sample]
    return model._held_out(relatives, sample), relatives


def _climb(model: ExactPathGP, relatives: Relatives | None, options: FitOptions) -> None:
    if relatives is None and needs_splitting(model) and not model.batch_shape:
        chosen = sample_positions(model.train_targets)
        with torch.no_grad():
            rows = model.transform_inputs(model.train_inputs[0])[chosen]
            residuals = model._standardised(model.train_targets[chosen]) - model._prior_mean(rows)
            split_outputs(model, model._gram(rows), residuals)
        if options.distributed:  # each has rounded in its own way
            join_processes(model, *model._observed_data())
    kernel = None if model._default_parts is None else model._default_parts.kernel
    if isinstance(kernel, SumOfViews):
        _climb_in_rounds(model, kernel, relatives, options)
    else:
        _search(model, None, relatives, options._replace(steps=options.steps or WEIGHT_STEPS))


def _climb_in_rounds(model: ExactPathGP, kernel: SumOfViews, relatives: Relatives | None, options: FitOptions) -> None:
    """Learn a sum of views from samples of the paths, since the parts' Grams are kept."""
    targets = model._with_output_axis(model.train_targets)
    count = targets.shape[-2]
    weighed = min(count, MOST_PATHS)
    numbers = COPIES_OF_PARTS * kernel.count_parts * targets.shape[:-2].numel() * weighed**2 // 2
    job = f"Weighing {len(kernel.names)} views of {weighed:,} paths"
    require_memory(numbers * torch.float64.itemsize, targets.device, job, "Name fewer views.")
    if relatives is not None and relatives.are_windows:
        kernel.expect_windows()
    beside = next((part for part in model.covar_module.modules() if isinstance(part, ViewsAndCovariateKernel)), None)
    on_totals = None if beside is None else beside.on_totals
    signatures = [each for each in (kernel.signature, on_totals) if each is not None]
    of_path = [parameter for each in signatures for parameter in each.parameters()]
    scales = [kernel.raw_scales, *of_path]
    scaled = min(weighed, max(SCALE_PATHS, int(SCALE_SHARE * count)))

    def search(
        sample: Tensor | slice, fixed: list[nn.Parameter], steps: int, *, alone: bool = False, verbose: bool = False
    ) -> None:
        with kernel.fitting(path_alone=alone), frozen(fixed):
            _search(model, sample, relatives, options._replace(steps=steps, verbose=verbose))

    kernel.worth.fill_(-1)
    kernel.emphasis.zero_()
    # The noise is always found first, or the kernel would roughen to stand in for it.
    few = sample_of(targets, scaled, balanced=True)
    if options.steps and kernel.signature is not None and any(parameter.requires_grad for parameter in of_path):
        # At its starting scales the signature kernel may seem worth little, and would then never be improved.
        with restored(set(model.parameters()) - set(of_path)):
            search(few, of_path, WEIGHT_STEPS, alone=True)
            search(few, [], int(PATH_STEPS * options.steps), alone=True)
    search(few, [*(beside or kernel).parameters()], NOISE_STEPS)
    if options.steps:
        search(few, scales, WEIGHT_STEPS)
        share = kernel.path_share if beside is None else beside.path_share
        search(few, of_path if share < LEAST_PATH_SHARE else [], options.steps, verbose=options.verbose)
    # What the training paths lack is noise to them, so the noise is found again once its worth is known.
    with torch.no_grad():
        given = Factorised(model._gram, [model._as_one_block(model._gram, few)])
        changes = _changes_without_sources(model, kernel, few, given)
        kernel.worth.copy_(changes / _factor_on(model, beside))
        _measure_emphasis(model, kernel, given, _factor_on(model, beside))
    if not options.steps or scaled < count:
        search(sample_of(targets, weighed), scales, WEIGHT_STEPS, verbose=options.verbose)
    else:
        search(few, [*(beside or kernel).parameters()], NOISE_STEPS)
    kernel.worth.copy_(changes / _factor_on(model, beside))


def _changes_without_sources(
    model: ExactPathGP, kernel: SumOfViews, sample: Tensor | slice, given: Factorised
) -> Tensor:
    """For each of the kernel's `sources`, the mean squared change in standardised predictions without it."""
    probed = sample_of(model._with_output_axis(model.train_targets)[..., sample, :], PROBED_PATHS)
    # In their own order, the kernel might take them for the training set with itself.
    rows = model.train_inputs[0][..., sample, :][..., probed, :].flip(-2)
    means = model._query(rows, given).mean
    changes = []
    for source in range(len(kernel.sources)):
        with kernel.without(source):
            changes.append((model._query(rows, given).mean - means).square().mean())
    return torch.stack(changes)


def _measure_emphasis(model: ExactPathGP, kernel: SumOfViews, given: Factorised, factor: Tensor | float) -> None:
    """Set that under which losing a quarter of a path adds as much variance as it changes the predictions.

    `factor` is that on the sum of views.
    """
    parts = model._default_parts
    (rows,) = model.train_inputs
    if parts is None or parts.probes is None or rows.ndim > 2:
        return
    points = parts.probes[: len(rows)].padded().points.to(rows)
    quarters = torch.arange(len(points), device=rows.device) % QUARTERS
    describing = cast(Describing, parts.features[-1])
    whole, gapped = describing.with_and_without(points, quarters)
    means = []
    for descriptions in whole, gapped:
        with kernel.standing_in(descriptions):
            means.append(model._query(rows[: len(points)].flip(0), given).mean)
    changes = (means[1] - means[0]).square().mean(1) / factor

    tried = rows.new_tensor(EMPHASES)[:, None].expand(-1, QUARTERS)
    added = (kernel.unknown_variance(gapped, tried) - kernel.unknown_variance(whole, tried))[..., 0]
    for quarter in range(min(QUARTERS, len(points))):
        is_lost = quarters == quarter
        variances = added[:, is_lost].mean(1).cummax(0).values
        # The variance levels off at the channels' whole worth. To reach that, the least gap would have to cost it all.
        wanted = changes[is_lost].mean().minimum(MOST_LOST * variances[-1])
        kernel.emphasis[quarter] = np.interp(wanted.item(), variances.cpu(), EMPHASES) if wanted > variances[0] else 0


@torch.no_grad()
def _factor_on(model: ExactPathGP, beside: ViewsAndCovariateKernel | None) -> Tensor | float:
    """That by which the sum of views enters the standardised targets' variance."""
    _, branches = next(iter(leaves(model.covar_module)))
    factors = [branch.kernel.outputscale for branch in branches if branch.operation is Operation.SCALE]
    signal = model._signal()
    factors += [] if signal is None else [signal.diagonal().mean()]
    factors += [] if beside is None or beside.on_totals is None else [beside.weight]
    return math.prod(factors)


def _search(
    model: ExactPathGP, sample: Tensor | slice | None, relatives: Relatives | None, options: FitOptions
) -> None:
    """Maximise GPyTorch's `ExactMarginalLogLikelihood`, of all the paths or of a sample."""
    shares_gram = options.distributed and sample is None  # a sample's is solved too soon to be worth sharing
    sample = slice(None) if sample is None else sample
    if isinstance(sample, Tensor):
        sample = sample.to(model.target_scale.device)
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if not learned:
        return
    rows = model.train_inputs[0][..., sample, :]
    targets = model._standardised(model._with_output_axis(model.train_targets))[..., sample, :].detach()
    relatives = None if relatives is None else relatives[sample]
    log_prior = LogPrior(model)
    constants = (model.target_scale * math.sqrt(2 * math.pi)).log().where(~targets.isnan(), 0)
    constant_for_each_target = float(constants.mean())

    def log_density() -> Tensor:
        inputs = model.transform_inputs(rows)
        gram = _shared_gram(model._gram, inputs) if shares_gram else model._gram(inputs)
        residuals = targets - model.mean_module(inputs)[..., None]
        total = log_likelihood(gram, model._signal(), model._training_noise(sample), residuals, relatives).sum()
        return log_prior.add_to(sum((term.loss() for term in ExactGP.added_loss_terms(model)), start=total))

    def loss_of(total: float) -> float:
        return constant_for_each_target - total / targets.numel()

    with rows_held_fixed(model.covar_module, rows):
        Search(log_density, loss_of, learned, options.distributed).run(options.steps, options.lr, options.verbose)


def join_processes(model: nn.Module, *training_data: Tensor) -> None:
    """Check that every process has the same job, and give them all the first one's values."""
    require_group()
    shapes = {name: tuple(value.shape) for name, value in model.state_dict().items()}
    layout = model.state_dict()[LAYOUT].tolist()
    learned = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    sizes = [tuple(tensor.shape) for tensor in training_data]
    checksums = [checksum(tensor) for tensor in training_data]
    if training_data[0].ndim != 2:
        raise ValueError("A batch of fantasy models cannot be fitted with distributed=True. Leave it out.")
    is_like_first = are_same(checksums, on_first_process(lambda: checksums))
    if not all_agree([shapes, layout, learned, sizes, is_like_first]):
        raise ValueError(
            "With distributed=True the processes share one Gram, so each must make the same model of the same paths "
            "and targets, in the same order. To fit a model of its own in each, leave it out."
        )
    take_first_state(model)


def _shared_gram(gram: Callable[..., Tensor], rows: Tensor) -> Tensor:
    """`gram(rows)`, of which this process solves only its own blocks. Each does the rest of a step for itself.

    The gradient flows through those alone, times the number of processes. So the mean of the processes' gradients is
    the true one, for these parameters and for all the others alike.
    """
    count = len(rows)
    own_part = rows.new_zeros(count, count)
    failure = None
    try:
        for first, second in _own_blocks(count):
            block = gram(rows[first]) if first == second else gram(rows[first], rows[second])
            own_part[first, second] = block
            if first != second:
                own_part[second, first] = block.mT
    except NanError as error:
        failure = error
    # A process that failed alone would leave the others waiting for it.
    if summed(rows.new_tensor(failure is not None)):
        raise failure or NumericalError("Another process could not solve its part of the Gram. See its error.")
    whole = summed(own_part.detach().clone())
    return whole + count_processes() * (own_part - own_part.detach())


def _own_blocks(count: int) -> list[tuple[slice, slice]]:
    """With two parts of the rows for each process, each gets as many blocks on the diagonal, and as many above it."""
    processes = count_processes()
    bounds = [count * part // (2 * processes) for part in range(2 * processes + 1)]
    parts = [slice(start, stop) for start, stop in pairwise(bounds) if stop > start]
    blocks = [*zip(parts, parts, strict=True), *combinations(parts, 2)]
    return blocks[own_rank() :: processes]
