"""What a path's curve probably was where it was not measured, and how much of it is then unknown."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from gpsig.data.gaps import bridge
from gpsig.data.resampling import at_times
from gpsig.data.scaling import without_wild_reach

MOMENTS = 48  # equally spaced through a path, between which the training paths' covariances are kept
LEAST_VARIANCE = 1e-4  # of a standardised channel at one moment


class UsualCourse(nn.Module):
    """How each standardised channel runs in the training paths, from their starts to their ends.

    A gap between two values gets the line between them. Before a channel's first value and after its last, it gets
    the regression on that value. So a ramp goes on rising, a random walk stays put, and noise returns to its mean.
    """

    means: Tensor
    covariances: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.register_buffer("means", torch.zeros(channels, MOMENTS, dtype=torch.float64))
        self.register_buffer("covariances", torch.zeros(channels, MOMENTS, MOMENTS, dtype=torch.float64))

    @staticmethod
    def sample(values: Tensor, gaps: Tensor, times: Tensor) -> Tensor:
        """`(n, MOMENTS, channels)`, for `learn`. A channel that has no value is NaN. Arguments are as in `forward`."""
        moments = times[:, -1:] * torch.linspace(0, 1, MOMENTS, dtype=times.dtype, device=times.device)
        line = bridge(values, gaps, times, 0, times.shape[1] - 1).line
        return at_times(line, times, moments).masked_fill(gaps.all(1, keepdim=True), torch.nan)

    def learn(self, samples: Tensor) -> None:
        """From the `sample` of some training paths."""
        is_known = ~samples.isnan()
        samples = without_wild_reach(samples.nan_to_num())
        counts = is_known.sum(0).clamp_min(1)
        means = samples.sum(0) / counts
        deviations = (samples - means) * is_known / counts.sqrt()
        self.means.copy_(means.T)
        self.covariances.copy_(torch.einsum("nsc,ntc->cst", deviations, deviations))

    def forward(self, values: Tensor, gaps: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """Fill the gaps of `(n, length, channels)` values, at `(n, length)` times from 0.

        Also give the share of each value's variance between paths that its neighbours leave open, or 0 if measured.
        """
        line, before, after = bridge(values, gaps, times, 0, times.shape[1] - 1)
        duration = times[:, -1:].detach()
        # Halfway lies between two moments, and the last bit of a time must not choose.
        progress = (times.detach() / duration.where(duration > 0, 1)).round(decimals=6)
        now = (progress * (MOMENTS - 1)).round().clamp(0, MOMENTS - 1).long()
        now = now[..., None].expand_as(values)
        channel = torch.arange(values.shape[-1], device=values.device)
        covariances = self.covariances.double()
        variances = covariances.diagonal(dim1=1, dim2=2) + LEAST_VARIANCE
        slopes = covariances / variances[:, None, :]
        left_open = (variances[:, :, None] - LEAST_VARIANCE - slopes * covariances) / variances[:, :, None]
        left_open = left_open.clamp(0, 1) * (1 - torch.eye(MOMENTS, device=values.device))

        earlier = now.gather(1, before)
        later = now.gather(1, after)
        is_absent = gaps.all(1, keepdim=True)
        is_outside = gaps & (before == after)
        deviation = (line - self.means[channel, earlier]).masked_fill(is_absent, 0)
        continued = self.means[channel, now] + slopes[channel, now, earlier] * deviation

        # Between two values, this is exact if the channel is a Markov process.
        first = left_open[channel, now, earlier]
        second = left_open[channel, now, later].masked_fill(is_outside, 1)
        unknown = first * second / (first + second - first * second).clamp_min(LEAST_VARIANCE)
        return continued.where(is_outside, line), unknown.masked_fill(is_absent, 1)
