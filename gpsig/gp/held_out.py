"""Predicting observations without their relatives, and how far such errors can be trusted.

With no relatives, these are `gaussian`'s own quantities. Throughout, `K` is the covariance of the observations, noise
included. The densities and the predictions are differentiable.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from gpsig.data.relatives import Fold, Relatives
from gpsig.gp import entries, gaussian
from gpsig.gp.gaussian import LeaveOneOut

ENTRIES_AT_ONCE = 2**22  # in the matrices of a batch of folds or of outputs
EFFECTIVE_PARAMETERS = 15  # of one kernel; that is more than it has, since new paths also reach beyond the few seen


def log_density(covariance: Tensor, residuals: Tensor, relatives: Relatives | None) -> Tensor:
    """`gaussian.log_marginal_likelihood`, but with no observation predicted from a relative.

        Σᵢ log p(yᵢ | the observations that come before the first relative of i),    less `n m log(2π) / 2`.

    Along a chain of windows, that is validation from a rolling origin. One Cholesky factor gives every term.
    """
    if relatives is None:
        return gaussian.log_marginal_likelihood(covariance, residuals, gaussian.cholesky(covariance.detach()))
    order, before = (part.to(covariance.device, non_blocking=True) for part in relatives.in_sequence())
    root = gaussian.cholesky(covariance[..., order, :][..., order])
    white = gaussian.whiten(root, residuals[..., order, :])
    # Observation i is row i of the factor times the white residuals, of which those before its relatives are known.
    unknown = root * (torch.arange(len(order), device=order.device) >= before[:, None])
    variance = unknown.square().sum(-1, keepdim=True)
    return -((unknown @ white).square() / variance + variance.log()).sum((-2, -1)) / 2


def log_density_of_each_output(
    gram: Tensor, signal: Tensor, noise: Tensor, residuals: Tensor, relatives: Relatives
) -> Tensor:
    """The sum of the outputs' own `log_density`, with no correlations. The arguments are `fit.log_likelihood`'s."""

    def of_some(gram: Tensor, signals: Tensor, noises: Tensor, values: Tensor) -> Tensor:
        is_observed = ~values.isnan()
        covariance = signals[:, None, None] * gram[..., None, :, :] + noises.diag_embed()
        covariance = entries.without_missing(covariance, is_observed)
        return log_density(covariance, values.where(is_observed, 0)[..., None], relatives).sum(-1)

    noises = noise.diagonal(dim1=-2, dim2=-1).mT.expand(*noise.shape[:-3], -1, gram.shape[-1])
    at_once = max(1, ENTRIES_AT_ONCE // gram.numel())
    if at_once >= len(signal):
        return of_some(gram, signal.diagonal(), noises, residuals.mT)
    # Factoring again on the way back keeps the memory to that of a few outputs.
    parts = zip(
        signal.diagonal().split(at_once), noises.split(at_once, -2), residuals.mT.split(at_once, -2), strict=True
    )
    return torch.stack([checkpoint(of_some, gram, *part, use_reentrant=False) for part in parts]).sum(0)


def leave_out(root: Tensor, white_residuals: Tensor, relatives: Relatives | None) -> LeaveOneOut:
    """`gaussian.leave_one_out`, with each observation's relatives left out too.

    For the paths `F` of a fold, the covariance is `([K⁻¹]_FF)⁻¹`, and the errors are that times `[K⁻¹ residuals]_F`.
    """
    if relatives is None:
        return gaussian.leave_one_out(root, white_residuals)
    precision = torch.cholesky_inverse(root)
    weights = gaussian.unwhiten(root, white_residuals)

    def predict(removed: Tensor) -> LeaveOneOut:
        covariance = torch.linalg.inv(precision[..., removed[:, :, None], removed[:, None, :]])
        return LeaveOneOut(covariance @ weights[..., removed, :], covariance.diagonal(dim1=-2, dim2=-1)[..., None])

    return fold_by_fold(predict, relatives, 1, root.device)


def leave_out_entries(
    precision: Callable[[Tensor], Tensor], weights: Tensor, is_observed: Tensor, relatives: Relatives | None
) -> LeaveOneOut:
    """`leave_out` for correlated outputs, with the arguments of `entries.leave_one_out`.

    `precision` maps `(folds, size)` positions of paths to `(..., folds, size * outputs, size * outputs)` blocks.
    """
    if relatives is None:
        each_alone = torch.arange(weights.shape[-2], device=weights.device)[:, None]
        return entries.leave_one_out(precision(each_alone), weights, is_observed)

    def predict(removed: Tensor) -> LeaveOneOut:
        in_folds = (part[..., removed, :].flatten(-2) for part in (weights, is_observed))
        found = entries.leave_one_out(precision(removed), *in_folds)
        return LeaveOneOut(*(part.unflatten(-1, (removed.shape[1], -1)) for part in found))

    return fold_by_fold(predict, relatives, weights.shape[-1], weights.device)


def design_effect(errors: Tensor, relatives: Relatives | None) -> float:
    """How many paths with these `(n, outputs)` standardised errors are worth one independent path: at least 1.

    It is `Σᵢⱼ wᵢⱼ eᵢ·eⱼ / Σᵢ eᵢ·eᵢ`, where `wᵢⱼ` is how much the spans of i and j overlap. NaN are missing.
    """
    errors = errors.nan_to_num().double().cpu()
    if relatives is None or not errors.any():
        return 1.0
    # The double sum is the integral, along the line, of the squared sum of the errors whose spans cover each point.
    starts, ends = relatives.spans.T
    heights = errors / (ends - starts)[:, None].sqrt()
    places, order = torch.cat([starts, ends]).sort()
    sums = torch.cat([heights, -heights])[order].cumsum(0)[:-1]
    return max(1.0, float(sums.square().sum(1) @ places.diff().double() / errors.square().sum()))


def optimism(independent_paths: float, kernels: int = 1, moved: float = 0) -> float:
    """New squared errors over held-out ones, for a model of so many `kernels` with a few hyperparameters each.

    Those have seen every target, so held-out errors are too small by about their number over that of the paths.
    `moved` is the sum of squares of any further hyperparameters, which have standard normal priors. That counts those
    that the targets have decided, and each counts twice, as in Akaike's criterion.
    """
    return 1 + (kernels * EFFECTIVE_PARAMETERS + 2 * moved) / independent_paths


def fold_by_fold(
    predict: Callable[[Tensor], LeaveOneOut], relatives: Relatives, outputs: int, device: torch.device
) -> LeaveOneOut:
    """Each path's part of what `predict` gives, as `(..., folds, size, columns)`, for the fold that scores it."""
    predictions = []
    sources = torch.empty(len(relatives), dtype=torch.int64, device="cpu")
    done = 0
    for batch in _batches(relatives.folds(), outputs):
        predictions.append(predict(torch.stack([fold.removed for fold in batch]).to(device)))
        for removed, scored in batch:
            sources[removed[scored]] = torch.arange(done + scored.start, done + scored.stop, device="cpu")
            done += len(removed)
    joined = (torch.cat([each.flatten(-3, -2) for each in parts], -2) for parts in zip(*predictions, strict=True))
    return LeaveOneOut(*(part[..., sources.to(device), :] for part in joined))


def _batches(folds: list[Fold], outputs: int) -> Iterator[list[Fold]]:
    """Folds of one size."""
    by_size = defaultdict(list)
    for fold in folds:
        by_size[len(fold.removed)].append(fold)
    for size, alike in by_size.items():
        count = max(1, ENTRIES_AT_ONCE // (size * outputs) ** 2)
        yield from (alike[first : first + count] for first in range(0, len(alike), count))
