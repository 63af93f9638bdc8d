"""Rprop on one flat vector. Torch's own takes twice as many operations, and those for each parameter in turn."""

import torch
from torch import Tensor

# The factors on a step's length when its slope has kept its sign, and when that has changed.
GROWTH = 1.2
SHRINKAGE = 0.5
# As multiples of the learning rate.
SHORTEST_STEP = 1e-4
LONGEST_STEP = 5


class Rprop:
    """Climbs by the signs of slopes alone, with a step length for each value that starts at `lr`."""

    def __init__(self, like: Tensor, lr: float) -> None:
        self._lr = lr
        self._lengths = torch.full_like(like, lr)
        self._directions = torch.zeros_like(like)

    def step(self, values: Tensor, slopes: Tensor) -> Tensor:
        """The next values, as a new tensor. One whose slope has changed its sign rests for this step."""
        directions = slopes.sign()
        agreement = directions * self._directions  # 1, 0 or -1
        factors = (1 + (1 - SHRINKAGE) * agreement).clamp_max(GROWTH)
        self._lengths = (self._lengths * factors).clamp(self._lr * SHORTEST_STEP, self._lr * LONGEST_STEP)
        self._directions = directions.masked_fill(agreement < 0, 0)
        return values.addcmul(self._directions, self._lengths)
