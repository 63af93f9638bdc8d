"""The search for an exact model's hyperparameters, and what is set from its held-out errors afterwards."""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import TYPE_CHECKING, NamedTuple

import torch
from gpytorch.models import ExactGP
from torch import Tensor

from gpsig.data.relatives import Relatives
from gpsig.gp import entries, held_out, kronecker
from gpsig.gp.priors import LogPrior
from gpsig.gp.search import Search
from gpsig.kernels.base import rows_held_fixed
from gpsig.kernels.views import PATH, SumOfViews
from gpsig.models.defaults import evenly_spaced
from gpsig.models.exact.scarcity import correlate_like, has_too_few_paths, uncorrelated
from gpsig.models.exact.sharing import join_processes, shared_gram
from gpsig.models.signal_and_noise import needs_splitting, sample_positions, split_outputs
from gpsig.models.widening import widen
from gpsig.runtime.memory import require_memory

if TYPE_CHECKING:
    from gpsig.models.exact.model import ExactPathGP

MOST_PATHS = 512  # from which a sum of views is learned
BYTES_FOR_EACH_ENTRY = 24  # of its parts' Grams, with what the gradients of those that are learned need
LEARNED_VIEWS = 3  # whose scales are learned, beside the signature kernel's


class FitOptions(NamedTuple):
    """Those of `ExactPathGP.fit`."""

    steps: int
    lr: float
    calibrate: bool
    distributed: bool
    verbose: bool


def train(model: ExactPathGP, options: FitOptions) -> float:
    """As `ExactPathGP.fit`, once the options have been checked. Returns the factor on the variances."""
    if options.steps == 0:
        model.eval()
        return 1.0
    relatives = model._relatives()
    is_scarce = not model.batch_shape and has_too_few_paths(model, relatives)
    model.train()
    try:
        with uncorrelated(model) if is_scarce else nullcontext():
            _climb(model, relatives, options)
    finally:
        model.eval()
    if is_scarce:
        correlate_like(model, model._held_out_errors(relatives))
    # A kernel of the user's own is left at its likeliest values, unless the paths are known to mislead.
    may_be_too_sure = model._default_parts is not None or is_scarce or relatives is not None
    if options.calibrate and may_be_too_sure and not model.batch_shape:
        return widen(model, model._held_out_errors(relatives), relatives)
    return 1.0


def _climb(model: ExactPathGP, relatives: Relatives | None, options: FitOptions) -> None:
    if relatives is None and needs_splitting(model):
        _split_outputs(model)
        if options.distributed:  # each has rounded in its own way
            join_processes(model, *model._observed_data())
    kernel = None if model._default_parts is None else model._default_parts.kernel
    if not isinstance(kernel, SumOfViews):
        _search(model, None, relatives, options)
        return
    # The parts' Grams are kept, which only a sample has room for.
    sample = evenly_spaced(model.train_inputs[0].shape[-2], MOST_PATHS)
    rows = model.train_inputs[0][..., sample, :]
    entries_kept = kernel.weights()[1].numel() * rows.shape[:-1].numel() * rows.shape[-2]
    job = f"Weighing {len(kernel.views.names)} views of {rows.shape[-2]:,} paths"
    require_memory(BYTES_FOR_EACH_ENTRY * entries_kept, rows.device, job, "Name fewer views.")
    with kernel.learning_only([]):
        _search(model, sample, relatives, options._replace(verbose=False))
    # The signature kernel's starting scales may hide its worth, so they are learned in any case.
    with kernel.learning_only([PATH, *kernel.heaviest_views(LEARNED_VIEWS)]):
        _search(model, sample, relatives, options)


@torch.no_grad()
def _split_outputs(model: ExactPathGP) -> None:
    if not model.batch_shape:
        chosen = sample_positions(model.train_targets)
        rows = model.transform_inputs(model.train_inputs[0])[chosen]
        residuals = model._standardised(model.train_targets[chosen]) - model._prior_mean(rows)
        split_outputs(model, model._gram(rows), residuals)


def _search(model: ExactPathGP, sample: slice | None, relatives: Relatives | None, options: FitOptions) -> None:
    """Maximise GPyTorch's `ExactMarginalLogLikelihood`, of all the paths or of a sample."""
    shares_gram = options.distributed and sample is None  # a sample's is solved too soon to be worth sharing
    sample = sample or slice(None)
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
        gram = shared_gram(model._gram, inputs) if shares_gram else model._gram(inputs)
        log_likelihood = _log_likelihood(model, inputs, gram, targets, sample, relatives)
        total = log_likelihood.sum() if log_likelihood.ndim else log_likelihood
        return log_prior.add_to(sum((term.loss() for term in ExactGP.added_loss_terms(model)), start=total))

    def loss_of(total: float) -> float:
        return constant_for_each_target - total / targets.numel()

    with rows_held_fixed(model.covar_module, rows):
        Search(log_density, loss_of, learned, options.distributed).run(options.steps, options.lr, options.verbose)


def _log_likelihood(
    model: ExactPathGP, rows: Tensor, gram: Tensor, targets: Tensor, sample: slice, relatives: Relatives | None
) -> Tensor:
    """That of `(..., n, outputs)` standardised targets, less its constant."""
    noise = model._training_noise()
    residuals = targets - model.mean_module(rows)[..., None]
    signal = model._signal()
    if signal is None:
        covariance = gram + noise[..., sample].expand(targets.shape[:-1]).diag_embed()
        return held_out.log_density(covariance, residuals, relatives)
    noise = noise[..., sample, :, :]
    if relatives is not None:
        return held_out.log_density_of_each_output(gram, signal, noise, residuals, relatives)
    if model._told_noise is None and residuals.ndim == 2:
        return kronecker.log_density(gram, signal, noise[0], residuals)
    covariance = entries.with_outputs(gram, signal) + entries.block_diagonal(noise, rows.shape[-2])
    return entries.log_density(covariance, residuals)
