"""The views of curves, on the scales of the training paths."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gpsig.data.clocks import step_clock
from gpsig.data.padded import PaddedPaths
from gpsig.data.scaling import moments_without_wild_values
from gpsig.views.curves import CURVE_VIEWS, Curves, Pace

# A number that varies less than this is faded out, not magnified: its changes are as likely to be rounding.
FAINT_SPREAD = 1e-3  # of a standardised channel
FAINT_VARIANCE = 0.01  # of the median in its view
TAME_DEVIATIONS = 4.0  # beyond so many, a number levels off towards twice as many
_LARGEST = 1e100  # of a standardised value; products of two must not overflow
_NUMBERS_AT_ONCE = 2**17  # of the paths


class StandardisedViews(nn.Module):
    """Makes views of paths whose channels are standardised. Each number then has a spread of about 1.

    Args:
        names: Keys of `CURVE_VIEWS`.
        channels: Those of the paths, with any time.
        time_channel: Its position. Without one, the step number is the time.
    """

    pace: Tensor
    centres: Tensor
    gains: Tensor

    def __init__(self, names: Sequence[str], channels: int, time_channel: int | None) -> None:
        super().__init__()
        self.names = list(names)
        self.channels = channels
        self.time_channel = time_channel
        self.value_channels = channels - (time_channel is not None)
        self.numbers = [CURVE_VIEWS[name].numbers for name in names]
        self.register_buffer("pace", torch.ones(len(Pace._fields)))
        self.register_buffer("centres", torch.zeros(sum(self.numbers), self.value_channels))
        self.register_buffer("gains", torch.ones(sum(self.numbers), self.value_channels))

    @torch.no_grad()
    def learn(self, chunks: Sequence[Tensor]) -> StandardisedViews:
        """Take the scales from training paths. Each chunk is `(n, length, channels)`, of any length."""
        curves = [self._curves(chunk) for chunk in chunks]
        waits = torch.cat([each.times.diff().flatten() for each in curves])
        if (waits > 0).any():
            durations = torch.cat([each.duration for each in curves])
            self.pace = torch.stack([waits[waits > 0].median(), durations.median()])
        self.pace = self.pace.to(waits)
        numbers = torch.cat([self._read(chunk) for chunk in chunks])
        centres, spreads = (part.view_as(self.centres) for part in moments_without_wild_values(numbers.flatten(1)))
        variances = spreads.square().split(self.numbers)
        faint = torch.cat([each.quantile(0.5).expand_as(each) for each in variances]) * FAINT_VARIANCE + FAINT_SPREAD**2
        self.centres = centres
        self.gains = spreads / (spreads.square() + faint)
        return self

    def forward(self, paths: Tensor) -> Tensor:
        """The views of `(..., length, channels)` paths, end to end: `(..., numbers, value channels, 2)`, in float64."""
        return _tamed((self._read(paths) - self.centres) * self.gains)

    def extra_repr(self) -> str:
        return ", ".join(self.names)

    def _curves(self, paths: Tensor) -> Curves:
        # Means are differences of running totals, which would leave float32 few digits.
        paths = paths.double().clamp(-_LARGEST, _LARGEST)
        if self.time_channel is None:
            return Curves(paths, step_clock(PaddedPaths.from_repeats(paths)).expand(paths.shape[:-1]))
        before, times, after = paths.tensor_split([self.time_channel, self.time_channel + 1], dim=-1)
        return Curves(torch.cat([before, after], -1), times[..., 0])

    def _read(self, paths: Tensor) -> Tensor:
        pace = Pace(*self.pace.double())
        at_once = max(1, _NUMBERS_AT_ONCE // paths.shape[-2:].numel())
        chunks = []
        for curves in map(self._curves, paths.reshape(-1, *paths.shape[-2:]).split(at_once)):
            chunks.append(torch.cat([CURVE_VIEWS[name].read(curves, pace) for name in self.names], -2))
        return torch.cat(chunks).view(*paths.shape[:-2], *self.centres.shape)


def _tamed(values: Tensor) -> Tensor:
    """Each value as a part that levels off, and the logarithm of its excess.

    So a wild value makes no wild prediction. But a model has seldom seen an excess, which makes it unsure of that path.
    """
    excess = (values.abs() / TAME_DEVIATIONS).clamp_min(1)
    capped = values / excess
    return torch.stack([capped * (2 - 1 / excess), capped * excess.log()], -1)
