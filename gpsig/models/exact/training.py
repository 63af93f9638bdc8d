"""The search for an exact model's hyperparameters, and what is set from its held-out errors afterwards."""

import math
from contextlib import nullcontext

import torch
from gpytorch.models import ExactGP
from torch import Tensor, nn

from gpsig.data.relatives import Relatives
from gpsig.kernels.base import rows_held_fixed
from gpsig.models import entries, held_out
from gpsig.models.algebra import kronecker
from gpsig.models.exact.posterior import ExactPosterior
from gpsig.models.exact.scarcity import correlate_like, has_too_few_paths, uncorrelated
from gpsig.models.exact.search import Search
from gpsig.models.exact.sharing import join_processes, shared_gram
from gpsig.models.priors import LogPrior
from gpsig.models.signal_and_noise import needs_splitting, sample_positions, split_outputs
from gpsig.models.widening import has_many_parameters, widen


def train(model: ExactPosterior, steps: int, lr: float, verbose: bool, distributed: bool) -> None:
    """As `ExactPathGP.fit`, once the options have been checked."""
    relatives = model._relatives() if steps > 0 else None
    can_adjust = steps > 0 and not model.batch_shape
    is_scarce = can_adjust and has_too_few_paths(model, relatives)
    model.train()
    try:
        with uncorrelated(model) if is_scarce else nullcontext():
            _climb(model, steps, lr, verbose, distributed, relatives)
    finally:
        model.eval()
    if is_scarce:
        correlate_like(model, model._held_out_errors(relatives))
    if can_adjust and (is_scarce or relatives is not None or has_many_parameters(model)):
        widen(model, model._held_out_errors(relatives), relatives)


def _climb(
    model: ExactPosterior, steps: int, lr: float, verbose: bool, distributed: bool, relatives: Relatives | None
) -> None:
    if steps > 0 and relatives is None and needs_splitting(model):
        _split_outputs(model)
        if distributed:  # each has rounded in its own way
            join_processes(model, *model._observed_data())
    learned = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if learned:
        with rows_held_fixed(model.covar_module, model.train_inputs[0]):
            _search(model, learned, distributed, relatives).run(steps, lr, verbose)


@torch.no_grad()
def _split_outputs(model: ExactPosterior) -> None:
    if not model.batch_shape:
        chosen = sample_positions(model.train_targets)
        rows = model.transform_inputs(model.train_inputs[0])[chosen]
        residuals = model._standardised(model.train_targets[chosen]) - model._prior_mean(rows)
        split_outputs(model, model._gram(rows), residuals)


def _search(
    model: ExactPosterior, learned: list[nn.Parameter], distributed: bool, relatives: Relatives | None
) -> Search:
    """A search whose loss is minus GPyTorch's `ExactMarginalLogLikelihood`, with its constants worked out once."""
    (rows,) = model.train_inputs
    targets = model._standardised(model._with_output_axis(model.train_targets)).detach()
    log_prior = LogPrior(model)
    constants = (model.target_scale * math.sqrt(2 * math.pi)).log().where(~targets.isnan(), 0)
    constant_for_each_target = float(constants.mean())

    def log_density() -> Tensor:
        inputs = model.transform_inputs(rows)
        gram = shared_gram(model._gram, inputs) if distributed else model._gram(inputs)
        log_likelihood = _log_likelihood(model, inputs, gram, targets, relatives)
        total = log_likelihood.sum() if log_likelihood.ndim else log_likelihood
        return log_prior.add_to(sum((term.loss() for term in ExactGP.added_loss_terms(model)), start=total))

    return Search(log_density, lambda total: constant_for_each_target - total / targets.numel(), learned, distributed)


def _log_likelihood(
    model: ExactPosterior, rows: Tensor, gram: Tensor, targets: Tensor, relatives: Relatives | None
) -> Tensor:
    """That of `(..., n, outputs)` standardised targets, less its constant."""
    noise = model._training_noise()
    residuals = targets - model.mean_module(rows)[..., None]
    signal = model._signal()
    if signal is None:
        covariance = gram + noise.expand(targets.shape[:-1]).diag_embed()
        return held_out.log_density(covariance, residuals, relatives)
    if relatives is not None:
        return held_out.log_density_of_each_output(gram, signal, noise, residuals, relatives)
    if model._told_noise is None and residuals.ndim == 2:
        return kronecker.log_density(gram, signal, noise[0], residuals)
    covariance = entries.with_outputs(gram, signal) + entries.block_diagonal(noise, rows.shape[-2])
    return entries.log_density(covariance, residuals)
