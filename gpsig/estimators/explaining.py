"""What a prediction owes to each stretch of a series, found by replacing that stretch."""

from collections.abc import Callable

import torch
from torch import Tensor

from gpsig.data.clocks import step_clock
from gpsig.data.padded import PaddedPaths
from gpsig.data.ragged import RaggedPaths
from gpsig.data.resampling import bin_means, interpolate, window_means
from gpsig.estimators.fitted import Fitted
from gpsig.views.series import are_usual, in_chunks

MOST_AVERAGE_POINTS = 256
MARGIN = 0.25  # of a stretch: each end is joined to the mean over this much beyond it, and not to one noisy point


def stretch_effects(
    fitted: Fitted, series: RaggedPaths, covariates: Tensor, stretches: int, loss: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """`(n, stretches, ...)`: what each series' prediction loses without each of its equal stretches.

    Args:
        fitted: The GP.
        series: The series to explain.
        covariates: `(n, k)`, theirs.
        stretches: The number of stretches.
        loss: From the GP's `(n, outputs)` means for whole series and for changed ones, to `(n, ...)`.
    """
    average = average_series(fitted.series)
    chunks = in_chunks(series)
    each_chunk = []
    for positions, chunk in zip(chunks.positions, chunks, strict=True):
        whole = fitted.predict_chunk(chunk, covariates[positions]).mean
        effects = []
        for stretch in range(stretches):
            changed = without_stretch(chunk, average, stretch, stretches)
            effects.append(loss(whole, fitted.predict_chunk(changed, covariates[positions]).mean))
        each_chunk.append(torch.stack(effects, dim=1))
    return chunks.join(each_chunk)


def average_series(series: RaggedPaths) -> Tensor:
    """`(points, channels)`: the mean of the usual series, each brought to one duration."""
    series = series[are_usual(series).nonzero()[:, 0]]
    points = min(MOST_AVERAGE_POINTS, int(series.lengths.median()))
    totals = [window_means(chunk, points).sum(0) for chunk in in_chunks(series)]
    return torch.stack(totals).sum(0) / len(series)


def without_stretch(series: PaddedPaths, average: Tensor, stretch: int, stretches: int) -> PaddedPaths:
    """The series following `average` through one of their equal stretches, tilted so that neither end has a jump."""
    lengths = series.lengths[:, None].double()
    progress = (step_clock(series) + 0.5) / lengths  # from 0 to 1, at the middle of each step
    usual = interpolate(average.expand(len(series), -1, -1), progress * len(average) - 0.5)
    first_offset, last_offset = _offsets_at_ends(series.points - usual, lengths, stretch, stretches)
    progress_in_stretch = (progress * stretches - stretch)[..., None]
    replacement = usual + first_offset.lerp(last_offset, progress_in_stretch)
    is_inside = (progress_in_stretch >= 0) & (progress_in_stretch < 1)
    return series.with_points(torch.where(is_inside, replacement, series.points))


def _offsets_at_ends(offsets: Tensor, lengths: Tensor, stretch: int, stretches: int) -> tuple[Tensor, Tensor]:
    """The means of `(n, length, channels)` offsets just before and just after a stretch, each `(n, 1, channels)`."""
    edges = (stretch + lengths.new_tensor([-MARGIN, 0, 1, 1 + MARGIN])) / stretches * lengths
    before, _, after = bin_means(offsets, edges).split(1, dim=1)
    # At an end of the series there is nothing to join up with.
    if stretches == 1:
        return torch.zeros_like(before), torch.zeros_like(after)
    if stretch == 0:
        return after, after
    if stretch == stretches - 1:
        return before, before
    return before, after
